"""From a description's text to its layers, in order and with their references resolved."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from bittrue.files import InputError, PathLike, UnsupportedError, listing, place, suggest, warn
from bittrue.files.values import Shape
from bittrue.files.yaml_file import LinedDict, read_yaml
from bittrue.targets.max7800x import description_keys

INPUT, BUFFER = -1, -2  # the network's input and its rolling buffer, among the layers' indices
Written = Mapping[str, tuple[Any, Any]]  # each key and value as the file has them, by the key's main spelling
_REFERENCES = ["in_sequences", "weight_source"]


@dataclass(frozen=True)
class Layer:
    """One entry of `layers`, with a field for each key. Sizes are as written: one number, or one for each axis."""

    index: int
    line: int
    lines: Mapping[str, int]  # of the keys that it has
    written: Written = field(compare=False)
    name: str | None = None
    in_sequences: tuple[int, ...] = ()
    operation: str = "conv2d"  # "none" if it has no weights
    kernel_size: Shape | None = None
    pad: Shape | None = None
    output_pad: Shape | None = None
    stride: Shape | None = None
    dilation: Shape = (1,)
    groups: int = 1
    activate: str | None = None
    max_pool: Shape | None = None
    avg_pool: Shape | None = None
    pool_stride: Shape = (1,)
    pool_dilation: Shape = (1,)
    eltwise: Literal["add", "sub", "xor", "or"] | None = None
    operands: int = 2
    pool_first: bool = True
    flatten: bool = False
    in_dim: Shape | None = None
    in_channels: int | None = None
    out_channels: int | None = None
    in_crop: Shape = (0, 0)
    output_width: int = 8
    output_shift: int | None = None
    quantization: int | Literal["binary"] | None = None
    output: bool = False
    weight_source: int | None = None
    streaming: bool = False
    data_format: str = "HWC"
    processors: int | None = None
    output_processors: int | None = None
    in_offset: int | None = None
    out_offset: int | None = None
    write_gap: int | None = None
    read_gap: int | None = None
    bias_group: tuple[int, ...] | None = None
    calcx4: bool = False
    readahead: bool = False
    tcalc: bool = False
    buffer_shift: int = 0
    buffer_insert: int = 0

    @property
    def label(self) -> str:
        return self.name or str(self.index)

    @property
    def has_weights(self) -> bool:
        return self.operation != "none"

    def line_of(self, *wanted: str) -> int:
        """The line of the first of these keys that the layer has, or else the layer's own."""
        return next((self.lines[key] for key in wanted if key in self.lines), self.line)


@dataclass(frozen=True)
class Buffer:
    """A tensor of (channels, frames) that persists between inferences, the oldest frame first."""

    line: int
    name: str
    processors: int
    offset: int
    channels: int
    frames: int


@dataclass(frozen=True)
class Description:
    path: Path
    arch: str | None
    layers: tuple[Layer, ...]
    lines: Mapping[str, int]
    written: Written
    output_map: int | None = None
    buffer: Buffer | None = None

    @property
    def is_placed(self) -> bool:
        """A mask here and there only tells a number of channels."""
        return 2 * sum(layer.processors is not None for layer in self.layers) >= len(self.layers)

    def sharing(self, layer: Layer) -> list[Layer]:
        """The layer, its `weight_source`, and so on, up to the one that takes weights from the checkpoint."""
        chain = [layer]
        while (source := chain[-1].weight_source) is not None:
            if not self.layers[source].has_weights or any(source == earlier.index for earlier in chain):
                raise InputError(
                    f"{self.path}:{chain[-1].line_of('weight_source')}: weight_source: layer "
                    f"{self.layers[source].label} has no weights of its own to share. Name a layer that has."
                )
            chain.append(self.layers[source])
        return chain


