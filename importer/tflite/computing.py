"""The operators that compute."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from bittrue.files import InputError
from bittrue.files.values import Array, Shape, check_size
from bittrue.graph import int8_ops, ops
from bittrue.graph.ops import Value
from bittrue.importer.tflite.building import Builder, value_of
from bittrue.importer.tflite.flatbuffer import Operator, Tensor
from bittrue.targets.tflite_micro import multipliers, tables

_ACTIVATIONS = {0: (None, None), 1: (0, None), 2: (-1, 1), 3: (0, 6)}  # the real values at which each clamps
_SAME = 0
_MOST_TAPS = 2**16
_MOST_CLASSES = 4095  # for which a sum of exponentials fits its 12 integer bits


def operands(op: Operator, count: int) -> list[Tensor]:
    found = [x for x in op.inputs[:count] if x is not None]
    if len(found) < count:
        raise InputError(f"it has {len(found)} operand(s), and needs {count}.")
    return found


def numbers(tensor: Tensor, count: int) -> list[int]:
    if tensor.dtype not in ("int32", "int64") or tensor.values.size != count:
        raise InputError(f"its operand '{tensor.name}' is not {count} whole number(s).")
    return tensor.values.ravel().tolist()


def new_size(op: Operator) -> Shape:
    """The rows and columns of a resize. A file that computes them has only a placeholder for the result's shape."""
    sizes = op.outputs[0].shape[1:3]
    if (asked := tuple(numbers(operands(op, 2)[1], 2))) != sizes:
        raise InputError(f"it resizes to {asked}, but its result has shape {op.outputs[0].shape}.")
    return sizes


def _result(op: Operator) -> Value:
    y = value_of(op.outputs[0])
    if (number := op.options.get("fusedActivationFunction", 0)) not in _ACTIVATIONS:
        raise InputError("it has a fused activation other than ReLU, ReLU6 and ReLU1.")
    low, high = (
        own if end is None else multipliers.stored(end, y) for end, own in zip(_ACTIVATIONS[number], (y.low, y.high))
    )
    return replace(y, low=low, high=high)


def _pair(op: Operator, pattern: str, *axes: str) -> Shape:
    sizes = tuple(op.options.get(pattern.format(axis), 1) for axis in axes or "HW")
    if not 1 <= min(sizes) <= max(sizes) < 2**15:
        raise InputError(f"its {pattern.format('')} is {sizes}.")
    return sizes


def _padding(op: Operator, sizes: Shape, spans: Shape, stride: Shape) -> int8_ops.Widths:
    is_same = op.options.get("padding", _SAME) == _SAME
    return int8_ops.same_padding(sizes, spans, stride) if is_same else ((0, 0),) * len(sizes)


def _check_image(x: Tensor) -> None:
    if len(x.shape) != 4 or x.shape[0] != 1:
        raise InputError(f"its input has shape {x.shape}, and must be one image of (1, rows, columns, channels).")


def _image(build: Builder, x: Tensor) -> str:
    """With its channels first."""
    _check_image(x)
    return build.step(ops.Transpose((2, 0, 1)), build.read(x, x.shape[1:]))


def _sums(
    build: Builder, op: Operator, x: str, weights: Tensor, weight: Array, bias: Tensor | None, **geometry: Any
) -> str:
    build.keep(weight.size)
    scales, value, y = weights.scales, build.values[x], _result(op)
    if len(scales) not in (1, len(weight)) or not ((scales >= 0) & (scales < 1e30)).all() or weights.zeros.any():
        raise InputError("its weights need zero point 0, and one scale, or one for each output channel.")
    if bias is not None and (bias.dtype != "int32" or bias.values.size != len(weight)):
        raise InputError(f"its bias is not {len(weight)} values of int32.")
    offsets = None if bias is None else bias.values.astype(np.int64).ravel()
    common: dict[str, Any] = {
        "weight": np.ascontiguousarray(weight),
        "bias": offsets,
        "weight_bits": 8,
        "requantize": None,
    }
    sums = ops.Conv(**common, **geometry) if geometry else ops.Linear(**common)
    if isinstance(sums, ops.Conv):
        check_size(ops.Pad(((0, 0), *sums.padding)).infer(value).shape)
        if math.prod(sums.kernel) > _MOST_TAPS or len(weight) % sums.groups:
            raise InputError(f"its weights have shape {weights.shape}, which does not suit its input.")
    precision = build.precision(op.kind) if len(scales) == 1 else np.float64
    multiplier = multipliers.of_sums(value, scales, y, precision)
    scaled = int8_ops.ScaledSums(
        result=y, sums=sums, input_zero=value.zero_point, weight_scales=np.array(scales), multiplier=multiplier
    )
    return build.step(ops.Transpose((1, 2, 0)), build.step(scaled, x)) if geometry else build.step(scaled, x)


