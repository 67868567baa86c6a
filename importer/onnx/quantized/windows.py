"""The attributes of a window that slides over an image or a sequence, as ONNX gives them."""

from typing import NamedTuple

from bittrue.files import InputError
from bittrue.files.values import Shape, check_size
from bittrue.graph.ops import Widths, same_padding
from bittrue.graph.ops.windows import padded_sizes
from bittrue.importer.onnx.quantized.call import Call
from bittrue.importer.onnx.quantized.tensors import NotExactError

_MOST_TAPS = 2**16


class Window(NamedTuple):
    stride: Shape
    dilation: Shape
    spans: Shape  # from the first tap to the last
    padding: Widths  # that the attribute `pads` gives


def image_sizes(call: Call) -> Shape:
    """The spatial sizes of the first operand."""
    shape = call.shape()
    if len(shape) not in (3, 4):
        raise NotExactError(f"it has {len(shape) - 2} spatial axes, and bittrue takes one or two")
    if shape[0] != 1:
        raise NotExactError("it takes several images for each input. Give it one")
    return shape[2:]


def window_of(call: Call, kernel: Shape) -> Window:
    rank = len(kernel)
    stride = tuple(call.attributes.get("strides", [1] * rank))
    dilation = tuple(call.attributes.get("dilations", [1] * rank))
    pads = call.attributes.get("pads", [0] * 2 * rank)
    if not len(image_sizes(call)) == len(stride) == len(dilation) == len(pads) / 2 == rank:
        raise InputError("its kernel, strides, dilations and pads do not have one entry for each spatial axis.")
    if min(*kernel, *stride, *dilation) < 1 or min(pads) < 0:
        raise InputError("its kernel, strides or dilations are below 1, or its pads below 0.")
    if kernel[0] * (kernel[-1] if rank > 1 else 1) > _MOST_TAPS:
        raise InputError(f"its window of {kernel} is past the limit of {_MOST_TAPS:,} values.")
    spans = tuple(gap * (taps - 1) + 1 for taps, gap in zip(kernel, dilation))
    return Window(stride, dilation, spans, tuple(zip(pads[:rank], pads[rank:])))


def _with_last_window(size: int, width: tuple[int, int], span: int, step: int) -> tuple[int, int]:
    """`ceil_mode` adds a window that reaches past the padding, unless it would start in the padding."""
    before, after = width
    unread = (before + size + after - span) % step
    start = before + size + after - span - unread + step
    return (before, after + step - unread) if unread and start < before + size else width


def padding_of(call: Call, window: Window) -> Widths:
    """With `auto_pad` and `ceil_mode` worked out."""
    sizes = image_sizes(call)
    mode = call.attributes.get("auto_pad", "NOTSET")
    widths = window.padding
    if mode.startswith("SAME"):
        is_pooling = call.kind != "Conv"
        if max(window.dilation) > 1 or (is_pooling and any(k < s for k, s in zip(window.spans, window.stride))):
            raise NotExactError("the runtime departs from ONNX for `auto_pad` with this window. Give it explicit pads")
        widths = same_padding(sizes, window.spans, window.stride)
        if mode == "SAME_LOWER":
            widths = tuple((after, before) for before, after in widths)
    if call.attributes.get("ceil_mode"):
        widths = tuple(map(_with_last_window, sizes, widths, window.spans, window.stride))
    check_size((call.shape()[1], *padded_sizes(sizes, widths)))
    return widths
