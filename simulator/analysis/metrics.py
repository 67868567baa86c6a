"""Scores of outputs against labels, taken a batch at a time."""

import math
from dataclasses import dataclass
from fractions import Fraction
from numbers import Integral, Real
from typing import Any

import numpy as np

from bittrue.files import InputError, suggest, values
from bittrue.files.values import Array, Arrays, Shape
from bittrue.graph.ops import Int64Array
from bittrue.layers.training import distributed

_MOST_CLASSES = 8192  # the confusion matrix has the square of this

Metrics = dict[str, float]  # the main one first


def as_json(metrics: Metrics | None) -> dict[str, float | None] | None:
    """JSON has no NaN."""
    return None if metrics is None else {name: x if math.isfinite(x) else None for name, x in metrics.items()}


def as_text(name: str, value: float) -> str:
    return format(value, ".2%" if name in ("top1", "top5", "iou") else ".6g")


@dataclass(frozen=True)
class Scoring:
    """What is to be measured."""

    metric: Any = "top1"  # the name of a built-in one, or the user's own
    ignore_label: int | None = None
    unfold: int = 1
    threshold: float | None = None  # above which a single score means class 1

    def __post_init__(self) -> None:
        if isinstance(self.metric, str) and self.metric not in BUILT_IN:
            raise InputError(f"unknown metric '{self.metric}'. {suggest(self.metric, [*BUILT_IN, 'FILE.py:NAME'])}")
        if not isinstance(self.unfold, Integral) or self.unfold < 1:
            raise InputError(f"unfold is {self.unfold!r}. Give the ratio that the output is folded by, such as 4.")
        if self.ignore_label is not None and not isinstance(self.ignore_label, Integral):
            raise InputError(f"the label to ignore is {self.ignore_label!r}. Give one whole number, such as 255.")
        if self.ignore_label is not None and not self.is_of_classes:
            raise InputError("only the metrics top1 and iou can ignore a label. Leave that option out.")
        if self.threshold is not None and not (isinstance(self.threshold, Real) and math.isfinite(self.threshold)):
            raise InputError(f"the threshold is {self.threshold!r}. Give a finite number, such as 0 or 0.5.")
        if self.threshold is not None and not self.is_of_classes:
            raise InputError("only the metrics top1 and iou take a threshold. Leave that option out.")

    @property
    def is_of_classes(self) -> bool:
        return self.is_built_in and BUILT_IN[self.metric] is Classes

    @property
    def is_built_in(self) -> bool:
        return isinstance(self.metric, str)

    def start(self, count: int, axis: int | None) -> "list[Score]":
        """So many empty scores, for outputs with their channels on `axis`. With None, the labels tell the axis."""
        if self.is_built_in:
            return [BUILT_IN[self.metric](self, axis) for _ in range(count)]
        from bittrue.simulator.analysis import own_metric

        return [own_metric.OwnMetric(self, axis, x) for x in own_metric.instances(self.metric, count)]


class Score:
    """One model's running total."""

    higher_is_better = True

    def __init__(self, scoring: Scoring, axis: int | None) -> None:
        self.scoring, self.axis = scoring, axis

    def add(self, outputs: Arrays, labels: Any) -> None:
        raise NotImplementedError

    def gather(self) -> None:
        """Take in the other processes' totals. All of them must call this."""

    def result(self) -> Metrics:
        raise NotImplementedError

    def unfolded(self, y: Array) -> Array:
        """As `ai8x.unfold_batch`, which needs torch."""
        ratio, axis = self.scoring.unfold, self.axis or 1
        if ratio == 1:
            return y
        if y.ndim != 4 or y.shape[axis] < ratio**2:
            raise InputError(
                f"the first output has shape {y.shape[1:]}, and an image that is folded by {ratio} has at least "
                f"{ratio**2} channels. Give the ratio that ai8x.fold had, or leave out unfold."
            )
        y = np.moveaxis(y, axis, 1)
        channels, (height, width) = y.shape[1] // ratio**2, y.shape[2:]
        cells = y[:, : channels * ratio**2].reshape(-1, ratio, ratio, channels, height, width)
        return np.moveaxis(
            cells.transpose(0, 3, 4, 1, 5, 2).reshape(-1, channels, height * ratio, width * ratio), 1, axis
        )


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _fits(labels: Array, shape: Shape) -> bool:
    """Whether each input's labels have this shape. Axes of size 1 do not count, since they reorder nothing."""
    return _squeezed(labels.shape[1:]) == _squeezed(shape)


