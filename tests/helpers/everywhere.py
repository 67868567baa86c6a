"""A standard int8 model's results from all that claims to be exact."""

import onnxruntime

import bittrue
from bittrue.simulator.engines.registry import ENGINES


def results_everywhere(model, inputs, folder):
    """The first output from each engine and from each exact export, by name.

    The engine `litert` is left out: LiteRT's kernels have a rounding of their own, so it refuses any multiplier.
    """
    results = {name: bittrue.Simulator(model, engine=name).run(inputs)[0] for name in ENGINES if name != "litert"}
    feed = {f"input{index}": x for index, x in enumerate(inputs)}
    for mode in ("full", "integer"):
        path = bittrue.export(model, None, folder / f"{mode}.onnx", mode).path
        results[f"mode {mode}"] = onnxruntime.InferenceSession(path).run(None, feed)[0]
    again = bittrue.load(bittrue.export(model, None, folder / "again.tflite").path)
    results["mode tflite"] = bittrue.Simulator(again).run(inputs)[0]
    return results
