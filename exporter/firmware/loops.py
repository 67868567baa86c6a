"""Writes a list of index tuples as nested loops.

Each *row* has the indices for one assignment, such as its destination and its source. Rows that follow each other in
even steps become a loop, loops of one form that start in even steps get an outer loop, and so on. Starts that follow
no such pattern go into a table. So any rows can be written, and a regular layout takes a few lines however large it is.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from bittrue.exporter.firmware.c_text import constant_array, indented
from bittrue.files.values import Array

_ROWS_WORTH_A_NEST = 16  # a nest of loops takes about as much room as so many rows of a table
_VARIABLES = "ijklmnpqrstuvw"


class Loop(NamedTuple):
    length: int
    steps: tuple[int, ...]  # by which each index grows


Form = tuple[Loop, ...]  # the loops of a nest, the outermost first


class Nest(NamedTuple):
    form: Form
    starts: Array  # a row of indices for each time that the loops are run


def _even_runs(rows: Array) -> Iterator[tuple[int, int]]:
    """Cut the rows into stretches that each go in even steps. Gives the first row and the length of each."""
    steps = np.diff(rows, axis=0)
    changes = np.flatnonzero((steps[1:] != steps[:-1]).any(axis=1)) + 1
    boundaries = np.append(changes, len(steps))
    # For each row, the last row of the longest run that starts with it
    ends = [*boundaries[np.searchsorted(changes, np.arange(len(steps)), side="right")].tolist(), len(steps)]
    first = 0
    while first < len(rows):
        length = ends[first] - first + 1
        if length == 2 and ends[first + 1] > first + 2:  # the second row is the start of a longer run
            length = 1
        yield first, length
        first += length


def _with_outer_loops(nest: Nest) -> list[Nest]:
    """The same rows, with each even run of starts as one further loop."""
    firsts_by_form: dict[Form, list[int]] = defaultdict(list)
    starts = nest.starts
    for first, length in _even_runs(starts):
        form = nest.form
        if length > 1:
            steps = starts[first + 1] - starts[first]
            form = (Loop(length, tuple(steps.tolist())), *form)
        firsts_by_form[form].append(first)
    return [Nest(form, starts[firsts]) for form, firsts in firsts_by_form.items()]


def _room(nests: list[Nest]) -> int:
    return sum(_ROWS_WORTH_A_NEST + len(nest.starts) for nest in nests)


def _shortest(nest: Nest) -> list[Nest]:
    if len(nest.starts) == 1 or len(nest.form) == len(_VARIABLES):
        return [nest]
    merged = [shorter for outer in _with_outer_loops(nest) for shorter in _shortest(outer)]
    return merged if _room(merged) < _room([nest]) else [nest]


def nests_of(rows: Array) -> list[Nest]:
    """Nests that visit each row once, in some order."""
    return _shortest(Nest((), rows))


def _index_text(start: str, steps: list[int]) -> str:
    terms = [] if start == "0" else [start]
    for variable, step in zip(_VARIABLES, steps):
        if step:
            product = variable if abs(step) == 1 else f"{abs(step)} * {variable}"
            terms.append(f"+ {product}" if step > 0 else f"- {product}")
    return " ".join(terms).removeprefix("+ ") or "0"


def _nest_text(nest: Nest, statement: Callable[..., str]) -> str:
    has_table = len(nest.starts) > 1
    indices = []
    for column, first_start in enumerate(nest.starts[0].tolist()):
        start = f"$net_starts[part][{column}]" if has_table else str(first_start)
        indices.append(_index_text(start, [loop.steps[column] for loop in nest.form]))

    text = statement(*indices)
    for variable, loop in reversed(list(zip(_VARIABLES, nest.form))):
        text = f"for (int {variable} = 0; {variable} < {loop.length}; {variable}++)\n{indented(text)}"
    if not has_table:
        return text
    table = constant_array("$net_starts", nest.starts.astype(np.int32))
    block = f"{table}\nfor (int part = 0; part < {len(nest.starts)}; part++)\n{indented(text)}"
    return f"{{\n{indented(block)}\n}}"


def for_each_row(columns: list[Array], statement: Callable[..., str]) -> str:
    """C that runs a statement for each row. `statement` is given a C expression for the index in each column."""
    rows = np.stack(columns, axis=1).astype(np.int64)
    return "\n".join(_nest_text(nest, statement) for nest in nests_of(rows))
