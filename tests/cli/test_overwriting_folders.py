"""In a folder, only what bittrue wrote and nobody has changed is replaced."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import bittrue

from helpers.common import DATA, assert_same, needs_links
from helpers.conversion import conv, onnx_file, seq

pytestmark = pytest.mark.filterwarnings("ignore:output 0 is only within")  # with few bits

RELEASE = DATA / "release-d5b9320" / "converted"
CONVERT = ["convert", "float.onnx", "--calibration", "x.npy", "-o", "out"]
FOR_TFLITE = [*CONVERT, "--device", "tflite-micro"]
WITH_BUDGET = [*CONVERT, "--max-weight-bytes", "60"]
CHIP_FILES = {"model.py", "network.yaml", "quantized.pth.tar", "qat.pth.tar", "sample.npy"}


@pytest.fixture
def x(demo):
    """Inputs for a small float model. They are saved as x.npy, and the model as float.onnx."""
    inputs = torch.randn(16, 1, 6, 6)
    onnx_file(seq(conv(1, 4, 3), nn.ReLU(), conv(4, 2, 3)).eval(), inputs, "float.onnx")
    np.save("x.npy", inputs.numpy())
    return inputs


def contents(folder="out"):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()
    }


def visible(folder="out"):
    return {path.name for path in Path(folder).glob("[!.]*")}


def assert_refused(cli, command, naming, folder="out"):
    before = contents(folder)
    printed = cli(*command, status=2)
    assert naming in printed.err
    assert "--force" in printed.err
    assert not printed.out  # no work was done
    assert contents(folder) == before


def test_the_demo_replaces_only_its_own_files(cli, demo):
    Path("model.py").write_text("# mine\n")
    assert_refused(cli, ["demo", "-o", "."], "model.py", ".")
    for _ in range(2):
        cli("demo", "-o", "out", "--json", "out/report.json")
    for name in ("model.py", "trained.pth.tar", "inputs.npy", "full.onnx", "generator/network.yaml"):
        written = Path("out", name).read_bytes()
        Path("out", name).write_bytes(written + b"\n")
        assert_refused(cli, ["demo", "-o", "out"], Path(name).name)
        Path("out", name).write_bytes(written)
    assert "named twice" in cli("demo", "-o", "out", "--json", "out/model.py", "--force", status=2).err


def test_any_changed_file_of_a_conversion_is_kept_whatever_comes_next(cli, x):
    cli(*WITH_BUDGET)
    assert visible() == {*CHIP_FILES, "policy.yaml"}
    for path in Path("out").glob("[!.]*"):
        written = path.read_bytes()
        path.write_bytes(written + b"\n")
        for command in (WITH_BUDGET, CONVERT, FOR_TFLITE):
            assert_refused(cli, command, path.name)
        path.write_bytes(written)
    cli(*FOR_TFLITE)
    Path("out/model.tflite").write_bytes(Path("out/model.tflite").read_bytes() + b"\0")
    for command in (CONVERT, FOR_TFLITE):
        assert_refused(cli, command, "model.tflite")
    cli(*CONVERT, "--force")
    assert visible() == CHIP_FILES


def test_a_conversion_leaves_none_of_an_earlier_ones_files_and_all_of_the_users(cli, x):
    cli(*WITH_BUDGET)
    Path("out/notes.txt").write_text("mine")
    for path in (Path("out", name) for name in ("model.py", "network.yaml", "policy.yaml")):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    cli(*CONVERT)
    assert visible() == {*CHIP_FILES, "notes.txt"}
    for _ in range(2):
        cli(*FOR_TFLITE)
        assert visible() == {"model.tflite", "notes.txt"}
    Path("out/model.py").write_text("# the float model\n")
    cli(*FOR_TFLITE, "--force")
    assert visible() == {"model.tflite", "notes.txt", "model.py"}
    assert_refused(cli, CONVERT, "model.py")


def test_the_sample_of_a_second_input_does_not_stay(x):
    class Difference(nn.Linear):
        def forward(self, a, b):
            return super().forward(a - b)

    pair = (torch.randn(8, 4), torch.randn(8, 4))
    bittrue.convert(Difference(4, 2), [pair]).save("out", pair)
    assert "sample1.npy" in visible()
    bittrue.convert("float.onnx", [x]).save("out", x)
    assert visible() == CHIP_FILES


def test_a_policy_that_is_the_input_stays_even_under_force(cli, x):
    cli(*WITH_BUDGET)
    policy = Path("out/policy.yaml")
    policy.write_text("weight_bits: 4\n")
    cli(*CONVERT, "--policy", policy)
    cli(*CONVERT, "--policy", policy, "--force")
    bittrue.convert("float.onnx", [x], policy=policy).save("out", x, force=True)
    assert policy.read_text() == "weight_bits: 4\n"
    assert_refused(cli, CONVERT, "policy.yaml")


def fine_tuned(result, x):
    optimizer = torch.optim.Adam(result.model.parameters(), 1e-2)
    result.predict(x)[0].square().mean().backward()
    optimizer.step()
    return result


def test_a_fine_tuned_result_counts_as_changed(cli, x):
    result = bittrue.convert("float.onnx", [x])
    result.save("out", x)
    cli(*CONVERT)
    fine_tuned(result, x).save("out", x)
    result.save("out", x)  # the same again, so nothing is lost
    for command in (CONVERT, FOR_TFLITE):
        assert_refused(cli, command, "(fine-tuned)")
    saved = contents()
    cli("quantize", "trained.pth.tar", "-o", "out/quantized.pth.tar", status=2)
    for device in ("MAX78000", "tflite-micro"):
        with pytest.raises(bittrue.BittrueError, match="force=True"):
            bittrue.convert("float.onnx", [x], device).save("out", x)
    assert contents() == saved
    fine_tuned(result, x).save("out", x, force=True)
    assert contents()["qat.pth.tar"] != saved["qat.pth.tar"]


def test_training_goes_on_from_the_saved_checkpoint(cli, x):
    # A passthrough layer cannot pool 68 channels, so the description adds a layer, which the checkpoints must have too.
    model = seq(conv(1, 68, 1), nn.ReLU(), nn.MaxPool2d(2), nn.MaxPool2d(2), conv(68, 4, 1))
    result = fine_tuned(bittrue.convert(model, [x], weight_bits=4), x)
    result.save("out", x)
    assert "an identity that network.yaml needs" in Path("out/model.py").read_text()
    bittrue.ai8x.set_device(85, simulate=False, round_avg=False)
    resumed = runpy.run_path("out/model.py")["converted"]()
    resumed.load_state_dict(torch.load("out/qat.pth.tar")["state_dict"])
    encoded = result.encode(x) / 128
    before = resumed(encoded)
    for copy in (result.model, resumed):
        copy.zero_grad()
        copy(encoded).square().sum().backward()
        torch.optim.SGD(copy.parameters(), 1e-3).step()
    assert_same([resumed(encoded).detach().numpy()], [result.model(encoded).detach().numpy()])
    assert not torch.equal(resumed(encoded), before)
    bittrue.describe(resumed, result.encode(x), "further")
    bittrue.quantize(resumed, "further.pth.tar")
    weights = ["-c", "further.pth.tar", "--sample", "out/sample.npy"]
    cli("diff", "out/model.py", *weights, "--description", "out/network.yaml")
    cli("quantize", "out/qat.pth.tar", "--check", "out/quantized.pth.tar")


@pytest.mark.parametrize("folder", ["max78000", "tflite-micro"])
def test_a_conversion_of_the_last_release_may_have_been_fine_tuned(cli, x, folder):
    shutil.copytree(RELEASE / folder, "out")
    for command in (CONVERT, FOR_TFLITE):
        assert_refused(cli, command, "no record")
    is_for_a_chip = folder == "max78000"
    cli(*(FOR_TFLITE if is_for_a_chip else CONVERT), "--force")
    assert visible() == ({"model.tflite"} if is_for_a_chip else CHIP_FILES)


def test_a_description_of_the_last_release_proves_that_it_is_unchanged(cli, demo):
    for name in ("out", "edited"):
        shutil.copytree(RELEASE / "described", name)
    Path("out/network.yaml").write_bytes(Path("out/network.yaml").read_bytes().replace(b"\n", b"\r\n"))
    cli("describe", *demo, "-o", "out")
    np.save("edited/sample.npy", np.load("edited/sample.npy") // 2)
    assert_refused(cli, ["describe", *demo, "-o", "edited"], "sample.npy", "edited")


@needs_links
def test_a_link_in_the_folder_is_the_users(cli, x):
    cli(*CONVERT)
    Path("out/sample.npy").rename("moved.npy")
    Path("out/sample.npy").symlink_to("../moved.npy")
    assert_refused(cli, CONVERT, "sample.npy")
    np.save("moved.npy", np.ones(3))
    cli(*CONVERT, "--force")
    assert np.load("moved.npy").tolist() == [1, 1, 1]


def test_a_record_cannot_remove_other_files(cli, x):
    cli(*CONVERT)
    Path("out/notes.txt").write_text("mine")
    record = json.loads(Path("out/.bittrue-convert.json").read_text())
    record["files"] |= {"notes.txt": "0", "../labels.npy": "0"}
    Path("out/.bittrue-convert.json").write_text(json.dumps(record))
    cli(*CONVERT, "--force")
    assert Path("out/notes.txt").exists()
    assert Path("labels.npy").exists()
    Path("out/.bittrue-convert.json").write_text("[")
    assert_refused(cli, CONVERT, "no record")


@pytest.mark.parametrize("moves", range(1, 9))
def test_an_interrupted_write_is_finished_by_the_next(x, monkeypatch, moves):
    first = bittrue.convert("float.onnx", [x], max_weight_bytes=60)
    second = bittrue.convert("float.onnx", [x * 2])
    first.save("out", x)
    replace, remaining = Path.replace, iter(range(moves))

    def replace_until_killed(source, target):
        if next(remaining, None) is None:
            raise SystemExit
        return replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_until_killed)
        try:
            second.save("out", x)
        except SystemExit:
            assert Path("out/.bittrue-committed").is_dir()
    bittrue.convert("float.onnx", [x], "tflite-micro").save("out")
    assert visible() == {"model.tflite"}


def test_a_reduced_layer_replaces_only_an_unchanged_one(cli, demo):
    cli("export", *demo, "--mode", "simplified", "-o", "rough.onnx")
    command = ["compare", *demo, "--against", "rough.onnx", "--reduce", "out"]
    Path("out/test_data_set_3").mkdir(parents=True)
    Path("out/test_data_set_3/input_0.pb").write_text("mine")
    assert_refused(cli, command, "test_data_set_3/input_0.pb")
    shutil.rmtree("out")
    for _ in range(2):
        cli(*command, status=1)
    Path("out/data.json").write_text('{"atol": 1}')
    Path("out/test_data_set_0/notes.txt").write_text("mine")
    assert_refused(cli, command, "data.json")
    cli(*command, "--force", status=1)
    assert json.loads(Path("out/data.json").read_text()) == {"atol": 0, "rtol": 0}
    assert Path("out/test_data_set_0/notes.txt").exists()
