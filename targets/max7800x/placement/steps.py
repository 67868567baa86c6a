"""A description's layers as the chip runs them.

A `Layer` holds the keys as they were written. A `Step` is that layer with its shapes and weights, with the generator's
defaults filled in, and with the kernel that the hardware really runs. That kernel is another in three cases:

- A dilated Conv1d is stored with zeros between its taps. If that takes more than 9 taps, it is *folded*: its input is
  read as rows that are as long as the dilation, and a padded 3x3 Conv2d runs over those.
- A 1x1 Conv2d that streams, or follows a streaming layer, is *widened* to 3x3 with padding.
- A transposed convolution is an ordinary 3x3 one, over its input with zeros put in between the pixels.

A step without weights is a *passthrough* layer, which copies, pools or combines its operands.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from bittrue.files.values import Shape
from bittrue.graph import ops
from bittrue.targets.max7800x.described import Described, StoredWeights
from bittrue.targets.max7800x.description import Description, Layer
from bittrue.targets.max7800x.devices import Capacity, device_of
from bittrue.targets.max7800x.placement.layout import WORD_BYTES, Layout
from bittrue.targets.max7800x.placement.masks import (
    LANES,
    divide_up,
    lowest_processors,
    passes_for,
    processor_count,
    quadrants_in,
)
from bittrue.targets.max7800x.stages import Stage

_NO_POOLING = ops.Pool("max", window=(1, 1), stride=(1, 1), dilation=(1, 1))
_MOST_1D_TAPS = 9
_DEFAULT_MASK = 1  # for a layer without `processors`, which `syntax` reports


def as_image(shape: Shape) -> Shape:
    """Channels, rows and columns. A 1D tensor has one column, and a vector has one pixel."""
    return (*shape, 1, 1)[:3]


def pixel_count(shape: Shape) -> int:
    return math.prod(shape[1:])


@dataclass(frozen=True, kw_only=True)
class Step:
    layer: Layer
    input_shape: Shape  # of one operand, before pooling
    output_shape: Shape
    operands: int  # more than one only for an element-wise operation
    pool: ops.Pool  # always on two axes; 1x1 if the layer does not pool
    op: ops.Weighted | None  # None for a passthrough layer
    stored: StoredWeights | None
    is_widened: bool
    input_mask: int
    output_mask: int
    in_offset: int  # in bytes
    out_offset: int

    @property
    def index(self) -> int:
        return self.layer.index

    @property
    def source_layers(self) -> tuple[int, ...]:
        """The layers that it reads. The network's input and the rolling buffer are left out."""
        return tuple(index for index in self.layer.in_sequences if index >= 0)

    @property
    def input_channels(self) -> int:
        return self.input_shape[0]

    @property
    def output_channels(self) -> int:
        return self.output_shape[0]

    @property
    def input_pixels(self) -> int:
        return pixel_count(self.input_shape)

    @property
    def output_pixels(self) -> int:
        return pixel_count(self.output_shape)

    @property
    def input_passes(self) -> int:
        return passes_for(self.input_channels)

    @property
    def output_passes(self) -> int:
        return passes_for(self.output_channels)

    @property
    def pools(self) -> bool:
        return self.pool.area > 1 or max(self.pool.stride) > 1

    @property
    def is_passthrough(self) -> bool:
        return self.op is None

    @property
    def is_depthwise(self) -> bool:
        return isinstance(self.op, ops.Convolution) and self.op.groups > 1

    @property
    def is_transposed(self) -> bool:
        return isinstance(self.op, ops.ConvTranspose)

    @property
    def is_wide(self) -> bool:
        """Whether it writes its 32-bit accumulators."""
        return self.op is not None and self.op.rescale is None

    @property
    def has_bias(self) -> bool:
        return self.op is not None and bool(self.op.offsets.any())

    @property
    def reads_chw(self) -> bool:
        return self.layer.data_format == "CHW"

    @property
    def writes_buffer(self) -> bool:
        """Whether it shifts the rolling buffer, or inserts a frame into it."""
        return bool(self.layer.buffer_shift or self.layer.buffer_insert)

    # The geometry that the hardware runs. Each size is (rows, columns).

    @cached_property
    def folded_row_length(self) -> int:
        """0 unless it is a folded Conv1d."""
        if not isinstance(self.op, ops.Conv) or len(self.op.kernel) != 1:
            return 0
        dilation = self.op.dilation[0]
        taps = _taps_with_zeros(self.op.kernel[0], dilation)
        return dilation if taps > _MOST_1D_TAPS else 0

    @property
    def is_folded(self) -> bool:
        return self.folded_row_length > 0

    @property
    def kernel(self) -> Shape:
        if self.is_folded or self.is_widened or self.is_transposed:
            return (3, 3)
        if not isinstance(self.op, ops.Conv):
            return (1, 1)
        sizes = tuple(map(_taps_with_zeros, self.op.kernel, self.op.dilation))
        return _on_two_axes(sizes, missing=1)

    @property
    def padding(self) -> Shape:
        if self.is_folded or self.is_widened:
            return (1, 1)
        if isinstance(self.op, ops.ConvTranspose):
            return tuple(2 - pad for pad in self.op.padding)
        if isinstance(self.op, ops.Conv):
            return _on_two_axes(tuple(before for before, _ in self.op.padding), missing=0)
        return (0, 0)

    @property
    def upsampling(self) -> int:
        """The factor by which a transposed convolution spreads its input out, on each axis."""
        return 2 if self.is_transposed else 1

    @property
    def input_size(self) -> Shape:
        if self.is_folded:
            rows = divide_up(self.input_shape[1], self.folded_row_length)
            return (rows, self.folded_row_length)
        return self.input_shape[1:]

    @property
    def pooled_size(self) -> Shape:
        """What the kernel runs over: the input after pooling and upsampling, without padding."""
        pooled = self.pool.infer(ops.Value((1, *self.input_size)))
        return tuple(self.upsampling * size for size in pooled.shape[1:])

    @property
    def written_size(self) -> Shape:
        """A folded Conv1d writes as many pixels as it reads, and those beyond its output are junk."""
        return self.input_size if self.is_folded else self.output_shape[1:]

    @property
    def leading_junk_words(self) -> int:
        """A folded kernel of 3 taps writes a row of junk before `out_offset`."""
        if isinstance(self.op, ops.Conv) and self.op.kernel == (3,):
            return self.folded_row_length * self.output_layout.pixel_stride
        return 0

    # Where it reads and writes.

    def read_layout(self, operand: int = 0) -> Layout:
        """The operands of an element-wise operation are interleaved, word by word."""
        read_gap = self.layer.read_gap or 0
        return Layout(
            mask=self.input_mask,
            start=self.in_offset // WORD_BYTES + operand,
            channels=self.input_channels,
            pixels=self.input_pixels,
            pixel_stride=self.input_passes * self.operands * (read_gap + 1),
            pass_stride=self.operands,
            kind="chw" if self.reads_chw else "hwc",
        )

    def loaded_layout(self, operand: int = 0) -> Layout:
        """For the first layer: where the firmware loads the input, which it does without regard to `read_gap`."""
        return replace(self.read_layout(operand), pixel_stride=self.input_passes * self.operands)

    @property
    def read_stop(self) -> int:
        """The word after the last that it reads, of any operand."""
        return self.read_layout(self.operands - 1).stop

    @property
    def loaded_stop(self) -> int:
        """For the first layer: the word after the last that the firmware loads."""
        return self.loaded_layout(self.operands - 1).stop

    @property
    def output_layout(self) -> Layout:
        write_gap = self.layer.write_gap or 0
        words_per_pass = LANES if self.is_wide else 1
        pass_stride = words_per_pass * (write_gap + 1)
        return Layout(
            mask=self.output_mask,
            start=self.out_offset // WORD_BYTES,
            channels=self.output_channels,
            pixels=self.output_pixels,
            pixel_stride=pass_stride * self.output_passes,
            pass_stride=pass_stride,
            kind="wide" if self.is_wide else "hwc",
        )

    @property
    def written_layout(self) -> Layout:
        """All that it writes: the output, and the junk that a folded Conv1d puts around it."""
        output = self.output_layout
        if not self.is_folded:
            return output
        return replace(output, start=output.start - self.leading_junk_words, pixels=math.prod(self.written_size))


