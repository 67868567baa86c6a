"""A classifier's accuracy, as the chip will have it."""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bittrue.files import BittrueError, InputError, values
from bittrue.files.values import Array
from bittrue.graph.model import Model, Runner
from bittrue.graph.ops import Int64Array
from bittrue.layers.training import distributed

_MOST_CLASSES = 8192  # the confusion matrix has the square of this


@dataclass(frozen=True)
class Evaluation:
    count: int  # of samples
    top1: float  # a fraction
    top5: float
    confusion: Int64Array = field(repr=False)  # rows are labels, columns are predictions
    seconds: float
    engine: str

    @property
    def samples_per_second(self) -> float:
        return self.count / self.seconds

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "confusion": self.confusion.tolist(), "samples_per_second": self.samples_per_second}


def _class_indices(labels: Array, count: int, shape: tuple[int, ...]) -> Int64Array:
    """Labels as (inputs, positions), for scores of `shape`: (classes,), or (classes, H, W) in segmentation."""
    classes, positions = shape[0], math.prod(shape[1:])
    if labels.shape == (count, classes) and classes > 1 and positions == 1:
        if not (np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all()):
            raise InputError("the labels have a column for each class, but are not one-hot. Give class indices.")
        labels = labels.argmax(1)
    if labels.size != count * positions or (labels.ndim and len(labels) != count):
        raise InputError(
            f"{count} inputs with scores of shape {shape} have labels of shape {labels.shape}. Give one class each."
        )
    wrong = ~((labels >= 0) & (labels < classes) & (labels == np.floor(labels)))
    if wrong.any():
        raise InputError(
            f"a label is {labels[wrong].flat[0]}, and the model has classes 0..{classes - 1}. Check the labels."
        )
    return labels.astype(np.int64).reshape(count, positions)


class _Totals:
    def __init__(self, classes: int) -> None:
        self.count, self.in_top5, self.confusion = 0, 0, np.zeros((classes, classes), np.int64)
        self.failure: str | None = None

    def add(self, scores: Array, labels: Int64Array) -> None:
        """Of equal scores the lower class wins, as with `argmax`."""
        scores = scores.reshape(len(scores), len(self.confusion), labels.shape[1])
        own = np.take_along_axis(scores, labels[:, None], 1)
        lower = np.arange(len(self.confusion))[:, None] < labels[:, None]
        self.in_top5 += int((((scores > own) | ((scores == own) & lower)).sum(1) < 5).sum())
        np.add.at(self.confusion, (labels, scores.argmax(1)), 1)
        self.count += len(scores)


def evaluate(model: Model, engine: Runner, batches: Iterable[Any], split: bool = True) -> Evaluation:
    """The total of all processes. With `split`, each is given all the data and takes its part."""
    shape, axis = model.output_shapes[0], -1 if model.target.is_standard else 1  # of the classes
    shape = (*shape[-1:], *shape[:-1]) if axis < 0 else shape
    if not shape or not 0 < shape[0] <= _MOST_CLASSES:
        raise InputError(
            f"the model's first output is no list of up to {_MOST_CLASSES} class scores. Use `run` instead."
        )
    distributed.join_if_launched()
    rank, ranks = distributed.position() if split else (0, 1)
    if model.carried and distributed.position()[1] > 1:
        raise InputError("a sequence cannot be shared among processes. Evaluate it in one.")
    totals, seen, start = _Totals(shape[0]), 0, time.perf_counter()
    try:
        for batch in batches:
            if not isinstance(batch, tuple | list) or len(batch) != 2:
                raise InputError("a batch is no (inputs, labels) pair. For one batch, give [(inputs, labels)].")
            several = isinstance(batch[0], list) and len(model.input_shapes) > 1  # a DataLoader's form of a tuple
            inputs = values.as_shaped(tuple(batch[0]) if several else batch[0], model.input_shapes)
            labels = _class_indices(values.as_array(batch[1]), len(inputs[0]), shape)
            own = slice((rank - seen) % ranks, None, ranks)
            seen += len(labels)
            if len(labels[own]):
                totals.add(np.moveaxis(engine.run([x[own] for x in inputs]).outputs[0], axis, 1), labels[own])
    except BittrueError as error:
        totals.failure = str(error)  # raised below in every process, so that none is left waiting
    parts = distributed.from_every_rank(totals)
    if failure := next((part.failure for part in parts if part.failure), None):
        raise InputError(failure)
    confusion = np.sum([part.confusion for part in parts], 0)
    if not (labelled := int(confusion.sum())):
        raise InputError("there were no samples to evaluate. Has the iterator been used up?")
    top1, top5 = int(confusion.trace()) / labelled, sum(part.in_top5 for part in parts) / labelled
    return Evaluation(
        sum(part.count for part in parts), top1, top5, confusion, time.perf_counter() - start, engine.name
    )
