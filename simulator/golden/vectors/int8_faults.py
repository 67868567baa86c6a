"""The ways in which other kernels leave tflite-micro's, planted in one layer at a time."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from bittrue.graph import int8_interpreter, int8_ops, ops, sums
from bittrue.graph.graph import Graph, Node
from bittrue.graph.int8_ops import Multiplier
from bittrue.graph.ops import Int64Array
from bittrue.targets.tflite_micro import multipliers

_PRECISION = "the multiplier in the other precision"


def _rounded_once(x: Int64Array, fraction: Any, shift: Any) -> Int64Array:
    return (x * fraction + (1 << 30 - np.minimum(shift, 30))) >> 31 - np.minimum(shift, 30)


def _differ(first: tuple[Multiplier, ...], second: tuple[Multiplier, ...]) -> bool:
    return any((a.fraction != b.fraction).any() for a, b in zip(first, second))


def _in_sums(graph: Graph, node: Node, op: int8_ops.ScaledSums, x: Int64Array) -> Iterator[tuple[str, Int64Array]]:
    totals = int8_interpreter.accumulators(op, x)
    yield "", int8_interpreter.requantized(op, totals)
    if op.multiplier.shift.min() < 0:
        yield "single rounding", int8_interpreter.requantized(op, totals, _rounded_once)
    for precision in (np.float32, np.float64):
        other = multipliers.of_sums(graph.operand(node), op.weight_scales, op.result, precision)
        if _differ((other,), (op.multiplier,)):
            yield _PRECISION, int8_interpreter.requantized(replace(op, multiplier=other), totals)
    if isinstance(op.sums, ops.Conv) and op.input_zero and any(map(any, op.sums.padding)):
        flush = replace(op.sums, padding=((0, 0), (0, 0)))
        padded = np.pad(x, ((0, 0), (0, 0), *op.sums.padding))
        yield "padding with 0", int8_interpreter.requantized(op, sums.accumulate(flush, padded - op.input_zero))


def _unclamped(graph: Graph, node: Node, *operands: Int64Array) -> Iterator[tuple[str, Int64Array]]:
    """The right values first, under no name."""
    op = node.op
    if isinstance(op, int8_ops.ScaledSums):
        yield from _in_sums(graph, node, op, *operands)
    elif isinstance(op, int8_ops.Mean):
        yield "", int8_interpreter.averaged(op, operands[0])
        yield "single rounding", int8_interpreter.averaged(op, operands[0], _rounded_once)
    elif isinstance(op, int8_ops.Binary) and op.multipliers:
        a, b = operands
        yield "", int8_interpreter.combined(op, a, b)
        yield "single rounding", int8_interpreter.combined(op, a, b, _rounded_once)
        for precision in (np.float32, np.float64):
            other = multipliers.of_binary(
                op.kind, graph.operand(node), graph.values[node.inputs[1]], op.result, precision
            )
            if _differ(other, op.multipliers):
                yield _PRECISION, int8_interpreter.combined(replace(op, multipliers=other), a, b)


def mutants(graph: Graph, node: Node, *operands: Int64Array) -> Iterator[tuple[str, Int64Array]]:
    """Each fault, with the node's values under it."""
    op, low, high = node.op, node.value.low, node.value.high
    if isinstance(op, int8_ops.Fill) and op.value and any(map(any, op.widths)):
        yield "padding with 0", np.pad(operands[0], ((0, 0), *op.widths))
    for fault, values in _unclamped(graph, node, *operands):
        if fault:
            yield fault, values.clip(low, high)
        elif not isinstance(op, int8_ops.Mean):
            yield from (("no upper clamp", np.maximum(values, low)), ("no lower clamp", np.minimum(values, high)))
