"""A damaged file is refused, or read as its own library reads it. BITTRUE_FUZZ sets the number of cases."""

import contextlib
import json
import os
import pickle
import random
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import bittrue
from bittrue.files.samples import InputFiles
from bittrue.importer.checkpoint.reader import read_checkpoint
from bittrue.importer.data.reader import read_data
from bittrue.importer.policy import read_policy
from bittrue.simulator.golden import board_check, store
from bittrue.simulator.golden.finding import seal

from helpers.common import noise, small_net

CASES = int(os.environ.get("BITTRUE_FUZZ", "300"))
AGREED = []
pytestmark = pytest.mark.filterwarnings("ignore")


def mutants(content, cases=CASES):
    generator = random.Random(0)
    for _ in range(cases):
        damaged = bytearray(content)
        for _ in range(generator.choice([1, 1, 2, 6])):
            at, source = generator.randrange(len(damaged)), generator.randrange(len(content))
            insertion = generator.choice(
                [generator.randbytes(1), b"\xff" * 4, b"\0", b"", content[source : source + 9]]
            )
            damaged[at : at + generator.choice([0, len(insertion), len(insertion), 5])] = insertion
        yield bytes(damaged)


def refusals(path, contents, read):
    count = 0
    for content in contents:
        path.write_bytes(content)
        try:
            read(path)
        except bittrue.BittrueError:
            count += 1
    return count


def tiny_checkpoint():
    layer = bittrue.ai8x.FusedConv1dBNReLU(1, 2, 1)
    return {"arch": "net", "state_dict": torch.nn.Sequential(layer).state_dict(), "extras": {"top1": 1.0}}


def quantize(path):
    bittrue.quantize(path, path.with_name("out.pt"), bn_eps=1e-5, transposed=[])
    ours = read_checkpoint(path).stored
    with contextlib.suppress(pickle.UnpicklingError, RuntimeError, UnicodeError):  # it refuses more than damage
        theirs = torch.load(path, "cpu", weights_only=True)["state_dict"]
        assert list(ours) == list(theirs)
        assert all(torch.equal(ours[key], x) for key, x in theirs.items() if torch.is_tensor(x))
        AGREED.append(path)


def test_old_format_checkpoints(tmp_path):
    torch.save(tiny_checkpoint(), path := tmp_path / "c.pt", _use_new_zipfile_serialization=False)
    assert refusals(path, mutants(path.read_bytes()), quantize) > CASES / 4
    assert AGREED.count(path) > CASES / 100


def test_zipped_checkpoints(tmp_path):
    torch.save(tiny_checkpoint(), path := tmp_path / "c.pt")
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}

    def with_pickle(content):
        with zipfile.ZipFile(path, "w") as archive:
            for name, member in (members | {"c/data.pkl": content}).items():
                archive.writestr(name, member)
        return path.read_bytes()

    assert refusals(path, mutants(path.read_bytes()), quantize) > CASES / 4
    assert refusals(path, map(with_pickle, mutants(members["c/data.pkl"])), quantize) > CASES / 4


@pytest.mark.parametrize("save", [np.save, np.savez_compressed])
def test_arrays(save, tmp_path):
    with (path := tmp_path / "x").open("wb") as stream:
        save(stream, noise(3, 2, 4).astype(np.float32))

    def read(file):
        found = np.concatenate([x for (x,) in InputFiles(read_data(file, dict).inputs).batches([(2, 4)])])
        wanted = np.load(file)
        np.testing.assert_array_equal(
            found, (wanted if save is np.save else wanted[wanted.files[0]]).reshape(found.shape)
        )

    assert CASES > refusals(path, mutants(path.read_bytes()), read) > CASES / 4


def test_policies(tmp_path):
    text, model = (
        b"start_epoch: 1\nweight_bits: 8\noverrides:\n  conv1: {weight_bits: 4, shift_quantile: 0.9}\n",
        small_net(),
    )

    def read(file):
        found, wanted = read_policy(file, model), yaml.safe_load(file.read_bytes())
        assert all(found[key] == (value or {} if key == "overrides" else value) for key, value in wanted.items())

    assert CASES > refusals(tmp_path / "p.yaml", mutants(text), read) > CASES / 4


def test_dumps(tmp_path):
    bittrue.golden.record(small_net(), noise(1, 3, 8, 8), tmp_path / "set", vectors=1)
    golden = store.read(tmp_path / "set")

    def check(path):
        board_check.check_board(golden, path, partial=False, scaled=False, load_recorded_model=lambda: None)

    assert refusals(tmp_path / "d.txt", mutants(b"1, -2 0xff\n4e1 5 # five\n"), check) > CASES / 4


def test_manifests_with_a_matching_checksum(demo):
    """The checksum stops accidents. Past it, any value in any place must still give a result or a clear error."""
    bittrue.golden.record("model.py", np.load("inputs.npy")[:1], "set", checkpoint="quantized.pth.tar", vectors=1)
    path, generator = Path("set/golden.json"), random.Random(0)
    original = path.read_text()

    def forged():
        node = manifest = json.loads(original)
        key = generator.choice(
            ["sources", "options", "libraries", "mode", "inputs", "outputs", "vectors", "layers", "files"]
        )
        while isinstance(node[key], dict | list) and node[key] and generator.random() < 0.7:
            node = node[key]
            key = generator.choice(list(node) if isinstance(node, dict) else range(len(node)))
        node[key] = generator.choice([None, -1, 10**9, "x", [], {}, [None], {"x": 1}])
        manifest["checksum"] = seal(manifest)
        return json.dumps(manifest).encode()

    assert (
        refusals(path, (forged() for _ in range(CASES // 3)), lambda _: str(bittrue.golden.check("set"))) > CASES / 12
    )
