"""Whether the weights fit, for one choice of processors.

A layer's weights lie on its input processors, at one offset on all of them. The generator chooses that offset, so this
module only predicts its choice: layers on all 64 processors come first, then the others in their order, each at the
lowest aligned offset that is free. Layers with equal weights on the same processors share them.

On the MAX78002, the first processor of each quadrant has extra words. The generator places a layer that uses only such
processors from the top down.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass

from bittrue.exporter.description.chip import INSTANCES, LANES, PROCESSORS, passes_for, round_up
from bittrue.exporter.description.demands import Demands
from bittrue.exporter.description.packing import Masks, Overflows, input_mask, lowest_free
from bittrue.exporter.description.planned_layers import PlannedLayer
from bittrue.targets.max7800x.devices import Memory

_ALIGNMENT = 4  # words
_BANK_WORDS = 1024  # a depthwise layer's weights must not cross from one bank into the next
_ALL_PROCESSORS = 2**PROCESSORS - 1
_FIRST_OF_EACH_QUADRANT = 0x0001_0001_0001_0001


@dataclass(frozen=True)
class _Request:
    layer: PlannedLayer
    words: int  # on each of its processors
    contents: Hashable  # equal for layers that store the same words
    within_bank: bool


class WeightPacker:
    def __init__(self, demands: Demands, memory: Memory) -> None:
        self._size = memory.weight_words
        self._extra_words = memory.first_weight_words - memory.weight_words
        self._requests = [
            _Request(
                layer,
                words=demands.weight_words(layer),
                contents=(layer.weights_key, demands.kernel(layer).size),
                within_bank=layer.is_depthwise,
            )
            for layer in demands.layers
            if layer.op
        ]

    def lower_bound(self) -> int:
        """The words that the fullest processor needs at least, even if the weights are spread perfectly evenly."""
        words_by_contents = {}
        for request in self._requests:
            channels = request.layer.input.channels
            instances = math.ceil(channels / passes_for(channels) / LANES)
            words_by_contents[request.contents] = request.words * instances
        return math.ceil(sum(words_by_contents.values()) / INSTANCES)

    def overflows(self, masks: Masks) -> Overflows:
        """In words."""
        overflows: Overflows = {}
        taken: list[tuple[int, int, int]] = []  # the start, stop and mask of all weights so far
        filled_from_the_top = 0  # a mask
        for request, mask in self._in_generator_order(masks):
            words = request.words
            if self._extra_words and not mask & ~_FIRST_OF_EACH_QUADRANT:
                ordinary_words = round_up(words, _ALIGNMENT) - self._extra_words
                if ordinary_words > 0:
                    taken.append((self._size - ordinary_words, self._size, mask))
                # The generator may put a second such layer on top of the first, so that counts as an overflow too.
                if ordinary_words > self._size or filled_from_the_top & mask:
                    overflows[request.layer] = max(ordinary_words - self._size, words)
                filled_from_the_top |= mask
                continue
            barred = [(start - words, stop) for start, stop, other_mask in taken if other_mask & mask]
            if request.within_bank:
                bank_ends = range(_BANK_WORDS, self._size + 1, _BANK_WORDS)
                barred += [(end - words - 1, end - 1) for end in bank_ends]
            start = lowest_free(barred, _ALIGNMENT)
            stop = start + words
            taken.append((start, stop, mask))
            if stop > self._size:
                overflows[request.layer] = stop - self._size
        return overflows

    def _in_generator_order(self, masks: Masks) -> list[tuple[_Request, int]]:
        """Each request with its processors, without those that share an earlier one's words."""
        seen = set()
        on_all_processors: list[tuple[_Request, int]] = []
        others: list[tuple[_Request, int]] = []
        for request in self._requests:
            mask = input_mask(request.layer, masks)
            if (request.contents, mask) in seen:
                continue
            seen.add((request.contents, mask))
            if mask == _ALL_PROCESSORS:
                on_all_processors.append((request, mask))
            else:
                others.append((request, mask))
        return on_all_processors + others
