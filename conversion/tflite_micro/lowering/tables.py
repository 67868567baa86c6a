"""Writing a `Function` as a table with a result for each int8 value, in which GATHER_ND looks the operand up."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from bittrue.conversion.tflite_micro.functions.nodes import Function
from bittrue.conversion.tflite_micro.lowering import interpolation
from bittrue.conversion.tflite_micro.lowering.int8_builder import Int8Builder, quantization_of
from bittrue.conversion.tflite_micro.lowering.writer import Int8Writer
from bittrue.conversion.tflite_micro.scales import Quantization
from bittrue.exporter.tflite.builder import TFLiteBuilder
from bittrue.exporter.tflite.layout import LaidOut
from bittrue.files.tflite.model import Tensor
from bittrue.files.values import HIGHEST, LOWEST, Array

_MOST_AXES = 3  # beside the batch axis, in older builds
_NOTE = (
    "it is approximated by a table of its rounded results for all 256 inputs. Every build runs the QUANTIZE, CAST and "
    "GATHER_ND that look it up, whose indices take 6 bytes of the arena for each value"
)


def _results(node: Function, inputs: Array) -> Array:
    """Rounding can put a value outside the function's domain. It then gets the result of the nearest one inside."""
    results = node.evaluate(torch.from_numpy(inputs)).numpy()
    (defined,) = np.nonzero(np.isfinite(results))
    if len(defined) in (0, len(results)):
        return np.nan_to_num(results)
    midpoints = (defined[:-1] + defined[1:]) / 2
    return results[defined[np.searchsorted(midpoints, np.arange(len(results)))]]


def _indices(builder: Int8Builder, x: Tensor) -> Tensor:
    """Each stored integer's distance from the lowest one. They go through int16, since LiteRT has no shorter way."""
    scale, zero_point = quantization_of(x)
    x = builder.reshape(x, (*x.shape, 1))  # GATHER_ND takes coordinates along the last axis
    shifted = TFLiteBuilder.op(builder, "QUANTIZE", x, dtype=np.int16, scale=scale, zero=zero_point - LOWEST)
    return TFLiteBuilder.op(builder, "CAST", shifted, dtype=np.int32)


def _with_few_axes(builder: Int8Builder, x: Tensor) -> Tensor:
    return x if len(x.shape) <= _MOST_AXES else builder.reshape(x, (math.prod(x.shape),))


def look_up(builder: Int8Builder, node: Function, x: Tensor, quantization: Quantization) -> Tensor:
    """The function of `x`, with its values in the same sequence. The Edge Impulse SDK may lack a plain GATHER."""
    scale, zero_point = quantization_of(x)
    inputs = (np.arange(LOWEST, HIGHEST + 1) - zero_point) * np.float64(scale)
    table = builder.quantized_constant(_results(node, inputs), quantization)
    x = _with_few_axes(builder, x)
    return builder.op("GATHER_ND", table, _indices(builder, x), shape=x.shape)


def function(writer: Int8Writer, node: Function, operand: LaidOut) -> None:
    if writer.builder.dtype == "int16":
        x = _with_few_axes(writer.builder, operand.tensor)
        result = interpolation.interpolate(writer, node, x, partial(_results, node), _indices)
        writer.graph.note(node.origin, interpolation.NOTE)
    else:
        result = look_up(writer.builder, node, operand.tensor, writer.scales.choose(node))
        writer.graph.note(node.origin, _NOTE)
    writer.record_layer(node, "GATHER_ND", replace(operand, tensor=result))
