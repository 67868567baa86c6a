"""From a trained checkpoint to the one that goes to the chip."""

import math
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from bittrue.files.errors import InputError, choose, listing, warn
from bittrue.importer.checkpoint import weights
from bittrue.importer.checkpoint.reader import MADE_UP_ARCH, Checkpoint
from bittrue.importer.model_file.factories import FACTORY_NAME
from bittrue.layers.arithmetic import quantizer
from bittrue.layers.arithmetic.parameters import swap_channels
from bittrue.layers.base import chip_layers, label
from bittrue.layers.constraints import WIDTHS
from bittrue.layers.weighted import QuantizationAwareModule

DEFAULT_METHOD = "MAX_BIT_SHIFT"


@dataclass(frozen=True)
class Options:
    clip_method: str | None = None
    scale: float | None = None
    stddev: float | None = None
    weight_bits: int | None = None
    bn_eps: float | None = None
    arch: str | None = None

    @property
    def method(self) -> str:
        return (self.clip_method or DEFAULT_METHOD).upper()

    def __post_init__(self) -> None:
        choose("clip method", self.method, _FACTORS)
        for name, value, method in (("scale", self.scale, "SCALE"), ("stddev", self.stddev, "STDDEV")):
            if value is not None and self.method != method:
                raise InputError(f"--{name} goes with --clip-method {method}, and would be ignored.")
        for name, value in (("scale", self.scale), ("stddev", self.stddev), ("bn-eps", self.bn_eps)):
            if value is not None and not 0 < value < math.inf:
                raise InputError(f"--{name} is {value}, and it must be above 0.")
        if self.weight_bits not in (None, *WIDTHS):
            raise InputError(f"--weight-bits is {self.weight_bits}, and the chip has weights of 1, 2, 4 or 8 bits.")


def _deviations(rows: Tensor, options: Options) -> Tensor:
    reach = (options.stddev or 2.0) * rows.std().nan_to_num()
    return torch.stack([rows.mean() - reach, rows.mean() + reach]).clamp(rows.min(), rows.max()).abs().max()


# The older methods' factors, from the weights with a row for each output channel
_FACTORS: dict[str, Callable[[Tensor, Options], Tensor | float] | None] = {
    DEFAULT_METHOD: None,
    "SCALE": lambda rows, options: options.scale or 0.85,
    "MAX": lambda rows, _: rows.abs().max(),
    "AVGMAX": lambda rows, _: torch.maximum(rows.amin(1).mean().abs(), rows.amax(1).mean().abs()),
    "STDDEV": _deviations,
}


@dataclass(frozen=True)
class LayerReport:
    name: str
    bits: int
    shift: int
    clipped: float  # the share of weights and biases that did not fit


@dataclass(frozen=True)
class Quantization:
    checkpoint: dict[str, Any] = field(repr=False)  # as it is saved
    method: str
    layers: list[LayerReport]

    def to_json(self) -> dict[str, Any]:
        return {"method": self.method, "layers": [vars(layer) for layer in self.layers]}


