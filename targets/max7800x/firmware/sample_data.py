"""An input as the firmware loads it: the arrays of `sampledata.h`.

The file has an array of words for each instance of data memory that the input uses, laid out as the first layer reads
it. It does not state that layout. So a layout is accepted only if packing the values again gives the very same words.
"""

import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bittrue.files import InputError, listing
from bittrue.files.values import Array, Shape
from bittrue.targets.max7800x.description import Layer
from bittrue.targets.max7800x.firmware.c_source import defined_arrays
from bittrue.targets.max7800x.placement import masks
from bittrue.targets.max7800x.placement.layout import WORD_BYTES, Layout
from bittrue.targets.max7800x.placement.masks import INSTANCES, PROCESSORS

_WORD_DTYPE = "<u4"


@dataclass(frozen=True)
class Packing:
    """How the first layer reads the input. Its operands are stacked along the input's channels."""

    mask: int
    operands: int = 1
    chw: bool = False

    def _layouts(self, shape: Shape) -> list[Layout]:
        """One for each operand."""
        channels = shape[0] // self.operands
        return [
            Layout(
                mask=self.mask,
                start=operand,
                channels=channels,
                pixels=math.prod(shape[1:]),
                pixel_stride=masks.passes_for(channels) * self.operands,
                pass_stride=self.operands,
                kind="chw" if self.chw else "hwc",
            )
            for operand in range(self.operands)
        ]

    @property
    def instances(self) -> list[int]:
        return sorted(masks.instances_in(self.mask))

    def pack(self, sample: Array) -> Array:
        """A row of words for each instance."""
        layouts = self._layouts(sample.shape)
        memory = np.zeros((INSTANCES, layouts[-1].stop, WORD_BYTES), np.int8)
        for layout, operand in zip(layouts, np.split(sample, self.operands)):
            memory[layout.cells()] = operand.reshape(layout.channels, -1)
        return memory[self.instances].view(_WORD_DTYPE)[..., 0]

    def unpack(self, rows: list[list[int]], shape: Shape) -> Array | None:
        """The sample, or None if the rows are not what `pack` makes of any sample of this shape."""
        layouts = self._layouts(shape)
        words = layouts[-1].stop
        if shape[0] % self.operands:
            return None
        if self.mask.bit_length() > PROCESSORS or self.mask.bit_count() != masks.processor_count(layouts[0].channels):
            return None
        if len(rows) != len(self.instances) or any(len(row) != words for row in rows):
            return None
        memory = np.zeros((INSTANCES, words, 1), _WORD_DTYPE)
        memory[self.instances, :, 0] = rows
        memory_bytes = memory.view(np.int8)
        sample = np.concatenate([memory_bytes[layout.cells()] for layout in layouts]).reshape(shape)
        return sample if np.array_equal(self.pack(sample), rows) else None


def packing_of(first: Layer) -> Packing | None:
    """None if the description's first layer has no processors."""
    if not first.processors:
        return None
    operands = first.operands if first.eltwise else 1
    return Packing(first.processors, operands, chw=first.data_format == "CHW")


def _usual_packings(channels: int) -> list[Packing]:
    """HWC and CHW, with the channels starting at the first processor of an instance."""
    hwc = Packing(masks.lowest_processors(masks.processor_count(channels)))
    chw = Packing(masks.one_per_instance(min(channels, INSTANCES)), chw=True)
    return [hwc, chw]


def _input_arrays(path: Path) -> list[list[int]]:
    """The arrays SAMPLE_INPUT_<number>, in the order of their numbers."""
    by_number = {}
    for name, words in defined_arrays(path, "sample").items():
        match = re.fullmatch(r"SAMPLE_INPUT_(\d\d?)", name)
        if match:
            by_number[int(match[1])] = words
    if not by_number:
        raise InputError(f"{path}: defines no SAMPLE_INPUT_0 or the like. Name the generator's sampledata.h.")
    return [by_number[number] for number in sorted(by_number)]


def read_sample(path: Path, shape: Shape, first: Layer | None) -> Array:
    """`first` is the description's first layer. Without one, the usual packings are tried."""
    rows = _input_arrays(path)
    known = packing_of(first) if first else None
    packings = [known] if known else _usual_packings(shape[0])
    for packing in packings:
        sample = packing.unpack(rows, shape)
        if sample is not None:
            return sample
    lengths = listing(dict.fromkeys(len(row) for row in rows))
    how = "on the processors of the description's first layer" if known else "that starts at an instance's first lane"
    raise InputError(
        f"{path}: its {len(rows)} array(s) of {lengths} words are no input of shape "
        f"{shape} {how}. Check --input-shape, and name the description that it was generated from as the model."
    )
