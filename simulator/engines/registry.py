"""The engines, by name. Each that is listed here is offered by every command, and compared by `compare`."""

import functools
import importlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bittrue.exporter.tflite import writer
from bittrue.files import InputError, UnsupportedError, choose, values
from bittrue.files.values import Array, Shape
from bittrue.graph import interpreter
from bittrue.graph.graph import Graph
from bittrue.graph.model import Model, Run, Runner, join
from bittrue.simulator.engines.graph_engine import Backend, GraphEngine
from bittrue.simulator.engines.litert.session import Session
from bittrue.simulator.engines.native import paths
from bittrue.simulator.engines.native.backend import NativeBackend
from bittrue.simulator.engines.onnxruntime.backend import OnnxRuntimeBackend
from bittrue.simulator.engines.onnxruntime.onnx_file import OnnxFile
from bittrue.simulator.engines.threads import default_threads


def _interpret(graph: Graph, threads: int) -> Backend:
    return lambda batch: interpreter.outputs(graph, interpreter.run(graph, batch))


def _litert(graph: Graph, threads: int) -> Backend:
    return Session(writer.build(graph), threads).run


def _with_torch() -> Any:
    return importlib.import_module("bittrue.simulator.engines.module_engines")


def _onnxruntime(model: Model, threads: int) -> Runner:
    if model.has_graph:
        return GraphEngine(OnnxRuntimeBackend, model, threads)
    return _with_torch().TracedEngine(model, threads)


REFERENCE = "torch"
ENGINES: dict[str, Callable[[Model, int], Runner]] = {
    "numpy": functools.partial(GraphEngine, _interpret),
    "native": functools.partial(GraphEngine, NativeBackend),
    "onnxruntime": _onnxruntime,
    "torch": lambda model, threads: _with_torch().TorchEngine(model, threads),
    "litert": functools.partial(GraphEngine, _litert),
}


def fastest() -> str:
    return "native" if paths.is_built() else "onnxruntime"


class _AsItIs(Runner):
    """A file that has no graph, on its own runtime, with results of the types that the engines give."""

    def __init__(self, file: Runner, types: values.Types) -> None:
        self._file, self._types = file, types

    def run(self, inputs: Sequence[Array], layers: bool = False) -> Run:
        run = self._file.run(values.typed(inputs, self._types), layers)
        if self._types or not self._file.stops_before_tail:
            return run
        return replace(run, outputs=[y.astype(np.result_type(y, np.float32)) for y in run.outputs])


class _Carrying(Runner):
    """Takes its inputs as one sequence, over all calls, from a state of zeros."""

    def __init__(self, engine: Runner, shape: Shape) -> None:
        self._engine, self._state, self.name = engine, np.zeros((1, *shape), np.int8), engine.name

    def run(self, inputs: Sequence[Array], layers: bool = False) -> Run:
        runs = []
        for row in values.split(tuple(map(values.to_chip, inputs)), 1):
            run = self._engine.run([*row, self._state], layers)
            self._state = run.outputs[-1].astype(np.int8)
            runs.append(Run(run.outputs[:-1], run.layers))
        return join(runs)


def open_engine(model: Model, name: str | None = None, threads: int | None = None) -> Runner:
    """The default is the fastest that is exact for the model."""
    if threads is not None and threads < 1:
        raise InputError(f"threads is {threads}. Give at least 1, or None for torch's number.")
    if model.carried:
        return _Carrying(open_engine(model.carried, name, threads), model.carried.input_shapes[-1])
    make = choose("engine", name or fastest(), ENGINES)
    if model.target.is_standard and (name or "").lower() in ("torch", "litert"):
        raise UnsupportedError(
            f"engine '{name}' lacks the rounding of {model.target.name}. Use '{fastest()}' or 'numpy'."
        )
    if model.file is not None and not model.has_graph:
        own = "onnxruntime" if isinstance(model.file, OnnxFile) else "litert"
        if (name := (name or own).lower()) != own:
            raise UnsupportedError(
                f"engine '{name}' needs a graph, and only '{own}' runs a file as it is. {model.refusal}"
            )
        engine: Runner = _AsItIs(model.file, model.input_types)
    else:
        if name is None and not model.has_graph:
            make = ENGINES[name := _with_torch().default_without_graph(model)]
        engine = make(model, threads or default_threads())
    engine.name = (name or fastest()).lower()
    return engine
