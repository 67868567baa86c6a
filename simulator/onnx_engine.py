"""The fastest engine: the `integer` form of a graph on ONNX Runtime."""

from typing import Any

from numpy.typing import NDArray

from bittrue.exporter import integer
from bittrue.graph.network import Graph
from bittrue.importer.values import Batch
from bittrue.simulator import runtime


class OnnxRuntimeBackend:
    def __init__(self, graph: Graph, threads: int) -> None:
        self._model = integer.build(graph)
        self._session = runtime.session(self._model, threads)

    def __call__(self, batch: Batch) -> list[NDArray[Any]]:
        return self._session.run(None, {f"input{index}": x for index, x in enumerate(batch)})
