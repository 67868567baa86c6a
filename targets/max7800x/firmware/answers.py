"""A network's outputs in the three forms that the firmware has them in.

- The *known answer*, in `sampleoutput.h`: the bytes that data memory must hold after the sample input, by bus address.
- The array that `cnn_unload` fills, whose order is not always (C, H, W).
- The *print-out*: the lines that a board sends to its serial port, one for each class.
"""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bittrue.files import InputError
from bittrue.files.paths import read_ascii
from bittrue.files.values import Array
from bittrue.targets.max7800x.devices import Memory
from bittrue.targets.max7800x.firmware.c_source import defined_arrays
from bittrue.targets.max7800x.placement.layout import WORD_BYTES, Indices
from bittrue.targets.max7800x.placement.masks import INSTANCES, LANES, QUADRANTS

_CLASS_LINE = re.compile(r"\[ *([-+]?[0-9]{1,10}) *\] *-> *Class +([0-9]{1,9})")  # the value, and the class
_END_OF_CLASS_LINE = re.compile(r"-> *Class\b")
# As in `if ((*((volatile uint32_t *) ADDRESS) & MASK) != WORD)`, where the mask may be missing.
_CHECK_IN_C = re.compile(r"\(volatile uint32_t \*\) *(0x\w{8})\)+(?: & (0x\w{1,8})\))? != (0x\w{8})\)")
_SELF_TEST_FAILED = re.compile(r"\*\*\* *FAIL *\*\*\*|Data mismatch")  # as the generated main.c prints them
_WHOLE_WORD = 0xFFFF_FFFF
_RECORD_HEADER_WORDS = 3

Expected = dict[int, int]  # bytes by their address on the bus


class _ExpectedWord(NamedTuple):
    address: int
    mask: int  # the bits that count
    word: int


def address(memory: Memory, instance: Indices | int, word: Indices | int) -> Indices:
    """The bus address of a word of data memory."""
    quadrant, instance_in_quadrant = np.divmod(instance, INSTANCES // QUADRANTS)
    instance_address = memory.address + quadrant * memory.quadrant_step + instance_in_quadrant * memory.instance_step
    return instance_address + WORD_BYTES * word


def _words_of_records(path: Path, array: list[int]) -> list[_ExpectedWord]:
    """A record is an address, a mask and a count, and then so many words for consecutive addresses. A 0 ends all."""
    expected = []
    position = 0
    while position + _RECORD_HEADER_WORDS < len(array):
        first = position + _RECORD_HEADER_WORDS
        start, mask, count = array[position:first]
        if start == 0 or first + count >= len(array):
            break
        for index, word in enumerate(array[first : first + count]):
            expected.append(_ExpectedWord(start + WORD_BYTES * index, mask, word))
        position = first + count
    if array[position:] != [0]:
        raise InputError(f"{path}: SAMPLE_OUTPUT is cut short, or its counts are wrong. Generate it again.")
    return expected


def _words_of_c_checks(path: Path) -> list[_ExpectedWord]:
    """Older versions of the generator write a line of C for each word."""
    checks = _CHECK_IN_C.findall(read_ascii(path, "known answer"))
    return [
        _ExpectedWord(int(start, 16), int(mask, 16) if mask else _WHOLE_WORD, int(word, 16))
        for start, mask, word in checks
    ]


def read_known_answer(path: Path) -> Expected:
    records = defined_arrays(path, "known answer").get("SAMPLE_OUTPUT")
    words = _words_of_c_checks(path) if records is None else _words_of_records(path, records)
    expected: Expected = {}
    for start, mask, word in words:
        for lane in range(WORD_BYTES):
            if _byte_of(mask, lane) == 0:
                continue
            byte = _byte_of(word, lane)
            if expected.setdefault(start + lane, byte) != byte:
                raise InputError(f"{path}: lists two values for the address {start + lane:#x}. Generate it again.")
    return expected


def _byte_of(word: int, lane: int) -> int:
    return (word >> (8 * lane)) & 0xFF


def unload_order(shape: tuple[int, ...], wide: bool) -> Indices:
    """The positions in (C, H, W) of the values that `cnn_unload` returns.

    An 8-bit output comes in that very order. A wide one comes by groups of four channels, then pixels, then channels.
    """
    channels = shape[0]
    positions = np.arange(math.prod(shape)).reshape(channels, -1)
    if not wide:
        return positions.ravel()
    groups = [positions[first : first + LANES] for first in range(0, channels, LANES)]
    return np.concatenate([group.T.ravel() for group in groups])


@dataclass(frozen=True)
class PrintOut:
    """What a board printed. Both arrays have a row for each result that it began, in the order (C, H, W)."""

    values: Array
    present: NDArray[np.bool_]  # False where a line is missing
    failure: str | None  # where the board says that its own known-answer test failed
    garbled: list[int]  # the numbers of the lines that name a class, and whose value cannot be read


def _garbled(lines: list[str]) -> list[int]:
    numbered = enumerate(lines, 1)
    return [number for number, line in numbered if _END_OF_CLASS_LINE.search(_CLASS_LINE.sub("", line))]


def _failure(lines: list[str]) -> str | None:
    for number, line in enumerate(lines, 1):
        if found := _SELF_TEST_FAILED.search(line):
            return f"The board's own known-answer test failed: line {number} says '{found[0]}'."
    return None


def _results(path: Path, lines: list[str], size: int) -> list[dict[int, int]]:
    """The value of each class, for each result. A class that is not above the one before starts the next result."""
    results: list[dict[int, int]] = []
    previous = size
    for number, line in enumerate(lines, 1):
        for match in _CLASS_LINE.finditer(line):
            value, label = map(int, match.groups())
            if label >= size:
                raise InputError(
                    f"{path}, line {number}: has class {label}, and the model has {size} outputs. "
                    "Is the firmware another network's?"
                )
            if label <= previous:
                results.append({})
            results[-1][label] = value
            previous = label
    return results


def read_print_out(path: Path, shapes: list[tuple[int, ...]], wide: bool) -> PrintOut | None:
    """None if the file has neither a line such as `[ -10733] -> Class 0: 33.3%`, nor a failed self-test."""
    lines = re.split(r"\r*\n|\r", read_ascii(path, "print-out"))
    failure = _failure(lines)
    has_results = any(_CLASS_LINE.search(line) for line in lines)
    if not has_results and failure is None:
        return None
    if has_results and len(shapes) != 1:
        raise InputError(f"{path}: a print-out has one output, and the model {len(shapes)}. Dump them all as numbers.")
    positions = unload_order(shapes[0], wide)
    results = _results(path, lines, len(positions))
    values = np.zeros((len(results), len(positions)), np.int64)
    present = np.zeros(values.shape, bool)
    for row, result in enumerate(results):
        printed = positions[list(result)]
        values[row, printed] = list(result.values())
        present[row, printed] = True
    shape = (len(results), *shapes[0])
    return PrintOut(values.reshape(shape), present.reshape(shape), failure, _garbled(lines))
