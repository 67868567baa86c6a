"""Standard int8 files in each engine, beside tflite-micro and XNNPACK: python benchmarks/standard_int8.py"""

import contextlib
import functools
import statistics
from collections.abc import Callable
from pathlib import Path

import numpy as np
from harness import SHARED, at_peak, cpu, interleaved, micro_runner, show

import bittrue
from bittrue.graph.model import Model
from bittrue.simulator.engines.litert.session import Session
from bittrue.simulator.engines.native import paths

BATCH = 16
ENGINES = ["native", "onnxruntime"]
PEERS = ["tflite-micro", "XNNPACK"]


def contenders(path: Path, model: Model) -> dict[str, Callable[[], object]]:
    """All on one thread, with the engines' outputs checked first."""
    x = np.random.default_rng(0).integers(-128, 128, (BATCH, *model.input_shapes[0]), np.int8)
    on_micro = micro_runner(path)
    rows = list(x[:, None])
    expected = np.concatenate([*map(on_micro, rows)])
    found: dict[str, Callable[[], object]] = {"tflite-micro": lambda: [*map(on_micro, rows)]}
    for engine in ENGINES:
        simulator = bittrue.Simulator(model, engine=engine, threads=1)
        if not np.array_equal(simulator.run(x)[0], expected):
            raise SystemExit(f"{path.stem}: {engine} gives wrong outputs, so it is not timed.")
        found[engine] = functools.partial(simulator.run, x)
    with contextlib.suppress(ValueError, RuntimeError):  # LiteRT refuses some files, and a batch for some more
        single, batched = (Session(path.read_bytes(), 1) for _ in range(2))
        found["XNNPACK"] = lambda: [single.run([row]) for row in rows]
        if batched.run([x])[0].shape == expected.shape:
            found["XNNPACK, batched"] = functools.partial(batched.run, [x])
    return found


def main() -> None:
    rows, ratios = [], dict[str, list[float]]()
    peak, products = at_peak(1)
    for path in sorted((SHARED / "int8").glob("*.tflite")):
        model = bittrue.load(path)
        times = interleaved(contenders(path, model) | {"peak": peak})
        if "XNNPACK, batched" in times:  # it counts at the faster of its two ways
            times["XNNPACK"] = min(times["XNNPACK"], times["XNNPACK, batched"])
        own = {f"{peer} / native": times[peer] / times["native"] if peer in times else None for peer in PEERS}
        own["share of peak"] = BATCH * model.graph.multiplications / times["native"] * times["peak"] / products
        milliseconds = [1000 * times[name] if name in times else "refused" for name in PEERS + ENGINES]
        rows.append([path.stem, *milliseconds, *(x or "" for x in own.values())])
        for name, ratio in own.items():
            ratios.setdefault(name, []).extend([ratio] if ratio else [])
    if not rows:
        print(f"{SHARED / 'int8'} is absent, so no standard int8 network is measured.")
        return
    for title, summary in (("geometric mean", statistics.geometric_mean), ("worst", min)):
        rows.append([title, *[""] * len(PEERS + ENGINES), *map(summary, ratios.values())])
    title = f"Milliseconds for {BATCH} inputs, on {cpu()}, path {paths.chosen().name}"
    show(title, ["", *PEERS, *ENGINES, *ratios], rows)


if __name__ == "__main__":
    main()
