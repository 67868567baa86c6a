"""`bittrue.convert`."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import torch
from torch import nn

from bittrue import _convert_int8
from bittrue._convert_chip import ChipConversion
from bittrue.files import InputError, PathLike, UnsupportedError, brief, warn
from bittrue.importer.convert import converter, float_model
from bittrue.importer.convert.onnx.module import OnnxModel
from bittrue.importer.convert.result import Conversion
from bittrue.importer.convert.scaling.calibration import Samples, some
from bittrue.importer.convert.standard.scales import noise_for
from bittrue.precision.noise import decibels, relative_noise
from bittrue.simulator.engines.onnxruntime import runtime
from bittrue.targets.finding import find_target
from bittrue.targets.max7800x.devices import Device

_MOST_MISREAD, _MOST_ROUNDING = 1e-5, 0.1  # relative noise


def _noise(wanted: np.ndarray, found: torch.Tensor) -> float:
    """A tie may tip an index, and a file for one input may have squeezed its batch axis away."""
    if wanted.dtype.kind != "f":
        return 0.0
    if found.shape not in (wanted.shape, (1, *wanted.shape)):
        return np.inf
    return relative_noise(torch.from_numpy(wanted).reshape(found.shape), found)


def _check_on_runtime(model: OnnxModel, samples: Samples) -> None:
    """ONNX Runtime is the judge of what the file computes."""
    batch = some(samples, model.fixed_batch or 4)
    types = (onnx.helper.tensor_dtype_to_np_dtype(port.type.tensor_type.elem_type) for port in model.ports)
    feed = {port.name: x.numpy().astype(dtype) for port, x, dtype in zip(model.ports, batch, types)}
    if any(x.dtype != np.float32 for x in feed.values()):
        return  # it rounds otherwise
    unrounded, read = model.unrounded(batch)  # rounding would hide a misreading
    try:
        expected = runtime.session(unrounded, 1, optimize=False).run(None, feed)
        rounded = runtime.session(model.file, 1, optimize=False).run(None, feed) if model.is_quantized else []
    except Exception as error:
        return warn(f"{model.file_name}: ONNX Runtime cannot run it, so its reading is unchecked: {brief(error)}")
    for name, wanted, found in zip(model.results, expected, read):
        if _noise(wanted, found) > _MOST_MISREAD:
            raise UnsupportedError(
                f"{model.file_name}: bittrue reads it otherwise than ONNX Runtime does, and '{name}' differs. "
                "Convert the torch model, and please report this."
            )
    for name, wanted, found in zip(model.results, rounded, model(*batch) if rounded else ()):
        if (noise := _noise(wanted, found)) > _MOST_ROUNDING:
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
