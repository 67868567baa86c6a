"""The float model's steps that only standard int8 has."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bittrue.conversion.float_graph.nodes import Node, Weighted
from bittrue.files.values import Shape
from bittrue.graph.ops import Widths


def _sides(widths: Widths, sign: int = 1) -> list[int]:
    return [sign * side for width in reversed(widths) for side in width]


@dataclass(eq=False, kw_only=True)
class Strided(Weighted):
    """A convolution of any geometry. A transposed one has its result cropped by `widths`."""

    stride: Shape
    widths: Widths
    gaps: Shape
    groups: int = 1

    def by_column(self, values: Tensor) -> Tensor:
        each = values.reshape(self.groups, -1).repeat_interleave(len(self.weight) // self.groups, 0)
        return each.reshape(*each.shape, *[1] * len(self.stride))

    def sums(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        axes = len(self.stride)
        if self.kind != "ConvTranspose2d":
            convolve = getattr(functional, f"conv{axes}d")
            return convolve(
                functional.pad(x, _sides(self.widths)), weight, bias, self.stride, 0, self.gaps, self.groups
            )
        y = getattr(functional, f"conv_transpose{axes}d")(x, weight.transpose(0, 1), None, self.stride)
        return functional.pad(y, _sides(self.widths, -1)) + (0 if bias is None else bias.reshape(-1, *[1] * axes))


@dataclass(eq=False, kw_only=True)
class Clamp(Node):
    low: float
    high: float

    def compute(self, *operands: Tensor) -> Tensor:
        return operands[0].clamp(self.low, self.high)


def _max_pool(x: Tensor, window: Shape, stride: Shape, widths: Widths) -> Tensor:
    pool = getattr(functional, f"max_pool{len(window)}d")
    return pool(functional.pad(x, _sides(widths), value=-torch.inf), window, stride)


def _average_pool(x: Tensor, window: Shape, stride: Shape, widths: Widths) -> Tensor:
    """The padding does not count."""
    pool = getattr(functional, f"avg_pool{len(window)}d")
    total, count = (pool(functional.pad(y, _sides(widths)), window, stride) for y in (x, torch.ones_like(x[:1, :1])))
    return total / count


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "ADD": torch.add,
    "SUB": torch.sub,
    "MUL": torch.mul,
    "MAXIMUM": torch.maximum,
    "MINIMUM": torch.minimum,
    "LOGISTIC": torch.sigmoid,
    "TANH": torch.tanh,
    "HARD_SWISH": functional.hardswish,
    "LEAKY_RELU": lambda x, alpha: functional.leaky_relu(x, alpha),
    "PRELU": lambda x, slopes: torch.where(x < 0, x * slopes, x),
    "SOFTMAX": lambda x, axis: x.softmax(axis + 1),
    "LOG_SOFTMAX": lambda x, axis: x.log_softmax(axis + 1),
    "MEAN": lambda x, axes: x.mean([axis + 1 for axis in axes], True),
    "MAX_POOL_2D": _max_pool,
    "AVERAGE_POOL_2D": _average_pool,
    "RESIZE_BILINEAR": lambda x, size, aligns: functional.interpolate(x, size, mode="bilinear", align_corners=aligns),
}


@dataclass(eq=False, kw_only=True)
class Operator(Node):
    """One of TFLite's, on channels that are still first."""

    kind: str
    options: dict[str, Any] = field(default_factory=dict)

    def compute(self, *operands: Tensor) -> Tensor:
        return _FUNCTIONS[self.kind](*operands, **self.options)
