"""The faults of the operations that round in float32, as ONNX Runtime's kernels do.

Most of them change a result only for a few operands, its *witnesses*. A fault that has none is not listed.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bittrue.files.values import HIGHEST, LOWEST, Array
from bittrue.graph import floating_point, interpreter, ops
from bittrue.graph.graph import Graph, Node
from bittrue.simulator import probes
from bittrue.targets.onnx_runtime import other_forms
from bittrue.targets.onnx_runtime.arithmetic import Quantization

_REACH = 2  # of the operands that are tried on each side of a tie
_EVERY_BYTE = np.arange(LOWEST, HIGHEST + 1)


class Witnesses(NamedTuple):
    channels: Array
    operands: Array


def in_fixed_point(rescale: ops.Rescale, rounding: ops.Rounding) -> ops.Rescale:
    """The same real factors, which a fraction of 31 bits holds exactly."""
    return replace(rescale, multiplier=replace(rescale.multiplier, rounding=rounding, offset=0))


@functools.lru_cache(maxsize=512)
def witnesses(rescale: ops.Rescale, rounding: ops.Rounding, operand: ops.Range) -> Witnesses:
    """The operands in this range for which a float32 multiplier gives another result in fixed point."""
    multiplier = rescale.multiplier
    if min(multiplier.shifts) < -31 or max(multiplier.shifts) > 0 or not all(multiplier.fractions):
        return Witnesses(np.zeros(0, np.int64), np.zeros(0, np.int64))  # which no fixed-point kernel takes as it is
    ties = (_EVERY_BYTE[:-1, None] - rescale.output_zero + 0.5) / multiplier.factors.astype(np.float64)
    nearby = np.rint(ties).astype(np.int64) + np.arange(-_REACH, _REACH + 1)[:, None, None]
    nearby = nearby.clip(*operand).reshape(-1, len(multiplier.fractions))
    own = interpreter.rescale(rescale, nearby, channel_shape=(-1,))
    other = interpreter.rescale(in_fixed_point(rescale, rounding), nearby, channel_shape=(-1,))
    rows, channels = np.nonzero(own != other)
    return Witnesses(channels, nearby[rows, channels])


def _with_reciprocal(op: ops.Quantize, x: Array) -> Array:
    steps = np.rint(x * (np.float32(1) / np.float32(op.scale)))
    return np.clip(steps + op.zero_point, LOWEST, HIGHEST).astype(np.int64)


def _with_ties_away(op: ops.Quantize, x: Array) -> Array:
    return interpreter.evaluate(replace(op, ties_to_even=False), x)


_OF_QUANTIZE: dict[str, Callable[[ops.Quantize, Array], Array]] = {
    "ties away from zero": _with_ties_away,
    "multiplying by the reciprocal": _with_reciprocal,
}


@functools.lru_cache(maxsize=256)
def _sums_on_arm(op: ops.FloatSum, values: tuple[ops.Value, ...]) -> Array | None:
    """For the two operands and the result. None if the table is the operation's own, or if a scale is not known."""
    quantizations = [Quantization(np.float32(x.scale), x.zero_point) for x in values if x.scale is not None]
    if len(quantizations) != 3:
        return None
    table = other_forms.add_on_arm(_EVERY_BYTE[:, None], _EVERY_BYTE[None, :], *quantizations)
    return None if table is None or np.array_equal(table, floating_point.every_sum(op)) else table


def plant(graph: Graph, node: Node, tensors: Mapping[str, Array]) -> Iterator[tuple[str, Array]]:
    """The name of each fault that the node can have, and its values with that fault."""
    op = node.op
    operands = [tensors[name] for name in node.inputs]
    if isinstance(op, ops.Quantize) and op.ties_to_even:
        ties = probes.ties_of(op)
        for name, faulty in _OF_QUANTIZE.items():
            if not np.array_equal(faulty(op, ties), interpreter.evaluate(op, ties)):
                yield name, faulty(op, operands[0])
    elif isinstance(op, ops.FloatSum) and node.layer is not None:
        table = _sums_on_arm(op, tuple(graph.values[name] for name in (*node.inputs, node.layer)))
        if table is not None:
            yield "adding in fixed point", table[operands[0] - LOWEST, operands[1] - LOWEST]
    elif isinstance(op, ops.FloatAverage) and any(map(any, op.padding)):
        other = replace(op, counts_padding=not op.counts_padding)
        yield "padding counted differently", interpreter.evaluate(other, *operands)
