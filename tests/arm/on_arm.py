"""The Arm64 side of check_arm.py, where there is no torch: `on_arm.py JOBS RESULTS`, both pickles."""

import pickle
import platform
import sys
from pathlib import Path

import onnxruntime

from bittrue.simulator.engines.native import paths
from bittrue.simulator.engines.native.backend import NativeBackend
from bittrue.simulator.engines.onnxruntime import backend, cpu

from helpers.quantized_exports import run_plainly
from helpers.random_graphs import try_seeds


def file(content, feed, optimize=True):
    """Plain ONNX Runtime, with nothing of bittrue's."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(content, options).run(None, feed)


def engine(graph, inputs, assumption=None):
    """An assumption takes the place of the engine's own trial of the CPU."""
    backend.saturating_here = (lambda: assumption) if assumption else cpu.saturating_here
    return backend.OnnxRuntimeBackend(graph, 1)(inputs)


def native(graph, inputs):
    """On the core's fastest path."""
    return NativeBackend(graph, 2)(inputs)


def seeds(numbers):
    return list(paths.supported()), try_seeds(numbers)[0]


def trial():
    return platform.machine(), cpu.saturating_here()


if __name__ == "__main__":
    source, target = map(Path, sys.argv[1:])
    functions = {
        "file": file,
        "plainly": run_plainly,
        "engine": engine,
        "native": native,
        "seeds": seeds,
        "trial": trial,
    }
    jobs = pickle.loads(source.read_bytes())
    target.write_bytes(pickle.dumps({key: functions[name](*arguments) for key, (name, *arguments) in jobs.items()}))
