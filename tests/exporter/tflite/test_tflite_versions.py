"""Each operator claims at least the version that TensorFlow's op_version.cc gives to what it holds."""

import pytest
from support_onnx import GROUPS, interpreted
from support_tflite import assert_exact_on_every_kernel_set, schema, unpacked

from bittrue import ai8x
from bittrue.exporter.tflite import writer
from bittrue.layers.capture.captured import capture

from support import Net, known_layer, noise, use

INT8_SINCE_2 = {"ABS", "ADD", "CONCATENATION", "DEPTH_TO_SPACE", "DEQUANTIZE", "GATHER", "MAX_POOL_2D", "MAXIMUM"}
INT8_SINCE_2 |= {"MINIMUM", "MUL", "PAD", "STRIDED_SLICE", "SUB", "TRANSPOSE"}
OTHER_SINCE = {
    ("ADD", "INT16"): 3,
    ("ADD", "INT64"): 4,
    ("CONV_2D", "INT8"): 3,
    ("CONV_2D", "INT16"): 4,
    ("DEPTHWISE_CONV_2D", "INT8"): 3,
    ("DEPTHWISE_CONV_2D", "INT16"): 5,
    ("FULLY_CONNECTED", "INT8"): 5,
    ("FULLY_CONNECTED", "INT16"): 7,
    ("FULLY_CONNECTED", "FLOAT32"): 5,
    ("MUL", "INT64"): 5,
    ("SUB", "INT16"): 5,
}


def needed(kind, source, result, rank):
    if kind == "QUANTIZE":
        return 2 if result == "INT16" else 1
    if kind == "CAST":
        return 5 if "FLOAT64" in (source, result) else 3 if "INT8" in (source, result) else 1
    if rank > 4 and kind != "RESHAPE":
        return {("TRANSPOSE", 5): 4, ("TRANSPOSE", 6): 6}[kind, rank]  # a KeyError is a use still to be looked up
    if kind in INT8_SINCE_2 and source == "INT8":
        return 2
    if kind == "RESHAPE" or source in ("FLOAT32", "FLOAT64", "INT32", "INT64"):
        return OTHER_SINCE.get((kind, source), 1)
    return OTHER_SINCE[kind, source]


def checked_versions(model, inputs):
    content = writer.build(capture(model, [x.shape[1:] for x in inputs]).graph)
    file, found = unpacked(content), set()
    kinds, types = ({n: name for name, n in vars(x).items()} for x in (schema.BuiltinOperator, schema.TensorType))
    (graph,) = file.subgraphs
    for op in graph.operators:
        code, x, y = file.operatorCodes[op.opcodeIndex], graph.tensors[op.inputs[0]], graph.tensors[op.outputs[0]]
        kind = kinds[code.builtinCode]
        assert code.version >= needed(kind, types[x.type], types[y.type], len(x.shape)), kind
        found.add((kind, code.version))
    return content, found


@pytest.mark.parametrize("group", ["known answers", "adversarial"])
def test_every_operator_that_is_written(group):
    for make in GROUPS[group].values():
        checked_versions(*make()[:2])


def permuted(*order):
    use()
    model = Net(lambda s, x: s.pool(x).reshape(len(x), *[2] * len(order), -1).permute(0, len(order) + 1, *order))
    model.pool = ai8x.MaxPool2d(1)
    return interpreted(model, noise(2, 1, 8, 8))


def difference_of_three():
    use()
    return interpreted(Net(lambda s, x: s.sub(x, x, x), sub=ai8x.Sub()), noise(2, 1, 4, 4))


def scaled_past_float32():
    layer, (x,), _ = known_layer("large-sum-316")
    layer.final_scale.data.fill_(-2)
    return interpreted(layer, x)


@pytest.mark.parametrize(
    ("make", "written"),
    [
        (lambda: permuted(3, 2, 1), {("TRANSPOSE", 4)}),
        (lambda: permuted(4, 3, 2, 1), {("TRANSPOSE", 6)}),
        (difference_of_three, {("QUANTIZE", 2), ("SUB", 5)}),
        (scaled_past_float32, {("CAST", 5)}),
    ],
)
def test_the_higher_versions_are_written_and_run(make, written):
    model, inputs, expected = make()
    content, found = checked_versions(model, inputs)
    assert written <= found
    assert_exact_on_every_kernel_set(content, inputs, expected)
