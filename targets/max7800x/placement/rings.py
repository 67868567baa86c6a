"""The ring buffers of streaming layers.

Streaming layers run together, so that none has to wait for a whole input. Each reads a *ring* at its `in_offset`: a few
rows of its input, which the layer before keeps refilling. The first layer's ring is filled from the chip's FIFOs.

A description does not state the size of a ring. The formulas here are the generator's, which has one set for each
chip. They follow its arithmetic, and cannot be derived from the size of the kernel alone.
"""

from dataclasses import dataclass, replace

from bittrue.targets.max7800x.placement.layout import WORD_BYTES, Layout
from bittrue.targets.max7800x.placement.masks import LANES, PROCESSORS_PER_QUADRANT, divide_up, round_up
from bittrue.targets.max7800x.placement.steps import Network, Step

FIFOS = 4  # one for each quadrant
_MAX78000_CHW_RING_WORDS = 12


@dataclass(frozen=True)
class Ring:
    step: Step  # the one that reads it
    words: int
    start_delay: int  # the words that must have arrived before the layer starts
    row_delay: int  # the most words that must arrive between one of its output rows and the next

    @property
    def start(self) -> int:
        return self.step.in_offset // WORD_BYTES

    @property
    def stop(self) -> int:
        return self.start + self.words

    @property
    def layout(self) -> Layout:
        """Its words, as one run."""
        mask = self.step.input_mask
        return Layout(mask=mask, start=self.start, channels=1, pixels=self.words, pixel_stride=1, pass_stride=1)


def channels_per_fifo(first: Step) -> int:
    return 1 if first.reads_chw else LANES


def fifo_mask(first: Step) -> int:
    """The processors to which the FIFOs bring the input. The generator fills them in order, whatever mask is given."""
    mask = 0
    for channel in range(first.input_channels):
        fifo, lane = divmod(channel, channels_per_fifo(first))
        mask |= 1 << (PROCESSORS_PER_QUADRANT * fifo + lane)
    return mask


def rings_of(network: Network) -> list[Ring]:
    chain = network.streaming_steps
    rings = []
    previous = None
    for step in chain:
        if network.is_max78002:
            ring = _max78002_ring(step, is_first=previous is None, is_last=step is chain[-1])
        else:
            ring = _max78000_ring(step, previous)
        rings.append(replace(ring, words=round_up(ring.words, step.input_passes)))
        previous = step
    return rings


def _max78000_ring(step: Step, previous: Step | None) -> Ring:
    pool_rows, pool_columns = step.pool.window
    row_stride, column_stride = step.pool.stride
    width = step.input_shape[2]
    if previous is None:
        start_delay = ((pool_rows - 1) * width + pool_columns) * pool_rows
        row_delay = (pool_rows - 1) * width
    else:
        kernel_rows, kernel_columns = previous.kernel
        padded_width = previous.pooled_size[1] // previous.upsampling + 2 * previous.padding[1]
        start_delay = padded_width * (kernel_rows + pool_rows - 2) + kernel_columns + pool_columns + 1
        row_delay = (row_stride - 1) * padded_width + pool_columns
    if step.reads_chw:
        words = _MAX78000_CHW_RING_WORDS
    else:
        words = start_delay + (pool_rows - 1) * width + max(column_stride, pool_columns, step.upsampling)
    return Ring(step, words, start_delay, row_delay)


def _max78002_ring(step: Step, is_first: bool, is_last: bool) -> Ring:
    pool = step.pool
    row_stride, column_stride = pool.stride
    # The input that one pooled pixel uses up.
    rows = max(pool.window[0] * pool.dilation[0], row_stride)
    columns = max(pool.window[1] * pool.dilation[1], column_stride)
    width = step.input_shape[2]
    pad = step.padding[1]
    padded_width = width + 2 * pad
    start_delay = rows * padded_width + pad + 2 * columns
    row_delay = (row_stride - 1) * width + column_stride + 2 * columns

    if is_first:
        if row_stride == 1 and pool.window[0] == 1:
            start_delay = columns
        words = start_delay + columns + (column_stride - 1) * padded_width
        if step.reads_chw:  # a word holds four pixels
            words *= WORD_BYTES * column_stride
            start_delay = divide_up(start_delay, WORD_BYTES)
            row_delay = divide_up(row_delay, WORD_BYTES)
        return Ring(step, words, start_delay, row_delay)

    start_delay += (pad or row_stride) * padded_width
    if is_last and columns > 1:
        windows = width // columns
        if windows * column_stride + pool.window[1] > width:
            windows -= 1
        left_over_columns = width - windows * columns
        start_delay += left_over_columns * column_stride
    further_passes = (step.input_passes - 1) * (rows * width + pad + columns)
    return Ring(step, start_delay + further_passes + columns, start_delay, row_delay)
