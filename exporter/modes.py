"""The export modes: one row for each kind of file that a model can be written as."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from bittrue.exporter.onnx import conventional, joined_tail
from bittrue.exporter.onnx.integer import kernel_forms
from bittrue.exporter.onnx.integer import writer as integer_writer
from bittrue.exporter.tflite import writer as tflite_writer
from bittrue.files import InputError, UnsupportedError, choose, onnx_metadata, suffixes
from bittrue.graph import in_onnx
from bittrue.graph.model import Model, Tail
from bittrue.graph.passes import states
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
    writes_onnx_tail: bool = False  # whether it keeps a tail that was read from a file
    option: str | None = None  # the field of `Options` that only this mode takes

    def is_traced(self, model: Model) -> bool:
        """Whether the file comes from tracing the torch layers. It then holds the model's own code, tail included."""
        return self.traces_simulate_mode and model.target.has_simulate_mode and not model.is_sequence


def left_out(model: Model, mode_name: str) -> str:
    """The host's calls that a file of this mode stops before, or that the model's own file did."""
    if model.tail is None:
        return model.file.left_out if model.file else ""
    mode = MODES[mode_name]
    keeps_tail = mode.writes_onnx_tail if model.tail.file else mode.is_traced(model)
    return "" if keeps_tail else str(model.tail)


def _conversion_entries(model: Model) -> dict[str, str]:
    """An export of a converted model has its encoding, and the rest of its record, in these metadata entries."""
    if model.conversion is None:
        return {}
    return replace(model.conversion, encoding=model.encoding).metadata()


def _label(file: onnx.ModelProto, model: Model, left_out_calls: str) -> None:
    onnx_metadata.note_left_out(file, left_out_calls)
    for key, value in _conversion_entries(model).items():
        file.metadata_props.add(key=key, value=value)


def _from_graph(model: Model, mode: str) -> bytes:
    is_full = mode == "full"
    graph = states.with_states_as_ports(model.graph) if model.is_sequence else model.graph
    file = integer_writer.build(graph, model.target.name, mode, float_sums=is_full, float_kernels=not is_full)
    if model.is_sequence:
        onnx_metadata.note_states(file, states.initial_values(model.graph))
    _label(file, model, left_out(model, mode))
    in_onnx.embed(file, model.graph, packed=kernel_forms.suit(model.graph))
    return file.SerializeToString(deterministic=True)


def _from_trace(model: Model, options: Options, rounds: bool) -> bytes:
    from bittrue.exporter.onnx import traced  # these need torch
    from bittrue.layers.capture.captured import with_module

    file = traced.build(with_module(model), rounds=rounds, remove_clamp=options.remove_clamp, tidy=options.simplify)
    _label(file, model, left_out(model, "full" if rounds else "simplified"))
    if rounds and with_module(model).can_embed_graph:
        in_onnx.embed(file, model.graph, model.tail)
    return file.SerializeToString(deterministic=True)


def _require_no_sequence(model: Model, kind_of_file: str) -> None:
    if model.is_sequence:
        raise UnsupportedError(
            f"{kind_of_file} has no inputs and outputs for the state. Use mode 'full', or --reset "
            "(sequence=False) for a file in which each input starts afresh."
        )


def _with_onnx_tail(model: Model, tail: Tail) -> bytes:
    labels = onnx_metadata.properties(onnx.load_from_string(tail.file))
    is_whole_export = "graph" in labels
    if is_whole_export:
        if ("states" in labels) != model.is_sequence:
            raise UnsupportedError(
                "an export with a tail keeps the inputs and outputs that it has. Export its source, or use mode "
                "'integer'."
            )
        return tail.file
    file = joined_tail.build(model, tail)
    in_onnx.embed(file, model.graph, tail, packed=kernel_forms.suit(model.graph))
    return file.SerializeToString(deterministic=True)


def _full(model: Model, options: Options) -> bytes:
    if model.tail and model.tail.file:
        return _with_onnx_tail(model, model.tail)
    if MODES["full"].is_traced(model):
        return _from_trace(model, options, rounds=True)
    return _from_graph(model, "full")


def _simplified(model: Model, options: Options) -> bytes:
    _require_no_sequence(model, "a file of mode 'simplified'")
    if MODES["simplified"].is_traced(model):
        return _from_trace(model, options, rounds=False)
    if options.remove_clamp:
        raise InputError("remove_clamp is for the MAX7800x: QuantizeLinear always saturates. Leave it out.")
    file = conventional.build(model.graph, model.target.name)
    _label(file, model, left_out(model, "simplified"))
    PortQuantization.of_graph(model.graph).add_label(file)
    return file.SerializeToString(deterministic=True)


def _integer(model: Model, options: Options) -> bytes:
    return _from_graph(model, "integer")


def _tflite(model: Model, options: Options) -> bytes:
    if model.target.has_simulate_mode:  # a standard int8 file keeps its state itself
        _require_no_sequence(model, "a chip's TFLite file")
    return tflite_writer.build(
        model.graph,
        model.target.name,
        channels_last=options.channels_last,
        left_out=left_out(model, "tflite"),
        entries=_conversion_entries(model),
    )


MODES = {
    "full": Mode(".onnx", _full, traces_simulate_mode=True, writes_onnx_tail=True),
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
