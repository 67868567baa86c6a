"""The keys of a description, and how each one's value is read.

Each table maps a key to a function that takes the value as YAML gives it, and returns it in one fixed form or raises
`InputError`. These functions are more lenient than the generator: `placement/syntax.py` reports what only bittrue
reads. To add a key of a layer, add it to `LAYER_KEYS`, and add a field of that name to `description.Layer`.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from bittrue.files import InputError, choose

ValueReader = Callable[[Any], Any]
_LARGEST_SIZE = 2**16  # far past what a chip takes

_ELTWISE = {
    **{kind: kind for kind in ("add", "sub", "xor", "or")},
    **{f"bitwise{separator}{kind}": kind for kind in ("xor", "or") for separator in ("", "_")},
}
_OPERATIONS = {
    **{kind: kind for kind in ("conv2d", "conv1d", "convtranspose2d")},
    **dict.fromkeys(("linear", "fc", "mlp"), "linear"),
    **dict.fromkeys(("none", "passthrough"), "none"),
    **_ELTWISE,
}
ELTWISE_KINDS = frozenset(_ELTWISE.values())


def _wrong_value(value: Any, wanted: str) -> InputError:
    found = "empty" if value is None else f"{value!r:.60}"
    return InputError(f"is {found}. Give {wanted}.")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _one_of(table: Mapping[str, Any]) -> ValueReader:
    """Reads one of the table's words, and gives what the table has for it."""

    def read(value: Any) -> Any:
        if isinstance(value, list | dict):
            raise _wrong_value(value, f"one of {', '.join(table)}")
        return choose("value", str(value).strip(), table)

    return read


def _whole_number(low: int, high: int = _LARGEST_SIZE) -> ValueReader:
    def read(value: Any) -> int:
        number = int(value) if isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,12}", value) else value
        if type(number) is not int or not low <= number <= high:
            raise _wrong_value(value, f"a whole number from {low} to {high}")
        return number

    return read


def _sizes(low: int) -> ValueReader:
    """Reads 3, [3, 3] or 3x3."""

    def read(value: Any) -> tuple[int, ...]:
        sizes = re.split("[xX]", value) if isinstance(value, str) else _as_list(value)
        if len(sizes) not in (1, 2):
            raise _wrong_value(value, "a number, or one for each of two axes")
        return tuple(map(_whole_number(low), sizes))

    return read


def _crop(value: Any) -> tuple[int, ...]:
    if not isinstance(value, list) or len(value) != 2:
        raise _wrong_value(value, "the rows to drop at each end, as [first, last]")
    return tuple(map(_whole_number(0), value))


def _flag(value: Any) -> bool:
    if str(value).lower() not in ("true", "false", "1", "0"):
        raise _wrong_value(value, "true or false")
    return bool(value)  # as the generator has it, so text is true whatever it says


def _mask(value: Any) -> int:
    """Reads a number, or hexadecimal digits with dots or underscores between them."""
    mask = value
    if isinstance(value, str):
        digits = re.sub(r"^0[xX]|[._]", "", value)
        if re.fullmatch(r"[0-9a-fA-F]{1,32}", digits):
            mask = int(digits, 16)
    if type(mask) is not int or not 0 < mask < 2**64:
        raise _wrong_value(value, "a mask of 1 to 64 processors, such as 0x0000.0000.0000.000f")
    return mask


def _reference(value: Any) -> int | str:
    if type(value) not in (int, float, str) or not str(value).strip() or not str(value).isprintable():
        raise _wrong_value(value, "a layer's name or index, in quotes if YAML takes it for something else")
    return value if type(value) is int else str(value)


def _references(value: Any) -> tuple[int | str, ...]:
    references = value if isinstance(value, list) and value else [value]  # so that an empty list is refused
    return tuple(map(_reference, references))


def _offset_or_gap(value: Any) -> int | None:
    """What is no number does not keep a description from running. The placement check reports it."""
    return value if type(value) is int and abs(value) < 2**32 else None


def _quadrants(value: Any) -> tuple[int, ...]:
    return tuple(quadrant for quadrant in _as_list(value) if type(quadrant) is int)


def _as_written(value: Any) -> Any:
    return value


LAYER_KEYS: dict[str, ValueReader] = {
    "operation": _one_of(_OPERATIONS),
    **dict.fromkeys(("kernel_size", "stride", "dilation", "in_dim"), _sizes(1)),
    **dict.fromkeys(("max_pool", "avg_pool", "pool_stride", "pool_dilation"), _sizes(1)),
    **dict.fromkeys(("pad", "output_pad"), _sizes(0)),
    **dict.fromkeys(("groups", "in_channels", "out_channels"), _whole_number(1)),
    **dict.fromkeys(("pool_first", "flatten", "output", "streaming"), _flag),
    "activate": _one_of({"relu": "ReLU", "abs": "Abs", "none": None}),
    "eltwise": _one_of({**_ELTWISE, "none": None}),
    "operands": _whole_number(2, 16),
    "in_sequences": _references,
    "in_crop": _crop,
    "output_width": _one_of({"8": 8, "32": 32}),
    "output_shift": _whole_number(-64, 64),
    "quantization": _one_of({"1": 1, "2": 2, "4": 4, "8": 8, "binary": "binary", "bin": "binary"}),
    "weight_source": _reference,
    "name": lambda value: str(_reference(value)),
    "sequence": _whole_number(0),
    **dict.fromkeys(("processors", "output_processors"), _mask),
    "data_format": _one_of({"hwc": "HWC", "chw": "CHW", "little": "HWC", "big": "CHW"}),
    **dict.fromkeys(("in_offset", "out_offset", "write_gap", "read_gap"), _offset_or_gap),
    "bias_group": _quadrants,
    **dict.fromkeys(("calcx4", "readahead", "tcalc"), bool),
    **dict.fromkeys(("buffer_shift", "buffer_insert"), _whole_number(1)),
}
BUFFER_KEYS: dict[str, ValueReader] = {
    "name": LAYER_KEYS["name"],
    "processors": _mask,
    "offset": _whole_number(0, 2**32),
    "channels": _whole_number(1),
    "dim": _sizes(1),
    "width": _one_of({"8": 8}),
}
FLAGS = ("pool_first", "flatten", "output", "streaming")

# Other spellings, each with the key's main spelling.
ALIASES = {
    **dict.fromkeys(("op", "operator", "convolution"), "operation"),
    "activation": "activate",
    "conv_groups": "groups",
    "in_skip": "read_gap",
    "bias_quadrant": "bias_group",
}

TOP_KEYS: dict[str, ValueReader] = {
    "arch": lambda value: None if value is None else str(value),
    **dict.fromkeys(("layers", "dataset", "unload", "data_buffer"), _as_written),
    "output_map": lambda value: value if type(value) is int and 0 < value < 2**64 else None,
}

# Keys that the generator has and bittrue does not simulate, each with what it is for.
_JUMP = "a jump between layers"
_TEST = "a hardware test"
REFUSED_LAYER_KEYS = {
    **dict.fromkeys(("next_sequence", "simulated_sequence", "snoop_sequence"), _JUMP),
    **dict.fromkeys(("bypass", "in_channel_skip"), _TEST),
}
REFUSED_TOP_KEYS = dict.fromkeys(("snoop", "bias", "weights"), _TEST)
