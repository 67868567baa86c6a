"""A file whose inputs or outputs have another scale or zero point never passes, even if all its integers are equal."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import bittrue

from helpers.common import noise, small_net
from helpers.litert import packed, unpacked

pytestmark = pytest.mark.filterwarnings("ignore::bittrue.BittrueWarning")
X = noise(2, 3, 8, 8)


class ReshapesAtBothEnds(nn.Module):
    """Pooling is exact in every runtime, and a RESHAPE passes its integers on whatever the scales are."""

    def forward(self, x):
        return nn.functional.max_pool2d(x.reshape(-1, 1, 4, 4), 2).flatten(1)


def requantized(content, side, scale=1.0, zero_point=0, keep_labels=True):
    file = unpacked(content)
    (graph,) = file.subgraphs
    quantization = graph.tensors[getattr(graph, side)[0]].quantization
    quantization.scale = quantization.scale * scale
    quantization.zeroPoint = quantization.zeroPoint + zero_point
    if not keep_labels:
        file.metadata = None
    return packed(file)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scales")
    data = torch.linspace(-1, 1, 64 * 16).reshape(64, 16)
    bittrue.convert(ReshapesAtBothEnds(), [data], "tflite-micro").save(folder, data)
    bittrue.golden.record(folder / "model.tflite", None, folder / "set", vectors=2)
    return folder


@pytest.mark.parametrize("mode", ["tflite", "integer", "full", "simplified"])
@pytest.mark.parametrize(
    ("side", "change", "words"),
    [
        ("inputs", {}, None),
        ("inputs", {"scale": 2}, "input0 has the scale"),
        ("inputs", {"zero_point": 3}, "input0 has the zero point"),
        ("outputs", {"scale": 2}, "output0 has the scale"),
    ],
)
def test_a_standard_int8_port(side, change, words, mode, recorded, tmp_path, cli):
    other = tmp_path / "other.tflite"
    other.write_bytes(requantized((recorded / "model.tflite").read_bytes(), side, **change))
    if mode != "tflite":
        other = bittrue.export(bittrue.load(other), None, tmp_path / "other.onnx", mode).path
    for command in (["compare", recorded / "model.tflite"], ["golden", "check", recorded / "set"]):
        printed = cli(*command, "--against", other, status=1 if words else 0).out
        assert (words or "values are equal") in printed


def test_an_export_that_has_lost_its_scales_is_not_passed(recorded, tmp_path, cli):
    path = bittrue.export(bittrue.load(recorded / "model.tflite"), None, tmp_path / "net.onnx", "simplified").path
    file = onnx.load(path)
    file.metadata_props.remove(next(entry for entry in file.metadata_props if entry.key == "bittrue.quantization"))
    onnx.save(file, path)
    assert "Export it again" in cli("compare", recorded / "model.tflite", "--against", path, status=2).err


@pytest.mark.parametrize(
    ("scale", "keep_labels", "verdict"),
    [(1, False, "equal"), (2**-7, False, "equal"), (2, False, "unchecked"), (2, True, "differs")],
)
def test_a_chips_port(scale, keep_labels, verdict, tmp_path):
    model = small_net()
    path = Path(bittrue.export(model, X, tmp_path / "net.tflite").path)
    path.write_bytes(requantized(path.read_bytes(), "inputs", scale, keep_labels=keep_labels))
    bittrue.golden.record(model, X, tmp_path / "set", vectors=2)
    (of_set,) = bittrue.golden.check(tmp_path / "set", against=path).sets.values()
    for result in (bittrue.compare(model, X, path), of_set):
        assert (bool(result), result.differs) == (verdict == "equal", verdict == "differs")
    np.save(tmp_path / "dump.npy", bittrue.Simulator(model, X).run(X)[0])  # the remedy for an unchecked scale
    assert bittrue.golden.check(tmp_path / "set", outputs=tmp_path / "dump.npy")
