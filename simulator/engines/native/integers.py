"""Single operations on integers of any size, as steps of kernels/integers.h.

These rules take what those in `lowering.py` leave: int16 and int32 tensors, and the bodies that no fused kernel has.
Every step computes in int32, so a rule raises `NoKernelError` where that might not hold a value.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bittrue.files.values import Array
from bittrue.graph import ops
from bittrue.graph.graph import Node
from bittrue.graph.ops.value import INT32_RANGE, is_within
from bittrue.simulator.engines.native import fusion, moving, scaling
from bittrue.simulator.engines.native.paths import kernels
from bittrue.simulator.engines.native.program import NoKernelError
from bittrue.simulator.engines.native.scaling import Scaling, Sums
from bittrue.simulator.engines.native.tensors import STORED_TYPES, TensorProgram, clamp_fields, item_size_for
from bittrue.simulator.engines.native.views import View, allocated, grid, merged_loops

_MOST_TABLE_ENTRIES = 2**18


def _require_int32(low: int, high: int) -> None:
    if not is_within((low, high), INT32_RANGE):
        raise NoKernelError


def _add_step(
    program: TensorProgram, kernel: str, cycles: float, operands: Sequence[View], y: View, **fields: Any
) -> View:
    """The operands have the result's shape. An item is the longest run that is evenly strided in them all.

    `cycles` is an estimate for one value.
    """
    order = sorted(range(len(y.shape)), key=lambda axis: -y.strides[axis])
    views = [view.transposed(order) for view in (y, *operands)]
    loops = merged_loops(views[0].shape, *(view.strides for view in views))
    has_runs = loops and loops[-1][1] == y.item_size
    length, *run_strides = loops.pop() if has_runs else (1, *[0] * len(views))
    for index, (name, view) in enumerate(zip(("target", "source", "other"), views)):
        strides = tuple(loop[index + 1] for loop in loops)
        fields[name] = replace(view, shape=tuple(loop[0] for loop in loops), strides=strides)
        fields[f"{name}_size"] = view.item_size
        fields[f"{name}_stride"] = run_strides[index]
    program.add(kernel, 10 + cycles * length, length=length, **fields)
    return y


def _scale_fields(program: TensorProgram, *scalings: Scaling) -> dict[str, int]:
    scales = program.constant([each.for_every_lane(program.path.lanes) for each in scalings], np.uint32)
    return {"scales": scales, "stages": scalings[-1].stages}


def _clamp_into(program: TensorProgram, x: View, y: View, limits: ops.Value) -> View:
    """Copy the values, clamped to that range, to a view of any size and offset."""
    scale = scaling.unscaled(Sums(y.offset - x.offset, 0, 0))
    return _add_step(program, "rescale", 1, [x], y, **_scale_fields(program, scale), **clamp_fields(limits, y))


def in_size(program: TensorProgram, tensor: str, item_size: int, axis: int) -> View:
    """The tensor as signed integers of this size. If that takes a copy, the copy is dense along the axis."""
    x = program.integers_of(tensor)
    if x.item_size == item_size:
        return x
    return _clamp_into(program, x, allocated(x.shape, axis, 0, item_size=item_size), program.values[tensor])


def scaling_of(op: ops.Rescale, sums: Sums, y: View) -> Scaling:
    """`sums` are those of the operand less the rescale's own zero point."""
    if op.absolute or op.multiplier.rounding not in (ops.Rounding.ONCE, ops.Rounding.TWICE):
        raise NoKernelError
    zero = op.output_zero + y.offset
    if op.multiplier.exponent is not None and not op.left_shift:
        low, high = op.multiplier.bounds((int(np.min(sums.low)), int(np.max(sums.high))))
        _require_int32(low + zero, high + zero)
        shift = scaling.by_shift(sums, op, 0)
        return replace(shift, stages=shift.stages | kernels.ZERO, zero=zero)
    return scaling.by_multiplier(sums, op.multiplier, zero, left_shift=op.left_shift, may_fold_zero=False)


def _rescale(program: TensorProgram, node: Node, op: ops.Rescale) -> View:
    return _rescaled(program, node, op, program.integers_of(node.inputs[0]), program.values[node.inputs[0]])


