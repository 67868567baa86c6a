"""Finer accumulators for layers whose weights and results were both trained with few bits.

tflite-micro rounds a bias to the accumulator's steps, and rounds twice as it rescales. Where a step of the result is
only a few of the accumulator's, that often tips it to the next step, which at 4 bits is a large error. Multiplying the
weights' integers by a power of two changes no weight's value, and makes such errors that much rarer.
"""

import math

from bittrue.conversion.float_graph.graph import FloatGraph
from bittrue.conversion.float_graph.nodes import Weighted
from bittrue.conversion.tflite_micro.scales import qdq_pair_after

_MOST_STEPS = 64  # of a result that counts as coarse


def refine_accumulators(graph: FloatGraph) -> None:
    for layer in graph.nodes:
        if not isinstance(layer, Weighted) or layer.weight_scales is None:
            continue
        pair = qdq_pair_after(graph, layer)
        if pair is None or pair.step_count > _MOST_STEPS:
            continue
        integers = (layer.weight / layer.per_output(layer.weight_scales)).round()
        magnitude = max(float(integers.max()) + 1, -float(integers.min()))
        factor = 2 ** math.floor(math.log2(128 / magnitude))
        if factor > 1:
            layer.weight = integers * layer.per_output(layer.weight_scales)
            layer.weight_scales = layer.weight_scales / factor
            graph.note(
                layer.origin,
                f"its weights keep their values, as {factor} times their integers, so that the kernel tips fewer "
                "results to the next step",
            )
