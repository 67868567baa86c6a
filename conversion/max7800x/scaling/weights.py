"""One layer's weights in the units of training, and the exponent with which rounding them adds the least noise.

The chip stretches a layer's weights and biases by `2**exponent`, and rounds them to fractions in -1..1.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from bittrue.conversion.float_graph.nodes import Weighted
from bittrue.layers.arithmetic import quantizer

_MOST_SAMPLED_WEIGHTS = 2**15  # from which a layer's noise is estimated


def bits_of(layer: Weighted, wanted_bits: int) -> int:
    """The layers that conversion adds get what they need: 1 bit has no positive weight, and gains need all 8."""
    return {"trained": wanted_bits, "copy": max(wanted_bits, 2), "gain": 8}[layer.role]


def rounded(values: Tensor, bits: int, exponent: int) -> Tensor:
    """The nearest values that the chip has."""
    integer_limit = 2 ** (bits - 1)
    steps_per_unit = 2.0 ** (exponent + bits - 1)
    return torch.floor(values * steps_per_unit + 0.5).clamp_(-integer_limit, integer_limit - 1) / steps_per_unit


@dataclass(frozen=True)
class ScaledWeights:
    """A layer's parameters in the units of training, not yet rounded."""

    weight: Tensor
    bias: Tensor | None
    exponent: int
    bits: int


class WeightFitter:
    """Tells how a layer's weights fare between given ranges of its input and output channels."""

    def __init__(self, layer: Weighted, bits: int, input_power: Tensor) -> None:
        """`input_power` is the mean square of each input channel."""
        self.layer = layer
        self.bits = bits
        self._input_power = input_power.float()
        kernels = layer.weight.reshape(*layer.weight.shape[:2], -1)
        self._kernel_peaks = kernels.abs().amax(2)  # (output channel, input channel)
        self._sampled_channels = slice(None, None, math.ceil(kernels.numel() / _MOST_SAMPLED_WEIGHTS))
        self._sampled_kernels = kernels[self._sampled_channels]

    def _per_input(self, values: Tensor) -> Tensor:
        """A value for each input channel, shaped to broadcast against (output channel, input channel)."""
        return values[:, None] if self.layer.depthwise else values[None, :]

    def peaks_by_output(self, input_ranges: Tensor) -> Tensor:
        """The largest parameter of each output channel, if that channel's range were 1."""
        peaks = (self._kernel_peaks * self._per_input(input_ranges)).amax(1)
        return peaks if self.layer.bias is None else peaks.maximum(self.layer.bias.abs())

    def peaks_by_input(self, output_ranges: Tensor) -> Tensor:
        """The largest weight on each input channel, if that channel's range were 1."""
        return (self._kernel_peaks / output_ranges[:, None]).amax(1 if self.layer.depthwise else 0)

    def least_noise(self, input_ranges: Tensor, output_ranges: Tensor) -> tuple[float, int]:
        """The least noise power that rounding the parameters adds to a result, and the exponent that has it."""
        bits = self.bits
        sampled = self._sampled_channels
        weight = self._sampled_kernels * (self._per_input(input_ranges) / output_ranges[:, None])[sampled, :, None]
        bias = None if self.layer.bias is None else (self.layer.bias / output_ranges)[sampled]
        scaled_power = (self._input_power / input_ranges.square()).nan_to_num(nan=0, posinf=0)
        power = self._per_input(scaled_power).expand(len(output_ranges), -1)[sampled, :, None]

        def noise(exponent: int) -> float:
            by_channel = ((rounded(weight, bits, exponent) - weight).square() * power).sum((1, 2))
            if bias is not None:
                by_channel += (rounded(bias, bits, exponent) - bias).square()
            return float((by_channel.double() * output_ranges[sampled].double().square()).mean())

        lowest, highest = -7 - bits, 23 - bits  # that the chip's output shift can make up for
        peak = max(float((self.peaks_by_output(input_ranges) / output_ranges).max()), 1e-30)
        without_saturation = min(max(math.floor(-math.log2(peak)), lowest), highest)
        # With a higher exponent the largest weights saturate. That pays the more, the fewer bits there are.
        last_to_try = min(without_saturation + (1 if bits == 8 else 3), highest)
        return min((noise(exponent), exponent) for exponent in range(without_saturation, last_to_try + 1))

    def scaled(self, input_ranges: Tensor, output_ranges: Tensor) -> ScaledWeights:
        layer = self.layer
        weight = layer.weight * layer.per_input(input_ranges) / layer.per_output(output_ranges)
        bias = None if layer.bias is None else layer.bias / output_ranges
        _, exponent = self.least_noise(input_ranges, output_ranges)
        return ScaledWeights(weight, bias, exponent, self.bits)


def of_copy(layer: Weighted, bits: int) -> ScaledWeights:
    """The quantizer would stretch a weight of exactly 1 until it saturates. One a little larger is rounded to 1.

    A copy's bias is 0, but for a constant channel, where it stands for the lowest integer.
    """
    almost_one = 1 + 0.4 * 2.0 ** (2 - bits)
    bias = None if layer.bias is None else layer.bias.sign() * almost_one
    return ScaledWeights(layer.weight * almost_one, bias, exponent=-1, bits=bits)


def for_training(scaled: ScaledWeights, bits: int) -> tuple[Tensor, Tensor | None, float]:
    """A weight, a bias and a `shift_quantile` from which a chip layer's quantizer arrives at the chosen exponent.

    The quantizer derives the exponent from that quantile of the magnitudes. It is put in the middle of the exponent's
    octave, so that fine-tuning does not tip it into the next.
    """
    weight = scaled.weight
    bias = scaled.bias
    if quantizer.is_whole(weight):  # that would pass for a layer that is quantized already
        weight = weight * (1 - 2.0**-20)
    limit = 2.0**-scaled.exponent
    middle = 0.75 * limit
    magnitudes = torch.cat([part.flatten() for part in (weight, bias) if part is not None]).abs()
    below = magnitudes[magnitudes <= middle]
    above = magnitudes[magnitudes > middle]
    if len(below) and len(above):
        rank = len(below) - 1 + float((middle - below.max()) / (above.min() - below.max()))
        quantile = float(torch.tensor(rank / (len(magnitudes) - 1)))  # as float32 stores it
        if quantizer.weight_exponent(weight, bias, bits, quantile) == scaled.exponent:
            return weight, bias, quantile
    # No quantile works, so what would saturate is clamped here, and the largest magnitude decides.
    limit *= 1 - 2.0**-12
    return weight.clamp(-limit, limit), None if bias is None else bias.clamp(-limit, limit), 1.0
