"""What each operation computes, on torch's operators and on the device of its operands. There are no gradients here.

Tensors are int64, or float32 where the graph has floats. Sums of products are taken in a float type that holds them
exactly. The softmaxes and bilinear resizing are irregular, and are left to the interpreter.
"""

import functools
import weakref
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bittrue.files.values import LOWEST, Array
from bittrue.graph import floating_point, interpreter, ops
from bittrue.layers.arithmetic import kernels

_BFLOAT16_EXACT = 256  # torch's settings can have a CPU round the factors of a float32 product to bfloat16

_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "max": torch.maximum,
    "min": torch.minimum,
    "xor": torch.bitwise_xor,
    "or": torch.bitwise_or,
}


_kept: weakref.WeakKeyDictionary[ops.Op, dict[tuple[str, torch.device], Tensor]] = weakref.WeakKeyDictionary()


def as_tensor(values: Array | tuple[int, ...], device: torch.device) -> Tensor:
    array = np.asarray(values)
    return torch.from_numpy(np.array(array, np.float32 if array.dtype.kind == "f" else np.int64, order="C")).to(device)


def kept(op: ops.Op, purpose: str, device: torch.device, make: Callable[[], Array]) -> Tensor:
    """An array that follows from the operation alone, as a tensor that lasts as long as the operation does.

    An unrolled LSTM reads the same weights and large tables at every step, and a search runs one graph many times.
    """
    tensors = _kept.setdefault(op, {})
    if (purpose, device) not in tensors:
        with torch.inference_mode(False):  # or no later pass could save it for its gradient
            tensors[purpose, device] = as_tensor(make(), device)
    return tensors[purpose, device]


def _floor_divide(x: Tensor, divisor: Tensor | int) -> Tensor:
    return torch.div(x, divisor, rounding_mode="floor")


def _multiply(x: Tensor, multiplier: ops.Multiplier, channel_shape: tuple[int, ...]) -> Tensor:
    exponent = multiplier.exponent
    if exponent is not None:
        return x * 2**exponent if exponent >= 0 else (x + 2 ** (-exponent - 1)).bitwise_right_shift_(-exponent)
    if multiplier.rounding == ops.Rounding.FLOAT32:
        product = x.float() * as_tensor(multiplier.factors, x.device).reshape(channel_shape)
        return (product + multiplier.offset).round().long() - multiplier.offset
    fraction = as_tensor(multiplier.fractions, x.device).reshape(channel_shape)
    shift = as_tensor(multiplier.shifts, x.device).reshape(channel_shape)
    one = torch.ones_like(shift)
    if multiplier.rounding == ops.Rounding.ONCE:
        return (x * fraction + (one << (30 - shift))) >> (31 - shift)
    if multiplier.rounding == ops.Rounding.ONCE_IN_64_BITS:
        return ((x * (fraction >> 16) + (one << (14 - shift))) >> (15 - shift)).to(torch.int32).long()
    wrapped = (x << shift.clamp(min=0)).to(torch.int32).long()
    high_half = (wrapped * fraction + 2**30) >> 31
    right_shift = (-shift).clamp(min=0)
    return high_half.sign() * ((high_half.abs() + ((one << right_shift) >> 1)) >> right_shift)


def _rescale(op: ops.Rescale, x: Tensor, channel_shape: tuple[int, ...] = ()) -> Tensor:
    if op.input_zero or op.left_shift:
        x = (x - op.input_zero) * 2**op.left_shift
    y = _multiply(x, op.multiplier, channel_shape)
    y = y.add_(op.output_zero) if op.output_zero else y
    y = y.clamp_(*op.clamp) if op.clamp else y
    return y.abs_() if op.absolute else y


def pad(x: Tensor, widths: ops.Widths, value: float = 0) -> Tensor:
    """`widths` are for the last axes. torch lists them from the last one backward."""
    sides = [side for width in reversed(widths) for side in width]
    return functional.pad(x, sides, value=value) if any(sides) else x


