import itertools
import json
import shutil
import subprocess
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper

import bittrue
from bittrue import ai8x
from bittrue.files import onnx_metadata
from bittrue.layers.capture.captured import capture
from bittrue.simulator.golden import store
from bittrue.simulator.golden.finding import seal
from bittrue.simulator.golden.vectors.findings import Examiner

from helpers.common import (
    NETWORKS,
    SHARED,
    Net,
    assert_same,
    bits,
    edit_checkpoint,
    needs_shared,
    network_arguments,
    noise,
    randomize,
    run_onnx,
    small_net,
    use,
)

X = noise(2, 3, 8, 8)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def data_sets(folder):
    """Read with nothing but onnx."""
    for data in sorted(Path(folder).glob("test_data_set_*"), key=lambda path: int(path.name.rpartition("_")[2])):
        yield [
            [numpy_helper.to_array(onnx.load_tensor(x)) for x in sorted(data.glob(f"{side}_*.pb"))]
            for side in ("input", "output")
        ]


@pytest.fixture
def recorded(cli, demo):
    cli("golden", "record", *demo, "--vectors", "4", "-o", "set")
    return Path("set")


@needs_shared
@pytest.mark.slow
def test_real_networks(cli, tmp_path):
    totals = np.zeros(2)
    for name in NETWORKS:
        first, moved = tmp_path / "first" / name, tmp_path / "moved" / "deeper" / name
        shutil.copytree(SHARED / "networks" / name, first, copy_function=shutil.copyfile)
        first.chmod(0o755)
        cli(
            "golden",
            "record",
            *network_arguments(name, folder=first),
            "-o",
            first / "set",
            "--json",
            tmp_path / "r.json",
        )
        rows = json.loads((tmp_path / "r.json").read_text())["coverage"]["faults"].values()
        possible, chosen, random = (sum(row[key] for row in rows) for key in ("possible", "chosen", "random"))
        assert chosen >= random
        totals += chosen, possible
        assert name != "cifar10" or sum(map(len, contents(first / "set").values())) < 3e6
        for inputs, outputs in data_sets(first / "set"):
            assert_same(run_onnx(first / "set" / "model.onnx", tuple(inputs)), outputs)
        shutil.move(first, moved)
        cli("golden", "check", moved)
        edit_checkpoint(
            moved / "quantized.pth.tar",
            lambda state: next(x for k, x in state.items() if k.endswith(".output_shift")).sub_(1),
        )
        layer = next(iter(store.read_manifest(moved / "set")["layers"]))
        assert f"{layer}: shift changed" in cli("golden", "check", moved, status=1).out
    assert totals[0] >= 0.95 * totals[1]


def test_the_folder_follows_the_convention_and_is_reproducible(cli, demo, recorded):
    assert json.loads((recorded / "data.json").read_text()) == {"atol": 0, "rtol": 0}
    sets = list(data_sets(recorded))
    assert len(sets) == 4
    assert np.array_equal(sets[0][0][0][0], np.load("sample.npy"))
    for inputs, outputs in sets:
        assert_same(run_onnx(recorded / "model.onnx", tuple(inputs)), outputs)
    before = contents(recorded)
    assert "--force" in cli("golden", "record", *demo, "-o", recorded, status=2).err
    cli("golden", "record", *demo, "-o", recorded, "--force")
    assert len(list(data_sets(recorded))) == 16
    bittrue.golden.record(
        "model.py", np.load("sample.npy")[None], recorded, checkpoint="quantized.pth.tar", vectors=4, force=True
    )
    assert contents(recorded) == before
    assert str(Path.cwd().parent).encode() not in before[Path("golden.json")]


