"""The one set of operations, which serves every target.

An operation is a frozen dataclass that holds all that decides its result, rounding included. Its `infer` gives the
shape, type and range of that result. What it computes is defined by `graph/interpreter.py`.

Shapes leave out the batch axis, and axes count from the first one after it. A range holds for every input.
"""

from bittrue.graph.ops.elementwise import MOST_OPERANDS, Clamp, Constant, Elementwise, Quantize, Table, Thresholds
from bittrue.graph.ops.floating import UNSIGNED_OFFSET, Dequantize, FloatAverage, FloatSoftmax, FloatSum
from bittrue.graph.ops.movement import MOVES, Concat, Pad, Reshape, Take, Transpose, resized
from bittrue.graph.ops.reductions import Bilinear, Pool, Reduce, Softmax
from bittrue.graph.ops.rescale import Multiplier, Rescale, Rounding
from bittrue.graph.ops.value import FLOAT32_EXACT, INT8_RANGE, INT16_RANGE, Int64Array, Op, Range, Value
from bittrue.graph.ops.weighted import BIAS_UNIT, Conv, Convolution, ConvTranspose, Linear, Weighted, swap_channels
from bittrue.graph.ops.windows import Widths, same_padding

__all__ = [
    "BIAS_UNIT",
    "FLOAT32_EXACT",
    "INT8_RANGE",
    "INT16_RANGE",
    "MOST_OPERANDS",
    "MOVES",
    "UNSIGNED_OFFSET",
    "Bilinear",
    "Clamp",
    "Concat",
    "Constant",
    "Conv",
    "ConvTranspose",
    "Convolution",
    "Dequantize",
    "Elementwise",
    "FloatAverage",
    "FloatSoftmax",
    "FloatSum",
    "Int64Array",
    "Linear",
    "Multiplier",
    "Op",
    "Pad",
    "Pool",
    "Quantize",
    "Range",
    "Reduce",
    "Rescale",
    "Reshape",
    "Rounding",
    "Softmax",
    "Table",
    "Take",
    "Thresholds",
    "Transpose",
    "Value",
    "Weighted",
    "Widths",
    "resized",
    "same_padding",
    "swap_channels",
]
