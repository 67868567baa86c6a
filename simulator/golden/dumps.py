"""A board's outputs against a golden set: the firmware's print-out, or a dump of numbers.

A print-out labels each value, so it is compared as far as it goes. A dump does not, so one that is too short is refused
unless the caller accepts partial results, and thereby says that it is the start of the whole.
"""

import csv
import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bittrue.files import InputError, PathLike, arrays, existing, listing, reading
from bittrue.files.values import Array, Arrays
from bittrue.simulator.compare import firmware, tails
from bittrue.simulator.compare.results import Check, TensorResult
from bittrue.simulator.golden.header import chip_outputs
from bittrue.simulator.golden.store import GoldenSet
from bittrue.targets.max7800x.firmware.answers import read_print_out

_DUMP_ALL = "Dump them all, or give --partial (partial=True) to check only what is there."


def _words(path: Path) -> Iterator[tuple[int, str]]:
    """Each with the number of its line."""
    raw = path.read_bytes()
    text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace")
    for number, line in enumerate(re.split(r"\r*\n|\r", text), 1):
        spaced = re.sub(r"#.*|//.*|[\s,;{}\[\]]", " ", line)
        try:
            fields = next(csv.reader([spaced], delimiter=" ", strict=True))
        except csv.Error as error:
            raise InputError(f"{path}, line {number}: cannot be split into numbers ({error}). Mend it.") from error
        yield from ((number, field.strip()) for field in fields if field.strip())


def _number(word: str, width: int) -> float:
    """A decimal one, or a hexadecimal one of so many bits in two's complement."""
    if not word.lower().startswith("0x"):
        return float(word)
    value = int(word, 16)
    width = 32 if value >> width else width  # a byte, printed as an int
    return float(value - ((value >> (width - 1) == 1) << width))


def _from_text(path: Path, expected: Arrays, partial: bool) -> NDArray[np.float64]:
    """The numbers in the order in which they are written: vector after vector."""
    count = len(expected[0])
    widths = [32 if y.dtype.kind == "u" else 8 * y.itemsize for y in expected for _ in range(y[0].size)]
    values: list[float] = []
    lines: list[int] = []
    for line, word in _words(path):
        try:
            values.append(_number(word, widths[len(values) % len(widths)]))
        except (ValueError, OverflowError) as error:
            raise InputError(
                f"{path}, line {line}: {word[:40]!r} is no number. Remove it, or start a comment with # before it."
            ) from error
        lines.append(line)
    wanted = count * len(widths)
    found = f"has {len(values)} numbers, where {count} vectors of {len(widths)} belong."
    if len(values) > wanted:
        raise InputError(f"{path}: {found} They are complete in line {lines[wanted - 1]}. Dump nothing else.")
    if len(values) < wanted and not partial:
        raise InputError(f"{path}: {found} It ends in line {max(lines, default=1)}. {_DUMP_ALL}")
    return np.array(values)


def _from_binary(path: Path, expected: Arrays, partial: bool) -> NDArray[np.float64]:
    """The numbers in the order in which they are written: vector after vector."""
    count = len(expected[0])
    vector_bytes = sum(y[0].nbytes for y in expected)
    size = path.stat().st_size
    found = f"has {size} bytes, where {count} vectors of {vector_bytes} belong."
    if size > count * vector_bytes:
        raise InputError(f"{path}: {found} Dump nothing else.")
    if size < count * vector_bytes and not partial:
        raise InputError(f"{path}: {found} {_DUMP_ALL}")
    parts = []
    with path.open("rb") as stream:
        for y in expected * count:
            content = stream.read(y[0].nbytes)
            if len(content) % y.itemsize:
                raise InputError(f"{path}: ends within a value of {y.itemsize} bytes. Dump whole values.")
            parts.append(np.frombuffer(content, y.dtype.newbyteorder("<")))
    return np.concatenate(parts, dtype=np.float64)


def _by_output(numbers: Array, expected: Arrays) -> Arrays:
    """Each output's share of the numbers, flat."""
    owners = np.repeat(np.arange(len(expected)), [y[0].size for y in expected])
    owners = np.resize(owners, len(numbers))
    return [numbers[owners == index] for index in range(len(expected))]


def _from_arrays(path: Path, expected: Arrays, partial: bool) -> Arrays:
    outputs = [array.whole() for array in arrays.pick(path, "output")]
    shapes = f"has outputs of shapes {[y.shape for y in outputs]}, where {[y.shape for y in expected]} belong."
    if len(outputs) != len(expected) or any(y.size > wanted.size for y, wanted in zip(outputs, expected)):
        raise InputError(f"{path}: {shapes} Dump every output for every vector, in order.")
    if not partial and any(y.size < wanted.size for y, wanted in zip(outputs, expected)):
        raise InputError(f"{path}: {shapes} {_DUMP_ALL}")
    return outputs


