"""Timing side by side, and the networks and the reference that the benchmarks use."""

import contextlib
import ctypes
import functools
import importlib.util
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

import bittrue
from bittrue.importer.checkpoint.reader import read_checkpoint
from bittrue.importer.model_file import factories
from bittrue.simulator.engines.native import paths

SHARED = Path(os.environ.get("BITTRUE_SHARED", Path(__file__).parents[2] / "shared"))
DEMO = Path(bittrue.__file__).parent / "demo_data"


def cpu() -> str:
    with contextlib.suppress(OSError, KeyError):
        lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
        facts = {key.strip(): value.strip() for key, _, value in lines}
        wanted = ("avx2", "avx512f", "avx_vnni", "avx512_vnni", "amx_int8", "asimddp", "i8mm")
        found = [flag for flag in wanted if flag in facts.get("flags", facts.get("Features", "")).split()]
        return f"{facts['model name']} ({', '.join(found)})"
    return f"{platform.processor()} ({torch.backends.cpu.get_cpu_capability()})"


@functools.cache
def _bare_loop() -> Callable[[int], float]:
    source = Path(paths.__file__).parent / "kernels" / f"{paths.chosen().name.replace('-', '_')}.c"
    with tempfile.TemporaryDirectory() as folder:
        options = ["-O2", "-shared", "-fPIC", f'-DPATH_SOURCE="{source}"', "-o", f"{folder}/peak.so"]
        subprocess.run(["cc", Path(__file__).with_name("peak.c"), *options], check=True)
        loop = ctypes.CDLL(f"{folder}/peak.so").multiply
    loop.argtypes, loop.restype = [ctypes.c_long], ctypes.c_double
    return loop


def at_peak(threads: int) -> tuple[Callable[[], object], float]:
    """A contender that runs the path's 8-bit multiplication bare on each thread, and the products of one call."""
    loop, pool, rounds = _bare_loop(), ThreadPoolExecutor(threads), [2_000_000] * threads
    return lambda: list(pool.map(loop, rounds)), sum(map(loop, rounds))


def _await_quiet() -> None:
    """Until the last contender's threads stop spinning, for a second at most. NumPy's go on for over 0.1 s."""
    for _ in range(50):
        before = time.process_time()
        time.sleep(0.02)
        if time.process_time() - before < 0.005:
            return


def interleaved(contenders: Mapping[str, Callable[[], object]], rounds: int = 5) -> dict[str, float]:
    """The median seconds a call. Each round gives every contender a turn, so that all meet the same machine."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            _await_quiet()
            turn: list[float] = []
            while sum(turn) < 0.04:
                start = time.perf_counter()
                call()
                turn.append(time.perf_counter() - start)
            times[name].append(statistics.median(turn))
    return {name: statistics.median(found) for name, found in times.items()}


def least_cpu_time(contenders: Mapping[str, Callable[[], object]], rounds: int = 20) -> dict[str, float]:
    """The least CPU seconds that a call takes, for contenders that stay on one thread. Other load moves it little."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            for _ in range(5):  # the later calls of a turn find the cache warm
                start = time.thread_time()
                call()
                times[name].append(time.thread_time() - start)
    return {name: min(found) for name, found in times.items()}


def peak_memory(call: Callable[[], object]) -> float:
    """By how many MB the process grows during a first call, where Linux tells."""

    def status(key: str) -> float:
        return float(Path("/proc/self/status").read_text().partition(f"{key}:")[2].split()[0]) / 1000

    try:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    except (OSError, AttributeError):
        call()
        return float("nan")
    before = status("VmRSS")
    call()
    return status("VmHWM") - before


@functools.cache
def reference() -> ModuleType | None:
    """The vendor's layer library, if it is at hand."""
    path = SHARED / "reference" / "ai8x.py"
    if not path.is_file():
        return None
    sys.path.append(str(path.parent))
    spec = importlib.util.spec_from_file_location("reference_ai8x", path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@dataclass(frozen=True)
class Network:
    name: str
    folder: Path
    options: dict[str, Any]

    @property
    def sample(self) -> np.ndarray:
        return np.load(self.folder / "sample.npy")[None]

    def load(self) -> nn.Module:
        return bittrue.load(self.folder / "model.py", self.folder / "quantized.pth.tar", self.sample, **self.options)

    def build_with(self, library: Any, simulate: bool) -> nn.Module:
        """The model on either layer library: quantized in simulate mode, or else at the start of QAT."""
        library.set_device(87 if self.options.get("device") == "MAX78002" else 85, simulate, False, verbose=False)
        checkpoint, path = read_checkpoint(self.folder / "quantized.pth.tar"), self.folder / "model.py"
        shape = self.sample.shape
        inferred = {
            "num_classes": len(checkpoint.state[checkpoint.layers[-1] + "op.weight"]),
            "num_channels": shape[1],
            "dimensions": (*shape[2:], 1)[:2],
            "bias": checkpoint.layers[0] + "op.bias" in checkpoint.state,
        }
        with factories.imported(path, {"ai8x": library}) as module:
            model = factories.build(
                getattr(module, checkpoint.arch or ""), path, inferred, self.options.get("args", {})
            )
        library.fuse_bn_layers(model)
        library.initiate_qat(
            model, {"weight_bits": 8, "shift_quantile": checkpoint.flag(checkpoint.layers[0], "shift_quantile", 1)}
        )
        if simulate:
            model.load_state_dict(checkpoint.state, strict=False)
            library.update_model(model)
        return model.train(not simulate)


def micro_runner(path: Path) -> Callable[[np.ndarray], np.ndarray]:
    """A function that runs one input on the tflite-micro package, and returns the first output."""
    runtime = importlib.import_module("tflite_micro.python.tflite_micro.runtime")
    micro = runtime.Interpreter.from_file(str(path), arena_size=2**24)

    def run(row: np.ndarray) -> np.ndarray:
        micro.set_input(row, 0)
        micro.invoke()
        return micro.get_output(0).copy()

    return run


def networks(names: list[str]) -> list[Network]:
    listing = SHARED / "networks" / "cases.json"
    cases = json.loads(listing.read_text()) if listing.is_file() else {}
    if not cases:
        print(f"{SHARED} is absent, so only the demo's network is measured, and not against the vendor's library.")
    found = [
        *(Network(name, listing.parent / name, options) for name, options in cases.items()),
        Network("demo", DEMO, {}),
    ]
    return [network for network in found if not names or network.name in names]


def show(title: str, headings: list[str], rows: list[list[Any]]) -> None:
    """A table in Markdown, ready for the docs."""
    cells = [
        headings,
        *(
            [
                f"{x:.3g}" if isinstance(x, float) and x < 1000 else f"{x:.0f}" if isinstance(x, float) else str(x)
                for x in row
            ]
            for row in rows
        ),
    ]
    widths = [max(map(len, column)) for column in zip(*cells)]
    cells.insert(1, ["-" * width for width in widths])
    print(
        f"\n{title}\n", *("| " + " | ".join(map(str.rjust, row, widths)) + " |" for row in cells), sep="\n", flush=True
    )
