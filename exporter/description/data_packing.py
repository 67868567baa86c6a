"""Offsets in data memory, for one choice of processors.

The blocks (see `demands`) are placed one by one, in a given order, each as low as it can go. Blocks are named by their
index in `Demands.blocks`. Two blocks that share an instance must keep apart if they are *neighbours*, which they are in
two cases:

- They are in use at the same time.
- Consecutive layers write them. This is harmless, but the generator refuses it unless it gets `--overlap-data`.

An *overlap* is a pair of neighbours that is allowed to come closer, at the price of that option. A pair of the second
kind may then lie anywhere. For the first kind, a layer's output may lie over the input that it is the last to read, if
it starts lower by a sufficient *lead*.
"""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from bittrue.exporter.description.chip import INSTANCES
from bittrue.exporter.description.demands import DataBlock, Demands
from bittrue.exporter.description.packing import Masks, Overflows, joint_mask, lowest_free

_FIRST_LANES = 0x1111_1111_1111_1111

BlockPair = tuple[int, int]


@dataclass(frozen=True)
class PackedData:
    starts: dict[int, int]  # the first word of each block
    overflows: Overflows  # in words, by the first member of the block


class DataPacker:
    def __init__(self, demands: Demands, size: int) -> None:
        """`size` is the words of one instance."""
        self.blocks = demands.blocks
        self.neighbours: list[list[int]] = [[] for _ in self.blocks]
        self._size = size
        self._leads: dict[BlockPair, int] = {}  # by the block that is written, and the block that it overwrites
        self._harmless: set[BlockPair] = set()  # neighbours of the second kind, in both orders
        for (index, block), (other_index, other) in itertools.permutations(enumerate(self.blocks), 2):
            if block.first_layer <= other.last_layer and other.first_layer <= block.last_layer:
                self.neighbours[index].append(other_index)
                lead = _lead(demands, block, other)
                if lead:
                    self._leads[index, other_index] = min(lead, block.words)
            elif _are_written_consecutively(demands, block, other):
                self.neighbours[index].append(other_index)
                self._harmless.add((index, other_index))

    def possible_overlaps(self) -> set[BlockPair]:
        """A harmless pair is listed once, with its lower index first."""
        return set(self._leads) | {(first, second) for first, second in self._harmless if first < second}

    def instances(self, masks: Masks) -> list[int]:
        """For each block, a mask with one bit for each instance that it uses."""
        return [joint_mask(block.members, masks) & _FIRST_LANES for block in self.blocks]

    def pack(
        self, instances: Sequence[int], order: Sequence[int], overlaps: Collection[BlockPair], alignment: int = 1
    ) -> PackedData:
        starts: dict[int, int] = {}
        overflows: Overflows = {}
        for index in order:
            block = self.blocks[index]
            barred = []
            for other in self.neighbours[index]:
                if other not in starts or not instances[index] & instances[other]:
                    continue
                if (index, other) in self._harmless and (min(index, other), max(index, other)) in overlaps:
                    continue
                room_below = self._leads[index, other] if (index, other) in overlaps else block.words
                room_above = self._leads[other, index] if (other, index) in overlaps else self.blocks[other].words
                barred.append((starts[other] - room_below, starts[other] + room_above))
            starts[index] = lowest_free(barred, math.lcm(alignment, block.alignment))
            stop = starts[index] + block.words
            if stop > self._size:
                overflows[block.members[0]] = stop - self._size
        return PackedData(starts, overflows)

    def is_hopeless(self, instances: Sequence[int], overlaps: Collection[BlockPair]) -> bool:
        """Whether two blocks must share an instance wherever they are put, and are too long to do so."""

        def length_together(lower: int, upper: int) -> int:
            distance = self._leads[lower, upper] if (lower, upper) in overlaps else self.blocks[lower].words
            return max(distance, 0) + self.blocks[upper].words

        for index, neighbours in enumerate(self.neighbours):
            for other in neighbours:
                if (index, other) in self._harmless:
                    continue
                must_share = instances[index].bit_count() + instances[other].bit_count() > INSTANCES
                if must_share and min(length_together(index, other), length_together(other, index)) > self._size:
                    return True
        return False


def _lead(demands: Demands, written: DataBlock, read: DataBlock) -> int | None:
    """None unless the layer that begins the one block is the last to read the other, and may overwrite it."""
    if written.first_layer != read.last_layer or read.first_layer >= read.last_layer:
        return None
    layer = demands.layers[written.first_layer]
    return demands.overlap_lead(layer) if layer.input.sources[0] in read.members else None


def _are_written_consecutively(demands: Demands, block: DataBlock, other: DataBlock) -> bool:
    pairs = itertools.product(block.members, other.members)
    return any(abs(demands.index[first] - demands.index[second]) == 1 for first, second in pairs)
