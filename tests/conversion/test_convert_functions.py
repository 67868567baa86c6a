"""Functions of one value, arithmetic on activations and uneven pooling, for tflite-micro from torch and from ONNX."""

import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bittrue
from bittrue.files.tflite.reader import read_network
from bittrue.simulator.builds.hazards import hazards_of

from helpers.common import assert_same, needs_dynamo
from helpers.conversion import IMAGE, conv, loud, net, onnx_file, same, seq, worst_decibels
from helpers.int8_files import on_micro

LIMITS = torch.tensor([0.5, 1, 2, 1]).view(4, 1, 1)


def tanh_gelu(y):
    return 0.5 * y * (1 + torch.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y * y * y)))


def spatial_attention(y):
    return y * torch.cat([y.mean(1, keepdim=True), y.max(1, keepdim=True)[0]], 1).sum(1, keepdim=True).sigmoid()


def in_place_power(y):
    y = y.tanh()
    y **= 3
    return y


# Each is one table.
OF_ONE_VALUE = {
    "gelu": F.gelu,
    "tanh gelu": nn.GELU("tanh"),
    "gelu written out": lambda y: y * 0.5 * (1 + torch.erf(y / math.sqrt(2))),
    "tanh gelu written out": tanh_gelu,
    "elu in place": nn.ELU(0.3, inplace=True),
    "celu": nn.CELU(2.0),
    "selu": nn.SELU(),
    "mish": nn.Mish(),
    "mish written out": lambda y: y * F.softplus(y).tanh(),
    "softplus": nn.Softplus(2.0, threshold=5),
    "softsign": nn.Softsign(),
    "log sigmoid": nn.LogSigmoid(),
    "soft shrink": nn.Softshrink(),
    "cube in place": in_place_power,
    "root": lambda y: (y.abs() + 0.5).sqrt_(),
    "inverse root": lambda y: torch.rsqrt(y * y + 1),
    "where": lambda y: torch.where(y > 0, y, 0.2 * (y.exp() - 1)),
    "mask": lambda y: y * (y > 0).float() + y.sin(),
    "power of a number": lambda y: 1.2**y,
}
OF_SEVERAL = {
    "glu": lambda y: F.glu(torch.cat([y, -y], 1), 1),
    "square": lambda y: y**2,
    "squeeze and excitation": lambda y: y * y.mean((2, 3), keepdim=True).sigmoid(),
    "spatial attention": spatial_attention,
    "minimum of rows and channels": lambda y: y + y.amin((1, 2), keepdim=True),
    "maximum of columns and channels": lambda y: y + y.amax((1, 3), keepdim=True),
    "maximum with a constant": lambda y: torch.max(y, torch.tensor(-0.5)),
    "quotient": lambda y: y / (y.abs().mean(1, keepdim=True) + 1),
    "normalize": lambda y: F.normalize(y),
    "normalize by the sum": lambda y: F.normalize(y, p=1, dim=3),
    "length": lambda y: y + y.norm(dim=(2, 3), keepdim=True),
    "standard deviation": lambda y: y * y.std((2, 3), keepdim=True),
    "limits for each channel": lambda y: y.clamp(-LIMITS, LIMITS),
    "computed limit": lambda y: y.clamp(max=y.mean(1, keepdim=True)),
    "broadcast over constants": lambda y: LIMITS - y.mean(1, keepdim=True) / LIMITS.view(1, 4, 1, 1),
    "broadcast with a factor": lambda y: torch.sub(y, y.mean(1, keepdim=True), alpha=2),
    "padding with a value": lambda y: F.pad(y, (1, 2), value=0.5),
    "dilated maximum": nn.MaxPool2d(3, 2, 1, dilation=(2, 3)),
    "linear resizing": lambda y: F.interpolate(y.flatten(2), scale_factor=2, mode="linear").unsqueeze(2),
    "padding that does not count": nn.AvgPool2d(3, 2, 1, count_include_pad=False),
    "padding that counts in part": nn.AvgPool2d(4, 3, 1, ceil_mode=True),
    "uneven bicubic resizing": nn.Upsample(scale_factor=1.5, mode="bicubic"),
    "power average": nn.LPPool2d(2, 2),
    "log of a sum of exponentials": lambda y: y.logsumexp(3, keepdim=True),
    "cosine similarity": lambda y: y + F.cosine_similarity(y, y.flip(2) + 1)[:, None],
    "uneven mean": nn.AdaptiveAvgPool2d((4, 7)),
    "uneven mean that enlarges": nn.AdaptiveAvgPool2d((11, None)),
    "uneven maximum": nn.AdaptiveMaxPool2d((4, 7)),
}
EVERY = OF_ONE_VALUE | OF_SEVERAL
# The exporters have no form for the uneven ones, or one with a quotient of small values.
ONLY_FROM_TORCH = {"cosine similarity", *(name for name in EVERY if "uneven" in name)}
ONE_TABLE = ["CONV_2D", "RESHAPE", "QUANTIZE", "CAST", "GATHER_ND", "CONV_2D"]


