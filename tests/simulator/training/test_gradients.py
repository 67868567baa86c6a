"""Gradients against what really happens in the simulator when an input or a parameter is moved."""

import numpy as np
import onnx
import pytest
import torch

import bittrue
from bittrue.graph import ops
from bittrue.graph.builder import GraphBuilder
from bittrue.graph.graph import Output
from bittrue.layers.trainable import in_floats
from bittrue.layers.trainable.forward import ForwardPass, Signal

from helpers import int8_files, int16_files, more_operators, onnx_layers, stateful_files
from helpers.int8_files import Maker
from helpers.quantized_onnx import FileMaker
from helpers.training import agreement, changes_by_inputs, changes_by_parameter

ONNX = onnx_layers.KERNELS | onnx_layers.ONLY_QDQ | onnx_layers.SUMS_IN_FLOAT
MOVING = ["ADD", "MUL", "PRELU", "MAXIMUM", "MEAN", "MAX_POOL_2D", "AVERAGE_POOL_2D", "SOFTMAX", "LOGISTIC", "PAD"]
FILES = {
    **{kind: lambda seed, kind=kind: int8_files.single_operator(kind, seed) for kind in MOVING},
    **{
        kind: lambda seed, kind=kind: int8_files.single_operator(kind, seed)
        for kind in ("LOG_SOFTMAX", "RESIZE_BILINEAR", "HARD_SWISH", "TRANSPOSE_CONV")
    },
    **{
        f"{kind} int16": lambda seed, kind=kind: int16_files.single_operator(kind, seed)
        for kind in ("SOFTMAX", "TANH", "LEAKY_RELU", "CONV_2D")
    },
    **{
        kind: lambda seed, kind=kind: more_operators.seeded_file(kind, "int8", seed)
        for kind in ("BATCH_MATMUL", "SQUARED_DIFFERENCE", "GATHER_ND", "CUMSUM", "REDUCE_MIN", "ABS")
    },
    "lstm": stateful_files.lstm,
    **{
        f"onnx {name}": lambda seed, name=name: onnx_layers.file_of(ONNX[name], seed)
        for name in ("Sub", "Tanh", "normalization", "add and relu", "conv_transpose", "mean")
    },
}


@pytest.mark.parametrize("activation", [None, "ReLU", "Abs"])
@pytest.mark.parametrize("shift", [-4, 0, 9])
def test_the_shortcut_in_floats_gives_the_values_and_gradients_of_the_long_way(activation, shift, monkeypatch):
    random = np.random.default_rng(0)
    builder = GraphBuilder([ops.Value((4, 8, 8))])
    (tensor,) = builder.values
    rescale = ops.Rescale.from_shift(shift, activation and activation.lower())
    weights = {"weight": random.integers(-128, 128, (4, 4, 3, 3), np.int8), "bias": random.integers(-9999, 9999, 4)}
    geometry = {"stride": (1, 1), "padding": ((1, 1), (1, 1)), "dilation": (1, 1)}
    convolved = builder.add(ops.Conv(**weights, **geometry, weight_bits=8, rescale=rescale), [tensor])
    tensor = builder.add(ops.Elementwise.saturating("sub"), [tensor, convolved])
    for kind, rounding in (("avg", True), ("max", False), ("avg", False)):
        tensor = builder.add(ops.Pool(kind, (2, 3), (1, 1), (1, 1), rounding), [tensor])
    graph = builder.finish([Output(tensor)])
    assert all(in_floats.suits(graph, node, torch.device("cpu")) for node in graph.nodes)
    x = random.integers(-128, 128, (16, 4, 8, 8))

    def gradient():
        leaf = torch.tensor(x, dtype=torch.float32, requires_grad=True)
        (y,) = ForwardPass(graph, [Signal(torch.from_numpy(x), leaf)], leak=0.25).outputs()
        assert np.array_equal(y.exact, ForwardPass(graph, [Signal(torch.from_numpy(x))]).outputs()[0].exact)
        return torch.autograd.grad(y.real.sum(), leaf)[0]

    by_shortcut = gradient()
    monkeypatch.setattr(in_floats, "suits", lambda *_: False)
    torch.testing.assert_close(by_shortcut, gradient(), rtol=1e-4, atol=1e-4)


def opened(file, folder):
    if isinstance(file, bytes):
        path = folder / "net.tflite"
        path.write_bytes(file)
    else:
        path = folder / "net.onnx"
        onnx.save(file, path)
    return bittrue.trainable(path, sequence=False)


def moderate_inputs(module, seed):
    """With the size of a step that keeps them in range."""
    dtype = module.input_types[0]
    step = {"int16": 256, "float32": 0.15}.get(dtype, 3)
    random = np.random.default_rng(seed)
    return [(random.integers(-30, 30, (24, *shape)) * step).astype(dtype) for shape in module.input_shapes], step


def require_agreement(pairs):
    slope, correlation = agreement(pairs)
    assert 0.75 < slope < 1.25
    assert correlation > 0.8


@pytest.mark.parametrize("name", FILES)
def test_the_gradient_for_the_inputs_predicts_the_simulator(name, tmp_path):
    modules = [opened(FILES[name](seed), tmp_path) for seed in range(4)]
    require_agreement([changes_by_inputs(x, *moderate_inputs(x, seed)) for seed, x in enumerate(modules)])


def quotient(maker):
    a, b = maker.input([1, 16], scale=0.05, zero=0), maker.input([1, 16], scale=0.02, zero=-128)
    return maker.add("DIV", [a, b], maker.tensor([1, 16], scale=0.03, zero=0))


