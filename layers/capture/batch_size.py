"""Follow the batch size through model code, so that `x.view(len(x), -1)` passes and `if len(x) > 16` is noticed.

In one pass of capture, each size that depends on the batch is a `Growing`: an int that also knows by how much it grows
with each further input. Sums and multiples of it are `Growing` again. A comparison whose answer depends on the batch is
reported, and so is any arithmetic whose result is no longer linear in the batch size, since that cannot be followed.
"""

import builtins
import dis
import operator
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import Tensor

Namespace = dict[str, Any]
_SHADOWING = threading.RLock()


@dataclass(frozen=True)
class Watch:
    batch: int  # of the pass that is watched
    report: Callable[[], None]  # called when the batch size may decide what Python does


class Growing(int):
    """A size that grows by `slope` with each further input of the batch."""

    slope: int
    watch: Watch

    def __new__(cls, value: int, slope: int, watch: Watch) -> Any:
        if not slope:
            return value
        size = super().__new__(cls, value)
        size.slope = slope
        size.watch = watch
        return size

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (plain(self),)

    def _sum(self, other: Any, own_sign: int, other_sign: int) -> Any:
        if not isinstance(other, int):
            return self._give_up(other)
        slope = own_sign * self.slope + other_sign * _slope_of(other)
        return Growing(own_sign * plain(self) + other_sign * plain(other), slope, self.watch)

    def _product(self, other: Any) -> Any:
        if not isinstance(other, int) or isinstance(other, Growing):
            return self._give_up(other, operator.mul)
        return Growing(plain(self) * other, self.slope * other, self.watch)

    def _quotient(self, other: Any) -> Any:
        if isinstance(other, Growing) and plain(self) * other.slope == plain(other) * self.slope:
            return plain(self) // plain(other)  # the same for every batch
        if type(other) is int and other and not self.slope % other:
            return Growing(plain(self) // other, self.slope // other, self.watch)
        return self._give_up(other, operator.floordiv)

    def _ratio(self, other: Any) -> Any:
        if isinstance(other, Growing) and plain(self) * other.slope == plain(other) * self.slope:
            return plain(self) / plain(other)
        return self._give_up(other, operator.truediv)

    def _compare(self, other: Any, relation: Callable[[Any, Any], bool]) -> Any:
        """Harmless if the answer is the same for every batch of two or more. A batch of one has a pass of its own."""
        if not isinstance(other, int | float):
            return NotImplemented
        gap = plain(self) - plain(other)
        slope = self.slope - _slope_of(other)
        gap_at_two = gap + slope * (2 - self.watch.batch)  # for a batch of two
        heads_for_zero = gap_at_two * slope < 0
        if slope and (heads_for_zero or relation(gap_at_two, 0) != relation(gap_at_two + slope, 0)):
            self.watch.report()
        return relation(gap, 0)

    def _give_up(self, other: Any, operation: Callable[[Any, Any], Any] | None = None) -> Any:
        """Report an operation whose result cannot be followed, and compute it on plain numbers."""
        if isinstance(other, Tensor):  # the call that follows is traced
            return NotImplemented
        self.watch.report()
        return NotImplemented if operation is None else operation(plain(self), plain(other))

    def __int__(self) -> int:
        if can_decide(sys._getframe(1)):
            self.watch.report()
        return plain(self)


def _slope_of(number: float) -> int:
    return number.slope if isinstance(number, Growing) else 0


def _reported(name: str) -> Callable[..., Any]:
    """The method of `int` that has this name, with a report whenever it is called."""

    def method(size: Growing, *others: Any) -> Any:
        if not any(isinstance(other, Tensor) for other in others):
            size.watch.report()
        return getattr(int, name)(size, *others)

    return method


def _relation(name: str) -> Callable[..., Any]:
    return lambda size, other: size._compare(other, getattr(operator, name))


_METHODS: dict[str, Callable[..., Any]] = {
    **{f"__{name}__": _relation(name) for name in ("lt", "le", "eq", "ne", "gt", "ge")},
    **dict.fromkeys(("__add__", "__radd__"), lambda size, other: size._sum(other, 1, 1)),
    "__sub__": lambda size, other: size._sum(other, 1, -1),
    "__rsub__": lambda size, other: size._sum(other, -1, 1),
    "__neg__": lambda size: size._product(-1),
    **dict.fromkeys(("__mul__", "__rmul__"), Growing._product),
    "__floordiv__": Growing._quotient,
    "__truediv__": Growing._ratio,
    "__bool__": lambda size: size != 0,
}
_KEPT = {
    "__new__",
    "__int__",
    "__index__",
    "__repr__",
    "__format__",
    "__getattribute__",
    "__getnewargs__",
    "__sizeof__",
}
for _name, _method in vars(int).items():  # whatever else an int can do gives a result that is not followed
    if callable(_method) and _name not in _KEPT:
        setattr(Growing, _name, _METHODS.get(_name) or _reported(_name))


def plain(leaf: Any) -> Any:
    """A `Growing` as an ordinary int, without a report. Anything else is returned as it is."""
    return int.__add__(leaf, 0) if isinstance(leaf, Growing) else leaf


def can_decide(frame: FrameType) -> bool:
    """Whether a function that holds the batch size as a plain int has a comparison or a branch to use it in."""
    return any(
        x.opname in ("COMPARE_OP", "CONTAINS_OP") or "_IF_" in x.opname for x in dis.get_instructions(frame.f_code)
    )


def length(x: Any) -> int:
    """A `len` that can return a `Growing`. The built-in one would convert that to a plain int."""
    return x.__len__() if isinstance(x, Tensor) else builtins.len(x)


@contextmanager
def len_followed(namespaces: Iterable[Namespace]) -> Iterator[None]:
    """Make `length` the `len` of these modules for a while. It gives the same numbers, so other threads are safe."""
    with _SHADOWING:
        shadowed = []
        for namespace in namespaces:
            if "len" not in namespace:
                namespace["len"] = length
                shadowed.append(namespace)
        try:
            yield
        finally:
            for namespace in shadowed:
                del namespace["len"]
