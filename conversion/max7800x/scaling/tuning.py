"""Trying equalization and bias correction, and keeping what measures best."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bittrue.conversion.calibration import Samples
from bittrue.conversion.float_graph.nodes import Input, Node, Pool, Sum, Weighted, rows
from bittrue.conversion.max7800x.scaling import weights
from bittrue.conversion.max7800x.scaling.ranges import EQUALIZATIONS, Scaler
from bittrue.conversion.max7800x.scaling.weights import Scaled
from bittrue.layers.arithmetic import kernels
from bittrue.layers.arithmetic.training_mode import TOP
from bittrue.precision.noise import decibels, relative_noise

_TIGHTER = [2 ** (-step / 6) for step in range(1, 13)]
_HOPELESS = 3  # times the least noise so far: tighter ranges only saturate more


@dataclass(frozen=True)
class Plan:
    ranges: Tensor  # for each variable
    layers: dict[Weighted, Scaled]
    equalization: str | None
    corrects_biases: bool = False
    noise: float = 0.0  # of the outputs, relative to their power


def _to_bytes(x: Tensor) -> Tensor:
    return torch.floor(x * 128 + 0.5) / 128


def _trial(scaler: Scaler, plan: Plan, probe: Samples) -> Plan:
    """Run the plan beside the float model, in the units of training. Biases are corrected on the way if it says so.

    A layer's bias then makes up for the mean error of all before it: rounded weights, and truncated averages.
    """
    network, layers = scaler.network, dict(plan.layers)
    ends = {output.node for output in network.outputs}
    chip, noise = dict[Node, Tensor](), 0.0
    for node, operands, exact in network.walk(probe):
        inputs, ranges = [chip[source] for source in node.inputs], plan.ranges[scaler.ties.values[node]]
        if isinstance(node, Input):
            y = _to_bytes(exact / ranges).clamp(-1, TOP)
        elif isinstance(node, Weighted) and node.role != "copy":
            scaled, bits = layers[node], layers[node].bits
            y = node.sums(inputs[0], weights.rounded(scaled.weight, bits, scaled.exponent), None)
            if scaled.bias is not None:
                axis, bias = node.channel_axis or 1, scaled.bias
                if plan.corrects_biases:
                    bias = rows(node.sums(operands[0], node.weight, node.bias) / ranges - y, axis).mean(1)
                    layers[node] = replace(scaled, bias=bias)
                y = (y.movedim(axis, -1) + weights.rounded(bias, bits, scaled.exponent)).movedim(-1, axis)
            if node not in scaler.wide:
                y = replace(node, ceiling=None).activate(_to_bytes(y)).clamp(-1, TOP)
        elif isinstance(node, Pool) and node.op.kind == "avg":
            y = kernels.round_mean(node.op, node.compute(inputs[0] * 128)) / 128
        else:
            y = node.compute(*inputs).clamp(-1, TOP) if isinstance(node, Sum) else node.compute(*inputs)
        chip[node] = y
        if node in ends:
            noise += relative_noise(exact, y * ranges) / len(ends)
    return replace(plan, layers=layers, noise=noise)


def _plan(scaler: Scaler, ranges: Tensor, equalization: str | None, corrects_biases: bool) -> Plan:
    ties = scaler.ties
    layers = {x: each.scaled(ranges[ties.columns[x]], ranges[ties.channels[x]]) for x, each in scaler.fitters.items()}
    return Plan(ranges, layers, equalization, corrects_biases)


def first_plan(scaler: Scaler) -> Plan:
    return _plan(scaler, scaler.ranges(EQUALIZATIONS[None]), None, corrects_biases=False)


def noise_with(scaler: Scaler, plan: Plan, probe: Samples, node: Weighted, bits: int) -> float:
    """The plan's noise, if this one layer had so many bits."""
    ranges = plan.ranges[scaler.ties.columns[node]], plan.ranges[scaler.ties.channels[node]]
    layers = plan.layers | {node: scaler.fitter(node, bits).scaled(*ranges)}
    return _trial(scaler, replace(plan, layers=layers, corrects_biases=True), probe).noise


def _tightened(scaler: Scaler, best: Plan, probe: Samples) -> Plan:
    """An average has the steps of its operands and a fraction of their range, and it dilutes what saturates."""
    for cluster in filter(scaler.averages, scaler.ties.clusters):
        start = best.ranges
        for factor in _TIGHTER:
            ranges = scaler.narrowed(start, cluster, factor)
            trial = _trial(scaler, _plan(scaler, ranges, best.equalization, corrects_biases=True), probe)
            if trial.noise > _HOPELESS * best.noise:
                break
            best = min(best, trial, key=lambda plan: plan.noise)
    return best


def _gain(plan: Plan, other: Plan) -> str:
    return f"{decibels(plan.noise) - decibels(other.noise):.1f} dB"


def best_plan(scaler: Scaler, probe: Samples) -> Plan:
    """Among equals the first wins, and the first uses neither technique."""
    plans: list[Plan] = []
    for name, profile in EQUALIZATIONS.items():
        ranges = scaler.ranges(profile)
        if not any(torch.allclose(ranges, other.ranges, rtol=1e-5, atol=0) for other in plans):
            plan = _plan(scaler, ranges, name, corrects_biases=False)
            plans += [_trial(scaler, each, probe) for each in (plan, replace(plan, corrects_biases=True))]
    chosen = min(plans, key=lambda plan: plan.noise)
    if chosen.equalization:
        gain = _gain(chosen, min(plans[:2], key=lambda plan: plan.noise))
        scaler.network.note("ranges", f"equalized across layers by {chosen.equalization}, which gains {gain}")
    best = _tightened(scaler, chosen, probe)
    if not best.corrects_biases:
        return best
    plain = _trial(scaler, _plan(scaler, best.ranges, best.equalization, corrects_biases=False), probe)
    if plain.noise <= best.noise:
        return plain
    scaler.network.note("biases", f"corrected for the mean error, which gains {_gain(best, plain)}")
    return best
