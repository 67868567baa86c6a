"""The options by which every command names a model, and those that several commands share."""

import ast
import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from bittrue.cli import output
from bittrue.files import InputError

if TYPE_CHECKING:
    from bittrue.files.samples import Belief, InputFiles
    from bittrue.files.values import Array, Batch, Shape
    from bittrue.graph.model import Model
    from bittrue.importer.source import Source
    from bittrue.simulator.analysis.model_inputs import ModelInputs, Origin


def _option(*names: str, help: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, rich_help_panel="Model", show_default=False)


_RANGES = (
    "Of input files: chip (the model's own integers), unit (-1..1), uint8 (0..255), normalize (0..1, as "
    "ai8x.normalize), or real (a converted model's float data, or values to quantize with a TFLite input's scale)."
)
_DEVICES = "MAX78000 (default), MAX78002 or AI84. For a TFLite file, tflite-micro (default) or tflite-micro-2026-10."
Json = Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Also write the result as JSON.")]
Inputs = Annotated[
    list[Path] | None,
    typer.Option("--inputs", metavar="X.npy", help="A batch of inputs. Repeat it for a model with several."),
]
AsSequence = Annotated[
    bool, typer.Option("--sequence", help="Carry a description's rolling buffer from each input to the next.")
]
EngineName = Annotated[
    str | None,
    typer.Option("--engine", metavar="NAME", help="native, onnxruntime, numpy, torch or litert. Default: the fastest."),
]
Metric = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="top1 (default), iou, mse, or FILE.py:NAME, which is run as code."),
]
IgnoreLabel = Annotated[int | None, typer.Option(metavar="N", help="Leave out whatever has this label.")]
Unfold = Annotated[int, typer.Option(metavar="N", help="The first output is folded by this ratio, as by ai8x.fold.")]
Threshold = Annotated[
    float | None,
    typer.Option(metavar="X", help="Score one output as two classes: it is class 1 above X. For a logit, give 0."),
]


@dataclass(frozen=True)
class Subject:
    """A loaded model, and what is known about its inputs."""

    model: "Model"
    inputs: "ModelInputs | None"  # --inputs, or else --sample
    has_inputs: bool
    origin: "Origin | None" = None  # if `convert` wrote the model

    def example(self, rows: int = 16) -> "Batch | None":
        return next(self.inputs.batches(rows)) if self.inputs else None

    def batches(self) -> "Iterator[Batch]":
        """To compare on: the inputs, or else any sample and the standard ones."""
        from bittrue.simulator import probes

        if self.inputs is not None:
            yield from output.with_progress(self.inputs.batches(), self.inputs.count, "Comparing")
        if not self.has_inputs:
            yield probes.default_inputs(self.model)

    def given(self) -> "Iterator[Batch]":
        yield from self.require_inputs().batches()

    def require_inputs(self) -> "ModelInputs":
        if self.inputs is None:
            raise InputError("there is no input to run on. Give --inputs X.npy or --sample X.npy.")
        return self.inputs


