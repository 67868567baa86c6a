"""Exact work with powers of two: what each dtype holds, and the exponent of a value."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from bittrue.precision.torch_versions import is_exporting


@dataclass(frozen=True)
class Layout:
    """What a floating-point dtype holds."""

    man: int  # fraction bits
    highest: int  # the exponent of the largest power of two
    work: torch.dtype  # the dtype that its values are rounded in
    bits: torch.dtype  # the integer of the same width

    @property
    def normal(self) -> int:
        """The exponent of the smallest normal value."""
        return 1 - self.highest

    @property
    def lowest(self) -> int:
        """The exponent of the smallest subnormal value."""
        return self.normal - self.man

    def largest(self, top: int, step: int) -> float:
        """The largest multiple of 2**step below 2**top that the dtype holds."""
        top = min(top, self.highest + 1)
        step = max(step, top - 1 - self.man, self.lowest)
        return math.ldexp(2 ** (top - step) - 1, step) if step < top else 0.0


LAYOUTS = {
    torch.float32: Layout(23, 127, torch.float32, torch.int32),
    torch.float64: Layout(52, 1023, torch.float64, torch.int64),
    torch.float16: Layout(10, 15, torch.float32, torch.int16),
    torch.bfloat16: Layout(7, 127, torch.float32, torch.int16),
}


def exporting() -> bool:
    return is_exporting() or torch.onnx.is_in_onnx_export()


def tracing() -> bool:
    """Whether operations are being recorded, and so must suit ONNX and any shape."""
    return is_exporting() or torch.jit.is_tracing()


def constant(value: float, like: Tensor) -> Tensor:
    """A tensor with an axis, because on the way to ONNX a Python number or a scalar may pass through float32."""
    if is_exporting():
        return torch.tensor([value], dtype=like.dtype, device=like.device)
    return torch.full((1,), value, dtype=like.dtype, device=like.device)  # the tracer warns of torch.tensor


def power(exponent: int, like: Tensor) -> Tensor:
    return constant(math.ldexp(1, exponent), like)


def scale_down(x: Tensor, bits: int) -> Tensor:
    """x / 2**bits, also where the dtype does not hold 2**bits."""
    layout = LAYOUTS[x.dtype]
    bits = min(bits, layout.highest - layout.lowest + 2)  # by then every value is zero
    while bits:
        part = min(bits, -layout.normal)
        x = x * power(-part, x)
        bits = bits - part
    return x


def binade(x: Tensor, lowest: int, highest: int) -> Tensor:
    """2**floor(log2(|x|)), and at least 2**lowest, for |x| below 2**(highest + 1). Zero gets some power of two.

    log2 itself will not do: just below a power of two it rounds up to the next integer.
    """
    layout = LAYOUTS[x.dtype]
    if tracing():
        return _search(x.abs(), lowest, highest)
    if lowest >= layout.normal:
        exponent_field = (2 * layout.highest + 1) << layout.man
        found = (x.view(layout.bits) & exponent_field).view(x.dtype)
    else:  # the exponent field does not tell subnormals apart
        found = (x / (2 * torch.frexp(x).mantissa)).nan_to_num(1.0)
    return torch.maximum(found, power(lowest, x))


def _search(magnitude: Tensor, lowest: int, highest: int) -> Tensor:
    """`binade` by bisection, since ONNX cannot look at a value's bits."""
    found = power(lowest, magnitude)
    remaining = highest - lowest
    while remaining > 0:
        stride = min((remaining + 1) // 2, LAYOUTS[magnitude.dtype].highest)
        candidate = found * power(stride, magnitude)
        found = torch.where(magnitude >= candidate, candidate, found)
        remaining -= stride
    return found
