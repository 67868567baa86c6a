from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from bittrue.cli import output as out
from bittrue.cli.options import AsSequence, EngineName, Inputs, Json, ModelOptions, takes_model
from bittrue.files import sizes_text


@takes_model
def run(
    model: ModelOptions,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="OUT.npz", help="The file to write.")],
    inputs: Inputs = None,
    engine: EngineName = None,
    sequence: AsSequence = False,
    layers: Annotated[bool, typer.Option("--layers", help="Also write each layer, as layer/<name>.")] = False,
    json: Json = None,
) -> None:
    """Compute what the chip does, and write it as output0, output1, ..."""
    from bittrue.files import suffixes
    from bittrue.files.arrays import save_npz
    from bittrue.simulator.engines.registry import open_engine

    suffixes.warn_if_foreign(output, "NumPy arrays", ".npz")
    subject = model.open(inputs, sequence=sequence)
    data = subject.require_inputs()
    simulator = open_engine(subject.model, engine)
    count = data.count
    rows = min(64, subject.model.rows_within(2**23, every_layer=layers))

    def pieces() -> Iterator[dict[str, Any]]:
        for batch in out.with_progress(data.batches(rows), count, "Running"):
            result = simulator.run(batch, layers)
            outputs = {f"output{index}": y for index, y in enumerate(result.outputs)}
            yield outputs | {f"layer/{name}": y for name, y in result.layers.items()}

    written = save_npz(output, pieces())
    out.table(["array", "shape"], [(name, sizes_text(shape)) for name, shape in written.items()])
    out.say(f"Wrote {output}: {count:,} input(s), engine {simulator.name}.")
    out.write_json(json, {"path": str(output), "count": count, "engine": simulator.name, "shapes": written})
