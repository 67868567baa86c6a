"""Exporting leaves the rest of a program alone: its threads, its warnings, its output and its privacy."""

import os
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import bittrue
from bittrue.layers.arithmetic import kernels

from helpers.common import ROOT, noise, small_net

X = noise(2, 3, 8, 8)


def test_threads_export_at_once_what_each_would_alone(tmp_path):
    models = [small_net(seed=seed) for seed in range(4)] * 2

    def export(index):
        return bittrue.export(models[index], X, tmp_path / f"{index}.onnx", "full").path.read_bytes()

    alone, filters = list(map(export, range(8))), list(warnings.filters)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(export, range(8))) == alone
    assert warnings.filters == filters


def test_another_thread_keeps_its_warnings_and_its_filters(tmp_path):
    def meanwhile():
        warnings.warn("from another thread", stacklevel=1)
        warnings.filterwarnings("error", "set meanwhile")

    def tail(y):
        if torch.jit.is_tracing():
            warnings.warn("from the trace", stacklevel=1)
            thread = threading.Thread(target=meanwhile)
            thread.start()
            thread.join()
        return y

    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        bittrue.export(small_net(tail), X, tmp_path / "net.onnx", "full")
        assert [str(warning.message) for warning in seen] == ["from another thread"]
        with pytest.raises(UserWarning):
            warnings.warn("set meanwhile", stacklevel=1)


def test_a_thread_does_not_turn_nnpack_on_under_another(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    entered, left, before = threading.Event(), threading.Event(), torch._C._get_nnpack_enabled()

    def second():
        with kernels.plain_sums(torch.zeros(1)):
            entered.set()
            left.wait()
            return torch._C._get_nnpack_enabled()

    with ThreadPoolExecutor(1) as pool:
        with kernels.plain_sums(torch.zeros(1)):
            inside = pool.submit(second)
            entered.wait(0.2)
        left.set()
        assert not inside.result()
    assert torch._C._get_nnpack_enabled() == before


@pytest.mark.slow
def test_a_failed_export_prints_nothing():
    """In a process of its own, as C++ may hold its output back until the end."""
    script = """
import bittrue, torch
from helpers import common
try:
    bittrue.export(common.small_net(torch.special.bessel_j0), common.noise(2, 3, 8, 8), "never.onnx", "full")
except bittrue.BittrueError as error:
    print("If the cause is special_bessel_j0" in str(error))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT / "tests", capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("True\n", "")


def last_words(script, choice):
    environment = {key: value for key, value in os.environ.items() if key != "ORT_DISABLE_TELEMETRY"}
    environment |= {"ORT_DISABLE_TELEMETRY": choice} if choice else {}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)
    return done.stdout.strip()


@pytest.mark.parametrize(("choice", "found"), [(None, "1"), ("0", "0")])
@pytest.mark.parametrize("imports", ["bittrue.files.onnx_sessions", "bittrue, onnxsim"])
def test_telemetry_is_settled_before_onnx_runtime_is_imported(imports, choice, found):
    """The process ends at that import, so nothing is sent whatever the setting."""
    script = f"""
import os, sys
class Watch:
    def find_spec(self, name, *_):
        if name == "onnxruntime":
            print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
            os._exit(0)
sys.meta_path.insert(0, Watch())
import {imports}
"""
    assert last_words(script, choice) == found


@pytest.mark.parametrize(("choice", "found"), [(None, "off"), ("0", "")])
def test_a_runtime_that_was_imported_first_is_told_to_stop(choice, found):
    script = """
import sys, types
sys.modules["onnxruntime"] = types.SimpleNamespace(disable_telemetry_events=lambda: print("off"))
import bittrue.files.onnx_sessions
"""
    assert last_words(script, choice) == found
