"""Weights in the order that a tile reads them: by block of channels, by tap, by lane, and four to a lane."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bittrue.files.values import Array
from bittrue.simulator.engines.native.paths import Path
from bittrue.simulator.engines.native.views import rounded_up

_PAIR = 2**15


class Block(NamedTuple):
    first: int  # channel
    channels: Array  # that each lane serves. The last vector may have some past the layer's
    taps: Array
    weights: Array  # (taps, lanes, 4)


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


def _overflows(weights: Array, low: int, high: int) -> Array:
    """For each tap, whether a pair of its products with bytes of low..high can leave 16 bits."""
    if max(-low, high) < 128:
        return np.zeros(len(weights), bool)
    above, below = (bound(weights, 0).astype(np.int32) for bound in (np.maximum, np.minimum))
    above, below = (x[..., ::2] + x[..., 1::2] for x in (above, below))
    return np.any((above * high + below * low >= _PAIR) | (above * low + below * high < -_PAIR), (1, 2))


def _without_overflow(taps: Array, weights: Array, low: int, high: int) -> tuple[Array, Array]:
    """Such a tap is taken twice, with half the weights. Two of 64 times 255 fit."""
    split = _overflows(weights, low, high)
    halves = weights[split] >> 1
    weights[split] -= halves
    return np.concatenate([taps, taps[split]]), np.concatenate([weights, halves])


def dense(weight: Array, groups: int, window: Array, path: Path, stored: tuple[int, int]) -> Iterator[Block]:
    """`weight` is (outputs, places of the window, a group's inputs), and `stored` the range of the bytes."""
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
        if path.adds_pairs:
            taps, weights = _without_overflow(taps, weights, *(end - path.centre for end in stored))
        yield Block(span.start, np.arange(span.start, span.stop), taps, weights)


def depthwise(weight: Array, window: Array, path: Path) -> Iterator[Block]:
    """`weight` is (channels, places of the window). One weight to a lane cannot overflow."""
    lane = np.arange(rounded_up(len(weight), path.lanes))
    byte, four = np.divmod(lane % path.lanes, path.lanes // 4)
    channels = lane - lane % path.lanes + 4 * four + byte
    weights = np.zeros((len(window), len(lane), 4), np.int8)
    weights[:, lane, byte] = weight.take(channels, 0, mode="clip").T
    for span in _spans(len(weight), path):
        yield Block(span.start, channels[span.start : span.stop], window, weights[:, span.start : span.stop])
