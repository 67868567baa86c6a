"""The rows and columns of a CSV file, as text: its separator, its header, and the columns that a key selects.

A key follows the file's name. It is `header` or `no-header`, columns such as `label`, `2..65` or `x0..x63`, or both,
as in `data.csv:header,2..65`. Rows and columns are counted from 1, as an editor does.
"""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from bittrue.files import InputError, existing, reading, suggest
from bittrue.files.forms import Rows
from bittrue.files.labels import is_number
from bittrue.importer.data.location import Location

_STATES_HEADER = {"header": True, "no-header": False}
_INDEX_HEADINGS = ("", "Unnamed: 0")  # what pandas and R write above their row numbers
_STARTS_AS_NAME = re.compile(r"[#%\s]*[^\W\d]")
_MISSING = ("na", "n/a", "#n/a", "null", "none")


class Row(NamedTuple):
    number: int
    cells: list[str]  # without the empty ones at the end
    written_count: int  # of cells, with those


def _lines(path: Path) -> Iterator[str]:
    with reading(path, "a CSV file"), path.open(encoding="utf-8-sig", newline="") as stream:
        try:
            yield from stream
        except UnicodeDecodeError as error:
            raise InputError(
                f"{path}: is not text in UTF-8. It may be in UTF-16 or a Windows code page. Save it as 'CSV UTF-8'."
            ) from error


def _separator(path: Path) -> str:
    """Told by the second line, since a header may hold any character. A comma may also be a decimal mark."""
    first_lines = list(itertools.islice((line for line in _lines(path) if line.strip()), 2))
    if not first_lines:
        raise InputError(f"{path}: has only blank lines. Copy or write it again.")
    unquoted = re.sub(r'"[^"]*"', "", first_lines[-1])
    for separator in ";\t,":
        if separator in unquoted:
            return separator
    words = unquoted.split()
    return " " if len(words) > 1 and all(map(is_number, words)) else ","


def _rows(path: Path, separator: str) -> Iterator[Row]:
    """All but blank lines. A row of empty cells may be a missing input, so it is allowed only around the table."""
    reader = csv.reader(_lines(path), delimiter=separator, skipinitialspace=True, strict=True)
    has_begun = False
    empty_row = None
    try:
        for written in reader:
            cells = [cell.strip() for cell in written]
            while cells and not cells[-1]:
                cells.pop()
            if cells and empty_row is not None:
                raise InputError(f"{path}: row {empty_row} has only empty cells. Fill it in, or delete it.")
            if cells:
                has_begun = True
                yield Row(reader.line_num, cells, len(written))
            elif has_begun and len(written) > 1 and separator != " ":
                empty_row = empty_row or reader.line_num
    except csv.Error as error:
        raise InputError(f"{path}: row {reader.line_num} is not valid CSV ({error}). Check its quotes.") from error


def counts_columns(cells: Sequence[str]) -> bool:
    """Whether the cells are 0, 1, 2, ... or 1, 2, 3, ..., in any order: the header of a table without names."""
    return any(set(cells) == {str(start + index) for index in range(len(cells))} for start in (0, 1))


def is_name(cell: str) -> bool:
    return bool(_STARTS_AS_NAME.match(cell)) and not is_number(cell) and cell.lower() not in _MISSING


def _is_value(cell: str) -> bool:
    return is_number(cell.replace(",", "."))


