"""Seeded graphs of one of ONNX Runtime's kernels, with awkward scales and zero points, and inputs that reach ties."""

import functools

import numpy as np

from bittrue.graph import interpreter, ops
from bittrue.graph.builder import GraphBuilder
from bittrue.graph.graph import Output, input_name
from bittrue.targets.onnx_runtime import arithmetic


def quantization(rng, seed, gain=1.0):
    """Arbitrary scales, powers of two and round decimals by turns. The last two give many ties."""
    scales = [rng.uniform(0.01, 0.1), 2.0 ** rng.integers(-6, -3), rng.integers(1, 10) / 100]
    gain = gain if seed % 3 == 0 else 2.0 ** round(np.log2(gain))
    return arithmetic.Quantization(
        np.float32(scales[seed % 3] * gain), int(rng.choice([-128, 0, *rng.integers(-128, 128, 3)]))
    )


def noise(rng, *shape):
    return rng.integers(-128, 128, shape).astype(np.int8)


def every_pair():
    """Two batches of two inputs, which hold all pairs of bytes."""
    return [part.reshape(2, 2, 128, 128).astype(np.int8) for part in np.mgrid[-128:128, -128:128]]


def weights(rng, seed, *shape):
    """int8 ones, heavy or light, or uint8 ones less a zero point for the tensor or for each output."""
    kind = seed // 3 % 5
    if kind < 3:
        limit = [128, 64, 128][kind]
        weight = rng.integers(-limit, limit, shape)
        return (np.where(weight < 0, -128, 127) if kind == 2 else weight).astype(np.int8)
    zero_points = rng.integers(0, 256, (1 if kind == 3 else shape[0], *[1] * (len(shape) - 1)))
    return (rng.integers(0, 256, shape) - zero_points).astype(np.int16)


def weighted_fields(rng, seed, *shape):
    weight, x = weights(rng, seed, *shape), quantization(rng, seed)
    scales = np.array([quantization(rng, seed).scale for _ in range(shape[0] if seed % 2 else 1)])
    result = quantization(rng, seed, gain=8 * np.sqrt(weight[0].size))
    bias = rng.integers(-5000, 5000, shape[0]) if seed % 4 else None
    rescale = arithmetic.after_products(x.scale, scales, result)
    return {"weight": weight, "bias": bias, "weight_bits": 8, "rescale": rescale, "input_zero": x.zero_point}


