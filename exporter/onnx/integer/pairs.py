"""When int8 weights are exact under uint8 activations. Many CPUs add those products in pairs, in 16 bits.

x86 without VNNI multiplies the bytes as they are stored, and saturates. Arm64 first takes 128 off each activation,
and wraps. uint8 weights are exact on both, and slower.
"""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

# Which pairs of products overflow on a CPU. A file must assume any; an engine can try its own CPU.
Saturating = Literal["any", "adjacent channels", "weights of -128", "none"]

# Activations that cannot be negative are stored as 1..128, where no pair overflows on either kind of CPU.
SAFE_OFFSET = 1
LIGHT = 128  # 255 * 128 fits 16 bits


def saturates_on_x86(weight: np.ndarray, largest: int) -> bool:
    """`largest` is the largest activation, as it is stored."""
    return 2 * largest * int(weight.max()) > 32767 or 2 * largest * int(weight.min()) < -32768


def wraps_on_arm(weight: np.ndarray, offset: int) -> bool:
    """Only 2 * -128 * -128 is too large: two weights of -128 in one output's sum, which meet two stored zeros."""
    return offset != SAFE_OFFSET and bool(((weight == -128).reshape(len(weight), -1).sum(1) > 1).any())


def pairs_are_light(weight: NDArray[np.int8]) -> bool:
    """Whether input channels 2i and 2i + 1, under any unsigned bytes, always sum within 16 bits."""
    even, odd = weight[:, :-1:2].astype(np.int16), weight[:, 1::2]
    return bool((np.abs(even + odd) <= LIGHT).all())


def can_overflow(saturating: Saturating, weight: np.ndarray, offset: int, largest: int, dense: bool) -> bool:
    """`weight` has the outputs first. `dense` is for a convolution of one group, whose kernels pair its channels."""
    on_arm, on_x86 = wraps_on_arm(weight, offset), saturates_on_x86(weight, largest)
    if saturating == "adjacent channels" and dense and weight.shape[1] % 4 == 0 and pairs_are_light(weight):
        return False
    return {"any": on_arm or on_x86, "adjacent channels": on_x86, "weights of -128": on_arm, "none": False}[saturating]
