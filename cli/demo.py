import tempfile
from pathlib import Path
from typing import Annotated

import typer

from bittrue.cli import output as out
from bittrue.cli.describe import show as show_description
from bittrue.cli.export import describe
from bittrue.cli.options import Json
from bittrue.cli.reports import conclude, show


def demo(
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="DIR", help="Keep the model and its exports here.")
    ] = None,
    json: Json = None,
) -> None:
    """Export, compare, evaluate and describe a bundled digit classifier."""
    import numpy as np

    import bittrue
    from bittrue.files import write_folder

    data = Path(bittrue.__file__).parent / "demo_data"
    inputs, labels = np.load(data / "inputs.npy"), np.load(data / "labels.npy")
    model = bittrue.load(data / "model.py", data / "quantized.pth.tar", inputs)
    out.say("A digit classifier for the MAX78000, with 8-bit and 4-bit weights.\n")
    with tempfile.TemporaryDirectory() as scratch:
        exports = [
            bittrue.export(model, inputs, Path(scratch, f"{mode}.onnx"), mode)
            for mode in ("full", "simplified", "integer")
        ]
        for export in exports:
            out.say(f"Exported {describe(export)}.")
        if output is not None:
            kept = [*(export.path for export in exports), *(file for file in data.iterdir() if file.is_file())]
            write_folder(output, {file.name: file.read_bytes() for file in kept})
    out.say(f"\nAgainst simulate mode, on {len(inputs)} held-out images:")
    result = bittrue.compare(model, inputs, inputs=inputs)
    show(result)
    top1 = float((bittrue.Simulator(model, inputs).run(inputs)[0].argmax(1) == labels).mean())
    out.say(f"\nAccuracy, as the chip will have it: {top1:.2%}")
    with tempfile.TemporaryDirectory() as scratch:
        described = bittrue.describe(model, inputs, Path(output or scratch, "generator"), arch="digits")
    out.say("")
    if output is None:
        out.say(f"Placed on the chip in {described.layers} layers and {described.cycles:,} cycles.")
        out.say("With -o DIR, the demo keeps that description, and prints the generator's command for it.")
    else:
        show_description(described)
    out.write_json(json, {"top1": top1, **result.to_json()})
    conclude(result)
