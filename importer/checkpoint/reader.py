"""Checkpoints as users have them, brought to one form."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bittrue.files import InputError, PathLike, existing, listing, place, reading, warn
from bittrue.importer.checkpoint import unpickle
from bittrue.layers.arithmetic.quantizer import is_whole, looks_quantized
from bittrue.layers.base import is_narrow, label

_WHAT = "a PyTorch checkpoint"
MADE_UP_ARCH = "made_up_arch"  # the key that marks an arch that is there only for the code generator
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)*")
_OLD_OP = re.compile(r"(?<=\.)(conv2d|conv1d|linear)(?=\.(weight|bias)$)")
_CHIP_WEIGHT = re.compile(r"(.*\.|)op\.weight")
_PLAIN_WEIGHT = re.compile(r"(.*)\.(weight|weight_[ih]h\w*|running_mean)")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    content: dict[str, Any]  # the whole file
    stored: dict[str, Any]  # its state dict, as it is there
    state: dict[str, Tensor]  # the same under today's names, without wrappers' prefixes
    stored_keys: dict[str, str]  # from the one to the other

    @property
    def arch(self) -> str | None:
        """The name of the model's factory."""
        arch = self.content.get("arch")
        return arch if isinstance(arch, str) and arch != self.content.get(MADE_UP_ARCH) else None

    def extra(self, key: str) -> Any:
        extras = self.content.get("extras")
        return extras.get(key) if isinstance(extras, dict) else None

    def content_with(self, state: dict[str, Any]) -> dict[str, Any]:
        """The file's content, with this state dict in place of its own."""
        if self.content is self.stored:
            return state
        return {key: state if value is self.stored else value for key, value in self.content.items()}

    @property
    def layers(self) -> list[str]:
        """The key prefix of each chip layer with weights, in the file's order."""
        matches = map(_CHIP_WEIGHT.fullmatch, self.state)
        return [match[1] for match in matches if match]

    @property
    def plain_layers(self) -> list[str]:
        """The modules with weights that are no part of a chip layer."""
        own = tuple(layer + part for layer in self.layers for part in ("op.", "bn."))
        keys = (key for key in self.state if not key.startswith(own))
        matches = map(_PLAIN_WEIGHT.fullmatch, keys)
        return list(dict.fromkeys(match[1] for match in matches if match))

    @property
    def layers_without_qat(self) -> list[str]:
        """A layer in software has no flags, and no such training either."""
        flagged = [layer for layer in self.layers if layer + "output_shift" in self.state] or self.layers
        return [label(layer[:-1]) for layer in flagged if not self.flag(layer, "quantize_activation")]

    def flag(self, layer: str, name: str, default: float = 0.0) -> float:
        value = self.state.get(layer + name)
        if value is not None and (value.numel() != 1 or not torch.isfinite(value).all()):
            raise InputError(f"{self.path}: {layer}{name} must be one finite number, not NaN, infinity or several.")
        return default if value is None else float(value)

    def require_finite(self) -> None:
        """Infinity is in order outside the chip's layers, as in a mask."""
        prefixes = tuple(self.layers)
        broken = [
            key
            for key, value in self.state.items()
            if value.isnan().any() or (key.startswith(prefixes) and value.isinf().any())
        ]
        if broken:
            raise InputError(
                f"{self.path}: {listing(broken)} holds NaN or infinity. Training diverged: use an earlier checkpoint."
            )

    @property
    def is_quantized(self) -> bool:
        """Told by the weights, since names and notes get mixed up."""
        weights = {layer: self.state[layer + "op.weight"] for layer in self.layers}
        quantized = [
            weight
            for layer, weight in weights.items()
            if looks_quantized(weight, bool(self.flag(layer, "adjust_output_shift")))
        ]
        with_fractions = [layer + "op.weight" for layer, weight in weights.items() if not is_whole(weight)]
        if with_fractions and any(weight.abs().max() > 1 for weight in quantized):
            raise InputError(
                f"{self.path}: its weights are quantized, but {listing(with_fractions)} holds fractions. "
                "Quantize the trained checkpoint again."
            )
        return bool(quantized) and not with_fractions


