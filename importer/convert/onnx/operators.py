"""ONNX's operators as torch calls. An operand that depends on the inputs is a tensor, and any other an array."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bittrue.files import UnsupportedError
from bittrue.files.values import Array, Shape
from bittrue.graph.int8_ops import same_padding
from bittrue.importer.convert.onnx import qdq

Widths = list[tuple[int, int]]
ONLY_NORMALIZES = "a vector's length converts only as part of F.normalize. Take it on the host, after the model."


@dataclass(frozen=True)
class Call:
    operands: Sequence[Any]  # None for one that is left out
    attributes: dict[str, Any]
    opset: int
    results: int
    fixed_batch: int | None  # that the file was exported with

    @property
    def x(self) -> Tensor:
        return self.tensor(0)

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def tensor(self, index: int) -> Any:
        value = self.operands[index] if index < len(self.operands) else None
        return torch.from_numpy(np.array(value, np.float32)) if isinstance(value, np.ndarray) else value

    def numbers(self, index: int, attribute: str = "", default: Any = None) -> Any:
        """An operand as a list. Older opsets have many as an attribute."""
        value = self.operands[index] if index < len(self.operands) else None
        if isinstance(value, Tensor):
            raise UnsupportedError(f"its operand {index} depends on the input. Export the model with a constant there.")
        return self.get(attribute, default) if value is None or not value.size else value.ravel().tolist()

    def weight(self, outputs_axis: int) -> Any:
        """With the steps of its output channels, if the file has it quantized that way."""
        tensor, stored = self.tensor(1), self.operands[1]
        if isinstance(stored, qdq.Weights) and stored.steps is not None:
            rows = np.moveaxis(stored.steps, outputs_axis, 0).reshape(stored.shape[outputs_axis], -1)
            tensor.steps = torch.tensor(rows[:, 0]) if (rows == rows[:, :1]).all() else None
        return tensor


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


def _padded(x: Tensor, widths: Widths, mode: str = "constant", value: float | None = None) -> Tensor:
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
    weights = [qdq.mapped(weight, lambda values: values.squeeze(2 + axis)) for weight in rest[:1]]
    operands = [x.squeeze(2 + axis), *weights, *rest[1:]]
    return compute(replace(call, operands=operands, attributes=attributes)).unsqueeze(2 + axis)


def _conv(call: Call) -> Tensor:
    if (y := _as_sequence(call, call.operands[1].shape[2:], _conv)) is not None:
        return y
    x, weight = call.x, call.weight(0)
    stride, dilation, spans = _geometry(call, weight.shape[2:])
    widths = _widths(call, spans, stride)
    if any(before != after for before, after in widths):
        x, widths = _padded(x, widths), [(0, 0)] * len(widths)
    convolve = getattr(functional, f"conv{len(spans)}d")
    return convolve(x, weight, call.tensor(2), stride, [side for side, _ in widths], dilation, call.get("group", 1))


def _conv_transpose(call: Call) -> Tensor:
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


def _linear(call: Call, is_transposed: bool, bias: Tensor | None = None, factor: float = 1.0) -> Tensor:
    stored = call.weight(0 if is_transposed else -1)
    if isinstance(call.operands[1], Tensor) or stored.ndim != 2:
        return torch.matmul(call.x, stored.T if is_transposed else stored)
    weight = (stored if is_transposed else stored.T) * factor
    if (steps := getattr(stored, "steps", None)) is not None:
        weight.steps = steps * abs(factor)
    return functional.linear(call.x, weight, bias)


def _gemm(call: Call) -> Tensor:
    if call.get("transA"):
        raise UnsupportedError("it transposes its input, and so mixes the inputs of a batch. Keep the batch first.")
    bias = None if call.tensor(2) is None else call.tensor(2) * call.get("beta", 1.0)
    if bias is None or (isinstance(call.operands[2], np.ndarray) and math.prod(bias.shape[:-1]) == 1):
        return _linear(call, call.get("transB"), None if bias is None else bias.reshape(-1), call.get("alpha", 1.0))
    return _linear(call, call.get("transB"), None, call.get("alpha", 1.0)) + bias


def _pool(call: Call, kind: str) -> Tensor:
    """torch pads both sides alike, and `ceil_mode` makes up for one more at the end."""
    x, window = call.x, call.get("kernel_shape")
    if (y := _as_sequence(call, window, functools.partial(_pool, kind=kind))) is not None:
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
            x, widths = _padded(x, widths, "replicate" if kind == "max" else "constant"), [(0, 0)] * len(widths)
    pool, padding = getattr(functional, f"{kind}_pool{len(window)}d"), [before for before, _ in widths]
    return pool(x, window, stride, padding, *((dilation, ceils) if kind == "max" else (ceils, counts_padding)))


def _reduce(call: Call, function: Callable[..., Tensor]) -> Tensor:
    if not (axes := call.numbers(1, "axes")) and call.get("noop_with_empty_axes"):
        return call.x
    return function(call.x, axes or list(range(call.x.ndim)), bool(call.get("keepdims", 1)))


def _softmax(call: Call, function: Callable[..., Tensor]) -> Tensor:
    """Before opset 13, it takes all the axes from its own on as one."""
    x, axis = call.x, call.get("axis", -1 if call.opset >= 13 else 1)
    if call.opset >= 13 or math.prod(x.shape[axis:]) == x.shape[axis]:
        return function(x, axis)
    return function(x.flatten(axis), -1).reshape(x.shape)


def _clip(call: Call) -> Tensor:
    (low,), (high,) = call.numbers(1, default=[-math.inf]), call.numbers(2, default=[math.inf])
    return call.x.clamp(low if low > -1e38 else -math.inf, high if high < 1e38 else math.inf)


def _extreme(call: Call, function: Callable[..., Tensor], bound: str) -> Tensor:
    """With a number, it is half of a clamp, as in Keras's ReLU6."""
    x, *rest = sorted(range(len(call.operands)), key=lambda index: not isinstance(call.operands[index], Tensor))
    if len(rest) == 1 and isinstance(limit := call.operands[rest[0]], np.ndarray) and limit.size == 1:
        return call.tensor(x).clamp(**{bound: limit.item()})
    return functools.reduce(function, map(call.tensor, (x, *rest)))


