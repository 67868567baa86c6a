"""Rounding a tensor to a format.

Every format saturates, divides by its step, rounds to an integer and multiplies back. Steps are powers of two, so
only the rounding changes a value. Saturating first is the same as saturating last, as the limits are values of the
format, and it leaves no infinity for the arithmetic to trip over.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bittrue.files import InputError, UnsupportedError, choose
from bittrue.precision.formats import BlockFloatingPoint, FixedPoint, FloatingPoint, Number
from bittrue.precision.powers import LAYOUTS, Layout, binade, constant, exporting, power, scale_down, tracing

# Rounds to integers, and may overwrite its argument.
ToInteger = Callable[[Tensor], Tensor]

# Values rounded at a time. Intermediate results of this size stay in the processor's cache.
PIECE = 2**17


def _half_even(y: Tensor) -> Tensor:
    return y.round()


def _half_up(y: Tensor) -> Tensor:
    # floor(y + 0.5) is wrong where the sum is itself rounded, as for the float just below 0.5.
    return (y + y).floor_().sub_(y.floor_())


def _half_away(y: Tensor) -> Tensor:
    return _half_up(y.abs()).mul_(y.sign_())


def _stochastic(y: Tensor) -> Tensor:
    # floor(y + random) would now and then move an integer, when the sum is rounded up.
    below = y.floor()
    draws = torch.rand(y.shape, dtype=y.dtype, device=y.device)
    return y.sub_(below).sub_(draws).ceil_().add_(below)


def _fixed(x: Tensor, number: FixedPoint, to_integer: ToInteger) -> Tensor:
    held, work = _layouts(x)
    top = number.wl - 1 - number.fl if number.clamp else held.highest + 1
    high = held.largest(top, -number.fl)
    low = -high if number.symmetric or not held.lowest <= top <= held.highest else -math.ldexp(1, top)
    step = min(max(-number.fl, held.lowest), held.highest)  # past these, every value stays or every value is zero
    overflows = min(top, held.highest + 1) - step >= work.highest

    def rounded(part: Tensor) -> Tensor:
        part = _saturate(part, constant(low, part), constant(high, part))
        return _to_step(part, power(step, part), to_integer, overflows)

    return _in_pieces(rounded, x)


def _float(x: Tensor, number: FloatingPoint, to_integer: ToInteger) -> Tensor:
    held, work = _layouts(x)
    reach = 2 ** (min(number.exp, 16) - 1)  # 16 bits reach past every dtype
    highest = min(reach, held.highest)
    high = held.largest(highest + 1, highest - number.man)
    # Fraction bits that the dtype lacks matter only in that they make the subnormal step finer.
    man = min(number.man, work.man)
    lowest = max(2 - reach - number.man + man, held.lowest)

    def rounded(part: Tensor) -> Tensor:
        part = _saturate(part, constant(-high, part), constant(high, part))
        unit = binade(part, lowest, highest)
        # The step is unit / 2**man. It is applied in two parts because the dtype may not hold it.
        steps = to_integer(part.div_(unit).mul_(power(man, part)))
        return steps.mul_(power(-man, part)).mul_(unit)

    return _in_pieces(rounded, x)


def _block(x: Tensor, number: BlockFloatingPoint, to_integer: ToInteger) -> Tensor:
    held, work = _layouts(x)
    axes = _block_axes(x, number)
    if not tracing() and x.numel() == 0:
        return x.clone()
    peak = _finite_peak(x.to(held.work), axes)
    unit = binade(peak, held.lowest, held.highest)
    zero = constant(0, peak)
    finest = power(held.lowest, peak)
    step = torch.maximum(scale_down(unit, number.wl - 2), finest)
    # The range ends one step below 2 * unit, or one step of the dtype if that is coarser.
    high = unit + (unit - torch.maximum(step, scale_down(unit, held.man)))
    high = torch.where((peak > zero) & (high > zero), high, zero)
    step = torch.where(high > zero, step, constant(1, peak))

    def rounded(part: Tensor, low: Tensor, high: Tensor, step: Tensor) -> Tensor:
        return _to_step(_saturate(part, low, high), step, to_integer, overflows=number.wl > work.highest)

    return _in_pieces(rounded, x, -high, high, step)


def _block_axes(x: Tensor, number: BlockFloatingPoint) -> list[int]:
    """The axes that one block spans."""
    if number.dim == -1:
        return list(range(x.ndim))
    if not -x.ndim <= number.dim < x.ndim:
        raise InputError(
            f"{number}: a tensor of shape {tuple(x.shape)} has no dim {number.dim}. "
            "Name one of its axes, or use dim=-1 for the whole tensor."
        )
    return [axis for axis in range(x.ndim) if axis != number.dim % x.ndim]


def _finite_peak(x: Tensor, axes: list[int]) -> Tensor:
    magnitude = x.abs()
    if tracing():
        magnitude = torch.where(magnitude < constant(math.inf, x), magnitude, constant(0, x))
    else:
        magnitude.nan_to_num_(0.0, 0.0)
    return magnitude.amax(axes, keepdim=True) if axes else magnitude  # to amax, no axes means all of them


def _layouts(x: Tensor) -> tuple[Layout, Layout]:
    """What the tensor's dtype holds, and what the dtype of the arithmetic does."""
    held = LAYOUTS[x.dtype]
    return held, LAYOUTS[held.work]


