"""Seeded TFLite files with state. Nothing here is bittrue's."""

import numpy as np

from helpers.int8_files import Maker
from helpers.litert import schema, unpacked


class StateMaker(Maker):
    def statement(self, kind, inputs, **options):
        """An operator without a result."""
        self.add(kind, inputs, self.graph.tensors[0], **options)
        self.graph.operators[-1].outputs = []

    def handle(self, name, container=""):
        return self.add("VAR_HANDLE", [], self.tensor([], "resource"), container=container, sharedName=name)

    def initialize(self, values, requantizes=False):
        """CALL_ONCE, with a subgraph that assigns each named variable a constant, which may pass a QUANTIZE first."""
        self.statement("CALL_ONCE", [], initSubgraphIndex=len(self.model.subgraphs))
        main, self.graph = self.graph, schema.SubGraphT()
        self.graph.tensors, self.graph.operators, self.graph.inputs, self.graph.outputs = [], [], [], []
        for name, data in values.items():
            value = self.tensor(data.shape, data.dtype.name, data=data)
            if requantizes:
                value = self.add("QUANTIZE", [value], self.tensor(data.shape))
            self.statement("ASSIGN_VARIABLE", [self.handle(name), value])
        self.model.subgraphs.append(self.graph)
        self.graph = main

    def variable(self, shape, dtype, scale, zero):
        x = self.tensor(shape, dtype, scale, zero)
        x.isVariable = True
        return x

    def weights(self, shape, scale, dtype="int8", most=128):
        return self.tensor(shape, dtype, self.scale(scale), 0, self.numbers.randint(-most, most, shape))


def streaming(seed):
    """A convolution over a window of the past, and a delay line that is read before and after it is assigned."""
    maker = StateMaker(seed)
    past, channels, is_float = maker.pick(1, 2, 5), maker.pick(1, 4, 9), seed % 4 == 3
    x = maker.input([1, 1, 1, channels])
    first = {"past": maker.numbers.randint(-128, 128, [1, past, 1, channels]).astype(np.int8)}
    if is_float:
        first["past"] = first["past"].astype(np.float32) * x.quantization.scale[0]
    if seed % 4:  # or else tflite-micro fills the variable with its zero point
        maker.initialize(first, requantizes=seed % 4 == 2)
    handle = maker.handle("past")
    old = maker.like(x, first["past"].shape)
    if is_float:
        maker.add("QUANTIZE", [maker.add("READ_VARIABLE", [handle], maker.tensor(old.shape, "float32"))], old)
    else:
        maker.add("READ_VARIABLE", [handle], old)
    window = maker.add("CONCATENATION", [old, x], maker.like(x, [1, past + 1, 1, channels]), axis=1)
    kept = maker.add("SLICE", [window, maker.integers([0, 1, 0, 0]), maker.integers(old.shape)], maker.like(old))
    if is_float:
        kept = maker.add("DEQUANTIZE", [kept], maker.tensor(old.shape, "float32"))
    maker.statement("ASSIGN_VARIABLE", [handle, kept])
    weight, bias, y = maker.weighted(window, [channels, past + 1, 1, channels], 0, x.shape)
    maker.add("CONV_2D", [window, weight, bias], y, padding=1, strideH=1, strideW=1)

    delay = maker.handle("delay")
    before = maker.add("READ_VARIABLE", [delay], maker.like(x))
    maker.statement("ASSIGN_VARIABLE", [delay, x])
    after = maker.add("READ_VARIABLE", [maker.handle("delay")], maker.like(x))
    y = maker.add("QUANTIZE", [y], maker.like(x))
    return maker.content(maker.add("CONCATENATION", [y, before, after], maker.like(x, [1, 3, 1, channels]), axis=1))


