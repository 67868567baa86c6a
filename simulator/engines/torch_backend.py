"""Any graph on torch's operators: the engine `torch` for a model that has no simulate mode.

Tensors are int64, and sums of products are taken in float64, which holds them exactly. The irregular operations, the
softmaxes, bilinear resizing and `FloatSum`, are left to the interpreter. There are no gradients.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bittrue.files.values import LOWEST, Array, Arrays
from bittrue.graph import interpreter, ops
from bittrue.graph.graph import Graph
from bittrue.layers.capture.running import torch_threads
from bittrue.simulator.engines.graph_engine import Backend

_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "max": torch.maximum,
    "min": torch.minimum,
    "xor": torch.bitwise_xor,
    "or": torch.bitwise_or,
}


def _tensor(values: Array) -> Tensor:
    return torch.tensor(np.ascontiguousarray(values), dtype=torch.float32 if values.dtype.kind == "f" else torch.int64)


def _floor_divide(x: Tensor, divisor: Tensor | int) -> Tensor:
    return torch.div(x, divisor, rounding_mode="floor")


def _multiply(x: Tensor, multiplier: ops.Multiplier, channel_shape: tuple[int, ...]) -> Tensor:
    exponent = multiplier.exponent
    if exponent is not None:
        return x * 2**exponent if exponent >= 0 else _floor_divide(x + 2 ** (-exponent - 1), 2**-exponent)
    if multiplier.rounding == ops.Rounding.FLOAT32:
        product = x.float() * _tensor(multiplier.factors).reshape(channel_shape)
        return (product + multiplier.offset).round().long() - multiplier.offset
    fraction = torch.tensor(multiplier.fractions).reshape(channel_shape)
    shift = torch.tensor(multiplier.shifts).reshape(channel_shape)
    if multiplier.rounding == ops.Rounding.ONCE:
        return _floor_divide(x * fraction + 2 ** (30 - shift), 2 ** (31 - shift))
    if multiplier.rounding == ops.Rounding.ONCE_IN_64_BITS:
        return _floor_divide(x * (fraction // 2**16) + 2 ** (14 - shift), 2 ** (15 - shift)).to(torch.int32).long()
    wrapped = (x * 2 ** shift.clamp(min=0)).to(torch.int32).long()
    high_half = _floor_divide(wrapped * fraction + 2**30, 2**31)
    divisor = 2 ** (-shift).clamp(min=0)
    return high_half.sign() * _floor_divide(high_half.abs() + divisor // 2, divisor)


def _rescale(op: ops.Rescale, x: Tensor, channel_shape: tuple[int, ...] = ()) -> Tensor:
    y = _multiply((x - op.input_zero) * 2**op.left_shift, op.multiplier, channel_shape) + op.output_zero
    y = y.clamp(*op.clamp) if op.clamp else y
    return y.abs() if op.absolute else y


def _pad(x: Tensor, widths: ops.Widths, value: int = 0) -> Tensor:
    """`widths` are for the last axes. torch lists them from the last one backward."""
    return functional.pad(x, [side for width in reversed(widths) for side in width], value=value)


def _weighted(op: ops.Conv | ops.Linear, x: Tensor) -> Tensor:
    centred = (x - op.input_zero).double()
    weight = _tensor(op.weight).double()
    if isinstance(op, ops.Linear):
        sums = functional.linear(centred, weight)
    else:
        convolve = functional.conv1d if len(op.kernel) == 1 else functional.conv2d
        sums = convolve(_pad(centred, op.padding), weight, None, op.stride, 0, op.dilation, op.groups)
    accumulators = sums.round().long() + _tensor(op.by_channel(op.offsets))
    if op.rescale is None:
        return accumulators
    return _rescale(op.rescale, accumulators, op.by_channel(op.rescale.multiplier.fractions).shape)


def _elementwise(op: ops.Elementwise, *operands: Tensor) -> Tensor:
    centred = [x - zero for x, zero in zip(operands, op.zeros_for(len(operands)))]
    y = functools.reduce(_COMBINE[op.kind], centred)
    return y.clamp(*op.clamp) if op.clamp else y


def _windows(op: ops.Pool, x: Tensor, padding_value: int) -> Tensor:
    """With a last axis that holds each window's values."""
    x = _pad(x, op.widths, padding_value)
    for axis, (taps, step, gap) in enumerate(zip(*op.sizes), start=2):
        x = x.unfold(axis, gap * (taps - 1) + 1, step)[..., ::gap]
    return x.flatten(-len(op.window))


