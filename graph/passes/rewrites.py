"""Exact restatements of an operation, for back ends that lack it or run it slowly."""

import numpy as np

from bittrue.files.values import HIGHEST, LOWEST, Array
from bittrue.graph import ops
from bittrue.graph.ops import FLOAT32_EXACT


def as_phases(op: ops.ConvTranspose, *, phases_first: bool) -> ops.Conv:
    """A transposed convolution as a plain one with four times the channels, for a pixel shuffle to interleave.

    Output pixel (2y + r, 2x + s) is phase (r, s) at (y, x). The channels are ordered (r, s, channel) with
    `phases_first`, which needs a single group, and (channel, r, s) without.
    """
    (row_taps, row_padding), (column_taps, column_padding) = map(_phase_taps, op.kernel, op.padding)
    padded = np.pad(op.weight, ((0, 0), (0, 0), (0, 1), (0, 1)))  # tap -1 reads a zero
    weight = padded[:, :, row_taps[:, None, :, None], column_taps[None, :, None, :]]
    weight = weight.transpose((2, 3, 0, 1, 4, 5) if phases_first else (0, 2, 3, 1, 4, 5))
    return ops.Conv(
        weight=weight.reshape(-1, *weight.shape[3:]),
        bias=np.tile(op.offsets, 4) if phases_first else np.repeat(op.offsets, 4),
        weight_bits=op.weight_bits,
        requantize=op.requantize,
        groups=op.groups,
        stride=(1, 1),
        padding=(row_padding, column_padding),
        dilation=(1, 1),
    )


def _phase_taps(kernel: int, padding: int) -> tuple[ops.Int64Array, tuple[int, int]]:
    """Along one axis: the kernel tap that each phase applies to each neighbour (or -1), and the padding."""
    growth = (kernel - 1) // 2 - padding  # half the output's size, less the input's
    first = min(0, -((kernel - 1 - padding) // 2))
    last = max((1 + padding) // 2, -growth)
    taps = np.arange(2)[:, None] + padding - 2 * np.arange(first, last + 1)
    return np.where((taps >= 0) & (taps < kernel), taps, -1), (-first, last + growth)


def float32_parts(op: ops.Weighted, magnitude: int = -LOWEST) -> list[slice]:
    """Runs of a group's input channels whose products float32 sums exactly."""
    channels = op.weight.shape[1]
    loads = np.abs(op.weight.astype(np.int64)).reshape(len(op.weight), channels, -1).sum(2) * magnitude
    parts, start = [], 0
    while start < channels:
        fitting = int((loads[:, start:].cumsum(1).max(0) <= FLOAT32_EXACT).sum())
        if not fitting:
            raise ValueError("one channel alone overflows float32")
        parts.append(slice(start, start + fitting))
        start += fitting
    return parts


def bitwise_table(op: ops.Eltwise) -> np.ndarray:
    """The result for bytes a and b, at index 256 * (a + 128) + (b + 128). Opset 17 has no bitwise operators."""
    values = np.arange(LOWEST, HIGHEST + 1, dtype=np.int8)
    return (values[:, None] ^ values if op.kind == "xor" else values[:, None] | values).ravel()


def strided_runs(sources: Array) -> list[tuple[int, int]] | None:
    """The lengths and strides, outermost first, of the nested loops that visit these positions, if there are any."""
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
