"""Rounding under autograd: the three functions, and the module that also rounds gradients."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from bittrue.files import InputError, place
from bittrue.precision.formats import BlockFloatingPoint, FixedPoint, FloatingPoint, Number
from bittrue.precision.powers import exporting
from bittrue.precision.rounding import round_to, rounding_named


class _Round(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, number: Number | None, rounding: str, *backward: Any) -> Tensor:
        # A copy even with nothing to round: autograd forbids an in-place ReLU on an input handed back as it came.
        return x.clone() if number is None else round_to(x, number, rounding)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.number, ctx.rounding = inputs[3:]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.number is not None:
            gradient = _quantize(gradient, ctx.number, ctx.rounding)
        return gradient, None, None, None, None


def _quantize(
    x: Tensor,
    number: Number | None,
    rounding: str,
    backward_number: Number | None = None,
    backward_rounding: str = "nearest",
) -> Tensor:
    if not isinstance(x, Tensor):
        raise InputError(f"cannot round a value of type {type(x).__name__}. Give a torch tensor.")
    differentiated = x.requires_grad and torch.is_grad_enabled() and not exporting()
    function: Callable[..., Tensor] = _Round.apply if differentiated else _Round.forward
    return function(x, number, rounding, backward_number, backward_rounding)


def fixed_point_quantize(
    x: Tensor, wl: int, fl: int, clamp: bool = True, symmetric: bool = False, rounding: str = "stochastic"
) -> Tensor:
    """Round to `FixedPoint(wl, fl, clamp, symmetric)`. Gradients pass straight through."""
    return _quantize(x, FixedPoint(wl, fl, clamp, symmetric), rounding)


def float_quantize(x: Tensor, exp: int, man: int, rounding: str = "stochastic") -> Tensor:
    """Round to `FloatingPoint(exp, man)`. Gradients pass straight through."""
    return _quantize(x, FloatingPoint(exp, man), rounding)


def block_quantize(x: Tensor, wl: int, dim: int = -1, rounding: str = "stochastic") -> Tensor:
    """Round to `BlockFloatingPoint(wl, dim)`. Gradients pass straight through."""
    return _quantize(x, BlockFloatingPoint(wl, dim), rounding)


class Quantizer(nn.Module):
    """Rounds values on the way forward and gradients on the way back. `None` leaves that direction alone.

    It takes a tensor, or tuples, lists and dicts of them. Integer tensors, such as pooling indices, pass unchanged.
    """

    def __init__(
        self,
        forward_number: Number | None = None,
        backward_number: Number | None = None,
        forward_rounding: str = "stochastic",
        backward_rounding: str = "stochastic",
    ) -> None:
        super().__init__()
        self.forward_number = _checked("forward_number", forward_number)
        self.backward_number = _checked("backward_number", backward_number)
        with place("forward_rounding"):
            self.forward_rounding = rounding_named(forward_rounding)
        with place("backward_rounding"):
            self.backward_rounding = rounding_named(backward_rounding)

    def forward(self, x: Any) -> Any:
        if isinstance(x, tuple | list):
            parts = [self.forward(part) for part in x]
            return type(x)(*parts) if hasattr(x, "_fields") else type(x)(parts)
        if isinstance(x, dict):
            result = copy.copy(x)
            for key, part in x.items():
                result[key] = self.forward(part)
            return result
        if x is None or isinstance(x, int | str):
            return x
        if isinstance(x, Tensor) and not (x.is_floating_point() or x.is_complex() or x.is_quantized):
            return x
        return _quantize(x, self.forward_number, self.forward_rounding, self.backward_number, self.backward_rounding)

    def extra_repr(self) -> str:
        directions = {
            "forward": (self.forward_number, self.forward_rounding),
            "backward": (self.backward_number, self.backward_rounding),
        }
        return ", ".join(f"{name}={number} {rounding}" for name, (number, rounding) in directions.items() if number)


def _checked(name: str, number: object) -> Number | None:
    if number is None or isinstance(number, Number):
        return number
    raise InputError(
        f"{name} is {number!r}, which is not a number format. "
        "Give FixedPoint(wl, fl), FloatingPoint(exp, man), BlockFloatingPoint(wl) or None."
    )
