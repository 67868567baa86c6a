"""Layers that write over memory that is, or was, in use.

Two separate questions are answered here. `faults` asks whether a layer really destroys its own input too early: it
writes its pixels row by row, and may write a word only after the last output pixel that needs it.
`needs_overlap_option` asks whether the generator's own, cruder test objects, which `--overlap-data` turns off.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from bittrue.targets.max7800x.placement.fault import Fault
from bittrue.targets.max7800x.placement.layout import WORD_BYTES, Indices
from bittrue.targets.max7800x.placement.masks import INSTANCES, LANES, instances_in, spanned_instances
from bittrue.targets.max7800x.placement.steps import Network, Step

_NEVER_READ = -1  # in place of the number of an output pixel


def faults(step: Step, network: Network) -> Iterator[Fault]:
    if instances_in(step.input_mask).isdisjoint(spanned_instances(step.output_mask)):
        return
    last_reader_of_pixel = _last_readers(step)
    last_reader_of_word = np.full(network.capacity.tensor_words, _NEVER_READ)
    for operand in range(step.operands):
        np.maximum.at(last_reader_of_word, step.read_layout(operand).words(), last_reader_of_pixel[:, None])

    written_words = step.written_layout.words()
    writing_pixel = np.arange(len(written_words))[:, None]
    is_too_early = last_reader_of_word[written_words] >= writing_pixel
    if not is_too_early.any():
        return
    pixel, word_of_pixel = np.unravel_index(is_too_early.argmax(), is_too_early.shape)
    word = int(written_words[pixel, word_of_pixel])
    cause = (
        f"it writes over its own input, which lies from {step.in_offset:#x} to {WORD_BYTES * step.read_stop:#x}: "
        f"output pixel {pixel} goes to {WORD_BYTES * word:#x}, "
        f"which pixel {last_reader_of_word[word]} still has to read."
    )
    yield Fault(step.layer, "out_offset", cause, word=word)


def _last_readers(step: Step) -> Indices:
    """For each pixel of the input, the number of the last output pixel that needs it."""

    def along(axis: int) -> Indices:
        pooled_position = np.arange(step.input_size[axis]) // step.pool.stride[axis]
        last_reader = pooled_position * step.upsampling + step.padding[axis]
        return np.minimum(last_reader, step.written_size[axis] - 1)

    last_readers = along(0)[:, None] * step.written_size[1] + along(1)
    return last_readers.ravel()[: step.input_pixels]  # the last row of a folded input may be incomplete


def needs_overlap_option(network: Network) -> bool:
    """The generator guards all outputs, and the previous layer's result or the input, even if that is dead."""
    guarded = _guarded_input(network)
    outputs = np.zeros_like(guarded)
    for step in network.steps[len(network.streaming_steps) :]:
        instances, words = _words_the_generator_marks(step)
        if guarded[instances, words].any():
            return True
        guarded = outputs.copy()
        guarded[instances, words] = True
        if step.layer.output:
            outputs = guarded
    return False


def _guarded_input(network: Network) -> NDArray[np.bool_]:
    """By instance and word, where the generator believes the input to lie."""
    guarded = np.zeros((INSTANCES, network.capacity.tensor_words), bool)
    first = network.steps[0]
    if first.layer.streaming:
        return guarded
    # The generator forgets in_offset for the channels after the first pass.
    is_in_later_pass = np.arange(first.input_channels)[:, None] >= first.input_mask.bit_count()
    forgotten_offset = np.where(is_in_later_pass, first.in_offset // WORD_BYTES, 0)
    for operand in range(first.operands):
        cells = first.loaded_layout(operand).cells()
        guarded[cells.instance, cells.word - forgotten_offset] = True
    return guarded


def _words_the_generator_marks(step: Step) -> tuple[Indices, Indices]:
    """The instances and words that the generator believes a layer to write."""
    output = step.output_layout
    cells = output.cells()
    if not step.is_wide:
        return cells.instance, cells.word
    # For a wide output it marks up to four words in each instance, from the first on, whichever lanes are used.
    lane = (cells.word[:, :1] - output.start) % LANES
    first_word = cells.word - lane
    marked_words = [first_word + index for index in range(min(LANES, step.output_channels))]
    return cells.instance, np.concatenate(marked_words, axis=1)
