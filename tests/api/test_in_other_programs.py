"""The library as a guest: in threads, in forked workers, beside a script's own modules, and in a pickle."""

import ast
import copy
import gc
import os
import pickle
import subprocess
import sys
import textwrap
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import bittrue
from bittrue import ai8x
from bittrue.files import arrays

from helpers.common import assert_same, forward, noise, randomize, use

MODEL = """
import time
import ai8x
from torch import nn
{imports}

def halves(y):
    return y[:, :2], y[:, 2:]

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        time.sleep(0.02)
        self.conv, self.block, self.split = ai8x.Conv2d(3, 4, 1), Block(), halves

    def forward(self, x):
        return self.split(self.block(self.conv(x)))

def net(pretrained=False):
    return Net()
"""
BLOCK = "from torch import nn\n\nclass Block(nn.Module):\n    def forward(self, x):\n        return x.flip({axis})\n"
X = noise(2, 3, 4, 5)


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def python(code):
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(code)], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def expected(tmp_path, monkeypatch):
    """Two versions of a model, which differ in their neighbour. Gives the outputs of each."""
    monkeypatch.chdir(tmp_path)
    use()
    conv = randomize(ai8x.Conv2d(3, 4, 1))
    torch.save({f"conv.{key}": x for key, x in conv.state_dict().items()}, "q.pt")
    for axis in (1, 2):
        model = MODEL.format(imports="from blocks import Block")
        write({f"v{axis}/m.py": model, f"v{axis}/blocks.py": BLOCK.format(axis=axis)})
    return {axis: np.split(np.flip(forward(conv, X)[0], axis), 2, 1) for axis in (1, 2)}


def test_loading_from_several_threads(expected):
    def state():
        return sys.stdout, sys.path[:], set(sys.modules), warnings.filters[:], sys.dont_write_bytecode

    bittrue.load("v1/m.py", "q.pt", X)
    with ThreadPoolExecutor(4) as pool:
        before = state()
        models = list(pool.map(lambda axis: bittrue.load(f"v{axis}/m.py", "q.pt", X), [1, 2] * 6))
    assert state() == before
    for axis, model in zip([1, 2] * 6, models):
        assert_same(forward(model, X), expected[axis])


@pytest.fixture
def interrupted():
    """Calls a function while the collector runs often, and parses as another thread might whenever it does."""

    def parse(*_):
        ast.parse("0")

    def call(function, *arguments, **options):
        function(*arguments, **options)  # what it imports is not bittrue's to guard
        thresholds = gc.get_threshold()
        gc.set_threshold(1, 10**9, 10**9)
        gc.callbacks.append(parse)
        try:
            return function(*arguments, **options)
        finally:
            gc.callbacks.remove(parse)
            gc.set_threshold(*thresholds)

    return call


def test_loading_while_another_thread_parses(expected, interrupted):
    assert_same(forward(interrupted(bittrue.load, "v2/m.py", "q.pt", X), X), expected[2])
    assert gc.isenabled()


@pytest.mark.parametrize("order", "CF")
def test_reading_an_array_while_another_thread_parses(order, tmp_path, interrupted):
    np.save(tmp_path / "x.npy", np.asarray(X, order=order))
    assert_same(interrupted(lambda: list(arrays.pick(tmp_path / "x.npy", "input")[0].pieces(1))), [X[:1], X[1:]])


def test_golden_sets_while_another_thread_parses(expected, interrupted):
    folders = (f"golden{index}" for index in range(2))
    options = {"checkpoint": "q.pt", "args": {"pretrained": (False, 0)}}
    interrupted(lambda: bittrue.golden.record("v1/m.py", X, next(folders), **options))
    assert interrupted(bittrue.golden.check, "golden1")


def test_a_collector_that_is_off_stays_off(expected):
    gc.disable()
    try:
        bittrue.load("v1/m.py", "q.pt", X)
        assert not gc.isenabled()
    finally:
        gc.enable()


def test_other_threads_keep_their_standard_output(expected, capsys):
    threaded = "import threading\nprint('own')\nt = threading.Thread(target=print, args=['other'])\nt.start()\nt.join()"
    write({"v1/m.py": Path("v1/m.py").read_text() + threaded})
    capsys.readouterr()
    bittrue.load("v1/m.py", "q.pt", X)
    assert tuple(capsys.readouterr()) == ("other\n", "own\n")


