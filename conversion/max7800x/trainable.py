"""What `bittrue.trainable` returns for a conversion to a MAX7800x, or for its folder.

Chip layers train already. This puts them behind the interface of every trainable model: the chip's integers go in and
come out. The values are those of simulate mode, and the gradients those of quantization-aware training.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bittrue.conversion.folder import files_in
from bittrue.conversion.max7800x.reopened import ReopenedFolder
from bittrue.conversion.max7800x.result import ChipConversion
from bittrue.files import InputError, PathLike, values
from bittrue.files.outputs import Overwrite, examining, is_same_file
from bittrue.graph.encoding import Encoding
from bittrue.graph.model import HoldsModel, Model
from bittrue.importer import conversion_record
from bittrue.importer.source import Source
from bittrue.layers.capture import deploy
from bittrue.layers.capture.tracing import tensors_in
from bittrue.layers.trainable import saving
from bittrue.layers.trainable.forward import with_value
from bittrue.layers.trainable.module import device_of
from bittrue.simulator.analysis.python_batches import require_no_real_data
from bittrue.simulator.loading.objects import as_model

# It takes the trained layers, the folder to write, and what may be overwritten there.
FolderWriter = Callable[[nn.Module, Path, Overwrite], None]


def _write_conversion(conversion: ChipConversion, layers: nn.Module, folder: Path, overwrite: Overwrite) -> None:
    """Its sample is a calibration input."""
    replace(conversion, model=layers).save(folder, conversion.calibration_example, force=overwrite.force)


class TrainableChip(nn.Module, HoldsModel):
    def __init__(
        self,
        layers: nn.Module,
        input_shapes: Sequence[values.Shape],
        units: Sequence[int],
        write: FolderWriter,
        source: Path | None = None,
    ) -> None:
        """`units` tells for each output what 1 in training is in simulate mode. `source` is a folder that was read."""
        super().__init__()
        self.layers = deploy.copy_of(layers)
        self._example = tuple(np.zeros((1, *shape), np.int8) for shape in input_shapes)
        self._units = units
        self._write = write
        self._source = source

    @classmethod
    def of_conversion(cls, conversion: ChipConversion) -> "TrainableChip":
        write = partial(_write_conversion, conversion)
        return cls(conversion.model, conversion.encoding.encoded_shapes, conversion.units, write)

    @classmethod
    def of_folder(cls, source: Source, example: Any) -> "TrainableChip":
        assert source.folder is not None
        folder = ReopenedFolder(source, example)
        return cls(folder.layers, folder.input_shapes, folder.units, folder.write, source.folder.path.absolute())

    @property
    def encoding(self) -> Encoding | None:
        record = conversion_record.of_module(self.layers)
        return None if record is None else record.encoding

    def integer_model(self) -> Model:
        return as_model(self.layers, self._example)

    def save(self, path: PathLike, *, force: bool = False) -> Path:
        """Write the conversion's folder. It replaces what `Conversion.save` does, and what this program has saved."""
        folder = Path(path)
        with examining(folder):
            earlier_files = files_in(folder)
            is_own_work = bool(earlier_files) and all(map(saving.is_as_saved, earlier_files))
        if self._source is not None and is_same_file(folder, self._source) and not is_own_work:
            raise InputError(f"{path}: is the folder that the model was read from, and would be lost. Save to another.")
        self._write(self.layers, folder, Overwrite(force or is_own_work))
        for file in files_in(folder):
            saving.remember_as_saved(file)
        return folder

    def _simulated(self, inputs: list[Tensor]) -> list[Tensor]:
        quantized = deploy.quantized_copy(self.layers)
        with torch.no_grad():
            return tensors_in(quantized.to(inputs[0].device)(*inputs))

    def forward(self, *inputs: Any) -> list[Tensor]:
        """It takes what `Simulator.run` takes, and returns the same values."""
        given = inputs[0] if len(inputs) == 1 and isinstance(inputs[0], tuple) else inputs
        require_no_real_data(self.encoding, tuple(given), "module")
        batch = values.as_batch(tuple(given), values.shapes_of(self._example))
        if not len(batch[0]):
            return [y[:0] for y in self.forward(self._example)]
        device = device_of(self, given)
        integers = [torch.from_numpy(x.astype(np.float32)).to(device) for x in batch]
        outputs = self._simulated(integers)
        if not torch.is_grad_enabled():
            return outputs

        dtype = next(x.dtype for x in self.parameters() if x.is_floating_point())
        reals = [x if isinstance(x, Tensor) else checked for x, checked in zip(given, integers)]
        trained = tensors_in(self.layers(*(x.to(device, dtype) / 128 for x in reals)))
        return [with_value(level * unit, y) for level, unit, y in zip(trained, self._units, outputs)]
