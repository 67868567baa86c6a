"""The edits of a traced graph, on small graphs that are written as text."""

import subprocess
import sys

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

import bittrue
from bittrue.exporter.onnx import traced_graph

from helpers.common import noise, small_net

X = np.array([[1, -2], [3, 4]], np.float32)

# The layer's result is `exposed0`. The tail has a tensor with the layer's name, and a branch that reads both.
TRACED = """
<ir_version: 8, opset_import: ["" : 17]>
traced (float[2, 2] input1) => (float[2, 2] exposed0, float[2, 2] output0) {
    weight = Constant <value = float[2, 2] {1, 2, 3, 4}> ()
    bias = Constant <value = float[2] {5, 6}> ()
    sums = Gemm (input1, weight, bias)
    exposed0 = Floor (sums)
    fc = Neg (exposed0)
    condition = Constant <value = bool {1}> ()
    output0 = If (condition) <
        then_branch = first () => (float[2, 2] difference) {
            two = Constant <value = float {2}> ()
            doubled = Mul (exposed0, two)
            difference = Sub (doubled, fc)
        },
        else_branch = second () => (float[2, 2] same) { same = Identity (fc) }
    >
}
"""


def prepared():
    file = onnx.parser.parse_model(TRACED)
    traced_graph.prepare(file, [(3,), (2,)], {"output0": ["batch", 2]})
    return file


def declarations(ports):
    return [onnx.helper.printable_value_info(port) for port in ports]


def test_an_input_that_is_not_read_is_declared_too():
    assert declarations(prepared().graph.input) == ["%input0[FLOAT, batchx3]", "%input1[FLOAT, batchx2]"]


def test_constants_become_initializers_but_not_in_a_branch():
    graph = prepared().graph
    assert [tensor.name for tensor in graph.initializer] == ["weight", "bias", "condition"]
    traced_branch = onnx.parser.parse_model(TRACED).graph.node[-1].attribute[0].g
    branch = graph.node[-1].attribute[0].g
    assert [list(node.output) for node in branch.node] == [list(node.output) for node in traced_branch.node]
    assert not branch.initializer


def test_a_layer_takes_its_name_from_another_tensor_and_every_reader_follows():
    file = prepared()
    traced_graph.name_layers(file, ["fc"])
    onnx.checker.check_model(file)
    assert declarations(file.graph.output) == ["%output0[FLOAT, batchx2]"]
    assert list(file.graph.node[0].input) == ["input1", "fc.weight", "fc.bias"]

    feed = {"input0": np.zeros((2, 3), np.float32), "input1": X}
    layer, output = ReferenceEvaluator(file).run(["fc", "output0"], feed)
    expected = X @ [[1, 2], [3, 4]] + [5, 6]
    np.testing.assert_array_equal(layer, expected)
    np.testing.assert_array_equal(output, 3 * expected)


def test_running_an_exported_file_does_not_import_onnx_ir(tmp_path):
    """It loads SymPy, which takes longer than a small model's whole run."""
    x = noise(2, 3, 8, 8)
    path = bittrue.export(small_net(lambda y: y.softmax(1)), x, tmp_path / "net.onnx").path
    script = (
        "import sys, numpy, bittrue\n"
        "bittrue.Simulator(bittrue.load(sys.argv[1])).run(numpy.zeros((1, 3, 8, 8), 'int8'))\n"
        "print('onnx_ir' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True, check=True)
    assert result.stdout == "False\n"
