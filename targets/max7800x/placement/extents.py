"""The stretch of data memory that each tensor takes, and for how long. The memory map of `inspect` draws these."""

from collections.abc import Iterator
from dataclasses import dataclass

from bittrue.targets.max7800x.description import INPUT
from bittrue.targets.max7800x.placement.rings import rings_of
from bittrue.targets.max7800x.placement.steps import Network


@dataclass(frozen=True)
class Extent:
    name: str
    mask: int
    start: int  # in words
    stop: int
    layers: range  # from the one that writes it to the last that needs it


def extents(network: Network) -> Iterator[Extent]:
    buffer = network.buffer_layout
    if buffer:
        yield Extent("buffer", buffer.mask, buffer.start, buffer.stop, range(len(network.steps)))
    rings = rings_of(network)
    for ring in rings:
        yield Extent(f"ring of {ring.step.layer.label}", ring.step.input_mask, ring.start, ring.stop, range(len(rings)))
    if not rings:
        first = network.steps[0]
        start = first.loaded_layout().start
        yield Extent("input", first.input_mask, start, first.loaded_stop, _lifetime(network, INPUT))
    for step in network.storing_steps:
        written = step.written_layout
        yield Extent(step.layer.label, written.mask, written.start, written.stop, _lifetime(network, step.index))


def _lifetime(network: Network, source: int) -> range:
    """The layers during which a layer's result, or the INPUT, has to stay in memory."""
    steps = network.steps
    if source != INPUT and steps[source].layer.output:
        return range(source, len(steps))
    readers = [step.index for step in steps if source in step.layer.in_sequences]
    last = max(readers, default=source)
    return range(max(source, 0), last + 1)
