"""How well plain models convert.

python benchmarks/conversion.py [--device NAME] [--seeds N] [--json FILE] [--survey-only] [--normal]

The survey takes every float model of PyTorch's own quantization tests. Importing those changes global flags, so
tests run this file as a process of its own.
"""

import argparse
import inspect
import json
import math
import statistics
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

import bittrue
from bittrue.files.errors import BittrueError

CALIBRATION, HELD_OUT = 64, 256
# The shapes of one input, for the models that offer no example. The rest take 5 features.
SHAPES = {
    "RNNDynamicModel": [(3, 2)],
    "RNNCellDynamicModel": [(2,)],
    "LSTMwithHiddenDynamicModel": [(3, 2), (3, 2)],
    "ManualConvLinearQATModel": [(3, 10, 10)],
    "ManualConvLinearSymmQATModel": [(3, 10, 10)],
    "SubModelForFusion": [(2, 6, 6)],
    "SubModelWithoutFusion": [(2, 6, 6)],
    "ModelForFusion": [(3, 1, 19)],
    "ConvBNReLU": [(3, 10, 10)],
    "ModelWithSequentialFusion": [(3, 10, 10)],
    "ModelForFusionWithBias": [(3, 10, 10)],
    "ModelForLinearBNFusion": [(20,)],
    "ModelForConvTransposeBNFusion": [(3, 10)],
    "ResNetBase": [(3, 10, 10)],
    "ModelMultipleOps": [(3, 16, 16)],
    "ModelMultipleOpsNoAvgPool": [(3, 16, 16)],
    "EmbeddingBagModule": [(5,)] * 3,
    "EmbeddingWithStaticLinear": [(5,), (5,), (4,)],
    "DenseTopMLP": [(5,), (4,)],
    "EmbBagWrapper": [(5,)] * 2,
    "SparseNNModel": [(5,), (5,), (4,)],
}
ARGUMENTS = {
    "qengine": "fbgemm",
    "qconfig": None,
    "dense_dim": 4,
    "dense_out": 2,
    "embedding_dim": 5,
    "num_embeddings": 10,
    "top_out_in": 2,
    "top_out_out": 2,
}
# These take only indices, into a table of ten rows.
OF_INDICES = ("EmbeddingModule", "ManualEmbeddingBagLinear", "DeFusedEmbeddingBagLinear")
CELLS = {"RNNDynamicModel": "LSTM", "RNNCellDynamicModel": "GRUCell"}


def signal_to_noise(model: nn.Module, result: Any, inputs: tuple[torch.Tensor, ...]) -> float:
    """Of the device's decoded output against the float model's, in dB."""
    encoded = result.encode(inputs)
    (found,) = result.decode(bittrue.Simulator(result.model, encoded, "numpy").run(encoded))
    with torch.no_grad():
        wanted = model.eval()(*inputs).double().numpy()
    signal, noise = np.square(wanted).sum(), np.square(found - wanted).sum()
    return math.inf if not noise else 10 * math.log10(signal / noise) if signal else -math.inf


def indices(*shape: int) -> torch.Tensor:
    return torch.randint(10, shape)


def survey_one(kind: type[nn.Module], device: str, seeds: int, draw: Callable[..., torch.Tensor]) -> dict[str, Any]:
    arguments = {**ARGUMENTS, "mod_type": CELLS.get(kind.__name__)}
    needed = [name for name, p in inspect.signature(kind).parameters.items() if p.default is p.empty]
    draw = indices if kind.__name__ in OF_INDICES else draw
    ratios = []
    for seed in range(seeds):
        torch.manual_seed(seed)
        model = kind(**{name: arguments[name] for name in needed if name in arguments})
        has_example = hasattr(model, "get_example_inputs")
        shapes = [x.shape[1:] for x in model.get_example_inputs()] if has_example else SHAPES.get(kind.__name__, [(5,)])
        calibration, unseen = (tuple(draw(n, *shape) for shape in shapes) for n in (CALIBRATION, HELD_OUT))
        try:
            ratios.append(signal_to_noise(model, bittrue.convert(model, [calibration], device), unseen))
        except BittrueError as error:
            return {"refused": str(error)}
    return {"snr_db": statistics.median(ratios)}


