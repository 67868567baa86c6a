"""A progress bar for the public functions, on standard error."""

import sys
from collections.abc import Iterable
from typing import TypeVar

from rich.console import Console
from rich.progress import track

T = TypeVar("T")


def with_progress_bar(items: Iterable[T], title: str, is_shown: bool | None) -> Iterable[T]:
    """Pass the items on. If `is_shown` is None, the bar is shown only on a terminal."""
    if is_shown is None:
        is_shown = sys.stderr.isatty()
    return track(items, title, console=Console(stderr=True), transient=True) if is_shown else items
