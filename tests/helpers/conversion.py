"""Float models to convert: one for each construct, and MLPerf Tiny's four architectures."""

import warnings

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from helpers.common import Net, torch_export

IMAGE, SIGNAL, VECTOR = (4, 9, 10), (4, 20), (12,)
conv, relu, seq = nn.Conv2d, nn.ReLU, nn.Sequential


def net(function, *modules):
    return Net(function, **dict(zip("abcd", modules)))


def same(*args, **kwargs):
    return conv(4, 4, 3, *args, padding=1, **kwargs)


def after(*modules):
    return seq(same(), relu(), *modules)


def in_place(m, x):
    y = m.a(x)
    y += x
    return m.b(y.relu_())


def dense_block(m, x):
    x = torch.cat([x, m.a(x).relu()], 1)
    return m.c(torch.cat([x, m.b(x).relu()], 1))


def channels_last(m, x):
    def layer(module, y):
        return module(y.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)

    y = (layer(m.a, (x - torch.tensor([0.1, 0.2, 0.3])) * torch.tensor([1, 2, 0.5])) * torch.arange(1.0, 5)).relu()
    return m.c((layer(m.b, y) + y).flatten(1))


def focus(m, x):
    even, odd = x[:, :, ::2], x[:, :, 1::2]
    return m.a(torch.cat([even[..., ::2], odd[..., ::2], even[..., 1::2], odd[..., 1::2]], 1))


def pooled_parts(m, x):
    return m.c(torch.cat([(y := m.a(x).relu()).mean((2, 3)), m.b(y).mean((2, 3))], 1))


def loud(layer, factor=12):
    layer.weight.data *= factor
    return layer


