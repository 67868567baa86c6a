"""What release d5b9320 stored still opens, whole, and means what it meant then."""

import shutil

import numpy as np
import onnxruntime
import pytest

import bittrue
from bittrue.graph import serialize

from helpers.common import DATA
from helpers.litert import packed, unpacked

RELEASED = DATA / "release-d5b9320"
EVERY_BYTE = np.arange(-128, 128, dtype=np.int8).reshape(1, 256, 1)


@pytest.mark.parametrize(
    "name", ["multipliers/set", "operators/set", "converted/max78000-set", "converted/tflite-micro-set"]
)
def test_golden_sets_pass(name, cli):
    assert "1 of 1 golden set(s) passed" in cli("golden", "check", RELEASED / name).out


def test_a_set_passes_for_a_model_that_a_released_program_loads():
    assert bittrue.golden.check(RELEASED / "multipliers/set", model=bittrue.load(RELEASED / "multipliers/net.tflite"))


@pytest.mark.parametrize("mode", ["full", "integer"])
def test_exports_keep_their_arithmetic(mode):
    path = RELEASED / "multipliers" / f"{mode}.onnx"
    expected = onnxruntime.InferenceSession(path).run(None, {"input0": EVERY_BYTE})
    source = RELEASED / "multipliers" / "net.tflite"
    exported = bittrue.load(path)
    assert exported.target.name == "tflite-micro-2026-10"
    assert bittrue.compare(exported, None)
    for model in (exported, bittrue.load(source, device="tflite-micro-2026-10")):
        assert all(map(np.array_equal, bittrue.Simulator(model).run(EVERY_BYTE), expected))
    by_default = bittrue.Simulator(bittrue.load(source)).run(EVERY_BYTE)
    assert not any(map(np.array_equal, by_default[:3], expected))  # so the fixture does show the multipliers


def test_a_stored_graph_of_format_1_is_todays_graph(tmp_path):
    stored = bittrue.load(RELEASED / "operators" / "set" / "model.onnx")
    current = bittrue.load(RELEASED / "operators" / "net.tflite", device="tflite-micro-2026-10")
    assert [(x.name, x.kind, x.value) for x in stored.graph.layers] == [
        (x.name, x.kind, x.value) for x in current.graph.layers
    ]
    assert serialize.differing_layers(stored.graph, current.graph) == []
    assert bittrue.export(stored, None, tmp_path / "qdq.onnx", "simplified").exactness == "inexact"
    with pytest.raises(bittrue.BittrueError, match="Use the TFLite file that it was exported from"):
        bittrue.export(stored, None, tmp_path / "net.tflite")


def test_a_changed_weight_fails_its_released_set_though_no_vector_shows_it(cli, tmp_path):
    folder = shutil.copytree(RELEASED / "multipliers", tmp_path / "multipliers")
    model = unpacked((folder / "net.tflite").read_bytes())
    weights = model.subgraphs[0].tensors[model.subgraphs[0].operators[0].inputs[1]]
    weights.quantization.scale = [np.nextafter(weights.quantization.scale[0], np.float32(0))]
    (folder / "net.tflite").write_bytes(packed(model))
    assert "0_fully_connected: parameters changed" in cli("golden", "check", folder / "set", status=1).out


def test_an_inexact_export_keeps_its_device():
    with pytest.warns(bittrue.BittrueWarning, match="inexact"):
        assert bittrue.load(RELEASED / "multipliers" / "simplified.onnx").target.name == "tflite-micro-2026-10"


def test_a_changed_network_fails_its_released_set(cli, tmp_path):
    folder = shutil.copytree(RELEASED / "operators", tmp_path / "operators")
    model = unpacked((folder / "net.tflite").read_bytes())
    last = model.subgraphs[0].tensors[model.subgraphs[0].outputs[-1]]
    last.quantization.scale = [last.quantization.scale[0] * (1 + 2**-20)]  # too little for any vector to show
    (folder / "net.tflite").write_bytes(packed(model))
    assert "scale changed" in cli("golden", "check", folder / "set", status=1).out


def test_an_update_keeps_the_sets_device(cli, tmp_path):
    folder = shutil.copytree(RELEASED / "multipliers", tmp_path / "multipliers")
    assert "0 changed" in cli("golden", "update", folder / "set").out
    assert '"device": "tflite-micro-2026-10"' in (folder / "set" / "golden.json").read_text()
    cli("golden", "check", folder / "set")


@pytest.mark.parametrize(
    ("target", "model"),
    [
        ("max78000", ["max78000/model.py", "-c", "max78000/quantized.pth.tar"]),
        ("max78000", ["max78000/network.yaml", "-c", "max78000/quantized.pth.tar"]),
        ("max78000", ["described/network.yaml", "-c", "described/quantized.pth.tar"]),
        ("tflite-micro", ["tflite-micro/model.tflite"]),
    ],
)
def test_converted_folders_compute_what_they_did(target, model, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED / "converted", tmp_path / "converted"))
    cli("run", *model, "--inputs", f"{target}-encoded.npy", "-o", "y.npz")
    classes = np.load("y.npz")["output0"].reshape(32, -1).argmax(1)
    assert np.array_equal(classes, np.load(f"{target}-decoded.npy").argmax(1))
    cli("golden", "check", f"{target}-set")
