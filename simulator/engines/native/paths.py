"""The instruction sets that the kernels were compiled for, and the one in use."""

import functools
import importlib
import os
from typing import Any, NamedTuple

from bittrue.files import InputError, UnsupportedError, listing

SETTING = "BITTRUE_NATIVE_PATH"
NOT_BUILT = "the native engine is not built. Install GCC or Clang and Python's headers, and then bittrue again."

try:
    kernels: Any = importlib.import_module("bittrue.simulator.engines.native._kernels")
except ImportError:
    kernels = None


class Path(NamedTuple):
    """As kernels/step.h describes it, and for the last field kernels/module.c."""

    name: str
    lanes: int
    vectors: int
    centre: int
    adds_pairs: bool
    shortest_run: int


@functools.cache
def supported() -> dict[str, Path]:
    """Those that this CPU has, fastest first."""
    return {fields[0]: Path(*fields) for fields in kernels.paths()}


def is_built() -> bool:
    return kernels is not None


def chosen() -> Path:
    if not is_built():
        raise UnsupportedError(NOT_BUILT)
    paths = supported()
    name = os.environ.get(SETTING, "").strip().lower() or next(iter(paths))
    if name not in paths:
        raise InputError(f"{SETTING} is '{name}', and this CPU has {listing(paths)}. Give one of those, or unset it.")
    return paths[name]
