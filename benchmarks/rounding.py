"""What the refit of weights gains on trained depthwise networks: python benchmarks/rounding.py"""

import sys
import warnings
from pathlib import Path

import torch
from harness import show
from mlperf_tiny import CALIBRATION, HELD_OUT, digits, trained
from torch import nn

import bittrue

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from helpers.conversion import MLPERF, decibels
from helpers.rounding import nearest_integers, trained_depthwise


def measured(model: nn.Module, x: torch.Tensor, device: str) -> float:
    result = bittrue.convert(model, [x[-CALIBRATION:]], device, weight_bits=4)
    encoded = result.encode(x[:HELD_OUT])
    (found,) = result.decode(bittrue.Simulator(result.model, encoded).run(encoded))
    with torch.no_grad():
        return float(decibels(model(x[:HELD_OUT]).numpy(), found))


def main() -> None:
    warnings.simplefilter("ignore", bittrue.BittrueWarning)
    networks = {"three separable blocks": trained_depthwise()[:2]}
    for name in ("DS-CNN", "MobileNetV1"):
        make, shape = MLPERF[name]
        torch.manual_seed(0)
        x, y = digits(shape)
        networks[name] = trained(make(), x[HELD_OUT:], y[HELD_OUT:]), x
    rows = []
    for name, (model, x) in networks.items():
        for device in ("tflite-micro", "MAX78002"):
            with nearest_integers():
                nearest = measured(model, x, device)
            refitted = measured(model, x, device)
            rows.append([name, device, nearest, refitted, refitted - nearest])
    show("Signal to noise at 4 bits on held-out inputs, dB", ["", "device", "nearest", "refitted", "gain"], rows)


if __name__ == "__main__":
    main()
