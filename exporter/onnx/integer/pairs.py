"""Decides when ONNX Runtime multiplies int8 weights by uint8 activations exactly.

On many CPUs its kernels add those products in pairs, in 16 bits, which can overflow. x86 without VNNI multiplies the
bytes as they are stored, and saturates. Arm64 first takes 128 off each activation, and wraps. Where an overflow is
possible the writer stores the weights as uint8, which is exact on both and slower.
"""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

# Which pairs of products can overflow on a CPU. A file must assume "any", but an engine can test the CPU that it is on.
Saturating = Literal["any", "adjacent channels", "weights of -128", "none"]

# Activations that cannot be negative are stored as 1..128, where no pair overflows on either kind of CPU.
SAFE_OFFSET = 1
# Two weights are a *light* pair if their sum is no larger than this, in magnitude. 255 * 128 still fits 16 bits.
LIGHT = 128

_INT16 = np.iinfo(np.int16)


def unsigned_zero_point(weight: np.ndarray) -> int:
    """What is added to the weights to store them as uint8."""
    return 128 if weight.dtype == np.int8 else max(-int(weight.min()), 0)


def fits_unsigned(weight: np.ndarray) -> bool:
    """Whether one zero point suits every output. ONNX Runtime's convolutions take no more than one."""
    zero_point = unsigned_zero_point(weight)
    return max(int(weight.max()), 0) + zero_point <= 255


def saturates_on_x86(weight: np.ndarray, largest_activation: int) -> bool:
    """Whether the most extreme weight, taken twice, overflows with the largest activation as it is stored."""
    most = 2 * largest_activation * int(weight.max())
    least = 2 * largest_activation * int(weight.min())
    return most > _INT16.max or least < _INT16.min


def wraps_on_arm(weight: np.ndarray, offset: int) -> bool:
    """Only 2 * -128 * -128 is too large. That takes two weights of -128 in one output's sum, and two stored zeros."""
    if offset == SAFE_OFFSET:
        return False
    lowest_weights_per_output = (weight == -128).reshape(len(weight), -1).sum(axis=1)
    return bool((lowest_weights_per_output > 1).any())


def pairs_are_light(weight: NDArray[np.int8]) -> bool:
    """Whether the products of input channels 2i and 2i + 1 add up within 16 bits, for any unsigned bytes."""
    even = weight[:, :-1:2].astype(np.int16)
    odd = weight[:, 1::2]
    return bool((np.abs(even + odd) <= LIGHT).all())


def can_overflow(
    saturating: Saturating, weight: np.ndarray, offset: int, largest_activation: int, is_dense: bool
) -> bool:
    """`weight` has the outputs first. `is_dense` means a convolution of one group."""
    match saturating:
        case "none":
            return False
        case "weights of -128":
            return wraps_on_arm(weight, offset)
        case "adjacent channels":
            pairs_adjacent_channels = is_dense and weight.shape[1] % 4 == 0  # else it is unknown which weights meet
            if pairs_adjacent_channels and pairs_are_light(weight):
                return False
            return saturates_on_x86(weight, largest_activation)
        case "any":
            return wraps_on_arm(weight, offset) or saturates_on_x86(weight, largest_activation)
