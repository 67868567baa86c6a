"""What refitting needs to know of a target. Values are in the target's own units: see `QuantizedNetwork.unit`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from bittrue.conversion.float_graph.graph import FloatGraph
from bittrue.conversion.float_graph.nodes import Node, Weighted


@dataclass(frozen=True)
class Parameters:
    """A layer's weight and bias ahead of their rounding to the nearest multiple of a step."""

    weight: Tensor
    bias: Tensor | None
    steps: Tensor  # for each output channel


@dataclass(frozen=True)
class Grid:
    """The values that a layer's weights can have: a step, times a whole number within `lowest..highest`."""

    steps: Tensor  # (alternative, output channel). Each channel gets the alternative that suits it best
    lowest: int
    highest: int
    holds_bias: bool  # whether the bias has these values too. If not, it is so fine that it counts as exact
    has_one_step: bool = False  # whether all channels must get the same alternative

    @property
    def is_coarse(self) -> bool:
        """Whether it has fewer than 8 bits, so that a wider search is worth its time."""
        return self.highest < 127


class QuantizedNetwork(ABC):
    """A float graph whose activations have their scales, so that it can be run with any weights."""

    graph: FloatGraph
    # What each layer gets unless it is refitted. A layer that is not listed is run by `compute`.
    parameters: Mapping[Weighted, Parameters]
    # The layers that may be refitted. The calls in one list have the same weights, and must keep having the same.
    refittable: list[list[Weighted]]
    # Whether a refit can gain no more than unrounded weights would, so that those show whether to try one.
    gains_only_on_weights: bool

    @abstractmethod
    def float_parameters(self, layer: Weighted) -> Parameters:
        """The float model's, without any correction."""

    @abstractmethod
    def unit(self, node: Node) -> Tensor:
        """The real value that a 1 in the node's result stands for. It broadcasts against the result."""

    @abstractmethod
    def grid(self, layer: Weighted) -> Grid:
        """For a layer that may be refitted."""

    @abstractmethod
    def rounded(self, layer: Weighted, parameters: Parameters) -> tuple[Tensor, Tensor | None]:
        """The weight and the bias that the target computes with, if the layer is given these parameters."""

    @abstractmethod
    def activate(self, layer: Weighted, accumulators: Tensor) -> Tensor:
        """The layer's result: activated, rounded and saturated."""

    @abstractmethod
    def compute(self, node: Node, operands: list[Tensor]) -> Tensor:
        """The result of a node without `parameters`. The operand of an input is the float model's."""
