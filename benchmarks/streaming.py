"""How `bittrue evaluate` grows with the data: python benchmarks/streaming.py"""

import contextlib
import io
import tempfile
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import numpy as np
from harness import DEMO, interleaved, show

from bittrue.cli import main as bittrue


def command(folder: Path, repeats: int) -> Callable[[], None]:
    inputs, labels = folder / f"x{repeats}.npy", folder / f"y{repeats}.npy"
    np.save(inputs, np.tile(np.load(DEMO / "inputs.npy").astype(np.int64), (repeats, 1, 1, 1)))
    np.save(labels, np.tile(np.load(DEMO / "labels.npy"), repeats))
    arguments = [
        "evaluate",
        DEMO / "model.py",
        "-c",
        DEMO / "quantized.pth.tar",
        "--inputs",
        inputs,
        "--labels",
        labels,
    ]

    def run() -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            if bittrue(list(map(str, arguments))):
                raise SystemExit("evaluate failed")

    return run


def allocated(run: Callable[[], None]) -> float:
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        runs = {f"{450 * repeats:,} inputs": command(Path(folder), repeats) for repeats in (40, 400)}
        seconds = interleaved(runs, rounds=3)
        rows: list[list] = [[name, seconds[name], allocated(run)] for name, run in runs.items()]
    rows.append(["ratio", *(large / small for small, large in zip(rows[0][1:], rows[1][1:]))])
    show("`evaluate` on the demo's network", ["", "seconds", "peak allocated, MB"], rows)


if __name__ == "__main__":
    main()
