"""CSV files with one input, or one label, to a row. They are parsed once, into a temporary file."""

import re

import numpy as np

from bittrue.files import InputError, listing, place
from bittrue.files.labels import Labels
from bittrue.files.stored import HeldArray, Spool, StoredArray
from bittrue.files.values import Array
from bittrue.importer.data.csv_tables import Row, Table, is_name
from bittrue.importer.data.location import Location
from bittrue.importer.data.pairing import LabelRequest, natural_key, require_one_order, rows_of_files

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


def _numbers(table: Table, row: Row, columns: range, remedy: str) -> Array:
    """`float` alone would also take `nan`, `1_000` and the digits of other scripts."""
    if not all(map(_NUMBER.fullmatch, row.cells)):
        column, cell = next(pair for pair in zip(columns, row.cells) if not _NUMBER.fullmatch(pair[1]))
        if row.number == table.first_rows[0].number:
            remedy += f" If the row is a header, name the file as {table.named_with('header')}."
        raise InputError(
            f"{table.location.path}: row {row.number}, column {column + 1} holds {cell[:40]!r}, which is no number. "
            f"{remedy}"
        )
    numbers = np.array([float(cell.replace(",", ".")) for cell in row.cells])
    if not np.isfinite(numbers).all():
        raise InputError(f"{table.location.path}: row {row.number} holds a number that is too large. Correct it.")
    return numbers


def _read_numbers(table: Table, has_header: bool, remedy: str, is_flat: bool = False) -> StoredArray:
    """As int32 if all are whole, however they are spelled, and otherwise as float64.

    `remedy` is for a cell that is no number. With `is_flat`, the one column has no axis.
    """
    columns = table.columns(has_header)
    decimal_mark = _DecimalMark(table)
    spool = Spool()
    are_whole = True
    for row in table.rows(has_header):
        numbers = _numbers(table, row, columns, remedy)
        decimal_mark.note(row)
        are_whole = are_whole and np.array_equal(numbers, np.clip(np.floor(numbers), _WHOLE.min, _WHOLE.max))
        with place(table.location):
            spool.append(numbers if is_flat else numbers[None])
    decimal_mark.require_certain()
    location = table.location
    return spool.as_array(location.path, location.key, np.int32 if are_whole else np.float64, table.form(has_header))


def _header_or_data(table: Table, what: str) -> InputError:
    first = table.first_rows[0]
    return InputError(
        f"{table.location.path}: row {first.number} ({listing(first.cells, 4)}) can be a header or {what}. Name the "
        f"file as {table.named_with('header')} to skip that row, or as {table.named_with('no-header')} to read it."
    )


def _first_selected_cells(table: Table) -> list[str]:
    columns = table.columns(has_header=False)
    return table.first_rows[0].cells[columns.start : columns.stop]


def _unordered_columns(table: Table, headings: list[str]) -> InputError:
    return InputError(
        f"{table.location.path}: its columns ({listing(headings, 4)}) can be meant in the order of the file or in that "
        f"of their headings. Name the file as {table.named_with('header')} for the first, or sort the columns."
    )


def _require_ordered_columns(table: Table) -> None:
    """A model knows its input's values only by position. Headings such as x0, x1, ... state a position too."""
    headings = table.headings()
    are_numbered = len({re.sub("[0-9]+", "0", heading, count=1) for heading in headings}) == 1
    if are_numbered and headings != sorted(headings, key=natural_key):
        raise _unordered_columns(table, headings)


def read_inputs(location: Location) -> StoredArray:
    table = Table.open(location)
    has_header = table.has_header()
    if has_header is None:
        has_header = all(map(is_name, _first_selected_cells(table)))  # a name is no input
        if not has_header:
            raise _header_or_data(table, "the first input")
    if has_header and not table.stated_header:
        _require_ordered_columns(table)
    remedy = f"Correct it. If the column holds labels or notes, name the others, as in {location.path}:FIRST..LAST."
    return _read_numbers(table, has_header, remedy)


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


def _require_one_order_of_classes(table: Table, labels: StoredArray) -> None:
    """One-hot columns are classes by position, and their headings would be classes in sorted order."""
    headings = table.headings()
    if table.stated_header or headings in (sorted(headings), sorted(headings, key=natural_key)):
        return
    if all(np.isin(piece, (0, 1)).all() and (piece.sum(1) == 1).all() for piece in labels.bounded_pieces()):
        raise _unordered_columns(table, headings)


def _read_label_columns(table: Table, has_header: bool, are_names: bool) -> StoredArray:
    columns = table.columns(has_header)
    if len(columns) == 1:
        has_numbers = any(_NUMBER.fullmatch(row.cells[0]) for row in table.rows(has_header))
        if are_names or not has_numbers:
            return _read_names(table, has_header)
        remedy = "Correct it. If the labels are names, list them with --classes."
        return _read_numbers(table, has_header, remedy, is_flat=True)

    last = table.headings()[-1] if has_header else columns.stop
    remedy = f"Correct it, or name the one column that holds the labels, as in {table.location.path}:{last}."
    labels = _read_numbers(table, has_header, remedy)
    if has_header:
        _require_one_order_of_classes(table, labels)
    return labels


def _rows_by_file_name(table: Table, has_header: bool, request: LabelRequest) -> list[int] | None:
    """For each input, its row, if a column beside the labels names the inputs' files."""
    if not request.files:
        return None
    width = len(table.first_rows[0].cells)
    for column in sorted(set(range(width)).difference(table.columns(has_header))):
        cells = [row.cells[column] for row in table.whole_rows(has_header)]
        with place(table.location.path):
            rows = rows_of_files(cells, request.files)
        if rows is not None:
            return rows
    return None


def read_labels(location: Location, request: LabelRequest) -> Labels:
    """One column of numbers or names, or several of numbers, such as one-hot labels."""
    table = Table.open(location)
    has_header = table.has_header()
    if has_header is None:
        has_header = _labels_have_header(table, request.count)
    labels = _read_label_columns(table, has_header, request.are_names)

    rows = _rows_by_file_name(table, has_header, request)
    if rows is not None:
        return Labels([HeldArray.of(location.path, location.key, labels.whole()[rows])])
    if labels.shape[0] != request.count:
        below = f" below its header ({listing(table.headings(), 4)})" if has_header else ""
        raise InputError(
            f"{location}: has {labels.shape[0]} row(s){below}, and there are {request.count} inputs. Give each a row."
        )
    require_one_order(request.files, location.path)
    return Labels([labels])
