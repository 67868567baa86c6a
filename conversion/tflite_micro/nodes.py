"""The nodes that only a float graph for tflite-micro has. Their channels are still first."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bittrue.conversion.float_graph.nodes import Node, Weighted
from bittrue.conversion.from_torch.node_builder import NodeBuilder
from bittrue.conversion.from_torch.own_calls import interpolate_from_corner
from bittrue.files.values import Shape
from bittrue.graph.ops import Widths


def _padded(batch: Tensor, widths: Widths, value: float = 0.0) -> Tensor:
    return functional.pad(batch, [side for width in reversed(widths) for side in width], value=value)


@dataclass(eq=False, kw_only=True)
class Convolution(Weighted):
    """A convolution of any geometry. Of the geometry in `Weighted`, only `padding` is set: to 1 if there is any."""

    stride: Shape
    widths: Widths  # the padding; for a transposed convolution, what is cropped from its result
    dilations: Shape
    groups: int = 1

    @property
    def group_count(self) -> int:
        return self.groups

    def geometry(self, axis: int) -> tuple[int, int, int]:
        return self.stride[axis], self.dilations[axis], self.widths[axis][0]

    def per_input(self, values: Tensor) -> Tensor:
        outputs_per_group = len(self.weight) // self.groups
        by_output = values.reshape(self.groups, -1).repeat_interleave(outputs_per_group, 0)
        return by_output.reshape(*by_output.shape, *[1] * len(self.stride))

    def accumulate(self, batch: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        axes = len(self.stride)
        if self.kind != "ConvTranspose2d":
            convolve = functional.conv1d if axes == 1 else functional.conv2d
            padded = _padded(batch, self.widths)
            return convolve(padded, weight, bias, stride=self.stride, dilation=self.dilations, groups=self.groups)
        spread = functional.conv_transpose1d if axes == 1 else functional.conv_transpose2d
        whole = spread(batch, weight.transpose(0, 1), stride=self.stride)
        cropped = _padded(whole, tuple((-before, -after) for before, after in self.widths))
        return cropped if bias is None else cropped + bias.reshape(-1, *[1] * axes)


@dataclass(eq=False, kw_only=True)
class Clamp(Node):
    """A clamp with other limits than those of ReLU and ReLU6."""

    low: float
    high: float

    @property
    def is_pointwise(self) -> bool:
        return True

    def compute(self, *operands: Tensor) -> Tensor:
        return operands[0].clamp(self.low, self.high)


@dataclass(eq=False, kw_only=True)
class ConstantChannel(Node):
    """Its operand with one more channel, which has this value throughout."""

    value: float

    def compute(self, *operands: Tensor) -> Tensor:
        return _padded(operands[0], ((0, 1), *[(0, 0)] * (len(self.shape) - 1)), self.value)


def _max_pool(batch: Tensor, window: Shape, stride: Shape, widths: Widths) -> Tensor:
    pool = functional.max_pool1d if len(window) == 1 else functional.max_pool2d
    return pool(_padded(batch, widths, value=-torch.inf), window, stride)


def _average_pool(batch: Tensor, window: Shape, stride: Shape, widths: Widths) -> Tensor:
    """As in TFLite, the padding does not count."""
    pool = functional.avg_pool1d if len(window) == 1 else functional.avg_pool2d
    mean_with_padding = pool(_padded(batch, widths), window, stride)
    share_inside = pool(_padded(torch.ones_like(batch[:1, :1]), widths), window, stride)
    return mean_with_padding / share_inside


def _resize_bilinear(batch: Tensor, size: Shape, align_corners: bool, half_pixel_centres: bool) -> Tensor:
    if not align_corners and not half_pixel_centres:
        return interpolate_from_corner(batch, size)
    return functional.interpolate(batch, size, mode="bilinear", align_corners=align_corners)


# The parameters after the operands are the node's `options`. Their axes do not count the batch's.
_IN_FLOAT: dict[str, Callable[..., Tensor]] = {
    "ADD": torch.add,
    "SUB": torch.sub,
    "MUL": torch.mul,
    "MAXIMUM": torch.maximum,
    "MINIMUM": torch.minimum,
    "LOGISTIC": torch.sigmoid,
    "TANH": torch.tanh,
    "HARD_SWISH": functional.hardswish,
    "LEAKY_RELU": lambda batch, alpha: functional.leaky_relu(batch, alpha),
    "PRELU": lambda batch, slopes: torch.where(batch < 0, batch * slopes, batch),
    "SOFTMAX": lambda batch, axis: batch.softmax(axis + 1),
    "LOG_SOFTMAX": lambda batch, axis: batch.log_softmax(axis + 1),
    "MEAN": lambda batch, axes: batch.mean([axis + 1 for axis in axes], keepdim=True),
    "REDUCE_MAX": lambda batch, axes: batch.amax([axis + 1 for axis in axes], keepdim=True),
    "L2_NORMALIZATION": lambda batch, axis, least: functional.normalize(batch, dim=axis + 1, eps=least),
    "MAX_POOL_2D": _max_pool,
    "AVERAGE_POOL_2D": _average_pool,
    "RESIZE_BILINEAR": _resize_bilinear,
}
_POINTWISE = ("ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM", "LOGISTIC", "TANH", "HARD_SWISH", "LEAKY_RELU")


@dataclass(eq=False, kw_only=True)
class Builtin(Node):
    """One of TFLite's builtin operators that have no weights."""

    kind: str
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def is_pointwise(self) -> bool:
        return self.kind in _POINTWISE and all(operand.shape == self.shape for operand in self.inputs)

    def compute(self, *operands: Tensor) -> Tensor:
        return _IN_FLOAT[self.kind](*operands, **self.options)


def add_builtin(builder: NodeBuilder, kind: str, *inputs: Node, shape: Shape | None = None, **options: Any) -> Node:
    """Unless others are given, the input and the shape are those of the builder's call."""
    shape = builder.result_shape if shape is None else shape
    return builder.add(Builtin, inputs or [builder.operand], shape, kind=kind, options=options)


def builtin_kind(node: object) -> str | None:
    """The kind of a `Builtin`, and None for anything else."""
    return node.kind if isinstance(node, Builtin) else None
