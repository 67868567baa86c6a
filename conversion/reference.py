"""What a conversion's noise is measured against."""

from collections.abc import Iterator

from torch import Tensor

from bittrue.conversion.calibration import Samples
from bittrue.conversion.float_graph.graph import FloatGraph
from bittrue.conversion.float_graph.nodes import Node


class Reference:
    """For a float model, that is its float graph. A model that torch has quantized has a subclass, which rounds too."""

    def layer_results(self, graph: FloatGraph, probe: Samples) -> Iterator[tuple[Node, Tensor]]:
        """Each node, with the model's values for it."""
        return ((node, result) for node, _, result in graph.walk(probe))

    def outputs(self, graph: FloatGraph, probe: Samples) -> list[Tensor]:
        """The model's outputs, ahead of the calls that are left to the host."""
        return graph.run(probe)