def lstm(seed, dtype="int8", **options):
    maker, is_wide = StateMaker(seed), dtype == "int16"
    steps, batch, inputs, units = maker.pick(1, 2, 4), maker.pick(1, 1, 3), maker.pick(1, 5, 20), maker.pick(1, 6, 17)
    time_major, fineness = bool(seed % 2), 256 if is_wide else 1
    leading = [steps, batch] if time_major else [batch, steps]
    zero = (0 if seed % 3 else 700) if is_wide else None
    x = maker.input([*leading, inputs], dtype, scale=maker.scale(0.02 / fineness), zero=zero)
    hidden = maker.variable([batch, units], dtype, maker.scale(0.008 / fineness), zero)
    cell = maker.variable([batch, units], "int16", maker.pick(*[2.0**-n for n in (9, 11, 12, 13, 15)], 0.0003), 0)
    weights = [maker.weights([units, size], maker.pick(0.002, 0.01, 0.05)) for size in [inputs] * 4 + [units] * 4]
    biases = [maker.weights([units], 1e-4, "int64" if is_wide else "int32", 9999 * fineness) for _ in range(4)]
    operands = [x, *weights, None, None, None, *biases, None, None, hidden, cell, None, None, None, None]
    usual = {"fusedActivationFunction": 4, "timeMajor": time_major, "cellClip": maker.pick(0.0, 10.0, 0.7)}
    y = maker.like(hidden, [*leading, units], dtype=dtype)
    maker.add("UNIDIRECTIONAL_SEQUENCE_LSTM", operands, y)
    operator = maker.graph.operators[-1]
    operator.builtinOptionsType = schema.BuiltinOptions.UnidirectionalSequenceLSTMOptions
    operator.builtinOptions = schema.UnidirectionalSequenceLSTMOptionsT()
    vars(operator.builtinOptions).update(usual | options)
    return maker.content(y)


def svdf(seed, dtype="int8"):
    """`dtype` is that of the state."""
    maker, fineness = StateMaker(seed), 256 if dtype == "int16" else 1
    batch, inputs, units, rank = maker.pick(1, 1, 2), maker.pick(1, 7, 30), maker.pick(1, 5), maker.pick(1, 1, 3)
    filters, memory = units * rank, maker.pick(1, 2, 5)
    x = maker.input([batch, inputs])
    features = maker.weights([filters, inputs], 0.01 / inputs**0.5)
    largest = 128 * maker.pick(1, fineness)  # with the larger one, sums of int16 states can pass 32 bits
    by_age = maker.weights([filters, memory], 0.01 / fineness, dtype, largest)
    zero = None if dtype == "int8" else maker.pick(0, 0, 0, 300)
    state = maker.variable([batch, filters * memory], dtype, maker.scale(0.1 / fineness), zero)
    sum_scale = state.quantization.scale[0] * by_age.quantization.scale[0]
    bias = maker.tensor([units], "int32", sum_scale, 0, maker.numbers.randint(-999, 999, units))
    y = maker.tensor([batch, units], scale=maker.scale(sum_scale * fineness * largest))
    maker.add("SVDF", [x, features, by_age, bias, state], y)
    operator = maker.graph.operators[-1]
    operator.builtinOptionsType, operator.builtinOptions = schema.BuiltinOptions.SVDFOptions, schema.SVDFOptionsT()
    vars(operator.builtinOptions).update(rank=rank, fusedActivationFunction=maker.pick(0, 1))
    return maker.content(y)


MAKERS = {
    "variables": streaming,
    "lstm-int8": lstm,
    "lstm-int16": lambda seed: lstm(seed, "int16"),
    "svdf-int8": svdf,
    "svdf-int16": lambda seed: svdf(seed, "int16"),
}


def stream_for(content, count, seed=0):
    """Noise for the one input, some of it faint."""
    graph = unpacked(content).subgraphs[0]
    tensor = graph.tensors[graph.inputs[0]]
    dtype = np.int16 if tensor.type == schema.TensorType.INT16 else np.int8
    shape = tensor.shape[1:] if tensor.shape[0] == 1 else tensor.shape
    x = np.random.RandomState(seed).randint(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, (count, *shape))
    x[1::3] >>= 4
    return x.astype(dtype)
