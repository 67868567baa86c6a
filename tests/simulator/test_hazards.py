"""Hazards against what real builds did with the same files, and the proofs that spare a layer one."""

import numpy as np
import pytest

import bittrue
from bittrue.graph import interpreter, ops
from bittrue.graph.step_functions import thresholds_of
from bittrue.simulator.builds.hazards import hazards_of
from bittrue.targets.tflite_micro.target import BUILDS

from helpers.common import DATA
from helpers.int8_files import Maker, inputs_for, near_ties, single_operator

ANSWERS = np.load(DATA / "int8-runtimes.npz")
DEFECTS = np.load(DATA / "int8-kernel-defects.npz")
LIMITS = np.load(DATA / "int8-kernel-limits.npz")
LIBRARIES = {"cmsis-nn", "cmsis-nn-helium", "esp-nn"}
ROUNDING_TWICE = [name for name, build in BUILDS.items() if not build.single_rounding]


def cases_of(archive):
    return sorted(key.removesuffix("/model") for key in archive if key.endswith("/model"))


def load(content, folder, device=None):
    (folder / "net.tflite").write_bytes(bytes(content))
    return bittrue.load(folder / "net.tflite", device=device)


def places(model):
    return {name for hazard in hazards_of(model) for name in hazard.where}


@pytest.mark.parametrize("case", cases_of(DEFECTS))
def test_the_libraries_that_are_named_are_those_that_went_wrong(case, tmp_path):
    assert places(load(DEFECTS[f"{case}/model"], tmp_path)) & LIBRARIES == set(DEFECTS[f"{case}/wrong"].tolist())


@pytest.mark.parametrize("case", cases_of(LIMITS))
def test_a_layer_past_a_kernels_limits_names_the_builds_that_went_wrong(case, tmp_path):
    content, wrong = LIMITS[f"{case}/model"], set(LIMITS[f"{case}/wrong"].tolist())
    defects = [hazard for hazard in hazards_of(load(content, tmp_path)) if not hazard.is_simulated]
    assert {name for defect in defects for name in defect.where} == wrong
    for device in ("arduino", "edge-impulse"):
        if device in wrong:
            with pytest.raises(bittrue.BittrueError, match=f"the device {device} stops on or gets wrong"):
                load(content, tmp_path, device)
        else:
            assert load(content, tmp_path, device).target.name == device


@pytest.mark.parametrize("case", cases_of(ANSWERS))
def test_each_build_that_answered_differently_is_named(case, tmp_path):
    answers = {device: ANSWERS[f"{case}/{device}"] for device in ROUNDING_TWICE if f"{case}/{device}" in ANSWERS}
    for own, expected in answers.items():
        differing = {x for x in ROUNDING_TWICE if x not in answers or not np.array_equal(answers[x], expected)}
        found = places(load(ANSWERS[f"{case}/model"], tmp_path, own))
        assert differing <= found <= {*ROUNDING_TWICE, *LIBRARIES} - {own}, own


@pytest.mark.parametrize("device", BUILDS)
def test_single_rounding_is_never_a_hazard(device, tmp_path):
    assert hazards_of(load(ANSWERS["conv_2d-1915/model"], tmp_path, device)) == []


@pytest.mark.parametrize("kind", ["SUB", "RELU", "LEAKY_RELU", "HARD_SWISH", "FULLY_CONNECTED"])
def test_a_layer_without_a_hazard_is_the_same_on_that_build(kind, tmp_path):
    verdicts = set()
    stored = [ANSWERS[f"{case}/model"].tobytes() for case in cases_of(ANSWERS) if case.startswith(kind.lower())]
    for content in stored + [make(kind, seed) for make in (near_ties, single_operator) for seed in range(4)]:
        model = load(content, tmp_path)
        inputs = inputs_for(content, 2)
        (expected,) = bittrue.Simulator(model).run(inputs)
        named = places(model)
        verdicts.add("tflite-micro-2026-10" in named)
        for device in set(ROUNDING_TWICE) - named:
            assert np.array_equal(bittrue.Simulator(load(content, tmp_path, device)).run(inputs)[0], expected), device
    assert verdicts == {False, True}


@pytest.mark.parametrize(("size", "is_hazard"), [(8, False), (12, False), (6, True)])
def test_half_pixel_centres_are_harmless_at_a_whole_factor(size, is_hazard, tmp_path):
    maker = Maker(0)
    x = maker.input([1, 4, 4, 2])
    y = maker.like(x, [1, size, size, 2])
    maker.add("RESIZE_NEAREST_NEIGHBOR", [x, maker.integers([size, size])], y, halfPixelCenters=True)
    assert places(load(maker.content(y), tmp_path)) == ({"arduino", "edge-impulse"} if is_hazard else set())


def test_a_mean_is_a_hazard_if_only_a_fused_multiply_add_would_change_it(tmp_path):
    maker = Maker(0)
    x = maker.input([1, 3, 1], scale=0.0891, zero=-102)
    y = maker.tensor([1, 1, 1], scale=0.0294, zero=0)
    content = maker.content(maker.add("MEAN", [x, maker.integers([1])], y, keepDims=True))
    every_sum = np.arange(-384, 382)[:, None, None]
    inputs = ((every_sum + np.arange(3)[:, None]) // 3).astype(np.int8)
    default = load(content, tmp_path)
    assert places(default) == {"arduino", "edge-impulse"}
    for device in ("arduino", "edge-impulse"):
        with pytest.warns(bittrue.BittrueWarning, match=f"0_mean on {device}: its results are not known to be exact"):
            older = load(content, tmp_path, device)
        assert device in places(older)
        assert np.array_equal(bittrue.Simulator(default).run(inputs)[0], bittrue.Simulator(older).run(inputs)[0])


def test_the_mean_of_an_image_does_not_depend_on_edge_impulses_compiler(tmp_path):
    maker = Maker(0)
    x = maker.input([1, 3, 1, 1], scale=0.0891, zero=-102)
    y = maker.tensor([1, 1, 1, 1], scale=0.0294, zero=0)
    content = maker.content(maker.add("MEAN", [x, maker.integers([1, 2])], y, keepDims=True))
    assert "edge-impulse" not in places(load(content, tmp_path, "edge-impulse"))
    with pytest.warns(bittrue.BittrueWarning, match="not known to be exact"):
        load(content, tmp_path, "arduino")


@pytest.mark.parametrize("seed", range(5))
def test_thresholds_give_the_function_that_they_were_found_for(seed):
    rng = np.random.default_rng(seed)
    inputs = np.arange(-700, 701)
    values = np.sort(rng.integers(*sorted(rng.integers(-200, 200, 2)), len(inputs), endpoint=True)).clip(-128, 127)
    op = ops.Thresholds(thresholds_of(lambda x: values[x + 700], (-700, 700)).ravel())
    assert np.array_equal(interpreter.evaluate(op, inputs), values)
