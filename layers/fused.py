"""The fused forms of the convolution layers. Each class states only what it adds to its base."""

from typing import Any

from bittrue.layers.conv import Conv1d, Conv2d


class DepthwiseConv2d(Conv2d, depthwise=True): ...


class FusedAvgPoolConv2d(Conv2d, pooling="Avg"): ...


class FusedConv2dAbs(Conv2d, activation="Abs"): ...


class FusedConv2dBN(Conv2d, batchnorm="Affine"): ...


class FusedConv2dReLU(Conv2d, activation="ReLU"): ...


class FusedMaxPoolConv2d(Conv2d, pooling="Max"): ...


class FusedAvgPoolConv2dAbs(FusedAvgPoolConv2d, activation="Abs"): ...


class FusedAvgPoolConv2dReLU(FusedAvgPoolConv2d, activation="ReLU"): ...


class FusedAvgPoolDepthwiseConv2d(FusedAvgPoolConv2d, depthwise=True): ...


class FusedConv2dBNReLU(FusedConv2dReLU, batchnorm="Affine"): ...


class FusedDepthwiseConv2dReLU(FusedConv2dReLU, depthwise=True): ...


class FusedMaxPoolConv2dAbs(FusedMaxPoolConv2d, activation="Abs"): ...


class FusedMaxPoolConv2dBN(FusedMaxPoolConv2d, batchnorm="Affine"): ...


class FusedMaxPoolConv2dReLU(FusedMaxPoolConv2d, activation="ReLU"): ...


class FusedMaxPoolDepthwiseConv2d(FusedMaxPoolConv2d, depthwise=True): ...


class FusedAvgPoolConv2dBNAbs(FusedAvgPoolConv2dAbs, batchnorm="Affine"): ...


class FusedAvgPoolConv2dBNReLU(FusedAvgPoolConv2dReLU, batchnorm="Affine"): ...


class FusedAvgPoolDepthwiseConv2dReLU(FusedAvgPoolConv2dReLU, depthwise=True): ...


class FusedDepthwiseConv2dBNReLU(FusedConv2dBNReLU, depthwise=True): ...


class FusedMaxPoolConv2dBNAbs(FusedMaxPoolConv2dAbs, batchnorm="Affine"): ...


class FusedMaxPoolConv2dBNReLU(FusedMaxPoolConv2dReLU, batchnorm="Affine"): ...


class FusedMaxPoolDepthwiseConv2dReLU(FusedMaxPoolConv2dReLU, depthwise=True): ...


class FusedAvgPoolDepthwiseConv2dBNReLU(FusedAvgPoolConv2dBNReLU, depthwise=True): ...


class FusedMaxPoolDepthwiseConv2dBNReLU(FusedMaxPoolConv2dBNReLU, depthwise=True): ...


class ConvTranspose2d(Conv2d, op="ConvTranspose2d"): ...


class DepthwiseConvTranspose2d(ConvTranspose2d, depthwise=True): ...


class FusedAvgPoolConvTranspose2d(ConvTranspose2d, pooling="Avg"): ...


class FusedConvTranspose2dAbs(ConvTranspose2d, activation="Abs"): ...


class FusedConvTranspose2dReLU(ConvTranspose2d, activation="ReLU"): ...


class FusedMaxPoolConvTranspose2d(ConvTranspose2d, pooling="Max"): ...


class FusedAvgPoolConvTranspose2dAbs(FusedAvgPoolConvTranspose2d, activation="Abs"): ...


class FusedAvgPoolConvTranspose2dReLU(FusedAvgPoolConvTranspose2d, activation="ReLU"): ...


class FusedAvgPoolDepthwiseConvTranspose2d(FusedAvgPoolConvTranspose2d, depthwise=True): ...


class FusedConvTranspose2dBNReLU(FusedConvTranspose2dReLU, batchnorm="Affine"): ...


class FusedDepthwiseConvTranspose2dReLU(FusedConvTranspose2dReLU, depthwise=True): ...


class FusedMaxPoolConvTranspose2dAbs(FusedMaxPoolConvTranspose2d, activation="Abs"): ...