def nudge(values, step):
    values.view(-1)[0] += step if values.view(-1)[0] <= 0 else -step


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda state: nudge(state["conv2.op.weight"], 1), "conv2: weight changed"),
        (lambda state: nudge(state["conv3.op.bias"], 8), "conv3: bias changed"),
        (lambda state: nudge(state["conv4.output_shift"], 1), "conv4: shift changed"),
        (lambda state: state["fc.final_scale"].add_(1), "fc: final_scale changed"),
    ],
)
def test_one_step_fails_and_update_accepts_it(edit, words, cli, recorded):
    inputs = [x for x, _ in data_sets(recorded)]
    edit_checkpoint("quantized.pth.tar", edit)
    assert words in cli("golden", "check", ".", status=1).out
    assert words in cli("golden", "update", ".").out
    cli("golden", "check", ".")
    assert np.array_equal([x for x, _ in data_sets(recorded)], inputs)


def test_what_the_chip_cannot_see_passes(cli, recorded):
    edit_checkpoint(
        "quantized.pth.tar", lambda state: (state["conv1.op.bias"].add_(127), state["fc.output_shift"].add_(1))
    )
    Path("model.py").write_text(Path("model.py").read_text() + "# a comment\n")
    (recorded / "golden.json").write_bytes((recorded / "golden.json").read_bytes().replace(b"\n", b"\r\n"))
    assert "other bytes" in cli("golden", "check", recorded).out


def test_an_edit_to_the_model_and_an_upgrade_are_named(cli, recorded, monkeypatch):
    Path("model.py").write_text(Path("model.py").read_text().replace("FusedAvgPool", "FusedMaxPool"))
    monkeypatch.setattr("bittrue.simulator.golden.sources.metadata.version", lambda name: "99")
    printed = cli("golden", "check", recorded, "--json", "r.json", "--junit", "r.xml", status=1).out
    assert all(words in printed for words in ("first at conv4", "conv4: pooling changed", "onnxruntime changed from"))
    assert json.loads(Path("r.json").read_text())["sets"][0]["first"]["name"] == "conv4"
    assert ElementTree.parse("r.xml").getroot().attrib["failures"] == "4"  # with the native engine


def test_a_weight_that_no_vector_shows_still_fails(tmp_path):
    model = small_net()
    model.conv1.op.weight.data[0], model.conv1.op.bias.data[0] = 0, -12800
    bittrue.golden.record(model, X, tmp_path, vectors=4)
    model.conv1.op.weight.data[0, 0, 0, 0] = 1
    (result,) = bittrue.golden.check(tmp_path, model=model).sets.values()
    assert (bool(result), result.first, result.changes[0].layer) == (False, None, "conv1")


