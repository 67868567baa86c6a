"""Where the generator puts each layer's weights.

Every processor has a weight memory of 9-byte words. A layer's weights lie on its input processors, at the same offset
on all of them. A description cannot choose that offset, so this module repeats the generator's allocation, and a
network is refused exactly where the generator runs out of room:

1. Layers with equal weights on the same processors share one block.
2. Layers that use all 64 processors come first, and then the others, each group in the order of the layers.
3. A block goes to the lowest multiple of 4 at which its words are free on all its processors.

On the MAX78002, the first processor of each quadrant has a larger memory. A layer that uses no other processor is
placed from the top of that.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from bittrue.targets.max7800x.placement import masks
from bittrue.targets.max7800x.placement.fault import Fault
from bittrue.targets.max7800x.placement.masks import PROCESSORS, PROCESSORS_PER_QUADRANT, divide_up
from bittrue.targets.max7800x.placement.steps import Network, Step

_BYTES_PER_WORD = 9
_ALIGNMENT = 4  # words
_BANK_WORDS = 1024  # a depthwise layer's weights must not cross from one bank into the next

Occupancy = NDArray[np.bool_]  # by processor and word, whether it is taken


@dataclass(frozen=True)
class WeightBlock:
    step: Step  # the first that has these weights
    start: int
    words: int


@dataclass
class WeightAllocation:
    blocks: dict[int, WeightBlock] = field(default_factory=dict)  # by the index of the layer
    faults: list[Fault] = field(default_factory=list)


@dataclass(frozen=True)
class _Footprint:
    """The generator looks for room by one formula and fills it by another, so it may fill more than it looked for."""

    sought_words: int
    filled: range  # counted from the block's start

    def filled_from(self, start: int) -> slice:
        return slice(start + self.filled.start, start + self.filled.stop)


def allocate(network: Network) -> WeightAllocation:
    memory = network.capacity.memory
    owners = _owners(network)
    distinct = [network.steps[index] for index, owner in owners.items() if owner == index]
    allocation = WeightAllocation()
    taken = np.zeros((PROCESSORS, memory.first_weight_words), bool)
    for step in sorted(distinct, key=lambda step: step.input_mask.bit_count() < PROCESSORS):
        placed = _place(step, taken, usual_size=memory.weight_words)
        if isinstance(placed, Fault):
            allocation.faults.append(placed)
        else:
            allocation.blocks[step.index] = placed
    for index, owner in owners.items():
        if owner in allocation.blocks:
            allocation.blocks[index] = allocation.blocks[owner]
    return allocation


def output_slots(step: Step) -> int:
    """The output channels that the chip steps through, with the unused ones within the mask and before it."""
    lane = masks.first_lane(step.output_mask)
    slots_per_pass = masks.span(step.output_mask) + lane
    if step.output_passes > 1:
        slots_per_pass += lane  # the generator counts the unused lanes twice here
    slots = slots_per_pass * step.output_passes
    return slots - _unused_in_last_pass(step) if step.layer.flatten else slots


def _unused_in_last_pass(step: Step) -> int:
    return step.output_passes * step.output_mask.bit_count() - step.output_channels


def _owners(network: Network) -> dict[int, int]:
    """For each layer with weights, the first layer with the same block, which may be itself."""
    first_with: dict[Hashable, int] = {}
    owners = {}
    for step in network.steps:
        if step.op is None or step.stored is None:
            continue
        weight = step.op.weight
        shape = weight.shape if step.stored.is_matrix else step.kernel
        # Without a checkpoint the weights are placeholders. Then only a weight_source makes two layers equal.
        source = network.description.sharing(step.layer)[-1].index if network.model.is_blank else None
        stored_form = (step.stored.bits, step.stored.binary, step.is_transposed)
        identity = (shape, weight.tobytes(), stored_form, step.input_mask, source)
        owners[step.index] = first_with.setdefault(identity, step.index)
    return owners


def _place(step: Step, taken: Occupancy, usual_size: int) -> WeightBlock | Fault:
    """Find room for a layer's weights, and mark it as taken."""
    processors = masks.processors_in(step.input_mask)
    only_first_processors = all(processor % PROCESSORS_PER_QUADRANT == 0 for processor in processors)
    size = taken.shape[1] if only_first_processors else usual_size
    own = taken[processors, :size]
    footprint = _footprint(step)

    start = None
    if size > usual_size:
        start = _highest_free(own, footprint.sought_words)
    if start is None:
        start = _lowest_free(own, footprint.sought_words, within_bank=step.is_depthwise)

    if start is None or start + footprint.filled.stop > size:
        cause = (
            f"its weights take {footprint.filled.stop:,} words on each of its processors, and the longest run that is "
            f"free on them all has {_longest_free_run(own):,} of {size:,}."
        )
        return Fault(step.layer, "processors", cause)
    if own[:, footprint.filled_from(start)].any():
        cause = f"the generator puts its weights at word {start:,}, where they run into another layer's."
        return Fault(step.layer, "processors", cause)
    taken[processors, footprint.filled_from(start)] = True
    return WeightBlock(step, start, footprint.filled.stop)


