"""Keeping a torch model's learned scales on the chip, as far as it can hold them.

The chip has no zero points, gives a layer's weights one scale, and rescales a layer's result only by a power of two.
So a layer keeps both its weights' scale and its result's only if they were learned to suit that. Otherwise it can keep
one of the two. Both ways are tried, and either is used only if it comes closer to the model than the usual plan.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from bittrue.conversion.calibration import Samples
from bittrue.conversion.float_graph.nodes import Node, Weighted, is_nonnegative
from bittrue.conversion.from_torch_ao.model import TorchQuantizedModel
from bittrue.conversion.from_torch_ao.quantizer import Quantizer
from bittrue.conversion.max7800x.scaling import tuning, weights
from bittrue.conversion.max7800x.scaling.ranges import EQUALIZATIONS, Scaler
from bittrue.conversion.max7800x.scaling.tuning import Plan
from bittrue.files import listing

_ROUNDING_ERROR = 1e-4  # relative, of float32 values that are meant to be equal
_MOST_LISTED = 6


def _is_close(values: Tensor, others: Tensor | float) -> bool:
    others = torch.as_tensor(others)
    return bool(((values - others).abs() <= _ROUNDING_ERROR * others.abs().max()).all())


def _activation_range(node: Node, quantizer: Quantizer) -> float | None:
    """The range at which the chip has the quantizer's steps. None unless it then saturates at the same limits too."""
    return 128 * float(quantizer.scales) if quantizer.needs_no_zero_point(is_nonnegative(node)) else None


def _weight_step(scaler: Scaler, layer: Weighted) -> float | None:
    """The layer's one learned scale, if its weights are still multiples of that, which fit its bits."""
    scales = scaler.graph.given_weight_scales.get(layer.origin)
    if scales is None or layer.role != "trained":
        return None
    multiples = layer.weight / scales[0]
    limit = 2 ** (scaler.bits[layer] - 1)
    fits = _is_close(multiples, multiples.round().clamp(-limit, limit - 1))
    return float(scales[0]) if fits else None


def _range_for_weights(scaler: Scaler, cluster: Tensor, ranges: Tensor) -> float | None:
    """The least range that holds the cluster's values, and at which a layer that makes them keeps its integers."""
    for layer in scaler.producers(cluster):
        step = _weight_step(scaler, layer)
        input_ranges, _ = scaler.ranges_around(layer, ranges)
        if step is not None and _is_close(input_ranges, input_ranges[0]):
            unit = step * float(input_ranges[0])
            return unit * 2.0 ** math.ceil(math.log2(scaler.needed_range(cluster) / unit))
    return None


def _ranges(scaler: Scaler, quantizers: Mapping[Node, Quantizer], prefers_weights: bool) -> Tensor:
    ranges = scaler.ranges(EQUALIZATIONS[None])
    for cluster in scaler.slots.clusters:
        if scaler.holds_sensor_integers(cluster):
            continue
        members = [node for node in quantizers if torch.isin(scaler.slots.of_values[node], cluster).any()]
        wanted = {_activation_range(node, quantizers[node]) for node in members}
        for_activations = wanted.pop() if len(wanted) == 1 else None
        for_weights = _range_for_weights(scaler, cluster, ranges)
        chosen = (for_weights or for_activations) if prefers_weights else (for_activations or for_weights)
        if chosen is not None and chosen <= scaler.upper_bound(cluster) * (1 + _ROUNDING_ERROR):
            ranges[cluster] = chosen
    return ranges


def plan_with_learned_scales(scaler: Scaler, model: TorchQuantizedModel, usual: Plan, probe: Samples) -> Plan | None:
    """None if the usual plan is closer to the model."""
    quantizers = model.quantizers_in(scaler.graph, probe)
    expected = model.outputs(scaler.graph, probe)
    plans = []
    for prefers_weights in (False, True):
        ranges = _ranges(scaler, quantizers, prefers_weights)
        for corrects_biases in (False, True):
            plan = tuning.plan_for(scaler, ranges, None, corrects_biases)
            plans.append(tuning.measured(scaler, plan, probe, expected))
    best = min(plans, key=lambda plan: plan.noise)
    return best if best.noise < tuning.measured(scaler, usual, probe, expected).noise else None


def layers_with_learned_integers(scaler: Scaler, plan: Plan) -> list[Weighted]:
    """Those whose weights came quantized, and are not changed by the chip's rounding."""
    return [
        layer
        for layer, scaled in plan.layers.items()
        if _weight_step(scaler, layer)
        and _is_close(weights.rounded(scaled.weight, scaled.bits, scaled.exponent), scaled.weight)
    ]


def note_lost_scales(scaler: Scaler, model: TorchQuantizedModel, plan: Plan, probe: Samples) -> None:
    graph = scaler.graph
    kept_layers = layers_with_learned_integers(scaler, plan)
    for layer in scaler.layers:
        if layer.role == "trained" and layer.origin in graph.given_weight_scales and layer not in kept_layers:
            graph.note(
                layer.origin,
                f"its weights' scales are not kept, since the chip has {scaler.bits[layer]} bits and one scale for "
                "them, which a power of two ties to those of the layer's input and result",
            )

    quantizers = model.quantizers_in(graph, probe)
    kept = [
        node
        for node, quantizer in quantizers.items()
        if _is_close(plan.ranges[scaler.slots.of_values[node]], 128 * quantizer.scales)
    ]
    if not model.has_activation_scales or (kept and len(kept) == len(quantizers)):
        return
    origins = listing(dict.fromkeys(node.origin for node in kept), _MOST_LISTED)
    exceptions = f", except those of {origins}" if kept else ""
    graph.note(
        "activations",
        f"the model's scales are not kept{exceptions}, since the chip has no zero points, always has 8 bits, and "
        "rescales only by powers of two",
    )
