"""A model that was built from a description. Beside its graph, it keeps what the placement check needs to know."""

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
    origins: Mapping[str, Layer]  # by the name of a node, the layer that it belongs to
    reads: Mapping[int, Sequence[str]]  # the tensors that each layer takes from memory, one for each operand
    stored: Mapping[int, StoredWeights]  # by the index of a layer that has weights
    buffer_states: Sequence[str]  # the rolling buffer's tensor at the start, and after each layer that changes it
    no_bias: Sequence[int]  # the layers whose biases are dropped, as by the generator's --no-bias
    is_blank: bool  # whether its weights only stand in for those of a checkpoint

    @cached_property
    def stages(self) -> list[Stage]:
        """A description says itself which steps make a layer, and its passthrough layers count."""
        return [self._stage_of(layer) for layer in self.description.layers]

    def _stage_of(self, layer: Layer) -> Stage:
        nodes = tuple(node for node in self.graph.nodes if node.layer and self.origins[node.name] is layer)
        weight_owner = self.description.sharing(layer)[-1]
        return Stage(layer.label, nodes, weights=weight_owner.index, flattens=layer.flatten, streams=layer.streaming)
