"""The fastest engine: the `integer` form of a graph on ONNX Runtime, fitted to the CPU that it runs on."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from bittrue.exporter import integer
from bittrue.graph import interpreter, ops
from bittrue.graph.alignment import Preferences, align
from bittrue.graph.devices import MAX78002
from bittrue.graph.network import Graph, Node, Output, input_name
from bittrue.importer.values import Batch
from bittrue.simulator import runtime
from bittrue.simulator.module_runner import Arrays

# ONNX Runtime's direct convolution takes these multiples of channels; other counts cost an im2col copy.
_INPUT_MULTIPLE, _OUTPUT_MULTIPLE = 4, 8
_SAFE_WEIGHT = 64  # 2 * 255 * 64 fits 16 bits
_WORTH_THREADS = 2_000_000  # multiply-accumulates an input; for fewer, waking a thread costs more than it saves


def _heaviest_layers() -> Iterator[tuple[ops.Weighted, ops.Shape]]:
    """A layer for each kernel that takes uint8 activations and int8 weights, with every weight at its largest."""
    for step in (ops.Requantize(-7), None):
        common: dict[str, Any] = {"bias": None, "weight_bits": 8, "requantize": step}
        yield ops.Linear(weight=np.full((16, 16), 127, np.int8), **common), (16,)
        for channels, groups in ((16, 1), (3, 1), (16, 16), (3, 3)):
            geometry: dict[str, Any] = {"stride": (1, 1), "padding": ((0, 0), (0, 0)), "dilation": (1, 1)}
            weight = np.full((channels, channels // groups, 3, 3), 127, np.int8)
            yield ops.Conv(weight=weight, groups=groups, **geometry, **common), (channels, 4, 4)


@functools.cache
def pairs_saturate() -> bool:
    """Whether this CPU's kernels saturate pairs of products at 16 bits. Found by trying, which cannot be misread."""
    for op, shape in _heaviest_layers():
        value = ops.Value(shape)
        node = Node("y", op, (input_name(0),), op.infer(value))
        graph = Graph(MAX78002, {input_name(0): value}, (node,), (Output("y"),))
        session = runtime.session(integer.build(graph, pairs_saturate=False), threads=1)
        for x in (np.full((rows, *shape), 127, np.int8) for rows in (1, 8)):
            if not np.array_equal(session.run(None, {"input0": x})[0], interpreter.run(graph, [x])["y"]):
                return True
    return False


class OnnxRuntimeBackend:
    def __init__(self, graph: Graph, threads: int) -> None:
        saturates = pairs_saturate()
        aligned = align(graph, Preferences(_INPUT_MULTIPLE, _OUTPUT_MULTIPLE, _SAFE_WEIGHT if saturates else None))
        self._model = integer.build(aligned, pairs_saturate=saturates)
        self._threads = threads if graph.multiplications >= _WORTH_THREADS else 1
        self._inputs = [x.name for x in self._model.graph.input]
        self._outputs = [y.name for y in self._model.graph.output]
        self._serial = runtime.session(self._model, 1)

    @functools.cached_property
    def _parallel(self) -> Any:
        return runtime.session(self._model, self._threads) if self._threads > 1 else self._serial

    def __call__(self, batch: Batch) -> Arrays:
        return self._parallel.run(self._outputs, dict(zip(self._inputs, batch)))

    def on_one_thread(self, batch: Batch) -> Arrays:
        """Several threads may call this at once. A thread for each piece of a batch beats sharing each layer."""
        return self._serial.run(self._outputs, dict(zip(self._inputs, batch)))
