"""The real functions that the integer operations stand for, as far as a gradient needs them."""

import math

import numpy as np
from numpy.typing import NDArray

from bittrue.files.values import Array
from bittrue.graph import ops
from bittrue.graph.graph import Graph, Node

Floats = NDArray[np.float64]


def factors(rescale: ops.Rescale | None) -> Floats:
    """The real factor by which it scales: one, or one for each channel."""
    if rescale is None:
        return np.ones(1)
    multiplier = rescale.multiplier
    return np.ldexp(np.array(multiplier.fractions, np.float64), np.add(multiplier.shifts, rescale.left_shift - 31))


def softmax_steps_per_unit(op: ops.Softmax | ops.FloatSoftmax) -> float:
    """By how many steps an operand must rise for its exponential to grow by the factor e."""
    if isinstance(op, ops.FloatSoftmax):
        top, below = np.maximum(op.exponentials[:2].astype(np.float64), 1e-30)
        return 1 / max(math.log(top / below), 1e-6)
    return 2**26 / max(-float(op.exponents[1]), 1.0) if len(op.exponents) > 1 else 1.0


def clamp_of(op: ops.Op) -> ops.Range | None:
    """The limits at which the operation saturates, if it has any."""
    if isinstance(op, ops.Weighted):
        return op.rescale.clamp if op.rescale else None
    if isinstance(op, ops.Clamp):
        return op.low, op.high
    if isinstance(op, ops.FloatSum | ops.FloatAverage):
        return ops.INT8_RANGE
    return op.clamp if isinstance(op, ops.Rescale | ops.Elementwise) else None


def table_slopes(table: Array, reach: int) -> Floats:
    """Along the last axis. Each is taken over `reach` entries to each side, which smooths the table's rounding."""
    entries = np.arange(table.shape[-1])
    above = np.minimum(entries + reach, entries[-1])
    below = np.maximum(entries - reach, 0)
    values = table.astype(np.float64)
    return np.asarray((values[..., above] - values[..., below]) / np.maximum(above - below, 1))


def two_table_operands(graph: Graph, node: Node) -> tuple[str, str] | None:
    """A table of two operands has the index `major * 256 + minor`. These are their names, if the node is one."""
    index = graph.by_name.get(node.inputs[0]) if isinstance(node.op, ops.Table) else None
    if index is None or not isinstance(index.op, ops.Elementwise) or index.op.kind != "add":
        return None
    shifted = graph.by_name.get(index.inputs[0])
    if shifted is None or shifted.op != ops.Rescale(left_shift=8):
        return None
    return shifted.inputs[0], index.inputs[1]