def _layers(path: Path, golden: GoldenSet) -> dict[str, Array]:
    stored = arrays.stored_arrays(path)
    layers = {name.removeprefix("layer/"): x for name, x in stored.items() if name.startswith("layer/")}
    if unknown := [name for name in layers if name not in golden.expected.layers]:
        raise InputError(
            f"{path}: has layer {listing(unknown)}, which the set lacks. Name one of {listing(golden.expected.layers)}."
        )
    return {name: layers[name].whole() for name in golden.expected.layers if name in layers}


def _compare_start(tensor: TensorResult, expected: Array, dumped: Array) -> TensorResult:
    """Compare the dumped values with the first of those that are expected."""
    actual = np.zeros(expected.size, np.float32 if expected.dtype == np.float32 else np.float64)
    actual[: dumped.size] = dumped.ravel()  # a float32 is read back as the float32 that it was printed from
    present = np.arange(expected.size) < dumped.size
    tensor.add_present(expected, actual.reshape(expected.shape), present.reshape(expected.shape))
    return tensor


def _compare_outputs(golden: GoldenSet, expected: Arrays, dumped: Arrays) -> list[TensorResult]:
    tensors = []
    for index, described in enumerate(golden.manifest["outputs"]):
        recorded = golden.expected.outputs[index]
        is_float_tail = described["host"] and recorded.dtype.kind == "f"
        tensor = TensorResult(f"output{index}", "tail" if is_float_tail else "output")
        tensors.append(_compare_start(tensor, recorded if is_float_tail else expected[index], dumped[index]))
    return tensors


def _add_outputs(check: Check, golden: GoldenSet, unscaled: Arrays, dumped: Arrays) -> None:
    """A dump must equal the chip's integers in every output, or else the scaled values in every output.

    If it equals neither, it fails in any case, and the shorter list of differences is the one that is shown.
    """
    as_integers = _compare_outputs(golden, unscaled, dumped)
    as_scaled = _compare_outputs(golden, golden.expected.outputs, dumped)
    if sum(x.differing for x in as_scaled) < sum(x.differing for x in as_integers):
        check.tensors += as_scaled
        check.notes.append("It is compared with the outputs times their final scale, not with the chip's integers.")
    else:
        check.tensors += as_integers


def _check_numbers(path: Path, golden: GoldenSet, partial: bool) -> tuple[Check, int]:
    unscaled = chip_outputs(golden)
    layers = {}
    if path.suffix.lower() in (".npy", ".npz"):
        dumped = _from_arrays(path, unscaled, partial)
        layers = _layers(path, golden)
    else:
        read = _from_binary if path.suffix.lower() == ".bin" else _from_text
        with reading(path, "a dump of numbers"):
            dumped = _by_output(read(path, unscaled, partial), unscaled)
    check = Check(str(path))
    for name, values in layers.items():
        expected = golden.expected.layers[name]
        check.tensors.append(TensorResult(name, "layer"))
        check.tensors[-1].add(expected[: len(np.atleast_1d(values))] if partial else expected, values, 0)
    _add_outputs(check, golden, unscaled, dumped)
    tails.require_equal_floats(check, "Print them with 9 digits, or record a model that stops before its tail.")
    present, whole = sum(y.size for y in dumped), sum(y.size for y in unscaled)
    if present < whole:
        check.notes.append(f"It has only the first {present:,} of {whole:,} values.")
    return check, math.ceil(dumped[0].size / unscaled[0][0].size)


def check_dump(path: PathLike, golden: GoldenSet, partial: bool) -> tuple[Check, int]:
    """The comparison, and the number of vectors that it covers."""
    file = existing(path, "dump")
    unscaled = chip_outputs(golden)
    printed = None
    if file.suffix.lower() not in (".npy", ".npz", ".bin"):
        printed = read_print_out(file, [y.shape[1:] for y in unscaled], wide=unscaled[0].dtype != np.int8)
    if printed is None:
        return _check_numbers(file, golden, partial)
    count, total = len(printed.values), len(unscaled[0])
    if count > total:
        raise InputError(f"{file}: has {count} results, and the set has {total} vectors. Capture one run of it.")
    return firmware.check_print_out(str(file), printed, unscaled[0][:count], total, partial), count
