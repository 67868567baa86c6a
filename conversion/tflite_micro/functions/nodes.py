"""The node for a function of one value."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cloudpickle
from torch import Tensor

from bittrue.conversion.float_graph.nodes import Node


@dataclass(eq=False, kw_only=True)
class Function(Node):
    """`evaluate` takes float32 or float64 tensors of any shape, and treats each position alike and by itself.

    It may have several operands, as `torch.where` has, if they are all functions of one tensor. After `merging.py`, it
    has only that tensor.
    """

    evaluate: Callable[..., Tensor]

    @property
    def is_pointwise(self) -> bool:
        return True

    def compute(self, *operands: Tensor) -> Tensor:
        return self.evaluate(*operands)

    # A conversion's result can be pickled, and keeps its float graph. `evaluate` is mostly a closure.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"evaluate": cloudpickle.dumps(self.evaluate)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, evaluate=cloudpickle.loads(state["evaluate"]))
