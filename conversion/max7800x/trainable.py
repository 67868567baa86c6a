"""What `bittrue.trainable` returns for a conversion to a MAX7800x.

Chip layers train already. This puts them behind the interface of every trainable model: the chip's integers go in and
come out. The values are those of simulate mode, and the gradients those of quantization-aware training.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bittrue.conversion.max7800x.result import ChipConversion
from bittrue.files import PathLike, values
from bittrue.graph.model import HoldsModel, Model
from bittrue.layers.base import chip_layers
from bittrue.layers.capture import deploy
from bittrue.layers.capture.tracing import tensors_in
from bittrue.layers.trainable.forward import with_value
from bittrue.layers.trainable.module import device_of
from bittrue.simulator.loading.objects import as_model


class TrainableChip(nn.Module, HoldsModel):
    def __init__(self, conversion: ChipConversion) -> None:
        super().__init__()
        self.layers = deploy.copy_of(conversion.model)
        self._conversion = replace(conversion, model=self.layers)
        self._example = tuple(np.zeros((1, *shape), np.int8) for shape in conversion.encoding.encoded_shapes)

    def integer_model(self) -> Model:
        return as_model(self.layers, self._example)

    def save(self, path: PathLike, *, force: bool = False) -> Path:
        """Write the conversion's folder, as `Conversion.save` does. Its sample is a calibration input."""
        self._conversion.save(path, self._conversion.calibration_example, force=force)
        return Path(path)

    def _simulated(self, inputs: list[Tensor]) -> list[Tensor]:
        quantized = deploy.private_copy(self.layers)
        deploy.to_simulate_mode(quantized, set(chip_layers(quantized).values()))
        with torch.no_grad():
            return tensors_in(quantized.to(inputs[0].device)(*inputs))

    def forward(self, *inputs: Any) -> list[Tensor]:
        """It takes what `Simulator.run` takes, and returns the same values."""
        given = inputs[0] if len(inputs) == 1 and isinstance(inputs[0], tuple) else inputs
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
        units = self._conversion.units
        return [with_value(level * unit, y) for level, unit, y in zip(trained, units, outputs)]
