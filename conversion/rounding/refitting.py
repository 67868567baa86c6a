"""Refitting a network's layers in order, and keeping new weights only where they lower the noise on unseen inputs."""

import hashlib
import math
import random
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from bittrue.conversion.calibration import Samples
from bittrue.conversion.float_graph import statistics
from bittrue.conversion.float_graph.nodes import Input, Node, Weighted
from bittrue.conversion.rounding import patches
from bittrue.conversion.rounding.network import Parameters, QuantizedNetwork
from bittrue.conversion.rounding.patches import Examples
from bittrue.conversion.rounding.solver import LayerFit
from bittrue.precision.noise import decibels, energy, relative_noise

_FEWEST_INPUTS = 8
_UNSEEN_SHARE = 4  # one input in so many is kept from the fit
_DAMPINGS = (0.3, 0.01)
_DAMPINGS_FOR_FEW_BITS = (1.0, 0.1, 0.01)
_LEAST_GAIN = 0.5  # in dB. A smaller one may be chance
_LEAST_POSSIBLE_GAIN = 2.0  # in dB, with unrounded weights. Below it, a refit is not worth its time


class Refitted(NamedTuple):
    parameters: dict[Weighted, Parameters]  # of the layers that have new ones
    unseen: Samples  # the inputs that no fit has used, on which alone the noise may be measured


def refit(network: QuantizedNetwork, samples: Samples) -> Refitted | None:
    """None if the network is best left as it is. Otherwise the gain is noted in the graph."""
    indices = _distinct_inputs(samples)
    if not network.refittable or len(indices) < _FEWEST_INPUTS:
        return None
    random.Random(0).shuffle(indices)
    unseen_count = len(indices) // _UNSEEN_SHARE
    unseen = _affordable(network, samples, indices[:unseen_count])
    snr_before = _Pass(network).output_snr(unseen)
    if snr_before == math.inf:
        return None
    if network.gains_only_on_weights and _UnroundedPass(network).output_snr(unseen) < snr_before + _LEAST_POSSIBLE_GAIN:
        return None

    to_fit = _affordable(network, samples, indices[unseen_count:])
    refitting = _RefittingPass(network, to_fit, unseen)
    gain = refitting.run() - snr_before
    if not refitting.refitted or not gain >= _LEAST_GAIN:  # also if the gain is NaN
        return None
    network.graph.note(
        "weights",
        f"those of {len(refitting.refitted)} layer(s) are refitted and rounded with error feedback, which gains "
        f"{gain:.1f} dB on {len(unseen[0])} calibration inputs that the fit has not seen",
    )
    return Refitted(refitting.refitted, unseen)


def _distinct_inputs(samples: Samples) -> list[int]:
    """The index of each input's first occurrence. A copy of one that the fit has seen would be no test of it."""
    indices: dict[bytes, int] = {}
    for index, parts in enumerate(zip(*samples)):
        content = b"".join(part.numpy().tobytes() for part in parts)
        indices.setdefault(hashlib.sha256(content).digest(), index)
    return list(indices.values())


def _affordable(network: QuantizedNetwork, samples: Samples, indices: list[int]) -> Samples:
    chosen = indices[: statistics.affordable_inputs(network.graph)]
    return tuple(inputs[chosen] for inputs in samples)


class _Pass:
    """Runs the quantized network beside the float graph."""

    def __init__(self, network: QuantizedNetwork) -> None:
        self.network = network

    def weight_and_bias(self, layer: Weighted, operand: Tensor, exact_operand: Tensor) -> tuple[Tensor, Tensor | None]:
        return self.network.rounded(layer, self.network.parameters[layer])

    def walk(self, batch: Samples) -> Iterator[tuple[Node, Tensor, Tensor]]:
        """Each node, with its exact result and its quantized one."""
        network = self.network
        last_reader = {source: node for node in network.graph.nodes for source in node.inputs}
        results: dict[Node, Tensor] = {}
        for node, exact_operands, exact in network.graph.walk(batch):
            operands = exact_operands if isinstance(node, Input) else [results[source] for source in node.inputs]
            if isinstance(node, Weighted) and node in network.parameters:
                weight, bias = self.weight_and_bias(node, operands[0], exact_operands[0])
                results[node] = network.activate(node, node.accumulate(operands[0], weight, bias))
            else:
                results[node] = network.compute(node, operands)
            yield node, exact, results[node]
            for source in set(node.inputs):
                if last_reader[source] is node:
                    del results[source]

    def output_snr(self, batch: Samples, first_input: int = 0) -> float:
        """The outputs' signal-to-noise ratio in dB, from this input of the batch on."""
        outputs = {output.node for output in self.network.graph.outputs}
        noises = [
            relative_noise(exact[first_input:], found[first_input:] * self.network.unit(node))
            for node, exact, found in self.walk(batch)
            if node in outputs
        ]
        return decibels(sum(noises) / len(noises))


