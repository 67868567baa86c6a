"""What each layer and tensor asks of the memories, once it is known how the input is loaded.

There are three ways to load it:

- HWC, the usual one: four channels to a word.
- CHW: each channel has an instance of its own, with four pixels to a word. This holds a larger image.
- Streaming: the first layers run together, and each reads a *ring* of a few rows in place of a whole tensor.

The data memory that one group of tensors takes (see `grouping`) is a `DataBlock`. All lengths are in words.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bittrue.exporter.description.chip import (
    INSTANCES,
    LANES,
    PROCESSORS_PER_QUADRANT,
    QUADRANTS,
    WORD_BYTES,
    passes_for,
    processor_count,
)
from bittrue.exporter.description.grouping import Group, GroupedNetwork
from bittrue.exporter.description.planned_layers import PlannedLayer, dilated_taps, is_conv1d
from bittrue.files.values import Shape
from bittrue.graph import ops

_INPUT_INDEX = -1  # the network's input counts as the layer before the first
_WEIGHT_WORD_BYTES = 9
_MOST_STREAMED_CHANNELS = QUADRANTS * LANES  # each quadrant has a FIFO, which feeds one instance
_MOST_PADDING = 2


class Kernel(NamedTuple):
    """A convolution as the hardware runs it. Both are (rows, columns)."""

    size: Shape
    padding: Shape


@dataclass(frozen=True)
class DataBlock:
    members: Group
    words: int
    first_layer: int  # the index of the first that writes it
    last_layer: int  # the index of the last that needs it
    alignment: int  # it must start at a multiple of this


@dataclass(frozen=True)
class Demands:
    network: GroupedNetwork
    streaming_layers: int = 0  # so many of the first layers stream
    chw: bool = False

    @property
    def layers(self) -> list[PlannedLayer]:
        return self.network.layers

    @cached_property
    def index(self) -> dict[PlannedLayer, int]:
        tensors = [self.network.network_input, *self.layers]
        return {tensor: index for index, tensor in enumerate(tensors, start=_INPUT_INDEX)}

    def _is_chw(self, tensor: PlannedLayer) -> bool:
        return self.chw and tensor.is_network_input

    def _is_streamed(self, tensor: PlannedLayer) -> bool:
        """Whether it is written while the streaming layers run: it is their input, or the result of one."""
        return self.streaming_layers > 0 and self.index[tensor] < self.streaming_layers

    # Processors and weights

    def lowest_mask(self, tensor: PlannedLayer) -> int:
        """The tensor's processors, if they start at processor 0."""
        channels = range(tensor.channels)
        if tensor.is_network_input and self.streaming_layers:
            fifos_and_lanes = [divmod(channel, LANES) for channel in channels]
            return sum(1 << (PROCESSORS_PER_QUADRANT * fifo + lane) for fifo, lane in fifos_and_lanes)
        if self._is_chw(tensor):
            return sum(1 << (LANES * channel) for channel in channels)
        return 2 ** processor_count(tensor.channels) - 1

    def kernel(self, layer: PlannedLayer) -> Kernel:
        op = layer.op
        if isinstance(op, ops.ConvTranspose):
            pad = 2 - op.padding[0]
            return Kernel((3, 3), padding=(pad, pad))
        if not isinstance(op, ops.Conv):
            return Kernel((1, 1), padding=(0, 0))
        # The generator widens a 1x1 kernel in a streaming layer, and in the layer after the last of those.
        is_widened = op.kernel == (1, 1) and self.streaming_layers > 0 and self.index[layer] <= self.streaming_layers
        if layer.is_folded or is_widened:
            return Kernel((3, 3), padding=(1, 1))
        pad = op.padding[0][0]
        if is_conv1d(op):
            return Kernel((dilated_taps(op), 1), padding=(pad, 0))
        return Kernel(op.kernel, padding=(pad, pad))

    def weight_words(self, layer: PlannedLayer) -> int:
        """The words of weight memory that the layer takes on each of its input processors.

        The generator reserves by one formula and writes by another. Both must fit.
        """
        assert layer.op
        bits = layer.op.weight_bits
        weights_per_byte = 8 // bits
        taps = math.prod(self.kernel(layer).size)
        inputs = passes_for(layer.input.channels)  # the input channels that one processor handles
        output_passes = 1 if layer.is_depthwise else passes_for(layer.channels)
        outputs_per_pass = 1 if layer.is_depthwise else processor_count(layer.channels)
        if layer.flattens:
            inputs *= math.prod(layer.input.shape[1:])
            kernels = inputs * layer.channels
            unused_outputs = output_passes * outputs_per_pass - layer.channels
            written_bytes = inputs * math.ceil(layer.channels / weights_per_byte) + unused_outputs
        else:
            kernels = inputs * output_passes * outputs_per_pass
            written_bytes = inputs * taps * output_passes * math.ceil(outputs_per_pass / weights_per_byte)
        padding_bits = (kernels % weights_per_byte) * (weights_per_byte - 1)
        reserved_bytes = math.ceil(taps * (kernels * bits + padding_bits) / 8)
        return math.ceil(max(reserved_bytes, written_bytes) / _WEIGHT_WORD_BYTES)

    # Data memory

    def pixel_stride(self, tensor: PlannedLayer) -> int:
        """The words from one of its pixels to the next."""
        words_per_pass = LANES if tensor.is_wide else 1
        return passes_for(tensor.channels) * words_per_pass * (self.network.positions[tensor].gap + 1)

    def start_in_block(self, tensor: PlannedLayer) -> int:
        """The word of its first value."""
        start = self.network.positions[tensor].word
        if tensor.writes_leading_junk:
            start += tensor.folded_row_length * self.pixel_stride(tensor)
        return start

    @cached_property
    def blocks(self) -> list[DataBlock]:
        last_use = dict(self.index)
        for index, layer in enumerate(self.layers):
            for source in layer.input.sources:
                last_use[source] = index
        for layer in self.layers:
            if layer.is_output:
                last_use[layer] = len(self.layers)
        groups = dict.fromkeys(position.group for position in self.network.positions.values())
        return [self._block(group, last_use) for group in groups]

    def _block(self, group: Group, last_use: dict[PlannedLayer, int]) -> DataBlock:
        first_layer = min(self.index[member] for member in group)
        last_layer = max(last_use[member] for member in group)
        if any(self._is_streamed(member) for member in group):  # it is in use while any streaming layer runs
            first_layer = _INPUT_INDEX
            last_layer = max(last_layer, self.streaming_layers - 1)
        words = max(self._needed_words(member) for member in group)
        # The generator loads an input of several passes only at a whole number of pixels.
        alignment = passes_for(group[0].channels) if group[0].is_network_input else 1
        return DataBlock(group, words, first_layer, last_layer, alignment)

    def _needed_words(self, tensor: PlannedLayer) -> int:
        """The length that a block must have for this member."""
        if not self._is_streamed(tensor):
            return self._stored_words(tensor)
        reader_index = self.index[tensor] + 1
        if reader_index < self.streaming_layers:
            words = self._ring_words(self.layers[reader_index])
        else:  # the last streaming layer's result is stored whole, a word apart from the rings
            words = self._stored_words(tensor) + 1
        if tensor.is_network_input:
            return words
        # The generator wants a streaming layer's two offsets to differ by more than the ring that it reads.
        return max(words, self._ring_words(tensor))

    def _stored_words(self, tensor: PlannedLayer) -> int:
        """From the block's start to the end of the whole tensor."""
        if tensor.is_folded:  # it writes as many whole rows as it reads
            row_length = tensor.folded_row_length
            pixels = math.ceil(tensor.input.shape[1] / row_length) * row_length
        else:
            pixels = math.prod(tensor.shape[1:])
        words = math.ceil(pixels / WORD_BYTES) if self._is_chw(tensor) else pixels * self.pixel_stride(tensor)
        stop = self.start_in_block(tensor) + words
        position = self.network.positions[tensor]
        if position.gap:  # interleaved tensors all end with the same pixel, wherever in it they start
            stop -= position.word
        return stop

    def _ring_words(self, reader: PlannedLayer) -> int:
        """An upper bound on the ring that the generator gives a streaming layer, on either chip, and a spare word."""
        pool = reader.input.pool
        stride = max(pool.stride) if pool else 1
        window = max(pool.window) * max(pool.dilation) if pool else 1
        reach = max(stride, window)  # the rows, or columns, of input that one pooled pixel uses up
        passes = passes_for(reader.input.channels)
        padding = self.kernel(reader).padding[1]

        rows_on_max78000 = reach * max(reach, 2)
        rows_on_max78002 = max(padding, stride) + reach * passes
        padded_width = reader.input.shape[2] + 2 * _MOST_PADDING
        partial_row = passes * (8 + reach * (3 + 2 * stride))  # covers the formulas' terms that count columns
        return max(rows_on_max78000, rows_on_max78002) * padded_width + partial_row

    def overlap_lead(self, layer: PlannedLayer) -> int | None:
        """How far a layer's block must start below the block that it reads, to overwrite that safely as it goes.

        The layer writes its pixels row by row, and must never reach a word that it still has to read.
        Returns None for a layer that may not overwrite its input at all.
        """
        source = layer.input.sources[0]
        if layer.is_folded or isinstance(layer.op, ops.Linear) or self._is_streamed(layer) or self._is_chw(source):
            return None
        stride = layer.input.pool.stride[0] if layer.input.pool else 1
        upsampling = 2 if isinstance(layer.op, ops.ConvTranspose) else 1
        padding = self.kernel(layer).padding

        def first_input_along(axis: int) -> np.ndarray:
            output_position = np.arange(layer.shape[1 + axis])
            return np.maximum(output_position - padding[axis], 0) // upsampling * stride

        # For each output pixel: the first input pixel that it reads, and the first that it or any later one reads.
        first_read = (first_input_along(0)[:, None] * layer.input.shape[2] + first_input_along(1)).ravel()
        first_still_needed = np.minimum.accumulate(first_read[::-1])[::-1]
        pixels_written = np.arange(1, len(first_read) + 1)
        written_up_to = self.start_in_block(layer) + pixels_written * self.pixel_stride(layer)
        return int((written_up_to - first_still_needed * self.pixel_stride(source)).max())


def _readers_of(network: GroupedNetwork, tensor: PlannedLayer) -> list[PlannedLayer]:
    return [layer for layer in network.layers if tensor in layer.input.sources]


def can_stream(network: GroupedNetwork, count: int, is_max78002: bool) -> bool:
    """Whether the first `count` layers can stream. They must be convolutions in a chain, with no branch."""
    if count > len(network.layers) or network.network_input.channels > _MOST_STREAMED_CHANNELS:
        return False
    previous = network.network_input
    for layer in network.layers[:count]:
        if not isinstance(layer.op, ops.Conv) or layer.is_folded or layer.input.is_reshaped:
            return False
        if layer.input.sources != (previous,) or _readers_of(network, previous) != [layer] or previous.is_output:
            return False
        previous = layer
    last_is_padded = all(Demands(network, streaming_layers=count).kernel(previous).padding)
    return is_max78002 or last_is_padded


def can_load_chw(network: GroupedNetwork) -> bool:
    """Only an ordinary convolution reads CHW, and each channel needs an instance."""
    first, *others = _readers_of(network, network.network_input)
    is_ordinary = isinstance(first.op, ops.Convolution) and not first.is_depthwise and not first.is_folded
    return is_ordinary and not others and network.network_input.channels <= INSTANCES
