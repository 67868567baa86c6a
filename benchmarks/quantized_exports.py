"""Exact exports beside their quantized originals: python benchmarks/quantized_exports.py [FILE.onnx ...]"""

import functools
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
from harness import cpu, least_cpu_time, show

import bittrue

FOLDER = Path(__file__).parents[1] / "tests" / "data" / "onnx-quantized"
BATCH = 64
LARGE_INPUT = 10_000  # values, from which a batch has 4 inputs, and there are fewer rounds


def in_plain_runtime(path: Path, x: np.ndarray) -> Callable[[], list[np.ndarray]]:
    """On one thread, with the default optimizations."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return functools.partial(session.run, None, {session.get_inputs()[0].name: x})


def measure(source: Path, folder: Path) -> list[object]:
    """For a file with one float input. The export's outputs are checked first."""
    model = bittrue.load(source)
    export = bittrue.export(model, None, folder / source.name, "integer").path
    is_large = np.prod(model.input_shapes[0]) >= LARGE_INPUT
    x = np.random.default_rng(0).standard_normal((4 if is_large else BATCH, *model.input_shapes[0]), np.float32)
    if not all(map(np.array_equal, in_plain_runtime(export, x)(), bittrue.Simulator(model).run(x))):
        raise SystemExit(f"{source.stem}: the export gives wrong outputs, so it is not timed.")
    row: list[object] = [source.stem, source.stat().st_size, export.stat().st_size / source.stat().st_size]
    for batch in (x[:1], x):
        contenders = {"original": in_plain_runtime(source, batch), "export": in_plain_runtime(export, batch)}
        times = least_cpu_time(contenders, rounds=3 if is_large else 20)
        row += [1000 * times["original"], times["export"] / times["original"]]
    return row


def main() -> None:
    sources = [Path(name) for name in sys.argv[1:]] or sorted(FOLDER.glob("*.onnx"))
    with tempfile.TemporaryDirectory() as folder:
        rows = [measure(source, Path(folder)) for source in sources]
    headings = ["", "bytes", "export", "ms, one input", "export", "ms, a batch", "export"]
    show(f"The original, and the export as a multiple of it, on {cpu()}", headings, rows)


if __name__ == "__main__":
    main()
