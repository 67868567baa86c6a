import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from bittrue.cli import output as out
from bittrue.cli.options import Json, parse_arguments
from bittrue.files import warn
from bittrue.files.outputs import Overwrite

if TYPE_CHECKING:
    from bittrue.conversion.encoding import Encoding, Numbers
    from bittrue.conversion.max7800x.result import ChipConversion
    from bittrue.conversion.result import Conversion, WrittenFolder
    from bittrue.layers.capture.graph_module import Call

_MOST_CHANNELS = 16  # whose scales are printed


def _numbers(numbers: "Numbers") -> str:
    if isinstance(numbers, float):
        return f"{numbers:.6g}"
    shown = ", ".join(f"{x:.6g}" for x in numbers[:_MOST_CHANNELS])
    return f"[{shown}{', ... (--json has all)' * (len(numbers) > _MOST_CHANNELS)}][channel]"


def _laid_out(calls: "Sequence[Call]", by: str) -> str:
    if len(calls) == 1 and calls[0].function == "torch.permute":
        return f", with its axes in the order {calls[0].args[0]}"
    return f", and laid out as {by} does" * bool(calls)


def _formula(encoding: "Encoding") -> str:
    from bittrue.conversion.encoding import Int8Encoding

    scale = _numbers(encoding.scale)
    if isinstance(encoding, Int8Encoding):
        return f"round(x / {scale}) + {encoding.zero_point}, with ties away from zero".replace("+ -", "- ")
    shifted = f"(x - {_numbers(encoding.offset)})".replace("- -", "+ ") if encoding.offset else "x"
    return f"round({shifted} / {scale})"


def show(result: "Conversion") -> None:
    out.table(
        ["layer", "type", ">signal to noise, dB"], [(x, result.types[x], f"{y:.1f}") for x, y in result.noise.items()]
    )
    out.say("")
    for line in result.rewrites:
        out.say(line)
    for index, encoding in enumerate(result.inputs):
        out.say(f"input{index} = {_formula(encoding)}, clipped to -128..127{_laid_out(encoding.layout, 'encode')}")
    for index, (y, ratio) in enumerate(zip(result.outputs, result.snr)):
        words = f"(output{index} - {y.zero_point})".replace("- -", "+ ") if y.zero_point else f"output{index}"
        host = _laid_out(y.layout, "decode") + "".join(f", then {call.function.partition('.')[2]}" for call in y.host)
        scales = (
            y.raw_scales if len({*y.raw_scales.values()}) > 1 else {"": max(y.raw_scales.values(), default=y.scale)}
        )
        for layer, scale in scales.items():
            part = f" where it is from {layer}" * bool(layer)
            out.say(f"y = {words} * {scale:.6g}{part}{host}; signal to noise {ratio:.1f} dB")
        if {*scales.values()} != {y.scale}:
            out.say(f"That is for the chip's words. Those of bittrue run have the final scale, and take {y.scale:.6g}.")


def _report_for_chip(result: "ChipConversion", output: Path, written: "WrittenFolder") -> dict[str, Any]:
    show(result)
    for note in written.notes:
        out.say(note)
    if written.obstacle:
        warn(written.obstacle)
    if result.policy:
        out.say(f"The bits that were chosen are in {output / 'policy.yaml'}, as a policy to train on with.")
    if written.command:
        out.say(f"In the generator's folder, run: {written.command}")
    code, weights, *samples = written.files
    words = [code, "-c", weights, *(word for path in samples for word in ("--sample", path))]
    words += [] if result.device == "MAX78000" else ["--device", result.device]
    out.say(f"Wrote {output}, for the {result.device}. Other commands take it as: {shlex.join(map(str, words))}")
    description = written.description and str(written.description)
    return {
        "files": [*map(str, written.files)],
        "description": description,
        "options": written.options,
        "notes": written.notes,
        "fits": written.fits,
    }


def convert(
    overwrite: Overwrite,
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="FLOAT.onnx, or PLAIN.py[:factory], which is run as code.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write.")],
    checkpoint: Annotated[
        Path | None, typer.Option("--checkpoint", "-c", metavar="FILE", help="The float weights, for PLAIN.py.")
    ] = None,
    calibration: Annotated[
        list[Path] | None,
        typer.Option(metavar="X.npy", help="A batch of the float model's inputs. Repeat it for a model with several."),
    ] = None,
    device: Annotated[
        str, typer.Option(metavar="NAME", help="MAX78000, MAX78002, tflite-micro, or another of its builds.")
    ] = "MAX78000",
    weight_bits: Annotated[int, typer.Option(metavar="N", help="1, 2, 4 or 8.")] = 8,
    max_weight_bytes: Annotated[int | None, typer.Option(metavar="N", help="Choose each layer's bits to fit.")] = None,
    policy: Annotated[Path | None, typer.Option(metavar="FILE", help="A QAT policy with each layer's bits.")] = None,
    no_portable: Annotated[
        bool,
        typer.Option("--no-portable", help="Keep the layers that some builds of tflite-micro compute otherwise."),
    ] = False,
    arg: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="An argument for the factory.")] = None,
    json: Json = None,
) -> None:
    """Turn a float torch or ONNX model into a MAX7800x's layers and description, or into an int8 TFLite file."""
    from bittrue.conversion.family import WeightRequest
    from bittrue.conversion.from_files import convert_files
    from bittrue.conversion.max7800x.result import ChipConversion

    result, folder = convert_files(
        model,
        output,
        checkpoint=checkpoint,
        factory_args=parse_arguments(arg),
        calibration=calibration or [],
        device=device,
        weights=WeightRequest(weight_bits, max_weight_bytes, policy),
        portable=not no_portable,
        overwrite=overwrite,
    )
    if isinstance(result, ChipConversion):
        written = _report_for_chip(result, output, folder)
    else:
        (file,) = folder.files
        show(result)
        out.say(f"Wrote {output}, for {result.device}. Other commands take it as: {shlex.quote(str(file))}")
        written = {"files": [str(file)], "notes": [], "fits": True}
    out.write_json(json, {**result.to_json(), **written})
    if not written["fits"]:
        out.verdict(f"Does not fit the {result.device}.", False)
        raise typer.Exit(1)
