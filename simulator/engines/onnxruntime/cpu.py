"""Which pairs of products overflow in ONNX Runtime's kernels here. Found by trying, as no flag tells which run."""

import functools
import platform
from collections.abc import Iterator
from typing import Any

import numpy as np

from bittrue.exporter.onnx.integer import writer
from bittrue.exporter.onnx.integer.pairs import Saturating
from bittrue.files.values import Shape
from bittrue.graph import interpreter, ops
from bittrue.graph.builder import GraphBuilder
from bittrue.graph.graph import Output, input_name
from bittrue.simulator.engines.onnxruntime import runtime

# What is worth trying on each family of CPU, fastest first. A trial finds only the faults that it was written for.
_X86: tuple[Saturating, ...] = ("none", "adjacent channels")
_ARM: tuple[Saturating, ...] = ("none", "weights of -128")
_ASSUMPTIONS = {"x86_64": _X86, "amd64": _X86, "aarch64": _ARM, "arm64": _ARM}


def _heaviest(shape: Shape, assumption: Saturating) -> dict[str, Any]:
    """The largest weights that the assumption leaves to the int8 kernels, of either sign in turn.

    Each bias cancels the sum for one extreme input, so that saturating to 8 bits cannot hide an error.
    """
    outputs, channels, *kernel = shape
    weight = np.empty(shape, np.int8)
    weight[0::2], weight[1::2] = 127, -127 if assumption == "weights of -128" else -128
    weight.reshape(outputs, -1)[1::2, 0] = -128
    if assumption == "adjacent channels":  # one of each two is zero, so that only another pairing can overflow
        kept = np.random.default_rng(0).integers(0, 2, (outputs, channels // 2 + 1, *kernel)).repeat(2, 1)
        weight *= kept[:, :channels] == (np.arange(channels) % 2).reshape(-1, *[1] * len(kernel))
    bias = -np.resize([127, 127, -128, -128], outputs) * weight.reshape(outputs, -1).sum(1, dtype=np.int64)
    return {"weight": weight, "bias": bias, "weight_bits": 8}


def _layers(assumption: Saturating) -> Iterator[tuple[ops.Weighted, Shape]]:
    """A layer for each kernel that takes uint8 activations and int8 weights, and the shape of its input."""
    geometry: dict[str, Any] = {"stride": (1, 1), "padding": ((0, 0), (0, 0)), "dilation": (1, 1)}
    step = ops.Rescale.from_shift(-7)
    for outputs in (16, 5):
        for requantize in (step, None):
            yield ops.Linear(**_heaviest((outputs, 36), assumption), rescale=requantize), (36,)
        dense = [(64, 1, 3), (4, 1, 3), (3, 1, 3), (36, 1, 1)]  # Arm64 has a kernel for deep layers alone
        for channels, groups, size in (*dense, *((outputs, outputs, size) for size in (2, 3, 5))):
            parameters = _heaviest((outputs, channels // groups, size, size), assumption)
            yield ops.Conv(**parameters, rescale=step, groups=groups, **geometry), (channels, 5, 5)


def is_exact(assumption: Saturating) -> bool:
    layers = list(_layers(assumption))
    builder = GraphBuilder([ops.Value(shape) for _, shape in layers])
    graph = builder.finish([Output(builder.add(op, [input_name(index)])) for index, (op, _) in enumerate(layers)])
    session = runtime.session(writer.build(graph, saturating=assumption), threads=1)
    extremes = [np.stack([np.full(x.shape, level, np.int8) for level in (127, -128)]) for x in graph.inputs.values()]
    expected = interpreter.run(graph, extremes)
    for rows in ([0], [1], [0, 1] * 4):  # a single row has kernels of its own
        found = session.run(None, {f"input{index}": x[rows] for index, x in enumerate(extremes)})
        if not all(np.array_equal(y, expected[node.name][rows]) for y, node in zip(found, graph.nodes)):
            return False
    return True


@functools.cache
def saturating_here() -> Saturating:
    return next(filter(is_exact, _ASSUMPTIONS.get(platform.machine().lower(), ())), "any")
