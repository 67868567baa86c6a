"""The outputs that a board dumps."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bittrue.files import InputError, PathLike, arrays, existing, reading
from bittrue.files.values import Arrays
from bittrue.graph.model import Run
from bittrue.simulator.golden.header import chip_outputs
from bittrue.simulator.golden.store import GoldenSet
from bittrue.targets.max7800x.firmware.answers import read_print_out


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


def _numbers(path: Path, count: int, widths: list[int]) -> NDArray[np.float64]:
    """A row for each of `count` vectors. `widths` gives the bits of each number of a vector."""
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
    if len(values) != (wanted := count * len(widths)):
        found = f"has {len(values)} numbers, where {count} vectors of {len(widths)} belong."
        if len(values) > wanted:
            raise InputError(f"{path}: {found} They are complete in line {lines[wanted - 1]}. Dump nothing else.")
        raise InputError(f"{path}: {found} It ends in line {max(lines, default=1)}. Dump them all.")
    return np.array(values).reshape(count, -1)


def _from_sequence(path: Path, expected: Arrays) -> Arrays:
    count, sizes = len(expected[0]), [y[0].size for y in expected]
    if path.suffix.lower() == ".bin":
        layout = np.dtype([(f"output{i}", y.dtype.newbyteorder("<"), y.shape[1:]) for i, y in enumerate(expected)])
        if path.stat().st_size != count * layout.itemsize:
            raise InputError(
                f"{path}: has {path.stat().st_size} bytes, where {count} vectors of {layout.itemsize} belong."
            )
        rows = np.fromfile(path, layout)
        return [rows[name] for name in layout.names or ()]
    numbers = _numbers(
        path, count, np.repeat([32 if y.dtype.kind == "u" else 8 * y.itemsize for y in expected], sizes).tolist()
    )
    return np.split(numbers, np.cumsum(sizes)[:-1], 1)


def read_dump(path: PathLike, golden: GoldenSet) -> tuple[Run, tuple[str, ...]]:
    """A board's outputs as the recording has them, with the final scale, and notes. A print-out may have fewer."""
    file, unscaled, layers = existing(path, "dump"), chip_outputs(golden), {}
    wide, total = unscaled[0].dtype != np.int8, len(unscaled[0])
    is_text = file.suffix.lower() not in (".npy", ".npz", ".bin")
    if printed := is_text and read_print_out(file, [y.shape[1:] for y in unscaled], wide):
        if (count := len(printed.values)) > total:
            raise InputError(f"{file}: has {count} results, and the set has {total} vectors. Capture one run of it.")
        fewer = [f"{file} has results for the first {count} of the set's {total} vectors."] * (count < total)
        return Run([printed.values * 2.0 ** golden.manifest["outputs"][0]["final_scale"]]), (*printed.notes, *fewer)
    if file.suffix.lower() in (".npy", ".npz"):
        outputs = [array.whole() for array in arrays.pick(file, "output")]
        stored = arrays.stored_arrays(file)
        layers = {name: stored[f"layer/{name}"].whole() for name in golden.expected.layers if f"layer/{name}" in stored}
    else:
        with reading(file, "a dump of numbers"):
            outputs = _from_sequence(file, unscaled)
    if [y.size for y in outputs] != [y.size for y in unscaled]:
        found, wanted = ([y.shape for y in side] for side in (outputs, unscaled))
        raise InputError(f"{file}: has outputs of shapes {found}, where {wanted} belong. Dump every vector, in order.")
    results = []
    for y, plain, scaled, described in zip(outputs, unscaled, golden.expected.outputs, golden.manifest["outputs"]):
        y = (y.astype(np.float32) if plain.dtype == np.float32 else y).reshape(plain.shape)  # as it was printed from
        is_unscaled = described["final_scale"] and (y == plain).sum() > (y == scaled).sum()
        results.append(y.astype(np.float64) * 2.0 ** described["final_scale"] if is_unscaled else y)
    return Run(results, layers), ()
