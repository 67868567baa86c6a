"""A dense, a depthwise and a wide linear layer, each of which reads the result of a ReLU."""

import ai8x
from torch import nn


def chain(**quant):
    return nn.Sequential(
        ai8x.FusedConv2dReLU(2, 16, 1, **quant),
        ai8x.FusedConv2dReLU(16, 16, 1, **quant),
        ai8x.FusedDepthwiseConv2dReLU(16, 16, 3, padding=1, **quant),
        nn.Flatten(),
        ai8x.Linear(16 * 3 * 3, 4, bias=True, wide=True, **quant),
    )
