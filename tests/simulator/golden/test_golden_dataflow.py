"""A change to the host's tail or to the glue fails a set, even if no vector shows it. Another spelling does not."""

import itertools
import warnings
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import bittrue
from bittrue import ai8x
from bittrue.layers.capture.captured import capture
from bittrue.simulator.golden.fingerprint import taking

from helpers.common import Net, bits, noise, small_net, use

pytestmark = pytest.mark.filterwarnings("ignore::bittrue.BittrueWarning")
X = noise(2, 3, 8, 8)
Pair = namedtuple("Pair", "scores label")


def filled(y, value, part=slice(2)):
    result = torch.full((len(y), 5), value)
    result[:, part] = y.sigmoid()[:, :2]
    return result


def overwritten(y, garbage):
    result = torch.full((len(y), 5), garbage)  # as torch.empty may be
    result[:, :2], result[:, 2:] = y.sigmoid()[:, :2], y.tanh()[:, 2:]
    return result


def through_a_view(y, column, factor):
    y = y.sigmoid()
    y[:, column].mul_(factor)
    return y


def doubled(y, last):
    y = y.sigmoid()
    for _ in range(60):
        y = y * y
    return y + last


def linear(value):
    weight = torch.ones(4, 5)
    weight[2, 3] = value
    return lambda y: F.linear(y, weight)


# Each row holds spellings of one tail, and no two rows are the same tail.
TAILS = [
    [lambda y: y, lambda y: y.contiguous().view(len(y), -1), lambda y: y.clone().detach()],
    [lambda y: y[:, [1, 0, 2, 3, 4]], lambda y: torch.cat((y[:, 1:2], y[:, :1], y[:, 2:]), 1)],
    [lambda y: y.clamp(max=1000), lambda y: torch.clip(y, None, 1000)],
    [
        lambda y: y.softmax(1),
        lambda y: F.softmax(y, dim=-1),
        lambda y: torch.softmax(input=y, dim=1),
        lambda y: torch.special.softmax(y, 1),
        lambda y: nn.Softmax(1)(y).reshape(-1, 5),
        lambda y: F.softmax(y),
        lambda y: F.dropout(y.softmax(1), training=False).cpu(),
    ],
    [lambda y: y.softmax(0)],
    [lambda y: y.log_softmax(1), lambda y: F.log_softmax(y, 1)],
    [lambda y: y.softmax(1)[:, [1, 0, 2, 3, 4]], lambda y: y.softmax(1).index_select(1, torch.tensor([1, 0, 2, 3, 4]))],
    [lambda y: y.softmax(1).flip(1), lambda y: y.softmax(1)[:, [4, 3, 2, 1, 0]]],
    [lambda y: y.softmax(1).flip(0)],
    [lambda y: y.softmax(1).view(len(y), 5, 1), lambda y: y.softmax(1).reshape(-1, 5)[..., None]],
    [lambda y: y.softmax(1).view(len(y), 1, 5), lambda y: y.softmax(1).unsqueeze(1)],
    [lambda y: y.softmax(1).half()],
    [lambda y: y.softmax(1).long(), lambda y: y.softmax(1).to(torch.int64)],
    [lambda y: y > 0.5, lambda y: torch.gt(y, other=0.5), lambda y: y.greater(torch.tensor(0.5)), lambda y: 0.5 < y],  # noqa: SIM300
    [lambda y: y > 0.25],
    [lambda y: y >= 0.5],
    [lambda y: y.topk(2)[1], lambda y: torch.topk(y, k=2, dim=1, largest=True).indices],
    [lambda y: y.topk(2)[0]],
    [lambda y: y.topk(2, largest=False)[1], lambda y: y.topk(2, -1, False)[1]],
    [lambda y: y.argmax(1), lambda y: torch.argmax(y, axis=-1, keepdim=False)],
    [lambda y: y.max(1)[0], lambda y: torch.max(y, dim=1).values],
    [lambda y: y.sum(1), lambda y: torch.sum(y, dim=[-1])],
    [lambda y: y * 3, lambda y: 3.0 * y, lambda y: torch.multiply(y, 3), lambda y: y.mul_(np.float32(3))],
    [lambda y: y * 3.0000002],
    [lambda y: y / 3, lambda y: torch.div(y, 3), lambda y: y.true_divide(3)],
    [lambda y: y.div(3, rounding_mode="floor")],
    [lambda y: y - 3, lambda y: y.sub(3, alpha=1)],
    [lambda y: 3 - y, lambda y: torch.sub(3, y), lambda y: torch.tensor(3.0) - y],
    [lambda y: y**2, lambda y: torch.pow(y, exponent=2)],
    [lambda y: 2**y, lambda y: torch.pow(2, y)],
    [lambda y: y[:, :2] - y[:, 2:4], lambda y: torch.sub(*y.split(2, 1)[:2])],
    [lambda y: y[:, 2:4] - y[:, :2]],
    [lambda y: y.sin() + y.cos(), lambda y: y.cos() + y.sin()],
    [lambda y: torch.where(y > 0, y, y.sin()), lambda y: y.where(y > 0, y.sin())],
    [lambda y: torch.where(y > 0, y.sin(), y)],
    [lambda y: (y > 0) & (y < 9), lambda y: torch.bitwise_and(y < 9, y > 0)],
    [lambda y: y.sin().relu(), lambda y: F.relu(y.sin(), inplace=True), lambda y: torch.relu_(y.sin())],
    [lambda y: F.leaky_relu(y), lambda y: F.leaky_relu_(y, 0.01)],
    [lambda y: F.leaky_relu(y, 0.02)],
    [lambda y: F.max_pool1d(y.sin()[:, None], 2), lambda y: torch.max_pool1d(y.sin()[:, None], (2,))],
    [lambda y: F.pad(y.sin(), (0, 1)), lambda y: torch.cat((y.sin(), torch.zeros(len(y), 1)), 1)],
    [lambda y: F.pad(y.sin(), (0, 1), value=1)],
    [lambda y: y.sin().gather(1, y.argmax(1, True))],
    [lambda y: y.sin().gather(1, y.argmin(1, True))],
    [lambda y: torch.arange(5)[y.argmax(1)]],
    [lambda y: torch.arange(5).flip(0)[y.argmax(1)]],
    [lambda y: filled(y, 0.0)],
    [lambda y: filled(y, -1.0)],
    [lambda y: filled(y, 0.0, slice(1, 3))],
    [lambda y: overwritten(y, 0.5), lambda y: overwritten(y, 7.0)],
    [lambda y: through_a_view(y, 0, 2)],
    [lambda y: through_a_view(y, 1, 2)],
    [lambda y: through_a_view(y, 0, 3)],
    [lambda y: y.sin()[torch.arange(len(y)), y.argmax(1)], lambda y: y.sin()[torch.arange(y.size(0)), y.argmax(-1)]],
    [lambda y: y[y > 0]],
    [lambda y: y[y > 1]],
    [lambda y: doubled(y, 1)],
    [lambda y: doubled(y, 2)],
    [linear(1), linear(1)],
    [linear(1.001)],
    [lambda y: (y, torch.ones(20)), lambda y: [y, torch.ones(20)]],
    [lambda y: (y, torch.zeros(20))],
    [lambda y: {"a": y, "b": y.sin()}],
    [lambda y: {"b": y, "a": y.sin()}],
    [lambda y: {"a": y.sin(), "b": y}],
    [lambda y: Pair(y, y.sin())],
]


