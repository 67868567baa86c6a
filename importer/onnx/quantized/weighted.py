"""The rules for sums of products: convolutions and matrix products."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from bittrue.files import InputError
from bittrue.files.values import HIGHEST, LOWEST, Array, Shape, without_batch_axis
from bittrue.graph import ops
from bittrue.graph.ops.value import INT32_RANGE, is_within
from bittrue.importer.onnx.quantized import windows
from bittrue.importer.onnx.quantized.call import BYTES, Call, Operand
from bittrue.importer.onnx.quantized.expressions import Expression
from bittrue.importer.onnx.quantized.tensors import Constant, NotExactError, Reals, Tensor
from bittrue.targets.onnx_runtime import arithmetic
from bittrue.targets.onnx_runtime.arithmetic import Quantization


class _Weights(NamedTuple):
    centred: Array  # with the output channels first
    scales: Array  # one, or one for each output channel


def _weights(call: Call, outputs_first: Callable[[Array], Array]) -> _Weights:
    tensor = call.operands[1]
    if not isinstance(tensor, Constant) or tensor.stored is None or tensor.stored.integers.dtype.name not in BYTES:
        raise NotExactError("its weights are not quantized to 8 bits or fewer")
    centred = outputs_first(tensor.stored.centred)
    scale_rows = outputs_first(tensor.stored.scales).reshape(len(centred), -1)
    if np.ptp(scale_rows, axis=1).any() or np.ptp(centred.reshape(len(centred), -1), axis=1).max() > 255:
        raise NotExactError("its weights have their scales along another axis than that of the output channels")
    scales = scale_rows[:, 0] if np.ptp(scale_rows[:, 0]) else scale_rows[:1, 0]
    fits_int8 = centred.min() >= LOWEST and centred.max() <= HIGHEST
    return _Weights(np.ascontiguousarray(centred, np.int8 if fits_int8 else np.int16), np.array(scales))


def _accumulator_bias(bias: Tensor | None, steps: Array, outputs: int) -> Array | None:
    """The bias in units of the accumulator, whose real `steps` are the input's scale times the weights'."""
    if bias is None:
        return None
    if not isinstance(bias, Constant) or math.prod(bias.shape[:-1]) != 1 or bias.values.size not in (1, outputs):
        raise NotExactError("its bias is no constant with one value for each output channel")
    stored = bias.stored
    if stored is not None and stored.integers.dtype == np.int32 and arithmetic.takes_bias(stored.scales.ravel(), steps):
        integers = stored.centred.ravel()
    else:
        integers = np.rint(bias.values.ravel() / steps)
    if not (np.abs(integers) < 2**31).all():
        raise InputError("its bias does not fit 32 bits at the scales of its input and weights. Quantize it again.")
    return np.array(np.broadcast_to(integers, outputs), np.int64)


def _fields(x: Operand, weights: _Weights, bias: Tensor | None) -> dict[str, Any]:
    """Those of `ops.Weighted`, for a wide layer."""
    return {
        "weight": weights.centred,
        "bias": _accumulator_bias(bias, x.quantization.scale * weights.scales, len(weights.centred)),
        "weight_bits": 8,
        "rescale": None,
        "input_zero": x.quantization.zero_point,
        "weight_scales": weights.scales,
    }


def _result(op: ops.Weighted, operand: Expression, x: Operand, shape: Shape) -> Reals:
    """`op` is the layer without its rescale."""
    if not is_within(op.accumulator_range(operand.value), INT32_RANGE):
        raise InputError("its sums can overflow 32 bits, which the runtime does not notice.")
    scales = op.weight_scales
    assert scales is not None

    def kernel(result: Quantization) -> Expression:
        return operand.then(replace(op, rescale=arithmetic.after_products(x.quantization.scale, scales, result)))

    return Reals(shape, kernel=kernel)


def _convolution_result(op: ops.Conv, operand: Expression, x: Operand) -> Reals:
    if len(op.weight) % op.groups:
        raise InputError(f"its {len(op.weight)} output channels do not make {op.groups} groups.")
    return _result(op, operand, x, (1, *op.output_shape(operand.value)))


def conv(call: Call) -> Tensor:
    x = call.require_plain()
    weights = _weights(call, lambda array: array)
    window = windows.window_of(call, weights.centred.shape[2:])
    op = ops.Conv(
        **_fields(x, weights, call.optional(2)),
        groups=call.attributes.get("group", 1),
        stride=window.stride,
        dilation=window.dilation,
        padding=windows.padding_of(call, window),
    )
    return _convolution_result(op, x.expression, x)


def _spread(x: Expression, axis: int, step: int, margins: tuple[int, int], filler: int) -> Expression:
    """With the values `step` apart along the axis, and with these margins around them. A negative margin crops."""
    size = x.value.shape[axis]
    before, after = margins
    widths = [(0, 0)] * len(x.value.shape)
    widths[axis] = (0, 1)
    with_filler = x.then(ops.Pad(tuple(widths), filler))
    last = (size - 1) * step
    if not 0 < before + last + after + 1 < 2**24:
        raise InputError("its strides and pads leave it no result, or one that is too large.")
    positions = np.arange(-before, last + after + 1)
    has_value = (positions % step == 0) & (positions >= 0) & (positions <= last)
    return with_filler.then(ops.Take(axis, tuple(np.where(has_value, positions // step, size).tolist())))


def conv_transpose(call: Call) -> Tensor:
    """As a plain convolution, with the kernel reversed, on the spread input. The runtime itself sums in float."""
    if call.attributes.get("auto_pad", "NOTSET").startswith("SAME") or "output_shape" in call.attributes:
        raise NotExactError("it has `auto_pad` or `output_shape`. Give it explicit pads")
    x = call.require_plain()
    groups = call.attributes.get("group", 1)
    weights = _weights(call, lambda array: np.flip(ops.swap_channels(array, groups), tuple(range(2, array.ndim))))
    window = windows.window_of(call, weights.centred.shape[2:])
    rank = len(window.stride)
    extra = call.attributes.get("output_padding", [0] * rank)
    spread = x.expression
    for axis, (span, (before, after)) in enumerate(zip(window.spans, window.padding)):
        margins = (span - 1 - before, span - 1 - after + extra[axis])
        spread = _spread(spread, axis + 1, window.stride[axis], margins, x.quantization.zero_point)
    fields = _fields(x, weights, call.optional(2))
    op = ops.Conv(**fields, groups=groups, stride=(1,) * rank, dilation=window.dilation, padding=((0, 0),) * rank)
    return _convolution_result(op, spread, x)


def _linear(call: Call, weights: _Weights, bias: Tensor | None) -> Reals:
    x = call.require_plain()
    op = ops.Linear(**_fields(x, weights, bias))
    result = _result(op, x.expression, x, (*x.shape[:-1], len(weights.centred)))
    has_float_bias = isinstance(bias, Constant) and (bias.stored is None or bias.stored.integers.dtype != np.int32)
    is_hidden = any(isinstance(operand, Reals) and operand.is_hidden for operand in call.operands)
    if has_float_bias or is_hidden:  # with no QuantizeLinear after it, that is a float operator of the tail
        return result
    dequantize = ops.Dequantize(x.quantization.scale * weights.scales)
    return replace(result, exact_floats=x.expression.then(op).then(dequantize))


def gemm(call: Call) -> Tensor:
    attributes = call.attributes
    if attributes.get("transA") or attributes.get("alpha", 1) != 1 or attributes.get("beta", 1) != 1:
        raise NotExactError("it transposes its input, or has an alpha or a beta other than 1")
    weights = _weights(call, lambda array: array if attributes.get("transB") else array.T)
    return _linear(call, weights, call.optional(2))


def _product_of_activations(call: Call) -> Reals:
    """Every product is formed by broadcasting, as (..., rows, columns, terms), and the terms are then added."""
    first, second = call.require_plain(0), call.require_plain(1)
    if min(len(first.shape), len(second.shape)) < 2:
        raise NotExactError("one of its computed operands is a vector")
    *_, rows, terms = first.shape
    columns = second.shape[-1]
    stacks = np.broadcast_shapes(first.shape[:-2], second.shape[:-2])
    shape = (*stacks, rows, columns)

    def stacked(operand: Operand, *matrix_shape: int) -> Expression:
        stack = ((1,) * len(stacks) + operand.shape[:-2])[len(operand.shape) - 2 :]
        return operand.expression.reshaped((*stack, *matrix_shape))

    rank = len(stacks)
    left = stacked(first, rows, 1, terms)
    right = stacked(second, 1, terms, columns).then(ops.Transpose((*range(rank + 1), rank + 2, rank + 1)))
    zeros = (first.quantization.zero_point, second.quantization.zero_point)
    products = left.then(ops.Elementwise("mul", zeros, broadcasts=True), right)
    sums = products.then(ops.Reduce((rank + 2,)))
    if not is_within(sums.value.range, INT32_RANGE):
        raise InputError("its sums can overflow 32 bits, which the runtime does not notice.")

    def kernel(result: Quantization) -> Expression:
        second_scales = np.array([second.quantization.scale])
        rescale = arithmetic.after_products(first.quantization.scale, second_scales, result)
        return sums.then(rescale).reshaped(without_batch_axis(shape))

    return Reals(shape, kernel=kernel)


def matmul(call: Call) -> Tensor:
    weight = call.operands[1]
    if not isinstance(weight, Constant) or len(weight.shape) != 2:
        return _product_of_activations(call)
    weights = _weights(call, np.transpose)
    return replace(_linear(call, weights, bias=None), with_bias=lambda bias: _linear(call, weights, bias))
