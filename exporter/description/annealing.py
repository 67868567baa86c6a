"""Choosing processors and offsets by simulated annealing, for one way of loading the input.

A `Candidate` has two degrees of freedom: the first processor of each set of tied tensors (see `grouping`), and the
order in which the blocks of data memory are packed. Its cost is how far the memories overflow, and 0 means that it
fits. The first candidate has everything on the lowest processors, which is enough for most networks. From there, random
moves are tried. A worse candidate is sometimes accepted, so that the search can leave a local minimum.

A *block* is the stretch of data memory that one group of tensors shares (see `demands`).

The random numbers have a fixed seed, so a model always gets the same placement.
"""

import math
import random
from dataclasses import dataclass, replace

from bittrue.exporter.description.bias_packing import BiasPacker, PackedBiases
from bittrue.exporter.description.chip import (
    LANES,
    PROCESSORS,
    PROCESSORS_PER_QUADRANT,
    QUADRANTS,
    WORD_BYTES,
    quadrants_in,
)
from bittrue.exporter.description.data_packing import DataPacker, PackedData
from bittrue.exporter.description.demands import Demands
from bittrue.exporter.description.packing import Masks, Overflows, enabled_quadrants, joint_mask
from bittrue.exporter.description.planned_layers import PlannedLayer
from bittrue.exporter.description.weight_packing import WeightPacker
from bittrue.targets.max7800x.devices import Capacity

_SEED = 0
_MOST_MOVES = 12_000
_PATIENCE = 1500  # the moves without a new best candidate after which the search gives up
# The cost counts words of weight memory and bytes of bias memory. These two convert the other faults.
_DATA_WORDS_PER_COST = 10
_COST_OF_A_DISABLED_QUADRANT = 50
# The temperature falls with the cost, and not with time.
_LOWEST_TEMPERATURE = 2
_COST_PER_DEGREE = 20
_ROUND_WORDS = 64  # offsets are easier to read at multiples of 0x100 bytes


@dataclass(frozen=True)
class Plan:
    """A placement that fits."""

    demands: Demands
    masks: Masks
    offsets: dict[PlannedLayer, int]  # of each tensor, in bytes
    bias_quadrants: dict[PlannedLayer, int]  # for the layers that need a bias_group


@dataclass(frozen=True, kw_only=True)
class Candidate:
    # What is chosen.
    first_processors: dict[PlannedLayer, int]  # of each tied set
    block_order: list[int]
    # What follows from that.
    masks: Masks
    instances: list[int]  # for each block, the instances of data memory that it uses
    weight_overflows: Overflows
    biases: PackedBiases
    data: PackedData
    disabled_quadrants: int  # how many are needed, and would not be switched on

    @property
    def cost(self) -> float:
        weight_words = sum(self.weight_overflows.values())
        bias_bytes = sum(self.biases.overflows.values())
        data_cost = sum(self.data.overflows.values()) / _DATA_WORDS_PER_COST
        return weight_words + bias_bytes + data_cost + _COST_OF_A_DISABLED_QUADRANT * self.disabled_quadrants

    @property
    def fits(self) -> bool:
        return self.cost == 0


