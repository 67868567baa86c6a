"""A program for the C kernels: a table of steps, their constants, and a plan of the arena that holds the tensors.

A *step* runs one kernel on a number of *items*, which are mostly pixels. For each operand, a table among the constants
says where each item lies. kernels/step.h lists the fields of a step. A program takes a *group* of inputs through each
step at once, so every buffer has room for that many.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from bittrue.files.values import Array, Shape
from bittrue.simulator.engines.native.paths import Path, kernels
from bittrue.simulator.engines.native.views import Buffer, View, rounded_up

_CACHE_LINE = 64  # bytes
_CYCLES_WORTH_THREADS = 30_000  # a batch that takes fewer is not divided among threads
_OPERANDS = ("source", "other", "target")  # the fields of a step that name a buffer


class NoKernelError(Exception):
    """The kernels do not compute this exactly, so the interpreter will."""


def _aligned_bytes(shape: Shape) -> Array:
    """Zeros that start at a cache line."""
    size = math.prod(shape)
    memory = np.zeros(size + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return memory[start : start + size].reshape(shape)


@dataclass(frozen=True)
class Program:
    """It holds positions and no addresses, so several threads may run it at once, each with an arena of its own."""

    path: str
    steps: Array  # a row for each step, and a column for each field
    constants: Array
    group: int
    arena_size: int
    cycles: int  # an estimate, for one input
    _spare_arenas: list[Array] = field(default_factory=list)  # of earlier calls, to save allocating them again

    def run(self, ports: Sequence[Array], batch: int, threads: int, in_order: bool = False) -> bool:
        """`ports` are the dense arrays that it reads and writes. Returns False if an input holds an invalid value.

        With `in_order`, each input goes through all steps before the next is read.
        """
        threads = min(threads, kernels.MOST_THREADS)
        # With several arenas, each thread takes whole inputs. With one, the threads share the items of each step.
        divides_batch = 2 * batch > threads and batch * self.cycles >= _CYCLES_WORTH_THREADS
        arena_count = min(threads, batch) if divides_batch and not in_order else 1
        try:
            arenas = self._spare_arenas.pop()  # asking first whether there is one would race with other threads
        except IndexError:
            arenas = None
        if arenas is None or len(arenas) < arena_count:
            arenas = _aligned_bytes((arena_count, self.arena_size))
        try:
            arrays = (self.steps, self.constants, arenas, *ports)
            return kernels.run(self.path, batch, 1 if in_order else self.group, threads, arena_count, arrays)
        finally:
            self._spare_arenas.append(arenas)


class _Allocation(NamedTuple):
    start: int
    end: int
    last_step: int  # that uses it


def _first_gap(size: int, allocations: Sequence[_Allocation]) -> int:
    position = 0
    for allocation in sorted(allocations):
        if position + size <= allocation.start:
            break
        position = allocation.end
    return position


class ProgramBuilder:
    def __init__(self, path: Path, group: int) -> None:
        self.path = path
        self._group = group
        self._steps: list[dict[str, Any]] = []
        self._constants: dict[int, Array] = {}  # their bytes, by position
        self._constants_size = 0
        self._item_tables: dict[object, int] = {}  # views with the same layout share one

    def constant(self, values: Any, dtype: Any) -> int:
        """Add an array to the constants, and return its position. Integers wrap to `dtype`, as the kernels' sums do."""
        position = self._constants_size
        content = np.asarray(values).astype(dtype, order="C", copy=False).reshape(-1).view(np.uint8)
        self._constants[position] = content
        self._constants_size += rounded_up(len(content) + 1, _CACHE_LINE)  # an empty array gets a position too
        return position

    def item_table(self, buffer: Buffer, positions: Array) -> int:
        """Add a table of where the items lie in the buffer, for each input of a group, and return its position."""
        if buffer.size * self._group >= 2**32:
            raise NoKernelError
        assert 0 <= positions.min() <= positions.max() < buffer.size  # the kernels check nothing
        input_starts = np.arange(self._group) * buffer.size
        return self.constant(np.add.outer(input_starts, positions), np.uint32)

    def _item_table_of(self, view: View) -> int:
        layout = (view.buffer.size, view.start, view.shape, view.strides)
        if layout not in self._item_tables:
            self._item_tables[layout] = self.item_table(view.buffer, view.positions())
        return self._item_tables[layout]

    def add(self, kernel: str, cycles_per_item: float, **fields: Any) -> None:
        """Add a step. An operand is either a view of the first byte of each item, or a bare buffer."""
        step = {"port": -1, **fields}
        for name in _OPERANDS:
            operand = fields.get(name)
            if isinstance(operand, View):
                step[name] = operand.buffer
                step[f"{name}_items"] = self._item_table_of(operand)
                step["items"] = math.prod(operand.shape)
        step["kernel"] = kernels.KERNELS.split().index(kernel)
        step["cycles"] = math.ceil(cycles_per_item * step["items"])
        self._steps.append(step)

    def _plan_arena(self) -> tuple[dict[Buffer, int], int]:
        """The position of each buffer, and the arena's size. A buffer takes the first gap among those still in use."""
        uses = [(index, step[name]) for index, step in enumerate(self._steps) for name in _OPERANDS if name in step]
        last_step = {buffer: index for index, buffer in uses}
        positions: dict[Buffer, int] = {}
        in_use: list[_Allocation] = []
        arena_size = _CACHE_LINE
        for index, buffer in uses:
            if buffer in positions:
                continue
            in_use = [allocation for allocation in in_use if allocation.last_step >= index]
            size = rounded_up(buffer.size * self._group + kernels.SLACK, _CACHE_LINE)
            start = _first_gap(size, in_use)
            positions[buffer] = start
            in_use.append(_Allocation(start, start + size, last_step[buffer]))
            arena_size = max(arena_size, start + size)
        return positions, arena_size

    def finish(self) -> Program:
        buffer_positions, arena_size = self._plan_arena()
        field_names = kernels.FIELDS.split()
        steps = np.zeros((len(self._steps), len(field_names)), np.int64)
        for row, step in zip(steps, self._steps):
            for name, value in step.items():
                row[field_names.index(name)] = buffer_positions[value] if isinstance(value, Buffer) else value
        constants = _aligned_bytes((self._constants_size + _CACHE_LINE,))
        for position, content in self._constants.items():
            constants[position : position + len(content)] = content
        cycles = sum(step["cycles"] for step in self._steps)
        return Program(self.path.name, steps, constants, self._group, arena_size, cycles)
