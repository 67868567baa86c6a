"""What each operation computes, in NumPy int64: the definition of the graph's arithmetic.

Every tensor has a batch axis in front. The torch layers, the C kernels and the exporters have arithmetic of their own,
so that their agreement with this means something.
"""

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from bittrue.files.values import HIGHEST, LOWEST, Array, Arrays, Batch
from bittrue.graph import fixed_point, floating_point, ops
from bittrue.graph.graph import Graph
from bittrue.graph.ops import Int64Array
from bittrue.graph.sums import accumulate, taps

_COMBINE: dict[str, np.ufunc] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "xor": np.bitwise_xor,
    "or": np.bitwise_or,
}


def run(graph: Graph, inputs: Sequence[Array]) -> dict[str, Int64Array]:
    """Every tensor of the graph, by name, for one batch."""
    graph.require_supported("the NumPy interpreter", _RULES)
    tensors = {name: widened(graph, name, x) for name, x in zip(graph.inputs, inputs, strict=True)}
    for node in graph.nodes:
        tensors[node.name] = evaluate(node.op, *(tensors[name] for name in node.inputs))
    return tensors


def with_glue(graph: Graph, batch: Batch, layers: Mapping[str, Array]) -> dict[str, Int64Array]:
    """Like `run`, but the layers' results are given, and only the glue is computed."""
    given = {**dict(zip(graph.inputs, batch)), **layers}
    tensors = {name: widened(graph, name, x) for name, x in given.items()}
    for node in graph.nodes:
        if node.layer is None:
            tensors[node.name] = evaluate(node.op, *(tensors[name] for name in node.inputs))
    return tensors


def outputs(graph: Graph, tensors: Mapping[str, Int64Array]) -> Arrays:
    """With their final scale. This is what a file that stops before the host's tail returns."""
    return [tensors[output.tensor] * 2.0**output.exponent for output in graph.outputs]


def widened(graph: Graph, name: str, x: Array) -> Array:
    """A tensor's values in the type that the interpreter computes in."""
    return np.asarray(x, np.float32 if graph.values[name].dtype == "float32" else np.int64)


def evaluate(op: ops.Op, *inputs: Int64Array) -> Int64Array:
    return _RULES[type(op)](op, *inputs)


def _clamp(x: Int64Array, limits: ops.Range | None) -> Int64Array:
    return x if limits is None else np.clip(x, *limits)


def rescale(op: ops.Rescale, x: Int64Array, channel_shape: tuple[int, ...] = ()) -> Int64Array:
    if op.input_zero or op.left_shift:
        x = (x - op.input_zero) << op.left_shift
    multiply = floating_point.multiply if op.multiplier.rounding == ops.Rounding.FLOAT32 else fixed_point.multiply
    y = multiply(x, op.multiplier, channel_shape) + op.output_zero
    y = _clamp(y, op.clamp)
    return np.abs(y) if op.absolute else y


def rescale_accumulators(op: ops.Weighted, sums: Int64Array) -> Int64Array:
    if op.rescale is None:
        return sums
    return rescale(op.rescale, sums, op.by_channel(op.rescale.multiplier.fractions).shape)


def _weighted(op: ops.Weighted, x: Int64Array) -> Int64Array:
    return rescale_accumulators(op, accumulate(op, x))


def _elementwise(op: ops.Elementwise, *operands: Int64Array) -> Int64Array:
    centred = [x - zero for x, zero in zip(operands, op.zeros_for(len(operands)))]
    return _clamp(functools.reduce(_COMBINE[op.kind], centred), op.clamp)


