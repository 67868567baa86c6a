"""Adding the nodes for one call of the float model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from bittrue.conversion.float_graph import transposes
from bittrue.conversion.float_graph.nodes import Affine, Glue, Network, Node, Pool, diagonal
from bittrue.files.values import Shape
from bittrue.graph import ops
from bittrue.layers.capture.tracing import Ref, Step
from bittrue.targets.max7800x.devices import Device

N = TypeVar("N", bound=Node)
Widths = Sequence[tuple[int, int]]  # before and after, for each spatial axis


class Refusal(Exception):
    """A call that has no exact form on the target. The message gives the cause and a suggestion."""


def is_layer(step: Step) -> bool:
    """Whether the module that makes the call is there for no other."""
    return step.in_plain_layer and (bool(step.path) or not step.module._modules)


def origin(step: Step) -> str:
    """What a call is known as in messages."""
    if node := getattr(step.module, "onnx_node", None):
        return node
    if is_layer(step):
        return str(step)
    return f"'{step.name.strip('_')}' in {step.path or type(step.module).__name__}.forward"


@dataclass
class Builder:
    network: Network
    step: Step
    known: Mapping[Ref, Node]
    is_first: bool = False  # whether nothing but this call reads the input that its operand is made from

    @property
    def device(self) -> Device:
        assert isinstance(self.network.target, Device)
        return self.network.target

    @property
    def steps(self) -> Tensor | None:
        return getattr(self.step.argument(1, "weight"), "steps", None)

    @property
    def function(self) -> str:
        """The call's name, whether it is written as a function, a method or an operator, in place or not."""
        name = self.step.name.strip("_")
        return name[1:] if name in ("iadd", "isub", "imul", "idiv", "itruediv") else name

    @property
    def name(self) -> str:
        step = self.step
        is_leaf = step.in_plain_layer or not step.module._modules
        return step.path if step.path and is_leaf else f"{step.path}.{self.function}".lstrip(".")

    @property
    def source(self) -> Node:
        """The one operand that depends on the model's inputs, which is the first."""
        if len(self.step.inputs) > 1 or self.step.argument(0, "input") is not self.step.inputs[0]:
            raise Refusal("takes weights that depend on the input, and only fixed ones convert. Use a layer's own.")
        return self.known[self.step.inputs[0]]

    @property
    def shape(self) -> Shape:
        return self.step.outputs[0].shape[1:]

    def constant(self, position: int, name: str) -> Tensor | None:
        value = self.step.argument(position, name)
        if value is not None and not torch.isfinite(value).all():
            raise Refusal(f"its {name} holds NaN or infinity. Training diverged: go back to an earlier checkpoint.")
        return None if value is None else value.detach().float().clone()

    def note(self, text: str) -> None:
        self.network.note(origin(self.step), text)

    def keep(self, node: N) -> N:
        self.network.nodes.append(node)
        return node

    def add(self, kind: type[N], inputs: Sequence[Node], shape: Shape, suffix: str = "", /, **fields: Any) -> Node:
        node = kind(name=self.name + suffix, origin=origin(self.step), inputs=[*inputs], shape=shape, **fields)
        return transposes.add(self.network, node)

    def glue(self, op: ops.Op, *inputs: Node) -> Node:
        shape = op.infer(*(ops.Value(x.shape) for x in inputs)).shape
        return self.add(Glue, inputs, shape, op=op)

    def reshape(self, x: Node, shape: Shape) -> Node:
        return x if x.shape == shape else self.glue(ops.Reshape(shape), x)

    def affine(self, x: Node, gain: Tensor | float, offset: Tensor | float = 0.0, normalizes: bool = False) -> Node:
        gain, offset = (torch.as_tensor(part, dtype=torch.float32).expand(x.shape) for part in (gain, offset))
        return self.add(Affine, [x], x.shape, gain=gain, offset=offset, normalizes=normalizes)

    def pad(self, x: Node, widths: Widths) -> Node:
        """Add zeros, on the chip if it can."""
        amounts = {side for width in widths for side in width}
        if amounts == {0}:
            return x
        most = self.device.padded_conv1d_channels if len(widths) == 1 else None
        if len(amounts) == 1 and max(amounts) in self.device.conv2d_paddings and x.shape[0] <= (most or x.shape[0]):
            self.note("its padding is added by an identity convolution, which costs a layer for each row")
            for _ in range(max(amounts)):
                x = self.keep(diagonal(x, self.name + "_pad", origin(self.step), padding=1))
            return x
        return self.glue(ops.Pad(((0, 0), *widths)), x)

    def take(self, x: Node, positions: Sequence[Sequence[int]]) -> Node:
        """Keep these positions of each spatial axis."""
        for axis, kept in enumerate(positions, 1):
            if list(kept) != list(range(x.shape[axis])):
                x = self.glue(ops.Take(axis, tuple(kept)), x)
        return x

    def pool(self, x: Node, op: ops.Pool, suffix: str = "") -> Node:
        return self.add(Pool, [x], op.infer(ops.Value(x.shape)).shape, suffix, op=op)

    def subsample(self, x: Node, positions: Sequence[range]) -> Node:
        """The same for even steps, which a pooling window of 1 takes if they are the same on each axis."""
        steps = {kept.step for kept in positions if len(kept) > 1} or {max(kept.step for kept in positions)}
        step, axes = max(steps), len(positions)
        is_pooling = step > 1 and step in self.device.pool_strides["Max"]
        if len(steps) > 1 or not is_pooling or any(x.start for x in positions):
            return self.take(x, positions)
        x = self.pool(x, ops.Pool("max", (1,) * axes, (step,) * axes, (1,) * axes), "_subsample")
        return self.take(x, [range(len(kept)) for kept in positions])
