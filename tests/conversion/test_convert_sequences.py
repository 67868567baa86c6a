"""Recurrent layers, attention, normalization and embeddings, against the float model and against tflite-micro."""

import runpy

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import bittrue
from bittrue.files.tflite.reader import read_network
from bittrue.precision.torch_versions import hides_lone_indices
from bittrue.simulator.builds.hazards import hazards_of, unchecked_in

from helpers.common import ROOT, assert_same, run_onnx
from helpers.conversion import decibels, onnx_file
from helpers.int8_files import on_micro
from helpers.sequence_models import (
    CASES,
    CAUSAL,
    FEATURES,
    OF_TOKENS,
    RECURRENT,
    SEQUENCE,
    TIME,
    VOCABULARY,
    WIDTH,
    cell_loop,
    encoder_layer,
    head,
    last_output,
    net,
    recurrent,
    table,
    widen,
)

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")
QUICK = {
    "lstm",
    "gru cell",
    "heads in the batch",
    "einsum",
    "class token",
    "layer norm by hand",
    "group norm",
    "fields",
}


def quick_or_slow(names):
    return [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in names]


def tokens(count):
    return torch.randint(VOCABULARY, (count, TIME))


def checked(result, inputs, folder):
    """The decoded outputs, which must be tflite-micro's. One interpreter takes all inputs, so kept state would show."""
    (path,) = result.save(folder)
    encoded = result.encode(inputs)
    outputs = bittrue.Simulator(bittrue.load(path)).run(encoded)
    parts = encoded if isinstance(encoded, tuple) else (encoded,)
    assert_same(outputs, on_micro(path.read_bytes(), [np.asarray(part) for part in parts]))
    return result.decode(outputs)


def signal_to_noise(model, result, inputs, folder):
    with torch.no_grad():
        expected = model(*inputs) if isinstance(inputs, tuple) else model(inputs)
    expected = expected if isinstance(expected, tuple) else (expected,)
    found = checked(result, inputs, folder)
    return min(decibels(wanted.numpy(), y) for wanted, y in zip(expected, found, strict=True))


def operators_in(folder):
    return read_network((folder / "model.tflite").read_bytes()).operators


@pytest.mark.parametrize("name", quick_or_slow(CASES))
def test_each_construct(name, tmp_path):
    if name == "rms norm" and not hasattr(nn, "RMSNorm"):
        pytest.skip("this torch has no RMSNorm")
    make, shape = CASES[name]
    model = make().eval()
    result = bittrue.convert(model, [torch.randn(64, *shape)], "tflite-micro")
    assert signal_to_noise(model, result, torch.randn(16, *shape), tmp_path) > 25
    loaded = bittrue.load(tmp_path)
    assert hazards_of(loaded) == []
    says_which_builds = any("known only for the device tflite-micro" in line for line in result.rewrites)
    assert says_which_builds == bool(unchecked_in(loaded))
    assert not (name in RECURRENT and says_which_builds)
    if "norm by hand" in name:
        assert "NORMALIZATION" in result.types.values()


@pytest.mark.parametrize("name", quick_or_slow(OF_TOKENS))
def test_each_construct_of_tokens(name, tmp_path):
    model = OF_TOKENS[name]().eval()
    if name == "indexing" and hides_lone_indices():
        with pytest.raises(bittrue.BittrueError, match="Use nn.Embedding, or upgrade torch"):
            bittrue.convert(model, [tokens(256)], "tflite-micro")
        return
    result = bittrue.convert(model, [tokens(256)], "tflite-micro")
    assert signal_to_noise(model, result, tokens(16), tmp_path) > 25


@pytest.mark.parametrize(
    ("name", "exporter", "free_batch"),
    [
        ("time-first encoder", "script", False),
        ("embedding", "script", True),
        pytest.param("multi-head", "script", True, marks=pytest.mark.slow),
        pytest.param("learned state", "script", False, marks=pytest.mark.slow),
        pytest.param("instance norm", "script", False, marks=pytest.mark.slow),
        pytest.param("class token", "script 14", True, marks=pytest.mark.slow),
        pytest.param("bidirectional gru", "dynamo", False, marks=pytest.mark.slow),
        pytest.param("rnn", "dynamo", False, marks=pytest.mark.slow),
        pytest.param("fused, masked", "dynamo", True, marks=pytest.mark.slow),
    ],
)
def test_exported_files(name, exporter, free_batch, tmp_path):
    if exporter == "dynamo" and torch.__version__ < "2.9":
        pytest.skip("this torch has one exporter")
    model = (OF_TOKENS[name]() if name in OF_TOKENS else CASES[name][0]()).eval()
    x = tokens(80) if name in OF_TOKENS else torch.randn(80, *CASES[name][1])
    opset = 14 if "14" in exporter else 17
    path = onnx_file(model, x, tmp_path / "net.onnx", exporter == "dynamo", opset, free_batch)
    result = bittrue.convert(path, [x[:64]], "tflite-micro")
    assert signal_to_noise(model, result, x[64:], tmp_path / "int8") > 25