class FusedMaxPoolConvTranspose2dReLU(FusedMaxPoolConvTranspose2d, activation="ReLU"): ...


class FusedMaxPoolDepthwiseConvTranspose2d(FusedMaxPoolConvTranspose2d, depthwise=True): ...


class FusedAvgPoolConvTranspose2dBNReLU(FusedAvgPoolConvTranspose2dReLU, batchnorm="Affine"): ...


class FusedAvgPoolDepthwiseConvTranspose2dReLU(FusedAvgPoolConvTranspose2dReLU, depthwise=True): ...


class FusedDepthwiseConvTranspose2dBNReLU(FusedConvTranspose2dBNReLU, depthwise=True): ...


class FusedMaxPoolConvTranspose2dBNReLU(FusedMaxPoolConvTranspose2dReLU, batchnorm="Affine"): ...


class FusedMaxPoolDepthwiseConvTranspose2dReLU(FusedMaxPoolConvTranspose2dReLU, depthwise=True): ...


class FusedAvgPoolDepthwiseConvTranspose2dBNReLU(FusedAvgPoolConvTranspose2dBNReLU, depthwise=True): ...


class FusedMaxPoolDepthwiseConvTranspose2dBNReLU(FusedMaxPoolConvTranspose2dBNReLU, depthwise=True): ...


class FusedAvgPoolConv1d(Conv1d, pooling="Avg"): ...


class FusedConv1dAbs(Conv1d, activation="Abs"): ...


class FusedConv1dReLU(Conv1d, activation="ReLU"): ...


class FusedMaxPoolConv1d(Conv1d, pooling="Max"): ...


class FusedAvgPoolConv1dAbs(FusedAvgPoolConv1d, activation="Abs"): ...


class FusedAvgPoolConv1dBNAbs(FusedAvgPoolConv1d, batchnorm="Affine", activation="Abs"): ...


class FusedAvgPoolConv1dReLU(FusedAvgPoolConv1d, activation="ReLU"): ...


class FusedConv1dBNAbs(FusedConv1dAbs, batchnorm="Affine"): ...


class FusedConv1dBNReLU(FusedConv1dReLU, batchnorm="Affine"): ...


class FusedMaxPoolConv1dAbs(FusedMaxPoolConv1d, activation="Abs"): ...


class FusedMaxPoolConv1dBN(FusedMaxPoolConv1d, batchnorm="Affine"): ...


class FusedMaxPoolConv1dBNAbs(FusedMaxPoolConv1d, batchnorm="Affine", activation="Abs"): ...


class FusedMaxPoolConv1dReLU(FusedMaxPoolConv1d, activation="ReLU"): ...


class FusedAvgPoolConv1dBNReLU(FusedAvgPoolConv1dReLU, batchnorm="Affine"): ...


class FusedMaxPoolConv1dBNReLU(FusedMaxPoolConv1dReLU, batchnorm="Affine"): ...


class AvgPool2d(FusedAvgPoolConv2d):
    """Average pooling alone."""

    def __init__(self, kernel_size: Any, stride: Any = None, **kwargs: Any) -> None:
        super().__init__(0, 0, None, **kwargs, pool_size=kernel_size, pool_stride=stride)


class MaxPool2d(FusedMaxPoolConv2d):
    """Max pooling alone."""

    def __init__(self, kernel_size: Any, stride: Any = None, dilation: Any = 1, **kwargs: Any) -> None:
        super().__init__(0, 0, None, **kwargs, pool_size=kernel_size, pool_stride=stride, pool_dilation=dilation)


class AvgPool1d(FusedAvgPoolConv1d):
    """Average pooling alone."""

    def __init__(self, kernel_size: Any, stride: Any = None, **kwargs: Any) -> None:
        super().__init__(0, 0, None, **kwargs, pool_size=kernel_size, pool_stride=stride)


class MaxPool1d(FusedMaxPoolConv1d):
    """Max pooling alone."""

    def __init__(self, kernel_size: Any, stride: Any = None, dilation: Any = 1, **kwargs: Any) -> None:
        super().__init__(0, 0, None, **kwargs, pool_size=kernel_size, pool_stride=stride, pool_dilation=dilation)
