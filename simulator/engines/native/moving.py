"""Steps that copy a tensor, where a view cannot give a kernel the layout that it needs.

Padding would cost a copy before most convolutions. `wanted_margins` therefore looks ahead, so that a layer can write
its result straight into a buffer whose margins already hold the padding of the next one.
"""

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
from bittrue.simulator.engines.native.views import Buffer, View, allocated, merged_loops, rounded_up


class Padding(NamedTuple):
    widths: Widths  # before and after each axis
    fill: int

    @property
    def is_empty(self) -> bool:
        return not any(before or after for before, after in self.widths)


class _Loop(NamedTuple):
    size: int
    source_stride: int
    target_stride: int


def offset_for(lowest: int) -> int:
    """The offset at which values from `lowest` upwards are stored as unsigned bytes.

    Values that cannot be negative get none. Their bytes stay small, so that pairs of products fit 16 bits more often.
    """
    return 0 if lowest >= 0 else -LOWEST


def padding_of(op: ops.Op) -> Padding | None:
    """The padding that an operation puts around its input."""
    match op:
        case ops.Conv():
            return Padding(((0, 0), *op.padding), op.input_zero)
        case ops.ConvTranspose():
            one_channel = replace(op, weight=op.weight[:1, :1], bias=None, rescale=None)  # only the geometry matters
            return padding_of(as_phases(one_channel, phases_first=False))
        case ops.Pool() if op.padding:
            return Padding(((0, 0), *op.padding), LOWEST if op.kind == "max" else 0)
        case ops.FloatAverage() if op.padding:
            return Padding(((0, 0), *op.padding), op.input_zero)
        case ops.Pad():
            return Padding(op.widths, op.value)
    return None


def _before_reshape(padding: Padding, input_shape: Shape, output_shape: Shape) -> Padding | None:
    """The same padding on a reshape's input, if the reshape only adds or removes axes of size 1."""
    if [size for size in input_shape if size > 1] != [size for size in output_shape if size > 1]:
        return None
    kept_widths = iter([width for size, width in zip(output_shape, padding.widths) if size > 1])
    return padding._replace(widths=tuple(next(kept_widths) if size > 1 else (0, 0) for size in input_shape))


def wanted_margins(nodes: Sequence[Node], values: Mapping[str, ops.Value]) -> dict[str, Padding]:
    """For each tensor, the padding of the first operation that pads it, even after transpositions and reshapes."""
    wanted: dict[str, Padding] = {}
    for node in reversed(nodes):
        operand = node.inputs[0]
        own_padding = padding_of(node.op)
        later_padding = wanted.get(node.name)
        if own_padding and not own_padding.is_empty:
            wanted[operand] = own_padding
        elif later_padding and isinstance(node.op, ops.Transpose):
            widths = tuple(later_padding.widths[axis] for axis in np.argsort(node.op.order))
            wanted[operand] = later_padding._replace(widths=widths)
        elif later_padding and isinstance(node.op, ops.Reshape):
            padding = _before_reshape(later_padding, values[operand].shape, node.value.shape)
            if padding:
                wanted[operand] = padding
    return wanted


def _copy_loops(source: View, target: View) -> tuple[list[_Loop], int]:
    """The loops of a copy, in the target's memory order, and how many adjacent bytes each of their turns moves."""
    order = sorted(range(len(target.shape)), key=lambda axis: -target.strides[axis])
    source = source.transposed(order)
    target = target.transposed(order)
    merged = merged_loops((*target.shape, target.item_size), (*source.strides, 1), (*target.strides, 1))
    loops = [_Loop(*loop) for loop in merged]
    if loops and loops[-1].source_stride == loops[-1].target_stride == 1:
        return loops[:-1], loops[-1].size
    return loops, 1


def _items(source: View, target: View, loops: Sequence[_Loop]) -> tuple[View, View]:
    """The first byte of each turn of the loops, in the source and in the target."""
    shape = tuple(loop.size for loop in loops)
    return (
        replace(source, shape=shape, strides=tuple(loop.source_stride for loop in loops)),
        replace(target, shape=shape, strides=tuple(loop.target_stride for loop in loops)),
    )


