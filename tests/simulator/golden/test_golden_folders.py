"""A set on disk: it survives a kill, is always found, and keeps its C header up to date."""

import errno
import functools
import itertools
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import bittrue
from bittrue.files import paths
from bittrue.simulator.golden import finding, header, store
from bittrue.simulator.golden.sources import source_of

from helpers.common import DATA, edit_checkpoint, needs_links, noise, small_net

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
CHANGES = {"os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.link", "os.truncate"}


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def killed(step, action):
    """Run `action` in a child that gets SIGKILL before this step of its writing. False if it has fewer steps."""
    if (child := os.fork()) == 0:
        steps = itertools.count()

        def count(*_):
            if next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        def audit(event, arguments):
            if event in CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
                count()

        try:
            os.fsync = count
            sys.addaudithook(audit)
            action()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


@needs_fork
@pytest.mark.parametrize(("vectors", "where"), [(None, "."), (1, "sets/a")])
@pytest.mark.slow
def test_a_kill_at_any_step_leaves_a_whole_set(vectors, where, tmp_path, monkeypatch):
    """By `update`, and by `record --force` with fewer vectors in the working directory."""
    monkeypatch.chdir(tmp_path)
    folder, x, models = tmp_path / "sets" / "a", noise(1, 3, 8, 8), [small_net(), small_net(seed=1)]
    bittrue.golden.record(models[0], x, folder, vectors=2, c_header=folder / "vectors.h")
    for name in ("notes.txt", "test_data_set_0/notes.txt"):
        (folder / name).write_text("mine")
    shutil.copytree(folder, "old")
    old, writes, write = contents(folder), [], store.write_folder
    # Only the write is forked: torch's threads do not survive that.
    monkeypatch.setattr(store, "write_folder", lambda *x, **y: writes.append(functools.partial(write, *x, **y)))
    if vectors is None:
        bittrue.golden.update(folder, model=models[1])
    else:
        bittrue.golden.record(models[1], x, folder, vectors=vectors, force=True)
    writes[0]()
    new, found = contents(folder), []
    assert new["notes.txt"] == new["test_data_set_0/notes.txt"] == b"mine"
    assert new["vectors.h"] != old["vectors.h"]
    for step in itertools.count():
        os.chdir(tmp_path)
        shutil.rmtree(folder)
        shutil.copytree("old", folder)
        os.chdir(where)
        if not killed(step, writes[0]):
            break
        found.append([old, new].index(new if store.read(folder).manifest == json.loads(new["golden.json"]) else old))
        whole = contents(paths.whole_copy(folder))
        assert all(whole[name] == x for name, x in [old, new][found[-1]].items() if "notes" not in name)
        assert all((folder / name).is_file() for name in ("notes.txt", "golden.json", "layers.npz", "vectors.h"))
        report = bittrue.golden.check(tmp_path / "sets", model=models[found[-1]] if step % 8 == 0 else None)
        assert report if step % 8 == 0 else report.sets[folder].is_only_skipped
        assert list(report.sets) == [folder]
        killed(step * 7 % 23, writes[0])  # and again while that is being tidied
        store.read(folder)
        writes[0]()
        assert contents(folder) == new
    assert found == sorted(found)
    assert min(found.count(0), found.count(1)) > 10


def interrupted(folder, monkeypatch, action):
    """Leave `folder` as a kill does just after the commit."""
    install = paths._install
    with monkeypatch.context() as patch:
        patch.setattr(paths, "_install", lambda *x: paths.whole_copy(folder) == folder and install(*x))
        action()


def test_an_interrupted_set_says_so_and_update_finishes_it(cli, demo, monkeypatch):
    interrupted(Path("set"), monkeypatch, lambda: cli("golden", "record", *demo, "--vectors", "2", "-o", "set"))
    assert [path.name for path in Path("set").iterdir()] == [".bittrue-committed"]
    assert "Run `bittrue golden update set` to finish" in cli("golden", "check", ".").out
    assert "golden update" in cli("golden", "record", *demo, "-o", "set", status=2).err
    cli("golden", "update", "set")
    assert not list(Path("set").glob(".*"))
    assert "interrupted" not in cli("golden", "check", ".").out


def test_no_command_reads_a_folder_that_is_half_replaced(cli, demo, monkeypatch):
    write = functools.partial(paths.write_folder, ".", {"sample.npy": Path("sample.npy").read_bytes()})
    interrupted(Path.cwd(), monkeypatch, write)
    assert "was interrupted" in cli("run", *demo, "-o", "y.npz", status=2).err
    write()
    cli("run", *demo, "-o", "y.npz")


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
@pytest.mark.parametrize("exists", [False, True])
def test_a_failed_write_leaves_the_old_files_or_the_new(failure, exists, tmp_path, monkeypatch):
    def failing(function, countdown, *arguments):
        if next(countdown) == 0:
            raise failure
        return function(*arguments)

    new = {"set": False, "set/a": b"4", "set/b": False, "set/b/c": b"5"}
    for step in itertools.count():
        shutil.rmtree(tmp_path / "set", ignore_errors=True)
        if exists:
            paths.write_folder(tmp_path / "set", {"a": b"1", "b/c": b"2", "b/d": b"3", "b2/c": b"3"})
        old, countdown = contents(tmp_path), itertools.count(step, -1)
        with monkeypatch.context() as patch:
            for name in ("fsync", "replace"):
                patch.setattr(os, name, functools.partial(failing, getattr(os, name), countdown))
            try:
                paths.write_folder(tmp_path / "set", {"a": b"4", "b/c": b"5"}, drop=("b*",))
                break
            except (KeyboardInterrupt, bittrue.BittrueError) as error:
                assert contents(tmp_path) in ([old] if "Nothing there was changed" in str(error) else [old, new])
    assert step > 5
    assert contents(tmp_path) == new


