"""Each TFLite form at the edge of the bound that chooses it, on every set of kernels."""

import numpy as np
import pytest

from bittrue.exporter.tflite import writer
from bittrue.files.errors import UnsupportedError
from bittrue.graph import interpreter, ops
from bittrue.graph.graph import Graph, Node, Output

from helpers.common import assert_same, noise
from helpers.litert import assert_exact_on_every_kernel_set, count, operators, run_micro, unpacked

KINDS = {"linear": "FULLY_CONNECTED", "conv": "CONV_2D", "depthwise": "DEPTHWISE_CONV_2D"}


def chain(x, *steps, low=-128, exponent=0):
    """The file of these operations, one after another, and what the NumPy interpreter makes of `x`."""
    first = value = ops.Value(x.shape[1:], low)
    nodes = []
    for index, op in enumerate(steps):
        value = op.infer(value)
        nodes.append(Node(f"step{index + 1}", op, (f"step{index}",), value))
    graph = Graph({"step0": first}, tuple(nodes), (Output(nodes[-1].name, exponent),))
    return writer.build(graph), [interpreter.run(graph, [x])[nodes[-1].name] * 2.0**exponent]


def linear(weight, bias=None, step=None):
    bias = None if bias is None else np.array(bias, np.int64)
    return ops.Linear(weight=np.array(weight, np.int8), bias=bias, weight_bits=8, rescale=step)


def conv(weight, bias=None, step=None, groups=1, padding=0):
    geometry = {"stride": (1,), "padding": ((padding, padding),), "dilation": (1,), "groups": groups}
    return ops.Conv(**vars(linear(weight, bias, step)), **geometry)


def kernel_type(content):
    (dtype,) = {dtype for kind, dtype in operators(content) if kind in KINDS.values()}
    return dtype


@pytest.mark.parametrize("dropped", [-8, -7, -6, 0, 1, 7, 14, 15, 21, 22])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("other", "low"), [(63, -128), (64, -128), (-128, -128), (-128, 0)])
def test_every_tie_and_its_neighbours_round_as_the_chip_does(dropped, kind, other, low):
    """Each output channel has one tie as its bias. One input steps across it, and the other has weight `other`."""
    unit = 2 ** max(dropped, 0)
    ties = np.arange(-131, 131) * unit + unit // 2
    for far, activation in ((low, None), (127, "relu"), (low, "abs")):
        x, bias = np.array([[near, far] for near in range(5)]), ties - 2 - other * far
        weight, step = np.tile([1, other], (len(ties), 1)), ops.Rescale.from_shift(7 - dropped, activation)
        op = linear(weight, bias, step)
        if kind == "conv":
            x, op = x[:, :, None], conv(weight[:, :, None], bias, step)
        if kind == "depthwise":
            x, op = np.repeat(x[:, None], len(ties), 1), conv(weight[:, None], bias, step, len(ties))
        content, _ = chain(x, op, low=low)
        rounded = np.floor((ties + np.arange(-2, 3)[:, None]) / 2.0**dropped + 0.5).clip(-128, 127)
        expected = {None: rounded, "relu": rounded.clip(0), "abs": np.abs(rounded).clip(max=127)}[activation]
        expected = [expected if kind == "linear" else expected[:, :, None]]
        assert_exact_on_every_kernel_set(content, x, expected)

        roomy = low == 0 or kind != "depthwise" or abs(other) * (2 if dropped > 0 else 1) <= 127
        on_int8, on_int16 = roomy and -7 <= dropped <= 14, -6 <= dropped <= 21
        assert kernel_type(content) == ("int8" if on_int8 else "int16" if on_int16 else "float32")
        if dropped < 22 and activation is None:
            assert_same(run_micro(content, x), expected)


@pytest.mark.parametrize(("features", "dtype"), [(128, "int8"), (129, "int16")])
def test_weights_are_copied_only_while_that_is_cheap(features, dtype):
    x = noise(64, features)
    content, expected = chain(x, linear(noise(128, features, seed=1).clip(-127), step=ops.Rescale.from_shift(-3)))
    assert kernel_type(content) == dtype
    assert_exact_on_every_kernel_set(content, x, expected)


