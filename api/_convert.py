"""`bittrue.convert`."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from bittrue import _convert_int8
from bittrue._convert_chip import ChipConversion
from bittrue.files import InputError, PathLike, UnsupportedError, brief, warn
from bittrue.importer.convert import converter, float_model
from bittrue.importer.convert.onnx.module import OnnxModel
from bittrue.importer.convert.result import Conversion
from bittrue.importer.convert.scaling.calibration import Samples, some
from bittrue.importer.convert.standard.scales import noise_for
from bittrue.precision.noise import decibels, relative_noise
from bittrue.simulator.analysis.float_models import onnx_predictor
from bittrue.targets.finding import find_target
from bittrue.targets.max7800x.devices import Device

_MOST_MISREAD, _MOST_ROUNDING = 1e-5, 0.1  # relative noise
_SIGMOID_ERROR = 5e-7  # ONNX Runtime's is absolute, however small the result
_CHECKED_INPUTS = 8


def _noise(wanted: Tensor, found: Tensor, slack: float) -> float:
    """Without the differences of `slack` or less. A tie may tip an index."""
    if not wanted.is_floating_point():
        return 0.0
    if found.shape != wanted.shape:
        return np.inf
    return relative_noise(wanted, wanted.where((found - wanted).abs() <= slack, found))


def _check_on_runtime(model: OnnxModel, samples: Samples) -> None:
    """ONNX Runtime is the judge of what the file computes."""
    if any(port.type.tensor_type.elem_type != onnx.TensorProto.FLOAT for port in model.ports):
        return  # it rounds otherwise
    batch = some(samples, _CHECKED_INPUTS)

    def on_runtime(file: onnx.ModelProto) -> list[Tensor]:
        run = onnx_predictor(file, model.file_name, optimize=False)
        return [*map(torch.from_numpy, run([x.numpy() for x in batch]))]

    unrounded, read = model.unrounded(batch)  # rounding would hide a misreading
    try:
        expected, rounded = on_runtime(unrounded), on_runtime(model.file) if model.is_quantized else []
    except InputError as error:
        cause = brief(error.__cause__ or error)
        return warn(f"{model.file_name}: ONNX Runtime cannot run it, so its reading is unchecked: {cause}")
    for name, wanted, found in zip(model.results, expected, read):
        if _noise(wanted, found, _SIGMOID_ERROR) > _MOST_MISREAD:
            raise UnsupportedError(
                f"{model.file_name}: bittrue reads it otherwise than ONNX Runtime does, and '{name}' differs. "
                "Convert the torch model, and please report this."
            )
    for name, wanted, found in zip(model.results, rounded, model(*batch) if rounded else ()):
        if (noise := _noise(wanted, found, model.step_of(name))) > _MOST_ROUNDING:
            warn(
                f"{model.file_name}: without its rounding, '{name}' is only within {decibels(noise):.0f} dB of "
                "what the file gives. Check the result's accuracy, or convert the float model."
            )


def convert(
    model: nn.Module | PathLike,
    calibration: Any = None,
    device: str | int = "MAX78000",
    weight_bits: int = 8,
    *,
    max_weight_bytes: int | None = None,
    policy: Mapping[str, Any] | PathLike | None = None,
) -> Conversion:
    """A float torch model or ONNX file, for a MAX7800x or for "tflite-micro". The model is left as it is.

    `calibration` is an iterable of batches of the model's inputs, and is read once. A batch is a tensor or an array,
    a tuple of several inputs, or either with labels. Only a QDQ file for "tflite-micro" needs none.
    On a MAX7800x, `max_weight_bytes` or a QAT `policy` gives each layer its own weight bits.
    What the device cannot compute is refused, all in one error.
    """
    target, widths = find_target(device), converter.Widths(weight_bits, max_weight_bytes, policy)
    widths.check(target)
    # Layers draw weights as they are built, and a data loader draws its order.
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False), torch.random.fork_rng([]):
        module = OnnxModel(model, target) if isinstance(model, str | os.PathLike) else float_model.private(model)
        if calibration is None and not (target.is_standard and isinstance(module, OnnxModel) and module.is_quantized):
            raise InputError(
                "there is no calibration. Add --calibration X.npy, 64 or more real inputs; in Python, an iterable of "
                "batches."
            )
        network, samples = float_model.read(module, calibration, target)
        if samples and all(x.min() == x.max() for x in samples):
            warn(
                f"every value of the calibration is {samples[0].max():g}, so its scales suit no real input. Give some."
            )
        float_model.check_reading(module, network, tried := samples or noise_for(network))
        if isinstance(module, OnnxModel):
            _check_on_runtime(module, tried)
        if isinstance(target, Device):
            return ChipConversion.of(converter.convert(network, tried, target, widths))
        return _convert_int8.convert(network, samples)
