"""Sums that the runtime leaves in float, and pairs of products that overflow 16 bits in its integer kernels."""

from collections.abc import Iterator

import numpy as np
import onnx

from bittrue.exporter.onnx.integer import pairs
from bittrue.files.values import LOWEST, Array
from bittrue.graph import ops
from bittrue.importer.onnx.quantized.call import attributes_of
from bittrue.simulator.builds.onnx_runtime.placed_layer import Departure, PlacedLayer
from bittrue.targets.onnx_runtime import other_forms

_PRODUCTS = ("Conv", "Gemm", "MatMul")
_WITHOUT_KERNEL = ("ConvTranspose", "ReduceMean", "ReduceSum")
_SUMS = (*_PRODUCTS, *_WITHOUT_KERNEL, "AveragePool", "GlobalAveragePool", "Softmax")

IN_FLOAT = "the runtime leaves its sums in float"
_SATURATES = Departure(
    "without VNNI, the runtime multiplies its activations as uint8 by its int8 weights, and pairs of those products "
    "can saturate 16 bits, which can move a result by many steps",
    needs_avx2=True,
)
_WRAPS = Departure("two of its products of -128 by -128 can wrap around in 16 bits")


def _goes_on_in_float(placed: PlacedLayer, kernel: onnx.NodeProto) -> bool:
    """A kernel with a float result is the whole layer only if nothing is added to that result, nor rounds it."""
    if placed.optimized.dtype(kernel.output[0]) != "float":
        return False
    adds_in_float = kernel.op_type == "MatMulIntegerToFloat" and any(placed.nodes("Add"))
    return adds_in_float or placed.layer.value.is_byte


def float_sums(placed: PlacedLayer) -> Iterator[Departure]:
    for index, node in placed.nodes(*_SUMS):
        kernel = placed.kernel(index)
        if node.op_type in _WITHOUT_KERNEL:
            yield Departure(f"{IN_FLOAT}, as it has no integer kernel for {node.op_type}")
        elif kernel is None:
            yield Departure(IN_FLOAT)
        elif _goes_on_in_float(placed, kernel):
            yield Departure("the runtime turns its sums into floats before it adds any bias or quantizes them")


def _weight_rows(kernel: onnx.NodeProto, weight: Array) -> Array:
    """A row for each output. A convolution's terms go by kernel row, then kernel column, then input channel."""
    if kernel.op_type == "QLinearConv":
        return np.moveaxis(weight, 1, -1).reshape(len(weight), -1)
    has_outputs_first = attributes_of(kernel).get("transB") or weight.ndim == 1
    rows = weight if has_outputs_first else weight.swapaxes(-1, -2)
    return rows.reshape(-1, rows.shape[-1])


def _is_depthwise(kernel: onnx.NodeProto, weight: Array) -> bool:
    return kernel.op_type == "QLinearConv" and weight.shape[:2] == (attributes_of(kernel).get("group", 1), 1)


def _operand_range(placed: PlacedLayer) -> ops.Range:
    """Of the int8 that the weights multiply, with any padding."""
    ends: list[int] = []
    for node in placed.layer.body:
        if isinstance(node.op, ops.Weighted):
            ends += placed.read.model.graph.operand(node).range
        if isinstance(node.op, ops.Conv) and any(map(any, node.op.padding)):
            ends.append(node.op.input_zero)
    return (min(ends), max(ends)) if ends else ops.INT8_RANGE


def _can_overflow(placed: PlacedLayer, kernel: onnx.NodeProto, weight: Array | None) -> bool:
    """For int8 weights. They are None if they are computed, and can then have any values."""
    if placed.family == "x86" and placed.is_signed(kernel):
        return False
    if weight is None:
        return True
    low, high = _operand_range(placed)
    rows = _weight_rows(kernel, weight)
    if placed.family == "arm64":
        return low == LOWEST and pairs.wraps_on_arm(rows, ops.UNSIGNED_OFFSET)
    stored_range = (low + ops.UNSIGNED_OFFSET, high + ops.UNSIGNED_OFFSET)
    return not _is_depthwise(kernel, weight) and other_forms.count_saturating_pairs(rows, stored_range) > 0


def overflows(placed: PlacedLayer) -> Iterator[Departure]:
    for index, _ in placed.nodes(*_PRODUCTS):
        kernel = placed.kernel(index)
        if kernel is None:
            continue
        weights = kernel.input[1 if kernel.op_type == "MatMulIntegerToFloat" else 3]
        is_int8 = placed.optimized.dtype(weights) == "int8"
        if is_int8 and _can_overflow(placed, kernel, placed.optimized.constant(weights)):
            yield _WRAPS if placed.family == "arm64" else _SATURATES
