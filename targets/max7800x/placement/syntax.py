"""Keys and values that bittrue reads in a description, and that the generator does not.

bittrue's reader is lenient, so that it can run a description that is nearly right. The generator is stricter. These
rules look at each key and value as the file has them, which `Layer.written` keeps.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from bittrue.targets.max7800x.description import BUFFER, Description, Layer
from bittrue.targets.max7800x.placement.fault import Fault
from bittrue.targets.max7800x.placement.masks import QUADRANTS


def _is_number(value: Any) -> bool:
    return type(value) is int  # a bool is not one


def _is_pair(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(map(_is_number, value))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _is_quadrants(value: Any) -> bool:
    quadrants = _as_list(value)
    return bool(quadrants) and all(_is_number(quadrant) and 0 <= quadrant < QUADRANTS for quadrant in quadrants)


@dataclass(frozen=True)
class _Form:
    """How the generator wants a value to be written."""

    in_words: str
    accepts: Callable[[Any], bool]


_NUMBER = _Form("one number, without quotes", _is_number)
_SIZE = _Form("a number, or [rows, columns]", lambda value: _is_number(value) or _is_pair(value))
_OFFSET = _Form(
    "a number that is not negative, without quotes or dots", lambda value: _is_number(value) and 0 <= value < 2**32
)
_WORD = _Form("a word", lambda value: isinstance(value, str) and value == value.strip())
_FORMS = {
    **dict.fromkeys(("pad", "output_pad", "groups", "in_channels", "out_channels", "operands"), _NUMBER),
    **dict.fromkeys(("output_width", "output_shift", "sequence", "buffer_shift", "buffer_insert"), _NUMBER),
    **dict.fromkeys(("stride", "dilation", "in_dim", "max_pool", "avg_pool", "pool_stride", "pool_dilation"), _SIZE),
    **dict.fromkeys(("in_offset", "out_offset", "write_gap", "read_gap"), _OFFSET),
    **dict.fromkeys(("activate", "operation", "data_format"), _WORD),
    "in_crop": _Form("[first, last]", _is_pair),
    "eltwise": _Form("add, sub, xor or or", lambda value: str(value).lower() in ("add", "sub", "xor", "or")),
    "name": _Form("a word other than stop", lambda value: isinstance(value, str) and value.lower() != "stop"),
    "quantization": _Form(
        "1, 2, 4, 8 or binary", lambda value: _is_number(value) or str(value).lower() in ("bin", "binary")
    ),
    "bias_group": _Form("quadrants from 0 to 3", _is_quadrants),
}


def faults(description: Description) -> Iterator[Fault]:
    yield from _top_level_faults(description)
    yield from _default_operation_faults(description)
    names = _names(description)
    for layer in description.layers:
        yield from _value_faults(layer, names)
        yield from _combination_faults(layer)


def _top_level_faults(description: Description) -> Iterator[Fault]:
    # A fault belongs to a layer. The first layer stands in, with the lines of the file's top-level keys.
    top = replace(description.layers[0], line=1, lines=description.lines)
    values = {key: value for key, (_, value) in description.written.items()}
    for key in ("arch", "dataset"):
        if not isinstance(values.get(key), str):
            yield Fault(top, key, f"the generator needs a word for {key} at the top of the file.", f"Add {key}: NAME.")
    for key, (spelling, _) in description.written.items():
        if spelling != key:
            yield Fault(top, key, f"the generator does not know the key '{spelling}'.", f"Write {key}.")
    if "output_map" in values and description.output_map is None:
        yield Fault(top, "output_map", "the generator takes only a number for output_map.", "Write it without dots.")


def _default_operation_faults(description: Description) -> Iterator[Fault]:
    for layer in description.layers:
        if "operation" in layer.written or "eltwise" in layer.written:
            return
        if "activate" not in layer.written:
            cause = "the generator fails on a layer without operation and activate, ahead of any that has an operation."
            yield Fault(layer, "operation", cause, "Add operation: conv2d.")


def _names(description: Description) -> set[str]:
    """The names by which a layer can refer to a source, in lower case."""
    names = {layer.name.lower() for layer in description.layers if layer.name}
    if description.buffer:
        names.add(description.buffer.name.lower())
    return names | {"input"}


def _refused(layer: Layer, key: str, remedy: str) -> Fault:
    _, value = layer.written[key]
    return Fault(layer, key, f"the generator does not take {key}: {value!r:.60} here.", remedy)


def _value_faults(layer: Layer, names: set[str]) -> Iterator[Fault]:
    for key, (spelling, value) in layer.written.items():
        if spelling != spelling.lower():
            yield Fault(layer, key, f"the generator does not know the key '{spelling}'.", f"Write {spelling.lower()}.")
        elif key in _FORMS:
            if not _FORMS[key].accepts(value):
                yield _refused(layer, key, f"Give {_FORMS[key].in_words}.")
        elif key == "kernel_size":
            yield from _kernel_size_faults(layer, str(value))
        elif key in ("in_sequences", "weight_source") and not _are_references(value, names):
            yield _refused(layer, key, "Give an index without quotes, or a name.")


def _are_references(value: Any, names: set[str]) -> bool:
    return all(_is_number(reference) or str(reference).lower() in names for reference in _as_list(value))


def _kernel_size_faults(layer: Layer, text: str) -> Iterator[Fault]:
    if layer.operation in ("conv2d", "convtranspose2d"):
        if text.lower() not in ("1x1", "3x3"):
            side = max(layer.kernel_size or ())
            yield _refused(layer, "kernel_size", f"Write {side}x{side}.")
    elif layer.operation == "conv1d":
        if not text.isdecimal():
            yield _refused(layer, "kernel_size", "Give one number.")
    elif layer.has_weights or text != "1":
        yield _refused(layer, "kernel_size", "Remove it.")


def _combination_faults(layer: Layer) -> Iterator[Fault]:
    """Keys that are missing, or that the generator takes only together with others."""
    pool_window = layer.max_pool or layer.avg_pool
    if layer.processors is None:
        yield Fault(layer, "processors", "it has no processors, which the generator needs in every layer.", "Add them.")
    if "dilation" in layer.written and not layer.has_weights:
        yield _refused(layer, "dilation", "Remove it.")
    if "pool_dilation" in layer.written and not pool_window:
        yield _refused(layer, "pool_dilation", "Remove it.")
    if pool_window and layer.stride and max(layer.stride) > 1:
        yield _refused(layer, "stride", "Remove it.")
    pools = pool_window is not None and max(pool_window) > 1
    if not layer.pool_first and not (layer.eltwise and pools):
        yield Fault(layer, "pool_first", "pool_first: false needs both pooling and an element-wise step.", "Remove it.")
    for key in _keys_for_the_buffer(layer):
        if key not in layer.written:
            yield Fault(layer, key, f"it uses the buffer, so the generator needs its {key}.", f"Add {key}.")
    if layer.weight_source is not None and layer.weight_source > layer.index:
        cause = "the generator takes the wrong weights from a weight_source that comes later."
        yield Fault(layer, "weight_source", cause, "Let the later layer name this one.")


def _keys_for_the_buffer(layer: Layer) -> list[str]:
    """The generator has no defaults for these keys in a layer that uses the rolling buffer."""
    keys = []
    if BUFFER in layer.in_sequences:
        keys += ["in_offset", "out_offset", "in_dim", "in_channels"]
    if layer.buffer_insert:
        keys.append("out_offset")
    return keys