def _prelu(call: Call) -> Tensor:
    x, slopes = call.x, call.tensor(1)
    long = [axis - slopes.ndim for axis, size in enumerate(slopes.shape) if size > 1] or [1 - x.ndim]
    if len(long) > 1:
        raise UnsupportedError("its slopes differ within a channel. Share them across rows and columns.")
    return functional.prelu(x.movedim(long[0], 1), slopes.flatten()).movedim(1, long[0])


def _hard_sigmoid(call: Call) -> Tensor:
    return (call.x * call.get("alpha", 0.2) + call.get("beta", 0.5)).clamp(0, 1)


def _any_batch(call: Call, shape: list[int]) -> list[int]:
    return [call.x.shape[0], *shape[1:]] if shape[:1] == [call.fixed_batch] else shape


def _reshape(call: Call) -> Tensor:
    x, shape = call.x, call.numbers(1, default=[])
    shape = [x.shape[axis] if size == 0 and not call.get("allowzero") else size for axis, size in enumerate(shape)]
    return x.reshape(_any_batch(call, shape))


def _squeeze(call: Call) -> Tensor:
    return call.x.squeeze(call.numbers(1, "axes") or tuple(range(1, call.x.ndim)))


def _unsqueeze(call: Call) -> Tensor:
    axes = call.numbers(1, "axes")
    return functools.reduce(torch.unsqueeze, sorted(axis % (call.x.ndim + len(axes)) for axis in axes), call.x)


def _picked(x: Tensor, axis: int, indices: Any) -> Tensor:
    return x.index_select(axis, torch.from_numpy(np.array(indices, np.int64)))


def _slice(call: Call) -> Tensor:
    x, starts, ends = call.x, call.numbers(1), call.numbers(2)
    axes, steps = call.numbers(3, default=range(len(starts))), call.numbers(4, default=[1] * len(starts))
    for axis, *span in zip(axes, starts, ends, steps):
        size = call.fixed_batch if call.fixed_batch and axis % x.ndim == 0 else x.shape[axis]
        if (kept := range(size)[slice(*span)]) != range(size):
            x = _picked(x, axis, kept)
    return x


def _gather(call: Call) -> Tensor:
    x, axis = call.x, call.get("axis", 0) % call.x.ndim
    indices = [index % x.shape[axis] for index in call.numbers(1)]
    return _picked(x, axis, indices).reshape(*x.shape[:axis], *call.operands[1].shape, *x.shape[axis + 1 :])


def _split(call: Call) -> Sequence[Tensor]:
    axis = call.get("axis", 0)
    return call.x.split(call.numbers(1, "split") or -(-call.x.shape[axis] // call.results), axis)


def _pad(call: Call) -> Tensor:
    x, pads, mode = call.x, call.numbers(1), call.get("mode", "constant")
    axes = [axis % x.ndim for axis in call.numbers(3, default=range(x.ndim))]
    widths = dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :])))
    if mode == "constant":
        return _padded(x, [widths.get(axis, (0, 0)) for axis in range(x.ndim)], mode, *call.numbers(2, default=[0]))
    for axis in (axis for axis, width in widths.items() if any(width)):
        x = _picked(x, axis, np.pad(np.arange(x.shape[axis]), widths[axis], mode))
    return x