def stored(model):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        captured = capture(model, [(3, 8, 8)])
        outputs = captured.simulate((X,)).outputs
    return repr((taking.returns(captured, outputs), [x["operands"] for x in taking.layers(captured).values()]))


def assert_told_apart(rows, build):
    texts = [[stored(build(spelling)) for spelling in row] for row in rows]
    for row in texts:
        assert row == row[:1] * len(row)
        assert len(row[0]) < 2000
    for one, other in itertools.combinations(texts, 2):
        assert one[0] != other[0]


def test_tails_are_told_apart_and_spellings_are_not():
    assert_told_apart(TAILS, small_net)


GLUE = [
    [lambda a, b: (a, b), lambda a, b: (a.flatten(1).view_as(a), b.transpose(2, 3).mT)],
    [lambda a, b: (b, a)],
    [lambda a, b: (a.flip(1), b), lambda a, b: (a[:, [2, 1, 0]], b)],
    [lambda a, b: (a.transpose(2, 3), b), lambda a, b: (a.permute(0, 1, 3, 2).contiguous(), b)],
    [lambda a, b: (torch.cat((a[:, :1], b[:, 1:]), 1), b), lambda a, b: (torch.cat((a, b), 1)[:, [0, 4, 5]], b)],
    [lambda a, b: (torch.cat((b[:, :1], a[:, 1:]), 1), b)],
    [lambda a, b: (F.pad(a[..., 1:], (0, 1)), b)],
    [lambda a, b: (F.pad(a[..., 1:], (1, 0)), b)],
    [lambda a, b: (a.relu(), b), lambda a, b: (F.relu(a), b)],
    [lambda a, b: (a.clamp(0, 100), b), lambda a, b: (torch.clip(a, min=0, max=100), b)],
    [lambda a, b: (a.clamp(0, 101), b)],
    [lambda a, b: (F.max_pool2d(a, 2), F.max_pool2d(b, 2))],
    [lambda a, b: (F.max_pool2d(a, 1, 2), F.max_pool2d(b, 2))],
]


