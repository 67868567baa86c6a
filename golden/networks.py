"""Small seeded networks that between them have every layer kind, bit width and device. make.py records them."""

import ai8x
import torch
from torch import nn


def _bits(width):
    return {"weight_bits": width, "bias_bits": width, "quantize_activation": True}


class Planar(nn.Module):
    """MAX78000, 3x12x12: both poolings, a transposed convolution, every element-wise layer, a wide linear one."""

    def __init__(self):
        super().__init__()
        self.first = ai8x.FusedConv2dReLU(3, 8, 3, padding=1, **_bits(8))
        self.down = ai8x.FusedMaxPoolConv2dAbs(8, 8, 3, padding=1, **_bits(4))
        self.up = ai8x.ConvTranspose2d(8, 8, 3, stride=2, padding=1, **_bits(2))
        self.add, self.sub, self.xor, self.either = ai8x.Add(), ai8x.Sub(), ai8x.BitwiseXor(), ai8x.BitwiseOr()
        self.mix = ai8x.FusedAvgPoolConv2d(16, 4, 1, pool_size=3, pool_stride=3, **_bits(1))
        self.pool = ai8x.MaxPool2d(2)
        self.fc = ai8x.Linear(16, 5, bias=True, wide=True, **_bits(8))

    def forward(self, x):
        a = self.first(x)
        b = self.up(self.down(a))
        joined = torch.cat((self.xor(self.add(a, b, b), a), self.either(self.sub(b, a), a)), 1)
        return self.fc(self.pool(self.mix(joined)).flatten(1))


def linear():
    """MAX78000, 4x40: one-dimensional and linear layers."""
    return nn.Sequential(
        ai8x.Conv1d(4, 8, 9, padding=2, **_bits(8)),
        ai8x.FusedAvgPoolConv1dAbs(8, 8, 3, dilation=2, **_bits(2)),
        ai8x.FusedMaxPoolConv1dReLU(8, 6, 2, **_bits(4)),
        ai8x.AvgPool1d(2),
        nn.Flatten(),
        ai8x.FusedLinearReLU(18, 12, bias=True, **_bits(4)),
        ai8x.Linear(12, 8, **_bits(1)),
    )


def depthwise():
    """MAX78002 with rounded averages, 4x12x12: depthwise layers, dilated pooling, binary weights, a wide map."""
    return nn.Sequential(
        ai8x.DepthwiseConv2d(4, 4, 3, padding=1, **_bits(8)),
        ai8x.FusedAvgPoolConv2d(4, 8, 1, **_bits(1)),
        ai8x.FusedDepthwiseConvTranspose2dReLU(8, 8, 3, stride=2, padding=1, **_bits(4)),
        ai8x.FusedMaxPoolConv2d(8, 3, 3, pool_dilation=2, wide=True, **_bits(2)),
    )


def software():
    """AI84, 2x8x8: linear layers in software."""
    return nn.Sequential(
        ai8x.FusedAvgPoolConv2dReLU(2, 4, 3, padding=1, **_bits(8)),
        nn.Flatten(),
        ai8x.FusedSoftwareLinearReLU(64, 8, bias=True),
        ai8x.SoftwareLinear(8, 4, bias=True),
    )
