"""A file with another host tail than the model or the golden set never passes, even if no input shows it."""

import shutil

import numpy as np
import onnx
import pytest
import torch

import bittrue
from bittrue import ai8x
from bittrue.precision.torch_versions import torchscript_options

from helpers.common import DATA, Net, noise, small_net

pytestmark = pytest.mark.filterwarnings("ignore::bittrue.BittrueWarning")
X = noise(2, 3, 8, 8)
PAIRS = {
    "classes": (lambda y: y.softmax(1).argmax(1), lambda y: y.softmax(1).argmin(1)),
    "thresholds": (lambda y: y.softmax(1) > 0.5, lambda y: y.softmax(1) > 0.5001),
    "thresholds that nothing reaches": (lambda y: y > 10**6, lambda y: y > 10**6 + 1),
    "comparisons": (lambda y: y > 10**6, lambda y: y >= 10**6),
    "float functions": (lambda y: (y / 4096).softmax(1), lambda y: (y / 4096).sigmoid()),
    "float constants": (lambda y: (y, (y / 4096).softmax(1)), lambda y: (y, (y / 4097).softmax(1))),
}


def exported(tail, folder, **options):
    return bittrue.export(small_net(tail), X, folder / "net.onnx", **options).path


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("name", PAIRS)
def test_another_tail_is_a_mismatch(name, tmp_path):
    tail, other = PAIRS[name]
    folder = tmp_path / "set"
    bittrue.golden.record(small_net(tail), X, folder, vectors=2)
    for simplify in (True, False):
        path = exported(tail, tmp_path, simplify=simplify)
        assert bittrue.compare(small_net(tail), X, path)
        assert bittrue.golden.check(folder, against=path)
        assert bittrue.golden.check(folder, model=bittrue.load(path))
    path = exported(other, tmp_path)
    assert bittrue.compare(small_net(tail), X, path).differs
    assert bittrue.golden.check(folder, against=path).sets[folder].differs
    assert bittrue.golden.check(folder, model=bittrue.load(path)).sets[folder].differs


def test_another_spelling_of_the_tail_passes(tmp_path):
    path = exported(lambda y: torch.nn.functional.softmax(y / 4096.0, dim=-1), tmp_path)
    assert bittrue.compare(small_net(lambda y: y.div(4096).softmax(1)), X, path)


def test_a_set_sees_the_outputs_beside_a_tail(tmp_path):
    bittrue.golden.record(small_net(lambda y: (y, y.argmax(1))), X, tmp_path / "set", vectors=2)
    for other in (lambda y: (y.flip(1), y.argmax(1)), lambda y: (y, y.argmax(1), y)):
        assert not bittrue.golden.check(tmp_path / "set", against=exported(other, tmp_path))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("tail", "other"),
    [
        PAIRS["thresholds"],
        (lambda y: (y, y / 4096), lambda y: (y, (y / 4096).sigmoid())),
    ],
)
def test_the_tail_of_another_tools_file(tail, other, tmp_path):
    for written, equal in ((tail, True), (other, False)):
        model = small_net(written)
        ai8x.onnx_export_prep(model)
        torch.onnx.export(model, (torch.zeros(2, 3, 8, 8),), tmp_path / "own.onnx", **torchscript_options())
        assert bool(bittrue.compare(small_net(tail), X, tmp_path / "own.onnx")) == equal


def test_a_set_of_format_2_takes_its_tail_from_unchanged_sources(tmp_path):
    folder = shutil.copytree(DATA / "format-2", tmp_path / "copy")
    x = noise(2, 2, 4, 4)
    model = bittrue.load(f"{folder / 'model.py'}:tail", next(folder.glob("*.pth.tar")), x)
    path = bittrue.export(model, x, tmp_path / "net.onnx").path
    assert bittrue.golden.check(folder / "tail", against=path)
    file = onnx.load(path)
    next(node for node in file.graph.node if node.op_type == "Softmax").op_type = "LogSoftmax"
    onnx.save(file, tmp_path / "edited.onnx")
    assert "tail changed" in str(bittrue.golden.check(folder / "tail", against=tmp_path / "edited.onnx"))
    (folder / "model.py").write_text((folder / "model.py").read_text() + "# edited\n")
    assert not bittrue.golden.check(folder / "tail", against=path)
    bittrue.golden.update(folder / "tail")
    assert bittrue.golden.check(folder / "tail", against=path)


@pytest.mark.parametrize("tail", [lambda y: y.topk(2)[1], lambda y: y.argsort(1), lambda y: y.gather(1, y.topk(2)[1])])
def test_positions_of_sorted_values_are_not_called_exact(tail, tmp_path):
    assert bittrue.export(small_net(tail), X, tmp_path / "net.onnx").exactness == "unproven"


def test_sorted_values_are_exact(tmp_path):
    assert bittrue.export(small_net(lambda y: y.topk(2)[0]), X, tmp_path / "net.onnx").exactness == "exact"


def test_ties_that_show(tmp_path):
    def tail(y):
        return y.clamp(0, 0).repeat(1, 4).topk(3)[1]

    model = small_net(tail)
    assert not np.array_equal(torch.zeros(20).topk(3)[1], [0, 1, 2])  # which ONNX specifies
    with pytest.warns(bittrue.BittrueWarning, match="orders equal values.*unproven"):
        path = bittrue.export(model, X, tmp_path / "net.onnx").path
    assert bittrue.compare(model, X, path).differs
    assert bittrue.export(model, X, path, "integer").exactness == "exact"
    result = bittrue.compare(model, X)
    assert result
    assert "Not compared: mode full" in str(result)
    bittrue.golden.record(model, X, tmp_path / "set", vectors=2)
    assert bittrue.golden.check(tmp_path / "set", model=model)
    without_graph = Net(lambda s, x: tail(s.a(torch.maximum(x, x.flip(1))).flatten(1)[:, :5]), a=model.conv1)
    with pytest.raises(bittrue.BittrueError, match="ahead of the sort"):
        bittrue.golden.record(without_graph, X, tmp_path / "other", vectors=2)
