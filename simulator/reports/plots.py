"""Small SVG plots: a histogram of differences, maps of where they lie, and bars. All sizes are in pixels."""

import math
from collections.abc import Mapping, Sequence
from xml.etree.ElementTree import Element

import numpy as np
from numpy.typing import NDArray

from bittrue.simulator.reports.markup import figure, tag

_PLOT_WIDTH = 400  # of a histogram's bins together, and the most for a map

_HISTOGRAM_MARGIN = 20
_HISTOGRAM_BASELINE = 170
_TALLEST_BIN = 150

_MOST_CELLS = 64  # along an axis of a map
_LARGEST_CELL = 24
_MAP_HEIGHT = 192

_LONGEST_BAR = 440
_BAR_THICKNESS = 11
_BAR_PITCH = 13
_LEGEND_HEIGHT = 28
_LEGEND_PITCH = 160
_LONGEST_NAME = 40  # characters
CHARACTER_WIDTH = 7


def _bin_label(difference: int, reach: int) -> str:
    if difference == 0:
        return "0"
    if difference == -reach:
        return f"≤{difference:+d}"
    if difference == reach:
        return f"≥{difference:+d}"
    return f"{difference:+d}"


def histogram(counts: Mapping[int, int], reach: int) -> Element:
    """`counts` are by the difference. `reach` is the outermost bin, which also holds all that lies beyond."""
    widest = max(3, *(abs(difference) for difference in counts))
    tallest = max(counts.values())
    pitch = _PLOT_WIDTH / (2 * widest + 1)
    label_step = math.ceil(widest / 4)
    baseline = _HISTOGRAM_BASELINE
    right = _HISTOGRAM_MARGIN + _PLOT_WIDTH
    marks = [tag("line", x1=_HISTOGRAM_MARGIN, x2=right, y1=baseline, y2=baseline, class_="axis")]
    for index, difference in enumerate(range(-widest, widest + 1)):
        left = _HISTOGRAM_MARGIN + index * pitch
        middle = left + pitch / 2
        label = _bin_label(difference, reach)
        count = counts.get(difference)
        if count:
            height = max(1.0, _TALLEST_BIN * count / tallest)
            tooltip = tag("title", f"{label}: {count:,} values")
            top = baseline - height
            marks.append(tag("rect", tooltip, x=left + 1, y=top, width=pitch - 2, height=height, class_="mark"))
        if count == tallest:
            marks.append(tag("text", f"{count:,}", x=middle, y=14, text_anchor="middle"))
        if difference % label_step == 0:
            marks.append(tag("text", label, x=middle, y=baseline + 16, text_anchor="middle"))
    return figure("Differing values, by actual minus expected", right + _HISTOGRAM_MARGIN, baseline + 22, marks)


def _heat_map(counts: NDArray[np.int64], caption: str) -> Element:
    """Of a matrix. If it is large, each cell sums a block of it."""
    block = [math.ceil(size / _MOST_CELLS) for size in counts.shape]
    for axis, step in enumerate(block):
        counts = np.add.reduceat(counts, range(0, counts.shape[axis], step), axis)
    rows, columns = counts.shape
    side = min(_LARGEST_CELL, _PLOT_WIDTH // columns, _MAP_HEIGHT // rows)
    marks = [tag("rect", width=columns * side, height=rows * side, class_="ground")]
    for row, column in np.argwhere(counts).tolist():
        count = counts[row, column]
        tooltip = tag("title", f"at {row * block[0]}, {column * block[1]}: {count:,}")
        opacity = round(0.25 + 0.75 * count / counts.max(), 2)
        marks.append(
            tag("rect", tooltip, x=column * side, y=row * side, width=side, height=side, opacity=opacity, class_="mark")
        )
    return figure(caption, columns * side, rows * side, marks)


def maps(positions: NDArray[np.int64]) -> list[Element]:
    """Where a tensor differs. `positions` counts the differences at each element, with the channels first."""
    positions = np.atleast_1d(positions)
    if positions.ndim == 2:
        return [_heat_map(positions, "Where: channels down, positions across")]
    channels = len(positions)
    per_channel = positions.reshape(channels, -1).sum(axis=1)
    channel_map = _heat_map(per_channel[None], f"Where: channels 0 to {channels - 1}")
    if positions.ndim == 1:
        return [channel_map]
    per_pixel = positions.reshape(-1, *positions.shape[-2:]).sum(axis=0)
    return [_heat_map(per_pixel, "Where: rows and columns, over all channels"), channel_map]


def _bar(left: float, top: float, length: float, series_index: int) -> Element:
    return tag("rect", x=left, y=top, width=length, height=_BAR_THICKNESS, class_=f"series{series_index}")


def bars(caption: str, series: Sequence[str], rows: Mapping[str, Sequence[float | None]]) -> Element:
    """A group of horizontal bars for each row, one for each of the series. Infinity is drawn to the edge."""
    finite = [value for values in rows.values() for value in values if value is not None and math.isfinite(value)]
    full_scale = max([10.0, *finite])
    longest_name = min(_LONGEST_NAME, max(len(name) for name in rows))
    left = 20 + CHARACTER_WIDTH * longest_name
    group_height = _BAR_PITCH * len(series) + 10
    marks = []
    for index, name in enumerate(series):
        legend_left = left + _LEGEND_PITCH * index
        marks.append(_bar(legend_left, 2, _BAR_THICKNESS, index))
        marks.append(tag("text", name, x=legend_left + 16, y=12))
    for row, (name, values) in enumerate(rows.items()):
        group_top = _LEGEND_HEIGHT + row * group_height
        marks.append(
            tag("text", name[-_LONGEST_NAME:], x=left - 8, y=group_top + group_height / 2 - 2, text_anchor="end")
        )
        for index, value in enumerate(values):
            if value is None:
                continue
            top = group_top + _BAR_PITCH * index
            length = _LONGEST_BAR * min(max(value / full_scale, 0), 1)
            marks.append(_bar(left, top, length, index))
            marks.append(tag("text", f"{value:.1f}", x=left + length + 4, y=top + 10))
    return figure(caption, left + _LONGEST_BAR + 60, _LEGEND_HEIGHT + len(rows) * group_height, marks)
