"""The tensors of a program as it is built, and their way in from the caller's arrays and out again."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from bittrue.files.values import Shape
from bittrue.graph.graph import Node, Output
from bittrue.graph.ops import Value
from bittrue.simulator.engines.native import moving
from bittrue.simulator.engines.native.moving import Padding, offset_for
from bittrue.simulator.engines.native.paths import Path, kernels
from bittrue.simulator.engines.native.program import Lacking, ProgramBuilder
from bittrue.simulator.engines.native.views import View, allocated

VECTOR = 16  # a kernel writes whole vectors of channels, of at most so many


def is_byte(value: Value) -> bool:
    return value.dtype in ("int8", "uint8") if value.dtype else value.is_byte


class Tensors(ProgramBuilder):
    def __init__(self, path: Path, group: int, values: Mapping[str, Value], margins: Mapping[str, Padding]) -> None:
        super().__init__(path, group)
        self.values, self._margins = values, margins
        self.views: dict[str, View] = {}
        self.reads: list[str] = []  # the tensor at each of the first ports

    def load(self, name: str, value: Value, kernel: str = "load", zero: int = 0, **fields: Any) -> View:
        y = allocated(value.shape, len(value.shape) - 1, offset_for(value.low))
        fields |= {"zero": zero + y.offset, "low": value.low + y.offset, "high": value.high + y.offset}
        self.add(kernel, 1 / 4, target=y.buffer, items=y.buffer.size, port=len(self.reads), **fields)
        self.reads.append(name)
        return y

    def store(self, output: Output, port: int) -> None:
        x = moving.dense(self, self.view(output.tensor))
        fields = {"table": self.constant(2.0**output.exponent, np.float64), "stages": kernels.WIDE * (x.item_size > 1)}
        self.add("store", 1 / 4, source=x.buffer, items=math.prod(x.shape), port=port, zero=-x.offset, **fields)

    def view(self, name: str) -> View:
        if name not in self.views:
            if not is_byte(self.values[name]):
                raise Lacking
            self.views[name] = self.load(name, self.values[name])
        return self.views[name]

    def bytes_of(self, name: str) -> View:
        if (x := self.view(name)).item_size > 1:
            raise Lacking
        return x

    def result(self, node: Node, axis: int, multiple: int = VECTOR, offset: int | None = None) -> View:
        """Room for a node's bytes, with the margins that its readers want."""
        shape: Shape = node.value.shape
        padding = self._margins.get(node.name)
        if offset is None:
            offset = offset_for(min(node.value.low, padding.fill if padding else 0))
        if padding is None or any(padding.widths[axis]) or padding.fill + offset < 0:
            return allocated(shape, axis, offset, multiple)
        return moving.with_margins(self, shape, axis, offset, padding, multiple)[1]


def clamp(value: Value, y: View) -> dict[str, int]:
    return {"low": value.low + y.offset, "high": value.high + y.offset}
