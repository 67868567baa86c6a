"""ONNX's convolutions and pooling, with their padding."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor
from torch.nn import functional

from bittrue.conversion.from_onnx.call import Call
from bittrue.files import UnsupportedError
from bittrue.graph.ops import same_padding

Widths = list[tuple[int, int]]


def _widths(call: Call, spans: Sequence[int], stride: Sequence[int]) -> Widths:
    axes, mode = len(spans), call.get("auto_pad", "NOTSET")
    if not mode.startswith("SAME"):
        pads = call.get("pads", [0] * 2 * axes)
        return list(zip(pads[:axes], pads[axes:]))
    widths = same_padding(call.x.shape[2:], spans, stride)
    return [(less, more) if mode == "SAME_UPPER" else (more, less) for less, more in widths]


def _geometry(call: Call, kernel: Sequence[int]) -> tuple[list[int], list[int], list[int]]:
    stride, dilation = (call.get(name, [1] * len(kernel)) for name in ("strides", "dilations"))
    return stride, dilation, [(taps - 1) * gap + 1 for taps, gap in zip(kernel, dilation)]


def padded(x: Tensor, widths: Widths, mode: str = "constant", value: float | None = None) -> Tensor:
    return functional.pad(x, [side for width in reversed(widths) for side in width], mode, value)


def _as_sequence(call: Call, kernel: Sequence[int], compute: Callable[[Call], Tensor]) -> Tensor | None:
    """Keras writes a 1D layer as a 2D one, on an image of one row or of one column."""
    if len(kernel) != 2 or call.x.shape[2:].count(1) != 1:
        return None
    axis = call.x.shape[2:].index(1)
    if kernel[axis] > 1 or any(call.get("pads", [0] * 4)[axis::2]):
        return None
    attributes = {key: x[1 - axis :: 2] if isinstance(x, list) else x for key, x in call.attributes.items()}
    x, *rest = call.operands
    weights = [weight.squeeze(2 + axis) for weight in rest[:1]]
    operands = [x.squeeze(2 + axis), *weights, *rest[1:]]
    return compute(replace(call, operands=operands, attributes=attributes)).unsqueeze(2 + axis)


def conv(call: Call) -> Tensor:
    if (y := _as_sequence(call, call.operands[1].shape[2:], conv)) is not None:
        return y
    x, weight = call.x, call.weight(0)
    stride, dilation, spans = _geometry(call, weight.shape[2:])
    widths = _widths(call, spans, stride)
    if any(before != after for before, after in widths):
        x, widths = padded(x, widths), [(0, 0)] * len(widths)
    convolve = getattr(functional, f"conv{len(spans)}d")
    return convolve(x, weight, call.tensor(2), stride, [side for side, _ in widths], dilation, call.get("group", 1))


def conv_transpose(call: Call) -> Tensor:
    weight, groups, sizes = call.weight(1), call.get("group", 1), call.x.shape[2:]
    stride, dilation, spans = _geometry(call, weight.shape[2:])
    axes, mode = len(spans), call.get("auto_pad", "NOTSET")
    extra, pads = call.get("output_padding", [0] * axes), call.get("pads", [0] * 2 * axes)
    full = [(n - 1) * step + span + more for n, step, span, more in zip(sizes, stride, spans, extra)]
    if wanted := call.get("output_shape", [n * step for n, step in zip(sizes, stride)] * mode.startswith("SAME")):
        totals = [whole - size for whole, size in zip(full, wanted[-axes:])]
        pads = [max(x // 2 if mode == "SAME_UPPER" else x - x // 2, 0) for x in totals]
        pads += [total - before for total, before in zip(totals, pads)]
    before = pads[:axes]
    spare = [more + side - after for more, side, after in zip(extra, before, pads[axes:])]
    convolve = getattr(functional, f"conv_transpose{axes}d")
    y = convolve(call.x, weight, call.tensor(2), stride, before, [max(x, 0) for x in spare], groups, dilation)
    return y[(slice(None), slice(None), *(slice(x) if x < 0 else slice(None) for x in spare))] if min(spare) < 0 else y


def pool(call: Call, kind: str) -> Tensor:
    """torch pads both sides alike, and `ceil_mode` makes up for one more at the end."""
    x, window = call.x, call.get("kernel_shape")
    if (y := _as_sequence(call, window, functools.partial(pool, kind=kind))) is not None:
        return y
    stride, dilation, spans = _geometry(call, window)
    widths, ceils = _widths(call, spans, stride), bool(call.get("ceil_mode"))
    counts_padding = bool(call.get("count_include_pad"))
    if kind == "avg" and max(dilation) > 1:
        raise UnsupportedError("it is a dilated average, which neither target has. Pool without dilation.")
    if any(before != after or before > taps // 2 for (before, after), taps in zip(widths, window)):
        each = zip(x.shape[2:], widths, spans, stride)
        by_ceiling = all(
            b <= span // 2 and -((span - n - 2 * b) // s) == (n + b + a - span) // s for n, (b, a), span, s in each
        )
        if by_ceiling and not ceils and not counts_padding:
            ceils = True
        elif kind == "avg" and not counts_padding:
            raise UnsupportedError("it averages fewer values at one edge only. Pool without padding.")
        else:
            x, widths = padded(x, widths, "replicate" if kind == "max" else "constant"), [(0, 0)] * len(widths)
    own, padding = getattr(functional, f"{kind}_pool{len(window)}d"), [before for before, _ in widths]
    return own(x, window, stride, padding, *((dilation, ceils) if kind == "max" else (ceils, counts_padding)))
