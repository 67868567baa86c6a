"""A stream through models with state, beside tflite-micro: python benchmarks/sequences.py [FILE.tflite ...]"""

import importlib
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from harness import SHARED, cpu, least_cpu_time, show

import bittrue
from bittrue.simulator.engines.native import paths

STEPS = 1000


def contenders(path: Path) -> dict[str, Callable[[], np.ndarray]]:
    """Both on one thread, with the outputs checked first."""
    model = bittrue.load(path, sequence=True)
    (first,) = model.graph.inputs.values()
    x = np.random.default_rng(0).integers(first.low, first.high + 1, (STEPS, *first.shape), first.dtype)
    runtime = importlib.import_module("tflite_micro.python.tflite_micro.runtime")
    micro = runtime.Interpreter.from_file(str(path), arena_size=2**24)
    simulator = bittrue.Simulator(model, engine="native", threads=1)

    def step_on_micro(row: np.ndarray) -> np.ndarray:
        micro.set_input(row, 0)
        micro.invoke()
        return micro.get_output(0).copy()

    def on_micro() -> np.ndarray:
        return np.concatenate([step_on_micro(row) for row in x[:, None]])

    def on_native() -> np.ndarray:
        return simulator.run(x)[0]

    if not np.array_equal(on_native(), on_micro()):
        raise SystemExit(f"{path.stem}: native gives wrong outputs, so it is not timed.")
    return {"tflite-micro": on_micro, "native": on_native}


def main() -> None:
    folder = SHARED / "int8-streaming"
    rows = []
    for path in [Path(name) for name in sys.argv[1:]] or sorted(folder.glob("*.tflite")):
        times = least_cpu_time(contenders(path), rounds=5)
        micro, native = times["tflite-micro"], times["native"]
        rows.append([path.stem, 1000 * micro, 1000 * native, micro / native])
    if not rows:
        print(f"{folder} is absent, so no stream is measured.")
        return
    title = f"Milliseconds for {STEPS:,} steps, on {cpu()}, path {paths.chosen().name}"
    show(title, ["", "tflite-micro", "native", "tflite-micro / native"], rows)


if __name__ == "__main__":
    main()
