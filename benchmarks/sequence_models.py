"""How well trained sequence models convert for tflite-micro.

python benchmarks/sequence_models.py [--length N] [--bits 16]

Each model reads one of scikit-learn's digits, of 8 x 8 pixels, as a sequence. By default a step is a row.
"""

import argparse
import tempfile
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import bittrue

WIDTH, CLASSES = 32, 10
UNSEEN, CALIBRATION, EPOCHS = 450, 64, 12
MODELS = ("LSTM", "GRU", "transformer")


class Digits(NamedTuple):
    training: Tensor
    training_labels: Tensor
    unseen: Tensor
    unseen_labels: Tensor


class Recurrent(nn.Module):
    def __init__(self, layer: nn.RNNBase) -> None:
        super().__init__()
        self.layer = layer
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.layer(x)[0][:, -1])


class Transformer(nn.Module):
    """Two layers of four heads, with learned positions."""

    def __init__(self, length: int, features: int) -> None:
        super().__init__()
        self.stem = nn.Linear(features, WIDTH)
        self.positions = nn.Parameter(torch.randn(length, WIDTH) / 2)
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.encoder(self.stem(x) + self.positions).mean(1))


def digits(length: int) -> Digits:
    from sklearn.datasets import load_digits

    data = load_digits()
    order = np.random.default_rng(0).permutation(len(data.target))
    x = torch.tensor(data.images[order] / 8 - 1).float().reshape(len(order), length, -1)
    labels = torch.tensor(data.target[order])
    return Digits(x[UNSEEN:], labels[UNSEEN:], x[:UNSEEN], labels[:UNSEEN])


def trained(name: str, data: Digits) -> nn.Module:
    torch.manual_seed(0)
    _, length, features = data.training.shape
    model: nn.Module
    if name == "transformer":
        model = Transformer(length, features)
    elif name == "GRU":
        model = Recurrent(nn.GRU(features, WIDTH, num_layers=2, batch_first=True))
    else:
        model = Recurrent(nn.LSTM(features, WIDTH, batch_first=True))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3 if name == "transformer" else 1e-2)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(data.training)).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(data.training[batch]), data.training_labels[batch]).backward()
            optimizer.step()
    return model.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=8, choices=(8, 16, 32, 64), help="the steps of a sequence")
    parser.add_argument("--bits", type=int, default=8, choices=(8, 16), help="of the activations")
    options = parser.parse_args()
    data = digits(options.length)
    print("| model | float, % | converted, % | signal to noise, dB | int16 layers | parameters | file, bytes |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in MODELS:
        model = trained(name, data)
        result = bittrue.convert(model, [data.training[:CALIBRATION]], "tflite-micro", activation_bits=options.bits)
        with torch.no_grad():
            wanted = model(data.unseen)
            (found,) = result.predict(data.unseen)
        before, after = (100 * (scores.argmax(1) == data.unseen_labels).float().mean() for scores in (wanted, found))
        ratio = 10 * (wanted.square().sum() / (found - wanted).square().sum()).log10()
        in_int16 = sum("int16 inside" in line for line in result.rewrites)
        parameters = sum(parameter.numel() for parameter in model.parameters())
        with tempfile.TemporaryDirectory() as folder:
            size = result.save(folder)[0].stat().st_size
        print(f"| {name} | {before:.1f} | {after:.1f} | {ratio:.1f} | {in_int16} | {parameters:,} | {size:,} |")


if __name__ == "__main__":
    main()