class _UnroundedPass(_Pass):
    """Only the activations are rounded."""

    def weight_and_bias(self, layer: Weighted, operand: Tensor, exact_operand: Tensor) -> tuple[Tensor, Tensor | None]:
        parameters = self.network.float_parameters(layer)
        return parameters.weight, parameters.bias


class _RefittingPass(_Pass):
    """Its batch has the inputs to fit to, and then the unseen ones."""

    def __init__(self, network: QuantizedNetwork, to_fit: Samples, unseen: Samples) -> None:
        super().__init__(network)
        self.refitted: dict[Weighted, Parameters] = {}
        self._batch = tuple(torch.cat(parts) for parts in zip(to_fit, unseen))
        self._fit_count = len(to_fit[0])
        with_weights = [calls for calls in network.refittable if calls[0].weight.any()]
        self._called_once = {calls[0] for calls in with_weights if len(calls) == 1}
        self._shared = [calls for calls in with_weights if len(calls) > 1]

    def run(self) -> float:
        """Returns the outputs' signal-to-noise ratio on the unseen inputs."""
        if self._shared:
            self._refit_shared_layers()
        return self.output_snr(self._batch, first_input=self._fit_count)

    def weight_and_bias(self, layer: Weighted, operand: Tensor, exact_operand: Tensor) -> tuple[Tensor, Tensor | None]:
        if layer in self._called_once:
            wanted = layer.accumulate(exact_operand, layer.weight, layer.bias) / self.network.unit(layer)
            better = self._better_parameters(layer, *self._examples(layer, operand, wanted))
            if better is not None:
                self.refitted[layer] = better
        return self.network.rounded(layer, self.refitted.get(layer, self.network.parameters[layer]))

    def _refit_shared_layers(self) -> None:
        """Weights that several calls share are fitted once, to examples from all of them.

        What a later call reads can depend on those very weights, so the operands are those of the float graph.
        """
        network = self.network
        calls_of = {call: calls for calls in self._shared for call in calls}
        gathered: dict[Weighted, tuple[Examples, Examples]] = {}
        for node, operands, _ in network.graph.walk(self._batch):
            if not isinstance(node, Weighted) or node not in calls_of:
                continue
            calls = calls_of[node]
            first = calls[0]
            wanted = node.accumulate(operands[0], first.weight, first.bias) / network.unit(node)
            operand = operands[0] / network.unit(node.inputs[0])
            gathered[node] = self._examples(node, operand, wanted, call_count=len(calls))
            if all(call in gathered for call in calls):
                to_fit, unseen = zip(*(gathered.pop(call) for call in calls))
                better = self._better_parameters(first, patches.joined(to_fit), patches.joined(unseen))
                if better is not None:
                    self.refitted |= {call: self._for_call(better, first, call) for call in calls}

    def _for_call(self, parameters: Parameters, first: Weighted, call: Weighted) -> Parameters:
        """The parameters that were fitted for the first call, for another. Its float bias may be another."""
        first_bias = self.network.float_parameters(first).bias
        own_bias = self.network.float_parameters(call).bias
        if parameters.bias is None or first_bias is None or own_bias is None:
            return replace(parameters, bias=own_bias)
        return replace(parameters, bias=parameters.bias + (own_bias - first_bias))

    def _examples(
        self, layer: Weighted, operand: Tensor, wanted: Tensor, call_count: int = 1
    ) -> tuple[Examples, Examples]:
        """Those to fit to, and the unseen ones."""
        sites = math.ceil(patches.enough_sites(layer) / call_count)
        count = self._fit_count
        to_fit = patches.examples(layer, operand[:count], wanted[:count], sites)
        unseen = patches.examples(layer, operand[count:], wanted[count:], sites)
        return to_fit, unseen

    def _better_parameters(self, layer: Weighted, to_fit: Examples, unseen: Examples) -> Parameters | None:
        """Those of the damping that does best on the unseen examples, or None if the layer's own do."""
        network = self.network
        grid = network.grid(layer)
        fit = LayerFit(network.float_parameters(layer), patches.groups_of(layer), grid, to_fit)
        best = None
        least_noise = self._layer_noise(layer, network.parameters[layer], unseen)
        for damping in _DAMPINGS_FOR_FEW_BITS if grid.is_coarse else _DAMPINGS:
            parameters = fit.solve(damping)
            noise = self._layer_noise(layer, parameters, unseen)
            if noise < least_noise:
                best = parameters
                least_noise = noise
        return best

    def _layer_noise(self, layer: Weighted, parameters: Parameters, unseen: Examples) -> float:
        found = patches.accumulators(layer, unseen.patches, *self.network.rounded(layer, parameters))
        activate = replace(layer, ceiling=None).activate  # the ceiling is not in the target's units
        return energy(activate(found) - activate(unseen.wanted))
