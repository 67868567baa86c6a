from pathlib import Path
from typing import Annotated

import typer

from bittrue.cli import output as out
from bittrue.cli.options import Json, ModelOptions, takes_model_as
from bittrue.files import InputError
from bittrue.files.outputs import Overwrite

ModelFile = Annotated[
    str,
    typer.Option(
        "--model", metavar="MODEL.py", help="To calibrate, or to fold batch normalization.", rich_help_panel="Model"
    ),
]


def _parse_names(text: str | None) -> list[str] | None:
    if text is None:
        return None
    return [] if text.lower() == "none" else [name.strip() for name in text.split(",")]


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
    overwrite: Overwrite,
    trained: Annotated[Path, typer.Argument(metavar="TRAINED", help="The trained checkpoint.")],
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="QUANTIZED", help="Write this.")] = None,
    check: Annotated[Path | None, typer.Option(metavar="QUANTIZED", help="Does this follow from TRAINED?")] = None,
    calibration: Annotated[
        list[Path] | None,
        typer.Option(metavar="X.npy", help="Inputs to calibrate on, with --model. Repeat it for a model with several."),
    ] = None,
    max_weight_bytes: Annotated[
        int | None, typer.Option(metavar="N", help="Choose each layer's bits to fit, with --calibration.")
    ] = None,
    policy: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write that choice here. Default: beside the output.")
    ] = None,
    clip_method: Annotated[
        str | None, typer.Option(metavar="NAME", help="For models trained without QAT: SCALE, MAX, AVGMAX or STDDEV.")
    ] = None,
    scale: Annotated[float | None, typer.Option(metavar="X", help="The factor of SCALE. Default: 0.85.")] = None,
    stddev: Annotated[float | None, typer.Option(metavar="N", help="The deviations of STDDEV. Default: 2.")] = None,
    weight_bits: Annotated[int | None, typer.Option(metavar="N", help="For every layer, in place of its own.")] = None,
    bn_eps: Annotated[float | None, typer.Option(metavar="X", help="Fold batch normalization with this eps.")] = None,
    transposed: Annotated[
        str | None, typer.Option(metavar="A,B|none", help="With --bn-eps: the layers that are ConvTranspose2d.")
    ] = None,
    arch: Annotated[str | None, typer.Option(metavar="NAME", help="Replaces the checkpoint's arch.")] = None,
    json: Json = None,
) -> None:
    """Make the checkpoint that goes to the chip, or check one."""
    from bittrue.files import suffixes
    from bittrue.importer.checkpoint import provenance, quantizing
    from bittrue.importer.checkpoint.post_training import quantized
    from bittrue.importer.checkpoint.quantize_files import policy_beside, require_free, save
    from bittrue.importer.checkpoint.reader import as_checkpoint, read_checkpoint
    from bittrue.simulator.loading.sources import load_module

    if (output is None) == (check is None):
        raise InputError("give either -o QUANTIZED, to write it, or --check QUANTIZED.")
    how = quantizing.Options(
        clip_method,
        scale,
        stddev,
        weight_bits,
        bn_eps,
        arch,
        bool(calibration),
        max_weight_bytes,
        _parse_names(transposed),
    )
    if policy is not None and max_weight_bytes is None:
        raise InputError("--policy names the file that --max-weight-bytes writes. Add that, or leave --policy out.")
    if output is not None:
        if max_weight_bytes is not None and policy is None:
            policy = policy_beside(output)
        require_free(output, policy, overwrite)
        suffixes.warn_if_foreign(output, "a checkpoint", ".pth.tar")
        if policy is not None:
            suffixes.warn_if_foreign(policy, "a policy", ".yaml")
    checkpoint, model, batches = read_checkpoint(trained), None, None
    if options.model and not checkpoint.is_quantized:
        files = options.files(calibration)
        if files is not None:
            files = files.for_calibration()
        model, shapes = load_module(options.source(simulate=False, checkpoint=trained), *options.shapes(files))
        if files is not None:
            batches = out.with_progress(files.batches(shapes), files.count(shapes), "Calibrating")
    if check is not None:
        actual = read_checkpoint(check)
        expected = quantized(checkpoint, quantizing.as_made(how, actual), model, batches)
        _show_check(provenance.differences(as_checkpoint(expected.checkpoint, trained), actual), json)
    if output is not None:
        result = quantized(checkpoint, how, model, batches)
        save(result, output, policy)
        out.table(
            ["layer", ">bits", ">shift", ">clipped"],
            [(x.name, x.bits, x.shift, f"{x.clipped:.2%}") for x in result.layers],
        )
        out.say(f"Wrote {output}, by method {result.method}. Its arch is {result.checkpoint['arch']}.")
        if policy is not None:
            out.say(f"Wrote {policy}. Quantization-aware training with it wins back accuracy.")
        out.write_json(json, {"path": str(output), **result.to_json(), "policy_path": policy and str(policy)})
