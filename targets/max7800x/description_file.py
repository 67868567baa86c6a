"""Reading a description, from its YAML to a `Description`.

Each mapping's keys are read first, by the tables in `description_keys`. The layers are then sorted by their `sequence`
numbers. Only after that can the names and indices in `in_sequences` and `weight_source` be resolved.
Every error names the file and the line.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from bittrue.files import InputError, PathLike, UnsupportedError, listing, place, suggest, warn
from bittrue.files.yaml_file import LinedDict, read_yaml
from bittrue.targets.max7800x import description_keys
from bittrue.targets.max7800x.description import BUFFER, INPUT, Buffer, Description, Layer

_REFERENCE_KEYS = ("in_sequences", "weight_source")
_INPUT_LABELS = ("input", "-1")
_MOST_INDEX_DIGITS = 9


@dataclass
class _Keys:
    """The keys of one YAML mapping. All three are by the key's main spelling."""

    values: dict[str, Any] = field(default_factory=dict)
    lines: dict[str, int] = field(default_factory=dict)
    written: dict[str, tuple[Any, Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class _UnresolvedLayer:
    layer: Layer
    references: Mapping[str, Any]  # its `in_sequences` and `weight_source`, where it has them, still with names


def read_description(path: PathLike) -> Description:
    return as_description(read_yaml(path, "description"), Path(path))


def as_description(content: Any, path: Path) -> Description:
    """`content` is the parsed YAML, and `path` is named in errors."""
    if not isinstance(content, LinedDict):
        raise InputError(f"{path}:1: is no network description, which has the keys arch, dataset and layers.")
    top = _read_keys(path, content, description_keys.TOP_KEYS, description_keys.REFUSED_TOP_KEYS)
    entries = top.values.get("layers")
    if not isinstance(entries, list) or not entries or not all(isinstance(entry, LinedDict) for entry in entries):
        raise InputError(
            f"{path}:{top.lines.get('layers', content.line)}: 'layers' must list at least one layer, and each must "
            "have keys, as in '- operation: conv2d'."
        )
    unresolved = _read_layers(path, entries)
    by_label = _layers_by_label(path, [each.layer for each in unresolved])

    buffer = None
    if "data_buffer" in top.values:
        buffer = _read_buffer(path, top.values["data_buffer"], top.lines["data_buffer"])
        if buffer.name.lower() in ("input", *by_label):
            raise InputError(f"{path}:{buffer.line}: the buffer's name, '{buffer.name}', is taken. Choose another.")

    layers = [_resolved(path, each, by_label, buffer) for each in unresolved]
    if not any(layer.output for layer in layers):
        layers[-1] = replace(layers[-1], output=True)
    elif not layers[-1].output:
        warn(f"{path}:{layers[-1].line}: the last layer is no output, as only others are marked. Add output: true.")

    description = Description(
        path=path,
        arch=top.values.get("arch"),
        layers=tuple(layers),
        lines=top.lines,
        written=top.written,
        output_map=top.values.get("output_map"),
        buffer=buffer,
    )
    for layer in description.layers:
        description.sharing(layer)  # raises if a chain of weight sources leads to no weights
    return description


def _read_keys(
    path: Path, mapping: LinedDict, readers: Mapping[str, description_keys.ValueReader], refused: Mapping[str, str]
) -> _Keys:
    aliases = {alias: key for alias, key in description_keys.ALIASES.items() if key in readers}
    keys = _Keys()
    for spelling, value in mapping.items():
        line = mapping.lines[spelling]
        lower_case = str(spelling).lower()
        key = aliases.get(lower_case, lower_case)
        with place(f"{path}:{line}"):
            if key in refused:
                raise UnsupportedError(
                    f"'{spelling}' is for {refused[key]}, and bittrue does not simulate that. "
                    "Describe the network without it, or use its model file."
                )
            if key not in readers:
                raise InputError(f"unknown key '{spelling}'. {suggest(key, [*readers, *aliases])}")
            if key in keys.values:
                raise InputError(
                    f"duplicate key '{spelling}': line {keys.lines[key]} sets {key} already. Keep one of them."
                )
            with place(spelling):
                keys.values[key] = readers[key](value)
        keys.lines[key] = line
        keys.written[key] = (spelling, value)
        if key in description_keys.FLAGS and isinstance(value, str) and value.lower() in ("false", "0"):
            warn(f"{path}:{line}: {spelling}: '{value}' is text, which the generator takes for true. Write false.")
    return keys


def _read_buffer(path: Path, entries: Any, line: int) -> Buffer:
    if not isinstance(entries, list) or len(entries) != 1 or not isinstance(entries[0], LinedDict):
        raise InputError(f"{path}:{line}: data_buffer must list one buffer, as in '- name: frames'.")
    entry = entries[0]
    keys = _read_keys(path, entry, description_keys.BUFFER_KEYS, refused={})
    values = keys.values
    missing = [key for key in description_keys.BUFFER_KEYS if key != "width" and key not in values]
    if missing:
        raise InputError(f"{path}:{entry.line}: the buffer lacks {listing(missing)}. Add that.")
    frames, *other_axes = values["dim"]
    if any(size > 1 for size in other_axes):
        raise UnsupportedError(
            f"{path}:{keys.lines['dim']}: bittrue has no rolling buffer with two axes. Give one number."
        )
    return Buffer(
        line=entry.line,
        name=values["name"],
        processors=values["processors"],
        offset=values["offset"],
        channels=values["channels"],
        frames=frames,
    )


def _read_layer_keys(path: Path, entry: LinedDict) -> _Keys:
    keys = _read_keys(path, entry, description_keys.LAYER_KEYS, description_keys.REFUSED_LAYER_KEYS)
    values = keys.values
    lines = keys.lines
    operation = values.get("operation")
    if operation in description_keys.ELTWISE_KINDS:  # `operation: add` is short for a passthrough with `eltwise: add`
        if values.get("eltwise") not in (None, operation):
            raise InputError(
                f"{path}:{lines['eltwise']}: eltwise contradicts the operation, {operation}. Keep one of them."
            )
        values["operation"] = "none"
        values["eltwise"] = operation
        lines.setdefault("eltwise", lines["operation"])
    if "max_pool" in values and "avg_pool" in values:
        line = max(lines["max_pool"], lines["avg_pool"])
        raise InputError(f"{path}:{line}: the layer has both max_pool and avg_pool. Keep one of them.")
    if values.get("operation") == "none":
        values.pop("weight_source", None)
    return keys


def _read_layers(path: Path, entries: Sequence[LinedDict]) -> list[_UnresolvedLayer]:
    """In the order of their sequence numbers, which may have gaps. A layer without one follows the entry before it."""
    by_sequence: dict[int, _UnresolvedLayer] = {}
    sequence = -1
    for entry in entries:
        keys = _read_layer_keys(path, entry)
        sequence = keys.values.pop("sequence", sequence + 1)
        references = {key: keys.values.pop(key) for key in _REFERENCE_KEYS if key in keys.values}
        layer = Layer(index=sequence, line=entry.line, lines=keys.lines, written=keys.written, **keys.values)
        if sequence in by_sequence:
            raise InputError(
                f"{path}:{layer.line_of('sequence')}: this layer's sequence is {sequence}, as is that of the layer "
                f"on line {by_sequence[sequence].layer.line}. Give each its own."
            )
        by_sequence[sequence] = _UnresolvedLayer(layer, references)
    in_order = [by_sequence[sequence] for sequence in sorted(by_sequence)]
    return [_UnresolvedLayer(replace(each.layer, index=index), each.references) for index, each in enumerate(in_order)]


def _layers_by_label(path: Path, layers: Sequence[Layer]) -> dict[str, Layer]:
    """A layer's label is its name, or its index if it has none. Case does not count, so these are in lower case."""
    by_label = {layer.label: layer for layer in layers if layer.name is None}
    for layer in layers:
        if layer.name is None:
            continue
        other = by_label.setdefault(layer.label.lower(), layer)
        if other is not layer:
            raise InputError(
                f"{path}:{layer.line_of('name')}: the layer on line {other.line} is called '{other.label}' already. "
                "Choose another name."
            )
    for label, layer in by_label.items():
        if _is_reserved(label, by_label):
            raise InputError(f"{path}:{layer.line_of('name')}: the name '{layer.name}' is reserved. Choose another.")
    return by_label


def _is_reserved(label: str, by_label: Mapping[str, Layer]) -> bool:
    if label in _INPUT_LABELS or label == "_orig_mod":  # torch takes the latter for a compiled model
        return True
    # In the graph, a node within a layer is called `layer/node`, and a node between the layers `/node`.
    before_last_slash = label.rpartition("/")[0]
    return label.startswith("/") or before_last_slash in by_label


def _resolved(path: Path, unresolved: _UnresolvedLayer, by_label: Mapping[str, Layer], buffer: Buffer | None) -> Layer:
    layer = unresolved.layer
    references = unresolved.references
    if buffer is None and (layer.buffer_shift or layer.buffer_insert):
        raise InputError(f"{path}:{layer.line_of('buffer_shift', 'buffer_insert')}: there is no data_buffer. Add it.")

    sources = []
    with place(f"{path}:{layer.line_of('in_sequences')}: in_sequences"):
        for reference in references.get("in_sequences", [layer.index - 1]):
            is_buffer = buffer is not None and str(reference).lower() == buffer.name.lower()
            sources.append(BUFFER if is_buffer else _index_of(reference, by_label))
        if max(sources) >= layer.index:
            raise InputError(f"layer {max(sources)} has not run before this one, {layer.index}. Name an earlier one.")

    weight_source = None
    if "weight_source" in references:
        with place(f"{path}:{layer.line_of('weight_source')}: weight_source"):
            weight_source = _index_of(references["weight_source"], by_label)
            if weight_source == INPUT:
                raise InputError("the input has no weights. Name a layer that has.")
    return replace(layer, in_sequences=tuple(sources), weight_source=weight_source)


def _index_of(reference: int | str, by_label: Mapping[str, Layer]) -> int:
    """The layer that a name or an index stands for, or INPUT. Text is tried as a name first, and then as an index."""
    text = str(reference).lower()
    if text in _INPUT_LABELS:
        return INPUT
    if isinstance(reference, str) and text in by_label:
        return by_label[text].index
    is_index = text.isascii() and text.isdigit() and len(text) <= _MOST_INDEX_DIGITS
    if is_index and int(text) < len(by_label):
        return int(text)
    if isinstance(reference, int):
        hint = f"Indices run from 0 to {len(by_label) - 1}, and -1 is the input."
    else:
        names = [layer.name for layer in by_label.values() if layer.name]
        hint = suggest(text, [*names, "input"])
    raise InputError(f"there is no layer '{reference}'. {hint}")
