"""Read a *dump*: a board's outputs for a set's vectors, as bare numbers in a text, binary or NumPy file.

A dump has no labels, so one that is too short is refused, unless the caller accepts partial results and thereby says
that it is the start of the whole.
"""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from bittrue.files import InputError, arrays, reading
from bittrue.files.values import Array, Arrays
from bittrue.simulator.golden.store import LAYER_PREFIX

_DUMP_ALL = "Dump them all, or give --partial (partial=True) to check only what is there."
_UTF16_MARKS = (b"\xff\xfe", b"\xfe\xff")


@dataclass(frozen=True)
class Dump:
    outputs: Arrays  # for each output, its values over all vectors, in any shape
    has_floats: bool  # whether the file stores or writes any number as a float, whatever its value
    layers: dict[str, Array] = field(default_factory=dict)


def _words(path: Path) -> Iterator[tuple[int, str]]:
    """What stands between separators and outside comments, each with the number of its line."""
    content = path.read_bytes()
    encoding = "utf-16" if content.startswith(_UTF16_MARKS) else "utf-8-sig"
    lines = re.split(r"\r*\n|\r", content.decode(encoding, "replace"))
    for line_number, line in enumerate(lines, start=1):
        spaced = re.sub(r"#.*|//.*|[\s,;{}\[\]]", " ", line)
        try:
            words = next(csv.reader([spaced], delimiter=" ", strict=True))  # which removes quotes
        except csv.Error as error:
            raise InputError(f"{path}, line {line_number}: cannot be split into numbers ({error}). Mend it.") from error
        for word in map(str.strip, words):
            if word:
                yield line_number, word


def _is_hexadecimal(word: str) -> bool:
    return word.lower().startswith("0x")


def _is_written_as_integer(word: str) -> bool:
    return _is_hexadecimal(word) or word.lstrip("+-").isdecimal()


def _parse_number(word: str, bits: int) -> float:
    """A decimal number, or a hexadecimal one of so many bits in two's complement."""
    if not _is_hexadecimal(word):
        return float(word)
    value = int(word, 16)
    if value >> bits:  # a negative byte that was printed as an int
        bits = 32
    is_negative = value >> (bits - 1) == 1
    return float(value - 2**bits if is_negative else value)


def _bits_of_each_value(expected: Arrays) -> list[int]:
    """For the values of one vector. An unsigned value gets 32 bits, so that it is never taken for a negative one."""
    bits = []
    for output in expected:
        bits += [32 if output.dtype.kind == "u" else 8 * output.itemsize] * output[0].size
    return bits


def _split_by_output(numbers: Array, expected: Arrays) -> Arrays:
    """Each output's share of numbers that come vector after vector."""
    outputs_in_vector = np.repeat(np.arange(len(expected)), [output[0].size for output in expected])
    output_of_number = np.resize(outputs_in_vector, len(numbers))
    return [numbers[output_of_number == index] for index in range(len(expected))]


def _read_text(path: Path, expected: Arrays, partial: bool) -> Dump:
    bits = _bits_of_each_value(expected)
    numbers: list[float] = []
    line_numbers: list[int] = []
    has_floats = False
    for line_number, word in _words(path):
        try:
            numbers.append(_parse_number(word, bits[len(numbers) % len(bits)]))
        except (ValueError, OverflowError) as error:
            raise InputError(
                f"{path}, line {line_number}: {word[:40]!r} is no number. "
                "Remove it, or start a comment with # before it."
            ) from error
        line_numbers.append(line_number)
        has_floats = has_floats or not _is_written_as_integer(word)
    vector_count = len(expected[0])
    wanted = vector_count * len(bits)
    found = f"has {len(numbers)} numbers, where {vector_count} vectors of {len(bits)} belong."
    if len(numbers) > wanted:
        raise InputError(f"{path}: {found} They are complete in line {line_numbers[wanted - 1]}. Dump nothing else.")
    if len(numbers) < wanted and not partial:
        raise InputError(f"{path}: {found} It ends in line {max(line_numbers, default=1)}. {_DUMP_ALL}")
    return Dump(_split_by_output(np.array(numbers), expected), has_floats)


def _read_binary(path: Path, expected: Arrays, partial: bool) -> Dump:
    """It has the types of the C header, and so no type of its own that could tell of a final scale."""
    vector_count = len(expected[0])
    vector_bytes = sum(output[0].nbytes for output in expected)
    size = path.stat().st_size
    found = f"has {size} bytes, where {vector_count} vectors of {vector_bytes} belong."
    if size > vector_count * vector_bytes:
        raise InputError(f"{path}: {found} Dump nothing else.")
    if size < vector_count * vector_bytes and not partial:
        raise InputError(f"{path}: {found} {_DUMP_ALL}")
    parts = []
    with path.open("rb") as stream:
        for _ in range(vector_count):
            for output in expected:
                content = stream.read(output[0].nbytes)
                if len(content) % output.itemsize:
                    raise InputError(f"{path}: ends within a value of {output.itemsize} bytes. Dump whole values.")
                parts.append(np.frombuffer(content, output.dtype.newbyteorder("<")))
    return Dump(_split_by_output(np.concatenate(parts, dtype=np.float64), expected), has_floats=False)


def _read_arrays(path: Path, expected: Arrays, partial: bool) -> Dump:
    outputs = [array.whole() for array in arrays.pick(path, "output")]
    dumped_shapes = [output.shape for output in outputs]
    found = f"has outputs of shapes {dumped_shapes}, where {[output.shape for output in expected]} belong."
    if len(outputs) != len(expected) or any(dumped.size > whole.size for dumped, whole in zip(outputs, expected)):
        raise InputError(f"{path}: {found} Dump every output for every vector, in order.")
    if not partial and any(dumped.size < whole.size for dumped, whole in zip(outputs, expected)):
        raise InputError(f"{path}: {found} {_DUMP_ALL}")
    layers = {
        name.removeprefix(LAYER_PREFIX): array.whole()
        for name, array in arrays.stored_arrays(path).items()
        if name.startswith(LAYER_PREFIX)
    }
    return Dump(outputs, has_floats=any(output.dtype.kind == "f" for output in outputs), layers=layers)


def is_text(path: Path) -> bool:
    return path.suffix.lower() not in (".npy", ".npz", ".bin")


def read_dump(path: Path, expected: Arrays, partial: bool) -> Dump:
    """`expected` gives the shape and the type of each output, as the C header has them."""
    if path.suffix.lower() in (".npy", ".npz"):
        return _read_arrays(path, expected, partial)
    with reading(path, "a dump of numbers"):
        return _read_text(path, expected, partial) if is_text(path) else _read_binary(path, expected, partial)
