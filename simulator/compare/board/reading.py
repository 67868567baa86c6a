"""Read a board's results from a file of any of the forms that they come in."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from bittrue.files import InputError, PathLike, existing, listing, reading
from bittrue.simulator.compare.board import dumps, log_lines, log_results, numerals
from bittrue.simulator.compare.board.numerals import Numeral
from bittrue.simulator.compare.board.results import BoardResults, Wanted
from bittrue.targets.max7800x.firmware.answers import PrintOut, read_print_out


def _from_print_out(path: Path, printed: PrintOut, wanted: Wanted) -> BoardResults:
    """Firmware with one input may run it again and again."""
    count = len(printed.values)
    if count > wanted.vector_count > 1:
        raise InputError(
            f"{path}: has {count} results, for {wanted.vector_count} inputs. Capture one run of the same inputs."
        )
    missing = []
    if count < wanted.vector_count:
        missing.append(f"It has results for only the first {count} of {wanted.vector_count} inputs.")
    absent_lines = np.argwhere(~printed.present)
    if len(absent_lines):
        missing.append(f"It lacks {len(absent_lines):,} line(s), the first of them in result {absent_lines[0][0]}.")
    if printed.garbled:
        missing.append(f"The value in line {listing(printed.garbled)} cannot be read.")
    return BoardResults(
        path,
        vectors=np.arange(count) % wanted.vector_count,
        values=printed.values.reshape(count, -1),
        present=printed.present.reshape(count, -1),
        missing=" ".join(missing) or None,
        is_print_out=True,
    )


def _bare_numerals(texts: Sequence[str]) -> list[Numeral] | None:
    """None if anything but numbers and comments is in the lines."""
    written = []
    for line, text in enumerate(texts, start=1):
        words = numerals.words_of(text)
        if not all(map(numerals.is_number, words)):
            return None
        written += [Numeral(word, line) for word in words]
    return written


def _read_log(path: Path, texts: Sequence[str], wanted: Wanted) -> BoardResults:
    lines = log_lines.result_lines(path, texts, wanted)
    if not lines:
        raise InputError(
            f"{path}: is no ONNX or TFLite file, and has no line with the {wanted.size} value(s) of a result. "
            f"{log_lines.HOW_TO_PRINT}"
        )
    return log_results.as_results(path, lines, wanted)


def _read_failed_log(path: Path, texts: Sequence[str], wanted: Wanted, failure: str) -> BoardResults:
    """The board has failed, whether or not it printed results. Any that it did may tell why."""
    try:
        return replace(_read_log(path, texts, wanted), failure=failure)
    except InputError:
        nothing = np.zeros((0, wanted.size))
        return BoardResults(path, np.zeros(0, np.int64), nothing, nothing.astype(bool), failure=failure)


def _read_text(path: Path, wanted: Wanted, partial: bool, is_wide: bool) -> BoardResults:
    printed = read_print_out(path, list(wanted.shapes), is_wide)
    texts = numerals.read_lines(path)
    failure = (printed.failure if printed else None) or log_lines.failure_in(texts)
    if printed is not None and len(printed.values):
        return replace(_from_print_out(path, printed, wanted), failure=failure)
    if failure:
        return _read_failed_log(path, texts, wanted, failure)
    written = _bare_numerals(texts)
    return _read_log(path, texts, wanted) if written is None else dumps.read_text(path, written, wanted, partial)


def read_results(path: PathLike, wanted: Wanted, partial: bool, is_wide: bool) -> BoardResults:
    """`is_wide` says that a MAX7800x unloads the output as 32-bit values, which it does in an order of their own."""
    file = existing(path, "file of results")
    suffix = file.suffix.lower()
    if suffix in (".npy", ".npz"):
        return dumps.read_arrays(file, wanted, partial)
    with reading(file, "a board's results"):
        if suffix == ".bin":
            return dumps.read_binary(file, wanted, partial)
        return _read_text(file, wanted, partial, is_wide)