@pytest.mark.parametrize("shift", [0, 7])
@pytest.mark.parametrize("low", [-128, 0])
def test_no_weight_of_minus_128_meets_an_input_of_minus_128(shift, low):
    """Arm kernels would overflow on a pair of those. The zero that pads must stay zero too."""
    x = np.stack([np.full((4, 6), low), noise(4, 6).clip(low)])
    content, expected = chain(x, conv(np.full((3, 4, 3), -128), step=ops.Rescale.from_shift(shift), padding=1), low=low)
    assert_exact_on_every_kernel_set(content, x, expected)
    model = unpacked(content)
    (graph,) = model.subgraphs
    kernel = graph.operators[operators(content).index(("CONV_2D", "int8"))]
    inputs, weights, _ = (graph.tensors[x] for x in kernel.inputs)
    lowest_input = low / inputs.quantization.scale[0] + inputs.quantization.zeroPoint[0]
    assert max(lowest_input, model.buffers[weights.buffer].data.view(np.int8).min()) > -128


@pytest.mark.parametrize(("dropped", "limit"), [(7, 2**29), (0, 2**29), (-6, 2**23)])
@pytest.mark.parametrize("over", [False, True])
def test_accumulators_at_the_limit_of_32_bits(dropped, limit, over):
    x, bias = np.arange(-128, 128)[:, None], limit - 128 - 2 + over
    content, expected = chain(x, linear([[1], [1], [1]], [bias, -bias, 0], ops.Rescale.from_shift(7 - dropped)))
    assert kernel_type(content) == ("float32" if over else "int8")
    assert_exact_on_every_kernel_set(content, x, expected)


@pytest.mark.parametrize(("features", "parts"), [(1024, 1), (1025, 2), (3000, 3)])
@pytest.mark.parametrize("exponent", [0, -3, 5])
@pytest.mark.parametrize("kind", ["linear", "conv"])
def test_wide_sums_at_the_limit_of_float32(features, parts, exponent, kind):
    weight, x = np.full((2, features), -128), np.repeat([[-128], [127], [0], [-128]], features, 1)
    weight[1, 0], x[3, 0] = 127, -127
    x, op = (x, linear(weight)) if kind == "linear" else (x[:, :, None], conv(weight[:, :, None]))
    content, expected = chain(x, op, exponent=exponent)
    assert count(content, KINDS[kind]) == parts
    assert_exact_on_every_kernel_set(content, x, expected)


def test_glue_on_sums_past_float32():
    x = np.concatenate([np.full((1, 3000, 4), 127), noise(3, 3000, 4) | 64, noise(3, 3000, 4)])
    wide = conv(np.stack([np.full((3000, 1), 127), np.full((3000, 1), -127), noise(3000, 1)]), [1, 128, -3])
    glue = [ops.Take(1, (3, 0, 1, 2)), ops.Pad(((1, 0), (0, 2))), ops.Take(0, (1, 2, 3)), ops.Transpose((1, 0))]
    for ending in (
        ops.Clamp(-(2**24) - 1, 2**25 + 1),
        ops.Clamp(-5, 2**20),
        ops.Clamp(0, 100),
        ops.Rescale(left_shift=2),
    ):
        content, expected = chain(x, wide, *glue, ending)
        assert_exact_on_every_kernel_set(content, x, expected)


def test_sums_past_32_bits_are_requantized_but_not_given_out():
    x, weight = noise(200, 2), [[1, 3], [-128, 127], [1, 1]]
    bias = [2**31, 0, -(2**31)]
    content, expected = chain(x, linear(weight, bias, ops.Rescale.from_shift(0)))
    assert_exact_on_every_kernel_set(content, x, expected)
    with pytest.raises(UnsupportedError, match="step1: .*32 bits"):
        chain(x, linear(weight, bias))


