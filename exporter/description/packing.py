"""Filling the three memories for a choice of processors, and telling by how much each overflows."""

import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from bittrue.exporter.description.demands import Demands
from bittrue.exporter.description.entries import Entry, passes
from bittrue.targets.max7800x.devices import Capacity

Masks = Mapping[Entry, int]  # of each result
_FIRST_LANES = 0x1111_1111_1111_1111
_LARGE = 0x0001_0001_0001_0001  # the processors that have more weight memory on the newer chip


def input_mask(entry: Entry, masks: Masks) -> int:
    mask = 0
    for source in entry.reading.sources:
        mask |= masks[source]
    return mask


def _quadrants(masks: Iterable[int]) -> set[int]:
    return {quadrant for mask in masks for quadrant in range(4) if mask >> 16 * quadrant & 0xFFFF}


def quadrants_used(entries: Sequence[Entry], masks: Masks) -> set[int]:
    return _quadrants([*(input_mask(entry, masks) for entry in entries), masks[entries[-1]]])


def stray_quadrants(entries: Sequence[Entry], masks: Masks) -> int:
    """Those that are written but not switched on, and the first if it is not."""
    return len((_quadrants(masks.values()) | {0}) - quadrants_used(entries, masks))


def _lowest_free(barred: list[tuple[int, int]], multiple: int) -> int:
    """The lowest multiple that is inside none of these open intervals."""
    at = 0
    for low, high in sorted(barred):
        if low < at < high:
            at = math.ceil(high / multiple) * multiple
    return at


@dataclass
class Packed:
    excess: dict[Entry, int] = field(default_factory=dict)  # past the memory's end
    places: dict[Entry, int] = field(default_factory=dict)


class WeightPacker:
    """The generator chooses these offsets, so this only foresees its choice."""

    def __init__(self, demands: Demands, capacity: Capacity) -> None:
        self._memory = capacity.memory
        self._layers = [(x, demands.weight_words(x), demands.window(x)[0]) for x in demands.entries if x.op]

    def least(self) -> int:
        """The words that an instance needs on average, however the processors are chosen."""
        sizes = {
            (x.weights, kernel): words * math.ceil(x.reading.shape[0] / passes(x.reading.shape[0]) / 4)
            for x, words, kernel in self._layers
        }
        return math.ceil(sum(sizes.values()) / 16)

    def pack(self, masks: Masks) -> Packed:
        distinct: dict[object, tuple[Entry, int, int]] = {}
        for entry, words, kernel in self._layers:
            distinct.setdefault((entry.weights, kernel, mask := input_mask(entry, masks)), (entry, words, mask))
        result, placed, size = Packed(), list[tuple[int, int, int]](), self._memory.weight_words
        spare, on_top = self._memory.first_weight_words - size, 0
        for entry, words, mask in sorted(distinct.values(), key=lambda layer: layer[2] != 2**64 - 1):
            if spare and not mask & ~_LARGE:  # from the top down, where the generator may put a second on the first
                below = 4 * math.ceil(words / 4) - spare
                placed += [(size - below, size, mask)] * (below > 0)
                result.excess |= {entry: max(below - size, words)} if below > size or on_top & mask else {}
                on_top |= mask
                continue
            barred = [(start - words, stop) for start, stop, other in placed if other & mask]
            barred += [(edge - words - 1, edge - 1) for edge in range(1024, size + 1, 1024) if entry.is_depthwise]
            start = _lowest_free(barred, 4)
            placed.append((start, start + words, mask))
            result.excess |= {entry: start + words - size} if start + words > size else {}
        return result