class _Quantizer:
    def __init__(self, trained: Checkpoint, options: Options, model: nn.Module | None) -> None:
        self.trained, self.options, self.state = trained, options, trained.state
        self.modules = {f"{name}." if name else "": x for name, x in chip_layers(model).items()} if model else {}
        self.changes: dict[str, Tensor | None] = {}  # None removes a key
        self.guessed: list[str] = []

    def transposed_groups(self, layer: str, weight: Tensor, outputs: int | None) -> int | None:
        if layer in self.modules:
            op = self.modules[layer].op
            return op.groups if isinstance(op, nn.ConvTranspose2d) else None
        return outputs // weight.shape[1] if weight.ndim == 4 and outputs not in (None, len(weight)) else None

    def folded(self, layer: str) -> tuple[Tensor, Tensor | None]:
        weight, bias = self.state[layer + "op.weight"].float(), self.state.get(layer + "op.bias")
        statistics = {
            key.removeprefix(layer + "bn."): x for key, x in self.state.items() if key.startswith(layer + "bn.")
        }
        if not statistics:
            return weight, bias
        eps = getattr(getattr(self.modules.get(layer), "bn", None), "eps", self.options.bn_eps)
        sizes = {tuple(x.shape) for key, x in statistics.items() if key != "num_batches_tracked"}
        if (
            eps is None
            or bias is None
            or not {"running_mean", "running_var"} <= statistics.keys()
            or sizes != {tuple(bias.shape)}
        ):
            raise InputError(f"{self.trained.path}: {layer}bn does not fit its layer, or the model has none there.")
        if layer not in self.modules and weight.ndim == 4 and len(weight) == weight.shape[1] > 1:
            self.guessed.append(layer[:-1])
        self.changes |= {f"{layer}bn.{key}": None for key in statistics}
        groups = self.transposed_groups(layer, weight, len(bias))
        folded = quantizer.fold_batchnorm(
            weight, bias.float(), {k: x.float() for k, x in statistics.items()}, eps, groups
        )
        if not all(torch.isfinite(part).all() for part in folded):
            raise InputError(f"{self.trained.path}: folding {layer}bn gives NaN: its running_var is negative.")
        return folded

    def in_software(self, layer: str) -> bool:
        if layer in self.modules:
            return not isinstance(self.modules[layer], QuantizationAwareModule)
        others_shift = any(other + "output_shift" in self.state for other in self.trained.layers)
        flagged = any(layer + flag in self.state for flag in weights.FLAGS)
        return others_shift and not flagged and self.state[layer + "op.weight"].ndim == 2

    def layer(self, layer: str) -> LayerReport:
        flag, (weight, bias), software = self.trained.flag, self.folded(layer), self.in_software(layer)
        bits = 8 if software else self.options.weight_bits or int(flag(layer, "weight_bits")) or 8
        quantile, shift = flag(layer, "shift_quantile", 1.0), flag(layer, "output_shift")
        if bits not in WIDTHS or not 0 <= quantile <= 1 or weight.ndim < 2:
            raise InputError(
                f"{self.trained.path}: {layer[:-1]} has weight_bits {bits}, shift_quantile {quantile:g} "
                f"and weights of shape {tuple(weight.shape)}, which no layer can have."
            )
        if factor := _FACTORS[self.options.method]:
            groups = self.transposed_groups(layer, weight, None if bias is None else len(bias))
            rows = torch.from_numpy(swap_channels(weight.numpy(), groups)) if groups else weight
            values = quantizer.quantize_values(weight, bias, bits, factor(rows.flatten(1), self.options))
        elif software:
            values = quantizer.quantize_values(weight, bias, bits, 1.0)
        else:
            values, shift = quantizer.quantize_layer(weight, bias, bits, quantile, flag(layer, "activation_threshold"))
        self.changes[layer + "op.weight"] = values.weight
        self.changes |= {} if values.bias is None else {layer + "op.bias": values.bias}
        if not software:
            self.changes[layer + "output_shift"] = torch.tensor([shift])
            if flag(layer, "weight_bits") != bits:
                self.changes[layer + "weight_bits"] = torch.tensor([bits])
            self.changes |= {} if bias is None else {layer + "bias_bits": torch.tensor([float(bits)])}
            self.freeze(layer)
        return LayerReport(label(layer[:-1]), bits, int(shift), values.clipped)

    def freeze(self, layer: str) -> None:
        self.changes[layer + "quantize_activation"] = torch.tensor([1.0])
        self.changes[layer + "adjust_output_shift"] = torch.tensor([0.0])

    def state_dict(self) -> dict[str, Any]:
        """The stored keys in their order. A flag that an old file lacks goes in ahead of its layer's weight."""
        names = {stored: key for key, stored in self.trained.stored_keys.items()}
        result: dict[str, Any] = OrderedDict()
        for stored, value in self.trained.stored.items():
            key = names.get(stored, "")
            if (layer := key.removesuffix("op.weight")) in self.trained.layers and key.endswith("op.weight"):
                prefix = stored.removesuffix(".".join(stored.split(".")[-2:]))
                new = (
                    flag for flag in weights.FLAGS if layer + flag in self.changes and layer + flag not in self.state
                )
                result |= {prefix + flag: self.changes[layer + flag] for flag in new}
            if (value := self.changes.get(key, value)) is not None:
                result[stored] = value
        return result


