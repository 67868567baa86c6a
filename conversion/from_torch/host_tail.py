"""The tail of a model: last calls, such as a softmax, that the target lacks and that `decode` applies on the host."""

import math
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.nn import functional

from bittrue.conversion.float_graph.nodes import Node
from bittrue.files.values import Shape
from bittrue.graph import ops
from bittrue.graph.encoding.host_calls import Part, slices_of
from bittrue.layers.capture import movement
from bittrue.layers.capture.graph_module import Call, glue_call
from bittrue.layers.capture.tracing import Step, leaves

# The functions with which a tail can start. Each takes one tensor, and numbers.
TAIL_FUNCTIONS = {
    *("softmax", "log_softmax", "sigmoid", "logsigmoid", "log_sigmoid", "tanh", "hardsigmoid", "hardswish", "silu"),
    *("gelu", "elu", "selu", "celu", "mish", "leaky_relu", "softplus", "softsign", "normalize", "exp", "log", "argmax"),
}
# These may follow in a tail, as may glue.
_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "neg", "clamp"}
_TORCH_NAMES = {"radd": "add", "rmul": "mul", "truediv": "div", "log_sigmoid": "logsigmoid"}


@dataclass(frozen=True, kw_only=True)
class GlueCall(Call):
    """A call that only moves values."""

    op: ops.Op


@dataclass(frozen=True, kw_only=True)
class PartCall(Call):
    """A call on one part of its operand, which leaves the other values as they are."""

    part: Part

    def __call__(self, *operands: Tensor) -> Tensor:
        index = (slice(None), *slices_of(self.part))
        result = operands[0].clone()
        result[index] = super().__call__(operands[0][index].clone())
        return result


@dataclass(frozen=True)
class Tail:
    """A tensor that the host computes from the result of a node."""

    node: Node
    calls: tuple[Call, ...] = ()
    unsupported_steps: tuple[Step, ...] = ()  # those of its steps that the target could not have computed

    def extended(self, step: Step, function: str) -> "list[Tail] | None":
        """A tail for each result of a step that reads this one. None if the host cannot take the step over."""
        function = _TORCH_NAMES.get(function, function)
        if function in TAIL_FUNCTIONS | _ARITHMETIC:
            call = _as_call(step, function)
            if call is not None:
                unsupported = (step,) if function in TAIL_FUNCTIONS else ()
                return [Tail(self.node, (*self.calls, call), (*self.unsupported_steps, *unsupported))]

        glue_for_each_result = movement.moves(step)
        if glue_for_each_result is None:
            return None
        tails = []
        for glue in glue_for_each_result:
            tail = self
            value = ops.Value(step.inputs[0].shape[1:])
            for op in glue:
                tail = tail.with_glue(op, value.shape)
                value = op.infer(value)
            tails.append(tail)
        return tails

    def with_glue(self, op: ops.Op, shape: Shape) -> "Tail":
        """`shape` is that of this tail's result."""
        call = glue_call(op, shape)
        return replace(self, calls=(*self.calls, GlueCall(call.function, call.args, call.kwargs, op=op)))


def _is_literal(leaf: Any) -> bool:
    """Whether its `repr` is Python source for it."""
    return type(leaf) in (bool, int, str, type(None)) or (type(leaf) is float and math.isfinite(leaf))


def _as_call(step: Step, function: str) -> Call | None:
    """The step as a call that a model file can spell out. None unless all but its first argument are literals."""
    ignored = ("inplace", "_stacklevel")
    kwargs = {key: value for key, value in step.kwargs.items() if key not in ignored and value is not None}
    if not step.args or step.inputs != [step.args[0]]:
        return None
    if not all(map(_is_literal, leaves((step.args[1:], kwargs)))):
        return None
    namespace = "F" if hasattr(functional, function) else "torch"
    return Call(f"{namespace}.{function}", step.args[1:], kwargs)