def _from_pickled_numpy(record: unpickle.Record) -> Tensor:
    """Build a NumPy scalar or array from what its pickle holds, without calling what the pickle names."""
    if record.state is None:  # a scalar
        shape = ()
        is_fortran_order = False
        pickled_dtype = record.args[0]
        data = record.args[1]
    else:
        _, shape, pickled_dtype, is_fortran_order, data = record.state
    if not isinstance(data, bytes):  # older protocols store bytes as text, or as a call that encodes text
        text = data if isinstance(data, str) else data.args[0]
        data = text.encode("latin1")
    dtype = np.dtype(pickled_dtype.args[0]).newbyteorder(pickled_dtype.state[1])
    return torch.tensor(np.frombuffer(data, dtype).reshape(shape, order="F" if is_fortran_order else "C"))


def _as_tensor(value: Any) -> Tensor | None:
    """None for a value that is no real number or array of them."""
    if isinstance(value, Tensor):
        if value.is_complex():
            return None
        value = value.detach().cpu()
        return value.float() if is_narrow(value) else value
    if isinstance(value, bool | int | float):
        return torch.tensor(value, dtype=torch.float32 if isinstance(value, float) else None)
    if isinstance(value, unpickle.Record) and value.maker.module.startswith("numpy"):
        return _from_pickled_numpy(value)
    return None


def state_dict_in(content: Any) -> dict[str, Any]:
    if isinstance(content, unpickle.Record):
        raise InputError(f"holds a whole pickled {content.maker}, which is code. Save its state_dict() instead.")
    if isinstance(content, dict):
        for state in (*(content.get(key) for key in ("state_dict", "model_state_dict", "model")), content):
            if isinstance(state, dict) and any(isinstance(value, Tensor) for value in state.values()):
                return state
    raise InputError("holds no state dict. Save {'state_dict': model.state_dict()} with torch.save.")


def _first_set(stored: dict[str, Any]) -> list[str]:
    """If one name comes with two prefixes, the keys that have the first. The other set may be of another network."""
    prefix_by_name: dict[str, str] = {}
    for key in stored:
        name = _WRAPPERS.sub("", key)
        first_prefix = prefix_by_name.setdefault(name, key.removesuffix(name))
        if key != first_prefix + name:
            return [other for other in stored if other == first_prefix + _WRAPPERS.sub("", other)]
    return list(stored)


def read_checkpoint(path: PathLike) -> Checkpoint:
    file = existing(path, "checkpoint")
    with reading(file, _WHAT), place(file):
        content = unpickle.read(file)
    return as_checkpoint(content, file)


def as_checkpoint(content: Any, file: Path) -> Checkpoint:
    state: dict[str, Tensor] = {}
    stored_keys: dict[str, str] = {}
    with reading(file, _WHAT), place(file):
        stored = state_dict_in(content)
        keys = _first_set(stored)
        has_only_old_names = not any(_CHIP_WEIGHT.fullmatch(key) for key in keys)
        for key in keys:
            value = stored[key]
            name = _WRAPPERS.sub("", key).replace("._orig_mod.", ".")
            # Old files call a layer's operation conv2d, conv1d or linear. So may a user call a plain module, which
            # is told by having no output shift beside it.
            renamed = _OLD_OP.sub("op", name)
            layer, _, _ = renamed.rpartition("op.")
            if has_only_old_names or layer + "output_shift" in state:
                name = renamed
            tensor = _as_tensor(value)
            if tensor is None:
                found = value.maker if isinstance(value, unpickle.Record) else type(value).__name__
                raise InputError(f"its state dict holds a {found} under '{key}', where a real tensor belongs.")
            if _CHIP_WEIGHT.fullmatch(name) and (tensor.ndim < 2 or not tensor.numel()):
                raise InputError(f"{key} has shape {tuple(tensor.shape)}, which no layer's weight has.")
            if name not in state:
                state[name] = tensor
                stored_keys[name] = key
    if len(state) < len(stored):
        first = next(iter(stored_keys.values()))
        warn(f"{file}: holds two sets of weights. The first ('{first}', ...) is used, as the code generator does.")
    return Checkpoint(file, content, stored, state, stored_keys)
