"""`convert` packs weights as INT4 for tflite-micro."""

import numpy as np
import pytest
import torch
from torch import nn

import bittrue
from bittrue.files.tflite.reader import read_network

from helpers.common import DATA, assert_same
from helpers.conversion import conv, decibels, head, net, relu, seq
from helpers.int8_files import inputs_for, on_micro
from helpers.rounding import smooth_inputs

pytestmark = pytest.mark.filterwarnings("ignore::bittrue.BittrueWarning")
DEFECTS = np.load(DATA / "int4-kernel-defects.npz")
WEIGHTED = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV")

# The model, the shape of an input, the types of the weights in the portable file, and a part of a line in `rewrites`
CASES = {
    "odd sizes": (lambda: seq(conv(3, 5, 3), relu(), *head(5, 3)), (3, 6, 6), "4 8 4", "unpack a layer's weights"),
    "depthwise": (lambda: conv(4, 4, 3, groups=4), (4, 6, 6), "4", "On cmsis-nn-helium, GCC 12"),
    "multiplier": (lambda: conv(3, 6, 3, groups=3), (3, 6, 6), "8", "stored with 8 bits"),
    "groups": (lambda: conv(6, 6, 3, groups=2), (6, 6, 6), "4 4", "CMSIS-NN's kernels for 4 bits"),
    "one row": (lambda: nn.Conv1d(3, 4, 5, 4, 2), (3, 17), "4", "whole windows"),
    "transposed": (lambda: seq(conv(4, 4, 1), nn.ConvTranspose2d(4, 2, 2, 2)), (4, 3, 3), "4 8", "has no kernel for 4"),
    "recurrent": (lambda: net(lambda m, x: m.a(x)[0], nn.RNN(6, 4, batch_first=True)), (2, 6), "4 8", "stay at 8 bits"),
}


def weights_in(path):
    return [operator.inputs[1] for operator in read_network(path.read_bytes()).operators if operator.kind in WEIGHTED]


def assert_equal_on_micro(path):
    inputs = inputs_for(path.read_bytes(), 4)
    assert_same(bittrue.Simulator(bittrue.load(path)).run(tuple(inputs)), on_micro(path.read_bytes(), inputs))


@pytest.mark.parametrize("case", CASES)
def test_portable_files(case, tmp_path):
    make, shape, bits, note = CASES[case]
    torch.manual_seed(0)
    model, x = make(), smooth_inputs(128, shape)
    result = bittrue.convert(model, [x[:64]], "tflite-micro", weight_bits=4)
    (path,) = result.save(tmp_path)
    assert [weight.dtype for weight in weights_in(path)] == [f"int{each}" for each in bits.split()]
    assert note in "\n".join(result.rewrites)
    assert [hazard.where for hazard in bittrue.inspect(path).hazards] == [("cmsis-nn-helium",)] * (case == "depthwise")
    with torch.no_grad():
        assert decibels(model(x[64:]).numpy(), result.predict(x[64:])[0].numpy()) > 20
    assert_equal_on_micro(path)


def test_without_portable_forms_a_linear_layer_has_one_scale(tmp_path):
    torch.manual_seed(0)
    model, x = seq(nn.Linear(15, 9), relu(), nn.Linear(9, 3)), smooth_inputs(64, (15,))
    result = bittrue.convert(model, [x], "tflite-micro", weight_bits=4, portable=False)
    (path,) = result.save(tmp_path)
    found = [(weight.dtype, weight.shape, len(weight.scales)) for weight in weights_in(path)]
    assert found == [("int4", (9, 15), 1), ("int4", (3, 9), 1)]
    assert result.snr[0] > 20
    assert_equal_on_micro(path)


def test_a_quantized_file_keeps_the_integers_that_have_4_bits(tmp_path):
    """Those are its first layer's. The other two have 8."""
    source, x = DATA / "onnx" / "brevitas4.onnx", smooth_inputs(16, (3, 16, 16))
    eight, four = (bittrue.convert(source, [x], "tflite-micro", weight_bits=bits) for bits in (8, 4))
    before, after = weights_in(eight.save(tmp_path / "8")[0]), weights_in(four.save(tmp_path / "4")[0])
    assert [weight.dtype for weight in after] == ["int4"] * 3
    assert np.array_equal(before[0].values, after[0].values)
    assert np.array_equal(before[0].scales, after[0].scales)
    assert "\n".join(four.rewrites).count("int4 kernels cannot take the file's integers") == 2
    assert "error feedback" not in "\n".join(eight.rewrites)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight_bits": 2}, "have 4 or 8 bits"),
        ({"max_weight_bytes": 100}, "are for a MAX7800x"),
        ({"weight_bits": 4, "activation_bits": 16}, "no kernels for 4-bit weights with 16-bit activations"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(bittrue.BittrueError, match=message):
        bittrue.convert(nn.Linear(4, 4), [torch.rand(8, 4)], "tflite-micro", **options)


@pytest.mark.parametrize("case", [key.removesuffix("/model") for key in DEFECTS if key.endswith("/model")])
def test_the_hazards_name_the_builds_that_went_wrong(case, tmp_path):
    (tmp_path / "net.tflite").write_bytes(DEFECTS[f"{case}/model"].tobytes())
    report = bittrue.inspect(tmp_path / "net.tflite")
    named = {name for hazard in report.hazards for name in hazard.where if not hazard.is_simulated}
    assert named == set(DEFECTS[f"{case}/wrong"].tolist())
    assert not report.unchecked
