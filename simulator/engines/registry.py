"""`Simulator`: a model's integers, from whichever engine."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import nn

from bittrue.exporter.onnx import traced
from bittrue.files import values
from bittrue.files.errors import InputError, UnsupportedError, choose, warn
from bittrue.files.values import Batch
from bittrue.graph import interpreter
from bittrue.graph.graph import Graph, Output
from bittrue.graph.ops import FLOAT32_EXACT
from bittrue.layers.capture import running
from bittrue.layers.capture.captured import Captured, capture
from bittrue.layers.capture.running import Arrays, Run
from bittrue.simulator import probes
from bittrue.simulator.engines.graph_engine import in_pieces
from bittrue.simulator.engines.litert.backend import LiteRTBackend
from bittrue.simulator.engines.onnxruntime.backend import OnnxRuntimeBackend
from bittrue.simulator.engines.onnxruntime.onnx_file import OnnxFile

Backend = Callable[[Batch], Arrays]  # computes a graph's outputs, in any type that holds them


def _interpret(graph: Graph, threads: int) -> Backend:
    def run(batch: Batch) -> Arrays:
        tensors = interpreter.run(graph, batch)
        return [tensors[output.tensor] * 2.0**output.exponent for output in graph.outputs]

    return run


# Each engine but torch is a back end for graphs.
ENGINES: dict[str, Callable[[Graph, int], Backend] | None] = {
    "onnxruntime": OnnxRuntimeBackend,
    "numpy": _interpret,
    "torch": None,
    "litert": LiteRTBackend,
}
_WORKING_VALUES = 2**20  # in a layer at a time, so that memory does not grow with the batch
_CACHED_VALUES = 2**18  # the same in bytes, within a core's second-level cache
_WORTH_A_THREAD = 20_000_000  # multiply-accumulates


class _GraphRunner:
    """Computes a graph's outputs on a back end, in the types asked for."""

    def __init__(
        self, captured: Captured, graph: Graph, dtypes: Sequence[DTypeLike], backend: Backend, threads: int
    ) -> None:
        self._backend, self._dtypes = backend, dtypes
        self._results = [(graph.values[output.tensor].shape, dtype) for output, dtype in zip(graph.outputs, dtypes)]
        self._concurrent: Backend | None = getattr(backend, "on_one_thread", None)
        self._threads = threads if self._concurrent else 1
        self._rows = running.rows_within(captured, _CACHED_VALUES if self._concurrent else _WORKING_VALUES)
        self._work = graph.multiplications

    def __call__(self, inputs: Arrays) -> Arrays:
        count = len(inputs[0])
        if count == 1:
            results = self._backend(tuple(map(values.to_chip, inputs)))
            return [y.astype(dtype, copy=False) for y, dtype in zip(results, self._dtypes)]
        threads = max(1, min(self._threads, count, count * self._work // _WORTH_A_THREAD))
        rows = max(1, min(self._rows, -(-count // threads)))
        backend = self._concurrent if self._concurrent and threads > 1 else self._backend

        def compute(start: int, stop: int) -> Arrays:
            return backend(tuple(values.to_chip(x[start:stop]) for x in inputs))

        return in_pieces(compute, count, rows, self._results, threads)


class Engine:
    """Runs a captured model on batches of the right shapes."""

    def __init__(self, captured: Captured, name: str | None = None, threads: int | None = None) -> None:
        if threads is not None and threads < 1:
            raise InputError(f"threads is {threads}. Give at least 1, or None for torch's number.")
        self.name = (name or ("onnxruntime" if captured.has_graph else "torch")).lower()
        self._make_backend = choose("engine", self.name, ENGINES)
        self._captured, self._threads = captured, threads or torch.get_num_threads()
        self._for_host = running.host_inputs(captured) if captured.has_tail else None
        self._runners: dict[bool, _GraphRunner] = {}
        self._file: OnnxFile | None = None
        if self.name == "onnxruntime" and not captured.has_graph:
            captured.warn_if_unproven()
            self._file = OnnxFile(traced.build(captured, rounds=True, tidy=False), "full", captured, threads)
            self._try_file()
        elif name is None and not captured.has_graph:
            remedy = "Use an ai8x layer in its place, such as ai8x.Add or ai8x.AvgPool2d."
            cause, remedy = (
                ("", "Remove that.") if captured.trace.escapes else (" is no operation of the chip's", remedy)
            )
            warn(f"{captured.lowered.obstacle}{cause}, so this is what torch computes and no chip will. {remedy}")
        elif self._make_backend:
            self._runner(layers=False)  # refuses now what it cannot run

    def _try_file(self) -> None:
        batch = probes.standard(self._captured.input_shapes)
        expected = self._simulate(batch, layers=True).layers
        if not all(np.array_equal(y, expected[name]) for name, y in self.run(batch, layers=True).layers.items()):
            raise UnsupportedError(
                f"{self._captured.lowered.obstacle} is not exact in ONNX Runtime. Use engine 'torch'."
            )

    @functools.cached_property
    def _dtypes(self) -> list[DTypeLike]:
        graph = self._captured.graph
        return [np.float32 if graph.values[x.tensor].magnitude <= FLOAT32_EXACT else np.float64 for x in graph.outputs]

    def _exposed(self, layers: bool) -> Sequence[str]:
        return self._captured.layer_names if layers else self._for_host or ()

    def _runner(self, layers: bool) -> _GraphRunner:
        if layers not in self._runners:
            assert self._make_backend is not None
            captured, names = self._captured, self._exposed(layers)
            outputs, dtypes = ((), []) if self._for_host else (captured.graph.outputs, self._dtypes)
            graph = replace(captured.graph, outputs=(*outputs, *map(Output, names)))
            dtypes = [*dtypes, *(running.layer_dtype(captured, name) for name in names)]
            backend = self._make_backend(graph, self._threads)
            self._runners[layers] = _GraphRunner(captured, graph, dtypes, backend, self._threads)
        return self._runners[layers]

    def _simulate(self, batch: Batch, layers: bool) -> Run:
        captured = self._captured
        # The model's own code may mix the inputs of a batch, so it gets the batch whole.
        if not captured.has_graph:
            return running.simulate(captured, batch, layers, self._threads)
        pieces = running.split(batch, running.rows_within(captured, _WORKING_VALUES))
        kept = self._exposed(layers)
        run = running.join([running.simulate_some(captured, x, kept, self._threads) for x in pieces])
        if captured.has_tail:
            return Run(running.finish_on_host(captured, batch, run.layers), run.layers if layers else {})
        return replace(run, outputs=[y.astype(dtype, copy=False) for y, dtype in zip(run.outputs, self._dtypes)])

    def run(self, inputs: Sequence[NDArray[Any]], layers: bool = False) -> Run:
        if not len(inputs[0]):
            one = self.run([np.zeros((1, *x.shape[1:]), np.int8) for x in inputs], layers)
            return Run([y[:0] for y in one.outputs], {name: y[:0] for name, y in one.layers.items()})
        if self._make_backend and self._file is None:
            results, names = self._runner(layers)(list(inputs)), self._exposed(layers)
            outputs = results[: len(results) - len(names)]
            found = dict(zip(names, results[len(outputs) :]))
            if self._for_host is None:
                return Run(outputs, found)
        batch = tuple(map(values.to_chip, inputs))
        if self._file is not None:
            found = self._file(batch).layers
        elif self._make_backend is None:
            return self._simulate(batch, layers)
        return Run(running.finish_on_host(self._captured, batch, found), found if layers else {})


class Simulator:
    """Computes exactly what the chip does. The model is copied, so later changes to it are not seen.

    `example` is a batch that fixes the inputs' shapes. `engine` is "onnxruntime", "numpy", "torch" or "litert";
    the default is the fastest that is exact for the model. `threads` defaults to torch's number.
    """

    def __init__(
        self, model: nn.Module, example: Any, engine: str | None = None, *, threads: int | None = None
    ) -> None:
        self._shapes = values.shapes_of(values.as_example(example))
        self._engine = Engine(capture(model, self._shapes), engine, threads)

    @property
    def engine(self) -> str:
        return self._engine.name

    def run(self, inputs: Any) -> list[NDArray[Any]]:
        """An array for each output, final scale included: float32, or float64 where that could not hold it."""
        return self._engine.run(values.as_shaped(inputs, self._shapes)).outputs

    def layers(self, inputs: Any) -> dict[str, NDArray[Any]]:
        """The chip's integers for each call of a layer, by the module's name."""
        return self._engine.run(values.as_shaped(inputs, self._shapes), layers=True).layers
