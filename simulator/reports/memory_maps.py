"""Two pictures of a MAX7800x's placement: data memory over the layers, and weight memory over the processors.

In both, offsets run from left to right. Sizes are in pixels, unless they are named as words.
"""

import itertools
from collections.abc import Iterator
from xml.etree.ElementTree import Element

from bittrue.simulator.reports.markup import figure, tag
from bittrue.simulator.reports.plots import CHARACTER_WIDTH
from bittrue.targets.max7800x.placement.check import Placement
from bittrue.targets.max7800x.placement.extents import Extent, extents
from bittrue.targets.max7800x.placement.layout import WORD_BYTES
from bittrue.targets.max7800x.placement.masks import PROCESSORS, PROCESSORS_PER_QUADRANT, mask_text, processors_in
from bittrue.targets.max7800x.placement.weight_memory import WeightBlock

_LEFT = 130  # room for the labels of the rows
_TOP = 24  # room for the labels of the offsets
_WIDTH = 800
_LAYER_HEIGHT = 32  # in the map of data memory
_LAYER_GAP = 4
_PROCESSOR_HEIGHT = 7  # in the map of weight memory
_SMALLEST_BOX = 2
_AXIS_STEPS = 8
_LONGEST_LABEL = 18  # characters


def _colour(index: int) -> str:
    """Neighbours get hues that are far apart. Red is kept for faults."""
    return f"hsl({40 + index * 107 % 270} 55% 55%)"


def _processor_runs(mask: int) -> Iterator[tuple[int, int]]:
    """The first processor and the length of each run of neighbours in the mask."""
    numbered = enumerate(processors_in(mask))
    for _, run in itertools.groupby(numbered, key=lambda pair: pair[1] - pair[0]):  # which is constant within a run
        processors = [processor for _, processor in run]
        yield processors[0], len(processors)


def _box(left: float, top: float, width: float, height: float, tooltip: str = "", **style: object) -> Element:
    width = max(width, _SMALLEST_BOX)
    box = tag("rect", x=round(left, 1), y=round(top, 1), width=round(width, 1), height=round(height, 1), **style)
    if tooltip:
        box.append(tag("title", tooltip))
    return box


def _map(caption: str, offsets: list[str], height: int, marks: list[Element]) -> Element:
    """The marks, over a grid line for each of the evenly spaced offsets."""
    grid = []
    for index, label in enumerate(offsets):
        x = _LEFT + _WIDTH * index / _AXIS_STEPS
        grid.append(tag("line", x1=x, x2=x, y1=_TOP - 4, y2=_TOP + height, class_="axis", opacity=0.4))
        grid.append(tag("text", label, x=x, y=_TOP - 9, text_anchor="middle"))
    return figure(caption, _LEFT + _WIDTH + 30, _TOP + height, grid + marks)


def _x_of_word(word: int, memory_words: int) -> float:
    """An offset outside the memory is drawn at its edge."""
    return _LEFT + _WIDTH * min(max(word, 0), memory_words) / memory_words


def _y_of_layer(index: int) -> int:
    return _TOP + index * (_LAYER_HEIGHT + _LAYER_GAP)


def _layer_rows(placement: Placement) -> Iterator[Element]:
    faulty = {fault.layer.index for fault in placement.faults}
    for layer in placement.network.description.layers:
        top = _y_of_layer(layer.index)
        style = {"class_": "mark", "font_weight": "bold"} if layer.index in faulty else {}
        yield _box(_LEFT, top, _WIDTH, _LAYER_HEIGHT, class_="ground")
        yield tag("text", layer.label[-_LONGEST_LABEL:], x=_LEFT - 8, y=top + 20, text_anchor="end", **style)


