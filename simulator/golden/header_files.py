"""The C headers that belong to a golden set: where they are, whether they are stale, and which may be written again.

A set's headers are the one that its manifest names, and any other of bittrue's in its folder.
"""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from bittrue.files import MAX_FILE_BYTES, InputError, reading, seals, warn
from bittrue.files.outputs import Kind, Overwrite
from bittrue.simulator.golden import header, store
from bittrue.simulator.golden.board import FirmwareLayout
from bittrue.simulator.golden.finding import HEADER_MARK
from bittrue.simulator.golden.locations import from_stored_path
from bittrue.simulator.golden.store import GoldenSet, Manifest

_MARK = HEADER_MARK.encode()


def _content(path: Path) -> bytes:
    """Empty for what cannot be a header."""
    with reading(path, "a C header"):
        return path.read_bytes() if path.is_file() and path.stat().st_size <= MAX_FILE_BYTES else b""


def _starts_with_mark(path: Path) -> bool:
    try:
        if not path.is_file():
            return False
        with path.open("rb") as stream:
            return stream.read(len(_MARK)) == _MARK
    except (OSError, ValueError):
        return False


def _definitions(text: bytes) -> bytes:
    """A header's arrays with their sizes and load addresses, without white space. Empty if it has none."""
    found = re.search(rb"#define\w{0,50}GOLDEN_VECTORS.*};", b"".join(text.split()), re.DOTALL)
    return found[0] if found else b""


def is_header(path: Path) -> bool:
    """Whether the file is a header that bittrue wrote, even if it was edited since."""
    return _starts_with_mark(path) or bool(_definitions(_content(path)))


def is_as_written(path: Path, folder: Path) -> bool:
    """Whether bittrue wrote the header, and nobody has changed it.

    Earlier releases wrote no checksum, so a header without one must be exactly that of the set in `folder`.
    """
    content = _content(path)
    if not content.startswith(_MARK):
        return False
    if seals.has_seal(content):
        return seals.is_intact(content, seals.C_COMMENT)
    with suppress(InputError):
        return seals.with_unix_line_endings(content) == header.unsealed_text(store.read(folder), path.name).encode()
    return False


def recorded_with(folder: Path, manifest: Manifest) -> Path | None:
    """The header that the manifest names, if any."""
    stored_path = manifest.get("c_header")
    return from_stored_path(folder, stored_path) if stored_path else None


def of_earlier_set(folder: Path) -> Path | None:
    """The header of the set that is being replaced, which would otherwise keep the old vectors."""
    try:
        path = recorded_with(folder, store.read_manifest(folder))
        return path if path and is_header(path) else None
    except InputError:  # there is no such set, or it is damaged
        return None


def name_in_earlier_set(folder: Path) -> str | None:
    """What the symbols in that set's header start with, if it was given a name."""
    try:
        return store.read_manifest(folder).get("c_name")
    except InputError:
        return None


def lying_in(folder: Path) -> list[Path]:
    """The headers in the set's own folder. Format 1 does not name its header, so this is the only way to find it."""
    return [path for path in sorted(folder.glob("[!.]*")) if not path.is_symlink() and _starts_with_mark(path)]


def may_rewrite(path: Path) -> bool:
    """Whether `update` may write the header that a manifest names. It warns if not.

    A manifest may come from anywhere, so it can neither have another kind of file replaced nor have folders made.
    """
    has_folder = path.parent.is_dir()
    is_vacant = has_folder and not path.exists() and not path.is_symlink()
    if is_header(path) or is_vacant:
        return True
    cause = "is no longer bittrue's" if has_folder else "has lost its folder"
    warn(f"{path}: the set's C header {cause}, so it is not written.")
    return False


def require_replaceable(folder: Path, named: Path | None, overwrite: Overwrite) -> None:
    """Refuse, before any work, unless the `named` header and those in the folder may be written."""
    kind = Kind("a C header that bittrue wrote and nobody has changed", lambda path: is_as_written(path, folder))
    for path in (named, *lying_in(folder)):
        if path is not None:
            overwrite.require_file(path, kind)


def stale(golden: GoldenSet, firmware: FirmwareLayout | None) -> dict[Path, str]:
    """The set's headers that a board must no longer be given, each with the cause.

    `firmware` is the description's placement as it is now. What a user has put before or after the arrays, such as a
    licence, does not count.
    """
    with_current_layout = replace(golden, manifest={**golden.manifest, "firmware": firmware})
    causes = {}
    for path in (recorded_with(golden.folder, golden.manifest), *lying_in(golden.folder.resolve())):
        if path is None or not is_header(path):
            continue
        found = _definitions(_content(path))
        if _definitions(header.c_header(with_current_layout, path.name).encode()) in found:
            continue
        if _definitions(header.c_header(golden, path.name).encode()) in found:
            causes[path] = "is stale: the description now has another load address or layout."
        else:
            causes[path] = "is stale: it holds other vectors."
    return causes
