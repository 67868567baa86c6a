"""The rule that every read finds the right value, and that the outputs last to the end.

One inference is played through on a `TrackedMemory`, which holds an id for each value in place of the value. The input
is loaded. Each layer in turn reads its operands, which must be the ids that the graph gives it, and then writes its
result. At the end, the outputs and the rolling buffer must still be whole.

Streaming layers read rings, which the rules in `streaming` cover. Only the last one's result is followed here.
"""

from collections.abc import Iterator

import numpy as np

from bittrue.graph.graph import input_name
from bittrue.targets.max7800x.description import BUFFER, INPUT
from bittrue.targets.max7800x.placement import overlap
from bittrue.targets.max7800x.placement.fault import Fault
from bittrue.targets.max7800x.placement.layout import WORD_BYTES, Indices, Layout
from bittrue.targets.max7800x.placement.masks import spanned_instances
from bittrue.targets.max7800x.placement.rings import rings_of
from bittrue.targets.max7800x.placement.steps import Network, Step
from bittrue.targets.max7800x.placement.tracked_memory import TrackedMemory, ValueIds, source_name


def faults(network: Network) -> Iterator[Fault]:
    """In the order in which the chip would meet them. The network must pass `placing_rules` and `streaming`."""
    return _Inference(network).run()


class _Inference:
    def __init__(self, network: Network) -> None:
        self._network = network
        self._buffer = network.buffer_layout
        self._ids = ValueIds(network)
        self._memory = TrackedMemory(network, self._ids)

    def run(self) -> Iterator[Fault]:
        yield from self._load()
        for step in self._network.storing_steps:
            if not step.layer.streaming:
                yield from self._read(step)
                yield from overlap.faults(step, self._network)
            if not step.writes_buffer:
                yield from self._buffer_collisions(step, step.written_layout, "out_offset")
            self._write(step)
        yield from self._check_outputs()
        yield from self._check_buffer()

    def _load(self) -> Iterator[Fault]:
        """Fill in what memory holds before the first layer runs."""
        if self._buffer:
            old_frames = self._network.model.buffer_states[0]
            self._ids.create(old_frames, BUFFER)
            self._memory.store(self._buffer, self._ids.of(old_frames), BUFFER)
        for ring in rings_of(self._network):
            yield from self._buffer_collisions(ring.step, ring.layout, "in_offset")
        first = self._network.steps[0]
        if first.layer.streaming:
            return
        self._ids.create(input_name(0), INPUT)
        operands = np.split(self._ids.of(input_name(0)), first.operands)
        for operand, ids in enumerate(operands):
            layout = first.loaded_layout(operand)
            yield from self._buffer_collisions(first, layout, "in_offset")
            self._memory.load_input(layout, ids)

    def _read(self, step: Step) -> Iterator[Fault]:
        """Gives one fault at most."""
        layer = step.layer
        for source in layer.in_sequences:
            if not self._memory.has_stored(source):
                cause = f"it reads {source_name(self._network, source)}, which is streamed and so never stored whole."
                yield Fault(layer, "in_sequences", cause, "Read a later layer, or stream fewer.")
                return
        unread = [self._ids.of(tensor) for tensor in self._network.model.reads[step.index]]
        for operand in range(step.operands):
            layout = step.read_layout(operand)
            # The operands may lie in any order, except that a subtraction must find its first one first.
            is_minuend = operand == 0 and layer.eltwise == "sub"
            expected = unread.pop(0 if is_minuend else self._likeliest_operand(layout, unread))
            mismatch = self._memory.mismatch(layout, expected, layer.in_sequences)
            if mismatch:
                others = step.source_layers
                if mismatch.overwriter is not None and mismatch.overwriter >= 0:
                    others = (mismatch.overwriter, *others)
                yield Fault(layer, "in_offset", f"it reads {mismatch.text}", others=others, word=mismatch.word)
                return

    def _likeliest_operand(self, layout: Layout, operands: list[Indices]) -> int:
        """The position of the operand whose first value lies at the layout's start, or 0 if there is none."""
        found = self._memory.first_id(layout)
        for position, ids in enumerate(operands):
            if ids.flat[0] == found:
                return position
        return 0

    def _write(self, step: Step) -> None:
        tensor = step.layer.label
        if not self._is_plain_copy(step):
            self._ids.create(tensor, step.index)
        self._memory.destroy(step.written_layout, step.index)
        self._memory.store(step.output_layout, self._ids.of(tensor), step.index)

    def _is_plain_copy(self, step: Step) -> bool:
        """A copy keeps its source's ids, so that a later layer may read either of the two."""
        if not step.is_passthrough or step.pools or step.operands > 1 or step.layer.streaming:
            return False
        return all(self._memory.has_stored(source) for source in step.layer.in_sequences)

    def _buffer_collisions(self, step: Step, layout: Layout, key: str) -> Iterator[Fault]:
        """`key` is the offset that places the layout."""
        if self._buffer is None:
            return
        if set(spanned_instances(layout.mask)).isdisjoint(spanned_instances(self._buffer.mask)):
            return
        shared_words = np.intersect1d(layout.words(), self._buffer.words())
        if shared_words.size:
            word = int(shared_words[0])
            what = "its output" if key == "out_offset" else "its input"
            cause = (
                f"{what} lies on the rolling buffer at {WORD_BYTES * word:#x}, which must last to the next inference."
            )
            yield Fault(step.layer, key, cause, word=word)

    def _check_outputs(self) -> Iterator[Fault]:
        for step in self._network.outputs:
            mismatch = self._memory.mismatch(step.output_layout, self._ids.of(step.layer.label), [step.index])
            if mismatch:
                cause = f"at the end, its output holds {mismatch.text}"
                others = () if mismatch.overwriter is None else (mismatch.overwriter,)
                yield Fault(step.layer, "out_offset", cause, others=others, word=mismatch.word, after_last_layer=True)

    def _check_buffer(self) -> Iterator[Fault]:
        if self._buffer is None:
            return
        new_frames = self._ids.of(self._network.model.buffer_states[-1])
        mismatch = self._memory.mismatch(self._buffer, new_frames, sources=[])
        if mismatch:
            writers = [step for step in self._network.steps if step.writes_buffer]
            cause = f"at the end, the buffer holds {mismatch.text}"
            others = tuple(step.index for step in writers)
            yield Fault(
                writers[-1].layer, "out_offset", cause, others=others, word=mismatch.word, after_last_layer=True
            )