@dataclass(frozen=True)
class ModelOptions:
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL", help="MODEL.py[:factory], which is run as code, network.yaml, net.tflite or an export."
        ),
    ]
    checkpoint: Annotated[Path | None, _option("--checkpoint", "-c", metavar="FILE", help="The weights.")] = None
    sample: Annotated[
        list[Path] | None, _option("--sample", metavar="X.npy", help="An input. Repeat it for a model with several.")
    ] = None
    input_shape: Annotated[
        list[str] | None, _option("--input-shape", metavar="3,32,32", help="One input's shape, in place of a sample.")
    ] = None
    device: Annotated[str | None, _option("--device", metavar="NAME", help=_DEVICES)] = None
    arg: Annotated[list[str] | None, _option("--arg", metavar="NAME=VALUE", help="An argument for the factory.")] = None
    avg_pool_rounding: Annotated[bool, _option("--avg-pool-rounding", help="Round averages; do not truncate.")] = False
    no_bias: Annotated[
        str | None,
        _option("--no-bias", metavar="0,1", help="Drop these layers' biases, as the generator's option does."),
    ] = None
    input_range: Annotated[str | None, _option("--input-range", metavar="RANGE", help=_RANGES)] = None
    layout: Annotated[str, _option("--layout", metavar="chw|hwc", help="Where inputs have their channels.")] = "chw"

    def source(self, **changed: Any) -> "Source":
        from bittrue.importer.source import Source

        source = Source(self.model, self.checkpoint, self.device, parse_arguments(self.arg), self.avg_pool_rounding)
        return replace(source, **{"no_bias": parse_layers(self.no_bias), **changed})

    def files(self, paths: list[Path] | None) -> "InputFiles | None":
        from bittrue.files.samples import InputFiles

        if paths and len(paths) == 1 and paths[0].suffix.lower() == ".h":
            from bittrue.simulator.loading.firmware_sample import firmware_sample

            return firmware_sample(paths[0], self.model, self.input_shape or ())
        return InputFiles(paths, self.input_range, self.layout) if paths else None

    def shapes(self, inputs: "InputFiles | None" = None) -> "tuple[list[tuple[Shape, ...]], Belief]":
        """The shapes that the model's inputs may have."""
        from bittrue.simulator.analysis.model_inputs import possible_shapes
        from bittrue.simulator.loading.converted import origin_of

        return possible_shapes(self.input_shape or (), inputs, self.files(self.sample), origin_of(self.model))

    def open(self, inputs: list[Path] | None = None, is_decoded: bool = False, **changed: Any) -> Subject:
        """`is_decoded` says that the command decodes a converted model's outputs if the data is real."""
        from bittrue.simulator.analysis import model_inputs
        from bittrue.simulator.loading.converted import origin_of
        from bittrue.simulator.loading.sources import open_source, require_weights

        source = self.source(**changed)
        require_weights(source)
        given = self.files(inputs)
        sample = self.files(self.sample)
        origin = origin_of(self.model)
        model = open_source(source, *model_inputs.possible_shapes(self.input_shape or (), given, sample, origin))
        files = given or sample
        if files is None:
            return Subject(model, None, False, origin)
        if not (self.input_shape or (given and sample) or model.file):  # the shape comes from these files alone
            files.require_channel_axis(model.input_shapes)
        subject = Subject(model, model_inputs.read_for(model, files, origin, is_decoded), given is not None, origin)
        subject.example()  # so that bad inputs are reported before any slow work
        return subject


def labels_beside(path: Path, inputs: "ModelInputs", several: bool) -> "Iterator[Array | tuple[Array, ...]]":
    """The labels for each of `inputs.batches()`. With `several`, a tuple if the file has label0, label1, ..."""
    from bittrue.files.arrays import pick

    arrays = pick(path, "label", "y", "target", "targets")[: None if several else 1]
    for array in arrays:
        if (array.shape or (1,))[0] != inputs.count:
            raise InputError(
                f"{array}: has shape {array.shape}, and there are {inputs.count} inputs. Give a label for each."
            )
    rows = inputs.files.rows(inputs.shapes)
    pieces = [array.pieces(rows) if array.shape else iter([array.whole()[None]]) for array in arrays]
    return zip(*pieces) if len(pieces) > 1 else pieces[0]


def parse_layers(text: str | None) -> tuple[int, ...]:
    if text is not None and not re.fullmatch(r" *[0-9]{1,9}( *, *[0-9]{1,9})* *", text):
        raise InputError(f"--no-bias {text}: is not a list of layers' indices. Write it as 0,1,2.")
    return tuple(map(int, text.split(","))) if text else ()


def parse_arguments(pairs: list[str] | None) -> dict[str, Any]:
    """A value is a Python literal if it reads as one, and otherwise text."""
    arguments = {}
    for pair in pairs or ():
        name, equals, text = pair.partition("=")
        if not equals or not name.isidentifier():
            raise InputError(f"--arg {pair}: is not of the form NAME=VALUE, as in --arg num_classes=10.")
        try:
            arguments[name] = ast.literal_eval(text.title() if text.lower() in ("true", "false", "none") else text)
        except (ValueError, SyntaxError, TypeError):
            arguments[name] = text
    return arguments


Command = Callable[..., None]


def takes_model_as(**changed: tuple[Any, Any] | None) -> Callable[[Command], Command]:
    """Spread a command's first parameter, a `ModelOptions`, into options of its own.

    `changed` gives some of them another annotation and default, or with None leaves them out.
    """

    def decorate(command: Command) -> Command:
        shared = dict(inspect.signature(ModelOptions).parameters)
        for name, change in changed.items():
            original = shared.pop(name)
            shared |= {name: original.replace(annotation=change[0], default=change[1])} if change else {}
        _, *own = inspect.signature(command).parameters.values()

        def run(**arguments: Any) -> None:
            command(ModelOptions(**{name: arguments.pop(name) for name in shared}), **arguments)

        parameters = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in (*own, *shared.values())]
        run.__name__, run.__doc__ = command.__name__, command.__doc__
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return run

    return decorate


takes_model = takes_model_as()
