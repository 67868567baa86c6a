"""Makers of quantized ONNX files with one operator, or a few."""

import ml_dtypes
import numpy as np

from helpers.quantized_onnx import Bytes, FileMaker


def image(maker, channels):
    sizes = [maker.pick(5, 8, 11) for _ in range(maker.pick(1, 2, 2))]
    return maker.input(channels, *sizes), len(sizes)


def window(maker, rank, is_pooling=False):
    kernel = [maker.pick(1, 2, 3, 3) for _ in range(rank)]
    attributes = {"kernel_shape": kernel, "strides": [maker.pick(1, 2, 3) for _ in range(rank)]}
    if maker.pick(True, False, False):
        attributes["strides"] = [min(pair) for pair in zip(kernel, attributes["strides"])]
        return attributes | {"auto_pad": maker.pick("SAME_UPPER", "SAME_LOWER", "VALID")}
    attributes["pads"] = [maker.random.randint(taps if is_pooling else 3) for taps in kernel * 2]
    if is_pooling:
        return attributes | {"ceil_mode": maker.pick(0, 1)}
    return attributes | {"dilations": [maker.pick(1, 1, 2) for _ in range(rank)]}


def conv(maker):
    groups, inputs, outputs = maker.pick((1, 3, 5), (1, 16, 8), (2, 3, 2), (16, 1, 1), (5, 1, 2))
    x, rank = image(maker, groups * inputs)
    attributes = window(maker, rank)
    return maker.weighted(
        "Conv", x, (groups * outputs, inputs, *attributes["kernel_shape"]), group=groups, **attributes
    )


def gemm(maker):
    features = maker.pick(7, 64, 2000)  # the last has sums past 2**24
    if maker.pick(True, False):
        return maker.weighted("Gemm", maker.input(features), (9, features), transB=1)
    return maker.weighted("Gemm", maker.input(features), (features, 9), axis=1)


def matmul(maker):
    return maker.weighted("MatMul", maker.input(*maker.pick((), (3,), (2, 3)), 20), (20, 7), axis=1)


def matmul_of_activations(maker):
    first, second = maker.pick(((4, 6), (6, 5)), ((2, 4, 6), (2, 6, 5)), ((2, 4, 6), (1, 6, 5)))
    return maker.group("MatMul", maker.input(*first), maker.input(*second), about=0.6)


def of_two(kind, about):
    def make(maker):
        shapes = maker.pick(((700,), (700,)), ((6, 9, 9), (6, 1, 1)), ((40, 1), (40, 17)), ((1, 30), (20, 30)))
        return maker.group(kind, *(maker.input(*shape) for shape in shapes), about=about)

    return make


def with_constant(maker):
    shape = maker.pick((), (6, 1, 1), (9,))
    constant = Bytes(maker.stored(maker.random.randint(0, 256, shape)), *maker.parameters())
    operands = [maker.input(6, 9, 9), constant][:: maker.pick(1, -1)]
    return maker.group(maker.pick("Add", "Mul"), *operands, about=0.1)


def average_pool(maker):
    x, rank = image(maker, 6)
    parameters = maker.pick(None, x[1:])
    attributes = window(maker, rank, is_pooling=True)
    return maker.group("AveragePool", x, parameters=parameters, count_include_pad=maker.pick(0, 1), **attributes)


def global_average(maker):
    x = maker.input(9, 4, 6)
    kind, attributes = maker.pick(("GlobalAveragePool", {}), ("AveragePool", {"kernel_shape": [4, 6]}))
    return maker.group(kind, x, parameters=maker.pick(None, x[1:]), **attributes)


def max_pool(maker):
    x, rank = image(maker, 3)
    return maker.move("MaxPool", x, **window(maker, rank, is_pooling=True))


def softmax(maker):
    maker.opset = maker.pick(11, 17) if maker.qoperators else 17
    x = maker.input(*maker.pick((2,), (4,), (10,), (300,), (3, 8), (3, 4, 5)))
    parameters = maker.parameters(scale=maker.pick(1 / 256, 1 / 255, 0.001), zero_point=maker.pick(0, 0, 3))
    return maker.group("Softmax", x, parameters=parameters, axis=maker.pick(1, -1))


