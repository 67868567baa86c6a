"""Between the float model's numbers and the chip's."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from bittrue.files import InputError, values
from bittrue.files.values import HIGHEST, LOWEST, Shape
from bittrue.layers.capture.graph_module import Call

Numbers = float | list[float]  # one for the tensor, or one for each channel


@dataclass(frozen=True)
class Encoding:
    """The chip's input is `(x - offset) / scale`, rounded and clipped to -128..127, and then laid out."""

    shape: Shape
    scale: Numbers
    offset: Numbers
    axis: int = 0  # of the channels
    layout: tuple[Call, ...] = ()

    @property
    def by_channel(self) -> Shape:
        return (-1, *[1] * (len(self.shape) - 1 - self.axis))

    def __call__(self, x: Tensor) -> Tensor:
        if x.shape[1:] != self.shape:
            raise InputError(
                f"the input has shape {tuple(x.shape)}, not that of a batch of {self.shape}. "
                f"{values.shape_hint(tuple(x.shape), self.shape)}"
            )
        x = self.quantize(x)
        for call in self.layout:
            x = call(x)
        return x.contiguous()

    def quantize(self, x: Tensor) -> Tensor:
        """As the generated `model.py` does it: in float32, with ties rounded to even."""
        scale = torch.tensor(self.scale).reshape(self.by_channel)
        offset = torch.tensor(self.offset).reshape(self.by_channel)
        return torch.round((x - offset) / scale).clamp(LOWEST, HIGHEST).to(torch.int8)


@dataclass(frozen=True)
class Int8Encoding(Encoding):
    """For a standard int8 model, whose offset is `-zero_point * scale`. Ties round as in TFLite's QUANTIZE."""

    scale: float
    offset: float

    @property
    def zero_point(self) -> int:
        return round(-self.offset / self.scale)

    def quantize(self, x: Tensor) -> Tensor:
        return torch.from_numpy(values.quantize(values.as_array(x), self.scale, self.zero_point))


@dataclass(frozen=True)
class Decoding:
    """The float model's output is the simulator's less `zero_point`, times `scale`, then through the host's calls."""

    scale: float
    unit: int  # what 1 in training is in simulate mode
    host: tuple[Call, ...]
    zero_point: int = 0
    layout: tuple[Call, ...] = ()  # back to the float model's order of axes
    # For the words that a MAX7800x puts out, which lack the final scale: the factor for each layer that makes some.
    raw_scales: dict[str, float] = field(default_factory=dict)

    def __call__(self, y: Tensor) -> Tensor:
        y = (y - self.zero_point) * self.scale
        for call in self.layout + self.host:
            y = call(y)
        return y
