"""Lays out a layer's weights in the order in which kernels/convolution.h reads them.

The kernel's basic instruction multiplies four input bytes by four weights, and adds the products to a 32-bit sum. It
does that in every *lane* of a vector at once, and each lane serves one output channel.

- A *tap* is one such group of four input bytes, given by its distance from the first byte of the window.
- A *block* is the output channels that the kernel computes together: a few vectors' worth.

The weights are stored by block, then by tap, then by lane, with four to a lane.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bittrue.files.values import HIGHEST, LOWEST, Array
from bittrue.simulator.engines.native.paths import Path
from bittrue.simulator.engines.native.views import rounded_up

_WEIGHTS_AT_ONCE = 2**16  # blocks are packed together up to this size, which is quicker than one by one


class Blocks(NamedTuple):
    """Several blocks of the same width."""

    channels: Array  # (blocks, lanes): each lane's output channel. The last vector may count past the layer's channels
    ends: Array  # (blocks,): where each block's part of `taps` and `weights` ends
    taps: Array  # (taps,): those of the first block, then those of the second, and so on
    weights: Array  # (taps, lanes, 4)


def _channels_of_blocks(outputs: int, path: Path, channels_at_once: int) -> Iterator[Array]:
    """Divide the output channels into the fewest blocks, whose widths differ by one vector at most.

    Each array has the shape (blocks, lanes), and no more than `channels_at_once` channels unless one block has.
    """
    vector_count = rounded_up(outputs, path.lanes) // path.lanes
    block_count = rounded_up(vector_count, path.vectors) // path.vectors
    narrow_vectors, wide_block_count = divmod(vector_count, block_count)
    narrow_width = narrow_vectors * path.lanes
    wide_width = narrow_width + path.lanes
    all_channels = np.arange(vector_count * path.lanes)
    in_wide_blocks, in_narrow_blocks = np.split(all_channels, [wide_block_count * wide_width])
    for channels, width in ((in_wide_blocks, wide_width), (in_narrow_blocks, narrow_width)):
        step = max(channels_at_once // width, 1) * width
        for start in range(0, len(channels), step):
            yield channels[start : start + step].reshape(-1, width)


def _taps_covering(window: Array, input_channels: Array) -> tuple[Array, Array]:
    """The taps that cover these channels of each pixel in the window, and each byte's index among the taps' bytes.

    Every stretch of adjacent bytes is cut into fours. The last tap of a stretch may reach past it, into zero weights.
    """
    positions = np.add.outer(window, input_channels).ravel()
    index = np.arange(len(positions))
    starts_stretch = np.diff(positions, prepend=positions[0] - 2) != 1
    index_in_stretch = index - np.maximum.accumulate(np.where(starts_stretch, index, 0))
    starts_tap = index_in_stretch % 4 == 0
    tap_of_byte = starts_tap.cumsum() - 1
    return positions[starts_tap], 4 * tap_of_byte + index_in_stretch % 4


def _across_groups(weight: Array, group_of_row: Array) -> tuple[Array, Array]:
    """For a block that spans several groups: its weights over the input channels of them all, and those channels.

    An output channel gets zero weights for the other groups' inputs.
    """
    inputs_per_group = weight.shape[2]
    groups = np.arange(group_of_row[0], group_of_row[-1] + 1)
    is_own_group = group_of_row[:, None] == groups
    widened = weight[:, :, None, :] * is_own_group[:, None, :, None]
    input_channels = groups[0] * inputs_per_group + np.arange(len(groups) * inputs_per_group)
    return widened, input_channels


def _without_zero_taps(channels: Array, taps: Array, rows: Array) -> Blocks:
    """`rows` has four weights for each channel and tap. A block skips the taps at which all its weights are zero."""
    block_count, lanes = channels.shape
    words = rows.view(np.int32).reshape(block_count, lanes, len(taps))  # a word is the four weights of a lane
    is_used: Array = np.bitwise_or.reduce(words, axis=1) != 0
    is_used[:, 0] |= ~is_used.any(axis=1)  # the kernel needs at least one tap
    used_words = np.ascontiguousarray(words.swapaxes(1, 2)[is_used])
    _, used_taps = is_used.nonzero()
    weights = used_words.view(np.int8).reshape(-1, lanes, 4)
    return Blocks(channels, ends=is_used.sum(axis=1).cumsum(), taps=taps[used_taps], weights=weights)


def in_bytes(weight: Array, window: Array) -> tuple[Array, Array]:
    """The same sums with int8 weights: the window is repeated, for what each weight has left over past int8.

    Both are as `dense` takes them. Little is left over as a rule, and the taps that get only zeros are skipped.
    """
    if weight.dtype == np.int8:
        return weight, window
    parts: list[Array] = []
    while not parts or weight.any():
        parts.append(weight.clip(LOWEST, HIGHEST).astype(np.int8))
        weight = weight - parts[-1]
    return np.concatenate(parts, axis=1), np.tile(window, len(parts))


def dense(weight: Array, groups: int, window: Array, path: Path) -> Iterator[Blocks]:
    """Pack a convolution in which all the lanes of a tap get the same four input bytes.

    `weight` has the shape (outputs, pixels of the window, inputs of a group). `window` has the pixels' positions.
    """
    outputs, _, inputs = weight.shape
    taps, byte_indices = _taps_covering(window, np.arange(inputs))
    channels_at_once = _WEIGHTS_AT_ONCE // weight[0].size if groups == 1 else 1
    for channels in _channels_of_blocks(outputs, path, channels_at_once):
        first = channels[0, 0]
        own_weight = weight[first : first + channels.size]
        real_channels = len(own_weight)
        if groups > 1:
            group_of_row = channels[0, :real_channels] // (outputs // groups)
            own_weight, input_channels = _across_groups(own_weight, group_of_row)
            taps, byte_indices = _taps_covering(window, input_channels)
        rows = np.zeros((channels.size, 4 * len(taps)), np.int8)
        has_no_gaps = len(byte_indices) == rows.shape[1]
        columns = slice(None) if has_no_gaps else byte_indices  # a slice is much quicker
        rows[:real_channels, columns] = own_weight.reshape(real_channels, -1)
        yield _without_zero_taps(channels, taps, rows)


def widened(weight: Array, groups: int, window: Array, path: Path) -> Iterator[Blocks]:
    """Like `dense`, for inputs and weights of 16 bits. A tap's four bytes are then two values, and so are a lane's."""
    return dense(np.ascontiguousarray(weight, np.int16).view(np.int8), groups, window, path)


def depthwise(weight: Array, window: Array, path: Path) -> Iterator[Blocks]:
    """Pack a depthwise convolution. `weight` has the shape (channels, pixels of the window).

    The kernel loads a vector's worth of channels, and repeats those bytes four times to fill the lanes. Each lane then
    holds four neighbouring channels. It has a weight for one of them, and zeros for the other three.
    """
    for lane_numbers in _channels_of_blocks(len(weight), path, _WEIGHTS_AT_ONCE // (4 * len(window))):
        block_count, lanes = lane_numbers.shape
        lane = np.arange(lanes)
        lane_in_vector = lane % path.lanes
        own_byte, own_word = np.divmod(lane_in_vector, path.lanes // 4)
        channels = lane_numbers - lane_in_vector + 4 * own_word + own_byte
        rows = np.zeros((block_count, lanes, len(window), 4), np.int8)
        rows[:, lane, :, own_byte] = weight.take(channels.T, axis=0, mode="clip")
        yield _without_zero_taps(channels, window, rows)


def depthwise_in_pairs(weight: Array, window: Array, path: Path) -> Iterator[Blocks]:
    """Pack a depthwise convolution for kernels/depthwise_pairs.h. It needs a whole vector of channels, or more.

    A row of `taps` is two pixels of the window, and a lane has its channel's weights for both, in 16 bits. An odd last
    pixel is paired with a weight of zero. The last block steps back, and computes some channels again.
    """
    channel_count, pixel_count = weight.shape
    odd_pixels = pixel_count % 2
    pairs_of_taps = np.pad(window, (0, odd_pixels), mode="edge").reshape(-1, 2)
    pairs_of_weights = np.pad(weight.astype(np.int16), ((0, 0), (0, odd_pixels))).reshape(channel_count, -1, 2)

    # The kernel interleaves each 16 bytes by themselves, so that each of its four vectors gets four of those channels.
    lane_order = np.arange(path.vector_bytes).reshape(-1, 4, 4).swapaxes(0, 1).ravel()
    first_channels = np.arange(0, channel_count, path.vector_bytes).clip(max=channel_count - path.vector_bytes)
    channels = np.add.outer(first_channels, lane_order)

    weights = np.ascontiguousarray(pairs_of_weights[channels].swapaxes(1, 2))
    yield Blocks(
        channels,
        ends=len(pairs_of_taps) * np.arange(1, len(channels) + 1),
        taps=np.tile(pairs_of_taps, (len(channels), 1)),
        weights=weights.view(np.int8).reshape(-1, path.vector_bytes, 4),
    )


def depthwise_widened(weight: Array, window: Array, path: Path) -> Iterator[Blocks]:
    """Like `depthwise`, for inputs and weights of 16 bits. A lane has its own channel's weight, and then a zero."""
    for channels in _channels_of_blocks(len(weight), path, _WEIGHTS_AT_ONCE // (4 * len(window))):
        rows = np.zeros((*channels.shape, len(window), 2), np.int16)
        rows[..., 0] = weight.take(channels, axis=0, mode="clip")
        yield _without_zero_taps(channels, window, rows.view(np.int8))
