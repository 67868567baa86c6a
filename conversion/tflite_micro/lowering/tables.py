"""Writing a `Function` as a table with a result for each int8 value, in which GATHER looks the operand up."""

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
    "it is a table of its result for each of the 256 inputs, rounded to the nearest step. Every build has the "
    "QUANTIZE, CAST and GATHER that look it up, whose indices take 6 bytes of the arena for each value"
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
    shifted = TFLiteBuilder.op(builder, "QUANTIZE", x, dtype=np.int16, scale=scale, zero=zero_point - LOWEST)
    return TFLiteBuilder.op(builder, "CAST", shifted, dtype=np.int32)


def _with_few_axes(builder: Int8Builder, x: Tensor) -> Tensor:
    return x if len(x.shape) <= _MOST_AXES else builder.reshape(x, (int(np.prod(x.shape)),))


def look_up(builder: Int8Builder, node: Function, x: Tensor, quantization: Quantization) -> Tensor:
    """The function of `x`, with its values in the same sequence."""
    scale, zero_point = quantization_of(x)
    inputs = (np.arange(LOWEST, HIGHEST + 1) - zero_point) * np.float64(scale)
    table = builder.quantized_constant(_results(node, inputs), quantization)
    x = _with_few_axes(builder, x)
    return builder.op("GATHER", table, _indices(builder, x), shape=x.shape, axis=0)


def function(writer: Int8Writer, node: Function, operand: LaidOut) -> None:
    if writer.builder.dtype == "int16":
        x = _with_few_axes(writer.builder, operand.tensor)
        result = interpolation.interpolate(writer, node, x, partial(_results, node), _indices)
        writer.graph.note(node.origin, interpolation.NOTE)
        writer.record_layer(node, "GATHER", replace(operand, tensor=result))
        return
    result = look_up(writer.builder, node, operand.tensor, writer.scales.choose(node))
    writer.graph.note(node.origin, _NOTE)
    writer.record_layer(node, "GATHER", replace(operand, tensor=result))
