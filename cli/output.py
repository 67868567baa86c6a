"""Printing. Results go to standard output, the rest to standard error, and users' names stay plain text."""

import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

T = TypeVar("T", bound=Sequence[Any])
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def _plain(text: object, style: str = "") -> Text:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    visible = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], str(text))
    return Text(visible.encode(encoding, "backslashreplace").decode(encoding), style)


def _console(stderr: bool = False) -> Console:
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(stderr=stderr, width=None if is_terminal else 400, highlight=False)


def say(text: object, style: str = "") -> None:
    _console().print(_plain(text, style), soft_wrap=True)


def verdict(text: object, good: bool) -> None:
    say(text, "green" if good else "red")


def complain(kind: str, text: object) -> None:
    label = Text(f"{kind}: ", "bold red" if kind == "error" else "yellow")
    _console(stderr=True).print(label + _plain(text), soft_wrap=True)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A heading that starts with `>` is that of a column of numbers."""
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        grid.add_column(heading.removeprefix(">"), justify="right" if heading[:1] == ">" else "left", overflow="fold")
    for row in rows:
        grid.add_row(*(_plain(f"{cell:,}" if type(cell) is int else cell) for cell in row))
    _console().print(grid)


def with_progress(batches: Iterable[T], total: int, title: str) -> Iterator[T]:
    """Pass batches on, with a progress bar if standard error is a terminal."""
    if not sys.stderr.isatty():
        yield from batches
        return
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=_console(stderr=True), transient=True) as bar:
        task = bar.add_task(title, total=total)
        for batch in batches:
            yield batch
            bar.advance(task, len(batch[0]))


def write_json(path: Path | None, data: object) -> None:
    from bittrue.files import write_file

    if path is not None:
        write_file(path, json.dumps(data, indent=2, allow_nan=False) + "\n")
