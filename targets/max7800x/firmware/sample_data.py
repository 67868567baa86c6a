"""An input as the firmware loads it: the arrays of `sampledata.h`."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bittrue.files import InputError, listing
from bittrue.files.values import Array, Shape
from bittrue.targets.max7800x.description import Layer
from bittrue.targets.max7800x.firmware.c_source import defined_arrays
from bittrue.targets.max7800x.placement.layout import INSTANCES, LANES, Layout, members, passes, processors_for


@dataclass(frozen=True)
class Packing:
    mask: int
    operands: int = 1
    chw: bool = False

    def _layouts(self, shape: Shape) -> list[Layout]:
        channels, pixels, count = shape[0] // self.operands, math.prod(shape[1:]), self.operands
        step = passes(channels) * count
        return [Layout(self.mask, k, channels, pixels, step, count, "chw" if self.chw else "hwc") for k in range(count)]

    @property
    def instances(self) -> list[int]:
        return sorted({processor // LANES for processor in members(self.mask)})

    def pack(self, x: Array) -> Array:
        """A row of words for each instance."""
        layouts = self._layouts(x.shape)
        memory = np.zeros((INSTANCES, layouts[-1].stop, LANES), np.int8)
        for layout, operand in zip(layouts, np.split(x, self.operands)):
            memory[layout.cells()] = operand.reshape(layout.channels, -1)
        return memory[self.instances].view("<u4")[..., 0]

    def unpack(self, rows: list[list[int]], shape: Shape) -> Array | None:
        """None unless packing the result gives these very words."""
        layouts = self._layouts(shape)
        if shape[0] % self.operands or self.mask.bit_count() != processors_for(layouts[0].channels):
            return None
        if self.mask >> INSTANCES * LANES or [len(row) for row in rows] != [layouts[-1].stop] * len(self.instances):
            return None
        memory = np.zeros((INSTANCES, layouts[-1].stop, 1), "<u4")
        memory[self.instances, :, 0] = rows
        x = np.concatenate([memory.view(np.int8)[layout.cells()] for layout in layouts]).reshape(shape)
        return x if np.array_equal(self.pack(x), rows) else None


def packing_of(first: Layer) -> Packing | None:
    operands = first.operands if first.eltwise else 1
    return Packing(first.processors, operands, first.data_format == "CHW") if first.processors else None


def read_sample(path: Path, shape: Shape, first: Layer | None) -> Array:
    """Without a description's first layer, the channels are taken to start at an instance's first processor."""
    arrays = defined_arrays(path, "sample")
    numbered = {
        int(found[1]): x for name, x in arrays.items() if (found := re.fullmatch(r"SAMPLE_INPUT_(\d\d?)", name))
    }
    if not numbered:
        raise InputError(f"{path}: defines no SAMPLE_INPUT_0 or the like. Name the generator's sampledata.h.")
    rows, known = [numbered[number] for number in sorted(numbered)], first and packing_of(first)
    one_each = sum(1 << LANES * channel for channel in range(min(shape[0], INSTANCES)))
    for packing in [known] if known else [Packing(2 ** processors_for(shape[0]) - 1), Packing(one_each, chw=True)]:
        if (x := packing.unpack(rows, shape)) is not None:
            return x
    how = "on the processors of the description's first layer" if known else "that starts at an instance's first lane"
    raise InputError(
        f"{path}: its {len(rows)} array(s) of {listing(dict.fromkeys(map(len, rows)))} words are no input of shape "
        f"{shape} {how}. Check --input-shape, and name the description that it was generated from as the model."
    )
