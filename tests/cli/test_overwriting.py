"""A named output replaces an earlier output of its kind, and nothing else without --force."""

import itertools
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import bittrue

from helpers.common import DATA, needs_links
from helpers.conversion import conv, onnx_file, seq

RELEASE = DATA / "release-d5b9320"
MODEL = ["model.py", "-c", "quantized.pth.tar", "--sample", "sample.npy"]
BUDGET = ["--model", "model.py", "--calibration", "few.npy", "--max-weight-bytes", "12000"]

# Each command ends in the option that names the output, and comes with a name for it.
WRITERS = {
    "run": (["run", *MODEL, "--layers", "-o"], "out.npz"),
    "export": (["export", *MODEL, "--mode", "integer", "-o"], "out.onnx"),
    "export tflite": (["export", *MODEL, "-o"], "out.tflite"),
    "quantize": (["quantize", "trained.pth.tar", "-o"], "out.pth.tar"),
    "json": (["inspect", *MODEL, "--json"], "out.json"),
    "junit": (["compare", *MODEL, "--against", "net.onnx", "--junit"], "out.xml"),
    "html": (["compare", *MODEL, "--against", "net.onnx", "--html"], "out.html"),
    "memory map": (["inspect", *MODEL, "--html"], "out.html"),
}


@pytest.fixture
def model(demo):
    """The demo's model, which is also exported as net.onnx."""
    np.save("few.npy", np.load("inputs.npy")[:16])
    np.save("few_labels.npy", np.load("labels.npy")[:16])
    loaded = bittrue.load("model.py", "quantized.pth.tar", np.load("few.npy"))
    bittrue.export(loaded, np.load("few.npy"), "net.onnx", "integer")
    return loaded


def assert_refused(cli, command, path):
    before = Path(path).read_bytes()
    printed = cli(*command, status=2)
    assert "would be overwritten" in printed.err
    assert not printed.out  # no work was done
    assert Path(path).read_bytes() == before
    return printed.err


@pytest.mark.parametrize("writer", WRITERS)
def test_only_force_replaces_a_users_file_and_then_the_command_can_be_repeated(cli, model, writer):
    command, name = WRITERS[writer]
    Path(name).write_text("my notes\n")
    assert "--force" in assert_refused(cli, [*command, name], name)
    cli(*command, name, "--force")
    assert Path(name).read_bytes() != b"my notes\n"
    cli(*command, name)


def _float_onnx(path):
    onnx_file(seq(conv(1, 2, 3)).eval(), torch.randn(1, 1, 8, 8), path)


def _copy_of(source):
    return lambda path: shutil.copy(source, path)


def _text(text):
    return lambda path: Path(path).write_text(text)


LOOKALIKES = {
    "a data set": ("run", lambda path: np.savez(path, x=np.ones(3), y=np.ones(3))),
    "inputs with their outputs": ("run", lambda path: np.savez(path, input0=np.ones(3), output0=np.ones(3))),
    "compressed outputs": ("run", lambda path: np.savez_compressed(path, output0=np.ones(3))),
    "labels": ("run", _copy_of("labels.npy")),
    "a golden set's layers": ("run", _copy_of(RELEASE / "multipliers/set/layers.npz")),
    "a float model": ("export", _float_onnx),
    "someone's TFLite file": ("export tflite", _copy_of(RELEASE / "multipliers/net.tflite")),
    "a converted TFLite file": ("export tflite", _copy_of(RELEASE / "converted/tflite-micro/model.tflite")),
    "a trained checkpoint": ("quantize", _copy_of("trained.pth.tar")),
    "a description's checkpoint": ("quantize", _copy_of(RELEASE / "converted/described/quantized.pth.tar")),
    "a model file": ("quantize", _copy_of("model.py")),
    "a user's JSON": ("json", _text('{"path": "data", "count": 3, "device": "cuda", "layers": [1]}')),
    "a JSON list": ("json", _text("[1, 2]")),
    "golden.json": ("json", _copy_of(RELEASE / "multipliers/set/golden.json")),
    "a checkpoint": ("json", _copy_of("trained.pth.tar")),
    "an export": ("json", _copy_of("net.onnx")),
    "pytest's XML": ("junit", _text('<?xml version="1.0"?><testsuites name="pytest"><testsuite/></testsuites>')),
    "a page about bittrue": ("html", _text("<!doctype html>\n<html><head><title>bittrue notes</title></head></html>")),
}


