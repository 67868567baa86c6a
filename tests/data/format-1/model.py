"""Digit classifier: 1x8x8 in, one 32-bit score per class out."""

import ai8x
from torch import nn


class Digits(nn.Module):
    def __init__(self, num_classes, **quant):
        super().__init__()
        self.conv1 = ai8x.FusedConv2dBNReLU(1, 16, 3, padding=1, **quant)
        self.conv2 = ai8x.FusedConv2dBNReLU(16, 16, 3, padding=1, **quant)
        self.add = ai8x.Add()
        self.conv3 = ai8x.FusedMaxPoolConv2dBNReLU(16, 32, 3, padding=1, **quant)
        self.conv4 = ai8x.FusedAvgPoolConv2dBNReLU(32, 32, 3, padding=1, **quant)
        self.fc = ai8x.Linear(32 * 2 * 2, num_classes, bias=True, wide=True, **quant)

    def forward(self, x):
        x = self.conv1(x)
        x = self.conv4(self.conv3(self.add(x, self.conv2(x))))
        return self.fc(x.flatten(1))


def digits(num_classes=10, weight_bits=None, bias_bits=None, quantize_activation=False):
    return Digits(num_classes, weight_bits=weight_bits, bias_bits=bias_bits, quantize_activation=quantize_activation)
