"""Choosing processors and offsets: the lowest first, and then a seeded local search."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace

from bittrue.exporter.description import packing
from bittrue.exporter.description.arranging import Arrangement
from bittrue.exporter.description.demands import Demands, may_load_chw, may_stream
from bittrue.exporter.description.entries import Entry, NoFitError
from bittrue.exporter.description.packing import DataPacker, Packed, WeightPacker
from bittrue.files import sizes_text
from bittrue.targets.max7800x.devices import Capacity

_PATIENCE = 1500  # moves without a new best
_MOST_MOVES = 12_000
_ROUND = 64  # words: offsets are easier to read at multiples of 0x100
_SMALLER = "Pool earlier, or use fewer channels or a smaller input."
_FEWER_BITS = "Use fewer weight bits, or fewer channels."


@dataclass(frozen=True)
class Plan:
    demands: Demands
    masks: packing.Masks
    offsets: dict[Entry, int]  # in bytes
    bias_quadrants: dict[Entry, int]


@dataclass(frozen=True)
class _Trial:
    shifts: dict[Entry, int]  # the first processor of each set of tensors that are tied together
    order: list[int]
    masks: packing.Masks
    instances: list[int]
    weights: Packed
    biases: Packed
    strays: int
    data: Packed

    @property
    def cost(self) -> float:
        """In words of weight memory, roughly."""
        totals = [sum(packed.excess.values()) for packed in (self.weights, self.biases, self.data)]
        return totals[0] + totals[1] + totals[2] / 10 + 50 * self.strays


class _Search:
    def __init__(self, demands: Demands, capacity: Capacity, overlap: bool) -> None:
        self._demands, self._capacity, self._anchors = demands, capacity, demands.arrangement.anchors
        self._weights, self.data = WeightPacker(demands, capacity), DataPacker(demands, capacity)
        self._overlaps = {*self.data.leads, *((i, j) for i, j in self.data.guarded if i < j)} if overlap else set()
        self._patterns = {entry: demands.pattern(entry) << at for entry, (_, at) in self._anchors.items()}
        self._room: dict[Entry, int] = {}
        for entry, (root, _) in self._anchors.items():
            room = 0 if entry.is_input and demands.streamed else 64 - self._patterns[entry].bit_length()
            self._room[root] = min(self._room.get(root, 64), room)
        self._unavoidable = packing.stray_quadrants(demands.entries, self._patterns)

    def _trial(self, shifts: dict[Entry, int], order: list[int]) -> _Trial:
        masks = {entry: pattern << shifts[self._anchors[entry][0]] for entry, pattern in self._patterns.items()}
        instances, entries = self.data.instances(masks), self._demands.entries
        memories = self._weights.pack(masks), packing.pack_biases(self._demands, masks, self._capacity)
        strays = max(
            packing.stray_quadrants(entries, masks) - self._unavoidable, 0 not in packing.quadrants_used(entries, masks)
        )
        return _Trial(
            shifts, order, masks, instances, *memories, strays, self.data.pack(instances, order, self._overlaps)
        )

    def _reordered(self, trial: _Trial, order: list[int]) -> _Trial:
        return replace(trial, order=order, data=self.data.pack(trial.instances, order, self._overlaps))

    def lowest(self) -> _Trial:
        blocks = self.data.blocks
        by_time = sorted(range(len(blocks)), key=lambda i: blocks[i].first)
        by_size = sorted(by_time, key=lambda i: -blocks[i].words)
        by_life = sorted(by_size, key=lambda i: blocks[i].first - blocks[i].last)
        first = self._trial(dict.fromkeys(self._room, 0), by_time)
        return min(
            (first, *(self._reordered(first, x) for x in (by_size, by_life, by_time[::-1]))), key=lambda x: x.cost
        )

    def _moved(self, trial: _Trial, numbers: random.Random) -> _Trial:
        blocks, movable = self.data.blocks, [root for root, room in self._room.items() if room >= 4]
        if crowded := [i for i, block in enumerate(blocks) if block.members[0] in trial.data.excess]:
            culprit = numbers.choice(crowded)
            for _ in range(numbers.randrange(3)):
                culprit = numbers.choice(self.data.neighbours[culprit] or [culprit])
            root = self._anchors[blocks[culprit].members[0]][0]
            if root not in movable or numbers.random() < 0.5:
                order = [i for i in trial.order if i != culprit]
                order.insert(numbers.randrange(len(blocks)), culprit)
                return self._reordered(trial, order)
            movable = movable if (trial.weights.excess or trial.biases.excess) and numbers.random() < 0.5 else [root]
        shifts = dict(trial.shifts)
        for root in numbers.sample(movable, min(len(movable), numbers.choice((1, 1, 2)))):
            top = self._room[root] // 4
            shifts[root] = 4 * numbers.choice((0, top, numbers.randint(0, top), min(top, 4 * numbers.randrange(4))))
        return self._trial(shifts, trial.order) if movable else trial

    def best(self, trial: _Trial) -> _Trial:
        numbers, best, stale = random.Random(0), trial, 0
        for _ in range(_MOST_MOVES):
            if not best.cost or stale > _PATIENCE:
                break
            moved = self._moved(trial, numbers)
            if moved.cost <= trial.cost - (2 + trial.cost / 20) * math.log(1 - numbers.random()):
                trial = moved
            best, stale = (trial, 0) if trial.cost < best.cost else (best, stale + 1)
        return best

    def plan(self, trial: _Trial) -> Plan:
        """With no overlap that it can do without, and round offsets if they fit."""
        overlaps = set(self._overlaps)
        for pair in sorted(overlaps):
            if not self.data.pack(trial.instances, trial.order, overlaps - {pair}).excess:
                overlaps.remove(pair)
        tried = (self.data.pack(trial.instances, trial.order, overlaps, multiple) for multiple in (_ROUND, 1))
        starts = next(packed.places for packed in tried if not packed.excess)
        offsets = {entry: 4 * (start + self._demands.start(entry)) for entry, start in starts.items()}
        return Plan(self._demands, trial.masks, offsets, trial.biases.places)


def _ways_in(arrangement: Arrangement, capacity: Capacity) -> Iterator[Demands]:
    """The fastest first."""
    yield Demands(arrangement)
    if may_load_chw(arrangement):
        yield Demands(arrangement, chw=True)
    for count in range(1, min(capacity.streaming_layers, len(arrangement.entries)) + 1):
        if may_stream(arrangement, count, capacity.memory.second_generation):
            yield Demands(arrangement, count)


def _overflow(trial: _Trial, capacity: Capacity) -> NoFitError:
    best = "in the best placement that was found"
    for packed, what, size, remedy in (
        (
            trial.weights,
            "weights end {:,} words past the {:,} of a processor",
            capacity.memory.weight_words,
            _FEWER_BITS,
        ),
        (
            trial.biases,
            "bias ends {:,} bytes past the {:,} of a quadrant",
            capacity.bias_values // 4,
            "Drop some biases.",
        ),
        (trial.data, "result ends {:,} words past the {:,} of data memory", capacity.tensor_words, _SMALLER),
    ):
        for entry, excess in sorted(packed.excess.items(), key=lambda item: -item[1]):
            return NoFitError(entry.name, f"its {what.format(excess, size)}, {best}.", remedy)
    return NoFitError("the model", f"it writes to a quadrant that no layer uses, {best}.", "Use fewer output channels.")


def _too_large(demands: Demands, capacity: Capacity) -> NoFitError | None:
    block = max(demands.blocks, key=lambda block: block.words)
    if block.words <= capacity.tensor_words:
        return None
    entry, count = block.members[0], len(block.members)
    what = (
        f"its {sizes_text(entry.shape)} {'wide ' * entry.is_wide}values"
        + f", with {count - 1} more that are read with them," * (count > 1)
    )
    cause = f"{what} take {block.words:,} words, and data memory holds {capacity.tensor_words:,}."
    return NoFitError(entry.name, cause, f"Only the first convolutions can stream, with no branch. {_SMALLER}")


def place(arrangement: Arrangement, capacity: Capacity) -> Plan:
    if (least := WeightPacker(Demands(arrangement), capacity).least()) > (size := capacity.memory.first_weight_words):
        largest = max((x for x in arrangement.entries if x.op), key=lambda x: x.op.weight.size if x.op else 0)
        cause = f"it has the most weights, and all of them take {least:,} words of each processor, which has {size:,}."
        raise NoFitError(largest.name, cause, _FEWER_BITS)
    failures, oversized = [], dict[str, NoFitError]()
    for demands in _ways_in(arrangement, capacity):
        if oversize := _too_large(demands, capacity):
            oversized.setdefault(oversize.subject, oversize)
            continue
        for overlap in (False, True):
            search = _Search(demands, capacity, overlap)
            trial = search.lowest()
            if not search.data.is_hopeless(trial.instances, overlap):
                trial = search.best(trial)
            if not trial.cost:
                return search.plan(trial)
            failures.append(trial)
            if not trial.data.excess and overlap:  # more streaming would not help
                raise _overflow(trial, capacity)
    raise _overflow(min(failures, key=lambda trial: trial.cost), capacity) if failures else oversized.popitem()[1]
