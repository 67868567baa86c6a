"""`Quantizer`: the scales, zero points and limits with which torch rounds one tensor."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from bittrue.files.values import HIGHEST, LOWEST
from bittrue.importer.onnx.quantized.float_network import QuantizedActivation

_RANGES = {torch.quint8: (0, 255), torch.qint8: (-128, 127), torch.qint32: (-(2**31), 2**31 - 1)}


def _numbers(values: Any) -> Tensor:
    return torch.as_tensor(values).detach().float().flatten().clone()


@dataclass(frozen=True, eq=False)
class Quantizer:
    scales: Tensor  # one, or one for each channel
    zero_points: Tensor
    low: int  # the lowest integer
    high: int
    axis: int = 0  # of the channels
    rounds: bool = True  # False for an observer, and for a fake quantizer that is switched off

    @classmethod
    def of(cls, scales: Any, zero_points: Any, low: Any, high: Any, axis: int = 0, rounds: bool = True) -> Self:
        """From numbers or tensors, as torch's calls take them."""
        zero_points = _numbers(0 if zero_points is None else zero_points).round().clamp(int(low), int(high))
        return cls(_numbers(scales), zero_points, int(low), int(high), axis, rounds)

    @classmethod
    def of_type(cls, scale: Any, zero_point: Any, dtype: torch.dtype, axis: int = 0) -> Self:
        """With the whole range of one of torch's quantized types."""
        return cls.of(scale, zero_point, *_RANGES[dtype], axis)

    @classmethod
    def of_tensor(cls, quantized: Tensor) -> Self:
        if quantized.qscheme() == torch.per_tensor_affine:
            return cls.of_type(quantized.q_scale(), quantized.q_zero_point(), quantized.dtype)
        scales = quantized.q_per_channel_scales()
        zero_points = quantized.q_per_channel_zero_points()
        return cls.of_type(scales, zero_points, quantized.dtype, quantized.q_per_channel_axis())

    @property
    def is_per_channel(self) -> bool:
        return len(self.scales) > 1

    @property
    def dtype(self) -> torch.dtype:
        """The quantized type of a converted model's activation."""
        return torch.qint8 if self.low < 0 else torch.quint8

    def needs_no_zero_point(self, is_nonnegative: bool) -> bool:
        """Whether int8 without a zero point has its steps, and saturates within a step of its limits."""
        zero_point = int(self.zero_points)
        has_same_floor = is_nonnegative or self.low - zero_point in (LOWEST, LOWEST + 1)
        return has_same_floor and self.high - zero_point == HIGHEST

    def _shaped_for(self, values: Tensor) -> tuple[Tensor, Tensor]:
        by_channel = [1] * values.ndim
        if self.is_per_channel:
            by_channel[self.axis] = -1
        return self.scales.reshape(by_channel), self.zero_points.reshape(by_channel)

    def saturated(self, values: Tensor) -> Tensor:
        scales, zero_points = self._shaped_for(values)
        return values.clamp((self.low - zero_points) * scales, (self.high - zero_points) * scales)

    def rounded(self, values: Tensor) -> Tensor:
        """The real values that the integers stand for, computed as torch's fake quantization does."""
        scales, zero_points = self._shaped_for(values)
        integers = (torch.round(values * (1 / scales)) + zero_points).clamp(self.low, self.high)
        return (integers - zero_points) * scales

    def as_activation(self, follows_relu: bool) -> QuantizedActivation:
        """With its integers moved to int8. A narrower range is put at one end, where saturation does the clamping.

        That is the upper end if a ReLU has seen to the lower limit already.
        """
        zero_point = int(self.zero_points)
        if follows_relu and zero_point == self.low:
            shift = HIGHEST - self.high
        elif self.low >= 0:
            shift = LOWEST - self.low
        else:
            shift = 0
        scale = float(self.scales)
        return QuantizedActivation("", "int8", scale, zero_point + shift, self.low + shift, self.high + shift)

    def output_channel_scales(self, channel_count: int, output_axis: int) -> Tensor | None:
        """For a layer's weight. None if the scales vary along another axis than that of its output channels."""
        if not self.is_per_channel:
            return self.scales.repeat(channel_count)
        return self.scales if self.axis == output_axis and len(self.scales) == channel_count else None
