"""What bittrue wrote means the same in a clone that Git has given CRLF line endings, and the other way round."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from bittrue.files import onnx_cases
from bittrue.simulator.golden import sources, store

from helpers.common import DATA, ROOT
from helpers.int8_files import Maker

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="needs Git")

RELEASE = DATA / "release-d5b9320" / "converted"
FIRMWARE = ["firmware", "chip", "--golden", "golden/chip", "-o", "board"]


def git(*arguments, autocrlf):
    settings = [f"core.autocrlf={autocrlf}", "user.name=Test", "user.email=test@example.invalid"]
    options = [word for setting in settings for word in ("-c", setting)]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    environment |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    subprocess.run(["git", *options, *arguments], check=True, capture_output=True, env=environment)


@pytest.fixture
def enter_clone(tmp_path, monkeypatch):
    """Gives a function that commits the working directory, as Git for Windows does, and enters a clone of it."""

    def enter(autocrlf="true"):
        for command in (["init"], ["add", "."], ["commit", "-m", "All"]):
            git(*command, autocrlf="true")
        git("clone", ".", str(tmp_path / "clone"), autocrlf=autocrlf)
        monkeypatch.chdir(tmp_path / "clone")

    return enter


@pytest.fixture
def empty_folder(tmp_path, monkeypatch):
    (tmp_path / "origin").mkdir()
    monkeypatch.chdir(tmp_path / "origin")


def has_crlf(path):
    return b"\r\n" in Path(path).read_bytes()


def changes_in_check(cli, folder):
    cli("golden", "check", folder, "--json", "../check.json")
    (result,) = json.loads(Path("../check.json").read_bytes())["sets"]
    return result["changes"]


def test_a_description_its_set_and_its_firmware(cli, demo, enter_clone):
    describe = ["describe", *demo, "-o", "chip"]
    cli(*describe)
    cli("golden", "record", "chip", "--vectors", "1", "-o", "golden/chip", "--c-header", "vectors.h")
    cli(*FIRMWARE)
    enter_clone()
    assert all(map(has_crlf, ["chip/network.yaml", "chip/.bittrue-describe.json", "board/net.c", "vectors.h"]))

    assert changes_in_check(cli, "golden") == []
    for command in (FIRMWARE, ["golden", "update", "golden"], describe):
        assert cli(*command).err == ""
    git("diff", "--exit-code", autocrlf="true")


@pytest.mark.filterwarnings("ignore:output 0 is only within")
def test_a_converted_folder_keeps_its_encoding(cli, empty_folder, enter_clone):
    convert = ["convert", RELEASE / "float.onnx", "--calibration", RELEASE / "x.npy", "-o", "chip"]
    run = ["run", "chip", "--inputs", RELEASE / "x.npy", "--input-range", "real", "-o"]
    cli(*convert)
    cli(*run, "before.npz")
    cli("golden", "record", "chip", "--vectors", "1", "-o", "golden")
    enter_clone()
    assert has_crlf("chip/model.py")

    cli(*run, "after.npz")
    assert Path("after.npz").read_bytes() == Path("before.npz").read_bytes()
    assert changes_in_check(cli, "golden") == []
    cli(*convert)


def test_what_a_release_wrote(cli, empty_folder, enter_clone):
    shutil.copytree(RELEASE, ".", dirs_exist_ok=True)
    enter_clone()
    assert has_crlf("max78000/model.py")
    assert [change for change in changes_in_check(cli, "max78000-set") if change["kind"] != "library"] == []
    cli("describe", "max78000", "-o", "described")


@pytest.mark.parametrize("is_of_a_release", [False, True])
def test_a_set_that_was_recorded_from_crlf_sources(is_of_a_release, cli, demo, enter_clone, monkeypatch):
    Path("model.py").write_bytes(Path("model.py").read_bytes().replace(b"\n", b"\r\n"))
    with monkeypatch.context() as patch:
        if is_of_a_release:
            patch.setattr(sources, "_checksum", lambda file: store.sha256(file.read_bytes()))
        cli("golden", "record", *demo, "--vectors", "1", "-o", "golden")
    enter_clone(autocrlf="false")
    assert not has_crlf("model.py")
    assert changes_in_check(cli, "golden") == []

    Path("model.py").write_bytes(Path("model.py").read_bytes() + b"# edited\n")
    assert [change["kind"] for change in changes_in_check(cli, "golden")] == ["file"]


@pytest.mark.parametrize("is_of_a_release", [False, True])
def test_vectors_that_look_like_text(is_of_a_release, cli, empty_folder, enter_clone, monkeypatch):
    """An axis of 10 is stored as a line feed, and these values are letters."""
    maker = Maker(0)
    x = maker.input((1, 10, 200))
    Path("net.tflite").write_bytes(maker.content(maker.add("RELU", [x], maker.like(x))))
    letters = np.full((1, 10, 200), ord("a"), np.int8)
    np.save("x.npy", letters)
    with monkeypatch.context() as patch:
        if is_of_a_release:
            patch.setattr(onnx_cases, "_serialized", onnx.TensorProto.SerializeToString)
        cli("golden", "record", "net.tflite", "--inputs", "x.npy", "--vectors", "1", "-o", "golden")
    enter_clone()
    vector = Path("golden/test_data_set_0/input_0.pb")
    assert has_crlf(vector) == is_of_a_release
    if not is_of_a_release:  # other test runners can read it too
        assert np.array_equal(numpy_helper.to_array(onnx.load_tensor(vector)), letters)
    cli("golden", "check", "golden")

    vector.write_bytes(vector.read_bytes().replace(b"aa", b"ab", 1))
    assert "its checksum is wrong" in cli("golden", "check", "golden", status=2).err


@pytest.mark.skipif(not (ROOT / ".gitattributes").exists(), reason="this is no clone")
def test_this_repository_keeps_its_bytes(empty_folder, enter_clone):
    names = [".gitattributes", "tools/windows-python", "golden/demo/golden.json", "tests/data/layers.json"]
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(ROOT / name, name)
    enter_clone()
    assert not any(map(has_crlf, names))
