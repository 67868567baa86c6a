"""Loading a float torch model from its model file and its checkpoint."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from bittrue.conversion.from_torch_ao.checkpoints import take_quantized_entries
from bittrue.conversion.from_torch_ao.model import is_quantized_by_torch
from bittrue.files import InputError, PathLike, brief, existing, listing, muted, place, reading
from bittrue.importer.checkpoint import unpickle
from bittrue.importer.checkpoint.reader import Checkpoint, as_checkpoint, state_dict_in
from bittrue.importer.checkpoint.weights import drop_folded_batchnorm, is_optional
from bittrue.importer.model_file import factories
from bittrue.importer.source import split_source
from bittrue.layers import setting
from bittrue.targets.max7800x.devices import Device


@contextmanager
def float_model(
    name: str, weights: PathLike, args: Mapping[str, Any], provided: Mapping[str, ModuleType], device: Device
) -> Iterator[nn.Module]:
    """The model of `MODEL.py[:factory]`. The modules beside that file stay importable until the context ends."""
    path, factory_name = split_source(name)
    if path.suffix.lower() != ".py":
        raise InputError(
            f"{path}: is not a model file. Name the .py file that defines the float model, or its .onnx file."
        )
    checkpoint, quantized_entries = _read_float_checkpoint(weights)
    with setting.using(setting.Setting(device, enforce_limits=False)), factories.imported(path, provided) as module:
        factory = factories.find_factory(module, path, factory_name, checkpoint.arch)
        model = factories.build(factory, path, {}, args)
        drop_folded_batchnorm(model, checkpoint)
        _load_weights(model, checkpoint, quantized_entries, path)
        yield model


def _read_float_checkpoint(path: PathLike) -> tuple[Checkpoint, dict[str, Any]]:
    """Apart from the checkpoint come the entries that only a model has which torch has converted."""
    file = existing(path, "checkpoint")
    with reading(file, "a PyTorch checkpoint"), place(file):
        content = unpickle.read(file)
        quantized_entries = take_quantized_entries(state_dict_in(content))
    # The reader renames keys for chip layers, and warns if two then clash. Those names are not used here.
    with muted():
        checkpoint = as_checkpoint(content, file)
    checkpoint.require_finite()
    has_chip_layers = any(key.endswith(".output_shift") for key in checkpoint.state)
    if has_chip_layers and not checkpoint.plain_layers:
        raise InputError(f"{path}: is of chip layers already, so there is nothing to convert. Use bittrue export.")
    if has_chip_layers and checkpoint.is_quantized:
        raise InputError(f"{path}: is quantized, and conversion needs the float weights. Give the trained one.")
    return checkpoint, quantized_entries


def _key_in_model(stored_key: str, model_state: Mapping[str, Any]) -> str:
    """The key without the prefixes that `torch.compile` and `DataParallel` add, unless the model has those too."""
    uncompiled = stored_key.replace("_orig_mod.", "")
    for key in (stored_key, uncompiled, uncompiled.removeprefix("module.")):
        if key in model_state:
            return key
    return stored_key


def _load_weights(model: nn.Module, checkpoint: Checkpoint, quantized_entries: Mapping[str, Any], path: Path) -> None:
    """Load the checkpoint under its stored keys, and not under those that its reader makes for chip layers."""
    model_state = model.state_dict()
    as_tensors = {stored_key: checkpoint.state[name] for name, stored_key in checkpoint.stored_keys.items()}
    state = OrderedDict((_key_in_model(key, model_state), value) for key, value in quantized_entries.items())
    if is_quantized_by_torch(model):  # without their versions, its modules would look for the keys of old releases
        vars(state)["_metadata"] = vars(model_state).get("_metadata")
    for stored_key, value in checkpoint.stored.items():
        key = _key_in_model(stored_key, model_state)
        state[key] = value if isinstance(value, Tensor) else as_tensors.get(stored_key, value)

    missing = [key for key in model_state if key not in state and not is_optional(key)]
    unexpected = [key for key in state if key not in model_state]
    problems = []
    if missing:
        problems.append(f"it lacks {listing(missing, 4)}")
    if unexpected:
        problems.append(f"the model has no place for {listing(unexpected, 4)}")
    if not problems:
        try:
            model.load_state_dict(state, strict=False)
        except (RuntimeError, KeyError) as error:
            problems = [line.strip() for line in str(error).splitlines()[1:4]] or [brief(error)]
    if problems:
        has_scales = bool(quantized_entries) or any("activation_post_process" in key for key in unexpected)
        remedy = "Give the float model's own weights, and the factory's arguments as --arg NAME=VALUE."
        if has_scales:
            remedy = (
                "It is of a model that torch has quantized. Have the factory fuse, prepare or convert the model just "
                "as it was before it was saved."
            )
        raise InputError(
            f"{checkpoint.path}: does not fit the model in {path}:\n  " + "\n  ".join(problems) + f"\n{remedy}"
        )
