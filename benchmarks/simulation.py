"""Simulation beside the reference and beside float inference: python benchmarks/simulation.py [NETWORK ...]"""

import argparse
import importlib.util
import logging
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from harness import Network, at_peak, cpu, interleaved, networks, peak_memory, reference, show

import bittrue
from bittrue.files import onnx_sessions
from bittrue.layers.capture.captured import capture
from bittrue.layers.capture.tracing import tensors_in
from bittrue.simulator.engines.alignment import Preferences, align
from bittrue.simulator.engines.native import paths

HAS_LITERT = importlib.util.find_spec("ai_edge_litert") is not None
RATIOS = {  # name: (the slower, the faster)
    "reference / default": ("reference", "native"),
    "float / default": ("float", "native"),
    "onnxruntime / default": ("onnxruntime", "native"),
    "reference / simulate": ("reference", "simulate"),
}
Contenders = dict[str, Callable[[], Any]]


def timed(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def exports(network: Network, model: torch.nn.Module, folder: Path) -> list[Any]:
    row: list[Any] = [network.name]
    for mode in ("full", "simplified", "integer", *(["tflite"] if HAS_LITERT else [])):
        seconds, file = timed(lambda mode=mode: bittrue.export(model, network.sample, folder / mode, mode))
        row.append(f"{file.size / 1000:.0f} KB, {seconds:.2f} s")
    if vendor := reference():
        theirs = network.build_with(vendor, simulate=True)
        vendor.onnx_export_prep(theirs)
        example, path = (torch.tensor(network.sample).float(),), folder / "reference.onnx"
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            seconds, _ = timed(lambda: torch.onnx.export(theirs, example, path, verbose=False, external_data=False))
        row.append(f"{path.stat().st_size / 1000:.0f} KB, {seconds:.2f} s")
    return row


def contenders(network: Network, model: torch.nn.Module, x: np.ndarray, folder: Path, engines: list[str]) -> Contenders:
    """All get the same float32 values, so the engines' times include checking and converting them."""
    tensor, found = torch.from_numpy(x), {}
    if vendor := reference():
        theirs = network.build_with(vendor, simulate=True)
        found["reference"] = lambda: tensors_in(theirs(tensor))
    floating = onnx_sessions.session(onnx.load(folder / "simplified"), torch.get_num_threads())
    found["float"] = lambda: floating.run(None, {"input0": x})
    found["simulate"] = lambda: tensors_in(model(tensor))
    for engine in engines:
        simulator = bittrue.Simulator(model, x, engine)
        found[engine] = lambda simulator=simulator: simulator.run(x)
    return found


def check(name: str, found: Contenders, expected: list[np.ndarray]) -> None:
    """Ours must be exact. The other two are not, and must at least compute the same network."""
    for contender, call in found.items():
        for actual, wanted in zip(call(), expected, strict=True):
            if contender in ("reference", "float"):
                right = np.corrcoef(np.ravel(actual), wanted.ravel())[0, 1] > 0.9
            else:
                right = np.array_equal(actual, wanted)
            if not right:
                raise SystemExit(f"{name}: {contender} gives wrong outputs, so it is not timed.")


def measure(network: Network, batch: int, model: torch.nn.Module, folder: Path, engines: list[str]) -> dict[str, Any]:
    sample = network.sample
    noise = np.random.default_rng(0).integers(-16, 17, (batch, *sample.shape[1:]))
    x = (sample + noise).clip(-128, 127).astype(np.float32)
    found = contenders(network, model, x, folder, engines)
    memory = {name: peak_memory(call) for name, call in found.items()}
    check(network.name, found, bittrue.Simulator(model, x, "numpy").run(x))
    found["peak"], products = at_peak(torch.get_num_threads())
    seconds = interleaved(found)
    needed = align(capture(model, [sample.shape[1:]]).graph, Preferences(1, 1, False))  # without unused channels
    rate = batch * needed.multiplications / seconds["native"] / 1e9
    ratios = {name: seconds[slow] / seconds[fast] for name, (slow, fast) in RATIOS.items() if slow in seconds}
    ratios["share of peak"] = rate * 1e9 * seconds.pop("peak") / products
    return {"name": network.name, "seconds": seconds, "memory": memory, "rate": rate, "ratios": ratios}


def report(batch: int, results: list[dict[str, Any]]) -> None:
    names, ratios = list(results[0]["seconds"]), list(results[0]["ratios"])
    rows = [[x["name"], *(1000 * s for s in x["seconds"].values()), x["rate"], *x["ratios"].values()] for x in results]
    real = [x["ratios"] for x in results if x["name"] != "demo"]
    for title, summary in (("geometric mean", statistics.geometric_mean), ("worst", min)) if real else ():
        rows.append([title, *[""] * (len(names) + 1), *(summary([x[ratio] for x in real]) for ratio in ratios)])
    show(f"Batch {batch}: milliseconds. The summaries leave out the demo.", ["", *names, "GMAC/s", *ratios], rows)
    if batch > 1:
        show(f"Batch {batch}: peak memory, MB", ["", *names], [[x["name"], *x["memory"].values()] for x in results])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*")
    parser.add_argument("--quick", action="store_true", help="only the two fast engines, and no table of exports")
    options = parser.parse_args()
    logging.disable(logging.WARNING)  # torch's exporter lists the packages that are not installed
    engines = ["native", "onnxruntime", *([] if options.quick else ["torch", "numpy", *["litert"] * HAS_LITERT])]
    print(
        f"{cpu()}, path {paths.chosen().name}, {torch.get_num_threads()} threads",
        "" if reference() else "\nThe reference is absent.",
    )
    results: dict[int, list[dict[str, Any]]] = {1: [], 64: []}
    files = []
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        folder = Path(scratch)
        if not options.quick:
            exports(demo := networks(["demo"])[0], demo.load(), folder)  # gets the imports done
        for network in networks(options.networks):
            model = network.load()
            if options.quick:
                bittrue.export(model, network.sample, folder / "simplified", "simplified")
            else:
                files.append(exports(network, model, folder))
            for batch, rows in results.items():
                rows.append(measure(network, batch, model, folder, engines))
    for batch, rows in results.items():
        report(batch, rows)
    if files:
        modes = ["full", "simplified", "integer", *(["tflite"] if HAS_LITERT else []), "reference"]
        show("Exports. Ours include their check against simulate mode.", ["", *modes][: len(files[0])], files)


if __name__ == "__main__":
    main()
