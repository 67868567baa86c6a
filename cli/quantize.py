from pathlib import Path
from typing import Annotated

import typer

from bittrue.cli import output as out
from bittrue.cli.options import Json, ModelOptions, takes_model_as
from bittrue.files import InputError

ModelFile = Annotated[
    str, typer.Option("--model", metavar="MODEL.py", help="Only to fold batch normalization.", rich_help_panel="Model")
]


def _show_check(found: dict[str, list[str]], json: Path | None) -> None:
    out.table(
        ["layer", "quantized checkpoint"],
        [(name, "; ".join(problems) or "as expected") for name, problems in found.items()],
    )
    equal = not any(found.values())
    out.verdict(
        "It follows from the trained one." if equal else "It does not follow: quantize the trained one again.", equal
    )
    out.write_json(json, {"equal": equal, "layers": [{"name": name, "differences": x} for name, x in found.items()]})
    if not equal:
        raise typer.Exit(1)


@takes_model_as(no_bias=None, model=(ModelFile, ""), checkpoint=None)
def quantize(
    options: ModelOptions,
    trained: Annotated[Path, typer.Argument(metavar="TRAINED", help="The trained checkpoint.")],
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="QUANTIZED", help="Write this.")] = None,
    check: Annotated[Path | None, typer.Option(metavar="QUANTIZED", help="Does this follow from TRAINED?")] = None,
    clip_method: Annotated[
        str | None, typer.Option(metavar="NAME", help="For models trained without QAT: SCALE, MAX, AVGMAX or STDDEV.")
    ] = None,
    scale: Annotated[float | None, typer.Option(metavar="X", help="The factor of SCALE. Default: 0.85.")] = None,
    stddev: Annotated[float | None, typer.Option(metavar="N", help="The deviations of STDDEV. Default: 2.")] = None,
    weight_bits: Annotated[int | None, typer.Option(metavar="N", help="For every layer, in place of its own.")] = None,
    bn_eps: Annotated[float | None, typer.Option(metavar="X", help="Fold batch normalization with this eps.")] = None,
    arch: Annotated[str | None, typer.Option(metavar="NAME", help="Replaces the checkpoint's arch.")] = None,
    json: Json = None,
) -> None:
    """Make the checkpoint that goes to the chip, or check one."""
    from bittrue._load import load_module
    from bittrue.files import suffixes, write_file
    from bittrue.importer.checkpoint import provenance, quantizing, unpickle
    from bittrue.importer.checkpoint.reader import as_checkpoint, read_checkpoint

    if (output is None) == (check is None):
        raise InputError("give either -o QUANTIZED, to write it, or --check QUANTIZED.")
    if output is not None:
        suffixes.warn_if_foreign(output, "a checkpoint", ".pth.tar")
    how = quantizing.Options(clip_method, scale, stddev, weight_bits, bn_eps, arch)
    checkpoint, model = read_checkpoint(trained), None
    if options.model and not checkpoint.is_quantized:
        model = load_module(options.source(simulate=False, checkpoint=trained), *options.shapes())[0]
    if check is not None:
        actual = read_checkpoint(check)
        expected = quantizing.quantize(checkpoint, quantizing.as_made(how, actual), model)
        _show_check(provenance.differences(as_checkpoint(expected.checkpoint, trained), actual), json)
    if output is not None:
        result = quantizing.quantize(checkpoint, how, model)
        write_file(output, unpickle.to_bytes(result.checkpoint))
        out.table(
            ["layer", ">bits", ">shift", ">clipped"],
            [(x.name, x.bits, x.shift, f"{x.clipped:.2%}") for x in result.layers],
        )
        out.say(f"Wrote {output}, by method {result.method}. Its arch is {result.checkpoint['arch']}.")
        out.write_json(json, {"path": str(output), **result.to_json()})
