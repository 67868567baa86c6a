"""Record the project's golden sets that are missing, and update the others: python golden/make.py"""

import importlib
import math
from pathlib import Path

import numpy as np
import torch

import bittrue
from bittrue import ai8x

HERE = Path(__file__).parent
DEMO = HERE.parent / "api" / "demo_data"
NETWORKS = {  # factory: input shape, device, rounded averages
    "Planar": ((3, 12, 12), "MAX78000", False),
    "linear": ((4, 40), "MAX78000", False),
    "depthwise": ((4, 12, 12), "MAX78002", True),
    "software": ((2, 8, 8), "AI84", False),
}


def seed_parameters(model: torch.nn.Module, generator: np.random.Generator, binary: bool) -> None:
    for layer in model.modules():
        if (op := getattr(layer, "op", None)) is None:
            continue
        top = 2 ** (layer.bits - 1)
        weight = generator.integers(-top, top, op.weight.shape)
        op.weight.data = torch.tensor(2 * weight + 1 if binary and top == 1 else weight).float()
        if op.bias is not None:
            op.bias.data = torch.tensor(generator.integers(0, 16 * top, op.bias.shape)).float()
        if hasattr(layer, "output_shift"):
            layer.output_shift.data.fill_(1 - math.ceil(math.log2(op.weight[0].numel()) / 2))
            if top == 1 and op.bias is not None:  # here a bias counts 128 times, and would saturate every value
                op.bias.data %= 2
                layer.output_shift.data -= 2


def main() -> None:
    for manifest in sorted(HERE.glob("*/golden.json")):
        print(bittrue.golden.update(manifest.parent))
    ai8x.install()
    for seed, (factory, (shape, device, rounding)) in enumerate(NETWORKS.items()):
        folder, generator = HERE / factory.lower(), np.random.default_rng(seed)
        if folder.exists():
            continue
        ai8x.set_device(device, True, rounding, verbose=False)
        model = getattr(importlib.import_module("networks"), factory)()
        seed_parameters(model, generator, binary=device == "MAX78002")
        torch.save({"arch": factory, "state_dict": model.state_dict()}, checkpoint := folder.with_suffix(".pth.tar"))
        example = generator.integers(-128, 128, (1, *shape))
        bittrue.golden.record(
            HERE / "networks.py",
            example,
            folder,
            checkpoint=checkpoint,
            device=device,
            avg_pool_rounding=rounding,
            vectors=8,
        )
    if not (HERE / "demo").exists():
        inputs = np.load(DEMO / "inputs.npy")[:4]
        bittrue.golden.record(DEMO / "model.py", inputs, HERE / "demo", checkpoint=DEMO / "quantized.pth.tar")


if __name__ == "__main__":
    main()
