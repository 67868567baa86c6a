"""A file that bittrue exported, as the model. The answers are the shared networks', the source's or ONNX Runtime's."""

import copy
import json
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper

import bittrue
from bittrue import BittrueError, BittrueWarning, ai8x
from bittrue.files.onnx_reading import cut

from helpers.common import (
    DATA,
    NETWORKS,
    Net,
    assert_same,
    bits,
    forward,
    needs_dynamo,
    needs_shared,
    network,
    noise,
    outputs_of,
    random_network,
    randomize,
    run_onnx,
    small_net,
    use,
)

ENGINES = ("numpy", "native", "onnxruntime", "torch", "litert")
X = noise(5, 3, 8, 8)
modes = pytest.mark.parametrize("mode", ["full", "integer"])


@needs_shared
@modes
@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.slow
def test_the_shared_networks(name, mode, cli, tmp_path):
    source, expected = network(name)
    path = bittrue.export(source, expected["input"], tmp_path / "net.onnx", mode).path
    model, wanted = bittrue.load(path), {key[6:]: y for key, y in expected.items() if key.startswith("layer/")}
    for engine in ENGINES:
        simulator = bittrue.Simulator(model, engine=engine)
        assert_same(simulator.run(expected["input"]), outputs_of(expected))
        layers = simulator.layers(expected["input"])
        assert_same([layers[key] for key in wanted], list(wanted.values()))
    np.save(tmp_path / "x.npy", expected["input"])
    cli("golden", "record", path, "--inputs", tmp_path / "x.npy", "--vectors", 3, "-o", tmp_path / "set")
    cli("golden", "check", tmp_path / "set")


@pytest.mark.sampled(every=5)
@modes
@pytest.mark.parametrize("seed", range(12))
def test_random_networks_go_from_file_to_file(seed, mode, tmp_path):
    source, x = random_network(seed)
    model = bittrue.load(bittrue.export(source, x, tmp_path / "first.onnx", mode).path)
    assert_same(bittrue.Simulator(model, engine="torch").run(x), forward(source, x))
    other = bittrue.export(model, None, tmp_path / "second.onnx", "full" if mode == "integer" else "integer").path
    assert_same(run_onnx(other, x), forward(source, x))


def glued(self, x, y):
    a, b = self.a(x), self.b(torch.nn.functional.max_pool2d(self.a(self.add(x, y)).relu(), 1).flip(2))
    return torch.cat((self.c(a), b), 1).clamp(-40, 24).permute(0, 2, 3, 1), torch.nn.functional.pad(b, (1, 0))


@modes
def test_glue_shared_layers_and_final_scales(mode, tmp_path):
    use()
    source = randomize(Net(glued, add=ai8x.Add(), **{name: ai8x.Conv2d(3, 3, 1, **bits()) for name in "abc"}))
    source.b.set_exponent(-1.0)
    source.c.set_exponent(2.0)
    x = (X, noise(5, 3, 8, 8, seed=1))
    model = bittrue.load(bittrue.export(source, x, tmp_path / "net.onnx", mode).path)
    for engine in ENGINES:
        assert_same(bittrue.Simulator(model, engine=engine).run(x), forward(source, x))
    assert bittrue.compare(model, None)


def test_a_layer_in_software(tmp_path):
    use(84)
    source = randomize(torch.nn.Sequential(ai8x.FusedSoftwareLinearReLU(6, 5, True), ai8x.SoftwareLinear(5, 2)))
    model = bittrue.load(bittrue.export(source, x := noise(4, 6), tmp_path / "net.onnx").path)
    assert_same(bittrue.Simulator(model, engine="torch").run(x), forward(source, x))


def test_the_hosts_tail_stays_with_a_full_file(cli, tmp_path):
    def export(threshold):
        source = small_net(lambda y: ((y / 4096).softmax(1), y.argmax(1), y > threshold))
        return bittrue.export(source, X, tmp_path / "net.onnx").path

    model = bittrue.load(path := export(10**6))
    for engine in ENGINES:
        assert_same(bittrue.Simulator(model, engine=engine).run(X), run_onnx(path, X))
    assert bittrue.compare(model, X)
    assert_same(run_onnx(bittrue.export(model, None, tmp_path / "again.onnx").path, X), run_onnx(path, X))
    with pytest.warns(BittrueWarning, match="stops before .*softmax"):
        bittrue.export(model, None, tmp_path / "integer.onnx", "integer")
    cli("golden", "record", path, "--vectors", 2, "-o", tmp_path / "set")
    cli("golden", "check", tmp_path / "set")
    export(10**6 + 1)
    assert "changed" in cli("golden", "check", tmp_path / "set", status=1).out


