"""Finding out which pairs of products overflow in ONNX Runtime's kernels on this CPU.

`exporter/onnx/integer/pairs.py` explains the overflow. A file must be safe from every kind, but the engine can use
faster int8 weights wherever this CPU computes them exactly. No flag tells which kernels ONNX Runtime picks, so this
module tries: for each *assumption* about what overflows, it writes layers with the largest weights that the assumption
allows, runs them on extreme inputs, and compares the results with the interpreter's.
"""

import functools
import platform
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from bittrue.exporter.onnx.integer import writer
from bittrue.exporter.onnx.integer.pairs import Saturating
from bittrue.files import onnx_sessions
from bittrue.files.values import Shape
from bittrue.graph import interpreter, ops
from bittrue.graph.builder import GraphBuilder
from bittrue.graph.graph import Graph, Output, input_name

# What is worth trying on each family of CPU, fastest first. A trial finds only the faults that it was written for,
# so an unknown CPU gets none.
_X86: tuple[Saturating, ...] = ("none", "adjacent channels")
_ARM: tuple[Saturating, ...] = ("none", "weights of -128")
_ASSUMPTIONS = {"x86_64": _X86, "amd64": _X86, "aarch64": _ARM, "arm64": _ARM}

_RESCALE = ops.Rescale.from_shift(-7)
_FEATURES = 36
_IMAGE_SIZE = (5, 5)
# The input channels and the kernel size of each dense convolution. Arm64 has a kernel for deep layers alone.
_DENSE_CONVOLUTIONS = ((64, 3), (4, 3), (3, 3), (36, 1))
_DEPTHWISE_KERNEL_SIZES = (2, 3, 5)


def _one_of_each_pair(shape: Shape) -> NDArray[np.bool_]:
    """A mask for weights of this shape, which keeps one of input channels 2i and 2i + 1, at random."""
    outputs, channels, *kernel = shape
    choice_by_pair = np.random.default_rng(0).integers(0, 2, (outputs, channels // 2 + 1, *kernel))
    choice_by_channel = choice_by_pair.repeat(2, axis=1)[:, :channels]
    place_in_pair = (np.arange(channels) % 2).reshape(-1, *[1] * len(kernel))
    return choice_by_channel == place_in_pair


def _heaviest_weight(shape: Shape, assumption: Saturating) -> NDArray[np.int8]:
    """The largest weights that the assumption leaves to the int8 kernels: positive for even outputs, else negative."""
    weight = np.empty(shape, np.int8)
    weight[0::2] = 127
    weight[1::2] = -127 if assumption == "weights of -128" else -128
    weight.reshape(len(weight), -1)[1::2, 0] = -128  # a single one in each sum is always allowed
    if assumption == "adjacent channels":  # so that only another way of pairing can overflow
        weight *= _one_of_each_pair(shape)
    return weight


def _cancelling_bias(weight: NDArray[np.int8]) -> ops.Int64Array:
    """Each output's bias cancels its sum for one extreme input, so that saturating to 8 bits cannot hide an error."""
    extreme_inputs = np.resize([127, 127, -128, -128], len(weight))
    weight_sums = weight.reshape(len(weight), -1).sum(axis=1, dtype=np.int64)
    return -extreme_inputs * weight_sums


def _linear(outputs: int, rescale: ops.Rescale | None, assumption: Saturating) -> ops.Linear:
    weight = _heaviest_weight((outputs, _FEATURES), assumption)
    return ops.Linear(weight=weight, bias=_cancelling_bias(weight), weight_bits=8, rescale=rescale)


def _conv(weight_shape: Shape, groups: int, assumption: Saturating) -> ops.Conv:
    weight = _heaviest_weight(weight_shape, assumption)
    return ops.Conv(
        weight=weight,
        bias=_cancelling_bias(weight),
        weight_bits=8,
        rescale=_RESCALE,
        groups=groups,
        stride=(1, 1),
        padding=((0, 0), (0, 0)),
        dilation=(1, 1),
    )


def _trial_layers(assumption: Saturating) -> Iterator[tuple[ops.Weighted, Shape]]:
    """A layer for each kernel that takes uint8 activations and int8 weights, and the shape of its input."""
    for outputs in (16, 5):  # a whole vector, and less than one
        yield _linear(outputs, _RESCALE, assumption), (_FEATURES,)
        yield _linear(outputs, None, assumption), (_FEATURES,)
        for channels, size in _DENSE_CONVOLUTIONS:
            yield _conv((outputs, channels, size, size), groups=1, assumption=assumption), (channels, *_IMAGE_SIZE)
        for size in _DEPTHWISE_KERNEL_SIZES:
            yield _conv((outputs, 1, size, size), groups=outputs, assumption=assumption), (outputs, *_IMAGE_SIZE)


def _trial_graph(assumption: Saturating) -> Graph:
    """The layers side by side, each with an input and an output of its own."""
    layers = list(_trial_layers(assumption))
    builder = GraphBuilder([ops.Value(shape) for _, shape in layers])
    results = [builder.add(op, [input_name(index)]) for index, (op, _) in enumerate(layers)]
    return builder.finish(Output(result) for result in results)


def _extreme_batch(shape: Shape) -> NDArray[np.int8]:
    return np.stack([np.full(shape, 127, np.int8), np.full(shape, -128, np.int8)])


def is_exact(assumption: Saturating) -> bool:
    """Whether the trial layers, written under this assumption, give the interpreter's results here."""
    graph = _trial_graph(assumption)
    session = onnx_sessions.session(writer.build(graph, saturating=assumption), threads=1)
    inputs = [_extreme_batch(value.shape) for value in graph.inputs.values()]
    expected = interpreter.run(graph, inputs)
    for rows in ([0], [1], [0, 1] * 4):  # a batch of one has kernels of its own
        results = session.run(None, {f"input{index}": batch[rows] for index, batch in enumerate(inputs)})
        for result, output in zip(results, graph.outputs):
            if not np.array_equal(result, expected[output.tensor][rows]):
                return False
    return True


@functools.cache
def saturating_here() -> Saturating:
    """The fastest assumption that holds on this CPU."""
    for assumption in _ASSUMPTIONS.get(platform.machine().lower(), ()):
        if is_exact(assumption):
            return assumption
    return "any"
