"""A set's vectors as C arrays, for a board, and the files that hold them."""

import re
import textwrap
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bittrue.files import MAX_FILE_BYTES, reading, warn
from bittrue.files.values import HIGHEST, LOWEST, Arrays
from bittrue.simulator.golden import board, store
from bittrue.simulator.golden.store import GoldenSet

_MARK = "/* Golden vectors, written by bittrue."
_C_TYPES = {"float32": "float", "float64": "double"}


def chip_outputs(golden: GoldenSet) -> Arrays:
    """The outputs ahead of their final scale, in the narrowest of the chip's types that the model allows."""
    found = []
    narrow = all(layer.get("output_bits", 8) == 8 for layer in golden.manifest["layers"].values())
    for y, described in zip(golden.expected.outputs, golden.manifest["outputs"]):
        values = y.astype(np.float64) / 2.0 ** described["final_scale"]
        if y.dtype.kind == "i" or golden.is_standard:
            found.append(y)
        elif described["host"] or (values % 1).any() or np.abs(values).max() >= 2**31:
            found.append(values)
        else:
            found.append(
                values.astype(np.int8 if narrow and LOWEST <= values.min() <= values.max() <= HIGHEST else np.int32)
            )
    return found


def c_header(golden: GoldenSet, name: str) -> str:
    guard = "BITTRUE_" + re.sub(r"[^A-Z0-9]", "_", name.upper())
    remarks = [
        f"{_MARK} Each row is one vector, in the order (channel, row, column).",
        " * Outputs are the chip's integers: firmware multiplies them by 2^FINAL_SCALE. */",
    ]
    if golden.is_standard:
        remarks = [f"{_MARK} Each row is one vector, in the tensor's own type and layout. */"]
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
        lines += [] if scale is None or golden.is_standard else [f"#define {macro}_FINAL_SCALE ({scale})"]
        lines.append(f"static const {kind} golden_{tensor}[GOLDEN_VECTORS][{macro}_SIZE] = {{")
        for row in values:
            numbers = ", ".join(map(hex if values.dtype.kind == "u" and tensor in more else repr, row.ravel().tolist()))
            indents: dict[str, Any] = {"initial_indent": "  ", "subsequent_indent": "   "}
            lines.append(textwrap.fill(f"{{{numbers}}},", 116, break_on_hyphens=False, **indents))
        lines.append("};")
    return "\n".join([*lines, "\n#endif\n"])


def is_header(path: Path) -> bool:
    """Whether the file is one that `c_header` made."""
    try:
        if not path.is_file():
            return False
        with path.open("rb") as stream:
            return stream.read(len(_MARK)) == _MARK.encode()
    except (OSError, ValueError):
        return False


def recorded_with(folder: Path, manifest: dict[str, Any]) -> Path | None:
    return store.path_in(folder, manifest["c_header"]) if manifest.get("c_header") else None


def lying_in(folder: Path) -> list[Path]:
    """Format 1 does not name its header, so this is the only way to find it."""
    return [x for x in sorted(folder.glob("[!.]*")) if not x.is_symlink() and is_header(x)]


def may_rewrite(path: Path) -> bool:
    """A set's word alone is no reason to replace someone's file, or to make folders."""
    if is_header(path) or (path.parent.is_dir() and not path.exists() and not path.is_symlink()):
        return True
    found = "is no longer bittrue's" if path.parent.is_dir() else "has lost its folder"
    warn(f"{path}: the set's C header {found}, so it is not written.")
    return False


def _definitions(text: bytes) -> bytes:
    """A header's arrays with their sizes and load addresses, without white space. Empty if it has none."""
    found = re.search(rb"#defineGOLDEN_VECTORS.*};", b"".join(text.split()), re.DOTALL)
    return found[0] if found else b""


def stale(golden: GoldenSet, firmware: dict[str, Any] | None) -> dict[Path, str]:
    """The set's headers that a board must no longer be given, each with the cause.

    `firmware` is the description's placement as it is now. What a user has put before or after the arrays, such as a
    licence, does not count.
    """
    named = recorded_with(golden.folder, golden.manifest)
    paths = [path for path in (named, *lying_in(golden.folder.resolve())) if path and path.is_file()]
    current = replace(golden, manifest={**golden.manifest, "firmware": firmware})
    causes = {}
    for path in dict.fromkeys(paths):
        if path.stat().st_size > MAX_FILE_BYTES:
            continue
        with reading(path, "a C header"):
            found = _definitions(path.read_bytes())
        if not found and not is_header(path):
            continue  # the name is now that of another file
        if found and _definitions(c_header(current, path.name).encode()) in found:
            continue
        if found and _definitions(c_header(golden, path.name).encode()) in found:
            causes[path] = "is stale: the description now has another load address or layout."
        else:
            causes[path] = "is stale: it holds other vectors."
    return causes
