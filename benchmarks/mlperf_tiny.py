"""MLPerf Tiny's architectures, trained on resized digits, and converted: python benchmarks/mlperf_tiny.py"""

import copy
import logging
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from harness import show
from onnxruntime import quantization
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional

import bittrue

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from helpers.common import run_onnx
from helpers.conversion import MLPERF, decibels, onnx_file, worst_decibels

HELD_OUT, CALIBRATION, EPOCHS = 450, 64, 15


def digits(shape: tuple[int, ...]) -> tuple[torch.Tensor, torch.Tensor]:
    data, order = load_digits(), torch.randperm(1797)
    images = torch.tensor(data.images[:, None] / 8 - 1).float()[order]
    resized = functional.interpolate(images, shape[1:] or (32, 20), mode="bilinear")
    return resized.expand(-1, *shape) if shape[1:] else resized.flatten(1), torch.tensor(data.target)[order]


def trained(model: nn.Module, x: torch.Tensor, y: torch.Tensor) -> nn.Module:
    batches = [rows for _ in range(EPOCHS) for rows in torch.randperm(len(x)).split(32)]
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, len(batches))
    for rows in batches:
        optimizer.zero_grad()
        found = model(x[rows])
        is_classifier = x.ndim > 2
        loss = (
            functional.cross_entropy(found, y[rows] % found.shape[1])
            if is_classifier
            else functional.mse_loss(found, x[rows])
        )
        loss.backward()
        optimizer.step()
        schedule.step()
    return model.eval()


def with_statistics(model: nn.Module, x: torch.Tensor) -> nn.Module:
    """Random weights, and batch normalization that fits them. Each such layer amplifies the noise before it."""
    for module in model.modules():
        module.momentum = None
    with torch.no_grad():
        model.train()(x[:256])
    return model.eval()


def measured(model: nn.Module, x: torch.Tensor, device: str) -> Any:
    result = bittrue.convert(model, [x[-CALIBRATION:]], device)
    with tempfile.TemporaryDirectory() as folder:
        result.save(folder, x)
        if device != "tflite-micro" and not Path(folder, "network.yaml").exists():
            return "does not fit"
    encoded = result.encode(x[:HELD_OUT])
    return float(worst_decibels(model, result, x[:HELD_OUT], bittrue.Simulator(result.model, encoded).run(encoded)))


def by_runtime(model: nn.Module, x: torch.Tensor) -> float:
    """The same figure for ONNX Runtime's quantizer, per channel."""

    class Reader(quantization.CalibrationDataReader):
        batches = iter([{"x": x[-CALIBRATION:].numpy()}])

        def get_next(self) -> Any:
            return next(self.batches, None)

    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        plain, qdq = onnx_file(model, x, Path(folder, "float.onnx"), free_batch=True), Path(folder, "qdq.onnx")
        quantization.quantize_static(plain, qdq, Reader(), per_channel=True)
        return float(decibels(model(x[:HELD_OUT]).numpy(), run_onnx(qdq, x[:HELD_OUT].numpy(), optimize=False)[0]))


def main() -> None:
    warnings.simplefilter("ignore", bittrue.BittrueWarning)
    logging.disable(logging.WARNING)  # the quantizer's advice
    rows, devices = [], ["tflite-micro", "MAX78000", "MAX78002"]
    for name, (make, shape) in MLPERF.items():
        torch.manual_seed(0)
        (x, y), fresh = digits(shape), make()
        models = trained(copy.deepcopy(fresh), x[HELD_OUT:], y[HELD_OUT:]), with_statistics(fresh, x)
        for title, model in zip((name, f"{name}, untrained"), models):
            rows.append([title, *(measured(model, x, device) for device in devices), by_runtime(model, x)])
    show("Signal to noise of the output on held-out inputs, dB", ["", *devices, "ONNX Runtime's quantizer"], rows)


if __name__ == "__main__":
    main()
