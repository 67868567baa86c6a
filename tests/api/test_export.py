import json

import numpy as np
import onnx
import pytest

import bittrue

from helpers.common import forward, noise, run_onnx, small_net

X = noise(3, 3, 8, 8)


@pytest.mark.parametrize("mode", ["full", "simplified", "integer"])
def test_files_are_standard_described_and_reproducible(mode, tmp_path):
    first, second = (bittrue.export(small_net(), x, tmp_path / f"{len(x)}.onnx", mode).path for x in (X, X[:1]))
    assert first.read_bytes() == second.read_bytes()
    assert str(tmp_path.parent).encode() not in first.read_bytes()
    assert b".py" not in first.read_bytes()
    file = onnx.load(first)
    assert (file.ir_version, [(x.domain, x.version) for x in file.opset_import]) == (8, [("", 17)])
    assert [(x.name, x.type.tensor_type.shape.dim[0].dim_param) for x in (*file.graph.input, *file.graph.output)] == [
        ("input0", "batch"),
        ("output0", "batch"),
    ]
    labels = {entry.key: entry.value for entry in file.metadata_props}
    assert [labels[f"bittrue.{key}"] for key in ("device", "mode", "input_range")] == ["MAX78000", mode, "-128..127"]
    assert list(json.loads(labels["bittrue.layers"])) == ["conv1", "conv2", "fc"]
    assert {"conv1.weight", "conv2.bias", "fc.weight"} <= {tensor.name for tensor in file.graph.initializer}
    assert {"conv1", "conv2", "fc"} <= {name for node in file.graph.node for name in node.output}


def test_untidied_files_are_exact_too(tmp_path):
    path = bittrue.export(small_net(), X, tmp_path / "net.onnx", simplify=False).path
    assert np.array_equal(run_onnx(path, X)[0], forward(small_net(), X)[0])


def test_remove_clamp(tmp_path):
    path = bittrue.export(small_net(), X, tmp_path / "net.onnx", "simplified", remove_clamp=True).path
    kinds = {node.op_type for node in onnx.load(path).graph.node}
    assert "Relu" in kinds
    assert not kinds & {"Clip", "Min", "Max"}
    with pytest.raises(bittrue.BittrueError, match="simplified"):
        bittrue.export(small_net(), X, path, "full", remove_clamp=True)


def test_a_wrong_export_is_not_written(tmp_path, monkeypatch):
    path = tmp_path / "net.onnx"
    path.write_bytes(b"older")
    monkeypatch.setattr("bittrue.exporter.onnx.integer.shift_forms._NUDGE", 0.99)
    with pytest.raises(bittrue.BittrueError, match="not exact.*conv1"):
        bittrue.export(small_net(), X, path, "integer", force=True)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"older"]
