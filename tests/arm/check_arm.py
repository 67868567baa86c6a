"""Exported files and both fast engines on two emulated Arm64 cores. Only `make test-arm` runs this."""

import pickle
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bittrue
from bittrue.exporter.onnx.integer import pairs, writer
from bittrue.layers.capture.captured import capture

from helpers import int16_files
from helpers.common import DATA, ROOT, SHARED, noise
from helpers.export_cases import GROUPS, are_equal, exported, heavy_pairs, interpreted
from helpers.float_kernels import KERNELS, kernel_case
from helpers.int8_files import OPERATORS, inputs_for, on_micro, single_operator, small_network
from helpers.quantized_exports import jobs_and_answers, wrong_ones

CORES = ["cortex-a72", "neoverse-n1"]  # without and with the dot-product instructions
# The layers that each core gets wrong without the cure.
HIT = {"cortex-a72": ["dense", "deep", "depthwise", "linear"], "neoverse-n1": ["depthwise"]}


@pytest.fixture(scope="module")
def on_arm(tmp_path_factory):
    """Runs jobs on both cores at once. A job is the name of a function in on_arm.py, and its arguments."""
    folder = tmp_path_factory.mktemp("arm")
    (folder / "bittrue").mkdir()
    for source in (ROOT / "api").iterdir():
        (folder / "bittrue" / source.name).symlink_to(source)
    for marker in ROOT.glob("*/__init__.py"):
        shutil.copytree(marker.parent, folder / "bittrue" / marker.parent.name, ignore=shutil.ignore_patterns("*.so"))
    shutil.copy(ROOT / "build" / "arm" / "_kernels.abi3.so", folder / "bittrue" / "simulator" / "engines" / "native")
    python = ["env", f"PYTHONPATH={folder}:{ROOT / 'tests'}", ROOT / "tools" / "arm-python"]
    subprocess.run([*python, CORES[0], "-c", ""], check=True)  # the first call installs it

    def on_core(core):
        subprocess.run([*python, core, ROOT / "tests/arm/on_arm.py", folder / "jobs", folder / core], check=True)
        return pickle.loads((folder / core).read_bytes())

    def run(jobs):
        (folder / "jobs").write_bytes(pickle.dumps(jobs))
        with ThreadPoolExecutor() as pool:
            return dict(zip(CORES, pool.map(on_core, CORES)))

    return run


def graph_of(model, inputs):
    return capture(model, [x.shape[1:] for x in inputs]).graph


@pytest.mark.parametrize("group", GROUPS)
def test_files_and_the_engines_are_exact(group, on_arm, tmp_path):
    if not GROUPS[group]:
        pytest.skip("the shared material is absent")
    jobs, expected = {}, {}
    for name, make in GROUPS[group].items():
        model, inputs, expected[name] = make()
        jobs[name, "engine"] = ("engine", graph_of(model, inputs), [x.astype(np.int8) for x in inputs])
        jobs[name, "native"] = ("native", *jobs[name, "engine"][1:])
        jobs[name, "full"] = ("file", *exported(model, inputs, "full", tmp_path))
        jobs[name, "integer"] = ("file", *exported(model, inputs, "integer", tmp_path))
        jobs[name, "integer, unoptimized"] = (*jobs[name, "integer"], False)
    results = on_arm(jobs)
    assert not [(core, *key) for core in CORES for key in jobs if not are_equal(results[core][key], expected[key[0]])]


def test_standard_int8_is_exact(on_arm, tmp_path):
    contents = {(kind, seed): single_operator(kind, seed) for kind in OPERATORS for seed in range(2)}
    contents |= {("network", seed): small_network(seed) for seed in range(12)}
    contents |= {(path.stem, 0): path.read_bytes() for path in (SHARED / "int8").glob("[kr]*.tflite")}
    jobs, expected = {}, {}
    for name, content in contents.items():
        (tmp_path / "net.tflite").write_bytes(content)
        model, inputs = bittrue.load(tmp_path / "net.tflite"), inputs_for(content, 3)
        expected[name], jobs[name, "engine"] = on_micro(content, inputs), ("engine", model.graph, inputs)
        jobs[name, "native"] = ("native", model.graph, inputs)
        for mode in ("full", "integer"):
            file = bittrue.export(model, None, tmp_path / "net.onnx", mode).path.read_bytes()
            jobs[name, mode] = ("file", file, {f"input{index}": x for index, x in enumerate(inputs)})
    results = on_arm(jobs)
    assert not [(core, *key) for core in CORES for key in jobs if not are_equal(results[core][key], expected[key[0]])]


