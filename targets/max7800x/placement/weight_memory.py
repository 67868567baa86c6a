"""Where the generator puts each layer's weights."""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from bittrue.targets.max7800x.placement.layout import LANES, PROCESSORS, QUADRANT, lowest, members
from bittrue.targets.max7800x.placement.steps import Fault, Network, Step

_WORD = 9  # bytes
_BANK = 1024  # words, which a depthwise layer's weights must not straddle


@dataclass(frozen=True)
class Block:
    step: Step
    start: int
    words: int


@dataclass
class Allocation:
    blocks: dict[int, Block] = field(default_factory=dict)  # by layer; layers with equal weights have the same
    faults: list[Fault] = field(default_factory=list)


def output_slots(step: Step) -> int:
    """The output channels that the chip steps through, with the empty ones in and ahead of the mask."""
    lane = lowest(step.out_mask) % LANES
    span = step.out_mask.bit_length() - lowest(step.out_mask) + lane * (step.out_passes > 1)
    empty = step.out_passes * step.out_mask.bit_count() - step.result[0]
    return (span + lane) * step.out_passes - empty * step.layer.flatten


def _words(step: Step) -> tuple[int, range]:
    """How many free words the generator looks for, and those that it then fills, which may be more."""
    assert step.stored
    bits, taps, lane, count = (
        step.stored.bits,
        math.prod(step.kernel),
        lowest(step.out_mask) % LANES,
        step.out_mask.bit_count(),
    )
    packed, depth = 8 // bits, step.passes * (math.prod(step.shape[1:]) if step.layer.flatten else 1)
    kernels = depth * (1 if step.is_depthwise else output_slots(step) - lane * step.out_passes)
    sought = -(-(kernels * taps * bits + kernels % packed * taps * (packed - 1)) // (8 * _WORD))
    skipped, lead = divmod(lane * taps * (1 if step.layer.flatten else step.passes), _WORD)
    if step.layer.flatten:
        filled = -(-step.result[0] // packed) * depth + (packed == 1) * (step.out_passes * count - step.result[0])
    else:
        filled = depth * taps * (1 if step.is_depthwise else step.out_passes * -(-count // packed))
    holes = (step.out_mask.bit_length() - lowest(step.out_mask) - count) // packed * step.out_passes
    return sought, range(skipped, max(sought + lane, skipped + holes - (-(lead // packed + filled) // _WORD)))


def _from_the_top(taken: NDArray[np.bool_], words: int) -> int | None:
    top, anywhere = taken.shape[1] - 1, taken.max(0)
    while top >= 0 and taken[0, top]:
        top -= 4
    while top + 1 >= words and (used := np.flatnonzero(anywhere[top + 1 - words : top + 1])).size:
        top = (top - words + int(used[-1])) & ~3
        if top + words > len(anywhere):
            return None
    return (top + 1 - words) & ~3 if top + 1 >= words else None


def _from_the_bottom(taken: NDArray[np.bool_], words: int, within_bank: bool) -> int | None:
    used, starts = np.cumsum([0, *taken.max(0)]), np.arange(0, taken.shape[1] - words + 1, 4)
    free = used[starts + words] == used[starts]
    if within_bank:
        free &= (starts + 1) // _BANK == (starts + words) // _BANK
    return int(starts[free.argmax()]) if free.any() else None


def allocate(network: Network) -> Allocation:
    memory, result = network.capacity.memory, Allocation()
    taken = np.zeros((PROCESSORS, memory.first_weight_words), bool)
    firsts: dict[object, Step] = {}
    copies = {}
    for step in network.steps:
        if step.op and step.stored:
            weight = step.op.weight
            shape = weight.shape if step.stored.axes == 2 else step.kernel
            key = (shape, weight.tobytes(), step.stored.bits, step.stored.binary, step.mask, step.is_transposed)
            # Blank weights tell nothing of what training will give.
            same = key, network.description.sharing(step.layer)[-1].index if network.model.is_blank else None
            copies[step.layer.index] = firsts.setdefault(same, step).layer.index
    for step in sorted(firsts.values(), key=lambda step: step.mask.bit_count() < PROCESSORS):
        own, (sought, filled) = members(step.mask), _words(step)
        is_large = (
            all(processor % QUADRANT == 0 for processor in own) and memory.first_weight_words > memory.weight_words
        )
        size = memory.first_weight_words if is_large else memory.weight_words
        start = _from_the_top(taken[own], sought) if is_large else None
        start = _from_the_bottom(taken[own, :size], sought, step.is_depthwise) if start is None else start
        if start is None or start + filled.stop > size or taken[own, start + filled.start : start + filled.stop].any():
            edges = np.flatnonzero([True, *taken[own, :size].max(0), True])
            cause = (
                f"its weights take {filled.stop:,} words on each of its processors, and the longest run that is free "
                f"on them all has {int(np.diff(edges).max()) - 1:,} of {size:,}."
            )
            if start is not None and start + filled.stop <= size:
                cause = f"the generator puts its weights at word {start:,}, where they run into another layer's."
            result.faults.append(Fault(step.layer, "processors", cause))
            continue
        taken[own, start + filled.start : start + filled.stop] = True
        result.blocks[step.layer.index] = Block(step, start, filled.stop)
    result.blocks |= {index: result.blocks[first] for index, first in copies.items() if first in result.blocks}
    return result
