import copy
import json
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import bittrue
from bittrue import ai8x

from helpers.common import (
    NETWORKS,
    SHARED,
    assert_same,
    edit_checkpoint,
    forward,
    needs_shared,
    network_options,
    noise,
    use,
)


@needs_shared
@pytest.mark.parametrize("name", [name for name in NETWORKS if name != "mnist"])
def test_the_published_pairs(name, cli, tmp_path):
    folder = SHARED / "networks" / name
    cli("quantize", folder / "trained.pth.tar", "-o", tmp_path / "q.pth.tar")
    cli("quantize", folder / "trained.pth.tar", "--check", folder / "quantized.pth.tar")
    with getattr(torch.serialization, "safe_globals", nullcontext)([torch.optim.Adam]):
        found, wanted = (
            torch.load(x, map_location="cpu") for x in (tmp_path / "q.pth.tar", folder / "quantized.pth.tar")
        )
    assert list(found) == list(wanted)
    assert (found["extras"], found.get("optimizer_type")) == (wanted["extras"], wanted.get("optimizer_type"))
    assert list(found["state_dict"]) == list(wanted["state_dict"])
    for key, value in wanted["state_dict"].items():
        assert found["state_dict"][key].dtype == value.dtype
        assert torch.equal(found["state_dict"][key], value), key

    expected = np.load(folder / "expected.npz")
    with pytest.warns(bittrue.BittrueWarning, match="quantized on the way in"):
        model = bittrue.load(
            folder / "model.py", folder / "trained.pth.tar", expected["input"], **network_options(name)
        )
    assert np.array_equal(bittrue.Simulator(model, expected["input"]).run(expected["input"])[0], expected["output0"])


@pytest.mark.parametrize(
    ("options", "factor"),
    [
        ({"clip_method": "SCALE"}, 0.85),
        ({"clip_method": "scale", "scale": 3}, 3),
        ({"clip_method": "MAX"}, 0.5),
        ({"clip_method": "AVGMAX"}, 0.375),
        ({"clip_method": "STDDEV"}, 0.5),
        ({"clip_method": "STDDEV", "stddev": 0.5}, 0.03125 + 0.5 * np.std([0.5, -0.25, 0.125, -0.5], ddof=1)),
    ],
)
@pytest.mark.parametrize("bits", [8, 4])
def test_the_older_methods(options, factor, bits):
    weight, bias, top = torch.tensor([[0.5, -0.25], [0.125, -0.5]]), torch.tensor([0.3, -0.9]), 2 ** (bits - 1)
    old_file = {"module.fc.linear.weight": weight, "module.fc.linear.bias": bias, "other": torch.ones(2)}
    result = bittrue.quantize(old_file, weight_bits=bits, **options)
    state = result.checkpoint["state_dict"]
    assert torch.equal(state["module.fc.linear.weight"], (weight * factor * top + 0.5).floor().clamp(-top, top - 1))
    assert torch.equal(state["module.fc.linear.bias"], (bias * factor * top + 0.5).floor().clamp(-top, top - 1) * top)
    assert (state["module.fc.output_shift"], state["module.fc.weight_bits"]) == (0, bits)
    assert [key for key in state if key in old_file] == list(old_file)
    assert result.layers[0].clipped == (0.5 if factor == 3 else 0)
    assert result.checkpoint["extras"] == {"clipping_method": options["clip_method"].upper()}


MODEL = """
import ai8x
from torch import nn

def net(**_):
    return nn.Sequential(
        ai8x.FusedConv2dBNReLU(3, 4, 3, eps=0.1),
        ai8x.FusedConvTranspose2dBNReLU(4, 4, 3, stride=2, eps=0.1),
        ai8x.MaxPool2d(2),
        ai8x.FusedConvTranspose2dBNReLU(4, 6, 3, stride=2, eps=0.1),
    )
"""


