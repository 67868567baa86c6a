"""A layer's parameters as a quantized checkpoint stores them, and what the chip can hold of that."""

from collections.abc import Iterable

import numpy as np

from bittrue.files import InputError, listing, warn
from bittrue.files.values import LOWEST, Array
from bittrue.graph import ops
from bittrue.targets.max7800x.devices import Device


def accumulator_bias(stored: Array, bits: int) -> ops.Int64Array:
    """The chip keeps one byte of a stored bias."""
    return ops.BIAS_UNIT * (stored.astype(np.int64) >> (bits - 1))


def stored_bias(op: ops.Weighted) -> ops.Int64Array:
    return op.offsets // ops.BIAS_UNIT << (op.weight_bits - 1)


def require_within(values: Array, top: int, what: str, remedy: str = "Quantize again.") -> None:
    if values.min() < -top or values.max() >= top:
        span = f"{float(values.min()):g}..{float(values.max()):g}"
        raise InputError(f"its {what} span {span}, which is out of the range {-top}..{top - 1}.", remedy, "weights")


def check_weights(device: Device, weight: Array, bits: int) -> None:
    binary = bits == 1 and bool((np.abs(weight) == 1).all())
    if not (binary and device.binary_weights):
        hint = "Binary weights need the MAX78002." if binary else "Check weight_bits, or quantize again."
        require_within(weight, 2 ** (bits - 1), f"{bits}-bit weights", hint)


def check_bias_and_shift(bias: Array | None, bits: int, output_shift: float | None) -> None:
    """A wide layer has no shift."""
    if bias is not None:
        if (bias % 1).any():
            raise InputError("its stored biases are not integers: they were never quantized.", "Quantize again.")
        require_within(bias, -LOWEST << (bits - 1), "stored biases")
    if output_shift is not None and ((total := output_shift + 8 - bits) % 1 or abs(total) > 15):
        raise InputError(
            f"its total shift, output_shift + 8 - weight_bits, is {total:g}, and the chip shifts by whole steps "
            "within -15..15.",
            "Quantize the trained checkpoint again, or correct output_shift.",
        )


def check_final_scale(exponent: float) -> None:
    if exponent % 1 or abs(exponent) > 64:
        raise InputError(
            f"final_scale is {exponent:g}, and it must be a whole exponent within ±64.", "Calibrate again."
        )


def warn_of_inner_scales(layers: Iterable[str]) -> None:
    """Only firmware can apply a final scale."""
    if names := listing(layers):
        warn(
            f"{names}: the final scale of a layer in mid-network is ignored, as the chip cannot apply it. "
            "Calibrate with bittrue.prepare_qat and train again to have training match."
        )
