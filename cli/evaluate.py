from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bittrue.cli import output as out
from bittrue.cli.options import AsSequence, EngineName, Inputs, Json, ModelOptions, takes_model
from bittrue.files import InputError

if TYPE_CHECKING:
    from bittrue.simulator.analysis.evaluation import Evaluation

_WIDEST_MATRIX = 24


def _show(result: "Evaluation") -> None:
    rows = result.confusion.tolist()
    if len(rows) <= _WIDEST_MATRIX:
        out.table(
            ["label \\ predicted", *(f">{k}" for k in range(len(rows)))], [[k, *row] for k, row in enumerate(rows)]
        )
    else:
        mistakes = [
            (count, k, other) for k, row in enumerate(rows) for other, count in enumerate(row) if other != k and count
        ]
        out.table([">most mistakes", ">label", ">predicted"], sorted(mistakes, reverse=True)[:10])
    out.say(f"\ntop-1 {result.top1:.2%}, top-5 {result.top5:.2%}, on {result.count:,} samples")
    out.say(f"{result.samples_per_second:,.0f} samples per second, engine {result.engine}")


@takes_model
def evaluate(
    model: ModelOptions,
    inputs: Inputs,
    labels: Annotated[Path, typer.Option(metavar="Y.npy", help="The class of each input.")],
    engine: EngineName = None,
    sequence: AsSequence = False,
    json: Json = None,
) -> None:
    """Measure accuracy as the chip will have it. Under torchrun, the processes share the work."""
    from bittrue.files.arrays import pick
    from bittrue.layers.training import distributed
    from bittrue.simulator.analysis import evaluation
    from bittrue.simulator.engines.registry import open_engine

    subject = model.open(inputs, sequence=sequence)
    files, shapes = subject.require_files(), subject.model.input_shapes
    stored = pick(labels, "label", "y", "target", "targets")[0]
    count, rows = files.count(shapes), files.rows(shapes)
    if (stored.shape or (1,))[0] != count:
        raise InputError(f"{labels}: has shape {stored.shape}, and there are {count} inputs. Give a label for each.")
    pieces = stored.pieces(rows) if stored.shape else [stored.whole()]
    batches = zip(out.with_progress(files.batches(shapes, rows), count, "Evaluating"), pieces, strict=True)
    result = evaluation.evaluate(subject.model, open_engine(subject.model, engine), batches)
    if distributed.position()[0] == 0:
        _show(result)
        out.write_json(json, result.to_json())