def _rescaled(program: TensorProgram, node: Node, op: ops.Rescale, x: View, operand: ops.Value) -> View:
    y = program.integer_result(node, x.inner_axis)
    sums = Sums(-x.offset - op.input_zero, operand.low - op.input_zero, operand.high - op.input_zero)
    scale = scaling_of(op, sums, y)
    fields = _scale_fields(program, scale) | clamp_fields(node.value, y)
    return _add_step(program, "rescale", 2, [x], y, zero=scale.zero, **fields)


def _clamp(program: TensorProgram, node: Node, op: ops.Clamp) -> View:
    """One that only names a type costs nothing."""
    x, operand = program.integers_of(node.inputs[0]), program.values[node.inputs[0]]
    if operand.range == node.value.range and x.item_size == item_size_for(node.value) > 1:
        return x
    _require_int32(operand.low, operand.high + (255 if node.value.is_byte else 0))  # with any offset
    return _clamp_into(program, x, program.integer_result(node, x.inner_axis), node.value)


def _elementwise(program: TensorProgram, node: Node, op: ops.Elementwise) -> View:
    if len(node.inputs) != 2:
        raise NoKernelError
    operands = [program.integers_of(tensor) for tensor in node.inputs]
    values = [program.values[tensor] for tensor in node.inputs]
    y = program.integer_result(node, max(operands, key=lambda x: math.prod(x.shape)).inner_axis)
    low, high = op.unclamped_bounds(*values)
    _require_int32(low, high + y.offset)
    centrings = [
        scaling.unscaled(Sums(-x.offset - zero, value.low - zero, value.high - zero))
        for x, value, zero in zip(operands, values, op.zeros_for(2))
    ]
    fields = _scale_fields(program, *centrings, scaling.unscaled(Sums(0, 0, 0))) | clamp_fields(node.value, y)
    operation = getattr(kernels, op.kind.upper())
    broadcast = [x.broadcast(y.shape) for x in operands]
    return _add_step(program, "combine_integers", 1, broadcast, y, operation=operation, zero=y.offset, **fields)


def _table(program: TensorProgram, node: Node, op: ops.Table) -> View:
    x, operand = program.integers_of(node.inputs[0]), program.values[node.inputs[0]]
    if operand.high - operand.low >= _MOST_TABLE_ENTRIES:
        raise NoKernelError
    is_float = node.value.dtype == "float32"
    y = allocated(x.shape, x.inner_axis, 0, item_size=4) if is_float else program.integer_result(node, x.inner_axis)
    key = (op, operand.range, y.offset, y.item_size)
    if key not in program.tables:
        entries = op.values.take(np.arange(operand.low, operand.high + 1) - op.first, mode="clip")
        stored = entries if is_float else entries.astype(np.int64) + y.offset
        program.tables[key] = program.constant(stored, np.float32 if is_float else STORED_TYPES[y.item_size])
    return _add_step(program, "look_up_integers", 3, [x], y, table=program.tables[key], zero=-x.offset - operand.low)


def _over_taps(program: TensorProgram, starts: View, taps: Array, y: View, limits: ops.Value, **fields: int) -> View:
    fields |= {"taps": program.constant(taps, np.uint32), "count": len(taps), **clamp_fields(limits, y)}
    return _add_step(program, "reduce_integers", len(taps), [starts], y, **fields)


def _reduce(program: TensorProgram, node: Node, op: ops.Reduce) -> View:
    x = program.integers_of(node.inputs[0])
    y = program.integer_result(node, x.inner_axis)
    taps = grid([x.shape[axis] for axis in op.axes], [x.strides[axis] for axis in op.axes])
    zero = y.offset - len(taps) * (x.offset + op.input_zero)
    return _over_taps(program, replace(x, shape=y.shape), taps, y, node.value, operation=kernels.ADD, zero=zero)


