"""`bittrue.Simulator`."""

from typing import Any

from bittrue.files import PathLike
from bittrue.files.values import Array, Arrays
from bittrue.graph.encoding import Encoding
from bittrue.graph.model import Run
from bittrue.simulator.analysis.python_batches import require_no_real_data
from bittrue.simulator.engines.any_batch import run_any_batch
from bittrue.simulator.engines.registry import open_engine
from bittrue.simulator.loading.file_or_object import loaded
from bittrue.simulator.loading.objects import AnyModel, as_model


class Simulator:
    """Computes exactly what the device does. The model is copied, so later changes to it are not seen.

    `example` is a batch that fixes the inputs' shapes; an exported file or a converted model has its own.
    `model` may also be the path of a converted folder, or of an ONNX or TFLite file.
    `engine` is "native", "onnxruntime", "numpy", "torch" or "litert"; the default is the fastest that is exact for
    the model. `threads` defaults to torch's number.
    """

    def __init__(
        self,
        model: "AnyModel | PathLike",
        example: Any = None,
        engine: str | None = None,
        *,
        threads: int | None = None,
    ) -> None:
        opened = as_model(loaded(model, example), example)
        self._is_converted = opened.conversion is not None
        self._encoding = opened.encoding
        self._is_sequence = opened.is_sequence
        self._shapes = opened.input_shapes
        self._engine = open_engine(opened, engine, threads)

    @property
    def engine(self) -> str:
        return self._engine.name

    @property
    def encoding(self) -> Encoding | None:
        """Its `encode` makes what `run` takes from real data, and its `decode` takes what `run` returns."""
        return self._encoding

    def reset(self) -> None:
        """Go back to the initial state, to begin another sequence."""
        self._engine = self._engine.restarted(self._is_sequence)

    def run(self, inputs: Any) -> Arrays:
        """An array for each output. A TFLite or quantized ONNX file's outputs have the file's own types.

        A chip's include their final scale, and are float32, or float64 where that could not hold them.
        """
        return self._run(inputs, layers=False).outputs

    def layers(self, inputs: Any) -> dict[str, Array]:
        """The device's integers for each call of a layer, by the module's name."""
        return self._run(inputs, layers=True).layers

    def _run(self, inputs: Any, layers: bool) -> Run:
        if self._is_converted:
            require_no_real_data(self._encoding, inputs)
        return run_any_batch(self._engine, self._shapes, inputs, layers=layers)
