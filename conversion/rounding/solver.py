"""Fitting a layer's weights to examples by damped least squares, and rounding them with error feedback.

With the patches `X`, the wanted accumulators `Y` and the float weights `F`, the loss of the weights `W` is

    |Y - X W|^2 + damping * |W - F|^2.

The second term keeps the weights where they are in the directions that the examples say little about. Apart from a
constant, the loss is `|L' (W - B)|^2`, where `B` are the best real weights and `L L'` is the Cholesky decomposition of
`X' X + damping`. As `L` is triangular, the last of those squares depends only on the last weight, the one before it on
the last two, and so on. So the weights are rounded from the last to the first, each to make its own square least.
With few bits, further sweeps then move each weight to the integer that is best if all the others stay.

All of this is in float64, so that the order of a sum, which depends on the CPU and its threads, tips no rounding.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bittrue.conversion.rounding.network import Grid, Parameters
from bittrue.conversion.rounding.patches import Examples, Groups
from bittrue.files.values import Array

_MOST_COLUMNS = 640  # that are solved together. The time grows with their cube, so a wider layer is solved in parts
_COLUMNS_PER_UPDATE = 32
_FURTHER_SWEEPS = 2
_MOST_PARTS_TO_SWEEP_AGAIN = 4  # in a wider layer, later parts make up for enough
_MOST_REMAINDER = 0.49  # in steps. It keeps a weight away from a tie, and near its value if that saturates


class _Rounding:
    """Integers near the best real weights. All are in steps, and have the axes (group, column, row).

    It works in NumPy, which takes a fraction of torch's time for each of the many small steps.
    """

    def __init__(self, best: Tensor, is_free: Tensor, grid: Grid) -> None:
        """Weights that are not free become zeros."""
        self._best = best.contiguous().numpy()
        self._is_free = is_free.contiguous().numpy()
        self._grid = grid
        self.integers = np.zeros_like(self._best)
        self.unrounded = np.zeros_like(self._best)  # what each was rounded from
        self._errors = np.zeros_like(self._best)

    def sweep(self, matrix: Tensor) -> None:
        """Round each column, from the last to the first, after adding the errors of the others.

        Row `i` of the matrix, divided by its diagonal entry, tells how much of each error goes to column `i`.
        """
        feedback = (matrix / matrix.diagonal(dim1=1, dim2=2)[:, :, None]).contiguous().numpy()
        errors = self._errors
        for end in range(errors.shape[1], 0, -_COLUMNS_PER_UPDATE):
            near = slice(max(end - _COLUMNS_PER_UPDATE, 0), end)
            near_errors = errors[:, near].copy()
            errors[:, near] = 0
            with_far_errors = self._best[:, near] + feedback[:, near] @ errors
            errors[:, near] = near_errors
            for column in reversed(range(near.start, end)):
                errors[:, column] = 0
                from_near = feedback[:, column, None, near] @ errors[:, near]
                self._round(column, with_far_errors[:, column - near.start] + from_near[:, 0])

    def _round(self, column: int, values: Array) -> None:
        nearest = np.minimum(np.maximum(np.rint(values), self._grid.lowest), self._grid.highest)
        self.unrounded[:, column] = values
        self.integers[:, column] = nearest * self._is_free[:, column]
        self._errors[:, column] = self._best[:, column] - self.integers[:, column]


class _Part(NamedTuple):
    """Columns that are solved together."""

    columns: slice
    patches: Tensor  # (group, site, column)
    moments: Tensor  # (group, column, column): `X' X`


class LayerFit:
    """One layer's examples, prepared for solving with several dampings.

    Matrices have the axes (group, column, row). A row is an output channel with one of the grid's alternative steps.
    """

    def __init__(self, start: Parameters, groups: Groups, grid: Grid, examples: Examples) -> None:
        """`start` has the float weights."""
        self._start = start
        self._groups = groups
        self._grid = grid

        patches = examples.patches[:, groups.patch_columns].transpose(0, 1).double()
        wanted = examples.wanted[:, groups.channels].transpose(0, 1).double()
        weights = start.weight.flatten(1)[groups.channels[:, None, :], groups.weight_columns[:, :, None]].double()
        is_free = weights != 0
        if start.bias is not None and not grid.holds_bias:  # the bias will take up the mean error
            self._mean_patch = patches.mean(1, keepdim=True)
            self._mean_wanted = wanted.mean(1, keepdim=True)
            patches -= self._mean_patch
            wanted -= self._mean_wanted
        self._mean_energy = float(patches.square().sum(1).mean()) or 1.0
        if start.bias is not None and grid.holds_bias:  # the bias is the weight of a constant 1
            patches = torch.cat([patches, torch.ones_like(patches[:, :, :1])], 2)
            weights = torch.cat([weights, start.bias[groups.channels][:, None].double()], 1)
            is_live_channel = weights.any(1, keepdim=True)
            is_free = torch.cat([is_free, is_live_channel], 1)

        # The columns with the most energy are rounded first, while many others can still make up for them.
        self._order = patches.square().sum(1).argsort(dim=1, stable=True)
        patches = patches.take_along_dim(self._order[:, None, :], 2)
        weights = weights.take_along_dim(self._order[:, :, None], 1)
        is_free = is_free.take_along_dim(self._order[:, :, None], 1)

        alternatives = len(grid.steps)
        self._weights = weights.repeat(1, 1, alternatives)
        self._is_free = is_free.repeat(1, 1, alternatives)
        self._steps = grid.steps[:, groups.channels].transpose(0, 1).flatten(1)[:, None].double()
        self._residuals = wanted - patches @ weights

        column_count = weights.shape[1]
        width = math.ceil(column_count / math.ceil(column_count / _MOST_COLUMNS))
        self._parts = []
        for first in reversed(range(0, column_count, width)):
            own = patches[:, :, first : first + width]
            self._parts.append(_Part(slice(first, first + width), own, own.mT @ own))

    def solve(self, relative_damping: float) -> Parameters:
        """The damping is given as a share of the mean energy of a column."""
        damping = relative_damping * self._mean_energy
        sweeps_again = self._grid.is_coarse and len(self._parts) <= _MOST_PARTS_TO_SWEEP_AGAIN
        further_sweeps = _FURTHER_SWEEPS if sweeps_again else 0
        residuals = self._residuals
        losses = torch.zeros_like(self._steps)  # up to a constant for each output channel
        integers = torch.zeros_like(self._weights)
        unrounded = torch.zeros_like(self._weights)
        for part in self._parts:
            weights = self._weights[:, part.columns]
            moments = part.moments + damping * torch.eye(weights.shape[1], dtype=torch.float64)
            factor = torch.linalg.cholesky(moments)
            correlations = part.patches.mT @ residuals
            repeats = weights.shape[2] // residuals.shape[2]  # until some are rounded, the alternatives are alike
            best = weights + torch.cholesky_solve(correlations, factor).repeat(1, 1, repeats)
            rounding = _Rounding(best / self._steps, self._is_free[:, part.columns], self._grid)
            rounding.sweep(factor.mT)
            for _ in range(further_sweeps):
                rounding.sweep(moments)
            integers[:, part.columns] = torch.from_numpy(rounding.integers)
            unrounded[:, part.columns] = torch.from_numpy(rounding.unrounded)

            change = integers[:, part.columns] * self._steps - weights
            losses += (change * (moments @ change - 2 * correlations.repeat(1, 1, repeats))).sum(1, keepdim=True)
            if part is not self._parts[-1]:  # the next part makes up for what this one leaves
                residuals = residuals.repeat(1, 1, repeats) - part.patches @ change

        rows = self._best_rows(losses)
        remainders = (unrounded - integers).clamp(-_MOST_REMAINDER, _MOST_REMAINDER) * self._is_free
        return self._as_parameters(*(x.take_along_dim(rows, 2) for x in (integers, remainders, self._steps)))

    def _best_rows(self, losses: Tensor) -> Tensor:
        """For each output channel, the row of the alternative with the least loss."""
        channel_count = self._groups.channels.shape[1]
        by_alternative = losses.unflatten(2, (-1, channel_count))
        if self._grid.has_one_step:
            by_alternative = by_alternative.sum((0, 3), keepdim=True).expand_as(by_alternative)
        alternatives = by_alternative.argmin(2)
        return alternatives * channel_count + torch.arange(channel_count)

    def _as_parameters(self, integers: Tensor, remainders: Tensor, steps: Tensor) -> Parameters:
        """Put the columns back in their order, and the groups in their places."""
        start = self._start
        channels = self._groups.channels
        weight_columns = self._groups.weight_columns
        original_order = self._order.argsort(1)[:, :, None]
        values = ((integers + remainders) * steps).take_along_dim(original_order, 1).float()

        weight = start.weight.flatten(1).clone()
        weight[channels[:, None, :], weight_columns[:, :, None]] = values[:, : weight_columns.shape[1]]
        all_steps = start.steps.clone()
        all_steps[channels] = steps[:, 0].to(all_steps.dtype)
        bias = None if start.bias is None else start.bias.clone()
        if bias is not None and self._grid.holds_bias:
            bias[channels] = values[:, -1]
        elif bias is not None:
            rounded = (integers * steps).take_along_dim(original_order, 1)
            bias[channels] = (self._mean_wanted - self._mean_patch @ rounded)[:, 0].float()
        return Parameters(weight.reshape(start.weight.shape), bias, all_steps)
