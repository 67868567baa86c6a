"""The two convolution layers that every fused form derives from."""

from typing import Any

from torch import nn

from bittrue.layers.constraints import Limits, named
from bittrue.layers.weighted import QuantizationAwareModule


def pool_module(kind: str, size: Any, stride: Any, dilation: Any, axes: int) -> nn.Module:
    if kind == "Max":
        return (nn.MaxPool1d if axes == 1 else nn.MaxPool2d)(size, stride, dilation=dilation)
    average = (nn.AvgPool1d if axes == 1 else nn.AvgPool2d)(size, stride)
    average.dilation = dilation  # torch's has none, but a network description can ask for it
    return average


def _pool(limits: Limits, kind: str | None, size: Any, stride: Any, dilation: Any, axes: int) -> nn.Module | None:
    if kind is None:
        return None
    stride = size if stride is None else stride
    limits.pooling(kind, size, stride, dilation, axes)
    return pool_module(kind, size, stride, dilation, axes)


def _batchnorm(kind: str | None, channels: int, eps: float, momentum: float, axes: int) -> nn.Module | None:
    module = nn.BatchNorm1d if axes == 1 else nn.BatchNorm2d
    return module(channels, eps, momentum, affine=kind == "Affine") if kind else None


class Conv2d(QuantizationAwareModule):
    """Optional pooling ('Max' or 'Avg'), a 2D convolution, and an optional activation ('ReLU' or 'Abs')."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        op: str = "Conv2d",
        pooling: str | None = None,
        pool_size: Any = 2,
        pool_stride: Any = 2,
        pool_dilation: Any = 1,
        stride: int = 1,
        padding: int = 0,
        dilation: int = 1,
        bias: bool = True,
        activation: str | None = None,
        wide: bool = False,
        batchnorm: str | None = None,
        weight_bits: int | None = None,
        bias_bits: int | None = None,
        quantize_activation: bool = False,
        groups: int = 1,
        eps: float = 1e-05,
        momentum: float = 0.05,
    ) -> None:
        limits = Limits(self)
        pooling = named(pooling)
        batchnorm = named(batchnorm)
        limits.one_of("op", op, ("Conv2d", "ConvTranspose2d") if limits.chip.transposed else ("Conv2d",))
        pool = _pool(limits, pooling, pool_size, pool_stride, pool_dilation, 2)
        if op == "ConvTranspose2d":
            limits.one_of("stride", stride, (2,))
            limits.one_of("dilation", dilation, (1,))
        else:
            remedy = "Use FusedMaxPoolConv2d(..., pool_size=1, pool_stride=2) to downsample."
            limits.square("stride", stride, (1,) if pooling else limits.chip.constructor_strides, 2, remedy)
            limits.square("dilation", dilation, (1,), 2)
        limits.square("padding", padding, limits.chip.conv2d_paddings, 2)
        limits.batchnorm(batchnorm, bias)
        conv: nn.Module | None = None
        if kernel_size is not None:
            limits.square("kernel_size", kernel_size, limits.chip.conv2d_kernels, 2, "Two 3x3 layers see 5x5.")
            limits.groups(groups, in_channels, out_channels)
            limits.weights(in_channels * out_channels // groups)
            shape = (in_channels, out_channels, kernel_size, stride, padding)
            if op == "ConvTranspose2d":
                conv = nn.ConvTranspose2d(*shape, output_padding=1, groups=groups, bias=bias)
            else:
                conv = nn.Conv2d(*shape, dilation, groups, bias)
        bn = _batchnorm(batchnorm, out_channels, eps, momentum, 2)
        super().__init__(pooling, activation, wide, weight_bits, bias_bits, quantize_activation, pool, conv, bn)


class Conv1d(QuantizationAwareModule):
    """Optional pooling ('Max' or 'Avg'), a 1D convolution, and an optional activation ('ReLU' or 'Abs')."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        pooling: str | None = None,
        pool_size: int = 2,
        pool_stride: int | None = 2,
        pool_dilation: int = 1,
        stride: int = 1,
        padding: int = 0,
        dilation: int = 1,
        bias: bool = True,
        activation: str | None = None,
        wide: bool = False,
        batchnorm: str | None = None,
        weight_bits: int | None = None,
        bias_bits: int | None = None,
        quantize_activation: bool = False,
        groups: int = 1,
        eps: float = 1e-05,
        momentum: float = 0.05,
    ) -> None:
        limits = Limits(self)
        pooling = named(pooling)
        batchnorm = named(batchnorm)
        chip = limits.chip
        pool = _pool(limits, pooling, pool_size, pool_stride, pool_dilation, 1)
        limits.sizes("stride", stride, (1 if pooling else chip.conv1d_stride,), 1, "Pool to downsample.")
        limits.batchnorm(batchnorm, bias)
        conv = None
        if kernel_size is not None:
            (kernel,) = limits.sizes("kernel_size", kernel_size, chip.conv1d_kernels, 1)
            (pad,) = limits.sizes("padding", padding, chip.conv1d_paddings, 1)
            fits = dilation >= 1 and chip.dilates(kernel, dilation, pad)
            limits.require(fits, "dilation", dilation, "a span of up to 9, unless kernel_size <= 3 and padding is 0")
            most = chip.padded_conv1d_channels or in_channels
            limits.require(not pad or in_channels <= most, "padding", padding, f"padding 0 past {most} in_channels")
            limits.groups(groups, in_channels, out_channels)
            limits.weights(in_channels * out_channels // groups)
            conv = nn.Conv1d(in_channels, out_channels, kernel, stride, pad, dilation, groups, bias)
        bn = _batchnorm(batchnorm, out_channels, eps, momentum, 1)
        super().__init__(pooling, activation, wide, weight_bits, bias_bits, quantize_activation, pool, conv, bn)
