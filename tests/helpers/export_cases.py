"""What exported files are tried on, on every CPU and runtime. A case is a model, its inputs and its right outputs."""

import functools
import itertools

import numpy as np
import torch
from onnx import version_converter
from onnx.reference import ReferenceEvaluator
from torch import nn
from torch.nn import functional

import bittrue
from bittrue import ai8x
from bittrue.graph import ops

from helpers import common
from helpers.common import KNOWN, NETWORKS, ROOT, SHARED, Net, bits, noise, randomize, use

ACTIVATIONS = [None, "ReLU", "Abs"]
DROPPED_BITS = [-8, 0, 1, 7, 10, 13, 14, 15, 16]
WINDOWS = [(1, 1), (1, 2), (1, 7), (1, 13), (2, 7), (3, 5), (4, 4), (3, 6), (15, 15), (15, 16), (16, 16)]
PAIR_WEIGHTS = [64, 65, -64, -65, 127, -128]
PAIR_LAYERS = {
    "first": lambda **options: (ai8x.Conv2d(3, 16, 3, **options), (3, 6, 6)),
    "dense": lambda **options: (ai8x.Conv2d(16, 16, 3, **options), (16, 6, 6)),
    "deep": lambda **options: (ai8x.Conv2d(64, 16, 3, padding=1, **options), (64, 4, 4)),
    "depthwise": lambda **options: (ai8x.DepthwiseConv2d(16, 16, 3, padding=1, **options), (16, 6, 6)),
    "linear": lambda **options: (ai8x.Linear(16, 16, **options), (16,)),
}


def interpreted(model, x):
    return model, (x,), bittrue.Simulator(model, x, "numpy").run(x)


