import copy
import json
import pickle
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import bittrue
from bittrue import ai8x
from bittrue.layers.training.histogram import Histogram

from helpers.common import ROOT, Net, assert_same, forward, needs_shared, noise, reference, torchrun, use

CPU = SimpleNamespace(device="cpu")
X = noise(96, 3, 8, 8)
BATCHES = [(x, None) for x in (torch.tensor(X) / 128).split(16)]


def chain(library, gain):
    torch.manual_seed(int(gain * 100))
    model = nn.Sequential(
        library.FusedConv2dReLU(3, 8, 3),
        library.FusedMaxPoolConv2d(8, 8, 1),
        library.FusedConv2dReLU(8, 6, 1),
        nn.Flatten(),
        library.Linear(54, 4, bias=True, wide=True),
    )
    for layer in (model[0], model[1], model[2]):
        layer.op.weight.data *= gain
    return model


@needs_shared
@pytest.mark.parametrize("gain", [0.05, 0.3, 1, 2, 3.3, 7, 12])
@pytest.mark.parametrize("z_score", [2.0, 8.0])
def test_calibration_gives_the_references_checkpoint(gain, z_score):
    use(85, False)
    reference().set_device(85, False, False, verbose=False)
    states = []
    for library in (ai8x, reference()):
        model = chain(library, gain)
        library.pre_qat(model, BATCHES, CPU, {"outlier_removal_z_score": z_score})
        states.append(model.state_dict())
    assert list(states[0]) == list(states[1])
    assert [key for key in states[0] if not torch.equal(states[0][key], states[1][key])] == []


def test_histograms_keep_their_size_and_ignore_order():
    batches = [torch.randn(1000) * 3.0**power for power in range(-6, 6)]
    rising, falling, merged = Histogram(), Histogram(), Histogram()
    size = len(pickle.dumps(rising))
    for up, down in zip(batches, reversed(batches)):
        rising.add(up)
        falling.add(down)
        alone = Histogram()
        alone.add(up)
        merged.merge(alone)
    assert rising.counts.sum() == 12000
    assert np.array_equal(rising.counts, falling.counts)
    assert np.array_equal(rising.counts, merged.counts)
    assert len(pickle.dumps(rising)) <= size + 8


@pytest.mark.parametrize(("value", "threshold"), [(0.0, 0), (0.3, -1), (-3.0, 2), (100.0, 7)])
def test_the_threshold_of_a_constant(value, threshold):
    module = nn.Identity()
    ai8x.register_hist_hooks(module)
    module(torch.full((10,), value))
    ai8x.init_threshold_module(module, 8.0)
    ai8x.calc_threshold(module)
    assert module.activation_threshold == threshold


SHAPES = {
    "add": lambda s, x: s.end(s.add(s.a(x), s.b(x))),
    "residual": lambda s, x: s.end(s.add(s.inner(y := s.a(x)), y)),
    "concatenation": lambda s, x: s.joined(torch.cat((s.a(x), s.b(x)), 1)),
    "pooling": lambda s, x: s.end(s.add(s.pool(s.a(x)), s.pool(s.b(x)))),
    "shared": lambda s, x: (s.end(s.a(x)), s.end(s.b(x))),
    "recurrent": lambda s, x: s.end(s.inner(s.inner(s.a(x)))),
    "ends in an add": lambda s, x: s.add(s.a(x), s.b(x)),
    "ends in pooling": lambda s, x: s.pool(s.a(x)).flatten(1),
    "outputs side by side": lambda s, x: torch.cat((s.a(x), s.b(x)), 1).view(x.size(0), -1),
}


def shaped(name):
    use(85, False)
    layers = {"a": ai8x.FusedConv2dBNReLU(3, 4, 3), "b": ai8x.Conv2d(3, 4, 3), "inner": ai8x.Conv2d(4, 4, 1)}
    layers |= {
        "add": ai8x.Add(),
        "pool": ai8x.MaxPool2d(2),
        "end": ai8x.Conv2d(4, 2, 1),
        "joined": ai8x.Conv2d(8, 2, 1),
    }
    model = Net(SHAPES[name], **layers)
    model.a.bn.weight.data.fill_(2)
    model.b.op.weight.data *= 11
    return model.eval()


