"""Where a tensor's values lie in data memory."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

PROCESSORS, QUADRANT, LANES = 64, 16, 4
INSTANCES = PROCESSORS // LANES
Indices = NDArray[np.int64]


def members(mask: int) -> list[int]:
    return [processor for processor in range(PROCESSORS) if mask >> processor & 1]


def lowest(mask: int) -> int:
    return (mask & -mask).bit_length() - 1


def has_holes(mask: int) -> bool:
    return mask.bit_count() != mask.bit_length() - lowest(mask)


def by_quadrant(mask: int) -> list[int]:
    return [mask >> first & 0xFFFF for first in range(0, PROCESSORS, QUADRANT)]


def spanned(mask: int) -> range:
    """The instances from a mask's first to its last."""
    return range(lowest(mask) // LANES, (mask.bit_length() - 1) // LANES + 1)


def passes(channels: int) -> int:
    return -(-channels // PROCESSORS)


def processors_for(channels: int) -> int:
    return channels if channels <= PROCESSORS else -(-channels // (passes(channels) * LANES)) * LANES


def mask_text(mask: int) -> str:
    return f"0x{mask:016x}"


@dataclass(frozen=True)
class Layout:
    mask: int
    start: int  # this and the steps count words
    channels: int
    pixels: int
    pixel_step: int
    pass_step: int
    kind: Literal["hwc", "chw", "wide"] = "hwc"

    @property
    def stop(self) -> int:
        """The word after the last."""
        if self.kind == "chw":
            return self.start - (-self.pixels // LANES)
        last = (self.pixels - 1) * self.pixel_step + (passes(self.channels) - 1) * self.pass_step
        return self.start + last + (LANES if self.kind == "wide" else 1)

    def cells(self) -> tuple[Indices, Indices, Indices]:
        """The instance, word and lane of each value. They broadcast to (channels, pixels)."""
        own = np.array(members(self.mask))
        turn, position = np.divmod(np.arange(self.channels)[:, None], len(own))
        (instance, lane), pixel = np.divmod(own[position], LANES), np.arange(self.pixels)
        if self.kind == "chw":
            return instance, self.start + pixel[None] // LANES, pixel[None] % LANES
        word = self.start + pixel * self.pixel_step + turn * self.pass_step
        return (instance, word + lane, 0 * lane) if self.kind == "wide" else (instance, word, lane)

    def words(self) -> Indices:
        """Those that are touched in an instance, with a row for each pixel."""
        pixel = np.arange(self.pixels)[:, None]
        if self.kind == "chw":
            return self.start + pixel // LANES
        lanes = sorted({x % LANES for x in members(self.mask)}) if self.kind == "wide" else [0]
        within = [turn * self.pass_step + lane for turn in range(passes(self.channels)) for lane in lanes]
        return self.start + pixel * self.pixel_step + np.array(within)
