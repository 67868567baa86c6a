"""`convert` writes files that every build of tflite-micro computes alike."""

import pytest
import torch
from torch import nn

import bittrue
from bittrue.conversion.tflite_micro.portable import rewriting
from bittrue.files.tflite.reader import read_network
from bittrue.files.tflite.writer import write_network
from bittrue.simulator.builds.hazards import hazards_in, hazards_of
from bittrue.targets.tflite_micro.target import TFLITE_MICRO

from helpers.common import assert_same
from helpers.conversion import IMAGE, SIGNAL, VECTOR, conv, decoder, net, relu, same, seq, strided_1d
from helpers.int8_files import inputs_for, near_ties, on_micro

AGREEING_DEVICES = ["tflite-micro", "tflite-micro-2026-10", "arduino", "edge-impulse"]


def mean_over(*axes):
    return net(lambda m, x: m.a(x).mean(axes), same())


def with_five_axes(function):
    return net(lambda m, x: function(m.a(x).view(-1, 3, 3, 3, 3)), conv(4, 9, 1))


# The model, the shape of an input, and a part of the line in `rewrites`
HAZARDOUS = {
    "linear": (lambda: seq(nn.Linear(12, 7), relu(), nn.Linear(7, 3)), VECTOR, "it is a convolution"),
    "linear on rows": (lambda: nn.Linear(20, 5), SIGNAL, "it is a convolution"),
    "one output on rows": (lambda: nn.Linear(20, 1), SIGNAL, "it is a convolution"),
    "strided 1d": (strided_1d, (4, 250), "whole windows"),
    "decoder": (decoder, (16,), "computed whole"),
    "stride above the kernel": (lambda: nn.ConvTranspose2d(4, 2, 1, (1, 3)), IMAGE, "computed whole"),
    "groups": (lambda: conv(4, 8, 3, groups=2), IMAGE, "2 convolutions"),
    "many groups of one row": (lambda: nn.Conv1d(48, 24, 4, 3, groups=12), (48, 20), "12 convolutions"),
    "mean of pixels": (lambda: mean_over(2, 3), IMAGE, "depthwise"),
    "mean of channels": (lambda: net(lambda m, x: m.a(x).mean(1), conv(4, 2000, 1)), (4, 2, 3), "depthwise"),
    "mean of columns": (lambda: mean_over(3), IMAGE, "depthwise"),
    "mean of axes that lie apart": (lambda: mean_over(1, 2), IMAGE, "depthwise"),
    "mean of all": (lambda: mean_over(1, 2, 3), IMAGE, "depthwise"),
    "maximum with a column": (
        lambda: net(lambda m, x: torch.maximum(m.a(x), x[:, :1, :, :1]), same()),
        IMAGE,
        "axes are merged",
    ),
    "softmax of pixels": (lambda: seq(conv(4, 8, 1), nn.Softmax(1)), (4, 2, 3), "two axes"),
    "broadcast of five axes": (lambda: with_five_axes(lambda y: y * y[:, :1].tanh()), (4, 3, 3), "are merged"),
    "clamp of five axes": (lambda: with_five_axes(lambda y: y.softmax(2).clamp(0.25, 0.4)), (4, 3, 3), "are merged"),
    "transpose of five axes": (lambda: with_five_axes(lambda y: y + y.permute(0, 4, 3, 2, 1)), (4, 3, 3), "one axis"),
}


def outputs_on(device, path, inputs):
    return bittrue.Simulator(bittrue.load(path, device=device)).run(inputs)


@pytest.mark.parametrize("name", HAZARDOUS)
def test_each_form_has_no_hazard_and_loses_nothing(name, tmp_path):
    make, shape, explanation = HAZARDOUS[name]
    model = make()
    x = torch.randn(64, *shape)
    plain = bittrue.convert(model, [x], "tflite-micro", portable=False)
    portable = bittrue.convert(model, [x], "tflite-micro")

    assert hazards_of(plain.model)
    assert hazards_of(portable.model) == []
    assert any(explanation in line for line in portable.rewrites)
    assert not any(explanation in line for line in plain.rewrites)
    assert portable.noise.keys() == plain.noise.keys()
    assert portable.snr[0] > plain.snr[0] - 0.5

    (path,) = portable.save(tmp_path)
    inputs = inputs_for(path.read_bytes(), 8)
    expected = on_micro(path.read_bytes(), inputs)
    for device in AGREEING_DEVICES:
        assert_same(outputs_on(device, path, inputs), expected)
    if not any("depthwise" in line for line in portable.rewrites):  # only that form rounds differently
        assert_same(bittrue.Simulator(plain.model).run(inputs), expected)


@pytest.mark.parametrize("kind", ["FULLY_CONNECTED", "SUB", "RELU", "LEAKY_RELU", "HARD_SWISH"])
def test_a_scale_is_moved_until_both_precisions_agree(kind, tmp_path):
    networks = (read_network(near_ties(kind, seed)) for seed in range(200))
    network = next(network for network in networks if hazards_in(network, TFLITE_MICRO))
    scales_before = [tensor.scale for tensor in network.tensors if tensor.scale]

    rewritten = rewriting.make_portable(network)

    assert hazards_in(rewritten.network, TFLITE_MICRO) == []
    assert "a scale is larger" in rewritten.notes[0][1]
    assert [tensor.scale for tensor in network.tensors if tensor.scale] == pytest.approx(scales_before, rel=1e-4)
    path = tmp_path / "moved.tflite"
    path.write_bytes(write_network(rewritten.network))
    inputs = inputs_for(path.read_bytes(), 64)
    assert_same(outputs_on("tflite-micro-2026-10", path, inputs), on_micro(path.read_bytes(), inputs))


def test_a_layer_without_a_portable_form_is_named():
    x = torch.randn(4, 1, 260, 260)
    result = bittrue.convert(net(lambda m, x: m.a(x).mean((2, 3)), conv(1, 1, 1)), [x], "tflite-micro")
    (hazard,) = hazards_of(result.model)
    assert hazard.layer.endswith("_mean")
    assert any("no portable form. On arduino, edge-impulse" in line for line in result.rewrites)


def test_the_file_for_an_older_build_is_as_accurate():
    model = seq(same(), relu(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 6))
    x = torch.randn(64, *IMAGE)
    default = bittrue.convert(model, [x], "tflite-micro")
    older = bittrue.convert(model, [x], "arduino")
    assert older.device == "arduino"
    assert torch.equal(older.predict(x)[0], default.predict(x)[0])


def test_a_chip_has_no_builds_to_be_portable_between():
    with pytest.raises(bittrue.BittrueError, match="--no-portable.*add --device tflite-micro"):
        bittrue.convert(same(), [torch.randn(4, *IMAGE)], portable=False)