@pytest.mark.parametrize("name", SHAPES)
def test_scales_fit_together(name, tmp_path):
    model = shaped(name)
    before = forward(model, X / 128)
    ai8x.fuse_bn_layers(model)
    ai8x.pre_qat(model, BATCHES, CPU, {})
    for found, wanted in zip(forward(model, X / 128), before):
        np.testing.assert_allclose(found, wanted, atol=1e-4)
    ai8x.initiate_qat(model, {"weight_bits": 8})
    trained = forward(model, X / 128)
    assert np.square(np.subtract(trained, before)).mean() < 0.01 * np.square(before).mean()
    assert_same(bittrue.Simulator(model, X, "numpy").run(X), [128 * y for y in trained])

    twin = shaped(name)
    ai8x.fuse_bn_layers(twin)
    use()
    ai8x.update_model(twin)
    twin.load_state_dict(bittrue.quantize(model).checkpoint["state_dict"])
    assert_same(forward(twin, X), [128 * y for y in trained])


def test_scales_from_thresholds_that_were_set_by_hand():
    use(85, False)
    model = chain(ai8x, 1)
    before = forward(model, X / 128)
    for index, threshold in {0: 2, 1: -1, 2: 3}.items():
        model[index].activation_threshold.data.fill_(threshold)
    ai8x.apply_scales(model)
    assert [float(model[index].activation_threshold) for index in range(3)] == [2, -3, 4]
    assert model[4].final_scale == 3
    assert_same(forward(model, X / 128), before)


def test_what_must_keep_the_inputs_scale_is_reported():
    use(85, False)
    model = Net(lambda s, x: s.add(s.a(x), x), a=ai8x.Conv2d(3, 3, 1), add=ai8x.Add())
    with pytest.warns(bittrue.BittrueWarning, match="add.*saturate"):
        bittrue.prepare_qat(model, BATCHES, {})
    assert model.add.exponent == model.a.activation_threshold == 0


@pytest.mark.parametrize("has_run", [True, False])
@pytest.mark.parametrize(
    ("glue", "is_pinned"),
    [
        (lambda s, y: s.add(y, s.half_), True),
        (lambda s, y: torch.cat([y, s.half_], 2), True),
        (lambda s, y: nn.functional.pad(y, (1, 1), value=-1.0), True),
        (lambda s, y: nn.functional.pad(y, (1, 1)), False),
        (lambda s, y: torch.cat([y, torch.zeros_like(y)], 2), False),
    ],
)
def test_a_constant_keeps_its_meaning(glue, is_pinned, has_run):
    class Joined(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.add, self.b = ai8x.Conv2d(3, 3, 1), ai8x.Add(), ai8x.Conv2d(3, 3, 1)
            self.register_buffer("half_", torch.full((2, 3, 8, 8), 0.5))

        def forward(self, x):
            return self.b(glue(self, self.a(x)))

    use(85, False)
    model = Joined()
    if has_run:
        ai8x.init_hist(model)
    before = forward(model, X[:2] / 128)
    model.a.activation_threshold.data.fill_(-2)
    model.add.activation_threshold.data.fill_(-2)
    ai8x.apply_scales(model)
    assert_same(forward(model, X[:2] / 128), before)
    assert model.a.activation_threshold == (0 if is_pinned else -2)


def test_prepare_qat_is_the_whole_sequence_and_keeps_the_optimizer(tmp_path):
    model = shaped("residual").train()
    first, last = (x.named_parameters() if torch.__version__ >= "2.6" else x.parameters() for x in (model.a, model.end))
    groups = [{"params": first, "lr": 0.01}, {"params": last, "weight_decay": 0.5}]
    optimizer = torch.optim.Adam(groups, 1e-3)
    model(BATCHES[0][0]).sum().backward()
    optimizer.step()
    twin, moment = copy.deepcopy(model), optimizer.state[model.a.op.bias]["exp_avg"].clone()
    (tmp_path / "policy.yaml").write_text("start_epoch: 3\nweight_bits: 4\noverrides:\n  end: {weight_bits: 2}\n")
    optimizer = bittrue.prepare_qat(model, iter(BATCHES), tmp_path / "policy.yaml", optimizer)
    assert model.training
    assert [(group["lr"], group["weight_decay"]) for group in optimizer.param_groups] == [(0.01, 0), (1e-3, 0.5)]
    assert torch.equal(optimizer.state[model.a.op.bias]["exp_avg"], moment)
    assert set(optimizer.state) == {model.a.op.weight, model.a.op.bias, model.end.op.weight, model.end.op.bias}
    optimizer.load_state_dict(optimizer.state_dict())

    ai8x.fuse_bn_layers(twin)
    ai8x.pre_qat(twin, BATCHES, CPU, {})
    ai8x.initiate_qat(twin, {"weight_bits": 4, "overrides": {"end": {"weight_bits": 2}}})
    assert all(torch.equal(value, twin.state_dict()[key]) for key, value in model.state_dict().items())
    with pytest.raises(bittrue.BittrueError, match="already"):
        bittrue.prepare_qat(model, BATCHES, {})


@pytest.mark.parametrize(
    ("policy", "batches", "words"),
    [
        ({"weight_bit": 8}, BATCHES, "Did you mean 'weight_bits'"),
        ({"weight_bits": 3}, BATCHES, "1, 2, 4 or 8"),
        ({"overrides": {"iner": {"weight_bits": 4}}}, BATCHES, "Did you mean 'inner'"),
        ({"overrides": {"inner": {"quantile": 0.9}}}, BATCHES, "inner.*shift_quantile"),
        ({}, [], "no data"),
        ({}, [X], "Divide.*128"),
        ({}, [X[:, :2] / 128], "shape"),
        ({}, [X * np.nan], "NaN"),
    ],
)
def test_a_refusal_changes_nothing(policy, batches, words):
    model = shaped("residual")
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(bittrue.BittrueError, match=words):
        bittrue.prepare_qat(model, batches, policy)
    assert list(model.state_dict()) == list(before)
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())


