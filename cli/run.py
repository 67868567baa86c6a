"""`bittrue run`."""

from pathlib import Path
from typing import Annotated

import typer

from bittrue.cli import output as out
from bittrue.cli.options import AsSequence, EngineName, Inputs, Json, ModelOptions, Reset, sequence_choice, takes_model
from bittrue.files import sizes_text


@takes_model
def run(
    model: ModelOptions,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="OUT.npz", help="The file to write.")],
    inputs: Inputs = None,
    engine: EngineName = None,
    sequence: AsSequence = False,
    reset: Reset = False,
    layers: Annotated[bool, typer.Option("--layers", help="Also write each layer, as layer/<name>.")] = False,
    json: Json = None,
) -> None:
    """Run the model as the device would, and save its outputs as output0, output1, ..."""
    from bittrue.files import suffixes
    from bittrue.simulator.analysis.running import run_to_file
    from bittrue.simulator.engines.registry import open_engine

    suffixes.warn_if_foreign(output, "NumPy arrays", ".npz")
    opened = model.open(inputs, sequence=sequence_choice(sequence, reset))
    written = run_to_file(opened.require_inputs(), open_engine(opened.model, engine), output, layers, out.with_progress)
    out.table(["array", "shape"], [(name, sizes_text(shape)) for name, shape in written.shapes.items()])
    out.say(f"Wrote {output}: {written.count:,} input(s), engine {written.engine}.")
    out.write_json(json, written.to_json())
