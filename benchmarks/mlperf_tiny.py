"""MLPerf Tiny's architectures, trained briefly on resized digits, and converted: python benchmarks/mlperf_tiny.py"""

import copy
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from harness import show
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional

import bittrue

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from convert_support import MLPERF, worst_decibels

HELD_OUT, CALIBRATION, EPOCHS = 450, 64, 6


def digits(shape: tuple[int, ...]) -> tuple[torch.Tensor, torch.Tensor]:
    data, order = load_digits(), torch.randperm(1797)
    images = torch.tensor(data.images[:, None] / 8 - 1).float()[order]
    resized = functional.interpolate(images, shape[1:] or (32, 20), mode="bilinear")
    return resized.expand(-1, *shape) if shape[1:] else resized.flatten(1), torch.tensor(data.target)[order]


def trained(model: nn.Module, x: torch.Tensor, y: torch.Tensor) -> nn.Module:
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    for rows in (rows for _ in range(EPOCHS) for rows in torch.randperm(len(x)).split(32)):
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


def main() -> None:
    warnings.simplefilter("ignore", bittrue.BittrueWarning)
    rows, devices = [], ["tflite-micro", "MAX78000", "MAX78002"]
    for name, (make, shape) in MLPERF.items():
        torch.manual_seed(0)
        (x, y), fresh = digits(shape), make()
        model = trained(copy.deepcopy(fresh), x[HELD_OUT:], y[HELD_OUT:])
        untrained = measured(with_statistics(fresh, x), x, devices[0])
        rows.append([name, *(measured(model, x, device) for device in devices), untrained])
    show("Signal to noise of the output on held-out inputs, dB", ["", *devices, "untrained, tflite-micro"], rows)


if __name__ == "__main__":
    main()
