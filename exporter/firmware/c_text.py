"""Small pieces of C source.

All text is written with `$net` and `$NET` in place of the program's name, which `with_name` puts in at the end.
"""

import re
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass
from string import Template

import numpy as np

from bittrue.files.values import Array

INDENT = "    "
_LINE_WIDTH = 116
_LONGEST_USER_TEXT = 100


@dataclass(frozen=True)
class Part:
    """What one job adds to the header, and to the C file that needs only the C library."""

    declarations: str
    definitions: str


def fill(template: str, **values: object) -> str:
    """Put the values in for `${name}`. Braces are left alone, as C is full of them."""
    return Template(template).safe_substitute(values)


def with_name(text: str, name: str) -> str:
    return text.replace("$net", name).replace("$NET", name.upper())


def paragraphs(texts: Iterable[str]) -> str:
    """The texts that are not empty, with one blank line between them."""
    return "\n\n".join(text.strip("\n") for text in texts if text)


def indented(text: str) -> str:
    return textwrap.indent(text, INDENT)


def function(signature: str, body: str) -> str:
    return f"{signature}\n{{\n{indented(body)}\n}}"


def as_plain_text(user_text: object) -> str:
    """A file's or a layer's name, without the characters that could end a comment, join lines or form a trigraph."""
    return re.sub(r"[^A-Za-z0-9 _.,:;+=#()\[\]/-]", "_", str(user_text))[:_LONGEST_USER_TEXT]


def comment(text: str) -> str:
    """Wrapped to the line's width. Any text of the user's must have been through `as_plain_text`."""
    lines = textwrap.wrap(text, _LINE_WIDTH - len("/*  */"), break_on_hyphens=False)
    return "/* " + "\n * ".join(lines) + " */"


def c_type(dtype: object) -> str:
    return "float" if str(dtype) == "float32" else f"{dtype}_t"


def float_literal(number: float) -> str:
    """The fewest digits that give the same float32 again."""
    value = np.float32(number)
    if value == 0 or 1e-4 <= abs(value) < 1e12:
        return f"{np.format_float_positional(value, trim='0')}f"
    return f"{np.format_float_scientific(value, trim='0')}f"


def plus(number: int) -> str:
    """The text that adds a number to an expression. Empty for 0."""
    if number == 0:
        return ""
    return f" + {number}" if number > 0 else f" - {-number}"


def wrapped(items: Iterable[str]) -> str:
    """A list with commas, on as many lines as it needs."""
    lines = []
    line = ""
    for item in items:  # textwrap is too slow for a model's bytes
        if line and len(line) + len(item) > _LINE_WIDTH - 2 * len(INDENT):
            lines.append(line.rstrip())
            line = ""
        line += f"{item}, "
    return "\n".join([*lines, line.rstrip(", ")])


def _initializer(values: Array) -> str:
    if values.ndim == 1:
        literal = float_literal if values.dtype.kind == "f" else hex if values.dtype == np.uint32 else str
        content = wrapped(map(literal, values.tolist()))
    else:
        rows = [_initializer(row) for row in values]
        content = ",\n".join(rows) if any("\n" in row for row in rows) else wrapped(rows)
    is_short = "\n" not in content and len(content) < _LINE_WIDTH // 2
    return f"{{{content}}}" if is_short else f"{{\n{indented(content)}\n}}"


def constant_array(name: str, values: Array) -> str:
    sizes = "".join(f"[{size}]" for size in values.shape)
    return f"static const {c_type(values.dtype)} {name}{sizes} = {_initializer(values)};"


def channel_fields(is_per_channel: bool) -> dict[str, str]:
    """For the template of a function that converts one value, and may need to know its channel."""
    if is_per_channel:
        return {"channel_parameter": ", int channel", "at_channel": "[channel]"}
    return {"channel_parameter": "", "at_channel": ""}


def call_for_value(name: str, is_per_channel: bool) -> str:
    """A call of such a function, in terms of {value} and {channel}."""
    return f"{name}({{value}}, {{channel}})" if is_per_channel else f"{name}({{value}})"


def suffix(index: int, count: int) -> str:
    """Names are numbered only where there are several."""
    return "" if count == 1 else str(index)
