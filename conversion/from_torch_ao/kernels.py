"""The float form of each kernel in `torch.ops.quantized`, which are what a converted model calls.

A form takes the kernel's own arguments, with float tensors in the place of quantized activations. It returns the result
ahead of its rounding, with the scale and the zero point of that rounding.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from bittrue.conversion.from_torch.annotations import attach_scales
from bittrue.conversion.from_torch_ao.quantizer import Quantizer


class Unrounded(NamedTuple):
    values: Tensor
    scale: Any  # None if the kernel has no such argument, so that its operand's scale decides
    zero_point: Any


def _unpacked(packed: Any, output_axis: int = 0, groups: int = 1) -> tuple[Tensor, Tensor | None]:
    """The real weight, with its scales attached, and the bias."""
    stored, bias = packed.unpack()
    weight = stored.dequantize()
    scales = Quantizer.of_tensor(stored).output_channel_scales(weight.shape[output_axis] * groups, output_axis)
    if scales is not None:
        attach_scales(weight, scales)
    return weight, bias


def _as_1d(weight: Tensor) -> Tensor:
    """A packed 1D convolution is a 2D one of one row."""
    squeezed = weight.squeeze(2)
    vars(squeezed).update(vars(weight))
    return squeezed


def _linear(x: Tensor, packed: Any, scale: Any, zero_point: Any) -> Unrounded:
    return Unrounded(functional.linear(x, *_unpacked(packed)), scale, zero_point)


def _convolution(x: Tensor, packed: Any, scale: Any, zero_point: Any) -> Unrounded:
    axes = x.ndim - 2
    weight, bias = _unpacked(packed)
    settings = (packed.stride(), packed.padding(), packed.dilation())
    stride, padding, dilation = (tuple(per_axis[-axes:]) for per_axis in settings)
    convolve = functional.conv1d if axes == 1 else functional.conv2d
    weight = _as_1d(weight) if axes == 1 else weight
    return Unrounded(convolve(x, weight, bias, stride, padding, dilation, packed.groups()), scale, zero_point)


def _transposed_convolution(x: Tensor, packed: Any, scale: Any, zero_point: Any) -> Unrounded:
    axes = x.ndim - 2
    groups = packed.groups()
    weight, bias = _unpacked(packed, output_axis=1, groups=groups)
    settings = (packed.stride(), packed.padding(), packed.output_padding(), packed.dilation())
    stride, padding, output_padding, dilation = (tuple(per_axis[-axes:]) for per_axis in settings)
    convolve = functional.conv_transpose1d if axes == 1 else functional.conv_transpose2d
    weight = _as_1d(weight) if axes == 1 else weight
    return Unrounded(convolve(x, weight, bias, stride, padding, output_padding, groups, dilation), scale, zero_point)


def _convolution_and_sum(x: Tensor, other: Tensor, packed: Any, scale: Any, zero_point: Any) -> Unrounded:
    return Unrounded(_convolution(x, packed, scale, zero_point).values + other, scale, zero_point)


def _linear_and_leaky_relu(x: Tensor, packed: Any, scale: Any, zero_point: Any, slope: float) -> Unrounded:
    return Unrounded(functional.leaky_relu(_linear(x, packed, scale, zero_point).values, slope), scale, zero_point)


def _binary(function: Callable[..., Tensor], a: Any, b: Any, scale: Any = None, zero_point: Any = None) -> Unrounded:
    """With a number as one operand, it is a sum or a product, in which the order does not count."""
    return Unrounded(function(a, b) if isinstance(a, Tensor) else function(b, a), scale, zero_point)


def _concatenation(parts: Sequence[Tensor], dim: int, scale: Any, zero_point: Any) -> Unrounded:
    return Unrounded(torch.cat(list(parts), dim), scale, zero_point)


def _batch_norm(
    x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float, scale: Any, zero_point: Any
) -> Unrounded:
    return Unrounded(functional.batch_norm(x, mean, variance, weight, bias, eps=eps), scale, zero_point)


def _layer_norm(
    x: Tensor, shape: list[int], weight: Tensor, bias: Tensor, eps: float, output_scale: Any, output_zero_point: Any
) -> Unrounded:
    return Unrounded(functional.layer_norm(x, shape, weight, bias, eps), output_scale, output_zero_point)


def _group_norm(x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float, scale: Any, zero: Any) -> Unrounded:
    return Unrounded(functional.group_norm(x, groups, weight, bias, eps), scale, zero)


def _instance_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float, scale: Any, zero_point: Any) -> Unrounded:
    return Unrounded(functional.instance_norm(x, weight=weight, bias=bias, eps=eps), scale, zero_point)


def _activation(function: Callable[..., Tensor], x: Tensor, scale: Any, zero_point: Any, *options: Any) -> Unrounded:
    return Unrounded(function(x, *options), scale, zero_point)


def _leaky_relu(x: Tensor, slope: float, _inplace: bool, scale: Any, zero_point: Any) -> Unrounded:
    return Unrounded(functional.leaky_relu(x, slope), scale, zero_point)


def _prelu(x: Tensor, slopes: Tensor, scale: Any, zero_point: Any) -> Unrounded:
    return Unrounded(functional.prelu(x, slopes.dequantize()), scale, zero_point)


def _softmax(x: Tensor, dim: int, scale: Any, zero_point: Any) -> Unrounded:
    return Unrounded(x.softmax(dim), scale, zero_point)


def _then(function: Callable[[Tensor], Tensor], form: Callable[..., Unrounded]) -> Callable[..., Unrounded]:
    def fused(*args: Any, **kwargs: Any) -> Unrounded:
        result = form(*args, **kwargs)
        return result._replace(values=function(result.values))

    return fused


_MAY_HAVE_RELU: dict[str, Callable[..., Unrounded]] = {
    "linear": _linear,
    "conv1d": _convolution,
    "conv2d": _convolution,
    "conv2d_add": _convolution_and_sum,
    "add": partial(_binary, torch.add),
    "mul": partial(_binary, torch.mul),
    "add_scalar": partial(_binary, torch.add),
    "mul_scalar": partial(_binary, torch.mul),
    "cat": _concatenation,
    "batch_norm1d": _batch_norm,
    "batch_norm2d": _batch_norm,
}
FLOAT_FORMS: dict[str, Callable[..., Unrounded]] = {
    **_MAY_HAVE_RELU,
    **{f"{name}_relu": _then(torch.relu, form) for name, form in _MAY_HAVE_RELU.items()},
    "conv_transpose1d": _transposed_convolution,
    "conv_transpose2d": _transposed_convolution,
    "linear_leaky_relu": _linear_and_leaky_relu,
    "linear_tanh": _then(torch.tanh, _linear),
    "matmul": partial(_binary, torch.matmul),
    "layer_norm": _layer_norm,
    "group_norm": _group_norm,
    "instance_norm": _instance_norm,
    "hardswish": partial(_activation, functional.hardswish),
    "sigmoid": partial(_activation, torch.sigmoid),
    "elu": partial(_activation, functional.elu),
    "celu": partial(_activation, functional.celu),
    "relu6": lambda x, inplace=False: Unrounded(functional.relu6(x), None, None),
    "leaky_relu": _leaky_relu,
    "prelu": _prelu,
    "softmax": _softmax,
}
