"""A shortcut for the operations that float32 computes exactly, as it does nearly all of a MAX7800x's.

One tensor then holds the exact values and carries the gradient, which takes half the time of computing both.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from bittrue.graph import ops
from bittrue.graph.graph import Graph, Node
from bittrue.layers.arithmetic import kernels
from bittrue.layers.trainable import exact, smooth
from bittrue.precision.straight_through import straight_through

_BYTE_MAGNITUDE = 128
_LARGEST_ROUNDED = 2**22  # up to here, float32 holds the half that rounding adds


class _Saturate(torch.autograd.Function):
    """Gives `whole`, which is the level once it is rounded, within the limits. It uses `whole` up."""

    @staticmethod
    def forward(ctx: Any, level: Tensor, whole: Tensor, limits: ops.Range, leak: float) -> Tensor:
        saturated = whole.clamp(*limits)
        slope = whole.eq_(saturated)
        ctx.save_for_backward(slope.clamp_(min=leak) if leak else slope.bool())
        return saturated

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (slope,) = ctx.saved_tensors
        return gradient * slope, None, None, None


def _has_exact_sums(op: ops.Weighted) -> bool:
    """For operands within int8."""
    if not op.only_shifts or op.weight.dtype != np.int8:
        return False
    return op.fits_float32(_BYTE_MAGNITUDE) and (op.rescale is None or op.rescale.limits[1] <= _LARGEST_ROUNDED)


def suits(graph: Graph, node: Node, device: torch.device) -> bool:
    """Whether `compute` is exact for the node. It never is on a GPU, where TF32 and some algorithms round."""
    op = node.op
    operands = [graph.values[name] for name in node.inputs]
    if device.type != "cpu" or any(x.dtype == "float32" for x in operands):
        return False
    if isinstance(op, ops.MOVES):
        return max(x.magnitude for x in (*operands, node.value)) <= ops.FLOAT32_EXACT
    if any(x.magnitude > _BYTE_MAGNITUDE for x in operands):
        return False
    if isinstance(op, ops.Weighted):
        return bool(exact.kept(op, "has exact sums", device, lambda: np.array(_has_exact_sums(op))))
    if isinstance(op, ops.Pool):
        return not op.padding
    return isinstance(op, ops.Elementwise) and op.kind in ("add", "sub") and op.clamp is not None


def _weighted(op: ops.Weighted, x: Tensor, leak: float) -> tuple[Tensor, Tensor]:
    """The shift is a power of two, so it can be part of the weights and the bias."""
    factor = 2.0**-op.rescale.dropped_bits if op.rescale else 1.0
    weight = exact.kept(op, "shifted weight", x.device, lambda: op.weight * factor)
    bias = exact.kept(op, "shifted bias", x.device, lambda: op.offsets * factor)
    level = exact.sums_of_products(op, x, weight, bias)
    if op.rescale is None:
        return level, level
    saturated = _Saturate.apply(level, (level.detach() + 0.5).floor_(), op.rescale.limits, leak)
    return level, saturated.abs() if op.rescale.absolute else saturated


def compute(op: ops.Op, operands: list[Tensor], leak: float) -> tuple[Tensor, Tensor]:
    """The operation's level and its result. Of the gradient that meets saturation, the share `leak` passes."""
    if isinstance(op, ops.Weighted):
        return _weighted(op, operands[0], leak)
    level = smooth.RULES[type(op)](op, *operands)
    if isinstance(op, ops.Elementwise):
        return level, _Saturate.apply(level, level.detach().clone(), op.clamp, leak)
    if isinstance(op, ops.Pool) and op.kind == "avg":
        return level, straight_through(level, lambda mean: kernels.round_mean(op, mean))
    return level, level
