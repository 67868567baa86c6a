"""`bittrue.Simulator`."""

from typing import Any

from bittrue.files.values import Array, Arrays
from bittrue.simulator.engines.any_batch import run_any_batch
from bittrue.simulator.engines.registry import open_engine
from bittrue.simulator.loading.objects import AnyModel, as_model


class Simulator:
    """Computes exactly what the device does. The model is copied, so later changes to it are not seen.

    `example` is a batch that fixes the inputs' shapes; an exported file has its own.
    `engine` is "native", "onnxruntime", "numpy", "torch" or "litert"; the default is the fastest that is exact for
    the model. `threads` defaults to torch's number.
    """

    def __init__(
        self, model: AnyModel, example: Any = None, engine: str | None = None, *, threads: int | None = None
    ) -> None:
        opened = as_model(model, example)
        self._is_sequence = opened.is_sequence
        self._shapes = opened.input_shapes
        self._engine = open_engine(opened, engine, threads)

    @property
    def engine(self) -> str:
        return self._engine.name

    def reset(self) -> None:
        """Go back to the initial state, to begin another sequence."""
        self._engine = self._engine.restarted(self._is_sequence)

    def run(self, inputs: Any) -> Arrays:
        """An array for each output, final scale included: float32, or float64 where that could not hold it."""
        return run_any_batch(self._engine, self._shapes, inputs, layers=False).outputs

    def layers(self, inputs: Any) -> dict[str, Array]:
        """The device's integers for each call of a layer, by the module's name."""
        return run_any_batch(self._engine, self._shapes, inputs, layers=True).layers