def test_int16_and_4_bit_weights_are_exact(on_arm, tmp_path):
    jobs, expected = {}, {}
    for case in int16_files.CASES:
        (tmp_path / "net.tflite").write_bytes(content := int16_files.single_operator(case, 1))
        model, inputs = bittrue.load(tmp_path / "net.tflite"), int16_files.inputs_for(content, 3)
        expected[case] = on_micro(content, inputs)
        file = bittrue.export(model, None, tmp_path / "net.onnx", "integer").path.read_bytes()
        jobs[case, "native"] = ("native", model.graph, inputs)
        jobs[case, "integer"] = ("file", file, {f"input{index}": x for index, x in enumerate(inputs)})
    results = on_arm(jobs)
    assert not [(core, *key) for core in CORES for key in jobs if not are_equal(results[core][key], expected[key[0]])]


def test_exports_of_quantized_onnx_are_exact_and_their_originals_are_not(on_arm, tmp_path):
    jobs, expected = jobs_and_answers(tmp_path, seeds=range(0, 15, 2))
    for core, results in on_arm({key: ("plainly", *arguments) for key, arguments in jobs.items()}).items():
        wrong_exports, wrong_originals = wrong_ones(results, expected)
        assert not wrong_exports, core
        assert "resnet.ao_x86" in wrong_originals, core  # whose Add rounds differently here


def test_the_native_engine_on_random_graphs(on_arm):
    results = on_arm({"seeds": ("seeds", range(400))})
    assert results["cortex-a72"]["seeds"] == (["neon", "portable"], [])
    assert results["neoverse-n1"]["seeds"] == (["neon-dot", "neon", "portable"], [])


def test_the_native_engine_rounds_in_floating_point_as_the_interpreter_does(on_arm):
    cases = {(kernel, seed): kernel_case(kernel, seed) for kernel in KERNELS for seed in range(15)}
    results = on_arm({key: ("native", graph, batch) for key, (graph, batch, _) in cases.items()})
    assert not [(core, *key) for core in CORES for key in cases if not are_equal(results[core][key], cases[key][2])]


def test_without_the_cure_the_cores_are_wrong_and_the_trial_notices(on_arm, monkeypatch):
    jobs, expected = {"trial": ("trial",)}, {}
    for kind in HIT["cortex-a72"]:
        model, (x,), expected[kind] = heavy_pairs(kind, -128, wide=kind == "linear", relu=False)
        jobs[kind, "engine"] = ("engine", graph_of(model, [x]), [x], "none")
        # Files are safe on x86 with these weights only after a ReLU, which release 0.1 stored with no offset.
        model, (x,), expected[f"{kind} after a ReLU"] = heavy_pairs(kind, -128, wide=kind == "linear", relu=True)
        with monkeypatch.context() as patch:
            patch.setattr("bittrue.exporter.onnx.integer.stored.SAFE_OFFSET", 0)
            patch.setattr(pairs, "SAFE_OFFSET", 0)
            content = writer.build(graph_of(model, [x])).SerializeToString()
        jobs[f"{kind} after a ReLU", "file"] = ("file", content, {"input0": x})
    for core, results in on_arm(jobs).items():
        assert results.pop("trial") == ("aarch64", "weights of -128")
        wrong = {key for key, found in results.items() if not are_equal(found, expected[key[0]])}
        assert wrong == {key for key in results if key[0].split()[0] in HIT[core]}, core


def test_a_file_of_the_first_release_is_wrong_until_it_is_exported_again(on_arm, tmp_path):
    folder, x = DATA / "earlier-exports", noise(16, 2, 3, 3)
    model, inputs, expected = interpreted(
        bittrue.load(folder / "model.py", folder / "quantized.pth.tar", x, device="MAX78002"), x
    )
    jobs = {
        "earlier": ("file", (folder / "set" / "model.onnx").read_bytes(), {"input0": x}),
        "again": ("file", *exported(model, inputs, "integer", tmp_path)),
    }
    for core, results in on_arm(jobs).items():
        assert not are_equal(results["earlier"], expected), core
        assert are_equal(results["again"], expected), core