def survey(device: str, seeds: int, draw: Callable[..., torch.Tensor]) -> dict[str, dict[str, Any]]:
    from torch.testing._internal import common_quantization as zoo

    kinds = [x for x in vars(zoo).values() if isinstance(x, type) and issubclass(x, nn.Module)]
    return {kind.__name__: survey_one(kind, device, seeds, draw) for kind in kinds if kind.__module__ == zoo.__name__}


class Digits(nn.Module):
    """With batch normalization, a strided convolution and a residual add."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU())
        self.block = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16))
        self.down = nn.Sequential(nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.BatchNorm2d(32), nn.ReLU())
        self.head = nn.Sequential(nn.AvgPool2d(2), nn.Flatten(), nn.Dropout(0.1), nn.Linear(128, 10))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.stem(x)
        return self.head(self.down(torch.relu(x + self.block(x))))


def digits(seeds: int) -> None:
    from sklearn.datasets import load_digits

    data = load_digits()
    order = np.random.default_rng(0).permutation(len(data.target))
    x, y = torch.tensor(data.images[order, None] / 8 - 1).float(), torch.tensor(data.target[order])
    rows: dict[int, list[tuple[float, float, float]]] = {8: [], 4: [], 2: []}
    for seed in range(seeds):
        torch.manual_seed(seed)
        model = Digits()
        optimizer = torch.optim.Adam(model.parameters(), 4e-3)
        for _ in range(8):
            for batch in (450 + torch.randperm(len(x) - 450)).split(32):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
                optimizer.step()
        for bits, found in rows.items():
            result = bittrue.convert(model, [x[450 : 450 + CALIBRATION]], weight_bits=bits)
            encoded = result.encode(x[:450])
            scores = (model.eval()(x[:450]).detach(), bittrue.Simulator(result.model, encoded).run(encoded)[0])
            before, after = (100 * np.mean(np.argmax(np.asarray(each), 1) == y[:450].numpy()) for each in scores)
            found.append((before, after, signal_to_noise(model, result, (x[:450],))))
    print("\n| weight bits | float, % | converted, % | largest loss, points | signal to noise, dB |")
    print("|---|---|---|---|---|")
    for bits, found in rows.items():
        before, after, ratio = np.median(found, 0)
        print(f"| {bits} | {before:.1f} | {after:.1f} | {max(a - b for a, b, _ in found):.1f} | {ratio:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="MAX78000", help="of the survey")
    parser.add_argument("--seeds", type=int, default=9)
    parser.add_argument("--json", type=Path)
    parser.add_argument("--survey-only", action="store_true")
    parser.add_argument("--normal", action="store_true", help="normal inputs, in place of uniform ones in 0..1")
    options = parser.parse_args()
    warnings.simplefilter("ignore")  # torch's, that its quantization is deprecated
    results = survey(options.device, options.seeds, torch.randn if options.normal else torch.rand)
    ratios = {name: found["snr_db"] for name, found in results.items() if "snr_db" in found}
    for name, found in results.items():
        print(f"{name:36}", f"{ratios[name]:.1f} dB" if name in ratios else found["refused"].splitlines()[-1][:100])
    print(
        f"\ntorch {torch.__version__}: {len(results)} models, {len(ratios)} converted, {len(results) - len(ratios)} "
        f"refused; {sum(x >= 30 for x in ratios.values())} at 30 dB or more; lowest {min(ratios.values()):.1f}, "
        f"median {statistics.median(ratios.values()):.1f}, highest {max(ratios.values()):.1f} dB"
    )
    if options.json:
        options.json.write_text(json.dumps(results))
    if not options.survey_only:
        digits(options.seeds)


if __name__ == "__main__":
    main()