def concat(maker):
    parts = [maker.input(size, 9) for size in (30, 1, 7)]
    return maker.group("Concat", *parts, parameters=maker.pick(None, parts[0][1:]), axis=maker.pick(1, -2))


def small_network(maker):
    x = maker.weighted("Conv", maker.input(3, 10, 10), (8, 3, 3, 3), pads=[1] * 4)
    y = maker.weighted("Conv", maker.group("LeakyRelu", x, about=0.15, alpha=0.1), (8, 1, 3, 3), pads=[1] * 4, group=8)
    gate = maker.group("Sigmoid", maker.group("GlobalAveragePool", y), about=0.004)
    y = maker.group("Add", x, maker.group("Mul", y, gate, about=0.2), about=0.3)
    y = maker.move("Flatten", maker.move("MaxPool", y, kernel_shape=[2, 2], strides=[2, 2]))
    return maker.weighted("Gemm", y, (5, 200), transB=1)


KERNELS = {
    **{make.__name__: make for make in (conv, gemm, matmul, matmul_of_activations, with_constant, average_pool)},
    **{make.__name__: make for make in (global_average, max_pool, softmax, concat, small_network)},
    "add": of_two("Add", 0.08),
    "mul": of_two("Mul", 0.15),
    "leaky_relu": lambda maker: maker.group("LeakyRelu", maker.input(500), alpha=maker.pick(0.01, 0.1, 0.5)),
    "sigmoid": lambda maker: maker.group("Sigmoid", maker.input(500), about=0.004),
}


def in_float(function, *shapes, about=0.05):
    """A chain of float nodes between DequantizeLinear and QuantizeLinear."""
    operands = shapes or [(500,)]
    return lambda m: m.quantize(function(m, *(m.real(m.input(*shape)) for shape in operands)), about=about)


def moved(kind, *operands, shape=(4, 6, 6), opset=17, **attributes):
    def make(maker):
        maker.opset = opset
        constants = ["" if x is None else maker.constant(x, np.asarray(x).dtype) for x in operands]
        x = maker.input(*shape)
        return maker.quantize(maker.node(kind, maker.real(x), *constants, **attributes), maker.pick(None, x[1:]))

    return make


def computed_reshape(m, x):
    batch = m.node("Unsqueeze", m.node("Gather", m.node("Shape", x), m.constant(0, np.int64)), m.integers(0))
    return m.node("Reshape", x, m.node("Concat", batch, m.integers(2, -1), axis=0))


def conv_then(function, zero_point=0):
    return lambda m: m.weighted(
        "Conv", m.input(4, 6, 6), (5, 4, 3, 3), then=lambda y: function(m, y), zero_point=zero_point
    )


def quantized_twice(maker):
    x = maker.weighted("Gemm", maker.input(30), (40, 30), transB=1, zero_point=100)
    return maker.quantize(maker.real(x), about=0.15, zero_point=140)


def fake_quantized_weights(maker):
    """As quantization-aware training exports them: float weights behind a pair, and a float bias."""
    weights = maker.quantize(maker.constant(maker.random.normal(0, 0.2, (5, 4, 3, 3))), about=0.004, zero_point=128)
    bias = maker.constant(maker.random.normal(0, 1, 5))
    return maker.quantize(maker.node("Conv", maker.real(maker.input(4, 6, 6)), maker.real(weights), bias), about=0.1)


def gemm_without_quantize(maker):
    maker.weighted("Gemm", maker.input(50), (9, 50), transB=1)
    return maker.nodes.pop().input[0]


def bias_scale_slightly_off(maker):
    x = maker.input(4, 6, 6)
    weights = Bytes(maker.stored(maker.random.randint(0, 256, (5, 4, 3, 3))), *maker.parameters(0.004, zero_point=128))
    scale = maker.constants[x.scale] * maker.constants[weights.scale] * maker.pick(0.992, 1.005, 1.009)
    bias = maker.real([maker.constant(maker.random.randint(-9000, 9000, 5), np.int32), maker.constant(scale)])
    return maker.quantize(maker.node("Conv", maker.real(x), maker.real(weights), bias), about=0.15)


