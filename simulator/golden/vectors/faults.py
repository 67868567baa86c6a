"""The faults to plant in a layer, and the corners to reach in it: the two measures of a set of vectors.

A *fault* is a way in which another implementation could get one layer wrong. A *corner* is a case that its values can
reach, such as a saturation limit. Both follow from the layer's operations. Those that value ranges rule out are not
listed.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from bittrue.graph import interpreter, ops, serialize
from bittrue.graph.graph import Graph, Layer, Node
from bittrue.graph.ops import Int64Array
from bittrue.graph.sums import accumulate
from bittrue.simulator.golden.vectors import float32_faults

UPPER, LOWER, TIE, NEGATIVE = "upper limit", "lower limit", "rounding tie", "negative average"
SINGLE_ROUNDING = "single rounding"
_NO_LIMIT = 2**62


@dataclass(frozen=True)
class Fault:
    name: str
    node: Node  # the first node of the layer that it changes
    values: Int64Array  # of that node, with the fault
    corner: str | None = None  # that a vector reaches if it changes those values
    later_ops: Mapping[str, ops.Op] = field(default_factory=dict)  # by name, any later nodes that it changes too


def rescale_of(op: ops.Op) -> ops.Rescale | None:
    """The operation's rescale, whether it stands alone or is fused."""
    if isinstance(op, ops.Weighted):
        return op.rescale
    return op if isinstance(op, ops.Rescale) else None


def _with_rescale(op: ops.Op, rescale: ops.Rescale) -> ops.Op:
    return replace(op, rescale=rescale) if isinstance(op, ops.Weighted) else rescale


def _limit_corners(unclamped: ops.Range, limits: ops.Range | None) -> list[str]:
    if limits is None:
        return []
    corners = {UPPER: unclamped[1] > limits[1], LOWER: unclamped[0] < limits[0]}
    return [corner for corner, is_possible in corners.items() if is_possible]


def _rescale_corners(rescale: ops.Rescale, operand: ops.Range, result: ops.Value) -> list[str]:
    low, high = rescale.unclamped_bounds(operand)
    if not rescale.is_shift:
        return _limit_corners((low, high), rescale.clamp)
    # After a shift, a ReLU or an Abs is an activation of its own, and leaves no lower limit to reach.
    corners = _limit_corners((low, max(high, -low) if rescale.absolute else high), rescale.clamp)
    if rescale.activation:
        corners = [corner for corner in corners if corner != LOWER]
    if rescale.dropped_bits > 0 and result.low < result.high:
        corners.append(TIE)
    return corners


def operand_range(graph: Graph, node: Node) -> ops.Range:
    """Of what the node's rescale takes."""
    operand = graph.operand(node)
    return node.op.accumulator_range(operand) if isinstance(node.op, ops.Weighted) else operand.range


def possible_corners(graph: Graph, node: Node) -> list[str]:
    op = node.op
    operands = [graph.values[name] for name in node.inputs]
    if isinstance(op, ops.Pool):
        return [NEGATIVE] if op.kind == "avg" and op.area > 1 and node.value.low < 0 else []
    if isinstance(op, ops.Elementwise):
        return _limit_corners(op.unclamped_bounds(*operands), op.clamp)
    rescale = rescale_of(op)
    if rescale is None:
        return []
    return _rescale_corners(rescale, operand_range(graph, node), node.value)


