"""A histogram of constant size."""

import math

import numpy as np
import torch
from torch import Tensor

from bittrue.files import InputError

_HALF = 2**14  # bins on each side of zero
_COARSE_BINS = 2048  # over the values' own range, as the ai8x interface chooses thresholds


class Histogram:
    """Bins over ±2**exponent. Doubling the range merges pairs, so the counts do not depend on the order of batches."""

    def __init__(self) -> None:
        self.counts = np.zeros(2 * _HALF, np.int64)
        self.exponent = -100
        self.low, self.high = math.inf, -math.inf

    def _widened(self, exponent: int) -> np.ndarray:
        if exponent == self.exponent:
            return self.counts
        counts = np.zeros_like(self.counts)
        np.add.at(counts, (np.arange(-_HALF, _HALF) >> min(exponent - self.exponent, 32)) + _HALF, self.counts)
        return counts

    def _reach(self, low: float, high: float) -> None:
        self.low, self.high = min(self.low, low), max(self.high, high)
        exponent = max(self.exponent, math.frexp(max(-low, high, 2.0**-101))[1])
        self.counts, self.exponent = self._widened(exponent), exponent

    def add(self, values: Tensor) -> None:
        values = values.detach().flatten().float()
        if not len(values):
            return
        low, high = map(float, torch.aminmax(values))
        if not math.isfinite(low + high):
            raise InputError("its output holds NaN or infinity. Check the calibration data and the weights.")
        self._reach(low, high)
        bins = (values * (_HALF / 2.0**self.exponent)).floor_().add_(_HALF).int()
        self.counts += torch.bincount(bins, minlength=2 * _HALF).cpu().numpy()

    def merge(self, other: "Histogram") -> None:
        if other.counts.any():
            self._reach(other.low, other.high)
            self.counts = self.counts + other._widened(self.exponent)

    def without_outliers(self, z_score: float) -> tuple[np.ndarray, np.ndarray]:
        """The count and the level of each bin that is within so many deviations of the mean."""
        edges = np.linspace(self.low, self.high, _COARSE_BINS + 1)
        fine_edges = np.arange(-_HALF, _HALF + 1) * (2.0**self.exponent / _HALF)
        below = np.interp(edges, fine_edges, np.concatenate([[0], self.counts.cumsum()]))
        below[0], below[-1] = 0, self.counts.sum()
        counts, centres = np.diff(below), (edges[:-1] + edges[1:]) / 2
        mean = np.average(centres, weights=counts)
        deviation = math.sqrt(np.average((centres - mean) ** 2, weights=counts))
        kept = (counts > 0) & (np.abs(centres - mean) <= z_score * deviation + 1e-9)
        kept = kept if kept.any() else counts > 0
        return counts[kept], edges[1:][kept]  # a bin stands for its upper edge
