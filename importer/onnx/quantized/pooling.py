"""The rules for operators without weights that make each result of several values: pooling, means and softmax."""

import math
from dataclasses import replace

from bittrue.files import InputError
from bittrue.files.values import Shape
from bittrue.graph import ops
from bittrue.importer.onnx.quantized import movement, windows
from bittrue.importer.onnx.quantized.call import Call
from bittrue.importer.onnx.quantized.expressions import Expression
from bittrue.importer.onnx.quantized.tensors import NotExactError, Reals, Tensor
from bittrue.targets.onnx_runtime import arithmetic
from bittrue.targets.onnx_runtime.arithmetic import Quantization

_MOST_AVERAGED = 2**23  # bytes whose sum fits int32


def _pooling(call: Call) -> ops.Pool:
    kernel = tuple(call.attributes["kernel_shape"])
    window = windows.window_of(call, kernel)
    widths = windows.padding_of(call, window)
    pool = ops.Pool("max", kernel, window.stride, window.dilation, padding=widths if any(map(any, widths)) else ())
    if not pool.counts(ops.Value(call.shape()[1:])).all():
        raise InputError("one of its windows holds nothing but padding.")
    return pool


def max_pool(call: Call) -> Tensor:
    if call.result_count > 1:
        raise NotExactError("it gives the positions of the maxima too")
    pool = _pooling(call)
    image_shape = call.shape()[1:]
    shape = (1, *pool.infer(ops.Value(image_shape)).shape)
    return movement.selected(call, shape, lambda x: x.reshaped(image_shape).then(pool))


def _reduced_axes(call: Call) -> tuple[list[int], Shape]:
    """The axes that a global pooling or a reduction works along, and the shape of its result."""
    shape = call.shape()
    listed = list(range(2, len(shape))) if call.kind.startswith("Global") else call.integers(1, "axes")
    if not listed:
        raise NotExactError("it lists no axes")
    axes = sorted({call.axis(axis) for axis in listed})
    call.require_within_one_input(axes)
    if call.attributes.get("keepdims", 1):
        return axes, tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    return axes, tuple(size for axis, size in enumerate(shape) if axis not in axes)


def maximum_over_axes(call: Call) -> Tensor:
    """Each axis in turn is the height of an image, which is pooled whole."""
    axes, result_shape = _reduced_axes(call)

    def maximum(x: Expression) -> Expression:
        shape = call.shape()
        for axis in axes:
            image = x.reshaped((math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])))
            x = image.then(ops.Pool("max", (shape[axis], 1), stride=(1, 1), dilation=(1, 1)))
            shape = ops.resized(shape, axis, 1)
        return x

    return movement.selected(call, result_shape, maximum)


def sum_over_axes(call: Call) -> Tensor:
    """A global average. ReduceMean and ReduceSum count as one too, though the runtime itself sums them in float."""
    x = call.require_plain()
    axes, result_shape = _reduced_axes(call)
    count = math.prod(x.shape[axis] for axis in axes)
    if count > _MOST_AVERAGED:
        raise InputError("it adds more values than its sums hold.")
    skipped = movement.batch_axes(x.shape, axes)
    operand = x.expression.reshaped(x.shape[skipped:])
    sums = operand.then(ops.Reduce(tuple(axis - skipped for axis in axes), x.quantization.zero_point))
    divisor = 1 if call.kind == "ReduceSum" else count
    return Reals(result_shape, kernel=lambda result: sums.then(arithmetic.after_sum(x.quantization, result, divisor)))


def average_pool(call: Call) -> Tensor:
    x = call.require_plain()
    pool = _pooling(call)
    if max(pool.dilation) > 1:
        raise NotExactError("it is a dilated average, for which the runtime has no integer kernel")
    if pool.window == x.shape[2:] and not pool.padding:
        return sum_over_axes(replace(call, kind="GlobalAveragePool"))
    counts_padding = bool(call.attributes.get("count_include_pad"))
    scale, zero_point = x.quantization

    def kernel(result: Quantization) -> Expression:
        scaling = (float(scale), zero_point, float(result.scale), result.zero_point)
        return x.expression.then(ops.FloatAverage(pool.window, pool.stride, pool.padding, counts_padding, *scaling))

    return Reals((1, *pool.infer(x.expression.value).shape), kernel=kernel)


def softmax(call: Call) -> Tensor:
    """Before opset 13, it takes its axis and all later ones together."""
    x = call.require_plain()
    takes_later_axes = call.opset < 13
    axis = call.axis(call.attributes.get("axis", 1 if takes_later_axes else -1))
    call.require_within_one_input([axis])
    outer = math.prod(x.shape[:axis])
    inner = 1 if takes_later_axes else math.prod(x.shape[axis + 1 :])
    classes = math.prod(x.shape[axis:]) // inner
    swap = ops.Transpose((0, 2, 1))

    def kernel(result: Quantization) -> Expression:
        op = arithmetic.softmax(x.quantization, result, classes)
        if inner > 1:
            return x.expression.reshaped((outer, classes, inner)).then(swap).then(op).then(swap)
        return x.expression.reshaped((outer, classes) if outer > 1 else (classes,)).then(op)

    return Reals(x.shape, kernel=kernel)
