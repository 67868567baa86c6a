import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn import metrics
from torch.utils.data import DataLoader, TensorDataset

import bittrue
from bittrue import ai8x

from helpers.common import bits, forward, noise, randomize, small_net, torchrun, use


def classifier():
    use()
    return randomize(ai8x.Linear(12, 9, wide=True, **bits()))


X, Y = noise(300, 12), np.random.default_rng(0).integers(0, 9, 300)


def test_figures_are_scikit_learns():
    (scores,) = forward(classifier(), X)
    for batches in (DataLoader(TensorDataset(torch.tensor(X), torch.tensor(Y)), 7), iter([(X, np.eye(9)[Y])])):
        result = bittrue.evaluate(classifier(), X[:1], batches, progress=True)
        assert result.count == 300
        assert result.top1 == metrics.accuracy_score(Y, scores.argmax(1))
        assert result.top5 == metrics.top_k_accuracy_score(Y, scores, k=5)
        assert np.array_equal(result.confusion, metrics.confusion_matrix(Y, scores.argmax(1)))


def test_ties_go_to_the_lower_class():
    result = bittrue.evaluate(classifier(), X, [(np.zeros((9, 12)), np.arange(9))])
    assert (result.top1, result.top5) == (1 / 9, 5 / 9)


def test_segmentation_counts_pixels():
    layer, x = small_net().conv2, noise(4, 8, 8, 8)
    labels = forward(layer, x)[0].argmax(1)
    labels[0] = (labels[0] + 1) % 4
    result = bittrue.evaluate(layer, x, [(x, labels)])
    assert (result.count, result.top1) == (4, 0.75)


@pytest.mark.parametrize(
    ("batches", "words"),
    [
        ([], "no samples"),
        ([X], "pair"),
        ([(X, Y[:5])], "shape"),
        ([(X, Y + 1)], "0..8"),
        ([(X, Y / 2)], "label is"),
        ([(X / 128, Y)], "training range"),
    ],
)
def test_wrong_batches(batches, words):
    with pytest.raises(bittrue.BittrueError, match=words):
        bittrue.evaluate(classifier(), X, batches)


@pytest.mark.slow
@pytest.mark.parametrize(
    "command", ["evaluate --labels y.npy", "run --layers -o out.npz", "compare --against net.onnx"]
)
def test_memory_does_not_grow_with_the_data(command, cli, demo):
    cli("export", *demo, "--mode", "integer", "-o", "net.onnx")
    name, *options = command.split()
    peaks = []
    for repeats in (1, 1, 10):
        np.save("x.npy", np.tile(np.load("inputs.npy").astype(np.int64), (repeats, 1, 1, 1)))
        np.save("y.npy", np.tile(np.load("labels.npy"), repeats))
        tracemalloc.start()
        cli(name, *demo, "--inputs", "x.npy", *options)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.1 * peaks[1]


@pytest.mark.slow
def test_torchrun_gives_the_totals_of_one_process(cli, demo):
    arguments = ["evaluate", *demo[:3], "--inputs", "inputs.npy", "--labels", "labels.npy", "--json"]
    assert "top-5" in cli(*arguments, "one.json").out
    done = torchrun("-m", "bittrue", *arguments, "two.json")
    assert done.stdout.count("top-1") == 1
    one, two = (json.loads(Path(name).read_text()) for name in ("one.json", "two.json"))
    assert one["count"] == 450
    assert all(one[key] == two[key] for key in ("count", "top1", "top5", "confusion"))
