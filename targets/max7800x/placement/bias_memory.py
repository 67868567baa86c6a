"""How the generator fills the bias memories.

Each quadrant has a bias memory of its own, with a byte for each bias value. A bias of all zeros takes no room, and
layers with equal biases share theirs. The generator allocates in this order:

1. Depthwise layers, in the order of the layers. Each processor's bias must lie in that processor's own quadrant.
2. Layers that flatten, on the MAX78000.
3. Layers that have only one quadrant to choose from.
4. The others, longest first.

From 2 on, a layer's whole bias goes to the emptiest quadrant that is allowed for it.
"""

from dataclasses import dataclass

from bittrue.targets.max7800x.placement import masks
from bittrue.targets.max7800x.placement.fault import Fault
from bittrue.targets.max7800x.placement.masks import LANES, PROCESSORS_PER_QUADRANT, QUADRANTS, round_up
from bittrue.targets.max7800x.placement.steps import Network, Step

_ALIGNMENT = 4  # bytes

Slots = list[bool]  # the allocated bytes of one quadrant: True where a bias lies, and False for padding


@dataclass(frozen=True)
class BiasAllocation:
    used_bytes: list[int]  # by quadrant
    faults: list[Fault]  # only the first overflow, as the later ones follow from it


@dataclass(frozen=True)
class _Request:
    step: Step
    length: int  # in bytes
    quadrants: list[int]  # those that are allowed


def allocate(network: Network) -> BiasAllocation:
    size = network.capacity.bias_values // QUADRANTS
    steps = _steps_with_distinct_biases(network)
    overflows = []

    slots: list[Slots] = [[] for _ in range(QUADRANTS)]
    for step in steps:
        if step.is_depthwise:
            peak = _allocate_depthwise(step, slots)
            if peak > size:
                overflows.append(_overflow(step, peak, size))

    used_bytes = [len(quadrant_slots) for quadrant_slots in slots]
    requests = [_request(step, network) for step in steps if not step.is_depthwise]
    for request in sorted(requests, key=lambda request: _rank(request, network)):
        emptiest = min(request.quadrants, key=lambda quadrant: used_bytes[quadrant])
        used_bytes[emptiest] += request.length
        if used_bytes[emptiest] > size:
            overflows.append(_overflow(request.step, used_bytes[emptiest], size))
    return BiasAllocation(used_bytes, overflows[:1])


def _steps_with_distinct_biases(network: Network) -> list[Step]:
    first_with: dict[bytes, Step] = {}
    for step in network.steps:
        if step.op and step.has_bias:
            first_with.setdefault(step.op.offsets.tobytes(), step)
    return list(first_with.values())


def _request(step: Step, network: Network) -> _Request:
    length = step.output_channels + masks.first_lane(step.output_mask) * step.output_passes
    if step.index == 0 and step.layer.streaming and not network.is_max78002:
        length += 1  # the generator adds a byte for a streaming first layer
    return _Request(step, length, list(step.layer.bias_group or network.quadrants_used))


def _rank(request: _Request, network: Network) -> int:
    """Requests with a lower rank are served first."""
    if request.step.layer.flatten and not network.is_max78002:
        return -1
    if len(request.quadrants) == 1:
        return 0
    return network.capacity.bias_values // QUADRANTS - request.length


def _overflow(step: Step, needed: int, size: int) -> Fault:
    cause = f"its bias takes a quadrant's bias memory to {needed:,} bytes, and that has {size:,}."
    remedy = f"Drop a bias (--no-bias {step.index}), or let the layers and bias_group use more quadrants."
    return Fault(step.layer, "bias_group", cause, remedy)


def _allocate_depthwise(step: Step, slots: list[Slots]) -> int:
    """Append a byte for each processor and pass, used or not, and then free the padding at the very end.

    Returns the bytes of the fullest quadrant before that padding is freed.
    """
    is_in_place = step.input_mask == step.output_mask
    quadrants = masks.quadrants_in(step.input_mask)
    if is_in_place:
        mask = step.input_mask
        positions = range(round_up(mask.bit_length(), PROCESSORS_PER_QUADRANT))
        for quadrant in quadrants:
            while len(slots[quadrant]) % _ALIGNMENT:
                slots[quadrant].append(False)
    else:
        mask = _with_first_quadrant_moved_down(step.input_mask)
        first = 0 if len(quadrants) > 1 else masks.first_processor(mask)
        positions = range(first, mask.bit_length())

    for pass_index in range(step.input_passes):
        for position in positions:
            processor = _lane_by_lane(position) if is_in_place else position
            is_in_mask = bool((mask >> processor) & 1)
            processors_below = (mask & masks.lowest_processors(processor)).bit_count()
            channel = pass_index * mask.bit_count() + processors_below
            slots[position // PROCESSORS_PER_QUADRANT].append(is_in_mask and channel < step.output_channels)

    peak = max(len(quadrant_slots) for quadrant_slots in slots)
    last_slots = slots[max(quadrants)]
    while last_slots and not last_slots[-1]:
        last_slots.pop()
    return peak


def _with_first_quadrant_moved_down(mask: int) -> int:
    """The mask with its processors in the lowest quadrant that it uses moved to the start of that quadrant."""
    quadrant, unused_before = divmod(masks.first_processor(mask), PROCESSORS_PER_QUADRANT)
    first_part = masks.by_quadrant(mask)[quadrant] << (PROCESSORS_PER_QUADRANT * quadrant)
    other_parts = mask - first_part
    return other_parts | (first_part >> unused_before)


def _lane_by_lane(position: int) -> int:
    """The processor whose bias has this position, where a quadrant's are ordered 0, 4, 8, 12, 1, 5, and so on."""
    quadrant, within = divmod(position, PROCESSORS_PER_QUADRANT)
    lane, instance = divmod(within, PROCESSORS_PER_QUADRANT // LANES)
    return quadrant * PROCESSORS_PER_QUADRANT + instance * LANES + lane
