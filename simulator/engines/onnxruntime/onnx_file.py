"""Anyone's ONNX file, run in place of a model on ONNX Runtime.

The outputs come from the file as it is. The layers come from a copy whose outputs are the layers' tensors, in a second
session, because exposing a tensor changes which nodes the runtime fuses.
"""

import copy
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from bittrue.exporter.onnx.integer import hazards
from bittrue.files import onnx_metadata, onnx_sessions, reading
from bittrue.files.values import Array, Batch
from bittrue.graph import in_onnx
from bittrue.graph.model import Interface, Run
from bittrue.graph.port_quantization import PortQuantization
from bittrue.graph.stream import run_step_by_step
from bittrue.importer.onnx.input_ports import input_ports
from bittrue.importer.onnx.own_export import read_labels
from bittrue.simulator.engines.file_runner import DeclaredInput, FileRunner
from bittrue.simulator.engines.threads import default_threads

_INTEGER_TYPES = {number for name, number in onnx.TensorProto.DataType.items() if "INT" in name}
_INEXACT_NOTE = "The file is labelled inexact: mode 'simplified' leaves out the rounding. 'full' keeps it."


def _declared_inputs(graph: onnx.GraphProto) -> dict[str, DeclaredInput]:
    """By name."""
    declared = {}
    for port in input_ports(graph):
        sizes = [size or None for size in port.shape]
        declared[port.name] = DeclaredInput(port.dtype, sizes or None)
    return declared


def _layer_integers(stored: Array, layer: onnx_metadata.StoredLayer) -> Array:
    """Undo the offset and the power of two with which the file stores a layer's integers."""
    if layer.offset:
        wide_enough = np.int16 if stored.itemsize == 1 else stored.dtype
        stored = stored.astype(wide_enough) - layer.offset
    if layer.exponent:
        stored = stored * 2.0**-layer.exponent
    return stored


class OnnxFile(FileRunner):
    runtime = "ONNX Runtime"

    def __init__(
        self,
        model: onnx.ModelProto,
        name: str,
        interface: Interface | None,
        threads: int | None = None,
        optimize: bool = True,
    ) -> None:
        self.name = name
        self.model = model
        self._threads = threads or default_threads()
        self._optimize = optimize
        self.properties = read_labels(model)
        self.is_own_export = "device" in self.properties
        keeps_types = self.properties.get("input_range") == onnx_metadata.TYPED_INPUT_RANGE
        with reading(name, "an ONNX model"):
            self._inputs = _declared_inputs(model.graph)
            self._initial_state = self._state = onnx_metadata.initial_states(model)
            self.has_state = bool(self._state)
            own_inputs = list(self._inputs.values())[: len(self._inputs) - len(self._state)]
            self.adopt_inputs(own_inputs, interface, keeps_types)
            self.layers = {
                layer_name: layer
                for layer_name, layer in onnx_metadata.stored_layers(model).items()
                if interface is None or layer_name in interface.layer_shapes
            }
            self.hazards = hazards.find(model)
        self.left_out = self.properties.get("left_out", "")
        if self.properties:
            self.stops_before_tail = bool(self.left_out) or self.properties.get("mode") == "integer"
        else:
            self.stops_before_tail = all(
                port.type.tensor_type.elem_type in _INTEGER_TYPES for port in model.graph.output
            )
        if self.properties.get("exactness") == "inexact":
            self.notes = (_INEXACT_NOTE,)

    def restarted(self, sequence: bool) -> FileRunner:
        fresh = super().restarted(sequence)
        assert isinstance(fresh, OnnxFile)
        fresh._state = self._initial_state
        return fresh

    def port_quantization(self) -> PortQuantization | None:
        with reading(self.name, "a file that bittrue exported"):
            if "quantization" in self.properties:
                return PortQuantization.from_label(self.properties["quantization"])
            if "graph" in self.properties:
                graph, _ = in_onnx.extract(self.model)
                return PortQuantization.of_graph(graph)
        return None

    def _open_session(self, model: onnx.ModelProto) -> Any:
        with reading(self.name, "an ONNX model"):
            return onnx_sessions.session(model, self._threads, self._optimize)

    @functools.cached_property
    def _output_session(self) -> Any:
        return self._open_session(self.model)

    @functools.cached_property
    def _layer_session(self) -> Any:
        exposed = copy.deepcopy(self.model)
        exposed.graph.ClearField("output")
        for layer in self.layers.values():
            exposed.graph.output.add(name=layer.tensor)
        return self._open_session(exposed)

    def feed(self, batch: Sequence[Array]) -> dict[str, Array]:
        return {name: values.astype(port.dtype) for (name, port), values in zip(self._inputs.items(), batch)}

    def compute(self, batch: Batch, layers: bool) -> Run:
        if not self.has_state:
            return self._compute_ports(batch, layers)
        if self.carries_state:
            run, self._state = run_step_by_step(self._compute_ports, batch, self._state, layers)
            return run
        state = [np.repeat(values, len(batch[0]), axis=0) for values in self._initial_state]
        run = self._compute_ports([*batch, *state], layers)
        return Run(run.outputs[: -len(state)], run.layers)

    def _compute_ports(self, batch: Sequence[Array], layers: bool) -> Run:
        """Any states are among the inputs and outputs."""
        feed = self.feed(batch)
        layer_results = {}
        if layers and self.layers:
            stored = self._layer_session.run(None, feed)
            for (name, layer), values in zip(self.layers.items(), stored):
                layer_results[name] = _layer_integers(values, layer)
        return Run(self._output_session.run(None, feed), layer_results)
