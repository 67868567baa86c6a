"""Files lean on nothing that ONNX leaves open: its reference evaluator runs them, and each step is examined."""

import numpy as np
import onnx
import pytest

from bittrue.exporter.onnx import traced
from bittrue.exporter.onnx.integer import writer
from bittrue.layers.capture.captured import capture

from helpers.common import DATA, noise
from helpers.export_cases import GROUPS, are_equal, has_grouped_transposed_conv, reference_evaluator

CASES = {name: make for group in ("demo", "known answers", "adversarial") for name, make in GROUPS[group].items()}
ARITHMETIC = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Abs": np.abs, "Cast": lambda x: x}
# These move or select values, saturate by definition, or are kept within their type by a bound on the weights.
OTHERS = {"Concat", "Constant", "Flatten", "Identity", "MaxPool", "Pad", "Reshape", "Shape", "Slice", "Transpose"}
OTHERS |= {"QLinearConv", "ConvInteger", "MatMulInteger", "QuantizeLinear", "DequantizeLinear", "ConstantOfShape"}
FLOAT_ONLY = {"AveragePool", "Conv", "ConvTranspose", "Div", "Floor", "Gemm", "MatMul", "Relu", "Sign"}


def is_specified(node, inputs, result):
    if node.op_type in ARITHMETIC:  # nothing wraps, saturates or loses a fraction; float64 holds all these integers
        true = ARITHMETIC[node.op_type](*(x.astype(np.float64) for x in inputs))
        return np.isfinite(result).all() if result.dtype.kind == "f" else np.array_equal(true, result)
    if node.op_type == "Clip":
        return len(inputs) < 3 or inputs[1] <= inputs[2]
    if node.op_type == "Gather":  # an index past the end stops the evaluator
        return (inputs[1] >= 0).all()
    return node.op_type in OTHERS or (node.op_type in FLOAT_ONLY and result.dtype.kind == "f")


def examine(file, inputs, dtype):
    """The outputs, and the operators that did something unspecified."""
    evaluator = reference_evaluator(file)
    feed, graph = {f"input{i}": x.astype(dtype) for i, x in enumerate(inputs)}, evaluator.proto_.graph
    names = [*feed, *(x.name for x in graph.initializer), *(node.output[0] for node in graph.node)]
    values = dict(zip(names, evaluator.run(names, feed)))
    faults = [
        node.op_type
        for node in graph.node
        if not is_specified(node, [values[name] for name in node.input if name], values[node.output[0]])
    ]
    return [values[output.name] for output in file.graph.output], faults


@pytest.mark.sampled(every=7)
@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")  # the evaluator's MaxPool pads by nothing
@pytest.mark.skipif(onnx.__version__.startswith("1.16."), reason="its evaluator fails on a padded 1x1 kernel")
@pytest.mark.parametrize("name", CASES)
def test_exact_with_nothing_unspecified(name):
    model, inputs, expected = CASES[name]()
    captured = capture(model, [x.shape[1:] for x in inputs])
    files = [(writer.build(captured.graph), np.int8)]
    if not has_grouped_transposed_conv(captured.graph):
        files.append((traced.build(captured, rounds=True), np.float32))
    for file, dtype in files:
        outputs, faults = examine(file, inputs, dtype)
        assert not faults
        assert are_equal(outputs, expected)


def test_the_examination_finds_the_wrapping_of_an_earlier_file():
    file = onnx.load(DATA / "earlier-exports" / "set" / "model.onnx")
    assert examine(file, [noise(4, 2, 3, 3)], np.int8)[1] == ["Cast", "Add"]
