"""Running and reading TFLite files with plain LiteRT, and nothing of bittrue's."""

import numpy as np
import pytest

from helpers.common import assert_same

litert = pytest.importorskip("ai_edge_litert.interpreter")
schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
flatbuffers = pytest.importorskip("flatbuffers")

RESOLVERS = ["BUILTIN_REF", "BUILTIN_WITHOUT_DEFAULT_DELEGATES", "AUTO"]  # the last applies XNNPACK


def run_tflite(content, inputs, resolver="AUTO"):
    interpreter = litert.Interpreter(
        model_content=content, experimental_op_resolver_type=litert.OpResolverType[resolver]
    )
    inputs = inputs if isinstance(inputs, tuple) else (inputs,)
    for port, x in zip(interpreter.get_input_details(), inputs, strict=True):
        interpreter.resize_tensor_input(port["index"], x.shape, strict=True)
    found = interpreter.get_signature_runner()(
        **{f"input{i}": np.array(x, np.int8, order="C") for i, x in enumerate(inputs)}
    )
    return [found[f"output{index}"] for index in range(len(found))]


def assert_exact_on_every_kernel_set(content, inputs, expected):
    for resolver in RESOLVERS:
        assert_same(run_tflite(content, inputs, resolver), expected)


def run_micro(content, x):
    """One input at a time, as the file is stored."""
    runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    interpreter, rows = runtime.Interpreter.from_bytes(content, arena_size=2**23), []
    count = len(unpacked(content).subgraphs[0].outputs)
    for row in x.astype(np.int8):
        interpreter.set_input(row[None], 0)
        interpreter.invoke()
        rows.append([interpreter.get_output(index).copy() for index in range(count)])
    return [np.concatenate(parts) for parts in zip(*rows)]


def unpacked(content):
    return schema.ModelT.InitFromPackedBuf(content)


def packed(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def operators(content):
    """The name of each operator, with the type of its first input."""
    model = unpacked(content)
    (graph,) = model.subgraphs
    names, types = (
        {number: name for name, number in vars(x).items()} for x in (schema.BuiltinOperator, schema.TensorType)
    )
    return [
        (names[model.operatorCodes[op.opcodeIndex].builtinCode], types[graph.tensors[op.inputs[0]].type].lower())
        for op in graph.operators
    ]


def count(content, name):
    return sum(kind == name for kind, _ in operators(content))
