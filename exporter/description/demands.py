"""What each tensor and layer asks of the memories, once it is known how the input comes in."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bittrue.exporter.description.arranging import Arrangement
from bittrue.exporter.description.entries import Entry, is_1d, passes, width
from bittrue.files.values import Shape
from bittrue.graph import ops


@dataclass(frozen=True)
class Block:
    """A stretch of data memory, for the tensors of one group."""

    members: tuple[Entry, ...]
    words: int
    first: int  # the layers from its first write to its last read
    last: int
    multiple: int = 1  # of words, at which it must start


@dataclass(frozen=True)
class Demands:
    arrangement: Arrangement
    streamed: int = 0  # so many layers
    chw: bool = False

    @property
    def entries(self) -> list[Entry]:
        return self.arrangement.entries

    @cached_property
    def index(self) -> dict[Entry, int]:
        return {entry: index for index, entry in enumerate([self.arrangement.source, *self.entries], -1)}

    def pattern(self, entry: Entry) -> int:
        """Its processors, before they are moved up."""
        channels = range(entry.shape[0])
        if entry.is_input and self.streamed:
            return sum(1 << 16 * (channel // 4) + channel % 4 for channel in channels)
        return (
            sum(1 << 4 * channel for channel in channels)
            if entry.is_input and self.chw
            else 2 ** width(len(channels)) - 1
        )

    def window(self, entry: Entry) -> tuple[Shape, Shape]:
        """The kernel and the padding that the chip runs."""
        op = entry.op
        if isinstance(op, ops.ConvTranspose):
            return (3, 3), (2 - op.padding[0],) * 2
        if not isinstance(op, ops.Conv):
            return (1, 1), (0, 0)
        if entry.fold or (op.kernel == (1, 1) and self.streamed and self.index[entry] <= self.streamed):
            return (3, 3), (1, 1)
        pad = op.padding[0][0]
        return (((op.kernel[0] - 1) * op.dilation[0] + 1, 1), (pad, 0)) if is_1d(op) else (op.kernel, (pad, pad))

    def weight_words(self, entry: Entry) -> int:
        assert entry.op
        taps, bits, (channels, *sizes) = math.prod(self.window(entry)[0]), entry.op.weight_bits, entry.reading.shape
        depth, packed = passes(channels) * (math.prod(sizes) if entry.flattens else 1), 8 // bits
        rounds, across = passes(entry.shape[0]), width(entry.shape[0])
        if entry.is_depthwise:
            rounds = across = 1
        kernels = depth * (entry.shape[0] if entry.flattens else rounds * across)
        filled = depth * taps * rounds * math.ceil(across / packed)
        if entry.flattens:
            filled = depth * math.ceil(entry.shape[0] / packed) + rounds * across - entry.shape[0]
        return math.ceil(max(taps * (kernels * bits + kernels % packed * (packed - 1)) / 72, filled / 9))

    def step(self, entry: Entry) -> int:
        """The words from one of its pixels to the next."""
        return passes(entry.shape[0]) * (self.arrangement.seats[entry].gap + 1) * (4 if entry.is_wide else 1)

    def start(self, entry: Entry) -> int:
        """Of its first value, within its block."""
        skips = entry.op is not None and entry.fold and entry.op.weight.shape[2] == 3
        return self.arrangement.seats[entry].word + entry.fold * self.step(entry) * bool(skips)

    def _ring(self, reader: Entry) -> int:
        """No less than the ring that the generator gives a streaming layer, and a word to spare."""
        pool, (channels, _, columns) = reader.reading.pool, reader.reading.shape
        stride = max(pool.stride) if pool else 1
        reach, depth = max(stride, max(pool.window) * max(pool.dilation) if pool else 1), passes(channels)
        rows = max(reach * max(reach, 2), max(self.window(reader)[1][1], stride) + reach * depth)
        return rows * (columns + 4) + depth * (8 + reach * (3 + 2 * stride))

    def _words(self, entry: Entry) -> int:
        index, pixels = self.index[entry], math.prod(entry.shape[1:])
        if entry.fold:
            pixels = math.ceil(entry.reading.shape[1] / entry.fold) * entry.fold
        words = math.ceil(pixels / 4) if entry.is_input and self.chw else pixels * self.step(entry)
        words += self.start(entry) - (self.arrangement.seats[entry].word if self.arrangement.seats[entry].gap else 0)
        if index >= self.streamed:
            return words
        own = self._ring(entry) if index >= 0 else 0  # which the generator wants between its two offsets
        return (
            max(own, self._ring(self.entries[index + 1]) if index + 1 < self.streamed else words + 1)
            if self.streamed
            else words
        )

    @cached_property
    def blocks(self) -> list[Block]:
        reads = {source: index for index, entry in enumerate(self.entries) for source in entry.reading.sources}
        found = []
        for group in dict.fromkeys(seat.group for seat in self.arrangement.seats.values()):
            first = min(self.index[x] for x in group)
            last = max(len(self.entries) if x.is_output else reads.get(x, self.index[x]) for x in group)
            if first < self.streamed and self.streamed:
                first, last = -1, max(last, self.streamed - 1)
            multiple = passes(group[0].shape[0]) if group[0].is_input else 1
            found.append(Block(group, max(map(self._words, group)), first, last, multiple))
        return found

    def lead(self, entry: Entry) -> int | None:
        """How far a layer's block must start ahead of the one that it reads, to write over it as it goes."""
        reading, source = entry.reading, entry.reading.sources[0]
        if (
            entry.fold
            or isinstance(entry.op, ops.Linear)
            or self.index[entry] < self.streamed
            or (source.is_input and self.chw)
        ):
            return None
        stride, spread = reading.pool.stride[0] if reading.pool else 1, 1 + isinstance(entry.op, ops.ConvTranspose)
        rows, columns = (
            np.maximum(np.arange(size) - pad, 0) // spread * stride
            for size, pad in zip(entry.shape[1:], self.window(entry)[1])
        )
        needed = np.minimum.accumulate((rows[:, None] * reading.shape[2] + columns).ravel()[::-1])[::-1]
        written = self.start(entry) + (np.arange(len(needed)) + 1) * self.step(entry)
        return int((written - needed * self.step(source)).max())


def may_stream(arrangement: Arrangement, count: int, is_newer: bool) -> bool:
    chain = arrangement.entries[:count]
    for before, entry in zip([arrangement.source, *chain], chain):
        readers = [x for x in arrangement.entries if before in x.reading.sources]
        is_conv = isinstance(entry.op, ops.Conv) and not entry.fold and not entry.reading.is_reshaped
        if not is_conv or readers != [entry] or entry.reading.sources != (before,) or before.is_output:
            return False
    ends_padded = is_newer or all(Demands(arrangement, count).window(chain[-1])[1])
    return len(chain) == count and ends_padded and arrangement.source.shape[0] <= 16


def may_load_chw(arrangement: Arrangement) -> bool:
    readers = [x for x in arrangement.entries if arrangement.source in x.reading.sources]
    is_conv = isinstance(readers[0].op, ops.Convolution) and not (readers[0].is_depthwise or readers[0].fold)
    return len(readers) == 1 and is_conv and arrangement.source.shape[0] <= 16
