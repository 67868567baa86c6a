"""DIV, as a table of what tflite-micro's kernel gives on x86-64 for each pair of bytes.

For a small or zero quotient the kernel shifts an int32 by 32 bits or more. C leaves that undefined, and CPUs differ.
"""

import numpy as np

from bittrue.files import InputError
from bittrue.files.tflite.model import Operator
from bittrue.files.values import Array
from bittrue.graph import fixed_point
from bittrue.importer.tflite import tabulating
from bittrue.importer.tflite.layer_builder import LayerBuilder, value_of
from bittrue.targets.tflite_micro.arithmetic import Arithmetic

_RECIPROCAL_OF_ZERO = -1515870788  # where the kernel's Newton steps end, after they have wrapped around


def _quotients_and_shifts(operator: Operator) -> tuple[Array, Array]:
    """For every pair: the quotient in the result's steps, ahead of a shift to the right, and the bits of that shift."""
    a, b = (value_of(tensor) for tensor in operator.inputs[:2] if tensor is not None)
    result = value_of(operator.outputs[0])
    multiplier = Arithmetic().multiplier(np.float32(a.scale) / (np.float32(b.scale) * np.float32(result.scale)))
    first, second = tabulating.every_pair()
    divisor = np.abs(second - b.zero_point)
    dividend = np.where(second < b.zero_point, -1, 1) * (first - a.zero_point)

    divisor_zeros = fixed_point.leading_zeros(divisor)
    reciprocal = fixed_point.one_over_one_plus((np.maximum(divisor, 1) << divisor_zeros) % 2**31)
    reciprocal = np.where(divisor == 0, _RECIPROCAL_OF_ZERO, reciprocal)
    headroom = fixed_point.leading_zeros(np.where(dividend < 0, ~dividend, dividend)) - 1
    unscaled = fixed_point.rounding_high_multiply(dividend << headroom, reciprocal)
    shifts = 31 - divisor_zeros + headroom - multiplier.shifts[0]
    return fixed_point.rounding_high_multiply(unscaled, multiplier.fractions[0]), shifts


def shifts_too_far(operator: Operator) -> bool:
    """Whether it is a DIV whose result for some operands depends on the CPU."""
    return operator.kind == "DIV" and bool(_quotients_and_shifts(operator)[1].max() >= 32)


def div(layer: LayerBuilder) -> str:
    tensors = layer.operands(2)
    quotients, shifts = _quotients_and_shifts(layer.operator)
    if not 0 <= shifts.min() <= shifts.max() < 64:
        raise InputError("its scales are too large or too small for the kernel's fixed point.")
    # x86 takes a shift modulo 32. The kernel's mask for the remainder is then all ones, which rounds up from zero on.
    on_x86 = (quotients >> shifts % 32) + (quotients >= 0)
    steps = np.where(shifts < 32, fixed_point.rounding_shift_right(quotients, shifts % 32), on_x86)
    results = fixed_point.wrap_to_int32(steps + value_of(layer.result).zero_point).clip(*layer.activation_range())
    return tabulating.look_up_pairs(layer, layer.read_broadcast(tensors), results)
