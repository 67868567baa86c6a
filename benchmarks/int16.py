"""Layers on int16 in the native engine, beside tflite-micro, on one thread: python benchmarks/int16.py"""

import functools
import statistics
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from harness import cpu, least_cpu_time, micro_runner, show

import bittrue
from bittrue.files.tflite.model import Network, Operator, Tensor
from bittrue.files.tflite.writer import write_network
from bittrue.simulator.engines.native import paths

BATCH = 8


class Layer(NamedTuple):
    kind: str
    image: tuple[int, int, int]  # rows, columns and channels of the input
    window: tuple[int, int]
    outputs: int
    stride: int = 1
    bias_type: str = "int64"


LAYERS = {
    "3x3, 3 to 16 channels": Layer("CONV_2D", (32, 32, 3), (3, 3), 16),
    "3x3, 32 channels": Layer("CONV_2D", (16, 16, 32), (3, 3), 32),
    "3x3, 32 channels, int32 bias": Layer("CONV_2D", (16, 16, 32), (3, 3), 32, bias_type="int32"),
    "3x3, 128 channels, stride 2": Layer("CONV_2D", (16, 16, 128), (3, 3), 128, stride=2),
    "1x1, 64 channels": Layer("CONV_2D", (25, 5, 64), (1, 1), 64),
    "depthwise 3x3, 64 channels": Layer("DEPTHWISE_CONV_2D", (25, 25, 64), (3, 3), 64),
    "transposed 4x4, stride 2": Layer("TRANSPOSE_CONV", (8, 8, 32), (4, 4), 16, stride=2),
}


def content_of(layer: Layer) -> bytes:
    generator = np.random.default_rng(0)
    rows, columns, channels = layer.image
    is_depthwise = layer.kind == "DEPTHWISE_CONV_2D"
    is_transposed = layer.kind == "TRANSPOSE_CONV"
    shape = (1 if is_depthwise else layer.outputs, *layer.window, channels)
    sizes = [size * layer.stride if is_transposed else size // layer.stride for size in (rows, columns)]
    x = Tensor("x", (1, *layer.image), "int16")
    y = Tensor("y", (1, *sizes, layer.outputs), "int16")
    weights = Tensor.constant("weights", generator.integers(-127, 128, shape, np.int8))
    bias = Tensor.constant("bias", generator.integers(-(2**20), 2**20, layer.outputs).astype(layer.bias_type))
    scales = generator.uniform(0.001, 0.002, layer.outputs)
    x.set_quantization(0.001)
    y.set_quantization(0.004)
    weights.set_quantization(scales, axis=3 if is_depthwise else 0)
    bias.set_quantization(0.001 * scales)
    operands = (Tensor.constant("shape", np.array(y.shape, np.int32)), weights, x) if is_transposed else (x, weights)
    options = {"padding": "SAME", "strideH": layer.stride, "strideW": layer.stride}
    options |= {"depthMultiplier": 1} if is_depthwise else {}
    operator = Operator(layer.kind, (*operands, bias), (y,), options)
    return write_network(Network([*operands, bias, y], [x], [y], [operator], {}))


def seconds(path: Path) -> dict[str, float]:
    """With the engine's outputs checked first."""
    model = bittrue.load(path)
    x = np.random.default_rng(1).integers(-(2**15), 2**15, (BATCH, *model.input_shapes[0]), np.int16)
    on_micro = micro_runner(path)
    simulator = bittrue.Simulator(model, engine="native", threads=1)
    if not np.array_equal(simulator.run(x)[0], np.concatenate([*map(on_micro, x[:, None])])):
        raise SystemExit("The native engine gives wrong outputs, so it is not timed.")
    return least_cpu_time(
        {"micro": lambda: [*map(on_micro, x[:, None])], "native": functools.partial(simulator.run, x)}, 4
    )


def main() -> None:
    rows: list[list[object]] = []
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "layer.tflite"
        for name, layer in LAYERS.items():
            path.write_bytes(content_of(layer))
            times = seconds(path)
            ratios.append(times["micro"] / times["native"])
            rows.append([name, 1000 * times["micro"], 1000 * times["native"], ratios[-1]])
    rows += [["geometric mean", "", "", statistics.geometric_mean(ratios)], ["worst", "", "", min(ratios)]]
    title = f"Milliseconds for {BATCH} inputs, on {cpu()}, path {paths.chosen().name}"
    show(title, ["", "tflite-micro", "native", "tflite-micro / native"], rows)


if __name__ == "__main__":
    main()
