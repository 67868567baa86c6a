"""Masks and offsets that are wrong in themselves, whatever the memory holds.

These rules must hold before values can be followed through memory: they make sure that every channel has a processor,
and that every address exists. Most of their faults come without a remedy, which `remedies` then searches for.
"""

from collections.abc import Iterator

from bittrue.targets.max7800x.placement import masks
from bittrue.targets.max7800x.placement.fault import Fault
from bittrue.targets.max7800x.placement.layout import WORD_BYTES
from bittrue.targets.max7800x.placement.masks import LANES, PROCESSORS, PROCESSORS_PER_QUADRANT
from bittrue.targets.max7800x.placement.steps import Network, Step

_LANES_FROM_THE_FIRST = (0b0000, 0b0001, 0b0011, 0b0111, 0b1111)


def faults(network: Network) -> Iterator[Fault]:
    for step in network.steps:
        yield from _processor_count_faults(step, network)
    for step in network.steps:
        yield from _mask_faults(step, network)
        yield from _offset_and_gap_faults(step, network)
        yield from _bounds_faults(step, network)
    if 0 not in network.quadrants_used:
        cause = "no layer uses processors 0 to 15, and the generator needs that."
        yield Fault(network.steps[0].layer, "processors", cause)
    yield from _buffer_faults(network)


def _fault(step: Step, key: str, cause: str) -> Fault:
    """The remedy may lie in the layers that the step reads, so they are named too."""
    return Fault(step.layer, key, cause, others=step.source_layers)


def _has_right_input_count(step: Step) -> bool:
    return step.input_mask.bit_count() == masks.processor_count(step.input_channels)


def _processor_count_faults(step: Step, network: Network) -> Iterator[Fault]:
    yield from _miscounted(step, "processors", step.input_mask, step.input_channels)
    # The output mask defaults to the next layer's. If that one is wrong, it is reported once, in the next layer.
    inherits_output_mask = not step.layer.output_processors and step is not network.steps[-1]
    if not inherits_output_mask or _has_right_input_count(network.steps[step.index + 1]):
        yield from _miscounted(step, "output_processors", step.output_mask, step.output_channels)


def _miscounted(step: Step, key: str, mask: int, channels: int) -> Iterator[Fault]:
    needed = masks.processor_count(channels)
    if mask.bit_count() != needed:
        yield _fault(step, key, f"its {key} are {mask.bit_count()}, and {channels} channels take {needed}.")


def _mask_faults(step: Step, network: Network) -> Iterator[Fault]:
    if step.is_passthrough and not _stays_in_its_quadrants(step):
        cause = "a passthrough layer must write to as many processors as it reads in each quadrant, side by side."
        yield _fault(step, "output_processors", cause)
    if step.is_depthwise:
        yield from _depthwise_faults(step)
    if step.is_wide and not _fills_instances_from_the_first_lane(step.output_mask):
        cause = "the generator loses values of a wide output that starts inside an instance."
        yield _fault(step, "output_processors", cause)
    if step.reads_chw:
        yield from _chw_faults(step)
    if step.operands > 1 and len(_source_masks(step, network)) > 1:
        yield _fault(step, "in_sequences", "its operands lie on different processors.")
    if step.layer.bias_group:
        used = network.quadrants_used
        if step.is_depthwise or not set(step.layer.bias_group).issubset(used):
            cause = f"bias_group is for layers that are not depthwise, and quadrants in use: {used}."
            yield _fault(step, "bias_group", cause)


def _stays_in_its_quadrants(step: Step) -> bool:
    for read, written in zip(masks.by_quadrant(step.input_mask), masks.by_quadrant(step.output_mask)):
        if read.bit_count() != written.bit_count():
            return False
        if written and masks.has_holes(written):
            return False
    return True


def _fills_instances_from_the_first_lane(mask: int) -> bool:
    all_lanes = masks.lowest_processors(LANES)
    return all((mask >> first) & all_lanes in _LANES_FROM_THE_FIRST for first in range(0, PROCESSORS, LANES))


def _source_masks(step: Step, network: Network) -> set[int]:
    input_mask = network.steps[0].input_mask
    return {network.steps[index].output_mask if index >= 0 else input_mask for index in step.layer.in_sequences}