@dataclass(frozen=True)
class Network:
    """A model with a placement. The search for a remedy tries one model with many placements."""

    model: Described
    description: Description  # the model's own, or an edit of that

    @property
    def capacity(self) -> Capacity:
        capacity = device_of(self.model).capacity
        assert capacity
        return capacity

    @property
    def is_max78002(self) -> bool:
        return self.capacity.memory.second_generation

    @cached_property
    def steps(self) -> list[Step]:
        return [self._step(layer, stage) for layer, stage in zip(self.description.layers, self.model.stages)]

    @property
    def streaming_steps(self) -> list[Step]:
        return [step for step in self.steps if step.layer.streaming]

    @property
    def storing_steps(self) -> list[Step]:
        """The steps whose result is stored whole: all from the last streaming one on."""
        first = max(len(self.streaming_steps) - 1, 0)
        return self.steps[first:]

    @property
    def outputs(self) -> list[Step]:
        return [step for step in self.steps if step.layer.output]

    @property
    def answered(self) -> list[Step]:
        """The steps that the generator's known answer covers: the outputs, and the last layer even if it is none."""
        return [step for step in self.steps if step.layer.output or step is self.steps[-1]]

    @property
    def quadrants_used(self) -> list[int]:
        """The quadrants that the generator switches on: those that a layer reads, or that the last layer writes."""
        used = self.steps[-1].output_mask
        for step in self.steps:
            used |= step.input_mask
        return sorted(quadrants_in(used))

    @property
    def buffer_layout(self) -> Layout | None:
        """Where the rolling buffer lies, if there is one. Its frames are its pixels."""
        buffer = self.description.buffer
        if buffer is None:
            return None
        return Layout(
            mask=buffer.processors,
            start=buffer.offset // WORD_BYTES,
            channels=buffer.channels,
            pixels=buffer.frames,
            pixel_stride=passes_for(buffer.channels),
            pass_stride=1,
        )

    def _step(self, layer: Layer, stage: Stage) -> Step:
        values = self.model.graph.values
        operand_tensors = self.model.reads[layer.index]
        output_shape = as_image(values[layer.label].shape)
        previous = self.description.layers[layer.index - 1] if layer.index else None
        op = stage.weighted
        is_1x1_conv = isinstance(op, ops.Conv) and op.kernel == (1, 1)
        follows_streaming = previous is not None and previous.streaming
        return Step(
            layer=layer,
            input_shape=as_image(values[operand_tensors[0]].shape),
            output_shape=output_shape,
            operands=len(operand_tensors),
            pool=_pooling_of(stage),
            op=op,
            stored=self.model.stored.get(layer.index),
            is_widened=is_1x1_conv and (layer.streaming or follows_streaming),
            input_mask=layer.processors or _DEFAULT_MASK,
            output_mask=self._output_mask(layer, output_channels=output_shape[0]),
            in_offset=_in_offset(layer, previous),
            out_offset=layer.out_offset or 0,
        )

    def _output_mask(self, layer: Layer, output_channels: int) -> int:
        """By default it is the next layer's `processors`, whether or not that layer reads this one."""
        layers = self.description.layers
        if layer.index + 1 < len(layers):
            return layer.output_processors or layers[layer.index + 1].processors or _DEFAULT_MASK
        lowest = lowest_processors(processor_count(output_channels))
        return self.description.output_map or layer.output_processors or lowest


def _in_offset(layer: Layer, previous: Layer | None) -> int:
    """By default it is the previous layer's `out_offset`, whatever `in_sequences` says."""
    if layer.in_offset is not None:
        return layer.in_offset
    if previous is None:
        return 0
    return previous.out_offset or 0


def _pooling_of(stage: Stage) -> ops.Pool:
    for node in stage.nodes:
        if isinstance(node.op, ops.Pool):
            window, stride, dilation = (_on_two_axes(sizes, missing=1) for sizes in node.op.sizes)
            return ops.Pool(node.op.kind, window, stride, dilation)
    return _NO_POOLING


def _taps_with_zeros(taps: int, dilation: int) -> int:
    return (taps - 1) * dilation + 1


def _on_two_axes(sizes: Shape, missing: int) -> Shape:
    """A 1D layer's size applies to the rows, and `missing` stands in for the columns."""
    return (*sizes, missing)[:2]
