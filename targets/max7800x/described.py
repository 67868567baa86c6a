"""A model that came from a description."""

from collections.abc import Mapping
from dataclasses import dataclass

from bittrue.graph.model import Model
from bittrue.targets.max7800x.description import Description, Layer
from bittrue.targets.max7800x.stages import Stage


@dataclass(frozen=True, kw_only=True)
class Described(Model):
    description: Description
    origins: Mapping[str, Layer]  # of each node

    @property
    def stages(self) -> list[Stage]:
        """A description says itself which steps make a layer, and its passthrough layers count."""
        found = []
        for layer in self.description.layers:
            nodes = tuple(x for x in self.graph.nodes if x.layer and self.origins[x.name] is layer)
            owner = self.description.sharing(layer)[-1]
            found.append(Stage(layer.label, nodes, owner.index, layer.flatten, layer.streaming))
        return found
