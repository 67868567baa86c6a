"""Outputs as the firmware has them: in `sampleoutput.h`, from `cnn_unload`, and in its print-out."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bittrue.files import InputError
from bittrue.files.values import Array
from bittrue.targets.max7800x.devices import Memory
from bittrue.targets.max7800x.firmware.c_source import defined_arrays, read_text
from bittrue.targets.max7800x.placement.layout import Indices
from bittrue.targets.max7800x.placement.masks import LANES

_CLASS = re.compile(r"\[ *([-+]?[0-9]{1,10}) *\] *-> *Class +([0-9]{1,9})")
_CHECK = re.compile(r"\(volatile uint32_t \*\) *(0x\w{8})\)+(?: & (0x\w{1,8})\))? != (0x\w{8})\)")
_SELF_TEST_FAILED = re.compile(r"\*\*\* *FAIL *\*\*\*|Data mismatch")  # as the generated main.c prints them
Expected = dict[int, int]  # bytes by their address on the bus


def address(memory: Memory, instance: Indices | int, word: Indices | int) -> Indices:
    quadrant, within = np.divmod(instance, 4)
    return memory.address + quadrant * memory.quadrant_step + within * memory.instance_step + 4 * word


def _records(path: Path, words: list[int]) -> list[tuple[int, int, int]]:
    found, at = [], 0
    while at + 3 < len(words) and words[at] and at + 3 + words[at + 2] < len(words):
        start, mask, count = words[at : at + 3]
        found += [(start + 4 * index, mask, word) for index, word in enumerate(words[at + 3 : at + 3 + count])]
        at += 3 + count
    if words[at:] != [0]:
        raise InputError(f"{path}: SAMPLE_OUTPUT is cut short, or its counts are wrong. Generate it again.")
    return found


def read_known_answer(path: Path) -> Expected:
    """Older versions of the generator write a line of C for each word."""
    if (words := defined_arrays(path, "known answer").get("SAMPLE_OUTPUT")) is not None:
        checks = _records(path, words)
    else:
        lines = _CHECK.findall(read_text(path, "known answer"))
        checks = [(int(at, 16), int(mask or "0xffffffff", 16), int(word, 16)) for at, mask, word in lines]
    expected: Expected = {}
    for at, mask, word in checks:
        for lane in range(LANES):
            byte = word >> 8 * lane & 255
            if mask >> 8 * lane & 255 and expected.setdefault(at + lane, byte) != byte:
                raise InputError(f"{path}: lists two values for the address {at + lane:#x}. Generate it again.")
    return expected


def unload_order(shape: tuple[int, ...], wide: bool) -> Indices:
    """The positions in (C, H, W) of the values that `cnn_unload` returns."""
    positions = np.arange(np.prod(shape)).reshape(shape[0], -1)
    groups = [positions[first : first + LANES].T for first in range(0, shape[0], LANES)] if wide else [positions]
    return np.concatenate([group.ravel() for group in groups])


@dataclass(frozen=True)
class PrintOut:
    """What a board printed. Both arrays have a row for each result that it began, in the order (C, H, W)."""

    values: Array
    present: NDArray[np.bool_]  # False where a line is missing
    failure: str | None  # where the board says that its own known-answer test failed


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
        for match in _CLASS.finditer(line):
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
    lines = re.split(r"\r*\n|\r", read_text(path, "print-out"))
    failure = _failure(lines)
    has_results = any(_CLASS.search(line) for line in lines)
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
    return PrintOut(values.reshape(shape), present.reshape(shape), failure)
