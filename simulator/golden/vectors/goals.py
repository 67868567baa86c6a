"""What the search for vectors tries to reach.

A *goal* is a corner of one node that no input has reached so far: a saturation limit, a rounding tie or a negative
average. Or it is a value other than zero in the node's *silent* channels, which have given nothing else so far.
Goals are judged by the node's *level*: its result just before it is rounded and saturated, in steps of that result.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from bittrue.graph import ops
from bittrue.graph.graph import Graph, Node
from bittrue.layers.trainable.forward import ForwardPass, Signal
from bittrue.simulator.golden.vectors import faults
from bittrue.simulator.golden.vectors.faults import LOWER, NEGATIVE, TIE, UPPER
from bittrue.simulator.golden.vectors.findings import Findings

CHANNELS = "channels"  # the kind of a goal for silent channels

_UNSHIFTED = ops.Rescale.from_shift(7)  # it stands in where a node has no rescale: it scales by 1
_JUST_BELOW = 1e-3  # a level that equals a lower bound is not yet below it
# An objective stops rising so many steps past its corner, so that other goals get their turn.
_CORNER_OVERSHOOT = 8
_CHANNEL_OVERSHOOT = 2


@dataclass(eq=False)
class Goal:
    node: Node
    kind: str  # a corner's, or CHANNELS
    silent: Tensor | None = None  # for CHANNELS, which channels are still silent
    attempts: int = 0
    best_margin: float = -math.inf
    nearest_input: list[Tensor] | None = None  # the one that had this margin

    @cached_property
    def _rescale(self) -> ops.Rescale:
        return faults.rescale_of(self.node.op) or _UNSHIFTED

    @cached_property
    def _half(self) -> float:
        """A shift rounds by adding this to the level and flooring."""
        return 0.5 if self._rescale.half else 0.0

    def margins(self, level: Tensor) -> Tensor:
        """For each value, by how many steps it is past the corner. That is negative while it falls short."""
        lowest, highest = self._rescale.limits
        if self.kind in (LOWER, NEGATIVE):
            bound = lowest if self.kind == LOWER else 0
            return (bound - self._half - _JUST_BELOW) - level
        bound = highest + 1 if self.kind == UPPER else 1
        activation = self._rescale.activation
        must_be_positive = activation == "relu" or (self.kind == UPPER and not activation)
        return level - (bound - self._half) if must_be_positive else (level + self._half).abs() - bound

    def channel_margins(self, level: Tensor) -> Tensor:
        """The largest margin in each channel of each input."""
        margins = self.margins(level)
        return margins.reshape(*margins.shape[:2], -1).max(2).values

    def is_reached(self, level: Tensor) -> Tensor:
        """For each input. A tie counts if the two ways to round it give different results.

        For any other goal, the `extremes` of the level will do.
        """
        if self.kind == TIE:
            lowest, highest = self._rescale.limits
            level = level + self._half
            is_odd = (level * 0.5).floor_().mul_(2).add_(1) == level  # this is faster than a remainder
            is_tie = is_odd & (level > lowest) & (level <= highest)
            return is_tie.flatten(1).any(1)
        reached_channels = self.channel_margins(level) >= 0
        if self.silent is not None:
            reached_channels &= self.silent
        return reached_channels.any(1)

    def objective(self, level: Tensor, channel: int | None) -> Tensor:
        """What to maximize for one input: the margin in one channel, or with None in the best."""
        if self.silent is not None:
            return self.channel_margins(level[None, self.silent]).clamp(max=_CHANNEL_OVERSHOOT).sum()
        candidates = level if channel is None else level[channel % len(level)]
        return self.margins(candidates).max().clamp(max=_CORNER_OVERSHOOT)


def extremes(level: Tensor) -> Tensor:
    """The lowest and the highest value in each channel of each input. One of the two has the largest margin."""
    by_channel = level.reshape(*level.shape[:2], -1)
    return torch.stack([by_channel.amin(2), by_channel.amax(2)], dim=2)


def levels_for(goals: Sequence[Goal], graph: Graph, inputs: Sequence[Tensor], leak: float) -> dict[str, Tensor]:
    """By name, the levels of the goals' nodes, with gradients for the inputs.

    Without the `leak` through saturation, the search could never get a value out of a channel that is always zero.
    """
    names = [goal.node.name for goal in goals]
    forward = ForwardPass(graph, [Signal(x.detach().long(), x) for x in inputs], leak=leak)
    levels = {}
    for node in graph.needed_for(names):
        level = forward.compute(node)
        if node.name in names:
            levels[node.name] = level
    return levels


def _silent_channels(node: Node, known: Findings) -> Tensor | None:
    """The channels that have weights and have given only zeros. None if there are none."""
    if not isinstance(node.op, ops.Weighted):
        return None
    has_had_value = known.channels[node.name].any(0)
    has_weights = node.op.weight.reshape(len(node.op.weight), -1).any(1)
    if has_weights.shape != has_had_value.shape:
        return None
    silent = has_weights & ~has_had_value
    return torch.from_numpy(silent) if silent.any() else None


def open_goals(graph: Graph, known: Findings) -> list[Goal]:
    """All that the inputs with these findings have not reached."""
    goals = []
    for node in graph.nodes:
        if node.layer is None:
            continue
        for corner in faults.possible_corners(graph, node):
            if not known.corners[node.layer, corner].any():
                goals.append(Goal(node, corner))
        silent = _silent_channels(node, known)
        if silent is not None:
            goals.append(Goal(node, CHANNELS, silent))
    return goals
