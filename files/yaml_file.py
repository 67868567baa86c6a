"""YAML files as plain values, whose mappings remember their lines."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from bittrue.files.errors import InputError, brief
from bittrue.files.paths import MAX_TEXT_BYTES, PathLike, existing, reading

MAX_VALUES = 200_000  # with aliases expanded; the largest published description has 3,000
MAX_DEPTH = 32
_MAX_NUMBER_LENGTH = 400

_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = (None, "!", *(_TAG + kind for kind in ("str", "int", "float", "bool", "null", "seq", "map")))
_Parser = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # PyYAML may be built without its C parser


class LinedDict(dict[Any, Any]):
    """A mapping, with the line where it starts and that of each key."""

    def __init__(self, line: int = 1) -> None:
        super().__init__()
        self.line = line
        self.lines: dict[Any, int] = {}


class _Builder:
    """Builds values from the parser's events. PyYAML's own composer would expand and recurse without limit."""

    def __init__(self, file: Path, what: str, events: Iterator[Any]) -> None:
        self._file = file
        self._what = what
        self._events = events
        self._anchors: dict[str, tuple[Any, int, int]] = {}  # each value, with its expanded size and its depth
        self._count = 0  # the values so far, with aliases expanded
        self._deepest = 0  # the greatest depth within the value that is being built
        self._scalars = yaml.SafeLoader("")

    def _error(self, event: Any, message: str) -> InputError:
        return InputError(f"{self._file}:{event.start_mark.line + 1}: {message}")

    def document(self) -> Any:
        found = None
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                value = self._value(next(self._events), 0)
                if found is not None and value is not None:
                    raise self._error(event, f"a second document starts here, and a {self._what} is one. Remove '---'.")
                found = value if found is None else found
        return found

    def _grow(self, event: Any, values: int, depth: int) -> None:
        """Count so many more values at this depth, and enforce the limits."""
        self._count = self._count + values
        self._deepest = max(self._deepest, depth)
        if self._count > MAX_VALUES:
            raise self._error(
                event, f"the {self._what} has over {MAX_VALUES:,} values once its aliases are expanded. Write less."
            )
        if depth > MAX_DEPTH:
            raise self._error(event, f"the {self._what} is nested more than {MAX_DEPTH} deep. Check the brackets.")

    def _value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(
                    event, f"the alias *{event.anchor} names no anchor that is complete before it. Write the value out."
                )
            value, size, height = self._anchors[event.anchor]
            self._grow(event, size, depth + height)
            return value
        count_before = self._count
        deepest_before = self._deepest
        self._deepest = depth
        self._grow(event, 1, depth)
        if event.tag not in _PLAIN_TAGS:
            raise self._error(event, f"the tag {event.tag} is not plain data. Remove it.")
        if isinstance(event, yaml.ScalarEvent):
            value = self._scalar(event)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, depth + 1) for item in self._until(yaml.SequenceEndEvent)]
        else:
            value = self._mapping(event, depth)
        if event.anchor:
            self._anchors[event.anchor] = (value, self._count - count_before, self._deepest - depth)
        self._deepest = max(self._deepest, deepest_before)
        return value

    def _until(self, end: type) -> Iterator[Any]:
        while not isinstance(event := next(self._events), end):
            yield event

    def _scalar(self, event: Any) -> Any:
        text = event.value
        tag = event.tag
        if tag in (None, "!"):
            if not event.implicit[0] or len(text) > _MAX_NUMBER_LENGTH:
                return text
            if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+", text):  # PyYAML takes 1e-3 for text
                return float(text)
            tag = self._scalars.resolve(yaml.ScalarNode, text, (True, False))
        if tag.removeprefix(_TAG) not in ("int", "float", "bool", "null"):
            return text  # dates too
        try:
            node = yaml.ScalarNode(tag, text[:_MAX_NUMBER_LENGTH].lower())
            return self._scalars.yaml_constructors[tag](self._scalars, node)
        except (ValueError, KeyError, IndexError, OverflowError):
            return text

    def _mapping(self, start: Any, depth: int) -> LinedDict:
        mapping = LinedDict(start.start_mark.line + 1)
        merged = []
        for event in self._until(yaml.MappingEndEvent):
            key = self._value(event, depth + 1)
            value = self._value(next(self._events), depth + 1)
            if isinstance(key, list | dict):
                raise self._error(event, "a key must be a word or a number. Check the colons and the indentation.")
            if key == "<<":
                merged += value if isinstance(value, list) else [value]
                continue
            if key in mapping:
                raise self._error(
                    event, f"duplicate key '{key}', which line {mapping.lines[key]} has already. Keep one of the two."
                )
            mapping[key] = value
            mapping.lines[key] = event.start_mark.line + 1
        for part in merged:
            if not isinstance(part, LinedDict):
                raise self._error(start, "'<<' merges mappings only. Give it an alias of one.")
            for key in (key for key in part if key not in mapping):
                mapping[key] = part[key]
                mapping.lines[key] = part.lines[key]
        return mapping


def parse_yaml(text: bytes, file: Path, what: str) -> Any:
    return _Builder(file, what, yaml.parse(text, _Parser)).document()


def read_yaml(path: PathLike, what: str) -> Any:
    """The file's one document, or None if it has only comments. Its mappings are `LinedDict`s."""
    file = existing(path, what, MAX_TEXT_BYTES)
    with reading(file, "YAML text"):
        try:
            return parse_yaml(file.read_bytes(), file, what)
        except yaml.reader.ReaderError as error:
            raise InputError(
                f"{file}: byte {error.position} of the {what} is no text in UTF-8 ({error.reason}). Save it as UTF-8."
            ) from error
        except yaml.MarkedYAMLError as error:
            line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
            raise InputError(
                f"{file}{line}: the {what} is not valid YAML ({error.problem or brief(error)}). "
                "Check the indentation, which takes spaces only, and the colons and brackets."
            ) from error
