"""Steps for the kernels, with their constants and a planned arena. kernels/step.h says what the fields mean."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bittrue.files.values import Array, Shape
from bittrue.simulator.engines.native.paths import Path, kernels
from bittrue.simulator.engines.native.views import Buffer, View, rounded_up

_LINE = 64  # bytes of cache
_WORTH_THREADS = 30_000  # cycles of a batch
_OPERANDS = ("source", "other", "target")


class NoKernelError(Exception):
    """The kernels do not compute this exactly, so the interpreter will."""


def _aligned(shape: Shape) -> Array:
    raw = np.zeros(math.prod(shape) + _LINE, np.uint8)
    return raw[-raw.ctypes.data % _LINE :][: math.prod(shape)].reshape(shape)


@dataclass(frozen=True)
class Program:
    """Holds no addresses, and several threads may run it at once."""

    path: str
    steps: Array
    constants: Array
    group: int
    arena_size: int
    cycles: int
    _spare_arenas: list[Array] = field(default_factory=list)

    def run(self, ports: Sequence[Array], batch: int, threads: int) -> bool:
        """`ports` are the dense arrays that it reads and writes. False if an input holds a value that it must not."""
        threads = min(threads, kernels.MOST_THREADS)
        count = min(threads, batch) if 2 * batch > threads and batch * self.cycles >= _WORTH_THREADS else 1
        try:
            arenas = self._spare_arenas.pop()
        except IndexError:
            arenas = None
        if arenas is None or len(arenas) < count:
            arenas = _aligned((count, self.arena_size))
        try:
            return kernels.run(
                self.path, batch, self.group, threads, count, (self.steps, self.constants, arenas, *ports)
            )
        finally:
            self._spare_arenas.append(arenas)


class ProgramBuilder:
    def __init__(self, path: Path, group: int) -> None:
        self.path, self._group = path, group
        self._steps: list[dict[str, Any]] = []
        self._constants: dict[int, Array] = {}
        self._size = 0
        self._tables: dict[object, int] = {}

    def constant(self, values: Any, dtype: Any) -> int:
        """Its place. Integers wrap, as the kernels' sums do."""
        place, content = self._size, np.asarray(values).astype(dtype, order="C", copy=False).reshape(-1).view(np.uint8)
        self._constants[place] = content
        self._size += rounded_up(len(content) + 1, _LINE)
        return place

    def items(self, buffer: Buffer, positions: Array) -> int:
        """The place of a table of these positions, for each input of a group."""
        if buffer.size * self._group >= 2**32:
            raise NoKernelError
        assert 0 <= positions.min() <= positions.max() < buffer.size  # the kernels check nothing
        return self.constant(np.add.outer(np.arange(self._group) * buffer.size, positions), np.uint32)

    def _items(self, view: View) -> int:
        if (key := (view.buffer.size, view.start, view.shape, view.strides)) not in self._tables:
            self._tables[key] = self.items(view.buffer, view.positions())
        return self._tables[key]

    def add(self, kernel: str, cycles: float, **fields: Any) -> None:
        """`cycles` are for one item. An operand is a view of each item's first byte, or a bare buffer."""
        for name in _OPERANDS:
            if isinstance(view := fields.get(name), View):
                fields |= {name: view.buffer, f"{name}_items": self._items(view), "items": math.prod(view.shape)}
        fields |= {"kernel": kernels.KERNELS.split().index(kernel), "cycles": math.ceil(cycles * fields["items"])}
        self._steps.append({"port": -1, **fields})

    def _places(self) -> tuple[dict[Buffer, int], int]:
        """Each buffer takes the first gap among those that are still needed."""
        uses = [(index, step[name]) for index, step in enumerate(self._steps) for name in _OPERANDS if name in step]
        last = {buffer: index for index, buffer in uses}
        places: dict[Buffer, int] = {}
        live: list[tuple[int, int, int]] = []
        top = _LINE
        for index, buffer in uses:
            if buffer not in places:
                live, place = sorted(x for x in live if x[2] >= index), 0
                size = rounded_up(buffer.size * self._group + kernels.SLACK, _LINE)
                for start, end, _ in live:
                    if place + size <= start:
                        break
                    place = end
                places[buffer], top = place, max(top, place + size)
                live.append((place, place + size, last[buffer]))
        return places, top

    def finish(self) -> Program:
        (places, size), names = self._places(), kernels.FIELDS.split()
        steps = np.zeros((len(self._steps), len(names)), np.int64)
        for row, step in zip(steps, self._steps):
            row[[*map(names.index, step)]] = [places[x] if isinstance(x, Buffer) else x for x in step.values()]
        constants = _aligned((self._size + _LINE,))
        for place, content in self._constants.items():
            constants[place : place + len(content)] = content
        return Program(self.path.name, steps, constants, self._group, size, sum(x["cycles"] for x in self._steps))