def _footprint(step: Step) -> _Footprint:
    """Both formulas are the generator's, with its rounding."""
    assert step.stored
    bits = step.stored.bits
    weights_per_byte = 8 // bits
    taps = math.prod(step.kernel)
    lane = masks.first_lane(step.output_mask)
    output_processors = step.output_mask.bit_count()
    # A processor has kernels for each input channel that it handles. With flatten, each pixel counts as a channel.
    inputs = step.input_passes * step.input_pixels if step.layer.flatten else step.input_passes

    kernels_per_input = 1 if step.is_depthwise else output_slots(step) - lane * step.output_passes
    kernels = inputs * kernels_per_input
    padding_bits = (kernels % weights_per_byte) * taps * (weights_per_byte - 1)
    sought_words = divide_up(kernels * taps * bits + padding_bits, 8 * _BYTES_PER_WORD)

    if step.layer.flatten:
        kernel_bytes = inputs * divide_up(step.output_channels, weights_per_byte)
        if weights_per_byte == 1:
            kernel_bytes += _unused_in_last_pass(step)
    elif step.is_depthwise:
        kernel_bytes = inputs * taps
    else:
        kernel_bytes = inputs * taps * step.output_passes * divide_up(output_processors, weights_per_byte)

    # An output mask that starts inside an instance skips the kernels of the lanes before it.
    skipped_bytes = lane * taps * (1 if step.layer.flatten else step.input_passes)
    skipped_words, skipped_remainder = divmod(skipped_bytes, _BYTES_PER_WORD)
    holes = masks.span(step.output_mask) - output_processors
    hole_words = holes // weights_per_byte * step.output_passes
    kernel_words = divide_up(skipped_remainder // weights_per_byte + kernel_bytes, _BYTES_PER_WORD)
    stop = max(sought_words + lane, skipped_words + hole_words + kernel_words)
    return _Footprint(sought_words, filled=range(skipped_words, stop))


def _aligned_down(word: int) -> int:
    return word - word % _ALIGNMENT


def _highest_free(taken: Occupancy, words: int) -> int | None:
    """The generator's search from the top down. `last` is the last word of the place that it is trying."""
    size = taken.shape[1]
    is_taken = np.asarray(taken.any(axis=0))
    last = size - 1
    while last >= 0 and taken[0, last]:
        last -= _ALIGNMENT
    while last + 1 >= words:
        start = last + 1 - words
        obstacles = np.flatnonzero(is_taken[start : last + 1])
        if obstacles.size == 0:
            return _aligned_down(start)
        highest_obstacle = start + int(obstacles[-1])
        last = _aligned_down(highest_obstacle - 1)
        if last + words > size:  # the generator gives up here
            return None
    return None


def _lowest_free(taken: Occupancy, words: int, within_bank: bool) -> int | None:
    taken_before = np.concatenate([[0], np.cumsum(taken.any(axis=0))])
    starts = np.arange(0, taken.shape[1] - words + 1, _ALIGNMENT)
    is_free = taken_before[starts + words] == taken_before[starts]
    if within_bank:
        is_free &= (starts + 1) // _BANK_WORDS == (starts + words) // _BANK_WORDS
    return int(starts[is_free.argmax()]) if is_free.any() else None


def _longest_free_run(taken: Occupancy) -> int:
    is_taken = np.asarray(taken.any(axis=0))
    obstacles = np.flatnonzero([True, *is_taken, True])  # both ends count as obstacles
    return int(np.diff(obstacles).max()) - 1