@pytest.mark.filterwarnings("ignore:.* had no quantization-aware training")
def test_batch_normalization_is_folded_as_the_model_would(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.py").write_text(MODEL)
    use(85, False)
    exec(MODEL.replace("import ai8x", ""), scope := {"ai8x": ai8x})
    model = scope["net"]()
    for index in (0, 1, 3):
        model[index].bn.running_var.uniform_(0.1, 2)
        model[index].bn.bias.data.uniform_(-0.3, 0.3)
    torch.save(model.state_dict(), "float.pt")
    ai8x.fuse_bn_layers(model)
    wanted = bittrue.quantize(model).checkpoint["state_dict"]
    assert wanted["2.quantize_activation"] == 1
    assert "--bn-eps" in cli("quantize", "float.pt", "-o", "q.pt", status=2).err
    cli("quantize", "float.pt", "-o", "q.pt", "--model", "model.py", "--input-shape", "3,8,8")
    without_model = ["quantize", "float.pt", "-o", "told.pt", "--bn-eps", "0.1"]
    said = cli(*without_model, status=2).err
    assert "--transposed none" in said and "--transposed 1" in said
    assert "no 2D layer" in cli(*without_model, "--transposed", "9", status=2).err
    cli(*without_model, "--transposed", "1")
    with_model = ["quantize", "float.pt", "-o", "q.pt", "--model", "model.py", "--input-shape", "3,8,8"]
    assert "has eps 0.1" in cli(*with_model, "--bn-eps", "1e-5", status=2).err
    assert "would be ignored" in cli(*with_model, "--bn-eps", "0.1", "--transposed", "none", status=2).err
    found, told = (torch.load(name)["state_dict"] for name in ("q.pt", "told.pt"))
    assert list(found) == list(wanted)
    assert all(torch.equal(found[key], wanted[key]) for key in wanted)
    assert all(torch.equal(told[key], wanted[key]) for key in wanted)
    untransposed = bittrue.quantize("float.pt", bn_eps=0.1, transposed=[]).checkpoint["state_dict"]
    assert not torch.equal(untransposed["1.op.weight"], wanted["1.op.weight"])


def test_refusals(cli, demo):
    assert "quantized already" in cli("quantize", "quantized.pth.tar", "-o", "q.pt", status=2).err
    assert "overwritten" in cli("quantize", "trained.pth.tar", "-o", "trained.pth.tar", status=2).err
    assert "SCALE" in cli("quantize", "trained.pth.tar", "-o", "q.pt", "--scale", "2", status=2).err
    assert "not quantized" in cli("quantize", "trained.pth.tar", "--check", "trained.pth.tar", status=2).err
    edit_checkpoint("trained.pth.tar", lambda state: state["conv2.op.bias"].fill_(float("nan")))
    assert "conv2.op.bias holds NaN" in cli("quantize", "trained.pth.tar", "-o", "q.pt", status=2).err
    assert not Path("q.pt").exists()


def test_check_names_thresholds_that_were_left_out(cli, demo):
    cli("quantize", "trained.pth.tar", "--check", "quantized.pth.tar")
    edit_checkpoint(
        "quantized.pth.tar", lambda state: state["conv1.output_shift"].add_(state["conv1.activation_threshold"])
    )
    edit_checkpoint("quantized.pth.tar", lambda state: state["fc.op.weight"][0, :1].add_(1))
    cli("quantize", "trained.pth.tar", "--check", "quantized.pth.tar", "--json", "r.json", status=1)
    found = {x["name"]: x["differences"] for x in json.loads(Path("r.json").read_text())["layers"] if x["differences"]}
    assert list(found) == ["conv1", "fc"]
    assert "threshold was left out" in found["conv1"][0]
    assert found["fc"] == ["1 of 1280 weight values differ"]


@pytest.mark.filterwarnings("ignore:.* had no quantization-aware training")
def test_the_result_does_not_follow_the_module():
    use(85, False)
    layer = ai8x.Conv2d(3, 4, 1)
    state = bittrue.quantize(layer).checkpoint["state_dict"]
    layer.set_exponent(3)
    assert state["final_scale"] == 0


def test_sensitivity_finds_the_coarse_layer():
    use(85, False)
    layers = [
        ai8x.FusedConv2dBNReLU(3, 16, 3),
        ai8x.Conv2d(16, 16, 1),
        ai8x.AvgPool2d(2),
        ai8x.Conv2d(16, 4, 1, wide=True),
    ]
    float_model, x = nn.Sequential(*layers).eval(), noise(32, 3, 8, 8)
    float_model[0].op.weight.data *= 9
    chip = copy.deepcopy(float_model)
    bittrue.prepare_qat(chip, [x / 128], {"overrides": {"1": {"weight_bits": 2}}})
    result = bittrue.sensitivity(float_model, chip, [x[:20], (x[20:], None)])
    assert result == bittrue.sensitivity(float_model, chip, [x[:20] / 128, x[20:] / 128])
    blank_first = [np.zeros((1, 3, 8, 8)), x.astype(float)]
    assert bittrue.sensitivity(float_model, chip, blank_first).count == 33
    by_name = {layer.name: layer for layer in result.layers}
    assert (result.layers[0].name, result.count) == ("1", 32)
    assert by_name["1"].weight_sqnr < 15 < 35 < by_name["0"].weight_sqnr
    assert by_name["3"].output_sqnr < 20 < 30 < by_name["3"].isolated_sqnr
    assert (by_name["2"].weight_sqnr, by_name["3"].saturated) == (None, None)

    real = float_model[0](torch.tensor(x) / 128).detach().double().numpy()
    integers = bittrue.Simulator(chip, x).layers(x)["0"].astype(float)
    error = integers / 128 * 2 ** float(chip[0].activation_threshold) - real
    assert by_name["0"].output_sqnr == pytest.approx(
        10 * np.log10(np.square(real).sum() / np.square(error).sum()), abs=0.01
    )
    assert by_name["0"].saturated == (integers == 127).mean()
    assert by_name["0"].unused_range == (127 - integers.max()) / 128


def test_compare_float(cli, demo):
    printed = cli(
        "compare", *demo, "--inputs", "inputs.npy", "--float", "trained.pth.tar", "--json", "r.json", "--html", "r.html"
    )
    layers = json.loads(Path("r.json").read_text())["sensitivity"]["layers"]
    assert layers[0]["name"] in ("conv3", "conv4")  # these have 4-bit weights
    assert f"{layers[0]['isolated_sqnr']:.1f}" in printed.out
    assert "<svg" in Path("r.html").read_text()
    assert "quantized already" in cli("compare", *demo, "--float", "quantized.pth.tar", status=2).err


TIED = """
import ai8x
from torch import nn

def net(**_):
    model = nn.Sequential(*(ai8x.FusedConv2dBNReLU(3, 3, 3, padding=1, bias=True) for _ in range(2)))
    {tie}
    return model
"""


@pytest.mark.filterwarnings("ignore:.* had no quantization-aware training")
@pytest.mark.parametrize("tie", ["model[1].op.weight = model[0].op.weight", "model[1].op = model[0].op"])
def test_tied_weights_get_their_own_integers(tie, tmp_path):
    for name, line in (("tied", tie), ("apart", ""), ("alias", "model[1] = model[0]")):
        (tmp_path / f"{name}.py").write_text(TIED.format(tie=line))
    use(85, False)
    exec(TIED.format(tie=tie).replace("import ai8x", ""), scope := {"ai8x": ai8x})
    model, path, x = scope["net"](), tmp_path / "q.pt", noise(4, 3, 8, 8)
    model[1].bn.running_var.fill_(0.1)
    torch.save(bittrue.quantize(model).checkpoint, path)
    assert_same(*(forward(bittrue.load(tmp_path / name, path, x), x) for name in ("tied.py", "apart.py")))
    with pytest.raises(bittrue.BittrueError, match=r"0\.op\.weight.* another name"):
        bittrue.load(tmp_path / "alias.py", path, x)
