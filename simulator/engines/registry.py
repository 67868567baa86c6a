"""The engines, by name. Each that is listed here is offered by every command, and compared by `compare`.

An engine that needs torch, onnx or ONNX Runtime imports it when it is chosen, since that takes longer than many runs.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from bittrue.files import InputError, UnsupportedError, choose, values
from bittrue.files.values import Array
from bittrue.graph import interpreter, stream
from bittrue.graph.graph import Graph
from bittrue.graph.model import Model, Run, Runner
from bittrue.graph.passes.shift_arithmetic import only_shifts, require_shift_arithmetic
from bittrue.simulator.engines.graph_engine import Backend, GraphEngine
from bittrue.simulator.engines.litert.session import Session
from bittrue.simulator.engines.native import paths
from bittrue.simulator.engines.native.backend import NativeBackend
from bittrue.simulator.engines.threads import default_threads


class _InterpreterBackend(Backend):
    def __init__(self, graph: Graph, threads: int) -> None:
        self._graph = graph

    def __call__(self, batch: Sequence[Array]) -> values.Arrays:
        return interpreter.outputs(self._graph, interpreter.run(self._graph, batch))


class _LiteRTBackend(Backend):
    def __init__(self, graph: Graph, threads: int) -> None:
        from bittrue.exporter.tflite import lowering
        from bittrue.files.tflite.writer import write_network

        require_shift_arithmetic(graph, "engine 'litert'", f"Use '{fastest()}' or 'numpy'.")
        self._session = Session(write_network(lowering.to_network(graph)), threads)

    def __call__(self, batch: Sequence[Array]) -> values.Arrays:
        return self._session.run(batch)


def _onnxruntime(model: Model, threads: int) -> Runner:
    if model.has_graph:
        from bittrue.simulator.engines.onnxruntime.backend import OnnxRuntimeBackend

        return GraphEngine(OnnxRuntimeBackend, model, threads)
    from bittrue.simulator.engines.module_engines import TracedEngine  # this needs torch

    return TracedEngine(model, threads)


def _torch(model: Model, threads: int) -> Runner:
    """Simulate mode for a model that has it, and otherwise the graph on torch's operators. Both need torch."""
    if model.target.has_simulate_mode:
        from bittrue.simulator.engines.module_engines import SimulateModeEngine

        return SimulateModeEngine(model, threads)
    from bittrue.simulator.engines.torch_backend import TorchBackend

    return GraphEngine(TorchBackend, model, threads)


ENGINES: dict[str, Callable[[Model, int], Runner]] = {
    "numpy": functools.partial(GraphEngine, _InterpreterBackend),
    "native": functools.partial(GraphEngine, NativeBackend),
    "onnxruntime": _onnxruntime,
    "torch": _torch,
    "litert": functools.partial(GraphEngine, _LiteRTBackend),
}


def fastest() -> str:
    return "native" if paths.is_built() else "onnxruntime"


def engines_to_compare(model: Model) -> list[str]:
    """All but the model's reference, which would only be compared with itself, and those that need not take it."""
    skipped = {"torch"}  # the reference in simulate mode. A model without that is compared without importing torch
    if not model.target.has_simulate_mode:
        skipped.add("numpy")
    if model.has_graph and not only_shifts(model.graph):
        skipped.add("litert")
    return [name for name in ENGINES if name not in skipped]


class _FileAsItIs(Runner):
    """A file that has no graph, on its own runtime, with results of the types that the engines give."""

    def __init__(self, file: Runner, input_types: values.Types) -> None:
        self._file = file
        self._input_types = input_types

    def restarted(self, sequence: bool) -> Runner:
        fresh = _FileAsItIs(self._file.restarted(sequence), self._input_types)
        fresh.name = self.name
        return fresh

    def run(self, inputs: Sequence[Array], layers: bool = False) -> Run:
        run = self._file.run(values.typed(inputs, self._input_types), layers)
        if self._input_types or not self._file.stops_before_tail:
            return run
        return replace(run, outputs=[y.astype(np.result_type(y, np.float32)) for y in run.outputs])


class _ForOneInput(Runner):
    """The engine of a model with state whose user has not said what several inputs mean. All calls count."""

    def __init__(self, model: Model, engine: Runner) -> None:
        self.name = engine.name
        self._model = model
        self._engine = engine
        self._count = 0

    def restarted(self, sequence: bool) -> Runner:
        return _ForOneInput(self._model, self._engine)

    def run(self, inputs: Sequence[Array], layers: bool = False) -> Run:
        stream.require_one_input(self._model, self._count + len(inputs[0]))
        run = self._engine.run(inputs, layers)
        self._count += len(inputs[0])
        return run


def _open_file_as_it_is(model: Model, file: Runner, name: str | None) -> Runner:
    from bittrue.simulator.engines.onnxruntime.onnx_file import OnnxFile

    runtime = "onnxruntime" if isinstance(file, OnnxFile) else "litert"
    if name is not None and name.lower() != runtime:
        raise UnsupportedError(
            f"engine '{name.lower()}' needs a graph, and only '{runtime}' runs a file as it is. {model.refusal}"
        )
    engine = _FileAsItIs(file, model.input_types)
    engine.name = runtime
    return engine


def _default_engine(model: Model) -> str:
    if model.has_graph:
        return fastest()
    from bittrue.simulator.engines.module_engines import warn_that_no_chip_runs_it  # this needs torch

    warn_that_no_chip_runs_it(model)
    return "torch"


def open_engine(model: Model, name: str | None = None, threads: int | None = None) -> Runner:
    """The default is the fastest that is exact for the model."""
    if threads is not None and threads < 1:
        raise InputError(f"threads is {threads}. Give at least 1, or None for torch's number.")
    if name is not None:
        choose("engine", name, ENGINES)
    if model.sequence is None:
        return _ForOneInput(model, open_engine(model.with_sequence(False), name, threads))
    if model.file is not None and not model.has_graph:
        return _open_file_as_it_is(model, model.file.restarted(model.sequence), name)
    if model.is_sequence:
        return stream.Stream(model, open_engine(stream.single_step(model), name, threads))
    name = (name or _default_engine(model)).lower()
    engine = ENGINES[name](model, threads or default_threads())
    engine.name = name
    return engine
