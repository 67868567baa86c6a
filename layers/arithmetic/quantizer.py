"""From real weights to the chip's integers. Training and the checkpoint quantizer share these rules."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bittrue.files import InputError
from bittrue.precision.powers import exporting


def quantile(x: Tensor, q: float, method: str = "linear") -> Tensor:
    """`torch.quantile` of all values, with its interpolation "linear" or "lower". It does not sort them all."""
    if method not in ("linear", "lower") or not 0 <= q <= 1:
        raise InputError(f"quantile takes a q within 0..1 and method 'linear' or 'lower', not {q} and {method!r}.")
    if q == 1:
        return x.max()
    count = int(x.numel())
    rank = float(q) * (count - 1)
    if x.element_size() < 8:  # as in torch, the rank is computed in float32 unless the values have 64 bits
        rank = float(np.float32(q) * np.float32(count - 1))
    lower_rank = min(math.floor(rank), count - 1)
    descending = x.flatten().topk(count - lower_rank).values  # from the largest value down to that of `lower_rank`
    lower = descending[-1]
    if method == "lower":
        return lower
    upper = descending[max(count - lower_rank - 2, 0)]
    return torch.lerp(lower, upper, rank - lower_rank)


def largest(weight: Tensor, bias: Tensor | None, share: float) -> Tensor:
    """The quantile `share` of the magnitudes of the weights and the bias together."""
    parts = [part.detach().float().flatten() for part in (weight, bias) if part is not None]
    return quantile(torch.cat(parts).abs_(), share)


def power_of_two(exponent: Tensor) -> Tensor:
    """`2**exponent`. ONNX has no `exp2`, so an export uses a power instead."""
    return 2.0**exponent if exporting() else exponent.exp2()


def weight_exponent(weight: Tensor, bias: Tensor | None, bits: int, quantile: float) -> Tensor:
    """The power of two that stretches the weights and the bias over -1..1."""
    exponent = torch.log2(1 / largest(weight, bias, quantile)).floor()
    return exponent.clamp(-7.0 - bits, 23.0 - bits)  # what the output shift can undo: see `limit_shift`


def limit_shift(shift: Tensor, bits: int) -> Tensor:
    """Keep the total shift, `shift + 8 - bits`, within the chip's -15..15."""
    return shift.clamp(bits - 23.0, bits + 7.0)


@dataclass(frozen=True)
class Quantized:
    """A layer's parameters as a quantized checkpoint stores them."""

    weight: Tensor
    bias: Tensor | None
    clipped: float  # the share of values that did not fit


def quantize_values(weight: Tensor, bias: Tensor | None, bits: int, factor: Tensor | float) -> Quantized:
    """Multiply by `factor`, and round -1..1 to integers of `bits` bits."""
    limit = 2 ** (bits - 1)
    parts = [part.detach().float() for part in (weight, bias) if part is not None]
    rounded = [torch.floor(part * factor * limit + 0.5) for part in parts]
    saturated = [part.clamp(-limit, limit - 1) for part in rounded]
    clipped_count = sum(int((before != after).sum()) for before, after in zip(rounded, saturated))
    total_count = sum(part.numel() for part in saturated)
    stored_bias = None if bias is None else saturated[1] * limit  # a checkpoint stores it multiplied once more
    return Quantized(saturated[0], stored_bias, clipped_count / total_count)


def quantize_layer(
    weight: Tensor, bias: Tensor | None, bits: int, quantile: float, threshold: float
) -> tuple[Quantized, float]:
    """The integers and the output shift that compute what quantization-aware training does."""
    exponent = weight_exponent(weight, bias, bits, quantile)
    output_shift = limit_shift(-exponent - threshold, bits)
    return quantize_values(weight, bias, bits, exponent.exp2()), float(output_shift)


def is_whole(values: Tensor) -> bool:
    return not values.is_floating_point() or bool((values == values.round()).all())


def looks_quantized(weight: Tensor, still_adjusting: bool) -> bool:
    """Whether these are the chip's integers, and not real weights.

    Real weights can be whole numbers too, if they were set by hand to 0 or ±1. Such weights count as real while the
    layer is `still_adjusting` its output shift, which it does in training.
    """
    return is_whole(weight) and (not still_adjusting or bool((weight.abs() > 1).any()))


def fold_batchnorm(
    weight: Tensor,
    bias: Tensor | None,
    statistics: dict[str, Tensor],
    eps: float,
    transposed_groups: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The weight and bias of a layer with the batch normalization after it, given as its state dict, folded in."""
    inverse_deviation = torch.rsqrt(statistics["running_var"] + eps)
    gain = statistics.get("weight", 1.0)
    shift = statistics.get("bias", 0.0)
    factor = gain * inverse_deviation
    if transposed_groups is None:
        scaled = weight * factor.reshape(-1, *[1] * (weight.ndim - 1))
    else:  # the weight is (inputs, outputs of one group, ...)
        grouped = weight.unflatten(0, (transposed_groups, -1))
        scaled = (grouped * factor.reshape(transposed_groups, 1, -1, 1, 1)).flatten(0, 1)
    centred = (0.0 if bias is None else bias) - statistics["running_mean"]
    return scaled, centred * inverse_deviation * gain + shift
