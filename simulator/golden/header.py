"""A set's vectors as C arrays, for a board."""

import re
import textwrap
from typing import Any

import numpy as np

from bittrue.files import seals
from bittrue.files.values import HIGHEST, LOWEST, Arrays
from bittrue.simulator.golden import board
from bittrue.simulator.golden.store import GoldenSet

MARK = "/* Golden vectors, written by bittrue."
_C_TYPES = {"float32": "float", "float64": "double"}


def chip_outputs(golden: GoldenSet) -> Arrays:
    """The outputs ahead of their final scale, in the narrowest of the chip's types that the model allows."""
    found = []
    narrow = all(layer.get("output_bits", 8) == 8 for layer in golden.manifest["layers"].values())
    for y, described in zip(golden.expected.outputs, golden.manifest["outputs"]):
        values = y.astype(np.float64) / 2.0 ** described["final_scale"]
        if y.dtype.kind == "i" or golden.keeps_types:
            found.append(y)
        elif described["host"] or (values % 1).any() or np.abs(values).max() >= 2**31:
            found.append(values)
        else:
            found.append(
                values.astype(np.int8 if narrow and LOWEST <= values.min() <= values.max() <= HIGHEST else np.int32)
            )
    return found


def c_header(golden: GoldenSet, name: str) -> str:
    """The text of a header file of this name. Its last line is a checksum, by which an edit shows."""
    return seals.sealed(unsealed_text(golden, name).encode(), seals.C_COMMENT).decode()


def unsealed_text(golden: GoldenSet, name: str) -> str:
    guard = "BITTRUE_" + re.sub(r"[^A-Z0-9]", "_", name.upper())
    remarks = [
        f"{MARK} Each row is one vector, in the order (channel, row, column).",
        " * Outputs are the chip's integers: firmware multiplies them by 2^FINAL_SCALE. */",
    ]
    if golden.keeps_types:
        remarks = [f"{MARK} Each row is one vector, in the tensor's own type and layout. */"]
    lines = [
        *remarks,
        f"#ifndef {guard}\n#define {guard}\n\n#include <stdint.h>\n",
        f"#define GOLDEN_VECTORS {len(golden.inputs[0])}",
    ]
    tensors = {f"input{index}": (x, None) for index, x in enumerate(golden.inputs)}
    scales = [described["final_scale"] for described in golden.manifest["outputs"]]
    tensors |= {f"output{index}": pair for index, pair in enumerate(zip(chip_outputs(golden), scales))}
    firmware = golden.manifest.get("firmware")
    more = board.packed(firmware, golden.inputs[0], chip_outputs(golden)) if firmware else {}
    for tensor, (values, scale) in (tensors | {name: (x, None) for name, (x, _) in more.items()}).items():
        macro, kind = f"GOLDEN_{tensor.upper()}", _C_TYPES.get(values.dtype.name, f"{values.dtype}_t")
        comment = more[tensor][1] if tensor in more else " x ".join(map(str, values.shape[1:]))
        lines.append(f"\n#define {macro}_SIZE {values[0].size} /* {comment} */")
        lines += [] if scale is None or golden.keeps_types else [f"#define {macro}_FINAL_SCALE ({scale})"]
        lines.append(f"static const {kind} golden_{tensor}[GOLDEN_VECTORS][{macro}_SIZE] = {{")
        for row in values:
            numbers = ", ".join(map(hex if values.dtype.kind == "u" and tensor in more else repr, row.ravel().tolist()))
            indents: dict[str, Any] = {"initial_indent": "  ", "subsequent_indent": "   "}
            lines.append(textwrap.fill(f"{{{numbers}}},", 116, break_on_hyphens=False, **indents))
        lines.append("};")
    return "\n".join([*lines, "\n#endif\n"])
