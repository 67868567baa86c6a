"""Weights in the order that a tile reads them: by block of channels, by tap, by lane, and four to a lane."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bittrue.files.values import Array
from bittrue.simulator.engines.native.paths import Path
from bittrue.simulator.engines.native.views import rounded_up

_MOST_IN_A_HALF = 2**15 - 1
_SHORTEST_RUN = 3  # in taps


class Block(NamedTuple):
    first: int  # channel
    channels: Array  # that each lane serves. The last vector may have some past the layer's
    taps: Array
    weights: Array  # (taps, lanes, 4)
    run_lengths: Sequence[int] = ()


def _spans(outputs: int, path: Path) -> Iterator[range]:
    """As few blocks as the widest tile allows, of widths that are about equal."""
    vectors = -(-outputs // path.lanes)
    count = -(-vectors // path.vectors)
    ends = [-(-vectors * index // count) * path.lanes for index in range(count + 1)]
    return map(range, ends, ends[1:])


def _in_fours(places: Array) -> tuple[Array, Array]:
    """The taps of four bytes that cover these places, and the slot among those of each place."""
    index = np.arange(len(places))
    within = index - np.maximum.accumulate(index * (np.diff(places, prepend=places[0] - 2) != 1))
    begins = within % 4 == 0
    return places[begins], (begins.cumsum() - 1) * 4 + within % 4


def _reach(weights: Array, low: int, high: int) -> Array:
    """For each tap, how far each pair of its products with bytes of low..high can go, upward and then downward."""
    first, second = (weights.reshape(len(weights), -1)[:, at::2].astype(np.int32) for at in (0, 1))
    total = first + second
    swing = (np.maximum(first, 0) + np.maximum(second, 0)) * (high - low)
    return np.hstack([swing + total * low, swing - total * high])


def _without_overflow(block: Block, reach: Array) -> Block:
    """A tap whose pairs can leave 16 bits is taken twice, with half the weights. Two of 64 times 255 fit."""
    split, weights = reach.max(1) > _MOST_IN_A_HALF, block.weights.copy()
    halves = weights[split] >> 1
    weights[split] -= halves
    return block._replace(
        taps=np.concatenate([block.taps, block.taps[split]]), weights=np.concatenate([weights, halves])
    )


def _run_lengths(reach: Array) -> list[int]:
    """Of runs of taps that 16 bits hold, found by halving those that do not fit. None, if too short to pay."""
    usual = int(0.8 * _MOST_IN_A_HALF * len(reach) / max(reach.sum(0).max(), 1))
    if usual < _SHORTEST_RUN:
        return []
    ends = np.append(np.arange(0, len(reach), usual), len(reach))
    totals = np.vstack([0 * reach[:1], reach]).cumsum(0, dtype=np.int64)
    while len(over := np.flatnonzero((totals[ends[1:]] - totals[ends[:-1]]).max(1) > _MOST_IN_A_HALF)):
        ends = np.sort(np.append(ends, (ends[over] + ends[over + 1]) // 2))
    return np.diff(ends).tolist() if len(reach) >= _SHORTEST_RUN * (len(ends) - 1) else []


def in_pairs(block: Block, low: int, high: int) -> Block:
    """For a path that adds pairs of products in 16 bits, with bytes of low..high."""
    reach = _reach(block.weights, min(low, 0), max(high, 0))  # with 0, no part of a run goes further than the whole
    if reach.max() > _MOST_IN_A_HALF:
        return _without_overflow(block, reach)
    return block._replace(run_lengths=_run_lengths(reach))


def dense(weight: Array, groups: int, window: Array, path: Path) -> Iterator[Block]:
    """`weight` is (outputs, places of the window, a group's inputs)."""
    outputs, _, inputs = weight.shape
    every = _in_fours(np.add.outer(window, np.arange(inputs)).ravel())
    for span in _spans(outputs, path):
        own, (taps, slots) = weight[span.start : span.stop], every
        if groups > 1:  # the inputs of the block's groups, with zeros where a channel has no part in them
            group = np.arange(span.start, span.start + len(own)) // (outputs // groups)
            present = np.arange(group[0], group[-1] + 1)
            own = own[:, :, None] * (group[:, None] == present)[:, None, :, None]
            taps, slots = _in_fours(np.add.outer(window, group[0] * inputs + np.arange(len(present) * inputs)).ravel())
        rows = np.zeros((len(span), 4 * len(taps)), np.int8)
        rows[: len(own), slice(None) if len(slots) == rows.shape[1] else slots] = own.reshape(len(own), -1)
        fours = np.ascontiguousarray(rows.view(np.int32).T)
        used = np.count_nonzero(fours, 1) > 0
        used[0] |= not used.any()
        taps, weights = taps[used], fours[used].view(np.int8).reshape(-1, len(span), 4)
        yield Block(span.start, np.arange(span.start, span.stop), taps, weights)


def depthwise(weight: Array, window: Array, path: Path) -> Iterator[Block]:
    """`weight` is (channels, places of the window)."""
    lane = np.arange(rounded_up(len(weight), path.lanes))
    byte, four = np.divmod(lane % path.lanes, path.lanes // 4)
    channels = lane - lane % path.lanes + 4 * four + byte
    weights = np.zeros((len(window), len(lane), 4), np.int8)
    weights[:, lane, byte] = weight.take(channels, 0, mode="clip").T
    for span in _spans(len(weight), path):
        yield Block(span.start, channels[span.start : span.stop], window, weights[:, span.start : span.stop])
