"""Mode `tflite` against answers that bittrue had no part in, in the plain LiteRT interpreter and under Micro."""

import importlib.util
import json

import numpy as np
import pytest
import torch
from torch import nn

import bittrue
from bittrue import ai8x

from helpers.common import (
    KNOWN,
    NETWORKS,
    ROOT,
    Net,
    assert_same,
    bits,
    forward,
    known_layer,
    needs_shared,
    network,
    noise,
    outputs_of,
    random_network,
    randomize,
    small_net,
    use,
)
from helpers.litert import assert_exact_on_every_kernel_set, count, litert, operators, run_micro, schema, unpacked

X = noise(3, 3, 8, 8)
DEMO = ROOT / "api" / "demo_data"
_spec = importlib.util.spec_from_file_location(
    "capture_tests", ROOT / "tests" / "layers" / "capture" / "test_capture.py"
)
capture_tests = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(capture_tests)


@pytest.fixture
def exported(tmp_path):
    def export(model, x, **options):
        example = tuple(part[:1] for part in x) if isinstance(x, tuple) else x[:1]
        return bittrue.export(model, example, tmp_path / "net.tflite", **options).path.read_bytes()

    return export


def last(x):
    return np.moveaxis(x, 1, -1)


@pytest.mark.parametrize("name", KNOWN)
def test_known_answer(name, exported):
    layer, inputs, expected = known_layer(name)
    assert_exact_on_every_kernel_set(exported(layer, inputs), inputs, [expected])


@pytest.mark.sampled(every=5)
@pytest.mark.parametrize("seed", range(30))
def test_random_network(seed, exported):
    model, x = random_network(seed)
    expected = bittrue.Simulator(model, x, engine="numpy").run(x)
    assert_same(bittrue.Simulator(model, x, engine="litert").run(x), expected)
    if seed % 2:
        content = exported(model, x, channels_last=True)
        assert_exact_on_every_kernel_set(content, last(x), [last(y) for y in expected])
        assert not count(content, "TRANSPOSE")
    else:
        assert_exact_on_every_kernel_set(exported(model, x), x, expected)


@needs_shared
@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.slow
def test_real_network(name, exported):
    model, expected = network(name)
    x, outputs = expected["input"], outputs_of(expected)
    content = exported(model, x)
    assert_exact_on_every_kernel_set(content, x, outputs)
    assert name != "cifar10" or len(content) <= 400_000
    assert count(content, "TRANSPOSE") == {"mnist": 0, "unet": 2}.get(name, 1)
    wanted = {key.removeprefix("layer/"): value for key, value in expected.items() if key.startswith("layer/")}
    layers = bittrue.Simulator(model, x, engine="litert").layers(x)
    assert_same([layers[key] for key in wanted], list(wanted.values()))
    assert_same(run_micro(content, x[1:2]), [y[1:2] for y in outputs])


@pytest.mark.sampled(every=3)
@needs_shared
@pytest.mark.parametrize("name", ["autoencoder", "kws20", "ssd", "unet"])
def test_real_network_channels_last(name, exported):
    model, expected = network(name)
    content = exported(model, expected["input"], channels_last=True)
    assert not count(content, "TRANSPOSE")
    outputs = [last(y[:1]) if y.ndim == 4 else y[:1] for y in outputs_of(expected)]
    assert_exact_on_every_kernel_set(content, last(expected["input"][:1]), outputs)


@pytest.mark.parametrize(("shift", "final_scale"), [(0, None), (-1, -3), (2, 2), (-9, 0), (8, 1)])
def test_the_demo_is_exact_under_micro(shift, final_scale, exported):
    x = np.load(DEMO / "inputs.npy")
    model = bittrue.load(DEMO / "model.py", DEMO / "quantized.pth.tar", x)
    model.conv1.output_shift.data += shift
    model.conv3.output_shift.data -= shift
    if final_scale is not None:
        model.fc.final_scale.data.fill_(final_scale)
    x = np.concatenate([x, noise(50, *x.shape[1:])])
    assert_same(run_micro(exported(model, x), x), bittrue.Simulator(model, x, engine="numpy").run(x))


@pytest.mark.parametrize("name", capture_tests.GLUE)
def test_glue_is_exact_at_any_batch_size(name, exported):
    model, x = capture_tests.around(capture_tests.GLUE[name]), capture_tests.X
    content, (expected,) = exported(model, x), forward(model, x)
    for rows in (5, 1):
        assert_exact_on_every_kernel_set(content, x[:rows], [expected[:rows]])


def test_other_glue_is_refused_by_name(exported, tmp_path):
    with pytest.raises(bittrue.BittrueError, match="'maximum'.*'full'"):
        exported(capture_tests.around(lambda y: torch.maximum(y, y.flip(1))), capture_tests.X)
    assert not list(tmp_path.iterdir())