def convolution(build: Builder, op: Operator) -> str:
    (x, weights), stride, dilation = operands(op, 2), _pair(op, "stride{}"), _pair(op, "dilation{}Factor")
    image, weight = _image(build, x), weights.values.transpose((0, 3, 1, 2) if op.kind == "CONV_2D" else (3, 0, 1, 2))
    if op.kind != "CONV_2D" and (times := op.options.get("depthMultiplier", 0)) * x.shape[3] != len(weight):
        raise InputError(
            f"it makes {len(weight)} channels of {x.shape[3]}, but tflite-micro uses its depth multiplier of {times}."
        )
    spans = tuple((taps - 1) * gap + 1 for taps, gap in zip(weight.shape[2:], dilation))
    geometry = {"stride": stride, "dilation": dilation, "padding": _padding(op, x.shape[1:3], spans, stride)}
    return _sums(
        build,
        op,
        image,
        weights,
        weight,
        (*op.inputs, None)[2],
        groups=max(x.shape[3] // weight.shape[1], 1),
        **geometry,
    )


def transposed_convolution(build: Builder, op: Operator) -> str:
    """As a convolution with the kernel reversed, on the input with real zeros put in."""
    (weights, x), stride = operands(replace(op, inputs=op.inputs[1:]), 2), _pair(op, "stride{}")
    weight, sizes = weights.values.transpose(0, 3, 1, 2)[..., ::-1, ::-1], op.outputs[0].shape[1:3]
    image = build.step(int8_ops.Fill(((0, 0), (0, 1), (0, 1)), value_of(x).zero_point), _image(build, x))
    for axis, (size, taps, step, (before, _)) in enumerate(
        zip(sizes, weight.shape[2:], stride, _padding(op, sizes, weight.shape[2:], stride)), 1
    ):
        build.keep(64 * size)
        source, rest = np.divmod(np.arange(size + taps - 1) - (taps - 1) + before, step)
        image = build.take(
            image, axis, np.where((rest == 0) & (source >= 0) & (source < x.shape[axis]), source, x.shape[axis])
        )
    flush = {"stride": (1, 1), "dilation": (1, 1), "padding": ((0, 0), (0, 0))}
    return _sums(build, op, image, weights, weight, (*op.inputs, None)[3], **flush)


def dense(build: Builder, op: Operator) -> str:
    x, weights = operands(op, 2)
    if len(weights.shape) != 2 or op.options.get("weightsFormat"):
        raise InputError("its weights are no plain matrix.")
    rows = build.read(x, (math.prod(x.shape) // weights.shape[1], weights.shape[1]))
    return build.reshaped(_sums(build, op, rows, weights, weights.values, (*op.inputs, None)[2]), op.outputs[0].shape)


def binary(build: Builder, op: Operator) -> str:
    (a, b), y = operands(op, 2), _result(op)
    kind: Any = {"MAXIMUM": "max", "MINIMUM": "min"}.get(op.kind, op.kind.lower())
    first, second, rank = value_of(a), value_of(b), max(len(a.shape), len(b.shape), 1)
    scaling = () if kind in ("max", "min") else multipliers.of_binary(kind, first, second, y, build.precision(op.kind))
    step = int8_ops.Binary(result=y, kind=kind, zeros=(first.zero_point, second.zero_point), multipliers=scaling)
    return build.step(step, *(build.read(x, (1,) * (rank - len(x.shape)) + x.shape) for x in (a, b)))


def pooling(build: Builder, op: Operator) -> str:
    (x,), window, stride = operands(op, 1), _pair(op, "filter{}", "Height", "Width"), _pair(op, "stride{}")
    image, padding = _image(build, x), _padding(op, x.shape[1:3], window, stride)
    check_size(ops.Pad(((0, 0), *padding)).infer(build.values[image]).shape)
    if math.prod(window) > _MOST_TAPS:
        raise InputError(f"its window of {window} is past the limit of {_MOST_TAPS:,} values.")
    pool = ops.Pool("max" if op.kind == "MAX_POOL_2D" else "avg", window, stride, (1, 1))
    return build.step(
        ops.Transpose((1, 2, 0)), build.step(int8_ops.PaddedPool(result=_result(op), pool=pool, padding=padding), image)
    )


def mean(build: Builder, op: Operator) -> str:
    (x, listed), y = operands(op, 2), _result(op)
    axes = tuple(sorted({range(len(x.shape))[axis] for axis in listed.values.ravel()[:64].tolist()}))
    if not axes or (count := math.prod(x.shape[axis] for axis in axes)) > 2**23:
        raise InputError("it averages over no axis, or over more values than its sums hold.")
    multiplier = multipliers.of_mean(value_of(x), y, count)
    return build.step(
        int8_ops.Mean(result=y, axes=axes, input_zero=value_of(x).zero_point, multiplier=multiplier), build.read(x)
    )


def bilinear(build: Builder, op: Operator) -> str:
    x, aligns = operands(op, 1)[0], op.options.get("alignCorners", False)
    if aligns and op.options.get("halfPixelCenters"):
        raise InputError("it has both aligned corners and half-pixel centres, and tflite-micro takes only one.")
    _check_image(x)

    def neighbours(old: int, new: int) -> Array:
        build.keep(64 * new)
        fewer = int(aligns and new > 1)
        step = (1024 * (old - fewer) + (new - fewer) // 2) // (new - fewer)
        position = np.arange(new) * step + (step // 2 - 512) * op.options.get("halfPixelCenters", False)
        first = np.maximum(position // 1024, 0)
        if first.max() >= old:
            raise InputError(f"from {old} to {new}, the kernel reads past the end of its input.")
        return np.array([first, np.minimum((position + 1023) // 1024, old - 1), position - 1024 * first])

    rows, columns = map(neighbours, x.shape[1:3], new_size(op))
    return build.step(int8_ops.Bilinear(result=_result(op), rows=rows, columns=columns), build.read(x, x.shape[1:]))


def softmax(build: Builder, op: Operator) -> str:
    (x,), is_log = operands(op, 1), op.kind == "LOG_SOFTMAX"
    if (x.shape or (1,))[-1] > _MOST_CLASSES:
        raise InputError(f"it has {x.shape[-1]:,} classes, and the kernel's sum can overflow past {_MOST_CLASSES:,}.")
    beta = 1.0 if is_log else op.options.get("beta", 0.0)
    return build.step(tables.softmax(value_of(x), _result(op), beta, is_log), build.read(x))


FUNCTIONS = {
    **{"QUANTIZE": "Identity", "DEQUANTIZE": "Identity", "RELU": "Relu", "RELU6": "Clip", "LEAKY_RELU": "LeakyRelu"},
    **{"LOGISTIC": "Sigmoid", "TANH": "Tanh", "HARD_SWISH": "HardSwish"},
}


def function(build: Builder, op: Operator) -> str:
    (x,), y = operands(op, 1), _result(op)
    if x.dtype == "float32":
        return build.step(int8_ops.Quantize(result=y), build.read(x))
    table = tables.table(FUNCTIONS[op.kind], value_of(x), y, op.options.get("alpha", 0.0), build.precision(op.kind))
    return build.step(table, build.read(x))
