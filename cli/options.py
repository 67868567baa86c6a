"""The options by which every command names a model, and those that several commands share."""

import ast
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from bittrue.cli import output
from bittrue.files import InputError

if TYPE_CHECKING:
    from bittrue.files.samples import Belief, Shapes
    from bittrue.graph.model import Model
    from bittrue.importer.source import Source
    from bittrue.simulator.loading.model_with_data import DataOptions, ModelWithData


def _option(*names: str, help: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, rich_help_panel="Model", show_default=False)


_MODELS = (
    "The model: a folder that convert wrote, MODEL.py[:factory], network.yaml, a quantized .tflite or .onnx file, or a "
    "file that bittrue exported. A model.py is run as code."
)
_CHIP_MODELS = (
    "A MAX7800x model: a folder that convert wrote, MODEL.py[:factory], network.yaml, or a file that bittrue exported. "
    "A model.py is run as code."
)
_RANGES = (
    "What the input files hold: chip (the model's own integers), unit (-1..1), uint8 (0..255), normalize (0..1, as "
    "ai8x.normalize), real (a converted model's float data, or values to quantize with an input's scale), or sensor "
    "(the integers that a converted model's float data is made from)."
)
_DEVICES = (
    "The target: MAX78000 (default), MAX78002 or AI84. For a TFLite file: tflite-micro (default), "
    "tflite-micro-2026-10, tflite-micro-single-rounding, cmsis-nn-single-rounding, arduino or edge-impulse. "
    "For a quantized ONNX file: onnxruntime."
)
DATA_HELP = (
    "Give an .npy, .npz[:KEY], .pt[:KEY] or .csv file, an image, a WAV file, a folder of those, or FILE.py:NAME, a "
    "dataset, which is run as code. Repeat it for a model with several inputs."
)
Json = Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Also write the result as JSON.")]
Inputs = Annotated[
    list[Path] | None,
    typer.Option("--inputs", metavar="DATA", help=f"The inputs. {DATA_HELP}"),
]
ClassNames = Annotated[
    str | None,
    typer.Option(
        "--classes",
        metavar="A,B|FILE",
        help="The class names in the model's order, or a file with one on each line. Default: sorted by name.",
    ),
]
AsSequence = Annotated[
    bool, typer.Option("--sequence", help="The inputs are one stream: carry the model's state from each to the next.")
]
Reset = Annotated[bool, typer.Option("--reset", help="Each input starts from the model's initial state.")]
EngineName = Annotated[
    str | None,
    typer.Option("--engine", metavar="NAME", help="native, onnxruntime, numpy, torch or litert. Default: the fastest."),
]
Metric = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="top1 (default), iou, mse, or FILE.py:NAME, which is run as code."),
]
IgnoreLabel = Annotated[int | None, typer.Option(metavar="N", help="Ignore the inputs or pixels that have this label.")]
Unfold = Annotated[
    int, typer.Option(metavar="N", help="Unfold the first output by this ratio, which undoes ai8x.fold.")
]
Threshold = Annotated[
    float | None,
    typer.Option(
        metavar="X", help="Score a single output as two classes: values above X are class 1. For a logit, give 0."
    ),
]


# For the commands that serve only a MAX7800x, in place of the general `model` and `device`
ChipModel = Annotated[str, typer.Argument(metavar="MODEL", help=_CHIP_MODELS)]
ChipDevice = Annotated[str | None, _option("--device", metavar="NAME", help="MAX78000 (default), MAX78002 or AI84.")]