def file_of_nodes(path, nodes, shape, opset=21, **constants):
    """From `x` to `y`. The constants are given by their shapes."""
    generator = np.random.default_rng(0)
    arrays = {name: generator.normal(0, 0.4, size).astype(np.float32) for name, size in constants.items()}
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ("batch", *shape))
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, "net", [x], [y], [numpy_helper.from_array(a, name) for name, a in arrays.items()])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10), path)
    return path


def recurrent_file(path, kind, **attributes):
    directions = 2 if attributes.get("direction") == "bidirectional" else 1
    rows = {"LSTM": 4, "GRU": 3, "RNN": 1}[kind] * 4
    nodes = [
        helper.make_node("Transpose", ["x"], ["by_time"], perm=(1, 0, 2)),
        helper.make_node(kind, ["by_time", "w", "r", "b"], ["outputs"], hidden_size=4, **attributes),
        helper.make_node("Transpose", ["outputs"], ["y"], perm=(2, 0, 1, 3)),
    ]
    sizes = {"w": (directions, rows, FEATURES), "r": (directions, rows, 4), "b": (directions, 2 * rows)}
    return file_of_nodes(path, nodes, (3, FEATURES), **sizes)


def node_file(path, kind, operands, opset, sizes, **attributes):
    return file_of_nodes(path, [helper.make_node(kind, operands, ["y"], **attributes)], (4, 8), opset, **sizes)


