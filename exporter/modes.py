"""The export modes."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import onnx

from bittrue.exporter.onnx import int8, int8_conventional, integer
from bittrue.exporter.tflite import writer
from bittrue.files import InputError, choose, onnx_metadata, suffixes
from bittrue.graph import in_onnx
from bittrue.graph.model import Model

# A metadata key in exports of a converted model: the float model's data must not be taken for their input.
ENCODED_INPUTS = "bittrue.encoded_inputs"


@dataclass(frozen=True)
class Options:
    simplify: bool = True
    remove_clamp: bool = False
    channels_last: bool = False


@dataclass(frozen=True)
class Mode:
    suffix: str
    build: Callable[[Model, Options], bytes]
    exact: bool = True
    traced: bool = False  # so it holds the model's own code too, and onnxsim may tidy it
    option: str | None = None  # that it alone takes


def left_out(model: Model, traced: bool = False, exact: bool = True) -> str:
    """The host's calls that a file of such a mode stops before, or that the model's own file did."""
    if model.tail is None:
        return getattr(model.file, "left_out", "")
    return "" if traced and (exact or not model.tail.file) else str(model.tail)


def _note_conversion(file: onnx.ModelProto, model: Model) -> None:
    if model.is_converted:
        file.metadata_props.add(key=ENCODED_INPUTS, value="true")


def _integer(model: Model, options: Options) -> bytes:
    file = integer.build(model.graph)
    onnx_metadata.note_left_out(file, left_out(model))
    _note_conversion(file, model)
    in_onnx.embed(file, model.graph)
    return file.SerializeToString(deterministic=True)


def _traced(rounds: bool, model: Model, options: Options) -> bytes:
    from bittrue.exporter.onnx import traced  # these need torch
    from bittrue.layers.capture.captured import with_module

    if rounds and model.tail and model.tail.file:
        return model.tail.file
    file = traced.build(with_module(model), rounds=rounds, remove_clamp=options.remove_clamp, tidy=options.simplify)
    onnx_metadata.note_left_out(file, left_out(model, traced=True, exact=rounds))
    _note_conversion(file, model)
    if rounds and not model.doubt:
        in_onnx.embed(file, model.graph, model.tail)
    return file.SerializeToString(deterministic=True)


def _tflite(model: Model, options: Options) -> bytes:
    marks = [ENCODED_INPUTS] if model.is_converted else []
    return writer.build(model.graph, channels_last=options.channels_last, left_out=left_out(model), marks=marks)


MODES = {
    "full": Mode(".onnx", functools.partial(_traced, True), traced=True),
    "simplified": Mode(".onnx", functools.partial(_traced, False), exact=False, traced=True, option="remove_clamp"),
    "integer": Mode(".onnx", _integer),
    "tflite": Mode(".tflite", _tflite, option="channels_last"),
}


def _standard(mode: str, model: Model, options: Options) -> bytes:
    if options.remove_clamp:
        raise InputError("remove_clamp is for the MAX7800x: QuantizeLinear always saturates. Leave it out.")
    file = int8_conventional.build(model.graph) if mode == "simplified" else int8.build(model.graph, mode)
    _note_conversion(file, model)
    if mode != "simplified":
        in_onnx.embed(file, model.graph)
    return file.SerializeToString(deterministic=True)


_STANDARD_MODES = {
    name: Mode(".onnx", functools.partial(_standard, name), x.exact) for name, x in MODES.items() if x.suffix == ".onnx"
}


def modes_of(model: Model) -> dict[str, Mode]:
    return _STANDARD_MODES if model.target.is_standard else MODES


def mode_for(path: Path, name: str | None, options: Options) -> str:
    """The default is the first mode that writes files of this suffix."""
    suffix = path.suffix.lower()
    name = (name or next((key for key, mode in MODES.items() if mode.suffix == suffix), "full")).lower()
    proper = choose("mode", name, MODES).suffix
    if suffix != proper and any(mode.suffix == suffix for mode in MODES.values()):
        raise InputError(f"{path}: mode '{name}' writes a {proper} file. Change the suffix or the mode.")
    if kind := suffixes.foreign_kind(path, proper):
        raise InputError(
            f"{path}: is the name of {kind}, and export writes ONNX or TFLite. Name it {path.stem}{proper}."
        )
    for other, mode in MODES.items():
        if other != name and mode.option and getattr(options, mode.option):
            raise InputError(f"{mode.option} goes with mode '{other}' alone, and the mode is '{name}'.")
    return name
