"""Every command on quantized ONNX files, with every kind of port."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import bittrue
from bittrue.files import onnx_cases
from bittrue.graph import interpreter
from bittrue.simulator import probes
from bittrue.simulator.compare import quantized_files
from bittrue.simulator.engines.onnxruntime.optimized import OptimizedGraph
from bittrue.simulator.golden.vectors.at_outputs.gradients import input_gradients

from helpers.common import DATA
from helpers.onnx_hazard_cases import byte_input
from helpers.quantized_onnx import Bytes, FileMaker, inputs_for, on_runtime

FILES = DATA / "onnx-quantized"
NAMES = sorted(path.stem for path in FILES.glob("*.onnx"))
SATURATES_HERE = "x86-avx2" in quantized_files.places_here()


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def conv(maker, x, channels=3):
    return maker.weighted("Conv", x, (4, channels, 3, 3), pads=[1, 1, 1, 1])


def classes(maker, x):
    return maker.weighted("Gemm", maker.move("Flatten", conv(maker, x)), (5, 64), transB=1)


def _channels_last(maker):
    x = maker.move("Transpose", maker.input(4, 4, 4), perm=[0, 3, 1, 2])
    return maker.model(maker.move("Transpose", conv(maker, x, channels=4), perm=[0, 2, 3, 1]))


def _several_ports(maker):
    first = conv(maker, maker.input(3, 4, 4))
    second = conv(maker, byte_input(maker, 3, 4, 4))
    return maker.model(maker.group("Sub", first, second, about=0.5), second.name)


def _squeezed(maker):
    return maker.model(maker.move("Reshape", classes(maker, maker.input(3, 4, 4, batch=1)), maker.integers(-1)))


def _with_tail(maker, kind, **attributes):
    return maker.model(maker.node(kind, maker.real(classes(maker, maker.input(3, 4, 4))), **attributes))


PORTS = {
    "integers": lambda m: m.model(classes(m, byte_input(m, 3, 4, 4)).name),
    "a batch of 1": lambda m: m.model(classes(m, m.input(3, 4, 4, batch=1))),
    "a batch of 4": lambda m: m.model(classes(m, m.input(3, 4, 4, batch=4))),
    "no batch axis at the end": _squeezed,
    "channels last": _channels_last,
    "several ports": _several_ports,
    "a softmax tail": lambda m: _with_tail(m, "Softmax"),
    "an argmax tail": lambda m: _with_tail(m, "ArgMax", axis=1),
}


def saved(name, path="net.onnx"):
    """Its activations and weights are uint8, so it has no hazard on any CPU."""
    file = PORTS[name](FileMaker(3))
    onnx.save(file, path)
    return file


def save_inputs(inputs):
    options = []
    for index, values in enumerate(inputs):
        np.save(f"x{index}.npy", values)
        options += ["--inputs", f"x{index}.npy"]
    return options


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("name", PORTS)
def test_every_command(name, cli):
    file = saved(name)
    inputs = inputs_for(file, 8)
    printed = [cli("run", "net.onnx", *save_inputs(inputs), "--layers", "-o", "y.npz", "--device", "onnxruntime")]
    results = np.load("y.npz")
    for index, expected in enumerate(on_runtime(file, inputs)):
        actual = results[f"output{index}"]
        assert actual.dtype == expected.dtype
        assert name == "a softmax tail" or np.array_equal(actual.ravel(), expected.ravel())

    printed.append(cli("inspect", "net.onnx"))
    assert "No hazards" in printed[-1].out
    printed.append(cli("compare", "net.onnx", "--json", "compare.json"))
    unchanged = json.loads(Path("compare.json").read_text())["checks"][-1]
    assert "ONNX Runtime" in unchanged["name"]
    assert any(tensor["name"].endswith("conv") for tensor in unchanged["tensors"])
    printed.append(cli("compare", "net.onnx", "--against", "net.onnx"))

    printed.append(cli("golden", "record", "net.onnx", "-o", "set", "--vectors", 4, "--c-header", "vectors.h"))
    printed.append(cli("golden", "check", "set"))
    printed.append(cli("golden", "check", "set", "--against", "net.onnx"))
    printed.append(cli("golden", "update", "set"))
    for mode in ("integer", "full"):
        cli("export", "net.onnx", "--mode", mode, "-o", f"{mode}.onnx")
        cli("golden", "check", "set", "--against", f"{mode}.onnx")
    texts = [Path("vectors.h").read_text(), *(result.out + result.err for result in printed)]
    assert not any(word in text for text in texts for word in ("chip", "tflite-micro", "simulate mode"))


def test_open_sizes_come_from_the_data(cli):
    maker = FileMaker(3)
    onnx.save(maker.model(conv(maker, maker.input(3, "height", "width"))), "net.onnx")
    x = np.random.default_rng(0).normal(size=(2, 3, 5, 6)).astype(np.float32)
    np.save("x.npy", x)
    assert "--input-shape" in cli("inspect", "net.onnx", status=2).err
    assert "4x5x6" in cli("inspect", "net.onnx", "--input-shape", "3,5,6").out
    cli("compare", "net.onnx", "--inputs", "x.npy", "--against", "net.onnx")
    cli("golden", "record", "net.onnx", "--sample", "x.npy", "-o", "set", "--vectors", 4)
    cli("golden", "check", "set")
    cli("golden", "check", "set", "--against", "net.onnx")
    bittrue.golden.record("net.onnx", x, "from-python", vectors=4)
    assert bittrue.golden.check("from-python")


def test_no_command_imports_torch():
    file = saved("a softmax tail")
    inputs = " ".join(save_inputs(inputs_for(file, 4)))
    np.save("labels.npy", np.arange(4))
    commands = [
        f"run net.onnx {inputs} -o y.npz",
        f"evaluate net.onnx {inputs} --labels labels.npy --float net.onnx",
        "inspect net.onnx --html page.html",
        "compare net.onnx --html page.html --force",
        "golden record net.onnx -o set --vectors 4 --c-header vectors.h",
        "golden check set",
        "golden check set --against net.onnx",
        "golden update set",
    ]
    statuses = f"[main(command.split()) for command in {commands}]"
    script = f"import sys; from bittrue.cli import main; print({statuses}, 'torch' in sys.modules)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout.splitlines()[-1] == f"{[0] * len(commands)} False", result.stderr


@pytest.mark.parametrize("name", ["integers", "a softmax tail", "an argmax tail", "channels last"])
def test_evaluate_scores_the_runtimes_own_winners(name):
    file = saved(name)
    inputs = inputs_for(file, 12)
    (outputs,) = on_runtime(file, inputs)
    labels = outputs[:, 0] if name == "an argmax tail" else outputs.argmax(-1)
    labels[:3] = (labels[:3] + 1) % 4
    assert bittrue.evaluate(bittrue.load("net.onnx"), None, [(inputs[0], labels)]).top1 == 0.75


def test_the_float_model_gets_real_numbers_where_the_file_has_integers(cli):
    """Both negate their input. On the stored integers, the float model would be far off."""
    maker = FileMaker(0)
    x = byte_input(maker, 3, scale=0.5, zero_point=100)
    onnx.save(maker.model(maker.group("Neg", x, parameters=x[1:]).name), "net.onnx")
    maker = FileMaker(0)
    onnx.save(maker.model(maker.node("Neg", maker.float_input(3))), "float.onnx")
    np.save("x.npy", np.array([[0.25, 0.75, -3.0]], np.float32))  # the ties go to the even steps 0 and 2
    np.save("y.npy", np.array([[100, 98, 106]]))
    data = ["--inputs", "x.npy", "--input-range", "real", "--labels", "y.npy"]
    cli("evaluate", "net.onnx", *data, "--metric", "mse", "--float", "float.onnx", "--json", "score.json")
    score = json.loads(Path("score.json").read_text())
    assert score["metrics"]["mse"] == score["float_metrics"]["mse"] == 0


@pytest.mark.parametrize("name", NAMES)
def test_the_unchanged_file_shows_its_layers_and_any_difference_has_a_cause(name):
    model = bittrue.load(FILES / f"{name}.onnx")
    *exact, unchanged = bittrue.compare(model, None).checks
    assert all(exact)
    assert [tensor.name for tensor in unchanged.tensors if tensor.kind == "layer"] == list(model.layer_shapes)
    assert unchanged or unchanged.notes[0] == "A hazard fits this CPU:"
    if SATURATES_HERE and ("s8" in name):
        assert unchanged.first.name.endswith("conv")
        assert f"{unchanged.first.name} on x86-avx2" in unchanged.notes[1]

    inputs = probes.default_inputs(model)
    (plain,) = on_runtime(onnx.load(FILES / f"{name}.onnx"), inputs)
    assert np.array_equal(list(model.file.run(inputs, layers=True).layers.values())[-1], plain)
    assert pickle.loads(pickle.dumps(model)).layer_shapes == model.layer_shapes


def saturating_file(batch="n"):
    """Its Conv differs wherever products saturate."""
    maker = FileMaker(0, signed=True)
    x = maker.quantize(maker.float_input(4, 4, 4, batch=batch), scale=0.1, zero_point=128)
    weights = np.random.default_rng(0).integers(200, 256, (4, 4, 1, 1))
    weights = Bytes(maker.stored(weights), maker.constant(0.01), maker.stored(128))
    y = maker.group("Conv", x, weights, parameters=maker.parameters(scale=0.5, zero_point=128))
    onnx.save(maker.model(maker.move("Flatten", y)), "net.onnx")


@pytest.mark.skipif(not SATURATES_HERE, reason="the file is exact on this CPU")
@pytest.mark.parametrize("batch", ["n", 2])
def test_a_difference_is_a_mismatch_that_can_be_saved_alone(batch, cli):
    saturating_file(batch)
    assert "saturate" in cli("compare", "net.onnx", "--reduce", "case", status=1).out
    session = onnxruntime.InferenceSession("case/model.onnx")
    x, expected = (
        numpy_helper.to_array(onnx.load_tensor(f"case/test_data_set_0/{side}_0.pb")) for side in ("input", "output")
    )
    (actual,) = session.run(None, {session.get_inputs()[0].name: x})
    assert actual.shape == expected.shape
    assert (actual <= expected).all()  # the weights are positive
    assert (actual < expected).any()

    cli("golden", "record", "net.onnx", "-o", "set", "--vectors", 4)
    cli("golden", "check", "set")
    assert "x86-avx2" in cli("golden", "check", "set", "--against", "net.onnx", status=1).out


@pytest.mark.skipif(not SATURATES_HERE, reason="the file is exact on this CPU")
def test_a_hazard_of_another_cpu_explains_nothing(cli, monkeypatch):
    saturating_file()
    monkeypatch.setattr(quantized_files, "places_here", lambda: {"arm64", "onnxruntime"})
    assert "Nothing known explains it" in cli("compare", "net.onnx", status=1).out


def test_layers_are_not_shown_from_a_graph_that_gives_other_outputs(monkeypatch):
    saved("a batch of 1")
    other = PORTS["a batch of 1"](FileMaker(3))
    change(other, "attribute")
    make = OptimizedGraph.__init__
    monkeypatch.setattr(OptimizedGraph, "__init__", lambda self, _, family: make(self, other, family))
    inputs = np.random.default_rng(0).normal(size=(3, 3, 4, 4)).astype(np.float32)
    inputs[0] = 0  # for which both give the same
    unchanged = bittrue.compare(bittrue.load("net.onnx"), None, inputs=inputs).checks[-1]
    assert [tensor.kind for tensor in unchanged.tensors] == ["output"]
    assert "not shown" in unchanged.notes[0]


def test_two_forms_of_one_network_are_compared_layer_by_layer():
    for path, qoperators in (("qdq.onnx", False), ("qoperators.onnx", True)):
        maker = FileMaker(3, qoperators=qoperators)
        onnx.save(maker.model(classes(maker, maker.input(3, 4, 4))), path)
    model = bittrue.load("qdq.onnx")
    (check,) = bittrue.compare(model, None, "qoperators.onnx").checks
    assert check
    assert [tensor.name for tensor in check.tensors[:-1]] == list(model.layer_shapes)


def change(file, what):
    constants = {tensor.name: tensor for tensor in file.graph.initializer}
    convolution = next(node for node in file.graph.node if node.op_type == "Conv")
    weights = next(node for node in file.graph.node if node.output[0] == convolution.input[1])
    if what == "attribute":
        convolution.attribute[0].ints[:] = [2, 2, 0, 0]
    elif what == "tail":
        file.graph.node[-1].op_type = "LogSoftmax"
    else:
        tensor = constants[weights.input[0 if what == "weight" else 1]]
        values = numpy_helper.to_array(tensor).copy()
        values.flat[0] = values.flat[0] ^ 128 if what == "weight" else np.nextafter(values.flat[0], np.float32(1))
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))


@pytest.mark.parametrize("what", ["weight", "scale", "attribute", "tail"])
def test_a_changed_file_fails(what, cli):
    file = saved("a softmax tail")
    cli("golden", "record", "net.onnx", "-o", "set", "--vectors", 4)
    change(file, what)
    onnx.save(file, "other.onnx")
    for command in (["compare", "net.onnx"], ["golden", "check", "set"]):
        printed = cli(*command, "--against", "other.onnx", status=2 if what == "tail" else 1)
        assert what == "tail" or "another network" in printed.out
    onnx.save(file, "net.onnx")
    assert "changed" in cli("golden", "check", "set", status=1).out


def test_another_scale_of_an_integer_port_is_a_mismatch(cli):
    for path, scale in (("net.onnx", 0.5), ("other.onnx", 0.25)):
        maker = FileMaker(0)
        x = byte_input(maker, 3, scale=scale, zero_point=100)
        onnx.save(maker.model(maker.group("Neg", x, parameters=x[1:]).name), path)
    assert "has the scale 0.25" in cli("compare", "net.onnx", "--against", "other.onnx", status=1).out


@pytest.mark.parametrize("name", ["a batch of 1", "integers"])
def test_outputs_from_elsewhere_are_checked(name, cli):
    file = saved(name)
    cli("golden", "record", "net.onnx", "-o", "set", "--vectors", 4)
    inputs = onnx_cases.stacked(lambda name: Path("set", name).read_bytes(), "input", 1, 4)
    (outputs,) = on_runtime(file, inputs)
    np.save("right.npy", outputs)
    np.save("wrong.npy", outputs[::-1])
    cli("golden", "check", "set", "--outputs", "right.npy")
    assert "tflite" not in cli("golden", "check", "set", "--outputs", "wrong.npy", status=1).out


def test_golden_vectors_expose_the_faults_of_float32_rounding(cli):
    cli("golden", "record", FILES / "incep.qdq_u8s8_pc.onnx", "-o", "set", "--json", "record.json")
    faults = json.loads(Path("record.json").read_text())["coverage"]["faults"]
    for name in ("ties away from zero", "multiplying by the reciprocal"):
        assert faults[name] == {"possible": 1, "chosen": 1, "random": 0}
    for name in ("double rounding", "padding with 0", "padding counted differently"):
        assert faults[name]["chosen"] == faults[name]["possible"] > 0


GRADIENTS = {
    "Add": lambda m: m.group("Add", m.input(2, 6, 6), m.input(2, 1, 1), about=0.2),
    "Sub": lambda m: m.group("Sub", m.input(2, 6, 6), m.input(2, 6, 6), about=0.2),
    "AveragePool": lambda m: m.group("AveragePool", m.input(2, 6, 6), kernel_shape=[2, 2]),
    "Softmax": lambda m: m.group("Softmax", m.input(4), parameters=m.parameters(scale=1 / 256, zero_point=0)),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_a_step_along_the_gradient_of_any_input_raises_the_aim(name):
    maker = FileMaker(5)
    maker.parameters = lambda about=0.05, scale=None, zero_point=128, make=maker.parameters: make(
        scale=scale or about, zero_point=zero_point
    )
    onnx.save(maker.model(GRADIENTS[name](maker)), "net.onnx")
    model = bittrue.load("net.onnx")
    output = model.graph.outputs[0].tensor
    starts = [x // 8 for x in probes.uniform(model.input_shapes, 4)]
    tensors = interpreter.run(model.graph, probes.as_model_inputs(model, starts))
    aim = np.random.default_rng(0).choice([-1.0, 1.0], tensors[output].shape)
    for index, gradient in enumerate(input_gradients(model.graph, tensors, {output: aim})):
        step = np.round(12 * gradient / np.abs(gradient).max()).astype(np.int8)
        moved = [x + step * (position == index) for position, x in enumerate(starts)]
        after = interpreter.run(model.graph, probes.as_model_inputs(model, moved))[output]
        assert (aim * (after - tensors[output])).sum() == pytest.approx((gradient * step).sum(), rel=0.3)


@pytest.mark.parametrize(
    ("command", "text"),
    [
        ("inspect net.onnx --device MAX78000", "computed for the device onnxruntime"),
        ("inspect net.onnx --avg-pool-rounding", "Leave out avg-pool-rounding"),
        ("diff net.onnx --description network.yaml", "only for the MAX7800x"),
        ("describe net.onnx -o described", "only for the MAX7800x"),
    ],
)
def test_what_does_not_apply_is_refused(command, text, cli):
    saved("a batch of 1")
    assert text in cli(*command.split(), status=2).err


def test_the_device_is_only_for_quantized_onnx_files(cli, demo):
    assert "only for a quantized ONNX file" in cli("inspect", *demo, "--device", "onnxruntime", status=2).err
    refusal = cli("quantize", "trained.pth.tar", "--device", "onnxruntime", "-o", "new.pth.tar", status=2)
    assert "Choose from MAX78000" in refusal.err
