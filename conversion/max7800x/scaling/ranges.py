"""Choosing the range of each slot, one cluster of slots after the other.

Within a cluster, an "equalization" says how the ranges compare. They are then made just large enough for the values
that were seen, and enlarged by the factor with which the estimated noise is least: a larger range costs the values
precision, but may fit the weights better to their power of two.
"""

import math
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from bittrue.conversion.calibration import Samples
from bittrue.conversion.float_graph import statistics
from bittrue.conversion.float_graph.channels import channel_rows
from bittrue.conversion.float_graph.graph import FloatGraph
from bittrue.conversion.float_graph.nodes import Node, Pooling, Sum, Weighted
from bittrue.conversion.max7800x.diagonal import diagonal_layer
from bittrue.conversion.max7800x.scaling import final_layers, weights
from bittrue.conversion.max7800x.scaling.shared_scales import assign_slots
from bittrue.conversion.max7800x.scaling.weights import WeightFitter
from bittrue.conversion.sensor.keeping import SensorInput
from bittrue.layers.arithmetic.training_mode import TOP

# An equalization gives the relative ranges of a cluster's slots. For each slot it gets the largest value, the largest
# weight that produces it and the largest weight that reads it, each relative to the largest in the cluster.
Equalization = Callable[[Tensor, Tensor, Tensor], Tensor]
EQUALIZATIONS: dict[str | None, Equalization] = {
    None: lambda value, producing, reading: torch.ones_like(value),
    "the weights on both sides": lambda value, producing, reading: (producing / reading).sqrt(),
    "half the spread of the values": lambda value, producing, reading: value.maximum(producing).sqrt(),
    "the values": lambda value, producing, reading: value.maximum(producing),
}
_ENLARGEMENTS = [2 ** (step / 6) for step in range(12)]
_LEAST_RELATIVE = 1e-6


def _relative(values: Tensor) -> Tensor:
    return (values / values.max().clamp(min=1e-30)).clamp(min=_LEAST_RELATIVE)


