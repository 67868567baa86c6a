"""ABS and SQUARED_DIFFERENCE: in int8 as tables, and in int16 as arithmetic."""

from collections.abc import Sequence

import numpy as np

from bittrue.graph import ops
from bittrue.graph.bodies import Body
from bittrue.importer.tflite import tabulating
from bittrue.importer.tflite.layer_builder import LayerBuilder, value_of

_HEADROOM_BITS = {"int8": 7, "int16": 0}  # of the operands of a squared difference


def _absolute(body: Body, layer: LayerBuilder, x: str, operand: ops.Value) -> str:
    ratio = layer.arithmetic.multiplier(np.float32(operand.scale) / np.float32(value_of(layer.result).scale))
    magnitude = body.add(ops.Rescale(input_zero=operand.zero_point, absolute=True), x)
    return body.add(layer.to_result(ratio), magnitude)


def absolute(layer: LayerBuilder) -> str:
    (x,) = layer.operands(1)
    operand = value_of(x)
    if x.dtype == "int16":
        return _absolute(layer, layer, layer.read(x), operand)
    body = tabulating.Evaluation(np.arange(operand.low, operand.high + 1))
    results = body.tensors[_absolute(body, layer, body.operands[0], operand)]
    return layer.add(ops.Table(results.astype(np.int8), operand.low), layer.read(x))


def _squared_difference(body: Body, layer: LayerBuilder, operands: Sequence[str]) -> str:
    values = [value_of(tensor) for tensor in layer.operands(2)]
    result = value_of(layer.result)
    headroom = _HEADROOM_BITS[result.dtype]
    common_scale = 2 * max(np.float64(value.scale) for value in values)
    terms = []
    for x, value in zip(operands, values):
        to_common_scale = layer.arithmetic.multiplier(np.float64(value.scale) / common_scale)
        terms.append(body.add(ops.Rescale(to_common_scale, value.zero_point, headroom), x))
    difference = body.add(ops.Elementwise("sub", broadcasts=True), *terms)
    square = body.add(ops.Elementwise("mul"), difference, difference)
    to_result = layer.arithmetic.multiplier(common_scale**2 / (4**headroom * np.float64(result.scale)))
    return body.add(layer.to_result(to_result), square)


def squared_difference(layer: LayerBuilder) -> str:
    operands = layer.read_broadcast(layer.operands(2))
    if layer.result.dtype == "int16":
        return _squared_difference(layer, layer, operands)
    body = tabulating.Evaluation(*tabulating.every_pair())
    results = body.tensors[_squared_difference(body, layer, body.operands)]
    return tabulating.look_up_pairs(layer, operands, results)
