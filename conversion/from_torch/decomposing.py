"""Tracing calls such as an LSTM or multi-head attention as the simpler calls that they consist of."""

from collections.abc import Callable, Mapping
from typing import Any

from torch.overrides import TorchFunctionMode

from bittrue.conversion.from_torch.node_builder import Refusal

# It takes a call's arguments and gives its results, with calls that have reading rules. It may raise `Refusal`.
Decomposition = Callable[..., Any]


class Decomposing(TorchFunctionMode):
    """Within this, each call that has a decomposition is replaced by it. The calls of that one are not replaced."""

    def __init__(self, decompositions: Mapping[str, Decomposition]) -> None:
        super().__init__()
        self._decompositions = decompositions
        self.refusals: dict[str, str] = {}  # why a function was called as it is after all, by its name

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__name__
        if name in self._decompositions:
            try:
                return self._decompositions[name](*args, **kwargs or {})
            except Refusal as refusal:
                self.refusals[name] = str(refusal)
        return func(*args, **kwargs or {})
