"""The rules for streaming layers, which run together and read rings in place of whole tensors (see `rings`).

There are three groups of rules, and each is applied only if those before it hold:

1. The streaming layers form a *chain*: they are the first layers, and each feeds the next and nothing else.
2. The counts that control them fit the chip's registers.
3. The rings keep apart from each other, and from the last streaming layer's output.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from bittrue.targets.max7800x.placement.fault import Fault
from bittrue.targets.max7800x.placement.layout import WORD_BYTES, Layout
from bittrue.targets.max7800x.placement.masks import divide_up, instances_in, mask_text, spanned_instances
from bittrue.targets.max7800x.placement.rings import FIFOS, Ring, channels_per_fifo, fifo_mask, rings_of
from bittrue.targets.max7800x.placement.steps import Network, Step

# The first values that these two registers cannot hold, on either chip. The device's table has the other limits.
_PASS_COUNT_LIMIT = 16
_INPUT_WORDS_LIMIT = 2**21


def faults(network: Network) -> list[Fault]:
    if not network.streaming_steps:
        return []
    return list(_chain_faults(network)) or list(_register_faults(network)) or list(_spacing_faults(network))


def _chain_faults(network: Network) -> Iterator[Fault]:
    chain = network.streaming_steps
    limit = network.capacity.streaming_layers
    for position, step in enumerate(chain):
        if step.index != position or position >= limit:
            cause = f"only the first layers, {limit} at most and with no gap, can stream."
            yield Fault(step.layer, "streaming", cause, others=(step.index - 1,))
            return
        yield from _member_faults(step, network, is_last=step is chain[-1])
    for writer, reader in itertools.pairwise(chain):
        yield from _link_faults(writer, reader)
    last = chain[-1]
    if not network.is_max78002 and not _is_padded(last):
        cause = "on this chip, the last streaming layer must be a 2D convolution with padding."
        yield Fault(last.layer, "streaming", cause, others=(last.index + 1,))
    yield from _fifo_faults(chain[0])


def _member_faults(step: Step, network: Network, is_last: bool) -> Iterator[Fault]:
    layer = step.layer
    reads_only_the_previous = step.operands == 1 and layer.in_sequences == (step.index - 1,)
    if not reads_only_the_previous or any(layer.in_crop) or layer.read_gap:
        yield Fault(layer, "streaming", "a streaming layer must read the layer before it, whole and alone.")
    elif step.index > 0 and step.input_shape != network.steps[step.index - 1].output_shape:
        yield Fault(layer, "in_dim", "a streaming layer cannot reshape its input.", "Remove in_dim, or streaming.")
    if network.is_max78002 and step.is_passthrough:
        yield Fault(layer, "streaming", "on this chip, a passthrough layer cannot stream.")
    if not is_last and (layer.output or layer.write_gap or layer.buffer_insert):
        key = "output" if layer.output else "write_gap"
        cause = "the next layer streams, so this one's result cannot be an output, or have gaps."
        yield Fault(layer, key, cause, others=(step.index + 1,))


def _link_faults(writer: Step, reader: Step) -> Iterator[Fault]:
    if writer.out_offset != reader.in_offset:
        key = "in_offset"
    elif writer.output_mask != reader.input_mask:
        key = "processors"
    else:
        return
    cause = (
        f"it streams from {reader.in_offset:#x} on {mask_text(reader.input_mask)}, and layer {writer.layer.label} "
        f"writes to {writer.out_offset:#x} on {mask_text(writer.output_mask)}."
    )
    yield Fault(reader.layer, key, cause, others=(writer.index,))


def _is_padded(step: Step) -> bool:
    """For a transposed convolution, neither the `pad` as written nor the padding that the chip runs may be 0."""
    if step.is_transposed and step.layer.pad == (0,):
        return False
    return all(step.padding)


def _fifo_faults(first: Step) -> Iterator[Fault]:
    limit = FIFOS * channels_per_fifo(first)
    if first.input_channels > limit:
        cause = f"it streams {first.input_channels} channels, and the FIFOs take {limit}."
        yield Fault(first.layer, "streaming", cause, "Use fewer channels, or an input that fits without streaming.")
    elif first.input_mask != fifo_mask(first):
        cause = f"the FIFOs bring its channels to {mask_text(fifo_mask(first))}, not to its processors."
        yield Fault(first.layer, "processors", cause)


def _register_faults(network: Network) -> Iterator[Fault]:
    memory = network.capacity.memory
    passes_before = 0
    line_buffer_before = 0
    for ring in rings_of(network):
        step = ring.step
        counts_and_limits = {
            "words before it starts": (ring.start_delay, memory.start_delay_limit),
            "words between its rows": (ring.row_delay, memory.row_delay_limit),
            "passes of the streaming layers before it": (passes_before, _PASS_COUNT_LIMIT),
            "words of line buffer before it": (line_buffer_before, memory.line_buffer_limit),
            "words of input": (_fifo_words(step), memory.fifo_words_limit),
            "words of its whole input": (step.input_pixels * step.input_passes, _INPUT_WORDS_LIMIT),
        }
        for what, (count, limit) in counts_and_limits.items():
            if count >= limit:
                cause = f"streaming it needs a count of {count:,} {what}, and the chip counts to {limit - 1:,}."
                yield Fault(step.layer, "streaming", cause, "Use a smaller input, or stream fewer layers.")
        passes_before += step.input_passes
        line_buffer_before += step.input_passes * _line_buffer_words(step)


def _fifo_words(step: Step) -> int:
    """The words that come through each FIFO for this layer, which is none unless it is the first."""
    if step.index > 0:
        return 0
    return divide_up(step.input_pixels, WORD_BYTES) if step.reads_chw else step.input_pixels


def _line_buffer_words(step: Step) -> int:
    """For one pass: a word for each position of the kernel along a row."""
    if step.is_passthrough:
        return 1
    padded_width = step.pooled_size[1] + 2 * step.padding[1]
    return max(0, padded_width - step.kernel[1]) + 1


@dataclass(frozen=True)
class _Neighbour:
    """Memory that a ring must keep clear of."""

    step: Step
    key: str  # the one that places it
    what: str
    layout: Layout


def _spacing_faults(network: Network) -> Iterator[Fault]:
    rings = rings_of(network)
    last = rings[-1].step
    output = _Neighbour(last, "out_offset", "output", last.written_layout)
    for position, ring in enumerate(rings):
        step = ring.step
        if ring.stop >= network.capacity.tensor_words:
            cause = f"its {_ring_text(ring)} does not end before data memory does."
            yield Fault(step.layer, "in_offset", cause, word=ring.start)
        output_start = step.output_layout.start
        if step.input_mask & step.output_mask and abs(ring.start - output_start) <= ring.words:
            cause = (
                f"its out_offset, {step.out_offset:#x}, must differ by more than the length of its {_ring_text(ring)}."
            )
            yield Fault(step.layer, "out_offset", cause, word=output_start)
            continue
        later_rings = [_Neighbour(later.step, "in_offset", "ring", later.layout) for later in rings[position + 1 :]]
        for neighbour in (*later_rings, output):
            yield from _collision_faults(ring, neighbour)


def _collision_faults(ring: Ring, neighbour: _Neighbour) -> Iterator[Fault]:
    """Touching counts as a collision, because the generator wants a word between the two."""
    other = neighbour.layout
    share_an_instance = not instances_in(ring.step.input_mask).isdisjoint(spanned_instances(other.mask))
    if share_an_instance and other.start <= ring.stop and ring.start <= other.stop:
        cause = (
            f"its {neighbour.what} at {WORD_BYTES * other.start:#x} to {WORD_BYTES * other.stop:#x} "
            f"runs into layer {ring.step.layer.label}'s {_ring_text(ring)}."
        )
        word = max(other.start, ring.start)
        yield Fault(neighbour.step.layer, neighbour.key, cause, others=(ring.step.index,), word=word)


def _ring_text(ring: Ring) -> str:
    return f"ring of {WORD_BYTES * ring.words:,} bytes at {ring.step.in_offset:#x}"