def copy(program: ProgramBuilder, source: View, target: View) -> None:
    """Add a step that copies one view to another of the same shape, and changes the offset on the way."""
    loops, length = _copy_loops(source, target)
    offset_change = target.offset - source.offset
    columns = next((loop for loop in loops if loop.source_stride == 1), None)
    if length > 1 or columns is None or loops[-1].target_stride != 1:
        source, target = _items(source, target, loops)
        program.add("copy", 4 + length / 32, source=source, target=target, zero=offset_change, length=length)
        return

    # The source is dense along one loop and the target along another. Those two make a matrix for each item.
    rows = loops.pop()
    loops.remove(columns)
    source, target = _items(source, target, loops)
    program.add(
        "transpose",
        rows.size * columns.size / 4,
        source=source,
        target=target,
        zero=offset_change,
        count=rows.size,
        source_stride=rows.source_stride,
        length=columns.size,
        target_stride=columns.target_stride,
    )


def _fill(program: ProgramBuilder, view: View, value: int) -> None:
    loops, length = _copy_loops(view, view)
    _, target = _items(view, view, loops)
    if view.item_size == 1 or value == 0:
        program.add("fill", 8, target=target, length=length, zero=value + view.offset)
        return
    table = program.constant(np.full(length // view.item_size, value), f"int{8 * view.item_size}")
    program.add("constant", 8, target=target, length=length, table=table)


def with_margins(
    program: ProgramBuilder,
    shape: Shape,
    inner_axis: int,
    offset: int,
    padding: Padding,
    multiple: int = 1,
    item_size: int = 1,
) -> tuple[View, View]:
    """Allocate a tensor with margins, and add the steps that fill them. Returns views of the whole and the inside."""
    padded_shape = tuple(size + sum(width) for size, width in zip(shape, padding.widths))
    whole = allocated(padded_shape, inner_axis, offset, multiple, item_size)
    whole.buffer.fill = padding.fill
    inside = whole
    if not any(padding.widths[inner_axis]):  # filling the unused channels too makes a margin one stretch of bytes
        inside = inside.sliced(inner_axis, 0, rounded_up(shape[inner_axis], multiple))
    for axis, (size, (before, after)) in enumerate(zip(shape, padding.widths)):
        if before:
            _fill(program, inside.sliced(axis, 0, before), padding.fill)
        if after:
            _fill(program, inside.sliced(axis, before + size, after), padding.fill)
        if before or after:
            inside = inside.sliced(axis, before, size)
            if size > 1:
                whole.buffer.margins[size, whole.strides[axis]] = (before, after)
    return whole, replace(inside, shape=shape, is_inside=True)


def arranged(program: ProgramBuilder, view: View, axis: int, padding: Padding | None = None, lowest: int = 0) -> View:
    """The tensor as a kernel needs it: dense along `axis`, padded, and at an offset that can store the value `lowest`.

    It is copied only if the view is not like that already.
    """
    if padding is None or padding.is_empty:
        padding = Padding(((0, 0),) * len(view.shape), fill=0)
    offset = max(view.offset, offset_for(min(lowest, padding.fill))) if view.item_size == 1 else 0
    in_place = view.padded(padding.widths, padding.fill)
    if in_place and in_place.is_dense_along(axis) and offset == view.offset:
        return in_place
    whole, inside = with_margins(program, view.shape, axis, offset, padding, item_size=view.item_size)
    copy(program, view, inside)
    return whole


def widened(program: ProgramBuilder, view: View) -> View:
    """The same view of a copy of its whole buffer, in which each byte has become 16 bits."""
    buffer = Buffer(2 * view.buffer.size)
    program.add("widen", 1 / 16, source=view.buffer, target=buffer, items=view.buffer.size)
    strides = tuple(2 * stride for stride in view.strides)
    return View(buffer, 2 * view.start, view.shape, strides, view.offset, item_size=2)


def dense(program: ProgramBuilder, view: View) -> View:
    """The tensor in row-major order, with nothing else in its buffer. It is copied only if it is not like that."""
    result = allocated(view.shape, len(view.shape) - 1, view.offset, item_size=view.item_size)
    fills_its_buffer = view.start == 0 and view.buffer.size == result.buffer.size
    if fills_its_buffer and merged_loops(view.shape, view.strides) == merged_loops(result.shape, result.strides):
        return replace(result, buffer=view.buffer)
    copy(program, view, result)
    return result