# The model, the shape of an input, and the number of chip layers that it takes
CASES = {
    "pool, conv, norm, relu": (lambda: seq(nn.MaxPool2d(2), same(), nn.BatchNorm2d(4), relu()), IMAGE, 1),
    "functions": (lambda: net(lambda m, x: m.b(F.relu(F.max_pool2d(m.a(x), 2))), same(), same()), IMAGE, 2),
    "abs": (lambda: net(lambda m, x: m.b(F.avg_pool2d(m.a(x).abs(), 2)), same(), same()), IMAGE, 2),
    "abs after max": (lambda: net(lambda m, x: F.max_pool2d(m.a(x), 2).abs(), same()), IMAGE, 2),
    "stride": (lambda: seq(same(2), nn.BatchNorm2d(4), relu(), same()), IMAGE, 2),
    "stride 3": (lambda: conv(4, 4, 3, 3), IMAGE, 2),
    "stride on one axis": (lambda: seq(same((2, 1)), relu(), same()), IMAGE, 2),
    "strided 1x1": (lambda: conv(4, 4, 1, 2), IMAGE, 1),
    "2x2": (lambda: seq(conv(4, 4, 2), nn.BatchNorm2d(4), relu(), conv(4, 4, 2, 2)), IMAGE, 3),
    "2x2 dilated": (lambda: conv(4, 4, 2, dilation=2), IMAGE, 1),
    "1x3 and 3x1": (lambda: seq(conv(4, 4, (1, 3), padding=(0, 1)), conv(4, 4, (3, 1))), IMAGE, 2),
    "same": (lambda: seq(conv(4, 4, 3, padding="same"), conv(4, 4, 2, padding="same")), IMAGE, 2),
    "valid": (lambda: conv(4, 4, 3, padding="valid"), IMAGE, 1),
    "much padding": (lambda: seq(conv(4, 4, 3, padding=3), conv(4, 4, 2, padding=(5, 0))), IMAGE, 3),
    "explicit padding": (lambda: seq(nn.ZeroPad2d((0, 1, 0, 1)), conv(4, 4, 3, 2), relu(), same()), IMAGE, 2),
    "reflection": (lambda: same(padding_mode="reflect"), IMAGE, 1),
    "groups": (lambda: seq(conv(4, 8, 3, groups=2), relu(), conv(8, 8, 3, groups=8)), IMAGE, 2),
    "transposed": (lambda: seq(nn.ConvTranspose2d(4, 6, 3, 2, 1, 1), nn.BatchNorm2d(6), relu()), IMAGE, 1),
    "transposed 2x2": (lambda: after(nn.MaxPool2d(2), nn.ConvTranspose2d(4, 6, 2, 2, groups=2)), IMAGE, 2),
    "transposed, cropped": (lambda: nn.ConvTranspose2d(4, 2, 3, 2), IMAGE, 1),
    "transposed, stride 1": (lambda: nn.ConvTranspose2d(4, 2, 3, 1, (0, 1)), IMAGE, 1),
    "transposed 1d": (lambda: seq(nn.ConvTranspose1d(4, 4, 3, 2, 1, 1), nn.ConvTranspose1d(4, 2, 5)), SIGNAL, 4),
    "1d": (lambda: seq(nn.Conv1d(4, 8, 5, 2, 2), nn.BatchNorm1d(8), relu(), nn.Conv1d(8, 4, 3, dilation=2)), SIGNAL, 2),
    "1d same": (
        lambda: seq(nn.Conv1d(4, 4, 7, padding="same"), nn.AvgPool1d(2), nn.Conv1d(4, 4, 4, 1, "same")),
        SIGNAL,
        3,
    ),
    "1d dilated": (lambda: nn.Conv1d(4, 4, 5, padding=2, dilation=2), SIGNAL, 1),
    "transposed 1x1": (lambda: nn.ConvTranspose2d(4, 2, 1, 2), IMAGE, 1),
    "1d causal": (lambda: net(lambda m, x: m.a(F.pad(x, (12, 0))), nn.Conv1d(4, 4, 3, dilation=6)), SIGNAL, 1),
    "linear, norm": (
        lambda: seq(nn.Linear(12, 8), nn.BatchNorm1d(8), relu(), nn.Dropout(), nn.Linear(8, 4)),
        VECTOR,
        2,
    ),
    "matmul": (lambda: net(lambda m, x: x @ m.a.weight.T + m.a.bias, nn.Linear(12, 8)), VECTOR, 1),
    "norm after relu": (lambda: after(nn.BatchNorm2d(4), same()), IMAGE, 3),
    "norm before linear": (lambda: after(nn.BatchNorm2d(4), nn.AvgPool2d(3), nn.Flatten(), nn.Linear(36, 4)), IMAGE, 3),
    "normalized input": (
        lambda: net(lambda m, x: m.a((x - torch.arange(4.0).view(4, 1, 1) / 4) / 2), same()),
        IMAGE,
        1,
    ),
    "constants": (lambda: net(lambda m, x: 2 - m.b(m.a(x).relu() / 3 + 1) * -2, same(), conv(4, 4, 3)), IMAGE, 2),
    "constant map": (lambda: net(lambda m, x: m.a(x) + torch.linspace(0, 1, 10), same()), IMAGE, 2),
    "padded max after relu": (lambda: after(nn.MaxPool2d(3, 2, 1), same()), IMAGE, 3),
    "padded max": (lambda: seq(same(), nn.MaxPool2d(3, 2, 1), same()), IMAGE, 2),
    "ceil_mode": (lambda: after(nn.MaxPool2d(2, ceil_mode=True), same()), IMAGE, 2),
    "padded average": (lambda: after(nn.AvgPool2d(3, 1, 1), same()), IMAGE, 3),
    "unequal strides": (lambda: after(nn.MaxPool2d((2, 1)), nn.AvgPool2d((1, 10))), IMAGE, 3),
    "adaptive": (lambda: after(nn.AdaptiveMaxPool2d((3, 1)), nn.AdaptiveAvgPool2d(1), conv(4, 4, 1)), IMAGE, 3),
    "mean": (lambda: net(lambda m, x: m.b(m.a(x).relu().mean((2, 3))), same(), nn.Linear(4, 4)), IMAGE, 3),
    "sum and max": (lambda: net(lambda m, x: m.b(m.a(x).max(-1)[0].sum(2)), same(), nn.Linear(4, 4)), IMAGE, 4),
    "32x32 mean": (lambda: after(nn.AdaptiveAvgPool2d(1), conv(4, 4, 1)), (4, 32, 32), 3),
    "17x19 mean": (lambda: after(nn.AdaptiveAvgPool2d(1), conv(4, 4, 1)), (4, 17, 19), 4),
    "5x101 max": (lambda: after(nn.AdaptiveMaxPool2d(1)), (4, 5, 101), 4),
    "window of 20": (lambda: seq(nn.Conv1d(4, 4, 1), relu(), nn.AvgPool1d(20), nn.Conv1d(4, 4, 1)), (4, 100), 3),
    "residual": (lambda: net(in_place, same(), same()), IMAGE, 4),
    "three operands": (lambda: net(lambda m, x: m.a(x) + m.b(x) + x, same(), same()), IMAGE, 3),
    "subtraction": (lambda: net(lambda m, x: torch.sub(x - m.a(x), m.b(x), alpha=2), same(), same()), IMAGE, 3),
    "concatenation": (
        lambda: net(lambda m, x: m.c(torch.cat([m.a(x), m.b(x)], 1).relu()), same(), loud(same(), 5), conv(8, 4, 1)),
        IMAGE,
        3,
    ),
    "joined heads": (
        lambda: net(lambda m, x: torch.cat([m.a(x).flatten(1), m.b(x).flatten(1)], 1), same(), loud(same(), 5)),
        IMAGE,
        2,
    ),
    "channel padding": (lambda: net(lambda m, x: m.a(x) + F.pad(x, (0, 0, 0, 0, 0, 4)), conv(4, 8, 1)), IMAGE, 3),
    "shared": (lambda: net(lambda m, x: m.a(m.a(x).relu()), same()), IMAGE, 2),
    "two outputs": (lambda: net(lambda m, x: (y := m.a(x), m.b(y)), same(), same()), IMAGE, 2),
    "upsampling": (lambda: after(nn.Upsample(scale_factor=4), same()), IMAGE, 4),
    "pixel shuffle": (lambda: after(nn.PixelShuffle(2), conv(1, 4, 3)), IMAGE, 3),
    "upsampled and shuffled": (lambda: after(nn.Upsample(scale_factor=2), nn.PixelShuffle(2), conv(1, 4, 3)), IMAGE, 4),
    "first 5x5": (lambda: seq(conv(4, 4, 5, padding=2), relu(), same()), IMAGE, 2),
    "first 7x4, strided": (lambda: seq(conv(4, 4, (7, 4), (3, 2), (3, 1), groups=2), relu(), same()), IMAGE, 2),
    "first dilated": (lambda: conv(4, 4, 3, dilation=(3, 2), padding=(1, 2)), IMAGE, 1),
    "first patches": (lambda: conv(4, 4, 4, 4), IMAGE, 1),
    "first long": (lambda: seq(nn.Conv1d(4, 4, 33, 4, 16), relu(), nn.Conv1d(4, 4, 3)), (4, 64), 2),
    "uneven padding": (lambda: after(nn.ZeroPad2d((0, 1, 0, 1)), conv(4, 4, 3, 2), relu(), same()), (4, 8, 10), 4),
    "uneven pooling": (lambda: after(nn.MaxPool2d(3, 2, ceil_mode=True), same()), (4, 8, 10), 3),
    "crop": (lambda: net(lambda m, x: m.b(m.a(x)[:, :, 3:-1, 1:-3]), same(), same()), IMAGE, 4),
    "later causal": (
        lambda: seq(nn.Conv1d(4, 4, 1), nn.ConstantPad1d((4, 0), 0), nn.Conv1d(4, 4, 3, dilation=2)),
        SIGNAL,
        2,
    ),
    "channel slices": (
        lambda: net(lambda m, x: m.b((y := m.a(x))[:, :2].flip(1)) + y[:, 2:], same(), conv(2, 2, 1)),
        IMAGE,
        4,
    ),
    "channel shuffle": (lambda: after(nn.ChannelShuffle(2), same()), IMAGE, 2),
    "channels last": (lambda: net(channels_last, conv(3, 4, 3, padding=1), same(), nn.Linear(4 * 36, 4)), (6, 6, 3), 4),
    "unequal parts": (
        lambda: net(lambda m, x: m.c(torch.cat([m.a(x).relu(), m.b(x)], 1)), same(), conv(4, 7, 1), conv(11, 4, 1)),
        IMAGE,
        3,
    ),
    "dense block": (lambda: net(dense_block, same(), conv(8, 4, 1), conv(12, 4, 1)), IMAGE, 3),
    "1d upsampling": (
        lambda: seq(nn.Conv1d(4, 4, 3), relu(), nn.Upsample(scale_factor=4), nn.Conv1d(4, 4, 3)),
        SIGNAL,
        5,
    ),
    "space to depth": (lambda: after(nn.PixelUnshuffle(2), conv(16, 4, 1)), (4, 8, 10), 3),
    "decoder": (lambda: seq(nn.Linear(12, 24), nn.Unflatten(1, (4, 2, 3)), relu(), same()), VECTOR, 2),
    "relu6": (lambda: seq(loud(same()), nn.ReLU6(), same()), IMAGE, 2),
    "relu6 into a sum": (lambda: net(lambda m, x: F.relu6(m.a(x)) + m.b(x), loud(same()), loud(same())), IMAGE, 4),
    "relu6 of a sum": (lambda: net(lambda m, x: F.relu6(m.a(x) + x), loud(same(), 5)), IMAGE, 3),
    "hardtanh": (lambda: seq(loud(same(), 2), nn.Hardtanh(), same()), IMAGE, 2),
    "softmax": (lambda: seq(loud(nn.Linear(12, 4), 3), nn.Softmax(1)), VECTOR, 1),
    "log_softmax": (lambda: net(lambda m, x: (y := m.a(x), F.log_softmax(y, dim=1)), nn.Linear(12, 4)), VECTOR, 1),
    "sigmoid at the end": (lambda: net(lambda m, x: m.a(x).sigmoid().squeeze(1) * 2 - 1, nn.Linear(12, 1)), VECTOR, 1),
    "shared slices": (lambda: net(focus, conv(16, 4, 1)), (4, 8, 10), 8),
    "pooled parts": (lambda: net(pooled_parts, same(), conv(4, 7, 1), nn.Linear(11, 4)), IMAGE, 6),
    "one row": (lambda: seq(conv(4, 4, 1), relu(), conv(4, 4, (1, 9), (1, 2), (0, 2))), (4, 1, 20), 3),
    "one column": (lambda: seq(conv(4, 4, 1), relu(), conv(4, 4, (3, 1), dilation=3)), (4, 20, 1), 2),
    "unit length": (lambda: net(lambda m, x: F.normalize(m.a(x)), nn.Linear(12, 8)), VECTOR, 1),
}


