"""Each operation that the kernels have, as their steps.

A rule takes the program that is being built, a node and its operation. It adds steps, and returns the view of the
result. For a case that the kernels do not cover it raises `NoKernelError`. A step's second argument estimates the
cycles that one item takes, which only decides how the work is shared among threads.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from bittrue.files.values import Shape
from bittrue.graph import ops
from bittrue.graph.graph import Node
from bittrue.simulator.engines.native import fusion, int16_products, integers, linear_sums, moving, products, scaling
from bittrue.simulator.engines.native.paths import kernels
from bittrue.simulator.engines.native.program import NoKernelError
from bittrue.simulator.engines.native.scaling import Scaling, Sums
from bittrue.simulator.engines.native.tensors import VECTOR, TensorProgram, clamp_fields
from bittrue.simulator.engines.native.views import View, allocated, grid, rounded_up

_LARGEST_DIVISOR = 2**16  # that kernels/pooling.h divides by exactly
_LARGEST_DIFFERENCE = 255  # of a byte from its zero point
_LARGEST_TOTAL = 2.0**127  # a sum of float32 numbers that is bounded by this stays finite, however it rounds
_VALUES_WORTH_FITTING = 1024  # fitting a linear formula to a sum takes about a millisecond


def _run_starts(x: View, axis: int) -> View:
    """The first byte of each run along an axis. A kernel takes such a run as one item."""
    return x.sliced(axis, 0, 1)


def _vectors(length: int, width: int = VECTOR) -> int:
    return rounded_up(length, width) // width


def _scales(program: TensorProgram, *scalings: Scaling) -> int:
    return program.constant([each.for_every_lane(program.path.lanes) for each in scalings], np.uint32)


def _reshape(program: TensorProgram, node: Node, op: ops.Reshape) -> View:
    x = program.view(node.inputs[0])
    reshaped = x.reshaped(op.shape) or moving.dense(program, x).reshaped(op.shape)
    assert reshaped
    return reshaped


def _transpose(program: TensorProgram, node: Node, op: ops.Transpose) -> View:
    return program.view(node.inputs[0]).transposed(op.order)


def _take(program: TensorProgram, node: Node, op: ops.Take) -> View:
    """A slice only changes the view. Anything else is copied, in whole runs where the runs lie along another axis."""
    x = program.view(node.inputs[0])
    span = op.as_slice
    if span:
        return x.sliced(op.axis, span.start, len(op.indices), span.step)
    axis = x.inner_axis
    y = (
        program.result(node, axis, 1, x.offset)
        if x.item_size == 1
        else allocated(node.value.shape, axis, 0, 1, x.item_size)
    )
    source, target, length = x, y, x.item_size
    if axis != op.axis and x.is_dense_along(axis):
        source, target, length = _run_starts(x, axis), _run_starts(y, axis), y.shape[axis] * x.item_size
    positions = source.positions().reshape(source.shape).take(op.indices, op.axis)
    source_items = program.item_table(x.buffer, positions.ravel())
    program.add("copy", 4, source=x.buffer, source_items=source_items, target=target, length=length)
    return y


def _concat(program: TensorProgram, node: Node, op: ops.Concat) -> View:
    parts = [program.bytes_of(tensor) for tensor in node.inputs]
    longest = max(parts, key=lambda part: part.shape[op.axis])
    y = program.result(node, longest.inner_axis, 1)
    start = 0
    for part in parts:
        moving.copy(program, part, y.sliced(op.axis, start, part.shape[op.axis]))
        start += part.shape[op.axis]
    return y


def _pad(program: TensorProgram, node: Node, op: ops.Pad) -> View:
    x = program.bytes_of(node.inputs[0])
    return moving.arranged(program, x, x.inner_axis, moving.padding_of(op))


def _constant(program: TensorProgram, node: Node, op: ops.Constant) -> View:
    if not node.value.is_byte:
        raise NoKernelError
    size = op.values.size
    y = allocated(op.values.shape, op.values.ndim - 1, moving.offset_for(node.value.low))
    table = program.constant(op.values.astype(np.int64) + y.offset, np.uint8)
    program.add("constant", size / 32, target=replace(y, shape=()), table=table, length=size)
    return y


def _quantize(program: TensorProgram, node: Node, op: ops.Quantize) -> View:
    if node.inputs[0] in program.views or not node.value.is_byte:  # the kernel reads only the caller's arrays
        raise NoKernelError
    scale = program.constant(op.scale, np.float32)
    stages = kernels.FLOAT if op.ties_to_even else 0
    return program.load(node.inputs[0], node.value, "quantize", op.zero_point, table=scale, stages=stages)


def _dequantize(program: TensorProgram, node: Node, op: ops.Dequantize) -> View:
    operand = program.values[node.inputs[0]]
    if operand.dtype == "float32" or operand.magnitude + abs(op.zero_point) >= 2**31:
        raise NoKernelError
    axis = len(operand.shape) - 1
    x = program.view(node.inputs[0])
    x = moving.dense(program, integers.in_size(program, node.inputs[0], 4, axis) if x.item_size == 2 else x)
    y = allocated(x.shape, axis, 0, item_size=4)
    length = x.shape[axis]
    program.add(
        "dequantize",
        4 + length / 4,
        source=_run_starts(x, axis),
        target=_run_starts(y, axis),
        length=length,
        table=program.constant(np.broadcast_to(op.scales, length), np.float32),
        zero=-x.offset - op.zero_point,
        stages=kernels.WIDE if x.item_size > 1 else 0,
    )
    return y


def _run_by_run(program: TensorProgram, node: Node, axis: int) -> tuple[View, View, dict[str, Any]]:
    """The operand, the result, and the fields of a step that takes each run along the axis from one to the other."""
    x = moving.arranged(program, program.bytes_of(node.inputs[0]), axis)
    y = program.integer_result(node, axis)
    return x, y, {"source": _run_starts(x, axis), "target": _run_starts(y, axis), "length": x.shape[axis]}


def _table(program: TensorProgram, node: Node, op: ops.Table) -> View:
    if not node.value.is_byte:
        raise NoKernelError
    x, y, fields = _run_by_run(program, node, program.bytes_of(node.inputs[0]).inner_axis)
    entries = np.arange(256) - x.offset - op.first  # for each stored byte. Those past the ends never occur
    table = op.values.astype(np.int64).take(entries, mode="clip") + y.offset
    program.add("look_up", fields["length"], table=program.constant(table, np.uint8), **fields)
    return y


def _softmax(program: TensorProgram, node: Node, op: ops.Softmax) -> View:
    if op.inverse is not None:
        raise NoKernelError
    _, y, fields = _run_by_run(program, node, len(node.value.shape) - 1)
    table = program.constant(np.pad(op.exponentials, (0, 256 - len(op.exponentials))), np.int32)
    fields |= {"target_size": y.item_size, "zero": node.value.low + y.offset}
    program.add("softmax", 50 + 6 * fields["length"], table=table, **fields, **clamp_fields(node.value, y))
    return y


def _float_softmax(program: TensorProgram, node: Node, op: ops.FloatSoftmax) -> View:
    largest = float(op.exponentials[0])
    is_falling = op.exponentials.min() >= 0 and op.exponentials.max() == largest
    if not (is_falling and 0 < largest * node.value.shape[-1] < _LARGEST_TOTAL and abs(op.factor) < 2**31):
        raise NoKernelError  # a share might not be a finite number that an integer holds
    _, y, fields = _run_by_run(program, node, len(node.value.shape) - 1)
    program.add(
        "float_softmax",
        20 + 8 * fields["length"],
        table=program.constant(op.exponentials, np.float32),
        scales=program.constant(op.factor, np.float64),
        zero=op.output_zero + y.offset,
        **fields,
        **clamp_fields(node.value, y),
    )
    return y


def _window_fields(program: TensorProgram, node: Node, op: ops.Pool, x: View, y: View) -> dict[str, Any]:
    """The fields of a step that takes each window of the padded image `x` to a pixel of `y`."""
    return {
        "source": x.window_starts(y.shape[1:], op.stride),
        "target": _run_starts(y, 0),
        "taps": program.constant(x.window_taps(op.window, op.dilation), np.uint32),
        "count": op.area,
        "length": rounded_up(x.shape[0], VECTOR),
        **clamp_fields(node.value, y),
    }


def _pool(program: TensorProgram, node: Node, op: ops.Pool) -> View:
    if op.kind == "avg" and op.area > _LARGEST_DIVISOR:
        raise NoKernelError
    x = moving.arranged(program, program.bytes_of(node.inputs[0]), 0, moving.padding_of(op), node.value.low)
    y = program.result(node, 0, offset=x.offset)
    fields = _window_fields(program, node, op, x, y)
    length = fields["length"]
    if op.kind == "max":
        program.add("maximum", (op.area + 2) * _vectors(length, 64), **fields)
        return y
    divisors = op.counts(program.values[node.inputs[0]])
    halves = divisors // 2 if op.rounding else np.zeros_like(divisors)
    table = program.constant(np.stack([divisors, halves], -1), np.int32)
    scales = _scales(program, scaling.unscaled(Sums(-op.area * x.offset, 0, 0)))
    program.add("average", (op.area + 16) * _vectors(length), table=table, scales=scales, zero=y.offset, **fields)
    return y


def _float_average(program: TensorProgram, node: Node, op: ops.FloatAverage) -> View:
    divisors = op.counts(program.values[node.inputs[0]])
    largest_total = _LARGEST_DIFFERENCE * abs(op.input_scale) * op.geometry.area
    if not largest_total < min(_LARGEST_TOTAL, scaling.LARGEST_ROUNDED * abs(op.output_scale) * int(divisors.min())):
        raise NoKernelError
    x = moving.arranged(program, program.bytes_of(node.inputs[0]), 0, moving.padding_of(op))
    y = program.result(node, 0, offset=ops.UNSIGNED_OFFSET)
    fields = _window_fields(program, node, op.geometry, x, y)
    fields["length"] = x.shape[0]
    numbers = [op.input_zero + x.offset, op.input_scale, op.output_scale, op.output_zero + ops.UNSIGNED_OFFSET]
    table = program.constant(np.append(numbers, divisors), np.float32)
    program.add("float_average", (3 * op.geometry.area + 20) * _vectors(x.shape[0]), table=table, **fields)
    return y


def _mean(program: TensorProgram, node: Node, op: fusion.Mean) -> View:
    """Vectors run along an axis that is kept. If every axis is averaged, one lane does all the work."""
    x = program.bytes_of(node.inputs[0])
    averaged_axes = op.reduce.axes
    kept_axes = [axis for axis in range(len(x.shape)) if axis not in averaged_axes]
    vector_axis = 0
    if kept_axes:
        vector_axis = x.inner_axis if x.inner_axis in kept_axes else kept_axes[-1]
        x = moving.arranged(program, x, vector_axis)
    y = program.result(node, vector_axis)
    taps = grid([x.shape[axis] for axis in averaged_axes], [x.strides[axis] for axis in averaged_axes])
    largest = _LARGEST_DIFFERENCE * len(taps)
    sums = Sums(-len(taps) * (x.offset + op.reduce.input_zero), -largest, largest)
    scale = scaling.by_multiplier(sums, op.output.multiplier, op.output.output_zero + y.offset)
    length = y.shape[vector_axis]
    program.add(
        "average",
        (len(taps) + 8) * _vectors(length),
        source=_run_starts(replace(x, shape=y.shape), vector_axis),
        target=_run_starts(y, vector_axis),
        taps=program.constant(taps, np.uint32),
        count=len(taps),
        length=length,
        stages=scale.stages,
        zero=scale.zero,
        scales=_scales(program, scale),
        **clamp_fields(node.value, y),
    )
    return y


def _matrix_columns(node: Node, shapes: list[Shape], axes: Shape) -> tuple[int, int]:
    """The longest axis of the result along which one operand does not change, and the index of that operand."""
    kept_axes = [axis for axis in range(len(node.value.shape)) if axis not in axes]
    choices = [(axis, index) for axis in kept_axes for index, shape in enumerate(shapes) if shape[axis] == 1]
    if not choices:
        raise NoKernelError
    return max(choices, key=lambda choice: node.value.shape[choice[0]])


def _sum_of_products(program: TensorProgram, node: Node, op: fusion.SumOfProducts) -> View:
    operands = [program.bytes_of(tensor) for tensor in node.inputs]
    shapes = [x.shape for x in operands]
    axis, first = _matrix_columns(node, shapes, op.axes)
    second = 1 - first
    whole_shape = np.broadcast_shapes(*shapes)
    a = operands[first].broadcast(whole_shape)
    b = moving.arranged(program, operands[second], axis).broadcast(whole_shape)
    y = program.result(node, axis)
    sizes = [whole_shape[summed] for summed in op.axes]
    taps = np.stack([grid(sizes, [x.strides[summed] for summed in op.axes]) for x in (a, b)], axis=1)
    largest = _LARGEST_DIFFERENCE**2 * len(taps)
    scale = scaling.by_multiplier(Sums(0, -largest, largest), op.output.multiplier, op.output.output_zero + y.offset)
    starts = (-a.offset - op.input_zeros[first], -b.offset - op.input_zeros[second])
    program.add(
        "sum_of_products",
        (3 * len(taps) + 8) * _vectors(y.shape[axis]),
        source=_run_starts(replace(a, shape=y.shape), axis),
        other=_run_starts(replace(b, shape=y.shape), axis),
        target=_run_starts(y, axis),
        taps=program.constant(taps, np.uint32),
        count=len(taps),
        length=y.shape[axis],
        stages=scale.stages,
        zero=scale.zero,
        scales=_scales(program, *(scaling.unscaled(Sums(start, 0, 0)) for start in starts), scale),
        **clamp_fields(node.value, y),
    )
    return y


def _binary_views(program: TensorProgram, node: Node) -> tuple[View, View, View, int]:
    """Both operands in the result's shape, the result, and the axis along which all three are dense.

    Broadcasting is free, with a stride of 0, except along that axis, where it takes a copy. One operand serves as both.
    """
    if len(node.inputs) > 2 or not node.value.is_byte:
        raise NoKernelError
    operands = [program.bytes_of(tensor) for tensor in node.inputs]
    axis = max(operands, key=lambda x: math.prod(x.shape)).inner_axis
    views = []
    for x in operands:
        along_axis = x.broadcast(ops.resized(x.shape, axis, node.value.shape[axis]))
        views.append(moving.arranged(program, along_axis, axis).broadcast(node.value.shape))
    return views[0], views[-1], program.result(node, axis), axis


def _add_binary_step(
    program: TensorProgram,
    node: Node,
    views: tuple[View, View, View, int],
    cycles: int,
    kernel: str = "binary",
    **fields: int,
) -> View:
    a, b, y, axis = views
    program.add(
        kernel,
        cycles * _vectors(y.shape[axis]),
        source=_run_starts(a, axis),
        other=_run_starts(b, axis),
        target=_run_starts(y, axis),
        length=y.shape[axis],
        **fields,
        **clamp_fields(node.value, y),
    )
    return y


def _elementwise(program: TensorProgram, node: Node, op: ops.Elementwise) -> View:
    if op.kind == "mul":
        raise NoKernelError
    a, b, y, _ = views = _binary_views(program, node)
    first_zero, second_zero = op.zeros_for(2)
    starts = (-a.offset - first_zero, -b.offset - second_zero, 0)  # the kernel reads a third Scale, and ignores it
    scales = _scales(program, *(scaling.unscaled(Sums(start, 0, 0)) for start in starts))
    operation = getattr(kernels, op.kind.upper())
    return _add_binary_step(program, node, views, 4, operation=operation, scales=scales, zero=y.offset)


def _clamp(program: TensorProgram, node: Node, op: ops.Clamp) -> View:
    """As the maximum of the operand and itself, since every step clamps to its node's range."""
    return _elementwise(program, node, ops.Elementwise("max"))