def _depthwise_faults(step: Step) -> Iterator[Fault]:
    if masks.first_lane(step.output_mask):
        cause = "a depthwise layer's output must start at the first processor of an instance."
        yield _fault(step, "output_processors", cause)
    if masks.first_lane(step.input_mask) and masks.span(step.input_mask) > PROCESSORS_PER_QUADRANT:
        cause = "a depthwise layer that spans quadrants must start at the first processor of an instance."
        yield _fault(step, "processors", cause)
    most_in_a_quadrant = max(part.bit_count() for part in masks.by_quadrant(step.input_mask))
    if step.is_wide and step.input_mask != step.output_mask and most_in_a_quadrant > LANES:
        yield _fault(step, "output_processors", "a wide depthwise layer must write to the processors that it reads.")


def _chw_faults(step: Step) -> Iterator[Fault]:
    if step.index > 0 or step.operands > 1:
        yield _fault(step, "data_format", "CHW is only for a first layer with one operand.")
    elif len(masks.instances_in(step.input_mask)) < step.input_channels:
        cause = "with CHW, each channel needs an instance of its own, and four neighbours share one."
        yield _fault(step, "processors", cause)


def _offset_and_gap_faults(step: Step, network: Network) -> Iterator[Fault]:
    layer = step.layer
    for key, offset in (("in_offset", step.in_offset), ("out_offset", step.out_offset)):
        if offset % WORD_BYTES and key in layer.written:
            yield _fault(step, key, f"its {key}, {offset:#x}, is no multiple of 4.")
    if layer.read_gap and not (network.is_max78002 and step.input_passes == 1):
        yield _fault(step, "read_gap", "read_gap needs the MAX78002, and at most 64 channels.")
    passes = 1 if step.is_passthrough else step.output_passes
    stride = passes * ((layer.write_gap or 0) + 1)
    limit = network.capacity.memory.most_write_stride
    if stride > limit:
        yield _fault(step, "write_gap", f"its pixels are {stride} words apart, and the chip steps by {limit} at most.")


def _bounds_faults(step: Step, network: Network) -> Iterator[Fault]:
    """Tensors that are stored whole must lie within an instance. `streaming` checks the rings of the others."""
    size = network.capacity.tensor_words

    def past_the_end(key: str, what: str, offset: int, stop: int) -> Iterator[Fault]:
        if stop > size:
            length = WORD_BYTES * stop - offset
            cause = (
                f"its {what} takes {length:,} bytes from {offset:#x}, and data memory ends at {WORD_BYTES * size:#x}."
            )
            yield _fault(step, key, cause)

    if not step.layer.streaming:
        yield from past_the_end("in_offset", "input", step.in_offset, step.read_stop)
    written = step.written_layout
    writes_to_a_ring = step.layer.streaming and step is not network.streaming_steps[-1]
    if not writes_to_a_ring:
        # The generator counts all the words that are written from out_offset on, even the junk that lies before it.
        yield from past_the_end("out_offset", "output", step.out_offset, written.stop + step.leading_junk_words)
    if written.start < 0:
        junk_bytes = step.out_offset - WORD_BYTES * written.start
        cause = f"with its dilation, it starts to write {junk_bytes} bytes before out_offset, which is below 0."
        yield _fault(step, "out_offset", cause)
    if step.index == 0 and step.input_passes > 1:
        yield from _input_alignment_faults(step)


def _input_alignment_faults(first: Step) -> Iterator[Fault]:
    """An input of several passes must start at a whole number of pixels, unless its offset exceeds its length."""
    pixel_bytes = WORD_BYTES * first.input_passes * first.operands
    loaded = first.loaded_layout(first.operands - 1)
    length = loaded.stop - loaded.start
    if first.in_offset % pixel_bytes and loaded.start < length + pixel_bytes:
        yield _fault(first, "in_offset", f"the generator loads this input only at a multiple of {pixel_bytes}.")


def _buffer_faults(network: Network) -> Iterator[Fault]:
    buffer = network.description.buffer
    if buffer is None:
        return
    words = buffer.frames * masks.passes_for(buffer.channels)
    processors = masks.processor_count(buffer.channels)
    is_aligned = buffer.offset % WORD_BYTES == 0
    fits = buffer.offset // WORD_BYTES + words <= network.capacity.tensor_words
    if not (is_aligned and fits and buffer.processors.bit_count() == processors):
        cause = (
            f"the buffer of line {buffer.line} needs {processors} processors, and {WORD_BYTES * words} aligned bytes."
        )
        yield Fault(network.steps[0].layer, "", cause, "Correct its processors or its offset.")