FUNCTIONS = [
    *("Relu", "Abs", "Neg", "Floor", "Round", "Sign", "HardSigmoid", "HardSwish", "ThresholdedRelu"),
    *("Tanh", "Erf", "Elu", "Selu", "Celu", "Softplus", "Softsign", "Exp", "Sin", "Log", "Sqrt"),
]
SCALES = np.float32([1, 1, 2, 1.5])
PADS = [0, 0, 1, 2, 0, 1, 2, 0]
ONLY_QDQ = {
    **{kind: in_float(lambda m, x, kind=kind: m.node(kind, x), about=0.02) for kind in FUNCTIONS},
    **{
        kind: in_float(lambda m, a, b, kind=kind: m.node(kind, a, b), (6, 80), (6, 1))
        for kind in ("Sub", "Div", "Max", "Min", "Sum")
    },
    "silu": in_float(lambda m, x: m.node("Mul", x, m.node("Sigmoid", x))),
    "hard swish in steps": in_float(
        lambda m, x: m.node(
            "Div",
            m.node("Mul", x, m.node("Clip", m.node("Add", x, m.constant(3)), m.constant(0), m.constant(6))),
            m.constant(6),
        )
    ),
    "a gate that is not quantized": in_float(
        lambda m, a, b: m.node("Mul", a, m.node("HardSigmoid", b)), (6, 80), (6, 1)
    ),
    "constant first": in_float(lambda m, x: m.node("Sub", m.constant(0.3), x)),
    "prelu": in_float(lambda m, x: m.node("PRelu", x, m.constant([[0.1], [-0.3], [0.25]])), (3, 200)),
    "normalization": in_float(
        lambda m, x: m.node("Div", m.node("Sub", x, m.constant([0.1, 0.2, 0.4])), m.constant([0.7, 2, 0.9])), (200, 3)
    ),
    "add and relu": in_float(lambda m, a, b: m.node("Relu", m.node("Add", a, b)), (700,), (700,)),
    "maximum of a falling function": in_float(
        lambda m, x: m.node("MaxPool", m.node("Abs", x), kernel_shape=[3]), (2, 50)
    ),
    "add and flatten": in_float(lambda m, a, b: m.node("Flatten", m.node("Add", a, b)), (40, 20), (40, 20)),
    "add and slice": in_float(
        lambda m, a, b: m.node("Slice", m.node("Add", a, b), *map(m.integers, (1, 900, 1))), (900,), (900,)
    ),
    "dropout between two pairs": in_float(lambda m, x: m.node("Dropout", x)),
    "computed reshape": in_float(computed_reshape, (4, 6)),
    "split": in_float(lambda m, x: m.node("Concat", *m.node("Split", x, results=3, axis=1)[::-1], axis=2), (6, 5)),
    "moved input": lambda m: m.quantize(m.node("Transpose", m.float_input(5, 6, 3), perm=[0, 3, 1, 2])),
    "conv and relu": conv_then(lambda m, y: m.node("Relu", y)),
    "conv and reshape": conv_then(lambda m, y: m.node("Reshape", y, m.integers(0, -1)), zero_point=None),
    "transpose": moved("Transpose", perm=[0, 2, 3, 1]),
    "slice": moved("Slice", [5, 1], [0, 100], [2, -1], [-2, 3]),
    "gather": moved("Gather", [3, 0, 0, -1], axis=1),
    "gather of one": moved("Gather", 2, axis=2),
    "tile": moved("Tile", [1, 2, 1, 2]),
    "expand": moved("Expand", [1, 4, 3], shape=(4, 1)),
    "unsqueeze": moved("Unsqueeze", [1, -1]),
    "squeeze": moved("Squeeze", [2], shape=(4, 1, 3)),
    "pad": moved("Pad", PADS),
    "pad with a value": moved("Pad", PADS, np.float32(0.7)),
    "pad that crops": moved("Pad", [0, 0, -1, 2, 0, 1, 2, -3]),
    "reflect": moved("Pad", PADS, mode="reflect"),
    "resize": moved("Resize", None, SCALES, mode="nearest"),
    "resize as torch": moved("Resize", None, SCALES, coordinate_transformation_mode="asymmetric", nearest_mode="floor"),
    "depth to space": moved("DepthToSpace", blocksize=2, shape=(8, 3, 2)),
    "pixel shuffle": moved("DepthToSpace", blocksize=2, mode="CRD", shape=(8, 3, 2)),
    "space to depth": moved("SpaceToDepth", blocksize=3),
    "global maximum": moved("GlobalMaxPool"),
    "maximum over axes": moved("ReduceMax", [1, -1], keepdims=0, opset=18),
    "quantized twice": quantized_twice,
    "fake-quantized weights": fake_quantized_weights,
    "gemm without quantize": gemm_without_quantize,
    "bias scale slightly off": bias_scale_slightly_off,
}


