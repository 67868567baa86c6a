"""Files as users have them: each gives the clean file's result, or an error that names the cause."""

import argparse
import collections
import errno
import os
import pickle
import re
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import bittrue
from bittrue import ai8x
from bittrue.files import paths
from bittrue.importer.checkpoint import unpickle
from bittrue.importer.checkpoint.reader import read_checkpoint

from helpers.common import assert_same, edit_checkpoint, forward, noise, randomize, use


@pytest.fixture
def same_result(cli, demo):
    """Runs the demo as it now is on disk, and requires the clean files' outputs."""
    cli("run", *demo, "-o", "clean.npz")

    def check(*options, model=demo):
        printed = cli("run", *model, *options, "-o", "out.npz")
        assert_same([np.load("out.npz")["output0"][:1]], [np.load("clean.npz")["output0"]])
        return printed.err

    return check


def rekeyed(state, rename):
    return collections.OrderedDict((rename(key), value) for key, value in state.items())


def flags_as(state, convert):
    return {key: convert(value) if value.numel() == 1 else value for key, value in state.items()}


def without(state, *names):
    return {key: value for key, value in state.items() if key.rpartition(".")[2] not in names}


TRAINERS_EXTRAS = {
    "epoch": 3,
    "optimizer_type": torch.optim.SGD,
    "extras": {"top1": np.float64(0.5), "curve": np.arange(3), "dtype": np.dtype("f4"), "ids": {1, 2}},
    "args": argparse.Namespace(data=Path("x"), device=torch.device("cpu")),
    "compression_sched": collections.defaultdict(list, a=[b"\xff"]),
}
CHECKPOINTS = {
    "bare": lambda s: s,
    "no arch": lambda s: {"state_dict": s},
    "trainer's extras": lambda s: {"state_dict": s, **TRAINERS_EXTRAS},
    "module.": lambda s: rekeyed(s, lambda key: f"module.{key}"),
    "_orig_mod.module.": lambda s: rekeyed(s, lambda key: f"_orig_mod.module.{key}"),
    "old names": lambda s: rekeyed(s, lambda key: key.replace("fc.op.", "fc.linear.").replace(".op.", ".conv2d.")),
    "old flags": lambda s: without(s, "shift_quantile", "clamp_activation", "activation_threshold", "bias_bits"),
    "flags without shape": lambda s: flags_as(s, lambda x: x.reshape(())),
    "flags with shape": lambda s: flags_as(s, lambda x: x.reshape(1).double()),
    "Python flags": lambda s: flags_as(s, torch.Tensor.item),
    "NumPy values": lambda s: {k: v if k == "fc.op.weight" else v.numpy()[()] for k, v in s.items()},
    "integer weights": lambda s: {k: v.to(torch.int16) if ".op." in k else v for k, v in s.items()},
    "parameters": lambda s: {k: torch.nn.Parameter(v, False) for k, v in s.items()},
    "views": lambda s: {k: torch.stack([v, v], -1)[..., 1] for k, v in s.items()},
}


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("form", CHECKPOINTS)
def test_checkpoint_forms(form, zipped, same_result):
    content = CHECKPOINTS[form](torch.load("quantized.pth.tar")["state_dict"])
    torch.save(content, "quantized.pth.tar", _use_new_zipfile_serialization=zipped)
    assert same_result() == ""


@pytest.mark.parametrize("tag", ["cuda:0", "mps"])
@pytest.mark.parametrize("numpy_home", [b"numpy.core", b"numpy._core"])
def test_checkpoints_from_other_machines(tag, numpy_home, same_result, monkeypatch):
    content = {**torch.load("quantized.pth.tar"), **TRAINERS_EXTRAS}
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: tag)
    torch.save(content, "quantized.pth.tar", _use_new_zipfile_serialization=False)
    saved = Path("quantized.pth.tar").read_bytes()
    assert tag.encode() in saved
    Path("quantized.pth.tar").write_bytes(saved.replace(b"numpy._core", numpy_home))
    assert same_result() == ""


def test_of_two_sets_the_first_is_taken(same_result):
    state = torch.load("quantized.pth.tar")["state_dict"]
    torch.save(
        {**rekeyed(state, lambda key: f"module.{key}"), **{k: v * 0 for k, v in state.items()}}, "quantized.pth.tar"
    )
    assert "two sets" in same_result()


def test_a_trained_checkpoint_is_told_by_its_content(same_result):
    Path("trained.pth.tar").replace("quantized.pth.tar")
    assert "quantized on the way in" in same_result()


