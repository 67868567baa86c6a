"""The engine `torch` for a model that has no simulate mode: the forward pass of a trainable module, on the CPU."""

from collections.abc import Sequence

import torch

from bittrue.files.values import Array, Arrays
from bittrue.graph.graph import Graph
from bittrue.layers.capture.running import torch_threads
from bittrue.layers.trainable import exact
from bittrue.layers.trainable.forward import ForwardPass, Signal
from bittrue.simulator.engines.graph_engine import Backend


class TorchBackend(Backend):
    def __init__(self, graph: Graph, threads: int) -> None:
        graph.require_supported("engine 'torch'", exact.RULES)
        self._graph = graph
        self._threads = threads

    def __call__(self, batch: Sequence[Array]) -> Arrays:
        inputs = [Signal(exact.as_tensor(x, torch.device("cpu"))) for x in batch]
        with torch_threads(self._threads):
            results = ForwardPass(self._graph, inputs).outputs()
        return [y.exact.numpy() * 2.0**output.exponent for y, output in zip(results, self._graph.outputs)]
