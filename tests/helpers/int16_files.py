"""Seeded files with int16 activations or 4-bit weights, and inputs for them. Nothing here is bittrue's."""

import math

import numpy as np

from helpers.int8_files import OPERATORS, Maker
from helpers.litert import schema, unpacked

WEIGHTED = ["CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED"]
_SYMMETRIC = ["MUL", "RELU", "LOGISTIC", "TANH", "SOFTMAX", "CONCATENATION"]  # these kernels refuse a zero point
_OTHERS = ["ADD", "SUB", "PRELU", "MAXIMUM", "MINIMUM", "QUANTIZE", "RELU6", "LEAKY_RELU", "MEAN", "PAD", "PADV2"]
_OTHERS += ["MAX_POOL_2D", "AVERAGE_POOL_2D", "RESIZE_NEAREST_NEIGHBOR", "RESHAPE", "TRANSPOSE", "PACK", "SLICE"]
_OTHERS += ["STRIDED_SLICE", "SPLIT", "SPLIT_V"]
KINDS = [*WEIGHTED, *_SYMMETRIC, *_OTHERS]
CONVERSIONS = [f"QUANTIZE {operand} int16" for operand in ("float32", "int8", "int32")]
CONVERSIONS += ["QUANTIZE int8 int32", "QUANTIZE int16 int8", "QUANTIZE int16 int32", "QUANTIZE int32 int8"]
CONVERSIONS += ["DEQUANTIZE int16 float32", "SOFTMAX int8 int16"]
WITH_INT4 = [f"{kind} int4" for kind in ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")]
CASES = [*KINDS, *CONVERSIONS, *WITH_INT4]


class Int16Maker(Maker):
    """A tensor is int16 unless another type is asked for."""

    def __init__(self, seed, kind=""):
        super().__init__(seed)
        self.kind = kind
        self.zeros = [0] if kind in _SYMMETRIC or not kind or seed % 3 else [0, 5, -300]

    def tensor(self, shape, dtype="int16", scale=None, zero=None, data=None, axis=0):
        if dtype == "int16":
            scale = self.scale(0.0003) if scale is None else scale
            zero = self.pick(*self.zeros) if zero is None else zero
            data = None if data is None else np.multiply(data, 255)
        return super().tensor(shape, dtype, scale, zero, data, axis)

    def input(self, shape, dtype="int16", **more):
        return super().input(shape, dtype, **more)

    def weighted(self, x, shape, axis, result):
        count, scale = shape[axis], x.quantization.scale[0]
        scales = [self.scale(0.004) for _ in range(self.pick(1, count, count))]
        weight = self.pick(self.numbers.randint(-128, 128, shape), self.numbers.choice([-128, 127], shape))
        bias_type = self.pick("int64", "int32") if self.kind in ("CONV_2D", "FULLY_CONNECTED") else "int64"
        reach = self.pick(2**20, 2**20, 2**31 if bias_type == "int32" else 2**35)
        bias_values = self.numbers.randint(-reach, reach, count, np.int64)
        bias = self.tensor([count], bias_type, [scale * each for each in scales], 0, bias_values)
        spread = max((weight.size / count) ** 0.5, reach / 2**22)
        y = self.tensor(result, scale=self.scale(scale * self.pick(0.3, 0.3, 0.3, 0.001) * spread))
        return self.tensor(shape, "int8", scales, 0, weight, axis), bias, y

    def add(self, kind, inputs, *outputs, **options):
        if kind == "FULLY_CONNECTED" and inputs[2] is None:
            options["quantizedBiasType"] = self.pick(0, schema.TensorType.INT32, schema.TensorType.INT64)
        return super().add(kind, inputs, *outputs, **options)

    def binary(self, x, kind):
        if kind == "PRELU":
            slopes = self.tensor(
                x.shape[3:], "int8", self.scale(0.005), data=self.numbers.randint(-128, 128, x.shape[3:])
            )
            return self.add(kind, [x, slopes], self.tensor(x.shape, scale=self.scale(x.quantization.scale[0])))
        return super().binary(x, kind)

    def function(self, x, kind):
        is_fixed = kind in ("LOGISTIC", "TANH", "SOFTMAX")
        y = self.tensor(x.shape, scale=2**-15 if is_fixed else self.scale(x.quantization.scale[0]))
        return self.add(kind, [x], y, alpha=self.pick(0.1, 0.3, 1.5, -0.2), beta=self.pick(1.0, 1.0, 0.37, 3.0))


class Int4Maker(Maker):
    def weighted(self, x, shape, axis, result):
        is_matrix = len(shape) == 2
        count, scale = shape[axis], x.quantization.scale[0]
        scales = [self.scale(0.06) for _ in range(1 if is_matrix else self.pick(1, count))]
        packed = self.numbers.randint(-128, 128, (math.prod(shape) + 1) // 2)
        weight = self.tensor(shape, "int8", scales, 0, packed, axis)
        weight.type = schema.TensorType.INT4
        bias = self.tensor([count], "int32", [scale * each for each in scales], 0, self.numbers.randint(-99, 99, count))
        return weight, bias, self.tensor(result, scale=self.scale(scale * 0.3 * (math.prod(shape) / count) ** 0.5))


def _conversion(kind, operand, result, seed):
    maker = Int16Maker(seed, kind)
    shape = [1, 3, maker.pick(2, 10, 70)]
    around = {"int8": 0.05, "int16": 0.0003, "int32": 0.00001}

    def quantization(dtype):
        return {} if dtype == "float32" else {"scale": maker.scale(around[dtype]), "zero": maker.pick(0, 0, 7, -100)}

    x = maker.input(shape, operand, **quantization(operand))
    declared = {"scale": 2**-16, "zero": -(2**15)} if kind == "SOFTMAX" else quantization(result)
    return maker.content(maker.add(kind, [x], maker.tensor(shape, result, **declared), beta=maker.pick(1.0, 0.37)))


def single_operator(case, seed):
    kind, *types = case.split()
    if len(types) == 2:
        return _conversion(kind, *types, seed)
    maker = Int4Maker(seed) if types else Int16Maker(seed, kind)
    shape = [1, *(maker.pick(1, 2, 5, 6, 9) for _ in range(2)), maker.pick(1, 3, 4, 10, 70)]
    x = maker.input(shape, scale=maker.scale(0.05 if types else maker.pick(0.00003, 0.0003, 0.0003, 0.003)))
    return maker.content(getattr(maker, OPERATORS[kind])(x, kind))


def small_network(seed, edges=None, kinds=None):
    """With int16, int8 or float32 at its edges, and two outputs."""
    maker, shape = Int16Maker(seed), [1, 7, 6, 3]
    edges = edges or maker.pick("int16", "int8", "float32")
    x = maker.input(shape, edges)
    results = [x if edges == "int16" else maker.add("QUANTIZE", [x], maker.tensor(shape))]
    for kind in kinds or [maker.pick(*KINDS, *["CONV_2D"] * 8) for _ in range(6)]:
        results.append(getattr(maker, OPERATORS[kind])(results[-1], kind))
    y = results[-1]
    if edges != "int16":
        y = maker.add("DEQUANTIZE" if edges == "float32" else "QUANTIZE", [y], maker.tensor(y.shape, edges))
    return maker.content(y, results[1])


def inputs_for(content, count, seed=0):
    """Noise, some of it faint and some at the limits. Floats have ties, and go past the range."""
    graph, numbers, found = unpacked(content).subgraphs[0], np.random.RandomState(seed), []
    for tensor in (graph.tensors[number] for number in graph.inputs):
        shape = tensor.shape[1:] if len(tensor.shape) > 1 and tensor.shape[0] == 1 else tensor.shape
        x = numbers.randint(-(2**15), 2**15, (count, *shape))
        x[1::3] >>= 5
        x[2::5] = np.where(x[2::5] < 0, -(2**15), 2**15 - 1)
        if tensor.type == schema.TensorType.FLOAT32:
            scale = graph.tensors[graph.operators[0].outputs[0]].quantization.scale[0]
            found.append(((x + numbers.choice([0, 0.3, 0.5], x.shape)) * scale).astype(np.float32))
        elif tensor.type == schema.TensorType.INT32:
            found.append((x << numbers.choice([0, 4, 16], x.shape)).astype(np.int32))
        else:
            found.append(x.astype(np.int16) if tensor.type == schema.TensorType.INT16 else (x >> 8).astype(np.int8))
    return tuple(found)
