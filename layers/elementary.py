"""The small modules that model code puts around the layers."""

import torch
from torch import Tensor, nn

from bittrue.layers.setting import for_new_layer
from bittrue.precision.powers import exporting
from bittrue.precision.straight_through import straight_through


class Empty(nn.Module):
    """Passes its input on."""

    def forward(self, x: Tensor) -> Tensor:
        return x


class Abs(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.abs()


class Clamp(nn.Module):
    def __init__(self, min_val: float | None = None, max_val: float | None = None) -> None:
        super().__init__()
        self.min_val = min_val
        self.max_val = max_val

    def forward(self, x: Tensor) -> Tensor:
        return x if self.min_val is None and self.max_val is None else x.clamp(self.min_val, self.max_val)


class Rounding(nn.Module):
    """Rounds, with a straight-through gradient until it is prepared for export."""

    traceable = simplified = False

    def __init__(self) -> None:
        super().__init__()
        self.setting = for_new_layer()

    def round(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def unrounded(self, x: Tensor) -> Tensor:
        return x

    def forward(self, x: Tensor) -> Tensor:
        if self.simplified:
            return self.unrounded(x)
        return self.round(x) if self.traceable else straight_through(x, self.round)


class Floor(Rounding):
    def round(self, x: Tensor) -> Tensor:
        return torch.floor(x)


class Round(Rounding):
    """To nearest, halves to even."""

    def round(self, x: Tensor) -> Tensor:
        return torch.round(x)


def round_average(mean: Tensor, to_nearest: bool) -> Tensor:
    """As the chip does: toward zero, or to nearest with halves away from zero. ONNX has no `trunc`."""
    moved = mean + mean.sign() / 2 if to_nearest else mean
    return torch.where(moved < 0, moved.ceil(), moved.floor()) if exporting() else moved.trunc()


class AvgPoolFloor(Rounding):
    """Toward zero."""

    to_nearest = False
    steps = 1

    def round(self, x: Tensor) -> Tensor:
        return round_average(x * self.steps, self.to_nearest) / self.steps


class AvgPoolRound(AvgPoolFloor):
    to_nearest = True


class FloorQat(AvgPoolFloor):
    """An average in training, where the chip's step is 1 / 128."""

    steps = 128


class RoundQat(FloorQat):
    to_nearest = True


class Quantize(Rounding):
    """Rounds half up to `num_bits`; in simulate mode, drops `num_bits - 1` bits of an integer."""

    def __init__(self, num_bits: int = 8, num_extra_bit_shift: int = 0) -> None:
        super().__init__()
        self.num_bits = num_bits
        self.num_extra_bit_shift = num_extra_bit_shift

    def unrounded(self, x: Tensor) -> Tensor:
        if not self.setting.simulate:
            return x * 2.0**-self.num_extra_bit_shift
        return x if self.num_bits == 1 else x * 2.0 ** (1 - self.num_bits - self.num_extra_bit_shift)

    def round(self, x: Tensor) -> Tensor:
        steps = 1.0 if self.setting.simulate else 2.0 ** (self.num_bits - 1)
        return torch.floor(self.unrounded(x) * steps + 0.5) / steps
