"""Reading arrays of words from generated C files. They are searched with patterns, and never compiled."""

import re
from pathlib import Path

from bittrue.files import InputError
from bittrue.files.paths import read_ascii

_COMMENT = re.compile(r"//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
# The closing brace is optional, so that a file which is cut short can be told from one without the array.
_ARRAY = re.compile(r"#define\s+(?P<name>\w+)[\s\\]+\{(?P<body>[^{}#]*)(?P<closing_brace>\}?)")
_WORD = re.compile(r"0[xX][0-9a-fA-F]{1,8}|0")


def defined_arrays(path: Path, what: str) -> dict[str, list[int]]:
    """The words of each `#define NAME { 0x..., ... }`, by its name."""
    code = _COMMENT.sub("", read_ascii(path, what))
    arrays = {}
    for array in _ARRAY.finditer(code):
        name = array["name"]
        words = array["body"].replace("\\", " ").replace(",", " ").split()
        if not array["closing_brace"] or not all(_WORD.fullmatch(word) for word in words):
            raise InputError(f"{path}: {name} is cut short, or is no list of hexadecimal words. Generate it again.")
        arrays[name] = [int(word, 16) for word in words]
    return arrays
