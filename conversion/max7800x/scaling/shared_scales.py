"""Which values must share a scale.

Each channel that a layer makes starts with a variable of its own, as float weights absorb any positive factor.
The variables are followed through the network, and tied where the chip treats values alike: in a sum, within a
channel that a layer reads, and within an output. Variable 0 stands for the zeros of padding, which fit any scale.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from bittrue.conversion.float_graph.nodes import Glue, Input, Network, Node, Sum, Weighted, rows
from bittrue.conversion.float_graph.statistics import Observed

_UNLIKE = 8  # input channels get scales of their own only if their ranges differ by more than this factor


class _Sets:
    """Disjoint sets of numbers, each known by its lowest."""

    def __init__(self) -> None:
        self._parent: dict[int, int] = {}

    def root(self, member: int) -> int:
        while (parent := self._parent.get(member, member)) != member:
            self._parent[member] = self._parent.get(parent, parent)
            member = self._parent[member]
        return member

    def join(self, members: Iterable[int]) -> None:
        roots = {self.root(member) for member in members if member}
        self._parent.update(dict.fromkeys(roots, min(roots, default=0)))

    def join_pairs(self, first: Tensor, second: Tensor) -> None:
        base = int(second.max()) + 1
        for pair in (first * base + second)[first != second].unique().tolist():
            self.join(divmod(pair, base))

    def join_rows(self, variables: Tensor) -> Tensor:
        """Tie the variables of each row, and return one of each."""
        highest = variables.amax(1, keepdim=True)
        self.join_pairs(variables, highest.expand_as(variables))
        return highest[:, 0]

    def table(self, count: int) -> Tensor:
        return torch.tensor([self.root(member) for member in range(count)])


@dataclass(frozen=True)
class Ties:
    count: int
    values: dict[Node, Tensor]  # the variable of each value of each tensor
    columns: dict[Weighted, Tensor]  # that of each input channel of a layer
    channels: dict[Node, Tensor]  # that of each channel of an input, or of a layer that scales its results
    clusters: list[Tensor]  # variables that meet in a tensor; in the order of the layers


def _spread(channels: Tensor, node: Node) -> Tensor:
    last = isinstance(node, Weighted) and node.channel_axis == -1
    return channels.reshape(-1, *[1] * (0 if last else len(node.shape) - 1)).expand(node.shape)


def _has_unlike_channels(observed: Observed) -> bool:
    peaks = rows(observed.peak, 0).amax(1)
    return bool(((peaks > 0) & (peaks * _UNLIKE < peaks.max())).any())


def tie(network: Network, observed: Mapping[Node, Observed]) -> Ties:
    sets, count = _Sets(), 1
    values, channels, columns = dict[Node, Tensor](), dict[Node, Tensor](), dict[Weighted, Tensor]()
    for node in network.nodes:
        operands = [values[source] for source in node.inputs]
        if isinstance(node, Glue):
            values[node] = node.compute(*(x[None].double() for x in operands))[0].long()
        elif isinstance(node, Sum):
            values[node] = torch.stack(operands).amax(0)
            for operand in operands:
                sets.join_pairs(operand, values[node])
        else:
            axis = node.channel_axis if isinstance(node, Weighted) else 0
            own = sets.join_rows(rows(operands[0], axis)) if operands else torch.zeros(0)
            if isinstance(node, Weighted):
                columns[node] = own
            if isinstance(node, Input) or (isinstance(node, Weighted) and node.role != "copy"):
                own = channels[node] = count + torch.arange(node.shape[axis])
                count += len(own)
            if isinstance(node, Input) and not _has_unlike_channels(observed[node]):
                sets.join(own.tolist())
            values[node] = _spread(own, node)
    for output in network.outputs:  # so that the largest integer is the largest value
        sets.join(values[output.node].unique().tolist())
    roots = sets.table(count)
    for own in channels.values():
        sets.join(own.tolist())
    cluster = sets.table(count)
    return Ties(
        count,
        {node: roots[x] for node, x in values.items()},
        {node: roots[x] for node, x in columns.items()},
        {node: roots[x] for node, x in channels.items()},
        [roots[cluster == first].unique() for first in cluster.unique().tolist() if first],
    )