def _tensor_boxes(extent: Extent, colour: str, memory_words: int) -> Iterator[Element]:
    left = _x_of_word(extent.start, memory_words)
    width = _x_of_word(extent.stop, memory_words) - left
    addresses = f"{WORD_BYTES * extent.start:#x} to {WORD_BYTES * extent.stop:#x}"
    tooltip = f"{extent.name}: {addresses} on {mask_text(extent.mask)}"
    for layer_index in extent.layers:
        opacity = 0.9 if layer_index == extent.layers[0] else 0.45
        for first, count in _processor_runs(extent.mask):
            top = _y_of_layer(layer_index) + first * _LAYER_HEIGHT / PROCESSORS
            height = max(count * _LAYER_HEIGHT / PROCESSORS, _SMALLEST_BOX)
            yield _box(left, top, width, height, tooltip, fill=colour, opacity=opacity)


def data_memory(placement: Placement) -> Element:
    network = placement.network
    memory_words = network.capacity.tensor_words
    marks = list(_layer_rows(placement))
    for index, extent in enumerate(extents(network)):
        marks += _tensor_boxes(extent, _colour(index), memory_words)
    for fault in placement.faults:
        top = _y_of_layer(fault.layer.index)
        marks.append(_box(_LEFT, top, _WIDTH, _LAYER_HEIGHT, fault.cause, class_="fault"))
        if fault.word is not None:
            x = _x_of_word(fault.word, memory_words)
            y = top + _LAYER_HEIGHT / 2
            marks.append(tag("circle", tag("title", fault.cause), cx=x, cy=y, r=6, class_="mark"))
    offsets = [f"{WORD_BYTES * memory_words * step // _AXIS_STEPS:#x}" for step in range(_AXIS_STEPS + 1)]
    caption = (
        "Offsets run across. Each layer has a row, with processors 0 to 63 from top to bottom. A tensor is strong "
        "where it is written, and pale while it is still needed. Red marks a fault."
    )
    return _map(caption, offsets, _y_of_layer(len(network.steps)) - _TOP, marks)


def _y_of_processor(processor: int) -> int:
    return _TOP + processor * _PROCESSOR_HEIGHT


def _weight_boxes(block: WeightBlock, colour: str, word_width: float) -> Iterator[Element]:
    label = block.step.layer.label
    left = _LEFT + block.start * word_width
    width = block.words * word_width
    tooltip = f"{label}: {block.words} words from {block.start}"
    for first, count in _processor_runs(block.step.input_mask):
        top = _y_of_processor(first)
        height = count * _PROCESSOR_HEIGHT
        yield _box(left, top, width, height, tooltip, fill=colour, opacity=0.8)
        has_room_for_label = width > CHARACTER_WIDTH * len(label) and count > 1
        if has_room_for_label:
            yield tag("text", label, x=left + width / 2, y=top + height / 2 + 4, text_anchor="middle")


def weight_memory(placement: Placement) -> Element:
    memory = placement.network.capacity.memory
    word_width = _WIDTH / memory.first_weight_words
    marks = []
    for processor in range(PROCESSORS):
        is_first_of_quadrant = processor % PROCESSORS_PER_QUADRANT == 0
        words = memory.first_weight_words if is_first_of_quadrant else memory.weight_words
        top = _y_of_processor(processor)
        marks.append(_box(_LEFT, top, words * word_width, _PROCESSOR_HEIGHT, class_="ground"))
        if processor % 8 == 0:
            marks.append(tag("text", f"processor {processor}", x=_LEFT - 8, y=top + 8, text_anchor="end"))
    for layer_index, block in placement.weights.blocks.items():
        if layer_index == block.step.layer.index:  # a shared block is drawn once, for its first layer
            marks += _weight_boxes(block, _colour(layer_index + 1), word_width)
    for fault in placement.weights.faults:
        tooltip = f"{fault.layer.label}: {fault.cause}"
        for first, count in _processor_runs(placement.network.steps[fault.layer.index].input_mask):
            marks.append(
                _box(_LEFT, _y_of_processor(first), _WIDTH, count * _PROCESSOR_HEIGHT, tooltip, class_="fault")
            )
    offsets = [str(memory.first_weight_words * step // _AXIS_STEPS) for step in range(_AXIS_STEPS + 1)]
    caption = "Words of 9 bytes run across. Red marks the processors of a layer whose weights find no room."
    return _map(caption, offsets, PROCESSORS * _PROCESSOR_HEIGHT, marks)