@pytest.mark.parametrize("rounding", [False, True])
@pytest.mark.parametrize("low", [-128, 0])
@pytest.mark.parametrize("window", [(1, 1), (1, 2), (1, 7), (13, 1), (2, 7), (3, 5), (15, 15)])
def test_every_sum_of_an_average(window, low, rounding):
    area = window[0] * window[1]
    sums = np.arange(low * area, 127 * area + 1)
    x = ((sums[:, None] + np.arange(area, dtype=np.int32)) // area).astype(np.int8).reshape(-1, *window)
    x = x.transpose(1, 0, 2).reshape(1, 1, window[0], -1)
    content, _ = chain(x, ops.Pool("avg", window, window, (1, 1), rounding), low=low)
    expected = [(np.sign(sums) * ((2 * np.abs(sums) + area * rounding) // (2 * area))).reshape(1, 1, 1, -1)]
    assert_exact_on_every_kernel_set(content, x, expected)
    if area < 100:
        assert_same(run_micro(content, x), expected)


@pytest.mark.parametrize("kind", ["add", "sub", "xor", "or"])
@pytest.mark.parametrize("operands", [2, 3, 16])
def test_every_pair_of_bytes_element_wise(kind, operands):
    first, second = np.meshgrid(np.arange(-128, 128), np.arange(-128, 128))
    inputs = (first, second, *[first] * (operands - 3), ~second)[:operands]
    names, value = tuple(map(str, range(operands))), ops.Value((256,))
    graph = Graph(
        dict.fromkeys(names, value),
        (Node("y", ops.Elementwise.saturating(kind), names, value),),
        (Output("y"),),
    )
    function = {"add": np.add, "sub": np.subtract, "xor": np.bitwise_xor, "or": np.bitwise_or}[kind]
    assert_exact_on_every_kernel_set(writer.build(graph), inputs, [function.reduce(inputs).clip(-128, 127)])


@pytest.mark.parametrize("shape", [(5, 6), (2, 3, 6), (2, 2, 3, 2, 2, 6)])
@pytest.mark.parametrize("step", [None, ops.Rescale.from_shift(-1)])
def test_a_linear_layer_acts_on_the_last_of_any_axes(shape, step):
    x = noise(3, *shape)
    content, expected = chain(x, linear(noise(4, 6), [0, 128, -256, 0], step))
    assert_exact_on_every_kernel_set(content, x, expected)


def test_groups_of_several_channels():
    x = noise(3, 6, 9)
    content, expected = chain(
        x, conv(noise(4, 3, 3), [0, 128, -256, 0], ops.Rescale.from_shift(-1), groups=2, padding=2)
    )
    assert_exact_on_every_kernel_set(content, x, expected)


@pytest.mark.parametrize("seed", range(24))
def test_random_movements(seed):
    rng, factors = np.random.default_rng(seed), [2, 2, 2, 3, 3, 5, 2]
    x, steps, shape = noise(3, 6, 8, 15), [ops.Pool("max", (1, 1), (1, 1), (1, 1))], (6, 8, 15)
    for _ in range(3):
        cuts = np.sort(rng.choice(range(1, 7), rng.integers(0, 7), replace=False))
        shape = tuple(int(part.prod()) for part in np.split(rng.permutation(factors), cuts))
        order = tuple(rng.permutation(len(shape)).tolist())
        axis = int(rng.integers(len(shape)))
        size = shape[order[axis]]
        padding = ops.Pad(tuple((1, 0) if other == axis else (0, 0) for other in range(len(shape))))
        more = [[], [ops.Take(axis, tuple(range(size))[::-1])], [padding, ops.Take(axis, tuple(range(size)))]]
        steps += [ops.Reshape(shape), ops.Transpose(order), *more[rng.integers(3)]]
    content, expected = chain(x, *steps, ops.Clamp(-100, 90), exponent=seed % 2)
    assert_exact_on_every_kernel_set(content, x, expected)
