"""Labels must have the output's shape, and a single score is judged at its threshold."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import jaccard_score
from torch import nn

import bittrue
from bittrue import ai8x

from helpers.common import bits, noise, randomize, use

RNG = np.random.default_rng
REAL = RNG(0).normal(size=(60, 3, 4, 6)).astype(np.float32)
DEVICES = ["MAX78000", "tflite-micro"]


@pytest.mark.parametrize("metric", ["top1", "iou", "mse"])
@pytest.mark.parametrize("shape", [(6, 4), (24,), (2, 12)])
def test_labels_of_the_same_size_in_another_shape_are_refused(shape, metric):
    use()
    model = randomize(ai8x.Conv2d(3, 1 if metric == "mse" else 5, 1, **bits()))
    x = noise(8, 3, 4, 6)
    bittrue.evaluate(model, x, [(x, np.zeros((8, 1, 4, 6)))], metric=metric)
    with pytest.raises(bittrue.BittrueError, match="shape"):
        bittrue.evaluate(model, x, [(x, np.zeros((8, *shape)))], metric=metric)


@pytest.mark.parametrize("device", DEVICES)
def test_transposed_masks_do_not_move_the_class_axis(device):
    conversion = bittrue.convert(nn.Conv2d(3, 6, 1), [REAL], device)  # as many classes as columns
    with pytest.raises(bittrue.BittrueError, match="shape"):
        bittrue.evaluate(conversion, None, [(REAL, np.zeros((60, 6, 4)))])


class ChannelsLast(nn.Module):
    def forward(self, x):
        return x.softmax(1).permute(0, 2, 3, 1)


@pytest.mark.parametrize("device", DEVICES)
def test_the_class_axis_of_a_cube_comes_from_the_model(device):
    x = REAL[..., :4]
    conversion = bittrue.convert(nn.Sequential(nn.Conv2d(3, 4, 1), ChannelsLast()), [x], device)
    labels = conversion.predict(x)[0].argmax(-1)
    assert bittrue.evaluate(conversion, None, [(x, labels)]).top1 == 1


def single_score(kind):
    """A model whose scores lie on both sides of 0, though not evenly."""
    last = nn.Conv2d(3, 1, 1) if kind == "mask" else nn.Linear(72, 1)
    nn.init.constant_(last.bias, 0.3)
    return last if kind == "mask" else nn.Sequential(nn.Flatten(), last, *[nn.Flatten(0)] * (kind == "squeezed"))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["one", "squeezed", "mask"])
def test_a_sigmoid_is_scored_at_one_half(kind, device):
    plain = nn.Sequential(single_score(kind), nn.Sigmoid())
    conversion = bittrue.convert(plain, [REAL], device)
    probabilities = conversion.predict(REAL)[0].detach().numpy().squeeze()
    exact = plain(torch.tensor(REAL)).detach().numpy().squeeze()
    labels = (exact > 0.5) ^ (RNG(1).random(exact.shape) < 0.2)
    result = bittrue.evaluate(conversion, None, [(REAL, labels)], float_model=plain)
    assert 0.6 < result.top1 == np.mean((probabilities > 0.5) == labels) < 1
    assert result.float_metrics["top1"] == np.mean((exact > 0.5) == labels)
    strict = bittrue.evaluate(conversion, None, [(REAL, labels)], metric="iou", threshold=0.6)
    assert strict.metrics["iou"] == jaccard_score(labels.ravel(), probabilities.ravel() > 0.6, average="macro")
    with pytest.raises(bittrue.BittrueError, match="as 0 and 1") as caught:
        bittrue.evaluate(conversion, None, [(REAL, labels * 255)])
    assert "ignore" not in str(caught.value)
    if device == "tflite-micro":  # as any other file, on its own integers
        assert bittrue.evaluate(conversion.model, None, [(conversion.encode(REAL), labels)]).top1 == result.top1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("sigmoid", [False, True])
def test_a_logit_needs_its_threshold(sigmoid, device, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plain = nn.Sequential(single_score("one"), nn.Sigmoid() if sigmoid else nn.Identity())
    conversion = bittrue.convert(plain, [REAL], device)
    conversion.save("out", REAL)
    labels = conversion.predict(REAL)[0].detach().numpy()[:, 0] > (0.5 if sigmoid else 0)
    assert 0 < labels.mean() < 1
    np.save("y.npy", labels)
    model = ["out/model.tflite"] if device == "tflite-micro" else ["out/model.py", "-c", "out/quantized.pth.tar"]
    for x in (REAL, conversion.encode(REAL).numpy()):
        np.save("x.npy", x)
        command = ["evaluate", *model, "--inputs", "x.npy", "--labels", "y.npy", "--json", "score.json"]
        if not sigmoid:
            said = cli(*command, status=2).err
            assert "--threshold 0 " in said and "ignore" not in said
            command += ["--threshold", "0"]
        cli(*command)
        assert json.loads(Path("score.json").read_text())["top1"] == 1
    if device == "tflite-micro" and not sigmoid:
        assert conversion.outputs[0].zero_point != 0
        assert bittrue.evaluate(conversion.model, None, [(x, labels)], threshold=0).top1 == 1


def test_a_chip_model_with_a_sigmoid_on_the_host():
    use()
    layer = randomize(ai8x.Linear(8, 1, **bits()))
    x = noise(90, 8)
    labels = bittrue.Simulator(layer, x).run(x)[0][:, 0] > 0
    assert 0 < labels.mean() < 1
    assert bittrue.evaluate(nn.Sequential(layer, nn.Sigmoid()), x, [(x, labels)]).top1 == 1
    assert bittrue.evaluate(layer, x, [(x, labels)], threshold=0).top1 == 1
    with pytest.raises(bittrue.BittrueError, match="threshold"):
        bittrue.evaluate(layer, x, [(x, labels)], ignore_label=1)


@pytest.mark.parametrize("options", [{"threshold": 0}, {"threshold": np.nan}, {"threshold": 0, "metric": "mse"}])
def test_a_threshold_that_has_no_meaning(options):
    use()
    x = noise(9, 8)
    with pytest.raises(bittrue.BittrueError, match="threshold"):
        bittrue.evaluate(randomize(ai8x.Linear(8, 2, **bits())), x, [(x, np.zeros(9))], **options)
