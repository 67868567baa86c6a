"""Every operator against stored answers of tflite-micro. They need no package, and cover what the back ends share."""

import numpy as np
import onnxruntime
import pytest

import bittrue
from bittrue.graph import fixed_point
from bittrue.importer.tflite.operators import READERS
from bittrue.targets.tflite_micro import tables

from helpers.common import DATA

ANSWERS = np.load(DATA / "int8-operators.npz")
CASES = [key.removesuffix("/model") for key in ANSWERS if key.endswith("/model")]


def load(case, folder):
    (folder / "net.tflite").write_bytes(ANSWERS[f"{case}/model"].tobytes())
    model = bittrue.load(folder / "net.tflite")
    return model, tuple(ANSWERS[f"{case}/input{index}"] for index in range(len(model.input_shapes)))


def wrong_cases(kind, folder, engine):
    wrong = []
    for case in (case for case in CASES if case.rpartition("-")[0] == kind):
        model, inputs = load(case, folder)
        if not np.array_equal(bittrue.Simulator(model, engine=engine).run(inputs)[0], ANSWERS[f"{case}/expected"]):
            wrong.append(case)
    return wrong


@pytest.mark.filterwarnings("ignore:.*_(div|space_to_batch_nd) on tflite-micro")
def test_every_operator_has_answers(tmp_path):
    kinds = set()
    for answers in map(np.load, DATA.glob("*-operators.npz")):
        for key in (key for key in answers if key.endswith("/model")):
            (tmp_path / "net.tflite").write_bytes(answers[key].tobytes())
            kinds |= {layer.kind for layer in bittrue.load(tmp_path / "net.tflite").graph.layers}
    assert kinds == set(READERS)


@pytest.mark.parametrize("case", CASES)
def test_engines_and_exports_give_the_stored_answers(case, tmp_path):
    model, inputs = load(case, tmp_path)
    expected = ANSWERS[f"{case}/expected"]
    for engine in ("numpy", "native", "onnxruntime", "torch"):
        assert np.array_equal(bittrue.Simulator(model, engine=engine).run(inputs)[0], expected), engine
    session = onnxruntime.InferenceSession(bittrue.export(model, None, tmp_path / "net.onnx", "integer").path)
    assert np.array_equal(session.run(None, {f"input{index}": x for index, x in enumerate(inputs)})[0], expected)


@pytest.mark.parametrize(
    ("module", "function", "kind"),
    [
        (fixed_point, "exponential", "SOFTMAX"),
        (fixed_point, "exponential", "LOGISTIC"),
        (fixed_point, "two_over_one_plus", "TANH"),
        (fixed_point, "logarithm", "LOG_SOFTMAX"),
        (tables, "_rounding_shift_in_int16", "HARD_SWISH"),
        (tables, "_multiply", "LEAKY_RELU"),
    ],
)
def test_a_fault_in_shared_code_fails_the_stored_answers(module, function, kind, monkeypatch, tmp_path):
    right = getattr(module, function)

    def slightly_bent(*arguments):
        y = right(*arguments)
        return y - y * np.abs(y) // (16 * np.abs(y).max() + 1)

    monkeypatch.setattr(module, function, slightly_bent)
    assert wrong_cases(kind, tmp_path, "native")


@pytest.mark.parametrize(("function", "kind"), [("logarithm", "LOG_SOFTMAX"), ("one_over_one_plus", "SOFTMAX")])
def test_the_onnx_export_does_not_share_the_interpreters_softmax(function, kind, monkeypatch, tmp_path):
    right = getattr(fixed_point, function)
    monkeypatch.setattr(fixed_point, function, lambda x: right(x) * 63 // 64)
    assert wrong_cases(kind, tmp_path, "numpy")
    assert not wrong_cases(kind, tmp_path, "onnxruntime")
