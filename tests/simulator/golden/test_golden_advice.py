"""What `golden` refuses or warns of, and that its advice works. Also the sets of each format."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import bittrue
from bittrue import ai8x
from bittrue.cli.options import ModelOptions
from bittrue.exporter.onnx.integer import hazards
from bittrue.graph.model import Run
from bittrue.simulator.golden import checking, store

from helpers.common import DATA, ROOT, noise, small_net, use

X = noise(2, 3, 8, 8)


def advised(text):
    """The arguments of the command that a message gives."""
    return shlex.split(re.search(r"Run `bittrue (.*?)`", text)[1])


@pytest.fixture
def record(cli, demo):
    return lambda *more, **status: cli("golden", "record", *demo, "--vectors", "2", *more, **status)


def test_a_set_of_format_1_says_what_it_lacks(cli, tmp_path):
    folder = shutil.copytree(DATA / "format-1", tmp_path / "an old set")
    printed = cli("golden", "check", folder).out
    assert "format 1, which does not cover" in printed
    cli(*advised(printed))
    assert store.read_manifest(folder / "set")["version"] == store.VERSION
    assert "format 1" not in cli("golden", "check", folder).out


def test_sets_of_format_2_still_pass():
    report = bittrue.golden.check(DATA / "format-2")
    assert report
    assert "other vectors" not in str(report)
    assert [store.read_manifest(folder)["mode"] for folder in report.sets] == ["integer", "full", "integer"]


@pytest.mark.parametrize("has_hazard", [True, False])
def test_a_stored_model_that_fails_alone(has_hazard, cli, tmp_path, monkeypatch):
    class OnArm(checking.OnnxFile):
        def run(self, batch, layers):
            run = super().run(batch, layers)
            return Run([y + 1 for y in run.outputs], run.layers) if self.model == old else run

    folder = shutil.copytree(DATA / "earlier-exports", tmp_path / "copy")
    old = onnx.load(folder / "set" / "model.onnx")
    (sentence,) = hazards.find(old)
    monkeypatch.setattr(checking, "OnnxFile", OnArm)
    if not has_hazard:
        monkeypatch.setattr(hazards, "find", lambda model: ())
    printed = cli("golden", "check", folder, "--junit", tmp_path / "r.xml", status=1).out
    assert (sentence in printed) == (sentence in (tmp_path / "r.xml").read_text()) == has_hazard
    assert "to export the stored model again" in printed
    cli(*advised(printed))
    cli("golden", "check", folder)


def test_a_constant_output_is_warned_of(tmp_path):
    model = small_net()
    model.conv2.op.weight.data.zero_()
    with pytest.warns(bittrue.BittrueWarning, match="output0: constant over all 3 vectors.* layer is conv2"):
        bittrue.golden.record(model, X, tmp_path, vectors=3)
    with pytest.warns(bittrue.BittrueWarning, match="constant"):
        bittrue.golden.update(tmp_path, model=model)
    bittrue.golden.update(tmp_path, model=small_net())  # a warning would be an error


def test_inputs_that_differ_end_that_warning(cli, demo):
    arguments = ["golden", "record", *demo, "--vectors", "2", "--force", "-o", "set", "--inputs"]
    np.save("same.npy", np.load("inputs.npy")[[0, 0]])
    np.save("two.npy", np.load("inputs.npy")[:2])
    assert "(--inputs)" in cli(*arguments, "same.npy").err
    assert not cli(*arguments, "two.npy").err


def test_the_projects_own_sets_are_live():
    for manifest in (ROOT / "golden").glob("*/golden.json"):
        expected = store.read(manifest.parent).expected
        assert all((y != y[0]).any() for y in (*expected.outputs, *expected.layers.values())), manifest


@pytest.mark.parametrize(
    ("rounds", "options", "words"),
    [
        (False, {"device": "nonsense"}, "unknown device"),
        (False, {"device": "MAX78000"}, "built for the MAX78002"),
        (False, {"avg_pool_rounding": True}, "module truncates"),
        (True, {"avg_pool_rounding": False}, "module rounds"),
        (False, {"avg_pool_rounding": "no"}, "True or False"),
        (False, {"args": {"a": 1}}, "go with a model file"),
        (False, {"vectors": 2.5}, "1 to 1,024"),
        (False, {"device": 87, "avg_pool_rounding": False}, None),
        (True, {"device": "max78002", "avg_pool_rounding": True}, None),
        (True, {}, None),
    ],
)
def test_options_must_agree_with_a_module(rounds, options, words, tmp_path):
    use(87, round_avg=rounds)
    model = ai8x.AvgPool2d(2)
    if words:
        with pytest.raises(bittrue.BittrueError, match=words):
            bittrue.golden.record(model, X, tmp_path, **{"vectors": 2, **options})
        assert not list(tmp_path.iterdir())
        options = {}
    bittrue.golden.record(model, X, tmp_path, vectors=2, **options)
    assert store.read_manifest(tmp_path)["options"] == {"device": "MAX78002", "avg_pool_rounding": rounds}


def test_a_module_can_be_brought_into_agreement(tmp_path):
    model, options = small_net(), {"device": "MAX78002", "avg_pool_rounding": True, "vectors": 2}
    with pytest.raises(bittrue.BittrueError, match="ai8x.set_device and ai8x.update_model"):
        bittrue.golden.record(model, X, tmp_path, **options)
    use(87, round_avg=True)
    ai8x.update_model(model)
    bittrue.golden.record(model, X, tmp_path, **options)


def test_too_many_vectors_are_refused_before_any_work(cli, demo, monkeypatch):
    monkeypatch.setattr(ModelOptions, "open", None)
    assert "1 to 1,024" in cli("golden", "record", *demo, "--vectors", "1025", "-o", "set", status=2).err
    with pytest.raises(bittrue.BittrueError, match="1 to 1,024"):
        bittrue.golden.record("absent.py", X, "set", checkpoint="absent.pth", vectors=1025)
    assert "1,024" in cli("golden", "record", "--help").out


def test_more_vectors_keep_more_inputs(record):
    np.save("three.npy", np.load("inputs.npy")[:3])
    assert "--vectors keeps more" in record("--inputs", "three.npy", "-o", "a").err
    assert not record("--inputs", "three.npy", "-o", "b", "--vectors", "3").err


def test_a_folder_without_a_set_or_with_one(cli, record):
    Path("set").mkdir()
    assert "bittrue golden record MODEL ... -o set" in cli("golden", "check", "set/golden.json", status=2).err
    record("-o", "set")
    refusal = record("-o", "set", status=2).err
    cli(*advised(refusal))
    assert "--force" in refusal
    record("-o", "set", "--force")
    Path("other").mkdir()
    shutil.copy("set/model.onnx", "other")
    Path("set/layers.npz").unlink()
    for folder in ("other", "set"):  # neither can be updated
        assert "update" not in record("-o", folder, status=2).err
        record("-o", folder, "--force")
    assert "2 of 2" in cli("golden", "check", ".").out


@pytest.mark.parametrize(
    "damage",
    [
        lambda: Path("set/golden.json").unlink(),
        lambda: (Path("set/golden.json").unlink(), Path("set/golden.json/x").mkdir(parents=True)),
        lambda: Path("set/golden.json").write_text(Path("set/golden.json").read_text().replace("78000", "78002")),
        lambda: Path("set/model.onnx").write_text("edited"),
        lambda: Path("set/test_data_set_0/output_1.pb").touch(),
        lambda: shutil.copytree("set/test_data_set_0", "set/test_data_set_7"),
        lambda: (shutil.rmtree("set/test_data_set_0"), Path("set/test_data_set_0").touch()),
    ],
)
def test_force_mends_a_damaged_set(damage, cli, record):
    record("-o", "set")
    damage()
    assert "`bittrue golden record --force`" in cli("golden", "check", "set", status=2).err
    record("-o", "set", "--force")
    cli("golden", "check", "set")


def test_a_set_without_sources_is_updated_from_its_model(cli, tmp_path):
    bittrue.golden.record(small_net(), X, tmp_path, vectors=2)
    assert "pass the model" in cli("golden", "update", tmp_path, status=2).err
    with pytest.raises(bittrue.BittrueError, match="pass the model to `bittrue.golden.update`"):
        bittrue.golden.record(small_net(), X, tmp_path)
    assert not bittrue.golden.update(tmp_path, model=small_net(seed=1))
    assert bittrue.golden.check(tmp_path, model=small_net(seed=1))


@pytest.mark.filterwarnings("ignore::bittrue.BittrueWarning")
def test_a_file_that_ends_elsewhere(tmp_path):
    model, file = small_net(lambda y: y.softmax(1)), tmp_path / "net.onnx"
    bittrue.golden.record(model, X, tmp_path / "set", vectors=2)
    bare = onnx.load(bittrue.export(model, X, file).path)
    del bare.metadata_props[:]
    onnx.save(bare, file)
    with pytest.raises(bittrue.BittrueError, match="--mode integer"):
        bittrue.golden.check(tmp_path / "set", against=file)
    assert bittrue.golden.check(tmp_path / "set", against=bittrue.export(model, X, file, "integer", force=True).path)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('"1","2"\r\n"-3", "0x04"\r\n', None),
        ('# caf\xe9, "\n"1";" 2"\t""\n-3 4 // it\'s "done', None),
        ("1 2\n\n-3 four\n", "line 3: 'four' is no number"),
        ('1 2\r\n"-3,4"\r\n', "line 2: '-3 4' is no number"),
        ('1 2\n"-3 4\n', "line 2: '\"-3' is no number"),
        ("1 2\r-3 \xff\r", "line 2"),
        ("1 2\n-3 0x" + "f" * 400, "line 2"),
        ("1 2\n-3\n", "ends in line 2"),
        ("1 2\n-3 4\n5\n", "complete in line 2"),
    ],
)
def test_text_dumps(text, words, tmp_path):
    use()
    bittrue.golden.record(ai8x.MaxPool1d(1), np.array([[[1, 2]], [[-3, 4]]]), tmp_path / "set", vectors=2)
    (tmp_path / "dump.csv").write_bytes(text.encode("latin-1"))
    if words is None:
        assert bittrue.golden.check(tmp_path / "set", outputs=tmp_path / "dump.csv")
    else:
        with pytest.raises(bittrue.BittrueError, match=words):
            bittrue.golden.check(tmp_path / "set", outputs=tmp_path / "dump.csv")
