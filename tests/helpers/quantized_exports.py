"""Exports of quantized ONNX files and of single kernels, with their answers, for plain ONNX Runtime on any CPU.

As a script, `quantized_exports.py JOBS RESULTS` runs the pickled jobs. It then imports nothing of bittrue's.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import onnxruntime

FOLDER = Path(__file__).parents[1] / "data" / "onnx-quantized"
NAMES = sorted(path.stem for path in FOLDER.glob("*.onnx"))
LEVELS = list(onnxruntime.GraphOptimizationLevel.__members__)


def run_plainly(content, batch, level="ORT_ENABLE_ALL"):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.__members__[level]
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    return session.run(None, {port.name: x for port, x in zip(session.get_inputs(), batch, strict=True)})


def answers(name):
    """A file's inputs and outputs, which were recorded in ONNX Runtime on a CPU with VNNI."""
    with np.load(FOLDER / "answers.npz") as recorded:
        return [recorded["flat/input" if name.startswith("conv1d") else "image/input"]], [recorded[f"{name}/expected"]]


def jobs_and_answers(folder, seeds):
    """The arguments of `run_plainly` and the right outputs, by (kind, name, level). `folder` is for the exports."""
    import bittrue
    from bittrue.exporter.onnx.integer import writer

    from helpers.float_kernels import KERNELS, kernel_case

    jobs, expected = {}, {}

    def add(kind, name, content, batch, outputs, levels):
        for level in levels:
            jobs[kind, name, level], expected[kind, name, level] = (content, batch, level), outputs

    both_ends = ["ORT_DISABLE_ALL", "ORT_ENABLE_ALL"]
    for name in NAMES:
        source = FOLDER / f"{name}.onnx"
        add("original", name, source.read_bytes(), *answers(name), ["ORT_ENABLE_ALL"])
        for mode, levels in (("integer", LEVELS), ("full", ["ORT_ENABLE_ALL"])):
            path = bittrue.export(bittrue.load(source), None, folder / f"{name}.{mode}.onnx", mode).path
            add(mode, name, path.read_bytes(), *answers(name), levels)
    for kernel in KERNELS:
        for seed in seeds:
            graph, batch, outputs = kernel_case(kernel, seed)
            add("kernel", f"{kernel} {seed}", writer.build(graph).SerializeToString(), batch, outputs, both_ends)
    return jobs, expected


def wrong_ones(results, expected):
    """The keys of the exports that differ, and the names of the originals that do."""
    wrong = [key for key in expected if not all(map(np.array_equal, results[key], expected[key]))]
    return [key for key in wrong if key[0] != "original"], [key[1] for key in wrong if key[0] == "original"]


if __name__ == "__main__":
    jobs = pickle.loads(Path(sys.argv[1]).read_bytes())
    Path(sys.argv[2]).write_bytes(pickle.dumps({key: run_plainly(*arguments) for key, arguments in jobs.items()}))
