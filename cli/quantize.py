"""`bittrue quantize`: turn a trained checkpoint into the quantized one for a MAX7800x, or check such a pair."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bittrue.cli import output as out
from bittrue.cli.options import DATA_HELP, ChipDevice, Json, ModelOptions, takes_model_as
from bittrue.files import InputError
from bittrue.files.outputs import Overwrite

if TYPE_CHECKING:
    from bittrue.importer.checkpoint.quantizing import Quantization

ModelFile = Annotated[
    str,
    typer.Option(
        "--model",
        metavar="MODEL.py",
        help="The model file, which is needed to calibrate or to fold batch normalization.",
        rich_help_panel="Model",
    ),
]


def _parse_names(text: str | None) -> list[str] | None:
    if text is None:
        return None
    return [] if text.lower() == "none" else [name.strip() for name in text.split(",")]


def _show_check(differences: dict[str, list[str]], json: Path | None) -> None:
    rows = [(name, "; ".join(problems) or "as expected") for name, problems in differences.items()]
    out.table(["layer", "quantized checkpoint"], rows)
    equal = not any(differences.values())
    verdict = "It follows from the trained one." if equal else "It does not follow: quantize the trained one again."
    out.verdict(verdict, equal)
    layers = [{"name": name, "differences": problems} for name, problems in differences.items()]
    out.write_json(json, {"equal": equal, "layers": layers})
    if not equal:
        raise typer.Exit(1)


def _show_written(result: "Quantization", output: Path, policy: Path | None, json: Path | None) -> None:
    rows = [(layer.name, layer.bits, layer.shift, f"{layer.clipped:.2%}") for layer in result.layers]
    out.table(["layer", ">bits", ">shift", ">clipped"], rows)
    out.say(f"Wrote {output}, by method {result.method}. Its arch is {result.checkpoint['arch']}.")
    if policy is not None:
        out.say(f"Wrote {policy}. Quantization-aware training with it wins back accuracy.")
    policy_path = None if policy is None else str(policy)
    out.write_json(json, {"path": str(output), **result.to_json(), "policy_path": policy_path})


@takes_model_as(no_bias=None, model=(ModelFile, ""), checkpoint=None, device=(ChipDevice, None))
def quantize(
    model_options: ModelOptions,
    overwrite: Overwrite,
    trained: Annotated[Path, typer.Argument(metavar="TRAINED", help="The trained checkpoint.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="QUANTIZED", help="The checkpoint to write.")
    ] = None,
    check: Annotated[
        Path | None, typer.Option(metavar="QUANTIZED", help="Check that quantizing TRAINED gives this checkpoint.")
    ] = None,
    calibration: Annotated[
        list[Path] | None,
        typer.Option(metavar="DATA", help=f"Inputs to calibrate on, with --model. {DATA_HELP}"),
    ] = None,
    max_weight_bytes: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="Choose each layer's weight bits so that the weights fit in N bytes. Needs --calibration."
        ),
    ] = None,
    policy: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Where to write the chosen bits, as a QAT policy. Default: beside the output."
        ),
    ] = None,
    clip_method: Annotated[
        str | None, typer.Option(metavar="NAME", help="For models trained without QAT: SCALE, MAX, AVGMAX or STDDEV.")
    ] = None,
    scale: Annotated[
        float | None, typer.Option(metavar="X", help="The factor for --clip-method SCALE. Default: 0.85.")
    ] = None,
    stddev: Annotated[
        float | None,
        typer.Option(metavar="N", help="The number of standard deviations for --clip-method STDDEV. Default: 2."),
    ] = None,
    weight_bits: Annotated[
        int | None, typer.Option(metavar="N", help="Give every layer N weight bits, in place of its own.")
    ] = None,
    bn_eps: Annotated[float | None, typer.Option(metavar="X", help="Fold batch normalization with this eps.")] = None,
    transposed: Annotated[
        str | None, typer.Option(metavar="A,B|none", help="With --bn-eps: the layers that are ConvTranspose2d.")
    ] = None,
    arch: Annotated[
        str | None, typer.Option(metavar="NAME", help="The network's name, in place of the checkpoint's arch.")
    ] = None,
    json: Json = None,
) -> None:
    """Quantize a trained checkpoint for a MAX7800x, or check a quantized one."""
    from bittrue.files import suffixes
    from bittrue.importer.checkpoint.post_training import differences_from, quantized
    from bittrue.importer.checkpoint.quantize_files import policy_beside, require_free, save
    from bittrue.importer.checkpoint.quantizing import Options
    from bittrue.importer.checkpoint.reader import read_checkpoint
    from bittrue.simulator.loading.trained_module import load_with_calibration
    from bittrue.targets.max7800x.devices import find_device

    if model_options.device is not None:  # without --model, nothing else reads it
        find_device(model_options.device)
    if (output is None) == (check is None):
        raise InputError("give either -o QUANTIZED, to write it, or --check QUANTIZED.")
    options = Options(
        clip_method=clip_method,
        scale=scale,
        stddev=stddev,
        weight_bits=weight_bits,
        bn_eps=bn_eps,
        arch=arch,
        calibrates=bool(calibration),
        max_weight_bytes=max_weight_bytes,
        transposed=_parse_names(transposed),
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

    checkpoint = read_checkpoint(trained)
    module = None
    batches = None
    if model_options.model and not checkpoint.is_quantized:  # one that is quantized already is refused below
        module, batches = load_with_calibration(
            model_options.source(), trained, calibration, model_options.data_options(), out.with_progress
        )
    if check is not None:
        _show_check(differences_from(checkpoint, read_checkpoint(check), options, module, batches), json)
    if output is not None:
        result = quantized(checkpoint, options, module, batches)
        save(result, output, policy)
        _show_written(result, output, policy, json)
