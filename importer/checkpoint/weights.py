"""Putting a checkpoint's tensors into a model, with nothing missing and nothing left over."""

import re

import torch
from torch import Tensor, nn

from bittrue.files import InputError, listing, warn
from bittrue.importer.checkpoint.reader import Checkpoint
from bittrue.layers.arithmetic.quantizer import Quantized
from bittrue.layers.capture.deploy import weighted_layers
from bittrue.layers.weighted import QuantizationAwareModule

FLAGS = (
    *("output_shift", "activation_threshold", "final_scale", "weight_bits", "bias_bits", "quantize_activation"),
    *("clamp_activation", "adjust_output_shift", "shift_quantile"),
)
UNCALIBRATED = (
    "Its activations were never calibrated to the chip's range, which can cost most of the accuracy. "
    "Give bittrue quantize --model MODEL.py --calibration X.npy, or in Python use bittrue.prepare_qat first."
)
_DEPLOYED = re.compile(r"(^|\.)(op|bn)\.(weight|bias|running_mean|running_var)$")


def is_optional(key: str) -> bool:
    return key.rpartition(".")[2] in (*FLAGS, "num_batches_tracked")


def own_state(model: nn.Module, checkpoint: Checkpoint) -> dict[str, Tensor]:
    """The checkpoint's state, under the model's names for modules that are really called `module` or `linear`."""
    own = model.state_dict()
    state = {}
    for key, value in checkpoint.state.items():
        stored = checkpoint.stored_keys[key]
        spellings = (key, stored, stored.removeprefix("module."), stored.removeprefix("_orig_mod."))
        state[next((spelling for spelling in spellings if spelling in own), key)] = value
    return state


def drop_folded_batchnorm(model: nn.Module, checkpoint: Checkpoint) -> None:
    state = own_state(model, checkpoint)
    aliases: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        aliases.setdefault(module, []).append(f"{name}." if name else "")
    for layer, prefixes in aliases.items():
        if isinstance(layer, QuantizationAwareModule) and not any(
            prefix + key in state for prefix in prefixes for key in ("bn.running_mean", "bn.running_var", "bn.weight")
        ):
            layer.bn = None


def disagreements(model: nn.Module, checkpoint: Checkpoint) -> list[str]:
    """Each way in which the checkpoint does not fit the model."""
    own = model.state_dict()
    state = own_state(model, checkpoint)
    has_shifts = any(key.endswith("output_shift") for key in state)  # the oldest files have none
    problems = []
    for key, wanted in own.items():
        if key not in state:
            layer, _, name = key.rpartition(".")
            needs_shift = name == "output_shift" and has_shifts and f"{layer}.op.weight".lstrip(".") in own
            if needs_shift or not is_optional(key):
                problems.append(f"{key} is missing from the checkpoint")
        elif state[key].shape != wanted.shape and not (is_optional(key) and state[key].numel() == 1):
            problems.append(
                f"{key} is {tuple(state[key].shape)} in the checkpoint and {tuple(wanted.shape)} in the model"
            )
    extra = [key for key in state if key not in own and _DEPLOYED.search(key)]
    return problems + [f"{key} has no place in the model" for key in extra]


def untie(model: nn.Module) -> None:
    """Layers that share weights may not share their integers."""
    for layer in weighted_layers(model).values():
        weight, bias = layer.op.weight, layer.op.bias
        layer.store(Quantized(weight.detach().clone(), None if bias is None else bias.detach().clone(), 0))


def _overwritten(model: nn.Module, state: dict[str, Tensor]) -> list[str]:
    """The weights that were loaded, and then replaced through another name."""
    own = ((key, x) for key, x in model.state_dict().items() if key in state and _DEPLOYED.search(key))
    return [key for key, x in own if not torch.allclose(state[key].to(x), x, rtol=0, atol=0, equal_nan=True)]


def fill(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Load a checkpoint that has no disagreements with the model."""
    state = own_state(model, checkpoint)
    for key in filter(is_optional, checkpoint.state):
        checkpoint.flag("", key)
    unused = [key for key in model.load_state_dict(state, strict=False).unexpected_keys if not is_optional(key)]
    if unused:
        warn(f"{checkpoint.path}: the model has no place for {listing(unused)}, which is left out.")
    if _overwritten(model, state):
        untie(model)
        model.load_state_dict(state, strict=False)
        if lost := _overwritten(model, state):
            raise InputError(
                f"{checkpoint.path}: has other values for {listing(lost)} than for another name of the same module. "
                "Give the model a module for each name."
            )


def require_folded(checkpoint: Checkpoint, remedy: str) -> None:
    if unfolded := [layer[:-1] for layer in checkpoint.layers if layer + "bn.running_var" in checkpoint.state]:
        raise InputError(
            f"{checkpoint.path}: the batch normalization of {listing(unfolded)} was never folded. {remedy}"
        )


def check_quantized(checkpoint: Checkpoint) -> None:
    require_folded(checkpoint, "Quantize the trained checkpoint again, with --model MODEL.py --sample X.npy.")
    layers = checkpoint.layers
    if layers and not any(layer + "output_shift" in checkpoint.state for layer in layers):
        warn(f"{checkpoint.path}: has no output shifts, so they are taken to be 0, as in the oldest checkpoints.")
    # A second pass sees weights as large as 2**(bits - 1), and answers with a shift of about that many bits.
    shifts = [checkpoint.flag(x, "output_shift") + checkpoint.flag(x, "activation_threshold") for x in layers]
    if len(layers) > 1 and all(
        shift >= max(2, (checkpoint.flag(x, "weight_bits") or 8) - 2) for x, shift in zip(layers, shifts)
    ):
        warn(
            f"{checkpoint.path}: every layer shifts far to the left, as if it had been quantized twice. "
            "If so, quantize the trained one again; bittrue quantize TRAINED --check QUANTIZED tells."
        )


def announce_quantizing(checkpoint: Checkpoint) -> None:
    caveat = f" It had no quantization-aware training. {UNCALIBRATED}" if checkpoint.layers_without_qat else ""
    warn(f"{checkpoint.path}: is a trained checkpoint, so it is quantized on the way in.{caveat}")
