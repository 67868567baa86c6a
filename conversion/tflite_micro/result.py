"""The result of a conversion for tflite-micro."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bittrue.conversion.folder import FOLDER, TFLITE_MODEL
from bittrue.conversion.result import Conversion, WrittenFolder
from bittrue.files import PathLike
from bittrue.files.outputs import Overwrite
from bittrue.layers.capture.tracing import tensors_in
from bittrue.simulator.engines.registry import open_engine


@dataclass(frozen=True)
class Int8Conversion(Conversion):
    """Its `model` is a standard int8 model, as `bittrue.load` gives one."""

    _content: bytes = field(default=b"", repr=False)  # of the TFLite file

    def predict(self, *inputs: Any) -> list[Tensor]:
        """`encode`, the simulator and `decode` in one. There are no gradients."""
        encoded = [tensor.numpy() for tensor in tensors_in(self.encode(*inputs))]
        outputs = open_engine(self.model).run(encoded).outputs
        return self.decode([torch.from_numpy(output) for output in outputs])

    def write(self, folder: Path, example: Any, overwrite: Overwrite) -> WrittenFolder:
        FOLDER.write(folder, {TFLITE_MODEL: self._content}, overwrite)
        path = folder / TFLITE_MODEL
        return WrittenFolder([path], model_arguments=[str(path)])

    def save(self, folder: PathLike, example: Any = None, *, force: bool = False) -> list[Path]:
        """Write `model.tflite`, and return its path. It needs no example."""
        return self.write(Path(folder), example, Overwrite(force)).files
