"""`bittrue.quantize`."""

import copy
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from bittrue._prepare_qat import collect, prepare_qat
from bittrue.files import InputError, PathLike, atomic_file, muted, warn, write_file
from bittrue.files.outputs import Kind, Overwrite
from bittrue.importer import weight_budget
from bittrue.importer.checkpoint import calibrating, choosing_bits, quantizing, unpickle
from bittrue.importer.checkpoint.quantizing import Options, Quantization
from bittrue.importer.checkpoint.reader import Checkpoint, as_checkpoint, read_checkpoint
from bittrue.importer.modules import require_module
from bittrue.layers import modes
from bittrue.layers.base import chip_layers
from bittrue.layers.capture import deploy
from bittrue.layers.training import distributed
from bittrue.layers.weighted import QuantizationAwareModule


def _start_epoch(trained: Checkpoint) -> int:
    """The vendor's train.py resumes a float checkpoint only under a policy that starts after its epoch."""
    epoch = trained.content.get("epoch")
    return epoch + 1 if type(epoch) is int and epoch >= 0 and trained.layers_without_qat else weight_budget.START_EPOCH


def quantized(
    trained: Checkpoint, options: Options, model: nn.Module | None, batches: Iterable[Any] | None
) -> Quantization:
    """What the function and the command share. It changes none of its arguments, and writes nothing."""
    if model is not None:
        quantizing.require_options_agree(options, model)
    if not options.calibrates:
        return quantizing.quantize(trained, options, model)
    quantizing.require_trained(trained)
    if model is None or batches is None:
        raise InputError("--calibration runs the model. Add --model MODEL.py (model= in Python).")
    had_qat, budget = not trained.layers_without_qat, options.max_weight_bytes
    if had_qat and budget is None:
        warn(f"{trained.path}: had quantization-aware training, whose ranges are kept. The calibration is not used.")
        return quantizing.quantize(trained, replace(options, calibrates=False), model)

    model = calibrating.holding(model, trained)
    data, policy = calibrating.Data(batches, model), None
    original = None if had_qat or budget is None else deploy.copy_of(model)
    if had_qat:
        layers = chip_layers(model).items()
        own = {name: choosing_bits.settings_of(x) for name, x in layers if isinstance(x, QuantizationAwareModule)}
        modes.fuse_bn_layers(model)
        modes.initiate_qat(model, {"overrides": own})
        collect(model, data.selection())  # to report data that does not suit the model
    else:
        prepare_qat(model, data, {"weight_bits": options.weight_bits or 8})
    if budget is not None:
        selection = distributed.from_every_rank(data.selection())[0]  # so that all processes choose alike
        policy = {"start_epoch": _start_epoch(trained), **choosing_bits.best_policy(model, original, selection, budget)}
        modes.initiate_qat(model, policy)
    return replace(quantizing.quantize(calibrating.with_state_of(model, trained), options, model), policy=policy)


def policy_beside(output: PathLike) -> Path:
    name = re.sub(r"(\.pth\.tar|\.pth|\.pt|\.tar|\.ckpt)$", "", Path(output).name)
    return Path(output).parent / f"{name}.policy.yaml"


def _is_quantized_checkpoint(path: Path) -> bool:
    with muted():
        return quantizing.is_result_of_quantize(read_checkpoint(path))


_QUANTIZED = Kind("an earlier result of bittrue quantize", _is_quantized_checkpoint)


def require_free(output: PathLike, policy: Path | None, overwrite: Overwrite) -> None:
    overwrite.protecting(policy).require_file(output, _QUANTIZED)
    if policy is not None:
        overwrite.require_file(policy, weight_budget.POLICY_FILE)


def save(result: Quantization, output: PathLike, policy: Path | None) -> None:
    """The checkpoint takes its place last, so that it stays as it was if the policy cannot be written."""
    with atomic_file(output) as stream:
        stream.write(unpickle.to_bytes(result.checkpoint))
        if policy is not None and result.policy is not None:
            write_file(policy, weight_budget.policy_text(result.policy))


def quantize(
    trained: PathLike | Mapping[str, Any] | nn.Module,
    output: PathLike | None = None,
    *,
    clip_method: str | None = None,
    scale: float | None = None,
    stddev: float | None = None,
    weight_bits: int | None = None,
    model: nn.Module | None = None,
    bn_eps: float | None = None,
    arch: str | None = None,
    calibration: Iterable[Any] | None = None,
    max_weight_bytes: int | None = None,
    force: bool = False,
    transposed: Sequence[str] | None = None,
) -> Quantization:
    """The checkpoint that goes to the chip, from a trained one's file or dict, or from the module itself.

    It is written to `output`, if that is given. Batch normalization that is still to be folded needs the float
    `model`, or `bn_eps`. Square weights do not show whether their convolution is transposed, so with `bn_eps`,
    `transposed` lists the layers that are: `[]` for none.

    `clip_method` picks an older method: "SCALE", "MAX", "AVGMAX" or "STDDEV". `arch` is the name that the vendor's
    code generator compares with the description's, if the checkpoint has none.

    `calibration` fits a model that had no QAT to the chip's range, on a copy. It is an array of inputs, or batches as
    `prepare_qat` takes them: floats in -1..1, or the chip's integers. With it, `max_weight_bytes` chooses each layer's
    bits. That choice is the result's `policy`, and is written beside `output` as NAME.policy.yaml.

    Only earlier results of this function are replaced, unless `force` is set.
    """
    options = Options(
        clip_method, scale, stddev, weight_bits, bn_eps, arch, calibration is not None, max_weight_bytes, transposed
    )
    policy = None if output is None or max_weight_bytes is None else policy_beside(output)
    if not isinstance(trained, str | os.PathLike | Mapping):
        require_module(trained, "quantize")
    if model is not None:
        require_module(model, "quantize")
    if output is not None:
        inputs = (Path(trained),) if isinstance(trained, str | os.PathLike) else ()
        require_free(output, policy, Overwrite(force, inputs))
    if isinstance(trained, nn.Module):
        model = modes.unwrap(trained)
        trained = {"state_dict": copy.deepcopy(model.state_dict())}  # or training on would change the result
    if isinstance(trained, Mapping):
        checkpoint = as_checkpoint(trained, Path("the checkpoint"))
    else:
        checkpoint = read_checkpoint(trained)
    result = quantized(checkpoint, options, None if model is None else modes.unwrap(model), calibration)
    if output is not None:
        save(result, output, policy)
    return result