@needs_links
def test_a_write_follows_no_link_out_of_the_folder(tmp_path):
    paths.write_folder(tmp_path / "theirs", {"x.pb": b"1"})
    (tmp_path / "set").mkdir()
    for name in ("v0", "v1", ".bittrue-committed"):
        (tmp_path / "set" / name).symlink_to(tmp_path / "theirs")
    paths.write_folder(tmp_path / "set", {"v0/x.pb": b"2"}, drop=("v*/*.pb",))
    assert contents(tmp_path / "theirs") == {"x.pb": b"1"}
    assert contents(tmp_path / "set") == {"v0": False, "v0/x.pb": b"2"}


def test_a_set_that_has_lost_files_is_found(tmp_path):
    whole = DATA / "format-1" / "set"
    names = ["golden.json", "layers.npz", "model.onnx", "data.json", "test_data_set_1"]
    for kept in (x for count in range(1, 6) for x in itertools.combinations(names, count)):
        folder = tmp_path / "+".join(kept)
        folder.mkdir()
        for name in kept:
            (shutil.copytree if "." not in name else shutil.copy)(whole / name, folder / name)
        assert finding.holds_a_set(folder), kept
        with pytest.raises(bittrue.BittrueError, match="is missing"):
            bittrue.golden.check(folder)


def test_other_test_data_is_no_set(cli, demo):
    cli("export", *demo, "--mode", "integer", "-o", "model.onnx")
    edit_checkpoint("quantized.pth.tar", lambda state: state["conv3.output_shift"].sub_(1))
    cli("compare", *demo, "--against", "model.onnx", "--reduce", "case", status=1)
    shutil.copytree("case", "theirs")
    Path("theirs/model.onnx").write_bytes(b"\x08\x08\x12\x07pytorch")
    Path("arrays").mkdir()
    np.savez("arrays/layers.npz", output0=[1], **{"layer/a": [1]})
    assert "holds no golden set" in cli("golden", "check", ".", status=2).err


@needs_links
def test_sets_behind_links_are_found_once(cli, demo):
    for name in ("sets/a", "elsewhere/deep/b"):
        cli("golden", "record", *demo, "--vectors", "1", "-o", name)
    links = {"b": "../elsewhere/deep", "c": "a", "up": "..", "a/here": ".", "self": "self", "gone": "nowhere"}
    for name, target in links.items():
        Path("sets", name).symlink_to(target)
    Path("elsewhere/deep/back").symlink_to("../../sets")
    printed = cli("golden", "check", "sets")
    assert "2 of 2 golden" in printed.out
    assert [line.split(": ")[1] for line in printed.err.splitlines()] == ["sets/gone", "sets/self"]
    assert "Updated 2 of 2" in cli("golden", "update", "sets").out
    assert Path("sets/b").is_symlink()
    Path("elsewhere/deep/b/layers.npz").unlink()
    cli("golden", "check", "sets", status=2)


def retrain():
    edit_checkpoint("quantized.pth.tar", lambda state: state["conv2.output_shift"].sub_(1))


def is_current(path):
    return Path(path).read_text() == header.c_header(store.read(Path("set")), Path(path).name)


@pytest.mark.parametrize("path", ["set/vectors.h", "set/include/v.inc", "firmware/vectors.h"])
def test_the_header_is_kept_up_to_date(path, cli, demo):
    cli("golden", "record", *demo, "--vectors", "2", "-o", "set", "--c-header", path)
    first = Path(path).read_text()
    assert is_current(path)
    retrain()
    leftover = Path("firmware/.vectors.h.0123abcd.partial")
    if path.startswith("firmware"):
        leftover.touch()
    cli("golden", "update", "set")
    assert is_current(path)
    assert Path(path).read_text() != first
    assert not leftover.exists()
    Path(path).write_text(first)
    assert "holds other vectors. Run `bittrue golden update set`" in cli("golden", "check", "set", status=1).out
    cli("golden", "update", "set")
    assert "other vectors" not in cli("golden", "check", "set").out
    cli("golden", "record", *demo, "--vectors", "1", "-o", "set", "--force")
    assert is_current(path)
    Path(path).write_text("/* mine now */")
    assert "no longer bittrue's" in cli("golden", "update", "set").err
    assert Path(path).read_text() == "/* mine now */"
    Path(path).unlink()
    cli("golden", "update", "set")
    assert is_current(path)


def test_a_header_in_a_set_of_format_1_is_updated(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(DATA / "format-1", tmp_path / "copy"))
    Path("set/vectors.h").write_text(header.c_header(store.read(Path("set")), "vectors.h"))
    Path("set/mine.h").write_text("/* mine */")
    retrain()
    assert is_current("set/vectors.h")
    cli("golden", "update", "set")
    assert is_current("set/vectors.h")
    assert Path("set/mine.h").read_text() == "/* mine */"


def test_sources_on_another_drive(cli, demo, monkeypatch):
    def across_drives(*_):
        raise ValueError("path is on mount 'C:', start on mount 'D:'")

    with monkeypatch.context() as patch:
        patch.setattr(os.path, "relpath", across_drives)
        cli("golden", "record", *demo, "--vectors", "1", "-o", "set", "--c-header", "v.h")
        cli("golden", "check", "set")
        cli("golden", "update", "set")
    assert Path(source_of(store.read(Path("set"))).model) == Path("model.py").resolve()
