"""The nodes that the float graphs of all targets have. A node stands both for an operation and for its result."""

import functools
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from bittrue.files.values import Shape
from bittrue.graph import ops
from bittrue.graph.encoding import Sensor
from bittrue.layers.arithmetic import kernels
from bittrue.layers.capture.graph_module import Call, glue_call

LayerKind = Literal["Linear", "Conv1d", "Conv2d", "ConvTranspose2d"]
KIND_BY_SPATIAL_AXES: tuple[LayerKind, ...] = ("Linear", "Conv1d", "Conv2d")


@dataclass(eq=False, kw_only=True)
class Node:
    name: str  # what its layer or variable will be called
    origin: str  # the part of the user's model that it comes from, as messages name it
    inputs: list["Node"] = field(repr=False)
    shape: Shape  # of its result

    @property
    def channel_axis(self) -> int:
        return 0

    @property
    def is_pointwise(self) -> bool:
        """Whether each value of the result is one and the same function of the operands' values at its position."""
        return False

    def compute(self, *operands: Tensor) -> Tensor:
        """The result for a batch, given the results of `inputs`."""
        raise NotImplementedError


@dataclass(eq=False, kw_only=True)
class Affine(Node):
    """`x * gain + offset`: batch normalization, or arithmetic with constants. Both tensors have the node's shape."""

    gain: Tensor
    offset: Tensor
    is_batch_norm: bool = False

    @property
    def is_pointwise(self) -> bool:
        is_uniform = all(bool(values.min() == values.max()) for values in (self.gain, self.offset))
        return type(self) is Affine and is_uniform

    def compute(self, *operands: Tensor) -> Tensor:
        return operands[0] * self.gain + self.offset


@dataclass(eq=False, kw_only=True)
class Input(Affine):
    """An input of the model. A transposition and a normalization may be folded into it, which `encode` then does."""

    order: Shape = ()  # of the transposition's axes; empty if there is none
    sensor: Sensor | None = None  # whose integers the float model's data is made from
    sensor_axis: int = 0  # of its channels, ahead of the transposition
    index_counts: Tensor | None = None  # for an input of indices: at each position, how many rows they may pick from

    def compute(self, *operands: Tensor) -> Tensor:
        batch = operands[0]
        if self.order:
            batch = batch.permute(0, *(axis + 1 for axis in self.order))
        return super().compute(batch)


@dataclass(eq=False, kw_only=True)
class QdqPair(Node):
    """A QuantizeLinear with its DequantizeLinear, or a quantizer of torch's. It has their scale, and only clamps."""

    scale: float
    zero_point: int
    limits: tuple[float, float]  # the real values at which it saturates
    tensor: str  # that holds its bytes in the file
    order: Shape  # in which it has the axes of that tensor, as it may have been moved ahead of a transposition

    @property
    def step_count(self) -> int:
        low, high = self.limits
        return round((high - low) / self.scale) + 1

    def compute(self, *operands: Tensor) -> Tensor:
        return operands[0].clamp(*self.limits)


@dataclass(eq=False, kw_only=True)
class Activation(Node):
    """A ReLU, an absolute value or neither, followed by an optional clamp to `-ceiling..ceiling`."""

    function: Literal["ReLU", "Abs"] | None = None
    ceiling: float | None = None  # as ReLU6 has; the integer model gets a scale at which it saturates there

    @property
    def is_pointwise(self) -> bool:
        return type(self) is Activation

    def activate(self, values: Tensor) -> Tensor:
        if self.function == "ReLU":
            values = values.relu()
        elif self.function == "Abs":
            values = values.abs()
        return values if self.ceiling is None else values.clamp(-self.ceiling, self.ceiling)

    def compute(self, *operands: Tensor) -> Tensor:
        return self.activate(*operands)


