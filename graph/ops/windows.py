"""The geometry of a window that slides over an image or a sequence, for convolutions and pooling."""

from collections.abc import Sequence

from bittrue.files import InputError
from bittrue.files.values import Shape
from bittrue.graph.ops.value import Value

Widths = tuple[tuple[int, int], ...]  # of padding: before and after, for each axis


def same_padding(sizes: Sequence[int], spans: Sequence[int], stride: Sequence[int]) -> Widths:
    """The padding that gives `ceil(size / stride)` results on each axis. An odd row or column goes at the end."""
    widths = []
    for size, span, step in zip(sizes, spans, stride):
        last_start = (size - 1) // step * step
        total = max(last_start + span - size, 0)
        widths.append((total // 2, total - total // 2))
    return tuple(widths)


def padded_sizes(sizes: Shape, widths: Widths) -> Shape:
    return tuple(before + size + after for size, (before, after) in zip(sizes, widths))


def require_spatial_axes(value: Value, count: int) -> None:
    if len(value.shape) != count + 1:
        wanted = "(channels, length)" if count == 1 else "(channels, height, width)"
        raise InputError(
            f"takes a batch of {wanted}, but each of its inputs has shape {value.shape}.", subject="operand"
        )


def window_positions(sizes: Shape, window: Shape, stride: Shape, dilation: Shape) -> Shape:
    """How many times the window fits along each axis."""
    counts = []
    for size, taps, step, gap in zip(sizes, window, stride, dilation):
        span = gap * (taps - 1) + 1
        counts.append((size - span) // step + 1)
    if min(counts) < 1:
        raise InputError(f"its window {window} does not fit in its input of size {sizes}.", "Is the sample too small?")
    return tuple(counts)
