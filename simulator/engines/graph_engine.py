"""Running a graph on a back end, a piece at a time, so that the work stays in the cache and threads can share it."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
from numpy.typing import DTypeLike

from bittrue.files import values
from bittrue.files.values import Array, Arrays, Batch
from bittrue.graph.graph import Graph, Output
from bittrue.graph.model import Model, Run, Runner
from bittrue.graph.ops import FLOAT32_EXACT

Backend = Callable[[Batch], Arrays]  # computes a graph's outputs, in any type that holds them
MakeBackend = Callable[[Graph, int], Backend]  # for so many threads

WORKING_VALUES = 2**20  # in a layer at a time, so that memory does not grow with the batch
_CACHED_VALUES = 2**18  # the same in bytes, within a core's second-level cache
_WORTH_A_THREAD = 20_000_000  # multiply-accumulates


def output_dtypes(graph: Graph) -> list[DTypeLike]:
    found = (graph.values[x.tensor] for x in graph.outputs)
    return [y.dtype or (np.float32 if y.magnitude <= FLOAT32_EXACT else np.float64) for y in found]


class _Batched:
    """Computes a graph's outputs in the types asked for.

    A back end with `on_one_thread` gets a piece on each thread. One with `into` is first offered the whole batch.
    """

    def __init__(self, model: Model, graph: Graph, dtypes: Sequence[DTypeLike], backend: Backend, threads: int) -> None:
        self._backend, self._dtypes, self._work = backend, dtypes, graph.multiplications
        self._types = model.input_types
        self._shapes = [graph.values[output.tensor].shape for output in graph.outputs]
        self._concurrent: Backend | None = getattr(backend, "on_one_thread", None)
        self._into: Callable[[Sequence[Array], Arrays], bool] | None = getattr(backend, "into", None)
        self._threads = threads if self._concurrent else 1
        self._rows = model.rows_within(_CACHED_VALUES if self._concurrent else WORKING_VALUES)

    def __call__(self, inputs: Sequence[Array]) -> Arrays:
        count = len(inputs[0])
        gathered = [np.empty((count, *shape), dtype) for shape, dtype in zip(self._shapes, self._dtypes)]
        if self._into and self._into(inputs, gathered):
            return gathered
        if count == 1:
            results = self._backend(values.typed(inputs, self._types))
            return [y.astype(dtype, copy=False) for y, dtype in zip(results, self._dtypes)]
        threads = max(1, min(self._threads, count, count * self._work // _WORTH_A_THREAD))
        rows = max(1, min(self._rows, -(-count // threads)))
        backend = self._concurrent if self._concurrent and threads > 1 else self._backend
        starts = iter(range(0, count, rows))

        def work() -> None:
            try:
                for start in starts:
                    pieces = backend(values.typed([x[start : start + rows] for x in inputs], self._types))
                    for whole, piece in zip(gathered, pieces, strict=True):
                        whole[start : start + rows] = piece
            finally:
                list(starts)  # so that an error or Ctrl-C stops the other threads

        with ThreadPoolExecutor(threads) as pool:
            helpers = [pool.submit(work) for _ in range(threads - 1)]
            work()  # this thread is on a core already: leaving it idle costs a sixth of the speed
        for helper in helpers:
            helper.result()
        return gathered


class GraphEngine(Runner):
    def __init__(self, make_backend: MakeBackend, model: Model, threads: int) -> None:
        self._make_backend, self._model, self._threads = make_backend, model, threads
        self._batched = {False: self._prepare(layers=False)}  # refuses now what it cannot run

    def _exposed(self, layers: bool) -> Sequence[str]:
        model = self._model
        return list(model.layer_shapes) if layers else model.tail.reads if model.tail else ()

    def _prepare(self, layers: bool) -> _Batched:
        model, names = self._model, self._exposed(layers)
        outputs, dtypes = ((), []) if model.tail and names else (model.graph.outputs, output_dtypes(model.graph))
        graph = replace(model.graph, outputs=(*outputs, *map(Output, names)))
        dtypes = [*dtypes, *map(model.layer_dtype, names)]
        return _Batched(model, graph, dtypes, self._make_backend(graph, self._threads), self._threads)

    def run(self, inputs: Sequence[Array], layers: bool = False) -> Run:
        if layers not in self._batched:
            self._batched[layers] = self._prepare(layers)
        results, names, tail = self._batched[layers](inputs), self._exposed(layers), self._model.tail
        outputs = results[: len(results) - len(names)]
        found = dict(zip(names, results[len(outputs) :]))
        if tail is None:
            return Run(outputs, found)
        return Run(tail.finish(tuple(map(values.to_chip, inputs)), found), found if layers else {})