def _depthwise_biases(entries: Iterable[Entry], masks: Masks, size: int, result: Packed) -> list[int]:
    used = [0] * 4
    for entry in entries:
        mask, rounds = input_mask(entry, masks), passes(entry.shape[0])
        top = (mask.bit_length() - 1) // 16
        for quadrant in range(top + 1):
            used[quadrant] = 4 * math.ceil(used[quadrant] / 4) + 16 * rounds
        result.excess |= {entry: max(used) - size} if max(used) > size else {}
        last = [x for x in range(64) if mask >> x & 1][: entry.shape[0] - (rounds - 1) * mask.bit_count()]
        slots = [x % 4 * 4 + x % 16 // 4 for x in last if x // 16 == top]
        used[top] -= 15 - max(slots, default=-1) if masks[entry] == mask else 0
    return used


def pack_biases(demands: Demands, masks: Masks, capacity: Capacity) -> Packed:
    """`places` gives each layer's quadrant only if the generator's own choice would not fit."""
    biased = {x.op.offsets.tobytes(): x for x in reversed(demands.entries) if x.op and x.op.offsets.any()}
    entries, size = sorted(biased.values(), key=demands.index.__getitem__), capacity.bias_values // 4
    allowed, is_older = sorted(quadrants_used(demands.entries, masks)), not capacity.memory.second_generation
    lengths = {
        x: x.shape[0] + bool(is_older and demands.streamed and not demands.index[x])
        for x in entries
        if not x.is_depthwise
    }
    for tightest in (False, True):
        result = Packed()
        used = _depthwise_biases((x for x in entries if x.is_depthwise), masks, size, result)
        for entry in sorted(lengths, key=lambda x: -size if x.flattens and is_older and not tightest else -lengths[x]):
            roomy = [quadrant for quadrant in allowed if used[quadrant] + lengths[entry] <= size]
            quadrant = max(roomy, key=used.__getitem__) if tightest and roomy else min(allowed, key=used.__getitem__)
            used[quadrant] += lengths[entry]
            result.places |= {entry: quadrant} if tightest else {}
            result.excess |= {entry: used[quadrant] - size} if used[quadrant] > size else {}
        if not result.excess:
            break
    return result


class DataPacker:
    def __init__(self, demands: Demands, capacity: Capacity) -> None:
        self.blocks, self._size, entries = demands.blocks, capacity.tensor_words, demands.entries
        self.neighbours: list[list[int]] = [[] for _ in self.blocks]
        self.leads: dict[tuple[int, int], int] = {}  # for a block that may be written over another
        self.guarded: set[tuple[int, int]] = set()  # pairs that only the generator's own test keeps apart
        for (i, a), (j, b) in itertools.permutations(enumerate(self.blocks), 2):
            if a.first <= b.last and b.first <= a.last:
                self.neighbours[i].append(j)
                writer = entries[a.first]
                if (
                    a.first == b.last > b.first
                    and writer.reading.sources[0] in b.members
                    and (lead := demands.lead(writer))
                ):
                    self.leads[i, j] = min(lead, a.words)
            elif any(abs(demands.index[x] - demands.index[y]) == 1 for x in a.members for y in b.members):
                self.neighbours[i].append(j)
                self.guarded.add((i, j))

    def instances(self, masks: Masks) -> list[int]:
        found = []
        for block in self.blocks:
            mask = 0
            for member in block.members:
                mask |= masks[member]
            found.append(mask & _FIRST_LANES)
        return found

    def is_hopeless(self, instances: Sequence[int], overlap: bool) -> bool:
        """Whether two blocks are too wide to lie side by side, and too long to lie in a row."""

        def row(i: int, j: int) -> int:
            return (
                max(self.leads.get((i, j), self.blocks[i].words) if overlap else self.blocks[i].words, 0)
                + self.blocks[j].words
            )

        pairs = ((i, j) for i, near in enumerate(self.neighbours) for j in near if (i, j) not in self.guarded)
        return any(
            instances[i].bit_count() + instances[j].bit_count() > 16 and min(row(i, j), row(j, i)) > self._size
            for i, j in pairs
        )

    def pack(
        self, instances: Sequence[int], order: Sequence[int], overlaps: Collection[tuple[int, int]], multiple: int = 1
    ) -> Packed:
        """Each block in turn goes as low as it can. Only the pairs in `overlaps` come closer than their lengths."""
        starts: dict[int, int] = {}
        for i in order:
            block, barred = self.blocks[i], []
            for j in self.neighbours[i]:
                if (
                    j in starts
                    and instances[i] & instances[j]
                    and not ((i, j) in self.guarded and (min(i, j), max(i, j)) in overlaps)
                ):
                    below = self.leads[i, j] if (i, j) in overlaps else block.words
                    above = self.leads[j, i] if (j, i) in overlaps else self.blocks[j].words
                    barred.append((starts[j] - below, starts[j] + above))
            starts[i] = _lowest_free(barred, math.lcm(multiple, block.multiple))
        ends = {self.blocks[i].members[0]: start + self.blocks[i].words - self._size for i, start in starts.items()}
        places = {member: start for i, start in starts.items() for member in self.blocks[i].members}
        return Packed({entry: end for entry, end in ends.items() if end > 0}, places)