def _sources(call: Call, old: int, new: int, scale: float) -> Array:
    """Where in the old axis each value of the new one lies."""
    index, mode = np.arange(new), call.get("coordinate_transformation_mode", "half_pixel")
    found = {
        "asymmetric": index / scale,
        "half_pixel": (index + 0.5) / scale - 0.5,
        "pytorch_half_pixel": ((index + 0.5) / scale - 0.5) * (new > 1),
        "tf_half_pixel_for_nn": (index + 0.5) / scale,
        "align_corners": index * (old - 1) / max(new - 1, 1),
    }
    if mode not in found:
        raise UnsupportedError(f"its coordinates are '{mode}'. Resize with half-pixel centres or aligned corners.")
    return found[mode]


def _bilinear(call: Call, changed: dict[int, tuple[int, float]]) -> Tensor:
    """`changed` has the new size and the scale of some axes. The channels may be first or last."""
    x, channels = call.x, 3 if 1 in changed else 1
    kind = call.get("coordinate_transformation_mode", "half_pixel")
    for axis, (new, scale) in changed.items():
        old = x.shape[axis]
        usual = np.linspace(0, old - 1, new) if kind == "align_corners" else (np.arange(new) + 0.5) * old / new - 0.5
        if not np.allclose(_sources(call, old, new, scale), usual, atol=1e-4) or (call.get("antialias") and new < old):
            raise UnsupportedError(
                f"it is bilinear with '{kind}' coordinates and a scale of {scale:g}, which bittrue does not write. "
                "Resize to a whole size without antialiasing, with half-pixel centres or aligned corners."
            )
    size = [changed.get(axis, (x.shape[axis],))[0] for axis in (1, 2, 3) if axis != channels]
    y = functional.interpolate(x.movedim(channels, 1), size, mode="bilinear", align_corners=kind == "align_corners")
    return y.movedim(1, channels)


def _resize(call: Call) -> Tensor:
    x, mode = call.x, call.get("mode", "nearest")
    axes, sizes = [axis % x.ndim for axis in call.get("axes", range(x.ndim))], call.numbers(3)
    scales = [new / x.shape[axis] for axis, new in zip(axes, sizes)] if sizes else call.numbers(2)
    sizes = sizes or [math.floor(x.shape[axis] * scale) for axis, scale in zip(axes, scales)]
    changed = {axis: (new, scale) for axis, new, scale in zip(axes, sizes, scales) if axis and scale != 1}
    if mode == "linear" and x.ndim == 4 and not {1, 3} <= {*changed}:
        return _bilinear(call, changed)
    if mode != "nearest":
        raise UnsupportedError(f"it resizes in mode '{mode}'. Use 'nearest', or bilinear on rows and columns.")
    for axis, (new, scale) in changed.items():
        at = _sources(call, x.shape[axis], new, scale)
        rounded = {"floor": np.floor(at), "ceil": np.ceil(at), "round_prefer_ceil": np.floor(at + 0.5)}
        x = _picked(x, axis, rounded.get(call.get("nearest_mode"), np.ceil(at - 0.5)).clip(0, x.shape[axis] - 1))
    return x


def _depth_to_space(call: Call) -> Tensor:
    x, side = call.x, call.get("blocksize")
    if call.get("mode", "DCR") == "DCR":
        x = _picked(x, 1, np.arange(x.shape[1]).reshape(side * side, -1).T.ravel())
    return functional.pixel_shuffle(x, side)


def _space_to_depth(call: Call) -> Tensor:
    y = functional.pixel_unshuffle(call.x, call.get("blocksize"))
    return _picked(y, 1, np.arange(y.shape[1]).reshape(call.x.shape[1], -1).T.ravel())


def _batch_norm(call: Call) -> Tensor:
    x, weight, bias, mean, variance = map(call.tensor, range(5))
    trains = bool(call.get("training_mode"))
    return functional.batch_norm(x, mean, variance, weight, bias, trains, 0.0, call.get("epsilon", 1e-5))


def _cast(call: Call) -> Tensor:
    if call.get("to") not in (1, 10, 11, 16):  # ONNX's floating-point types
        raise UnsupportedError("it casts values to an integer type. Do that on the host, after the model.")
    return call.x


def _spatial(call: Call) -> Shape:
    return tuple(range(2, call.x.ndim))


