"""What no vector shows must still keep a set from passing: placement, headers, a lost model, `encode` and `decode`."""

import itertools
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import bittrue
from bittrue import ai8x

from helpers.common import DATA, Net, bits, noise, small_net, use

NET = ["net.yaml", "-c", "q.pth.tar", "--sample", "sample.npy"]
X = noise(2, 3, 8, 8)


def edit(path, old, new):
    content = Path(path).read_bytes()
    assert old.encode() in content
    Path(path).write_bytes(content.replace(old.encode(), new.encode(), 1))


def test_a_wrong_placement_fails(case, cli):
    case("firmware-files")
    cli("golden", "record", *NET, "--vectors", "2", "-o", "set")
    edit("net.yaml", "out_offset: 0x2000", "out_offset: 0x0004")
    cli("inspect", *NET, status=1)
    assert "the chip will not compute this" in cli("golden", "check", "set", status=1).out
    cli("compare", *NET, "--against", ".", status=1)


@pytest.mark.parametrize("preface", ["", "/* Our licence. */\n"])
def test_a_stale_load_address_fails(preface, case, cli):
    case("firmware-files")
    cli("golden", "record", *NET, "--vectors", "2", "-o", "set", "--c-header", "set.h")
    cli("golden", "record", *NET, "--vectors", "2", "-o", "without")
    Path("set.h").write_text(preface + Path("set.h").read_text())
    cli("golden", "check", "set")
    edit("net.yaml", "out_offset: 0x2000", "out_offset: 0x2000, in_offset: 0x100")
    cli("inspect", *NET)
    assert "another load address" in cli("golden", "check", "set", status=1).out
    cli("golden", "check", "without")
    if preface:
        assert "nobody has changed" in cli("golden", "update", "set", status=2).err
    cli("golden", "update", "set", *(["--force"] if preface else []))
    assert "copy it to 0x50400100" in Path("set.h").read_text()
    cli("golden", "check", "set")


def test_only_an_unchanged_header_is_replaced(case, cli):
    case("firmware-files")
    record = ["golden", "record", *NET, "--vectors", "1", "--c-header", "main.h", "-o"]
    Path("main.h").write_text("int mine;")
    assert "--force" in cli(*record, "first", status=2).err
    assert not Path("first").exists()
    assert Path("main.h").read_text() == "int mine;"
    cli(*record, "first", "--force")
    cli(*record, "second")
    edit("main.h", "#endif", "int mine;\n#endif")
    cli(*record, "third", status=2)
    cli("golden", "update", "second", status=2)
    assert "int mine;" in Path("main.h").read_text()


@pytest.mark.parametrize("addition", ["", "int mine;\n"])
def test_a_released_header_is_replaced_unless_it_was_edited(addition, tmp_path, cli):
    folder = shutil.copytree(DATA / "release-d5b9320" / "multipliers", tmp_path / "copy")
    (folder / "vectors.h").write_text((folder / "vectors.h").read_text() + addition)
    cli("golden", "check", folder)
    cli("golden", "update", folder, status=2 if addition else 0)
    assert (folder / "vectors.h").read_text().endswith(addition)


def test_inspect_does_not_vouch_for_a_placement_that_it_did_not_check(demo, cli):
    cli("describe", *demo, "-o", "chip")
    arguments = ["inspect", "chip/network.yaml", "-c", "chip/quantized.pth.tar", "--sample", "chip/sample.npy"]
    assert "every value is where it is read" in cli(*arguments).out
    first, rest = Path("chip/network.yaml").read_text().split("processors:", 1)
    Path("chip/network.yaml").write_text(first + "processors:" + re.sub(r"\n +\w*processors:.*", "", rest))
    printed = cli(*arguments, "--json", "r.json").out
    assert "every value is where it is read" not in printed
    assert "Not checked: the description's own placement in memory, as 1 of its" in printed
    assert json.loads(Path("r.json").read_text())["placement_checked"] is False


