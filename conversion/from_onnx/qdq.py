"""QuantizeLinear and DequantizeLinear. A pair rounds nothing here: it clips, and tells its scale."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from torch import Tensor
from torch.overrides import wrap_torch_function

from bittrue.files import UnsupportedError
from bittrue.files.values import Array
from bittrue.precision.noise import relative_noise

Limits = tuple[float, float]
UNLIMITED: Limits = (-math.inf, math.inf)
Maker = Literal["input", "layer", "other"]  # a layer takes in the arithmetic that follows it
_HARMLESS = 1e-3  # relative noise from saturation, such as outliers cause


class Weights(np.ndarray):
    """A constant that was stored as integers. `steps` has the scale of each value."""

    steps: Array | None = None


def with_steps(values: Array, steps: Array) -> Weights:
    weights = values.view(Weights)
    weights.steps = steps
    return weights


def mapped(values: Array, move: Callable[[Array], Array]) -> Array:
    """With its steps, if it has any, moved alike."""
    steps = getattr(values, "steps", None)
    return move(values) if steps is None else with_steps(move(np.asarray(values)), move(steps))


@wrap_torch_function(lambda x, *_: (x,))
def quantized(x: Tensor, scale: float, zero_point: int, low: int, high: int) -> Tensor:
    """A call that a trace shows as one step. The three integers are of int8."""
    return x.clamp((low - zero_point) * scale, (high - zero_point) * scale)


@dataclass(frozen=True)
class Stored:
    """An activation between the two, as its real values."""

    real: Tensor
    scale: float
    zero_point: int
    low: int
    high: int
    offset: int  # from the file's type to int8
    maker: Maker

    @property
    def limits(self) -> Limits:
        """The real values at which it saturates."""
        return (self.low - self.zero_point) * self.scale, (self.high - self.zero_point) * self.scale

    def marked(self) -> Tensor:
        return quantized(self.real, self.scale, self.zero_point, self.low, self.high)

    def limits_to_keep(self, most_noise: float) -> Limits:
        """Its own limits, if saturation changes these values by more than `most_noise`. Otherwise an activation's."""
        hidden = self.hidden_limits()
        noise = relative_noise(self.real.clamp(*self.limits), self.real.clamp(*hidden))
        return self.limits if noise > most_noise else hidden

    def hidden_limits(self) -> Limits:
        """Quantizers leave out an activation wherever saturation does its work. These values show whether one did."""
        if self.maker == "input":
            return UNLIMITED
        low, high = self.limits
        below, above = (relative_noise(self.real, self.real.clamp(*ends)) for ends in ((low, None), (None, high)))
        is_free = self.maker == "layer"  # so it is kept even if these values do not need it
        if low == 0 and (below or is_free):
            is_six = is_free and abs(high - 6) < self.scale / 2
            return 0, 6 if is_six else high if above > _HARMLESS else math.inf
        if abs(low + high) < 1.5 * self.scale and below + above > _HARMLESS:
            return (low - high) / 2, (high - low) / 2
        return UNLIMITED


def clamped(x: Tensor, limits: Limits) -> Tensor:
    """Clamp with calls that a MAX7800x has. Its layers saturate at 0..c or -c..c, so other limits are shifted."""
    low, high = limits
    if limits == UNLIMITED:
        return x
    if low in (0, -high):
        return x.clamp(low, high)
    return (x - low).clamp(0, high - low) + low


def _parameters(operands: Sequence[Any], attributes: dict[str, Any]) -> tuple[Array, Array]:
    scale, zero = operands[1], (*operands, None)[2]
    if isinstance(scale, Tensor) or isinstance(zero, Tensor) or attributes.get("block_size"):
        raise UnsupportedError("its scales are computed, or are by blocks. Quantize statically, by tensor or channel.")
    if not (np.isfinite(scale) & (scale > 0)).all():
        raise UnsupportedError("its scale is not a positive number. Calibrate the quantizer on real data.")
    default = np.zeros((), np.int8 if attributes.get("output_dtype") == 3 else np.uint8)
    return scale.astype(np.float32), default if zero is None else zero


def quantize_activation(operands: Sequence[Any], attributes: dict[str, Any], maker: Maker) -> Stored:
    scale, zero = _parameters(operands, attributes)
    if scale.size > 1 or zero.dtype not in (np.int8, np.uint8):
        raise UnsupportedError(f"it has {scale.size} scale(s) of {zero.dtype}. Give activations one, and 8 bits.")
    offset = -128 if zero.dtype == np.uint8 else 0
    return Stored(operands[0], scale.item(), zero.item() + offset, -128, 127, offset, maker)


def on_constant(kind: str, operands: Sequence[Any], attributes: dict[str, Any]) -> Array:
    x, (scale, zero) = np.asarray(operands[0]), _parameters(operands, attributes)
    shape = [-1 if axis == attributes.get("axis", 1) % x.ndim else 1 for axis in range(x.ndim)]
    steps, zeros = (part.reshape(shape if part.size > 1 else ()) for part in (scale, zero.astype(np.int64)))
    if kind == "QuantizeLinear":
        limits = np.iinfo(zero.dtype)
        return np.asarray(np.clip(np.rint(x / steps) + zeros, limits.min, limits.max), zero.dtype)
    return with_steps(np.asarray((x.astype(np.int64) - zeros) * steps, np.float32), np.broadcast_to(steps, x.shape))
