"""The integer ONNX form of a graph on ONNX Runtime, fitted to the CPU that it runs on."""

import functools
from collections.abc import Sequence
from typing import Any

import onnx

from bittrue.exporter.onnx.integer import writer
from bittrue.files import onnx_sessions
from bittrue.files.values import Array, Arrays
from bittrue.graph import ops
from bittrue.graph.graph import Graph
from bittrue.simulator.engines.alignment import Preferences, align
from bittrue.simulator.engines.graph_engine import Backend
from bittrue.simulator.engines.onnxruntime.cpu import saturating_here

# ONNX Runtime's direct convolution takes these multiples of channels. Other counts cost an im2col copy.
_INPUT_MULTIPLE, _OUTPUT_MULTIPLE = 4, 8
_MACS_WORTH_THREADS = 2_000_000  # for one input. With fewer, waking a thread costs more than it saves


def _fitted_model(graph: Graph) -> onnx.ModelProto:
    """Only layers that shift run on the 8-bit kernels, so only they make it worth trying those on this CPU."""
    uses_8_bit_kernels = any(isinstance(node.op, ops.Weighted) and node.op.only_shifts for node in graph.nodes)
    saturating = saturating_here() if uses_8_bit_kernels else "any"
    preferences = Preferences(_INPUT_MULTIPLE, _OUTPUT_MULTIPLE, pair_channels=saturating == "adjacent channels")
    return writer.build(align(graph, preferences), saturating=saturating, float_sums=True)


class OnnxRuntimeBackend(Backend):
    wants_a_piece_per_thread = True  # which is faster than sharing each layer among the threads

    def __init__(self, graph: Graph, threads: int) -> None:
        self._model = _fitted_model(graph)
        self._threads = threads if graph.multiplications >= _MACS_WORTH_THREADS else 1
        self._inputs = [port.name for port in self._model.graph.input]
        self._outputs = [port.name for port in self._model.graph.output]
        self._serial = onnx_sessions.session(self._model, 1)

    @functools.cached_property
    def _parallel(self) -> Any:
        return onnx_sessions.session(self._model, self._threads) if self._threads > 1 else self._serial

    def __call__(self, batch: Sequence[Array]) -> Arrays:
        return self._parallel.run(self._outputs, dict(zip(self._inputs, batch)))

    def run_on_one_thread(self, batch: Sequence[Array]) -> Arrays:
        return self._serial.run(self._outputs, dict(zip(self._inputs, batch)))
