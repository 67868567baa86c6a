"""Where the values of a tensor lie in data memory.

The channels are dealt out to the processors of a mask, lowest first. When the mask is used up, the next pass begins.
Pixels are numbered row by row. There are three formats:

    hwc   The usual one. Each pixel and pass has a word in every instance, and a channel uses its processor's lane.
    chw   For the input only. A channel has a whole instance, and a word holds four of its pixels.
    wide  For 32-bit outputs. A value takes a whole word, so the four lanes become four words in a row.

A description gives offsets in bytes. Addresses here count words, within an instance. `masks.py` explains masks,
passes, instances and lanes.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bittrue.targets.max7800x.placement.masks import LANES, divide_up, passes_for, processors_in

WORD_BYTES = 4
Indices = NDArray[np.int64]


class Cells(NamedTuple):
    """The byte at which each value of a tensor starts. The three arrays broadcast to (channels, pixels)."""

    instance: Indices
    word: Indices
    lane: Indices


@dataclass(frozen=True, kw_only=True)
class Layout:
    mask: int
    start: int  # the first word
    channels: int
    pixels: int
    pixel_stride: int  # the words from one pixel to the next
    pass_stride: int  # the words from one pass of a pixel to its next
    kind: Literal["hwc", "chw", "wide"] = "hwc"

    @property
    def stop(self) -> int:
        """The word after the last."""
        if self.kind == "chw":
            return self.start + divide_up(self.pixels, WORD_BYTES)
        last_pixel = self.start + (self.pixels - 1) * self.pixel_stride
        last_pass = last_pixel + (passes_for(self.channels) - 1) * self.pass_stride
        return last_pass + (LANES if self.kind == "wide" else 1)

    def cells(self) -> Cells:
        processors = np.array(processors_in(self.mask))
        channel = np.arange(self.channels)[:, None]
        pixel = np.arange(self.pixels)[None, :]
        pass_index, position_in_mask = np.divmod(channel, len(processors))
        instance, lane = np.divmod(processors[position_in_mask], LANES)
        if self.kind == "chw":
            return Cells(instance, self.start + pixel // WORD_BYTES, pixel % WORD_BYTES)
        word = self.start + pixel * self.pixel_stride + pass_index * self.pass_stride
        if self.kind == "wide":
            return Cells(instance, word + lane, np.zeros_like(lane))
        return Cells(instance, word, lane)

    def cell_of(self, position: int) -> tuple[int, int, int]:
        """The instance, word and lane of one value, given by its position in the flattened tensor."""
        shape = (self.channels, self.pixels)
        instance, word, lane = (int(np.broadcast_to(part, shape).flat[position]) for part in self.cells())
        return instance, word, lane

    def words(self) -> Indices:
        """The words that the tensor touches in any instance, with a row for each pixel."""
        pixel = np.arange(self.pixels)[:, None]
        if self.kind == "chw":
            return self.start + pixel // WORD_BYTES
        words_of_a_pass = [0]
        if self.kind == "wide":
            words_of_a_pass = sorted({processor % LANES for processor in processors_in(self.mask)})
        words_of_a_pixel = [
            pass_index * self.pass_stride + word
            for pass_index in range(passes_for(self.channels))
            for word in words_of_a_pass
        ]
        return self.start + pixel * self.pixel_stride + np.array(words_of_a_pixel)