def conv(rng, seed):
    axes, channels = int(rng.choice([1, 2, 2])), int(rng.choice([3, 4, 16]))
    groups, outputs = [(1, 16), (1, 5), (channels, channels), (channels, 2 * channels)][rng.integers(4)]
    kernel = rng.choice([1, 2, 3, 3], axes).tolist()
    op = ops.Conv(
        **weighted_fields(rng, seed, outputs, channels // groups, *kernel),
        groups=groups,
        stride=tuple(rng.integers(1, 3, axes).tolist()),
        padding=tuple(map(tuple, rng.integers(0, 2, (axes, 2)).tolist())),
        dilation=tuple(rng.choice([1, 1, 2], axes).tolist()),
    )
    return [op], [noise(rng, 5, channels, *[9] * axes)]


def conv_transpose(rng, seed):
    return [ops.ConvTranspose(**weighted_fields(rng, seed, 4, 3, 3, 3), padding=(1, 1))], [noise(rng, 3, 3, 5, 5)]


def linear(rng, seed):
    rows = [(), (3,)][rng.integers(2)]
    return [ops.Linear(**weighted_fields(rng, seed, 11, 20))], [noise(rng, 60, *rows, 20)]


def linear_to_float(rng, seed):
    fields = weighted_fields(rng, seed, 7, 900) | {"rescale": None}
    scales = rng.uniform(1e-4, 1e-3, 7 if seed % 2 else 1).astype(np.float32)
    return [ops.Linear(**fields), ops.Dequantize(scales)], [noise(rng, 9, 900)]


def four_bits(rng, seed):
    """Enough weights for the file to pack them."""
    shape = [(32, 40), (16, 8, 3, 3)][seed % 2]
    fields = weighted_fields(rng, seed, *shape) | {"weight": (rng.integers(0, 16, shape) - seed % 16).astype(np.int8)}
    if len(shape) == 2:
        return [ops.Linear(**fields)], [noise(rng, 9, 40)]
    return [ops.Conv(**fields, stride=(1, 1), padding=((1, 1),) * 2, dilation=(1, 1))], [noise(rng, 2, 8, 5, 5)]


def add(rng, seed):
    op = arithmetic.add(quantization(rng, seed), quantization(rng, seed), quantization(rng, seed, gain=2))
    return [op], every_pair()


def broadcast_add(rng, seed):
    shapes = [(4, 8, 9, 9), (4, 8, 1, 1)][:: 1 if seed % 2 else -1]
    return add(rng, seed)[0], [noise(rng, *shape) for shape in shapes]


def mul(rng, seed):
    first, second, result = quantization(rng, seed), quantization(rng, seed), quantization(rng, seed, gain=4)
    product = ops.Elementwise("mul", (first.zero_point, second.zero_point), broadcasts=True)
    return [product, arithmetic.after_product(first, second, result)], every_pair()


def global_average(rng, seed):
    x, result = quantization(rng, seed), quantization(rng, seed)
    sizes = [(4, 4), (7, 7), (3, 5), (20,)][rng.integers(4)]
    total = ops.Reduce(tuple(range(1, len(sizes) + 1)), x.zero_point)
    return [total, arithmetic.after_sum(x, result, int(np.prod(sizes)))], [noise(rng, 40, 19, *sizes)]


def average(rng, seed):
    x, result, axes = quantization(rng, seed), quantization(rng, seed), int(rng.choice([1, 2, 2]))
    window, stride = tuple(rng.integers(2, 4, axes).tolist()), tuple(rng.integers(1, 3, axes).tolist())
    padding = tuple(map(tuple, rng.integers(0, 2, (axes, 2)).tolist()))
    scaling = (float(x.scale), x.zero_point, float(result.scale), result.zero_point)
    sizes = window if seed % 5 == 0 else [9] * axes
    return [ops.FloatAverage(window, stride, padding, bool(seed % 2), *scaling)], [noise(rng, 20, 5, *sizes)]


def max_pool(rng, seed):
    padding = tuple(map(tuple, rng.integers(0, 2, (2, 2)).tolist()))
    return [ops.Pool("max", (3, 2), (2, 1), (1, 1 + seed % 2), padding=padding)], [noise(rng, 3, 5, 8, 8)]


def softmax(rng, seed):
    classes = int(rng.choice([2, 10, 100]))
    result = arithmetic.Quantization(np.float32(1 / (255 + seed % 2)), -128)
    return [arithmetic.softmax(quantization(rng, seed), result, classes)], [noise(rng, 50, 3, classes)]


def there_and_back(rng, seed):
    """Quantize, on and next to every tie, and dequantize."""
    x = quantization(rng, seed)
    ties = ((np.arange(-300, 300) + 0.5) * x.scale).astype(np.float32)
    real = np.stack(
        [ties, np.nextafter(ties, np.float32(np.inf)), np.nextafter(ties, np.float32(-np.inf)), ties * 1e30]
    )
    quantize = ops.Quantize(float(x.scale), x.zero_point, ties_to_even=True)
    return [quantize, ops.Dequantize(np.array([x.scale]), x.zero_point)], [real]


def table(rng, seed):
    return [ops.Table(noise(rng, 256), -128)], every_pair()[:1]


def requantizing_table(rng, seed):
    """Every other one is clamped too, as by a ReLU6."""
    x, result = quantization(rng, seed), quantization(rng, seed)
    steps = np.rint((np.arange(-128, 128) - x.zero_point).astype(np.float32) * x.scale / result.scale)
    limits = (result.zero_point, 100) if seed % 2 else (-128, 127)
    return ops.Table((steps + result.zero_point).clip(*limits).astype(np.int8), -128)


def requantize(rng, seed):
    return [requantizing_table(rng, seed)], every_pair()[:1]


def chain(rng, seed):
    """Operations in any order, so that each form meets each other one in the runtime's optimizer."""
    padding = ((1, 1), (1, 1))

    def residual():
        return add(rng, seed)[0][0]

    def convolution():
        fields = weighted_fields(rng, seed, 4, 4, 3, 3)
        return ops.Conv(**fields, stride=(1, 1), padding=padding, dilation=(1, 1))

    choices = [
        lambda: [convolution()],
        lambda: [residual()],
        lambda: mul(rng, seed)[0],
        lambda: [requantizing_table(rng, seed)],
        lambda: table(rng, seed)[0],
        lambda: [ops.Clamp(-100, 90)],
        lambda: [ops.Transpose((0, 2, 1))],
        lambda: [ops.Pool("max", (3, 3), (1, 1), (1, 1), padding=padding)],
    ]
    quantize, dequantize = there_and_back(rng, seed)[0]
    middle = [op for index in rng.integers(0, len(choices), 5) for op in choices[index]()]
    return [quantize, *middle, dequantize], [rng.normal(0, 3, (3, 4, 6, 6)).astype(np.float32)]


def upsample(rng, seed):
    axis = int(rng.integers(3))
    return [ops.Take(axis, tuple(np.repeat(range(4), 2).tolist()))], [noise(rng, 2, 4, 4, 4)]


def matrix_product(rng, seed):
    """Of two activations. One stack of matrices may be broadcast."""
    first, second, result = quantization(rng, seed), quantization(rng, seed), quantization(rng, seed, gain=16)
    stack, other_stack = [((), ()), ((2,), (2,)), ((2,), (1,))][rng.integers(3)]
    products = ops.Elementwise("mul", (first.zero_point, second.zero_point), broadcasts=True)
    rescale = arithmetic.after_products(first.scale, np.array([second.scale]), result)
    batch = [noise(rng, 3, *stack, 7, 1, 20), noise(rng, 3, *other_stack, 1, 5, 20)]
    return [products, ops.Reduce((len(stack) + 2,)), rescale], batch


def table_of_two(seed):
    """A function of the real values of two bytes, as a graph."""
    rng = np.random.default_rng(seed)
    first, second, result = quantization(rng, seed), quantization(rng, seed), quantization(rng, seed, gain=2)
    reals = [(np.arange(-128, 128) - x.zero_point).astype(np.float32) * x.scale for x in (first, second)]
    functions = [np.subtract, lambda a, b: b - a, lambda a, b: np.maximum(a + b, 0), np.maximum]
    steps = np.rint(functions[seed % 4](reals[0][:, None], reals[1]) / result.scale) + result.zero_point
    builder = GraphBuilder(
        [ops.Value((2, 128, 128), scale=float(x.scale), zero_point=x.zero_point) for x in (first, second)]
    )
    shifted = builder.add(ops.Rescale(left_shift=8), [input_name(0)])
    index = builder.add(ops.Elementwise("add", broadcasts=True), [shifted, input_name(1)])
    entry = builder.add(ops.Table(steps.clip(-128, 127).astype(np.int8).ravel(), -128 * 257), [index])
    builder.set_quantization(float(result.scale), result.zero_point)
    return builder.finish([Output(builder.add(ops.Dequantize(np.ones(1, np.float32)), [entry]))]), every_pair()


def one_after_another(make, seed):
    """`make` gives the operations, of which the first reads the inputs, and a batch."""
    steps, batch = make(np.random.default_rng(seed), seed)
    builder = GraphBuilder([ops.Value(x.shape[1:], dtype=x.dtype.name, scale=1.0) for x in batch])
    results = [input_name(index) for index in range(len(batch))]
    for index, op in enumerate(steps):
        if index and isinstance(op, ops.FloatSum | ops.Elementwise):  # in a chain, with the first result
            results = [*results, "layer0"]
        results = [builder.add(op, results, f"layer{index}", f"layer{index}")]
    if make in (max_pool, table, requantize, upsample):  # which alone would not get the forms for these kernels
        results = [builder.add(ops.Dequantize(np.ones(1, np.float32)), results)]
    return builder.finish(map(Output, results)), batch


KERNELS = {"table_of_two": table_of_two} | {
    make.__name__: functools.partial(one_after_another, make)
    for make in (
        *(conv, conv_transpose, linear, linear_to_float, four_bits, add, broadcast_add, mul),
        *(global_average, average, max_pool, softmax, there_and_back, table, requantize, chain),
        *(upsample, matrix_product),
    )
}


def kernel_case(kernel, seed):
    """A graph, a batch, and the interpreter's outputs."""
    graph, batch = KERNELS[kernel](seed)
    return graph, batch, [interpreter.run(graph, batch)[graph.outputs[0].tensor]]
