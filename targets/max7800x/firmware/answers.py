"""Outputs as the firmware has them: in `sampleoutput.h`, from `cnn_unload`, and in its print-out."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bittrue.files import InputError
from bittrue.files.values import Array
from bittrue.targets.max7800x.devices import Memory
from bittrue.targets.max7800x.firmware.c_source import defined_arrays, read_text
from bittrue.targets.max7800x.placement.layout import LANES, Indices

_CLASS = re.compile(r"\[ *([-+]?[0-9]{1,10}) *\] *-> *Class +([0-9]{1,9})")
_CHECK = re.compile(r"\(volatile uint32_t \*\) *(0x\w{8})\)+(?: & (0x\w{1,8})\))? != (0x\w{8})\)")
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
    return {
        at + lane: word >> 8 * lane & 255
        for at, mask, word in checks
        for lane in range(LANES)
        if mask >> 8 * lane & 255
    }


def unload_order(shape: tuple[int, ...], wide: bool) -> Indices:
    """The positions in (C, H, W) of the values that `cnn_unload` returns."""
    positions = np.arange(np.prod(shape)).reshape(shape[0], -1)
    groups = [positions[first : first + LANES].T for first in range(0, shape[0], LANES)] if wide else [positions]
    return np.concatenate([group.ravel() for group in groups])


@dataclass(frozen=True)
class PrintOut:
    values: Array  # a row for each whole vector, in the order (C, H, W)
    notes: tuple[str, ...]


def read_print_out(path: Path, shapes: list[tuple[int, ...]], wide: bool) -> PrintOut | None:
    """None if the file has no line such as `[ -10733] -> Class 0: 33.3%`."""
    lines = enumerate(re.split(r"\r*\n|\r", read_text(path, "print-out")), 1)
    if not (found := [(number, *map(int, x)) for number, line in lines for x in _CLASS.findall(line)]):
        return None
    if len(shapes) != 1:
        raise InputError(f"{path}: a print-out has one output, and the model {len(shapes)}. Dump them all as numbers.")
    size = int(np.prod(shapes[0]))
    for position, (number, _, label) in enumerate(found):
        if label != position % size:
            raise InputError(
                f"{path}, line {number}: has class {label}, where class {position % size} of the model's {size} "
                "belongs. A line was lost, or the firmware is another network's. Capture it again from the start."
            )
    count, rest = divmod(len(found), size)
    if not count:
        raise InputError(f"{path}: ends at class {rest - 1}, and the model has {size}. Capture a whole result.")
    printed = np.array([value for _, value, _ in found[: count * size]]).reshape(count, size)
    notes = [f"{path} ends within a vector, at class {rest - 1}, which is left out."] * bool(rest)
    return PrintOut(printed[:, np.argsort(unload_order(shapes[0], wide))].reshape(count, *shapes[0]), tuple(notes))
