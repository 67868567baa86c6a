"""Loads the compiled kernels, and chooses their *path*: the instruction set that they run on, such as AVX2."""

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
    """What the packing of weights must know about an instruction set. kernels/module.c reports these fields."""

    name: str
    lanes: int  # the number of 32-bit sums in one vector register
    vectors: int  # the number of vectors of output channels in the widest tile
    centre: int  # the kernel subtracts this from each stored byte before it multiplies
    adds_pairs: bool  # whether it adds pairs of products in 16 bits, which can overflow
    shortest_run: int  # summing several taps in 16 bits pays off from this mean number of taps

    @property
    def widens(self) -> bool:
        """Whether it has the kernels for inputs of 16 bits, which are quicker than splitting most weights in two."""
        return self.name == "avx2"

    @property
    def vector_bytes(self) -> int:
        return 4 * self.lanes


@functools.cache
def supported() -> dict[str, Path]:
    """The paths that this CPU has, by name and fastest first."""
    paths = [Path(*fields) for fields in kernels.paths()]
    return {path.name: path for path in paths}


def is_built() -> bool:
    return kernels is not None


def chosen() -> Path:
    """The path that the environment names, or else the fastest."""
    if not is_built():
        raise UnsupportedError(NOT_BUILT)
    paths = supported()
    fastest = next(iter(paths))
    name = os.environ.get(SETTING, "").strip().lower() or fastest
    if name not in paths:
        raise InputError(f"{SETTING} is '{name}', and this CPU has {listing(paths)}. Give one of those, or unset it.")
    return paths[name]
