"""The three number formats, as frozen data."""

import numbers
from dataclasses import dataclass

from bittrue.files import InputError


@dataclass(frozen=True)
class FixedPoint:
    """`wl` bits in two's complement, `fl` of them after the point.

    Without `clamp` the range is unbounded; `symmetric` drops its lowest value.
    """

    wl: int
    fl: int
    clamp: bool = True
    symmetric: bool = False

    def __post_init__(self) -> None:
        _integer(self, "wl", least=1)
        _integer(self, "fl")
        _flag(self, "clamp")
        _flag(self, "symmetric")


@dataclass(frozen=True)
class FloatingPoint:
    """A sign, `exp` exponent bits and `man` fraction bits, with subnormals and no code for infinity."""

    exp: int
    man: int

    def __post_init__(self) -> None:
        _integer(self, "exp", least=1)
        _integer(self, "man", least=0)


@dataclass(frozen=True)
class BlockFloatingPoint:
    """`wl`-bit integers that share an exponent: one per index of `dim`, or one for the whole tensor if `dim` is -1."""

    wl: int
    dim: int = -1

    def __post_init__(self) -> None:
        _integer(self, "wl", least=1)
        _integer(self, "dim")


Number = FixedPoint | FloatingPoint | BlockFloatingPoint


def _integer(number: Number, field: str, least: int | None = None) -> None:
    value = getattr(number, field)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or (least is not None and int(value) < least):
        wanted = "an integer" if least is None else f"an integer of at least {least}"
        raise InputError(f"{type(number).__name__}: {field} is {value!r}. Give {wanted}.")
    object.__setattr__(number, field, int(value))  # NumPy's integers would overflow in the exponent arithmetic


def _flag(number: Number, field: str) -> None:
    value = getattr(number, field)
    if value not in (True, False):
        raise InputError(f"{type(number).__name__}: {field} is {value!r}. Give True or False.")
    object.__setattr__(number, field, bool(value))