@modes
def test_every_command_takes_it_alone(mode, cli, demo):
    cli("export", *demo, "--mode", mode, "-o", "net.onnx")
    for index, model in enumerate((demo, ["net.onnx"])):
        cli("run", *model, "--inputs", "inputs.npy", "--layers", "-o", f"{index}.npz")
        cli("evaluate", *model, "--inputs", "inputs.npy", "--labels", "labels.npy", "--json", f"top{index}.json")
        cli("inspect", *model, "--json", f"fit{index}.json")
    assert_same(*(list(np.load(f"{index}.npz").values()) for index in (0, 1)))
    for name, key in (("top", "confusion"), ("fit", "layers")):
        first, second = (json.loads(Path(f"{name}{index}.json").read_text())[key] for index in (0, 1))
        assert first == second
    assert "net.onnx: all" in cli("compare", "net.onnx").out
    cli("export", "net.onnx", "-o", "net.tflite")
    cli("golden", "record", "net.onnx", "--vectors", 3, "-o", "set")
    cli("golden", "check", "set", "--against", "net.tflite")
    cli("golden", "update", "set")
    for extra in (demo[1:3], ["--device", "MAX78002"], ["--avg-pool-rounding"], ["--input-shape", "1,9,9"]):
        assert "net.onnx: " in cli("inspect", "net.onnx", *extra, status=2).err
    assert "would be overwritten" in cli("golden", "record", "set/model.onnx", "--force", "-o", "set", status=2).err


def edit_weight(file):
    tensor = next(x for x in file.graph.initializer if x.name == "fc.weight")
    tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor)[::-1].copy(), tensor.name))


def edit_padding(file):
    pads = next(x for node in file.graph.node for x in node.attribute if x.name == "pads" and any(x.ints))
    pads.ints[:] = [2, 2, 0, 0]


def edit_graph(file):
    entry = next(x for x in file.metadata_props if x.key == "bittrue.graph")
    edited, count = re.subn(r'"clamp": ?\[0,', '"clamp":[-128,', entry.value)  # takes each ReLU away
    assert count
    entry.value = edited


@modes
@pytest.mark.parametrize("edit", [edit_weight, edit_padding, edit_graph])
def test_an_edited_file_is_run_as_it_is_or_refused(edit, mode, cli, tmp_path):
    path = bittrue.export(small_net(), X, tmp_path / "net.onnx", mode).path
    cli("golden", "record", path, "--vectors", 2, "-o", tmp_path / "set")
    edit(file := onnx.load(path))
    onnx.save(file, path)
    with pytest.warns(BittrueWarning, match="edited.* no layers"):
        model = bittrue.load(path)
    assert_same(bittrue.Simulator(model).run(X), run_onnx(path, X))
    for engine in ("numpy", "torch", "litert"):
        with pytest.raises(BittrueError, match="edited"):
            bittrue.Simulator(model, engine=engine)
    for command in (["inspect"], ["compare"], ["export", "-o", tmp_path / "b.onnx"]):
        assert "edited" in cli(command[0], path, *command[1:], status=2).err
    assert "edited" in cli("golden", "check", tmp_path / "set", status=1).out


