"""`bittrue evaluate`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bittrue.cli import options
from bittrue.cli import output as out
from bittrue.cli.options import ModelOptions, takes_model

if TYPE_CHECKING:
    from bittrue.simulator.analysis.evaluation import Evaluation
    from bittrue.simulator.analysis.scores import Metrics

_TITLES = {"top1": "top-1", "top5": "top-5"}
_WIDEST_MATRIX = 24
_LABELS = "Each input's label: numbers, names or one-hot. Default: the labels of the inputs' folder or dataset."
_FLOAT = (
    "Also score the float model: its ONNX or TFLite file, the weights for --float-model, or for an ai8x model the "
    "checkpoint from before quantization."
)


def _show_confusion(matrix: list[list[int]], names: Sequence[str]) -> None:
    """The whole matrix, or the ten commonest mistakes if it is too wide for a terminal. `names` may be empty."""
    titles = [str(number) for number in range(len(matrix))]
    for number, name in enumerate(names):
        if name != titles[number]:
            titles[number] += f" {name}"
    if len(matrix) <= _WIDEST_MATRIX:
        headings = ["label \\ predicted", *(f">{predicted}" for predicted in range(len(matrix)))]
        out.table(headings, [[title, *row] for title, row in zip(titles, matrix)])
    else:
        mistakes = []
        for label, row in enumerate(matrix):
            mistakes += [
                (count, label, predicted) for predicted, count in enumerate(row) if predicted != label and count
            ]
        commonest = sorted(mistakes, reverse=True)[:10]
        rows = [(count, titles[label], titles[predicted]) for count, label, predicted in commonest]
        out.table([">most mistakes", ">label", ">predicted"], rows)
    out.say("")


def _in_one_line(metrics: "Metrics", with_top5: bool) -> str:
    from bittrue.simulator.analysis.metrics import as_text

    shown = [name for name in metrics if with_top5 or name != "top5"]
    return ", ".join(f"{_TITLES.get(name, name)} {as_text(name, metrics[name])}" for name in shown)


def _show(result: "Evaluation", class_names: Sequence[str]) -> None:
    if result.confusion is not None:
        _show_confusion(result.confusion.tolist(), class_names)
    with_top5 = result.confusion is None or len(result.confusion) > 5  # of up to five classes it is always 100%
    out.say(f"{_in_one_line(result.metrics, with_top5)}, on {result.count:,} samples")
    if result.float_metrics:
        out.say(f"{_in_one_line(result.float_metrics, with_top5)}, for the float model")
    out.say(f"{result.samples_per_second:,.0f} samples per second, engine {result.engine}")


@takes_model
def evaluate(
    model: ModelOptions,
    inputs: options.Inputs,
    labels: Annotated[Path | None, typer.Option(metavar="DATA", help=_LABELS)] = None,
    classes: options.ClassNames = None,
    metric: options.Metric = None,
    ignore_label: options.IgnoreLabel = None,
    unfold: options.Unfold = 1,
    threshold: options.Threshold = None,
    float_weights: Annotated[Path | None, typer.Option("--float", metavar="FILE", help=_FLOAT)] = None,
    float_model: Annotated[
        str | None, typer.Option(metavar="PLAIN.py", help="The float torch model. --arg is passed to its factory.")
    ] = None,
    engine: options.EngineName = None,
    sequence: options.AsSequence = False,
    reset: options.Reset = False,
    json: options.Json = None,
) -> None:
    """Measure accuracy with the device's exact arithmetic. Under torchrun, the processes share the work."""
    from bittrue.conversion.named_float_model import named_float_model
    from bittrue.layers.training import distributed
    from bittrue.simulator.analysis.evaluation import evaluate_files
    from bittrue.simulator.engines.registry import open_engine
    from bittrue.simulator.loading.scoring import open_scoring

    float_arguments = options.parse_arguments(model.arg)
    if float_model:  # --arg is then for its factory alone
        model = replace(model, arg=None)
    with open_scoring(metric or "top1", ignore_label, unfold, threshold) as scoring:
        choice = options.sequence_choice(sequence, reset)
        opened = model.open(inputs, is_decoded=not scoring.is_of_classes, sequence=choice)
        data = opened.require_inputs()
        answers = opened.labels(labels, classes)
        runner = open_engine(opened.model, engine)
        with named_float_model(model.source(), data, float_weights, float_model, float_arguments) as beside:
            result = evaluate_files(data, answers, runner, scoring, opened.coding, beside, out.with_progress)
    rank, _ = distributed.position()
    if rank == 0:
        _show(result, () if answers.classes is None else answers.classes.names)
        out.write_json(json, result.to_json())
