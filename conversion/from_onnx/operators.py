"""The table of ONNX's operators as torch calls. Those for linear layers, reductions and limits are defined here."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from onnx import TensorProto
from torch import Tensor
from torch.nn import functional

from bittrue.conversion.from_onnx import functions, movement, norms, resizing, windows
from bittrue.conversion.from_onnx.call import NO_LIMIT, Call, picked
from bittrue.conversion.from_torch.annotations import attach_scales, attached_scales
from bittrue.files import UnsupportedError
from bittrue.files.values import Shape

_FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.BFLOAT16)
_INDEX_TYPES = (TensorProto.INT32, TensorProto.INT64)  # which only the indices of an embedding may have


# Layers


def _linear(call: Call, is_transposed: bool = False, bias: Tensor | None = None, factor: float = 1.0) -> Tensor:
    """`factor` times the product of the first two operands, plus `bias`."""
    stored = call.weight(0 if is_transposed else -1)
    if isinstance(call.operands[1], Tensor) or stored.ndim != 2:
        product = torch.matmul(call.x, stored.T if is_transposed else stored)
        product = product if factor == 1 else product * factor
        return product if bias is None else product + bias
    weight = (stored if is_transposed else stored.T) * factor
    steps = attached_scales(stored)
    if steps is not None:
        attach_scales(weight, steps * abs(factor))
    return functional.linear(call.x, weight, bias)


def _gemm(call: Call) -> Tensor:
    if call.get("transA"):
        raise UnsupportedError("it transposes its input, and so mixes the inputs of a batch. Keep the batch first.")
    linear = functools.partial(_linear, call, bool(call.get("transB")), factor=call.get("alpha", 1.0))
    if call.tensor(2) is None:
        return linear()
    addend = call.tensor(2) * call.get("beta", 1.0)
    is_bias = isinstance(call.operands[2], np.ndarray) and math.prod(addend.shape[:-1]) == 1
    return linear(bias=addend.reshape(-1)) if is_bias else linear() + addend


def _batch_norm(call: Call) -> Tensor:
    x, weight, bias, mean, variance = call.tensors
    trains = bool(call.get("training_mode"))
    return functional.batch_norm(x, mean, variance, weight, bias, trains, 0.0, call.get("epsilon", 1e-5))


def _local_response_norm(call: Call) -> Tensor:
    if call.get("size") % 2 == 0:
        raise UnsupportedError("its size is even, which ONNX Runtime does not run. Export it with an odd one.")
    constants = call.get("alpha", 1e-4), call.get("beta", 0.75), call.get("bias", 1.0)
    return functional.local_response_norm(call.x, call.get("size"), *constants)


def _prelu(call: Call) -> Tensor:
    """torch has its slopes along axis 1."""
    x, slopes = call.tensors
    long_axes = [axis - slopes.ndim for axis, size in enumerate(slopes.shape) if size > 1]
    if len(long_axes) > 1:  # as in Keras by default, each value has a slope of its own
        every_slope = slopes.expand(1, *x.shape[1:]).flatten()
        return functional.prelu(x.flatten(1), every_slope).reshape(x.shape)
    axis = long_axes[0] if long_axes else 1
    return functional.prelu(x.movedim(axis, 1), slopes.flatten()).movedim(1, axis)


# Along axes


def _reduce(call: Call, function: Callable[..., Tensor]) -> Tensor:
    axes = call.numbers(1, "axes")
    if not axes and call.get("noop_with_empty_axes"):
        return call.x
    return function(call.x, axes or list(range(call.x.ndim)), bool(call.get("keepdims", 1)))


def _sum_of_squares(x: Tensor, axes: list[int], keeps_axes: bool) -> Tensor:
    return x.square().sum(axes, keeps_axes)


def _spatial_axes(call: Call) -> Shape:
    return tuple(range(2, call.x.ndim))


def _softmax(call: Call, function: Callable[..., Tensor]) -> Tensor:
    """Before opset 13, it takes all the axes from its own on as one."""
    x = call.x
    axis = call.get("axis", -1 if call.opset >= 13 else 1)
    if call.opset >= 13 or math.prod(x.shape[axis:]) == x.shape[axis]:
        return function(x, axis)
    return function(x.flatten(axis), -1).reshape(x.shape)


def _argmax(call: Call) -> Tensor:
    """torch gives the first of equal values. The last is the first in reverse order."""
    axis = call.get("axis", 0)
    keeps_axis = bool(call.get("keepdims", 1))
    if not call.get("select_last_index"):
        return call.x.argmax(axis, keeps_axis)
    last = call.x.shape[axis] - 1
    return last - picked(call.x, axis, range(last, -1, -1)).argmax(axis, keeps_axis)


# Value by value


def _clip(call: Call) -> Tensor:
    (low,) = call.numbers(1, default=[-math.inf])
    (high,) = call.numbers(2, default=[math.inf])
    return call.x.clamp(low if low > -NO_LIMIT else -math.inf, high if high < NO_LIMIT else math.inf)


def _extreme(call: Call, function: Callable[..., Tensor], bound: str) -> Tensor:
    """With one number, it is half of a clamp, as in Keras's ReLU6."""
    computed = [x for x in call.operands if isinstance(x, Tensor)]
    constants = [x for x in call.operands if not isinstance(x, Tensor)]
    if len(computed) == len(constants) == 1 and constants[0].size == 1:
        return computed[0].clamp(**{bound: constants[0].item()})
    return functools.reduce(function, call.tensors)


