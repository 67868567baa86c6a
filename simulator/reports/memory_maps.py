"""The page of `inspect`: data memory over the layers, and weight memory over the processors."""

import itertools
from collections.abc import Iterator
from xml.etree.ElementTree import Element

from bittrue.files import sizes_text
from bittrue.simulator.analysis.inspection import Inspection
from bittrue.simulator.reports.html import table
from bittrue.simulator.reports.plots import figure, tag
from bittrue.targets.max7800x.placement.check import Placement
from bittrue.targets.max7800x.placement.extents import extents
from bittrue.targets.max7800x.placement.masks import PROCESSORS, PROCESSORS_PER_QUADRANT, mask_text, processors_in

_LEFT, _TOP, _WIDTH = 130, 24, 800
_ROW, _PROCESSOR = 32, 7  # pixels for a layer, whose row has its 16 instances one below the other


def _colour(index: int) -> str:
    """Red is kept for faults."""
    return f"hsl({40 + index * 107 % 270} 55% 55%)"


def _runs(numbers: list[int]) -> Iterator[tuple[int, int]]:
    """The first and the length of each."""
    for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        found = [number for _, number in run]
        yield found[0], len(found)


def _box(x: float, y: float, width: float, height: float, hint: str = "", **more: object) -> Element:
    sizes = {"x": x, "y": y, "width": max(width, 2), "height": height}
    return tag("rect", *[tag("title", hint)] * bool(hint), **{key: round(x, 1) for key, x in sizes.items()}, **more)


def _axis(labels: list[str], height: int) -> Iterator[Element]:
    for index, label in enumerate(labels):
        x = _LEFT + _WIDTH * index / (len(labels) - 1)
        yield tag("line", x1=x, x2=x, y1=_TOP - 4, y2=_TOP + height, class_="axis", opacity=0.4)
        yield tag("text", label, x=x, y=_TOP - 9, text_anchor="middle")


def _data_memory(placement: Placement) -> Element:
    network = placement.network
    size, marks = network.capacity.tensor_words, []
    faulty = {fault.layer.index for fault in placement.faults}

    def x_of(word: int) -> float:
        return _LEFT + _WIDTH * min(max(word, 0), size) / size

    def y_of(layer: int) -> int:
        return _TOP + layer * (_ROW + 4)

    for layer in network.description.layers:
        style = {"class_": "mark", "font_weight": "bold"} if layer.index in faulty else {}
        marks.append(_box(_LEFT, y_of(layer.index), _WIDTH, _ROW, class_="ground"))
        marks.append(tag("text", layer.label[-18:], x=_LEFT - 8, y=y_of(layer.index) + 20, text_anchor="end", **style))
    for index, extent in enumerate(extents(network)):
        left, width = x_of(extent.start), x_of(extent.stop) - x_of(extent.start)
        hint = f"{extent.name}: {4 * extent.start:#x} to {4 * extent.stop:#x} on {mask_text(extent.mask)}"
        for layer_index, (first, count) in itertools.product(extent.layers, _runs(processors_in(extent.mask))):
            top, height = y_of(layer_index) + first * _ROW / PROCESSORS, max(count * _ROW / PROCESSORS, 2)
            strength = 0.9 if layer_index == extent.layers[0] else 0.45
            marks.append(_box(left, top, width, height, hint, fill=_colour(index), opacity=strength))
    for fault in placement.faults:
        y = y_of(fault.layer.index)
        marks.append(_box(_LEFT, y, _WIDTH, _ROW, fault.cause, class_="fault"))
        if fault.word is not None:
            marks.append(
                tag("circle", tag("title", fault.cause), cx=x_of(fault.word), cy=y + _ROW / 2, r=6, class_="mark")
            )
    height = y_of(len(network.steps)) - _TOP
    caption = (
        "Offsets run across. Each layer has a row, with processors 0 to 63 from top to bottom. A tensor is strong "
        "where it is written, and pale while it is still needed. Red marks a fault."
    )
    return figure(
        caption, _LEFT + _WIDTH + 30, _TOP + height, [*_axis([f"{size * i // 2:#x}" for i in range(9)], height), *marks]
    )


def _weight_memory(placement: Placement) -> Element:
    memory, marks = placement.network.capacity.memory, []
    scale, height = _WIDTH / memory.first_weight_words, PROCESSORS * _PROCESSOR
    for processor in range(PROCESSORS):
        words, y = (
            memory.weight_words if processor % PROCESSORS_PER_QUADRANT else memory.first_weight_words,
            _TOP + processor * _PROCESSOR,
        )
        marks.append(_box(_LEFT, y, words * scale, _PROCESSOR, class_="ground"))
        if not processor % 8:
            marks.append(tag("text", f"processor {processor}", x=_LEFT - 8, y=y + 8, text_anchor="end"))
    for index, block in placement.weights.blocks.items():
        label, x, width = block.step.layer.label, _LEFT + block.start * scale, block.words * scale
        for first, count in _runs(processors_in(block.step.input_mask)) if index == block.step.layer.index else ():
            y, hint = _TOP + first * _PROCESSOR, f"{label}: {block.words} words from {block.start}"
            marks.append(_box(x, y, width, count * _PROCESSOR, hint, fill=_colour(index + 1), opacity=0.8))
            if width > 7 * len(label) and count > 1:
                marks.append(
                    tag("text", label, x=x + width / 2, y=y + count * _PROCESSOR / 2 + 4, text_anchor="middle")
                )
    for fault in placement.weights.faults:
        for first, count in _runs(processors_in(placement.network.steps[fault.layer.index].input_mask)):
            hint = f"{fault.layer.label}: {fault.cause}"
            marks.append(_box(_LEFT, _TOP + first * _PROCESSOR, _WIDTH, count * _PROCESSOR, hint, class_="fault"))
    axis = _axis([str(memory.first_weight_words * i // 8) for i in range(9)], height)
    caption = "Words of 9 bytes run across. Red marks the processors of a layer whose weights find no room."
    return figure(caption, _LEFT + _WIDTH + 30, _TOP + height, [*axis, *marks])


def sections(result: Inspection) -> Iterator[Element]:
    fits = not result.violations
    yield tag("p", f"{'Fits' if fits else 'Does not fit'} the {result.device.name}.", class_="good" if fits else "bad")
    yield tag("ul", *(tag("li", result.words(x), class_="bad") for x in result.violations))
    yield from (tag("p", line) for line in (*(result.placement.summary() if result.placement else ()), *result.notes))
    if result.placement:
        yield from (tag("h2", "Data memory"), _data_memory(result.placement))
        if result.placement.bias_bytes:
            yield from (tag("h2", "Weight memory"), _weight_memory(result.placement))
    yield tag("h2", "Layers")
    rows = [
        (x.name, x.operation, sizes_text(x.output_shape), f"{x.weight_bytes:,}", f"{x.cycles:,}" if x.cycles else "")
        for x in result.rows
    ]
    yield table(["layer", "operation", "output", "weight bytes", "cycles"], rows)
