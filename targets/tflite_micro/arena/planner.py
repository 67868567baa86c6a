"""How tflite-micro lays out the buffers that share the head of its arena.

Buffers whose lifetimes do not meet may have the same bytes. The planner is greedy: it takes the buffers from the
largest to the smallest, and puts each at the lowest offset that is free for all of its lifetime. So the head can be
well above the most bytes that are alive at once.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bittrue.files.values import Array

ALIGNMENT = 16  # of every buffer


def round_up(size: int, multiple: int = ALIGNMENT) -> int:
    return -(-size // multiple) * multiple


@dataclass(frozen=True)
class Buffer:
    """A computed tensor, or a kernel's scratch buffer. It is alive from its first step to its last, both included."""

    size: int
    first_step: int
    last_step: int
    offset: int | None = None  # if the file's offline memory plan fixes it


def _lowest_free_offset(size: int, starts: Array, ends: Array) -> int:
    """`starts` and `ends` are those of the buffers that are in the way."""
    offset = 0
    for start, end in sorted(zip(starts.tolist(), ends.tolist())):
        if start - offset >= size:
            break
        offset = max(offset, end)
    return offset


def head_bytes(buffers: Sequence[Buffer]) -> int:
    """The size of the block that the planner makes of these buffers."""
    fixed = [buffer for buffer in buffers if buffer.offset is not None]
    movable = [buffer for buffer in reversed(buffers) if buffer.offset is None]  # of equal sizes, the last goes first
    movable.sort(key=lambda buffer: round_up(buffer.size), reverse=True)
    in_order = fixed + movable

    first_steps = np.array([buffer.first_step for buffer in in_order])
    last_steps = np.array([buffer.last_step for buffer in in_order])
    starts = np.zeros(len(in_order), np.int64)
    ends = np.zeros(len(in_order), np.int64)
    for index, buffer in enumerate(in_order):
        size = round_up(buffer.size)
        offset = buffer.offset
        if offset is None:
            is_alive = (first_steps[:index] <= buffer.last_step) & (last_steps[:index] >= buffer.first_step)
            offset = _lowest_free_offset(size, starts[:index][is_alive], ends[:index][is_alive])
        starts[index] = offset
        ends[index] = offset + size
    return int(ends.max(initial=0))