FACTORS = {"g": (4,), "b": (4,)}
FILES = {
    "lstm in reverse": lambda path: recurrent_file(path, "LSTM", direction="reverse"),
    "gru that resets first": lambda path: recurrent_file(path, "GRU", direction="bidirectional"),
    "rnn with relu": lambda path: recurrent_file(path, "RNN", activations=["Relu"]),
    "group norm": lambda path: node_file(path, "GroupNormalization", ["x", "g", "b"], 21, FACTORS, num_groups=2),
    "rms norm": lambda path: node_file(path, "RMSNormalization", ["x", "g"], 23, {"g": (8,)}),
    "attention": lambda path: node_file(
        path, "Attention", ["x", "x", "x"], 23, {}, q_num_heads=2, kv_num_heads=2, is_causal=1
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_nodes_that_torch_does_not_export(name, tmp_path):
    path = FILES[name](tmp_path / "net.onnx")
    shape = [size.dim_value for size in onnx.load(path).graph.input[0].type.tensor_type.shape.dim[1:]]
    x = torch.randn(80, *shape)
    (expected,) = run_onnx(path, x[64:].numpy())
    (found,) = checked(bittrue.convert(path, [x[:64]], "tflite-micro"), x[64:], tmp_path / "int8")
    assert decibels(expected, found) > 25


def test_a_layer_that_torch_lacks_is_refused(tmp_path):
    path = recurrent_file(tmp_path / "net.onnx", "LSTM", activations=["HardSigmoid", "Tanh", "Tanh"])
    with pytest.raises(bittrue.BittrueError, match="LSTM.*HardSigmoid.*Use Sigmoid, Tanh, Tanh"):
        bittrue.convert(path, [torch.randn(8, 3, FEATURES)], "tflite-micro")


@pytest.mark.parametrize("name", ["LSTM", *(pytest.param(x, marks=pytest.mark.slow) for x in ("GRU", "transformer"))])
def test_trained_models(name, tmp_path):
    pytest.importorskip("sklearn")
    benchmark = runpy.run_path(str(ROOT / "benchmarks" / "sequence_models.py"))
    digits = benchmark["digits"](length=8)
    model = benchmark["trained"](name, digits)
    assert (model(digits.unseen).argmax(1) == digits.unseen_labels).float().mean() > 0.85
    result = bittrue.convert(model, [digits.training[:64]], "tflite-micro")
    assert signal_to_noise(model, result, digits.unseen, tmp_path) > 25


def test_states_as_inputs_and_outputs(tmp_path):
    def forward(m, x, hidden, cell):
        outputs, state = m.a(x, (hidden[None], cell[None]))
        return outputs, *(part[0] for part in state)

    def inputs(count):
        return torch.randn(count, 2, FEATURES), torch.randn(count, WIDTH) / 3, torch.randn(count, WIDTH)

    model = net(forward, recurrent(nn.LSTM))
    result = bittrue.convert(model, [inputs(128)], "tflite-micro")
    assert signal_to_noise(model, result, inputs(16), tmp_path) > 25


@pytest.mark.parametrize("as_cells", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_steps_share_their_weights(as_cells, tmp_path):
    layer = nn.GRUCell(64, 64) if as_cells else nn.GRU(64, 64, batch_first=True)
    model = net(cell_loop if as_cells else last_output, layer, head(64))
    sizes = []
    for length in (2, 6):
        (path,) = bittrue.convert(model, [torch.randn(32, length, 64)], "tflite-micro").save(tmp_path)
        sizes.append(path.stat().st_size)
    weight_bytes = 2 * 3 * 64 * 64
    assert sizes[0] > weight_bytes
    assert (sizes[1] - sizes[0]) / 4 < weight_bytes / (2 if as_cells else 6)


def test_only_the_steps_that_are_used_are_written(tmp_path):
    """The last output of the backward direction is its first step."""
    model = net(last_output, recurrent(nn.RNN, bidirectional=True), head(2 * WIDTH))
    bittrue.convert(model, [torch.randn(32, *SEQUENCE)], "tflite-micro").save(tmp_path)
    kinds = [operator.kind for operator in operators_in(tmp_path)]
    assert (kinds.count("TANH"), kinds.count("CONCATENATION")) == (TIME + 1, 1)


def test_a_long_memory_gets_int16(tmp_path):
    """Small changes to a state that is kept are lost in int8."""
    model = net(lambda m, x: m.a(x)[0][:, -1], recurrent(nn.GRU))
    model.a.bias_hh_l0.data[WIDTH : 2 * WIDTH] = 5
    result = bittrue.convert(model, [torch.randn(64, *SEQUENCE)], "tflite-micro")
    assert any("int16 inside" in line for line in result.rewrites)
    assert signal_to_noise(model, result, torch.randn(16, *SEQUENCE), tmp_path) > 30


@pytest.mark.parametrize("name", ["class token", pytest.param("lstm", marks=pytest.mark.slow)])
def test_16_bit_activations(name, tmp_path):
    model = CASES[name][0]().eval()
    result = bittrue.convert(model, [torch.randn(64, *SEQUENCE)], "tflite-micro", activation_bits=16)
    assert signal_to_noise(model, result, torch.randn(16, *SEQUENCE), tmp_path) > 40


def test_a_build_without_matrix_products_is_refused():
    model, x = CASES["fused"][0](), torch.randn(8, *SEQUENCE)
    with pytest.raises(bittrue.BittrueError, match="BATCH_MATMUL, which the device arduino lacks"):
        bittrue.convert(model, [x], "arduino")
    assert any("every build but arduino" in line for line in bittrue.convert(model, [x], "tflite-micro").rewrites)


def test_a_mask_hides_the_future_far_outside_the_calibration():
    def forward(m, x):
        y = m.a(x)
        return (-y @ y.mT).masked_fill(CAUSAL, -torch.inf).softmax(-1) @ y

    result = bittrue.convert(net(forward, widen()), [torch.randn(64, *SEQUENCE)], "tflite-micro")
    x = 10 * torch.randn(32, *SEQUENCE)
    other_future = torch.cat([x[:, :2], 10 * torch.randn(32, TIME - 2, FEATURES)], 1)
    with torch.no_grad():
        (first,), (second,) = result.predict(x), result.predict(other_future)
    assert torch.equal(first[:, :2], second[:, :2])
    assert not torch.equal(first[:, 2:], second[:, 2:])


def test_indices_out_of_range(tmp_path):
    """`encode` refuses them, as the float model does. The file takes the nearest row, and never reads astray."""
    model = net(lambda m, x: torch.cat([m.a(x[:, 0]), m.b(x[:, 1])], 1), nn.Embedding(300, 2), nn.Embedding(3, 2))
    x = torch.stack([torch.randint(300, (64,)), torch.randint(3, (64,))], 1)
    result = bittrue.convert(model, [x], "tflite-micro")
    assert result.encode(x).dtype == torch.int32
    for wrong, last in (([300, 0], 299), ([0, 3], 2), ([-1, 0], 299), ([0.5, 0], 299)):
        with pytest.raises(bittrue.BittrueError, match=f"whole numbers from 0 to {last}\\."):
            result.encode(torch.tensor([wrong]))
    with pytest.raises(bittrue.BittrueError, match="calibration of input 0.*from 0 to 2"):
        bittrue.convert(model, [x + torch.tensor([0, 1])], "tflite-micro")

    (path,) = result.save(tmp_path)
    wild = np.array([[2**31 - 1, -(2**31)], [-1, 3]], np.int32)
    simulator = bittrue.Simulator(bittrue.load(path))
    assert_same(simulator.run(wild), on_micro(path.read_bytes(), [wild]))
    assert_same(simulator.run(wild), simulator.run(np.array([[299, 0], [0, 2]], np.int32)))


def test_commands_take_tokens(cli, tmp_path):
    model = nn.Sequential(table(), nn.Flatten(), head(TIME * FEATURES)).eval()
    x = tokens(64)
    labels = model(x).argmax(1)
    folder = tmp_path / "int8"
    result = bittrue.convert(model, [x], "tflite-micro")
    result.save(folder)
    for name, array in {"x": x, "y": labels, "wrong": x + VOCABULARY}.items():
        np.save(tmp_path / f"{name}.npy", array.numpy())
    data = ("--inputs", tmp_path / "x.npy")
    source = onnx_file(model, x, tmp_path / "net.onnx")
    cli("run", folder, *data, "-o", tmp_path / "out.npz")
    cli("evaluate", folder, *data, "--labels", tmp_path / "y.npy", "--float", source)
    refused = cli("run", folder, "--inputs", tmp_path / "wrong.npy", "-o", tmp_path / "wrong.npz", status=2)
    assert "from 0 to 999" in refused.err
    for scored in (result, bittrue.load(folder)):
        assert bittrue.evaluate(scored, None, [(x, labels)], float_model=model).top1 > 0.9


class WithFeatures(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = table()

    def forward(self, indices, features):
        return self.table(indices).mean(1) + features


def test_tokens_beside_real_or_encoded_numbers(cli, tmp_path):
    inputs = (tokens(64), torch.randn(64, FEATURES))
    result = bittrue.convert(WithFeatures(), [inputs], "tflite-micro")
    result.save(tmp_path / "int8")
    found = []
    for name, parts in {"real": inputs, "encoded": result.encode(inputs)}.items():
        options = []
        for index, part in enumerate(parts):
            np.save(tmp_path / f"{name}{index}.npy", np.asarray(part))
            options += ["--inputs", tmp_path / f"{name}{index}.npy"]
        cli("run", tmp_path / "int8", *options, "-o", tmp_path / f"{name}.npz")
        found.append(np.load(tmp_path / f"{name}.npz")["output0"])
    assert_same(found[:1], found[1:])


def packed(m, x):
    return m.a(pack_padded_sequence(x, [TIME] * len(x), batch_first=True))[1][0]


def time_first(function):
    return net(lambda m, x: function(m.a(x.transpose(0, 1))).transpose(0, 1), widen())


REFUSED = {
    "batch taken for time": (lambda: net(last_output, nn.LSTM(FEATURES, WIDTH), head()), "nn.LSTM.*batch_first=True"),
    "states returned": (lambda: recurrent(nn.GRU), r"output 1: .*h_n.transpose\(0, 1\)"),
    "states of two layers mixed": (
        lambda: net(lambda m, x: m.b(m.a(x)[1].view(len(x), -1)), recurrent(nn.GRU, num_layers=2), head(16)),
        "nn.Linear.*no reshape mixes the inputs",
    ),
    "packed": (lambda: net(packed, recurrent(nn.GRU)), "pack_padded_sequence.*several lengths"),
    "part of the batch": (lambda: time_first(lambda y: y[:, :16]), "along the batch axis"),
    "softmax across the batch": (lambda: time_first(lambda y: y.softmax(1)), "across the inputs of a batch"),
    "roll of the batch": (lambda: time_first(lambda y: y.roll(2, 1)), "along the batch axis"),
    "computed mask": (
        lambda: net(lambda m, x: m.b(m.a(x), src_key_padding_mask=x[..., 0] > 2), widen(), encoder_layer()),
        "mask that depends on the input",
    ),
    "hidden row": (
        lambda: net(lambda m, x: (m.a(x) @ m.a(x).mT - 1e9 * ~CAUSAL).softmax(-1), widen()),
        "hides a whole row",
    ),
    "infinity": (lambda: net(lambda m, x: m.a(x)[..., :TIME].masked_fill(CAUSAL, -torch.inf), widen()), "infinite"),
    "computed indices": (lambda: net(lambda m, x: m.a(x.abs().long()), table()), "indices that the model computes"),
    "cast": (lambda: net(lambda m, x: m.a(x).long(), widen()), "casts values to integers"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_refused(name):
    make, message = REFUSED[name]
    with pytest.raises(bittrue.BittrueError, match=message):
        bittrue.convert(make(), [torch.randn(8, *SEQUENCE)], "tflite-micro")


@pytest.mark.parametrize("name", ["lstm", "multi-head", "fused", "layer norm", "group norm", "embedding"])
def test_the_chip_points_to_tflite_micro(name):
    model = OF_TOKENS[name]() if name in OF_TOKENS else CASES[name][0]()
    x = tokens(8) if name in OF_TOKENS else torch.randn(8, *CASES[name][1])
    with pytest.raises(bittrue.BittrueError, match="--device tflite-micro"):
        bittrue.convert(model, [x], "MAX78000")