@dataclass(frozen=True)
class ModelOptions:
    model: Annotated[str, typer.Argument(metavar="MODEL", help=_MODELS)]
    checkpoint: Annotated[
        Path | None, _option("--checkpoint", "-c", metavar="FILE", help="The checkpoint with the weights.")
    ] = None
    sample: Annotated[
        list[Path] | None,
        _option("--sample", metavar="DATA", help="An example input, in any format that --inputs takes."),
    ] = None
    input_shape: Annotated[
        list[str] | None, _option("--input-shape", metavar="3,32,32", help="One input's shape, in place of a sample.")
    ] = None
    device: Annotated[str | None, _option("--device", metavar="NAME", help=_DEVICES)] = None
    arg: Annotated[
        list[str] | None,
        _option("--arg", metavar="NAME=VALUE", help="An argument for the function that builds the model."),
    ] = None
    avg_pool_rounding: Annotated[
        bool, _option("--avg-pool-rounding", help="Round average pooling, which otherwise truncates.")
    ] = False
    no_bias: Annotated[
        str | None,
        _option("--no-bias", metavar="0,1", help="Drop these layers' biases, as the generator's option does."),
    ] = None
    input_range: Annotated[str | None, _option("--input-range", metavar="RANGE", help=_RANGES)] = None
    layout: Annotated[
        str,
        _option("--layout", metavar="chw|hwc", help="The axis order of input files."),
    ] = "chw"

    def source(self, **changed: Any) -> "Source":
        """The model as the library names it. `changed` replaces fields of that."""
        from bittrue.importer.source import Source

        source = Source(self.model, self.checkpoint, self.device, parse_arguments(self.arg), self.avg_pool_rounding)
        source = replace(source, no_bias=parse_layers(self.no_bias))
        return replace(source, **changed)

    def data_options(self) -> "DataOptions":
        from bittrue.simulator.loading.model_with_data import DataOptions

        return DataOptions(self.sample or (), self.input_shape or (), self.input_range, self.layout)

    def shapes(self) -> "tuple[list[Shapes], Belief]":
        """The shapes that the model's inputs may have."""
        return self.data_options().possible_shapes(self.source().model)

    def open_for_shape(self, inputs: list[Path] | None = None, **changed: Any) -> "Model":
        """For a command that runs nothing."""
        from bittrue.simulator.loading.model_with_data import open_for_shape

        return open_for_shape(self.source(**changed), inputs, self.data_options())

    def open(self, inputs: list[Path] | None = None, is_decoded: bool = False, **changed: Any) -> "ModelWithData":
        """`is_decoded` says that the command decodes a converted model's outputs if the data is real."""
        from bittrue.simulator.loading.model_with_data import open_with_data

        return open_with_data(self.source(**changed), inputs, self.data_options(), is_decoded, output.with_progress)


def sequence_choice(sequence: bool, reset: bool) -> bool | None:
    """What --sequence and --reset say, as `Source` takes it."""
    if sequence and reset:
        raise InputError("--sequence carries the state along, and --reset does not. Give one of them.")
    return sequence if sequence or reset else None


def parse_layers(text: str | None) -> tuple[int, ...]:
    if text is None:
        return ()
    if not re.fullmatch(r" *[0-9]{1,9}( *, *[0-9]{1,9})* *", text):
        raise InputError(f"--no-bias {text}: is not a list of layers' indices. Write it as 0,1,2.")
    return tuple(int(index) for index in text.split(","))


def _parse_value(text: str) -> Any:
    """A Python literal if it reads as one, and otherwise the text. True, False and None may be in any letter case."""
    literal = text.title() if text.lower() in ("true", "false", "none") else text
    try:
        return ast.literal_eval(literal)
    except (ValueError, SyntaxError, TypeError):
        return text


def parse_arguments(pairs: list[str] | None) -> dict[str, Any]:
    arguments = {}
    for pair in pairs or ():
        name, equals, text = pair.partition("=")
        if not equals or not name.isidentifier():
            raise InputError(f"--arg {pair}: is not of the form NAME=VALUE, as in --arg num_classes=10.")
        arguments[name] = _parse_value(text)
    return arguments


Command = Callable[..., None]


def takes_model_as(**changed: tuple[Any, Any] | None) -> Callable[[Command], Command]:
    """Spread a command's first parameter, a `ModelOptions`, into options of its own.

    Typer reads a command's options from its signature, so the command is wrapped in a function that has them all.
    `changed` gives some of them another annotation and default, or with None leaves them out.
    """

    def decorate(command: Command) -> Command:
        model_parameters = dict(inspect.signature(ModelOptions).parameters)
        for name, change in changed.items():
            if change is None:
                del model_parameters[name]
            else:
                annotation, default = change
                model_parameters[name] = model_parameters[name].replace(annotation=annotation, default=default)
        _, *own_parameters = inspect.signature(command).parameters.values()

        def wrapper(**arguments: Any) -> None:
            model_arguments = {name: arguments.pop(name) for name in model_parameters}
            command(ModelOptions(**model_arguments), **arguments)

        parameters = [
            parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
            for parameter in (*own_parameters, *model_parameters.values())
        ]
        wrapper.__name__ = command.__name__
        wrapper.__doc__ = command.__doc__
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return wrapper

    return decorate


takes_model = takes_model_as()
takes_chip_model = takes_model_as(model=(ChipModel, inspect.Parameter.empty), device=(ChipDevice, None))
