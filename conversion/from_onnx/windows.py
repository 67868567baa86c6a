"""ONNX's convolutions and pooling, with their padding.

A kernel's "span" is the number of input values that it reaches across, with its dilation. "Widths" are the amounts of
padding before and after each spatial axis.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from bittrue.conversion.from_onnx.call import Call
from bittrue.conversion.from_torch.arguments import PoolKind, spans_of
from bittrue.files import UnsupportedError
from bittrue.files.values import Shape
from bittrue.graph.ops import Widths, same_padding


@dataclass(frozen=True)
class _Geometry:
    stride: Shape
    dilation: Shape
    spans: Shape

    @classmethod
    def of(cls, call: Call, kernel: Sequence[int]) -> "_Geometry":
        ones = [1] * len(kernel)
        dilation = tuple(call.get("dilations", ones))
        return cls(tuple(call.get("strides", ones)), dilation, spans_of(kernel, dilation))


def _listed_widths(call: Call, axes: int) -> Widths:
    pads = call.get("pads", [0] * 2 * axes)
    return tuple(zip(pads[:axes], pads[axes:]))


def _widths(call: Call, geometry: _Geometry) -> Widths:
    mode = call.get("auto_pad", "NOTSET")
    if not mode.startswith("SAME"):
        return _listed_widths(call, len(geometry.spans))
    widths = same_padding(call.x.shape[2:], geometry.spans, geometry.stride)
    return widths if mode == "SAME_UPPER" else tuple((more, less) for less, more in widths)


def padded(x: Tensor, widths: Widths, mode: str = "constant", value: float | None = None) -> Tensor:
    """`widths` are those of the last axes."""
    return functional.pad(x, [side for width in reversed(widths) for side in width], mode, value)


def _unit_axis(call: Call, kernel: Sequence[int]) -> int | None:
    """Keras writes a 1D layer as a 2D one, on an image of one row or column. Returns the spatial axis to drop."""
    sizes = call.x.shape[2:]
    if len(kernel) != 2 or sizes.count(1) != 1:
        return None
    axis = sizes.index(1)
    return axis if kernel[axis] == 1 and not any(_listed_widths(call, 2)[axis]) else None


def _as_sequence(call: Call, unit_axis: int, compute: Callable[[Call], Tensor]) -> Tensor:
    """What `compute` gives without this spatial axis, which the input and any weight have."""
    kept_axis = 1 - unit_axis
    attributes = {
        name: value[kept_axis::2] if isinstance(value, list) else value for name, value in call.attributes.items()
    }
    squeezed = [operand.squeeze(2 + unit_axis) for operand in call.operands[:2]]
    result = compute(replace(call, operands=[*squeezed, *call.operands[2:]], attributes=attributes))
    return result.unsqueeze(2 + unit_axis)


# Convolutions


def conv(call: Call) -> Tensor:
    kernel = call.operands[1].shape[2:]
    unit_axis = _unit_axis(call, kernel)
    if unit_axis is not None:
        return _as_sequence(call, unit_axis, conv)
    geometry = _Geometry.of(call, kernel)
    widths = _widths(call, geometry)
    x = call.x
    padding = [before for before, _ in widths]
    if any(before != after for before, after in widths):  # torch pads both sides alike
        x = padded(x, widths)
        padding = [0] * len(widths)
    convolve = getattr(functional, f"conv{len(kernel)}d")
    groups = call.get("group", 1)
    return convolve(x, call.weight(0), call.tensor(2), geometry.stride, padding, geometry.dilation, groups)


def _cropped_widths(call: Call, geometry: _Geometry, extras: Sequence[int]) -> Widths:
    """What a transposed convolution takes off its whole result. `extras` are its output padding."""
    axes = len(geometry.spans)
    sizes = call.x.shape[2:]
    mode = call.get("auto_pad", "NOTSET")
    wanted_sizes = call.get("output_shape")
    if not wanted_sizes and mode.startswith("SAME"):
        wanted_sizes = [size * step for size, step in zip(sizes, geometry.stride)]
    if not wanted_sizes:
        return _listed_widths(call, axes)
    widths = []
    for size, step, span, extra, wanted in zip(sizes, geometry.stride, geometry.spans, extras, wanted_sizes[-axes:]):
        total = (size - 1) * step + span + extra - wanted
        before = max(total // 2 if mode == "SAME_UPPER" else total - total // 2, 0)
        widths.append((before, total - before))
    return tuple(widths)


def conv_transpose(call: Call) -> Tensor:
    """torch crops both sides alike. Its output padding gives back less than a stride at the end, and slices do more."""
    weight = call.weight(1)
    axes = weight.ndim - 2
    geometry = _Geometry.of(call, weight.shape[2:])
    extras = call.get("output_padding", [0] * axes)
    widths = _cropped_widths(call, geometry, extras)
    padding = []
    output_padding = []
    kept = []
    for (before, after), extra, step in zip(widths, extras, geometry.stride):
        both_sides = max(min(before, after - extra + step - 1), 0)
        given_back = both_sides + extra - after
        padding.append(both_sides)
        output_padding.append(max(given_back, 0))
        kept.append(slice(before - both_sides, given_back if given_back < 0 else None))
    convolve = getattr(functional, f"conv_transpose{axes}d")
    groups = call.get("group", 1)
    y = convolve(call.x, weight, call.tensor(2), geometry.stride, padding, output_padding, groups, geometry.dilation)
    return y[:, :, *kept]


# Pooling


def _ceil_mode_pads_so(sizes: Sequence[int], widths: Widths, geometry: _Geometry) -> bool:
    """Whether torch, padding both sides as the first, gets the same windows with `ceil_mode`."""
    for size, (before, after), span, step in zip(sizes, widths, geometry.spans, geometry.stride):
        last_window = (size + before + after - span) // step
        last_window_in_torch = math.ceil((size + 2 * before - span) / step)
        if before > span // 2 or last_window != last_window_in_torch:
            return False
    return True


def pool(call: Call, kind: PoolKind) -> Tensor:
    window = call.get("kernel_shape")
    unit_axis = _unit_axis(call, window)
    if unit_axis is not None:
        return _as_sequence(call, unit_axis, functools.partial(pool, kind=kind))
    geometry = _Geometry.of(call, window)
    widths = _widths(call, geometry)
    ceil_mode = bool(call.get("ceil_mode"))
    counts_padding = bool(call.get("count_include_pad"))
    if kind == "avg" and max(geometry.dilation) > 1:
        raise UnsupportedError("it is a dilated average, which neither target has. Pool without dilation.")

    def pooled(x: Tensor, padding: Sequence[int], ceil_mode: bool) -> Tensor:
        options = (geometry.dilation, ceil_mode) if kind == "max" else (ceil_mode, counts_padding)
        return getattr(functional, f"{kind}_pool{len(window)}d")(x, window, geometry.stride, padding, *options)

    # torch pads both sides alike, and by half a window at most.
    starts = [before for before, _ in widths]
    if all(before == after <= taps // 2 for (before, after), taps in zip(widths, window)):
        return pooled(call.x, starts, ceil_mode)
    if not ceil_mode and not counts_padding and _ceil_mode_pads_so(call.x.shape[2:], widths, geometry):
        return pooled(call.x, starts, ceil_mode=True)

    no_padding = [0] * len(window)
    result = pooled(padded(call.x, widths, "replicate" if kind == "max" else "constant"), no_padding, ceil_mode)
    if kind == "max" or counts_padding:
        return result
    share_inside = pooled(padded(torch.ones(1, 1, *call.x.shape[2:]), widths), no_padding, ceil_mode)
    return result / share_inside
