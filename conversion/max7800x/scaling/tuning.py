"""Trying equalizations, bias correction and narrower ranges on real inputs, and keeping what measures best."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bittrue.conversion.calibration import Samples
from bittrue.conversion.float_graph.channels import channel_rows
from bittrue.conversion.float_graph.nodes import Input, Node, Pooling, Sum, Weighted
from bittrue.conversion.max7800x.scaling import weights
from bittrue.conversion.max7800x.scaling.ranges import EQUALIZATIONS, Scaler
from bittrue.conversion.max7800x.scaling.weights import ScaledWeights
from bittrue.layers.arithmetic import kernels
from bittrue.layers.arithmetic.training_mode import TOP
from bittrue.precision.noise import decibels, relative_noise

_NARROWINGS = [2 ** (-step / 6) for step in range(1, 13)]
_HOPELESS = 3  # times the least noise so far: still narrower ranges would only saturate more


@dataclass(frozen=True)
class Plan:
    """All the numbers that the chip layers are built from."""

    ranges: Tensor  # for each slot
    layers: dict[Weighted, ScaledWeights]
    equalization: str | None
    corrects_biases: bool = False
    noise: float = 0.0  # of the outputs, relative to their power, once it has been measured


def plan_for(scaler: Scaler, ranges: Tensor, equalization: str | None, corrects_biases: bool) -> Plan:
    layers = {layer: fitter.scaled(*scaler.ranges_around(layer, ranges)) for layer, fitter in scaler.fitters.items()}
    return Plan(ranges, layers, equalization, corrects_biases)


def _round_to_8_bits(values: Tensor) -> Tensor:
    return torch.floor(values * 128 + 0.5) / 128


def layer_result(scaler: Scaler, layer: Weighted, accumulators: Tensor) -> Tensor:
    """What the chip makes of a layer's accumulators, in the units of training. Saturation stands in for any ceiling."""
    if layer in scaler.wide:
        return accumulators
    return replace(layer, ceiling=None).activate(_round_to_8_bits(accumulators)).clamp(-1, TOP)


def unweighted_result(node: Node, operands: list[Tensor], ranges: Tensor) -> Tensor:
    """The same for any other node, or a copy. An input's operand is the float model's."""
    if isinstance(node, Input):
        return _round_to_8_bits(node.compute(*operands) / ranges).clamp(-1, TOP)
    if isinstance(node, Pooling) and node.op.kind == "avg":
        return kernels.round_mean(node.op, node.compute(operands[0] * 128)) / 128
    if isinstance(node, Sum):
        return node.compute(*operands).clamp(-1, TOP)
    if isinstance(node, Weighted) and node.bias is not None:  # a copy with a constant channel
        return node.accumulate(operands[0], node.weight, node.bias.sign())
    return node.compute(*operands)


def measured(scaler: Scaler, plan: Plan, probe: Samples, expected: Sequence[Tensor] = ()) -> Plan:
    """Run the plan beside the float graph, in the units of training. Returns it with its noise.

    That is measured against the `expected` outputs, or if there are none against the float graph's.

    If the plan says so, its biases are corrected on the way. Each then makes up for the mean error of all that comes
    before it: rounded weights, and truncated averages.
    """
    layers = dict(plan.layers)
    output_nodes = {output.node for output in scaler.graph.outputs}
    expected_by_node = dict(zip((output.node for output in scaler.graph.outputs), expected))
    on_chip: dict[Node, Tensor] = {}
    noise = 0.0
    for node, exact_operands, exact in scaler.graph.walk(probe):
        operands = [on_chip[source] for source in node.inputs]
        ranges = plan.ranges[scaler.slots.of_values[node]]
        if isinstance(node, Weighted) and node.role != "copy":
            scaled = layers[node]
            axis = node.batch_channel_axis
            result = node.accumulate(operands[0], weights.rounded(scaled.weight, scaled.bits, scaled.exponent), None)
            if scaled.bias is not None:
                bias = scaled.bias
                if plan.corrects_biases:
                    wanted = node.accumulate(exact_operands[0], node.weight, node.bias) / ranges
                    bias = channel_rows(wanted - result, axis).mean(1)
                    layers[node] = replace(scaled, bias=bias)
                rounded_bias = weights.rounded(bias, scaled.bits, scaled.exponent)
                result = (result.movedim(axis, -1) + rounded_bias).movedim(-1, axis)
            result = layer_result(scaler, node, result)
        else:
            result = unweighted_result(node, exact_operands if isinstance(node, Input) else operands, ranges)
        on_chip[node] = result
        if node in output_nodes:
            noise += relative_noise(expected_by_node.get(node, exact), result * ranges) / len(output_nodes)
    return replace(plan, layers=layers, noise=noise)


def simplest_plan(scaler: Scaler) -> Plan:
    return plan_for(scaler, scaler.ranges(EQUALIZATIONS[None]), equalization=None, corrects_biases=False)


def noise_with_bits(scaler: Scaler, plan: Plan, probe: Samples, layer: Weighted, bits: int) -> float:
    """The plan's noise, if this one layer had so many bits."""
    scaled = scaler.fitter(layer, bits).scaled(*scaler.ranges_around(layer, plan.ranges))
    return measured(scaler, replace(plan, layers=plan.layers | {layer: scaled}, corrects_biases=True), probe).noise


def _narrowed_for_averages(scaler: Scaler, best: Plan, probe: Samples) -> Plan:
    """Average pooling keeps its input's scale, but fills only a part of that range, and it dilutes what saturates.

    So ahead of it, a narrower range than the values need may lower the noise.
    """
    for cluster in scaler.slots.clusters:
        if not scaler.average_poolings(cluster) or scaler.holds_sensor_integers(cluster):
            continue
        start = best.ranges
        for factor in _NARROWINGS:
            ranges = scaler.narrowed(start, cluster, factor)
            trial = measured(scaler, plan_for(scaler, ranges, best.equalization, corrects_biases=True), probe)
            if trial.noise > _HOPELESS * best.noise:
                break
            if trial.noise < best.noise:
                best = trial
    return best


def _gain_text(plan: Plan, baseline: Plan) -> str:
    return f"{decibels(plan.noise) - decibels(baseline.noise):.1f} dB"


def best_plan(scaler: Scaler, probe: Samples) -> Plan:
    """Equalization and bias correction are each used only if they lower the noise, and are then noted in the graph."""
    plans: list[Plan] = []
    for name, equalization in EQUALIZATIONS.items():
        ranges = scaler.ranges(equalization)
        if any(torch.allclose(ranges, earlier.ranges, rtol=1e-5, atol=0) for earlier in plans):
            continue
        plan = plan_for(scaler, ranges, name, corrects_biases=False)
        plans.append(measured(scaler, plan, probe))
        plans.append(measured(scaler, replace(plan, corrects_biases=True), probe))
    best = min(plans, key=lambda plan: plan.noise)  # the first among equals, which is the simplest
    if best.equalization:
        unequalized = min(plans[:2], key=lambda plan: plan.noise)
        gain = _gain_text(best, unequalized)
        scaler.graph.note("ranges", f"equalized across layers by {best.equalization}, which gains {gain}")

    best = _narrowed_for_averages(scaler, best, probe)
    if not best.corrects_biases:
        return best
    uncorrected = measured(scaler, plan_for(scaler, best.ranges, best.equalization, corrects_biases=False), probe)
    if uncorrected.noise <= best.noise:
        return uncorrected
    scaler.graph.note("biases", f"corrected for the mean error, which gains {_gain_text(best, uncorrected)}")
    return best
