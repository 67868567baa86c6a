"""`bittrue.convert`: read the float model, check that reading, and quantize it for the target."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from bittrue.conversion import converter, float_model, int8_result, poor_results, qdq_notes, runtime_check
from bittrue.conversion.chip_result import ChipConversion
from bittrue.conversion.onnx.module import OnnxModel
from bittrue.conversion.result import Conversion
from bittrue.files import InputError, PathLike
from bittrue.targets.finding import find_target
from bittrue.targets.max7800x.devices import Device
from bittrue.targets.tflite_micro.target import MicroBuild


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
    target = find_target(device)
    widths = converter.Widths(weight_bits, max_weight_bytes, policy)
    widths.check(target)
    # Layers draw weights as they are built, and a data loader draws its order.
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False), torch.random.fork_rng([]):
        module = OnnxModel(model, target) if isinstance(model, str | os.PathLike) else float_model.private(model)
        qdq_file = module if isinstance(module, OnnxModel) and module.is_quantized else None
        if calibration is None and not (isinstance(target, MicroBuild) and qdq_file is not None):
            raise InputError(
                "there is no calibration. Add --calibration X.npy, 64 or more real inputs; in Python, an iterable of "
                "batches."
            )
        network, samples = float_model.read(module, calibration, target)
        if isinstance(module, OnnxModel):
            runtime_check.check_reading(module, samples)
        result: Conversion
        if isinstance(target, Device):
            if qdq_file is not None:
                qdq_notes.note_chip_weights(network, qdq_file.layers_with_quantized_weights())
            result = ChipConversion.of(converter.convert(network, samples, target, widths), policy)
        else:
            result = int8_result.convert(network, samples, calibration is not None, qdq_file)
        if qdq_file is not None:
            runtime_check.check_rounding(qdq_file, samples, result.snr)
        poor_results.warn_if_poor(result, network)
        return result
