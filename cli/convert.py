"""`bittrue convert`: convert a float model, and print each layer's noise and the formulas for inputs and outputs."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bittrue.cli import output as out
from bittrue.cli.options import DATA_HELP, Json, parse_arguments
from bittrue.files import shell, warn
from bittrue.files.outputs import Overwrite

if TYPE_CHECKING:
    from bittrue.conversion.result import Conversion, WrittenFolder
    from bittrue.graph.encoding import HostCall, InputEncoding, Move, Numbers, OutputDecoding

_MOST_CHANNELS = 16  # whose scales are printed
_SENSOR = (
    "The float model's input as a formula in a sensor's integer x, such as a pixel: x/255, int16:x/32768, or none. "
    "Default: inferred from the calibration. Repeat it for a model with several inputs."
)


def _numbers_text(numbers: "Numbers") -> str:
    """One number for the tensor, or a list that is indexed by the channel."""
    if isinstance(numbers, float):
        return f"{numbers:.6g}"
    shown = [f"{number:.6g}" for number in numbers[:_MOST_CHANNELS]]
    if len(numbers) > _MOST_CHANNELS:
        shown.append("... (--json has all)")
    return f"[{', '.join(shown)}][channel]"


def _steps_clause(steps: "Sequence[Move | HostCall]") -> str:
    return "".join(f", then {step}" for step in steps)


def _without_double_signs(formula: str) -> str:
    return formula.replace("+ -", "- ").replace("- -", "+ ")


def _input_formula(encoding: "InputEncoding") -> str:
    import numpy as np

    if encoding.scale is None:
        return f"x, as {encoding.dtype}{_steps_clause(encoding.layout)}"
    centred = f"(x - {_numbers_text(encoding.origin)})" if encoding.origin else "x"
    formula = f"round({centred} / {_numbers_text(encoding.scale)})"
    if encoding.ties == "away":
        formula += f" + {encoding.zero_point}, with ties away from zero"
    limits = np.iinfo(encoding.dtype)
    return f"{_without_double_signs(formula)}, clipped to {limits.min}..{limits.max}{_steps_clause(encoding.layout)}"


def _show_output(name: str, decoding: "OutputDecoding", snr: float) -> None:
    """Print how the integers that the device returns become the float model's output."""
    centred = _without_double_signs(f"({name} - {decoding.zero_point})") if decoding.zero_point else name
    ending = f"{_steps_clause((*decoding.layout, *decoding.host))}; signal to noise {snr:.1f} dB"

    assert decoding.scale is not None  # every output of a conversion has one
    scales = set(decoding.raw_scales.values()) or {decoding.scale}
    if len(scales) == 1:
        (scale,) = scales
        out.say(f"  y = {centred} * {scale:.6g}{ending}")
    else:  # the output joins the results of several layers
        for layer, scale in decoding.raw_scales.items():
            out.say(f"  y = {centred} * {scale:.6g} where it is from {layer}{ending}")
    if scales != {decoding.scale}:
        out.say(
            "  That factor is for the integers that the chip puts out. `bittrue run` applies the final scale itself, "
            f"so multiply its outputs by {decoding.scale:.6g}."
        )


def _show_conversion(result: "Conversion") -> None:
    rows = [(layer, result.types[layer], f"{snr:.1f}") for layer, snr in result.noise.items()]
    out.table(["layer", "type", ">signal to noise, dB"], rows)
    if result.rewrites:
        out.say("\nWhat was rewritten:")
    for line in result.rewrites:
        out.say(f"  {line}")
    out.say("\nFrom the float model's input x to the network's, and from the network's output to the float model's y:")
    for index, encoding in enumerate(result.inputs):
        out.say(f"  input{index} = {_input_formula(encoding)}")
    for index, (decoding, snr) in enumerate(zip(result.outputs, result.snr)):
        _show_output(f"output{index}", decoding, snr)


def _show_folder(result: "Conversion", output: Path, written: "WrittenFolder") -> None:
    out.say("")
    for note in written.notes:
        out.say(note)
    if written.obstacle:
        warn(written.obstacle)
    if result.policy:
        out.say(f"The bits that were chosen are in {output / 'policy.yaml'}, as a policy for further training.")
    if written.command:
        out.say(f"\nIn the folder of ai8x-synthesis, run:\n{written.command}\n")
    out.say(f"Wrote {output}, for {result.device_in_words}. Other commands take it as: {shell.quoted(output)}")


def convert(
    overwrite: Overwrite,
    model: Annotated[
        str,
        typer.Argument(metavar="MODEL", help="FLOAT.onnx, FLOAT.tflite, or PLAIN.py[:factory], which is run as code."),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write.")],
    checkpoint: Annotated[
        Path | None, typer.Option("--checkpoint", "-c", metavar="FILE", help="The float weights, for PLAIN.py.")
    ] = None,
    calibration: Annotated[
        list[Path] | None,
        typer.Option(metavar="DATA", help=f"The float model's inputs. {DATA_HELP}"),
    ] = None,
    input_shape: Annotated[
        list[str] | None,
        typer.Option(metavar="3,32,32", help="One input's shape, for data that has none, such as a table."),
    ] = None,
    device: Annotated[
        str, typer.Option(metavar="NAME", help="MAX78000, MAX78002, tflite-micro, or another of its builds.")
    ] = "MAX78000",
    weight_bits: Annotated[
        int, typer.Option(metavar="N", help="Bits per weight: 1, 2, 4 or 8; for tflite-micro, 4 or 8.")
    ] = 8,
    max_weight_bytes: Annotated[
        int | None, typer.Option(metavar="N", help="For a MAX7800x: choose each layer's weight bits to fit in N bytes.")
    ] = None,
    policy: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="For a MAX7800x: a QAT policy that gives each layer's weight bits."),
    ] = None,
    activation_bits: Annotated[
        int, typer.Option(metavar="N", help="Bits per activation: 8, or for tflite-micro 16.")
    ] = 8,
    no_portable: Annotated[
        bool,
        typer.Option("--no-portable", help="Keep the operators that some builds of tflite-micro compute differently."),
    ] = False,
    sensor: Annotated[list[str] | None, typer.Option(metavar="x/255", help=_SENSOR)] = None,
    arg: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="An argument for the function that builds the model.")
    ] = None,
    json: Json = None,
) -> None:
    """Turn a float torch, ONNX or TFLite model into a MAX7800x's layers and description, or an int8 TFLite file."""
    from bittrue.conversion.family import WeightRequest
    from bittrue.conversion.from_files import convert_files

    result, written = convert_files(
        model,
        output,
        checkpoint=checkpoint,
        factory_args=parse_arguments(arg),
        calibration=calibration or [],
        input_shapes=input_shape or [],
        device=device,
        weights=WeightRequest(weight_bits, max_weight_bytes, policy),
        portable=not no_portable,
        activation_bits=activation_bits,
        sensor=sensor or [],
        overwrite=overwrite,
    )
    _show_conversion(result)
    _show_folder(result, output, written)
    out.write_json(json, {**result.to_json(), **written.to_json()})
    if not written.fits:
        out.verdict(f"Does not fit the {result.device}.", False)
        raise typer.Exit(1)
