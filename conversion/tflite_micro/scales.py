"""The scale and zero point of each activation: a quantized model's own where it has some, or else from calibration."""

import math
from typing import NamedTuple

import numpy as np
import torch

from bittrue.conversion.calibration import Samples
from bittrue.conversion.float_graph import statistics
from bittrue.conversion.float_graph.graph import FloatGraph
from bittrue.conversion.float_graph.nodes import Activation, Glue, Input, Node, QdqPair, glue_op, is_nonnegative
from bittrue.conversion.sensor.keeping import SensorInput
from bittrue.conversion.tflite_micro.nodes import Clamp, builtin_kind
from bittrue.files import InputError
from bittrue.files.values import LOWEST
from bittrue.graph import ops

NO_LIMITS = (-math.inf, math.inf)
_NOISE_INPUTS = 32
_FEWEST_INPUTS_FOR_A_MEAN = 16  # with fewer, a calibration may be only an example of the input's shape
_INT16_HEADROOM = 1.5  # for inputs that go past the calibration's range


class Quantization(NamedTuple):
    """An integer `q` stands for the real value `(q - zero_point) * scale`."""

    scale: float
    zero_point: int

    @classmethod
    def for_int16(cls, finest_scale: float) -> "Quantization":
        """The kernels take no zero point. With powers of two, builds in float32 and float64 form equal multipliers."""
        return cls(2.0 ** math.ceil(math.log2(max(finest_scale, 1e-14))), zero_point=0)

    @classmethod
    def covering(cls, low: float, high: float, dtype: str = "int8") -> "Quantization":
        """For this range, widened to include zero, which must be exact."""
        if dtype == "int16":
            peak = max(-low, high) or 1.0
            return cls.for_int16(peak / 2**15)
        low = min(low, 0.0)
        high = max(high, 0.0)
        step = max((high - low) / 255, 1e-12) if high > low else 1 / 255
        scale = float(np.float32(step))
        return cls(scale, LOWEST - round(low / scale))


# TFLite's kernels require these of their results.
_FIXED_QUANTIZATIONS = {
    "LOGISTIC": Quantization(1 / 256, -128),
    "TANH": Quantization(1 / 128, 0),
    "SOFTMAX": Quantization(1 / 256, -128),
    "LOG_SOFTMAX": Quantization(1 / 16, 127),
    "L2_NORMALIZATION": Quantization(1 / 128, 0),
}
_FIXED_INT16_QUANTIZATION = Quantization(2**-15, 0)  # in place of each of those


def fixed_quantization(kind: str | None, dtype: str) -> Quantization | None:
    """That of an operator's result, if its kernel leaves no choice."""
    if kind not in _FIXED_QUANTIZATIONS:
        return None
    return _FIXED_INT16_QUANTIZATION if dtype == "int16" else _FIXED_QUANTIZATIONS[kind]


def clamp_limits(node: Node) -> tuple[float, float]:
    """The limits of a node that clamps, or of a layer's fused activation. They are infinite where there are none."""
    if isinstance(node, QdqPair):
        return node.limits
    if isinstance(node, Clamp):
        return node.low, node.high
    if isinstance(node, Activation):
        high = node.ceiling or math.inf
        return (0 if node.function else -high), high
    return NO_LIMITS


def _keeps_quantization(node: object) -> bool:
    """Whether every value of its result is one of its operand's."""
    return isinstance(node, Glue) or builtin_kind(node) in ("MAX_POOL_2D", "REDUCE_MAX")


def _ahead_of_moves(node: Node) -> Node:
    """The node that computes the values which this one only passes on."""
    while _keeps_quantization(node) and len(node.inputs) == 1:
        node = node.inputs[0]
    return node


def _sharing_chain(graph: FloatGraph, node: Node) -> list[Node]:
    """The node, and the nodes after it that alone read its values and pass them on."""
    chain = [node]
    reader = graph.only_reader(node)
    while isinstance(reader, Node) and _keeps_quantization(reader):
        chain.append(reader)
        reader = graph.only_reader(reader)
    return chain


def qdq_pair_after(graph: FloatGraph, node: Node) -> QdqPair | None:
    """The pair that the node's values go through before anything computes with them. Of several, the coarsest."""
    readers = graph.readers(_sharing_chain(graph, node)[-1])
    pairs = [reader for reader in readers if isinstance(reader, QdqPair)]
    if not pairs or len(pairs) < len(readers):
        return None
    return max(pairs, key=lambda pair: pair.scale)


def limits_to_enforce(pair: QdqPair) -> tuple[float, float]:
    """The pair's limits, or infinite ones where its operand cannot pass them anyway."""
    low, high = pair.limits
    source = _ahead_of_moves(pair.inputs[0])
    if isinstance(source, QdqPair) and source.limits == pair.limits:
        return NO_LIMITS
    return (-math.inf if is_nonnegative(source) else low), high


def saturation_after(graph: FloatGraph, node: Node) -> tuple[float, float]:
    """The limits to which a QDQ file saturates the node's result before anything computes with it."""
    pair = qdq_pair_after(graph, node)
    return NO_LIMITS if pair is None else pair.limits


