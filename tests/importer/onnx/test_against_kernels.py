"""Single operators and small networks against ONNX Runtime's own kernels, on any x86 CPU with AVX2."""

import os
import platform

import numpy as np
import onnx
import pytest

import bittrue

from helpers.onnx_layers import KERNELS, ONLY_QDQ, SUMS_IN_FLOAT, PowersOfTwo, file_of
from helpers.quantized_exports import LEVELS, run_plainly
from helpers.quantized_onnx import inputs_for, on_runtime

pytestmark = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="Arm64 rounds sums differently")
SEEDS = range(int(os.environ.get("BITTRUE_SEEDS", "6")))


def require_equal(make, seed, folder, **options):
    oracle = file_of(make, seed, **options)
    inputs = inputs_for(oracle, 8, seed)
    (expected,) = on_runtime(oracle, inputs)
    for signed in (False, True):
        onnx.save(file_of(make, seed, signed=signed, **options), folder / "net.onnx")
        model = bittrue.load(folder / "net.onnx")
        for engine in ("numpy", None, "onnxruntime") if signed else ("numpy",):
            (found,) = bittrue.Simulator(model, engine=engine).run(inputs)
            assert found.shape == expected.shape, seed
            assert np.array_equal(found, expected), (seed, engine, np.mean(found != expected))
    if seed % 6 == 0:
        require_equal_exports(model, inputs, expected, folder)
    return len(np.unique(expected))


def require_equal_exports(model, inputs, expected, folder):
    for mode in ("integer", "full"):
        path = bittrue.export(model, None, folder / "export.onnx", mode).path
        for level in LEVELS:
            assert np.array_equal(run_plainly(path, inputs, level)[0], expected), (mode, level)
        assert np.array_equal(bittrue.Simulator(bittrue.load(path), engine="numpy").run(inputs)[0], expected), mode


def require_equal_for_seeds(make, seeds, folder, **options):
    distinct_values = [require_equal(make, seed, folder, **options) for seed in seeds]
    assert max(distinct_values) > 2, "the results are saturated, and show nothing"


@pytest.mark.parametrize("form", ["qdq", "qoperator"])
@pytest.mark.parametrize("name", KERNELS)
def test_integer_kernels(name, form, tmp_path):
    require_equal_for_seeds(KERNELS[name], SEEDS, tmp_path, qoperators=form == "qoperator")


@pytest.mark.parametrize("name", ONLY_QDQ)
def test_functions_and_moves(name, tmp_path):
    require_equal_for_seeds(ONLY_QDQ[name], SEEDS[: len(SEEDS) // 2], tmp_path)


@pytest.mark.parametrize("name", SUMS_IN_FLOAT)
def test_sums_that_the_runtime_leaves_in_float(name, tmp_path):
    require_equal_for_seeds(SUMS_IN_FLOAT[name], SEEDS, tmp_path, maker_type=PowersOfTwo)
