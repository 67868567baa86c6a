"""Windows's rules for files. Where a test can, it feigns them on other systems."""

import codecs
import io
import os
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from bittrue.files import InputError, arrays, outputs, paths
from bittrue.importer.data.location import Location
from bittrue.importer.source import split_source

from helpers.common import DATA

only_on_windows = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")
CONVERTED = DATA / "release-d5b9320" / "converted"
TFLITE = CONVERTED / "tflite-micro" / "model.tflite"


@pytest.fixture
def on_windows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for module in (outputs, paths):
        monkeypatch.setattr(module, "sys", SimpleNamespace(platform="win32"))


@pytest.mark.parametrize("name", ["NUL", "aux.npz", "com1/out.npz", "out.npz:key", "out.", "out?.npz"])
def test_names_that_windows_does_not_allow(name, cli, on_windows):
    assert "Windows does not allow the name" in cli("run", TFLITE, "-o", name, status=2).err
    with pytest.raises(InputError, match="Windows does not allow the name"):
        paths.write_file(name, b"1")
    assert list(Path().iterdir()) == []


def test_names_that_it_allows(on_windows, tmp_path):
    for name in ("auxiliary.npz", "./a/../.hidden", "my.con", tmp_path / "com" / "a b"):
        paths.write_file(name, b"1")
        assert Path(name).resolve().read_bytes() == b"1"


def test_two_outputs_that_differ_only_in_case(cli, on_windows):
    assert "named twice" in cli("run", TFLITE, "-o", "out.npz", "--json", "OUT.npz", status=2).err


@pytest.mark.parametrize("refusals", [2, 100])
def test_a_rename_is_tried_again(refusals, on_windows, monkeypatch):
    replace = Path.replace
    errors = [PermissionError(13, "Access is denied")] * refusals

    def refusing(source, target):
        if errors:
            raise errors.pop()
        return replace(source, target)

    Path("out").write_bytes(b"old")
    monkeypatch.setattr(Path, "replace", refusing)
    monkeypatch.setattr(paths, "time", SimpleNamespace(sleep=lambda seconds: None))
    if refusals == 2:
        paths.write_file("out", b"new")
    else:
        with pytest.raises(InputError, match="close any program that has it open"):
            paths.write_file("out", b"new")
    assert {path.name: path.read_bytes() for path in Path().iterdir()} == {"out": b"new" if refusals == 2 else b"old"}


@only_on_windows
def test_a_file_that_is_open_elsewhere(tmp_path, monkeypatch):
    paths.write_folder(tmp_path, {"out": b"old"})
    with (tmp_path / "out").open("rb") as stream:
        with pytest.raises(InputError, match="close any program that has it open"):
            paths.write_file(tmp_path / "out", b"new")
        assert stream.read() == b"old"
        monkeypatch.setattr(paths, "time", SimpleNamespace(sleep=lambda seconds: stream.close()))
        paths.write_folder(tmp_path, {"out": b"new"})
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"out": b"new"}


@only_on_windows
def test_a_drive_is_no_file():
    assert split_source("Q:chip") == (Path("Q:chip"), None)
    assert split_source(r"Q:\nets\model.py:net") == (Path(r"Q:\nets\model.py"), "net")
    assert Location.of(r"Q:\v1.2\x.npz") == Location(Path(r"Q:\v1.2\x.npz"))
    assert Location.of(r"Q:\v1.2\x.npz:layer/a") == Location(Path(r"Q:\v1.2\x.npz"), "layer/a")


def test_an_npz_does_not_tell_its_system(monkeypatch):
    written = set()
    for platform in ("linux", "win32"):
        monkeypatch.setattr(zipfile, "sys", SimpleNamespace(platform=platform))
        stream = io.BytesIO()
        arrays.write_npz(stream, [{"x": np.arange(3, dtype=np.int32)}])
        written.add(stream.getvalue())
    assert len(written) == 1


def test_a_converted_model_that_an_editor_saved_with_a_byte_order_mark(cli, tmp_path):
    source = CONVERTED / "max78000"
    (tmp_path / "model.py").write_bytes(codecs.BOM_UTF8 + (source / "model.py").read_bytes())
    options = ["-c", source / "quantized.pth.tar", "--inputs", CONVERTED / "x.npy", "--input-range", "real"]
    for folder, name in ((source, "plain.npz"), (tmp_path, "marked.npz")):
        cli("run", folder / "model.py", *options, "-o", tmp_path / name)
    assert (tmp_path / "marked.npz").read_bytes() == (tmp_path / "plain.npz").read_bytes()


def test_the_program_takes_names_as_typed_and_prints_them_in_a_code_page(tmp_path):
    (tmp_path / "網1.tflite").write_bytes(b"another file")
    (tmp_path / "網[1].tflite").write_bytes(TFLITE.read_bytes())
    command = [sys.executable, "-m", "bittrue", "run", "網[1].tflite", "-o", "é網.npz"]
    command += ["--inputs", CONVERTED / "tflite-micro-encoded.npy"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert done.returncode == 0, done.stderr
    assert r"Wrote é\u7db2.npz" in done.stdout.decode("cp1252")
    assert (tmp_path / "é網.npz").is_file()