def _sum(call: Call) -> Tensor:
    return functools.reduce(torch.add, call.tensors)


def _cast(call: Call) -> Tensor:
    if call.get("to") in _INDEX_TYPES:
        return call.x.long()
    if call.get("to") not in _FLOAT_TYPES:
        raise UnsupportedError("it casts values to an integer type. Do that on the host, after the model.")
    return call.x.float() if call.x.dtype == torch.bool else call.x


OPERATORS: dict[str, Callable[[Call], Any]] = {
    **functions.OPERATORS,
    **movement.OPERATORS,
    "ArgMax": _argmax,
    "AveragePool": functools.partial(windows.pool, kind="avg"),
    "BatchNormalization": _batch_norm,
    "Cast": _cast,
    "Clip": _clip,
    "Conv": windows.conv,
    "ConvTranspose": windows.conv_transpose,
    "Gemm": _gemm,
    "GlobalAveragePool": lambda call: call.x.mean(_spatial_axes(call), True),
    "GlobalMaxPool": lambda call: call.x.amax(_spatial_axes(call), True),
    "LogSoftmax": functools.partial(_softmax, function=functional.log_softmax),
    "LpNormalization": lambda call: functional.normalize(call.x, call.get("p", 2), call.get("axis", -1)),
    "LRN": _local_response_norm,
    "MatMul": _linear,
    "Max": functools.partial(_extreme, function=torch.maximum, bound="min"),
    "MaxPool": functools.partial(windows.pool, kind="max"),
    "Mean": lambda call: _sum(call) / len(call.operands),
    "Min": functools.partial(_extreme, function=torch.minimum, bound="max"),
    "PRelu": _prelu,
    "ReduceL1": functools.partial(norms.norm, exponent=1),
    "ReduceL2": functools.partial(norms.norm, exponent=2),
    "ReduceLogSumExp": functools.partial(_reduce, function=torch.logsumexp),
    "ReduceMax": functools.partial(_reduce, function=torch.amax),
    "ReduceMean": functools.partial(_reduce, function=torch.mean),
    "ReduceMin": functools.partial(_reduce, function=torch.amin),
    "ReduceSum": functools.partial(_reduce, function=torch.sum),
    "ReduceSumSquare": functools.partial(_reduce, function=_sum_of_squares),
    "Resize": resizing.resize,
    "Softmax": functools.partial(_softmax, function=functional.softmax),
    "Sum": _sum,
}
