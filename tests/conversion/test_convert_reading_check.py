"""`convert` checks its own reading of a model, whatever the types of its inputs and outputs."""

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from torch import nn

import bittrue
from bittrue.conversion.from_onnx.operators import OPERATORS

from helpers.common import DATA, run_onnx
from helpers.conversion import decibels, net

both_targets = pytest.mark.parametrize("device", ["MAX78000", "tflite-micro"])
TAILS = {
    "argmax": lambda y: y.argmax(1),
    "softmax and argmax": lambda y: y.exp().softmax(1).argmax(1),
    "saturated": lambda y: (y + 50).exp().tanh(),
    "not a number": lambda y: y.log(),
}


class Drifting(nn.Module):
    """Its first call differs from all later ones, which a single trace cannot see."""

    def __init__(self, tail):
        super().__init__()
        self.layer = nn.Linear(6, 4)
        self.tail = tail
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return self.tail(self.layer(x if self.calls == 1 else -x))


@both_targets
@pytest.mark.parametrize("tail", TAILS)
def test_a_tail_does_not_hide_a_misread_module(tail, device):
    with pytest.raises(bittrue.BittrueError, match="output 0 is not what the calls seen in forward compute"):
        bittrue.convert(Drifting(TAILS[tail]), [torch.randn(32, 6)], device)


def test_a_tail_that_changes_between_calls_is_refused():
    def forward(m, x):
        m.calls += 1
        return m.a(x).argmax(1) + m.calls

    model = net(forward, nn.Linear(6, 4))
    model.calls = 0
    with pytest.raises(bittrue.BittrueError, match="output 0 is not what"):
        bittrue.convert(model, [torch.randn(32, 6)])


@both_targets
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_a_module_of_any_float_type_converts_with_ties_behind_its_argmax(dtype, device):
    model = net(lambda m, x: m.a(x).relu().argmax(1), nn.Linear(6, 3)).to(dtype)
    x = torch.randn(256, 6).to(dtype)
    (found,) = bittrue.convert(model, [x], device).predict(x)
    assert (found == model(x)).float().mean() > 0.9


SPELLINGS = {
    "alpha before the operand": lambda y: torch.add(y, -3, y.relu()),
    "alpha after the operand": lambda y: torch.rsub(y, 1, -2),
    "a reversed subtraction that broadcasts": lambda y: torch.rsub(y.mean(2, True), y),
    "operands by keyword": lambda y: torch.sub(other=y, input=y.mean(2, True)),
    "a softmax's axis": lambda y: torch.softmax(y, axis=2),
    "a softmax without an axis": lambda y: torch.nn.functional.softmax(y.flatten(1)),
}


@pytest.mark.filterwarnings("ignore:This overload of add", "ignore:This overload of rsub", "ignore:Implicit dimension")
@pytest.mark.parametrize("name", SPELLINGS)
def test_rare_spellings_are_read_as_torch_computes_them(name):
    model = net(lambda m, x: SPELLINGS[name](m.a(x)).flatten(1).argmax(1), nn.Linear(6, 4))
    x = torch.randn(256, 3, 6) * 3
    (found,) = bittrue.convert(model, [x], "tflite-micro").predict(x)
    assert (found == model(x)).float().mean() > 0.9


BY_TYPE = {
    "scales only bytes": lambda m, x: m.a(x.float() / 255 if x.dtype == torch.uint8 else x).argmax(1),
    "wraps around": lambda m, x: m.a((x - 128).float()),
}


@pytest.mark.parametrize("name", BY_TYPE)
def test_a_module_that_treats_bytes_differently_from_floats_is_refused(name):
    model = net(BY_TYPE[name], nn.Linear(6, 4))
    x = torch.randint(0, 256, (32, 6), dtype=torch.uint8)
    with pytest.raises(bittrue.BittrueError, match="as uint8, and another on the same values as float32"):
        bittrue.convert(model, [x])
    assert bittrue.convert(model, [x.float()]).snr[0] > 30


@pytest.mark.parametrize("forward", [lambda m, x: m.a(x.float() / 255), lambda m, x: m.a(x)])
def test_bytes_that_can_be_meant_in_one_way_convert(forward):
    model = net(forward, nn.Linear(6, 4))
    x = torch.randint(0, 256, (32, 6), dtype=torch.uint8)
    (found,) = bittrue.convert(model, [x]).predict(x)
    assert decibels(model(x.float()).detach().numpy(), found.detach().numpy()) > 30


def classifier(path, dtype=np.float32, before=(), after=(), opset=17, name="dense"):
    """A file with one Gemm. `before` and `after` hold nodes, each as its operator, its constants and its attributes."""
    floats = np.dtype(dtype if np.dtype(dtype).kind == "f" else np.float32)
    weight = np.random.default_rng(0).normal(size=(6, 4)).astype(floats)
    cast = ("Cast", [], {"to": helper.np_dtype_to_tensor_dtype(floats)})
    nodes = []
    constants = []
    tensor = "x"
    for index, (kind, arrays, attributes) in enumerate([*before, cast, ("Gemm", [weight], {"name": name}), *after]):
        names = [f"c{index}_{position}" for position in range(len(arrays))]
        constants += map(numpy_helper.from_array, map(np.asarray, arrays), names)
        nodes.append(helper.make_node(kind, [tensor, *names], [f"t{index}"], **attributes))
        tensor = f"t{index}"
    port = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), ["batch", 6])
    graph = helper.make_graph(nodes, "net", [port], [helper.make_empty_tensor_value_info(tensor)], constants)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8), path)
    return path


