"""`Simulator`: a model's integers, from whichever engine."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from bittrue.exporter import traced
from bittrue.graph import interpreter
from bittrue.graph.errors import InputError, choose
from bittrue.graph.network import Graph, Output
from bittrue.graph.ops import FLOAT32_EXACT
from bittrue.importer import values
from bittrue.importer.values import Batch
from bittrue.layers.capture import Captured, capture
from bittrue.simulator import module_runner
from bittrue.simulator.module_runner import Arrays, Run
from bittrue.simulator.onnx_engine import OnnxRuntimeBackend
from bittrue.simulator.onnx_file import OnnxFile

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
}
_WORKING_VALUES = 2**21  # in a layer at a time, so that memory does not grow with the batch


class Engine:
    """Runs a captured model on batches that are known to be valid."""

    def __init__(self, captured: Captured, name: str | None = None, threads: int | None = None) -> None:
        if threads is not None and threads < 1:
            raise InputError(f"threads is {threads}. Give at least 1, or None for torch's number.")
        self.name = (name or ("onnxruntime" if captured.has_graph else "torch")).lower()
        self._make_backend = choose("engine", self.name, ENGINES)
        self._captured, self._threads = captured, threads or torch.get_num_threads()
        self._rows = module_runner.rows_within(captured, _WORKING_VALUES)
        self._for_host = module_runner.host_inputs(captured) if captured.has_tail else None
        self._backends: dict[bool, Backend] = {}
        self._file: OnnxFile | None = None
        if self.name == "onnxruntime" and not captured.has_graph:
            captured.warn_if_unproven()
            self._file = OnnxFile(traced.build(captured, rounds=True, tidy=False), "full", captured, threads)
        elif self._make_backend:
            self._backend(layers=False)  # refuses now what it cannot run

    @functools.cached_property
    def _dtypes(self) -> list[type[np.generic]]:
        graph = self._captured.graph
        return [np.float32 if graph.values[x.tensor].magnitude <= FLOAT32_EXACT else np.float64 for x in graph.outputs]

    def _backend(self, layers: bool) -> Backend:
        if layers not in self._backends:
            assert self._make_backend is not None
            graph = self._captured.graph
            outputs = (*(() if self._for_host else graph.outputs), *map(Output, self._exposed(layers)))
            self._backends[layers] = self._make_backend(replace(graph, outputs=outputs), self._threads)
        return self._backends[layers]

    def _exposed(self, layers: bool) -> Sequence[str]:
        return self._captured.layer_names if layers else self._for_host or ()

    def _run_piece(self, batch: Batch, layers: bool) -> Run:
        captured = self._captured
        if self._file is not None:
            found = self._file(batch).layers
            return Run(module_runner.finish_on_host(captured, batch, found), found if layers else {})
        if self._make_backend is None:
            run = module_runner.simulate(captured, batch, layers, self._threads)
            if not captured.has_graph or captured.has_tail:
                return run
            return replace(run, outputs=[y.astype(dtype, copy=False) for y, dtype in zip(run.outputs, self._dtypes)])
        results, names = self._backend(layers)(batch), self._exposed(layers)
        exposed = zip(names, results[len(results) - len(names) :])
        found = {name: y.astype(module_runner.layer_dtype(captured, name), copy=False) for name, y in exposed}
        if self._for_host is not None:
            return Run(module_runner.finish_on_host(captured, batch, found), found if layers else {})
        return Run([y.astype(dtype, copy=False) for y, dtype in zip(results, self._dtypes)], found)

    def run(self, batch: Batch, layers: bool = False) -> Run:
        if not len(batch[0]):
            one = self._run_piece(tuple(np.zeros((1, *x.shape[1:]), np.int8) for x in batch), layers)
            return Run([y[:0] for y in one.outputs], {name: y[:0] for name, y in one.layers.items()})
        # ONNX Runtime's back end cuts batches itself; and where the host's code may mix inputs, none can be cut.
        if len(batch[0]) <= self._rows or self.name == "onnxruntime" or not self._captured.keeps_inputs_apart:
            return self._run_piece(batch, layers)
        return module_runner.join([self._run_piece(piece, layers) for piece in module_runner.split(batch, self._rows)])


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
        return self._engine.run(values.as_batch(inputs, self._shapes)).outputs

    def layers(self, inputs: Any) -> dict[str, NDArray[Any]]:
        """The chip's integers for each call of a layer, by the module's name."""
        return self._engine.run(values.as_batch(inputs, self._shapes), layers=True).layers
