"""The whole way on scikit-learn's digits: float training, QAT, quantize, export, compare, record.

    python examples/train_digits.py FOLDER [--policy mixed|8|4]

The demo's network is this script's result with the default options.
"""

import argparse
import copy
import json
import shutil
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits

import bittrue
from bittrue import ai8x

HELD_OUT = 450
POLICIES = {
    "mixed": {"weight_bits": 8, "overrides": {"conv3": {"weight_bits": 4}, "conv4": {"weight_bits": 4}}},
    "8": {"weight_bits": 8},
    "4": {"weight_bits": 4, "shift_quantile": 0.99},
}


def train(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, x: torch.Tensor, y: torch.Tensor, epochs: int
) -> None:
    model.train()
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for _ in range(epochs):
        for rows in torch.randperm(len(x)).split(32):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
        schedule.step()
    model.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--policy", choices=POLICIES, default="mixed")
    parser.add_argument("--epochs", type=int, default=12, help="of each of the two stages")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    folder = options.folder
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(options.seed)

    # The chip takes -128..127, and training takes the same values divided by 128.
    data = load_digits()
    order = np.random.default_rng(0).permutation(len(data.target))
    images, labels = np.minimum(data.images[order, None] * 16 - 128, 127).astype(np.int8), data.target[order]
    inputs, answers = images[:HELD_OUT], labels[:HELD_OUT].astype(np.int8)
    x, y = torch.tensor(images[HELD_OUT:]) / 128, torch.tensor(labels[HELD_OUT:])
    for name, array in {"inputs": inputs, "labels": answers, "sample": inputs[0].astype(np.int64)}.items():
        np.save(folder / f"{name}.npy", array)

    ai8x.install()  # the model file says `import ai8x`
    ai8x.set_device(85, simulate=False, round_avg=False, verbose=False)
    from bittrue.demo_data import model as model_file

    shutil.copyfile(model_file.__file__, folder / "model.py")
    model = model_file.digits()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    train(model, optimizer, x, y, options.epochs)
    float_model = copy.deepcopy(model)
    float_top1 = float((model(torch.tensor(inputs) / 128).argmax(1).numpy() == answers).mean())
    torch.save({"arch": "digits", "state_dict": model.state_dict()}, folder / "float.pth.tar")

    bittrue.prepare_qat(model, x.split(128), POLICIES[options.policy])
    train(model, torch.optim.Adam(model.parameters(), 2e-4), x, y, options.epochs)
    torch.save({"arch": "digits", "state_dict": model.state_dict()}, folder / "trained.pth.tar")

    bittrue.quantize(folder / "trained.pth.tar", folder / "quantized.pth.tar")
    chip = bittrue.load(folder / "model.py", folder / "quantized.pth.tar", inputs)
    print(bittrue.sensitivity(float_model, chip, [inputs]))
    bittrue.export(chip, inputs, folder / "digits.onnx", mode="integer")
    # What was trained is what ships: the model fresh from training, against the file.
    comparison = bittrue.compare(model, inputs, folder / "digits.onnx")
    print(comparison)
    bittrue.golden.record(
        folder / "model.py", inputs[:4], folder / "golden", checkpoint=folder / "quantized.pth.tar", force=True
    )

    result = {"float_top1": float_top1, "chip_top1": bittrue.evaluate(chip, inputs, [(inputs, answers)]).top1}
    print(f"Held-out accuracy: {result['float_top1']:.2%} in float, {result['chip_top1']:.2%} on the chip.")
    (folder / "result.json").write_text(json.dumps(result))
    raise SystemExit(0 if comparison else 1)


if __name__ == "__main__":
    main()
