"""Seeded standard int8 files with awkward scales, and what tflite-micro makes of them. Nothing here is bittrue's."""

import math
import random

import numpy as np
import pytest

from helpers.litert import packed, schema, unpacked

_OPTIONS = {"CONV_2D": "Conv2D", "DEPTHWISE_CONV_2D": "DepthwiseConv2D", "PADV2": "PadV2", "MEAN": "Reducer"}
_OPTIONS |= dict.fromkeys(("MAX_POOL_2D", "AVERAGE_POOL_2D"), "Pool2D")
_OPTIONS |= dict.fromkeys(("MAXIMUM", "MINIMUM"), "MaximumMinimum")


class Maker:
    """Each method that is named as an operator adds one, and returns its result."""

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.RandomState(seed)
        self.graph, self.model = schema.SubGraphT(), schema.ModelT()
        self.graph.tensors, self.graph.operators, self.graph.inputs = [], [], []
        self.model.version, self.model.subgraphs = 3, [self.graph]
        self.model.buffers, self.model.operatorCodes = [schema.BufferT()], []

    def pick(self, *options):
        return self.random.choice(options)

    def scale(self, around=0.05):
        scale = around * 2 ** self.random.uniform(-2, 2)
        return float(np.float32(self.pick(scale, scale, 2.0 ** round(math.log2(scale)))))

    def tensor(self, shape, dtype="int8", scale=None, zero=None, data=None, axis=0):
        x = schema.TensorT()
        x.shape, x.type, x.name = list(shape), getattr(schema.TensorType, dtype.upper()), f"t{len(self.graph.tensors)}"
        if scale is not None or dtype in ("int8", "uint8"):
            x.quantization = q = schema.QuantizationParametersT()
            q.scale, q.quantizedDimension = np.atleast_1d(self.scale() if scale is None else scale).tolist(), axis
            zero = (
                self.pick(-128, 0, 127, *self.numbers.randint(-60, 60, 3).tolist()) + 128 * (dtype == "uint8")
                if zero is None
                else zero
            )
            q.zeroPoint = [zero] * len(q.scale)
        if data is not None:
            x.buffer, buffer = len(self.model.buffers), schema.BufferT()
            buffer.data = np.frombuffer(np.asarray(data, dtype).tobytes(), np.uint8)
            self.model.buffers.append(buffer)
        self.graph.tensors.append(x)
        return x

    def like(self, x, shape=None, **more):
        q = x.quantization
        return self.tensor(x.shape if shape is None else shape, scale=q.scale[0], zero=q.zeroPoint[0], **more)

    def integers(self, values):
        return self.tensor(np.shape(values), "int32", data=values)

    def input(self, shape, dtype="int8", **more):
        self.graph.inputs.append(len(self.graph.tensors))
        return self.tensor(shape, dtype, **more)

    def add(self, kind, inputs, *outputs, **options):
        code, op = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = getattr(schema.BuiltinOperator, kind, 32)
        code.deprecatedBuiltinCode, code.customCode = (
            min(code.builtinCode, 127),
            kind if code.builtinCode == 32 else None,
        )
        op.opcodeIndex = len(self.model.operatorCodes)
        op.inputs, op.outputs = (
            [-1 if x is None else self.graph.tensors.index(x) for x in side] for side in (inputs, outputs)
        )
        name = _OPTIONS.get(kind, kind.title().replace("_", "")) + "Options"
        if hasattr(schema, f"{name}T"):
            op.builtinOptionsType, op.builtinOptions = (
                getattr(schema.BuiltinOptions, name),
                getattr(schema, f"{name}T")(),
            )
            vars(op.builtinOptions).update(options)
        self.model.operatorCodes.append(code)
        self.graph.operators.append(op)
        return outputs[-1]

    def content(self, *outputs):
        self.graph.outputs = [self.graph.tensors.index(y) for y in outputs]
        return packed(self.model)

    def activation(self):
        return {"fusedActivationFunction": self.pick(0, 0, 1, 2, 3)}

    def weighted(self, x, shape, axis, result):
        count, scale = shape[axis], x.quantization.scale[0]
        scales = [self.scale(0.004) for _ in range(self.pick(1, count, count))]
        weight = self.pick(self.numbers.randint(-128, 128, shape), self.numbers.choice([-128, 127], shape))
        bias = self.tensor(
            [count], "int32", [scale * each for each in scales], 0, self.numbers.randint(-9999, 9999, count)
        )
        y = self.tensor(
            result, scale=self.scale(scale * self.pick(0.3, 0.3, 0.3, 0.001) * (weight.size / count) ** 0.5)
        )
        return self.tensor(shape, "int8", scales, 0, weight, axis), bias, y

    def window(self, x, dilates=False):
        stride, window = ([self.pick(1, 1, 2, 3) for _ in range(2)] for _ in range(2))
        dilation = [self.pick(1, 1, 2) if dilates else 1 for _ in range(2)]
        spans = [(k - 1) * d + 1 for k, d in zip(window, dilation)]
        is_valid = all(span <= size for span, size in zip(spans, x.shape[1:])) and self.pick(0, 1)
        sizes = [(size - (span if is_valid else 1)) // step + 1 for size, span, step in zip(x.shape[1:], spans, stride)]
        options = {"padding": int(is_valid), "strideH": stride[0], "strideW": stride[1], **self.activation()}
        return window, sizes, options | {"dilationHFactor": dilation[0], "dilationWFactor": dilation[1]}

    def conv_2d(self, x, kind):
        (window, sizes, options), count = self.window(x, True), self.pick(1, 3, 8)
        weight, bias, y = self.weighted(x, [count, *window, x.shape[3]], 0, [1, *sizes, count])
        return self.add(kind, [x, weight, bias], y, **options)

    def depthwise_conv_2d(self, x, kind):
        (window, sizes, options), times = self.window(x, True), self.pick(1, 1, 2)
        weight, bias, y = self.weighted(x, [1, *window, x.shape[3] * times], 3, [1, *sizes, x.shape[3] * times])
        return self.add(kind, [x, weight, bias], y, depthMultiplier=times, **options)

    def transpose_conv(self, x, kind):
        window, stride, is_valid = (
            [self.pick(2, 3, 4), self.pick(1, 3)],
            [self.pick(1, 2), self.pick(2, 3)],
            self.pick(0, 1),
        )
        sizes = [n * s + is_valid * max(k - s, 0) for n, s, k in zip(x.shape[1:], stride, window)]
        weight, bias, y = self.weighted(x, [2, *window, x.shape[3]], 0, [1, *sizes, 2])
        options = {"padding": is_valid, "strideH": stride[0], "strideW": stride[1], **self.activation()}
        return self.add(kind, [self.integers(y.shape), weight, x, bias], y, **options)

    def fully_connected(self, x, kind):
        weight, bias, y = self.weighted(x, [5, x.shape[3]], 0, [*x.shape[:3], 5])
        return self.add(kind, [x, weight, self.pick(bias, bias, None)], y, keepNumDims=True, **self.activation())

    def binary(self, x, kind):
        shape = self.pick(
            x.shape, x.shape[3:], [1, 1, *x.shape[2:]], [x.shape[1], 1, 1], [] if kind != "PRELU" else [1]
        )
        is_constant = kind == "PRELU" or not shape or self.pick(0, 1)
        other = self.tensor(shape, data=self.numbers.randint(-128, 128, shape)) if is_constant else self.input(shape)
        y = self.tensor(x.shape, scale=self.scale(x.quantization.scale[0] * 2))
        operands = [x, other][:: 1 if kind == "PRELU" else self.pick(1, -1)]
        return self.add(kind, operands, y, **(self.activation() if len(kind) == 3 else {}))

    def pool(self, x, kind):
        window, sizes, options = self.window(x)
        y = self.like(x, [1, *sizes, x.shape[3]])
        return self.add(kind, [x], y, filterHeight=window[0], filterWidth=window[1], **options)

    def mean(self, x, kind):
        axes = self.pick([1, 2], [2, 1], [-1], [1], [1, 2, 3])
        shape = [1 if axis in axes or axis - 4 in axes else size for axis, size in enumerate(x.shape)]
        return self.add(
            kind, [x, self.integers(axes)], self.pick(self.like(x, shape), self.tensor(shape)), keepDims=True
        )

    def function(self, x, kind):
        fixed = {
            "LOGISTIC": (1 / 256, -128),
            "SOFTMAX": (1 / 256, -128),
            "TANH": (1 / 128, 0),
            "LOG_SOFTMAX": (1 / 16, 127),
        }
        y = self.tensor(x.shape, "int8", *fixed.get(kind, [self.scale(x.quantization.scale[0])]))
        return self.add(kind, [x], y, alpha=self.pick(0.1, 0.3, 1.5, -0.2), beta=self.pick(1.0, 1.0, 0.37, 3.0))

    def pad(self, x, kind):
        widths = [[0, 0], *([self.pick(0, 1, 2), self.pick(0, 1)] for _ in range(3))]
        y, filler = self.like(x, np.add(x.shape, np.sum(widths, 1))), self.like(x, [], data=self.pick(-128, 5))
        return self.add(kind, [x, self.integers(widths), *[filler] * (kind == "PADV2")], y)

    def reshape(self, x, kind):
        """By Keras's chain for a flatten, and through a tensor that has no batch axis."""
        shape, first, both = (self.tensor(sizes, "int32") for sizes in ([4], [], [2]))
        self.add("SHAPE", [x], shape, outType=schema.TensorType.INT32)
        self.add("STRIDED_SLICE", [shape, *(self.integers([n]) for n in (0, 1, 1))], first, shrinkAxisMask=1)
        self.add("PACK", [first, self.integers(math.prod(x.shape))], both, valuesCount=2)
        flat = self.add(kind, [x, both], self.like(x, [1, math.prod(x.shape)]))
        rows = self.add(kind, [flat], self.like(x, [x.shape[3], x.shape[2], 1, x.shape[1]]))
        rows = self.add("SQUEEZE", [rows], self.like(x, [x.shape[3], x.shape[2], x.shape[1]]), squeezeDims=[2])
        return self.add("EXPAND_DIMS", [rows, self.integers([0])], self.like(x, [1, *rows.shape]))

    def transpose(self, x, kind):
        order = [0, *self.random.sample([1, 2, 3], 3)]
        return self.add(kind, [x, self.integers(order)], self.like(x, [x.shape[axis] for axis in order]))

    def concatenation(self, x, kind):
        axis, other = self.pick(1, 2, -1), self.like(x, data=self.numbers.randint(-128, 128, x.shape))
        shape = [3 * size if index == axis % 4 else size for index, size in enumerate(x.shape)]
        return self.add(kind, [x, other, x], self.like(x, shape), axis=axis)

    def split(self, x, kind):
        axis = self.pick(1, 2, 3)
        count = max(n for n in (1, 2, 3) if not x.shape[axis] % n)
        parts = [
            self.like(x, [size // count if i == axis else size for i, size in enumerate(x.shape)]) for _ in range(count)
        ]
        sizes = self.integers([x.shape[axis] // count] * count)
        return self.add(
            kind,
            [self.integers(axis), x] if kind == "SPLIT" else [x, sizes, self.integers(axis)],
            *parts,
            numSplits=count,
        )

    def pack(self, x, kind):
        axis, rows = (
            self.pick(1, 2, 3),
            self.add("RESHAPE", [x], self.like(x, [1, x.shape[1] * x.shape[2], x.shape[3]])),
        )
        other = self.like(rows, data=self.numbers.randint(-128, 128, rows.shape))
        return self.add(
            kind, [rows, other], self.like(x, [*rows.shape[:axis], 2, *rows.shape[axis:]]), valuesCount=2, axis=axis
        )

    def strided_slice(self, x, kind):
        begin, step = [self.random.randrange(size) for size in x.shape], [1, *(self.pick(1, 2, -1) for _ in range(3))]
        end = [self.pick(size, size + 3) if s > 0 else -size - 1 for size, s in zip(x.shape, step)]
        mask = self.pick(0, 2, 12)
        shape = [
            len(range(n)[None if mask >> i & 1 else b : e : s])
            for i, (n, b, e, s) in enumerate(zip(x.shape, begin, end, step))
        ]
        begin = [b - self.pick(0, size) for b, size in zip(begin, x.shape)]
        return self.add(kind, [x, *map(self.integers, (begin, end, step))], self.like(x, shape), beginMask=mask)

    def slice(self, x, kind):
        begin = [self.random.randrange(size) for size in x.shape]
        sizes = [self.pick(-1, 1, size - first) for size, first in zip(x.shape, begin)]
        shape = [n if n > 0 else size - first for n, size, first in zip(sizes, x.shape, begin)]
        return self.add(kind, [x, self.integers(begin), self.integers(sizes)], self.like(x, shape))

    def resize(self, x, kind):
        sizes, option = (
            [self.pick(1, 3, 7, 2 * size) for size in x.shape[1:3]],
            self.pick("alignCorners", "halfPixelCenters", ""),
        )
        return self.add(kind, [x, self.integers(sizes)], self.like(x, [1, *sizes, x.shape[3]]), **{option: True})


FUNCTIONS = ["QUANTIZE", "RELU", "RELU6", "LEAKY_RELU", "HARD_SWISH", "LOGISTIC", "TANH"]
OPERATORS = {
    **dict.fromkeys(("ADD", "SUB", "MUL", "PRELU", "MAXIMUM", "MINIMUM"), "binary"),
    **dict.fromkeys((*FUNCTIONS, "SOFTMAX", "LOG_SOFTMAX"), "function"),
    **dict.fromkeys(("MAX_POOL_2D", "AVERAGE_POOL_2D"), "pool"),
    **dict.fromkeys(("RESIZE_NEAREST_NEIGHBOR", "RESIZE_BILINEAR"), "resize"),
    **dict.fromkeys(("PAD", "PADV2"), "pad"),
    **{x: x.lower() for x in ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "MEAN", "RESHAPE")},
    **{x: x.lower() for x in ("TRANSPOSE", "CONCATENATION", "PACK", "STRIDED_SLICE", "SLICE")},
    **dict.fromkeys(("SPLIT", "SPLIT_V"), "split"),
}


def single_operator(kind, seed):
    maker = Maker(seed)
    shape = (
        [1, 1, 1, 256]
        if kind in FUNCTIONS
        else [1, *(maker.pick(1, 2, 5, 6, 9) for _ in range(2)), maker.pick(1, 3, 4, 10, 70)]
    )
    x = maker.input(shape, scale=maker.scale(maker.pick(0.005, 0.05, 0.05, 0.5)))
    return maker.content(getattr(maker, OPERATORS[kind])(x, kind))


def near_ties(kind, seed):
    """With a multiplier such as 0.7, whose last bit decides many roundings. So its precision shows."""
    maker = Maker(seed)
    first, second, ratio = maker.scale() * 1.1, maker.scale() * 1.3, maker.pick(0.7, 0.9, 1.1, 1.3)
    x = maker.input([1, 256, 1, 1], scale=first, zero=0)

    def result(scale, channels=1):
        return maker.tensor([1, 256, 1, channels], scale=scale / ratio, zero=0)

    if kind in ("QUANTIZE", "RELU", "LEAKY_RELU"):
        return maker.content(maker.add(kind, [x], result(first), alpha=maker.pick(1.0, 3 / 7, 0.9 / ratio)))
    if kind in ("RELU6", "MAX_POOL_2D"):  # where 6 lies between two values
        x.quantization.scale = [6 / (seed + 20.5)]
        window = dict.fromkeys(("strideH", "strideW", "filterHeight", "filterWidth"), 1)
        return maker.content(maker.add(kind, [x], maker.like(x), fusedActivationFunction=3, **window))
    if kind == "HARD_SWISH":  # whose multiplier has 16 bits
        y = maker.tensor(x.shape, scale=first * 2**14 / (maker.random.randrange(2**14, 2**15) + 0.5), zero=0)
        return maker.content(maker.add(kind, [x], y))
    if kind == "MEAN":
        return maker.content(maker.add(kind, [x, maker.integers([2])], result(first), keepDims=True))
    if kind in ("ADD", "SUB", "MUL", "PRELU"):
        other = maker.tensor([256], scale=maker.pick(second, first * 0.7), zero=0, data=range(-128, 128))
        product = first * other.quantization.scale[0]
        return maker.content(maker.add(kind, [x, other], result(first if kind in ("ADD", "SUB") else product, 256)))
    shape = {"FULLY_CONNECTED": [2, 1], "DEPTHWISE_CONV_2D": [1, 1, 1, 2]}.get(kind, [2, 1, 1, 1])
    weights = maker.tensor(shape, "int8", [second] * (1 + seed % 2), 0, np.reshape([1, -1], shape), shape.index(2))
    bias = maker.tensor([2], "int32", [first * second] * (1 + seed % 2), 0, [0, 0])
    y, options = result(first * second, 2), {"strideH": 1, "strideW": 1, "depthMultiplier": 2, "keepNumDims": True}
    operands = [maker.integers(y.shape), weights, x, bias] if kind == "TRANSPOSE_CONV" else [x, weights, bias]
    return maker.content(maker.add(kind, operands, y, **options))


def small_network(seed, edges=None, kinds=None):
    """With int8, uint8 or float32 at its edges, and two outputs."""
    maker, shape = Maker(seed), [1, 7, 6, 3]
    x = maker.input(shape, edges := edges or maker.pick("int8", "uint8", "float32"))
    results = [x if edges == "int8" else maker.add("QUANTIZE", [x], maker.tensor(shape))]
    for kind in kinds or [maker.pick(*OPERATORS, *["CONV_2D"] * 8) for _ in range(6)]:
        results.append(getattr(maker, OPERATORS[kind])(results[-1], kind))
    y = results[-1]
    if edges != "int8":
        y = maker.add("DEQUANTIZE" if edges == "float32" else "QUANTIZE", [y], maker.tensor(y.shape, edges))
    return maker.content(y, results[1])


def _one(shape):
    return tuple(shape[1:] if len(shape) > 1 and shape[0] == 1 else shape)


def inputs_for(content, count, seed=0):
    """Noise, some of it faint or smooth. The first input of 256 values has each of them; floats have ties."""
    graph, numbers, found = unpacked(content).subgraphs[0], np.random.RandomState(seed), []
    for tensor in (graph.tensors[number] for number in graph.inputs):
        x = numbers.randint(-128, 128, (count, *_one(tensor.shape)))
        x[1::3] = x[1::3].cumsum(1) // (4 + x.shape[1] // 8) % 256 - 128
        x[2::5] >>= 4
        if x[0].size == 256:
            x[0].flat = range(-128, 128)
        if tensor.type == schema.TensorType.FLOAT32:
            scale = graph.tensors[graph.operators[0].outputs[0]].quantization.scale[0]
            found.append(((x + numbers.choice([0, 0.3, 0.5], x.shape)) * scale).astype(np.float32))
        else:
            found.append(x.astype(np.int8) if tensor.type == schema.TensorType.INT8 else (x + 128).astype(np.uint8))
    return tuple(found)


def on_micro(content, inputs):
    runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    interpreter, graph, rows = (
        runtime.Interpreter.from_bytes(content, arena_size=2**24),
        unpacked(content).subgraphs[0],
        [],
    )
    for row in zip(*inputs):
        for index, x in enumerate(row):
            interpreter.set_input(np.ascontiguousarray(x).reshape(graph.tensors[graph.inputs[index]].shape), index)
        interpreter.invoke()
        rows.append([interpreter.get_output(index).copy() for index in range(len(graph.outputs))])
    return [np.stack(parts).reshape(len(rows), *_one(parts[0].shape)) for parts in zip(*rows)]
