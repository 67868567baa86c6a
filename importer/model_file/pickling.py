"""Pickling a loaded model. No import finds its file again, so its classes and functions go along by value."""

import copy
import sys
from dataclasses import dataclass
from typing import Any

import cloudpickle
from torch import nn

from bittrue.layers.capture.tracing import leaves


@dataclass
class _ByValue:
    """Turns into what it holds when it is unpickled or copied."""

    value: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return cloudpickle.loads, (cloudpickle.dumps(self.value),)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.value, memo)


def _is_unreachable(item: Any) -> bool:
    """Whether pickle's look-up by name fails for this class or function, or for the class of this object."""
    named = item if hasattr(item, "__qualname__") else type(item)
    module = getattr(named, "__module__", None) or "builtins"
    if module.partition(".")[0] in ("builtins", "torch", "bittrue") or hasattr(item, "__self__"):
        return False
    return getattr(sys.modules.get(module), named.__qualname__, None) is not named


def _blank(kind: Any) -> Any:
    return object.__new__(kind)


def _reduce(module: nn.Module, _protocol: int) -> tuple[Any, ...]:
    def holds_own_code(value: Any) -> bool:
        return any(_is_unreachable(leaf) and not isinstance(leaf, nn.Module) for leaf in (value, *leaves(value)))

    state = {key: _ByValue(x) if holds_own_code(x) else x for key, x in module.__getstate__().items()}
    return _blank, (_ByValue(type(module)),), state


def _shallow_copy(module: nn.Module) -> nn.Module:
    twin: nn.Module = _blank(type(module))
    twin.__setstate__(module.__getstate__())
    return twin


def enable(model: nn.Module) -> None:
    for kind in {type(module) for module in model.modules()}:
        if _is_unreachable(kind):
            kind.__reduce_ex__, kind.__copy__ = _reduce, _shallow_copy  # type: ignore[method-assign, assignment, attr-defined]
