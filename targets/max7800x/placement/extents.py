"""The stretch of data memory that each tensor takes, and for how long."""

from collections.abc import Iterator
from dataclasses import dataclass

from bittrue.targets.max7800x.description import INPUT
from bittrue.targets.max7800x.placement import streaming
from bittrue.targets.max7800x.placement.data_memory import buffer_layout
from bittrue.targets.max7800x.placement.steps import Network


@dataclass(frozen=True)
class Extent:
    name: str
    mask: int
    start: int  # in words
    stop: int
    layers: range  # from the one that writes it to the last that needs it


def extents(network: Network) -> Iterator[Extent]:
    steps, chain = network.steps, len(network.streaming)

    def life(index: int) -> range:
        readers = [step.layer.index for step in steps if index in step.layer.in_sequences]
        last = len(steps) - 1 if index >= 0 and steps[index].layer.output else max(readers, default=index)
        return range(max(index, 0), last + 1)

    if buffer := buffer_layout(network):
        yield Extent("buffer", buffer.mask, buffer.start, buffer.stop, range(len(steps)))
    for ring in streaming.rings(network):
        yield Extent(
            f"ring of {ring.step.layer.label}", ring.step.mask, ring.start, ring.start + ring.words, range(chain)
        )
    if not chain:
        first = steps[0]
        yield Extent("input", first.mask, first.loaded().start, first.loaded(first.operands - 1).stop, life(INPUT))
    for step in steps[max(chain - 1, 0) :]:
        yield Extent(step.layer.label, step.out_mask, step.written.start, step.written.stop, life(step.layer.index))