class Annealer:
    def __init__(self, demands: Demands, capacity: Capacity, allow_overlap: bool) -> None:
        self._demands = demands
        self._ties = demands.network.ties
        self._weights = WeightPacker(demands, capacity.memory)
        self._biases = BiasPacker(demands, capacity)
        self._data = DataPacker(demands, capacity.tensor_words)
        self._overlaps = self._data.possible_overlaps() if allow_overlap else set()
        self._random = random.Random(_SEED)

        self._lowest_masks = {
            tensor: demands.lowest_mask(tensor) << tie.processor for tensor, tie in self._ties.items()
        }
        self._headroom = self._headroom_of_each_set()
        self._movable_sets = [tied_set for tied_set, headroom in self._headroom.items() if headroom >= LANES]
        # An output that no layer reads may be wider than all that are read. No move mends that, so it is tolerated.
        enabled = enabled_quadrants(demands.layers, self._lowest_masks)
        self._tolerated_quadrants = len(_needed_quadrants(self._lowest_masks) - enabled)

    def _headroom_of_each_set(self) -> dict[PlannedLayer, int]:
        """By how many processors each tied set can move up."""
        headroom: dict[PlannedLayer, int] = {}
        for tensor, tie in self._ties.items():
            is_fed_by_fifos = tensor.is_network_input and self._demands.streaming_layers > 0
            own = 0 if is_fed_by_fifos else PROCESSORS - self._lowest_masks[tensor].bit_length()
            headroom[tie.tied_set] = min(headroom.get(tie.tied_set, PROCESSORS), own)
        return headroom

    def search(self) -> Candidate:
        """The first candidate that fits, or else the cheapest that was seen."""
        current = self._on_lowest_processors()
        if self._data.is_hopeless(current.instances, self._overlaps):
            return current
        best = current
        moves_since_best = 0
        for _ in range(_MOST_MOVES):
            if best.fits or moves_since_best > _PATIENCE:
                break
            moved = self._after_a_random_move(current)
            if moved.cost <= self._highest_acceptable_cost(current.cost):
                current = moved
            if current.cost < best.cost:
                best = current
                moves_since_best = 0
            else:
                moves_since_best += 1
        return best

    def plan(self, candidate: Candidate) -> Plan:
        """Finish a candidate that fits: drop each overlap that it can do without, and use round offsets if they fit."""
        instances = candidate.instances
        order = candidate.block_order
        overlaps = set(self._overlaps)
        for pair in sorted(overlaps):
            if not self._data.pack(instances, order, overlaps - {pair}).overflows:
                overlaps.remove(pair)
        data = self._data.pack(instances, order, overlaps, alignment=_ROUND_WORDS)
        if data.overflows:
            data = self._data.pack(instances, order, overlaps)

        offsets = {}
        for index, block_start in data.starts.items():
            for tensor in self._data.blocks[index].members:
                offsets[tensor] = WORD_BYTES * (block_start + self._demands.start_in_block(tensor))
        return Plan(self._demands, candidate.masks, offsets, candidate.biases.quadrants)

    # Evaluating a choice

    def _candidate(self, first_processors: dict[PlannedLayer, int], block_order: list[int]) -> Candidate:
        masks = {
            tensor: lowest_mask << first_processors[self._ties[tensor].tied_set]
            for tensor, lowest_mask in self._lowest_masks.items()
        }
        instances = self._data.instances(masks)
        enabled = enabled_quadrants(self._demands.layers, masks)
        disabled = len(_needed_quadrants(masks) - enabled) - self._tolerated_quadrants
        is_quadrant_0_off = 0 not in enabled  # the generator refuses that, so it is never tolerated
        return Candidate(
            first_processors=first_processors,
            block_order=block_order,
            masks=masks,
            instances=instances,
            weight_overflows=self._weights.overflows(masks),
            biases=self._biases.pack(masks, enabled),
            data=self._data.pack(instances, block_order, self._overlaps),
            disabled_quadrants=max(disabled, int(is_quadrant_0_off)),
        )

    def _with_block_order(self, candidate: Candidate, block_order: list[int]) -> Candidate:
        data = self._data.pack(candidate.instances, block_order, self._overlaps)
        return replace(candidate, block_order=block_order, data=data)

    def _on_lowest_processors(self) -> Candidate:
        """The first candidate: every set on the lowest processors, and the best of four simple orders of the blocks."""
        blocks = self._data.blocks
        earliest_first = sorted(range(len(blocks)), key=lambda index: blocks[index].first_layer)
        largest_first = sorted(earliest_first, key=lambda index: -blocks[index].words)
        longest_lived_first = sorted(
            largest_first, key=lambda index: blocks[index].first_layer - blocks[index].last_layer
        )
        first = self._candidate(dict.fromkeys(self._headroom, 0), earliest_first)
        other_orders = (largest_first, longest_lived_first, earliest_first[::-1])
        others = [self._with_block_order(first, order) for order in other_orders]
        return min([first, *others], key=lambda candidate: candidate.cost)

    # Random moves

    def _highest_acceptable_cost(self, cost: float) -> float:
        """The Metropolis rule: a rise of `d` is accepted with the probability exp(-d / temperature)."""
        temperature = _LOWEST_TEMPERATURE + cost / _COST_PER_DEGREE
        return cost - temperature * math.log(1 - self._random.random())

    def _coin_toss(self) -> bool:
        return self._random.random() < 0.5

    def _after_a_random_move(self, candidate: Candidate) -> Candidate:
        """If data memory overflows, the move is aimed at a block that is involved. Otherwise any set may move."""
        if not candidate.data.overflows:
            return self._with_sets_moved(candidate, self._movable_sets)
        block = self._block_near_an_overflow(candidate)
        tied_set = self._ties[self._data.blocks[block].members[0]].tied_set
        if tied_set not in self._movable_sets or self._coin_toss():
            return self._with_block_reordered(candidate, block)
        other_memories_overflow = candidate.weight_overflows or candidate.biases.overflows
        if other_memories_overflow and self._coin_toss():
            return self._with_sets_moved(candidate, self._movable_sets)
        return self._with_sets_moved(candidate, [tied_set])

    def _block_near_an_overflow(self, candidate: Candidate) -> int:
        """A block that overflows, or its neighbour, or a neighbour of that."""
        overflowing = [
            index for index, block in enumerate(self._data.blocks) if block.members[0] in candidate.data.overflows
        ]
        block = self._random.choice(overflowing)
        hops = self._random.randrange(3)
        for _ in range(hops):
            block = self._random.choice(self._data.neighbours[block] or [block])
        return block

    def _with_block_reordered(self, candidate: Candidate, block: int) -> Candidate:
        order = [other for other in candidate.block_order if other != block]
        order.insert(self._random.randrange(len(candidate.block_order)), block)
        return self._with_block_order(candidate, order)

    def _with_sets_moved(self, candidate: Candidate, tied_sets: list[PlannedLayer]) -> Candidate:
        """Move one of these sets to other processors, or less often two."""
        count = min(len(tied_sets), self._random.choice((1, 1, 2)))
        if count == 0:
            return candidate
        first_processors = dict(candidate.first_processors)
        for tied_set in self._random.sample(tied_sets, count):
            first_processors[tied_set] = LANES * self._random_first_instance(tied_set)
        return self._candidate(first_processors, candidate.block_order)

    def _random_first_instance(self, tied_set: PlannedLayer) -> int:
        """The two ends and the starts of quadrants are favoured, as they leave the largest free runs."""
        highest = self._headroom[tied_set] // LANES
        anywhere = self._random.randint(0, highest)
        quadrant_start = self._random.randrange(QUADRANTS) * PROCESSORS_PER_QUADRANT // LANES
        return self._random.choice((0, highest, anywhere, min(highest, quadrant_start)))


def _needed_quadrants(masks: Masks) -> set[int]:
    """Those that are written to, and quadrant 0, which the generator always needs."""
    return quadrants_in(joint_mask(masks.keys(), masks)) | {0}