def _pool(op: ops.Pool, x: Tensor) -> Tensor:
    if op.kind == "max":
        return _windows(op, x, -(2**31)).amax(-1)
    sums = _windows(op, x, 0).sum(-1)
    counts = _windows(op, torch.ones_like(x[:1, :1]), 0).sum(-1)
    half = counts // 2 if op.rounding else 0
    return sums.sign() * _floor_divide(sums.abs() + half, counts)


def _quantize(op: ops.Quantize, x: Tensor) -> Tensor:
    """The quotient of two float32, taken in float64 and rounded to float32, is float32's own."""
    steps = (x.double() / op.scale).float().double().clamp(-op.reach, op.reach)
    nearest = steps.round() if op.ties_to_even else steps.sign() * (steps.abs() + 0.5).floor()
    rounded = nearest.long()
    limits = np.iinfo(op.dtype)
    return (rounded + op.zero_point).clamp(limits.min, limits.max)


def _float_average(op: ops.FloatAverage, x: Tensor) -> Tensor:
    """Its quotients are taken in float64, since torch may multiply by a reciprocal in float32."""
    real = (x - op.input_zero).float() * op.input_scale
    total = functools.reduce(torch.add, _windows(op.geometry, real, 0).unbind(-1))
    average = (total.double() / _tensor(op.counts(ops.Value(tuple(x.shape[1:]))))).float()
    unsigned = (average.double() / op.output_scale).float() + (op.output_zero + ops.UNSIGNED_OFFSET)
    return unsigned.clamp(0, 255).round().long() - ops.UNSIGNED_OFFSET


def _by_interpreter(op: ops.Op, *operands: Tensor) -> Tensor:
    return _tensor(interpreter.evaluate(op, *(x.numpy() for x in operands)))


_RULES: dict[type[ops.Op], Callable[..., Tensor]] = {
    ops.Conv: _weighted,
    ops.Linear: _weighted,
    ops.Rescale: _rescale,
    ops.Elementwise: _elementwise,
    ops.Clamp: lambda op, x: x.clamp(op.low, op.high),
    ops.Table: lambda op, x: _tensor(op.values)[x - op.first],
    ops.Thresholds: lambda op, x: LOWEST + torch.bucketize(x.contiguous(), _tensor(op.thresholds), right=True),
    ops.Quantize: _quantize,
    ops.Constant: lambda op, x: _tensor(op.values).expand(len(x), *op.values.shape),
    ops.Pool: _pool,
    ops.Reduce: lambda op, x: (x - op.input_zero).sum([axis + 1 for axis in op.axes], keepdim=True),
    ops.Bilinear: _by_interpreter,
    ops.Softmax: _by_interpreter,
    ops.FloatSum: _by_interpreter,
    ops.FloatAverage: _float_average,
    ops.FloatSoftmax: _by_interpreter,
    ops.Dequantize: lambda op, x: (x - op.zero_point).float() * _tensor(op.scales),
    ops.Reshape: lambda op, x: x.reshape(len(x), *op.shape),
    ops.Transpose: lambda op, x: x.permute(0, *(axis + 1 for axis in op.order)),
    ops.Take: lambda op, x: x.index_select(op.axis + 1, torch.tensor(op.indices)),
    ops.Concat: lambda op, *parts: torch.cat(parts, op.axis + 1),
    ops.Pad: lambda op, x: _pad(x, op.widths, op.value),
}


class TorchBackend(Backend):
    def __init__(self, graph: Graph, threads: int) -> None:
        graph.require_supported("engine 'torch'", _RULES)
        self._graph = graph
        self._threads = threads

    def __call__(self, batch: Sequence[Array]) -> Arrays:
        with torch_threads(self._threads), torch.no_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
            tensors = {name: _tensor(x) for name, x in zip(self._graph.inputs, batch)}
            for node in self._graph.nodes:
                tensors[node.name] = _RULES[type(node.op)](node.op, *(tensors[name] for name in node.inputs))
        return [tensors[output.tensor].numpy() * 2.0**output.exponent for output in self._graph.outputs]
