"""TFLite models that firmware projects keep as C arrays. The source is only searched, and is never compiled.

An array is a model if its bytes 4 to 8 are the mark of a TFLite file. It may be a list of bytes or of little-endian
words, or a string.
"""

import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from bittrue.files.errors import InputError, listing, suggest
from bittrue.files.paths import MAX_FILE_BYTES, read_ascii
from bittrue.files.tflite.model import IDENTIFIER

SUFFIXES = (".c", ".cc", ".cpp", ".cxx", ".h", ".hh", ".hpp", ".hxx", ".inc", ".ino")

_STRING = r'"(?:\\.|[^"\\\n])*+"'
_CHARACTER = r"'(?:\\.[0-9a-fA-F]{0,2}|[^'\\\n])'"
_STRING_CHARACTER_OR_COMMENT = re.compile(rf"{_STRING}|{_CHARACTER}|//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
# A brace starts no list if a string comes next, or is assigned next, as in a namespace. The closing brace is optional,
# so that a file which is cut short can be told from one without a model.
_LIST = r'\{(?!(?:[^{};]*?=)?\s*+")(?P<list>[^{};]*+)(?P<closing_brace>\}?)'
_INITIALIZER = re.compile(rf"{_LIST}|(?P<strings>(?:{_STRING}\s*+)++)")
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]+|[0-7]{1,3}|.)")
_NUMBER = re.compile(r"(?:\([\w ]+\))?\s*(?P<sign>-?)\s*(?P<digits>0[xX][0-9a-fA-F]+|0[bB][01]+|[0-9]+)[uUlL]*")
_ARRAY_NAME = re.compile(r"\b([A-Za-z_]\w*+)\s*+\[(?!\[)([^\[\]]*+)\]")
_OTHER_NAME = re.compile(r"#\s*define\s+(\w+)[\s{]*$|\b([A-Za-z_]\w*+)[\s={]*$")
_NAMED_ESCAPES = dict(zip("abfnrtv", "\a\b\f\n\r\t\v"))
_LONGEST_DECLARATION = 1000
_WORD_SIZES = (1, 2, 4, 8)
_BYTES_PER_LINE = 16


class _Array(NamedTuple):
    name: str
    line: int
    content: bytes


def _unescaped(text: str) -> bytes:
    def character(escape: re.Match[str]) -> str:
        code = escape[1]
        if code[0] == "x" and len(code) > 1:
            return chr(int(code[1:], 16) % 256)
        return chr(int(code, 8) % 256) if code[0] in "01234567" else _NAMED_ESCAPES.get(code, code)

    return _ESCAPE.sub(character, text).encode("latin-1")


def _simplified(token: re.Match[str]) -> str:
    """A character becomes its number, and a comment its line ends."""
    text = token[0]
    if text.startswith("'"):
        return str(_unescaped(text[1:-1])[0])
    return text if text.startswith('"') else " " + "\n" * text.count("\n")


def _code_of(path: Path) -> str:
    """The source without its comments, and with each character literal as a number."""
    text = read_ascii(path, "C source")
    with_plain_line_ends = text.replace("\r\n", "\n").replace("\r", "\n")
    return _STRING_CHARACTER_OR_COMMENT.sub(_simplified, with_plain_line_ends.replace("\\\n", ""))


@functools.lru_cache(maxsize=4096)
def _word(entry: str, size: int) -> bytes | None:
    """None if the entry is no integer that a word of this size holds."""
    number = _NUMBER.fullmatch(entry.strip())
    if number is None:
        return None
    digits = number["digits"]
    is_octal = digits.isdigit() and digits.startswith("0")
    try:
        value = int(number["sign"] + digits, 8 if is_octal else 0)
        return value.to_bytes(size, "little", signed=value < 0)
    except (ValueError, OverflowError):
        return None


def _word_size(body: str) -> int | None:
    """That at which the list starts as a TFLite file does. None if it is no model."""
    first_entries = body.split(",", 8)[:8]
    for size in _WORD_SIZES:
        start = b""
        for entry in first_entries:
            start += _word(entry, size) or bytes(size)
        if start[4:8] == IDENTIFIER:
            return size
    return None


def _listed_bytes(body: str, size: int, where: str) -> bytes:
    words: list[bytes] = []
    for entry in body.rstrip().removesuffix(",").split(","):
        word = _word(entry, size)
        if word is None:
            raise InputError(
                f"{where}: has {' '.join(entry.split())[:40]!r} at entry {len(words):,}, which is no integer of "
                f"{8 * size} bits. Write the array again, or name the .tflite file."
            )
        words.append(word)
    return b"".join(words)


def _declared(code: str, start: int) -> tuple[str, int]:
    """The name of the array whose initializer starts here, and the number of entries that it declares, or 0."""
    without_strings = re.sub(_STRING, "", code[max(start - _LONGEST_DECLARATION, 0) : start])
    declaration = re.split("[;}]", without_strings)[-1]
    arrays = _ARRAY_NAME.findall(declaration)
    if arrays:
        name, length = arrays[-1]
        return name, int(length) if re.fullmatch("[1-9][0-9]{0,9}", length.strip()) else 0
    other = _OTHER_NAME.search(declaration)
    return (other[1] or other[2]) if other else "its array", 0


