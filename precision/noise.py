"""Signal-to-noise ratios."""

import math
from typing import Any

import numpy as np
from torch import Tensor


def energy(values: Any) -> float:
    return float(np.square(np.asarray(values, np.float64)).sum())


def relative_noise(signal: Tensor, approximation: Tensor) -> float:
    """The energy of the difference over that of the signal."""
    noise = energy(approximation.double() - signal)
    power = energy(signal)
    if power == 0:
        return math.inf if noise else 0.0
    return noise / power


def decibels(noise: float, signal: float = 1.0) -> float:
    """The signal-to-noise ratio of two energies."""
    if noise == 0:
        return math.inf
    ratio = signal / noise
    return 10 * math.log10(ratio) if ratio else -math.inf
