"""The engines that need a torch module: simulate mode, and ONNX Runtime for a model that has no graph."""

from collections.abc import Sequence

import numpy as np

from bittrue.exporter.onnx import traced
from bittrue.files import UnsupportedError, values, warn
from bittrue.files.values import Array, split
from bittrue.graph.model import Model, Run, Runner, join
from bittrue.layers.capture import running
from bittrue.layers.capture.captured import with_module
from bittrue.simulator import probes
from bittrue.simulator.engines.graph_engine import WORKING_VALUES
from bittrue.simulator.engines.onnxruntime.onnx_file import OnnxFile


class SimulateModeEngine(Runner):
    def __init__(self, model: Model, threads: int) -> None:
        self._model, self._threads = with_module(model), threads

    def run(self, inputs: Sequence[Array], layers: bool = False) -> Run:
        model, tail, batch = self._model, self._model.tail, tuple(map(values.to_chip, inputs))
        if not model.has_graph:  # the model's own code may mix the inputs of a batch, so it gets the batch whole
            return model.simulate(batch, layers, self._threads)
        kept = list(model.layer_shapes) if layers else tail.reads if tail else ()
        pieces = (model.simulate(x, bool(kept), self._threads) for x in split(batch, model.rows_within(WORKING_VALUES)))
        run = join([Run([] if tail else x.outputs, {name: x.layers[name] for name in kept}) for x in pieces])
        if tail:
            return Run(tail.finish(batch, run.layers), run.layers if layers else {})
        return Run([y.astype(x, copy=False) for y, x in zip(run.outputs, model.output_dtypes())], run.layers)


class TracedEngine(Runner):
    """The layers come from a `full` export, and the outputs from the module's own code."""

    def __init__(self, model: Model, threads: int) -> None:
        self._model = captured = with_module(model)
        captured.warn_if_unproven()
        self._file = OnnxFile(traced.build(captured, rounds=True, tidy=False), "full", captured, threads)
        batch = probes.default_batch(model.input_shapes)
        expected = captured.simulate(batch, layers=True).layers
        if not all(np.array_equal(y, expected[name]) for name, y in self.run(batch, layers=True).layers.items()):
            raise UnsupportedError(f"{captured.obstacle} is not exact in ONNX Runtime. Use engine 'torch'.")

    def run(self, inputs: Sequence[Array], layers: bool = False) -> Run:
        batch = tuple(map(values.to_chip, inputs))
        found = self._file.run(batch, layers=True).layers
        return Run(running.finish_on_host(self._model.module, self._model.trace, batch, found), found if layers else {})


def warn_that_no_chip_runs_it(model: Model) -> None:
    """For a model without a graph, which only torch computes."""
    captured = with_module(model)
    consequence = "so this is what torch computes and no chip will."
    if captured.trace.escapes:
        warn(f"{captured.obstacle}, {consequence} Remove that.")
    else:
        remedy = "Use an ai8x layer in its place, such as ai8x.Add or ai8x.AvgPool2d."
        warn(f"{captured.obstacle} is no operation of the chip's, {consequence} {remedy}")
