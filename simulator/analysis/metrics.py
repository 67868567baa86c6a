"""Which metric the user asked for, with its options, and how its results are shown.

`Scoring` checks the options and makes the running totals: those of `scores.py`, or an `own_metric.OwnMetric`.
"""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from bittrue.files import InputError, suggest
from bittrue.files.labels import Classes
from bittrue.simulator.analysis.scores import ClassScore, IouScore, Metrics, Score, ScoreOptions, SquaredError

_BUILT_IN: dict[str, type[Score]] = {"top1": ClassScore, "iou": IouScore, "mse": SquaredError}
_PERCENTAGES = ("top1", "top5", "iou")


def as_json(metrics: Metrics | None) -> dict[str, float | None] | None:
    """JSON has no NaN or infinity, so those become null."""
    if metrics is None:
        return None
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}


def as_text(name: str, value: float) -> str:
    return format(value, ".2%" if name in _PERCENTAGES else ".6g")


@dataclass(frozen=True)
class Scoring:
    """What is to be measured."""

    metric: Any = "top1"  # the name of a built-in one, or the user's own
    ignore_label: int | None = None
    unfold: int = 1  # the ratio by which `ai8x.fold` folded the first output
    threshold: float | None = None  # above which a single score means class 1
    classes: Classes | None = None  # set if the labels were names

    def __post_init__(self) -> None:
        if self.is_built_in and self.metric not in _BUILT_IN:
            raise InputError(f"unknown metric '{self.metric}'. {suggest(self.metric, [*_BUILT_IN, 'FILE.py:NAME'])}")
        if not isinstance(self.unfold, Integral) or self.unfold < 1:
            raise InputError(f"unfold is {self.unfold!r}. Give the ratio that the output is folded by, such as 4.")
        if self.ignore_label is not None:
            if not isinstance(self.ignore_label, Integral):
                raise InputError(f"the label to ignore is {self.ignore_label!r}. Give one whole number, such as 255.")
            if not self.is_of_classes:
                raise InputError("only the metrics top1 and iou can ignore a label. Leave that option out.")
        if self.classes is not None and self.is_built_in and not self.is_of_classes:
            raise InputError(f"{self.classes.origin}: gives classes, and {self.metric} needs numbers. Give --labels.")
        if self.threshold is not None:
            if not (isinstance(self.threshold, Real) and math.isfinite(self.threshold)):
                raise InputError(f"the threshold is {self.threshold!r}. Give a finite number, such as 0 or 0.5.")
            if not self.is_of_classes:
                raise InputError("only the metrics top1 and iou take a threshold. Leave that option out.")

    @property
    def is_built_in(self) -> bool:
        return isinstance(self.metric, str)

    @property
    def is_of_classes(self) -> bool:
        """Whether the metric is top1 or iou, whose labels are classes."""
        return self.is_built_in and issubclass(_BUILT_IN[self.metric], ClassScore)

    def new_scores(self, count: int, channel_axis: int | None) -> list[Score]:
        """An empty running total for each of `count` models. With no `channel_axis`, the labels' shape tells it."""
        options = ScoreOptions(channel_axis, self.ignore_label, self.unfold, self.threshold, self.classes)
        if self.is_built_in:
            return [_BUILT_IN[self.metric](options) for _ in range(count)]
        from bittrue.simulator.analysis import own_metric  # which needs torch

        return [own_metric.OwnMetric(options, metric) for metric in own_metric.instances(self.metric, count)]
