"""A plan of the chip's scales as a network whose weights `rounding/` can refit. Its units are those of training."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from bittrue.conversion.float_graph.nodes import Node, Weighted
from bittrue.conversion.max7800x.scaling import learned, tuning, weights
from bittrue.conversion.max7800x.scaling.ranges import Scaler
from bittrue.conversion.max7800x.scaling.tuning import Plan
from bittrue.conversion.max7800x.scaling.weights import ScaledWeights
from bittrue.conversion.rounding.network import Grid, Parameters, QuantizedNetwork
from bittrue.layers.arithmetic import quantizer

_STEP_FACTORS = (1.0, 0.5, 2.0)  # the exponent that is best for the nearest integers, and its neighbours


def _as_parameters(scaled: ScaledWeights) -> Parameters:
    step = 2.0 ** (1 - scaled.bits - scaled.exponent)
    return Parameters(scaled.weight, scaled.bias, torch.full((len(scaled.weight),), step))


class ChipNetwork(QuantizedNetwork):
    gains_only_on_weights = False  # a refit also makes up for truncated averages and coarse biases

    def __init__(
        self, scaler: Scaler, plan: Plan, quantiles: Mapping[Node, float], came_quantized: Collection[Weighted]
    ) -> None:
        """`quantiles` are those that a policy sets. Layers that `came_quantized` are refitted only for fewer bits,
        and only if those do not hold their integers.
        """
        self._scaler = scaler
        self._plan = plan
        self._quantiles = quantiles
        self.graph = scaler.graph
        self.parameters = {layer: _as_parameters(scaled) for layer, scaled in plan.layers.items()}
        self.refittable = []
        kept = learned.layers_with_learned_integers(scaler, plan)
        for layer, scaled in plan.layers.items():
            if layer.role == "trained" and layer not in kept and (layer not in came_quantized or scaled.bits < 8):
                self.refittable.append([layer])  # each call has its own copy of the weights

    def plan_with(self, parameters: Mapping[Weighted, Parameters]) -> Plan:
        refitted = {layer: self._as_scaled(layer, own) for layer, own in parameters.items()}
        return replace(self._plan, layers=self._plan.layers | refitted)

    def _as_scaled(self, layer: Weighted, parameters: Parameters) -> ScaledWeights:
        bits = self._scaler.bits[layer]
        exponent = 1 - bits - round(math.log2(parameters.steps[0]))
        return ScaledWeights(parameters.weight, parameters.bias, exponent, bits)

    def _as_trained(self, layer: Weighted, parameters: Parameters) -> ScaledWeights:
        """With the exponent that the chip layer's quantizer will derive from the values."""
        scaled = self._as_scaled(layer, parameters)
        weight, bias, quantile = weights.for_training(scaled, scaled.bits)
        exponent = quantizer.weight_exponent(weight, bias, scaled.bits, self._quantiles.get(layer) or quantile)
        return ScaledWeights(weight, bias, int(exponent), scaled.bits)

    def float_parameters(self, layer: Weighted) -> Parameters:
        _, output_ranges = self._scaler.ranges_around(layer, self._plan.ranges)
        bias = None if layer.bias is None else layer.bias / output_ranges
        exponent = self._as_trained(layer, self.parameters[layer]).exponent
        return _as_parameters(replace(self._plan.layers[layer], bias=bias, exponent=exponent))

    def unit(self, node: Node) -> Tensor:
        return self._plan.ranges[self._scaler.slots.of_values[node]]

    def grid(self, layer: Weighted) -> Grid:
        bits = self._scaler.bits[layer]
        has_fixed_exponent = bits == 8 or layer in self._quantiles
        factors = torch.tensor((1.0,) if has_fixed_exponent else _STEP_FACTORS)
        steps = factors.outer(self.float_parameters(layer).steps)
        limit = 2 ** (bits - 1)
        return Grid(steps, -limit, limit - 1, holds_bias=True, has_one_step=True)

    def rounded(self, layer: Weighted, parameters: Parameters) -> tuple[Tensor, Tensor | None]:
        scaled = self._as_trained(layer, parameters)
        bias = None if scaled.bias is None else weights.rounded(scaled.bias, scaled.bits, scaled.exponent)
        return weights.rounded(scaled.weight, scaled.bits, scaled.exponent), bias

    def activate(self, layer: Weighted, accumulators: Tensor) -> Tensor:
        return tuning.layer_result(self._scaler, layer, accumulators)

    def compute(self, node: Node, operands: list[Tensor]) -> Tensor:
        return tuning.unweighted_result(node, operands, self.unit(node))
