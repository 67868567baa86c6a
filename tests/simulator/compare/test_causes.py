"""A mismatch with a board is traced to the build whose stored answers the board gives."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import bittrue
from bittrue.simulator.engines.litert import micro_package
from bittrue.simulator.golden import store
from bittrue.targets.tflite_micro.target import BUILDS

from helpers.common import DATA
from helpers.int8_files import Maker, near_ties

ANSWERS = np.load(DATA / "int8-runtimes.npz")


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_model(case):
    Path("net.tflite").write_bytes(ANSWERS[f"{case}/model"].tobytes())
    return bittrue.load("net.tflite")


def write_log(outputs):
    lines = [f"vector {n}: " + " ".join(map(str, row.ravel())) for n, row in enumerate(outputs)]
    Path("board.txt").write_text("\n".join(["Booting 1.2.3", *lines]))


def report():
    return json.loads(Path("r.json").read_text())


@pytest.mark.parametrize("case", ["fc_channel-2211", "fc_tensor-2169", "mean-1359", "mean-1337", "relu-1726"])
def test_both_commands_name_the_devices_that_answered_so(case, cli):
    model = write_model(case)
    inputs = ANSWERS[f"{case}/input0"].reshape(-1, *model.input_shapes[0])
    np.save("x.npy", inputs)
    cli("golden", "record", "net.tflite", "--inputs", "x.npy", "--vectors", len(inputs), "-o", "set")
    Path("net.tflite").rename("moved.tflite")  # the set needs no sources
    answers = {device: ANSWERS[f"{case}/{device}"] for device in BUILDS if f"{case}/{device}" in ANSWERS}
    commands = (
        ["compare", "moved.tflite", "--inputs", "x.npy", "--against", "board.txt"],
        ["golden", "check", "set", "--outputs", "board.txt"],
    )
    for given in answers.values():
        write_log(given.reshape(len(inputs), -1))
        same = [device for device, other in answers.items() if np.array_equal(other, given)]
        differs = "tflite-micro" not in same
        for command in commands:
            printed = cli(*command, "--json", "r.json", status=int(differs)).out
            assert report()["matches"] == (same if differs else [])
            assert ("exactly the results of" in printed) == differs
        assert report()["sets"][0]["matches"] == report()["matches"]


def test_one_wrong_value_is_explained_by_nothing(cli):
    model = write_model("fc_channel-2211")
    inputs = ANSWERS["fc_channel-2211/input0"].reshape(-1, *model.input_shapes[0])
    for device in ("tflite-micro", "arduino"):
        outputs = ANSWERS[f"fc_channel-2211/{device}"].reshape(len(inputs), -1).copy()
        outputs[0, 0] ^= 64
        write_log(outputs)
        result = bittrue.compare(model, inputs, "board.txt")
        assert result.differs and result.matches == []
        assert "Nothing known explains it" in str(result)
        assert ("nearest device is arduino" in str(result)) == (device == "arduino")


def test_a_defect_fits_only_the_outputs_that_its_layer_reaches():
    maker = Maker(0)
    x = maker.input([2, 3])
    defective = maker.add("TRANSPOSE", [x, maker.integers([0, 1])], maker.like(x))
    Path("net.tflite").write_bytes(maker.content(defective, maker.add("RESHAPE", [x], maker.like(x, [1, 6]))))
    model = bittrue.load("net.tflite")
    inputs = np.arange(6, dtype=np.int8).reshape(1, 2, 3)
    for wrong, fits in (([1], True), ([7], False), ([1, 7], False)):
        outputs = np.tile(np.arange(6), 2)
        outputs[wrong] = 99
        write_log([outputs])
        printed = str(bittrue.compare(model, inputs, "board.txt"))
        assert ("0_transpose on cmsis-nn" in printed) == fits
        assert ("Nothing known" in printed) != fits


def test_a_set_of_format_2_tries_the_devices_while_it_has_its_source():
    shutil.copytree(DATA / "release-d5b9320" / "multipliers", "old")
    (folder,) = (path.parent for path in Path("old").rglob("golden.json"))
    np.savez("board.npz", **outputs_on(bittrue.load("old/net.tflite"), folder))
    assert "tflite-micro" in bittrue.golden.check(folder, outputs="board.npz").matches
    Path("old/net.tflite").unlink()
    result = bittrue.golden.check(folder, outputs="board.npz")
    assert not result
    assert "were not tried" in str(result)


def outputs_on(model, folder):
    outputs = bittrue.Simulator(model).run(store.read(folder).inputs)
    return {f"output{index}": values for index, values in enumerate(outputs)}


def test_another_device_never_passes(cli):
    write_model("fc_tensor-2169")
    np.save("x.npy", np.zeros((1, *bittrue.load("net.tflite").input_shapes[0]), np.int8))
    cli("golden", "record", "net.tflite", "--inputs", "x.npy", "--vectors", 1, "-o", "set")
    other = ["--device", "tflite-micro-2026-10"]
    cli("golden", "check", "set", "--device", "tflite-micro")
    assert "option device changed" in cli("golden", "check", "set", *other, status=1).out
    write_log(store.read(Path("set")).expected.outputs[0])
    assert (
        "do not tell tflite-micro from tflite-micro-2026-10"
        in cli("golden", "check", "set", "--outputs", "board.txt").out
    )
    assert "was recorded for" in cli("golden", "check", "set", "--outputs", "board.txt", *other, status=2).err

    # The one vector shows no difference, yet the first export is not this model. The second is, for every input.
    for device, status in (("tflite-micro-2026-10", 1), ("arduino", 0)):
        cli("export", "net.tflite", "--device", device, "-o", "net.onnx")
        cli("golden", "check", "set", "--against", "net.onnx", status=status)
        cli("compare", "net.tflite", "--inputs", "x.npy", "--against", "net.onnx", status=status)


@pytest.mark.parametrize("device", list(BUILDS)[1:])
def test_update_keeps_a_sets_device_unless_another_is_named(device, cli):
    write_model("fc_channel-2211")
    cli("golden", "record", "net.tflite", "--vectors", 2, "-o", "set")
    assert "option device changed" in cli("golden", "update", "set", "--device", device).out
    assert "0 changed" in cli("golden", "update", "set").out
    cli("golden", "check", "set")
    assert store.read(Path("set")).manifest["options"]["device"] == device


@pytest.mark.parametrize("installed", [None, "0.dev20261012203412"])
def test_no_package_is_advised_that_does_not_exist(installed, cli, monkeypatch):
    monkeypatch.setattr(micro_package, "installed_version", lambda: installed)
    write_model("fc_channel-2211")
    for device in list(BUILDS)[2:]:
        printed = cli("compare", "net.tflite", "--device", device).out
        assert "no version of the package" in printed
        assert "pip install" not in printed


def test_a_package_is_advised_that_computes_this_file_as_the_device_does(cli, monkeypatch):
    monkeypatch.setattr(micro_package, "installed_version", lambda: None)
    Path("net.tflite").write_bytes(near_ties("CONV_2D", 0))
    assert "tflite-micro==0.dev20261012203412" in cli("compare", "net.tflite", "--device", "arduino").out
