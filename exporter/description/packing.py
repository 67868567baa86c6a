"""What the packers of the three memories have in common.

A *packer* fills one memory for a given choice of processors. It does not stop at the memory's end. It goes on, and
reports the *overflow*, so that the search can tell a near miss from a far one. Packers run thousands of times in a
search, so each works out beforehand whatever does not depend on the choice.
"""

from collections.abc import Iterable, Mapping, Sequence

from bittrue.exporter.description.chip import quadrants_in, round_up
from bittrue.exporter.description.planned_layers import PlannedLayer

Masks = Mapping[PlannedLayer, int]  # the choice: the processors of each tensor
Overflows = dict[PlannedLayer, int]  # for each layer that does not fit, how far past the memory's end it reaches


def joint_mask(tensors: Iterable[PlannedLayer], masks: Masks) -> int:
    mask = 0
    for tensor in tensors:
        mask |= masks[tensor]
    return mask


def input_mask(layer: PlannedLayer, masks: Masks) -> int:
    return joint_mask(layer.input.sources, masks)


def enabled_quadrants(layers: Sequence[PlannedLayer], masks: Masks) -> set[int]:
    """The generator switches on only the quadrants that some layer reads, or that the last layer writes."""
    mask = masks[layers[-1]]
    for layer in layers:
        mask |= input_mask(layer, masks)
    return quadrants_in(mask)


def lowest_free(barred: list[tuple[int, int]], alignment: int) -> int:
    """The lowest aligned start outside all the barred intervals. Both ends of an interval are still allowed."""
    start = 0
    for low, high in sorted(barred):
        if low < start < high:
            start = round_up(high, alignment)
    return start
