"""A set's vectors as the text of a C header, for a board."""

import re
import textwrap
from collections.abc import Callable

import numpy as np

from bittrue.files import seals
from bittrue.files.values import HIGHEST, LOWEST, Array, Arrays
from bittrue.simulator.golden import board
from bittrue.simulator.golden.finding import HEADER_MARK
from bittrue.simulator.golden.store import GoldenSet

_C_FLOAT_TYPES = {"float32": "float", "float64": "double"}
_LINE_WIDTH = 116


def _without_final_scale(output: Array, final_scale: int, is_hosted: bool, may_be_int8: bool) -> Array:
    """A float output as the chip's integers, or as float64 where it does not consist of those."""
    values = output.astype(np.float64) / 2.0**final_scale
    has_fractions = (values % 1).any()
    if is_hosted or has_fractions or np.abs(values).max() >= 2**31:
        return values
    if may_be_int8 and values.min() >= LOWEST and values.max() <= HIGHEST:
        return values.astype(np.int8)
    return values.astype(np.int32)


def chip_outputs(golden: GoldenSet) -> Arrays:
    """The outputs ahead of their final scale, in the narrowest of the chip's types that the model allows."""
    has_no_wide_layer = all(layer.get("output_bits", 8) == 8 for layer in golden.manifest["layers"].values())
    outputs = []
    for output, entry in zip(golden.expected.outputs, golden.manifest["outputs"]):
        if output.dtype.kind == "i" or not golden.has_simulate_mode:
            outputs.append(output)
        else:
            outputs.append(_without_final_scale(output, entry["final_scale"], entry["host"], has_no_wide_layer))
    return outputs


def _array_lines(
    prefix: str,
    name: str,
    rows: Array,
    comment: str,
    final_scale: int | None = None,
    as_text: Callable[[int], str] = repr,
) -> list[str]:
    """The macros and the definition of `PREFIX_NAME`, which has one row for each vector."""
    macro = f"{prefix}_{name}".upper()
    c_type = _C_FLOAT_TYPES.get(rows.dtype.name, f"{rows.dtype}_t")
    lines = ["", f"#define {macro}_SIZE {rows[0].size} /* {comment} */"]
    if final_scale is not None:
        lines.append(f"#define {macro}_FINAL_SCALE ({final_scale})")
    lines.append(f"static const {c_type} {prefix}_{name}[{prefix.upper()}_VECTORS][{macro}_SIZE] = {{")
    for row in rows:
        numbers = ", ".join(map(as_text, row.ravel().tolist()))
        lines += textwrap.wrap(
            f"{{{numbers}}},", _LINE_WIDTH, initial_indent="  ", subsequent_indent="   ", break_on_hyphens=False
        )
    lines.append("};")
    return lines


def _shape_comment(rows: Array) -> str:
    return " x ".join(map(str, rows.shape[1:]))


def _opening_comment(golden: GoldenSet) -> list[str]:
    if not golden.has_simulate_mode:
        return [f"{HEADER_MARK} Each row is one vector, in the tensor's own type and layout. */"]
    return [
        f"{HEADER_MARK} Each row is one vector, in the order (channel, row, column).",
        " * Outputs are the chip's integers: firmware multiplies them by 2^FINAL_SCALE. */",
    ]


def unsealed_text(golden: GoldenSet, name: str) -> str:
    """The text of a header file of this name, without the checksum."""
    own_name = golden.manifest.get("c_name")
    start = f"{own_name}_" if own_name else ""
    prefix = f"{start}golden"
    guard = f"{start.upper()}BITTRUE_" + re.sub(r"[^A-Z0-9]", "_", name.upper())
    lines = _opening_comment(golden)
    lines += [f"#ifndef {guard}", f"#define {guard}", "", "#include <stdint.h>", ""]
    lines.append(f"#define {prefix.upper()}_VECTORS {golden.count}")
    if golden.is_sequence:
        remark = "/* run the vectors in order from the initial state, with no reset */"
        lines.append(f"#define {prefix.upper()}_SEQUENCE 1 {remark}")
    for index, rows in enumerate(golden.inputs):
        lines += _array_lines(prefix, f"input{index}", rows, _shape_comment(rows))
    outputs = chip_outputs(golden)
    for index, (rows, entry) in enumerate(zip(outputs, golden.manifest["outputs"])):
        final_scale = entry["final_scale"] if golden.has_simulate_mode else None
        lines += _array_lines(prefix, f"output{index}", rows, _shape_comment(rows), final_scale)
    firmware = golden.manifest.get("firmware")
    if firmware:
        for array in board.firmware_arrays(firmware, golden.inputs[0], outputs, golden.is_sequence):
            as_text = hex if array.rows.dtype.kind == "u" else repr
            lines += _array_lines(prefix, array.name, array.rows, array.comment, as_text=as_text)
    return "\n".join([*lines, "", "#endif", ""])


def c_header(golden: GoldenSet, name: str) -> str:
    """The text of a header file of this name. Its last line is a checksum, by which an edit shows."""
    return seals.sealed(unsealed_text(golden, name).encode(), seals.C_COMMENT).decode()
