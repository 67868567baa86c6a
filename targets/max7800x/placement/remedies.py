"""The search for an edit that mends a fault.

No remedy is deduced. Candidates are proposed, the likeliest first, and the whole check is run on each. The first that
leaves no fault wins. If there is none, the one that gets the check furthest wins. The candidates are, in order:

1. Let a layer read where its sources write, or let them write where it reads.
2. Remove the key that is blamed, or switch streaming on or off for a layer nearby.
3. Move a tensor to another offset or to other processors, with all the layers that write and read it.

A tensor is named by its *source*: the index of the layer that writes it, or INPUT.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from bittrue.targets.max7800x.description import BUFFER, INPUT
from bittrue.targets.max7800x.placement import edits, masks
from bittrue.targets.max7800x.placement.edits import Edit
from bittrue.targets.max7800x.placement.fault import Fault
from bittrue.targets.max7800x.placement.layout import WORD_BYTES
from bittrue.targets.max7800x.placement.masks import LANES, PROCESSORS
from bittrue.targets.max7800x.placement.rings import fifo_mask, rings_of
from bittrue.targets.max7800x.placement.steps import Network, Step

_MOST_TRIALS = 400
_MOST_VALUES_FOLLOWED = 4 * 10**8  # in all trials together, which bounds the time for a large network
_ROUND_WORDS = 64  # offsets are easier to read at multiples of 0x100 bytes

Progress = tuple[int, ...]  # how far the check gets before its first fault; greater is further


def search(network: Network, fault: Fault, progress_of: Callable[[Network], Progress | None]) -> Edit | None:
    """`progress_of` runs the check, and returns None if it finds no fault. The result is None if no edit helps."""
    not_streaming = network.steps[len(network.streaming_steps) :]
    values_per_trial = sum(step.output_channels * step.output_pixels for step in not_streaming)
    most_trials = min(_MOST_TRIALS, _MOST_VALUES_FOLLOWED // (values_per_trial + 1))

    best_edit = None
    best_progress = progress_of(network) or ()
    tried: list[Edit] = []
    for candidate in _candidates(network, fault):
        if len(tried) >= most_trials:
            break
        edit = edits.keys_to_write(network, candidate)
        if not edit or edit in tried:
            continue
        tried.append(edit)
        progress = progress_of(edits.applied(network, edit))
        if progress is None:
            return edit
        if progress > best_progress:
            best_edit = edit
            best_progress = progress
    return best_edit


def _unique(numbers: Iterable[int]) -> list[int]:
    """Without repeats, in the same order."""
    return list(dict.fromkeys(numbers))


def _readers_of(network: Network, sources: Iterable[int]) -> list[Step]:
    wanted = set(sources)
    return [step for step in network.steps if wanted.intersection(step.layer.in_sequences)]


def _candidates(network: Network, fault: Fault) -> Iterator[Edit]:
    steps = network.steps
    faulty = fault.layer.index
    involved = [index for index in (faulty, *fault.others) if 0 <= index < len(steps)]

    readers = [step.index for step in _readers_of(network, involved)]
    buffer_writers = [step.index for step in steps if step.writes_buffer]
    for index in _unique([*involved, *readers, *buffer_writers]):
        yield from _agreements(network, steps[index])

    if fault.key in ("write_gap", "read_gap", "bias_group"):
        yield {(faulty, fault.key): None}
    if fault.key == "data_format":
        yield {(faulty, fault.key): "HWC"}
    if network.streaming_steps:
        neighbours = [max(faulty - 1, 0), min(faulty + 1, len(steps) - 1)]
        for index in _unique([*involved, *neighbours]):
            yield {(index, "streaming"): not steps[index].layer.streaming}

    yield from _relocations(network, fault)


# Making readers and writers agree


def _agreements(network: Network, step: Step) -> Iterator[Edit]:
    yield from _agreements_with_buffer(network, step)
    if step.layer.in_sequences == (INPUT,) and step.index > 0:
        first = network.steps[0]
        yield {(step.index, "in_offset"): first.in_offset, (step.index, "processors"): first.input_mask}
    if step.source_layers != step.layer.in_sequences:
        return  # it reads the input or the buffer, which no layer's keys move
    sources = [network.steps[index] for index in step.source_layers]
    yield from _reading_where_sources_write(step, sources)
    yield _writing_where_step_reads(step, sources)


def _agreements_with_buffer(network: Network, step: Step) -> Iterator[Edit]:
    buffer = network.buffer_layout
    if buffer is None:
        return
    layer = step.layer
    frame_bytes = WORD_BYTES * buffer.pixel_stride
    buffer_offset = WORD_BYTES * buffer.start
    if step.writes_buffer:
        first_written_frame = buffer.pixels - layer.buffer_insert if layer.buffer_insert else 0
        yield {
            (step.index, "out_offset"): buffer_offset + first_written_frame * frame_bytes,
            (step.index, "output_processors"): buffer.mask,
        }
    if BUFFER in layer.in_sequences:
        yield {
            (step.index, "in_offset"): buffer_offset + layer.buffer_shift * frame_bytes,
            (step.index, "processors"): buffer.mask,
        }


def _cropped_bytes(step: Step, source: Step) -> int:
    """The length of the rows that `in_crop` drops at the start."""
    cropped_pixels = step.layer.in_crop[0] * source.output_shape[2]
    return WORD_BYTES * cropped_pixels * source.output_layout.pixel_stride


def _reading_where_sources_write(step: Step, sources: list[Step]) -> Iterator[Edit]:
    mask = 0
    for source in sources:
        mask |= source.output_mask
    offset = min(source.out_offset for source in sources) + _cropped_bytes(step, sources[0])
    edit: Edit = {(step.index, "in_offset"): offset, (step.index, "processors"): mask}
    yield edit
    read_gap = (sources[0].layer.write_gap or 0) if len(sources) == 1 else 0
    yield edit | {(step.index, "read_gap"): read_gap}


def _writing_where_step_reads(step: Step, sources: list[Step]) -> Edit:
    """The sources lie in one of three ways: on processors side by side, one after the other, or interleaved."""
    all_channels = sum(source.output_channels for source in sources)
    is_eltwise = step.operands > 1
    are_side_by_side = not is_eltwise and all_channels == step.input_channels and all_channels <= PROCESSORS
    are_consecutive = not is_eltwise and len(sources) > 1 and sources[0].output_channels == step.input_channels

    edit: Edit = {}
    offset = step.in_offset - _cropped_bytes(step, sources[0])
    free_processors = masks.processors_in(step.input_mask)
    for source in sources:
        mask = step.input_mask
        write_gap = step.layer.read_gap or 0
        edit[source.index, "out_offset"] = offset
        if are_side_by_side:
            own_processors = free_processors[: source.output_channels]
            free_processors = free_processors[source.output_channels :]
            mask = sum(1 << processor for processor in own_processors) or 1  # a mask cannot be empty
        elif are_consecutive:
            offset += WORD_BYTES * source.output_pixels * source.output_passes
        else:
            write_gap = len(sources) - 1
            offset += WORD_BYTES
        edit[source.index, "output_processors"] = mask
        edit[source.index, "write_gap"] = write_gap
    return edit


# Moving tensors


@dataclass(frozen=True)
class _Group:
    """Tensors that can only move together, because some layer reads them together."""

    sources: set[int]
    readers: list[Step]

    @property
    def writing_layers(self) -> list[int]:
        return [source for source in self.sources if source >= 0]


def _group_of(network: Network, source: int) -> _Group:
    sources = {source}
    while True:
        readers = _readers_of(network, sources)
        all_they_read = {index for step in readers for index in step.layer.in_sequences}
        if all_they_read <= sources:
            return _Group(sources, readers)
        sources |= all_they_read


def _relocations(network: Network, fault: Fault) -> Iterator[Edit]:
    """The key that is blamed tells which tensor to move first, and whether to try masks or offsets first."""
    inputs = [source for source in fault.layer.in_sequences if source != BUFFER]
    if fault.key in ("out_offset", "output_processors", "output"):
        sources = [fault.layer.index, *fault.others, *inputs]
    else:
        sources = [*fault.others, *inputs, fault.layer.index]
    if fault.key in ("processors", "output_processors"):
        kinds_of_move = (_on_other_processors, _at_other_offsets)
    else:
        kinds_of_move = (_at_other_offsets, _on_other_processors)
    for moves in kinds_of_move:
        for source in _unique(sources):
            if source < len(network.steps):
                yield from moves(network, source)


def _at_other_offsets(network: Network, source: int) -> Iterator[Edit]:
    group = _group_of(network, source)
    if BUFFER in group.sources:
        return
    words = _words_of(network, group)
    length = len(words)
    for ring in rings_of(network):
        if ring.step.index == source + 1:  # the tensor is streamed, so it takes only this ring and a spare word
            length = ring.words + 1

    def moved(offset: int, new_start: int) -> int:
        return WORD_BYTES * (offset // WORD_BYTES + new_start - words.start)

    for start in _promising_starts(network, source, length):
        edit: Edit = {}
        for index in group.writing_layers:
            edit[index, "out_offset"] = moved(network.steps[index].out_offset, start)
        for reader in group.readers:
            edit[reader.index, "in_offset"] = moved(reader.in_offset, start)
        yield edit


def _words_of(network: Network, group: _Group) -> range:
    """From the group's first word to its last."""
    layouts = [network.steps[index].written_layout for index in group.writing_layers]
    if INPUT in group.sources:
        first = network.steps[0]
        layouts += [first.loaded_layout(operand) for operand in range(first.operands)]
    return range(min(layout.start for layout in layouts), max(layout.stop for layout in layouts))