def ties(dropped, activation):
    """Every tie of a requantization, and its neighbours."""
    step = 2 ** max(dropped, 0)
    sums = (np.arange(-131, 131)[:, None] * step + step // 2 + np.array([-1, 0, 1])).ravel()
    coarse, fine = np.divmod(sums, 127)
    width = int(np.abs(coarse).max()) // 127 + 1
    spread = (coarse[:, None] + np.arange(width)) // width
    x = np.column_stack([fine, spread]).astype(np.int8)
    use()
    layer = ai8x.Linear(width + 1, 1, activation=activation, **bits())
    layer.op.weight.data = torch.tensor([[1.0] + [127.0] * width])
    layer.output_shift.data.fill_(7 - dropped)
    rounded = np.floor(sums / 2.0**dropped + 0.5).clip(-128, 127)
    expected = {None: rounded, "ReLU": rounded.clip(0), "Abs": np.abs(rounded).clip(max=127)}[activation]
    return layer, (x,), [expected[:, None]]


def averages(window, rounding):
    """Every sum that the window can hold."""
    area = window[0] * window[1]
    sums = np.arange(-128 * area, 127 * area + 1)
    x = ((sums[:, None] + np.arange(area)) // area).astype(np.int8)
    x = x.reshape(-1, *window).transpose(1, 0, 2).reshape(1, 1, window[0], -1)
    use(85, True, rounding)
    layer = ai8x.QuantizationAwareModule("Avg", pool=nn.AvgPool2d(window))
    return layer, (x,), [(np.sign(sums) * ((2 * np.abs(sums) + area * rounding) // (2 * area))).reshape(1, 1, 1, -1)]


def heavy_pairs(kind, weight, wide, relu):
    """Equal weights, under the inputs that load a pair of products most."""
    use(87)
    layer, shape = PAIR_LAYERS[kind](wide=wide, bias=False, **bits())
    layer.op.weight.data.fill_(weight)
    layer.output_shift.data.fill_(-7)
    model = Net(lambda self, x: self.layer(x.relu() if relu else x), layer=layer)
    return interpreted(model, np.stack([np.full(shape, 127), np.full(shape, -128), noise(*shape)]).astype(np.int8))


GLUE = {
    "signed beside unsigned": lambda s, x: torch.cat((x, s.relu(x), s.abs(x)), 1),
    "byte beside wide": lambda s, x: torch.cat((s.relu(x), s.wide(x), x), 1),
    "padded": lambda s, x: (functional.pad(x, (1, 2, 0, 1)), functional.pad(s.relu(x), (2, 0, 1, 1))),
    "clamped": lambda s, x: (x.clamp(-5, 90), s.relu(x).clamp(3, 50), s.wide(x).clamp(-100, 100), s.wide(x).relu()),
    "differences": lambda s, x: (s.sub(s.relu(x), s.abs(x)), s.sub(x, s.relu(x)), s.sub(s.abs(x), x, x)),
    "sums": lambda s, x: (s.add(s.relu(x), s.abs(x)), s.add(x, s.relu(x)), s.add(x, x, s.abs(x))),
    "bits": lambda s, x: (s.xor(s.relu(x), s.abs(x)), s.xor(x, s.relu(x))),
    "unsigned means": lambda s, x: (s.mean(s.relu(x)), s.mean(s.abs(x))),
    "final scale": lambda s, x: s.scaled(x),
}


def glue(name):
    """Each change between the types and offsets that activations are stored with, on every byte."""
    use()
    layers = {
        "relu": ai8x.FusedConv2dReLU(4, 4, 1, **bits()),
        "abs": ai8x.FusedConv2dAbs(4, 4, 1, **bits()),
        "wide": ai8x.Conv2d(4, 4, 1, wide=True, **bits()),
        "scaled": ai8x.FusedConv2dReLU(4, 4, 1, **bits()),
    }
    model = randomize(Net(GLUE[name], **layers, add=ai8x.Add(), sub=ai8x.Sub(), xor=ai8x.BitwiseXor()))
    model.mean = ai8x.AvgPool2d(2)
    model.scaled.final_scale.data.fill_(-2)
    x = np.concatenate([np.arange(-128, 128).reshape(1, 4, 8, 8), np.where(noise(2, 4, 8, 8) < 0, -128, 127)])
    return interpreted(model, x.astype(np.int8))


def _demo():
    folder = ROOT / "api" / "demo_data"
    x = np.load(folder / "inputs.npy")[:32].astype(np.int8)
    return interpreted(bittrue.load(folder / "model.py", folder / "quantized.pth.tar", x), x)


def _known(name):
    layer, inputs, expected = common.known_layer(name)
    return layer, inputs, [expected]


def _network(name):
    model, expected = common.network(name)
    return model, (expected["input"],), common.outputs_of(expected)


def _random(seed):
    return interpreted(*common.random_network(seed))


def _cases(make, *choices):
    name = make.__name__.lstrip("_")
    return {" ".join(map(str, (name, *x))): functools.partial(make, *x) for x in itertools.product(*choices)}


# For each group, what makes each of its cases.
GROUPS = {
    "demo": _cases(_demo),
    "known answers": _cases(_known, KNOWN),
    "adversarial": {
        **_cases(ties, DROPPED_BITS, ACTIVATIONS),
        **_cases(averages, [x for x in WINDOWS if x[0] < 15], (False, True)),
        **_cases(heavy_pairs, PAIR_LAYERS, (127, -128), (False, True), (False, True)),
        **_cases(glue, GLUE),
        **_cases(_random, range(12)),
    },
    "networks": _cases(_network, NETWORKS if (SHARED / "networks").is_dir() else ()),
}


def exported(model, inputs, mode, folder):
    """The bytes of a file, and the inputs as it takes them."""
    path = bittrue.export(model, tuple(x[:1] for x in inputs), folder / "net.onnx", mode).path
    dtype = np.int8 if mode == "integer" else np.float32
    return path.read_bytes(), {f"input{index}": x.astype(dtype) for index, x in enumerate(inputs)}


def are_equal(found, expected):
    return len(found) == len(expected) and all(map(np.array_equal, found, expected))


def reference_evaluator(file):
    """It has no DequantizeLinear before opset 19."""
    return ReferenceEvaluator(version_converter.convert_version(file, 19))


def has_grouped_transposed_conv(graph):
    """The reference evaluator gives every group the first one's bias, and stops if a group has several outputs."""
    return any(isinstance(node.op, ops.ConvTranspose) and node.op.groups > 1 for node in graph.nodes)
