"""The `tflite` form of a graph on LiteRT, an optional extra that is imported when it is first used."""

from typing import Any

from numpy.typing import NDArray

from bittrue.exporter.tflite import network
from bittrue.graph.network import Graph
from bittrue.importer.values import Batch
from bittrue.simulator.litert_session import Session


class LiteRTBackend:
    def __init__(self, graph: Graph, threads: int) -> None:
        self._session = Session(network.build(graph), threads)

    def __call__(self, batch: Batch) -> list[NDArray[Any]]:
        return self._session.run(batch)
