"""A model of data memory that tracks which value each byte holds.

Every value that the network computes gets an *id*: a number that no other value has. A tensor of ids has the shape of
the tensor that it stands for. Copying, slicing, reshaping and concatenating move ids about, and make no new ones.

The memory stores ids in place of values. So a read is right if it finds exactly the expected ids, whatever the input
is, and a wrong id tells which value was read instead.
"""

import bisect
import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from bittrue.files.values import Shape
from bittrue.graph import ops
from bittrue.graph.graph import input_name
from bittrue.targets.max7800x.description import BUFFER, INPUT
from bittrue.targets.max7800x.placement.layout import WORD_BYTES, Indices, Layout
from bittrue.targets.max7800x.placement.masks import INSTANCES, LANES, first_processor, spanned_instances
from bittrue.targets.max7800x.placement.steps import Network, as_image

_JUNK = -1  # in place of an id
_NO_WRITER = -3  # in place of a layer's index, beside INPUT and BUFFER


def source_name(network: Network, source: int) -> str:
    """A *source* is the index of a layer, or INPUT, or BUFFER."""
    if source == INPUT:
        return "the input"
    if source == BUFFER:
        return "the buffer"
    return f"layer {network.steps[source].layer.label}"


@dataclass(frozen=True)
class _IdRange:
    """The consecutive ids of one computed tensor."""

    first_id: int
    source: int
    shape: Shape


class ValueIds:
    """The ids of the graph's tensors."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._graph = network.model.graph
        self._by_tensor: dict[str, Indices] = {}
        self._ranges: list[_IdRange] = []
        self._next_id = 0

    def create(self, tensor: str, source: int) -> None:
        """Give new ids to a tensor whose values are computed or loaded."""
        shape = self._graph.values[tensor].shape
        first_id = self._next_id
        self._next_id += math.prod(shape)
        self._ranges.append(_IdRange(first_id, source, as_image(shape)))
        self._by_tensor[tensor] = np.arange(first_id, self._next_id).reshape(shape)

    def of(self, tensor: str) -> Indices:
        """A tensor that was given no ids of its own only rearranges others, and so has theirs."""
        if tensor not in self._by_tensor:
            self._by_tensor[tensor] = self._rearranged(tensor)
        return self._by_tensor[tensor]

    def _rearranged(self, tensor: str) -> Indices:
        node = self._graph.by_name[tensor]
        operands = [self.of(name) for name in node.inputs]
        if isinstance(node.op, ops.Take):
            return operands[0].take(node.op.indices, node.op.axis)
        if isinstance(node.op, ops.Concat):
            return np.concatenate(operands, node.op.axis)
        return operands[0].reshape(node.value.shape)

    def in_words(self, value_id: int) -> str:
        position = bisect.bisect(self._ranges, value_id, key=lambda id_range: id_range.first_id) - 1
        id_range = self._ranges[position]
        channel, row, column = np.unravel_index(value_id - id_range.first_id, id_range.shape)
        return f"{source_name(self._network, id_range.source)}'s channel {channel} at ({row}, {column})"


@dataclass(frozen=True)
class Mismatch:
    """The first wrong value that a read finds."""

    text: str  # what is there in place of what, to follow "it reads" or "it holds"
    word: int
    overwriter: int | None = None  # the layer that wrote over the expected value, if one did


@dataclass(frozen=True)
class _Overwrite:
    writer: int
    word: int


class TrackedMemory:
    def __init__(self, network: Network, ids: ValueIds) -> None:
        self._network = network
        self._ids = ids
        words = network.capacity.tensor_words
        self._contents = np.full((INSTANCES, words, LANES), _JUNK, np.int32)
        self._last_writers = np.full((INSTANCES, words), _NO_WRITER, np.int16)
        # Where each source was stored. Only an input of several operands has more than one layout.
        self._layouts: dict[int, list[Layout]] = {}

    def has_stored(self, source: int) -> bool:
        return source in self._layouts

    def store(self, layout: Layout, ids: Indices, source: int) -> None:
        self._contents[layout.cells()] = ids.reshape(layout.channels, -1)
        self._layouts.setdefault(source, []).append(layout)

    def load_input(self, layout: Layout, ids: Indices) -> None:
        cells = layout.cells()
        self._last_writers[cells.instance, cells.word] = INPUT
        self.store(layout, ids, INPUT)

    def destroy(self, layout: Layout, writer: int) -> None:
        """A layer's write destroys whole words, in every instance from its mask's first to its last."""
        spanned = spanned_instances(layout.mask)
        instances = slice(spanned.start, spanned.stop)
        words = layout.words().ravel()
        self._contents[instances, words] = _JUNK
        self._last_writers[instances, words] = writer

    def first_id(self, layout: Layout) -> int:
        """What lies where the layout has its first value."""
        instance, lane = divmod(first_processor(layout.mask), LANES)
        return int(self._contents[instance, layout.start, lane])

    def mismatch(self, layout: Layout, expected: Indices, sources: Iterable[int]) -> Mismatch | None:
        """Read a tensor, and compare it with the ids that `sources` are expected to have put there."""
        is_wrong = self._contents[layout.cells()] != expected.reshape(layout.channels, -1)
        if not is_wrong.any():
            return None
        position = int(is_wrong.argmax())
        expected_id = int(expected.flat[position])
        instance, word, lane = layout.cell_of(position)
        text = (
            f"{self._content_in_words(instance, word, lane)} in place of {self._ids.in_words(expected_id)}, "
            f"at {WORD_BYTES * word:#x} of processor {LANES * instance + lane}"
        )
        overwrite = self._overwrite_of(expected_id, sources)
        if overwrite is None:
            return Mismatch(f"{text}. {int(is_wrong.sum()):,} of {is_wrong.size:,} values are wrong.", word)
        writer = source_name(self._network, overwrite.writer)
        if overwrite.writer >= 0:
            line = self._network.steps[overwrite.writer].layer.line_of("out_offset")
            writer += f" (line {line})"
        return Mismatch(f"{text}. That value was overwritten by {writer}.", overwrite.word, overwrite.writer)

    def _content_in_words(self, instance: int, word: int, lane: int) -> str:
        value_id = int(self._contents[instance, word, lane])
        if value_id != _JUNK:
            return self._ids.in_words(value_id)
        writer = int(self._last_writers[instance, word])
        if writer == _NO_WRITER:
            return "memory that nothing has written"
        return f"junk from {source_name(self._network, writer)}"

    def _overwrite_of(self, value_id: int, sources: Iterable[int]) -> _Overwrite | None:
        """None if the value is still where its source stored it. Then the reader looks in the wrong place."""
        for source in sources:
            if source == BUFFER or not self.has_stored(source):
                continue
            tensor = input_name(0) if source == INPUT else self._network.steps[source].layer.label
            positions = np.flatnonzero(self._ids.of(tensor) == value_id)
            if positions.size == 0:
                continue
            layouts = self._layouts[source]
            operand, position = divmod(int(positions[0]), layouts[0].channels * layouts[0].pixels)
            instance, word, lane = layouts[operand].cell_of(position)
            if self._contents[instance, word, lane] != value_id:
                return _Overwrite(int(self._last_writers[instance, word]), word)
        return None
