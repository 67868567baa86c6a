"""A model that came from a description."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from bittrue.graph.model import Model
from bittrue.targets.max7800x.description import Description, Layer
from bittrue.targets.max7800x.stages import Stage


@dataclass(frozen=True)
class StoredWeights:
    """How the generator keeps a layer's weights."""

    bits: int
    binary: bool  # whether one bit stands for -1 and +1, and not for -1 and 0
    shift: int  # the total shift, which the generator works out even for a wide layer
    axes: int  # of the weights in the checkpoint

    @property
    def is_matrix(self) -> bool:
        """Whether the checkpoint has them as a linear layer's."""
        return self.axes == 2


@dataclass(frozen=True, kw_only=True)
class Described(Model):
    description: Description
    origins: Mapping[str, Layer]  # of each node
    reads: Mapping[int, Sequence[str]]  # the tensors that each layer takes from memory, one for each operand
    stored: Mapping[int, StoredWeights]
    buffer_states: Sequence[str]  # the rolling buffer at the start, and after each layer that changes it
    no_bias: Sequence[int]
    is_blank: bool  # whether its weights only stand in for those of a checkpoint

    @cached_property
    def stages(self) -> list[Stage]:
        """A description says itself which steps make a layer, and its passthrough layers count."""
        found = []
        for layer in self.description.layers:
            nodes = tuple(x for x in self.graph.nodes if x.layer and self.origins[x.name] is layer)
            owner = self.description.sharing(layer)[-1]
            found.append(Stage(layer.label, nodes, owner.index, layer.flatten, layer.streaming))
        return found
