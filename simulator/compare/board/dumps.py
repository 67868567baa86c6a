"""Read a *dump*: a board's results as bare numbers, vector after vector, in a text, binary or NumPy file.

A dump has no labels, so one that is too short is refused, unless the caller accepts partial results and thereby says
that it is the start of the whole.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from bittrue.files import InputError, arrays
from bittrue.files.values import Array
from bittrue.simulator.compare.board import numerals
from bittrue.simulator.compare.board.numerals import Numeral
from bittrue.simulator.compare.board.results import BoardResults, Wanted, as_rows

LAYER_PREFIX = "layer/"  # of a layer's array in a NumPy file
_DUMP_ALL = "Dump them all, or give --partial (partial=True) to check only what is there."


def _results(path: Path, values: Array, present: Array, wanted: Wanted, has_floats: bool) -> BoardResults:
    vectors = np.arange(len(values)) % wanted.vector_count
    dumped = int(present.sum())
    whole = wanted.vector_count * wanted.size
    missing = f"It has only the first {dumped:,} of {whole:,} values." if dumped < whole else None
    return BoardResults(path, vectors, values, present, has_floats, missing=missing)


def read_text(path: Path, written: Sequence[Numeral], wanted: Wanted, partial: bool) -> BoardResults:
    """Firmware with one input may run it again and again."""
    whole = wanted.vector_count * wanted.size
    repeats_one_vector = wanted.vector_count == 1 and len(written) % whole == 0
    found = f"has {len(written)} numbers, where {wanted.vector_count} vectors of {wanted.size} belong."
    if len(written) > whole and not repeats_one_vector:
        raise InputError(f"{path}: {found} They are complete in line {written[whole - 1].line}. Dump nothing else.")
    if len(written) < whole and not partial:
        last_line = written[-1].line if written else 1
        raise InputError(f"{path}: {found} It ends in line {last_line}. {_DUMP_ALL}")
    values, present = as_rows(numerals.values_of(written, wanted), wanted.size)
    return _results(path, values, present, wanted, numerals.has_floats(written))


def read_binary(path: Path, wanted: Wanted, partial: bool) -> BoardResults:
    """It has the types of the board's arrays, and so no type of its own that could tell of a final scale."""
    bytes_by_output = [size * dtype.itemsize for size, dtype in zip(wanted.sizes, wanted.dtypes)]
    whole = wanted.vector_count * sum(bytes_by_output)
    length = path.stat().st_size
    found = f"has {length} bytes, where {wanted.vector_count} vectors of {sum(bytes_by_output)} belong."
    if length > whole:
        raise InputError(f"{path}: {found} Dump nothing else.")
    if length < whole and not partial:
        raise InputError(f"{path}: {found} {_DUMP_ALL}")
    parts = []
    with path.open("rb") as stream:
        for _ in range(wanted.vector_count):
            for output_bytes, dtype in zip(bytes_by_output, wanted.dtypes):
                content = stream.read(output_bytes)
                if len(content) % dtype.itemsize:
                    raise InputError(f"{path}: ends within a value of {dtype.itemsize} bytes. Dump whole values.")
                parts.append(np.frombuffer(content, dtype.newbyteorder("<")))
    values, present = as_rows(np.concatenate(parts, dtype=np.float64), wanted.size)
    return _results(path, values, present, wanted, has_floats=False)


def _require_sizes(path: Path, outputs: Sequence[Array], wanted: Wanted, partial: bool) -> None:
    shapes = [(wanted.vector_count, *shape) for shape in wanted.shapes]
    found = f"has outputs of shapes {[output.shape for output in outputs]}, where {shapes} belong."
    surplus = [output.size - math.prod(shape) for output, shape in zip(outputs, shapes)]
    if len(outputs) != len(shapes) or max(surplus) > 0:
        raise InputError(f"{path}: {found} Dump every output for every vector, in order.")
    if min(surplus) < 0 and not partial:
        raise InputError(f"{path}: {found} {_DUMP_ALL}")


def read_arrays(path: Path, wanted: Wanted, partial: bool) -> BoardResults:
    outputs = [array.whole() for array in arrays.pick(path, "output")]
    _require_sizes(path, outputs, wanted, partial)
    row_count = max(math.ceil(output.size / size) for output, size in zip(outputs, wanted.sizes))
    values = []
    present = []
    for output, size in zip(outputs, wanted.sizes):
        own_values, own_present = as_rows(output.ravel(), size)
        further_rows = ((0, row_count - len(own_values)), (0, 0))
        values.append(np.pad(own_values, further_rows))
        present.append(np.pad(own_present, further_rows))
    layers = {
        name.removeprefix(LAYER_PREFIX): array.whole()
        for name, array in arrays.stored_arrays(path).items()
        if name.startswith(LAYER_PREFIX)
    }
    has_floats = any(output.dtype.kind == "f" for output in outputs)
    return replace(_results(path, np.hstack(values), np.hstack(present), wanted, has_floats), layers=layers)