def lively(model):
    """Give batch normalization something to do, negative factors included."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            module.running_mean.uniform_(-0.3, 0.3)
            module.running_var.uniform_(0.5, 2)
            module.bias.data.uniform_(-0.3, 0.3)
            module.weight.data.uniform_(0.5, 1.5)[0] *= -1
    return model.eval()


def decibels(wanted, found):
    assert found.shape == wanted.shape
    return 10 * np.log10(np.square(wanted).sum() / np.square(found - wanted).sum())


def block(inputs, outputs, kernel=3, stride=1, groups=1, padding=None, activate=True):
    """With Keras's "same" padding, as the originals have it, unless another is given."""
    pads = [nn.ZeroPad2d((0, 1, 0, 1))] if padding is None and stride == 2 and kernel == 3 else []
    layer = conv(inputs, outputs, kernel, stride, 0 if pads else padding or kernel // 2, groups=groups)
    return seq(*pads, layer, nn.BatchNorm2d(outputs), *[relu()] * activate)


def head(channels, classes):
    return nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)


def separable(inputs, outputs, stride, padding):
    return seq(block(inputs, inputs, 3, stride, inputs, padding), block(inputs, outputs, 1))


def ds_cnn(padding=None):
    first = seq(conv(1, 64, (10, 4), 2, (5, 1)), nn.BatchNorm2d(64), relu(), nn.Dropout(0.2))
    return seq(first, *(separable(64, 64, 1, padding) for _ in range(4)), *head(64, 12))


