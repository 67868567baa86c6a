"""Conversion for tflite-micro with int16 activations, against the float model and against tflite-micro itself."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bittrue
from bittrue.files.tflite.reader import read_network
from bittrue.simulator.builds.hazards import hazards_of

from helpers.common import assert_same
from helpers.conversion import CASES, IMAGE, after, lively, loud, net, onnx_file, same, seq, worst_decibels
from helpers.int8_files import on_micro

OF_THE_CHIP = [
    "pool, conv, norm, relu", "abs", "groups", "transposed 2x2", "1d causal", "linear, norm", "constant map",
    "padded max", "padded average", "mean", "subtraction", "concatenation", "relu6 of a sum", "hardtanh", "softmax",
    "upsampled and shuffled", "reflection",
]  # fmt: skip
ACTIVATIONS = (nn.Sigmoid, nn.Tanh, nn.SiLU, nn.Hardswish, nn.LeakyReLU, nn.PReLU, nn.GELU, nn.Softplus)
IN_INT16 = {name: CASES[name][:2] for name in OF_THE_CHIP} | {
    kind.__name__: (lambda kind=kind: seq(loud(same(), 3), kind(), same()), IMAGE) for kind in ACTIVATIONS
}


def convert(model, x, **options):
    return bittrue.convert(model, [x], "tflite-micro", activation_bits=16, **options)


def checked(result, x, folder):
    """The outputs, which must be tflite-micro's, and the types of the operators' results."""
    (path,) = result.save(folder)
    encoded = result.encode(x)
    assert encoded.dtype == torch.int16
    outputs = bittrue.Simulator(bittrue.load(path)).run(encoded)
    assert_same(outputs, on_micro(path.read_bytes(), [encoded.numpy()]))
    assert_same([y.detach().numpy() for y in result.predict(x)], result.decode(outputs))
    return outputs, {operator.outputs[0].dtype for operator in read_network(path.read_bytes()).operators}


@pytest.mark.parametrize("name", IN_INT16)
def test_each_construct(name, tmp_path):
    make, shape = IN_INT16[name]
    model, x = lively(make()), torch.randn(4, *shape)
    result = convert(model, torch.randn(32, *shape))
    outputs, types = checked(result, x, tmp_path)
    assert types == {"int16"} or name in ("GELU", "Softplus")  # whose tables are bytes
    assert worst_decibels(model, result, x, outputs) > 40
    assert not any(hazard.is_simulated for hazard in hazards_of(result.model))


@pytest.mark.parametrize("layer", [nn.Upsample(scale_factor=2, mode="bilinear"), nn.LogSoftmax(1)])
def test_an_operator_without_an_int16_kernel_goes_through_int8(layer, tmp_path):
    model, x = seq(loud(same(), 2), layer, same()), torch.randn(32, *IMAGE)
    result = convert(model, x)
    outputs, types = checked(result, x, tmp_path)
    assert types == {"int8", "int16"}
    assert any("it is computed in int8" in line for line in result.rewrites)
    assert worst_decibels(model, result, x, outputs) > 30


def test_the_builds_that_lack_a_kernel_are_named():
    result = convert(seq(same(), nn.PReLU()), torch.randn(8, *IMAGE))
    (line,) = result.rewrites
    assert "no portable form" in line and "arduino" in line and "edge-impulse" in line


@pytest.mark.parametrize("function", [F.gelu, F.mish, torch.sin, lambda x: (x * x + 0.1).rsqrt(), torch.exp])
def test_a_table_is_interpolated(function, tmp_path):
    model, x = net(lambda m, x: function(x)), torch.randn(32, *IMAGE)
    result = convert(model, x)
    assert worst_decibels(model, result, x, checked(result, x, tmp_path)[0]) > 55


def sensor():
    """A pressure in hectopascals beside two small accelerations, which one int8 scale cannot hold together."""
    mean, spread = torch.tensor([1000.0, 0, 0]), torch.tensor([10, 2.0, 2])
    model = net(lambda m, x: m.a((x - mean) / spread), seq(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 4)))
    return model, torch.randn(64, 3) * spread + mean


def test_a_network_that_int8_ruins(tmp_path):
    model, x = sensor()
    with pytest.warns(bittrue.BittrueWarning, match=r"add --activation-bits 16 \(activation_bits=16\), which gives"):
        bittrue.convert(model, [x], "tflite-micro")
    result = convert(model, x)
    assert worst_decibels(model, result, x, checked(result, x, tmp_path)[0]) > 35


def test_16_bits_are_not_suggested_where_they_do_not_help():
    model, x = nn.Linear(2, 1, bias=False), torch.randn(64, 2) * torch.tensor([0, 1.0])
    model.weight.data = torch.tensor([[1000, 1.0]])  # the only weight that matters is rounded to zero
    with pytest.warns(bittrue.BittrueWarning) as caught:
        bittrue.convert(model, [x], "tflite-micro")
    assert "--activation-bits" not in str(caught[-1].message)


def test_audio_samples_are_encoded_exactly():
    x = torch.randint(-(2**15), 2**15, (16, 1, 50))
    assert torch.equal(convert(nn.Conv1d(1, 4, 5), x / 2**15).encode(x / 2**15).flatten(), x.flatten())


def test_a_mean_of_very_many_values_does_not_overflow(tmp_path):
    model, x = nn.AdaptiveAvgPool2d(1), torch.rand(2, 1, 400, 400) * 0.01 + 0.65
    result = convert(model, x)
    assert worst_decibels(model, result, x, checked(result, x, tmp_path)[0]) > 70
    with pytest.raises(bittrue.BittrueError, match="160,000 values along one axis"):
        convert(nn.AdaptiveAvgPool1d(1), x.flatten(2))


def test_a_result_that_is_tiny_beside_its_operands(tmp_path):
    model, x = net(lambda m, x: m.a(x) - m.b(x), same(), same()), torch.randn(8, *IMAGE)
    model.b.load_state_dict(model.a.state_dict())
    model.b.bias.data += 1e-6
    with pytest.warns(bittrue.BittrueWarning, match="only within"):
        result = convert(model, x)
    assert np.abs(result.decode(checked(result, x, tmp_path)[0])[0]).max() < 1e-3


@pytest.mark.parametrize(("device", "bits", "text"), [("MAX78000", 16, "have 8 bits"), ("tflite-micro", 4, "8 or 16")])
def test_other_requests_are_refused(device, bits, text):
    with pytest.raises(bittrue.BittrueError, match=text):
        bittrue.convert(same(), [torch.randn(8, *IMAGE)], device, activation_bits=bits)


def test_every_command_takes_the_file_with_the_float_models_data(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, x = lively(after(nn.ReLU(), nn.Flatten(), nn.Linear(360, 5))), torch.randn(16, *IMAGE)
    onnx_file(model, x, tmp_path / "float.onnx")
    np.save("x.npy", x.numpy())
    np.save("y.npy", model(x).argmax(1).numpy())
    options = ["--calibration", "x.npy", "--device", "tflite-micro", "--activation-bits", 16]
    assert "clipped to -32768..32767" in cli("convert", "float.onnx", *options, "-o", "out").out
    file = "out/model.tflite"
    encoded = convert(model, x).encode(x).numpy()
    np.save("encoded.npy", encoded)
    for name in ("x", "encoded"):
        cli("evaluate", file, "--inputs", f"{name}.npy", "--labels", "y.npy", "--json", f"{name}.json")
        assert json.loads((tmp_path / f"{name}.json").read_text())["top1"] == 1
    cli("run", file, "--inputs", "encoded.npy", "-o", "out.npz")
    assert_same([np.load("out.npz")["output0"]], on_micro((tmp_path / file).read_bytes(), [encoded]))
    cli("compare", file, "--inputs", "x.npy")
    cli("export", file, "-o", "out.onnx")
    cli("golden", "record", file, "-o", "golden", "--inputs", "x.npy")
    cli("golden", "check", "golden")
    assert "int16" in cli("inspect", file).out