def noise_within_input_ranges(graph: FloatGraph) -> Samples:
    """Inputs of many strengths within the ranges that a QDQ file gives them, to measure on without a calibration."""
    generator = torch.Generator().manual_seed(0)
    samples = []
    for model_input in graph.inputs:
        pair = qdq_pair_after(graph, model_input)
        if pair is None:
            raise InputError(
                f"{model_input.origin}: the model gives it no scale. Add --calibration X.npy, some real inputs."
            )
        low, high = pair.limits
        strengths = torch.linspace(0.1, 0.5, _NOISE_INPUTS).reshape(-1, *[1] * len(model_input.shape))
        noise = torch.randn(_NOISE_INPUTS, *model_input.shape, generator=generator) * strengths
        samples.append(((noise + 0.5) * (high - low) + low).clamp(low, high))
    return tuple(samples)


class ActivationScales:
    def __init__(self, graph: FloatGraph, samples: Samples, is_calibrated: bool, dtype: str = "int8") -> None:
        self.dtype = dtype  # of the tensors that the scales are for
        self._graph = graph
        self._has_enough_inputs = is_calibrated and len(samples[0]) >= _FEWEST_INPUTS_FOR_A_MEAN
        self._observed = statistics.observe(graph, samples)
        self._input_samples = dict(zip(graph.inputs, samples))
        self.from_samples: list[Node] = []  # the nodes that were asked for, and that no QDQ file has a scale for

    def choose(self, node: Node) -> Quantization:
        if isinstance(node, SensorInput):
            return Quantization(node.step, 0 if self.dtype == "int16" else node.encoding.zero_point)
        pair = qdq_pair_after(self._graph, node) or self._qdq_pair_that_bounds(node)
        if pair is not None:
            return self.of_pair(pair)
        self.from_samples.append(node)
        return self._from_statistics(node)

    def holds(self, pair: QdqPair) -> bool:
        """Whether the type has all the pair's steps. A fake quantizer of torch's may have any number of them."""
        zero_point = 0 if self.dtype == "int16" else pair.zero_point
        lowest, highest = (round(limit / pair.scale) + zero_point for limit in pair.limits)
        limits = np.iinfo(self.dtype)
        return bool(limits.min <= lowest and highest <= limits.max)

    def of_pair(self, pair: QdqPair) -> Quantization:
        """int16 holds the pair's steps on both sides of zero, so it needs no zero point for them."""
        if not self.holds(pair):
            return Quantization.covering(*pair.limits, self.dtype)
        return Quantization(pair.scale, 0 if self.dtype == "int16" else pair.zero_point)

    def choose_for_operand(self, node: Node) -> Quantization:
        """For a result that is in the file already, and is needed in another type."""
        source = _ahead_of_moves(node)
        return self.of_pair(source) if isinstance(source, QdqPair) else self.choose(node)

    def _qdq_pair_that_bounds(self, node: Node) -> QdqPair | None:
        """An earlier pair whose range the node's result cannot leave.

        A clamp stays within its operand's range. So does a mean, but a calibration tells a narrower one for that.
        """
        is_clamp = type(node) in (Activation, Clamp)
        if not is_clamp and (builtin_kind(node) != "MEAN" or self._has_enough_inputs):
            return None
        source = _ahead_of_moves(node.inputs[0])
        return source if isinstance(source, QdqPair) else self._qdq_pair_that_bounds(source)

    def _lossless_step(self, node: Input) -> float | None:
        """A step that encodes the calibration exactly. In int16 it leaves up to three bits of headroom."""
        bit_counts = (13, 14, 15, 16) if self.dtype == "int16" else (8,)
        steps = (statistics.lossless_step(node, self._input_samples[node], bits) for bits in bit_counts)
        return next(filter(None, steps), None)

    def _from_statistics(self, node: Node) -> Quantization:
        chain = _sharing_chain(self._graph, node)
        # The parts of a concatenation must be quantized alike, so each takes the range of the whole.
        concatenations = [later for later in chain if isinstance(glue_op(later), ops.Concat)]
        measured = concatenations[-1] if concatenations else node
        lossless_step = self._lossless_step(measured) if isinstance(measured, Input) else None
        if lossless_step:
            return Quantization(lossless_step, zero_point=0)

        observed = self._observed[measured]
        low = float(observed.low.min())
        high = float(observed.high.max())
        floor, ceiling = clamp_limits(measured)
        if self.dtype == "int16":  # its steps are so fine that no outlier needs to saturate
            low = max(low * _INT16_HEADROOM, floor)
            high = min(high * _INT16_HEADROOM, ceiling)
            return Quantization.covering(low, high, self.dtype)

        times_at_peak = int((observed.largest == observed.largest.max()).sum())
        if times_at_peak > 2:  # a peak that recurs is a bound, such as an image's white, and needs no headroom
            return Quantization.covering(low, high)

        is_output = any(output.node is chain[-1] for output in self._graph.outputs)
        if not is_output:  # outliers may saturate, unless they are the model's answer
            limit = observed.best_limit
            low = max(low, -limit)
            high = min(high, limit)
        headroom = statistics.headroom(observed.count)
        return Quantization.covering(max(low * headroom, floor), min(high * headroom, ceiling))
