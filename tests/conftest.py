import os
import shutil
from collections import Counter

import pytest
import torch

from bittrue.cli import main
from bittrue.layers import setting

from helpers.common import DATA, ROOT

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # the workers have a core each


@pytest.hookimpl(tryfirst=True)  # ahead of the selection by -m
def pytest_collection_modifyitems(items):
    """Of a test that is marked `sampled(every=n)`, all but every nth case are slow."""
    cases_so_far = Counter()
    for item in items:
        marker = item.get_closest_marker("sampled")
        if marker is None:
            continue
        if cases_so_far[item.function] % marker.kwargs["every"]:
            item.add_marker(pytest.mark.slow)
        cases_so_far[item.function] += 1


@pytest.fixture(autouse=True)
def _fresh_process_state(monkeypatch):
    monkeypatch.setattr(setting, "_process_wide", None)
    torch.manual_seed(0)


@pytest.fixture
def fastest_cuda_kernels():
    """TF32, and whichever algorithm is the quickest."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=True):
        yield
    torch.set_float32_matmul_precision(before)


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and checks its exit status."""

    def run(*arguments, status=0):
        capsys.readouterr()
        found = main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert found == status, printed.out + printed.err
        assert "unexpected" not in printed.err or "keyword" in printed.err, printed.err
        return printed

    return run


@pytest.fixture
def demo(tmp_path, monkeypatch):
    """A working directory with the demo's files, under a name with a space and an accent. Gives its arguments."""
    folder = tmp_path / "mes modèles"
    shutil.copytree(ROOT / "api" / "demo_data", folder, ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.chdir(folder)
    return ["model.py", "-c", "quantized.pth.tar", "--sample", "sample.npy"]


@pytest.fixture
def case(tmp_path, monkeypatch):
    """Gives a function that enters a copy of one of the folders in data/cases."""

    def enter(name):
        monkeypatch.chdir(shutil.copytree(DATA / "cases" / name, tmp_path / name))

    return enter