@pytest.mark.parametrize("module", ["blocks", "parts.blocks"])
def test_a_neighbour_comes_before_the_scripts_module_of_that_name(module, expected, monkeypatch):
    for axis in (1, 2):
        model = MODEL.format(imports=f"from {module} import Block")
        write({f"v{axis}/m.py": model, f"v{axis}/parts/blocks.py": BLOCK.format(axis=axis)})
    monkeypatch.syspath_prepend("v1")
    try:
        __import__(module)
        own = sys.modules[module]
        assert_same(forward(bittrue.load("v2/m.py", "q.pt", X), X), expected[2])
        assert sys.modules[module] is own
    finally:
        for name in ("blocks", "parts", "parts.blocks"):
            sys.modules.pop(name, None)


@pytest.mark.parametrize("marked", [[], ["zoo/nets"], ["zoo", "zoo/nets"], [".", "zoo", "zoo/nets"]])
def test_relative_imports_in_a_nested_package(marked, expected):
    write({"zoo/nets/m.py": MODEL.format(imports="from ..base import *"), "zoo/base.py": BLOCK.format(axis=2)})
    write({f"{folder}/__init__.py": "" for folder in marked})
    assert_same(forward(bittrue.load("zoo/nets/m.py", "q.pt", X), X), expected[2])
    assert "zoo" not in sys.modules


def test_a_loaded_model_can_be_pickled(expected):
    write({"net.yaml": "layers:\n  - {op: conv2d, kernel_size: 1x1, pad: 0}\n"})
    models = [bittrue.load(name, "q.pt", X) for name in ("v1/m.py", "v2/m.py", "net.yaml")]
    for model in models:
        for twin in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model), copy.copy(model)):
            assert type(twin) is type(model)
            assert_same(bittrue.Simulator(twin, X).run(X), forward(model, X))
    torch.save([models, X], "models.pt")
    Path("v2").rename("gone")
    code = """
        import bittrue, torch
        models, x = torch.load("models.pt", weights_only=False)
        print([y.tolist() for y in bittrue.Simulator(models[1], x).run(x)])
    """
    assert python(code).strip() == str([y.tolist() for y in expected[2]])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_engines_in_a_forked_worker(demo):
    code = """
        import bittrue, numpy, torch
        torch.set_num_threads(2)
        x = numpy.load("inputs.npy")
        model = bittrue.load("model.py", "quantized.pth.tar", x)
        for engine, threads in [("torch", None), ("torch", 2), ("onnxruntime", 2), ("numpy", None)]:
            simulator = bittrue.Simulator(model, x, engine, threads=threads)
            (expected,) = simulator.run(x)
            options = {"num_workers": 1, "timeout": 40, "multiprocessing_context": "fork"}
            (found,) = torch.utils.data.DataLoader([0], collate_fn=lambda _: simulator.run(x)[0], **options)
            assert (found == expected).all()
    """
    python(code)


@pytest.mark.skipif(sys.platform != "linux", reason="the peak of memory is read from Linux")
def test_a_huge_input_takes_no_memory(demo):
    head = "import ai8x, torch\nfrom torch import nn\n\ndef net(dimensions):\n    conv = ai8x.Conv2d(1, 60, 3)\n"
    write(
        {
            "plain.py": head + "    return nn.Sequential(conv, ai8x.Conv2d(60, 60, 3), nn.Flatten())",
            "sized.py": head + "    return nn.Sequential(conv, nn.Flatten(), ai8x.Linear(60 * dimensions[0] ** 2, 10))",
            "tried.py": head + "    conv(torch.empty(1, 1, *dimensions))\n    return conv",
            "net.yaml": "layers:\n  - {op: conv2d, out_channels: 60}\n",
        }
    )
    use()
    layers = randomize(torch.nn.Sequential(ai8x.Conv2d(1, 60, 3), ai8x.Conv2d(60, 60, 3)))
    torch.save(layers.state_dict(), "plain.pt")
    code = """
        import contextlib, io, re, resource
        from bittrue.cli import main
        resource.setrlimit(resource.RLIMIT_AS, (2**33, 2**33))
        for command, status, words in [
            ("inspect plain.py", 1, "60x7996x7996"),
            ("inspect net.yaml", 1, "60x8000x8000"),
            ("inspect model.py", 2, "takes 128 features"),
            ("inspect sized.py", 2, "limit of 67,108,864"),
            ("inspect tried.py", 2, "limit of 67,108,864"),
            ("export plain.py -c plain.pt -o x.onnx", 2, "limits for running it are 536,870,912 and 67,108,864"),
        ]:
            with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.redirect_stderr(text):
                found = main([*command.split(), "--input-shape", "1,8000,8000"])
            assert (found, words in text.getvalue()) == (status, True), (command, text.getvalue())
        print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
    """
    assert int(python(code)) < 2**20  # KiB