def _arithmetic(call: Call, function: Callable[[Any, Any], Tensor]) -> Tensor:
    """A lone constant is a number, as it is in a model's own code."""
    return function(
        *(
            x.item() if isinstance(x, np.ndarray) and x.size == 1 and x.ndim < 2 else call.tensor(at)
            for at, x in enumerate(call.operands)
        )
    )


@dataclass(frozen=True)
class Norm:
    """The length of a tensor along an axis, on its way to dividing it: that is how F.normalize is exported."""

    x: Tensor
    axis: int
    least: float = 0.0


def _norm(call: Call) -> Norm:
    if len(axes := call.numbers(1, "axes", [])) != 1 or not call.get("keepdims", 1):
        raise UnsupportedError(ONLY_NORMALIZES)
    return Norm(call.x, axes[0])


def on_norm(kind: str, call: Call) -> Tensor | Norm:
    first, last = call.operands[0], call.operands[-1]
    if kind == "Expand":
        return first
    if kind == "Clip" and isinstance(first, Norm) and call.numbers(2, default=[math.inf])[0] > 1e38:
        return replace(first, least=max(first.least, *call.numbers(1, default=[0.0])))
    if kind == "Div" and isinstance(last, Norm) and last.x is first:
        return functional.normalize(first, dim=last.axis, eps=last.least)
    raise UnsupportedError(ONLY_NORMALIZES)


def _plain(function: Callable[..., Tensor], *attributes: tuple[str, float]) -> Callable[[Call], Tensor]:
    return lambda call: function(*map(call.tensor, range(len(call.operands))), *(call.get(*x) for x in attributes))


_ARITHMETIC = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Div": operator.truediv}
MOVES: dict[str, Callable[[Call], Any]] = {
    **dict.fromkeys(("Identity", "Dropout"), lambda call: call.x),
    "Concat": lambda call: torch.cat([*map(call.tensor, range(len(call.operands)))], call.get("axis")),
    "DepthToSpace": _depth_to_space,
    "Expand": lambda call: call.x.expand(np.broadcast_shapes(call.x.shape, _any_batch(call, call.numbers(1)))),
    "Flatten": lambda call: call.x.reshape(math.prod(call.x.shape[: call.get("axis", 1)]), -1),
    "Gather": _gather,
    "MaxPool": functools.partial(_pool, kind="max"),
    "Pad": _pad,
    "Reshape": _reshape,
    "Resize": _resize,
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": lambda call: call.x.repeat(call.numbers(1)),
    "Transpose": lambda call: call.x.permute(call.get("perm", [*range(call.x.ndim)][::-1])),
    "Unsqueeze": _unsqueeze,
}
OPERATORS: dict[str, Callable[[Call], Any]] = {
    **MOVES,
    **{name: _plain(getattr(torch, name.lower())) for name in ("Abs", "Exp", "Log", "Neg", "Sigmoid", "Tanh")},
    **{name: _plain(getattr(functional, name.lower())) for name in ("HardSwish", "Mish", "Relu", "Selu", "Softplus")},
    **{name: functools.partial(_arithmetic, function=function) for name, function in _ARITHMETIC.items()},
    "ArgMax": lambda call: call.x.argmax(call.get("axis", 0), bool(call.get("keepdims", 1))),
    "AveragePool": functools.partial(_pool, kind="avg"),
    "BatchNormalization": _batch_norm,
    "Cast": _cast,
    "Clip": _clip,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Elu": _plain(functional.elu, ("alpha", 1.0)),
    "Gemm": _gemm,
    "GlobalAveragePool": lambda call: call.x.mean(_spatial(call), True),
    "GlobalMaxPool": lambda call: call.x.amax(_spatial(call), True),
    "HardSigmoid": _hard_sigmoid,
    "LeakyRelu": _plain(functional.leaky_relu, ("alpha", 0.01)),
    "LogSoftmax": functools.partial(_softmax, function=functional.log_softmax),
    "MatMul": lambda call: _linear(call, False),
    "Max": functools.partial(_extreme, function=torch.maximum, bound="min"),
    "Min": functools.partial(_extreme, function=torch.minimum, bound="max"),
    "PRelu": _prelu,
    "ReduceL2": _norm,
    "ReduceMax": functools.partial(_reduce, function=torch.amax),
    "ReduceMean": functools.partial(_reduce, function=torch.mean),
    "ReduceSum": functools.partial(_reduce, function=torch.sum),
    "Softmax": functools.partial(_softmax, function=functional.softmax),
    "Sum": lambda call: functools.reduce(torch.add, map(call.tensor, range(len(call.operands)))),
}
