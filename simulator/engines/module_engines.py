"""The engines that run a model's torch module, and not its graph.

`SimulateModeEngine` is the engine `torch`: the ai8x layers in simulate mode. `TracedEngine` is the engine `onnxruntime`
for a model that has no graph, because its code does something between the layers that the chip cannot.
"""

from collections.abc import Sequence

import numpy as np

from bittrue.exporter.onnx import traced
from bittrue.files import UnsupportedError, values, warn
from bittrue.files.values import Array, Batch, split
from bittrue.graph.model import Model, Run, Runner, join
from bittrue.layers.capture import running
from bittrue.layers.capture.captured import with_module
from bittrue.simulator import probes
from bittrue.simulator.engines.graph_engine import WORKING_VALUES
from bittrue.simulator.engines.onnxruntime.onnx_file import OnnxFile


class SimulateModeEngine(Runner):
    """The layers run on a piece of the batch at a time, to bound the memory. The host's tail gets the batch whole."""

    def __init__(self, model: Model, threads: int) -> None:
        self._model = with_module(model)
        self._threads = threads

    def _run_piece(self, piece: Batch, kept_layers: Sequence[str]) -> Run:
        """The results of these layers, and the outputs unless the model has a tail."""
        run = self._model.simulate(piece, layers=bool(kept_layers), threads=self._threads)
        outputs = [] if self._model.tail else run.outputs
        return Run(outputs, {name: run.layers[name] for name in kept_layers})

    def _run_in_pieces(self, batch: Batch, kept_layers: Sequence[str]) -> Run:
        pieces = split(batch, self._model.rows_within(WORKING_VALUES))
        return join([self._run_piece(piece, kept_layers) for piece in pieces])

    def run(self, inputs: Sequence[Array], layers: bool = False) -> Run:
        model = self._model
        batch = tuple(values.to_chip(array) for array in inputs)
        if not model.has_graph:  # the model's own code may mix the inputs of a batch, so it gets the batch whole
            return model.simulate(batch, layers, self._threads)

        if model.tail:
            run = self._run_in_pieces(batch, list(model.layer_shapes) if layers else model.tail.reads)
            return Run(model.tail.finish(batch, run.layers), run.layers if layers else {})
        run = self._run_in_pieces(batch, list(model.layer_shapes) if layers else [])
        outputs = [output.astype(dtype, copy=False) for output, dtype in zip(run.outputs, model.output_dtypes())]
        return Run(outputs, run.layers)


class TracedEngine(Runner):
    """The layers' results come from a `full` export, and the outputs from the module's own code."""

    def __init__(self, model: Model, threads: int) -> None:
        self._model = with_module(model)
        self._model.warn_if_unproven()
        export = traced.build(self._model, rounds=True, tidy=False)
        self._file = OnnxFile(export, "full", self._model, threads)
        self._require_same_layers_as_torch()

    def _require_same_layers_as_torch(self) -> None:
        batch = probes.default_batch(self._model.input_shapes)
        expected = self._model.simulate(batch, layers=True).layers
        for name, result in self.run(batch, layers=True).layers.items():
            if not np.array_equal(result, expected[name]):
                raise UnsupportedError(f"{self._model.obstacle} is not exact in ONNX Runtime. Use engine 'torch'.")

    def run(self, inputs: Sequence[Array], layers: bool = False) -> Run:
        batch = tuple(values.to_chip(array) for array in inputs)
        layer_results = self._file.run(batch, layers=True).layers
        outputs = running.finish_on_host(self._model.module, self._model.trace, batch, layer_results)
        return Run(outputs, layer_results if layers else {})


def warn_that_no_chip_runs_it(model: Model) -> None:
    """For a model without a graph, which only torch computes."""
    captured = with_module(model)
    consequence = "so this is what torch computes and no chip will."
    if captured.trace.escapes:
        warn(f"{captured.obstacle}, {consequence} Remove that.")
    else:
        remedy = "Use an ai8x layer in its place, such as ai8x.Add or ai8x.AvgPool2d."
        warn(f"{captured.obstacle} is no operation of the chip's, {consequence} {remedy}")
