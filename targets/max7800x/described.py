"""A model that came from a description."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from bittrue.graph.model import Model
from bittrue.targets.max7800x.description import Description, Layer
from bittrue.targets.max7800x.stages import Stage


@dataclass(frozen=True)
class Stored:
    """How the generator keeps a layer's weights."""

    bits: int
    binary: bool
    shift: int  # the total, which a wide layer has too
    axes: int  # of the weights in the checkpoint


@dataclass(frozen=True, kw_only=True)
class Described(Model):
    description: Description
    origins: Mapping[str, Layer]  # of each node
    reads: Mapping[int, Sequence[str]]  # the tensors that each layer takes from memory, one for each operand
    stored: Mapping[int, Stored]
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
