"""The gradient of a graph for its inputs, in NumPy. It only guides a search, so it need not be exact.

The forward pass is the interpreter's. Gradients pass straight through rounding, and a small share of them through a
clamp. A node's *level* is its result ahead of both, in steps of that result. An operation without a rule here passes
no gradient on.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from bittrue.files.values import HIGHEST, LOWEST, Array, Shape
from bittrue.graph import interpreter, ops
from bittrue.graph.graph import Graph, Node
from bittrue.graph.slopes import Floats, clamp_of, factors, softmax_steps_per_unit, table_slopes, two_table_operands
from bittrue.graph.sums import taps

Operands = Sequence[Array]

_LEAK = 0.05  # without it, nothing would lead out of a layer that is saturated everywhere
_TABLE_REACH = 4  # a table's slope is taken over so many entries to each side
_GRADIENT_STEPS = 2**20


def _matrices_at(op: ops.Conv | ops.ConvTranspose, tap: Shape) -> Floats:
    """The weights of one tap, as (groups, outputs of a group, inputs of a group)."""
    by_tap = np.moveaxis(op.weight, (0, 1), (-2, -1))
    return by_tap[tap].reshape(op.groups, len(op.weight) // op.groups, -1).astype(np.float64)


def _spread(op: ops.Conv, sums: Floats, shape: Shape) -> Floats:
    """From the gradient of a convolution's accumulators to that of its input, which has this shape."""
    batch, channels, *sizes = shape
    padded = np.zeros((batch, channels, *(size + sum(widths) for size, widths in zip(sizes, op.padding))))
    grouped = sums.reshape(batch, op.groups, len(op.weight) // op.groups, -1)
    for tap, view in taps(padded, op.kernel, op.stride, op.dilation):
        matrices = _matrices_at(op, tap).swapaxes(1, 2)
        is_depthwise = matrices.shape[1:] == (1, 1)
        view += (matrices * grouped if is_depthwise else matrices @ grouped).reshape(view.shape)
    return _unpadded(padded, ((0, 0), *op.padding))


def _unpadded(values: Floats, widths: Sequence[tuple[int, int]]) -> Floats:
    spans = [slice(before, size - after) for size, (before, after) in zip(values.shape[1:], widths)]
    return values[:, *spans]


def _weighted(op: ops.Conv | ops.Linear, gradient: Floats, operands: Operands) -> list[Floats]:
    """Sums of whole numbers are exact, so the search does not depend on the order in which a BLAS takes them."""
    sums = gradient * op.by_channel(factors(op.rescale))
    peaks = np.abs(sums).max(tuple(range(1, sums.ndim)), keepdims=True)
    unit = np.where(peaks > 0, peaks, 1.0) / _GRADIENT_STEPS
    whole = np.round(sums / unit)
    if isinstance(op, ops.Conv):
        return [_spread(op, whole, operands[0].shape) * unit]
    return [whole @ op.weight.astype(np.float64) * unit]


def _conv_transpose(op: ops.ConvTranspose, gradient: Floats, operands: Operands) -> list[Floats]:
    """Each input reaches one window of the uncropped result, so its gradient is a convolution with stride 2."""
    sums = gradient * op.by_channel(factors(op.rescale))
    padded = np.pad(sums, ((0, 0), (0, 0), *((width, width) for width in op.padding)))
    batch = len(gradient)
    total = np.zeros(operands[0].shape)
    for tap, view in taps(padded, op.kernel, stride=(2, 2), dilation=(1, 1)):
        matrices = _matrices_at(op, tap)
        grouped = view.reshape(batch, *matrices.shape[:2], -1)
        total += np.einsum("goi,bgop->bgip", matrices, grouped).reshape(total.shape)
    return [total]


def _summed_to(gradient: Floats, shape: Shape) -> Floats:
    """For an operand of this shape that was broadcast."""
    axes = tuple(axis for axis, size in enumerate(shape) if size != gradient.shape[axis])
    return np.asarray(gradient.sum(axes, keepdims=True))


def _elementwise(op: ops.Elementwise, gradient: Floats, operands: Operands) -> list[Floats]:
    centred = [x - zero for x, zero in zip(operands, op.zeros_for(len(operands)))]
    slopes: list[Any] = [1] * len(operands)
    if op.kind == "sub":
        slopes[1:] = [-1] * (len(operands) - 1)
    elif op.kind == "mul" and len(operands) == 2:
        slopes = centred[::-1]
    elif op.kind in ("max", "min"):
        chosen = interpreter.evaluate(ops.Elementwise(op.kind, broadcasts=True), *centred)
        slopes = [x == chosen for x in centred]
    return [_summed_to(gradient * slope, x.shape) for slope, x in zip(slopes, operands)]


def _table(op: ops.Table, gradient: Floats, operands: Operands) -> list[Floats]:
    return [gradient * table_slopes(op.values, _TABLE_REACH)[operands[0] - op.first]]


def _thresholds(op: ops.Thresholds, gradient: Floats, _: Operands) -> list[Floats]:
    reached = np.unique(op.thresholds)
    return [gradient * len(reached) / max(float(reached[-1] - reached[0]), 1.0)]


def _pool(op: ops.Pool, gradient: Floats, operands: Operands) -> list[Floats]:
    (x,) = operands
    widths = ((0, 0), *op.widths)
    padded = np.pad(x, ((0, 0), *widths), constant_values=LOWEST - 1)
    total = np.zeros(padded.shape)
    largest = interpreter.evaluate(op, x) if op.kind == "max" else None
    share = gradient / op.area
    for (_, values), (_, view) in zip(taps(padded, *op.sizes), taps(total, *op.sizes)):
        view += share if largest is None else gradient * (values == largest)
    return [_unpadded(total, widths)]


def _gathered(gradient: Floats, axis: int, indices: Sequence[int] | Array, size: int) -> Floats:
    """For an operand of this size on the axis, from which these indices were taken."""
    by_index = np.moveaxis(gradient, axis, 0)
    total = np.zeros((size, *by_index.shape[1:]))
    np.add.at(total, np.asarray(indices), by_index)
    return np.moveaxis(total, 0, axis)


def _take(op: ops.Take, gradient: Floats, operands: Operands) -> list[Floats]:
    return [_gathered(gradient, op.axis + 1, op.indices, operands[0].shape[op.axis + 1])]


def _bilinear(op: ops.Bilinear, gradient: Floats, operands: Operands) -> list[Floats]:
    for axis, (first, second, weight) in ((1, op.rows), (2, op.columns)):
        share = weight.reshape(-1, *[1] * (3 - axis)) / 1024
        size = operands[0].shape[axis]
        gradient = _gathered(gradient * (1 - share), axis, first, size) + _gathered(
            gradient * share, axis, second, size
        )
    return [gradient]


def _softmax(op: ops.Softmax, gradient: Floats, operands: Operands) -> list[Floats]:
    (x,) = operands
    exponentials = np.pad(op.exponentials, (0, 256 - len(op.exponentials)))[x.max(-1, keepdims=True) - x]
    shares = exponentials / exponentials.sum(-1, keepdims=True)
    if op.inverse is None:
        by_unit = (HIGHEST - LOWEST) * shares * (gradient - (shares * gradient).sum(-1, keepdims=True))
    else:
        by_unit = 16 * (gradient - shares * gradient.sum(-1, keepdims=True))
    return [by_unit / softmax_steps_per_unit(op)]


def _float_sum(op: ops.FloatSum, gradient: Floats, operands: Operands) -> list[Floats]:
    return [_summed_to(gradient * factor, x.shape) for factor, x in zip(op.factors, operands)]


def _float_average(op: ops.FloatAverage, gradient: Floats, operands: Operands) -> list[Floats]:
    return _pool(op.geometry, gradient * (op.input_scale / op.output_scale), operands)


def _float_softmax(op: ops.FloatSoftmax, gradient: Floats, operands: Operands) -> list[Floats]:
    (x,) = operands
    exponentials = op.exponentials[x.max(-1, keepdims=True) - x].astype(np.float64)
    shares = exponentials / exponentials.sum(-1, keepdims=True)
    by_unit = op.factor * shares * (gradient - (shares * gradient).sum(-1, keepdims=True))
    return [by_unit / softmax_steps_per_unit(op)]


def _concat(op: ops.Concat, gradient: Floats, operands: Operands) -> list[Floats]:
    ends = np.cumsum([x.shape[op.axis + 1] for x in operands])
    return np.split(gradient, ends[:-1], op.axis + 1)


# Each rule takes the gradient of a node's level to those of its operands.
_RULES: dict[type[ops.Op], Callable[[Any, Floats, Operands], list[Floats]]] = {
    ops.Conv: _weighted,
    ops.Linear: _weighted,
    ops.ConvTranspose: _conv_transpose,
    ops.Rescale: lambda op, gradient, _: [gradient * factors(op)[0]],
    ops.Elementwise: _elementwise,
    ops.Clamp: lambda op, gradient, _: [gradient],
    ops.Table: _table,
    ops.Thresholds: _thresholds,
    ops.Quantize: lambda op, gradient, _: [gradient],  # the search moves a float input in steps of this result
    ops.Pool: _pool,
    ops.Reduce: lambda op, gradient, operands: [np.broadcast_to(gradient, operands[0].shape)],
    ops.Bilinear: _bilinear,
    ops.Softmax: _softmax,
    ops.FloatSum: _float_sum,
    ops.FloatAverage: _float_average,
    ops.FloatSoftmax: _float_softmax,
    ops.Dequantize: lambda op, gradient, _: [gradient * op.scales],
    ops.Reshape: lambda op, gradient, operands: [gradient.reshape(operands[0].shape)],
    ops.Transpose: lambda op, gradient, _: [gradient.transpose(0, *(np.argsort(op.order) + 1))],
    ops.Take: _take,
    ops.Concat: _concat,
    ops.Pad: lambda op, gradient, _: [_unpadded(gradient, op.widths)],
}


def _table_of_two(op: ops.Table, gradient: Floats, index: Array, operands: Operands) -> list[Floats]:
    table = op.values.reshape(-1, 256)
    position = np.divmod(index - op.first, 256)
    slopes = [table_slopes(table.T, _TABLE_REACH).T[position], table_slopes(table, _TABLE_REACH)[position]]
    return [_summed_to(gradient * slope, x.shape) for slope, x in zip(slopes, operands)]


def _of_operands(graph: Graph, node: Node, gradient: Floats, tensors: Mapping[str, Array]) -> list[tuple[str, Floats]]:
    pair = two_table_operands(graph, node)
    if pair is not None and isinstance(node.op, ops.Table):
        operands = [tensors[name] for name in pair]
        return list(zip(pair, _table_of_two(node.op, gradient, tensors[node.inputs[0]], operands)))
    rule = _RULES[type(node.op)]
    return list(zip(node.inputs, rule(node.op, gradient, [tensors[name] for name in node.inputs])))


def input_gradients(graph: Graph, tensors: Mapping[str, Array], of_levels: Mapping[str, Floats]) -> list[Floats]:
    """For each input of the graph. `tensors` are the interpreter's, and `of_levels` the gradients to start from."""
    of_results: dict[str, Floats] = {}
    for node in reversed(graph.needed_for(of_levels)):
        parts = [of_levels[node.name]] if node.name in of_levels else []
        if node.name in of_results:
            gradient = of_results.pop(node.name)
            limits = clamp_of(node.op)
            if limits is not None:
                is_inside = (tensors[node.name] > limits[0]) & (tensors[node.name] < limits[1])
                gradient = gradient * np.where(is_inside, 1.0, _LEAK)
            parts.append(gradient)
        if not parts or type(node.op) not in _RULES:
            continue
        for name, gradient in _of_operands(graph, node, sum(parts[1:], start=parts[0]), tensors):
            of_results[name] = of_results[name] + gradient if name in of_results else gradient
    return [of_results.get(name, np.zeros(tensors[name].shape)) + of_levels.get(name, 0.0) for name in graph.inputs]
