"""Bodies of several operations that one kernel computes at once. `graph/bodies.py` builds them.

A fused node takes the place of the body's last node. A body that is not recognized still runs: the interpreter
computes whichever of its operations the kernels lack.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from bittrue.files.values import HIGHEST, LOWEST, Array, Shape
from bittrue.graph import interpreter, ops
from bittrue.graph.graph import Graph, Node


@dataclass(frozen=True)
class ScaledBinary(ops.Op):
    """Two operands of bytes, less their zero points, combined with rescaling. Its node's range is its clamp."""

    kind: Literal["add", "sub", "mul", "prelu"]
    input_zeros: tuple[int, ...]
    output: ops.Rescale  # of the sum or the product
    operand_rescales: tuple[ops.Rescale, ...]  # for a sum each operand's, and for PReLU that of the positive side


@dataclass(frozen=True)
class Mean(ops.Op):
    reduce: ops.Reduce
    output: ops.Rescale


@dataclass(frozen=True, eq=False)
class WeightedRows(ops.Op):
    """Each column of an operand of (batch, rows, columns) is summed with weights of its own, as in an SVDF."""

    input_zero: int
    weights: Array  # (rows, columns)
    biases: Array  # (columns,)
    output: ops.Rescale  # it rounds twice, and so wraps the sums to int32


@dataclass(frozen=True)
class SumOfProducts(ops.Op):
    """Two operands of bytes, less their zero points, are multiplied and summed over some axes: a matrix product."""

    input_zeros: tuple[int, ...]
    axes: Shape
    output: ops.Rescale


@dataclass(frozen=True, eq=False)
class PairTable(ops.Op):
    """Any function of two bytes."""

    values: Array  # 256 by 256, indexed by each operand's distance from the low end of its range


@dataclass(frozen=True)
class FusedNode(Node):
    parts: tuple[Node, ...] = ()  # the nodes that it stands for, in order


def _is_plain_output(op: ops.Rescale) -> bool:
    """Whether it does no more than multiply, add a zero point and clamp."""
    return not (op.input_zero or op.left_shift or op.absolute)


def _only_multiplies(op: ops.Rescale) -> bool:
    return not (op.output_zero or op.clamp or op.absolute)


