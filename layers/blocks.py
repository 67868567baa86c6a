"""Blocks of chip layers. The names of their children are checkpoint keys."""

from typing import Any

import torch
from torch import Tensor, nn

from bittrue.layers import fused
from bittrue.layers.conv import Conv2d
from bittrue.layers.elementary import Empty
from bittrue.layers.eltwise import Add


class Fire(nn.Module):
    """SqueezeNet's block: a 1x1 squeeze, then 1x1 and 3x3 expansions side by side."""

    def __init__(
        self,
        in_planes: int,
        squeeze_planes: int,
        expand1x1_planes: int,
        expand3x3_planes: int,
        bias: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        kwargs["bias"] = bias
        self.squeeze_layer = fused.FusedConv2dReLU(in_planes, squeeze_planes, 1, **kwargs)
        self.expand1x1_layer = fused.FusedConv2dReLU(squeeze_planes, expand1x1_planes, 1, **kwargs)
        self.expand3x3_layer = fused.FusedConv2dReLU(squeeze_planes, expand3x3_planes, 3, padding=1, **kwargs)

    def forward(self, x: Tensor) -> Tensor:
        squeezed = self.squeeze_layer(x)
        return torch.cat((self.expand1x1_layer(squeezed), self.expand3x3_layer(squeezed)), dim=1)


class _Bottleneck(nn.Module):
    """An optional 1x1 expansion, further layers, and a shortcut where the shape allows one."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        expansion_factor: float,
        stride: int = 1,
        bias: bool = False,
        depthwise_bias: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        self.stride = stride
        hidden = round(in_channels * expansion_factor)
        expands = hidden != in_channels
        self.conv1 = fused.FusedConv2dBNReLU(in_channels, hidden, 1, bias=bias, **kwargs) if expands else Empty()
        spatial = {"padding": 1, "bias": depthwise_bias, "batchnorm": "Affine" if depthwise_bias else None}
        if stride > 1:
            spatial.update(pooling="Max", pool_size=stride, pool_stride=stride)
        self._add_layers(hidden, out_channels, {**spatial, **kwargs}, {"bias": bias, **kwargs})
        self.resid = Add() if stride == 1 and in_channels == out_channels else None

    def _add_layers(self, hidden: int, outputs: int, spatial: dict[str, Any], pointwise: dict[str, Any]) -> None:
        raise NotImplementedError

    def _join(self, y: Tensor, x: Tensor) -> Tensor:
        return y if self.resid is None else self.resid(y, x)


class ResidualBottleneck(_Bottleneck):
    """MobileNetV2's block: expand, filter each channel, project."""

    def _add_layers(self, hidden: int, outputs: int, spatial: dict[str, Any], pointwise: dict[str, Any]) -> None:
        self.conv2 = fused.FusedDepthwiseConv2dReLU(hidden, hidden, 3, **spatial)
        self.conv3 = fused.FusedConv2dBN(hidden, outputs, 1, **pointwise)

    def forward(self, x: Tensor) -> Tensor:
        return self._join(self.conv3(self.conv2(self.conv1(x))), x)


class ConvResidualBottleneck(_Bottleneck):
    """The same with one full 3x3 convolution in place of the last two layers."""

    def _add_layers(self, hidden: int, outputs: int, spatial: dict[str, Any], pointwise: dict[str, Any]) -> None:
        self.conv2 = Conv2d(hidden, outputs, 3, **spatial)

    def forward(self, x: Tensor) -> Tensor:
        return self._join(self.conv2(self.conv1(x)), x)


class MBConvBlock(nn.Module):
    """EfficientNet's block. With `se_ratio` it has a sigmoid gate, which trains but which no chip runs."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 3,
        stride: int = 1,
        bias: bool = False,
        se_ratio: float | None = None,
        expand_ratio: int = 1,
        fused: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        hidden = in_channels * expand_ratio
        self.expands = expand_ratio != 1
        self.fused = fused
        self.has_se = bool(se_ratio)

        def normalized(inputs: int, outputs: int, kernel: int, **more: Any) -> Conv2d:
            norm: dict[str, Any] = {"batchnorm": "Affine", "eps": 1e-3, "momentum": 0.01}
            return Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=bias, **more, **{**norm, **kwargs})

        if self.expands:
            self.expand_conv = normalized(in_channels, hidden, kernel_size if fused else 1, activation="ReLU")
        if not fused:
            self.depthwise_conv = normalized(
                hidden, hidden, kernel_size, activation="ReLU", groups=hidden, stride=stride
            )
        if se_ratio:
            squeezed = max(1, int(in_channels * se_ratio))
            self.se_reduce = Conv2d(hidden, squeezed, 1, bias=bias, activation="ReLU", **kwargs)
            self.se_expand = Conv2d(squeezed, hidden, 1, bias=bias, **kwargs)
        self.project_conv = normalized(hidden, out_channels, 1)
        self.resid = Add()
        self.keeps_shape = stride == 1 and in_channels == out_channels

    def forward(self, inputs: Tensor) -> Tensor:
        x = self.expand_conv(inputs) if self.expands else inputs
        if not self.fused:
            x = self.depthwise_conv(x)
        if self.has_se:
            x = x * self.se_expand(self.se_reduce(x.mean((2, 3), keepdim=True))).sigmoid()
        x = self.project_conv(x)
        return self.resid(x, inputs) if self.keeps_shape else x