def _promising_starts(network: Network, source: int, length: int) -> list[int]:
    """Words at which `length` words may well be free. The round numbers come first."""
    size = network.capacity.tensor_words
    occupied = _occupied_words(network)
    round_after_others = sorted(masks.round_up(words.stop, _ROUND_WORDS) for words in occupied)
    right_after_others = sorted(words.stop for words in occupied)
    right_before_others = [words.start - length for words in occupied]
    starts = [0, size // 2, *round_after_others, size - length, *right_after_others, *right_before_others]
    if source >= 0:
        starts.append(_safe_start_on_own_input(network.steps[source]))
    return _unique(start for start in starts if 0 <= start <= size - length)


def _occupied_words(network: Network) -> list[range]:
    """Every stretch of words that is used at some time, on any processor."""
    layouts = [network.steps[0].loaded_layout()]
    if network.buffer_layout:
        layouts.append(network.buffer_layout)
    layouts += [step.written_layout for step in network.steps]
    tensors = [range(layout.start, layout.stop) for layout in layouts]
    rings_with_margin = [range(ring.start - 1, ring.stop + 1) for ring in rings_of(network)]
    return tensors + rings_with_margin


def _safe_start_on_own_input(step: Step) -> int:
    """Just far enough below the layer's input that its output overwrites only what is no longer needed."""
    padding_rows, padding_columns = step.padding
    lagging_pixels = padding_rows * step.written_size[1] + padding_columns + 1
    return step.in_offset // WORD_BYTES - lagging_pixels * step.output_layout.pixel_stride


def _on_other_processors(network: Network, source: int) -> Iterator[Edit]:
    group = _group_of(network, source)
    for mask in _promising_masks(network, source):
        edit: Edit = {}
        for index in group.writing_layers:
            edit[index, "output_processors"] = mask
        for reader in group.readers:
            edit[reader.index, "processors"] = mask
        yield edit


def _promising_masks(network: Network, source: int) -> list[int]:
    if source == INPUT:
        first = network.steps[0]
        count = masks.processor_count(first.input_channels)
        lowest_mask = masks.one_per_instance(count) if first.reads_chw else masks.lowest_processors(count)
        present_mask = first.input_mask
        preferred = [fifo_mask(first)] if network.streaming_steps else []
    else:
        writer = network.steps[source]
        count = masks.processor_count(writer.output_channels)
        lowest_mask = masks.lowest_processors(count)
        present_mask = writer.output_mask
        preferred = [writer.input_mask] if source >= 0 else []
    present_instance = masks.first_processor(present_mask) // LANES
    shifted = [lowest_mask << (LANES * instance) for instance in (present_instance, *range(masks.INSTANCES))]
    return _unique(mask for mask in preferred + shifted if mask < 2**PROCESSORS and mask.bit_count() == count)
