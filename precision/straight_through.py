"""Rounding that gradients pass straight through."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        return function(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def straight_through(x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """`function(x)`, with the gradient of `x` itself."""
    to_onnx = torch.jit.is_tracing() and torch.onnx.is_in_onnx_export()  # the second alone holds for every thread
    if x.requires_grad and torch.is_grad_enabled() and not to_onnx:
        return _StraightThrough.apply(x, function)
    return function(x)


def round_half_up(x: Tensor, steps: float) -> Tensor:
    """Round to a multiple of 1 / steps."""
    return straight_through(x, lambda value: (value * steps).add_(0.5).floor_().mul_(1 / steps))
