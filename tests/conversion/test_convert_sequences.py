"""Recurrent layers, attention, normalization and embeddings, against the float model and against tflite-micro."""

import numpy as np
import pytest
import torch

import bittrue
from bittrue.simulator.builds.hazards import hazards_of

from helpers.common import assert_same
from helpers.conversion import worst_decibels
from helpers.int8_files import on_micro
from helpers.sequence_models import CASES

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


def checked(model, result, x, folder):
    """The signal-to-noise ratio. One interpreter takes the inputs in turn, so any state that it kept would show."""
    (path,) = result.save(folder)
    encoded = result.encode(x)
    outputs = bittrue.Simulator(bittrue.load(path)).run(encoded)
    inputs = encoded if isinstance(encoded, tuple) else (encoded,)
    assert_same(outputs, on_micro(path.read_bytes(), [np.asarray(part) for part in inputs]))
    assert hazards_of(bittrue.load(path)) == []
    return worst_decibels(model, result, x, outputs)


@pytest.mark.parametrize("name", CASES)
def test_each_construct(name, tmp_path):
    make, shape = CASES[name]
    model = make().eval()
    result = bittrue.convert(model, [torch.randn(64, *shape)], "tflite-micro")
    assert checked(model, result, torch.randn(16, *shape), tmp_path) > 25
