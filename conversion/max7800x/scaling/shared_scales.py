"""Which values must have the same range.

Each channel that a layer makes starts with a slot of its own, since float weights absorb any positive factor. The slots
are followed through the graph, and merged where the chip treats values alike: in a sum, within a channel that a layer
reads, and within an output. Slot 0 stands for the zeros of padding, which fit any range.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from bittrue.conversion.float_graph.channels import channel_rows
from bittrue.conversion.float_graph.graph import FloatGraph
from bittrue.conversion.float_graph.nodes import Glue, Input, Node, Sum, Weighted
from bittrue.conversion.float_graph.statistics import Observed

_UNLIKE = 8  # an input's channels get ranges of their own only if their peaks differ by more than this factor


@dataclass(frozen=True)
class Slots:
    count: int
    of_values: dict[Node, Tensor]  # for every node, in its shape
    of_input_channels: dict[Weighted, Tensor]
    of_channels: dict[Node, Tensor]  # for the nodes that choose their scale: inputs, and layers other than copies
    # A cluster holds the slots that meet in the result of such a node, directly or through others. They are in the
    # order of the layers.
    clusters: list[Tensor]


class _DisjointSets:
    """Union-find on slots. A set is known by its lowest member, and slot 0 is never merged."""

    def __init__(self) -> None:
        self._parents: dict[int, int] = {}

    def _root(self, slot: int) -> int:
        while (parent := self._parents.get(slot, slot)) != slot:
            grandparent = self._parents.get(parent, parent)
            self._parents[slot] = grandparent
            slot = grandparent
        return slot

    def merge(self, slots: Iterable[int]) -> None:
        roots = {self._root(slot) for slot in slots if slot != 0}
        self._parents.update(dict.fromkeys(roots, min(roots, default=0)))

    def merge_pairs(self, first: Tensor, second: Tensor) -> None:
        """Merge each element of `first` with its counterpart in `second`."""
        base = int(second.max()) + 1
        pairs = first * base + second  # as one number each, so that repeated pairs can be dropped
        for pair in pairs[first != second].unique().tolist():
            self.merge(divmod(pair, base))

    def merge_within_channels(self, slots: Tensor, channel_axis: int) -> Tensor:
        """Returns one slot of each channel."""
        rows = channel_rows(slots, channel_axis)
        highest = rows.amax(1, keepdim=True)
        self.merge_pairs(rows, highest.expand_as(rows))
        return highest[:, 0]

    def roots(self, count: int) -> Tensor:
        return torch.tensor([self._root(slot) for slot in range(count)])


def _for_all_values(channel_slots: Tensor, node: Node) -> Tensor:
    axes_after_channels = 0 if node.channel_axis == -1 else len(node.shape) - 1
    return channel_slots.reshape(-1, *[1] * axes_after_channels).expand(node.shape)


def _has_unlike_channels(observed: Observed) -> bool:
    peaks = channel_rows(observed.peak, 0).amax(1)
    return bool(((peaks > 0) & (peaks * _UNLIKE < peaks.max())).any())


def assign_slots(graph: FloatGraph, observed: Mapping[Node, Observed]) -> Slots:
    sets = _DisjointSets()
    count = 1
    of_values: dict[Node, Tensor] = {}
    of_input_channels: dict[Weighted, Tensor] = {}
    of_channels: dict[Node, Tensor] = {}
    for node in graph.nodes:
        operands = [of_values[source] for source in node.inputs]
        if isinstance(node, Glue):
            of_values[node] = node.compute(*(slots[None].double() for slots in operands))[0].long()
            continue
        if isinstance(node, Sum):
            of_values[node] = torch.stack(operands).amax(0)
            for slots in operands:
                sets.merge_pairs(slots, of_values[node])
            continue

        if not isinstance(node, Input):
            channel_slots = sets.merge_within_channels(operands[0], node.channel_axis)
        if isinstance(node, Weighted):
            of_input_channels[node] = channel_slots
        # Pooling and copies pass their operand's slots on.
        if isinstance(node, Input) or (isinstance(node, Weighted) and node.role != "copy"):
            channel_slots = count + torch.arange(node.shape[node.channel_axis])
            of_channels[node] = channel_slots
            count += len(channel_slots)
        elif isinstance(node, Weighted) and len(node.weight) > len(channel_slots):  # a copy with a constant channel
            channel_slots = torch.cat([channel_slots, channel_slots[:1]])
        if isinstance(node, Input) and not _has_unlike_channels(observed[node]):
            sets.merge(channel_slots.tolist())
        of_values[node] = _for_all_values(channel_slots, node)

    for output in graph.outputs:  # so that the largest integer is the largest value
        sets.merge(of_values[output.node].unique().tolist())
    merged = sets.roots(count)

    for channel_slots in of_channels.values():
        sets.merge(channel_slots.tolist())
    cluster_of = sets.roots(count)
    return Slots(
        count,
        of_values={node: merged[slots] for node, slots in of_values.items()},
        of_input_channels={node: merged[slots] for node, slots in of_input_channels.items()},
        of_channels={node: merged[slots] for node, slots in of_channels.items()},
        clusters=[merged[cluster_of == root].unique() for root in cluster_of.unique().tolist() if root != 0],
    )
