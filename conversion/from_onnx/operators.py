"""ONNX's operators as torch calls."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bittrue.conversion.from_onnx import functions, norms, resizing, sequences, windows
from bittrue.conversion.from_onnx.call import Call, picked
from bittrue.conversion.from_torch.annotations import attach_scales, attached_scales
from bittrue.files import UnsupportedError
from bittrue.files.values import Shape


def _linear(call: Call, is_transposed: bool, bias: Tensor | None = None, factor: float = 1.0) -> Tensor:
    stored = call.weight(0 if is_transposed else -1)
    if isinstance(call.operands[1], Tensor) or stored.ndim != 2:
        return torch.matmul(call.x, stored.T if is_transposed else stored)
    weight = (stored if is_transposed else stored.T) * factor
    if (steps := attached_scales(stored)) is not None:
        attach_scales(weight, steps * abs(factor))
    return functional.linear(call.x, weight, bias)


def _gemm(call: Call) -> Tensor:
    if call.get("transA"):
        raise UnsupportedError("it transposes its input, and so mixes the inputs of a batch. Keep the batch first.")
    bias = None if call.tensor(2) is None else call.tensor(2) * call.get("beta", 1.0)
    if bias is None or (isinstance(call.operands[2], np.ndarray) and math.prod(bias.shape[:-1]) == 1):
        return _linear(call, call.get("transB"), None if bias is None else bias.reshape(-1), call.get("alpha", 1.0))
    return _linear(call, call.get("transB"), None, call.get("alpha", 1.0)) + bias


def _reduce(call: Call, function: Callable[..., Tensor]) -> Tensor:
    if not (axes := call.numbers(1, "axes")) and call.get("noop_with_empty_axes"):
        return call.x
    return function(call.x, axes or list(range(call.x.ndim)), bool(call.get("keepdims", 1)))


def _sum_of_squares(x: Tensor, axes: list[int], keeps_axes: bool) -> Tensor:
    return x.square().sum(axes, keeps_axes)


def _softmax(call: Call, function: Callable[..., Tensor]) -> Tensor:
    """Before opset 13, it takes all the axes from its own on as one."""
    x, axis = call.x, call.get("axis", -1 if call.opset >= 13 else 1)
    if call.opset >= 13 or math.prod(x.shape[axis:]) == x.shape[axis]:
        return function(x, axis)
    return function(x.flatten(axis), -1).reshape(x.shape)


def _clip(call: Call) -> Tensor:
    (low,), (high,) = call.numbers(1, default=[-math.inf]), call.numbers(2, default=[math.inf])
    return call.x.clamp(low if low > -1e38 else -math.inf, high if high < 1e38 else math.inf)


def _extreme(call: Call, function: Callable[..., Tensor], bound: str) -> Tensor:
    """With a number, it is half of a clamp, as in Keras's ReLU6."""
    x, *rest = sorted(range(len(call.operands)), key=lambda index: not isinstance(call.operands[index], Tensor))
    if len(rest) == 1 and isinstance(limit := call.operands[rest[0]], np.ndarray) and limit.size == 1:
        return call.tensor(x).clamp(**{bound: limit.item()})
    return functools.reduce(function, map(call.tensor, (x, *rest)))


def _prelu(call: Call) -> Tensor:
    x, slopes = call.x, call.tensor(1)
    long = [axis - slopes.ndim for axis, size in enumerate(slopes.shape) if size > 1] or [1 - x.ndim]
    if len(long) > 1:  # as in Keras by default, each value has a slope of its own
        every_slope = slopes.expand(1, *x.shape[1:]).flatten()
        return functional.prelu(x.flatten(1), every_slope).reshape(x.shape)
    return functional.prelu(x.movedim(long[0], 1), slopes.flatten()).movedim(1, long[0])