def test_a_checkpoint_that_was_quantized_twice_is_suspected(cli, demo):
    def again(state):
        for key in [key for key in state if key.endswith("op.weight")]:
            layer = key.removesuffix("op.weight")
            state[layer + "output_shift"] = state[layer + "weight_bits"] - 1 - state[layer + "activation_threshold"]

    edit_checkpoint("quantized.pth.tar", again)
    assert "quantized twice" in cli("run", *demo, "-o", "out.npz").err


def test_other_keys_are_written_back_as_they_were(tmp_path):
    torch.save({"state_dict": {"a": torch.ones(1)}, **TRAINERS_EXTRAS}, tmp_path / "in.pt")
    (tmp_path / "out.pt").write_bytes(unpickle.to_bytes(read_checkpoint(tmp_path / "in.pt").content))
    again = torch.load(tmp_path / "out.pt", weights_only=False)  # this test made the file
    assert repr({key: again[key] for key in TRAINERS_EXTRAS}) == repr(TRAINERS_EXTRAS)


class Trap:
    def __reduce__(self):
        return open, ("sprung", "w")


@pytest.mark.parametrize("zipped", [True, False])
def test_a_checkpoint_never_runs_code(zipped, same_result, cli, demo):
    trained, quantized = torch.load("trained.pth.tar"), torch.load("quantized.pth.tar")
    torch.save({**quantized, "extras": Trap()}, "quantized.pth.tar", _use_new_zipfile_serialization=zipped)
    same_result()
    torch.save({**trained, "note": Trap()}, "trained.pth.tar", _use_new_zipfile_serialization=zipped)
    assert "written as None" in cli("quantize", "trained.pth.tar", "-o", "q.pt").err
    assert torch.load("q.pt")["note"] is None
    for content in (Trap(), {"state_dict": {**quantized["state_dict"], "fc.op.bias": Trap()}}):
        torch.save(content, "quantized.pth.tar", _use_new_zipfile_serialization=zipped)
        assert "open" in cli("run", *demo, "-o", "x.npz", status=2).err
    Path("quantized.pth.tar").write_bytes(pickle.dumps(Trap()))
    cli("run", *demo, "-o", "x.npz", status=2)
    np.save("sample.npy", np.array([Trap()]))
    cli("run", *demo, "-o", "x.npz", status=2)
    assert not Path("sprung").exists()


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda s: s.pop("conv2.op.weight"), "conv2.op.weight is missing"),
        (lambda s: s.pop("conv3.op.bias"), "conv3.op.bias is missing"),
        (lambda s: [s.pop(key) for key in list(s) if key.endswith(".output_shift")], "conv1.output_shift is missing"),
        (lambda s: s.update({"fc.op.weight": torch.tensor(1.0)}), "fc.op.weight has shape"),
        (lambda s: s.pop("conv3.output_shift"), "conv3.output_shift is missing"),
        (lambda s: s.update({"conv2.op.weight": s["conv2.op.weight"][:8]}), r"conv2.op.weight is \(8, 16, 3, 3\)"),
        (lambda s: s.update({"conv5.op.weight": s["conv2.op.weight"]}), "conv5.op.weight has no place"),
        (lambda s: s["conv2.op.weight"][0].fill_(0.5), "conv2.op.weight holds fractions"),
        (lambda s: s["conv2.op.weight"][0].fill_(float("nan")), "conv2.op.weight holds NaN"),
        (lambda s: s["conv3.op.weight"][0].fill_(8), "conv3.*4-bit.*-8..7"),
        (lambda s: s["conv3.weight_bits"].fill_(3), "conv3.*1, 2, 4 or 8"),
        (lambda s: s["conv3.output_shift"].fill_(-20), "conv3.*-15..15"),
        (
            lambda s: s.update({f"conv1.bn.{k}": v for k, v in torch.nn.BatchNorm2d(16).state_dict().items()}),
            "conv1 was never folded",
        ),
        (lambda s: s.update({"fc.op.weight": torch.zeros(1).expand(2**14, 2**14)}), "limit"),
    ],
)
def test_wrong_checkpoints(edit, words, cli, demo):
    edit_checkpoint("quantized.pth.tar", edit)
    assert re.search(words, cli("run", *demo, "-o", "x.npz", status=2).err)


