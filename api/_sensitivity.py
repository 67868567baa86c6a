"""`bittrue.sensitivity`."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from bittrue.importer.batches import inputs_in
from bittrue.layers.modes import unwrap
from bittrue.simulator.analysis import sensitivity as noise


def sensitivity(float_model: nn.Module, chip_model: nn.Module, batches: Iterable[Any]) -> noise.Sensitivity:
    """Each layer's signal-to-quantization-noise ratios, saturation and unused range, worst first.

    Both models are of one architecture of chip layers. A batch is an input or an `(input, label)` pair, in the
    chip's range or, as floats, in the training range -1..1.
    """
    return noise.sensitivity(float_model, chip_model, inputs_in(batches, unwrap(float_model)))
