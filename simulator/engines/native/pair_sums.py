"""Keeps packed weights exact on the instruction sets that add products in pairs, in 16 bits, such as AVX2.

There, the four products of a lane first become two 16-bit *pair sums*. The weights and the range of the input bound
each of those, which allows two things:

- Where a pair sum could overflow, the tap is split into two, each with half the weights.
- Where the pair sums of several taps together cannot span more than 65,536 values, the kernel adds them up in 16 bits,
  and widens only the total. Such a stretch of taps is a *run*. It starts from a value that brings its total within
  int16, and the bias takes that value out again.
"""

from typing import NamedTuple

import numpy as np

from bittrue.files.values import Array
from bittrue.simulator.engines.native.packing import Blocks
from bittrue.simulator.engines.native.paths import Path

_INT16 = np.iinfo(np.int16)


class Runs(NamedTuple):
    """The runs of several blocks. They cover either all of a block's taps or none."""

    ends: Array  # (blocks,): where each block's part of `lengths` and `starts` ends
    lengths: Array  # (runs,): in taps
    starts: Array  # (runs, lanes, 2): the value from which each 16-bit sum starts
    excess: Array  # (blocks, lanes): what those values add to each lane's 32-bit sum


def no_runs(blocks: Blocks) -> Runs:
    lanes = blocks.channels.shape[1]
    return Runs(
        ends=np.zeros_like(blocks.ends),
        lengths=np.zeros(0),
        starts=np.zeros((0, lanes, 2)),
        excess=np.zeros_like(blocks.channels),
    )


def _bounds(weights: Array, low: int, high: int) -> tuple[Array, Array]:
    """The least and the most that each pair sum can be, for bytes in low..high. Both have the shape (taps, pairs)."""
    by_tap = weights.reshape(len(weights), -1)
    first = by_tap[:, 0::2].astype(np.int32)
    second = by_tap[:, 1::2].astype(np.int32)
    total = first + second
    positive_swing = (np.maximum(first, 0) + np.maximum(second, 0)) * (high - low)
    return total * high - positive_swing, total * low + positive_swing


def _split_taps(blocks: Blocks, is_split: Array) -> Blocks:
    """Take these taps twice, each time with half the weights. That is always safe, as 2 * 64 * 255 fits int16."""
    copies = is_split + 1
    halves = blocks.weights[is_split] >> 1
    weights = blocks.weights.repeat(copies, axis=0)
    new_ends = copies.cumsum()
    second_copies = new_ends[is_split] - 1
    weights[second_copies - 1] -= halves
    weights[second_copies] = halves
    return Blocks(blocks.channels, new_ends[blocks.ends - 1], blocks.taps.repeat(copies), weights)


def _prefix_sums(rows: Array) -> Array:
    """The sums of the first 0, 1, 2, ... rows."""
    totals = np.zeros((len(rows) + 1, rows.shape[1]), np.int64)
    totals[1:] = rows
    return totals.cumsum(axis=0, out=totals)


def _furthest_ends(spans: Array, room: int) -> list[int]:
    """For a run that begins at each tap: where it must end, so that no pair's spans add up to more than `room`."""
    tap_count, pair_count = spans.shape
    by_pair = spans.T.ravel()  # one pair's taps after another's, so that a single search serves them all
    totals = by_pair.cumsum(dtype=np.int64)
    ends = totals.searchsorted(totals - by_pair + room, side="right").reshape(pair_count, tap_count)
    pair_starts = np.arange(pair_count)[:, None] * tap_count
    return (ends - pair_starts).min(axis=0).tolist()


def _longest_runs(blocks: Blocks, least: Array, most: Array, shortest_mean: int) -> Runs:
    """Cut each block's taps into the fewest runs. A block whose runs would be too short to pay off gets none."""
    spans = most - least
    room = _INT16.max - _INT16.min
    if 2 * shortest_mean * spans.mean() > room:  # the widest pair of a run spans about twice the mean
        return no_runs(blocks)

    furthest_ends = _furthest_ends(spans, room)
    runs: list[tuple[int, int]] = []  # the first tap of each, and the one after its last
    ends = []
    tap = 0
    for block_end in blocks.ends.tolist():
        tap_count = block_end - tap
        runs_of_block = []
        while tap < block_end:
            run_end = min(furthest_ends[tap], block_end)
            runs_of_block.append((tap, run_end))
            tap = run_end
        if tap_count >= shortest_mean * len(runs_of_block):
            runs += runs_of_block
        ends.append(len(runs))

    first_taps, end_taps = np.array(runs, np.int64).reshape(-1, 2).T
    least_so_far = _prefix_sums(least)
    least_of_run = least_so_far[end_taps] - least_so_far[first_taps]
    lanes = blocks.channels.shape[1]
    starts = (_INT16.min - least_of_run).reshape(-1, lanes, 2)
    excess_so_far = _prefix_sums(starts[..., 0] + starts[..., 1])
    excess = np.diff(excess_so_far[[0, *ends]], axis=0)
    return Runs(np.array(ends), end_taps - first_taps, starts, excess)


def made_safe(blocks: Blocks, low: int, high: int, path: Path) -> tuple[Blocks, Runs]:
    """The blocks with no pair sum that can overflow, and their runs. The multiplied bytes lie in low..high."""
    least, most = _bounds(blocks.weights, low, high)
    if least.min() < _INT16.min or most.max() > _INT16.max:
        can_overflow = (least.min(axis=1) < _INT16.min) | (most.max(axis=1) > _INT16.max)
        blocks = _split_taps(blocks, can_overflow)
        least, most = _bounds(blocks.weights, low, high)
    return blocks, _longest_runs(blocks, least, most, path.shortest_run)
