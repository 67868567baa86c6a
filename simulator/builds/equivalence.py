"""Proves that two builds compute a layer alike for every input, though their multipliers or formulas differ.

Multipliers that differ in their last bits often change no result at all. That can be shown without trying every input:

- After a sum, a layer is a rising function of one integer, so it is known by the places of its 255 steps.
- A layer of two operands has only 65,536 pairs of bytes to try.

The proofs assume that every sum in the range can occur, so they err only toward calling two layers different.
"""

from collections.abc import Sequence

import numpy as np

from bittrue.files.values import HIGHEST, LOWEST
from bittrue.graph import interpreter, ops, serialize
from bittrue.graph.graph import Layer, Node
from bittrue.graph.ops import Int64Array
from bittrue.graph.ops.value import INT32_RANGE
from bittrue.graph.step_functions import thresholds_of

_ANY_BYTES = ops.Value(())


def _arithmetic_of(layer: Layer) -> list[Node]:
    return [node for node in layer.body if not isinstance(node.op, (*ops.MOVES, ops.Constant))]


def _have_equal_operations(first: Sequence[Node], second: Sequence[Node]) -> bool:
    return len(first) == len(second) and all(serialize.are_equal(a.op, b.op) for a, b in zip(first, second))


def steps_after_products(op: ops.Weighted) -> Int64Array | None:
    """None if the accumulator can wrap around when it is rescaled, since the function then does not only rise."""
    rescale = op.rescale
    accumulators = op.accumulator_range(_ANY_BYTES)
    if rescale is None or rescale.multiplier.bounds(accumulators) == INT32_RANGE:
        return None
    return thresholds_of(lambda sums: interpreter.rescale(rescale, sums, (-1,)), accumulators, len(op.weight))


def _steps_after_sum(reduce: ops.Reduce, nodes: Sequence[Node]) -> Int64Array | None:
    """As a function of the sum of the stored integers. `nodes` begin with that of the sum."""
    total, *later = nodes
    count = (total.value.high - total.value.low) // (HIGHEST - LOWEST)
    for node in later:
        if isinstance(node.op, ops.Rescale) and node.op.multiplier.bounds(total.value.range) == INT32_RANGE:
            return None

    def result(stored_sums: Int64Array) -> Int64Array:
        values = stored_sums - count * reduce.input_zero
        for node in later:
            values = interpreter.evaluate(node.op, values)
        return values

    return thresholds_of(result, (count * LOWEST, count * HIGHEST))


def _for_every_pair(nodes: Sequence[Node]) -> Int64Array:
    every_byte = np.arange(LOWEST, HIGHEST + 1)
    unused_operands = [every_byte[:, None], every_byte[None, :]]
    tensors: dict[str, Int64Array] = {}
    for node in nodes:
        for name in node.inputs:
            if name not in tensors:
                tensors[name] = unused_operands.pop()
        tensors[node.name] = interpreter.evaluate(node.op, *(tensors[name] for name in node.inputs))
    return tensors[nodes[-1].name]


def _signature(layer: Layer) -> Int64Array | None:
    """An array that determines the layer's arithmetic, apart from its weights. None if there is no such proof."""
    if layer.body[-1].value.dtype == "int16":  # the proofs try only bytes
        return None
    nodes = _arithmetic_of(layer)
    match [node.op for node in nodes]:
        case [ops.Weighted() as op]:
            return steps_after_products(op)
        case [ops.Reduce() as reduce, *_]:
            return _steps_after_sum(reduce, nodes)
        case [ops.Elementwise(), ops.Reduce(), ops.Rescale() as rescale]:  # a product of two computed matrices
            sums = nodes[1].value.range
            if rescale.multiplier.bounds(sums) != INT32_RANGE and nodes[2].value.is_byte:
                return thresholds_of(lambda values: interpreter.evaluate(rescale, values), sums)
        case [ops.Rescale(), ops.Rescale(), ops.Elementwise(), ops.Rescale()]:
            return _for_every_pair(nodes)
    return None


def compute_alike(first: Layer, second: Layer) -> bool:
    """Both are the same operator of a file, with the same weights, as two builds compute it."""
    if _have_equal_operations(first.body, second.body):
        return True
    first_signature = _signature(first)
    second_signature = _signature(second)
    if first_signature is None or second_signature is None:
        return False
    return np.array_equal(first_signature, second_signature)
