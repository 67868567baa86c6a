"""`bittrue.sensitivity`."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from bittrue.importer.batches import labelled_in
from bittrue.importer.modules import require_module
from bittrue.layers.modes import unwrap
from bittrue.simulator.analysis import sensitivity as noise
from bittrue.simulator.loading.scoring import open_scoring


def sensitivity(
    float_model: nn.Module,
    chip_model: nn.Module,
    batches: Iterable[Any],
    *,
    metric: Any = None,
    ignore_label: int | None = None,
    unfold: int = 1,
    threshold: float | None = None,
) -> noise.Sensitivity:
    """Each layer's signal-to-quantization-noise ratios, saturation and unused range, worst first.

    Both models are of one architecture of chip layers. A batch is an input or an `(input, label)` pair, in the
    chip's range or, as floats, in the training range -1..1.

    With labels, each layer also has `lost`: how much worse the float model scores when that layer alone is the
    chip's. The keywords are those of `evaluate`. Without any, labels that are no classes are passed over.
    """
    require_module(float_model, "sensitivity")
    require_module(chip_model, "sensitivity")
    is_asked = metric is not None or ignore_label is not None or unfold != 1 or threshold is not None
    with open_scoring("top1" if metric is None else metric, ignore_label, unfold, threshold) as scoring:
        pairs = labelled_in(batches, unwrap(float_model), paired=is_asked)
        return noise.sensitivity(float_model, chip_model, pairs, scoring if is_asked else None)