def of_one(kind, scale, zero):
    def make(maker):
        x = maker.input([1, 16], scale=0.02, zero=zero)
        return maker.add(kind, [x], maker.tensor([1, 16], scale=scale, zero=zero))

    return make


@pytest.mark.parametrize("make", [quotient, of_one("L2_NORMALIZATION", 1 / 128, 0), of_one("RSQRT", 0.005, -128)])
def test_quotients_and_roots_away_from_their_poles(make, tmp_path):
    maker = more_operators.MoreMaker(0, "int8")
    module = opened(maker.content(make(maker)), tmp_path)
    require_agreement([changes_by_inputs(module, *moderate_inputs(module, 0))])


def test_a_saturated_sigmoid_can_still_be_corrected(tmp_path):
    maker = Maker(0)
    x = maker.input([1, 2], scale=0.1, zero=0)
    module = opened(maker.content(maker.add("LOGISTIC", [x], maker.tensor([1, 2], scale=1 / 256, zero=-128))), tmp_path)
    logits = torch.tensor([[-90.0, 90.0]], requires_grad=True)
    (y,) = module(logits)
    y.sum().backward()
    assert y.tolist() == [[-128, 127]]
    true_slope = 256 * 0.1 * np.exp(-9)
    assert ((logits.grad > true_slope / 100) & (logits.grad < true_slope * 3)).all()


def test_a_decision_has_no_gradient(tmp_path):
    module = opened(more_operators.seeded_file("ARG_MAX", "int8", 0), tmp_path)
    (y, *_) = module(torch.zeros(2, *module.input_shapes[0], requires_grad=True))
    assert not y.requires_grad


WITH_WEIGHTS = {
    **{kind: lambda seed, kind=kind: int8_files.single_operator(kind, seed) for kind in int16_files.WEIGHTED},
    **{
        kind: lambda seed, kind=kind: more_operators.seeded_file(kind, "int8", seed)
        for kind in ("BATCH_MATMUL", "GATHER", "EMBEDDING_LOOKUP")
    },
    **{name: stateful_files.MAKERS[name] for name in ("lstm-int8", "svdf-int8", "svdf-int16")},
    **{
        f"onnx {name}": lambda seed, name=name: onnx_layers.file_of(ONNX[name], seed)
        for name in ("conv_transpose", "four_bits", "matmul_and_bias", "bias_scale_far_off", "fake-quantized weights")
    },
    **{
        f"onnx {make.__name__} {form}": lambda seed, make=make, form=form: onnx_layers.file_of(
            make, seed, qoperators=form == "qoperator"
        )
        for make in (onnx_layers.conv, onnx_layers.gemm, onnx_layers.matmul)
        for form in ("qdq", "qoperator")
    },
}


@pytest.mark.parametrize("name", WITH_WEIGHTS)
def test_each_gradient_reaches_the_value_that_the_importer_read(name, tmp_path):
    checked = 0
    for seed in range(8):
        module = opened(WITH_WEIGHTS[name](seed), tmp_path)
        for use in module._file.uses:
            stored = np.concatenate([source.original.integers.ravel() for source in use.sources])
            for node in map(module.graph.by_name.get, use.node_names(module.graph)):
                zero_point = module.graph.values[use.layer].zero_point if isinstance(node.op, ops.Table) else 0
                assert np.array_equal(stored[use.positions] + zero_point, getattr(node.op, use.field)), seed
                checked += 1
    assert checked


def test_the_gradient_for_each_parameter_predicts_the_simulator():
    model = torch.nn.Sequential(
        torch.nn.Conv2d(3, 8, 3),
        torch.nn.ReLU(),
        torch.nn.Conv2d(8, 8, 3, groups=8),
        torch.nn.Tanh(),
        torch.nn.Flatten(),
        torch.nn.Linear(128, 5),
    )
    x = torch.randn(64, 3, 8, 8)
    result = bittrue.convert(model, [1.5 * x], "tflite-micro")
    for name, _ in result.model.named_parameters():
        share = 0.03 if name.endswith("weight") else 0.3
        predicted, actual = changes_by_parameter(result.model, name, [result.encode(x).numpy()], share)
        assert 0.75 < actual / predicted < 1.25, name


def with_tail(tail):
    maker = FileMaker(3)
    return maker.model(tail(maker, maker.real(maker.weighted("Gemm", maker.input(12), (6, 12), transB=1))))


TAILS = {
    "softmax": lambda m, y: m.node("LogSoftmax", y),
    "float layer": lambda m, y: m.node("Gemm", y, m.constant(m.random.randn(6, 4)), m.constant(m.random.randn(4))),
    "norm": lambda m, y: m.node("Div", y, m.node("ReduceL2", y, axes=[1])),
}


@pytest.mark.parametrize("name", TAILS)
def test_gradients_pass_through_the_float_operators_at_the_end(name, tmp_path):
    module = opened(with_tail(TAILS[name]), tmp_path)
    assert module.tail is not None
    inputs, step = moderate_inputs(module, 0)
    assert np.array_equal(module(*inputs)[0].detach(), bittrue.Simulator(module).run(inputs[0])[0])
    require_agreement([changes_by_inputs(module, inputs, step)])


def test_a_float_operator_without_a_gradient_is_named(tmp_path):
    module = opened(with_tail(lambda m, y: m.node("CumSum", y, m.constant(1, np.int64))), tmp_path)
    (y,) = module(torch.ones(2, 12))
    with pytest.raises(bittrue.BittrueError, match="CumSum at the end of the model has no gradient"):
        y.sum().backward()