class _Matcher:
    def __init__(self, graph: Graph, nodes: Sequence[Node]) -> None:
        self._graph = graph
        self._reads = Counter(tensor for node in nodes for tensor in node.inputs)
        self._reads.update(output.tensor for output in graph.outputs)

    def _private_producers(self, node: Node) -> list[Node] | None:
        """The nodes that compute its operands, if nothing else reads their results."""
        if all(self._reads[tensor] == 1 and tensor in self._graph.by_name for tensor in node.inputs):
            return [self._graph.by_name[tensor] for tensor in node.inputs]
        return None

    def _fused(self, op: ops.Op, inputs: Sequence[str], *parts: Node) -> FusedNode | None:
        last = parts[-1]
        roundings = {part.op.multiplier.rounding for part in parts if isinstance(part.op, ops.Rescale)}
        is_on_bytes = last.value.is_byte and all(self._graph.values[tensor].is_byte for tensor in inputs)
        if len(roundings) > 1 or not is_on_bytes:
            return None
        return FusedNode(last.name, op, tuple(inputs), last.value, last.layer, parts=parts)

    def _scaled_sum(self, total: Node, last: Node, output: ops.Rescale) -> FusedNode | None:
        match total.op, self._private_producers(total):
            case (
                ops.Elementwise(kind="add" | "sub" as kind, input_zeros=(), clamp=None),
                [Node(op=ops.Rescale() as first) as a, Node(op=ops.Rescale() as second) as b],
            ) if _only_multiplies(first) and _only_multiplies(second):
                op = ScaledBinary(kind, (first.input_zero, second.input_zero), output, (first, second))
                return self._fused(op, (*a.inputs, *b.inputs), a, b, total, last)
        return None

    def _weighted_rows(self, terms: Node, total: Node, last: Node, output: ops.Rescale) -> FusedNode | None:
        """The terms are an operand's products with a constant, and one further constant row."""
        match self._private_producers(terms):
            case [
                Node(op=ops.Elementwise(kind="mul", clamp=None) as mul, inputs=(x, factors)) as product,
                Node(op=ops.Constant(values=biases)) as bias,
            ] if self._reads[factors] == 1:
                pass
            case _:
                return None
        constant, shape = self._graph.by_name.get(factors), self._graph.values[x].shape
        if constant is None or not isinstance(constant.op, ops.Constant) or len(shape) != 3:
            return None
        has_one_row_of_biases = biases.shape[1] == 1 and (biases == biases[0]).all()
        is_plain = has_one_row_of_biases and constant.value.shape == (1, *shape[1:])
        if not is_plain or output.multiplier.rounding != ops.Rounding.TWICE:
            return None
        input_zero, weight_zero = mul.zeros_for(2)
        op = WeightedRows(input_zero, constant.op.values[0].astype(np.int64) - weight_zero, biases[0, 0], output)
        parts = (constant, product, bias, terms, total, last)
        return FusedNode(last.name, op, (x,), last.value, last.layer, parts=parts)

    def _scaled_total(self, total: Node, reduce: ops.Reduce, last: Node, output: ops.Rescale) -> FusedNode | None:
        match self._private_producers(total):
            case [Node(op=ops.Elementwise(kind="mul", clamp=None) as mul, inputs=(_, _)) as product]:
                if not reduce.input_zero:
                    op = SumOfProducts(mul.zeros_for(2), reduce.axes, output)
                    return self._fused(op, product.inputs, product, total, last)
            case [Node(op=ops.Concat(axis=1)) as terms] if reduce == ops.Reduce((1,), 0):
                fused = self._weighted_rows(terms, total, last, output)
                if fused:
                    return fused
        return self._fused(Mean(reduce, output), total.inputs, total, last)

    def _pair_table(self, last: Node) -> FusedNode | None:
        """A table whose index is one byte, shifted left, plus another."""
        match self._private_producers(last):
            case [Node(op=ops.Elementwise(kind="add"), inputs=(first, second)) as index]:
                pass
            case _:
                return None
        shifted = self._graph.by_name.get(first)
        if shifted is None or self._reads[first] > 1 or not isinstance(shifted.op, ops.Rescale):
            return None
        operands = (*shifted.inputs, second)
        ranges = [self._graph.values[tensor].range for tensor in operands]
        if any(high - low > 255 for low, high in ranges):
            return None
        rows, columns = (np.minimum(low + np.arange(256), high) for low, high in ranges)
        every_pair = np.broadcast_arrays(interpreter.evaluate(shifted.op, rows[:, None]), columns)
        values = interpreter.evaluate(last.op, interpreter.evaluate(index.op, *every_pair))
        return self._fused(PairTable(values), operands, shifted, index, last)

    def _ending_in_rescale(self, last: Node, output: ops.Rescale) -> FusedNode | None:
        match self._private_producers(last):
            case [Node(op=ops.Reduce() as reduce) as total]:
                return self._scaled_total(total, reduce, last, output)
            case [Node(op=ops.Elementwise(kind="mul", clamp=None) as mul, inputs=(_, _)) as product]:
                return self._fused(ScaledBinary("mul", mul.zeros_for(2), output, ()), product.inputs, product, last)
            case [total]:
                return self._scaled_sum(total, last, output)
        return None

    def _prelu(self, last: Node) -> FusedNode | None:
        """The sum of `rescale(max(x, zero))` and `rescale(min(x, zero) * slopes)`."""
        match self._private_producers(last):
            case [Node(op=ops.Rescale() as positive) as above, Node(op=ops.Rescale() as negative) as below]:
                pass
            case _:
                return None
        match self._private_producers(above), self._private_producers(below):
            case [positive_part], [Node(op=ops.Elementwise(kind="mul", clamp=None) as mul, inputs=(_, _)) as product]:
                pass
            case _:
                return None
        zeros = mul.zeros_for(2)
        clamped, slopes = product.inputs
        negative_part = self._graph.by_name.get(clamped)
        if negative_part is None or self._reads[clamped] > 1 or negative_part.inputs != positive_part.inputs:
            return None
        splits_at_zero = (positive_part.op, negative_part.op) == (
            ops.Clamp(zeros[0], HIGHEST),
            ops.Clamp(LOWEST, zeros[0]),
        )
        rescales_plainly = positive == ops.Rescale(positive.multiplier, input_zero=zeros[0]) and _is_plain_output(
            negative
        )
        if not (splits_at_zero and rescales_plainly) or negative.clamp:
            return None
        op = ScaledBinary("prelu", zeros, negative, (positive,))
        return self._fused(
            op, (*positive_part.inputs, slopes), positive_part, negative_part, above, product, below, last
        )

    def _clamped_layer(self, last: Node) -> FusedNode | None:
        """Every step clamps to its node's range, so a layer with the clamp's range needs no second step."""
        match self._private_producers(last):
            case [Node(op=ops.Weighted(rescale=ops.Rescale()) | ops.FloatSum()) as layer] if layer.value.is_byte:
                return self._fused(layer.op, layer.inputs, layer, last)
        return None

    def ending_at(self, node: Node) -> FusedNode | None:
        match node.op:
            case ops.Rescale() if _is_plain_output(node.op):
                return self._ending_in_rescale(node, node.op)
            case ops.Elementwise(kind="add", input_zeros=()):
                return self._prelu(node)
            case ops.Clamp():
                return self._clamped_layer(node)
            case ops.Table():
                return self._pair_table(node)
        return None


def fuse(graph: Graph, nodes: Sequence[Node]) -> list[Node]:
    """These nodes of the graph, with one fused node for each body that is recognized."""
    matcher = _Matcher(graph, nodes)
    absorbed: set[str] = set()
    result: list[Node] = []
    for node in reversed(nodes):
        if node.name in absorbed:
            continue
        fused = matcher.ending_at(node)
        if fused:
            absorbed.update(part.name for part in fused.parts)
        result.append(fused or node)
    return result[::-1]