def _divide_to_nearest(x: Int64Array, divisor: Int64Array | int) -> Int64Array:
    """Halves go away from zero."""
    magnitude = np.floor_divide(np.abs(x) + divisor // 2, divisor)
    return np.where(x < 0, -magnitude, magnitude)


def _over_windows(op: ops.Pool, x: Int64Array, combine: np.ufunc, neutral: int) -> Int64Array:
    if op.padding:
        x = np.pad(x, ((0, 0), (0, 0), *op.padding), constant_values=neutral)
    return functools.reduce(combine, (view for _, view in taps(x, *op.sizes)))


def window_sums(op: ops.Pool, x: Int64Array) -> Int64Array:
    return _over_windows(op, x, np.add, 0)


def window_counts(op: ops.Pool, x: Int64Array) -> Int64Array:
    """How many values each average has. The padding has none."""
    return window_sums(op, np.ones_like(x[:1, :1]))


def _pool(op: ops.Pool, x: Int64Array) -> Int64Array:
    if op.kind == "max":
        return _over_windows(op, x, np.maximum, np.iinfo(np.int64).min)
    sums = window_sums(op, x)
    counts = window_counts(op, x)
    return _divide_to_nearest(sums, counts) if op.rounding else np.sign(sums) * (np.abs(sums) // counts)


def _reduce(op: ops.Reduce, x: Int64Array) -> Int64Array:
    return (x - op.input_zero).sum(tuple(axis + 1 for axis in op.axes), keepdims=True)


def _bilinear(op: ops.Bilinear, x: Int64Array) -> Int64Array:
    for axis, (first, second, weight) in ((1, op.rows), (2, op.columns)):
        weight = weight.reshape(-1, *[1] * (3 - axis))
        x = x.take(first, axis) * (1024 - weight) + x.take(second, axis) * weight
    return (x + 2**19) >> 20 if op.rounding == ops.Rounding.ONCE else _divide_to_nearest(x, 2**20)


def _softmax(op: ops.Softmax, x: Int64Array) -> Int64Array:
    distance = x.max(-1, keepdims=True) - x
    reach = len(op.exponents)
    exponentials = np.pad(op.exponentials, (0, 256 - reach))[distance]
    total = fixed_point.rounding_shift_right(exponentials, 12).sum(-1, keepdims=True)  # in Q12

    if op.inverse is None:
        zeros = fixed_point.leading_zeros(total)
        reciprocal = fixed_point.one_over_one_plus((total << zeros) - 2**31)  # of the total, normalized to 1..2
        shares = fixed_point.rounding_high_multiply(reciprocal, exponentials)
        steps = fixed_point.rounding_shift_right(shares, 43 - op.bits - zeros)
        return np.clip(steps, 0, 2**op.bits - 1) - 2 ** (op.bits - 1)

    exponents = np.pad(op.exponents, (0, 256 - reach))[distance]
    logarithm = fixed_point.logarithm(total)
    first_to_underflow = -fixed_point.multiply(logarithm - 2**31, op.inverse)
    y = np.clip(fixed_point.rounding_shift_right(exponents - logarithm, 22) + HIGHEST, LOWEST, HIGHEST)
    return np.where(distance < np.minimum(reach, first_to_underflow), y, LOWEST)


def _quantize(op: ops.Quantize, x: Array) -> Int64Array:
    with np.errstate(over="ignore"):
        quotient = x.astype(np.float32) / np.float32(op.scale)
    steps = quotient.astype(np.float64).clip(-op.reach, op.reach)
    nearest = np.rint(steps) if op.ties_to_even else np.trunc(steps + np.copysign(0.5, steps))
    rounded = nearest.astype(np.int64)
    limits = np.iinfo(op.dtype)
    return np.clip(rounded + op.zero_point, limits.min, limits.max)


def _in_working_type(values: Array) -> Array:
    return values if values.dtype.kind == "f" else values.astype(np.int64)


_RULES: dict[type[ops.Op], Callable[..., Int64Array]] = {
    ops.Conv: _weighted,
    ops.ConvTranspose: _weighted,
    ops.Linear: _weighted,
    ops.Rescale: rescale,
    ops.Elementwise: _elementwise,
    ops.Clamp: lambda op, x: np.clip(x, op.low, op.high),
    ops.Table: lambda op, x: _in_working_type(op.values[x - op.first]),
    ops.Thresholds: lambda op, x: LOWEST + op.thresholds.searchsorted(x, side="right"),
    ops.Quantize: _quantize,
    ops.Constant: lambda op, x: np.broadcast_to(_in_working_type(op.values), (len(x), *op.values.shape)),
    ops.Pool: _pool,
    ops.Reduce: _reduce,
    ops.Bilinear: _bilinear,
    ops.Softmax: _softmax,
    ops.FloatSum: floating_point.float_sum,
    ops.FloatAverage: floating_point.float_average,
    ops.FloatSoftmax: floating_point.float_softmax,
    ops.Dequantize: floating_point.dequantize,
    ops.Reshape: lambda op, x: x.reshape(len(x), *op.shape),
    ops.Transpose: lambda op, x: x.transpose(0, *(axis + 1 for axis in op.order)),
    ops.Take: lambda op, x: x.take(op.indices, op.axis + 1),
    ops.Concat: lambda op, *parts: np.concatenate(parts, op.axis + 1),
    ops.Pad: lambda op, x: np.pad(x, ((0, 0), *op.widths), constant_values=op.value),
}
OPERATIONS = _RULES.keys()
