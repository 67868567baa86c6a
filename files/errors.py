"""What bittrue raises and warns with. A message gives the place, the cause and the remedy."""

import difflib
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")


class BittrueError(Exception):
    """Something the user can put right. Code that rewords it reads the fields: `subject` is what is at fault."""

    def __init__(self, cause: object = "", remedy: str = "", subject: str = "") -> None:
        super().__init__(f"{cause} {remedy}".strip())
        self.cause = str(cause)
        self.remedy = remedy
        self.subject = subject


class InputError(BittrueError, ValueError):
    """A file, an argument or a value is not what it has to be."""


class ConstraintError(BittrueError, ValueError):
    """A layer breaks a limit of its device."""


class UnsupportedError(BittrueError):
    """The model does something that the chosen mode or engine cannot compute exactly."""


class MismatchError(BittrueError):
    """A file that was to be exact differs from simulate mode, and was not written."""


class BittrueWarning(UserWarning):
    """bittrue went on, but did something that the user should know about."""


_MUTED = ContextVar("muted", default=False)


def warn(message: str) -> None:
    if not _MUTED.get():
        warnings.warn(message, BittrueWarning, stacklevel=2)


@contextmanager
def muted() -> Iterator[None]:
    """Give no warnings in this thread. `warnings.catch_warnings` would change the filters of every thread."""
    token = _MUTED.set(True)
    try:
        yield
    finally:
        _MUTED.reset(token)


@contextmanager
def place(name: object) -> Iterator[None]:
    """Put `name` in front of the message of any error raised inside."""
    try:
        yield
    except BittrueError as error:
        error.args = (f"{name}: {error}",)
        raise


def brief(error: BaseException) -> str:
    """Another library's error as one short line."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def listing(names: Iterable[object], most: int = 8) -> str:
    items = [str(name) for name in names]
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")


def in_words(allowed: Sequence[Any]) -> str:
    if isinstance(allowed, range) and allowed.step == 1 and len(allowed) > 2:
        return f"{allowed[0]} to {allowed[-1]}"
    *most, last = map(repr, allowed)
    return f"{', '.join(most)} or {last}" if most else last


def sizes_text(sizes: Iterable[object]) -> str:
    return "x".join(map(str, sizes))


def suggest(word: object, choices: Iterable[object]) -> str:
    """A sentence that offers the nearest valid name, or the valid names where none is near."""
    names = [str(choice) for choice in choices]
    nearest = difflib.get_close_matches(str(word)[:200], names, n=1, cutoff=0.5)
    if nearest:
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from {listing(names, 12)}." if names else "There are none to choose from."


def choose(what: str, name: object, table: Mapping[str, T]) -> T:
    """Look `name` up in a table of choices, in any letter case."""
    for key, value in table.items():
        if key.lower() == str(name).lower():
            return value
    raise InputError(f"unknown {what} '{name}'. {suggest(name, table)}")
