"""Number formats, rounding and straight-through functions."""

from bittrue.precision.formats import BlockFloatingPoint, FixedPoint, FloatingPoint
from bittrue.precision.lowering import lower, sequential_lower
from bittrue.precision.quantizer import Quantizer, block_quantize, fixed_point_quantize, float_quantize

__all__ = [
    "BlockFloatingPoint",
    "FixedPoint",
    "FloatingPoint",
    "Quantizer",
    "block_quantize",
    "fixed_point_quantize",
    "float_quantize",
    "lower",
    "sequential_lower",
]
