"""A layer's parameters as a quantized checkpoint stores them, and the checks that the chip can hold them.

The chip has one byte for a bias, and adds it to the accumulator in units of `ops.BIAS_UNIT`. A checkpoint stores that
byte multiplied by 2 ** (weight_bits - 1). A layer's *total shift* is its `output_shift` plus the shift that makes up
for weights of fewer than 8 bits.
"""

from collections.abc import Iterable

import numpy as np

from bittrue.files import InputError, listing, warn
from bittrue.files.values import LOWEST, Array
from bittrue.graph import ops
from bittrue.targets.max7800x.devices import Device

_MOST_TOTAL_SHIFT = 15
_MOST_FINAL_EXPONENT = 64


def accumulator_bias(stored: Array, bits: int) -> ops.Int64Array:
    """What the chip adds to the accumulator for a checkpoint's bias. The bits below its byte are lost."""
    bias_bytes = stored.astype(np.int64) >> (bits - 1)
    return ops.BIAS_UNIT * bias_bytes


def stored_bias(op: ops.Weighted) -> ops.Int64Array:
    """The inverse of `accumulator_bias`."""
    bias_bytes = op.offsets // ops.BIAS_UNIT
    return bias_bytes << (op.weight_bits - 1)


def require_within(values: Array, top: int, what: str, remedy: str = "Quantize again.") -> None:
    """The values must lie from `-top` to `top - 1`."""
    if values.min() < -top or values.max() >= top:
        span = f"{float(values.min()):g}..{float(values.max()):g}"
        raise InputError(f"its {what} span {span}, which is out of the range {-top}..{top - 1}.", remedy, "weights")


def check_weights(device: Device, weight: Array, bits: int) -> None:
    is_binary = bits == 1 and bool((np.abs(weight) == 1).all())
    if is_binary and device.binary_weights:
        return
    remedy = "Binary weights need the MAX78002." if is_binary else "Check weight_bits, or quantize again."
    require_within(weight, 2 ** (bits - 1), f"{bits}-bit weights", remedy)


def check_bias_and_shift(bias: Array | None, bits: int, output_shift: float | None) -> None:
    """`output_shift` is None for a wide layer, which has no shift."""
    if bias is not None:
        if (bias % 1).any():
            raise InputError("its stored biases are not integers: they were never quantized.", "Quantize again.")
        require_within(bias, -LOWEST << (bits - 1), "stored biases")
    if output_shift is None:
        return
    total_shift = output_shift + 8 - bits
    if total_shift % 1 or abs(total_shift) > _MOST_TOTAL_SHIFT:
        raise InputError(
            f"its total shift, output_shift + 8 - weight_bits, is {total_shift:g}, and the chip shifts by whole steps "
            f"within -{_MOST_TOTAL_SHIFT}..{_MOST_TOTAL_SHIFT}.",
            "Quantize the trained checkpoint again, or correct output_shift.",
        )


def check_final_scale(exponent: float) -> None:
    if exponent % 1 or abs(exponent) > _MOST_FINAL_EXPONENT:
        cause = f"final_scale is {exponent:g}, and it must be a whole exponent within ±{_MOST_FINAL_EXPONENT}."
        raise InputError(cause, "Calibrate again.")


def warn_of_inner_scales(layers: Iterable[str]) -> None:
    """Only firmware can apply a final scale."""
    if names := listing(layers):
        warn(
            f"{names}: the final scale of a layer in mid-network is ignored, as the chip cannot apply it. "
            "Calibrate with bittrue.prepare_qat and train again to have training match."
        )