def _warn_of_losses(trained: Checkpoint, options: Options, guessed: list[str]) -> None:
    layers, flag = trained.layers, trained.flag
    if plain := trained.plain_layers:
        warn(
            f"{trained.path}: {listing(plain)}: a plain torch layer, which the chip does not run, so its weights are "
            "left as they are. If the deployed network needs it, use the ai8x layer in its place and train again, "
            "or give the model to bittrue convert."
        )
    if options.method == DEFAULT_METHOD and (unaware := trained.layers_without_qat):
        warn(f"{trained.path}: {listing(unaware)} had no quantization-aware training. {weights.UNCALIBRATED}")
    if guessed:
        warn(f"{listing(guessed)}: taken not to be transposed, which square weights hide. If one is, pass --model.")
    if options.weight_bits and (
        other := [x[:-1] for x in layers if flag(x, "weight_bits") not in (0, options.weight_bits)]
    ):
        warn(f"{listing(other)}: trained for other weight bits than {options.weight_bits}, so accuracy will differ.")
    if options.method != DEFAULT_METHOD and any(
        flag(x, "activation_threshold") or flag(x, "adjust_output_shift") for x in layers
    ):
        warn(
            f"{trained.path}: had quantization-aware training, whose shifts {options.method} ignores. "
            "Use the default method."
        )


def _name_for_generator(content: dict[str, Any], arch: str | None, model: nn.Module | None) -> None:
    """The vendor's code generator needs an epoch, and an arch that is the description's."""
    content.setdefault("epoch", 0)
    if arch := arch or content.get("arch") or (model is not None and vars(model).get(FACTORY_NAME)) or None:
        content["arch"] = arch
    else:
        content["arch"] = content[MADE_UP_ARCH] = "network" if model is None else type(model).__name__.lower()


def quantize(trained: Checkpoint, options: Options, model: nn.Module | None = None) -> Quantization:
    """`model` is needed only for what a checkpoint does not record: each `eps`, and which weights are transposed."""
    trained.require_finite()
    if not trained.layers:
        raise InputError(
            f"{trained.path}: holds no chip layer's weights. For a plain torch model, use bittrue convert."
        )
    if trained.is_quantized:
        raise InputError(f"{trained.path}: is quantized already, and quantizing twice would ruin it. Use it as it is.")
    if model is None and options.bn_eps is None:
        weights.require_folded(trained, "To fold it now, give --model MODEL.py --sample X.npy, or --bn-eps 1e-5.")
    if model is not None and (strangers := [x[:-1] for x in trained.layers if x[:-1] not in chip_layers(model)]):
        raise InputError(
            f"{trained.path}: has {listing(strangers)}, which the model lacks. Is it of this architecture?"
        )
    work = _Quantizer(trained, options, model)
    reports = [work.layer(layer) for layer in trained.layers]
    for key in trained.state:
        if (
            key.endswith("quantize_activation")
            and key.removesuffix("quantize_activation") + "adjust_output_shift" in trained.state
        ):
            work.freeze(key.removesuffix("quantize_activation"))
    _warn_of_losses(trained, options, work.guessed)
    state = work.state_dict()
    content = {key: state if x is trained.stored else x for key, x in trained.content.items()}
    content = {"state_dict": state} if trained.content is trained.stored else content
    extras = content.get("extras")
    content["extras"] = {**(extras if isinstance(extras, dict) else {}), "clipping_method": options.method}
    _name_for_generator(content, options.arch, model)
    return Quantization(content, options.method, reports)


def as_made(options: Options, quantized: Checkpoint) -> Options:
    """With the method that a quantized file names, unless another is asked for."""
    method = quantized.extra("clipping_method")
    return replace(options, clip_method=method) if options.clip_method is None and method in [*_FACTORS] else options