@pytest.mark.parametrize("what", LOOKALIKES)
def test_the_right_suffix_is_not_enough(cli, demo, what):
    writer, make = LOOKALIKES[what]
    command, name = WRITERS[writer]
    shutil.copy(RELEASE / "multipliers/integer.onnx", "net.onnx")
    make(name)
    assert_refused(cli, [*command, name], name)


def test_every_report_may_be_replaced_by_the_next(cli, model):
    _float_onnx("float.onnx")
    np.save("x.npy", torch.randn(8, 1, 8, 8).numpy())
    description = ["--description", "described/network.yaml", "--description-checkpoint", "described/quantized.pth.tar"]
    commands = [
        ["export", "net.onnx", "--mode", "integer", "-o", "again.onnx"],
        ["run", *MODEL, "-o", "out.npz"],
        ["compare", *MODEL, "--against", "net.onnx"],
        ["evaluate", "net.onnx", "--inputs", "few.npy", "--labels", "few_labels.npy"],
        ["inspect", RELEASE / "multipliers/net.tflite"],
        ["describe", *MODEL, "-o", "described"],
        ["diff", *MODEL, *description],
        ["quantize", "trained.pth.tar", "-o", "q.pth.tar"],
        ["quantize", "trained.pth.tar", "--check", "q.pth.tar"],
        ["convert", "float.onnx", "--calibration", "x.npy", "-o", "converted"],
        ["golden", "record", "net.onnx", "--vectors", "2", "-o", "set"],
        ["golden", "check", "set"],
        ["inspect", *MODEL],
    ]
    Path("report.json").touch()  # as mktemp leaves it
    seen = []
    for command in commands:
        cli(*command, "--json", "report.json")
        seen.append(json.loads(Path("report.json").read_text()))
        Path("report.json").write_bytes(Path("report.json").read_bytes().replace(b"\n", b"\r\n"))
    assert all(first != second for first, second in itertools.pairwise(seen))
    assert_refused(cli, ["inspect", *MODEL, "--json", "set/golden.json"], "set/golden.json")
    assert_refused(cli, ["export", *MODEL, "-o", "set/model.onnx"], "set/model.onnx")


@pytest.mark.parametrize("mode", ["full", "simplified", "integer"])
def test_an_export_of_the_last_release_is_an_earlier_output(cli, demo, mode):
    shutil.copy(RELEASE / f"multipliers/{mode}.onnx", "old.onnx")
    cli("export", RELEASE / "operators/net.tflite", "--mode", "integer", "-o", "old.onnx")
    assert Path("old.onnx").read_bytes() != (RELEASE / f"multipliers/{mode}.onnx").read_bytes()


