"""`NodeBuilder`, which a reading rule gets: one traced call, and the means to add the nodes that compute it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bittrue.conversion.float_graph import transposes
from bittrue.conversion.float_graph.graph import FloatGraph
from bittrue.conversion.float_graph.nodes import Affine, Glue, Node
from bittrue.conversion.from_torch.annotations import NamedModule, attached_scales
from bittrue.files.values import Shape
from bittrue.graph import ops
from bittrue.layers.capture.tracing import Ref, Step

_IN_PLACE_OPERATORS = ("iadd", "isub", "imul", "idiv", "itruediv", "ipow")


class Refusal(Exception):
    """Raised by a rule for a call that has no exact form on the target. The message gives the cause and a remedy."""


def function_name(step: Step) -> str:
    """The call's name, whether it is written as a function, a method or an operator, in place or not."""
    name = step.name.strip("_")
    return name.removeprefix("i") if name in _IN_PLACE_OPERATORS else name


def is_whole_layer(step: Step) -> bool:
    """Whether the call is the work of one of torch's layers, and not one of many in the user's own `forward`."""
    return step.in_plain_layer and (bool(step.path) or not step.module._modules)


def origin_of(step: Step) -> str:
    """What messages call a traced call."""
    if isinstance(step.module, NamedModule):
        return step.module.display_name
    if is_whole_layer(step):
        return str(step)
    return f"'{step.name.strip('_')}' in {step.path or type(step.module).__name__}.forward"


@dataclass
class NodeBuilder:
    graph: FloatGraph
    step: Step  # the traced call
    nodes: Mapping[Ref, Node]  # for each traced tensor that has been read so far
    is_first_layer: bool = False  # whether `encode` can make the call's operand, as nothing else depends on that input
    all_steps: Sequence[Step] = ()  # of the trace, for a rule that looks ahead

    def readers_of(self, step: Step) -> list[Step]:
        return [later for later in self.all_steps if any(tensor.step is step for tensor in later.inputs)]

    @property
    def function(self) -> str:
        return function_name(self.step)

    @property
    def name(self) -> str:
        """The name for the call's nodes: that of its module, with the function's if the module does more."""
        step = self.step
        is_leaf_module = step.in_plain_layer or not step.module._modules
        if step.path and is_leaf_module:
            return step.path
        return f"{step.path}.{self.function}".lstrip(".")

    @property
    def origin(self) -> str:
        return origin_of(self.step)

    @property
    def operand(self) -> Node:
        """The first argument, which must be the only one that depends on the model's inputs."""
        traced = self.step.inputs
        if len(traced) > 1 or self.argument(0, "input") is not traced[0]:
            raise Refusal("takes weights that depend on the input, and only fixed ones convert. Use a layer's own.")
        return self.nodes[traced[0]]

    @property
    def result_shape(self) -> Shape:
        return self.step.outputs[0].shape[1:]

    @property
    def weight_scales(self) -> Tensor | None:
        """Those of the call's weight, if a QDQ file gives them."""
        return attached_scales(self.argument(1, "weight"))

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.step.argument(position, name, default)

    def parameter(self, position: int, name: str) -> Tensor | None:
        """A float32 copy of a tensor argument that does not depend on the inputs, or None if it is left out."""
        value = self.argument(position, name)
        if value is None:
            return None
        if not torch.isfinite(value).all():
            raise Refusal(f"its {name} holds NaN or infinity. Training diverged: go back to an earlier checkpoint.")
        return value.detach().float().clone()

    def note(self, text: str) -> None:
        self.graph.note(self.origin, text)

    def add(self, kind: type[Node], inputs: Sequence[Node], shape: Shape, suffix: str = "", /, **fields: Any) -> Node:
        """Add a node, named after the call. Returns the node that has its result, which may be a transposition."""
        node = kind(name=self.name + suffix, origin=self.origin, inputs=list(inputs), shape=shape, **fields)
        return transposes.append(self.graph, node)

    def glue(self, op: ops.Op, *inputs: Node) -> Node:
        shape = op.infer(*(ops.Value(node.shape) for node in inputs)).shape
        return self.add(Glue, inputs, shape, op=op)

    def reshape(self, operand: Node, shape: Shape) -> Node:
        return operand if operand.shape == shape else self.glue(ops.Reshape(shape), operand)

    def affine(
        self, operand: Node, gain: Tensor | float, offset: Tensor | float = 0.0, is_batch_norm: bool = False
    ) -> Node:
        gains = torch.as_tensor(gain, dtype=torch.float32).expand(operand.shape)
        offsets = torch.as_tensor(offset, dtype=torch.float32).expand(operand.shape)
        return self.add(Affine, [operand], operand.shape, gain=gains, offset=offsets, is_batch_norm=is_batch_norm)


# A rule reads one kind of call. It adds nodes and returns the one with the call's result, or raises `Refusal`.
# For a call with several results that all convert, it returns a list.
Rule = Callable[[NodeBuilder], Node | list[Node]]
