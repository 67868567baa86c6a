"""A model's score as the chip will have it, and its float model's beside that.

The data is read once, a batch at a time. Under `torch.distributed`, each process scores a share of it, and the totals
are added up at the end.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from bittrue.files import BittrueError, InputError, place, values
from bittrue.files.labels import Labels
from bittrue.files.values import Arrays
from bittrue.graph.coding import Coding
from bittrue.graph.model import Model, Runner
from bittrue.graph.ops import Int64Array
from bittrue.layers.training import distributed
from bittrue.simulator.analysis import scored_outputs
from bittrue.simulator.analysis.float_models import Predictor, open_float_model
from bittrue.simulator.analysis.metrics import Scoring, as_json
from bittrue.simulator.analysis.model_inputs import ModelInputs, Progress, without_progress
from bittrue.simulator.analysis.scored_outputs import ScoredOutputs
from bittrue.simulator.analysis.scores import ClassScore, Metrics, Score

LabelledBatch = tuple[Arrays, Any]


@dataclass(frozen=True)
class Evaluation:
    count: int  # of samples
    top1: float | None  # a fraction. This and the next two are None unless the metric is top1 or iou
    top5: float | None  # also None for a model that returns only the predicted class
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


def _checked_batches(batches: Iterable[Any], model: Model, encoding: Coding | None) -> Iterator[LabelledBatch]:
    """The user's batches as lists of arrays of the right shapes. Empty ones are dropped."""
    for batch in batches:
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            raise InputError("a batch is no (inputs, labels) pair. For one batch, give [(inputs, labels)].")
        given, labels = batch
        if isinstance(given, list) and len(model.input_shapes) > 1:
            given = tuple(given)  # a DataLoader turns the tuple of several inputs into a list
        inputs = encoding.floats(given) if encoding else values.as_shaped(given, model.input_shapes)
        if len(inputs[0]):
            yield inputs, labels


def _own_share(batches: Iterable[LabelledBatch], by_row: bool) -> Iterator[LabelledBatch]:
    """This process's part of the data: every n-th row if `by_row` and the labels allow it, or else every n-th batch."""
    rank, process_count = distributed.position()
    rows_seen = 0
    for index, (inputs, labels) in enumerate(batches):
        row_count = len(inputs[0])
        if by_row:
            labels = values.as_array(labels)
        if by_row and labels.shape[:1] == (row_count,):
            first_own_row = (rank - rows_seen) % process_count
            own_rows = slice(first_own_row, None, process_count)
            if first_own_row < row_count:
                yield [array[own_rows] for array in inputs], labels[own_rows]
            rows_seen += row_count
        elif index % process_count == rank:
            yield inputs, labels


def _require_shareable(model: Model, scoring: Scoring) -> None:
    if model.sequence is not False:
        raise InputError("a sequence cannot be shared among processes. Evaluate it in one.")
    if not scoring.is_built_in:
        # An object would report its own share, and torchmetrics' mAP aborts where the shares differ in size.
        raise InputError("a metric of your own cannot be shared among processes. Evaluate in one, without torchrun.")


def _total_count(own_count: int, own_failure: BittrueError | None) -> int:
    """The number of samples of all processes. If one has failed, all raise its error, so that none is left waiting."""
    own_message = None if own_failure is None else str(own_failure)
    reports = distributed.from_every_rank((own_count, own_message))
    for _, message in reports:
        if message:
            raise InputError(message) from own_failure
    total = sum(count for count, _ in reports)
    if not total:
        raise InputError("there were no samples to evaluate. Has the iterator been used up?")
    return total


def _result(scores: list[Score], scored: ScoredOutputs, count: int, seconds: float, engine: str) -> Evaluation:
    """`scores` has the chip's score, and then the float model's if there is one."""
    chip_score = scores[0]
    accuracy: Metrics = {}
    confusion = None
    if isinstance(chip_score, ClassScore):
        accuracy = scored.reported(chip_score.accuracy())
        confusion = chip_score.confusion
    return Evaluation(
        count=count,
        top1=accuracy.get("top1"),
        top5=accuracy.get("top5"),
        confusion=confusion,
        seconds=seconds,
        engine=engine,
        metrics=scored.reported(chip_score.result()),
        float_metrics=scored.reported(scores[1].result()) if len(scores) > 1 else None,
    )


def evaluate(
    model: Model,
    engine: Runner,
    batches: Iterable[Any],
    scoring: Scoring,
    split: bool = True,
    coding: Coding | None = None,
    float_model: Predictor | None = None,
    is_encoded: bool = False,
    read_inputs: Callable[[Arrays], Arrays] | None = None,
) -> Evaluation:
    """The total of all processes. With `split`, each is given all the data and takes its part.

    With a `coding`, the data is the float model's, unless it `is_encoded` already. Each batch goes through
    `read_inputs` first.
    """
    scored = scored_outputs.plan(model, scoring, coding, is_encoded)
    encoding = None if is_encoded else coding

    def chip_outputs(inputs: Arrays) -> Arrays:
        if encoding is not None:
            inputs = values.as_shaped(encoding.encoded(inputs), model.input_shapes)
        return scored.decode(engine.run(inputs).outputs)

    def float_outputs(predict: Predictor, inputs: Arrays) -> Arrays:
        outputs = predict(inputs)
        # On encoded data, the float model answers in the chip's numbers.
        return outputs if encoding is not None else scored.decode(outputs)

    distributed.join_if_launched()
    _, process_count = distributed.position()
    if process_count > 1:
        _require_shareable(model, scoring)
    scores = scored.scoring.new_scores(2 if float_model else 1, scored.channel_axis)
    own_batches = _checked_batches(batches, model, encoding)
    if split and process_count > 1:
        # Floating point may round a row differently in another batch, so such batches are kept whole.
        uses_floating_point = bool(coding or float_model or model.tail)
        own_batches = _own_share(own_batches, by_row=not uses_floating_point)

    own_count = 0
    failure = None
    float_model_seconds = 0.0
    start = time.perf_counter()
    try:
        for given, labels in own_batches:
            inputs = given if read_inputs is None else read_inputs(given)
            scores[0].add(scored.as_scores(chip_outputs(inputs)), labels)
            own_count += len(inputs[0])
            if float_model:
                float_model_start = time.perf_counter()
                with place("the float model"):
                    scores[1].add(scored.as_scores(float_outputs(float_model, inputs)), labels)
                float_model_seconds += time.perf_counter() - float_model_start
    except BittrueError as error:
        failure = error
    count = _total_count(own_count, failure)
    for score in scores:
        score.gather()
    seconds = time.perf_counter() - start - float_model_seconds
    return _result(scores, scored, count, seconds, engine.name)


def evaluate_files(
    inputs: ModelInputs,
    labels: Labels,
    engine: Runner,
    scoring: Scoring,
    coding: Coding | None = None,
    float_model: Any = None,
    progress: Progress = without_progress,
    split: bool = True,
) -> Evaluation:
    """`evaluate` on files. `coding` is a converted model's, even if the files hold encoded data."""
    is_real = inputs.coding is not None
    predictor = None if float_model is None else open_float_model(float_model, inputs.model, is_real)
    # The float model needs real data as it is stored, so encoding is left to `evaluate`.
    input_batches = inputs.real_batches() if is_real else inputs.batches()
    label_batches = inputs.label_batches(labels, several=not scoring.is_built_in)
    scoring = replace(scoring, classes=labels.classes)
    batches = zip(progress(input_batches, inputs.count, "Evaluating"), label_batches, strict=True)
    return evaluate(inputs.model, engine, batches, scoring, split, coding, predictor, is_encoded=not is_real)
