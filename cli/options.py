"""The options by which every command names a model, and those that several commands share."""

import ast
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from bittrue.files.errors import InputError

if TYPE_CHECKING:
    from bittrue.files.samples import InputFiles
    from bittrue.files.values import Batch
    from bittrue.importer.model_file.model_loader import Loaded, Source
    from bittrue.layers.capture.captured import Captured


def _option(*names: str, help: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, rich_help_panel="Model", show_default=False)


Json = Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Also write the result as JSON.")]
Inputs = Annotated[
    list[Path] | None,
    typer.Option("--inputs", metavar="X.npy", help="A batch of inputs. Repeat it for a model with several."),
]
EngineName = Annotated[
    str | None,
    typer.Option("--engine", metavar="NAME", help="onnxruntime, numpy, torch or litert. Default: the fastest."),
]


@dataclass(frozen=True)
class Subject:
    """A loaded model, and what is known about its inputs."""

    loaded: "Loaded"
    files: "InputFiles | None"  # --inputs, or else --sample
    example: "Batch"

    @functools.cached_property
    def captured(self) -> "Captured":
        from bittrue.layers.capture.captured import capture

        return capture(self.loaded.module, self.loaded.shapes)

    def require_files(self) -> "InputFiles":
        if self.files is None:
            raise InputError("there is no input to run on. Give --inputs X.npy or --sample X.npy.")
        return self.files


@dataclass(frozen=True)
class ModelOptions:
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="MODEL.py[:factory], which is run as code, or network.yaml.")
    ]
    checkpoint: Annotated[Path | None, _option("--checkpoint", "-c", metavar="FILE", help="Quantized or trained.")] = (
        None
    )
    sample: Annotated[
        list[Path] | None, _option("--sample", metavar="X.npy", help="An input. Repeat it for a model with several.")
    ] = None
    input_shape: Annotated[
        list[str] | None, _option("--input-shape", metavar="3,32,32", help="One input's shape, in place of a sample.")
    ] = None
    device: Annotated[str | None, _option("--device", metavar="NAME", help="MAX78000 (default), MAX78002 or AI84.")] = (
        None
    )

    arg: Annotated[list[str] | None, _option("--arg", metavar="NAME=VALUE", help="An argument for the factory.")] = None
    avg_pool_rounding: Annotated[bool, _option("--avg-pool-rounding", help="Round averages; do not truncate.")] = False
    input_range: Annotated[
        str | None,
        _option(
            "--input-range",
            metavar="RANGE",
            help="Of input files: chip (-128..127), unit (-1..1), uint8 (0..255), normalize (0..1, as ai8x.normalize).",
        ),
    ] = None
    layout: Annotated[str, _option("--layout", metavar="chw|hwc", help="Where input files have their channels.")] = (
        "chw"
    )

    def source(self, simulate: bool = True, enforce_limits: bool = True) -> "Source":
        from bittrue.importer.model_file.model_loader import Source, device_for
        from bittrue.layers.setting import Setting

        setting = Setting(device_for(self.device, self.checkpoint), simulate, self.avg_pool_rounding, enforce_limits)
        return Source(self.model, self.checkpoint, setting, parse_arguments(self.arg))

    def files(self, paths: list[Path] | None) -> "InputFiles | None":
        from bittrue.files.samples import InputFiles

        return InputFiles(paths, self.input_range, self.layout) if paths else None

    def load(self, source: "Source", inputs: "InputFiles | None" = None) -> "Loaded":
        from bittrue._load import load_source
        from bittrue.files import samples

        sample = self.files(self.sample)
        if self.input_shape:
            readings = samples.joint_readings([_parse_shape(text) for text in self.input_shape])
            return load_source(source, samples.shapes_of(readings), "named")
        if inputs is not None:
            return load_source(source, inputs.shapes_beside(sample) if sample else inputs.possible_shapes(True))
        if sample is None:
            raise InputError("the input's shape is not known. Give --sample X.npy, or --input-shape such as 3,32,32.")
        return load_source(source, sample.possible_shapes(), "open")

    def open(self, inputs: list[Path] | None = None) -> Subject:
        import numpy as np

        if self.checkpoint is None:
            raise InputError(f"{self.model}: no checkpoint is given, and its weights would be random. Add -c FILE.")
        given = self.files(inputs)
        loaded, files = self.load(self.source(), given), given or self.files(self.sample)
        zeros = tuple(np.zeros((1, *shape), np.int8) for shape in loaded.shapes)
        return Subject(loaded, files, next(files.batches(loaded.shapes, 16)) if files else zeros)


def _parse_shape(text: str) -> tuple[int, ...]:
    sizes = text.strip("()[] ").lower().replace("x", ",").removesuffix(",").split(",")
    if not all(size.strip().isdecimal() and len(size) < 12 and int(size) for size in sizes):
        raise InputError(f"--input-shape {text}: is not a list of positive sizes. Write it as 3,32,32.")
    return tuple(map(int, sizes))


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


_WRITTEN = ("output", "json", "junit", "html", "c_header")


def refuse_overwriting(**arguments: Any) -> None:
    """No output of a command may take the place of one of its inputs, or of another output."""
    named = [
        (key, Path(str(path).rpartition(".py:")[0] + ".py" if ".py:" in str(path) else path).resolve())
        for key, value in arguments.items()
        for path in (value if isinstance(value, list) else [value])
        if isinstance(path, Path) or (key == "model" and path)
    ]
    for key, path in named:
        if key in _WRITTEN and any(path == other and key != other_key for other_key, other in named):
            raise InputError(
                f"{path}: is named twice in this command, and would be overwritten. Write to another file."
            )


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
            refuse_overwriting(**arguments)
            command(ModelOptions(**{name: arguments.pop(name) for name in shared}), **arguments)

        parameters = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in (*own, *shared.values())]
        run.__name__, run.__doc__ = command.__name__, command.__doc__
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return run

    return decorate


takes_model = takes_model_as()
