"""A function of an int16 value as 256 straight segments, since GATHER_ND has only int8 tables.

The operand, rounded to int8, selects a segment. The result is that segment's value at its centre, plus its slope times
what the rounding left over. Values and slopes need 16 bits, so each is stored as two tables of bytes.
"""

from collections.abc import Callable

import numpy as np

from bittrue.conversion.float_graph.nodes import Node
from bittrue.conversion.tflite_micro.lowering.int8_builder import Int8Builder, quantization_of
from bittrue.conversion.tflite_micro.lowering.writer import Int8Writer
from bittrue.conversion.tflite_micro.scales import Quantization
from bittrue.files.tflite.model import Tensor
from bittrue.files.values import HIGHEST, LOWEST, Array

NOTE = (
    "it is 256 straight segments, whose values and slopes GATHER_ND looks up. That takes 18 operators, since "
    "tflite-micro has no table for int16"
)
_POINTS_PER_SEGMENT = 16
_BYTE = 256


def _fitted_segments(function: Callable[[Array], Array], centres: Quantization, limit: float) -> tuple[Array, Array]:
    """Each segment's value at its centre and its slope, by least squares. Results saturate at `limit`."""
    offsets = ((np.arange(_POINTS_PER_SEGMENT) + 0.5) / _POINTS_PER_SEGMENT - 0.5) * centres.scale
    inputs = (np.arange(LOWEST, HIGHEST + 1)[:, None] - centres.zero_point) * centres.scale + offsets
    results = function(inputs.ravel()).reshape(inputs.shape).clip(-limit, limit)
    return results.mean(axis=1), results @ offsets / (offsets @ offsets)


def _gathered(builder: Int8Builder, table: Array, indices: Tensor) -> Tensor:
    """The table's real values at these indices, in int16."""
    wide = Quantization.for_int16(np.abs(table).max() / (HIGHEST * _BYTE))
    high_bytes = np.floor(table / (wide.scale * _BYTE) + 0.5) * wide.scale * _BYTE
    parts = []
    for values, scale in ((high_bytes, wide.scale * _BYTE), (table - high_bytes, wide.scale)):
        stored = builder.quantized_constant(values, Quantization(scale, zero_point=0), "int8")
        part = builder.op("GATHER_ND", stored, indices, shape=indices.shape[:-1])
        parts.append(builder.requantize(part, wide))
    return builder.op("ADD", *parts)


def interpolate(
    writer: Int8Writer,
    node: Node,
    x: Tensor,
    function: Callable[[Array], Array],
    indices_of: Callable[[Int8Builder, Tensor], Tensor],
) -> Tensor:
    """The node's result for its operand `x`. `indices_of` turns an int8 tensor into the indices of a table."""
    builder = writer.builder
    with writer.in_int8():
        centres = writer.scales.choose_for_operand(node.inputs[0])
        rounded = builder.requantize(x, centres)
    indices = indices_of(builder, rounded)
    remainder = builder.op("SUB", x, builder.requantize(rounded, quantization_of(x)))

    result = writer.scales.choose(node)
    values, slopes = _fitted_segments(function, centres, limit=result.scale * HIGHEST * _BYTE)
    factors = (remainder, _gathered(builder, slopes, indices))
    correction = builder.op("MUL", *factors, quantization=writer.result_quantization(node, "MUL", factors))
    terms = (_gathered(builder, values, indices), correction)
    return builder.op("ADD", *terms, quantization=writer.result_quantization(node, "ADD", terms))