@dataclass(frozen=True)
class Table:
    location: Location
    separator: str
    first_rows: Sequence[Row]  # one or two
    stated_header: bool | None  # what the key says
    selection: str | None  # the key's columns

    @classmethod
    def open(cls, location: Location) -> "Table":
        path = existing(location.path, "CSV file", limit=None)
        separator = _separator(path)
        first_rows = list(itertools.islice(_rows(path, separator), 2))
        if not first_rows:
            raise InputError(f"{path}: has only empty cells. Copy or write it again.")
        first_word, _, rest = (location.key or "").partition(",")
        selection = rest if first_word in _STATES_HEADER else location.key
        return cls(location, separator, first_rows, _STATES_HEADER.get(first_word), selection or None)

    def named_with(self, word: str) -> str:
        """This file and its columns, with `header` or `no-header` stated."""
        return f"{self.location.path}:{word}" + (f",{self.selection}" if self.selection else "")

    def _selected_ends(self) -> list[str]:
        assert self.selection is not None
        if self.selection in self.first_rows[0].cells:
            return [self.selection]
        return self.selection.split("..", 1)

    def has_header(self) -> bool | None:
        """None if the first row can be a header or data."""
        if self.stated_header is not None:
            return self.stated_header
        if self.selection and not all(end.isdecimal() for end in self._selected_ends()):
            return True
        first = self.first_rows[0].cells
        second = self.first_rows[1].cells if len(self.first_rows) > 1 else []
        numbers = [cell for cell in first if _is_value(cell)]
        headings = [above for above, below in zip(first, second) if _is_value(below) and (is_name(above) or not above)]
        if not headings:  # then it is data, unless it counts the columns, or its names head columns of names
            return None if counts_columns(numbers) else False
        if not numbers:
            return any(map(is_name, headings)) or None
        counts_beside_heading = counts_columns(numbers) and (len(numbers) > 2 or first in (["", "0"], ["", "0", "1"]))
        return counts_beside_heading or None  # such as 0,1,2,label

    def _column(self, end: str, header: Sequence[str], width: int) -> int:
        if end.isdecimal():
            if len(end) > 9 or not 1 <= int(end) <= width:
                raise InputError(f"{self.location}: there is no column {end}. They are counted from 1 to {width}.")
            return int(end) - 1
        if header.count(end) != 1:
            found = f"several columns are called '{end}'. Give a number" if end in header else f"no column is '{end}'"
            raise InputError(f"{self.location}: {found}. {suggest(end, header)}")
        return header.index(end)

    def columns(self, has_header: bool) -> range:
        """Those that the key selects, or else all but for an index that has no heading."""
        first = self.first_rows[0].cells
        if self.selection is None:
            has_index = has_header and len(first) > 1 and first[0] in _INDEX_HEADINGS
            return range(1 if has_index else 0, len(first))
        written = self._selected_ends()
        ends = [self._column(end, first if has_header else [], len(first)) for end in written]
        are_headings = has_header and not self.stated_header and all(end in first for end in written)
        if are_headings and ends != [first.index(end) for end in written]:
            raise InputError(
                f"{self.location}: can mean the columns with those headings, or with those numbers. Count the columns "
                f"from 1, and name them as {self.location.path}:header,FIRST..LAST."
            )
        if ends[-1] < ends[0]:
            raise InputError(f"{self.location}: the columns are named from right to left. Swap them.")
        return range(ends[0], ends[-1] + 1)

    def headings(self) -> list[str]:
        """Of the selected columns, if the first row is a header."""
        return [self.first_rows[0].cells[column] for column in self.columns(has_header=True)]

    def form(self, has_header: bool) -> Rows:
        """Its messages name columns by their headings, where a key can."""
        names = self.headings() if has_header else []
        header = self.first_rows[0].cells
        if not has_header or len(set(header)) < len(header) or not all(name.isidentifier() for name in names):
            names = [str(column + 1) for column in self.columns(has_header)]
        key_start = {True: "header,", False: "no-header,", None: ""}[self.stated_header]
        return Rows(str(self.location.path), names, key_start)

    def whole_rows(self, has_header: bool) -> Iterator[Row]:
        """Each row of data, with as many cells as the first row has."""
        path = self.location.path
        first = self.first_rows[0]
        if has_header and len(self.first_rows) == 1:
            raise InputError(f"{path}: has a header and no row of data. Copy or write it again.")
        width = len(first.cells)
        for row in itertools.islice(_rows(path, self.separator), int(has_header), None):
            if not len(row.cells) <= width <= row.written_count:
                raise InputError(
                    f"{path}: row {row.number} has {len(row.cells)} value(s), and row {first.number} has {width}. "
                    "Give every row as many, and delete any title or note."
                )
            yield row._replace(cells=row.cells + [""] * (width - len(row.cells)))

    def rows(self, has_header: bool) -> Iterator[Row]:
        """The selected cells of each row of data."""
        columns = self.columns(has_header)
        for row in self.whole_rows(has_header):
            selected = row.cells[columns.start : columns.stop]
            if "" in selected:
                column = columns[selected.index("")] + 1
                raise InputError(
                    f"{self.location.path}: row {row.number}, column {column} is empty. Fill it in, or delete the row."
                )
            yield row._replace(cells=selected)