def _local_response_norm(call: Call) -> Tensor:
    if call.get("size") % 2 == 0:
        raise UnsupportedError("its size is even, which ONNX Runtime does not run. Export it with an odd one.")
    constants = call.get("alpha", 1e-4), call.get("beta", 0.75), call.get("bias", 1.0)
    return functional.local_response_norm(call.x, call.get("size"), *constants)


def _sum(call: Call) -> Tensor:
    return functools.reduce(torch.add, map(call.tensor, range(len(call.operands))))


def _any_batch(call: Call, shape: list[int]) -> list[int]:
    return [call.x.shape[0], *shape[1:]] if shape[:1] == [call.fixed_batch] else shape


def _reshape(call: Call) -> Tensor:
    x, shape = call.x, call.numbers(1, default=[])
    shape = [x.shape[axis] if size == 0 and not call.get("allowzero") else size for axis, size in enumerate(shape)]
    return x.reshape(_any_batch(call, shape))


def _squeeze(call: Call) -> Tensor:
    return call.x.squeeze(call.numbers(1, "axes") or tuple(range(1, call.x.ndim)))


def _unsqueeze(call: Call) -> Tensor:
    axes = call.numbers(1, "axes")
    return functools.reduce(torch.unsqueeze, sorted(axis % (call.x.ndim + len(axes)) for axis in axes), call.x)


def _slice(call: Call) -> Tensor:
    x, starts, ends = call.x, call.numbers(1), call.numbers(2)
    axes, steps = call.numbers(3, default=range(len(starts))), call.numbers(4, default=[1] * len(starts))
    for axis, *span in zip(axes, starts, ends, steps):
        size = call.fixed_batch if call.fixed_batch and axis % x.ndim == 0 else x.shape[axis]
        if (kept := range(size)[slice(*span)]) != range(size):
            x = picked(x, axis, kept)
    return x


def _gather(call: Call) -> Tensor:
    if not isinstance(call.operands[0], Tensor):
        return sequences.look_up(call)
    x, axis = call.x, call.get("axis", 0) % call.x.ndim
    indices = [index % x.shape[axis] for index in call.numbers(1)]
    return picked(x, axis, indices).reshape(*x.shape[:axis], *call.operands[1].shape, *x.shape[axis + 1 :])


def _gather_nd(call: Call) -> Tensor:
    coordinates = call.operands[1]
    if isinstance(coordinates, Tensor) or call.get("batch_dims"):
        raise UnsupportedError("it has computed indices, or batch axes. Pick the values on the host.")
    return call.x[torch.from_numpy(np.array(coordinates)).unbind(-1)]


def _split(call: Call) -> Sequence[Tensor]:
    axis = call.get("axis", 0)
    return call.x.split(call.numbers(1, "split") or -(-call.x.shape[axis] // call.results), axis)


def _pad(call: Call) -> Tensor:
    x, pads, mode = call.x, call.numbers(1), call.get("mode", "constant")
    axes = [axis % x.ndim for axis in call.numbers(3, default=range(x.ndim))]
    widths = dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :])))
    if mode == "constant":
        (value,) = call.numbers(2, default=[0])
        return windows.padded(x, tuple(widths.get(axis, (0, 0)) for axis in range(x.ndim)), mode, value)
    for axis in (axis for axis, width in widths.items() if any(width)):
        x = picked(x, axis, np.pad(np.arange(x.shape[axis]), widths[axis], mode))
    return x


def _depth_to_space(call: Call) -> Tensor:
    x, side = call.x, call.get("blocksize")
    if call.get("mode", "DCR") == "DCR":
        x = picked(x, 1, np.arange(x.shape[1]).reshape(side * side, -1).T.ravel())
    return functional.pixel_shuffle(x, side)


def _space_to_depth(call: Call) -> Tensor:
    y = functional.pixel_unshuffle(call.x, call.get("blocksize"))
    if call.get("mode", "DCR") == "CRD":
        return y
    return picked(y, 1, np.arange(y.shape[1]).reshape(call.x.shape[1], -1).T.ravel())


