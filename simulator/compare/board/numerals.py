"""The lines of a text file of results, and the numbers in them, as C's `printf` writes those."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bittrue.files import InputError
from bittrue.files.values import Array
from bittrue.simulator.compare.board.results import Wanted

_UTF16_MARKS = (b"\xff\xfe", b"\xfe\xff")
_COMMENT = re.compile(r"#.*|//.*")
_SEPARATOR = re.compile(r"[\s,;{}\[\]]")
_NUMBER = re.compile(r"0x[0-9a-f]{1,16}|[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|inf|nan)", re.IGNORECASE)


class Numeral(NamedTuple):
    """A number as it is written. What a hexadecimal one stands for depends on the output that it belongs to."""

    text: str
    line: int


def read_lines(path: Path) -> list[str]:
    content = path.read_bytes()
    encoding = "utf-16" if content.startswith(_UTF16_MARKS) else "utf-8-sig"
    return re.split(r"\r*\n|\r", content.decode(encoding, "replace"))


def words_of(text: str) -> list[str]:
    """What stands between separators and ahead of any comment. A quote that is not closed stays in its word."""
    spaced = _SEPARATOR.sub(" ", _COMMENT.sub("", text))
    try:
        words = next(csv.reader([spaced], delimiter=" ", strict=True))  # which removes quotes
    except csv.Error:
        words = spaced.split()
    return [word.strip() for word in words if word.strip()]


def is_number(word: str) -> bool:
    return _NUMBER.fullmatch(word) is not None


def no_number(path: Path, line: int, words: Iterable[str]) -> InputError:
    """The error for a line of results in which one of these words is no number."""
    word = next(word for word in words if not is_number(word))
    remedy = "Capture the run again, or remove that, or start a comment with # before it."
    return InputError(f"{path}, line {line}: {word[:40]!r} is no number. {remedy}")


def _is_hexadecimal(word: str) -> bool:
    return word.lower().startswith("0x")


def has_floats(numerals: Iterable[Numeral]) -> bool:
    """Whether any is not written as an integer, whatever its value."""
    return not all(_is_hexadecimal(text) or text.lstrip("+-").isdecimal() for text, _ in numerals)


def _value_of(word: str, bits: int) -> float:
    """A decimal number, or a hexadecimal one of so many bits in two's complement."""
    if not _is_hexadecimal(word):
        return float(word)
    value = int(word, 16)
    if value >> bits:  # a negative byte that was printed as an int
        bits = 32
    is_negative = value >> (bits - 1) == 1
    return float(value - 2**bits if is_negative else value)


def values_of(numerals: Sequence[Numeral], wanted: Wanted) -> Array:
    """The first numeral begins a result. An unsigned value gets 32 bits, so that it is never taken for negative."""
    bits_by_output = [32 if dtype.kind == "u" else 8 * dtype.itemsize for dtype in wanted.dtypes]
    bits = np.resize(np.repeat(bits_by_output, wanted.sizes), len(numerals)).tolist()
    return np.array([_value_of(numeral.text, width) for numeral, width in zip(numerals, bits)], np.float64)