def _read_keys(
    path: Path, entry: LinedDict, known: Mapping[str, description_keys.Reader], refused: Mapping[str, str]
) -> tuple[dict[str, Any], dict[str, int], Written]:
    """By each key's main spelling."""
    aliases = {alias: key for alias, key in description_keys.ALIASES.items() if key in known}
    values: dict[str, Any] = {}
    lines: dict[str, int] = {}
    spelt = {}
    for written, value in entry.items():
        line, lowered = entry.lines[written], str(written).lower()
        key = aliases.get(lowered, lowered)
        with place(f"{path}:{line}"):
            if key in refused:
                raise UnsupportedError(
                    f"'{written}' is for {refused[key]}, and bittrue does not simulate that. "
                    "Describe the network without it, or use its model file."
                )
            if key not in known:
                raise InputError(f"unknown key '{written}'. {suggest(key, [*known, *aliases])}")
            if key in values:
                raise InputError(f"duplicate key '{written}': line {lines[key]} sets {key} already. Keep one of them.")
            with place(written):
                values[key], lines[key], spelt[key] = known[key](value), line, (written, value)
        if key in description_keys.FLAGS and isinstance(value, str) and value.lower() in ("false", "0"):
            warn(f"{path}:{line}: {written}: '{value}' is text, which the generator takes for true. Write false.")
    return values, lines, spelt


def _read_buffer(path: Path, entries: Any, line: int) -> Buffer:
    if not isinstance(entries, list) or len(entries) != 1 or not isinstance(entry := entries[0], LinedDict):
        raise InputError(f"{path}:{line}: data_buffer must list one buffer, as in '- name: frames'.")
    values, lines, _ = _read_keys(path, entry, description_keys.BUFFER_KEYS, {})
    if missing := [key for key in description_keys.BUFFER_KEYS if key not in (*values, "width")]:
        raise InputError(f"{path}:{entry.line}: the buffer lacks {listing(missing)}. Add that.")
    if values["dim"][1:] > (1,):
        raise UnsupportedError(f"{path}:{lines['dim']}: bittrue has no rolling buffer with two axes. Give one number.")
    values.pop("width", None)
    return Buffer(entry.line, frames=values.pop("dim")[0], **values)


def _read_entry(path: Path, entry: LinedDict) -> tuple[dict[str, Any], dict[str, int], Written]:
    values, lines, written = _read_keys(path, entry, description_keys.LAYER_KEYS, description_keys.REFUSED_LAYER_KEYS)
    if (kind := values.get("operation")) in description_keys.ELTWISE_KINDS:
        if values.get("eltwise") not in (None, kind):
            raise InputError(f"{path}:{lines['eltwise']}: eltwise contradicts the operation, {kind}. Keep one of them.")
        values |= {"operation": "none", "eltwise": kind}
        lines.setdefault("eltwise", lines["operation"])
    if "max_pool" in values and "avg_pool" in values:
        line = max(lines["max_pool"], lines["avg_pool"])
        raise InputError(f"{path}:{line}: the layer has both max_pool and avg_pool. Keep one of them.")
    if values.get("operation") == "none":
        values.pop("weight_source", None)
    return values, lines, written


def _in_sequence(path: Path, entries: Sequence[LinedDict]) -> list[tuple[Layer, dict[str, Any]]]:
    """The layers, sorted, and beside each the references that it makes."""
    numbered: dict[int, tuple[Layer, dict[str, Any]]] = {}
    number = -1
    for entry in entries:
        values, lines, written = _read_entry(path, entry)
        number = values.pop("sequence", number + 1)
        references = {key: values.pop(key) for key in _REFERENCES if key in values}
        layer = Layer(number, entry.line, lines, written, **values)
        if number in numbered:
            raise InputError(
                f"{path}:{layer.line_of('sequence')}: this layer's sequence is {number}, as is that of the layer "
                f"on line {numbered[number][0].line}. Give each its own."
            )
        numbered[number] = (layer, references)
    return [(replace(numbered[n][0], index=index), numbered[n][1]) for index, n in enumerate(sorted(numbered))]


