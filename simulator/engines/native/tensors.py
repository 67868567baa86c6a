"""The tensors of a program while it is built, with their way in from the caller's arrays and out again.

A *port* is the number of one of the caller's arrays. The first ports are read, and the rest are written.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from bittrue.graph.graph import Node, Output
from bittrue.graph.ops import INT16_RANGE, Value
from bittrue.graph.ops.value import is_within
from bittrue.simulator.engines.native import moving
from bittrue.simulator.engines.native.moving import Padding, offset_for
from bittrue.simulator.engines.native.paths import Path, kernels
from bittrue.simulator.engines.native.program import NoKernelError, ProgramBuilder
from bittrue.simulator.engines.native.views import View, allocated

VECTOR = 16  # a kernel writes whole vectors of channels, of at most so many
STORED_TYPES = {1: np.uint8, 2: np.int16, 4: np.int32}  # of integers in the arena, by their size


def item_size_for(value: Value) -> int:
    """The fewest bytes in which the arena holds these integers."""
    if value.is_byte:
        return 1
    if value.dtype not in ("int16", "int32"):
        raise NoKernelError
    return 2 if is_within(value.range, INT16_RANGE) else 4


def clamp_fields(value: Value, y: View) -> dict[str, int]:
    """The fields by which a step clamps its stored bytes to the value's range."""
    return {"low": value.low + y.offset, "high": value.high + y.offset}


class TensorProgram(ProgramBuilder):
    def __init__(self, path: Path, group: int, values: Mapping[str, Value], margins: Mapping[str, Padding]) -> None:
        super().__init__(path, group)
        self.values = values
        self._margins = margins
        self.views: dict[str, View] = {}  # of the tensors that are in the arena so far
        self.reads: list[str] = []  # the tensor at each of the first ports
        self.tables: dict[tuple[Any, ...], int] = {}  # their positions, since an unrolled LSTM uses each many times

    def load(self, name: str, value: Value, kernel: str = "load", zero: int = 0, **fields: Any) -> View:
        """Bring the caller's array for this tensor into the arena, with the type and the range of `value`."""
        offset = offset_for(value.low) if value.is_byte else 0
        y = allocated(value.shape, len(value.shape) - 1, offset, item_size=np.dtype(value.dtype).itemsize)
        fields |= {"zero": zero + y.offset, **clamp_fields(value, y)}
        self.add(kernel, 1 / 4, target=y.buffer, items=math.prod(y.shape), port=len(self.reads), **fields)
        self.reads.append(name)
        return y

    def store(self, output: Output, port: int) -> None:
        """Write a tensor to the caller's array, with its final scale."""
        x = moving.dense(self, self.view(output.tensor))
        stages = kernels.WIDE if x.item_size > 1 else 0
        if self.values[output.tensor].dtype == "float32":
            stages = kernels.FLOAT
        self.add(
            "store",
            1 / 4,
            source=x.buffer,
            source_size=x.item_size,
            items=math.prod(x.shape),
            port=port,
            zero=-x.offset,
            table=self.constant(2.0**output.exponent, np.float64),
            stages=stages,
        )

    def view(self, name: str) -> View:
        """A tensor that this program has not computed is loaded, which only integers of up to 32 bits can be."""
        if name not in self.views:
            value = self.values[name]
            self.views[name] = self.load(name, value, "load" if item_size_for(value) == 1 else "load_integers")
        return self.views[name]

    def integers_of(self, name: str) -> View:
        """The view of an operand for a kernel that reads integers of any size."""
        if self.values[name].dtype == "float32":
            raise NoKernelError
        return self.view(name)

    def bytes_of(self, name: str) -> View:
        """The view of an operand for a kernel that reads only bytes."""
        if not self.values[name].is_byte:
            raise NoKernelError
        x = self.view(name)
        if x.item_size > 1:
            raise NoKernelError
        return x

    def integer_result(self, node: Node, axis: int) -> View:
        """Like `result`, for integers of any size, and with no room for unused channels."""
        size = item_size_for(node.value)
        if size == 1:
            return self.result(node, axis, 1)
        padding = self._margins.get(node.name)
        if padding is None or any(padding.widths[axis]) or not is_within((padding.fill, padding.fill), INT16_RANGE):
            return allocated(node.value.shape, axis, 0, item_size=size)
        _, inside = moving.with_margins(self, node.value.shape, axis, 0, padding, item_size=size)
        return inside

    def result(self, node: Node, axis: int, multiple: int = VECTOR, offset: int | None = None) -> View:
        """Room for a node's bytes, dense along the axis, and if possible with the margins that its readers want."""
        padding = self._margins.get(node.name)
        if offset is None:
            offset = offset_for(min(node.value.low, padding.fill if padding else 0))
        if padding is None or any(padding.widths[axis]) or padding.fill + offset < 0:
            return allocated(node.value.shape, axis, offset, multiple)
        _, inside = moving.with_margins(self, node.value.shape, axis, offset, padding, multiple)
        return inside