def test_several_inputs_outputs_scales_and_calls(exported):
    def function(self, x, z, ignored):
        shared = self.output0(self.output0(x))
        self.unread(z)
        return torch.cat((self.small(shared), self.wide(z), self.large(z)), 1), shared, shared, x

    use()
    layers = {
        name: ai8x.Conv2d(3, 3, 1, wide=name == "wide", **bits())
        for name in ("output0", "unread", "small", "wide", "large")
    }
    model, inputs = randomize(Net(function, **layers)), (X, noise(3, 3, 8, 8, seed=1), noise(3, 5))
    model.small.final_scale.data.fill_(-2)
    model.large.final_scale.data.fill_(3)
    assert_exact_on_every_kernel_set(exported(model, inputs), inputs, forward(model, inputs))


def test_flattened_branches_are_joined_without_a_transposition(exported):
    use()
    layers = {"a": ai8x.Conv2d(3, 4, 3, **bits()), "b": ai8x.Conv2d(3, 2, 1, **bits())}
    layers["fc"] = ai8x.Linear(144 + 128, 5, **bits())
    model = randomize(
        Net(lambda self, x: self.fc(torch.cat((self.a(x).flatten(1), self.b(x).flatten(1)), 1)), **layers)
    )
    content = exported(model, X, channels_last=True)
    assert count(content, "TRANSPOSE") == count(content, "GATHER") == 0
    assert_exact_on_every_kernel_set(content, last(X), forward(model, X))


def test_software_linear_layers_chain_in_16_bits(exported):
    use(84)
    model = randomize(nn.Sequential(ai8x.FusedSoftwareLinearReLU(64, 32, True), ai8x.SoftwareLinear(32, 4, bias=True)))
    x = noise(40, 64)
    assert_exact_on_every_kernel_set(exported(model, x), x, bittrue.Simulator(model, x, "numpy").run(x))


def test_the_file_stops_before_a_softmax(exported, tmp_path):
    model = small_net(lambda y: (y / 2**14).softmax(1))
    with pytest.warns(bittrue.BittrueWarning, match="stops before.*softmax"):
        assert_exact_on_every_kernel_set(exported(model, X), X, forward(small_net(), X))
    result = bittrue.compare(model, X, tmp_path / "net.tflite")
    assert result
    assert "softmax" in str(result)
    assert_same(bittrue.Simulator(model, X, "litert").run(X), forward(model, X))


def test_files_are_standard_described_and_reproducible(exported, tmp_path):
    content = exported(small_net(), X)
    assert content == bittrue.export(small_net(), X, tmp_path / "other.bin", "tflite").path.read_bytes()
    interpreter = litert.Interpreter(model_content=content)
    assert interpreter.get_signature_list() == {"serving_default": {"inputs": ["input0"], "outputs": ["output0"]}}
    ports = (*interpreter.get_input_details(), *interpreter.get_output_details())
    assert [(x["name"], x["dtype"], list(x["shape"]), list(x["shape_signature"])) for x in ports] == [
        ("input0", np.int8, [1, 3, 8, 8], [-1, 3, 8, 8]),
        ("output0", np.int32, [1, 5], [-1, 5]),
    ]
    interpreter.allocate_tensors()
    assert "DELEGATE" in {op["op_name"] for op in interpreter._get_ops_details()}, (
        "XNNPACK takes no part in these tests"
    )
    assert "CUSTOM" not in dict(operators(content))
    model = unpacked(content)
    types = {x.name.decode(): x.type for x in model.subgraphs[0].tensors}
    assert {types[name] for name in ("conv1", "conv2", "conv1.weight", "conv2.weight", "fc.weight")} == {
        schema.TensorType.INT8
    }
    labels = json.loads(model.buffers[model.metadata[0].buffer].data.tobytes())
    assert [labels[key] for key in ("device", "mode", "input_range")] == ["MAX78000", "tflite", "-128..127"]
    assert list(labels["layers"]) == ["conv1", "conv2", "fc"]
    start = np.frombuffer(content, np.uint8).ctypes.data
    assert {(x.data.ctypes.data - start) % 16 for x in model.buffers[1:]} == {0}


def test_a_file_that_is_wrong_on_one_kernel_set_is_not_written(tmp_path, monkeypatch):
    path = tmp_path / "net.tflite"
    path.write_bytes(b"older")
    monkeypatch.setattr("bittrue.exporter.tflite.requantizing._NUDGE", 1)
    with pytest.raises(bittrue.BittrueError, match="not exact.*kernels.*conv1"):
        bittrue.export(small_net(), X, path, force=True)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"older"]


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("net.tflite", {"mode": "integer"}, "writes a .onnx file"),
        ("net.ONNX", {"mode": "tflite"}, "writes a .tflite file"),
        ("net.tflite", {"mode": "tflit"}, "Did you mean 'tflite'"),
        ("net.onnx", {"channels_last": True}, "mode 'tflite' alone"),
        ("net.tflite", {"remove_clamp": True}, "'simplified' alone"),
    ],
)
def test_options_that_contradict_each_other(name, options, words, tmp_path):
    with pytest.raises(bittrue.BittrueError, match=words):
        bittrue.export(small_net(), X, tmp_path / name, **options)
    assert not list(tmp_path.iterdir())
