"""Layers that run together, each reading a ring of words in place of a whole tensor."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from bittrue.targets.max7800x.placement.layout import LANES, QUADRANT, mask_text, members, spanned
from bittrue.targets.max7800x.placement.steps import Fault, Network, Step

_FIFOS = 4


@dataclass(frozen=True)
class Ring:
    step: Step
    words: int
    lead: int  # the words that must be there before the layer starts
    delta: int  # and that must come in from one of its rows to the next, at most

    @property
    def start(self) -> int:
        return self.step.in_offset // 4


def fifo_mask(channels: int, chw: bool) -> int:
    """The generator fills the FIFOs in order, whatever processors are named."""
    each = 1 if chw else LANES
    return sum(1 << QUADRANT * (channel // each) + channel % each for channel in range(channels))


def _older_ring(step: Step, before: Step | None) -> tuple[int, int, int]:
    (rows, columns), (down, across), width = step.pool.window, step.pool.stride, step.shape[2]
    if before is None:
        lead, delta = ((rows - 1) * width + columns) * rows, (rows - 1) * width
    else:
        line = before.pooled[1] // (1 + before.is_transposed) + 2 * before.padding[1]
        lead, delta = line * (before.kernel[0] + rows - 2) + before.kernel[1] + columns + 1, (down - 1) * line + columns
    words = lead + (rows - 1) * width + max(across, columns, 2 * step.is_transposed)
    return 12 if step.layer.data_format == "CHW" else words, lead, delta


def _newer_ring(step: Step, before: Step | None, is_last: bool) -> tuple[int, int, int]:
    rows, columns = (max(size * gap, stride) for size, stride, gap in zip(*step.pool.sizes))
    (down, across), width, pad = step.pool.stride, step.shape[2], step.padding[1]
    line = width + 2 * pad
    lead, delta = rows * line + pad + 2 * columns, (down - 1) * width + across + 2 * columns
    if before is None:
        lead = columns if down == step.pool.window[0] == 1 else lead
        words = lead + columns + (across - 1) * line
        return (
            (words * 4 * across, -(-lead // 4), -(-delta // 4))
            if step.layer.data_format == "CHW"
            else (words, lead, delta)
        )
    lead += (pad or down) * line
    if is_last and columns > 1:
        whole = width // columns - (width // columns * across + step.pool.window[1] > width)
        lead += (width - whole * columns) * across
    return lead + (step.passes - 1) * (rows * width + pad + columns) + columns, lead, delta


def rings(network: Network) -> list[Ring]:
    chain, found = network.streaming, []
    for before, step in zip((None, *chain), chain):
        words, *more = _newer_ring(step, before, step is chain[-1]) if network.is_newer else _older_ring(step, before)
        found.append(Ring(step, -(-words // step.passes) * step.passes, *more))
    return found


def _chain(network: Network) -> Iterator[Fault]:
    chain, most = network.streaming, network.capacity.streaming_layers
    first, last = chain[0], chain[-1]
    for position, step in enumerate(chain):
        layer = step.layer
        if layer.index != position or position >= most:
            cause = f"only the first layers, {most} at most and with no gap, can stream."
            yield Fault(layer, "streaming", cause, others=(layer.index - 1,))
            return
        if step.operands > 1 or layer.in_sequences != (position - 1,) or any(layer.in_crop) or layer.read_gap:
            yield Fault(layer, "streaming", "a streaming layer must read the layer before it, whole and alone.")
        elif position and step.shape != chain[position - 1].result:
            yield Fault(layer, "in_dim", "a streaming layer cannot reshape its input.", "Remove in_dim, or streaming.")
        if network.is_newer and not step.op:
            yield Fault(layer, "streaming", "on this chip, a passthrough layer cannot stream.")
        if step is not last and (layer.output or layer.write_gap or layer.buffer_insert):
            cause = "the next layer streams, so this one's result cannot be an output, or have gaps."
            yield Fault(layer, "output" if layer.output else "write_gap", cause, others=(position + 1,))
    for a, b in itertools.pairwise(chain):
        if (a.out_offset, a.out_mask) != (b.in_offset, b.mask):
            key = "in_offset" if a.out_offset != b.in_offset else "processors"
            cause = (
                f"it streams from {b.in_offset:#x} on {mask_text(b.mask)}, and layer {a.layer.label} writes to "
                f"{a.out_offset:#x} on {mask_text(a.out_mask)}."
            )
            yield Fault(b.layer, key, cause, others=(a.layer.index,))
    if not network.is_newer and (not all(last.padding) or (last.layer.pad == (0,) and last.is_transposed)):
        cause = "on this chip, the last streaming layer must be a 2D convolution with padding."
        yield Fault(last.layer, "streaming", cause, others=(last.layer.index + 1,))
    chw = first.layer.data_format == "CHW"
    if first.shape[0] > (most := _FIFOS * (1 if chw else LANES)):
        cause = f"it streams {first.shape[0]} channels, and the FIFOs take {most}."
        yield Fault(first.layer, "streaming", cause, "Use fewer channels, or an input that fits without streaming.")
    elif first.mask != (wanted := fifo_mask(first.shape[0], chw)):
        yield Fault(
            first.layer, "processors", f"the FIFOs bring its channels to {mask_text(wanted)}, not to its processors."
        )


def _registers(network: Network) -> Iterator[Fault]:
    memory, passes, lines = network.capacity.memory, 0, 0
    for ring in rings(network):
        step, pixels = ring.step, math.prod(ring.step.shape[1:])
        frame = 0 if passes else -(-pixels // 4) if step.layer.data_format == "CHW" else pixels
        limits = {
            "words before it starts": (ring.lead, memory.ring_start),
            "words between its rows": (ring.delta, memory.ring_delta),
            "passes of the streaming layers before it": (passes, 16),
            "words of line buffer before it": (lines, memory.line_buffer),
            "words of input": (frame, memory.frame),
            "words of its whole input": (pixels * step.passes, 2**21),
        }
        for what, (figure, limit) in limits.items():
            if figure >= limit:
                cause = f"streaming it needs a count of {figure:,} {what}, and the chip counts to {limit - 1:,}."
                yield Fault(step.layer, "streaming", cause, "Use a smaller input, or stream fewer layers.")
        passes += step.passes
        lines += step.passes * (max(0, step.pooled[1] + 2 * step.padding[1] - step.kernel[1]) + 1 if step.op else 1)


def _spacing(network: Network) -> Iterator[Fault]:
    found, size = rings(network), network.capacity.tensor_words
    last = found[-1].step
    for index, ring in enumerate(found):
        step, stop = ring.step, ring.start + ring.words
        text = f"ring of {4 * ring.words:,} bytes at {step.in_offset:#x}"
        if stop >= size:
            yield Fault(step.layer, "in_offset", f"its {text} does not end before data memory does.", word=ring.start)
        if step.mask & step.out_mask and abs(ring.start - step.output.start) <= ring.words:
            cause = f"its out_offset, {step.out_offset:#x}, must differ by more than the length of its {text}."
            yield Fault(step.layer, "out_offset", cause, word=step.output.start)
            continue
        own = {processor // LANES for processor in members(step.mask)}
        others = [(x.step, "in_offset", "ring", x.step.mask, x.start, x.start + x.words) for x in found[index + 1 :]]
        others.append((last, "out_offset", "output", last.out_mask, last.written.start, last.written.stop))
        for other, key, what, mask, start, end in others:
            if own & {*spanned(mask)} and start <= stop and ring.start <= end:
                cause = f"its {what} at {4 * start:#x} to {4 * end:#x} runs into layer {step.layer.label}'s {text}."
                yield Fault(other.layer, key, cause, others=(index,), word=max(start, ring.start))


def faults(network: Network) -> Iterator[Fault]:
    for rule in (_chain, _registers, _spacing) if network.streaming else ():
        if found := list(rule(network)):
            yield from found
            return
