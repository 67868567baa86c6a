"""Which label belongs to which input, where the inputs are a folder's files and the labels lie elsewhere."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from bittrue.files import InputError


@dataclass(frozen=True)
class LabelRequest:
    """What is known of the labels before they are read."""

    count: int  # of inputs
    files: Sequence[PurePosixPath] = ()  # of the inputs, within their folder, if each has one
    are_names: bool = False  # whether the user has listed the classes


def natural_key(name: object) -> list[str | int]:
    """Sorts 2.png before 10.png."""
    parts = re.split(r"([0-9]{1,18})", str(name))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def require_one_order(files: Sequence[PurePosixPath], labels: Path) -> None:
    """For labels that are paired with the files by position alone."""
    for earlier, later in itertools.pairwise(files):
        if earlier.parent == later.parent and natural_key(earlier) > natural_key(later):
            raise InputError(
                f"{labels}: its labels can be in the order of the files' names, where {earlier} comes before {later}, "
                "or in that of their numbers. Pad the numbers with zeros, or give a CSV file of labels with a column "
                "of file names."
            )


def rows_of_files(column: Sequence[str], files: Sequence[PurePosixPath]) -> list[int] | None:
    """For each file, the row that names it, if this column of a table names each once: by path, name or stem."""
    paths = [PurePosixPath(cell.replace("\\", "/")) for cell in column]
    depth = max(len(file.parts) for file in files)
    names = [path.name for path in paths]
    spellings = [
        (["/".join(path.parts[-depth:]) for path in paths], [str(file) for file in files]),
        (names, [file.name for file in files]),
        (names, [file.stem for file in files]),
    ]
    for written, wanted in spellings:
        known = set(wanted)
        naming = [(name, row) for row, name in enumerate(written) if name in known]
        rows = dict(naming)
        if len(naming) == len(rows) == len(files):
            return [rows[name] for name in wanted]

    if any(path.suffix.lower() == files[0].suffix.lower() for path in paths):
        missing = sorted({file.name for file in files}.difference(names))
        cause = f"has no row for {missing[0]}" if missing else "names a file more than once"
        raise InputError(f"{cause}. Give each file of the inputs one row.")
    return None