def _saturate(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """A new tensor, which later steps are free to overwrite."""
    if tracing():
        # Max, Min and Clip need not keep NaN, and onnxscript breaks a file in which it fuses two pairs on one input.
        return torch.where(x > high, high, torch.where(x < low, low, x))
    return torch.minimum(torch.maximum(x, low), high)


def _to_step(x: Tensor, step: Tensor, to_integer: ToInteger, overflows: bool) -> Tensor:
    if not overflows:
        return to_integer(x.div_(step)).mul_(step)
    # A value of too many steps to count is a whole number of them already.
    result = to_integer(x / step).mul_(step)
    return torch.where(result.abs() < constant(math.inf, x), result, x)


def _in_pieces(function: Callable[..., Tensor], x: Tensor, *operands: Tensor) -> Tensor:
    """An elementwise `function(x, *operands)`, computed in the working dtype and returned in that of `x`."""
    work = LAYOUTS[x.dtype].work
    if tracing() or torch.compiler.is_compiling() or x.device.type != "cpu" or x.numel() <= PIECE:
        return function(x.to(work), *operands).to(x.dtype).contiguous()

    def fill(target: Tensor, part: Tensor, *others: Tensor) -> None:
        if target.numel() <= PIECE:
            target.copy_(function(part.to(work), *others))
            return
        axis = next(axis for axis, size in enumerate(target.shape) if size > 1)
        rows = max(1, PIECE * target.shape[axis] // target.numel())
        for pieces in zip(*(tensor.split(rows, axis) for tensor in (target, part, *others))):
            fill(*pieces)

    result = torch.empty_like(x, memory_format=torch.contiguous_format)
    fill(result, x, *(operand.expand_as(x) for operand in operands))
    return result


# For each format: its arithmetic, and how its nearest rounding breaks ties.
FORMATS: dict[type, tuple[Callable[[Tensor, Any, ToInteger], Tensor], ToInteger]] = {
    FixedPoint: (_fixed, _half_even),
    FloatingPoint: (_float, _half_away),
    BlockFloatingPoint: (_block, _half_up),
}


def rounding_named(name: object) -> str:
    return choose("rounding", name, {known: known for known in ("nearest", "stochastic")})


def round_to(x: Tensor, number: Number, rounding: str) -> Tensor:
    """A new tensor of the same shape and dtype. Autograd is the caller's business."""
    arithmetic, nearest = next(row for kind, row in FORMATS.items() if isinstance(number, kind))
    if x.dtype not in LAYOUTS:
        raise InputError(f"{number}: the tensor is {x.dtype}. Convert it to float32, float64, float16 or bfloat16.")
    if x.layout != torch.strided or x.is_nested:
        raise InputError(f"{number}: the tensor is sparse or nested. Convert it to a dense one.")
    to_integer = nearest if rounding_named(rounding) == "nearest" else _stochastic
    if to_integer is _stochastic and exporting():
        raise UnsupportedError(
            f"{number}: stochastic rounding cannot be exported, as no runtime would draw the same numbers. "
            'Use "nearest" for the forward rounding.'
        )
    if x.ndim == 0:  # the constants have an axis
        return arithmetic(x.unsqueeze(0), number, to_integer).squeeze(0).clone()
    return arithmetic(x, number, to_integer)
