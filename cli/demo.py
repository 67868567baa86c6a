"""`bittrue demo`."""

import re
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from bittrue.cli import output as out
from bittrue.cli.describe import show as show_description
from bittrue.cli.options import Json
from bittrue.cli.reports import conclude, show
from bittrue.files.output_folders import FolderKind
from bittrue.files.outputs import Overwrite

_MODES = ("full", "simplified", "integer")
_DATA_FILES = ("model.py", "trained.pth.tar", "quantized.pth.tar", "sample.npy", "inputs.npy", "labels.npy")
_FILES = (*_DATA_FILES, *(f"{mode}.onnx" for mode in _MODES))
_FOLDER = FolderKind("demo", "|".join(map(re.escape, _FILES)))
_DESCRIBED = "generator"  # the subfolder for the description


def demo(
    overwrite: Overwrite,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="DIR", help="Keep the model and its exports here.")
    ] = None,
    json: Json = None,
) -> None:
    """Export, compare, evaluate and describe a bundled digit classifier."""
    import numpy as np

    import bittrue
    from bittrue.simulator.describe import describing
    from bittrue.simulator.loading.objects import as_model

    if output is not None:
        _FOLDER.require_free(output, _FILES, overwrite)
        describing.FOLDER.require_free(output / _DESCRIBED, describing.FILES, overwrite)
    data = Path(bittrue.__file__).parent / "demo_data"
    inputs = np.load(data / "inputs.npy")
    labels = np.load(data / "labels.npy")
    model = bittrue.load(data / "model.py", data / "quantized.pth.tar", inputs)
    out.say("A digit classifier for the MAX78000, with 8-bit and 4-bit weights.\n")
    with tempfile.TemporaryDirectory() as scratch:
        exports = [bittrue.export(model, inputs, Path(scratch, f"{mode}.onnx"), mode) for mode in _MODES]
        for export in exports:
            out.say(f"Exported {export.summary('simulate mode')}.")
        if output is not None:
            kept = [*(export.path for export in exports), *(data / name for name in _DATA_FILES)]
            _FOLDER.write(output, {file.name: file.read_bytes() for file in kept}, overwrite)
    out.say(f"\nAgainst simulate mode, on {len(inputs)} held-out images:")
    result = bittrue.compare(model, inputs, inputs=inputs)
    show(result)
    top1 = float((bittrue.Simulator(model, inputs).run(inputs)[0].argmax(1) == labels).mean())
    out.say(f"\nAccuracy, as the chip will have it: {top1:.2%}")
    with tempfile.TemporaryDirectory() as scratch:
        described = describing.write(
            as_model(model, inputs), (inputs,), Path(output or scratch, _DESCRIBED), "digits", overwrite
        )
    out.say("")
    if output is None:
        out.say(f"Placed on the chip in {described.layers} layers and {described.cycles:,} cycles.")
        out.say("With -o DIR, the demo keeps that description, and prints the generator's command for it.")
    else:
        show_description(described)
    out.write_json(json, {"top1": top1, **result.to_json()})
    conclude(result)
