"""Models for inputs of 2x4x4, with each kind of glue and tail that a golden set of format 2 describes."""

import ai8x
import torch
from torch import nn
from torch.nn import functional as F


class Glue(nn.Module):
    def __init__(self, **quant):
        super().__init__()
        self.conv = ai8x.Conv2d(2, 2, 3, padding=1, **quant)
        self.sub = ai8x.Sub()
        self.fc = ai8x.Linear(16, 4, bias=True, **quant)

    def scores(self, x):
        y = self.conv(x)
        y = self.sub(y.clamp(-90, 100), F.pad(x[..., 1:], (0, 1)))
        return self.fc(F.max_pool2d(torch.cat((y, x.transpose(2, 3)), 1), 2).flatten(1))

    def forward(self, x):
        return self.scores(x)[:, [1, 0, 3, 2]]


class Tail(Glue):
    def forward(self, x):
        y = self.scores(x)
        weighted = F.softmax(y / 64, dim=-1) * torch.tensor([1, 2, 3, 0.5])
        return {"scores": 1 - weighted.flip(1), "best": (y.argmax(1), y > 0.5)}


class NoGraph(Glue):
    def forward(self, x):
        y = self.scores(torch.maximum(x, x.flip(1)))
        return y, y.sigmoid()


def glue(weight_bits=8, bias_bits=8, quantize_activation=True):
    return Glue(weight_bits=weight_bits, bias_bits=bias_bits, quantize_activation=quantize_activation)


def tail(weight_bits=8, bias_bits=8, quantize_activation=True):
    return Tail(weight_bits=weight_bits, bias_bits=bias_bits, quantize_activation=quantize_activation)


def no_graph(weight_bits=8, bias_bits=8, quantize_activation=True):
    return NoGraph(weight_bits=weight_bits, bias_bits=bias_bits, quantize_activation=quantize_activation)
