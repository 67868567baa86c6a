"""The chip's arithmetic in NumPy int64. It shares none with the torch layers or the exporters."""

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from bittrue.files.values import HIGHEST, LOWEST, Array, Arrays, Batch
from bittrue.graph import int8_interpreter, ops
from bittrue.graph.graph import DOUBLE_ROUNDING, HALF_UP, Graph
from bittrue.graph.ops import Int64Array
from bittrue.graph.sums import accumulate, taps


def widened(graph: Graph, name: str, x: Array) -> Array:
    return np.asarray(x, np.float32 if graph.values[name].dtype == "float32" else np.int64)


def run(graph: Graph, inputs: Sequence[Array]) -> dict[str, Int64Array]:
    """Every tensor of the graph, by name, for one batch."""
    graph.require_supported("the NumPy interpreter", _RULES, (HALF_UP, DOUBLE_ROUNDING))
    tensors = {name: widened(graph, name, x) for name, x in zip(graph.inputs, inputs, strict=True)}
    for node in graph.nodes:
        tensors[node.name] = evaluate(node.op, *(tensors[name] for name in node.inputs))
    return tensors


def with_glue(graph: Graph, batch: Batch, layers: Mapping[str, Array]) -> dict[str, Int64Array]:
    """The inputs, the layers as they are given, and what the graph's glue makes of them."""
    tensors = {name: widened(graph, name, x) for name, x in (*zip(graph.inputs, batch), *layers.items())}
    for node in (node for node in graph.nodes if node.layer is None):
        tensors[node.name] = evaluate(node.op, *(tensors[name] for name in node.inputs))
    return tensors


def outputs(graph: Graph, tensors: Mapping[str, Int64Array]) -> Arrays:
    """With their final scale. This is what a file that stops before the host's tail returns."""
    return [tensors[output.tensor] * 2.0**output.exponent for output in graph.outputs]


def evaluate(op: ops.Op, *inputs: Int64Array) -> Int64Array:
    return _RULES[type(op)](op, *inputs)


def scale(sums: Int64Array, shift: int) -> Int64Array:
    """Multiply by 2**shift / 128 and round half up."""
    return ((sums << (shift + 15)) + (1 << 21)) >> 22


def activate(rounded: Int64Array, step: ops.Requantize) -> Int64Array:
    """Saturate, then apply the activation."""
    top = 2 ** (step.bits - 1) - 1
    saturated = np.clip(rounded, -top - 1, top)
    if step.activation == "abs":
        return np.minimum(np.abs(saturated), top)
    return np.maximum(saturated, 0) if step.activation == "relu" else saturated


def window_sums(op: ops.Pool, x: Int64Array) -> Int64Array:
    return functools.reduce(np.add, (view for _, view in taps(x, *op.sizes)))


def combine(op: ops.Eltwise, *operands: Int64Array) -> Int64Array:
    """An element-wise result, ahead of saturation."""
    functions: dict[str, np.ufunc] = {"add": np.add, "sub": np.subtract, "xor": np.bitwise_xor, "or": np.bitwise_or}
    return functools.reduce(functions[op.kind], operands)


def _weighted(op: ops.Weighted, x: Int64Array) -> Int64Array:
    sums = accumulate(op, x)
    return activate(scale(sums, op.requantize.shift), op.requantize) if op.requantize else sums


def _pool(op: ops.Pool, x: Int64Array) -> Int64Array:
    if op.kind == "max":
        return functools.reduce(np.maximum, (view for _, view in taps(x, *op.sizes)))
    sums = window_sums(op, x)
    return np.sign(sums) * ((2 * np.abs(sums) + (op.area if op.rounding else 0)) // (2 * op.area))


_RULES: dict[type[ops.Op], Callable[..., Int64Array]] = {
    ops.Conv: _weighted,
    ops.ConvTranspose: _weighted,
    ops.Linear: _weighted,
    ops.Pool: _pool,
    ops.Eltwise: lambda op, *xs: np.clip(combine(op, *xs), LOWEST, HIGHEST),
    ops.Reshape: lambda op, x: x.reshape(len(x), *op.shape),
    ops.Transpose: lambda op, x: x.transpose(0, *(axis + 1 for axis in op.order)),
    ops.Take: lambda op, x: x.take(op.indices, op.axis + 1),
    ops.Concat: lambda op, *xs: np.concatenate(xs, op.axis + 1),
    ops.Pad: lambda op, x: np.pad(x, ((0, 0), *op.widths)),
    ops.Clip: lambda op, x: np.clip(x, op.low, op.high),
    ops.ShiftLeft: lambda op, x: x << op.bits,
    **int8_interpreter.RULES,
}
OPERATIONS = _RULES.keys()
