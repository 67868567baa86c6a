"""Comparisons, and the operators on their results. The graph holds a bool as an int8 that is 0 or 1."""

import numpy as np

from bittrue.files import InputError
from bittrue.graph import bodies, interpreter, ops
from bittrue.graph.ops.elementwise import ElementwiseKind
from bittrue.importer.tflite import tabulating
from bittrue.importer.tflite.layer_builder import LayerBuilder, value_of

_HEADROOM_BITS = 8  # of the operands of a comparison


def comparison(relation: np.ufunc, layer: LayerBuilder) -> str:
    """The kernel compares the real values in steps of 1/256, so values that differ by less can count as equal."""
    tensors = layer.operands(2)
    reals = []
    for value, every_byte in zip(map(value_of, tensors), tabulating.every_pair()):
        multiplier = layer.arithmetic.multiplier(value.scale)
        if multiplier.shifts[0] > 0:
            raise InputError("an operand has a scale of 1 or more, on which tflite-micro stops.")
        reals.append(interpreter.rescale(ops.Rescale(multiplier, value.zero_point, _HEADROOM_BITS), every_byte))
    return tabulating.look_up_pairs(layer, layer.read_broadcast(tensors), relation(*reals))


def connective(kind: ElementwiseKind, layer: LayerBuilder) -> str:
    """AND is the minimum, and OR the maximum."""
    return bodies.extremum(layer, kind, layer.read_broadcast(layer.operands(2)))


def negation(layer: LayerBuilder) -> str:
    (x,) = layer.operands(1)
    return layer.add(ops.Table(np.array([1, 0], np.int8), 0), layer.read(x))


def select(layer: LayerBuilder) -> str:
    """It copies the stored integers, whatever their scales are."""
    tensors = layer.operands(3)
    if [x.dtype for x in tensors] != ["bool", layer.result.dtype, layer.result.dtype]:
        raise InputError("it needs a condition of bool, and then two operands of its result's type.")
    condition, if_true, if_false = layer.read_broadcast(tensors)
    difference = layer.add(ops.Elementwise("sub", broadcasts=True), if_true, if_false)
    change = layer.add(ops.Elementwise("mul", broadcasts=True), condition, difference)
    return layer.add(ops.Elementwise("add", clamp=value_of(layer.result).range, broadcasts=True), if_false, change)


def cast(layer: LayerBuilder) -> str:
    """To a wider type. It takes the stored integers, and heeds neither scale nor zero point."""
    (x,) = layer.operands(1)
    if layer.result.dtype == "float32":
        return layer.add(ops.Dequantize(np.ones(1, np.float32)), layer.read(x))
    return layer.read(x)