class _Planter:
    """Plants the faults of one layer. `tensors` has the right values of the whole graph for a batch."""

    def __init__(self, graph: Graph, layer: Layer, tensors: Mapping[str, Int64Array]) -> None:
        self._graph = graph
        self._layer = layer
        self._tensors = tensors
        # Sums of products take most of the time, and nearly every fault leaves them as they are.
        weighted = ((node, node.op) for node in layer.body if isinstance(node.op, ops.Weighted))
        self._accumulators = {node.name: accumulate(op, tensors[node.inputs[0]]) for node, op in weighted}

    def _evaluate(self, node: Node, op: ops.Op) -> Int64Array:
        """The node's values if it had this operation, which has the same weights and bias as its own."""
        if isinstance(op, ops.Weighted):
            return interpreter.rescale_accumulators(op, self._accumulators[node.name])
        return interpreter.evaluate(op, *(self._tensors[name] for name in node.inputs))

    def _with_ops(self, name: str, changed: Mapping[str, ops.Op]) -> Iterator[Fault]:
        """The fault in which these nodes have other operations, unless there are none."""
        first = next((node for node in self._layer.body if node.name in changed), None)
        if first is not None:
            yield Fault(name, first, self._evaluate(first, changed[first.name]), later_ops=changed)

    def _without_limits(self, node: Node, corners: Sequence[str]) -> Iterator[Fault]:
        clamping = rescale_of(node.op) or node.op
        if not isinstance(clamping, ops.Rescale | ops.Elementwise) or clamping.clamp is None:
            return
        low, high = clamping.clamp
        is_absolute = isinstance(clamping, ops.Rescale) and clamping.absolute
        saturates = clamping.is_shift if isinstance(clamping, ops.Rescale) else not clamping.broadcasts
        limit = "saturation" if saturates else "clamp"  # the usual word for each, which reports have used
        faults = (
            (UPPER, f"no upper {limit}", (-_NO_LIMIT if is_absolute else low, _NO_LIMIT)),
            (LOWER, f"no lower {limit}", (-_NO_LIMIT, high)),
        )
        for corner, name, limits in faults:
            if corner in corners:
                opened = replace(clamping, clamp=limits)
                op = _with_rescale(node.op, opened) if isinstance(opened, ops.Rescale) else opened
                yield Fault(name, node, self._evaluate(node, op), corner)

    def _of_shifting_layer(self, node: Node, op: ops.Weighted, corners: Sequence[str]) -> Iterator[Fault]:
        sums, shift = self._accumulators[node.name], op.rescale
        varies = node.value.low < node.value.high
        if shift is not None and varies:
            doubled = ops.Rescale.from_shift(shift.total_shift + 1, shift.activation, shift.bits)
            yield Fault("the shift off by one", node, interpreter.rescale(doubled, sums))
        if op.bias is not None and (shift is None or varies):
            yield Fault("all biases off by one", node, interpreter.rescale_accumulators(op, sums + ops.BIAS_UNIT))
        if shift is None or TIE not in corners:
            return
        # Rounding half to even takes a tie down, and not up, if the integer below it is even.
        is_tie_above_even = sums % (4 * shift.half) == shift.half
        yield Fault("half-even rounding", node, interpreter.rescale(shift, sums - is_tie_above_even), TIE)
        if shift.absolute:
            yield Fault("Abs before rounding", node, interpreter.rescale(shift, np.abs(sums)))

    def _of_padding(self, node: Node) -> Iterator[Fault]:
        """Padding with the stored integer 0, and not with the zero point."""
        op, x = node.op, self._tensors[node.inputs[0]]
        if isinstance(op, ops.Pad) and op.value and any(map(any, op.widths)):
            yield Fault("padding with 0", node, interpreter.evaluate(replace(op, value=0), x))
        elif isinstance(op, ops.Conv) and op.input_zero and any(map(any, op.padding)):
            padded = interpreter.evaluate(ops.Pad(((0, 0), *op.padding)), x)
            unpadded_op = replace(op, padding=((0, 0),) * len(op.padding))
            yield Fault("padding with 0", node, interpreter.evaluate(unpadded_op, padded))

    def _of_node(self, node: Node) -> Iterator[Fault]:
        op, corners = node.op, possible_corners(self._graph, node)
        if isinstance(op, ops.Weighted) and op.only_shifts:
            yield from self._of_shifting_layer(node, op, corners)
        if isinstance(op, ops.Pool) and (corners or (op.rounding and op.area > 1)):
            x = self._tensors[node.inputs[0]]
            floored = interpreter.window_sums(op, x) // interpreter.window_counts(op, x)
            yield Fault("floored averages", node, floored, NEGATIVE if corners else None)
        yield from self._without_limits(node, corners)
        yield from self._of_padding(node)
        for name, values in float32_faults.plant(self._graph, node, self._tensors):
            yield Fault(name, node, values)

    def _in_rounding(self, rounding: ops.Rounding) -> dict[str, ops.Op]:
        """The nodes whose multipliers round differently, with this rounding. The two agree without a right shift."""
        changed = {}
        for node in self._layer.body:
            rescale = rescale_of(node.op)
            if rescale is None or rescale.multiplier.exponent is not None:
                continue
            multiplier = rescale.multiplier
            if multiplier.rounding == ops.Rounding.ONCE_IN_64_BITS:
                continue  # every build rounds these sums alike
            if multiplier.rounding == ops.Rounding.FLOAT32:
                if len(float32_faults.witnesses(rescale, rounding, operand_range(self._graph, node)).operands):
                    changed[node.name] = _with_rescale(node.op, float32_faults.in_fixed_point(rescale, rounding))
            elif multiplier.rounding != rounding and min(multiplier.shifts) < 0 and max(multiplier.shifts) <= 30:
                other = replace(rescale, multiplier=replace(multiplier, rounding=rounding))
                changed[node.name] = _with_rescale(node.op, other)
        return changed

    def faults(self, variants: Mapping[str, Graph]) -> Iterator[Fault]:
        for node in self._layer.body:
            yield from self._of_node(node)
        yield from self._with_ops(SINGLE_ROUNDING, self._in_rounding(ops.Rounding.ONCE))
        yield from self._with_ops("double rounding", self._in_rounding(ops.Rounding.TWICE))
        for name, variant in variants.items():
            other_ops = {node.name: variant.by_name[node.name].op for node in self._layer.body}
            differing = [node for node in self._layer.body if not serialize.are_equal(node.op, other_ops[node.name])]
            yield from self._with_ops(name, {node.name: other_ops[node.name] for node in differing})


def plant(
    graph: Graph, layer: Layer, tensors: Mapping[str, Int64Array], variants: Mapping[str, Graph]
) -> Iterator[Fault]:
    """Each fault that the layer can have, on a batch whose right values are `tensors`.

    `variants` are further faults, by name: graphs with the same nodes and weights, and other multipliers or tables.
    """
    return _Planter(graph, layer, tensors).faults(variants)


def layer_result(layer: Layer, fault: Fault, tensors: Mapping[str, Int64Array]) -> Int64Array:
    """What the layer gives with the fault. A fault ahead of its last node may leave no trace there."""
    changed = {fault.node.name: fault.values}
    position = next(index for index, node in enumerate(layer.body) if node is fault.node)
    for node in layer.body[position + 1 :]:
        operands = [changed[name] if name in changed else tensors[name] for name in node.inputs]
        op = fault.later_ops.get(node.name, node.op)
        if isinstance(op, ops.Table):  # a faulty value may lie past its ends
            operands = [operands[0].clip(op.first, op.first + len(op.values) - 1)]
        changed[node.name] = interpreter.evaluate(op, *operands)
    return changed[layer.name]