@pytest.mark.parametrize(
    "command",
    [
        ["run", *MODEL, "-o", "sample.npy"],
        pytest.param(["run", *MODEL, "-o", "link.npz"], marks=needs_links),
        ["run", *MODEL, "-o", "hard.npz"],
        ["run", "model.py:digits", *MODEL[1:], "-o", "model.py"],
        ["export", "net.onnx", "-o", "net.onnx"],
        ["quantize", "trained.pth.tar", "-o", "trained.pth.tar"],
        ["quantize", "trained.pth.tar", *BUDGET, "-o", "q.pth.tar", "--policy", "few.npy"],
        ["quantize", "trained.pth.tar", "--check", "quantized.pth.tar", "--json", "quantized.pth.tar"],
        ["compare", *MODEL, "--against", "net.onnx", "--html", "net.onnx"],
        ["evaluate", *MODEL, "--inputs", "few.npy", "--labels", "few_labels.npy", "--json", "few_labels.npy"],
        ["describe", *MODEL, "-o", "."],
        ["describe", "net.onnx", "--sample", "sample.npy", "-o", "."],
    ],
    ids=" ".join,
)
def test_force_never_replaces_an_input(cli, model, command):
    if "link.npz" in command:
        Path("link.npz").symlink_to("sample.npy")
    os.link("sample.npy", "hard.npz")
    before = {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}
    assert "is named twice" in cli(*command, "--force", status=2).err
    assert {path: path.read_bytes() for path in Path().iterdir() if path.is_file()} == before


@needs_links
def test_a_link_is_judged_by_what_it_leads_to(cli, demo):
    Path("out.npz").symlink_to("labels.npy")
    assert_refused(cli, ["run", *MODEL, "-o", "out.npz"], "labels.npy")
    Path("latest.npz").symlink_to("first.npz")
    for _ in range(2):
        cli("run", *MODEL, "-o", "latest.npz")
    assert Path("latest.npz").is_symlink()
    assert list(np.load("first.npz")) == ["output0"]


def test_an_edited_policy_is_kept(cli, model):
    command = ["quantize", "trained.pth.tar", *BUDGET, "-o", "small.pth.tar"]
    cli(*command)
    policy = Path("small.policy.yaml")
    written = policy.read_bytes()
    policy.write_bytes(written.replace(b"\n", b"\r\n"))
    cli(*command)
    policy.write_bytes(written.partition(b"# Checksum")[0])  # as the last release wrote it
    cli(*command)
    policy.write_bytes(written.replace(b"start_epoch: ", b"start_epoch: 1"))
    assert_refused(cli, command, policy)
    cli(*command, "--force")
    assert policy.read_bytes() == written


def test_the_python_functions_follow_the_same_rule(model):
    x = np.load("few.npy")
    _float_onnx("float.onnx")
    shutil.copy("trained.pth.tar", "other.pth.tar")
    Path("mine").mkdir()
    Path("mine/sample.npy").write_text("mine")
    calls = {
        "float.onnx": lambda **force: bittrue.export(model, x, "float.onnx", "integer", **force),
        "other.pth.tar": lambda **force: bittrue.quantize("trained.pth.tar", "other.pth.tar", **force),
        "mine/sample.npy": lambda **force: bittrue.describe(model, x, "mine", **force),
    }
    for name, call in calls.items():
        before = Path(name).read_bytes()
        with pytest.raises(bittrue.BittrueError, match="force=True"):
            call()
        assert Path(name).read_bytes() == before
        call(force=True)
        assert Path(name).read_bytes() != before
        call()
    with pytest.raises(bittrue.BittrueError, match="named twice"):
        bittrue.quantize("trained.pth.tar", "trained.pth.tar", force=True)
    with pytest.raises(bittrue.BittrueError, match="named twice"):
        bittrue.export(bittrue.load("net.onnx"), None, "net.onnx", "simplified", force=True)


def test_a_header_replaces_only_an_unchanged_header(cli, model):
    header = Path("main.h")
    header.write_text("int main(void);\n")
    record = ["golden", "record", "net.onnx", "--vectors", "2", "--c-header", header, "-o"]
    assert_refused(cli, [*record, "set"], header)
    assert not Path("set").exists()
    cli(*record, "set", "--force")
    written = header.read_bytes()
    header.write_bytes(written.replace(b"\n", b"\r\n"))
    cli("golden", "update", "set")
    header.write_bytes(written + b"#define MINE 1\n")
    assert_refused(cli, [*record, "other"], header)
    cli("golden", "update", "set", status=2)
    assert b"MINE" in header.read_bytes()
    cli("golden", "update", "set", "--force")
    assert header.read_bytes() == written
