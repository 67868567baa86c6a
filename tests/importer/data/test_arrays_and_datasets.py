"""Keys, tensors, datasets, and types that are not read."""

import os
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from bittrue import BittrueError
from bittrue.files import stored
from bittrue.importer.data.location import Location
from bittrue.importer.data.reader import read_data, read_labels
from bittrue.simulator.loading.provided_modules import provided

from helpers.data_files import inputs_at, labels_at

X = torch.arange(30.0).reshape(5, 2, 3)
Y = torch.arange(5)


@pytest.mark.parametrize(
    ("named", "path", "key"),
    [
        ("C:\\data\\x.npz", "C:\\data\\x.npz", None),
        ("C:x.npz", "C:x.npz", None),
        ("C:\\v1.2\\x.npz:test", "C:\\v1.2\\x.npz", "test"),
        ("out.npz:layer/conv1", "out.npz", "layer/conv1"),
        ("x.npz:input:0", "x.npz", "input:0"),
    ],
)
def test_keys(named, path, key):
    assert Location.of(named) == Location(Path(path), key)


def test_named_arrays():
    np.savez("d.npz", train=-X, test=X, names=np.array(list("bacab")), raw=np.array(list("bacab"), "S"))
    assert np.array_equal(inputs_at("d.npz:test", (2, 3)), X)
    assert labels_at("d.npz:names", 5).tolist() == labels_at("d.npz:raw", 5).tolist() == [1, 0, 2, 0, 1]
    with pytest.raises(BittrueError, match="as in d.npz:train"):
        inputs_at("d.npz", (2, 3))
    with pytest.raises(BittrueError, match="Did you mean 'test'"):
        inputs_at("d.npz:tset", (2, 3))


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize(
    ("content", "inputs", "labels"),
    [
        ((X, Y), "", ""),
        ({"images": X.clone().requires_grad_(), "labels": Y.tolist(), "note": "text"}, "", ""),
        ({"a": X.bfloat16().transpose(1, 2).contiguous().transpose(1, 2), "b": list("abcde")}, ":a", ":b"),
    ],
)
def test_tensors(content, inputs, labels, is_zip):
    torch.save(content, "d.pt", _use_new_zipfile_serialization=is_zip)
    assert np.array_equal(inputs_at("d.pt" + inputs, (2, 3)), X)
    assert np.array_equal(labels_at("d.pt" + labels, 5), Y)


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("is_zip", [True, False])
def test_tensor_files_run_no_code(is_zip):
    torch.save(MakesFolder(), "d.pt", _use_new_zipfile_serialization=is_zip)
    with pytest.raises(BittrueError, match="d.pt: holds (more than tensors|no tensor)"):
        inputs_at("d.pt", (2, 3))
    assert not Path("ran").exists()


def test_a_type_that_is_not_read():
    with zipfile.ZipFile("d.xlsx", "w") as archive:
        archive.writestr("sheet.xml", "")
    with pytest.raises(BittrueError, match=r"d.xlsx: files of the type .xlsx are not read.*\.npy.*\.csv.*\.png.*\.wav"):
        inputs_at("d.xlsx", (2, 3))


DATASETS = """
import itertools, torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

x, y = torch.arange(30.0).reshape(5, 2, 3), torch.arange(5)
dataset = TensorDataset(x, y)
shuffled = DataLoader(dataset, 2, shuffle=True)
pair = x, y
listed = [(x[:3], y[:3]), (x[3:].double(), y[3:])]
used_once = iter(listed)

def batches():
    for at in (0, 3):
        yield {"image": x[at : at + 3].numpy(), "label": list("abcde")[at : at + 3]}

class Plain:
    def __len__(self):
        return 5
    def __getitem__(self, index):
        return x[index].numpy(), index

class Streamed(IterableDataset):
    def __iter__(self):
        return zip(x, y)

two_inputs = DataLoader([((a, -a), b) for a, b in dataset], 2)
boxes = [(x, [{"boxes": 1}] * 5)]
samples = list(dataset)
triples = [(x, x, y)]
ragged = [x, x[:, :1]]
nothing = []
number = 3
endless = itertools.repeat(x)

def failing():
    yield x
    raise KeyError("oops")
"""


@pytest.fixture
def datasets():
    Path("sets.py").write_text(DATASETS)


@pytest.mark.parametrize(
    "name",
    ["dataset", "shuffled", "pair", "listed", "used_once", "batches", "Plain", "Streamed", "two_inputs", "samples"],
)
def test_datasets_keep_inputs_and_labels_together(datasets, name):
    state = torch.get_rng_state()
    data = read_data(f"sets.py:{name}", provided)
    (labels,) = read_labels(f"./sets.py:{name}", [data], 5, provided).batches(5)
    assert sorted(labels) == [0, 1, 2, 3, 4]
    assert len(data.inputs) == (2 if name == "two_inputs" else 1)
    assert np.array_equal(data.inputs[0].whole(), X[labels])
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("triples", "batch 0: has 3 parts"),
        ("ragged", r"batch 1: has shape \(1, 3\)"),
        ("nothing", "gives no data"),
        ("number", "gives a int"),
        ("endless", "If it has no end"),
        ("failing", r"sets.py:\d+: failing raised KeyError"),
        ("datset", "Did you mean 'dataset'"),
    ],
)
def test_refused_datasets(datasets, name, message, monkeypatch):
    monkeypatch.setattr(stored, "_MOST_SPOOLED_BYTES", 1000)
    with pytest.raises(BittrueError, match=message):
        read_data(f"sets.py:{name}", provided)


def test_unusable_labels_matter_only_when_they_are_needed(datasets):
    assert np.array_equal(inputs_at("sets.py:boxes", (2, 3)), X)
    assert np.array_equal(labels_at("sets.py:y", 5), Y)
    with pytest.raises(BittrueError, match="the labels of batch 0"):
        labels_at("sets.py:boxes", 5)
