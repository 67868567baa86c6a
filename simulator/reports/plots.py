"""Small SVG plots. They are built as element trees, so no name can become markup."""

import math
from collections.abc import Mapping, Sequence
from xml.etree.ElementTree import Element

import numpy as np
from numpy.typing import NDArray

from bittrue.simulator.reports.junit import visible

_MOST_CELLS = 64  # along an axis of the map


def tag(name: str, /, *children: Element | str, **attributes: object) -> Element:
    element = Element(name, {key.rstrip("_").replace("_", "-"): visible(value) for key, value in attributes.items()})
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + visible(child)
        else:
            element.text = (element.text or "") + visible(child)
    return element


def figure(caption: str, width: float, height: float, marks: Sequence[Element]) -> Element:
    picture = tag(
        "svg", *marks, width=width, height=height, viewBox=f"0 0 {width} {height}", role="img", aria_label=caption
    )
    return tag("figure", picture, tag("figcaption", caption))


def histogram(counts: Mapping[int, int], reach: int) -> Element:
    """`reach` is the outermost bin, which also holds all that lies beyond."""
    widest, tallest = max(3, *map(abs, counts)), max(counts.values())
    pitch, marks = 400 / (2 * widest + 1), [tag("line", x1=20, x2=420, y1=170, y2=170, class_="axis")]
    for index, step in enumerate(range(-widest, widest + 1)):
        x, mark = 20 + index * pitch, "≤" if step == -reach else "≥" if step == reach else ""
        label = f"{mark}{step:+d}" if step else "0"
        if count := counts.get(step):
            height = max(1.0, 150 * count / tallest)
            hint = tag("title", f"{label}: {count:,} values")
            marks.append(tag("rect", hint, x=x + 1, y=170 - height, width=pitch - 2, height=height, class_="mark"))
        if count == tallest:
            marks.append(tag("text", f"{count:,}", x=x + pitch / 2, y=14, text_anchor="middle"))
        if step % math.ceil(widest / 4) == 0:
            marks.append(tag("text", label, x=x + pitch / 2, y=186, text_anchor="middle"))
    return figure("Differing values, by actual minus expected", 440, 192, marks)


def _grid(counts: NDArray[np.int64], caption: str) -> Element:
    steps = [math.ceil(size / _MOST_CELLS) for size in counts.shape]
    for axis, step in enumerate(steps):
        counts = np.add.reduceat(counts, range(0, counts.shape[axis], step), axis)
    rows, columns = counts.shape
    side = min(24, 400 // columns, 192 // rows)
    marks = [tag("rect", width=columns * side, height=rows * side, class_="ground")]
    for row, column in np.argwhere(counts).tolist():
        hint = tag("title", f"at {row * steps[0]}, {column * steps[1]}: {counts[row, column]:,}")
        strength = round(0.25 + 0.75 * counts[row, column] / counts.max(), 2)
        marks.append(
            tag("rect", hint, x=column * side, y=row * side, width=side, height=side, opacity=strength, class_="mark")
        )
    return figure(caption, columns * side, rows * side, marks)


def maps(positions: NDArray[np.int64]) -> list[Element]:
    """Where a tensor differs, over all inputs. Darker is more often."""
    positions = np.atleast_1d(positions)
    by_channel = _grid(positions.reshape(len(positions), -1).sum(1)[None], f"Where: channels 0 to {len(positions) - 1}")
    if positions.ndim == 1:
        return [by_channel]
    if positions.ndim == 2:
        return [_grid(positions, "Where: channels down, positions across")]
    return [
        _grid(positions.reshape(-1, *positions.shape[-2:]).sum(0), "Where: rows and columns, over all channels"),
        by_channel,
    ]


def bars(caption: str, series: Sequence[str], rows: Mapping[str, Sequence[float | None]]) -> Element:
    """A group of horizontal bars for each row. Infinity is drawn to the edge."""
    finite = [x for row in rows.values() for x in row if x is not None and math.isfinite(x)]
    left, top = 20 + 7 * min(40, max(map(len, rows))), max([10.0, *finite])
    pitch, marks = 13 * len(series) + 10, []
    for index, name in enumerate(series):
        marks.append(tag("rect", x=left + 160 * index, y=2, width=11, height=11, class_=f"series{index}"))
        marks.append(tag("text", name, x=left + 160 * index + 16, y=12))
    for row, (name, values) in enumerate(rows.items()):
        y = 28 + row * pitch
        marks.append(tag("text", name[-40:], x=left - 8, y=y + pitch / 2 - 2, text_anchor="end"))
        for index, value in enumerate(values):
            if value is not None:
                width = 440 * min(max(value / top, 0), 1)
                marks.append(tag("rect", x=left, y=y + 13 * index, width=width, height=11, class_=f"series{index}"))
                marks.append(tag("text", f"{value:.1f}", x=left + width + 4, y=y + 13 * index + 10))
    return figure(caption, left + 500, 28 + len(rows) * pitch, marks)