@dataclass(eq=False, kw_only=True)
class Weighted(Activation):
    """A linear layer or a convolution, with any activation that has been fused into it.

    Its geometry is a MAX7800x's: one padding for all sides, and stride 1, or stride 2 if it is transposed.
    """

    kind: LayerKind
    weight: Tensor  # (output channels, input channels, *kernel), for a transposed convolution too
    bias: Tensor | None = None
    padding: int = 0
    dilation: int = 1
    depthwise: bool = False
    # Conversion adds layers of its own beside the "trained" ones. A "copy" has weights of 0 and 1, and keeps its
    # input's scale and integers. A "gain" multiplies each channel by a factor, and has a scale of its own.
    role: Literal["trained", "copy", "gain"] = "trained"
    weight_scales: Tensor | None = None  # one for each output channel, if the model came quantized

    @property
    def channel_axis(self) -> int:
        return -1 if self.kind == "Linear" else 0

    @property
    def batch_channel_axis(self) -> int:
        """Where the channels are in a tensor that holds a batch of results."""
        return -1 if self.kind == "Linear" else 1

    @property
    def has_activation(self) -> bool:
        return self.function is not None or self.ceiling is not None

    @property
    def group_count(self) -> int:
        return len(self.weight) if self.depthwise else 1

    def geometry(self, axis: int) -> tuple[int, int, int]:
        """The stride, the dilation and the leading padding along a spatial axis."""
        return 2 if self.kind == "ConvTranspose2d" else 1, self.dilation, self.padding

    def per_output(self, values: Tensor) -> Tensor:
        """A value for each output channel, shaped to broadcast against the weight."""
        return values.reshape(-1, *[1] * (self.weight.ndim - 1))

    def per_input(self, values: Tensor) -> Tensor:
        """A value for each input channel, shaped to broadcast against the weight."""
        along_first_axis = self.per_output(values)
        return along_first_axis if self.depthwise else along_first_axis.transpose(0, 1)

    def accumulate(self, batch: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The result ahead of the activation, if the layer had these parameters."""
        if self.kind == "Linear":
            return functional.linear(batch, weight, bias)
        if self.kind == "ConvTranspose2d":
            return functional.conv_transpose2d(
                batch, weight.transpose(0, 1), bias, stride=2, padding=self.padding, output_padding=1
            )
        convolve = functional.conv1d if self.kind == "Conv1d" else functional.conv2d
        groups = len(weight) if self.depthwise else 1
        return convolve(batch, weight, bias, stride=1, padding=self.padding, dilation=self.dilation, groups=groups)

    def compute(self, *operands: Tensor) -> Tensor:
        return self.activate(self.accumulate(operands[0], self.weight, self.bias))


@dataclass(eq=False, kw_only=True)
class Pooling(Node):
    """Pooling without padding."""

    op: ops.Pool

    def compute(self, *operands: Tensor) -> Tensor:
        pool = kernels.max_pool if self.op.kind == "max" else kernels.mean_pool
        return pool(self.op, *operands)


@dataclass(eq=False, kw_only=True)
class Sum(Node):
    """Adds tensors of one shape, or subtracts all the others from the first."""

    subtracts: bool = False

    @property
    def is_pointwise(self) -> bool:
        return True

    def compute(self, *operands: Tensor) -> Tensor:
        return functools.reduce(torch.sub if self.subtracts else torch.add, operands)


@dataclass(eq=False, kw_only=True)
class Glue(Node):
    """Moves values without computing any: a reshape, a transposition, picking, padding or concatenation."""

    op: ops.Op

    @property
    def call(self) -> Call:
        return glue_call(self.op, self.inputs[0].shape)

    def compute(self, *operands: Tensor) -> Tensor:
        return self.call(*operands)


@dataclass(eq=False, kw_only=True)
class Refused(Node):
    """Stands for a call that could not be read, so that reading can go on and report the other problems too."""


def glue_op(node: object) -> ops.Op | None:
    """The operation of a `Glue` node, and None for anything else."""
    return node.op if isinstance(node, Glue) else None


def is_nonnegative(node: Node) -> bool:
    """Whether the node's result has no negative value, whatever the model's inputs are."""
    pending = [node]
    seen = set()
    while pending:
        current = pending.pop()
        if current in seen or (isinstance(current, Activation) and current.function is not None):
            continue
        seen.add(current)
        is_copy = isinstance(current, Weighted) and current.role == "copy"
        is_addition = isinstance(current, Sum) and not current.subtracts
        if not (is_copy or is_addition or isinstance(current, Pooling | Glue)):
            return False
        pending += current.inputs
    return True
