"""A model's score as the chip will have it, and its float model's beside that."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from bittrue.files import BittrueError, InputError, place, values
from bittrue.files.values import Arrays
from bittrue.graph.coding import Coding
from bittrue.graph.model import Model, Runner
from bittrue.graph.ops import Int64Array
from bittrue.layers.training import distributed
from bittrue.simulator.analysis import scored_outputs
from bittrue.simulator.analysis.metrics import Classes, Metrics, Scoring, as_json

Predictor = Callable[[Arrays], Arrays]  # from a batch of the data to the outputs that are scored


@dataclass(frozen=True)
class Evaluation:
    count: int  # of samples
    top1: float | None  # a fraction. This and the next two are None unless the metric is top1 or iou
    top5: float | None
    confusion: Int64Array | None = field(repr=False)  # rows are labels, columns are predictions
    seconds: float  # without the float model's
    engine: str
    metrics: Metrics
    float_metrics: Metrics | None

    @property
    def samples_per_second(self) -> float:
        return self.count / self.seconds

    def to_json(self) -> dict[str, Any]:
        return {
            **vars(self),
            "confusion": None if self.confusion is None else self.confusion.tolist(),
            "metrics": as_json(self.metrics),
            "float_metrics": as_json(self.float_metrics),
            "samples_per_second": self.samples_per_second,
        }


def _checked(batches: Iterable[Any], model: Model, coding: Coding | None) -> Iterator[tuple[Arrays, Any]]:
    for batch in batches:
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            raise InputError("a batch is no (inputs, labels) pair. For one batch, give [(inputs, labels)].")
        several = isinstance(batch[0], list) and len(model.input_shapes) > 1  # a DataLoader's form of a tuple
        given = tuple(batch[0]) if several else batch[0]
        inputs = coding.floats(given) if coding else values.as_shaped(given, model.input_shapes)
        if len(inputs[0]):
            yield inputs, batch[1]


def _share(batches: Iterable[tuple[Arrays, Any]], by_row: bool) -> Iterator[tuple[Arrays, Any]]:
    """This process's part of the data: some rows of each batch, or some of the batches."""
    (rank, ranks), seen = distributed.position(), 0
    for index, (inputs, labels) in enumerate(batches):
        count = len(inputs[0])
        if by_row and (labels := values.as_array(labels)).shape[:1] == (count,):
            if range(count)[own := slice((rank - seen) % ranks, None, ranks)]:
                yield [x[own] for x in inputs], labels[own]
            seen += count
        elif index % ranks == rank:
            yield inputs, labels


def evaluate(
    model: Model,
    engine: Runner,
    batches: Iterable[Any],
    scoring: Scoring,
    split: bool = True,
    coding: Coding | None = None,
    float_model: Predictor | None = None,
    is_encoded: bool = False,
) -> Evaluation:
    """The total of all processes. With `split`, each is given all the data and takes its part.

    With a `coding`, the data is the float model's, unless it `is_encoded` already.
    """
    scored = scored_outputs.plan(model, scoring, coding, is_encoded)
    encoding = None if is_encoded else coding

    def predict(inputs: Arrays) -> Arrays:
        if encoding is not None:
            inputs = values.as_shaped(encoding.encoded(inputs), model.input_shapes)
        return scored.convert(engine.run(inputs).outputs)

    distributed.join_if_launched()
    is_shared = distributed.position()[1] > 1
    if model.single_step and is_shared:
        raise InputError("a sequence cannot be shared among processes. Evaluate it in one.")
    if is_shared and not scoring.is_built_in:
        # An object would report its own share, and torchmetrics' mAP aborts where the shares differ in size.
        raise InputError("a metric of your own cannot be shared among processes. Evaluate in one, without torchrun.")
    chip, *beside = scored.scoring.start(2 if float_model else 1, scored.channel_axis)
    pairs = _checked(batches, model, encoding)
    if split and is_shared:
        # Floating point may round a row differently in another batch.
        pairs = _share(pairs, by_row=not (coding or float_model or model.tail))
    count, failure, start = 0, None, time.perf_counter()
    try:
        for inputs, labels in pairs:
            chip.add(predict(inputs), labels)
            count += len(inputs[0])
            if float_model:
                paused = time.perf_counter()
                with place("the float model"):
                    outputs = float_model(inputs)  # in the chip's numbers, unless the data is real
                    beside[0].add(outputs if encoding else scored.convert(outputs), labels)
                start += time.perf_counter() - paused
    except BittrueError as error:
        failure = error  # raised below in every process, so that none is left waiting
    counts, failures = zip(*distributed.from_every_rank((count, failure and str(failure))))
    if message := next(filter(None, failures), None):
        raise InputError(message) from failure
    if not any(counts):
        raise InputError("there were no samples to evaluate. Has the iterator been used up?")
    for score in (chip, *beside):
        score.gather()
    accuracy, confusion = (chip.accuracy(), chip.confusion) if isinstance(chip, Classes) else ({}, None)
    top1, top5 = accuracy.get("top1"), accuracy.get("top5")
    metrics, seconds = chip.result(), time.perf_counter() - start
    return Evaluation(
        sum(counts), top1, top5, confusion, seconds, engine.name, metrics, beside[0].result() if beside else None
    )
