"""The tensors of a program while it is built, with their way in from the caller's arrays and out again.

A *port* is the number of one of the caller's arrays. The first ports are read, and the rest are written.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from bittrue.graph.graph import Node, Output
from bittrue.graph.ops import Value
from bittrue.simulator.engines.native import moving
from bittrue.simulator.engines.native.moving import Padding, offset_for
from bittrue.simulator.engines.native.paths import Path, kernels
from bittrue.simulator.engines.native.program import NoKernelError, ProgramBuilder
from bittrue.simulator.engines.native.views import View, allocated

VECTOR = 16  # a kernel writes whole vectors of channels, of at most so many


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

    def load(self, name: str, value: Value, kernel: str = "load", zero: int = 0, **fields: Any) -> View:
        """Bring the caller's array for this tensor into the arena, as bytes with the range of `value`."""
        y = allocated(value.shape, len(value.shape) - 1, offset_for(value.low))
        fields |= {"zero": zero + y.offset, **clamp_fields(value, y)}
        self.add(kernel, 1 / 4, target=y.buffer, items=y.buffer.size, port=len(self.reads), **fields)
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
            items=math.prod(x.shape),
            port=port,
            zero=-x.offset,
            table=self.constant(2.0**output.exponent, np.float64),
            stages=stages,
        )

    def view(self, name: str) -> View:
        """A tensor that this program has not computed is loaded, which only bytes can be."""
        if name not in self.views:
            if not self.values[name].is_byte:
                raise NoKernelError
            self.views[name] = self.load(name, self.values[name])
        return self.views[name]

    def bytes_of(self, name: str) -> View:
        """The view of an operand for a kernel that reads only bytes."""
        x = self.view(name)
        if x.item_size > 1:
            raise NoKernelError
        return x

    def result(self, node: Node, axis: int, multiple: int = VECTOR, offset: int | None = None) -> View:
        """Room for a node's bytes, dense along the axis, and if possible with the margins that its readers want."""
        padding = self._margins.get(node.name)
        if offset is None:
            offset = offset_for(min(node.value.low, padding.fill if padding else 0))
        if padding is None or any(padding.widths[axis]) or padding.fill + offset < 0:
            return allocated(node.value.shape, axis, offset, multiple)
        _, inside = moving.with_margins(self, node.value.shape, axis, offset, padding, multiple)
        return inside
