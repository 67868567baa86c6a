"""Quantized ONNX files in the native engine, beside ONNX Runtime on each file: python benchmarks/quantized_onnx.py"""

import statistics
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
from harness import cpu, least_cpu_time, show

import bittrue
from bittrue.simulator.engines.native import paths

BATCH = 64
FOLDER = Path(__file__).parents[1] / "tests" / "data" / "onnx-quantized"


def contenders(path: Path) -> dict[str, Callable[[], object]]:
    """Both on one thread, from float32 to float32. The native engine's outputs are checked first.

    ONNX Runtime has its default optimizations. Its outputs depend on the CPU, so they are not checked.
    """
    model = bittrue.load(path)
    x = np.random.default_rng(0).standard_normal((BATCH, *model.input_shapes[0]), np.float32)
    simulator = bittrue.Simulator(model, engine="native", threads=1)
    expected = bittrue.Simulator(model, engine="numpy").run(x)
    if not all(map(np.array_equal, simulator.run(x), expected)):
        raise SystemExit(f"{path.stem}: native gives wrong outputs, so it is not timed.")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    feed = {session.get_inputs()[0].name: x}
    return {"ONNX Runtime": lambda: session.run(None, feed), "native": lambda: simulator.run(x)}


def main() -> None:
    rows, ratios = [], []
    for path in sorted(FOLDER.glob("*.onnx")):
        times = least_cpu_time(contenders(path))
        ratios.append(times["ONNX Runtime"] / times["native"])
        rows.append([path.stem, 1000 * times["ONNX Runtime"], 1000 * times["native"], ratios[-1]])
    rows.append(["geometric mean", "", "", statistics.geometric_mean(ratios)])
    rows.append(["worst", "", "", min(ratios)])
    title = f"Milliseconds for {BATCH} inputs, on {cpu()}, path {paths.chosen().name}"
    show(title, ["", "ONNX Runtime", "native", "ONNX Runtime / native"], rows)


if __name__ == "__main__":
    main()
