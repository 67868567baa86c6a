"""One layer's float weights, in the units of quantization-aware training: there, a range of 128 steps is 1."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from bittrue.conversion.float_graph.nodes import Weighted
from bittrue.layers.arithmetic import quantizer

_MOST_WEIGHED = 2**15  # weights of a layer that its noise is estimated from


def bits_of(node: Weighted, weight_bits: int) -> int:
    """The layers that conversion adds get what they need: 1 bit has no positive weight, and factors need all 8."""
    return {"trained": weight_bits, "copy": max(weight_bits, 2), "gain": 8}[node.role]


def rounded(values: Tensor, bits: int, exponent: int) -> Tensor:
    """The nearest values that the chip has, where the weights are stretched by 2**exponent."""
    top, steps = 2 ** (bits - 1), 2.0 ** (exponent + bits - 1)
    return torch.floor(values * steps + 0.5).clamp_(-top, top - 1) / steps


@dataclass(frozen=True)
class Scaled:
    weight: Tensor
    bias: Tensor | None
    exponent: int
    bits: int


class Fitter:
    """Says how a layer's weights fare between given ranges of its input and output channels."""

    def __init__(self, node: Weighted, bits: int, input_power: Tensor) -> None:
        self.node, self.bits = node, bits
        taps = node.weight.reshape(*node.weight.shape[:2], -1)
        self._peaks = taps.abs().amax(2)
        self._rows = slice(None, None, math.ceil(taps.numel() / _MOST_WEIGHED))
        self._taps, self._power = taps[self._rows], input_power.float()

    def _across(self, values: Tensor) -> Tensor:
        return values[:, None] if self.node.depthwise else values[None, :]

    def row_peaks(self, inputs: Tensor) -> Tensor:
        """The largest parameter of each output channel, if its range were 1."""
        peaks = (self._peaks * self._across(inputs)).amax(1)
        return peaks if self.node.bias is None else peaks.maximum(self.node.bias.abs())

    def column_peaks(self, outputs: Tensor) -> Tensor:
        return (self._peaks / outputs[:, None]).amax(1 if self.node.depthwise else 0)

    def fit(self, inputs: Tensor, outputs: Tensor) -> tuple[float, int]:
        """The least noise power that rounding the weights adds to a result, and the exponent that has it."""
        bits, rows, bias = self.bits, self._rows, self.node.bias
        peak = max(float((self.row_peaks(inputs) / outputs).max()), 1e-30)
        first = min(max(math.floor(-math.log2(peak)), -7 - bits), 23 - bits)
        weight = self._taps * (self._across(inputs) / outputs[:, None])[rows, :, None]
        power = self._across((self._power / inputs.square()).nan_to_num(0, 0)).expand(len(outputs), -1)[rows, :, None]
        bias = None if bias is None else (bias / outputs)[rows]

        def noise(exponent: int) -> float:
            each = ((rounded(weight, bits, exponent) - weight).square() * power).sum((1, 2))
            if bias is not None:
                each += (rounded(bias, bits, exponent) - bias).square()
            return float((each.double() * outputs[rows].double().square()).mean())

        # Past the first, the largest weights saturate, which pays where there are few bits.
        return min((noise(e), e) for e in range(first, min(first + (1 if bits == 8 else 3), 23 - bits) + 1))

    def scaled(self, inputs: Tensor, outputs: Tensor) -> Scaled:
        node = self.node
        weight = node.weight * node.by_column(inputs) / node.by_row(outputs)
        bias = None if node.bias is None else node.bias / outputs
        return Scaled(weight, bias, self.fit(inputs, outputs)[1], self.bits)


def identity(node: Weighted, bits: int) -> Scaled:
    """The quantizer would stretch a weight of 1 past its range. One that is a little larger is rounded to 1."""
    return Scaled(node.weight * (1 + 0.4 * 2.0 ** (2 - bits)), None, -1, bits)


def trainable(scaled: Scaled, bits: int) -> tuple[Tensor, Tensor | None, float]:
    """A weight, a bias and a `shift_quantile` from which the quantizer arrives at the chosen exponent.

    The quantile lies well within the exponent's octave, so that fine-tuning does not tip it into the next.
    """
    weight, bias, limit = scaled.weight, scaled.bias, 2.0**-scaled.exponent
    if quantizer.is_whole(weight):  # that would pass for a quantized layer
        weight = weight * (1 - 2.0**-20)
    sizes = torch.cat([part.flatten() for part in (weight, bias) if part is not None]).abs()
    low, high = sizes[sizes <= 0.75 * limit], sizes[sizes > 0.75 * limit]
    if len(low) and len(high):
        between = float((0.75 * limit - low.max()) / (high.min() - low.max()))
        quantile = float(torch.tensor((len(low) - 1 + between) / (len(sizes) - 1)))  # as float32 stores it
        if quantizer.weight_exponent(weight, bias, bits, quantile) == scaled.exponent:
            return weight, bias, quantile
    limit *= 1 - 2.0**-12
    return weight.clamp(-limit, limit), None if bias is None else bias.clamp(-limit, limit), 1.0