def file_of(make, seed, maker_type=FileMaker, **options):
    maker = maker_type(seed, **options)
    return maker.model(make(maker))


class PowersOfTwo(FileMaker):
    """With these scales float32 holds every sum, so the runtime is an oracle even where it has no integer kernel."""

    def scale(self, about=0.05):
        return 2.0 ** round(np.log2(about * self.random.uniform(0.5, 2)))


def conv_transpose(maker):
    groups = maker.pick(1, 1, 2)
    x, rank = image(maker, 4)
    attributes = {
        "strides": [maker.pick(2, 3) for _ in range(rank)],
        "dilations": [maker.pick(1, 2) for _ in range(rank)],
        "pads": [maker.pick(0, 1, 3) for _ in range(2 * rank)],
        "output_padding": [maker.pick(0, 1) for _ in range(rank)],
    }
    weights = maker.real(maker.weights((4, 3, *[maker.pick(1, 3, 4) for _ in range(rank)]), axis=1), axis=1)
    return maker.quantize(maker.node("ConvTranspose", maker.real(x), weights, group=groups, **attributes), about=0.1)


def four_bits(maker):
    maker.opset = 21
    dtype, low = maker.pick((ml_dtypes.int4, -8), (ml_dtypes.uint4, 0))
    integers = maker.constant(maker.random.randint(low, low + 16, (5, 4, 3, 3)), dtype)
    scales = maker.constant([maker.scale(0.05) for _ in range(5)])
    weights = maker.real([integers, scales, maker.constant([low + 7] * 5, dtype)], axis=0)
    return maker.quantize(maker.node("Conv", maker.real(maker.input(4, 6, 6)), weights), about=0.15)


def matmul_and_bias(maker):
    weights = maker.node("Transpose", maker.real(maker.weights((7, 20)), axis=0))
    product = maker.node("MatMul", maker.real(maker.input(3, 20)), weights)
    return maker.quantize(maker.node("Add", product, maker.constant(maker.random.randint(-64, 64, 7) / 32)), about=0.1)


def bias_scale_far_off(maker):
    x = maker.input(20)
    weights = Bytes(maker.stored(maker.random.randint(0, 256, (20, 5))), *maker.parameters(0.004, zero_point=128))
    scale = maker.constants[x.scale] * maker.constants[weights.scale] * 2
    bias = maker.real([maker.constant(maker.random.randint(-9000, 9000, 5), np.int32), maker.constant(scale)])
    conv_weights = maker.node("Reshape", maker.real(weights), maker.integers(5, 20, 1))
    image = maker.move("Reshape", x, maker.integers(-1, 20, 1))
    return maker.quantize(maker.node("Conv", maker.real(image), conv_weights, bias), about=0.15)


SUMS_IN_FLOAT = {
    **{make.__name__: make for make in (conv_transpose, four_bits, matmul_and_bias, bias_scale_far_off)},
    "mean": in_float(lambda m, x: m.node("ReduceMean", x, axes=[1, 3], keepdims=0), (2, 9, 4)),
    "sum": in_float(lambda m, x: m.node("ReduceSum", x, m.integers(-1)), (9, 3), about=0.1),
    "relu6 that stays": conv_then(lambda m, y: m.node("Clip", y, m.constant(0), m.constant(6)), zero_point=100),
}
