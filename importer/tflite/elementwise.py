"""The operators that treat each position by itself: functions of one value, and of two that broadcast."""

import functools

from bittrue.files import InputError
from bittrue.graph import bodies, ops
from bittrue.graph.ops.elementwise import ElementwiseKind
from bittrue.importer.tflite.layer_builder import LayerBuilder, value_of
from bittrue.targets.tflite_micro import tables
from bittrue.targets.tflite_micro.arithmetic import sum_headroom


def sum_or_difference(kind: ElementwiseKind, layer: LayerBuilder) -> str:
    tensors = layer.operands(2)
    a, b = map(value_of, tensors)
    result = value_of(layer.result)
    *to_common_scale, to_result = layer.arithmetic.for_sum(a, b, result)
    if result.dtype == "int16" and to_result.shifts[0] > 0:
        raise InputError("its output's scale is too small beside its operands', and tflite-micro stops on that.")
    operands = layer.read_broadcast(tensors)
    zeros = (a.zero_point, b.zero_point)
    return bodies.scaled_sum(
        layer, kind, operands, zeros, to_common_scale, layer.to_result(to_result), sum_headroom(result)
    )


def mul(layer: LayerBuilder) -> str:
    tensors = layer.operands(2)
    a, b = map(value_of, tensors)
    output = layer.to_result(layer.arithmetic.for_product(a, b, value_of(layer.result)))
    return bodies.scaled_product(layer, layer.read_broadcast(tensors), (a.zero_point, b.zero_point), output)


def prelu(layer: LayerBuilder) -> str:
    tensors = layer.operands(2)
    x, slopes = map(value_of, tensors)
    result = value_of(layer.result)
    positive = layer.arithmetic.for_ratio(x, result)
    negative = layer.to_result(layer.arithmetic.for_product(x, slopes, result))
    zeros = (x.zero_point, slopes.zero_point)
    return bodies.prelu(layer, layer.read_broadcast(tensors), zeros, positive, negative, x.range)


def extremum(kind: ElementwiseKind, layer: LayerBuilder) -> str:
    return bodies.extremum(layer, kind, layer.read_broadcast(layer.operands(2)))


def function(kernel: tables.Kernel, layer: LayerBuilder) -> str:
    """A function of one byte becomes a table."""
    (x,) = layer.operands(1)
    table = tables.tabulate(kernel, value_of(x), value_of(layer.result), layer.arithmetic)
    return layer.add(table, layer.read(x))


def leaky_relu(layer: LayerBuilder) -> str:
    return function(functools.partial(tables.leaky_relu, layer.options.get("alpha", 0.0)), layer)


def quantize(layer: LayerBuilder) -> str:
    (x,) = layer.operands(1)
    if x.dtype != "float32":
        return function(tables.requantize, layer)
    result = value_of(layer.result)
    assert result.scale is not None
    return layer.add(ops.Quantize(result.scale, result.zero_point, result.dtype), layer.read(x))