def test_damage_is_never_a_pass(cli, recorded):
    for path, content in contents(recorded).items():
        edited = (
            content.replace(b"MAX78000", b"MAX78002")
            if path.name == "golden.json"
            else content[:-1] + bytes([content[-1] ^ 1])
        )
        for damaged in (None, b"", content[: len(content) // 2], edited):
            (recorded / path).unlink() if damaged is None else (recorded / path).write_bytes(damaged)
            cli("golden", "check", ".", status=2)
        (recorded / path).write_bytes(content)
    cli("golden", "check", ".")
    shutil.copytree(recorded / "test_data_set_0", recorded / "test_data_set_9")
    assert "not part of the recording" in cli("golden", "check", ".", status=2).err
    shutil.rmtree(recorded)
    assert "no golden set" in cli("golden", "check", ".", status=2).err


@pytest.mark.parametrize(
    ("change", "words"),
    [({"version": store.SEQUENCE_VERSION + 1}, "Upgrade"), ({"files": {"../sample.npy": ""}}, "outside")],
)
def test_manifests_that_are_refused(change, words, cli, recorded):
    manifest = json.loads((recorded / "golden.json").read_text()) | change
    (recorded / "golden.json").write_text(json.dumps({**manifest, "checksum": seal(manifest)}))
    assert words in cli("golden", "check", recorded, status=2).err


def test_against_other_files(cli, demo, recorded):
    for name, mode, status in (("a.onnx", "full", 0), ("b.tflite", "tflite", 0), ("c.onnx", "simplified", 1)):
        cli("export", *demo, "--mode", mode, "-o", name)
        cli("golden", "check", recorded, "--against", name, status=status)


BOARD = r"""
#include <stdio.h>
#include "vectors.h"
int main(void) {
  for (int v = 0; v < GOLDEN_VECTORS; v++) {
    fprintf(stderr, "%d\n", golden_input0[v][GOLDEN_INPUT0_SIZE - 1]);
    for (int i = 0; i < GOLDEN_OUTPUT0_SIZE; i++) printf(i % 2 ? "%d, " : "0x%08x\r\n", golden_output0[v][i]);
  }
  return GOLDEN_OUTPUT0_FINAL_SCALE == 0;
}
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_header_compiles_and_a_boards_dump_is_checked(cli, demo):
    cli("golden", "record", *demo, "--vectors", "3", "-o", "set", "--c-header", "vectors.h")
    Path("board.c").write_text(BOARD)
    subprocess.run(["cc", "-std=c99", "-Wall", "-Wextra", "-Werror", "-pedantic", "board.c", "-o", "board"], check=True)
    done = subprocess.run(["./board"], capture_output=True, text=True, check=True)
    assert list(map(int, done.stderr.split())) == [x[0].flat[-1] for x, _ in data_sets("set")]
    Path("dump.txt").write_text(done.stdout)
    cli("golden", "check", "set", "--outputs", "dump.txt")
    Path("dump.txt").write_text(done.stdout[:-30])
    cli("golden", "check", "set", "--outputs", "dump.txt", status=2)
    outputs = np.concatenate([y[0] for _, y in data_sets("set")])
    for status in (0, 1):
        np.save("dump.npy", outputs)
        outputs.astype("<i4").tofile("dump.bin")
        cli("golden", "check", "set", "--outputs", "dump.npy", status=status)
        cli("golden", "check", "set", "--outputs", "dump.bin", "--scaled", status=status)
        outputs[2, 9] += 1


def test_models_with_a_tail_or_with_other_glue(tmp_path):
    model = small_net(lambda y: y.softmax(1))
    with pytest.warns(bittrue.BittrueWarning, match="stops before"):
        assert bittrue.golden.record(model, X, tmp_path / "tail", vectors=3).mode == "integer"
    assert bittrue.golden.check(tmp_path / "tail", model=model)
    assert bittrue.golden.check(tmp_path / "tail", against=bittrue.export(model, X, tmp_path / "full.onnx").path)
    model = Net(lambda s, x: s.a(torch.maximum(x, x.flip(1))), a=model.conv1)
    with pytest.warns(bittrue.BittrueWarning, match="unproven"):
        assert bittrue.golden.record(model, X, tmp_path / "glue", vectors=3).mode == "full"
    assert bittrue.golden.check(tmp_path / "glue", model=model)


@pytest.mark.filterwarnings("ignore::bittrue.BittrueWarning")
def test_a_tail_that_comes_or_goes_fails(tmp_path):
    plain, tailed = small_net(), small_net(lambda y: y * 3)
    bittrue.golden.record(plain, X, tmp_path, vectors=2)
    for model, words in (
        (tailed, "nothing to mul"),
        (small_net(torch.sigmoid), "mul to sigmoid"),
        (plain, "to nothing"),
    ):
        result = bittrue.golden.update(tmp_path, model=model)
        assert not result
        assert words in str(result)
        result = bittrue.golden.check(tmp_path, model=model)
        assert result
        assert ("is not checked" in str(result)) == (model is not plain)


@pytest.mark.filterwarnings("ignore::bittrue.BittrueWarning")
def test_an_output_of_truth_values(tmp_path):
    layer = small_net().conv1
    model, other = (Net(lambda s, x, at=at: s.a(torch.maximum(x, x.flip(1))) > at, a=layer) for at in (0, 9))
    bittrue.golden.record(model, X, tmp_path, vectors=2, c_header=tmp_path / "vectors.h")
    assert bittrue.golden.check(tmp_path, model=model)
    assert not bittrue.golden.check(tmp_path, model=other)


def test_an_update_from_a_module_keeps_the_sources(recorded):
    model = bittrue.load("model.py", "quantized.pth.tar", np.load("sample.npy")[None])
    model.conv2.output_shift.data.sub_(1)
    bittrue.golden.update(recorded, model=model)
    assert "conv2: shift changed" in str(bittrue.golden.check(recorded))


def test_no_report_takes_the_place_of_a_golden_file(cli, demo, recorded):
    before, record = contents(recorded), ["record", *demo, "--force", "-o"]
    for command, flag, name in (
        (["check"], "--json", "golden.json"),
        (["check"], "--html", "test_data_set_0/input_0.pb"),
        (["update"], "--json", "data.json"),
        (record, "--json", "golden.json"),
        (record, "--c-header", "model.onnx"),
    ):
        assert "overwritten" in cli("golden", *command, recorded, flag, recorded / name, status=2).err
    assert contents(recorded) == before
    cli("golden", "check", recorded, "--json", Path(recorded, "report.json"))


def test_each_fault_is_exposed_by_the_value_that_should():
    use()
    layer = ai8x.FusedAvgPoolConv1d(1, 1, 1, **bits())
    layer.op.weight.data.fill_(96)
    layer.op.bias.data.zero_()
    layer.output_shift.data.fill_(1)  # 1.5 times the average
    pairs = np.array([[0, 0], [3, 3], [1, 1], [90, 90], [-90, -90], [-2, -3]], np.int8)[:, None]
    found = {key[1]: x.tolist() for key, x in Examiner(capture(layer, [(1, 2)])).examine((pairs,)).faults.items()}
    assert found == {
        "floored averages": [0, 0, 0, 0, 0, 1],
        "the shift off by one": [0, 1, 1, 0, 0, 1],
        "all biases off by one": [1, 1, 1, 0, 0, 1],
        "half-even rounding": [0, 1, 0, 0, 0, 0],
        "no upper saturation": [0, 0, 0, 1, 0, 0],
        "no lower saturation": [0, 0, 0, 0, 1, 0],
    }
    layer.activate = ai8x.Abs()
    layer.output_shift.data.fill_(0)  # 0.75 times: nothing can saturate
    found = {key[1]: x.tolist() for key, x in Examiner(capture(layer, [(1, 2)])).examine((pairs,)).faults.items()}
    assert found["Abs before rounding"] == [0, 0, 0, 0, 1, 1]
    assert not [name for name in found if "saturation" in name]


def test_the_search_reaches_what_noise_does_not(tmp_path):
    use()
    layer = randomize(ai8x.Linear(256, 2, **bits()))
    layer.output_shift.data.fill_(-6)
    corners = bittrue.golden.record(layer, noise(1, 256), tmp_path).coverage["corners"]
    assert corners["upper limit"] == corners["lower limit"] == {"possible": 1, "chosen": 1, "random": 0}
    outputs = np.concatenate([y[0] for _, y in data_sets(tmp_path)])
    assert (outputs.min(), outputs.max()) == (-128, 127)


@pytest.mark.parametrize("file", ["full.onnx", "integer.onnx", "tflite.tflite"])
def test_reduce_saves_the_layer_alone(file, cli, demo):
    cli("export", *demo, "--mode", Path(file).stem, "-o", file)
    edit_checkpoint("quantized.pth.tar", lambda state: state["conv3.output_shift"].sub_(1))
    cli("compare", *demo, "--against", file, "--reduce", "case", status=1)
    ((inputs, outputs),) = data_sets("case")
    case = onnx.load("case/model.onnx")
    onnx.checker.check_model(case, full_check=True)
    assert sum("Conv" in node.op_type for node in case.graph.node) == 1
    x = np.load("sample.npy")[None]
    layer = bittrue.Simulator(bittrue.load("model.py", "quantized.pth.tar", x), x).layers(x)["conv3"]
    offset = onnx_metadata.stored_layers(onnx.load(file))["conv3"].offset if file.endswith("onnx") else 0
    assert_same(outputs, [layer.astype(int) + offset])
    assert np.array_equal(run_onnx(case, tuple(inputs))[0], outputs[0]) == file.endswith("tflite")


def test_names_stay_text_in_reports(cli, demo):
    name = "<script>&\"'[red]\x1b"
    source = Path("model.py").read_text().replace("self.add = ai8x.Add()", f"self.add_module({name!r}, ai8x.Sub())")
    Path("model.py").write_text(source.replace("self.add(", f"getattr(self, {name!r})("))
    cli("export", *demo, "-o", "net.onnx")
    Path("model.py").write_text(Path("model.py").read_text().replace("Sub", "Add"))
    printed = cli(
        "compare", *demo, "--against", "net.onnx", "--json", "r.json", "--junit", "r.xml", "--html", "r.html", status=1
    )
    shown = name.replace("\x1b", "\\x1b")
    assert shown in printed.out
    assert json.loads(Path("r.json").read_text())["first"]["name"] == name
    assert shown in ElementTree.parse("r.xml").find(".//failure").text
    page = Path("r.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;&amp;" in page
    assert page.count("<svg") == 3


@pytest.mark.parametrize("source", ["model.py", "quantized.pth.tar"])
def test_no_report_or_header_replaces_a_source(cli, demo, source):
    cli("golden", "record", *demo, "--vectors", "1", "-o", "set")
    before = Path(source).read_bytes()
    for command, option in (("check", "--json"), ("check", "--junit"), ("check", "--html"), ("update", "--json")):
        assert "would be overwritten" in " ".join(cli("golden", command, "set", option, source, status=2).err.split())
    with pytest.raises(bittrue.BittrueError, match="is a source"):
        example = np.load("sample.npy")[None]
        bittrue.golden.record("model.py", example, "other", checkpoint="quantized.pth.tar", c_header=source)
    assert Path(source).read_bytes() == before


@pytest.mark.parametrize("seed", range(4))
def test_faults_that_the_set_claims_to_expose_do_change_its_layers(seed, tmp_path):
    """The faults are planted in the checkpoint, and judged in torch: the product's own count has no part in it."""
    coverage = bittrue.golden.record(small_net(seed=seed), noise(1, 3, 8, 8), tmp_path, vectors=3).coverage
    x, exposed = np.concatenate([inputs[0] for inputs, _ in data_sets(tmp_path)]), Counter()
    recorded = np.load(tmp_path / "layers.npz")
    for name, fault in itertools.product(("conv1", "conv2", "fc"), ("the shift off by one", "all biases off by one")):
        layer = (model := small_net(seed=seed)).get_submodule(name)
        (layer.output_shift if "shift" in fault else layer.op.bias).data += 1 if "shift" in fault else 2**layer.bits / 2
        exposed[fault] += (bittrue.Simulator(model, x, "torch").layers(x)[name] != recorded[f"layer/{name}"]).any()
    assert exposed == {"the shift off by one": 2, "all biases off by one": 3}  # a wide layer has no shift
    assert exposed == {fault: coverage["faults"][fault]["chosen"] for fault in exposed}


def test_a_set_does_not_claim_what_its_vectors_miss(tmp_path):
    use()
    layer = ai8x.FusedLinearReLU(1, 1, bias=True, **bits())
    layer.op.weight.data.fill_(1)
    layer.op.bias.data.zero_()
    with pytest.warns(bittrue.BittrueWarning, match="constant"):
        coverage = bittrue.golden.record(layer, np.array([[-128], [-127]]), tmp_path, vectors=2).coverage
    assert [row["chosen"] for row in coverage["faults"].values()] == [0, 0, 0]
