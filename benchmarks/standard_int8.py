"""Standard int8 files in each engine, beside tflite-micro and XNNPACK: python benchmarks/standard_int8.py"""

import contextlib
import functools
import importlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
from harness import SHARED, cpu, interleaved, show

import bittrue
from bittrue.simulator.engines.litert.session import Session

COLUMNS = ["tflite-micro", "XNNPACK", "onnxruntime", "numpy"]


def contenders(path: Path) -> dict[str, Callable[[], object]]:
    """One input on one thread, with the engines' outputs checked first."""
    model, runtime = bittrue.load(path), importlib.import_module("tflite_micro.python.tflite_micro.runtime")
    x = np.random.default_rng(0).integers(-128, 128, (1, *model.input_shapes[0]), np.int8)
    micro = runtime.Interpreter.from_file(str(path), arena_size=2**24)

    def on_micro() -> np.ndarray:
        micro.set_input(x, 0)
        micro.invoke()
        return micro.get_output(0)

    found: dict[str, Callable[[], object]] = {"tflite-micro": on_micro}
    for engine in COLUMNS[2:]:
        simulator = bittrue.Simulator(model, engine=engine, threads=1)
        assert np.array_equal(simulator.run(x)[0], on_micro())
        found[engine] = functools.partial(simulator.run, x)
    with contextlib.suppress(ValueError):  # LiteRT refuses some files
        found["XNNPACK"] = functools.partial(Session(path.read_bytes(), 1).run, [x])
    return found


def main() -> None:
    rows = []
    for path in sorted((SHARED / "int8").glob("*.tflite")):
        times = interleaved(contenders(path))
        milliseconds = [1000 * times[name] if name in times else "refused" for name in COLUMNS]
        rows.append([path.stem, *milliseconds, times["tflite-micro"] / times["onnxruntime"]])
    if not rows:
        print(f"{SHARED / 'int8'} is absent, so no standard int8 network is measured.")
        return
    show(f"Milliseconds for one input, on {cpu()}", ["", *COLUMNS, "tflite-micro / onnxruntime"], rows)


if __name__ == "__main__":
    main()
