"""`bittrue.convert`."""

from typing import Any

from torch import nn

from bittrue.importer.convert import converter
from bittrue.importer.convert.result import Conversion
from bittrue.targets.max7800x.devices import find_device


def convert(model: nn.Module, calibration: Any, device: str | int = "MAX78000", weight_bits: int = 8) -> Conversion:
    """A plain float model as chip layers, in quantization-aware mode. The model is left as it is.

    `calibration` is an iterable of batches of the model's inputs, and is read once. A batch is a tensor or an array,
    a tuple of several inputs, or either with labels. What the chip cannot compute is refused, all in one error.
    """
    return converter.convert(model, calibration, find_device(device), weight_bits)
