"""Exact restatements of an operation, for back ends that lack it or run it slowly."""

from dataclasses import replace

import numpy as np

from bittrue.files.values import HIGHEST, LOWEST, Array
from bittrue.graph import ops
from bittrue.graph.ops import FLOAT32_EXACT


def as_phases(op: ops.ConvTranspose, *, phases_first: bool) -> ops.Conv:
    """A transposed convolution as a plain one with four times the channels, for a pixel shuffle to interleave.

    Output pixel (2y + r, 2x + s) is phase (r, s) at (y, x). The channels are ordered (r, s, channel) with
    `phases_first`, which needs a single group, and (channel, r, s) without.
    """
    row_taps, row_padding = _phase_taps(op.kernel[0], op.padding[0])
    column_taps, column_padding = _phase_taps(op.kernel[1], op.padding[1])
    padded = np.pad(op.weight, ((0, 0), (0, 0), (0, 1), (0, 1)))  # so that tap -1 reads a zero
    weight = padded[:, :, row_taps[:, None, :, None], column_taps[None, :, None, :]]  # (out, in, r, s, row, column)
    weight = weight.transpose((2, 3, 0, 1, 4, 5) if phases_first else (0, 2, 3, 1, 4, 5))
    channels = np.arange(len(op.weight))
    sources = np.tile(channels, 4) if phases_first else np.repeat(channels, 4)
    return ops.Conv(
        weight=weight.reshape(-1, *weight.shape[3:]),
        bias=op.offsets[sources],
        weight_bits=op.weight_bits,
        rescale=_for_channels(op.rescale, sources.tolist()),
        input_zero=op.input_zero,
        groups=op.groups,
        stride=(1, 1),
        padding=(row_padding, column_padding),
        dilation=(1, 1),
    )


def _for_channels(rescale: ops.Rescale | None, sources: list[int]) -> ops.Rescale | None:
    """The rescale for a layer whose output channels are these of the original's."""
    if rescale is None or len(rescale.multiplier.fractions) == 1:
        return rescale
    multiplier = rescale.multiplier
    fractions = tuple(multiplier.fractions[source] for source in sources)
    shifts = tuple(multiplier.shifts[source] for source in sources)
    return replace(rescale, multiplier=replace(multiplier, fractions=fractions, shifts=shifts))


def _phase_taps(kernel: int, padding: int) -> tuple[ops.Int64Array, tuple[int, int]]:
    """Along one axis: the kernel tap that each phase applies to each neighbour (or -1), and the padding."""
    growth = (kernel - 1) // 2 - padding  # half the output's size, less the input's
    first_neighbour = min(0, -((kernel - 1 - padding) // 2))
    last_neighbour = max((1 + padding) // 2, -growth)
    neighbours = np.arange(first_neighbour, last_neighbour + 1)
    taps = np.arange(2)[:, None] + padding - 2 * neighbours
    is_in_kernel = (taps >= 0) & (taps < kernel)
    return np.where(is_in_kernel, taps, -1), (-first_neighbour, last_neighbour + growth)


def float32_parts(op: ops.Weighted, magnitude: int = -LOWEST) -> list[slice]:
    """Split a group's input channels into runs whose products float32 sums exactly, for inputs up to `magnitude`."""
    channels = op.weight.shape[1]
    # For each output and input channel, the most that it can add to a sum.
    worst_case = np.abs(op.weight.astype(np.int64)).reshape(len(op.weight), channels, -1).sum(2) * magnitude
    parts = []
    start = 0
    while start < channels:
        running_totals = worst_case[:, start:].cumsum(1).max(0)
        count = int((running_totals <= FLOAT32_EXACT).sum())
        if not count:
            raise ValueError("one channel alone overflows float32")
        parts.append(slice(start, start + count))
        start += count
    return parts


def bitwise_table(op: ops.Elementwise) -> np.ndarray:
    """The result for bytes a and b, at index 256 * (a + 128) + (b + 128). Opset 17 has no bitwise operators."""
    values = np.arange(LOWEST, HIGHEST + 1, dtype=np.int8)
    return (values[:, None] ^ values if op.kind == "xor" else values[:, None] | values).ravel()


def strided_runs(sources: Array) -> list[tuple[int, int]] | None:
    """The length and stride of each nested loop, outermost first, that visit these positions in order from 0.

    None if no nested loops do. The innermost loop is found first, and then taken out of the positions.
    """
    runs: list[tuple[int, int]] = []
    while len(sources) > 1:
        stride = int(sources[1])
        breaks = np.flatnonzero(np.diff(sources) != stride)
        length = int(breaks[0]) + 1 if len(breaks) else len(sources)
        if length < 2 or len(sources) % length or (np.diff(sources.reshape(-1, length)) != stride).any():
            return None
        runs.insert(0, (length, stride))
        sources = sources[::length]
    return runs
