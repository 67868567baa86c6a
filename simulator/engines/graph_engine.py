"""Running a graph on a back end, a piece of the batch at a time, so that the work stays in the cache."""

import itertools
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

    def run_in_order_into(self, inputs: Sequence[Array], outputs: Arrays) -> bool:
        """Like `run_into`, but each input is finished before the next is read, so an output may be a later input."""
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

    def in_order(self, inputs: Sequence[Array], state: Arrays, first_state: int) -> tuple[Arrays, Arrays] | None:
        """The results of a sequence and the state that it leaves, if the back end can run it without returning.

        The graph's outputs from number `first_state` on are the next states. Each state has an array with a row for
        every step, which the back end gets twice: as an input, and one row further on as an output.
        """
        count = len(inputs[0])
        is_state = [0 <= index - first_state < len(state) for index in range(len(self._shapes))]
        rows = min(count, max(1, _CACHED_VALUES // sum(x.size for x in state)))
        arrays = [
            np.empty((rows + 1 if of_state else count, *shape), dtype)
            for shape, dtype, of_state in zip(self._shapes, self._dtypes, is_state)
        ]
        histories = list(itertools.compress(arrays, is_state))
        for history, initial in zip(histories, state):
            history[0] = initial.reshape(history.shape[1:])
        for start in range(0, count, rows):
            steps = min(rows, count - start)
            piece = slice(start, start + steps)
            ports_in = [np.ascontiguousarray(x[piece]) for x in inputs] + [history[:steps] for history in histories]
            ports_out = [y[1 : steps + 1] if of_state else y[piece] for y, of_state in zip(arrays, is_state)]
            if not self._backend.run_in_order_into(ports_in, ports_out):
                return None
            for history in histories:
                history[0] = history[steps]
        results = [y for y, of_state in zip(arrays, is_state) if not of_state]
        return results, [history[:1].astype(old.dtype).reshape(old.shape) for history, old in zip(histories, state)]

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

    def _prepared(self, layers: bool) -> _Batches:
        if layers not in self._by_layers_shown:
            self._by_layers_shown[layers] = self._prepare(layers)
        return self._by_layers_shown[layers]

    def run_in_order(self, inputs: Sequence[Array], state: Arrays, layers: bool) -> tuple[Run, Arrays] | None:
        output_count = len(self._model.graph.outputs) - len(state)
        computed = self._prepared(layers).in_order(inputs, state, output_count)
        if computed is None:
            return None
        results, next_state = computed
        found = dict(zip(self._layers_needed(layers), results[output_count:]))
        return Run(results[:output_count], found), next_state

    def run(self, inputs: Sequence[Array], layers: bool = False) -> Run:
        results = self._prepared(layers)(inputs)
        names = self._layers_needed(layers)
        outputs = results[: len(results) - len(names)]
        found = dict(zip(names, results[len(outputs) :]))
        tail = self._model.tail
        if tail is None:
            return Run(outputs, found)
        return Run(tail.finish(values.typed(inputs, self._model.input_types), found), found if layers else {})
