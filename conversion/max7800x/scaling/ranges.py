"""Choosing each channel's range: the float value that 128 stands for."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from bittrue.conversion.calibration import Samples
from bittrue.conversion.float_graph import statistics
from bittrue.conversion.float_graph.nodes import Network, Node, Pool, Sum, Weighted, diagonal, rows
from bittrue.conversion.max7800x.scaling import final_layers, weights
from bittrue.conversion.max7800x.scaling.shared_scales import tie
from bittrue.layers.arithmetic.training_mode import TOP

# How ranges compare within a cluster, given each channel's largest value, largest weight that makes it, and largest
# weight that reads it, all relative to the cluster's largest.
Profile = Callable[[Tensor, Tensor, Tensor], Tensor]
EQUALIZATIONS: dict[str | None, Profile] = {
    None: lambda value, making, reading: torch.ones_like(value),
    "the weights on both sides": lambda value, making, reading: (making / reading).sqrt(),
    "half the spread of the values": lambda value, making, reading: value.maximum(making).sqrt(),
    "the values": lambda value, making, reading: value.maximum(making),
}
# A larger range than the values need costs them precision, and may fit the weights to their power of two.
_STRETCHES = [2 ** (step / 6) for step in range(12)]
_FLOOR = 1e-6


class Scaler:
    def __init__(self, network: Network, samples: Samples, weight_bits: int) -> None:
        self.network, self.weight_bits, self._count = network, weight_bits, len(samples[0])
        self.observed = statistics.observe(network, samples)
        self._tie()
        while node := next((x for x in self.layers if self._is_stretched(x)), None):
            self._rescale(node)
        self.use_bits(dict.fromkeys(self.layers, weight_bits))
        self._grids = {node: statistics.grid_step(node, x) for node, x in zip(network.inputs, samples)}
        ceilings = [(self.ties.channels[x], torch.tensor(-x.ceiling / TOP)) for x in self.fitters if x.ceiling]
        self._caps = -self._largest(ceilings, -math.inf)
        self._needs = self._largest(
            (self.ties.values[node], peak.clamp(max=self.observed[node].limit) * self._headroom(node) / TOP)
            for node, peak in self._peaks.items()
        )

    def use_bits(self, wanted: Mapping[Weighted, int]) -> None:
        self.bits: dict[Any, int] = {node: weights.bits_of(node, wanted[node]) for node in self.layers}
        self.wide = final_layers.wide_layers(self.network, self.bits)
        self.fitters = {node: self.fitter(node, self.bits[node]) for node in self.layers if node.role != "copy"}

    def fitter(self, node: Weighted, bits: int) -> weights.Fitter:
        return weights.Fitter(node, bits, rows(self.observed[node.inputs[0]].power, node.channel_axis).mean(1))

    @property
    def layers(self) -> list[Weighted]:
        return [node for node in self.network.nodes if isinstance(node, Weighted)]

    def _largest(self, entries: Iterable[tuple[Tensor, Tensor]], start: float = 0.0) -> Tensor:
        """For each variable, the largest of the values that are listed with it."""
        found = torch.full((self.ties.count,), start)
        for variables, values in entries:
            found.scatter_reduce_(0, variables.flatten(), values.float().expand(variables.shape).flatten(), "amax")
        return found

    def _tie(self) -> None:
        self.ties = tie(self.network, self.observed)
        self._peaks: dict[Node, Tensor] = {}
        for node in self.network.nodes:
            if isinstance(node, Sum) or node in self.ties.channels:
                reader, seen = self.network.only_reader(node), self.observed[node]
                only_positive = isinstance(reader, Weighted) and reader.role == "copy" and reader.function == "ReLU"
                self._peaks[node] = seen.high.relu() if only_positive else seen.peak
        self._reach = self._largest((self.ties.values[node], peak) for node, peak in self._peaks.items())

    def _is_stretched(self, node: Weighted) -> bool:
        """Whether its results share a scale with larger values, so that saturation would not hold its ceiling."""
        return node.ceiling is not None and float(self._reach[self.ties.channels[node]].max()) > node.ceiling * 1.00001

    def _rescale(self, node: Weighted) -> None:
        layer = diagonal(node, f"{node.name}_rescale", node.origin, torch.ones(len(node.weight)), kind=node.kind)
        self.network.append_to(node, layer)
        self.network.note(node.origin, "its limit needs a scale of its own, and changing that costs a layer")
        self.observed[layer] = self.observed[node]
        self._tie()

    def _headroom(self, node: Node) -> float:
        """Other inputs go further than those seen, the more so the fewer values a channel was seen to take."""
        positions = math.prod(node.shape) / node.shape[getattr(node, "channel_axis", 0)] if node.shape else 1
        return 1 + 1.25 * (self._count * positions) ** -0.25

    def _shape(self, cluster: Tensor, ranges: Tensor, profile: Profile) -> Tensor:
        """The smallest ranges of this profile that hold the cluster's values."""

        def relative(values: Tensor) -> Tensor:
            return (values / values.max().clamp(min=1e-30)).clamp(min=_FLOOR)

        makers, readers = self._neighbours(cluster)
        channels, columns = self.ties.channels, self.ties.columns
        making = self._largest((channels[x], relative(self.fitters[x].row_peaks(ranges[columns[x]]))) for x in makers)
        reading = self._largest(
            (columns[x], relative(self.fitters[x].column_peaks(ranges[channels[x]]))) for x in readers
        )
        needs = self._needs[cluster]
        if not needs.any():
            return torch.ones_like(needs)
        value = relative(needs).where(needs > 0, 1.0 if not makers else _FLOOR)  # an input may yet come alive
        shape = profile(value, relative(making[cluster]) if makers else value, relative(reading[cluster]))
        return shape * (needs / shape).max()

    def _neighbours(self, cluster: Tensor) -> tuple[list[Weighted], list[Weighted]]:
        inside = torch.zeros(self.ties.count, dtype=torch.bool).index_fill_(0, cluster, True)
        return (
            [node for node in self.fitters if inside[self.ties.channels[node]].any()],
            [node for node in self.fitters if inside[self.ties.columns[node]].any()],
        )

    def averages(self, cluster: Tensor) -> list[Node]:
        pools = (node for node in self.network.nodes if isinstance(node, Pool) and node.op.kind == "avg")
        return [node for node in pools if torch.isin(self.ties.values[node], cluster).any()]

    def _noise(self, ranges: Tensor, rounders: Iterable[Node], layers: Iterable[Weighted]) -> float:
        """An estimate of the relative noise from rounding these nodes' results and these layers' weights."""
        channels, columns = self.ties.channels, self.ties.columns
        steps = {x: ranges[channels.get(x, self.ties.values[x])].double() / 128 for x in rounders}
        powers = [(x, float(step.square().mean()) / 12) for x, step in steps.items()]
        powers += [(x, self.fitters[x].fit(ranges[columns[x]], ranges[channels[x]])[0]) for x in layers]
        return sum(power * self.observed[node].sensitivity for node, power in powers)

    def _lossless(self, cluster: Tensor) -> float | None:
        """The range that keeps an input's own integers, if they are such and share their scale with nothing else."""
        for node, step in self._grids.items():
            if step and self.ties.channels[node][0] in cluster:
                sharers = [x for x in self._peaks if torch.isin(self.ties.values[x], cluster).any()]
                return 128 * step if sharers == [node] else None
        return None

    def ranges(self, profile: Profile) -> Tensor:
        """A range for each variable. Clusters are settled in order, each against its neighbours as they then are."""
        ranges = torch.zeros(self.ties.count)
        for cluster in self.ties.clusters:
            ranges[cluster] = self._caps[cluster].clamp(max=float(self._needs[cluster].max()) or 1.0)
        for cluster in self.ties.clusters:
            ranges[cluster] = self._shape(cluster, ranges, profile).minimum(self._caps[cluster])
        for cluster in self.ties.clusters:
            if lossless := self._lossless(cluster):
                ranges[cluster] = lossless
            else:
                self._stretch(cluster, ranges, self._shape(cluster, ranges, profile))
        return ranges

    def _stretch(self, cluster: Tensor, ranges: Tensor, least: Tensor) -> None:
        makers, readers = self._neighbours(cluster)
        rounders = [x for x, own in self.ties.channels.items() if own[0] in cluster and x not in self.wide]
        rounders += self.averages(cluster)
        noises = []
        for stretch in _STRETCHES:
            ranges[cluster] = (least * stretch).minimum(self._caps[cluster])
            noises.append((self._noise(ranges, rounders, dict.fromkeys(makers + readers)), stretch))
        ranges[cluster] = (least * min(noises)[1]).minimum(self._caps[cluster])

    def narrowed(self, ranges: Tensor, cluster: Tensor, factor: float) -> Tensor:
        """Smaller ranges for one cluster. Wide layers that read it are fitted again, as their range is free."""
        ranges = ranges.index_put((cluster,), ranges[cluster] * factor)
        wide = [self.ties.channels[node][0] for node in self._neighbours(cluster)[1] if node in self.wide]
        for other in self.ties.clusters:
            if any(variable in other for variable in wide):
                self._stretch(other, ranges, ranges[other] / 2)
        return ranges
