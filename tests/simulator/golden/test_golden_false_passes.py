"""`encode` however the model is given, updates that would lose the firmware's arrays, dumps, and remains of sets."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import bittrue

from helpers.common import DATA, Net

pytestmark = pytest.mark.filterwarnings("ignore::bittrue.BittrueWarning")
NET = ["net.yaml", "-c", "q.pth.tar", "--sample", "sample.npy"]
CHECKPOINT = "quantized.pth.tar"


def edit(path, old, new):
    content = Path(path).read_bytes()
    assert old.encode() in content
    Path(path).write_bytes(content.replace(old.encode(), new.encode()))


@pytest.fixture
def converted(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(DATA / "release-d5b9320" / "converted", tmp_path / "converted"))


def test_a_changed_encode_fails_however_the_model_is_given(converted, monkeypatch):
    monkeypatch.chdir("max78000")
    x = np.load("sample.npy")[None]
    for name in ("model.py", "network.yaml"):
        bittrue.golden.record(name, x, f"of-{name}", checkpoint=CHECKPOINT, vectors=1)
    bittrue.golden.record(bittrue.load("model.py", CHECKPOINT, x), x, "of-module", vectors=1)

    def results():
        module = bittrue.load("model.py", CHECKPOINT, x)
        yield bittrue.golden.check("of-network.yaml")
        yield bittrue.golden.check("of-module", model=module)
        yield bittrue.golden.check("of-model.py", model=module)

    assert all(results())
    edit("model.py", "torch.round(", "torch.floor(")
    for result in results():
        assert not result
        assert "`encode` changed" in str(result)


def test_encode_is_not_claimed_for_a_model_that_tells_no_file(converted):
    x = np.load("max78000/sample.npy")[None]
    bittrue.golden.update("max78000-set")
    module = bittrue.load("max78000/model.py", f"max78000/{CHECKPOINT}", x)
    exported = bittrue.load(bittrue.export(module, x, "net.onnx", "integer").path)
    assert "Not checked: `encode`" in str(bittrue.golden.check("max78000-set", model=exported))
    assert "Not checked" not in str(bittrue.golden.check("max78000-set", model=module))
    bittrue.golden.update("max78000-set", model=exported)
    edit("max78000/model.py", "torch.round(", "torch.floor(")
    assert not bittrue.golden.check("max78000-set")


def test_a_changed_encode_in_a_tflite_file_fails(converted):
    path = "tflite-micro/model.tflite"
    bittrue.golden.record(path, None, "set", vectors=1)
    recorded = bittrue.load(path)
    assert bittrue.golden.check("set", model=recorded)
    edit(path, '"inputs": [[1, 2, 0]]', '"inputs": [[2, 1, 0]]')
    assert "`encode` changed" in str(bittrue.golden.check("set", model=bittrue.load(path)))
    assert "`encode` is not the recorded one" in str(bittrue.golden.check("set", against=path))
    assert "`encode` or `decode` is not the model's" in str(bittrue.compare(recorded, None, path))


def test_a_header_does_not_lose_the_firmwares_arrays(case, cli):
    case("firmware-files")
    record = ["golden", "record", *NET, "--vectors", "2", "-o", "set", "--c-header", "set.h"]
    cli(*record)
    header = Path("set.h").read_text()
    edit("net.yaml", "0x2000", "0x0000")
    for command in (["golden", "update", "set"], ["golden", "update", "set", "--force"], [*record, "--force"]):
        assert "the chip will not compute this" in cli(*command, status=2).err
    edit("net.yaml", "processors: 0x7, ", "")
    edit("net.yaml", "processors: 0xf, ", "")
    assert "no longer has a placement" in cli("golden", "update", "set", status=2).err
    assert Path("set.h").read_text() == header
    cli("golden", "update", "set", "--force")
    assert "golden_sample_input" not in Path("set.h").read_text()


def test_the_type_of_a_dump_decides_its_scale_and_its_values_do_not(demo, cli):
    cli("golden", "record", *demo, "--vectors", "2", "-o", "set")
    integers = np.load("set/layers.npz")["layer/fc"].reshape(2, -1)
    writers = {
        "integers.txt": lambda name, values: np.savetxt(name, values, "%d"),
        "integers.bin": lambda name, values: values.astype("<i4").tofile(name),
        "integers.npy": lambda name, values: np.save(name, values),
        "floats.txt": lambda name, values: np.savetxt(name, values, "%.1f"),
        "floats.npy": lambda name, values: np.save(name, values.astype(np.float32)),
    }
    for name, write in writers.items():
        for option, values in (("--unscaled", integers), ("--scaled", integers * 8)):
            write(name, values)
            is_default = (option == "--scaled") == name.startswith("floats")
            printed = cli("golden", "check", "set", "--outputs", name, status=0 if is_default else 1).out
            assert is_default or option in printed
            cli("golden", "check", "set", "--outputs", name, option)
    assert "--outputs" in cli("golden", "check", "set", "--scaled", status=2).err


@pytest.mark.parametrize("others", [["vectors.h"], ["README.md"], ["vectors.h", "model.py"]])
def test_an_old_stored_model_with_other_files_beside_it_is_an_error(others, demo, cli):
    cli("golden", "record", *demo, "--vectors", "1", "-o", "sets/whole", "--c-header", "vectors.h")
    Path("README.md").write_text("Our vectors.")
    Path("sets/old").mkdir()
    for file in (DATA / "format-2" / "glue" / "model.onnx", *others):
        shutil.copy(file, "sets/old")
    assert "only model.onnx is left" in cli("golden", "check", "sets", status=2).err


def test_a_description_that_has_lost_its_placement_does_not_pass(case, cli):
    case("firmware-files")
    cli("golden", "record", *NET, "--vectors", 1, "--c-header", "v.h", "-o", "set")
    Path("v.h").rename("moved.h")
    assert "Not checked: the set's C header" in cli("golden", "check", "set").out
    for processors in ("processors: 0x7,", "processors: 0xf,"):
        edit("net.yaml", processors, "")
    assert "Restore the processors" in cli("golden", "check", "set", status=2).out
    cli("golden", "update", "set", "--force")
    cli("golden", "check", "set")


def test_a_garbled_line_of_a_print_out_is_a_missing_value(case, cli):
    case("firmware-files")
    Path("log.txt").write_text(Path("serial.txt").read_text() + "[ -9?9] -> Class 0: 3%")
    assert "line 5 cannot be read" in cli("compare", *NET, "--against", "log.txt", status=2).out
    cli("compare", *NET, "--against", "log.txt", "--partial")


def test_an_export_with_another_clamp_fails_though_no_input_reaches_it(case):
    case("firmware-files")
    x = np.load("sample.npy")[None]
    layers = bittrue.load("model.py", "q.pth.tar", x)

    def clamped(limit):
        return Net(lambda self, x: self.layers(x).clamp(max=limit), layers=layers)

    model = clamped(200_000)
    bittrue.golden.record(model, x, "set", vectors=1)
    for other, is_equal in ((clamped(200_000), True), (clamped(200_001), False), (clamped(1e9), False)):
        bittrue.export(other, x, "other.onnx", "full")
        for result in (bittrue.compare(model, x, "other.onnx"), bittrue.golden.check("set", against="other.onnx")):
            assert bool(result) == is_equal
            assert ("..200000 is expected" in str(result)) != is_equal
