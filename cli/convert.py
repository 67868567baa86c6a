import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bittrue.cli import output as out
from bittrue.cli.options import Json, parse_arguments, refuse_overwriting

if TYPE_CHECKING:
    from bittrue.importer.convert.encoding import Numbers
    from bittrue.importer.convert.result import Conversion


def _numbers(numbers: "Numbers") -> str:
    return f"{numbers:.6g}" if isinstance(numbers, float) else f"{min(numbers):.6g}..{max(numbers):.6g} by channel"


def show(result: "Conversion") -> None:
    rows = [(name, type(result.model.get_submodule(name)).__name__, f"{x:.1f}") for name, x in result.noise.items()]
    out.table(["layer", "type", ">signal to noise, dB"], rows)
    out.say("")
    for line in result.rewrites:
        out.say(line)
    for index, x in enumerate(result.inputs):
        shifted = f"(x - {_numbers(x.offset)})" if x.offset else "x"
        out.say(f"input{index} = round({shifted} / {_numbers(x.scale)}), clipped to -128..127")
    for index, (y, ratio) in enumerate(zip(result.outputs, result.snr)):
        host = "".join(f", then {call.function.partition('.')[2]}" for call in y.host)
        out.say(f"y = output{index} * {y.scale:.6g}{host}; signal to noise {ratio:.1f} dB")


def convert(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="PLAIN.py[:factory], which is run as code.")],
    checkpoint: Annotated[Path, typer.Option("--checkpoint", "-c", metavar="FILE", help="The float model's weights.")],
    calibration: Annotated[
        list[Path],
        typer.Option(metavar="X.npy", help="A batch of the float model's inputs. Repeat it for a model with several."),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write.")],
    device: Annotated[str, typer.Option(metavar="NAME", help="MAX78000 or MAX78002.")] = "MAX78000",
    weight_bits: Annotated[int, typer.Option(metavar="N", help="1, 2, 4 or 8.")] = 8,
    arg: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="An argument for the factory.")] = None,
    json: Json = None,
) -> None:
    """Turn a plain float torch model into chip layers: a model file, a quantized checkpoint and a sample."""
    import bittrue
    from bittrue._load import provided
    from bittrue.importer.convert import folder
    from bittrue.importer.source import split_source
    from bittrue.targets.max7800x.devices import MAX78000, find_device

    chip = find_device(device)
    refuse_overwriting(model=model, checkpoint=checkpoint, calibration=calibration, output=output, json=json)
    folder.require_free(output, [split_source(model)[0], checkpoint, *calibration, *([json] if json else [])])
    example = next(folder.calibration_batches(calibration))
    with folder.float_model(model, checkpoint, parse_arguments(arg), provided(), chip) as plain:
        folder.require_inputs(plain, len(example), calibration[0])
        result = bittrue.convert(plain, folder.calibration_batches(calibration), chip.name, weight_bits)
    code, weights, *samples = result.save(output, example[: len(result.inputs)])
    show(result)
    words = [code, "-c", weights, *(word for path in samples for word in ("--sample", path))]
    words += [] if chip is MAX78000 else ["--device", chip.name]
    out.say(f"Wrote {output}, for the {chip.name}. Other commands take it as: {shlex.join(map(str, words))}")
    out.write_json(json, {**result.to_json(), "files": [str(path) for path in (code, weights, *samples)]})
