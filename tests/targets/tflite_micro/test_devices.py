"""Each build of tflite-micro against what it answered, and against the installed package."""

import numpy as np
import pytest

import bittrue
from bittrue.simulator.engines.litert import micro_package
from bittrue.targets.tflite_micro.target import BUILDS

from helpers.common import DATA, SHARED
from helpers.everywhere import results_everywhere
from helpers.int8_files import Maker, inputs_for, near_ties, on_micro

ANSWERS = np.load(DATA / "int8-runtimes.npz")
CASES = sorted({key.partition("/")[0] for key in ANSWERS})
MULTIPLIERS = DATA / "release-d5b9320" / "multipliers" / "net.tflite"


def model_file(case, folder):
    if f"{case}/model" in ANSWERS:
        (folder / "net.tflite").write_bytes(ANSWERS[f"{case}/model"].tobytes())
        return folder / "net.tflite"
    if not (SHARED / "int8").is_dir():
        pytest.skip("the shared material is absent")
    return SHARED / "int8" / f"{case}.tflite"


def answer_inputs(case, model):
    return tuple(ANSWERS[f"{case}/input{index}"].reshape(-1, *shape) for index, shape in enumerate(model.input_shapes))


@pytest.mark.sampled(every=5)
@pytest.mark.parametrize(
    ("case", "device"), [(case, device) for case in CASES for device in BUILDS if f"{case}/{device}" in ANSWERS]
)
def test_each_device_gives_its_own_answers(case, device, tmp_path):
    model = bittrue.load(model_file(case, tmp_path), device=device)
    expected = ANSWERS[f"{case}/{device}"]
    for name, found in results_everywhere(model, answer_inputs(case, model), tmp_path).items():
        assert np.array_equal(found.reshape(expected.shape), expected), name


def test_every_device_has_answers_and_the_default_is_tflite_micro():
    assert {key.partition("/")[2] for key in ANSWERS} >= set(BUILDS)
    assert bittrue.load(MULTIPLIERS).target.name == "tflite-micro"


@pytest.mark.parametrize("device", ["arduino", "edge-impulse"])
def test_an_older_copy_refuses_what_it_gets_wrong_unpredictably(device, cli, tmp_path):
    path = model_file("mean-1337", tmp_path)
    assert "two axes" in cli("inspect", path, "--device", device, status=2).err
    cli("inspect", path)


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("device", BUILDS)
def test_a_golden_set_and_an_export_keep_their_device(device, cli, tmp_path):
    path = model_file("fc_channel-2211", tmp_path)
    cli("golden", "record", path, "--device", device, "--vectors", 4, "-o", tmp_path / "set")
    cli("golden", "check", tmp_path / "set")
    cli("compare", path, "--device", device)
    for name in ("again.onnx", "again.tflite"):
        cli("export", path, "--device", device, "-o", tmp_path / name)
        model = bittrue.load(tmp_path / name)
        (found,) = bittrue.Simulator(model).run(answer_inputs("fc_channel-2211", model))
        assert np.array_equal(found.ravel(), ANSWERS[f"fc_channel-2211/{device}"].ravel())
        assert model.target.name == device


@pytest.mark.parametrize("input_scale", [1e-7, 3e-7, 1e-5, 0.018, 0.5, 40.0, 3000.0])
@pytest.mark.parametrize("output_scale", [0.01, 1.0, 5.0, 128.0, 1e4])
def test_hard_swish_at_extreme_scales(input_scale, output_scale, tmp_path):
    maker = Maker(0)
    x = maker.input([1, 256], scale=input_scale, zero=3)
    content = maker.content(maker.add("HARD_SWISH", [x], maker.tensor([1, 256], scale=output_scale, zero=-5)))
    (tmp_path / "net.tflite").write_bytes(content)
    if input_scale / 128 >= output_scale:
        with pytest.raises(bittrue.BittrueError, match="output's scale is too small"):
            bittrue.load(tmp_path / "net.tflite")
        return
    inputs = inputs_for(content, 1)
    (found,) = bittrue.Simulator(bittrue.load(tmp_path / "net.tflite")).run(inputs)
    assert np.array_equal(found, on_micro(content, inputs)[0])


