"""To a board and back: the vectors as C arrays, and the outputs that it dumps."""

import re
import textwrap
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bittrue.graph.errors import InputError
from bittrue.importer import arrays
from bittrue.importer.files import PathLike, existing, reading
from bittrue.simulator.golden.store import GoldenSet
from bittrue.simulator.module_runner import Run


def chip_outputs(golden: GoldenSet) -> list[NDArray[Any]]:
    """The outputs ahead of their final scale, in the narrowest of the chip's types that the model allows."""
    found = []
    narrow = all(layer.get("output_bits", 8) == 8 for layer in golden.manifest["layers"].values())
    for y, described in zip(golden.expected.outputs, golden.manifest["outputs"]):
        values = y.astype(np.float64) / 2.0 ** described["final_scale"]
        if y.dtype.kind == "i":
            found.append(y)
        elif described["host"] or (values % 1).any() or np.abs(values).max() >= 2**31:
            found.append(values)
        else:
            found.append(values.astype(np.int8 if narrow and -128 <= values.min() <= values.max() <= 127 else np.int32))
    return found


def c_header(golden: GoldenSet, name: str) -> str:
    guard = "BITTRUE_" + re.sub(r"[^A-Z0-9]", "_", name.upper())
    lines = [
        "/* Golden vectors, written by bittrue. Each row is one vector, in the order (channel, row, column).",
        " * Outputs are the chip's integers: firmware multiplies them by 2^FINAL_SCALE. */",
        f"#ifndef {guard}\n#define {guard}\n\n#include <stdint.h>\n",
        f"#define GOLDEN_VECTORS {len(golden.inputs[0])}",
    ]
    tensors = {f"input{index}": (x, None) for index, x in enumerate(golden.inputs)}
    scales = [described["final_scale"] for described in golden.manifest["outputs"]]
    tensors |= {f"output{index}": pair for index, pair in enumerate(zip(chip_outputs(golden), scales))}
    for tensor, (values, scale) in tensors.items():
        macro, kind = f"GOLDEN_{tensor.upper()}", "double" if values.dtype.kind == "f" else f"{values.dtype}_t"
        lines.append(f"\n#define {macro}_SIZE {values[0].size} /* {' x '.join(map(str, values.shape[1:]))} */")
        lines += [] if scale is None else [f"#define {macro}_FINAL_SCALE ({scale})"]
        lines.append(f"static const {kind} golden_{tensor}[GOLDEN_VECTORS][{macro}_SIZE] = {{")
        for row in values:
            numbers = ", ".join(map(repr, row.ravel().tolist()))
            lines.append(
                textwrap.fill(
                    f"{{{numbers}}},", 116, initial_indent="  ", subsequent_indent="   ", break_on_hyphens=False
                )
            )
        lines.append("};")
    return "\n".join([*lines, "\n#endif\n"])


def _numbers(path: Path, widths: NDArray[Any]) -> NDArray[np.float64]:
    """Decimal numbers, or hexadecimal ones in two's complement. `widths` gives the bits of each one of a vector."""
    raw = path.read_bytes()
    text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    words = re.sub(r"#.*|//.*|[,;{}\[\]]", " ", text).split()
    values = []
    for word, width in zip(words, np.resize(widths, len(words)).tolist()):
        value = int(word, 16) if word.lower().startswith("0x") else float(word)
        if isinstance(value, int):
            width = 32 if value >> width else width  # a byte, printed as an int
            value -= (value >> (width - 1) == 1) << width
        values.append(value)
    return np.array(values, np.float64)


def _from_sequence(path: Path, expected: list[NDArray[Any]]) -> list[NDArray[Any]]:
    count, sizes = len(expected[0]), [y[0].size for y in expected]
    if path.suffix.lower() == ".bin":
        layout = np.dtype([(f"output{i}", y.dtype.newbyteorder("<"), y.shape[1:]) for i, y in enumerate(expected)])
        if path.stat().st_size != count * layout.itemsize:
            raise InputError(
                f"{path}: has {path.stat().st_size} bytes, where {count} vectors of {layout.itemsize} belong."
            )
        rows = np.fromfile(path, layout)
        return [rows[name] for name in layout.names or ()]
    numbers = _numbers(path, np.repeat([8 * y.itemsize for y in expected], sizes))
    if len(numbers) != count * sum(sizes):
        raise InputError(
            f"{path}: has {len(numbers)} numbers, where {count} vectors of {sum(sizes)} belong. Dump them all."
        )
    return np.split(numbers.reshape(count, -1), np.cumsum(sizes)[:-1], 1)


def read_dump(path: PathLike, golden: GoldenSet) -> Run:
    """A board's outputs, with or without their final scale, as the recording has them: with it."""
    file, unscaled, layers = existing(path, "dump"), chip_outputs(golden), {}
    if file.suffix.lower() in (".npy", ".npz"):
        outputs = [array.whole() for array in arrays.pick(file, "output")]
        stored = arrays.stored_arrays(file)
        layers = {name: stored[f"layer/{name}"].whole() for name in golden.layer_names if f"layer/{name}" in stored}
    else:
        with reading(file, "a dump of numbers"):
            outputs = _from_sequence(file, unscaled)
    if [y.size for y in outputs] != [y.size for y in unscaled]:
        found, wanted = ([y.shape for y in side] for side in (outputs, unscaled))
        raise InputError(f"{file}: has outputs of shapes {found}, where {wanted} belong. Dump every vector, in order.")
    results = []
    for y, plain, scaled, described in zip(outputs, unscaled, golden.expected.outputs, golden.manifest["outputs"]):
        y = y.reshape(plain.shape)
        is_unscaled = described["final_scale"] and (y == plain).sum() > (y == scaled).sum()
        results.append(y.astype(np.float64) * 2.0 ** described["final_scale"] if is_unscaled else y)
    return Run(results, layers)
