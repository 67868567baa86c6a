"""The little that is read of generated C."""

import re
from pathlib import Path

from bittrue.files import InputError, existing

_COMMENT = re.compile(r"//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)


def read_text(path: Path, what: str) -> str:
    """Only its ASCII counts, so any encoding of which that is a part will do, and UTF-16."""
    return existing(path, what).read_bytes().replace(b"\0", b"").decode("latin-1")


def defined_arrays(path: Path, what: str) -> dict[str, list[int]]:
    """The lists of words that `#define` gives names to."""
    arrays = {}
    for name, body, end in re.findall(
        r"#define\s+(\w+)[\s\\]+\{([^{}#]*)(\}?)", _COMMENT.sub("", read_text(path, what))
    ):
        words = body.replace("\\", " ").replace(",", " ").split()
        if not end or not all(re.fullmatch(r"0[xX][0-9a-fA-F]{1,8}|0", word) for word in words):
            raise InputError(f"{path}: {name} is cut short, or is no list of hexadecimal words. Generate it again.")
        arrays[name] = [int(word, 16) for word in words]
    return arrays
