"""`quantize` with calibration data, and with a budget of weight bytes."""

import copy
import json
import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from sklearn.datasets import load_digits
from torch import nn

import bittrue
from bittrue import ai8x
from bittrue.importer.checkpoint.calibrating import Data

from helpers.common import ROOT, Net, noise, use
from helpers.generator import generate, needs_generator

CALIBRATED = ["--model", "model.py", "--calibration", "cal.npy"]
DIGITS_BYTES = 17_552


def digits():
    use(simulate=False)
    source = (ROOT / "api" / "demo_data" / "model.py").read_text()
    exec(source.replace("import ai8x", ""), scope := {"ai8x": ai8x})
    return scope["digits"]()


def read(path):
    return json.loads(Path(path).read_text())


def same(one, other):
    return list(one) == list(other) and all(torch.equal(one[key], other[key]) for key in one)


@pytest.fixture(scope="module")
def float_digits():
    """The trained state, and the images that it was trained on: those that the demo does not hold out."""
    data = load_digits()
    rows = np.random.default_rng(0).permutation(len(data.target))[450:]
    images = np.minimum(data.images[rows, None] * 16 - 128, 127).astype(np.int8)
    torch.manual_seed(0)
    model, train = digits(), runpy.run_path(str(ROOT / "examples" / "train_digits.py"))["train"]
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    train(model, optimizer, torch.tensor(images) / 128, torch.tensor(data.target[rows]), 5)
    return model.state_dict(), images


@pytest.fixture
def model(demo, float_digits):
    """The float model, with float.pth.tar and cal.npy beside the demo's files."""
    torch.save({"arch": "digits", "epoch": 4, "state_dict": float_digits[0]}, "float.pth.tar")
    np.save("cal.npy", float_digits[1][:200])
    (model := digits()).load_state_dict(float_digits[0])
    return model.eval()


def chip_top1(cli, checkpoint):
    cli(
        "evaluate", "model.py", "-c", checkpoint, "--inputs", "inputs.npy", "--labels", "labels.npy", "--json", "e.json"
    )
    return read("e.json")["top1"]


def chip_bytes(cli, checkpoint):
    cli("inspect", "model.py", "-c", checkpoint, "--sample", "sample.npy", "--json", "i.json")
    return sum(layer["weight_bytes"] for layer in read("i.json")["layers"])


@pytest.mark.slow
def test_the_digits_keep_their_accuracy(cli, model):
    in_float = (model(torch.tensor(np.load("inputs.npy")) / 128).argmax(1).numpy() == np.load("labels.npy")).mean()
    said = cli("quantize", "float.pth.tar", "--model", "model.py", "--sample", "sample.npy", "-o", "q.pth.tar").err
    assert chip_top1(cli, "q.pth.tar") < 0.7 < 0.95 < in_float
    remedy = re.search(r"Add (--model .*\.npy)", said)[1].replace("MODEL", "model").replace("X.npy", "cal.npy")
    assert cli("quantize", "float.pth.tar", *shlex.split(remedy), "-o", "q.pth.tar").err == ""
    assert chip_top1(cli, "q.pth.tar") >= in_float - 0.01
    assert chip_bytes(cli, "q.pth.tar") == DIGITS_BYTES
    assert not list(Path().glob("*.yaml"))

    budget = DIGITS_BYTES * 6 // 10
    cli("quantize", "float.pth.tar", *CALIBRATED, "--max-weight-bytes", budget, "-o", "q.pth.tar", "--json", "q.json")
    assert chip_top1(cli, "q.pth.tar") >= in_float - 0.02
    assert chip_bytes(cli, "q.pth.tar") <= budget
    policy = yaml.safe_load(Path(read("q.json")["policy_path"]).read_text())
    assert policy == read("q.json")["policy"]
    assert policy["start_epoch"] == 5

    # The policy takes the float model to the same network, from which it can be trained on.
    bittrue.prepare_qat(model, (torch.tensor(np.load("cal.npy")) / 128).split(64), "q.policy.yaml")
    assert same(bittrue.quantize(model).checkpoint["state_dict"], torch.load("q.pth.tar")["state_dict"])


