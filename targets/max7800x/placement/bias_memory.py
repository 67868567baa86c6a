"""How the generator fills each quadrant's bias memory."""

from bittrue.targets.max7800x.placement.layout import LANES, QUADRANT, by_quadrant, lowest
from bittrue.targets.max7800x.placement.rules import quadrants_used
from bittrue.targets.max7800x.placement.steps import Fault, Network, Step

_QUADRANTS = 4


def _add_depthwise(step: Step, slots: list[list[bool]]) -> int:
    """A byte for each processor and pass, used or not. Returns the fullest quadrant's bytes before any are freed."""
    parts, in_place = by_quadrant(step.mask), step.mask == step.out_mask
    first = lowest(step.mask) // QUADRANT
    if not in_place:
        parts[first] >>= lowest(parts[first])
    mask = sum(part << QUADRANT * index for index, part in enumerate(parts))
    start = 0 if in_place or sum(map(bool, parts)) > 1 else lowest(mask)
    stop = -(-mask.bit_length() // QUADRANT) * QUADRANT if in_place else mask.bit_length()
    for part, used in zip(parts, slots):
        used += [False] * (-len(used) % 4 if part and in_place else 0)
    for turn in range(step.passes):
        for slot in range(start, stop):
            processor = slot - slot % QUADRANT + slot % 4 * 4 + slot % QUADRANT // 4 if in_place else slot
            channel = turn * mask.bit_count() + (mask % 2**processor).bit_count()
            slots[slot // QUADRANT].append(bool(mask >> processor & 1) and channel < step.result[0])
    peak, last = max(map(len, slots)), slots[(stop - 1) // QUADRANT]
    while last and not last[-1]:
        last.pop()
    return peak


def allocate(network: Network) -> tuple[list[int], list[Fault]]:
    """The bytes that each quadrant then holds."""
    size, faults = network.capacity.bias_values // _QUADRANTS, []
    firsts: dict[bytes, Step] = {}
    for step in network.steps:
        if step.op and step.has_bias:
            firsts.setdefault(step.op.offsets.tobytes(), step)

    def overflow(step: Step, needed: int) -> None:
        cause = f"its bias takes a quadrant's bias memory to {needed:,} bytes, and that has {size:,}."
        remedy = f"Drop a bias (--no-bias {step.layer.index}), or let the layers and bias_group use more quadrants."
        faults.append(Fault(step.layer, "bias_group", cause, remedy))

    slots: list[list[bool]] = [[] for _ in range(_QUADRANTS)]
    for step in (step for step in firsts.values() if step.is_depthwise):
        if (peak := _add_depthwise(step, slots)) > size:
            overflow(step, peak)
    used, waiting = [len(x) for x in slots], []
    for step in (step for step in firsts.values() if not step.is_depthwise):
        spare = not (network.is_newer or step.layer.index) and step.layer.streaming
        length = step.result[0] + lowest(step.out_mask) % LANES * step.out_passes + spare
        allowed = step.layer.bias_group or quadrants_used(network)
        rank = -1 if step.layer.flatten and not network.is_newer else 0 if len(allowed) == 1 else size - length
        waiting.append((rank, step, length, allowed))
    for _, step, length, allowed in sorted(waiting, key=lambda entry: entry[0]):
        quadrant = min(allowed, key=used.__getitem__)
        used[quadrant] += length
        if used[quadrant] > size:
            overflow(step, used[quadrant])
    return used, faults[:1]
