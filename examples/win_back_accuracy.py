"""A conversion to 4 bits loses accuracy, and fine-tuning with the device's own arithmetic wins it back.

    python examples/win_back_accuracy.py FOLDER [--epochs N] [--seed N]

It trains a depthwise network on scikit-learn's digits. ONNX Runtime's quantizer rounds that to 4-bit weights, and
`convert` makes a TFLite file of the result, with the same integers. The file is then fine-tuned, and saved again.
"""

import argparse
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from onnxruntime import quantization
from sklearn.datasets import load_digits
from torch import Tensor, nn

import bittrue

HELD_OUT = 450
WIDTH = 12
BLOCKS = 6


def block(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]


def depthwise_network() -> nn.Module:
    layers = block(1, WIDTH, 3, stride=2)
    for _ in range(BLOCKS):
        layers += [*block(WIDTH, WIDTH, 3, groups=WIDTH), *block(WIDTH, WIDTH, 1)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(WIDTH, 10))


def train(
    predict: Callable[[Tensor], Tensor], parameters: Iterable[Tensor], x: Tensor, y: Tensor, rate: float, epochs: int
) -> None:
    optimizer = torch.optim.Adam(parameters, rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for _ in range(epochs):
        for rows in torch.randperm(len(x)).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(predict(x[rows]), y[rows]).backward()
            optimizer.step()
        schedule.step()


class OneBatch(quantization.CalibrationDataReader):
    def __init__(self, x: Tensor) -> None:
        self._batches = iter([{"image": x.numpy()}])

    def get_next(self) -> dict | None:
        return next(self._batches, None)


def quantize_to_4_bits(model: nn.Module, calibration: Tensor, folder: Path) -> Path:
    exported, quantized = folder / "float.onnx", folder / "int4.onnx"
    torch.onnx.export(
        model, (calibration,), exported, input_names=["image"], dynamic_axes={"image": {0: "batch"}}, dynamo=False
    )
    weight_type = quantization.QuantType.QInt4
    quantization.quantize_static(exported, quantized, OneBatch(calibration), per_channel=True, weight_type=weight_type)
    return quantized


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new one")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    options.folder.mkdir(parents=True)
    torch.manual_seed(options.seed)
    digits = load_digits()
    order = torch.randperm(len(digits.images))
    images = torch.tensor(digits.images, dtype=torch.float32)[order, None] / 16
    labels = torch.tensor(digits.target)[order]
    x, y = images[HELD_OUT:], labels[HELD_OUT:]
    test_x, test_y = images[:HELD_OUT], labels[:HELD_OUT]

    model = depthwise_network()
    train(model, model.parameters(), x, y, rate=2e-2, epochs=options.epochs)
    model.eval()
    print(f"float: top-1 {(model(test_x).argmax(1) == test_y).float().mean():.1%}")

    quantized = quantize_to_4_bits(model, x[:64], options.folder)
    result = bittrue.convert(quantized, None, "tflite-micro", weight_bits=4)
    (converted,) = result.save(options.folder / "converted")

    module = bittrue.trainable(converted)
    train(
        lambda batch: result.decode(module(result.encode(batch)))[0],
        module.parameters(),
        x,
        y,
        5e-3,
        options.epochs // 2,
    )
    tuned = module.save(options.folder / "tuned.tflite")

    for name, path in (("converted", converted), ("fine-tuned", tuned)):
        score = bittrue.evaluate(bittrue.load(path), None, [(test_x, test_y)], input_range="real")
        print(f"{name}: top-1 {score.top1:.1%}, {path.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
