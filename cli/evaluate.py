from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from bittrue.cli import options
from bittrue.cli import output as out
from bittrue.cli.options import ModelOptions, takes_model
from bittrue.files import InputError

if TYPE_CHECKING:
    from bittrue.graph.model import Model
    from bittrue.simulator.analysis.evaluation import Evaluation

_WIDEST_MATRIX = 24
_FLOAT = "Also score the float model: a trained checkpoint. For a converted model, its ONNX file or its weights."


def _show_confusion(rows: list[list[int]]) -> None:
    if len(rows) <= _WIDEST_MATRIX:
        out.table(
            ["label \\ predicted", *(f">{k}" for k in range(len(rows)))], [[k, *row] for k, row in enumerate(rows)]
        )
    else:
        mistakes = [
            (count, k, other) for k, row in enumerate(rows) for other, count in enumerate(row) if other != k and count
        ]
        out.table([">most mistakes", ">label", ">predicted"], sorted(mistakes, reverse=True)[:10])
    out.say("")


def _show(result: "Evaluation") -> None:
    from bittrue.simulator.analysis.metrics import Metrics, as_text

    def line(metrics: Metrics) -> str:
        titles = {"top1": "top-1", "top5": "top-5"}
        return ", ".join(f"{titles.get(name, name)} {as_text(name, x)}" for name, x in metrics.items())

    if result.confusion is not None:
        _show_confusion(result.confusion.tolist())
    out.say(f"{line(result.metrics)}, on {result.count:,} samples")
    if result.float_metrics:
        out.say(f"{line(result.float_metrics)}, for the float model")
    out.say(f"{result.samples_per_second:,.0f} samples per second, engine {result.engine}")


@contextmanager
def _float_model(
    model: ModelOptions, opened: "Model", weights: Path | None, plain: str | None, is_converted: bool
) -> Iterator[Any]:
    """What `bittrue.evaluate` takes as `float_model`."""
    from bittrue.simulator.loading.provided_modules import provided
    from bittrue.simulator.loading.sources import load_module

    is_onnx = weights is not None and weights.suffix.lower() == ".onnx"
    if plain and (weights is None or is_onnx):
        raise InputError(f"--float-model {plain}: needs its weights as --float FILE. An ONNX file needs only --float.")
    if (plain or is_onnx) and not is_converted:
        raise InputError(
            f"{plain or weights}: can be scored only beside a model that bittrue convert wrote, on float inputs. "
            "Give those, with --input-range real, or as --float the trained checkpoint of the chip's model."
        )
    if weights is None or is_onnx:
        yield weights
    elif plain:
        from bittrue.conversion.from_torch.loading import float_model
        from bittrue.targets.max7800x.devices import MAX78000, Device

        chip = opened.target if isinstance(opened.target, Device) else MAX78000
        with float_model(plain, weights, options.parse_arguments(model.arg), provided(), chip) as module:
            yield module
    elif is_converted:
        raise InputError(f"{weights}: does not tell which model it is of. Add --float-model PLAIN.py[:factory].")
    else:
        yield load_module(model.source(simulate=False, checkpoint=weights), [opened.input_shapes])[0]


@takes_model
def evaluate(
    model: ModelOptions,
    inputs: options.Inputs,
    labels: Annotated[Path, typer.Option(metavar="Y.npy", help="The right answer for each input.")],
    metric: options.Metric = None,
    ignore_label: options.IgnoreLabel = None,
    unfold: options.Unfold = 1,
    threshold: options.Threshold = None,
    float_weights: Annotated[Path | None, typer.Option("--float", metavar="FILE", help=_FLOAT)] = None,
    float_model: Annotated[
        str | None, typer.Option(metavar="PLAIN.py", help="The model that was converted. --arg goes to its factory.")
    ] = None,
    engine: options.EngineName = None,
    sequence: options.AsSequence = False,
    json: options.Json = None,
) -> None:
    """Measure accuracy as the chip will have it. Under torchrun, the processes share the work."""
    from bittrue.layers.training import distributed
    from bittrue.simulator.analysis import evaluation
    from bittrue.simulator.analysis.float_models import open_float_model
    from bittrue.simulator.engines.registry import open_engine
    from bittrue.simulator.loading.scoring import open_scoring

    chip = replace(model, arg=None) if float_model else model
    with open_scoring(metric or "top1", ignore_label, unfold, threshold) as scoring:
        subject = chip.open(inputs, is_decoded=not scoring.is_of_classes, sequence=sequence)
        opened = subject.model
        data = subject.require_inputs()
        is_real = data.coding is not None
        coding = subject.origin.coding if subject.origin else None
        runner = open_engine(opened, engine)
        with _float_model(model, opened, float_weights, float_model, is_real) as trained:
            beside = None if trained is None else open_float_model(trained, opened, is_real)
            # The float model takes real data too, so `evaluate` encodes that itself.
            pieces = data.files.raw_batches(data.shapes) if is_real else data.batches()
            answers = options.labels_beside(labels, data, several=not scoring.is_built_in)
            batches = zip(out.with_progress(pieces, data.count, "Evaluating"), answers, strict=True)
            result = evaluation.evaluate(
                opened, runner, batches, scoring, coding=coding, float_model=beside, is_encoded=not is_real
            )
    if distributed.position()[0] == 0:
        _show(result)
        out.write_json(json, result.to_json())