def test_relu_clamps_what_a_huge_multiplier_wraps(tmp_path):
    maker = Maker(0)
    x = maker.input([1, 256], scale=266.0, zero=-128)
    content = maker.content(maker.add("RELU", [x], maker.tensor([1, 256], scale=2.39e-7, zero=-60)))
    (tmp_path / "net.tflite").write_bytes(content)
    inputs = inputs_for(content, 1)
    (found,) = bittrue.Simulator(bittrue.load(tmp_path / "net.tflite")).run(inputs)
    assert np.array_equal(found, on_micro(content, inputs)[0])


def test_a_chip_is_no_device_for_a_tflite_file(cli):
    assert "'tflite-micro-2026-10'" in cli("inspect", MULTIPLIERS, "--device", "MAX78000", status=2).err


def test_compare_uses_the_package_only_for_its_own_arithmetic(cli, monkeypatch, tmp_path):
    pytest.importorskip("tflite_micro")
    assert "on tflite-micro: all" in cli("compare", MULTIPLIERS).out
    printed = cli("compare", MULTIPLIERS, "--device", "tflite-micro-2026-10").out
    assert "on tflite-micro: all" not in printed
    assert "computes as the device tflite-micro," in printed
    assert "pip install tflite-micro==0.dev20261013214400" in printed

    # A convolution has the same multipliers on both, so either package can judge it.
    (tmp_path / "conv.tflite").write_bytes(near_ties("CONV_2D", 0))
    assert "on tflite-micro: all" in cli("compare", tmp_path / "conv.tflite", "--device", "tflite-micro-2026-10").out

    monkeypatch.setattr(micro_package, "installed_version", lambda: "0.dev20261013214400")
    assert "computes as the device tflite-micro-2026-10" in cli("compare", MULTIPLIERS).out
    monkeypatch.setattr(micro_package, "installed_version", lambda: "1.0")
    assert "is not known" in cli("compare", MULTIPLIERS).out


def test_a_stored_memory_plan_is_no_mismatch(cli, case):
    pytest.importorskip("tflite_micro")
    case("offline-memory-plan")
    assert "on tflite-micro: all" in cli("compare", "net.tflite").out
    cli("run", "net.tflite", "--inputs", "x.npy", "-o", "y.npz")
    assert np.array_equal(np.load("y.npz")["output0"], np.load("expected.npy"))


@pytest.mark.parametrize("device", ["tflite-micro", "tflite-micro-2026-10"])
def test_sets_and_exports_keep_their_device(device, cli, tmp_path):
    cli("golden", "record", MULTIPLIERS, "--device", device, "--vectors", 2, "-o", tmp_path / "set")
    cli("golden", "check", tmp_path / "set")
    cli("export", MULTIPLIERS, "--device", device, "-o", tmp_path / "net.onnx")
    assert bittrue.load(tmp_path / "net.onnx").target.name == device
    other = "tflite-micro" if device.endswith("10") else "tflite-micro-2026-10"
    report = bittrue.golden.check(tmp_path / "set", model=bittrue.load(MULTIPLIERS, device=other))
    assert not report
    assert f"option device changed from {device} to {other}" in str(report)


def test_an_inputs_scale_is_checked_ahead_of_a_reshape(cli, tmp_path):
    def write(scale):
        maker = Maker(0)
        x = maker.input([1, 4, 2], scale=scale, zero=0)
        flat = maker.add("RESHAPE", [x], maker.tensor([1, 8], scale=0.5, zero=0))
        (tmp_path / "net.tflite").write_bytes(maker.content(flat))

    write(0.5)
    cli("golden", "record", tmp_path / "net.tflite", "-o", tmp_path / "set")
    write(0.25)
    assert "input0: scale changed from 0.5 to 0.25" in cli("golden", "check", tmp_path / "set", status=1).out