def resnet8(padding=None):
    def stack(inputs, outputs, stride):
        path = seq(block(inputs, outputs, 3, stride, padding=padding), block(outputs, outputs, activate=False))
        skip = conv(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()
        return net(lambda m, x: (m.a(x) + m.b(x)).relu(), path, skip)

    return seq(block(3, 16), stack(16, 16, 1), stack(16, 32, 2), stack(32, 64, 2), *head(64, 10))


def mobilenet(padding=None):
    widths = [8, 16, 32, 32, 64, 64, *[128] * 6, 256, 256]
    layers = (separable(a, b, 1 + (b > a > 8), padding) for a, b in zip(widths, widths[1:]))  # noqa: RUF007
    return seq(block(3, 8, 3, 2, padding=padding), *layers, *head(256, 2))


def autoencoder(padding=None):
    widths = [640, 128, 128, 128, 128, 8, 128, 128, 128, 128]
    layers = (seq(nn.Linear(a, b), nn.BatchNorm1d(b), relu()) for a, b in zip(widths, widths[1:]))  # noqa: RUF007
    return seq(*layers, nn.Linear(128, 640))


MLPERF = {
    "DS-CNN": (ds_cnn, (1, 49, 10)),
    "ResNet-8": (resnet8, (3, 32, 32)),
    "MobileNetV1": (mobilenet, (3, 96, 96)),
    "autoencoder": (autoencoder, (640,)),
}


def strided_1d():
    """Its windows overhang the row, or leave its end unread, in each of the ways that CMSIS-NN's Helium kernel has."""
    return seq(
        *(nn.Conv1d(4, 16, 9, 4, 4), relu(), nn.Conv1d(16, 16, 4, 2, 1), relu(), nn.Conv1d(16, 24, 3, 2), relu()),
        *(nn.Conv1d(24, 24, 2, 4), relu(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(24, 6)),
    )


def decoder():
    return seq(
        *(nn.Linear(16, 256), relu(), nn.Unflatten(1, (16, 4, 4)), nn.ConvTranspose2d(16, 16, 4, 2, 1), relu()),
        *(nn.ConvTranspose2d(16, 8, 3, 2, 1, 1), relu(), nn.ConvTranspose2d(8, 1, 4, 2, 1), nn.Tanh()),
    )


def onnx_file(model, x, path, dynamo=False, opset=17, free_batch=False):
    options = {"input_names": ["x"], "opset_version": 18 if dynamo else opset}
    if free_batch:
        options |= {"dynamic_shapes": [{0: "batch"}]} if dynamo else {"dynamic_axes": {"x": {0: "batch"}}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch_export(seq(model).eval(), x[: 1 + free_batch], path, dynamo, **options)
    return path


def worst_decibels(model, result, x, outputs):
    with torch.no_grad():
        expected = model(x)
    expected = expected if isinstance(expected, tuple) else (expected,)
    return min(decibels(wanted.numpy(), found) for wanted, found in zip(expected, result.decode(outputs), strict=True))