RANKS = """
import os, torch, bittrue
from bittrue import ai8x
from torch.nn.parallel import DistributedDataParallel

torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
torch.manual_seed(0)
model = torch.nn.Sequential(ai8x.FusedConv2dBNReLU(3, 4, 3), ai8x.Conv2d(4, 2, 3))
x = (torch.rand(2, 16, 3, 8, 8) * 2 - 1)[rank] * (0.02, 1)[rank]
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

def train():
    wrapped = DistributedDataParallel(model)
    for _ in range(3):
        optimizer.zero_grad()
        wrapped(x).square().mean().backward()
        optimizer.step()

train()
torch.save((model.state_dict(), x), f"float{rank}.pt")
bittrue.prepare_qat(model, [x], {"weight_bits": 4}, optimizer)
torch.save(model.state_dict(), f"prepared{rank}.pt")
train()
torch.save(model.state_dict(), f"trained{rank}.pt")
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_two_processes_calibrate_and_train_as_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("ranks.py").write_text(RANKS)
    torchrun("ranks.py")
    model = nn.Sequential(ai8x.FusedConv2dBNReLU(3, 4, 3), ai8x.Conv2d(4, 2, 3))
    (state, quiet), (_, loud) = (torch.load(f"float{rank}.pt") for rank in range(2))
    model.load_state_dict(state)
    alone = copy.deepcopy(model)
    bittrue.prepare_qat(model, [quiet, loud], {"weight_bits": 4})
    bittrue.prepare_qat(alone, [quiet], {"weight_bits": 4})
    assert alone[0].activation_threshold != model[0].activation_threshold
    trained = [torch.load(f"trained{rank}.pt") for rank in range(2)]
    for key, value in model.state_dict().items():
        assert all(torch.equal(torch.load(f"prepared{rank}.pt")[key], value) for rank in range(2))
        assert torch.equal(trained[0][key], trained[1][key])
    assert not torch.equal(trained[0]["0.op.weight"], model[0].op.weight)


@pytest.mark.slow
def test_the_example_goes_the_whole_way(tmp_path):
    subprocess.run([sys.executable, ROOT / "examples" / "train_digits.py", tmp_path, "--epochs", "3"], check=True)
    assert json.loads((tmp_path / "result.json").read_text())["chip_top1"] > 0.9
    assert bittrue.golden.check(tmp_path)
