"""`bittrue.Simulator`."""

import copy
from typing import Any

import numpy as np

from bittrue.files import values
from bittrue.files.values import Array, Arrays
from bittrue.graph.model import Run
from bittrue.simulator.engines.registry import open_engine
from bittrue.simulator.loading.objects import AnyModel, as_model


class Simulator:
    """Computes exactly what the chip does. The model is copied, so later changes to it are not seen.

    `example` is a batch that fixes the inputs' shapes; an exported file has its own.
    `engine` is "native", "onnxruntime", "numpy", "torch" or "litert"; the default is the fastest that is exact for
    the model. `threads` defaults to torch's number.
    """

    def __init__(
        self, model: AnyModel, example: Any = None, engine: str | None = None, *, threads: int | None = None
    ) -> None:
        opened = as_model(model, example)
        self._shapes, self._engine = opened.input_shapes, open_engine(opened, engine, threads)

    def _run(self, inputs: Any, layers: bool) -> Run:
        arrays = values.as_shaped(inputs, self._shapes)
        if len(arrays[0]):
            return self._engine.run(arrays, layers)
        one = copy.copy(self._engine).run([np.zeros((1, *shape), np.int8) for shape in self._shapes], layers)
        return Run([y[:0] for y in one.outputs], {name: y[:0] for name, y in one.layers.items()})

    @property
    def engine(self) -> str:
        return self._engine.name

    def run(self, inputs: Any) -> Arrays:
        """An array for each output, final scale included: float32, or float64 where that could not hold it."""
        return self._run(inputs, layers=False).outputs

    def layers(self, inputs: Any) -> dict[str, Array]:
        """The chip's integers for each call of a layer, by the module's name."""
        return self._run(inputs, layers=True).layers