def test_a_whole_pickled_model_is_refused(cli, demo):
    torch.save(torch.nn.Linear(2, 2), "quantized.pth.tar")
    assert "state_dict()" in cli("run", *demo, "-o", "x.npz", status=2).err


SAMPLES = {
    "int64": (lambda x: x.astype(np.int64), []),
    "whole floats": (lambda x: x.astype(np.float16), []),
    "big-endian": (lambda x: x.astype(">i2"), []),
    "batch": (lambda x: np.stack([x, -x // 2]), []),
    "Fortran batch": (lambda x: np.asfortranarray(np.stack([x, x // 2])), []),
    "unit": (lambda x: x / 128 + 0.001, ["--input-range", "unit"]),
    "uint8": (lambda x: (x.astype(int) + 128).astype(np.uint8), ["--input-range", "uint8"]),
    "channels last": (lambda x: x.transpose(1, 2, 0), ["--layout", "hwc"]),
    "batch, channels last": (lambda x: np.stack([x, x]).transpose(0, 2, 3, 1), ["--layout", "hwc"]),
}


@pytest.mark.parametrize("form", SAMPLES)
def test_sample_forms(form, same_result, cli, demo):
    convert, options = SAMPLES[form]
    x = convert(np.load("sample.npy"))
    np.save("sample.npy", x)
    np.savez_compressed("sample.npz", input=x, labels=np.zeros(1))
    assert same_result(*options) == same_result(*options, model=[*demo[:4], "sample.npz"]) == ""
    if options:
        assert " ".join(options) in cli("run", *demo, "-o", "x.npz", status=2).err


REAL_MODEL = """
import torch
from torch import nn
import ai8x
from neighbour import WIDTH

class Net(nn.Module):
    def __init__(self, num_classes=3, num_channels=1, dimensions=(9, 1), bias=False, **kwargs):
        super().__init__()
        assert WIDTH <= ai8x.dev.WEIGHT_INPUTS
        print("building")
        self.conv = ai8x.FusedConv1dReLU(num_channels, WIDTH, 3, bias=True, **kwargs)
        self.again = ai8x.Conv1d(WIDTH, WIDTH, 1, bias=bias, **kwargs)
        self.pool, self.drop, self.nothing = POOL, nn.Dropout(), ai8x.Empty()
        self.unused = ai8x.Linear(2, 2, bias=1, **kwargs)
        size = self.features(torch.empty(1, num_channels, dimensions[0])).shape[1]
        self.fc = ai8x.Linear(size, num_classes, wide=True, **kwargs)
        assert self.fc.wide and self.fc.op.bias is None and self.conv.bn is None and self.conv.pool is None

    def features(self, x):
        x = self.again(self.again(self.nothing(self.drop(self.conv(x)))))
        return self.pool(x).view(x.size(0), -1)

    def forward(self, x):
        assert ai8x.dev.simulate
        return [self.fc(self.features(x))]

def other(pretrained=False, **kwargs):
    raise NotImplementedError("not this one")

def net(pretrained=False, **kwargs):
    assert not pretrained
    return Net(**kwargs)

models = [{"name": "other"}, {"name": "net"}]
"""


@pytest.fixture
def real_model(tmp_path, monkeypatch):
    """A model file with the habits of real ones. Gives a function that writes it, an input, and the right output."""
    monkeypatch.chdir(tmp_path)
    Path("models").mkdir()
    Path("neighbour.py").write_text("WIDTH = 6")
    use()
    exec(
        re.sub("import ai8x|from neighbour.*", "", REAL_MODEL),
        scope := {"ai8x": ai8x, "WIDTH": 6, "POOL": ai8x.AvgPool1d(2)},
    )
    model, x = randomize(scope["net"](num_classes=5, num_channels=4, dimensions=(20, 1))), noise(2, 4, 20)
    state = {key: value for key, value in model.state_dict().items() if not key.startswith("pool.")}
    torch.save({"arch": "net", "state_dict": state}, "net.pt")
    expected = forward(model, x)
    ai8x.set_device(87, False, False, verbose=False)

    def write(pool="ai8x.AvgPool1d(2)", **encoding):
        Path("models/ai85-net.py").write_text(REAL_MODEL.replace("POOL", pool), **encoding)
        return "models/ai85-net.py"

    return write, x, expected


@pytest.mark.parametrize("factory", ["", ":net", ":Net"])
def test_a_real_model_file(factory, real_model, capsys):
    write, x, expected = real_model
    path = write(encoding="utf-8-sig", newline="\r\n") + factory
    before = (sys.path[:], sys.modules.get("ai8x"), ai8x.dev, torch.get_rng_state().tolist())
    for example in (x, x[0], x[0, :, :, None], x[..., None]):
        assert_same(forward(bittrue.load(path, "net.pt", example), x), expected)
    assert (sys.path, sys.modules.get("ai8x"), ai8x.dev, torch.get_rng_state().tolist()) == before
    assert "neighbour" not in sys.modules
    assert "building" not in capsys.readouterr().out


def test_plain_pooling_is_taken_as_the_chips(real_model):
    write, x, expected = real_model
    with pytest.warns(bittrue.BittrueWarning, match=r"pool \(nn.AvgPool1d\)"):
        assert_same(forward(bittrue.load(write("nn.AvgPool1d(2)"), "net.pt", x), x), expected)


@pytest.mark.parametrize(
    ("pool", "words"),
    [
        ("nn.AvgPool1d(2, ceil_mode=True)", "pool.*ceil_mode"),
        ("nn.Sequential(nn.Sigmoid(), ai8x.AvgPool1d(2))", r"pool.0 \(nn.Sigmoid\)"),
        ("ai8x.AvgPool1d(20)", r"ai85-net.py:\d+: AvgPool1d has pool_size=20"),
        ("missing_name", r"ai85-net.py:\d+: .*NameError"),
        ("(", r"ai85-net.py:\d+: .*SyntaxError"),
        ("__import__('absent_package')", "absent_package.*Install"),
        ("exit(0)", "SystemExit"),
    ],
)
def test_wrong_model_files(pool, words, real_model):
    write, x, _ = real_model
    with pytest.raises(bittrue.BittrueError, match=words):
        bittrue.load(write(pool), "net.pt", x)


def test_the_factory_is_asked_for_when_nothing_names_it(real_model):
    write, x, _ = real_model
    torch.save(torch.load("net.pt")["state_dict"], "net.pt")
    with pytest.raises(bittrue.BittrueError, match="other, net"):
        bittrue.load(write(), "net.pt", x)


@pytest.mark.parametrize("victim", ["quantized.pth.tar", "sample.npy", "net.onnx"])
def test_truncated_empty_and_wrong_files(victim, cli, demo):
    cli("export", *demo, "-o", "net.onnx")
    good = {name: Path(name).read_bytes() for name in ("quantized.pth.tar", "sample.npy", "net.onnx", "model.py")}
    own = good.pop(victim)
    for content in (
        b"",
        own[:1],
        own[:20],
        own[: len(own) // 2],
        own[:-30],
        *good.values(),
        b"version https://git-lfs",
    ):
        Path(victim).write_bytes(content)
        message = cli("compare", *demo, "--against", "net.onnx", status=2).err
        assert victim in message
        assert len(message) < 600


def test_sizes_are_refused_before_they_are_allocated(cli, demo, monkeypatch):
    with Path("huge.npy").open("wb") as stream:
        np.lib.format.write_array_header_1_0(stream, {"descr": "<i8", "fortran_order": False, "shape": (10**6,) * 3})
    assert "too short" in cli("run", *demo, "--inputs", "huge.npy", "-o", "x.npz", status=2).err
    os.truncate("trained.pth.tar", paths.MAX_FILE_BYTES + 1)  # a sparse file
    assert "limit" in cli("quantize", "trained.pth.tar", "-o", "q.pt", status=2).err
    monkeypatch.setattr(unpickle, "MAX_FILE_BYTES", 10**6)
    with zipfile.ZipFile("quantized.pth.tar", "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("padding", bytes(10**6))
    assert "unpacks to more" in cli("run", *demo, "-o", "x.npz", status=2).err


@pytest.mark.parametrize(
    ("failure", "status"), [(OSError(errno.ENOSPC, "No space left"), 2), (KeyboardInterrupt(), 130)]
)
@pytest.mark.parametrize(
    "command", ["export DEMO", "run DEMO", "quantize trained.pth.tar", "golden record DEMO --vectors 1 --force"]
)
def test_a_failed_write_destroys_nothing(command, failure, status, cli, demo, monkeypatch):
    def fail(_):
        raise failure

    def everything():
        return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    arguments = [*command.replace("DEMO", " ".join(demo)).split(), "-o", "result"]
    cli(*arguments)
    before = everything()
    monkeypatch.setattr(os, "fsync", fail)
    cli(*arguments, status=status)
    assert everything() == before
