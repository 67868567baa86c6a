"""Signal-to-noise ratios."""

import math
from typing import Any

import numpy as np
from torch import Tensor


def energy(values: Any) -> float:
    return float(np.square(np.asarray(values, np.float64)).sum())


def relative_noise(signal: Tensor, approximation: Tensor) -> float:
    """The energy of the difference over that of the signal."""
    noise, power = energy(approximation.double() - signal), energy(signal)
    return noise / power if power else math.inf if noise else 0.0


def decibels(noise: float, signal: float = 1.0) -> float:
    return math.inf if not noise else 10 * math.log10(signal / noise) if signal / noise else -math.inf
