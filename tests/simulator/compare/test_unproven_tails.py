"""Integers and truth values that depend on the last bits of floats are not called exact, unless that is proven."""

import numpy as np
import pytest
import torch

import bittrue
from bittrue import ai8x

from helpers.common import Net, bits, noise, randomize, use

pytestmark = pytest.mark.filterwarnings("ignore::bittrue.BittrueWarning")
X = noise(500, 8)

UNPROVEN = {
    "sigmoid": lambda y: y.sigmoid().argmax(1),
    "tanh": lambda y: (y / 8).tanh().argmax(1),
    "threshold": lambda y: y.softmax(1) >= 0.5,
    "least likely": lambda y: y.softmax(1).argmin(1),
    "other axis": lambda y: y.view(-1, 2, 3).softmax(1).argmax(2),
    "close logits": lambda y: (y / 2**26).softmax(1).argmax(1),
    "rounded floats": lambda y: (y.sigmoid() * 255).round(),
    "floats from a decision": lambda y: (y.sigmoid() > 0.9).float(),
}
PROVEN = {
    "softmax": lambda y: y.softmax(1).argmax(1),
    "scaled softmax": lambda y: torch.nn.functional.softmax(y / 16384, dim=-1).argmax(dim=1),
    "log softmax": lambda y: (y * 0.01).log_softmax(1).max(1).indices,
    "scaled threshold": lambda y: y / 128 > 0.5,
    "count": lambda y: (y > 0).sum(1),
    "largest float": lambda y: y.sigmoid().max(1).values,
}


def net(tail):
    use()
    return Net(lambda s, x: tail(s.fc(x)), fc=randomize(ai8x.Linear(8, 6, bias=True, **bits())))


@pytest.mark.parametrize("name", UNPROVEN)
def test_a_decision_on_inexact_floats_is_unproven(name, tmp_path):
    model = net(UNPROVEN[name])
    with pytest.warns(bittrue.BittrueWarning, match="last bits.*unproven"):
        assert bittrue.export(model, X[:2], tmp_path / "net.onnx").exactness == "unproven"
    result = bittrue.compare(model, X[:2], inputs=X)
    assert result
    assert "Not compared: mode full" in str(result)


@pytest.mark.parametrize("name", PROVEN)
def test_a_proven_tail_is_exact(name, tmp_path):
    model = net(PROVEN[name])
    exported = bittrue.export(model, X[:2], tmp_path / "net.onnx")
    assert exported.exactness == "exact"
    assert bittrue.compare(model, X[:2], exported.path, inputs=X)


def test_a_file_that_gives_other_classes_does_not_pass(tmp_path):
    model = net(UNPROVEN["sigmoid"])
    path = bittrue.export(model, X[:2], tmp_path / "net.onnx").path
    in_torch, in_file = (bittrue.Simulator(x, X[:2]).run(X)[0] for x in (model, bittrue.load(path)))
    result = bittrue.compare(model, X[:2], path, inputs=X)
    assert bool(result) == np.array_equal(in_torch, in_file)
    assert result or "labelled unproven" in str(result)


def test_a_set_passes_on_a_processor_that_rounds_sigmoid_differently(tmp_path, monkeypatch):
    model = net(UNPROVEN["sigmoid"])
    bittrue.golden.record(model, X[:16], tmp_path / "set")
    path = bittrue.export(model, X[:2], tmp_path / "net.onnx").path
    assert bittrue.golden.check(tmp_path / "set", model=bittrue.load(path))
    assert not bittrue.golden.check(tmp_path / "set", model=Net(lambda s, x: s.fc(x).tanh().argmax(1), fc=model.fc))

    simulate = bittrue.layers.capture.captured.Captured.simulate

    def with_other_classes(self, *args, **kwargs):
        run = simulate(self, *args, **kwargs)
        return type(run)([(classes + 1) % 6 for classes in run.outputs], run.layers)

    monkeypatch.setattr(bittrue.layers.capture.captured.Captured, "simulate", with_other_classes)
    assert bittrue.golden.check(tmp_path / "set", model=model)
