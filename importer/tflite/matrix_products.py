"""BATCH_MATMUL: a linear layer if its second operand is one constant matrix, and else a sum of products."""

import math

import numpy as np

from bittrue.files import InputError
from bittrue.files.tflite.model import Tensor
from bittrue.files.values import Shape
from bittrue.graph import ops
from bittrue.graph.ops.value import INT32_RANGE
from bittrue.importer.tflite.layer_builder import LayerBuilder, value_of
from bittrue.targets.tflite_micro.arithmetic import for_64_bit_sums

_MOST_AXES = 5
_MOST_TERMS = INT32_RANGE[1] // 255**2


def _with_terms_last(layer: LayerBuilder, x: Tensor, rank: int, is_transposed: bool) -> str:
    matrices = layer.read(x, (1,) * (rank - len(x.shape)) + x.shape)
    if not is_transposed:
        return matrices
    return layer.add(ops.Transpose((*range(rank - 2), rank - 1, rank - 2)), matrices)


def _with_new_axis(layer: LayerBuilder, x: str, position: int) -> str:
    shape = layer.value(x).shape
    return layer.reshape(x, (*shape[:position], 1, *shape[position:]))


def _result_shape(left: Shape, right: Shape) -> Shape:
    """Both have the terms of each sum on their last axis."""
    stacks_broadcast = all(1 in sizes or sizes[0] == sizes[1] for sizes in zip(left[-3::-1], right[-3::-1]))
    if left[-1] != right[-1] or not stacks_broadcast:
        raise InputError("the shapes of its matrices do not suit each other.")
    return (*np.broadcast_shapes(left[:-2], right[:-2]), left[-2], right[-2])


def batch_matmul(layer: LayerBuilder) -> str:
    a, b = layer.operands(2)
    if not all(2 <= len(x.shape) <= _MOST_AXES for x in (a, b)):
        raise InputError(f"its operands have shapes {a.shape} and {b.shape}, and must have 2 to {_MOST_AXES} axes.")
    rank = max(len(a.shape), len(b.shape))
    transposes_right = not layer.options.get("adjY")
    left = _with_terms_last(layer, a, rank, bool(layer.options.get("adjX")))
    right_shape = (*b.shape[:-2], b.shape[-1], b.shape[-2]) if transposes_right else b.shape
    shape = _result_shape(layer.value(left).shape, right_shape)
    terms = right_shape[-1]
    if a.dtype == "int8" and terms > _MOST_TERMS:
        raise InputError(f"its sums have {terms:,} terms, and the kernel's can overflow past {_MOST_TERMS:,}.")
    first, second = value_of(a), value_of(b)
    scales = np.array([second.scale])
    multiplier = layer.arithmetic.for_weights(first, scales, value_of(layer.result))
    output = layer.to_result(for_64_bit_sums(multiplier) if a.dtype == "int16" else multiplier)

    if b.data is not None and b.dtype == "int8" and math.prod(b.shape[:-2]) == 1 and not second.zero_point:
        matrix = b.values.reshape(b.shape[-2:])
        weight = np.ascontiguousarray(matrix.T if transposes_right else matrix)
        op = ops.Linear(
            weight=weight, bias=None, weight_bits=8, rescale=output, input_zero=first.zero_point, weight_scales=scales
        )
        return layer.reshape(layer.add(op, layer.reshape(left, (math.prod(shape[:-1]), terms))), shape)

    rows = _with_new_axis(layer, left, rank - 1)
    columns = _with_new_axis(layer, _with_terms_last(layer, b, rank, transposes_right), rank - 2)
    products = layer.add(ops.Elementwise("mul", (first.zero_point, second.zero_point), broadcasts=True), rows, columns)
    return layer.add(output, layer.add(ops.Reduce((rank,)), products))
