"""The fastest engine: the `integer` form of a graph on ONNX Runtime, fitted to the CPU that it runs on."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from bittrue.exporter import integer
from bittrue.exporter.integer_kernels import Saturating
from bittrue.graph import interpreter, ops
from bittrue.graph.alignment import Preferences, align
from bittrue.graph.devices import MAX78002
from bittrue.graph.network import Graph, Node, Output, input_name
from bittrue.importer.values import Batch
from bittrue.simulator import runtime
from bittrue.simulator.module_runner import Arrays

# ONNX Runtime's direct convolution takes these multiples of channels; other counts cost an im2col copy.
_INPUT_MULTIPLE, _OUTPUT_MULTIPLE = 4, 8
_WORTH_THREADS = 2_000_000  # multiply-accumulates an input; for fewer, waking a thread costs more than it saves


def _heavy_layers(light_pairs: bool) -> Iterator[tuple[ops.Weighted, ops.Shape]]:
    """A layer for each kernel that takes uint8 activations and int8 weights, with the largest weights.

    With `light_pairs`, one weight of each two adjacent channels is zero, so that only another pairing can overflow.
    """
    generator = np.random.default_rng(0)

    def weights(*shape: int) -> np.ndarray:
        kept = np.repeat(generator.integers(0, 2, (shape[0], shape[1] // 2 + 1, *shape[2:])), 2, 1)[:, : shape[1]]
        parity = (np.arange(shape[1]) % 2).reshape(-1, *[1] * (len(shape) - 2))
        return (127 * ((kept == parity) | (not light_pairs))).astype(np.int8)

    for step in (ops.Requantize(-7),) if light_pairs else (ops.Requantize(-7), None):
        common: dict[str, Any] = {"bias": None, "weight_bits": 8, "requantize": step}
        for outputs in (16, 3):
            yield ops.Linear(weight=weights(outputs, 36), **common), (36,)
            shapes = [(36, 1, 3), (4, 1, 3), (36, 1, 1)] + ([] if light_pairs else [(3, 1, 3), (outputs, outputs, 3)])
            for channels, groups, kernel in shapes:
                geometry: dict[str, Any] = {"stride": (1, 1), "padding": ((0, 0), (0, 0)), "dilation": (1, 1)}
                weight = weights(outputs, channels // groups, kernel, kernel)
                yield ops.Conv(weight=weight, groups=groups, **geometry, **common), (channels, 5, 5)


def _is_exact(assumption: Saturating) -> bool:
    for op, shape in _heavy_layers(light_pairs=assumption != "none"):
        value = ops.Value(shape)
        node = Node("y", op, (input_name(0),), op.infer(value))
        graph = Graph(MAX78002, {input_name(0): value}, (node,), (Output("y"),))
        session = runtime.session(integer.build(graph, saturating=assumption), threads=1)
        for x in (np.full((rows, *shape), 127, np.int8) for rows in (1, 8)):
            if not np.array_equal(session.run(None, {"input0": x})[0], interpreter.run(graph, [x])["y"]):
                return False
    return True


@functools.cache
def saturating_here() -> Saturating:
    """Which pairs of products this CPU's kernels saturate. Found by trying, as no flag tells which kernels run."""
    return "none" if _is_exact("none") else "adjacent channels" if _is_exact("adjacent channels") else "any"


class OnnxRuntimeBackend:
    def __init__(self, graph: Graph, threads: int) -> None:
        saturating = saturating_here()
        aligned = align(graph, Preferences(_INPUT_MULTIPLE, _OUTPUT_MULTIPLE, saturating != "none"))
        self._model = integer.build(aligned, saturating=saturating)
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
