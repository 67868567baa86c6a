"""Operations on the graph's tensors that are not yet part of the graph, since no layer has claimed them."""

import math
from dataclasses import dataclass

from bittrue.files.values import Array, Shape, check_size, without_batch_axis
from bittrue.graph import ops


@dataclass(frozen=True, eq=False)
class Expression:
    """Either a tensor of the graph, which has a name, or an operation on other expressions."""

    value: ops.Value
    name: str = ""
    op: ops.Op | None = None
    operands: tuple["Expression", ...] = ()

    def then(self, op: ops.Op, *others: "Expression") -> "Expression":
        operands = (self, *others)
        value = op.infer(*(operand.value for operand in operands))
        check_size(value.shape)
        return Expression(value, op=op, operands=operands)

    def reshaped(self, shape: Shape) -> "Expression":
        source = self.operands[0] if isinstance(self.op, ops.Reshape) else self
        assert math.prod(shape) == math.prod(source.value.shape)
        return source if shape == source.value.shape else source.then(ops.Reshape(shape))


def constant(values: Array) -> Expression:
    op = ops.Constant(values)
    return Expression(op.infer(), op=op)


def in_rank_of(result_shape: Shape, operand: Expression, shape: Shape) -> Expression:
    """An operand that has `shape` in the file, with the rank that the result of broadcasting has in the graph."""
    rank = len(without_batch_axis(result_shape))
    return operand.reshaped(((1,) * rank + shape)[-rank:])