def between_layers(function):
    return net(lambda m, x: m.b(function(m.a(x))), loud(same(), 2), conv(4, 4, 1))


def converted_operators(model, source, tmp_path, least_decibels=26):
    """The kinds of the file's operators. It must be accurate, have no hazard, and give tflite-micro's integers."""
    x = torch.randn(8, *IMAGE)
    result = bittrue.convert(source, [x, torch.randn(56, *IMAGE)], "tflite-micro")
    (path,) = result.save(tmp_path / "out")
    encoded = result.encode(x)
    outputs = bittrue.Simulator(result.model).run(encoded)
    assert_same(outputs, on_micro(path.read_bytes(), [encoded.numpy()]))
    assert worst_decibels(model, result, x, outputs) > least_decibels
    assert hazards_of(result.model) == []
    return [operator.kind for operator in read_network(path.read_bytes()).operators]


@pytest.mark.parametrize("name", EVERY)
def test_from_torch(name, tmp_path):
    model = between_layers(EVERY[name])
    kinds = converted_operators(model, model, tmp_path)
    if name in OF_ONE_VALUE:
        assert kinds == ONE_TABLE


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=[needs_dynamo, pytest.mark.slow])])
@pytest.mark.parametrize("group", ["one value", "several"])
def test_from_onnx(group, dynamo, tmp_path):
    """One file has all the functions of a group, since exporting is slow."""
    cases = OF_ONE_VALUE if group == "one value" else OF_SEVERAL
    functions = [function for name, function in cases.items() if name not in ONLY_FROM_TORCH]
    branches = nn.ModuleList(map(between_layers, functions))
    model = net(lambda m, x: tuple(branch(x) for branch in m.a), branches)
    path = onnx_file(model, torch.randn(2, *IMAGE), tmp_path / "net.onnx", dynamo)
    kinds = converted_operators(model, path, tmp_path)
    if group == "one value":
        assert kinds == ONE_TABLE * len(functions)


def test_a_table_holds_the_nearest_step_for_every_input():
    """The inputs are all multiples of 1/16 in int8, so they are encoded without loss."""
    x = torch.arange(-128, 128).reshape(-1, 1) / 16
    result = bittrue.convert(nn.GELU(), [x], "tflite-micro")
    expected = torch.tensor([[value / 2 * (1 + math.erf(value / math.sqrt(2)))] for value in x.ravel().tolist()])
    assert (result.predict(x)[0] - expected).abs().max() <= result.outputs[0].scale * 0.5001


def test_a_value_outside_the_domain_gets_the_nearest_result():
    x = torch.linspace(0.01, 4, 64).reshape(-1, 1)
    result = bittrue.convert(net(lambda m, x: (x - 0.005).sqrt()), [x], "tflite-micro")
    assert 0 <= result.predict(torch.zeros(1, 1))[0] < 0.2


def test_a_function_at_the_end_stays_with_the_host():
    result = bittrue.convert(seq(same(), nn.GELU()), [torch.randn(8, *IMAGE)], "tflite-micro")
    assert list(result.types.values()) == ["CONV_2D"]
    assert any("left to the host" in line for line in result.rewrites)


def test_a_long_vector_is_normalized_in_finer_steps():
    model = net(lambda m, x: m.b(F.normalize(m.a(x))), nn.Linear(16, 512), nn.Linear(512, 8, bias=False))
    assert bittrue.convert(model, [torch.randn(64, 16)], "tflite-micro").snr[0] > 31


def test_a_choice_between_unrelated_tensors_is_refused():
    model = between_layers(lambda y: torch.where(y > y.flip(1), y, 0.0))
    with pytest.raises(bittrue.BittrueError, match="'gt'.*not functions of one tensor"):
        bittrue.convert(model, [torch.randn(8, *IMAGE)], "tflite-micro")


def test_a_result_with_tables_can_be_pickled():
    model = between_layers(lambda y: F.elu(y) ** 3 / (y.std(1, keepdim=True) + 1).exp())
    result = bittrue.convert(model, [torch.randn(8, *IMAGE)], "tflite-micro")
    assert pickle.loads(pickle.dumps(result)).snr == result.snr


@pytest.mark.parametrize("function", [lambda y: y / y.flip(1), torch.reciprocal, lambda y: (3 * y).tan()])
def test_a_function_with_a_pole_among_its_operands_is_refused(function):
    with pytest.raises(bittrue.BittrueError, match="divisor comes near zero"):
        bittrue.convert(between_layers(function), [torch.randn(64, *IMAGE)], "tflite-micro")


def test_a_pole_among_the_inputs_is_refused():
    model = net(lambda m, x: m.a(x / x.flip(1)), same())
    with pytest.raises(bittrue.BittrueError, match="divisor comes near zero"):
        bittrue.convert(model, [torch.randn(64, *IMAGE)], "tflite-micro")


@pytest.mark.parametrize("function", [lambda y: y / (y.flip(1).abs() + 0.1), lambda y: y.sin() / y])
def test_a_quotient_without_a_pole_converts(function):
    assert bittrue.convert(between_layers(function), [torch.randn(64, *IMAGE)], "tflite-micro").snr[0] > 20
