"""Files of release 0.1 that are wrong on Arm64 are recognized. tests/arm/ shows that they are wrong there."""

import platform

import numpy as np
import onnx
import pytest

import bittrue
from bittrue.layers.capture.captured import capture
from bittrue.simulator.engines.onnxruntime.onnx_file import OnnxFile
from bittrue.simulator.engines.opening_files import open_file

from helpers.common import DATA

EARLIER = DATA / "earlier-exports"
X = np.zeros((1, 2, 3, 3), np.int8)


@pytest.fixture
def model():
    return bittrue.load(EARLIER / "model.py", EARLIER / "quantized.pth.tar", X, device="MAX78002")


def test_an_earlier_file_names_its_layers_and_the_remedy(model):
    (sentence,) = open_file(EARLIER / "set" / "model.onnx", capture(model, [X.shape[1:]])).hazards
    assert all(words in sentence for words in (" in 1, 2, 4 ", "Arm64", "export it again", "bittrue golden update"))


@pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="it passed on x86 only")
def test_the_earlier_set_still_passes():
    assert bittrue.golden.check(EARLIER / "set")


@pytest.mark.parametrize("mode", ["full", "simplified", "integer"])
def test_a_new_export_has_none(model, mode, tmp_path):
    path = bittrue.export(model, X, tmp_path / "net.onnx", mode).path
    assert open_file(path, capture(model, [X.shape[1:]])).hazards == ()


def test_an_earlier_file_without_the_form_has_none():
    folder, x = DATA / "format-1", np.zeros((1, 1, 8, 8), np.int8)
    model = bittrue.load(folder / "model.py", folder / "quantized.pth.tar", x)
    assert open_file(folder / "set" / "model.onnx", capture(model, [x.shape[1:]])).hazards == ()


def test_another_tools_file_is_not_judged(model):
    file = onnx.load(EARLIER / "set" / "model.onnx")
    del file.metadata_props[:]
    assert OnnxFile(file, "other", capture(model, [X.shape[1:]])).hazards == ()