def test_a_budget_that_silences_a_layer_is_named(cli, model):
    said = cli("quantize", "float.pth.tar", *CALIBRATED, "--max-weight-bytes", DIGITS_BYTES // 8 + 4, "-o", "q.pth.tar")
    assert "Weights of 1 bit are -1 or 0" in said.err
    assert chip_top1(cli, "q.pth.tar") < 0.5


def test_every_form_of_the_data_gives_the_same_and_the_model_stays_as_it_was(cli, model):
    x, before = np.load("cal.npy"), copy.deepcopy(model.train().state_dict())
    wanted = bittrue.quantize(model, calibration=x).checkpoint["state_dict"]
    assert same(model.state_dict(), before)
    assert model.training
    pairs = ((part / 128, torch.zeros(len(part))) for part in torch.tensor(x).split(64))
    assert same(bittrue.quantize("float.pth.tar", model=digits(), calibration=pairs).checkpoint["state_dict"], wanted)
    image = (x.astype(int) + 128).astype(np.uint8).transpose(0, 2, 3, 1)
    for array, options in (x / 128, ""), (x.astype(float), ""), (image, "--input-range uint8 --layout hwc"):
        np.save("cal.npy", array)
        assert cli("quantize", "float.pth.tar", *CALIBRATED, *options.split(), "-o", "q.pth.tar").err == ""
        assert same(torch.load("q.pth.tar")["state_dict"], wanted)
    np.save("cal.npy", image.transpose(0, 3, 1, 2) / 255)
    assert "--input-range normalize" in cli("quantize", "float.pth.tar", *CALIBRATED, "-o", "q.pth.tar", status=2).err


def test_the_keys_keep_their_order_and_missing_flags_are_added(model):
    flags = ("activation_threshold", "final_scale", "clamp_activation")
    layers_reversed = sorted(model.state_dict().items(), key=lambda item: item[0].split(".")[0], reverse=True)
    old = {f"module.{key}": x for key, x in layers_reversed if not key.endswith(flags)}
    found = bittrue.quantize({"state_dict": old, "note": 1}, model=model, calibration=np.load("cal.npy"))
    wanted = bittrue.quantize(model, calibration=np.load("cal.npy")).checkpoint["state_dict"]
    assert [x.name for x in found.layers] == ["fc", "conv4", "conv3", "conv2", "conv1"]
    assert same(dict(sorted(found.checkpoint["state_dict"].items())), dict(sorted(wanted.items())))
    assert found.checkpoint["note"] == 1


def test_check_needs_the_data_and_remembers_the_budget(cli, model):
    options = [*CALIBRATED, "--max-weight-bytes", 9000]
    np.save("cal.npy", np.load("cal.npy")[:16])
    cli("quantize", "float.pth.tar", *options, "-o", "q.pth.tar", "--policy", "mine.yaml")
    assert [x.name for x in Path().glob("*.yaml")] == ["mine.yaml"]
    check = ["quantize", "float.pth.tar", "--check", "q.pth.tar"]
    cli(*check, *options)
    cli(*check, *CALIBRATED)
    assert "weight_bits is 4, not 8" in cli(*check, *CALIBRATED, "--max-weight-bytes", DIGITS_BYTES, status=1).out
    assert "--calibration X.npy" in cli(*check, "--bn-eps", 1e-5, status=2).err


def test_a_checkpoint_that_had_qat_changes_only_to_fit(cli, model):
    own = chip_bytes(cli, "quantized.pth.tar")
    np.save("cal.npy", np.load("cal.npy")[:64])
    assert "is not used" in cli("quantize", "trained.pth.tar", *CALIBRATED, "--check", "quantized.pth.tar").err
    cli("quantize", "trained.pth.tar", *CALIBRATED, "--max-weight-bytes", 10**9, "--check", "quantized.pth.tar")
    cli("quantize", "trained.pth.tar", *CALIBRATED, "--max-weight-bytes", own - 1, "-o", "q.pth.tar")
    assert chip_bytes(cli, "q.pth.tar") < own
    assert chip_top1(cli, "q.pth.tar") >= chip_top1(cli, "quantized.pth.tar") - 0.02


@pytest.mark.parametrize("quiet", ["a", "b"])
def test_the_bits_go_to_the_layer_that_the_data_needs(quiet):
    """The two have the same weights, so only a measurement tells them apart. A layer that is never called is free."""
    use(simulate=False)
    layers = {name: copy.deepcopy(one) for one in [ai8x.Linear(16, 16)] for name in ("a", "b", "unused")}
    net = Net(lambda self, a, b: self.add(self.a(a), self.b(b)).argmax(1), add=ai8x.Add(), **layers)
    data = tuple(noise(64, 16, seed=ord(name)) / (2048 if name == quiet else 128) for name in "ab")
    chosen = bittrue.quantize(net, calibration=[data], max_weight_bytes=256 + 128).policy["overrides"]
    assert {name: x["weight_bits"] for name, x in chosen.items()} == {"a": 8, "b": 8, quiet: 4}


@pytest.mark.parametrize("wide", [False, True])
def test_an_outlier_that_the_data_never_meets_is_clipped(wide):
    use(simulate=False)
    net, x = nn.Sequential(ai8x.Linear(16, 16, wide=wide)), noise(64, 16) / 128
    net[0].op.weight.data[0, 0], x[:, 0] = 3, 0
    result = bittrue.quantize(net, calibration=x, max_weight_bytes=128)
    assert result.policy["overrides"]["0"]["shift_quantile"] < 1
    assert result.checkpoint["state_dict"]["0.op.weight"].unique().numel() == 16


def test_the_inputs_to_measure_on_are_few_and_come_from_all_of_the_data():
    kept = torch.cat([x for (x,) in Data(torch.linspace(0, 1, 4000)[:, None], nn.Identity()).selection()])
    assert len(kept) == 256
    assert kept.histc(4, 0, 1).min() > 40


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--calibration cal.npy", "Add --model"),
        ("--model model.py --max-weight-bytes 9000", "Add --model MODEL.py --calibration"),
        ("* --policy p.yaml", "the file that --max-weight-bytes writes"),
        ("* --clip-method SCALE", "Leave it out"),
        ("* --max-weight-bytes 9000 --weight-bits 4", "one of the two"),
        ("* --max-weight-bytes 0", "above 0"),
        ("* --max-weight-bytes 2193", "take 2194 bytes"),
        ("* --max-weight-bytes 9000", "q.policy.yaml: is not a policy that bittrue wrote"),
        ("* --max-weight-bytes 9000 --policy labels.npy", "is not a policy that bittrue wrote"),
        ("* --max-weight-bytes 9000 --policy .", "is a folder"),
        ("* --max-weight-bytes 9000 --policy q.pth.tar", "named twice"),
        ("* --max-weight-bytes 9000 --policy cal.npy", "named twice"),
        ("* --max-weight-bytes 9000 --policy r.yaml --json r.yaml", "named twice"),
        ("* --max-weight-bytes 9000 --policy cal.npy/p.yaml", "cannot be written"),
        ("--model model.py --calibration labels.npy", "shape"),
    ],
)
def test_bad_options_change_no_file(options, message, cli, model):
    np.save("cal.npy", np.load("cal.npy")[:4])
    if "q.policy.yaml" in message:
        Path("q.policy.yaml").write_text("weight_bits: 4\n")
    before = {x: x.read_bytes() for x in Path().iterdir() if x.is_file()}
    words = options.replace("*", " ".join(CALIBRATED)).split()
    assert message in cli("quantize", "float.pth.tar", "-o", "q.pth.tar", *words, status=2).err
    assert {x: x.read_bytes() for x in Path().iterdir() if x.is_file()} == before


