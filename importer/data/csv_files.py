"""CSV files with one input, or one label, to a row. They are parsed once, into a temporary file."""

import re

import numpy as np

from bittrue.files import InputError, listing, place
from bittrue.files.forms import Rows
from bittrue.files.labels import Labels
from bittrue.files.stored import Spool, StoredArray
from bittrue.files.values import Array
from bittrue.importer.data.csv_tables import Row, Table, is_name
from bittrue.importer.data.location import Location

_NUMBER = re.compile(r"[+-]?(?:[0-9]+[.,]?[0-9]*|[.,][0-9]+)(?:[eE][+-]?[0-9]+)?")
_MAY_BE_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_LABEL_HEADINGS = ("label", "labels", "class", "category", "target")
_WHOLE = np.iinfo(np.int32)


class _DecimalMark:
    """Checks that a file's numbers have one decimal mark, and that it cannot be a separator of thousands."""

    def __init__(self, table: Table) -> None:
        self._path = table.location.path
        self._first: dict[str, str] = {}  # the place of each mark's first use
        # With commas as the decimal mark, spreadsheets write semicolons, and a point may group thousands.
        self._certain = set() if table.separator == ";" else {"."}

    def note(self, row: Row) -> None:
        text = "".join(row.cells)
        for mark in ".,":
            if mark not in text or (mark in self._first and mark in self._certain):
                continue
            marked = [cell for cell in row.cells if mark in cell]
            self._first.setdefault(mark, f"row {row.number} has '{marked[0]}'")
            if not all(_MAY_BE_THOUSANDS.fullmatch(cell) for cell in marked):
                self._certain.add(mark)
        if len(self._first) > 1:
            raise InputError(
                f"{self._path}: {' and '.join(self._first.values())}. Write all numbers with one decimal mark, and "
                "without separators of thousands."
            )

    def require_certain(self) -> None:
        for mark, first_use in self._first.items():
            if mark not in self._certain:
                raise InputError(
                    f"{self._path}: {first_use}, where '{mark}' can be the decimal mark or separate thousands. Save "
                    "the file with commas between the values, decimal points, and no separators of thousands."
                )


def _numbers(table: Table, row: Row, columns: range) -> Array:
    """`float` alone would also take `nan`, `1_000` and the digits of other scripts."""
    if not all(map(_NUMBER.fullmatch, row.cells)):
        column, cell = next(pair for pair in zip(columns, row.cells) if not _NUMBER.fullmatch(pair[1]))
        path = table.location.path
        remedy = f"Correct it. If the column holds labels or notes, name the others, as in {path}:FIRST..LAST."
        if row.number == table.first_rows[0].number:
            remedy += f" If the row is a header, name the file as {table.named_with('header')}."
        raise InputError(f"{path}: row {row.number}, column {column + 1} holds {cell[:40]!r}, no number. {remedy}")
    numbers = np.array([float(cell.replace(",", ".")) for cell in row.cells])
    if not np.isfinite(numbers).all():
        raise InputError(f"{table.location.path}: row {row.number} holds a number that is too large. Correct it.")
    return numbers


def _read_numbers(table: Table, has_header: bool, is_flat: bool = False) -> StoredArray:
    """As int32 if all are whole, however they are spelled, and otherwise as float64. `is_flat` is for one column."""
    columns = table.columns(has_header)
    decimal_mark = _DecimalMark(table)
    spool = Spool()
    are_whole = True
    for row in table.rows(has_header):
        numbers = _numbers(table, row, columns)
        decimal_mark.note(row)
        are_whole = are_whole and np.array_equal(numbers, np.clip(np.floor(numbers), _WHOLE.min, _WHOLE.max))
        with place(table.location):
            spool.append(numbers if is_flat else numbers[None])
    decimal_mark.require_certain()
    location = table.location
    return spool.as_array(location.path, location.key, np.int32 if are_whole else np.float64, Rows(str(location.path)))


def _header_or_data(table: Table, what: str) -> InputError:
    first = table.first_rows[0]
    return InputError(
        f"{table.location.path}: row {first.number} ({listing(first.cells, 4)}) can be a header or {what}. Name the "
        f"file as {table.named_with('header')} to skip that row, or as {table.named_with('no-header')} to read it."
    )


def _first_selected_cells(table: Table) -> list[str]:
    columns = table.columns(has_header=False)
    return table.first_rows[0].cells[columns.start : columns.stop]


def read_inputs(location: Location) -> StoredArray:
    table = Table.open(location)
    has_header = table.has_header()
    if has_header is None:
        has_header = all(map(is_name, _first_selected_cells(table)))  # a name is no input
        if not has_header:
            raise _header_or_data(table, "the first input")
    return _read_numbers(table, has_header)


def _labels_have_header(table: Table, count: int) -> bool:
    """For labels whose first row can be a header or data. The number of inputs rules one of the two out."""
    first_cells = _first_selected_cells(table)
    row_count = 0
    times_seen = 0
    for row in table.rows(has_header=False):
        row_count += 1
        times_seen += row.cells == first_cells
    is_lone_name = times_seen == 1 and all(map(is_name, first_cells))
    if is_lone_name and (row_count == count + 1 or first_cells[0].lower() in _LABEL_HEADINGS):
        return True
    if row_count == count + 1:
        raise _header_or_data(table, f"a label, of which there would be {row_count} for {count} inputs")
    return False


def _read_names(table: Table, has_header: bool) -> StoredArray:
    spool = Spool()
    for row in table.rows(has_header):
        spool.append(np.array(row.cells))
    return spool.as_array(table.location.path, table.location.key)


def read_labels(location: Location, count: int) -> Labels:
    """One column of numbers or names, or several of numbers, such as one-hot labels. There are `count` inputs."""
    table = Table.open(location)
    has_header = table.has_header()
    if has_header is None:
        has_header = _labels_have_header(table, count)
    columns = table.columns(has_header)
    has_names = any(not _NUMBER.fullmatch(cell) for row in table.rows(has_header) for cell in row.cells)
    if has_names and len(columns) > 1:
        last = table.first_rows[0].cells[-1] if has_header else columns.stop
        raise InputError(
            f"{location}: has {len(columns)} columns, which are not all numbers. Name the one that holds the labels, "
            f"as in {location.path}:{last}."
        )
    if has_names:
        return Labels([_read_names(table, has_header)])
    return Labels([_read_numbers(table, has_header, is_flat=len(columns) == 1)])