def _batch_norm(call: Call) -> Tensor:
    x, weight, bias, mean, variance = map(call.tensor, range(5))
    trains = bool(call.get("training_mode"))
    return functional.batch_norm(x, mean, variance, weight, bias, trains, 0.0, call.get("epsilon", 1e-5))


def _cast(call: Call) -> Tensor:
    if call.get("to") in (6, 7):  # int32 and int64, which only the indices of an embedding may have
        return call.x.long()
    if call.get("to") not in (1, 10, 11, 16):  # ONNX's floating-point types
        raise UnsupportedError("it casts values to an integer type. Do that on the host, after the model.")
    return call.x.float() if call.x.dtype == torch.bool else call.x


def _argmax(call: Call) -> Tensor:
    """torch gives the first of equal values. The last is the first in reverse order."""
    axis = call.get("axis", 0)
    keeps_axis = bool(call.get("keepdims", 1))
    if not call.get("select_last_index"):
        return call.x.argmax(axis, keeps_axis)
    last = call.x.shape[axis] - 1
    return last - picked(call.x, axis, range(last, -1, -1)).argmax(axis, keeps_axis)


def _spatial(call: Call) -> Shape:
    return tuple(range(2, call.x.ndim))


OPERATORS: dict[str, Callable[[Call], Any]] = {
    **functions.OPERATORS,
    **dict.fromkeys(("Identity", "Dropout"), lambda call: call.x),
    "Concat": lambda call: torch.cat([*map(call.tensor, range(len(call.operands)))], call.get("axis")),
    "DepthToSpace": _depth_to_space,
    "Expand": lambda call: call.x.expand(np.broadcast_shapes(call.x.shape, _any_batch(call, call.numbers(1)))),
    "Flatten": lambda call: call.x.reshape(math.prod(call.x.shape[: call.get("axis", 1)]), -1),
    "Gather": _gather,
    "GatherND": _gather_nd,
    "MaxPool": functools.partial(windows.pool, kind="max"),
    "Pad": _pad,
    "Reshape": _reshape,
    "Resize": resizing.resize,
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": lambda call: call.x.repeat(call.numbers(1)),
    "Transpose": lambda call: call.x.permute(call.get("perm", [*range(call.x.ndim)][::-1])),
    "Unsqueeze": _unsqueeze,
    "ArgMax": _argmax,
    "AveragePool": functools.partial(windows.pool, kind="avg"),
    "BatchNormalization": _batch_norm,
    "Cast": _cast,
    "Clip": _clip,
    "Conv": windows.conv,
    "ConvTranspose": windows.conv_transpose,
    "Gemm": _gemm,
    "GlobalAveragePool": lambda call: call.x.mean(_spatial(call), True),
    "GlobalMaxPool": lambda call: call.x.amax(_spatial(call), True),
    "LogSoftmax": functools.partial(_softmax, function=functional.log_softmax),
    "LpNormalization": lambda call: functional.normalize(call.x, call.get("p", 2), call.get("axis", -1)),
    "LRN": _local_response_norm,
    "MatMul": lambda call: _linear(call, False),
    "Max": functools.partial(_extreme, function=torch.maximum, bound="min"),
    "Mean": lambda call: _sum(call) / len(call.operands),
    "Min": functools.partial(_extreme, function=torch.minimum, bound="max"),
    "PRelu": _prelu,
    "ReduceL1": functools.partial(norms.norm, exponent=1),
    "ReduceL2": functools.partial(norms.norm, exponent=2),
    "ReduceMax": functools.partial(_reduce, function=torch.amax),
    "ReduceMean": functools.partial(_reduce, function=torch.mean),
    "ReduceMin": functools.partial(_reduce, function=torch.amin),
    "ReduceSumSquare": functools.partial(_reduce, function=_sum_of_squares),
    "ReduceSum": functools.partial(_reduce, function=torch.sum),
    "Softmax": functools.partial(_softmax, function=functional.softmax),
    "Sum": _sum,
}