def _labels(path: Path, layers: Sequence[Layer]) -> dict[str, Layer]:
    """Each layer by what it is called, in lower case."""
    labels = {layer.label: layer for layer in layers if layer.name is None}
    for layer in (layer for layer in layers if layer.name is not None):
        if (other := labels.setdefault(layer.label.lower(), layer)) is not layer:
            raise InputError(
                f"{path}:{layer.line_of('name')}: the layer on line {other.line} is called '{other.label}' already. "
                "Choose another name."
            )
    for label, layer in labels.items():
        # The steps within a layer are called `name/step`, and torch takes `_orig_mod` for a compiled model.
        if label in ("input", "-1", "_orig_mod") or label[0] == "/" or label.rpartition("/")[0] in labels:
            raise InputError(f"{path}:{layer.line_of('name')}: the name '{layer.name}' is reserved. Choose another.")
    return labels


def _resolve(reference: int | str, labels: Mapping[str, Layer]) -> int:
    text = str(reference).lower()
    if text in ("input", "-1"):
        return INPUT
    if isinstance(reference, str) and text in labels:
        return labels[text].index
    if text.isascii() and text.isdigit() and len(text) < 10 and int(text) < len(labels):
        return int(text)
    names = {label: layer.name for label, layer in labels.items() if layer.name} | {"input": "input"}
    hint = f"Indices run from 0 to {len(labels) - 1}, and -1 is the input."
    raise InputError(
        f"there is no layer '{reference}'. {hint if isinstance(reference, int) else suggest(text, names.values())}"
    )


def _wired(
    path: Path, layer: Layer, references: Mapping[str, Any], labels: Mapping[str, Layer], buffer: Buffer | None
) -> Layer:
    if buffer is None and (layer.buffer_shift or layer.buffer_insert):
        raise InputError(f"{path}:{layer.line_of('buffer_shift', 'buffer_insert')}: there is no data_buffer. Add it.")
    with place(f"{path}:{layer.line_of('in_sequences')}: in_sequences"):
        sources = tuple(
            BUFFER if buffer and str(each).lower() == buffer.name.lower() else _resolve(each, labels)
            for each in references.get("in_sequences", [layer.index - 1])
        )
        if max(sources) >= layer.index:
            raise InputError(f"layer {max(sources)} has not run before this one, {layer.index}. Name an earlier one.")
    if "weight_source" not in references:
        return replace(layer, in_sequences=sources)
    with place(f"{path}:{layer.line_of('weight_source')}: weight_source"):
        if (source := _resolve(references["weight_source"], labels)) == INPUT:
            raise InputError("the input has no weights. Name a layer that has.")
    return replace(layer, in_sequences=sources, weight_source=source)


def read_description(path: PathLike) -> Description:
    return as_description(read_yaml(path, "description"), Path(path))


def as_description(content: Any, file: Path) -> Description:
    if not isinstance(content, LinedDict):
        raise InputError(f"{file}:1: is no network description, which has the keys arch, dataset and layers.")
    top, lines, written = _read_keys(file, content, description_keys.TOP_KEYS, description_keys.REFUSED_TOP_KEYS)
    entries = top.get("layers")
    if not isinstance(entries, list) or not entries or not all(isinstance(entry, LinedDict) for entry in entries):
        raise InputError(
            f"{file}:{lines.get('layers', content.line)}: 'layers' must list at least one layer, and each must "
            "have keys, as in '- operation: conv2d'."
        )
    ordered = _in_sequence(file, entries)
    labels = _labels(file, [layer for layer, _ in ordered])
    buffer = _read_buffer(file, top["data_buffer"], lines["data_buffer"]) if "data_buffer" in top else None
    if buffer and buffer.name.lower() in ("input", *labels):
        raise InputError(f"{file}:{buffer.line}: the buffer's name, '{buffer.name}', is taken. Choose another.")
    layers = [_wired(file, layer, references, labels, buffer) for layer, references in ordered]
    if not any(layer.output for layer in layers):
        layers[-1] = replace(layers[-1], output=True)
    elif not layers[-1].output:
        warn(f"{file}:{layers[-1].line}: the last layer is no output, as only others are marked. Add output: true.")
    description = Description(file, top.get("arch"), tuple(layers), lines, written, top.get("output_map"), buffer)
    for layer in description.layers:
        description.sharing(layer)
    return description
