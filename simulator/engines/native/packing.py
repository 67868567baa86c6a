"""Weights in the order that a tile reads them: by block of channels, by tap, by lane, and four to a lane."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bittrue.files.values import Array
from bittrue.simulator.engines.native.paths import Path

_HALF = np.iinfo(np.int16)
_AT_ONCE = 2**16  # weights that are packed together


class Blocks(NamedTuple):
    """Some blocks of one width."""

    channels: Array  # (blocks, lanes): the one that each lane serves. The last vector may have some past the layer's
    ends: Array  # of each block's taps
    taps: Array  # of one block after another
    weights: Array  # (taps, lanes, 4)


class Runs(NamedTuple):
    """Of taps whose products are summed in 16 bits. A block may have none."""

    ends: Array  # of each block's runs
    lengths: Array
    starts: Array  # (runs, lanes, 2): what each half holds ahead of its products
    excess: Array  # (blocks, lanes): what those add to each sum


def _channels(outputs: int, path: Path, lanes_at_once: int) -> Iterator[Array]:
    """Of as few blocks as the widest tile allows, with widths that are about equal."""
    vectors = -(-outputs // path.lanes)
    count = -(-vectors // path.vectors)
    narrow, wider = divmod(vectors, count)
    lanes, edge = np.arange(vectors * path.lanes), wider * (narrow + 1) * path.lanes
    for part, width in ((lanes[:edge], (narrow + 1) * path.lanes), (lanes[edge:], narrow * path.lanes)):
        step = max(lanes_at_once // width, 1) * width
        yield from (part[at : at + step].reshape(-1, width) for at in range(0, len(part), step))


def _in_fours(places: Array) -> tuple[Array, Array]:
    """The taps of four bytes that cover these places, and the slot among those of each place."""
    index = np.arange(len(places))
    within = index - np.maximum.accumulate(index * (np.diff(places, prepend=places[0] - 2) != 1))
    begins = within % 4 == 0
    return places[begins], (begins.cumsum() - 1) * 4 + within % 4


def _bounds(weights: Array, low: int, high: int) -> tuple[Array, Array]:
    """The least and the most that each pair of products with bytes of low..high can come to, as (taps, pairs)."""
    first, second = (weights.reshape(len(weights), -1)[:, at::2].astype(np.int32) for at in (0, 1))
    total = first + second
    swing = (np.maximum(first, 0) + np.maximum(second, 0)) * (high - low)
    return total * high - swing, total * low + swing


def _halved(blocks: Blocks, which: Array) -> Blocks:
    """These taps are taken twice, with half the weights. Two of 64 times 255 fit 16 bits."""
    copies, halves = which + 1, blocks.weights[which] >> 1
    weights, ends = blocks.weights.repeat(copies, 0), copies.cumsum()
    weights[ends[which] - 2] -= halves
    weights[ends[which] - 1] = halves
    return Blocks(blocks.channels, ends[blocks.ends - 1], blocks.taps.repeat(copies), weights)


def no_runs(blocks: Blocks) -> Runs:
    return Runs(0 * blocks.ends, np.zeros(0), np.zeros((0, blocks.channels.shape[1], 2)), 0 * blocks.channels)


def _runs(blocks: Blocks, least: Array, most: Array, shortest: int) -> Runs:
    """The fewest in which no half has more values to take than 16 bits tell apart."""
    spans, room, (count, pairs) = (most - least).T.ravel(), _HALF.max - _HALF.min, least.shape
    if 2 * shortest * spans.mean() > room:  # the fullest of a run's halves has about twice the mean
        return no_runs(blocks)
    totals = spans.cumsum(dtype=np.int64)
    limits = totals.searchsorted(totals - spans + room, "right").reshape(pairs, count)
    furthest = (limits - np.arange(0, len(spans), count)[:, None]).min(0).tolist()
    runs: list[tuple[int, int]] = []
    ends, at = [], 0
    for end in blocks.ends.tolist():
        own, taps = [], end - at
        while at < end:
            own.append((at, at := min(furthest[at], end)))
        runs += own if taps >= shortest * len(own) else []
        ends.append(len(runs))
    first, last = np.array(runs, np.int64).reshape(-1, 2).T
    lowest = _from_zero(least)
    starts = (_HALF.min - lowest[last] + lowest[first]).reshape(-1, pairs // 2, 2)
    excess = np.diff(_from_zero(starts[..., 0] + starts[..., 1])[[0, *ends]], axis=0)
    return Runs(np.array(ends), last - first, starts, excess)


def _from_zero(rows: Array) -> Array:
    """The sums of the first 0, 1, 2, ... rows."""
    totals = np.zeros((len(rows) + 1, rows.shape[1]), np.int64)
    totals[1:] = rows
    return totals.cumsum(0, out=totals)


def in_pairs(blocks: Blocks, low: int, high: int, path: Path) -> tuple[Blocks, Runs]:
    """For a path that adds pairs of products in 16 bits, with bytes of low..high."""
    least, most = _bounds(blocks.weights, low, high)
    if least.min() < _HALF.min or most.max() > _HALF.max:
        blocks = _halved(blocks, (least.min(1) < _HALF.min) | (most.max(1) > _HALF.max))
        least, most = _bounds(blocks.weights, low, high)
    return blocks, _runs(blocks, least, most, path.shortest_run)


def dense(weight: Array, groups: int, window: Array, path: Path) -> Iterator[Blocks]:
    """`weight` is (outputs, places of the window, a group's inputs)."""
    outputs, _, inputs = weight.shape
    every = _in_fours(np.add.outer(window, np.arange(inputs)).ravel())
    for channels in _channels(outputs, path, _AT_ONCE // weight[0].size if groups == 1 else 1):
        own, (taps, slots) = weight[channels[0, 0] :][: channels.size], every
        if groups > 1:  # the inputs of the block's groups, with zeros where a channel has no part in them
            group = channels[0, : len(own)] // (outputs // groups)
            present = np.arange(group[0], group[-1] + 1)
            own = own[:, :, None] * (group[:, None] == present)[:, None, :, None]
            taps, slots = _in_fours(np.add.outer(window, group[0] * inputs + np.arange(len(present) * inputs)).ravel())
        rows = np.zeros((channels.size, 4 * len(taps)), np.int8)
        rows[: len(own), slice(None) if len(slots) == rows.shape[1] else slots] = own.reshape(len(own), -1)
        fours = rows.view(np.int32).reshape(*channels.shape, -1)
        used: Array = np.bitwise_or.reduce(fours, 1) != 0
        used[:, 0] |= ~used.any(1)
        weights = np.ascontiguousarray(fours.swapaxes(1, 2)[used]).view(np.int8).reshape(-1, channels.shape[1], 4)
        yield Blocks(channels, used.sum(1).cumsum(), taps[used.nonzero()[1]], weights)


def depthwise(weight: Array, window: Array, path: Path) -> Iterator[Blocks]:
    """`weight` is (channels, places of the window)."""
    for lanes in _channels(len(weight), path, _AT_ONCE // (4 * len(window))):
        count, lane = len(lanes), np.arange(lanes.shape[1])
        byte, four = np.divmod(lane % path.lanes, path.lanes // 4)
        channels = lanes - lane % path.lanes + 4 * four + byte
        weights = np.zeros((count * len(window), len(lane), 4), np.int8)
        weights[:, lane, byte] = weight.take(channels, 0, mode="clip").swapaxes(1, 2).reshape(-1, len(lane))
        yield Blocks(channels, len(window) * np.arange(1, count + 1), np.tile(window, count), weights)
