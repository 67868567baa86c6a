"""The result of a conversion for tflite-micro."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bittrue.conversion.folder import FOLDER, TFLITE_MODEL
from bittrue.conversion.result import Conversion, WrittenFolder
from bittrue.files import PathLike
from bittrue.files.outputs import Overwrite
from bittrue.layers.capture.tracing import tensors_in
from bittrue.layers.trainable.module import device_of
from bittrue.simulator.engines.any_batch import run_any_batch
from bittrue.simulator.engines.registry import open_engine


@dataclass(frozen=True)
class Int8Conversion(Conversion):
    """Its `model` is a trainable module, which also serves wherever a loaded standard int8 model does."""

    def predict(self, *inputs: Any) -> list[Tensor]:
        """`encode`, the model and `decode` in one. It has gradients, for fine-tuning."""
        encoded = tuple(tensors_in(self.encode(*inputs)))
        if torch.is_grad_enabled():
            return self.decode(self.model(encoded))
        model = self.model.integer_model()  # the simulator gives the same values faster
        outputs = run_any_batch(open_engine(model), model.input_shapes, encoded, layers=False).outputs
        return self.decode([torch.from_numpy(output).to(device_of(self.model, ())) for output in outputs])

    def write(self, folder: Path, example: Any, overwrite: Overwrite) -> WrittenFolder:
        content = self.model.content_for(Path(TFLITE_MODEL))
        FOLDER.write(folder, {TFLITE_MODEL: content}, overwrite, [TFLITE_MODEL] if self.model.is_trained() else [])
        return WrittenFolder([folder / TFLITE_MODEL])

    def save(self, folder: PathLike, example: Any = None, *, force: bool = False) -> list[Path]:
        """Write the model as it now is to `model.tflite`, and return its path. It needs no example.

        Only an earlier conversion that nobody has changed or fine-tuned is replaced, unless `force` is set.
        """
        return self.write(Path(folder), example, Overwrite(force)).files
