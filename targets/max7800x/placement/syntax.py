"""What bittrue reads in a description, and the generator does not."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from bittrue.targets.max7800x.description import BUFFER, Description, Layer
from bittrue.targets.max7800x.placement.steps import Fault


def _number(value: Any) -> bool:
    return type(value) is int


def _pair(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(map(_number, value))


_NUMBERS = "pad output_pad groups in_channels out_channels operands output_width output_shift sequence buffer_shift"
_SIZES = "stride dilation in_dim max_pool avg_pool pool_stride pool_dilation"
_FORMS: dict[str, tuple[Callable[[Any], bool], str]] = {
    **dict.fromkeys((*_NUMBERS.split(), "buffer_insert"), (_number, "one number, without quotes")),
    **dict.fromkeys(_SIZES.split(), (lambda x: _number(x) or _pair(x), "a number, or [rows, columns]")),
    **dict.fromkeys(
        ("in_offset", "out_offset", "write_gap", "read_gap"),
        (lambda x: _number(x) and 0 <= x < 2**32, "a number that is not negative, without quotes or dots"),
    ),
    "in_crop": (_pair, "[first, last]"),
    "eltwise": (lambda x: str(x).lower() in ("add", "sub", "xor", "or"), "add, sub, xor or or"),
    **dict.fromkeys(
        ("activate", "operation", "data_format"), (lambda x: isinstance(x, str) and x == x.strip(), "a word")
    ),
    "name": (lambda x: isinstance(x, str) and x.lower() != "stop", "a word other than stop"),
    "quantization": (lambda x: _number(x) or str(x).lower() in ("bin", "binary"), "1, 2, 4, 8 or binary"),
    "bias_group": (
        lambda x: x != [] and all(_number(q) and 0 <= q < 4 for q in (x if isinstance(x, list) else [x])),
        "quadrants from 0 to 3",
    ),
}


def _kernel_size(layer: Layer, value: Any) -> str | None:
    """The remedy, if one is needed."""
    if layer.operation in ("conv2d", "convtranspose2d"):
        side = max(layer.kernel_size or ())
        return None if str(value).lower() in ("1x1", "3x3") else f"Write {side}x{side}."
    if layer.operation == "conv1d":
        return None if str(value).isdecimal() else "Give one number."
    return None if layer.operation == "none" and str(value) == "1" else "Remove it."


def _in_layer(layer: Layer, description: Description) -> Iterator[Fault]:
    def refused(key: str, remedy: str, cause: str = "") -> Fault:
        return Fault(
            layer, key, cause or f"the generator does not take {key}: {layer.written[key][1]!r:.60} here.", remedy
        )

    names = {str(x.name).lower() for x in (*description.layers, description.buffer) if x and x.name} | {"input"}
    for key, (spelling, value) in layer.written.items():
        if spelling != spelling.lower():
            yield refused(key, f"Write {spelling.lower()}.", f"the generator does not know the key '{spelling}'.")
        elif key in _FORMS and not _FORMS[key][0](value):
            yield refused(key, f"Give {_FORMS[key][1]}.")
        elif key == "kernel_size" and (remedy := _kernel_size(layer, value)):
            yield refused(key, remedy)
        elif key in ("in_sequences", "weight_source") and not all(
            _number(x) or str(x).lower() in names for x in (value if isinstance(value, list) else [value])
        ):
            yield refused(key, "Give an index without quotes, or a name.")
    has_window = bool(layer.max_pool or layer.avg_pool)
    if layer.processors is None:
        yield refused("processors", "Add them.", "it has no processors, which the generator needs in every layer.")
    if "dilation" in layer.written and not layer.has_weights:
        yield refused("dilation", "Remove it.")
    if "pool_dilation" in layer.written and not has_window:
        yield refused("pool_dilation", "Remove it.")
    if has_window and max(layer.stride or (1,)) > 1:
        yield refused("stride", "Remove it.")
    if not layer.pool_first and not (layer.eltwise and max(layer.max_pool or layer.avg_pool or (1,)) > 1):
        yield refused("pool_first", "Remove it.", "pool_first: false needs both pooling and an element-wise step.")
    needed = ["in_offset", "out_offset", "in_dim", "in_channels"] * (BUFFER in layer.in_sequences)
    for key in (*needed, *["out_offset"] * bool(layer.buffer_insert)):
        if key not in layer.written:
            yield refused(key, f"Add {key}.", f"it uses the buffer, so the generator needs its {key}.")
    if layer.weight_source is not None and layer.weight_source > layer.index:
        cause = "the generator takes the wrong weights from a weight_source that comes later."
        yield refused("weight_source", "Let the later layer name this one.", cause)


def faults(description: Description) -> Iterator[Fault]:
    first = description.layers[0]
    top = replace(first, line=1, lines=description.lines)
    for key in ("arch", "dataset"):
        if not isinstance(description.written.get(key, (key, None))[1], str):
            yield Fault(top, key, f"the generator needs a word for {key} at the top of the file.", f"Add {key}: NAME.")
    for key, (spelling, _) in description.written.items():
        if spelling != key:
            yield Fault(top, key, f"the generator does not know the key '{spelling}'.", f"Write {key}.")
    if "output_map" in description.written and description.output_map is None:
        yield Fault(top, "output_map", "the generator takes only a number for output_map.", "Write it without dots.")
    for layer in description.layers:
        if {"operation", "eltwise"} & {*layer.written}:
            break
        if "activate" not in layer.written:
            cause = "the generator fails on a layer without operation and activate, ahead of any that has an operation."
            yield Fault(layer, "operation", cause, "Add operation: conv2d.")
    for layer in description.layers:
        yield from _in_layer(layer, description)
