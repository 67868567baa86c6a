"""Copies, for where a view will not do, and the margins that spare a convolution one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bittrue.files.values import LOWEST, Shape
from bittrue.graph import ops
from bittrue.graph.graph import Node
from bittrue.graph.ops import Widths
from bittrue.graph.passes.rewrites import as_phases
from bittrue.simulator.engines.native.program import ProgramBuilder
from bittrue.simulator.engines.native.views import View, allocated, merged, rounded_up


class Padding(NamedTuple):
    widths: Widths
    fill: int


def offset_for(lowest: int) -> int:
    """Values that cannot be negative are stored as they are, which keeps their pairs of products within 16 bits."""
    return 0 if lowest >= 0 else -LOWEST


def padding_of(op: ops.Op) -> Padding | None:
    """What an operation puts around its input."""
    match op:
        case ops.Conv():
            return Padding(((0, 0), *op.padding), op.input_zero)
        case ops.ConvTranspose():
            one_channel = replace(op, weight=op.weight[:1, :1], bias=None, rescale=None)
            return padding_of(as_phases(one_channel, phases_first=False))
        case ops.Pool() if op.padding:
            return Padding(((0, 0), *op.padding), LOWEST if op.kind == "max" else 0)
        case ops.Pad():
            return Padding(op.widths, op.value)
    return None


def wanted_margins(nodes: Sequence[Node], values: Mapping[str, ops.Value]) -> dict[str, Padding]:
    """For each tensor, the padding that its first reader to want any will ask for."""
    wanted: dict[str, Padding] = {}
    for node in reversed(nodes):
        x, later = node.inputs[0], wanted.get(node.name)
        if (own := padding_of(node.op)) and any(map(any, own.widths)):
            wanted[x] = own
        elif later and isinstance(node.op, ops.Transpose):
            wanted[x] = later._replace(widths=tuple(later.widths[axis] for axis in np.argsort(node.op.order)))
        elif later and isinstance(node.op, ops.Reshape):
            axes = [(size, width) for size, width in zip(node.value.shape, later.widths) if size > 1]
            if [size for size, _ in axes] == [size for size in values[x].shape if size > 1]:
                wanted[x] = later._replace(widths=tuple(axes.pop(0)[1] if n > 1 else (0, 0) for n in values[x].shape))
    return wanted


def _looped(view: View, loops: Sequence[Shape], column: int) -> View:
    return replace(view, shape=tuple(x[0] for x in loops), strides=tuple(x[column] for x in loops))


def _loops(source: View, target: View) -> tuple[list[Shape], int]:
    """In the target's order, around a run of so many bytes that is dense in both."""
    order = sorted(range(len(target.shape)), key=lambda axis: -target.strides[axis])
    x, y = source.transposed(order), target.transposed(order)
    loops = merged((*y.shape, y.item_size), (*x.strides, 1), (*y.strides, 1))
    return (loops[:-1], loops[-1][0]) if loops and loops[-1][1:] == (1, 1) else (loops, 1)


def copy(build: ProgramBuilder, source: View, target: View) -> None:
    loops, length = _loops(source, target)
    kernel, cycles, fields = "copy", 4 + length / 32, {"length": length}
    columns = next((loop for loop in loops if loop[1] == 1), None)
    if length == 1 and columns and loops[-1][2] == 1:
        rows = loops.pop()
        loops.remove(columns)
        kernel, cycles = "transpose", rows[0] * columns[0] / 4
        fields = {"count": rows[0], "source_stride": rows[1], "length": columns[0], "target_stride": columns[2]}
    ends = {"source": _looped(source, loops, 1), "target": _looped(target, loops, 2)}
    build.add(kernel, cycles, zero=target.offset - source.offset, **ends, **fields)


def with_margins(
    build: ProgramBuilder, shape: Shape, axis: int, offset: int, padding: Padding, multiple: int = 1
) -> tuple[View, View]:
    """A new tensor whose margins are filled: all of it, and the inside."""
    sizes = tuple(size + sum(width) for size, width in zip(shape, padding.widths))
    whole = inside = allocated(sizes, axis, offset, multiple)
    if not any(padding.widths[axis]):  # with the unused channels, a margin is one run
        inside = inside.sliced(axis, 0, rounded_up(shape[axis], multiple))
    for index, (size, (before, after)) in enumerate(zip(shape, padding.widths)):
        for first, count in ((0, before), (before + size, after)):
            if count:
                loops, length = _loops(margin := inside.sliced(index, first, count), margin)
                build.add("fill", 8, target=_looped(margin, loops, 1), length=length, zero=padding.fill + offset)
        if before or after:
            inside = inside.sliced(index, before, size)
            whole.buffer.margins |= {(size, whole.strides[index]): (before, after)} if size > 1 else {}
    whole.buffer.fill = padding.fill
    return whole, replace(inside, shape=shape, is_inside=True)


def arranged(build: ProgramBuilder, x: View, axis: int, padding: Padding | None = None, lowest: int = 0) -> View:
    """Dense along an axis, padded, and with an offset that holds `lowest`. It is copied only if need be."""
    padding = padding if padding and any(map(any, padding.widths)) else Padding(((0, 0),) * len(x.shape), 0)
    offset = max(x.offset, offset_for(min(lowest, padding.fill)))
    if offset == x.offset and (found := x.padded(*padding)) and found.is_dense_along(axis):
        return found
    whole, inside = with_margins(build, x.shape, axis, offset, padding)
    copy(build, x, inside)
    return whole


def dense(build: ProgramBuilder, x: View) -> View:
    """In order, and alone in its buffer."""
    y = allocated(x.shape, len(x.shape) - 1, x.offset, item_size=x.item_size)
    if x.buffer.size == y.buffer.size and merged(x.shape, x.strides) == merged(y.shape, y.strides) and not x.start:
        return replace(y, buffer=x.buffer)
    copy(build, x, y)
    return y
