"""LiteRT's generated classes for the TFLite schema, which come with the optional extra."""

import functools
import importlib
from typing import Any

from bittrue.files.errors import UnsupportedError, brief

# An operator's table of options is named after it, as Conv2DOptions is after CONV_2D. These are the exceptions.
_SHARED_OPTIONS = {
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D"), "Pool2DOptions"),
    **dict.fromkeys(("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN"), "ReducerOptions"),
    **dict.fromkeys(("MAXIMUM", "MINIMUM"), "MaximumMinimumOptions"),
    "L2_NORMALIZATION": "L2NormOptions",
}
NAMING_OPTIONS = ("container", "sharedName")  # a VAR_HANDLE's, which are text


def litert(module: str) -> Any:
    """A module of the package `ai_edge_litert`."""
    try:
        return importlib.import_module(f"ai_edge_litert.{module}")
    except ImportError as error:
        raise UnsupportedError(
            f"TFLite needs LiteRT, which is missing ({brief(error)}). Get it with: pip install ai-edge-litert"
        ) from error


def generated() -> Any:
    return litert("schema_py_generated")


@functools.cache
def member_names(enumeration: str) -> dict[int, str]:
    """The name for each number of one of the schema's enumerations."""
    members = vars(getattr(generated(), enumeration))
    return {number: name for name, number in members.items() if isinstance(number, int)}


def member_number(enumeration: str, name: str) -> int:
    return getattr(getattr(generated(), enumeration), name)


@functools.lru_cache(maxsize=256)
def options_table(kind: str) -> str | None:
    """The name of the table that holds the options of this kind of operator, if it has one."""
    if kind in _SHARED_OPTIONS:
        return _SHARED_OPTIONS[kind]
    wanted = kind.replace("_", "") + "OPTIONS"
    return next((name for name in member_names("BuiltinOptions").values() if name.upper() == wanted), None)
