"""Whether the biases fit, for one choice of processors.

Each quadrant has a bias memory, with a byte for each bias value. Layers with equal biases share them. The biases of
depthwise layers come first, and lie in the quadrants of their processors. Every other bias goes, whole, into any one
quadrant that is switched on.

The generator's own choice is tried first: the longest bias first, into the emptiest quadrant. If that overflows, each
goes into the fullest quadrant that still has room, and the description then names that quadrant in `bias_group`.
"""

from dataclasses import dataclass

from bittrue.exporter.description.chip import (
    LANES,
    PROCESSORS,
    PROCESSORS_PER_QUADRANT,
    QUADRANTS,
    passes_for,
    round_up,
)
from bittrue.exporter.description.demands import Demands
from bittrue.exporter.description.packing import Masks, Overflows, input_mask
from bittrue.exporter.description.planned_layers import PlannedLayer
from bittrue.targets.max7800x.devices import Capacity

_ALIGNMENT = 4  # bytes, of a depthwise layer's bias


@dataclass(frozen=True)
class PackedBiases:
    overflows: Overflows  # in bytes
    quadrants: dict[PlannedLayer, int]  # empty if the generator's own choice fits


class BiasPacker:
    def __init__(self, demands: Demands, capacity: Capacity) -> None:
        self._size = capacity.bias_values // QUADRANTS
        is_max78000 = not capacity.memory.second_generation
        first_with: dict[bytes, PlannedLayer] = {}
        for layer in demands.layers:
            if layer.op and layer.op.offsets.any():
                first_with.setdefault(layer.op.offsets.tobytes(), layer)

        self._depthwise = [layer for layer in first_with.values() if layer.is_depthwise]
        self._lengths = {layer: layer.channels for layer in first_with.values() if not layer.is_depthwise}
        first_layer = demands.layers[0]
        if is_max78000 and demands.streaming_layers and first_layer in self._lengths:
            self._lengths[first_layer] += 1  # the generator adds a byte for a streaming first layer

        def generator_priority(layer: PlannedLayer) -> int:
            """On the MAX78000, a layer that flattens ranks as if it filled a quadrant."""
            return self._size if is_max78000 and layer.flattens else self._lengths[layer]

        self._generator_order = sorted(self._lengths, key=generator_priority, reverse=True)
        self._longest_first = sorted(self._lengths, key=lambda layer: self._lengths[layer], reverse=True)

    def pack(self, masks: Masks, enabled_quadrants: set[int]) -> PackedBiases:
        allowed = sorted(enabled_quadrants)
        as_the_generator = self._pack(masks, allowed, self._generator_order, best_fit=False)
        if not as_the_generator.overflows:
            return PackedBiases(overflows={}, quadrants={})
        return self._pack(masks, allowed, self._longest_first, best_fit=True)

    def _pack(self, masks: Masks, allowed: list[int], order: list[PlannedLayer], best_fit: bool) -> PackedBiases:
        used = [0] * QUADRANTS  # bytes
        overflows: Overflows = {}
        for layer in self._depthwise:
            peak = _add_depthwise_bias(layer, masks, used)
            if peak > self._size:
                overflows[layer] = peak - self._size

        quadrants = {}
        for layer in order:
            length = self._lengths[layer]
            chosen = min(allowed, key=used.__getitem__)
            if best_fit:
                with_room = [quadrant for quadrant in allowed if used[quadrant] + length <= self._size]
                chosen = max(with_room, key=used.__getitem__, default=chosen)
            quadrants[layer] = chosen
            used[chosen] += length
            if used[chosen] > self._size:
                overflows[layer] = used[chosen] - self._size
        return PackedBiases(overflows, quadrants)


def _add_depthwise_bias(layer: PlannedLayer, masks: Masks, used: list[int]) -> int:
    """Add a byte for each processor and pass, in all quadrants up to the layer's highest, and then free the tail.

    Returns the bytes of the fullest quadrant before the tail is freed.
    """
    mask = input_mask(layer, masks)
    passes = passes_for(layer.channels)
    top_quadrant = (mask.bit_length() - 1) // PROCESSORS_PER_QUADRANT
    for quadrant in range(top_quadrant + 1):
        used[quadrant] = round_up(used[quadrant], _ALIGNMENT) + PROCESSORS_PER_QUADRANT * passes
    peak = max(used)

    if masks[layer] == mask:  # otherwise the generator orders the bytes differently, and no tail is counted on
        processors = [processor for processor in range(PROCESSORS) if (mask >> processor) & 1]
        channels_in_last_pass = layer.channels - (passes - 1) * len(processors)
        last_bytes = [
            _byte_in_quadrant(processor)
            for processor in processors[:channels_in_last_pass]
            if processor // PROCESSORS_PER_QUADRANT == top_quadrant
        ]
        kept_bytes = max(last_bytes, default=-1) + 1
        used[top_quadrant] -= PROCESSORS_PER_QUADRANT - kept_bytes
    return peak


def _byte_in_quadrant(processor: int) -> int:
    """A quadrant's 16 bytes are ordered by lane first: processors 0, 4, 8, 12, 1, 5, and so on."""
    instance, lane = divmod(processor % PROCESSORS_PER_QUADRANT, LANES)
    return lane * (PROCESSORS_PER_QUADRANT // LANES) + instance
