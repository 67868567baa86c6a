"""The export modes: one row for each kind of file that a model can be written as."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import onnx

from bittrue.exporter.onnx import conventional
from bittrue.exporter.onnx.integer import kernel_forms
from bittrue.exporter.onnx.integer import writer as integer_writer
from bittrue.exporter.tflite import writer as tflite_writer
from bittrue.files import InputError, choose, onnx_metadata, suffixes
from bittrue.graph import in_onnx
from bittrue.graph.model import Model
from bittrue.graph.port_quantization import PortQuantization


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
    traces_simulate_mode: bool = False
    option: str | None = None  # the field of `Options` that only this mode takes

    def is_traced(self, model: Model) -> bool:
        """Whether the file comes from tracing the torch layers. It then holds the model's own code, tail included."""
        return self.traces_simulate_mode and model.target.has_simulate_mode


def left_out(model: Model, traced: bool = False, exact: bool = True) -> str:
    """The host's calls that a file of such a mode stops before, or that the model's own file did."""
    if model.tail is None:
        return model.file.left_out if model.file else ""
    # A tail that was read from a file can only be written as part of that same exact file.
    keeps_tail = traced and (exact or not model.tail.file)
    return "" if keeps_tail else str(model.tail)


def _conversion_marks(model: Model) -> list[str]:
    """An export of a converted model lacks `encode` and `decode`, and says so in metadata entries of these names."""
    return [] if model.conversion is None else model.conversion.metadata_names()


def _label(file: onnx.ModelProto, model: Model, left_out_calls: str) -> None:
    onnx_metadata.note_left_out(file, left_out_calls)
    for mark in _conversion_marks(model):
        file.metadata_props.add(key=mark, value="true")


def _from_graph(model: Model, mode: str) -> bytes:
    is_full = mode == "full"
    file = integer_writer.build(model.graph, model.target.name, mode, float_sums=is_full, float_kernels=not is_full)
    _label(file, model, left_out(model))
    in_onnx.embed(file, model.graph, packed=kernel_forms.suit(model.graph))
    return file.SerializeToString(deterministic=True)


def _from_trace(model: Model, options: Options, rounds: bool) -> bytes:
    from bittrue.exporter.onnx import traced  # these need torch
    from bittrue.layers.capture.captured import with_module

    if rounds and model.tail and model.tail.file:
        return model.tail.file
    file = traced.build(with_module(model), rounds=rounds, remove_clamp=options.remove_clamp, tidy=options.simplify)
    _label(file, model, left_out(model, traced=True, exact=rounds))
    if rounds and with_module(model).can_embed_graph:
        in_onnx.embed(file, model.graph, model.tail)
    return file.SerializeToString(deterministic=True)


def _full(model: Model, options: Options) -> bytes:
    if MODES["full"].is_traced(model):
        return _from_trace(model, options, rounds=True)
    return _from_graph(model, "full")


def _simplified(model: Model, options: Options) -> bytes:
    if MODES["simplified"].is_traced(model):
        return _from_trace(model, options, rounds=False)
    if options.remove_clamp:
        raise InputError("remove_clamp is for the MAX7800x: QuantizeLinear always saturates. Leave it out.")
    file = conventional.build(model.graph, model.target.name)
    _label(file, model, left_out(model))
    PortQuantization.of_graph(model.graph).add_label(file)
    return file.SerializeToString(deterministic=True)


def _integer(model: Model, options: Options) -> bytes:
    return _from_graph(model, "integer")


def _tflite(model: Model, options: Options) -> bytes:
    marks = _conversion_marks(model)
    return tflite_writer.build(
        model.graph, model.target.name, channels_last=options.channels_last, left_out=left_out(model), marks=marks
    )


MODES = {
    "full": Mode(".onnx", _full, traces_simulate_mode=True),
    "simplified": Mode(".onnx", _simplified, exact=False, traces_simulate_mode=True, option="remove_clamp"),
    "integer": Mode(".onnx", _integer),
    "tflite": Mode(".tflite", _tflite, option="channels_last"),
}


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