@pytest.mark.parametrize("has_graph", [True, False])
def test_glue_is_told_apart_and_spellings_are_not(has_graph):
    use()
    layers = {"a": ai8x.Add(), "b": ai8x.BitwiseOr(), "sub": ai8x.Sub()}

    def build(glue):
        def function(self, x):
            x = x if has_graph else torch.maximum(x, x.flip(1))
            return self.sub(*glue(self.a(x, x), self.b(x, x)))

        return Net(function, **layers)

    assert capture(build(GLUE[0][0]), [(3, 8, 8)]).has_graph == has_graph
    assert_told_apart(GLUE, build)


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        (lambda y: y.softmax(1), lambda y: y.softmax(0), "from softmax(<fc>, dim=1) to softmax(<fc>, dim=0)"),
        (lambda y: y > 0.5, lambda y: y > 0.25, "from gt(<fc>, 0.5) to gt(<fc>, 0.25)"),
        (lambda y: y.topk(2)[1], lambda y: y.topk(2, largest=False)[1], "to topk(<fc>, k=2, largest=False)"),
        (lambda y: y.argmax(1), lambda y: y.argmin(1), "differs first at the host's output0"),
        (lambda y: {"a": y, "b": -y}, lambda y: {"b": y, "a": -y}, "names changed from result['a'], result['b']"),
        (lambda y: {"a": y}, lambda y: {"b": y}, "names changed"),
        (lambda y: (y, y.argmax(1)), lambda y: y, "names changed"),
    ],
)
def test_a_changed_tail_fails_until_it_is_updated(before, after, words, tmp_path):
    assert bittrue.golden.record(small_net(before), X, tmp_path, vectors=3).mode == "integer"
    assert bittrue.golden.check(tmp_path, model=small_net(before))
    result = bittrue.golden.check(tmp_path, model=small_net(after))
    assert not result
    assert words in str(result)
    bittrue.golden.update(tmp_path, model=small_net(after))
    assert bittrue.golden.check(tmp_path, model=small_net(after))


def test_another_spelling_passes(tmp_path):
    bittrue.golden.record(small_net(lambda y: 2 * F.softmax(y, dim=-1)), X, tmp_path, vectors=2)
    assert bittrue.golden.check(tmp_path, model=small_net(lambda y: y.softmax(1).multiply(2.0).view(-1, 5)))


@pytest.mark.parametrize("first", [lambda x: x, lambda x: torch.maximum(x, x.flip(1))])
def test_glue_that_no_vector_shows_fails(first, tmp_path):
    use()
    layer = ai8x.Conv2d(3, 2, 1, **bits())
    layer.op.weight.data.fill_(20)  # so the channels' order does not show
    layer.op.bias.data.zero_()
    plain, flipped = (Net(lambda s, x, f=f: s.a(f(first(x))), a=layer) for f in (lambda x: x, lambda x: x.flip(1)))
    bittrue.golden.record(plain, X, tmp_path, vectors=2)
    assert bittrue.golden.check(tmp_path, model=plain)
    (result,) = bittrue.golden.check(tmp_path, model=flipped).sets.values()
    assert (bool(result), result.first, result.changes[0].layer) == (False, None, "a")


def test_the_tails_integers_are_stored_and_compared(tmp_path):
    model = small_net(lambda y: (y.softmax(1), y.argmax(1), y > 0))
    bittrue.golden.record(model, X, tmp_path / "set", vectors=4)
    arrays = np.load(tmp_path / "set" / "layers.npz")
    assert [name for name in arrays if name.startswith("tail/")] == ["tail/output1", "tail/output2"]
    assert np.array_equal(arrays["tail/output1"], arrays["layer/fc"].argmax(1))
    assert np.array_equal(arrays["tail/output2"], arrays["layer/fc"] > 0)
    other = small_net(lambda y: (y.softmax(1), y.argmin(1), y > 0))
    for exported, equal in ((model, True), (other, False)):
        file = bittrue.export(exported, X, tmp_path / "full.onnx").path
        assert bool(bittrue.golden.check(tmp_path / "set", against=file)) == equal
