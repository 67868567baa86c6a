"""The `integer` form of a graph on ONNX Runtime, fitted to the CPU that it runs on."""

import functools
from collections.abc import Sequence
from typing import Any

import onnx

from bittrue.exporter.onnx import int8, integer
from bittrue.files.values import Array, Arrays
from bittrue.graph.graph import Graph
from bittrue.simulator.engines.alignment import Preferences, align
from bittrue.simulator.engines.onnxruntime import runtime
from bittrue.simulator.engines.onnxruntime.cpu import saturating_here

# ONNX Runtime's direct convolution takes these multiples of channels; other counts cost an im2col copy.
_INPUT_MULTIPLE, _OUTPUT_MULTIPLE = 4, 8
_WORTH_THREADS = 2_000_000  # multiply-accumulates an input; for fewer, waking a thread costs more than it saves


def _fitted(graph: Graph) -> onnx.ModelProto:
    saturating = saturating_here()
    aligned = align(graph, Preferences(_INPUT_MULTIPLE, _OUTPUT_MULTIPLE, saturating == "adjacent channels"))
    return integer.build(aligned, saturating=saturating)


class OnnxRuntimeBackend:
    def __init__(self, graph: Graph, threads: int) -> None:
        self._model = int8.build(graph, "full") if graph.target.is_standard else _fitted(graph)
        self._threads = threads if graph.multiplications >= _WORTH_THREADS else 1
        self._inputs = [x.name for x in self._model.graph.input]
        self._outputs = [y.name for y in self._model.graph.output]
        self._serial = runtime.session(self._model, 1)

    @functools.cached_property
    def _parallel(self) -> Any:
        return runtime.session(self._model, self._threads) if self._threads > 1 else self._serial

    def __call__(self, batch: Sequence[Array]) -> Arrays:
        return self._parallel.run(self._outputs, dict(zip(self._inputs, batch)))

    def on_one_thread(self, batch: Sequence[Array]) -> Arrays:
        """Several threads may call this at once. A thread for each piece of a batch beats sharing each layer."""
        return self._serial.run(self._outputs, dict(zip(self._inputs, batch)))
