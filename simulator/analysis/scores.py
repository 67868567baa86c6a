"""The built-in metrics, as running totals that take a batch at a time.

Their memory does not grow with the data, and the totals of several processes add up to exactly that of one.
A *position* is a place in an output that has a class of its own: a pixel of a mask, or the whole of a classifier's
output.
"""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from bittrue.files import InputError, values
from bittrue.files.labels import Classes
from bittrue.files.values import Array, Arrays, Shape
from bittrue.layers.training import distributed

_MOST_CLASSES = 8192  # the confusion matrix has the square of this

Metrics = dict[str, float]  # by name, the main one first


@dataclass(frozen=True)
class ScoreOptions:
    """How a batch of the first output is to be read. `metrics.Scoring` explains the last four."""

    channel_axis: int | None  # None leaves it to the labels' shape
    ignore_label: int | None
    unfold: int
    threshold: float | None
    classes: Classes | None


class Score:
    """One model's running total."""

    higher_is_better = True

    def __init__(self, options: ScoreOptions) -> None:
        self.options = options

    def add(self, outputs: Arrays, labels: Any) -> None:
        raise NotImplementedError

    def gather(self) -> None:
        """Add the other processes' totals. All of them must call this."""

    def result(self) -> Metrics:
        raise NotImplementedError

    def unfolded(self, output: Array) -> Array:
        """Undo `ai8x.fold`, as `ai8x.unfold_batch` does, but without torch."""
        ratio = self.options.unfold
        if ratio == 1:
            return output
        axis = self.options.channel_axis or 1
        if output.ndim != 4 or output.shape[axis] < ratio**2:
            raise InputError(
                f"the first output has shape {output.shape[1:]}, and an image that is folded by {ratio} has at least "
                f"{ratio**2} channels. Give the ratio that ai8x.fold had, or leave out unfold."
            )
        folded = np.moveaxis(output, axis, 1)
        _, folded_channels, height, width = folded.shape
        channels = folded_channels // ratio**2
        # Each group of channels holds the pixels at one (row, column) offset within cells of ratio x ratio.
        by_offset = folded[:, : channels * ratio**2].reshape(-1, ratio, ratio, channels, height, width)
        image = by_offset.transpose(0, 3, 4, 1, 5, 2).reshape(-1, channels, height * ratio, width * ratio)
        return np.moveaxis(image, 1, axis)


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _have_shape(labels: Array, shape: Shape) -> bool:
    """Whether each input's labels have this shape. Axes of size 1 do not count, since they reorder nothing."""
    return _squeezed(labels.shape[1:]) == _squeezed(shape)


def _from_one_hot(labels: Array) -> Array:
    if not (np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all()):
        raise InputError(
            "the labels have a column for each class, but are not one-hot. Give class indices, or for a "
            "regression use the metric mse."
        )
    return labels.argmax(1)


def _ranks_of_labels(scores: Array, labels: Array) -> Array:
    """How many classes beat the right one. `scores` is (inputs, classes, positions), `labels` (inputs, positions)."""
    right_scores = np.take_along_axis(scores, labels[:, None], 1)
    is_lower_class = np.arange(scores.shape[1])[:, None] < labels[:, None]
    beats_label = (scores > right_scores) | ((scores == right_scores) & is_lower_class)
    return beats_label.sum(1)