class Scaler:
    """What is known about a graph's values and weights, from which `ranges` chooses. Making one may add layers."""

    def __init__(self, graph: FloatGraph, samples: Samples, weight_bits: int) -> None:
        self.graph = graph
        self.weight_bits = weight_bits
        self.observed = statistics.observe(graph, samples)
        self._input_count = len(samples[0])
        self._lossless_steps = {
            node: node.step if isinstance(node, SensorInput) else statistics.lossless_step(node, inputs)
            for node, inputs in zip(graph.inputs, samples)
        }

        self._assign_slots()
        while blocked := [layer for layer in self.layers if self._cannot_saturate_at_ceiling(layer)]:
            self._add_rescaling_layer(blocked[0])
        self.use_bits(dict.fromkeys(self.layers, weight_bits))

        # A ceiling is realized by saturation, so it is an upper bound for the range.
        negated_bounds = [
            (self.slots.of_channels[layer], torch.tensor(-layer.ceiling / TOP))
            for layer in self.fitters
            if layer.ceiling
        ]
        self._upper_bounds = -self._largest_by_slot(negated_bounds, default=-math.inf)
        self._needed_ranges = self._largest_by_slot(
            (self.slots.of_values[node], peak.clamp(max=self.observed[node].best_limit) * self._headroom(node) / TOP)
            for node, peak in self._peaks.items()
        )

    @property
    def layers(self) -> list[Weighted]:
        return [node for node in self.graph.nodes if isinstance(node, Weighted)]

    def use_bits(self, wanted: Mapping[Weighted, int]) -> None:
        self.bits = {layer: weights.bits_of(layer, wanted[layer]) for layer in self.layers}
        self.wide = final_layers.wide_layers(self.graph, self.bits)
        self.fitters = {layer: self.fitter(layer, self.bits[layer]) for layer in self.layers if layer.role != "copy"}

    def fitter(self, layer: Weighted, bits: int) -> WeightFitter:
        input_power = channel_rows(self.observed[layer.inputs[0]].power, layer.channel_axis).mean(1)
        return WeightFitter(layer, bits, input_power)

    def ranges_around(self, layer: Weighted, ranges: Tensor) -> tuple[Tensor, Tensor]:
        """The ranges of the layer's input channels, and those of its output channels."""
        return ranges[self.slots.of_input_channels[layer]], ranges[self.slots.of_channels[layer]]

    def needed_range(self, cluster: Tensor) -> float:
        """The least range that holds the values of all the cluster's slots."""
        return float(self._needed_ranges[cluster].max()) or 1.0

    def upper_bound(self, cluster: Tensor) -> float:
        """The largest range at which saturation still stands in for each of the cluster's ceilings."""
        return float(self._upper_bounds[cluster].min())

    def average_poolings(self, cluster: Tensor) -> list[Node]:
        averages = [node for node in self.graph.nodes if isinstance(node, Pooling) and node.op.kind == "avg"]
        return [node for node in averages if torch.isin(self.slots.of_values[node], cluster).any()]

    def holds_sensor_integers(self, cluster: Tensor) -> bool:
        """Whether the cluster's range is that of a sensor, which nothing may change."""
        kept = [node for node in self.graph.inputs if isinstance(node, SensorInput)]
        return any(self.slots.of_channels[node][0] in cluster for node in kept)

    def ranges(self, equalization: Equalization) -> Tensor:
        """A range for each slot. A cluster's best ranges depend on its neighbours', so there are three passes."""
        ranges = torch.zeros(self.slots.count)
        for cluster in self.slots.clusters:
            ranges[cluster] = self._upper_bounds[cluster].clamp(max=self.needed_range(cluster))
        for cluster in self.slots.clusters:
            ranges[cluster] = self._equalized(cluster, ranges, equalization).minimum(self._upper_bounds[cluster])
        for cluster in self.slots.clusters:
            lossless = self._lossless_range(cluster)
            if lossless is None:
                self._enlarge(cluster, ranges, smallest=self._equalized(cluster, ranges, equalization))
            else:
                ranges[cluster] = lossless
        return ranges

    def narrowed(self, ranges: Tensor, cluster: Tensor, factor: float) -> Tensor:
        """A copy with smaller ranges for one cluster. Wide layers that read it get new ones, as theirs cost nothing."""
        ranges = ranges.index_put((cluster,), ranges[cluster] * factor)
        wide_slots = [self.slots.of_channels[layer][0] for layer in self._readers(cluster) if layer in self.wide]
        for other in self.slots.clusters:
            if any(slot in other for slot in wide_slots):
                self._enlarge(other, ranges, smallest=ranges[other] / 2)
        return ranges

    def _largest_by_slot(self, entries: Iterable[tuple[Tensor, Tensor]], default: float = 0.0) -> Tensor:
        """For each slot, the largest value that is listed with it. An entry has slots, and a value for each."""
        largest = torch.full((self.slots.count,), default)
        for slots, values in entries:
            largest.scatter_reduce_(0, slots.flatten(), values.float().expand(slots.shape).flatten(), "amax")
        return largest

    def _assign_slots(self) -> None:
        self.slots = assign_slots(self.graph, self.observed)
        self._peaks: dict[Node, Tensor] = {}  # of the nodes that can saturate
        for node in self.graph.nodes:
            if isinstance(node, Sum) or node in self.slots.of_channels:
                reader = self.graph.only_reader(node)
                only_relu_follows = isinstance(reader, Weighted) and reader.role == "copy" and reader.function == "ReLU"
                observed = self.observed[node]
                self._peaks[node] = observed.high.relu() if only_relu_follows else observed.peak
        self._slot_peaks = self._largest_by_slot(
            (self.slots.of_values[node], peak) for node, peak in self._peaks.items()
        )

    def _cannot_saturate_at_ceiling(self, layer: Weighted) -> bool:
        """Whether the layer's results share a range with values that are larger than its ceiling."""
        if layer.ceiling is None:
            return False
        return float(self._slot_peaks[self.slots.of_channels[layer]].max()) > layer.ceiling * 1.00001

    def _add_rescaling_layer(self, layer: Weighted) -> None:
        unit_gains = torch.ones(len(layer.weight))
        rescaling = diagonal_layer(layer, f"{layer.name}_rescale", layer.origin, unit_gains, kind=layer.kind)
        self.graph.insert_after(layer, rescaling)
        self.graph.note(layer.origin, "its limit needs a scale of its own, and changing that costs a layer")
        self.observed[rescaling] = self.observed[layer]
        self._assign_slots()

    def _headroom(self, node: Node) -> float:
        values_per_channel = math.prod(node.shape) / node.shape[node.channel_axis] if node.shape else 1
        return statistics.headroom(self._input_count * values_per_channel)

    def producers(self, cluster: Tensor) -> list[Weighted]:
        is_member = self._membership(cluster)
        return [layer for layer in self.fitters if is_member[self.slots.of_channels[layer]].any()]

    def _readers(self, cluster: Tensor) -> list[Weighted]:
        is_member = self._membership(cluster)
        return [layer for layer in self.fitters if is_member[self.slots.of_input_channels[layer]].any()]

    def _membership(self, cluster: Tensor) -> Tensor:
        return torch.zeros(self.slots.count, dtype=torch.bool).index_fill_(0, cluster, True)

    def _equalized(self, cluster: Tensor, ranges: Tensor, equalization: Equalization) -> Tensor:
        """The smallest ranges in the equalization's proportions that hold the cluster's values."""
        needed = self._needed_ranges[cluster]
        if not needed.any():
            return torch.ones_like(needed)
        outputs = self.slots.of_channels
        inputs = self.slots.of_input_channels
        producers = self.producers(cluster)
        producing = self._largest_by_slot(
            (outputs[layer], _relative(self.fitters[layer].peaks_by_output(ranges[inputs[layer]])))
            for layer in producers
        )
        reading = self._largest_by_slot(
            (inputs[layer], _relative(self.fitters[layer].peaks_by_input(ranges[outputs[layer]])))
            for layer in self._readers(cluster)
        )
        # A layer's channel that was always zero is taken to be dead. One of the model's input may yet come alive.
        value = torch.where(needed > 0, _relative(needed), _LEAST_RELATIVE if producers else 1.0)
        proportions = equalization(
            value, _relative(producing[cluster]) if producers else value, _relative(reading[cluster])
        )
        return proportions * (needed / proportions).max()

    def _lossless_range(self, cluster: Tensor) -> float | None:
        """The range that keeps an input's own integers, if it has such and shares its range with nothing else."""
        for model_input, step in self._lossless_steps.items():
            if step and self.slots.of_channels[model_input][0] in cluster:
                sharers = [node for node in self._peaks if torch.isin(self.slots.of_values[node], cluster).any()]
                return 128 * step if sharers == [model_input] else None
        return None

    def _enlarge(self, cluster: Tensor, ranges: Tensor, smallest: Tensor) -> None:
        """Set the cluster's entries in `ranges` to the multiple of `smallest` that has the least estimated noise."""
        layers = list(dict.fromkeys(self.producers(cluster) + self._readers(cluster)))
        rounded = [
            node for node, slots in self.slots.of_channels.items() if slots[0] in cluster and node not in self.wide
        ]
        rounded += self.average_poolings(cluster)
        trials = []
        for factor in _ENLARGEMENTS:
            ranges[cluster] = (smallest * factor).minimum(self._upper_bounds[cluster])
            trials.append((self._estimated_noise(ranges, rounded, layers), factor))
        _, best_factor = min(trials)
        ranges[cluster] = (smallest * best_factor).minimum(self._upper_bounds[cluster])

    def _estimated_noise(self, ranges: Tensor, rounded: Iterable[Node], layers: Iterable[Weighted]) -> float:
        """The relative noise from rounding the results of the `rounded` nodes, and the weights of the `layers`."""
        noises = []
        for node in rounded:
            steps = ranges[self.slots.of_channels.get(node, self.slots.of_values[node])].double() / 128
            noises.append(float(steps.square().mean()) / 12 * self.observed[node].sensitivity)
        for layer in layers:
            power, _ = self.fitters[layer].least_noise(*self.ranges_around(layer, ranges))
            noises.append(power * self.observed[layer].sensitivity)
        return sum(noises)