def test_saving_it_another_way_is_no_edit(tmp_path):
    path = bittrue.export(small_net(), X, tmp_path / "net.onnx").path
    file = onnx.shape_inference.infer_shapes(onnx.load(path))
    onnx.save(file, path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    assert_same(bittrue.Simulator(bittrue.load(path), engine="numpy").run(X), forward(small_net(), X))
    del file.metadata_props[:]
    onnx.save(file, path)
    with pytest.raises(BittrueError, match="did not export it"):
        bittrue.load(path)


@modes
def test_the_weights_are_not_stored_twice(mode, tmp_path):
    use()
    path = bittrue.export(randomize(ai8x.Linear(1024, 100, **bits())), noise(1, 1024), tmp_path / "a.onnx", mode).path
    assert path.stat().st_size < 1.05 * 102400 * (4 if mode == "full" else 1)


def test_files_without_a_graph_run_on_their_own_runtime(tmp_path):
    for last in (False, True):
        path = bittrue.export(small_net(), X, tmp_path / "net.tflite", channels_last=last).path
        simulator = bittrue.Simulator(bittrue.load(path))
        assert_same(simulator.run(X), forward(small_net(), X))
        assert (simulator.engine, [*simulator.layers(X)]) == ("litert", ["conv1", "conv2", "fc"])
    rough = bittrue.export(small_net(), X, tmp_path / "rough.onnx", "simplified").path
    with pytest.warns(BittrueWarning, match="inexact"):
        assert_same(bittrue.Simulator(bittrue.load(rough)).run(X), run_onnx(rough, X))


def test_exports_of_the_first_release_run(cli, tmp_path):
    path = shutil.copy(DATA / "format-1" / "set" / "model.onnx", tmp_path)
    np.save(tmp_path / "x.npy", x := noise(4, 1, 8, 8))
    cli("run", path, "--inputs", tmp_path / "x.npy", "-o", tmp_path / "y.npz")
    assert_same([np.load(tmp_path / "y.npz")["output0"]], run_onnx(onnx.load(path), x))


def test_no_torch_is_imported(cli, demo):
    cli("export", *demo, "-o", "net.onnx")
    cli("export", *demo, "-o", "net.tflite")
    cli("golden", "record", *demo, "--vectors", 2, "-o", "set")
    commands = ["inspect net.onnx"]
    for name in ("net.onnx", "net.tflite"):
        commands += [f"run {name} --inputs inputs.npy --layers -o y.npz", f"golden check set --against {name}"]
        commands += [f"evaluate {name} --inputs inputs.npy --labels labels.npy"]
    script = (
        f"import sys, bittrue.cli as c; sys.exit(any(c.main(x.split()) for x in {commands}) or 'torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.fixture
def without_torchscript(monkeypatch):
    export = torch.onnx.export

    def newer(*args, dynamo=True, **options):
        if not dynamo:
            raise NotImplementedError("the TorchScript exporter has been removed")
        return export(*args, dynamo=True, **options)

    monkeypatch.setattr(torch.onnx, "export", newer)


@needs_dynamo
@pytest.mark.parametrize("seed", [None, 0, 3, 7])
@pytest.mark.slow
def test_traced_modes_outlive_the_deprecated_exporter(seed, without_torchscript, tmp_path, capfd):
    source, x = (small_net(lambda y: y.view(len(y), -1).argmax(1)), X) if seed is None else random_network(seed)
    assert bittrue.export(source, x, tmp_path / "full.onnx").exactness == "exact"
    assert_same(run_onnx(tmp_path / "full.onnx", x), forward(source, x))
    assert_same(bittrue.Simulator(bittrue.load(tmp_path / "full.onnx"), engine="numpy").run(x), forward(source, x))
    bittrue.export(source, x, tmp_path / "rough.onnx", "simplified")
    assert run_onnx(tmp_path / "rough.onnx", x)[0].shape == forward(source, x)[0].shape
    bittrue.testing.assert_nodes(tmp_path / "rough.onnx", absent=["Floor"])
    assert b"site-packages" not in (tmp_path / "full.onnx").read_bytes()
    assert capfd.readouterr() == ("", "")


def test_a_broken_exporter_is_not_blamed_on_the_model(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.onnx, "export", lambda *_, **__: 1 / 0)
    with pytest.raises(BittrueError, match="exporters of torch .* Mode 'integer'") as raised:
        bittrue.export(small_net(), X, tmp_path / "net.onnx")
    assert "forward" not in str(raised.value)
    bittrue.export(small_net(), X, tmp_path / "net.onnx", "integer")


@needs_dynamo
def test_the_newer_exporter_takes_an_input_or_a_repeat_as_an_output(without_torchscript, tmp_path):
    source = Net(lambda s, x: (y := s.a(x), y, x, x), a=small_net().conv1)
    assert_same(run_onnx(bittrue.export(source, X, tmp_path / "net.onnx").path, X), forward(source, X))


def test_a_constant_among_the_outputs(tmp_path):
    priors = torch.arange(8.0).view(4, 2)
    source = small_net(lambda y: (y, priors))
    model = bittrue.load(path := bittrue.export(source, X, tmp_path / "net.onnx").path)
    assert_same(bittrue.Simulator(model).run(X), forward(source, X))
    graph = (file := onnx.load(path)).graph  # some exports hold it as an initializer that no node reads
    graph.initializer.append(numpy_helper.from_array(priors.numpy(), "bare"))
    graph.output[1].name = "bare"
    assert_same(run_onnx(cut(file, ["input0"], ["output0", "bare"]), X), forward(source, X))


@pytest.mark.filterwarnings("ignore:.* labelled inexact")
@pytest.mark.parametrize("mode", ["integer", "tflite", "simplified"])
def test_a_file_remembers_the_tail_that_it_stops_before(mode, tmp_path):
    def told():
        return pytest.warns(BittrueWarning, match="stops before neg, div, softmax")

    source = small_net(lambda y: (-y / 4096).softmax(1))
    whole = bittrue.load(bittrue.export(source, X, tmp_path / "whole.onnx").path)
    with told():
        path = bittrue.export(
            whole, X, tmp_path / "net.tflite" if mode == "tflite" else tmp_path / "net.onnx", mode
        ).path
    with told():
        model = bittrue.load(path)
    for name in ("again.onnx", "again.tflite") if model.has_graph else ():
        with told():
            again = bittrue.export(model, None, tmp_path / name).path
        with told():
            bittrue.load(again)
        assert bittrue.compare(source, X, again)


@pytest.mark.parametrize(("name", "tail"), [("a.onnx", None), ("a.onnx", lambda y: y.argmax(1)), ("a.tflite", None)])
def test_a_loaded_file_can_be_pickled_and_copied(name, tail, tmp_path):
    model = bittrue.load(path := bittrue.export(source := small_net(tail), X, tmp_path / name).path)
    model.file.run([X], layers=True)  # which opens its sessions
    path.unlink()
    for twin in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert_same(bittrue.Simulator(twin).run(X), forward(source, X))
        assert not twin.has_graph or bittrue.compare(twin, X)


@pytest.mark.filterwarnings("ignore:the file stops before")
def test_an_edited_tail_does_not_pass_in_silence(tmp_path):
    path = bittrue.export(source := small_net(lambda y: (y / 4096).softmax(1)), X, tmp_path / "net.onnx").path
    for name, model in (("file", path), ("module", source)):
        bittrue.golden.record(model, X[:1], tmp_path / name, vectors=2)
        assert bittrue.golden.check(tmp_path / name, against=path)
    fixed, turned = onnx.load(path), onnx.load(path)
    fixed.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    next(x for x in turned.graph.node if x.op_type == "Softmax").attribute[0].i = 0
    for name, file, passes in (("file", turned, False), ("module", turned, False), ("file", fixed, True)):
        onnx.save(file, path)
        result = bittrue.golden.check(tmp_path / name, against=path)
        assert bool(result) == passes
        assert ("host's tail changed" in str(result)) != passes


@pytest.mark.filterwarnings("ignore:the file stops before")
@pytest.mark.parametrize("tail", [lambda y: {"scores": y}, lambda y: y.softmax(1), lambda y: {"a": y, "b": y > 0}])
def test_a_set_of_a_module_passes_its_own_export(tail, tmp_path):
    def exported(tail):
        return bittrue.load(bittrue.export(small_net(tail), X, tmp_path / "net.onnx").path)

    bittrue.golden.record(small_net(tail), X[:1], tmp_path / "set", vectors=2)
    assert bittrue.golden.check(tmp_path / "set", model=exported(tail))
    for other in (torch.sigmoid, lambda y: (y, y), lambda y: (y, y > 10**6)):
        assert not bittrue.golden.check(tmp_path / "set", model=exported(other))


def test_a_file_with_free_sizes_is_refused_for_that(tmp_path):
    file = onnx.load(path := bittrue.export(small_net(), X, tmp_path / "net.onnx").path)
    file.graph.input[0].type.tensor_type.shape.dim[2].dim_param = "height"
    onnx.save(file, path)
    with pytest.raises(BittrueError, match=r"net\.onnx: leaves the size of an input open.* --against"):
        bittrue.load(path)
    assert bittrue.compare(small_net(), X, path)