def _weighted_rows(program: TensorProgram, node: Node, op: fusion.WeightedRows) -> View:
    x = program.integers_of(node.inputs[0])
    _, rows, columns = x.shape
    sums = allocated(node.value.shape, 2, 0, item_size=4)
    starts = op.biases - (x.offset + op.input_zero) * op.weights.sum(0)
    table = np.append(np.vstack([starts, op.weights]), [0] * program.path.lanes)  # the last vector may reach past it
    program.add(
        "weigh_integers",
        10 + rows * columns / 4,
        source=x.sliced(1, 0, 1).sliced(2, 0, 1),
        source_size=x.item_size,
        source_stride=x.strides[2],
        target=sums.sliced(2, 0, 1),
        taps=program.constant(grid([rows], [x.strides[1]]), np.uint32),
        table=program.constant(table, np.int32),
        count=rows,
        length=columns,
    )
    return _rescaled(program, node, op.output, sums, ops.Value(sums.shape, *INT32_RANGE))


def _constant_view(program: TensorProgram, values: Array, item_size: int) -> View:
    y = allocated(values.shape, values.ndim - 1, 0, item_size=item_size)
    table = program.constant(values, STORED_TYPES[item_size])
    program.add("constant", y.buffer.size / 32, target=replace(y, shape=()), table=table, length=y.buffer.size)
    return y


def _constant(program: TensorProgram, node: Node, op: ops.Constant) -> View:
    return _constant_view(program, op.values, item_size_for(node.value))


def _pool(program: TensorProgram, node: Node, op: ops.Pool) -> View:
    operand = program.values[node.inputs[0]]
    x = program.integers_of(node.inputs[0])
    if x.item_size == 1 or (op.kind == "avg" and not op.rounding):
        raise NoKernelError
    axis = x.inner_axis
    x = moving.arranged(program, x, axis, moving.Padding(((0, 0), *op.widths), operand.low if op.kind == "max" else 0))
    y = program.integer_result(node, axis)
    pixel_strides = x.window_starts(y.shape[1:], op.stride).strides
    starts = replace(x, shape=y.shape, strides=(x.strides[0], *pixel_strides))
    taps = x.window_taps(op.window, op.dilation)
    if op.kind == "max":
        return _over_taps(program, starts, taps, y, node.value, operation=kernels.MAX)
    _require_int32(0, (operand.magnitude + 1) * op.area)
    sums = allocated(y.shape, axis, 0, item_size=4)
    _over_taps(program, starts, taps, sums, ops.Value(y.shape, *INT32_RANGE), operation=kernels.ADD)
    divisors = _constant_view(program, op.counts(operand)[None], item_size=4)
    return _add_step(program, "divide_integers", 10, [sums, divisors.broadcast(y.shape)], y)


def _concat(program: TensorProgram, node: Node, op: ops.Concat) -> View:
    parts = [program.integers_of(tensor) for tensor in node.inputs]
    y = program.integer_result(node, max(parts, key=lambda part: part.shape[op.axis]).inner_axis)
    start = 0
    for part in parts:
        place = y.sliced(op.axis, start, part.shape[op.axis])
        if part.item_size == y.item_size and part.is_dense_along(y.inner_axis):
            moving.copy(program, part, place)
        else:
            _clamp_into(program, part, place, node.value)
        start += part.shape[op.axis]
    return y


def _pad(program: TensorProgram, node: Node, op: ops.Pad) -> View:
    axis = program.integers_of(node.inputs[0]).inner_axis
    if node.value.is_byte:
        raise NoKernelError
    x = in_size(program, node.inputs[0], item_size_for(node.value), axis)
    return moving.arranged(program, x, axis, moving.padding_of(op))


def _quantize(program: TensorProgram, node: Node, op: ops.Quantize) -> View:
    if node.inputs[0] in program.views or op.dtype != "int16" or op.ties_to_even:
        raise NoKernelError
    scale = program.constant(op.scale, np.float32)
    return program.load(node.inputs[0], node.value, "quantize_int16", op.zero_point, table=scale)


RULES: dict[type[ops.Op], Callable[[TensorProgram, Node, Any], View]] = {
    ops.Rescale: _rescale,
    ops.Clamp: _clamp,
    ops.Elementwise: _elementwise,
    ops.Table: _table,
    ops.Reduce: _reduce,
    fusion.WeightedRows: _weighted_rows,
    ops.Constant: _constant,
    ops.Pool: _pool,
    ops.Concat: _concat,
    ops.Pad: _pad,
    ops.Quantize: _quantize,
}
