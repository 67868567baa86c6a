"""The ai8x interface's blocks of layers."""

from bittrue.layers.blocks import ConvResidualBottleneck, Fire, MBConvBlock, ResidualBottleneck

__all__ = ["ConvResidualBottleneck", "Fire", "MBConvBlock", "ResidualBottleneck"]
