"""Converted files against what real builds of tflite-micro gave for them."""

import numpy as np
import pytest

import bittrue
from bittrue.simulator.builds.hazards import hazards_of

from helpers.common import DATA

ANSWERS = np.load(DATA / "portable-answers.npz")
NETWORKS = sorted(key.removesuffix("/model") for key in ANSWERS if key.endswith("/model"))
# Each build that was run, and the device that computes as it does
DEVICES = {
    "reference": "tflite-micro",
    "cortex-m4": "tflite-micro",
    "cortex-m55": "tflite-micro",
    "esp-nn": "tflite-micro",
    "arduino": "arduino",
}


@pytest.mark.parametrize("name", NETWORKS)
def test_every_build_gave_the_simulated_bits(name, tmp_path):
    path = tmp_path / "model.tflite"
    path.write_bytes(ANSWERS[f"{name}/model"].tobytes())
    assert hazards_of(bittrue.load(path)) == []
    for build, device in DEVICES.items():
        (simulated,) = bittrue.Simulator(bittrue.load(path, device=device)).run(ANSWERS[f"{name}/input0"])
        assert np.array_equal(simulated, ANSWERS[f"{name}/{build}"]), build