def _pair_table(program: TensorProgram, node: Node, op: fusion.PairTable) -> View:
    a, b, y, _ = views = _binary_views(program, node)
    table = op.values + y.offset
    for axis, (x, tensor) in enumerate(zip((a, b), node.inputs)):
        entries = np.arange(256) - x.offset - program.values[tensor].low  # those past the ends never occur
        table = table.take(entries, axis, mode="clip")
    return _add_binary_step(program, node, views, 24, "look_up_pairs", table=program.constant(table, np.uint8))


def _float_sum(program: TensorProgram, node: Node, op: ops.FloatSum) -> View:
    if not 255 * np.abs(op.factors).sum() + abs(op.offset) < scaling.LARGEST_ROUNDED:
        raise NoKernelError
    a, b, y, _ = views = _binary_views(program, node)
    terms = [scaling.in_float32(ops.UNSIGNED_OFFSET - x.offset, factor) for x, factor in zip((a, b), op.factors)]
    scales = _scales(program, *terms, scaling.in_float32(offset=op.offset))
    zero = y.offset - ops.UNSIGNED_OFFSET
    return _add_binary_step(program, node, views, 6, operation=kernels.FLOAT_SUM, scales=scales, zero=zero)


def _binary_scalings(op: fusion.ScaledBinary, a: View, b: View, zero: int) -> list[Scaling]:
    """In the order in which kernels/elementwise.h takes them: each operand's, and then the result's."""
    largest = _LARGEST_DIFFERENCE
    operands = [Sums(-x.offset - input_zero, -largest, largest) for x, input_zero in zip((a, b), op.input_zeros)]
    if op.kind in ("mul", "prelu"):
        products = Sums(0, -(largest**2), largest**2)
        results = [
            scaling.by_multiplier(products, rescale.multiplier, zero, may_fold_zero=False)
            for rescale in (op.output, *op.operand_rescales)
        ]
        return [*map(scaling.unscaled, operands), *results]
    if any(rescale.multiplier.shifts[0] > 0 or rescale.left_shift > 20 for rescale in op.operand_rescales):
        raise NoKernelError  # the sum might leave the bounds below
    terms = [
        scaling.by_multiplier(sums, rescale.multiplier, 0, left_shift=rescale.left_shift)
        for sums, rescale in zip(operands, op.operand_rescales)
    ]
    return [*terms, scaling.by_multiplier(Sums(0, -(2**29), 2**29), op.output.multiplier, zero, may_fold_zero=False)]


