"""Running a graph on a back end, a piece of the batch at a time, so that the work stays in the cache."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
from numpy.typing import DTypeLike

from bittrue.files import values
from bittrue.files.values import Array, Arrays
from bittrue.graph.graph import Graph, Output
from bittrue.graph.model import Model, Run, Runner

WORKING_VALUES = 2**20  # of one layer at a time, so that memory does not grow with the batch
_CACHED_VALUES = 2**18  # the same for a piece on a thread of its own, whose bytes fit a core's second-level cache
_MACS_WORTH_A_THREAD = 20_000_000


class Backend:
    """Computes a graph's outputs, with their final scale, in any type that holds them."""

    wants_a_piece_per_thread = False  # if so, several threads call `run_on_one_thread` at once

    def __call__(self, batch: Sequence[Array]) -> Arrays:
        """`batch` has the types of the graph's inputs."""
        raise NotImplementedError

    def run_on_one_thread(self, batch: Sequence[Array]) -> Arrays:
        return self(batch)

    def run_into(self, inputs: Sequence[Array], outputs: Arrays) -> bool:
        """A shortcut that a back end may have: compute a whole, unchecked batch into these arrays, or return False."""
        return False


MakeBackend = Callable[[Graph, int], Backend]  # for a graph and a number of threads


class _Batches:
    """Computes a graph's outputs for batches of any size, in the types that are asked for."""

    def __init__(self, model: Model, graph: Graph, dtypes: Sequence[DTypeLike], backend: Backend, threads: int) -> None:
        self._backend = backend
        self._input_types = model.input_types
        self._dtypes = dtypes
        self._shapes = [graph.values[output.tensor].shape for output in graph.outputs]
        self._macs = graph.multiplications
        self._threads = threads if backend.wants_a_piece_per_thread else 1
        self._rows = model.rows_within(_CACHED_VALUES if backend.wants_a_piece_per_thread else WORKING_VALUES)

    def __call__(self, inputs: Sequence[Array]) -> Arrays:
        count = len(inputs[0])
        outputs = [np.empty((count, *shape), dtype) for shape, dtype in zip(self._shapes, self._dtypes)]
        if self._backend.run_into(inputs, outputs):
            return outputs
        if count == 1:
            results = self._backend(values.typed(inputs, self._input_types))
            return [y.astype(dtype, copy=False) for y, dtype in zip(results, self._dtypes)]
        self._run_in_pieces(inputs, outputs)
        return outputs

    def _run_in_pieces(self, inputs: Sequence[Array], outputs: Arrays) -> None:
        count = len(inputs[0])
        threads = max(1, min(self._threads, count, count * self._macs // _MACS_WORTH_A_THREAD))
        rows = max(1, min(self._rows, -(-count // threads)))
        compute = self._backend.run_on_one_thread if threads > 1 else self._backend
        starts = iter(range(0, count, rows))  # the threads share it, and each takes the next piece

        def work() -> None:
            try:
                for start in starts:
                    piece = values.typed([x[start : start + rows] for x in inputs], self._input_types)
                    for whole, result in zip(outputs, compute(piece), strict=True):
                        whole[start : start + rows] = result
            finally:
                list(starts)  # so that an error or Ctrl-C stops the other threads

        with ThreadPoolExecutor(threads) as pool:
            helpers = [pool.submit(work) for _ in range(threads - 1)]
            work()  # this thread is on a core already, and leaving it idle costs a sixth of the speed
        for helper in helpers:
            helper.result()


class GraphEngine(Runner):
    """A back end, and what lies around it: the layers that are asked for, and the host's tail."""

    def __init__(self, make_backend: MakeBackend, model: Model, threads: int) -> None:
        self._make_backend = make_backend
        self._model = model
        self._threads = threads
        # Showing the layers takes a back end of its own. The other is made now, so that it refuses what it cannot run.
        self._by_layers_shown = {False: self._prepare(layers=False)}

    def _layers_needed(self, layers: bool) -> Sequence[str]:
        if layers:
            return list(self._model.layer_shapes)
        return self._model.tail.reads if self._model.tail else ()

    def _prepare(self, layers: bool) -> _Batches:
        """The back end computes the graph's outputs, unless the tail replaces those, and then the layers."""
        model = self._model
        names = self._layers_needed(layers)
        outputs: list[Output] = []
        dtypes: list[DTypeLike] = []
        if not (model.tail and names):
            outputs += model.graph.outputs
            dtypes += model.output_dtypes()
        outputs += map(Output, names)
        dtypes += map(model.layer_dtype, names)
        graph = replace(model.graph, outputs=tuple(outputs))
        return _Batches(model, graph, dtypes, self._make_backend(graph, self._threads), self._threads)

    def run(self, inputs: Sequence[Array], layers: bool = False) -> Run:
        if layers not in self._by_layers_shown:
            self._by_layers_shown[layers] = self._prepare(layers)
        results = self._by_layers_shown[layers](inputs)
        names = self._layers_needed(layers)
        outputs = results[: len(results) - len(names)]
        found = dict(zip(names, results[len(outputs) :]))
        tail = self._model.tail
        if tail is None:
            return Run(outputs, found)
        return Run(tail.finish(values.typed(inputs, self._model.input_types), found), found if layers else {})
