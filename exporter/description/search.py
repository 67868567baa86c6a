"""The search for a placement that fits, and the explanation if there is none.

The ways of loading the input are tried from the fastest to the slowest: HWC, CHW, and then ever more streaming layers.
Each is tried first with all tensors apart, and then with overlap (see `data_packing`). The first that fits is taken.
"""

from collections.abc import Iterator

from bittrue.exporter.description.annealing import Annealer, Candidate, Plan
from bittrue.exporter.description.chip import QUADRANTS
from bittrue.exporter.description.demands import DataBlock, Demands, can_load_chw, can_stream
from bittrue.exporter.description.errors import NoFitError
from bittrue.exporter.description.grouping import GroupedNetwork
from bittrue.exporter.description.packing import Overflows
from bittrue.exporter.description.planned_layers import PlannedLayer
from bittrue.exporter.description.weight_packing import WeightPacker
from bittrue.files import sizes_text
from bittrue.targets.max7800x.devices import Capacity

_LESS_DATA = "Pool earlier, or use fewer channels or a smaller input."
_FEWER_WEIGHTS = "Use fewer weight bits, or fewer channels."


def place(network: GroupedNetwork, capacity: Capacity) -> Plan:
    _require_room_for_weights(network, capacity)
    near_misses: list[Candidate] = []
    oversized: dict[PlannedLayer, DataBlock] = {}  # blocks that are longer than the memory, by their first member
    for demands in _ways_to_load(network, capacity):
        longest = max(demands.blocks, key=lambda block: block.words)
        if longest.words > capacity.tensor_words:
            oversized.setdefault(longest.members[0], longest)
            continue
        for allow_overlap in (False, True):
            annealer = Annealer(demands, capacity, allow_overlap)
            candidate = annealer.search()
            if candidate.fits:
                return annealer.plan(candidate)
            near_misses.append(candidate)
        if not candidate.data.overflows:  # the other ways to load save only data memory, so they would not help
            raise _overflow_error(candidate, capacity)
    if near_misses:
        raise _overflow_error(min(near_misses, key=lambda candidate: candidate.cost), capacity)
    left_after_most_streaming = list(oversized.values())[-1]
    raise _oversize_error(left_after_most_streaming, capacity)


def _ways_to_load(network: GroupedNetwork, capacity: Capacity) -> Iterator[Demands]:
    yield Demands(network)
    if can_load_chw(network):
        yield Demands(network, chw=True)
    for count in range(1, capacity.streaming_layers + 1):
        if can_stream(network, count, is_max78002=capacity.memory.second_generation):
            yield Demands(network, streaming_layers=count)


def _require_room_for_weights(network: GroupedNetwork, capacity: Capacity) -> None:
    """A quick refusal, where no search could succeed."""
    needed = WeightPacker(Demands(network), capacity.memory).lower_bound()
    size = capacity.memory.first_weight_words
    if needed > size:
        largest = max(network.layers, key=lambda layer: layer.op.weight.size if layer.op else 0)
        cause = f"it has the most weights, and all of them take {needed:,} words of each processor, which has {size:,}."
        raise NoFitError(largest.name, cause, _FEWER_WEIGHTS)


def _worst(overflows: Overflows) -> tuple[PlannedLayer, int]:
    return max(overflows.items(), key=lambda item: item[1])


def _overflow_error(candidate: Candidate, capacity: Capacity) -> NoFitError:
    best = "in the best placement that was found"
    if candidate.weight_overflows:
        layer, words = _worst(candidate.weight_overflows)
        cause = f"its weights end {words:,} words past the {capacity.memory.weight_words:,} of a processor, {best}."
        return NoFitError(layer.name, cause, _FEWER_WEIGHTS)
    if candidate.biases.overflows:
        layer, excess = _worst(candidate.biases.overflows)
        cause = f"its bias ends {excess:,} bytes past the {capacity.bias_values // QUADRANTS:,} of a quadrant, {best}."
        return NoFitError(layer.name, cause, "Drop some biases.")
    if candidate.data.overflows:
        layer, words = _worst(candidate.data.overflows)
        cause = f"its result ends {words:,} words past the {capacity.tensor_words:,} of data memory, {best}."
        return NoFitError(layer.name, cause, _LESS_DATA)
    return NoFitError("the model", f"it writes to a quadrant that no layer uses, {best}.", "Use fewer output channels.")


def _oversize_error(block: DataBlock, capacity: Capacity) -> NoFitError:
    tensor, *others = block.members
    values = "wide values" if tensor.is_wide else "values"
    subject = f"its {sizes_text(tensor.shape)} {values}"
    if others:
        subject += f", with {len(others)} more that are read with them,"
    cause = f"{subject} take {block.words:,} words, and data memory holds {capacity.tensor_words:,}."
    return NoFitError(tensor.name, cause, f"Only the first convolutions can stream, with no branch. {_LESS_DATA}")