def _models(path: Path) -> Iterator[_Array]:
    code = _code_of(path)
    if "{" not in code and _word_size(code):  # only the entries, for a source that includes them between its braces
        code = f"{{{code}}}"
    for initializer in _INITIALIZER.finditer(code):
        content = b""
        if initializer["strings"]:
            content = b"".join(_unescaped(string[1:-1]) for string in re.findall(_STRING, initializer["strings"]))
            size = 1 if content[4:8] == IDENTIFIER else None
        else:
            size = _word_size(initializer["list"])
        if size is None:
            continue
        name, length = _declared(code, initializer.start())
        line = code.count("\n", 0, initializer.start()) + 1
        where = f"{path}: {name}, in line {line}"
        if not content:
            if not initializer["closing_brace"]:
                raise InputError(f"{where}: is cut short. Copy or write the file again.")
            content = _listed_bytes(initializer["list"], size, where)
        if 0 < length * size < len(content) or length * size > MAX_FILE_BYTES:
            raise InputError(f"{where}: declares {length:,} entries, and has {len(content) // size:,}. Write it again.")
        yield _Array(name, line, content.ljust(length * size, b"\0"))  # as C fills an array that is declared longer


def holds_a_model(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and next(_models(path), None) is not None


def read_model(path: Path, name: str | None = None) -> bytes:
    """The bytes of the TFLite file that the source holds. If it holds several, `name` says which."""
    models = list(_models(path))
    if not models:
        raise InputError(
            f"{path}: holds no TFLite model as an array. Name the file that has the array's bytes, and not a header "
            "that only declares it. If it includes a .tflite file, as with INCBIN, name that file. A model that was "
            "compiled to code, as by Edge Impulse's EON, cannot be read."
        )
    names = list(dict.fromkeys(model.name for model in models))
    if name is not None and name not in names:
        raise InputError(f"{path}: has no model '{name}'. {suggest(name, names)}")
    if name is None and len(names) > 1:
        raise InputError(f"{path}: holds the models {listing(names)}. Choose one, as in {path}:{names[0]}.")
    chosen = [model for model in models if name in (None, model.name)]
    if len({model.content for model in chosen}) > 1:
        raise InputError(
            f"{path}: defines {chosen[0].name} in the lines {listing(model.line for model in chosen)}, and only the "
            "preprocessor can tell which counts. Remove the others."
        )
    return chosen[0].content


def _masked(token: re.Match[str]) -> str:
    """Like `_simplified`, but every character keeps its place."""
    return token[0] if token[0].startswith('"') else _simplified(token).replace("\n", "").ljust(len(token[0]))


def _written(content: bytes, word_size: int | None, line_end: str) -> str:
    """As entries of this size, or with None as strings."""
    lines = []
    for start in range(0, len(content), _BYTES_PER_LINE):
        row = content[start : start + _BYTES_PER_LINE]
        if word_size is None:
            lines.append('"' + "".join(f"\\x{byte:02x}" for byte in row) + '"')
        else:
            words = (row[at : at + word_size].ljust(word_size, b"\0") for at in range(0, len(row), word_size))
            lines.append(" ".join(f"0x{word[::-1].hex()}," for word in words))
    return "".join(f"{line_end}  {line}" for line in lines) + line_end


def new_source(name: str, content: bytes) -> bytes:
    """A C source with a TFLite file as its only array."""
    entries = _written(content, 1, "\n")
    array = f"alignas(16) const unsigned char {name}[] = {{{entries}}};\n"
    return f"#include <stdalign.h>\n\n{array}const unsigned int {name}_len = {len(content)};\n".encode()


def with_model(source: bytes, name: str | None, old: bytes, new: bytes) -> bytes:
    """The source, whose model of this name is `old`, with `new` in its place. Any mention of its length follows."""
    text = source.decode("latin-1")
    code = _STRING_CHARACTER_OR_COMMENT.sub(_masked, re.sub(r"\\\r?\n", lambda joint: " " * len(joint[0]), text))
    line_end = "\r\n" if "\r\n" in text else "\n"
    if "{" not in code and (size := _word_size(code)):
        return _written(new, size, line_end).lstrip().encode()

    def around(part: str, word_size: int) -> str:
        """The text beside an array. It has the length in bytes, or in words."""
        lengths = {str(len(old) // unit): str(-(-len(new) // unit)) for unit in (word_size, 1)}
        lengths[str(len(old) + 1)] = str(len(new) + 1)  # of a string, with its terminator
        return re.sub(r"(?<![\w.])\d+(?=[uUlL]*\b)", lambda number: lengths.get(number[0], number[0]), part)

    pieces = []
    done = 0
    size = 1
    for initializer in _INITIALIZER.finditer(code):
        if initializer["strings"]:
            joined = b"".join(_unescaped(string[1:-1]) for string in re.findall(_STRING, initializer["strings"]))
            own_size, is_model = None, joined[4:8] == IDENTIFIER
        else:
            own_size = _word_size(initializer["list"])
            is_model = own_size is not None
        if not is_model or name not in (None, _declared(code, initializer.start())[0]):
            continue
        start, end = initializer.span("strings" if own_size is None else "list")
        is_in_macro = re.search(r"\\\r?\n", text[start:end]) or "#define" in text[:start].rpartition("\n")[2]
        size = own_size or 1
        pieces += [
            around(text[done:start], size),
            _written(new, own_size, " \\" + line_end if is_in_macro else line_end),
        ]
        done = end
    return "".join([*pieces, around(text[done:], size)]).encode("latin-1")
