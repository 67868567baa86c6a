"""What `inspect` tells of a TFLite file: its hazards, and its arena."""

import html
import json
from pathlib import Path

import numpy as np
import pytest

import bittrue
from bittrue.importer.tflite.operators import READERS
from bittrue.targets.tflite_micro.arena.kernels import KERNELS, WITH_STATE

from helpers.common import DATA, SHARED, needs_shared
from helpers.int8_files import Maker, single_operator
from helpers.litert import packed, schema, unpacked

DEFECTS = np.load(DATA / "int8-kernel-defects.npz")
ANSWERS = np.load(DATA / "int8-runtimes.npz")
RELEASED = DATA / "release-d5b9320"
# What arena_used_bytes() returned on QEMU's Cortex-M4, with CMSIS-NN.
MEASURED_ARENAS = {
    "ad01": 2_580,
    "micro_speech": 6_836,
    "kws": 22_820,
    "resnet8": 54_996,
    "vww": 100_708,
    "person_detect": 82_308,
}


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def report(cli):
    """Runs the command, which must exit with 0. Gives its JSON, its text and its page."""

    def run(path, *options):
        text = cli("inspect", path, *options, "--json", "r.json", "--html", "r.html").out
        return json.loads(Path("r.json").read_text()), text, html.unescape(Path("r.html").read_text())

    return run


def saved(content):
    Path("net.tflite").write_bytes(bytes(content))
    return "net.tflite"


def copies(count, size):
    """A chain of operators that each copy `size` bytes."""
    maker = Maker(0)
    x = maker.input([1, size])
    for _ in range(count):
        x = maker.add("RESHAPE", [x, maker.integers([1, size])], maker.like(x))
    return maker.content(x)


def with_offline_plan(content, offsets):
    model = unpacked(content)
    entry = schema.MetadataT()
    entry.name = "OfflineMemoryAllocation"
    entry.buffer = len(model.buffers)
    model.metadata = [entry]
    buffer = schema.BufferT()
    buffer.data = np.array([1, 0, len(offsets), *offsets], "<i4").view(np.uint8)
    model.buffers.append(buffer)
    return packed(model)


@pytest.mark.parametrize(
    ("content", "layer", "where"),
    [
        (DEFECTS["conv_2d-131/model"], "0_conv_2d", ["cmsis-nn-helium"]),
        (DEFECTS["grouped-13/model"], "0_conv_2d", ["esp-nn", "arduino", "edge-impulse"]),
        (ANSWERS["fc_channel-2207/model"], "0_fully_connected", ["arduino", "edge-impulse"]),
    ],
    ids=["helium", "groups", "per channel"],
)
def test_a_hazard_is_in_every_form_of_the_report(report, content, layer, where):
    found, text, page = report(saved(content))
    (hazard,) = found["hazards"]
    assert list(hazard) == ["layer", "where", "cause", "remedy"]
    assert (hazard["layer"], hazard["where"]) == (layer, where)
    for shown in (text, page):
        assert all(words in shown for words in (", ".join(where), hazard["cause"], hazard["remedy"]))
        assert "No hazards" not in shown
    assert f"hazard in {layer}\n" in text
    result = bittrue.inspect("net.tflite")
    assert result
    assert [(each.layer, list(each.where)) for each in result.hazards] == [(layer, where)]


def test_hazards_are_told_from_the_device_that_is_named(report):
    found, _, _ = report(saved(ANSWERS["fc_channel-2207/model"]), "--device", "arduino")
    assert [hazard["where"] for hazard in found["hazards"]] == [["tflite-micro", "tflite-micro-2026-10"]]


def test_a_file_without_hazards_is_said_to_have_none(report):
    found, text, page = report(saved(ANSWERS["conv_2d-1915/model"]))
    assert found["hazards"] == []
    assert "No hazards" in text
    assert "No hazards" in page


def test_a_device_that_refuses_a_layer_names_it_and_a_way_on(cli):
    printed = cli("inspect", saved(DEFECTS["grouped-13/model"]), "--device", "arduino", "--json", "r.json", status=2)
    assert all(words in printed.err for words in ("net.tflite", "CONV_2D", "groups", "--device tflite-micro"))
    assert not printed.out
    assert not Path("r.json").exists()


def test_an_export_has_the_hazards_and_the_arena_of_its_file():
    model = bittrue.load(saved(DEFECTS["conv_2d-131/model"]))
    bittrue.export(model, None, "net.onnx")
    of_file = bittrue.inspect(model)
    of_export = bittrue.inspect("net.onnx")
    assert of_export.hazards == of_file.hazards != []
    assert of_export.arena.by_core == of_file.arena.by_core


def test_an_export_without_its_operators_is_not_said_to_have_no_hazards(report):
    found, text, page = report(RELEASED / "multipliers" / "integer.onnx")
    assert (found["hazards"], found["arena"]) == (None, None)
    for shown in (text, page):
        assert "Not checked: hazards" in shown
        assert "No hazards" not in shown


def test_a_chip_has_neither(report, demo):
    found, text, page = report(*demo)
    assert (found["hazards"], found["arena"]) == (None, None)
    assert "hazard" not in (text + page).lower()


@needs_shared
@pytest.mark.parametrize("name", MEASURED_ARENAS)
def test_the_arena_is_what_a_cortex_m4_used(report, name):
    found, text, page = report(SHARED / "int8" / f"{name}.tflite")
    used = MEASURED_ARENAS[name]
    assert found["totals"]["arena_bytes"] == found["arena"]["cortex-m4"]["used_bytes"] == used
    for shown in (text, page):
        assert f"Cortex-M4: {used:,} bytes" in shown
        assert found["arena"]["basis"] in shown


def test_tensors_share_bytes_unless_the_files_own_plan_parts_them():
    content = copies(3, 1024)
    planned = bittrue.inspect(saved(content)).arena
    assert 2 * 1024 < planned.used_bytes < 3 * 1024
    offsets = [0, -1, 1024, -1, 2048, -1, 3072]  # every second tensor is a constant
    apart = bittrue.inspect(saved(with_offline_plan(content, offsets))).arena
    assert apart.used_bytes == planned.used_bytes + 2 * 1024
    assert "plan is followed" in apart.basis
    unusable = bittrue.inspect(saved(with_offline_plan(content, offsets[:-1]))).arena
    assert unusable.used_bytes == planned.used_bytes
    assert "is left out" in unusable.basis


@pytest.mark.parametrize("kind", ["CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "AVERAGE_POOL_2D"])
def test_an_image_that_is_declared_without_its_batch_axis_is_refused(kind):
    model = unpacked(single_operator(kind, 0))
    (graph,) = model.subgraphs
    result = graph.tensors[graph.outputs[0]]
    result.shape = result.shape[1:]
    with pytest.raises(bittrue.BittrueError, match="its result has shape|its input has shape"):
        bittrue.inspect(saved(packed(model)))


def test_every_operator_has_its_kernels_memory_listed():
    assert set(READERS) <= set(KERNELS) | WITH_STATE