def _scaled_binary(program: TensorProgram, node: Node, op: fusion.ScaledBinary) -> View:
    operations = {"add": kernels.SCALED_ADD, "sub": kernels.SCALED_SUB, "mul": kernels.MUL, "prelu": kernels.PRELU}
    if op.output.multiplier.rounding == ops.Rounding.FLOAT32:
        operations = {"mul": kernels.FLOAT_MUL}
    if op.kind not in operations:
        raise NoKernelError
    a, b, y, _ = views = _binary_views(program, node)
    zero = y.offset + op.output.output_zero
    scalings = _binary_scalings(op, a, b, zero)
    if op.kind in ("add", "sub") and math.prod(y.shape) >= _VALUES_WORTH_FITTING:
        formula = linear_sums.fitted(op, (a.offset, b.offset, y.offset), **clamp_fields(node.value, y))
        if formula:
            table = program.constant(formula.as_table(), np.uint32)
            return _add_binary_step(program, node, views, 6, "linear_sum", table=table)
    scales = _scales(program, *scalings)
    stages = scalings[-1].stages
    return _add_binary_step(
        program, node, views, 18, operation=operations[op.kind], scales=scales, stages=stages, zero=zero
    )


RULES: dict[type[ops.Op], Callable[[TensorProgram, Node, Any], View]] = {
    ops.Conv: products.lower,
    ops.ConvTranspose: products.lower,
    ops.Linear: products.lower,
    ops.Elementwise: _elementwise,
    ops.Clamp: _clamp,
    ops.Table: _table,
    ops.Quantize: _quantize,
    ops.Dequantize: _dequantize,
    ops.Constant: _constant,
    ops.Pool: _pool,
    ops.Softmax: _softmax,
    ops.FloatSum: _float_sum,
    ops.FloatAverage: _float_average,
    ops.FloatSoftmax: _float_softmax,
    ops.Reshape: _reshape,
    ops.Transpose: _transpose,
    ops.Take: _take,
    ops.Concat: _concat,
    ops.Pad: _pad,
    fusion.ScaledBinary: _scaled_binary,
    fusion.Mean: _mean,
    fusion.SumOfProducts: _sum_of_products,
    fusion.PairTable: _pair_table,
}
# These take a node if its rule above finds no kernel.
GENERAL_RULES: dict[type[ops.Op], Callable[[TensorProgram, Node, Any], View]] = {
    **integers.RULES,
    ops.Conv: int16_products.lower,
    ops.Linear: int16_products.lower,
}