def test_a_set_without_sources_is_not_checked(demo, cli):
    reports = ["--json", "r.json", "--junit", "r.xml", "--html", "r.html"]
    bittrue.golden.record(small_net(), X, "sets/module", vectors=2)
    for status in (2, 0):
        assert "Not checked against a model" in cli("golden", "check", "sets", *reports, status=status).out
        assert bool(bittrue.golden.check("sets")) == (status == 0)
        report = json.loads(Path("r.json").read_text())
        assert (report["equal"], report["sets"][0]["equal"]) == (status == 0, False)
        counts = ElementTree.parse("r.xml").getroot().attrib
        assert (counts["errors"], counts["skipped"]) == (("1", "0") if status else ("0", "1"))
        assert Path("r.html").read_text().count("Equal, on") == (status == 0)
        cli("golden", "record", *demo, "--vectors", "2", "-o", "sets/named", "--force")
    assert bittrue.golden.check("sets/module", model=small_net())


def test_a_set_with_only_its_model_left_is_an_error(demo, cli):
    cli("golden", "record", *demo, "--vectors", "1", "-o", "sets/whole")
    cli("export", *demo, "--mode", "integer", "-o", "model.onnx")
    cli("golden", "check", ".")
    for name, source in (("new", Path("sets/whole")), ("old", DATA / "format-2" / "glue")):
        Path("sets", name).mkdir()
        shutil.copy(source / "model.onnx", Path("sets", name))
    assert cli("golden", "check", ".", status=2).err.count("only model.onnx is left") == 2
    printed = subprocess.run([sys.executable, "-m", "pytest", "-q"], capture_output=True, text=True).stdout
    assert "2 failed, 1 passed" in printed


def test_a_dump_has_one_scale_for_all_outputs(tmp_path):
    use()
    layers = {name: ai8x.Linear(4, 2, bias=True, wide=True, **bits()) for name in "ab"}
    for layer in layers.values():
        layer.op.weight.data.fill_(3)
        layer.op.bias.data.zero_()
        layer.final_scale.data.fill_(1)
    x = np.array([[1, 2, 3, 4], [5, 6, 7, 8]])
    bittrue.golden.record(Net(lambda s, x: (s.a(x), s.b(x)), **layers), x, tmp_path / "set", vectors=2)
    sums = np.array([[30, 30], [78, 78]])
    for first, second, scaled in itertools.product((1, 2), (1, 2), (False, True)):
        np.savez(tmp_path / "dump.npz", output0=sums * first, output1=sums * second)
        result = bittrue.golden.check(tmp_path / "set", outputs=tmp_path / "dump.npz", scaled=scaled)
        assert bool(result) == (first == second == (2 if scaled else 1))


@pytest.fixture
def converted(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(DATA / "release-d5b9320" / "converted", tmp_path / "converted"))


CODING_EDITS = [
    ("max78000/model.py", "torch.round(", "torch.floor(", "encode"),
    ("max78000/model.py", "outputs[0]).float() *", "outputs[0]).float() /", "decode"),
    (
        "max78000/model.py",
        "\n\n# Checksum",
        "\nplain = decode\ndecode = lambda y: plain(y)[::-1]\n# Checksum",
        "decode",
    ),
    ("tflite-micro/model.tflite", '"inputs": [[1, 2, 0]]', '"inputs": [[2, 1, 0]]', "encode"),
    ("tflite-micro/model.tflite", '"host": [[]]', '"host":[[1]]', "decode"),
]


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize(("path", "old", "new", "function"), CODING_EDITS)
def test_a_changed_encode_or_decode_fails(path, old, new, function, converted, cli):
    released = f"{Path(path).parent}-set"
    shutil.copytree(released, "current")
    cli("golden", "check", released)
    cli("golden", "update", "current")
    edit(path, old, new)
    assert f"`{function}` changed" in cli("golden", "check", "current", status=1).out
    assert "does not hold `encode` and `decode`" in cli("golden", "check", released, status=2).out
    cli("golden", "update", "current", released)
    cli("golden", "check", "current", released)


def test_constants_count_for_encode_and_comments_do_not(converted, cli):
    edit("max78000/model.py", "def encode", "LOW = -128\n\n\ndef encode")
    edit("max78000/model.py", "clamp(-128,", "clamp(LOW,")
    cli("golden", "update", "max78000-set")
    edit("max78000/model.py", "Batches of floats", "Other words")
    edit("max78000/model.py", "LOW = -128", "LOW = (-128)  # the lowest\nUNUSED = 1")
    cli("golden", "check", "max78000-set")
    edit("max78000/model.py", "(-128)", "-127")
    assert "`encode` changed" in cli("golden", "check", "max78000-set", status=1).out
