"""`bittrue.convert`."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from bittrue.conversion import converter
from bittrue.conversion.family import WeightRequest
from bittrue.conversion.result import Conversion
from bittrue.files import PathLike
from bittrue.targets.finding import find_target


def convert(
    model: nn.Module | PathLike,
    calibration: Any = None,
    device: str | int = "MAX78000",
    weight_bits: int = 8,
    *,
    max_weight_bytes: int | None = None,
    policy: Mapping[str, Any] | PathLike | None = None,
    portable: bool = True,
    activation_bits: int = 8,
    sensor: str | Sequence[str | None] | None = None,
) -> Conversion:
    """A float torch model, ONNX file or TFLite file, for a MAX7800x or for "tflite-micro". The model is left as it is.

    `calibration` is an iterable of batches of the model's inputs, and is read once. A batch is a tensor or an array,
    a tuple of several inputs, or either with labels. It may also be a path, as `--calibration` takes it.
    For "tflite-micro", a quantized ONNX file and an exported module with learned scales need none.
    On a MAX7800x, `max_weight_bytes` or a QAT `policy` gives each layer its own weight bits.
    For tflite-micro, the file is rewritten so that every build computes it alike, unless `portable` is false.
    There, `activation_bits` may be 16, for a network that loses too much in int8.
    `sensor` states how the float model's data is made from a sensor's integers x, as in "x/255", where the calibration
    does not show it. A calibration of integers then holds x. "none" treats the input like any other. Several inputs
    take a list.
    What the device cannot compute is refused, all in one error.
    """
    weights = WeightRequest(weight_bits, max_weight_bytes, policy)
    return converter.convert(model, calibration, find_target(device), weights, portable, activation_bits, sensor)