class ClassScore(Score):
    """Top-1 and top-5 accuracy. Of equal scores the lower class wins, as with `argmax`."""

    def __init__(self, options: ScoreOptions) -> None:
        super().__init__(options)
        self.top5_count = 0
        self.confusion = np.zeros((0, 0), np.int64)  # it gets its size from the first batch

    def _class_axis(self, output: Array, labels: Array) -> int:
        if self.options.channel_axis is not None:
            return self.options.channel_axis
        can_be_first = _have_shape(labels, output.shape[2:])
        can_be_last = output.ndim > 2 and _have_shape(labels, output.shape[1:-1])
        axis_matters = output.shape[1] > 1 and len(_squeezed(output.shape[1:])) > 1
        if can_be_first and can_be_last and axis_matters:
            raise InputError(
                f"the first output has shape {output.shape[1:]}, and neither the model nor the labels tell whether "
                "its classes are first or last. Use a metric of your own, which gets the output as it is."
            )
        return -1 if can_be_last and not can_be_first else 1

    def _class_scores(self, output: Array, labels: Array) -> Array:
        """Scores with the classes on axis 1. A single score becomes two, of which the threshold picks the winner."""
        threshold = self.options.threshold
        if threshold is None:
            if output.ndim == 1 or output.shape[self._class_axis(output, labels)] == 1:
                raise InputError(
                    "the model's first output is a single score, and no sigmoid at its end tells where class 1 starts. "
                    "Pass --threshold 0 for a logit, or --threshold 0.5 for a probability (threshold= in Python). "
                    "For a regression, use the metric mse."
                )
            return np.moveaxis(output, self._class_axis(output, labels), 1)
        if not _have_shape(labels, output.shape[1:]):
            raise InputError(
                f"the first output has shape {output.shape}, and the labels {labels.shape}. With a threshold, each "
                "score needs a label of 0 or 1, in the same shape. A model with a score for each class takes no "
                "threshold."
            )
        is_positive = (output > np.float64(threshold)).reshape(len(output), *_squeezed(output.shape[1:]))
        return np.stack([~is_positive, is_positive], 1)

    def _labels_by_position(self, labels: Array, scores: Array) -> Array:
        """Labels as (inputs, positions), for scores of (inputs, classes), or (inputs, classes, H, W)."""
        input_count, class_count = scores.shape[:2]
        position_shape = scores.shape[2:]
        position_count = math.prod(position_shape)
        if labels.shape == (input_count, class_count) and class_count > 1 and position_count == 1:
            labels = _from_one_hot(labels)
        has_one_each = labels.shape[:1] in ((input_count,), ()) and labels.size == input_count * position_count
        if has_one_each and _have_shape(labels, position_shape):
            return labels.reshape(input_count, position_count)

        remedy = "Give one class each."
        if position_count > 1:
            remedy = f"Give one class each for every position, in the shape {(input_count, *position_shape)}."
        ratio = math.isqrt(labels.size // (input_count * position_count))
        if scores.ndim == 4 and ratio > 1 and labels.shape[-2:] == tuple(ratio * size for size in position_shape):
            remedy += f" If the output is folded, pass --unfold {ratio * self.options.unfold}."
        raise InputError(
            f"{input_count} inputs with scores of shape {scores.shape[1:]} have labels of shape {labels.shape}. "
            f"{remedy}"
        )

    def _require_classes(self, labels: Array, class_count: int) -> None:
        is_class = (labels >= 0) & (labels < class_count) & (labels == np.floor(labels))
        if is_class.all():
            return
        remedy = "Check the labels. If that one stands for no class, pass it as --ignore-label."
        if self.options.threshold is not None:
            remedy = "Save the labels as 0 and 1, also for a mask that is stored as 0 and 255."
        raise InputError(f"a label is {labels[~is_class][0]}, and the model has classes 0..{class_count - 1}. {remedy}")

    def add(self, outputs: Arrays, labels: Any) -> None:
        labels = values.as_array(labels)
        scores = self._class_scores(self.unfolded(outputs[0]), labels)
        class_count = scores.shape[1]
        if not 0 < class_count <= _MOST_CLASSES:
            raise InputError(
                f"the model's first output is no list of up to {_MOST_CLASSES} class scores. Use another metric."
            )
        if self.options.classes is not None:
            self.options.classes.require_count(class_count)
        labels = self._labels_by_position(labels, scores)
        scores = scores.reshape(len(scores), class_count, labels.shape[1])

        is_counted = np.ones(labels.shape, bool)
        if self.options.ignore_label is not None:
            is_counted = np.not_equal(labels, self.options.ignore_label)
        self._require_classes(labels[is_counted], class_count)
        labels = np.where(is_counted, labels, 0).astype(np.int64)  # an ignored label need not be a valid index

        is_in_top5 = _ranks_of_labels(scores, labels) < 5
        self.top5_count += int((is_counted & is_in_top5).sum())
        if not self.confusion.size:
            self.confusion = np.zeros((class_count, class_count), np.int64)
        predicted = scores.argmax(1)
        np.add.at(self.confusion, (labels[is_counted], predicted[is_counted]), 1)

    def gather(self) -> None:
        totals = distributed.from_every_rank((self.top5_count, self.confusion))
        self.top5_count = sum(top5_count for top5_count, _ in totals)
        # A process that had no share of the data has an empty matrix.
        self.confusion = np.sum([confusion for _, confusion in totals if confusion.size], 0)

    def accuracy(self) -> Metrics:
        label_count = int(self.confusion.sum())
        if not label_count:
            raise InputError(f"every label is {self.options.ignore_label}, which is ignored. Check the labels.")
        return {"top1": int(self.confusion.trace()) / label_count, "top5": self.top5_count / label_count}

    def result(self) -> Metrics:
        return self.accuracy()


class IouScore(ClassScore):
    """Intersection over union: the mean over the classes that occur in the labels or the predictions."""

    def result(self) -> Metrics:
        self.accuracy()  # raises if every label was ignored
        intersections = self.confusion.diagonal()
        unions = self.confusion.sum(0) + self.confusion.sum(1) - intersections
        occurs = unions > 0
        return {"iou": float((intersections[occurs] / unions[occurs]).mean())}


class SquaredError(Score):
    """The mean over all values of the first output."""

    higher_is_better = False

    def __init__(self, options: ScoreOptions) -> None:
        super().__init__(options)
        self.total = Fraction()  # a sum of floats would depend on the order of the samples
        self.value_count = 0

    @np.errstate(over="ignore", invalid="ignore")
    def add(self, outputs: Arrays, labels: Any) -> None:
        output = self.unfolded(outputs[0])
        labels = np.atleast_1d(values.as_array(labels))
        if len(labels) != len(output) or not _have_shape(labels, output.shape[1:]):
            raise InputError(
                f"the first output has shape {output.shape}, and the labels {labels.shape}. "
                "Give a label for each value."
            )
        errors = np.subtract(output, labels.reshape(output.shape), dtype=np.float64, order="C")
        sums_by_input = np.square(errors.reshape(len(output), -1)).sum(1)
        if not np.isfinite(sums_by_input).all():
            raise InputError("the labels or the outputs hold NaN or infinity. Check how they were prepared.")
        self.total += sum(map(Fraction, sums_by_input.tolist()))
        self.value_count += output.size

    def gather(self) -> None:
        totals = distributed.from_every_rank((self.total, self.value_count))
        self.total = sum((total for total, _ in totals), Fraction())
        self.value_count = sum(value_count for _, value_count in totals)

    def result(self) -> Metrics:
        return {"mse": float(self.total / self.value_count)}
