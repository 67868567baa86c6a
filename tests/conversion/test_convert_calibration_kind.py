"""A conversion records what kind of numbers its calibration held, in every file that stands for the model."""

import pytest
import torch
from torch import nn

import bittrue
from bittrue.graph.conversion_record import CalibrationKind
from bittrue.importer.conversion_record import read_record

KINDS = {
    CalibrationKind.INT8: torch.arange(-128.0, 128).reshape(64, 4),
    CalibrationKind.INTEGERS: torch.arange(256.0).reshape(64, 4),
    CalibrationKind.FRACTIONS: torch.linspace(-1, 1, 256).reshape(64, 4),
}
FILES = {"MAX78000": ("model.py", "network.yaml"), "tflite-micro": ("model.tflite",)}


@pytest.mark.parametrize("device", FILES)
@pytest.mark.parametrize("kind", KINDS)
def test_the_kind_of_calibration_is_stored(kind, device, tmp_path):
    result = bittrue.convert(nn.Linear(4, 4), [KINDS[kind]], device)
    result.save(tmp_path, KINDS[kind])
    assert result.calibration_kind is kind
    for name in FILES[device]:
        assert read_record(tmp_path / name).calibration is kind