def inputs(dtype):
    generator = np.random.default_rng(1)
    if np.dtype(dtype).kind == "f":
        return generator.normal(size=(256, 6)).astype(dtype)
    return generator.integers(0, 2 if dtype is np.bool_ else 128, (256, 6)).astype(dtype)


ARGMAX = ("ArgMax", [], {"axis": 1, "keepdims": 0})


@pytest.mark.parametrize("after", [[], [ARGMAX], [("Softmax", [], {}), ARGMAX]], ids=["scores", "argmax", "softmax"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.uint8, np.int8, np.int64, np.bool_])
def test_a_file_of_any_type_converts_unless_it_is_misread(dtype, after, monkeypatch, tmp_path):
    path = classifier(tmp_path / "net.onnx", dtype, after=after)
    x = inputs(dtype)
    assert bittrue.convert(path, [x]).snr[0] > 30
    monkeypatch.setitem(OPERATORS, "Gemm", lambda call, gemm=OPERATORS["Gemm"]: gemm(call) * 1.01)
    with pytest.raises(bittrue.BittrueError, match="differently from ONNX Runtime"):
        bittrue.convert(path, [x])


def test_a_misread_argmax_is_refused(monkeypatch, tmp_path):
    monkeypatch.setitem(OPERATORS, "ArgMax", lambda call: (-call.x).argmax(1))
    with pytest.raises(bittrue.BittrueError, match="differently from ONNX Runtime"):
        bittrue.convert(classifier(tmp_path / "net.onnx", after=[ARGMAX]), [inputs(np.float32)])


@both_targets
def test_an_argmax_that_takes_the_last_of_equal_values(device, tmp_path):
    last = ("ArgMax", [], {"axis": 1, "keepdims": 0, "select_last_index": 1})
    path = classifier(tmp_path / "net.onnx", after=[("Sub", [np.float32(2)], {}), ("Relu", [], {}), last])
    x = inputs(np.float32)
    (found,) = bittrue.convert(path, [x], device).predict(x)
    assert np.mean(found.numpy() == run_onnx(path, x)[0]) > 0.95


INTEGER_ARITHMETIC = {
    "divides integers, which truncates": (np.int32, ("Div", [np.int32(50)], {})),
    "truncates and wraps around": (np.uint8, ("Sub", [np.uint8(64)], {})),
}


@pytest.mark.parametrize("words", INTEGER_ARITHMETIC)
def test_integer_arithmetic_is_not_taken_for_real_arithmetic(words, tmp_path):
    dtype, node = INTEGER_ARITHMETIC[words]
    with pytest.raises(bittrue.BittrueError, match=words):
        bittrue.convert(classifier(tmp_path / "net.onnx", dtype, [node], [ARGMAX]), [inputs(dtype)])


def test_a_calibration_that_the_files_type_cannot_hold_is_refused(tmp_path):
    with pytest.raises(bittrue.BittrueError, match="takes uint8, which does not hold the calibration's values"):
        bittrue.convert(classifier(tmp_path / "net.onnx", np.uint8), [inputs(np.uint8) / 255])


def test_a_file_of_onnxs_newest_opset_is_checked_too(monkeypatch, tmp_path):
    path = classifier(tmp_path / "net.onnx", opset=onnx.defs.onnx_opset_version())
    x = inputs(np.float32)
    assert bittrue.convert(path, [x]).snr[0] > 30
    monkeypatch.setitem(OPERATORS, "Gemm", lambda call, gemm=OPERATORS["Gemm"]: gemm(call) * 1.01)
    with pytest.raises(bittrue.BittrueError, match="differently from ONNX Runtime"):
        bittrue.convert(path, [x])


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 29, reason="this onnx does not know the file's opset")
def test_the_onnx_model_case_is_one_chip_layer():
    folder = DATA / "cases" / "onnx-model"
    assert len(bittrue.convert(folder / "float.onnx", [np.load(folder / "cal.npy")]).noise) == 1


def test_a_file_that_cannot_be_checked_is_refused(tmp_path):
    with pytest.raises(bittrue.BittrueError, match="(?s)cannot check how it reads the file.*with an opset"):
        bittrue.convert(classifier(tmp_path / "net.onnx", opset=99), [inputs(np.float32)])


NAMES = [
    *("forward", "training", "eval", "_modules", "state_dict", "T_destination"),  # a module's
    *("steps", "results", "file_name", "example", "compute"),  # of the module that stands for the file
    *("class", "None", "lambda", "self", "1", "/", "größe"),  # Python's
    *("x", "torch", "ai8x", "bits", "encode", "DEVICE", "op", "weight", "bias", "input0", "output0"),  # the files'
]


@pytest.mark.sampled(every=5)
@both_targets
@pytest.mark.parametrize("name", NAMES)
def test_a_node_may_have_any_name(name, device, tmp_path):
    second = ("Gemm", [np.eye(4, dtype=np.float32)], {"name": f"/{name}/Gemm"})
    path = classifier(tmp_path / "net.onnx", after=[("Relu", [], {}), second], name=name)
    x = inputs(np.float32)[:32]
    result = bittrue.convert(path, [x], device)
    assert len(result.noise) == 2
    files = result.save(tmp_path / "out", x)
    encoded = result.encode(x)
    loaded = bittrue.load(files[0]) if device == "tflite-micro" else bittrue.load(*files[:2], encoded)
    (found,) = result.decode(bittrue.Simulator(loaded, encoded, "numpy").run(encoded))
    assert decibels(run_onnx(path, x)[0], found) > 30
