"""A histogram of a layer's activations, for calibration. Its size does not grow with the data.

Values are counted in fine bins over a range of ±2**exponent. When a value falls outside, the range is doubled and pairs
of bins merge, so the counts do not depend on the order of the batches. Thresholds are chosen on coarser bins, which
`without_outliers` interpolates from the fine ones.
"""

import math

import numpy as np
import torch
from torch import Tensor

from bittrue.files import InputError

_BINS_PER_SIDE = 2**14  # fine bins on each side of zero
_COARSE_BINS = 2048  # over the values' own range, as the ai8x interface chooses thresholds
_LOWEST_EXPONENT = -100


class Histogram:
    def __init__(self) -> None:
        self.counts = np.zeros(2 * _BINS_PER_SIDE, np.int64)
        self.exponent = _LOWEST_EXPONENT
        self.low = math.inf  # the smallest value so far
        self.high = -math.inf  # the largest

    def _counts_at(self, exponent: int) -> np.ndarray:
        """The counts in the bins of the range ±2**exponent, which is at least as wide as the present one."""
        if exponent == self.exponent:
            return self.counts
        doublings = min(exponent - self.exponent, 32)
        signed_bins = np.arange(-_BINS_PER_SIDE, _BINS_PER_SIDE)
        merged_bins = (signed_bins >> doublings) + _BINS_PER_SIDE
        counts = np.zeros_like(self.counts)
        np.add.at(counts, merged_bins, self.counts)
        return counts

    def _extend_range(self, low: float, high: float) -> None:
        self.low = min(self.low, low)
        self.high = max(self.high, high)
        magnitude = max(-low, high, 2.0 ** (_LOWEST_EXPONENT - 1))  # frexp would give 0 the exponent 0
        _, needed_exponent = math.frexp(magnitude)
        exponent = max(self.exponent, needed_exponent)
        self.counts = self._counts_at(exponent)
        self.exponent = exponent

    def add(self, values: Tensor) -> None:
        values = values.detach().flatten().float()
        if not len(values):
            return
        low, high = map(float, torch.aminmax(values))
        if not math.isfinite(low + high):
            raise InputError("its output holds NaN or infinity. Check the calibration data and the weights.")
        self._extend_range(low, high)
        bins_per_unit = _BINS_PER_SIDE / 2.0**self.exponent
        bins = (values * bins_per_unit).floor_().add_(_BINS_PER_SIDE).int()
        self.counts += torch.bincount(bins, minlength=2 * _BINS_PER_SIDE).cpu().numpy()

    def merge(self, other: "Histogram") -> None:
        if other.counts.any():
            self._extend_range(other.low, other.high)
            self.counts = self.counts + other._counts_at(self.exponent)

    def _coarse_counts(self, edges: np.ndarray) -> np.ndarray:
        """The counts between these edges, by interpolating the cumulative counts of the fine bins."""
        fine_width = 2.0**self.exponent / _BINS_PER_SIDE
        fine_edges = np.arange(-_BINS_PER_SIDE, _BINS_PER_SIDE + 1) * fine_width
        below_fine_edges = np.concatenate([[0], self.counts.cumsum()])
        below_edges = np.interp(edges, fine_edges, below_fine_edges)
        below_edges[0] = 0
        below_edges[-1] = self.counts.sum()
        return np.diff(below_edges)

    def without_outliers(self, z_score: float) -> tuple[np.ndarray, np.ndarray]:
        """The count and the upper edge of each coarse bin that is within `z_score` standard deviations of the mean."""
        edges = np.linspace(self.low, self.high, _COARSE_BINS + 1)
        counts = self._coarse_counts(edges)
        centres = (edges[:-1] + edges[1:]) / 2
        mean = np.average(centres, weights=counts)
        deviation = math.sqrt(np.average((centres - mean) ** 2, weights=counts))
        kept = (counts > 0) & (np.abs(centres - mean) <= z_score * deviation + 1e-9)
        if not kept.any():
            kept = counts > 0
        return counts[kept], edges[1:][kept]