class Classes(Score):
    """Top-1, top-5 and IoU. Of equal scores the lower class wins, as with `argmax`."""

    def __init__(self, scoring: Scoring, axis: int | None) -> None:
        super().__init__(scoring, axis)
        self.in_top5, self.confusion = 0, np.zeros((0, 0), np.int64)

    def _indices(self, labels: Array, scores: Array) -> Array:
        """Labels as (inputs, positions), for scores of (inputs, classes), or (inputs, classes, H, W)."""
        count, classes, positions = len(scores), scores.shape[1], math.prod(scores.shape[2:])
        if labels.shape == (count, classes) and classes > 1 and positions == 1:
            if not (np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all()):
                raise InputError(
                    "the labels have a column for each class, but are not one-hot. Give class indices, or for a "
                    "regression use the metric mse."
                )
            labels = labels.argmax(1)
        if labels.shape[:1] in ((count,), ()) and labels.size == count * positions and _fits(labels, scores.shape[2:]):
            return labels.reshape(count, positions)
        remedy = "Give one class each."
        if positions > 1:
            remedy = f"Give one class each for every position, in the shape {(count, *scores.shape[2:])}."
        ratio = math.isqrt(labels.size // (count * positions))
        if scores.ndim == 4 and ratio > 1 and labels.shape[-2:] == tuple(ratio * x for x in scores.shape[2:]):
            remedy += f" If the output is folded, pass --unfold {ratio * self.scoring.unfold}."
        raise InputError(
            f"{count} inputs with scores of shape {scores.shape[1:]} have labels of shape {labels.shape}. {remedy}"
        )

    def _class_axis(self, scores: Array, labels: Array) -> int:
        if self.axis is not None:
            return self.axis
        is_first = _fits(labels, scores.shape[2:])
        is_last = scores.ndim > 2 and _fits(labels, scores.shape[1:-1])
        if is_first and is_last and scores.shape[1] > 1 and len(_squeezed(scores.shape[1:])) > 1:
            raise InputError(
                f"the first output has shape {scores.shape[1:]}, and neither the model nor the labels tell whether "
                "its classes are first or last. Use a metric of your own, which gets the output as it is."
            )
        return -1 if is_last and not is_first else 1

    def _class_scores(self, y: Array, labels: Array) -> Array:
        """Scores with the classes on axis 1. A single score becomes two, of which the threshold picks the winner."""
        threshold = self.scoring.threshold
        if threshold is None:
            if y.ndim == 1 or y.shape[self._class_axis(y, labels)] == 1:
                raise InputError(
                    "the model's first output is a single score, and no sigmoid at its end tells where class 1 starts. "
                    "Pass --threshold 0 for a logit, or --threshold 0.5 for a probability (threshold= in Python). "
                    "For a regression, use the metric mse."
                )
            return np.moveaxis(y, self._class_axis(y, labels), 1)
        if not _fits(labels, y.shape[1:]):
            raise InputError(
                f"the first output has shape {y.shape}, and the labels {labels.shape}. With a threshold, each score "
                "needs a label of 0 or 1, in the same shape. A model with a score for each class takes no threshold."
            )
        is_positive = (y > np.float64(threshold)).reshape(len(y), *_squeezed(y.shape[1:]))
        return np.stack([~is_positive, is_positive], 1)

    def _require_classes(self, labels: Array, classes: int) -> None:
        wrong = labels[~((labels >= 0) & (labels < classes) & (labels == np.floor(labels)))]
        if not wrong.size:
            return
        remedy = "Check the labels. If that one stands for no class, pass it as --ignore-label."
        if self.scoring.threshold is not None:
            remedy = "Save the labels as 0 and 1, also for a mask that is stored as 0 and 255."
        raise InputError(f"a label is {wrong[0]}, and the model has classes 0..{classes - 1}. {remedy}")

    def add(self, outputs: Arrays, labels: Any) -> None:
        labels = values.as_array(labels)
        scores = self._class_scores(self.unfolded(outputs[0]), labels)
        classes = scores.shape[1]
        if not 0 < classes <= _MOST_CLASSES:
            raise InputError(
                f"the model's first output is no list of up to {_MOST_CLASSES} class scores. Use another metric."
            )
        labels = self._indices(labels, scores)
        kept = np.not_equal(labels, math.nan if self.scoring.ignore_label is None else self.scoring.ignore_label)
        self._require_classes(labels[kept], classes)
        labels = np.where(kept, labels, 0).astype(np.int64)
        scores = scores.reshape(len(scores), classes, labels.shape[1])
        own = np.take_along_axis(scores, labels[:, None], 1)
        lower = np.arange(classes)[:, None] < labels[:, None]
        self.in_top5 += int((kept & (((scores > own) | ((scores == own) & lower)).sum(1) < 5)).sum())
        if not self.confusion.size:
            self.confusion = np.zeros((classes, classes), np.int64)
        np.add.at(self.confusion, (labels[kept], scores.argmax(1)[kept]), 1)

    def gather(self) -> None:
        parts = [part for part in distributed.from_every_rank((self.in_top5, self.confusion)) if part[1].size]
        self.in_top5, self.confusion = sum(x for x, _ in parts), np.sum([x for _, x in parts], 0)

    def accuracy(self) -> Metrics:
        if not (labelled := int(self.confusion.sum())):
            raise InputError(f"every label is {self.scoring.ignore_label}, which is ignored. Check the labels.")
        return {"top1": int(self.confusion.trace()) / labelled, "top5": self.in_top5 / labelled}

    def result(self) -> Metrics:
        accuracy = self.accuracy()
        return {"iou": _mean_iou(self.confusion)} if self.scoring.metric == "iou" else accuracy


def _mean_iou(confusion: Int64Array) -> float:
    both = confusion.diagonal()
    either = confusion.sum(0) + confusion.sum(1) - both
    return float((both[either > 0] / either[either > 0]).mean())


class SquaredError(Score):
    higher_is_better = False

    def __init__(self, scoring: Scoring, axis: int | None) -> None:
        super().__init__(scoring, axis)
        self.total, self.size = Fraction(), 0  # a sum of floats would depend on the order of the samples

    @np.errstate(over="ignore", invalid="ignore")
    def add(self, outputs: Arrays, labels: Any) -> None:
        y, labels = self.unfolded(outputs[0]), np.atleast_1d(values.as_array(labels))
        if len(labels) != len(y) or not _fits(labels, y.shape[1:]):
            raise InputError(
                f"the first output has shape {y.shape}, and the labels {labels.shape}. Give a label for each value."
            )
        errors = np.subtract(y, labels.reshape(y.shape), dtype=np.float64, order="C").reshape(len(y), -1)
        sums = np.square(errors).sum(1)
        if not np.isfinite(sums).all():
            raise InputError("the labels or the outputs hold NaN or infinity. Check how they were prepared.")
        self.total += sum(map(Fraction, sums.tolist()))
        self.size += y.size

    def gather(self) -> None:
        totals, sizes = zip(*distributed.from_every_rank((self.total, self.size)))
        self.total, self.size = sum(totals, Fraction()), sum(sizes)

    def result(self) -> Metrics:
        return {"mse": float(self.total / self.size)}


BUILT_IN: dict[str, type[Score]] = {"top1": Classes, "iou": Classes, "mse": SquaredError}
