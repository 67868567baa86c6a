"""The `tflite` form of a graph on LiteRT, an optional extra that is imported when it is first used."""

from typing import Any

from numpy.typing import NDArray

from bittrue.exporter.tflite import writer
from bittrue.files.values import Batch
from bittrue.graph.graph import Graph
from bittrue.simulator.engines.litert.session import Session


class LiteRTBackend:
    def __init__(self, graph: Graph, threads: int) -> None:
        self._session = Session(writer.build(graph), threads)

    def __call__(self, batch: Batch) -> list[NDArray[Any]]:
        return self._session.run(batch)
