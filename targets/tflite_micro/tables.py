"""Functions of one byte, as tables of what their kernels give."""

from typing import Any

import numpy as np

from bittrue.files import InputError
from bittrue.files.values import Array
from bittrue.graph import fixed_point
from bittrue.graph.fixed_point import TOP, halved, rescaled
from bittrue.graph.int8_ops import Multiplier, Softmax, Table
from bittrue.graph.ops import Value
from bittrue.targets.tflite_micro.multipliers import Precision, scale_of, split, stored


def _scaled(steps: Array, real: Any) -> Array:
    multiplier = split(real)
    return rescaled(steps, multiplier.fraction, multiplier.shift)


def _radius(integer_bits: int, multiplier: Multiplier) -> int:
    """How many steps fit so many integer bits."""
    if multiplier.shift < 0:
        raise InputError("its input's scale is too small for the kernel's fixed point.")
    return (2**integer_bits - 1 << 31 - integer_bits) >> int(multiplier.shift)


def _sigmoid(function: str, steps: Array, x: Value) -> Array:
    radius = _radius(4, split(real := scale_of(x) * 2**27))
    inner = _scaled(steps.clip(-radius, radius), real)
    guess = fixed_point.twice_reciprocal(fixed_point.exponential(-np.abs(inner), 5 if function == "Tanh" else 4))
    if function == "Tanh":
        found = halved(np.sign(inner) * fixed_point.doubled(guess - 2**29, 2), 24)
    else:
        positive = fixed_point.doubled(guess, 1)
        found = halved(np.select([inner > 0, inner < 0], [positive, TOP - positive], 2**30), 23) - 128
    return np.select([steps <= -radius, steps >= radius], [-128, 127], found)


def _rounding_shift_in_int16(values: Array, count: int) -> Array:
    """The kernel's remainder mask is an int16 too. From 16 bits on it is all ones, and the result is 1 or -1."""
    if count < 16:
        return halved(values, count)
    return np.where(values >= 0, 1, -1)


def _hard_swish(steps: Array, x: Value, y: Value, precision: Precision) -> Array:
    """In 16 bits throughout."""

    def narrowed(real: Any) -> tuple[int, int]:
        multiplier = split(real)
        return min((int(multiplier.fraction) + 2**15) >> 16, 2**15 - 1), int(multiplier.shift)

    def raised(values: Array, count: int) -> Array:
        return np.clip(values << count, -(2**15), 2**15 - 1)

    fine, fine_scale = steps << 7, scale_of(x, precision) / precision(128)
    factor, shift = narrowed(fine_scale / scale_of(y, precision))
    gate_factor, gate_shift = narrowed(fine_scale / precision(3 / 32768))
    if shift > 0:
        raise InputError("its output's scale is too small for the kernel's fixed point.")
    if gate_shift > 31:
        raise InputError("its input's scale is too large for the kernel's fixed point.")
    gate = (raised(fine, max(gate_shift - 1, 0)) * gate_factor + 2**14) >> 15
    gate = (_rounding_shift_in_int16(raised(gate, gate_shift > 0), max(-gate_shift, 0)) + 2**15) >> 1
    product = gate * ((fine * factor + 2**14) >> 15)
    return _rounding_shift_in_int16(np.sign(product) * (np.abs(product) >> 15), -shift) + y.zero_point


def table(function: str, x: Value, y: Value, slope: float, precision: Precision) -> Table:
    first = 0 if x.dtype == "uint8" else -128
    steps = np.arange(first, first + 256) - x.zero_point
    if y.dtype == "float32":
        return Table(result=y, function=function, values=(steps * scale_of(x)).astype(np.float32), first=first)
    if function == "Identity":
        values = _scaled(steps, scale_of(x) / scale_of(y)) + y.zero_point
    elif function == "Clip":  # ReLU6, which does not rescale
        values = np.clip(steps + x.zero_point, x.zero_point, stored(6, x))
    elif function in ("Relu", "LeakyRelu"):
        input_scale, output_scale = scale_of(x, precision), scale_of(y, precision)
        above = _scaled(steps, input_scale / output_scale)
        below = _scaled(steps, abs(input_scale * precision(slope) / output_scale)) * (-1 if slope < 0 else 1)
        values = np.where(steps >= 0, above, below) + y.zero_point
        if function == "Relu":  # a huge multiplier can wrap a positive step to a negative one
            values = np.maximum(values, y.zero_point)
    else:
        values = _hard_swish(steps, x, y, precision) if function == "HardSwish" else _sigmoid(function, steps, x)
    return Table(result=y, function=function, values=values.clip(y.low, y.high), first=first, slope=slope)


def softmax(x: Value, y: Value, beta: float, is_log: bool) -> Softmax:
    if (y.scale, y.zero_point) != (wanted := (1 / 16, 127) if is_log else (1 / 256, -128)):
        raise InputError(f"its output must have the scale and zero point {wanted}.")
    multiplier = split(np.minimum(np.float64(beta) * scale_of(x) * 2**26, TOP))
    if multiplier.fraction <= 0:
        raise InputError(f"its beta is {beta:g}, and must be positive.")
    exponents = rescaled(-np.arange(min(_radius(5, multiplier) + 1, 256)), multiplier.fraction, multiplier.shift)
    inverse = split(np.float64(2.0 ** (31 - int(multiplier.shift))) / multiplier.fraction) if is_log else None
    exponentials = fixed_point.exponential(exponents, 5)
    return Softmax(result=y, beta=beta, exponents=exponents, exponentials=exponentials, inverse=inverse)
