"""A converted network as plain data. The module runs it and `source` prints it, so the two cannot disagree."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from bittrue.graph import ops
from bittrue.graph.ops import Shape

_NAMESPACES = {"torch": torch, "F": functional, "operator": operator}


@dataclass(frozen=True)
class Call:
    """A function, by its name in source text, with the arguments that follow its operands."""

    function: str
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def takes_list(self) -> bool:
        return self.function == "torch.cat"

    def __call__(self, *operands: Tensor, owner: nn.Module | None = None) -> Tensor:
        space, name = self.function.split(".")
        function: Callable[..., Tensor] = getattr(owner if space == "self" else _NAMESPACES[space], name)
        return function(*([list(operands)] if self.takes_list else operands), *self.args, **self.kwargs)


def glue_call(op: ops.Op, shape: Shape) -> Call:
    """The torch call for an operation that only moves the values of a tensor of this shape."""
    match op:
        case ops.Reshape(shape=target):
            return (
                Call("torch.flatten", (1,)) if len(target) == 1 and shape else Call("torch.reshape", ((-1, *target),))
            )
        case ops.Transpose(order=order):
            return Call("torch.permute", ((0, *(axis + 1 for axis in order)),))
        case ops.Concat(axis=axis):
            return Call("torch.cat", (axis + 1,))
        case ops.Pad(widths=widths):
            first = next(axis for axis, width in enumerate(widths) if any(width))
            return Call("F.pad", (tuple(side for width in reversed(widths[first:]) for side in width),))
    assert isinstance(op, ops.Take)
    return Call("operator.getitem", ((*[slice(None)] * (op.axis + 1), op.as_slice or list(op.indices)),))


@dataclass(frozen=True)
class Statement:
    result: str
    call: Call
    operands: tuple[str, ...]


@dataclass(frozen=True)
class Program:
    layers: dict[str, Call]  # constructors of the ai8x interface
    inputs: tuple[str, ...]
    statements: tuple[Statement, ...]
    outputs: tuple[str, ...]


class Converted(nn.Module):
    """Chip layers, called as a program says."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        self.program = program

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        if len(inputs) != len(self.program.inputs):
            raise TypeError(f"the model has {len(self.program.inputs)} input(s), and {len(inputs)} were given")
        known = dict(zip(self.program.inputs, inputs))
        for line in self.program.statements:
            known[line.result] = line.call(*(known[name] for name in line.operands), owner=self)
        outputs = tuple(known[name] for name in self.program.outputs)
        return outputs[0] if len(outputs) == 1 else outputs
