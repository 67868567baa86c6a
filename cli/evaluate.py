from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from bittrue.cli import options
from bittrue.cli import output as out
from bittrue.cli.options import ModelOptions, takes_model
from bittrue.files import InputError, listing, place, warn

if TYPE_CHECKING:
    from bittrue.files.samples import InputFiles
    from bittrue.files.values import Shape
    from bittrue.graph.model import Model
    from bittrue.simulator.analysis.coding import Coding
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


def _coding_for(model: ModelOptions, files: "InputFiles") -> "Coding | None":
    """That of a converted model, if the files hold its float model's data."""
    import numpy as np

    from bittrue._load import is_converted_for_a_chip, stored_coding
    from bittrue.files.values import as_bytes
    from bittrue.importer.source import kind_of

    floats, is_real = [x for x in files.arrays if x.dtype.kind == "f"], (model.input_range or "").lower() == "real"
    is_described = floats and (is_real or model.input_range is None) and kind_of(model.model) == "description"
    if is_described and is_converted_for_a_chip(model.model):
        warn(f"{model.model}: takes encoded inputs. For the float model's data, evaluate the model.py beside it.")
    given = [x for x in files.arrays if x.dtype != np.int8] if model.input_range is None else []
    if not (is_real or given) or (coding := stored_coding(model.model)) is None:
        return None
    if is_real:  # a TFLite file also takes real values in its own layout
        return coding if coding.shapes is None or coding.shapes in files.possible_shapes() else None
    for array in floats or given:
        if any(as_bytes(x) is None for x in array.pieces(files.rows([array.shape[1:]]))):
            if floats:
                return coding
            raise InputError(
                f"{array}: holds integers outside -128..127, so it is not encoded. If the float model takes these very "
                "numbers, pass --input-range real. If not, save the floats that it takes."
            )
    if not floats:
        return None
    warn(
        f"{floats[0]}: holds only whole numbers in -128..127, and is taken as encoded already. If it is the float "
        "model's data, pass --input-range real; if not, --input-range chip."
    )
    return None


def _open_converted(
    model: ModelOptions, files: "InputFiles", coding: "Coding", sequence: bool
) -> "tuple[Model, tuple[Shape, ...]]":
    """The model for what `encode` makes of the files, and the shapes that they are read in."""
    from bittrue import _load
    from bittrue.files.values import shapes_of

    _load.require_weights(source := model.source(sequence=sequence))
    shapes = coding.shapes or next(iter(files.possible_shapes(batched_first=True)), ())
    first = next(files.raw_batches(shapes, 1))
    with place(files.arrays[0]):
        encoded = shapes_of(coding.encoded(coding.floats(first)))
    named = replace(model, layout="chw").shapes()[0]  # a conversion's sample is in the chip's layout
    if named and encoded not in named:
        raise InputError(
            f"{files.arrays[0]}: is encoded to the shape {listing(encoded)}, and the model takes {listing(named[0])}. "
            "Give a batch of the float model's inputs."
        )
    return _load.open_source(source, [encoded], "named"), shapes


@contextmanager
def _float_model(
    model: ModelOptions, opened: "Model", weights: Path | None, plain: str | None, is_converted: bool
) -> Iterator[Any]:
    """What `bittrue.evaluate` takes as `float_model`."""
    from bittrue import _load

    is_onnx = weights is not None and weights.suffix.lower() == ".onnx"
    if plain and (weights is None or is_onnx):
        raise InputError(f"--float-model {plain}: needs its weights as --float FILE. An ONNX file needs only --float.")
    if (plain or is_onnx) and not is_converted:
        raise InputError(
            f"{plain or weights}: can be scored only beside a model that bittrue convert wrote, on float inputs. "
            "Give those, or as --float the trained checkpoint of the chip's model."
        )
    if weights is None or is_onnx:
        yield weights
    elif plain:
        from bittrue.importer.convert.folder import float_model
        from bittrue.targets.max7800x.devices import MAX78000, Device

        chip = opened.target if isinstance(opened.target, Device) else MAX78000
        with float_model(plain, weights, options.parse_arguments(model.arg), _load.provided(), chip) as module:
            yield module
    elif is_converted:
        raise InputError(f"{weights}: does not tell which model it is of. Add --float-model PLAIN.py[:factory].")
    else:
        yield _load.load_module(model.source(simulate=False, checkpoint=weights), [opened.input_shapes])[0]


@takes_model
def evaluate(
    model: ModelOptions,
    inputs: options.Inputs,
    labels: Annotated[Path, typer.Option(metavar="Y.npy", help="The right answer for each input.")],
    metric: options.Metric = None,
    ignore_label: options.IgnoreLabel = None,
    unfold: options.Unfold = 1,
    float_weights: Annotated[Path | None, typer.Option("--float", metavar="FILE", help=_FLOAT)] = None,
    float_model: Annotated[
        str | None, typer.Option(metavar="PLAIN.py", help="The model that was converted. --arg goes to its factory.")
    ] = None,
    engine: options.EngineName = None,
    sequence: options.AsSequence = False,
    json: options.Json = None,
) -> None:
    """Measure accuracy as the chip will have it. Under torchrun, the processes share the work."""
    from bittrue._load import open_scoring
    from bittrue.layers.training import distributed
    from bittrue.simulator.analysis import evaluation
    from bittrue.simulator.analysis.float_models import open_float_model
    from bittrue.simulator.engines.registry import open_engine

    chip = replace(model, arg=None) if float_model else model
    files = model.files(inputs)
    if files and (coding := _coding_for(model, files)):
        opened, shapes = _open_converted(chip, files, coding, sequence)
        data = files.raw_batches(shapes)
    else:
        subject, coding = chip.open(inputs, sequence=sequence), None
        opened, files, shapes = subject.model, subject.require_files(), subject.model.input_shapes
        data = files.batches(shapes)
    runner = open_engine(opened, engine)
    with (
        _float_model(model, opened, float_weights, float_model, coding is not None) as trained,
        open_scoring(metric or "top1", ignore_label, unfold) as scoring,
    ):
        beside = None if trained is None else open_float_model(trained, opened, coding is not None)
        answers = options.labels_beside(labels, files, shapes, several=not scoring.is_built_in)
        batches = zip(out.with_progress(data, files.count(shapes), "Evaluating"), answers, strict=True)
        result = evaluation.evaluate(opened, runner, batches, scoring, coding=coding, float_model=beside)
    if distributed.position()[0] == 0:
        _show(result)
        out.write_json(json, result.to_json())