@pytest.mark.parametrize("trained", ["float.pth.tar", "trained.pth.tar"])
def test_bad_arguments_in_python(trained, model):
    x = np.load("cal.npy")[:4]
    for changed, message in [
        ({"calibration": []}, "is empty"),
        ({"calibration": "cal.npy"}, "Give an array"),
        ({"calibration": x * np.nan}, "NaN"),
        ({"calibration": x * 1.0}, "Divide the chip's values by 128"),
        ({"calibration": x[..., :4]}, "fails on a batch of shape"),
        ({"model": bittrue.load("model.py", "quantized.pth.tar", x)}, "simulate=False"),
        ({"model": nn.Sequential(ai8x.Linear(4, 4))}, "does not fit the model"),
    ]:
        with pytest.raises(bittrue.BittrueError, match=message):
            bittrue.quantize(trained, **{"model": model, "calibration": x, "max_weight_bytes": 9000, **changed})


def test_a_policy_is_written_beside_the_output_and_replaced(model):
    for budget in (9000, DIGITS_BYTES):
        result = bittrue.quantize(model, "out/v1.2.pt", calibration=np.load("cal.npy")[:4], max_weight_bytes=budget)
        assert yaml.safe_load(Path("out/v1.2.policy.yaml").read_text()) == result.policy


@needs_generator
@pytest.mark.parametrize("budget", [DIGITS_BYTES, 9000, 3000])
def test_the_generator_takes_it(budget, cli, model):
    cli("quantize", "float.pth.tar", *CALIBRATED, "--max-weight-bytes", budget, "--arch", "model", "-o", "q.pth.tar")
    cli("describe", "model.py", "-c", "q.pth.tar", "--sample", "sample.npy", "-o", "out", "--json", "d.json")
    Path("q.pth.tar").replace("out/quantized.pth.tar")
    assert generate([(Path("out").resolve(), ["--device", "MAX78000", *read("d.json")["options"]])])[0]
    files = ["out/network.yaml", "-c", "out/quantized.pth.tar", "--sample", "out/sample.npy"]
    cli("compare", *files, "--against", "out/firmware")
