"""Between the float model's numbers and the chip's."""

from dataclasses import dataclass

import torch
from torch import Tensor

from bittrue.files import InputError, values
from bittrue.files.values import HIGHEST, LOWEST, Shape
from bittrue.layers.capture.graph_module import Call

Numbers = float | list[float]  # one for the tensor, or one for each channel


@dataclass(frozen=True)
class Encoding:
    """The chip's input is `(x - offset) / scale`, rounded and clipped to -128..127."""

    shape: Shape
    scale: Numbers
    offset: Numbers

    def __call__(self, x: Tensor) -> Tensor:
        if x.shape[1:] != self.shape:
            raise InputError(
                f"the input has shape {tuple(x.shape)}, not that of a batch of {self.shape}. "
                f"{values.shape_hint(tuple(x.shape), self.shape)}"
            )
        scale, offset = (torch.tensor(part).reshape(-1, *[1] * (x.ndim - 2)) for part in (self.scale, self.offset))
        return torch.round((x - offset) / scale).clamp(LOWEST, HIGHEST).to(torch.int8)


@dataclass(frozen=True)
class Decoding:
    """The float model's output is the simulator's times `scale`, with the host's calls applied to that."""

    scale: float
    unit: int  # what 1 in training is in simulate mode
    host: tuple[Call, ...]

    def __call__(self, y: Tensor) -> Tensor:
        y = y * self.scale
        for call in self.host:
            y = call(y)
        return y
