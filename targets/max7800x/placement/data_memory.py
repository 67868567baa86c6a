"""Following every value through data memory. Each has a number, and each byte holds the number of its value."""

import bisect
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bittrue.graph import ops
from bittrue.graph.graph import input_name
from bittrue.targets.max7800x.description import BUFFER, INPUT
from bittrue.targets.max7800x.placement import streaming
from bittrue.targets.max7800x.placement.layout import INSTANCES, LANES, Indices, Layout, members, passes, spanned
from bittrue.targets.max7800x.placement.steps import Fault, Network, Step, image

_JUNK, _NOBODY = -1, -3


@dataclass(frozen=True)
class _Origin:
    first: int  # the number of its first value
    layer: int
    shape: tuple[int, ...]


def buffer_layout(network: Network) -> Layout | None:
    x = network.description.buffer
    return Layout(x.processors, x.offset // 4, x.channels, x.frames, passes(x.channels), 1) if x else None


def _last_need(step: Step) -> Indices:
    """For each pixel of the input, the last pixel of the output, in the order of writing, that needs it."""
    ends = []
    for size, stride, pad, most in zip(step.grid, step.pool.stride, step.padding, step.out_grid):
        ends.append(np.minimum(np.arange(size) // stride * (1 + step.is_transposed) + pad, most - 1))
    return (ends[0][:, None] * step.out_grid[1] + ends[1]).ravel()[: math.prod(step.shape[1:])]


class _Memory:
    def __init__(self, network: Network) -> None:
        self._network, self._graph, size = network, network.model.graph, network.capacity.tensor_words
        self._bytes = np.full((INSTANCES, size, LANES), _JUNK, np.int32)
        self._writers = np.full((INSTANCES, size), _NOBODY, np.int16)
        self._numbers: dict[str, Indices] = {}
        self._origins: list[_Origin] = []
        self._homes: dict[int, list[Layout]] = {}  # where each layer has put its result

    def _number(self, tensor: str, layer: int) -> None:
        shape, last = self._graph.values[tensor].shape, self._origins[-1:]
        first = sum(x.first + math.prod(x.shape) for x in last)
        self._origins.append(_Origin(first, layer, image(shape)))
        self._numbers[tensor] = np.arange(first, first + math.prod(shape)).reshape(shape)

    def _numbered(self, tensor: str) -> Indices:
        """Glue and plain passthrough layers keep the numbers."""
        if tensor in self._numbers:
            return self._numbers[tensor]
        node = self._graph.by_name[tensor]
        parts = [self._numbered(x) for x in node.inputs]
        if isinstance(node.op, ops.Take):
            return parts[0].take(node.op.indices, node.op.axis)
        return (
            np.concatenate(parts, node.op.axis)
            if isinstance(node.op, ops.Concat)
            else parts[0].reshape(node.value.shape)
        )

    def _name(self, layer: int) -> str:
        names = {INPUT: "the input", BUFFER: "the buffer"}
        return names.get(layer) or f"layer {self._network.steps[layer].layer.label}"

    def _origin(self, number: int) -> _Origin:
        return self._origins[bisect.bisect(self._origins, number, key=lambda origin: origin.first) - 1]

    def _value(self, number: int) -> str:
        origin = self._origin(number)
        at = np.unravel_index(number - origin.first, origin.shape)
        return f"{self._name(origin.layer)}'s channel {at[0]} at ({at[1]}, {at[2]})"

    def _destroy(self, layout: Layout, layer: int) -> None:
        instances, words = spanned(layout.mask), layout.words().ravel()
        rows = slice(instances.start, instances.stop)
        self._bytes[rows, words], self._writers[rows, words] = _JUNK, layer

    def _put(self, layout: Layout, numbers: Indices, layer: int) -> None:
        self._bytes[layout.cells()] = numbers.reshape(layout.channels, -1)
        self._homes.setdefault(layer, []).append(layout)

    def _overwriter(self, number: int, tensor_layers: list[int]) -> tuple[int, int] | None:
        """The layer that wrote over a value, and the word, if it is gone from where a source had put it."""
        for layer in tensor_layers:
            tensor = input_name(0) if layer == INPUT else self._network.steps[layer].layer.label
            at = np.flatnonzero(self._numbers[tensor] == number)[:1]
            for which, index in (
                divmod(int(x), self._homes[layer][0].channels * self._homes[layer][0].pixels) for x in at
            ):
                home = self._homes[layer][which]
                instance, word, lane = (
                    int(np.broadcast_to(x, (home.channels, home.pixels)).flat[index]) for x in home.cells()
                )
                if self._bytes[instance, word, lane] != number:
                    return int(self._writers[instance, word]), word
        return None

    def _mismatch(self, layout: Layout, wanted: Indices, sources: list[int]) -> tuple[str, int | None, int] | None:
        """In words, with the layer that overwrote the value if one did, and the word."""
        wanted, cells = wanted.reshape(layout.channels, -1), layout.cells()
        if not (wrong := self._bytes[cells] != wanted).any():
            return None
        at = np.unravel_index(wrong.argmax(), wrong.shape)
        instance, word, lane = (int(np.broadcast_to(x, wrong.shape)[at]) for x in cells)
        found, writer = int(self._bytes[instance, word, lane]), int(self._writers[instance, word])
        what = (
            self._value(found)
            if found != _JUNK
            else "memory that nothing has written"
            if writer == _NOBODY
            else f"junk from {self._name(writer)}"
        )
        where = f"{4 * word:#x} of processor {LANES * instance + lane}"
        text = f"{what} in place of {self._value(int(wanted[at]))}, at {where}"
        lost = self._overwriter(int(wanted[at]), [x for x in sources if x != BUFFER and x in self._homes])
        if lost is None:
            return f"{text}. {int(wrong.sum()):,} of {wrong.size:,} values are wrong.", None, word
        line = f" (line {self._network.steps[lost[0]].layer.line_of('out_offset')})" if lost[0] >= 0 else ""
        return f"{text}. That value was overwritten by {self._name(lost[0])}{line}.", *lost

    def _reading(self, step: Step) -> Iterator[Fault]:
        layer = step.layer
        if absent := [x for x in layer.in_sequences if x not in self._homes]:
            cause = f"it reads {self._name(absent[0])}, which is streamed and so never stored whole."
            yield Fault(layer, "in_sequences", cause, "Read a later layer, or stream fewer.")
            return
        wanted = [self._numbered(tensor) for tensor in self._network.model.reads[layer.index]]
        for operand in range(step.operands):
            layout = step.read(operand)
            first = self._bytes[members(layout.mask)[0] // LANES, layout.start, members(layout.mask)[0] % LANES]
            free = range(len(wanted)) if operand or layer.eltwise != "sub" else range(1)
            chosen = next((index for index in free if wanted[index].flat[0] == first), 0)
            if found := self._mismatch(layout, wanted.pop(chosen), [*layer.in_sequences]):
                text, culprit, word = found
                others = tuple(x for x in (culprit, *layer.in_sequences) if x is not None and x >= 0)
                yield Fault(layer, "in_offset", f"it reads {text}", others=others, word=word)
                return

    def _overlap(self, step: Step) -> Iterator[Fault]:
        written = step.written
        if not {x // LANES for x in members(step.mask)} & {*spanned(step.out_mask)}:
            return
        needed, ends = np.full(self._network.capacity.tensor_words, -1), _last_need(step)
        for operand in range(step.operands):
            np.maximum.at(needed, step.read(operand).words(), ends[:, None])
        words = written.words()
        if (early := needed[words] >= np.arange(written.pixels)[:, None]).any():
            pixel, which = np.unravel_index(early.argmax(), early.shape)
            word, stop = int(words[pixel, which]), step.read(step.operands - 1).stop
            cause = (
                f"it writes over its own input, which lies from {step.in_offset:#x} to {4 * stop:#x}: output "
                f"pixel {pixel} goes to {4 * word:#x}, which pixel {needed[word]} still has to read."
            )
            yield Fault(step.layer, "out_offset", cause, word=word)

    def _trespass(self, step: Step, layout: Layout, key: str) -> Iterator[Fault]:
        buffer = buffer_layout(self._network)
        if buffer and {*spanned(layout.mask)} & {*spanned(buffer.mask)}:
            for word in np.intersect1d(layout.words(), buffer.words())[:1].tolist():
                what = "its output" if key == "out_offset" else "its input"
                cause = f"{what} lies on the rolling buffer at {4 * word:#x}, which must last to the next inference."
                yield Fault(step.layer, key, cause, word=word)

    def _start(self) -> Iterator[Fault]:
        network, first = self._network, self._network.steps[0]
        if buffer := buffer_layout(network):
            self._number(network.model.buffer_states[0], BUFFER)
            self._put(buffer, self._numbers[network.model.buffer_states[0]], BUFFER)
        for ring in streaming.rings(network):
            yield from self._trespass(ring.step, Layout(ring.step.mask, ring.start, 1, ring.words, 1, 1), "in_offset")
        if not first.layer.streaming:
            self._number(input_name(0), INPUT)
            for operand, numbers in enumerate(np.split(self._numbers[input_name(0)], first.operands)):
                yield from self._trespass(first, first.loaded(operand), "in_offset")
                self._writers[first.loaded(operand).cells()[:2]] = INPUT
                self._put(first.loaded(operand), numbers, INPUT)

    def _end(self) -> Iterator[Fault]:
        network = self._network
        for step in network.outputs:
            if found := self._mismatch(step.output, self._numbers[step.layer.label], [step.layer.index]):
                others = () if found[1] is None else (found[1],)
                yield Fault(
                    step.layer, "out_offset", f"at the end, its output holds {found[0]}", others=others, word=found[2]
                )
        if buffer := buffer_layout(network):
            rolling = [x.layer for x in network.steps if x.layer.buffer_shift or x.layer.buffer_insert]
            if found := self._mismatch(buffer, self._numbered(network.model.buffer_states[-1]), []):
                cause = f"at the end, the buffer holds {found[0]}"
                yield Fault(rolling[-1], "out_offset", cause, others=tuple(x.index for x in rolling), word=found[2])

    def faults(self) -> Iterator[Fault]:
        yield from self._start()
        for step in self._network.steps[max(len(self._network.streaming) - 1, 0) :]:
            layer = step.layer
            if not layer.streaming:
                yield from self._reading(step)
                yield from self._overlap(step)
            if not (layer.buffer_shift or layer.buffer_insert):
                yield from self._trespass(step, step.written, "out_offset")
            if (
                step.op
                or step.pools
                or step.operands > 1
                or layer.streaming
                or not {*layer.in_sequences} <= {*self._homes}
            ):
                self._number(layer.label, layer.index)
            self._numbers[layer.label] = self._numbered(layer.label)
            self._destroy(step.written, layer.index)
            self._put(step.output, self._numbers[layer.label], layer.index)
        yield from self._end()


def faults(network: Network) -> Iterator[Fault]:
    """In the order of running. The masks must have the right counts, and every word must lie within memory."""
    return _Memory(network).faults()


def needs_overlap_option(network: Network) -> bool:
    """Whether the generator's own test objects: it guards the input, the outputs and the layer before, even if dead."""
    size, first = network.capacity.tensor_words, network.steps[0]
    guarded, outputs = np.zeros((INSTANCES, size), bool), np.zeros((INSTANCES, size), bool)
    for operand in range(0 if first.layer.streaming else first.operands):
        instance, word, _ = first.loaded(operand).cells()
        later = np.arange(first.shape[0])[:, None] >= first.mask.bit_count()  # which it notes without in_offset
        guarded[instance, word - later * (first.in_offset // 4)] = True
    for step in network.steps[len(network.streaming) :]:
        instance, word, _ = step.output.cells()
        if step.is_wide:  # it packs the values of an instance from the first word on
            word = word - (word[:, :1] - step.output.start) % LANES
            word = np.concatenate([word + lane for lane in range(min(LANES, step.result[0]))], 1)
        if guarded[instance, word].any():
            return True
        guarded = outputs.copy()
        guarded[instance, word] = True
        outputs = guarded if step.layer.output else outputs
    return False
