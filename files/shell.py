"""Commands that are printed for the user to paste into this system's shell."""

import re
import shlex
import sys
from collections.abc import Iterable
from pathlib import PurePath

Word = str | PurePath

_PLAIN_ON_WINDOWS = re.compile(r"[\w./:=+-]+")
# What PowerShell still interprets between double quotes. A `$` before a slash, as in //server/c$/, is no variable.
_SPECIAL_IN_DOUBLE_QUOTES = re.compile(r'[`"\u201c-\u201e]|\$(?!/)')
_SINGLE_QUOTE = re.compile(r"['\u2018-\u201b]")  # PowerShell takes the typographic ones too


def _quoted_for_windows(text: str) -> str:
    """Both cmd and PowerShell take double quotes. Where no form suits both, it is PowerShell's."""
    if _PLAIN_ON_WINDOWS.fullmatch(text):
        return text
    if _SPECIAL_IN_DOUBLE_QUOTES.search(text):
        return "'" + _SINGLE_QUOTE.sub(r"\g<0>\g<0>", text) + "'"
    return f'"{text}"'


def quoted(word: Word) -> str:
    """One argument. A path gets forward slashes, which Windows takes too, and which Git Bash does not swallow."""
    text = word.as_posix() if isinstance(word, PurePath) else word
    if isinstance(word, PurePath) and text.startswith("-"):  # it would be read as an option
        text = f"./{text}"
    return _quoted_for_windows(text) if sys.platform == "win32" else shlex.quote(text)


def command_line(words: Iterable[Word]) -> str:
    return " ".join(map(quoted, words))
