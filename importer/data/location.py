"""How data is named: a file or a folder, and for some formats a key after a colon, as in `test.npz:images`."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from bittrue.files import PathLike
from bittrue.files.outputs import is_same_file

# The colon follows a file's suffix, so that of a Windows drive is never taken for it.
_WITH_KEY = re.compile(r"(?P<file>.*?\.\w+):(?P<key>.+)", re.DOTALL)


@dataclass(frozen=True)
class Location:
    path: Path
    key: str | None = None

    @classmethod
    def of(cls, named: PathLike) -> "Location":
        path = Path(named)
        match = _WITH_KEY.fullmatch(path.as_posix())
        if match is None or os.path.lexists(path):
            return cls(path)
        file, _, key = path.as_posix().rpartition(":")
        if os.path.isfile(file):  # noqa: PTH113 (it never raises). The name of a folder on the way has a colon.
            return cls(Path(file), key)
        return cls(Path(match["file"]), match["key"])

    def __str__(self) -> str:
        return f"{self.path}:{self.key}" if self.key else str(self.path)

    def is_same(self, other: "Location") -> bool:
        return self.key == other.key and is_same_file(self.path, other.path)