def _convolve(op: ops.Conv, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """oneDNN writes past a buffer in the backward pass of a strided 1x1 convolution whose channels lie last in memory.

    So the stride is taken first, and the image is laid out plainly, as in simulate mode.
    """
    stride = op.stride
    padding = [before for before, _ in op.padding]
    if max(op.kernel) == 1 or any(before != after for before, after in op.padding):
        x = pad(x, op.padding)
        padding = [0] * len(stride)
    if max(op.kernel) == 1 and max(stride) > 1:
        x = x[:, :, :: stride[0]] if len(stride) == 1 else x[:, :, :: stride[0], :: stride[1]]
        stride = (1,) * len(stride)
    channels_first = x.flatten().view(x.shape)  # unlike `contiguous`, this also settles the strides of axes of size 1
    convolve = functional.conv1d if len(op.kernel) == 1 else functional.conv2d
    return convolve(channels_first, weight, bias, stride, padding, op.dilation, op.groups)


def sums_of_products(op: ops.Weighted, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """In the float type of the operands. `weight` has the layout of the operation's own."""
    centred = x - op.input_zero if op.input_zero else x
    if isinstance(op, ops.ConvTranspose):
        inputs_first = weight.unflatten(0, (op.groups, -1)).transpose(1, 2).flatten(0, 1)
        return functional.conv_transpose2d(centred, inputs_first, bias, 2, op.padding, 1, op.groups)
    if isinstance(op, ops.Conv):
        return _convolve(op, centred, weight, bias)
    return functional.linear(centred, weight, bias)


def sums_are_exact_in_float32(op: ops.Weighted, operand: ops.Value, device: torch.device) -> bool:
    """Never on a GPU, where TF32 and some of cuDNN's algorithms round."""
    magnitude = max(operand.high - op.input_zero, op.input_zero - operand.low)
    if device.type != "cpu" or magnitude > _BFLOAT16_EXACT:
        return False
    largest_row = kept(op, "largest row", device, lambda: np.subtract(*op.signed_weight_sums()).max())
    return int(largest_row) * magnitude <= ops.FLOAT32_EXACT


def from_sums(op: ops.Weighted, sums: Tensor) -> Tensor:
    """The operation's result. `sums` are whole numbers, as floats."""
    accumulators = sums.long().add_(kept(op, "offsets", sums.device, lambda: op.by_channel(op.offsets)))
    if op.rescale is None:
        return accumulators
    return _rescale(op.rescale, accumulators, op.by_channel(op.rescale.multiplier.fractions).shape)


def float_weight(op: ops.Weighted, device: torch.device) -> Tensor:
    return kept(op, "weight", device, lambda: op.weight.astype(np.float32))


def _weighted(op: ops.Weighted, x: Tensor) -> Tensor:
    """cuDNN may transform the sums. In float64 that errs by far less than the half that is rounded away."""
    return from_sums(op, sums_of_products(op, x.double(), float_weight(op, x.device).double()).round())


def combine(op: ops.Elementwise, *operands: Tensor) -> Tensor:
    """Ahead of the clamp."""
    centred = [x - zero if zero else x for x, zero in zip(operands, op.zeros_for(len(operands)))]
    return functools.reduce(_COMBINE[op.kind], centred)


def _elementwise(op: ops.Elementwise, *operands: Tensor) -> Tensor:
    y = combine(op, *operands)
    return y.clamp(*op.clamp) if op.clamp else y


def _thresholds(op: ops.Thresholds, x: Tensor) -> Tensor:
    return LOWEST + torch.bucketize(x.contiguous(), as_tensor(op.thresholds, x.device), right=True)


def _windows(op: ops.Pool, x: Tensor, padding_value: int) -> Tensor:
    """With a last axis that holds each window's values."""
    x = pad(x, op.widths, padding_value)
    for axis, (taps, step, gap) in enumerate(zip(*op.sizes), start=2):
        x = x.unfold(axis, gap * (taps - 1) + 1, step)[..., ::gap]
    return x.flatten(-len(op.window))


def _over_windows(op: ops.Pool, x: Tensor, combine: Callable[[Tensor, Tensor], Tensor], neutral: int) -> Tensor:
    x = pad(x, op.widths, neutral)
    for axis in range(-len(op.window), 0):
        x = functools.reduce(combine, kernels.taps(op, x, axis))
    return x


def _pool(op: ops.Pool, x: Tensor) -> Tensor:
    if op.kind == "max":
        return _over_windows(op, x, torch.maximum, -(2**31))
    sums = _over_windows(op, x, torch.add, 0)
    counts = as_tensor(op.counts(ops.Value(tuple(x.shape[1:]))), x.device)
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
    counts = as_tensor(op.counts(ops.Value(tuple(x.shape[1:]))), x.device)
    average = (total.double() / counts).float()
    unsigned = (average.double() / op.output_scale).float() + (op.output_zero + ops.UNSIGNED_OFFSET)
    return unsigned.clamp(0, 255).round().long() - ops.UNSIGNED_OFFSET


def _float_sum(op: ops.FloatSum, first: Tensor, second: Tensor) -> Tensor:
    """torch has no fused multiply-add, so the results are looked up."""
    every_sum = as_tensor(floating_point.every_sum(op), first.device)
    return every_sum[first + ops.UNSIGNED_OFFSET, second + ops.UNSIGNED_OFFSET]


def _by_interpreter(op: ops.Op, x: Tensor) -> Tensor:
    return as_tensor(interpreter.evaluate(op, x.cpu().numpy()), x.device)


RULES: dict[type[ops.Op], Callable[..., Tensor]] = {
    ops.Conv: _weighted,
    ops.ConvTranspose: _weighted,
    ops.Linear: _weighted,
    ops.Rescale: _rescale,
    ops.Elementwise: _elementwise,
    ops.Clamp: lambda op, x: x.clamp(op.low, op.high),
    ops.Table: lambda op, x: kept(op, "values", x.device, lambda: op.values)[x - op.first],
    ops.Thresholds: _thresholds,
    ops.Quantize: _quantize,
    ops.Constant: lambda op, x: as_tensor(op.values, x.device).expand(len(x), *op.values.shape),
    ops.Pool: _pool,
    ops.Reduce: lambda op, x: (x - op.input_zero).sum([axis + 1 for axis in op.axes], keepdim=True),
    ops.Bilinear: _by_interpreter,
    ops.Softmax: _by_interpreter,
    ops.FloatSum: _float_sum,
    ops.FloatAverage: _float_average,
    ops.FloatSoftmax: _by_interpreter,
    ops.Dequantize: lambda op, x: (x - op.zero_point).float() * as_tensor(op.scales, x.device),
    ops.Reshape: lambda op, x: x.reshape(len(x), *op.shape),
    ops.Transpose: lambda op, x: x.permute(0, *(axis + 1 for axis in op.order)),
    ops.Take: lambda op, x: x.index_select(op.axis + 1, as_tensor(op.indices, x.device)),
    ops.Concat: lambda op, *parts: torch.cat(parts, op.axis + 1),
    ops.Pad: lambda op, x: pad(x, op.widths, op.value),
}
