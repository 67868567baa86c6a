"""Mode `full` for a model whose tail is an ONNX model of its own: the exact graph, followed by the tail's nodes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import compose, helper, numpy_helper, version_converter

from bittrue.exporter.onnx.builder import declare
from bittrue.exporter.onnx.integer import writer
from bittrue.files import UnsupportedError, brief, onnx_metadata, onnx_sessions
from bittrue.files.values import Shape
from bittrue.graph.graph import Output
from bittrue.graph.model import Model, Tail
from bittrue.graph.passes import states

_PREFIX = "/host/"
_STANDARD_DOMAINS = ("", "ai.onnx")
_REMEDY = "Use mode 'integer', which leaves the tail to the host."
_TRIAL_ROWS = 3

# Operators that turn a difference in the last bits of an operand into a large one. So does a Cast to an integer.
_DECIDING = {
    *("ArgMax", "ArgMin", "Hardmax", "Round", "Floor", "Ceil", "Sign", "Mod", "ThresholdedRelu", "CastLike"),
    *("Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal"),
}
# Operators whose results are the same on every runtime, if their operands are.
_SPECIFIED = {
    *("Constant", "Identity", "Cast", "Shape", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Concat"),
    *("Slice", "Split", "Gather", "Where", "Not", "And", "Or", "Abs", "Neg", "Relu", "Clip", "Max", "Min"),
    *("ReduceMax", "ReduceMin", "Add", "Sub", "Mul", *_DECIDING),
}
# Operators that order equal values, give a shape that depends on values, or hold other operators.
_NEVER_PROVEN = {"TopK", "NonMaxSuppression", "NonZero", "Compress", "Unique", "If", "Loop", "Scan"}
_FLOAT_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)


def _decides(node: onnx.NodeProto) -> bool:
    if node.op_type == "Cast":
        return helper.get_node_attr_value(node, "to") not in _FLOAT_TYPES
    return node.op_type in _DECIDING


def _exactness(host: onnx.ModelProto) -> onnx_metadata.Exactness:
    """A tail is unproven if it may decide by floats whose last bits depend on the runtime."""
    approximate: set[str] = set()
    for node in host.graph.node:
        reads_approximate = node.op_type != "Shape" and not approximate.isdisjoint(node.input)
        is_unknown = node.op_type in _NEVER_PROVEN or node.domain not in _STANDARD_DOMAINS
        if is_unknown or (reads_approximate and _decides(node)):
            return "unproven"
        if reads_approximate or node.op_type not in _SPECIFIED:
            approximate.update(node.output)
    return "exact"


def _takes_batches(model: Model, host: onnx.ModelProto) -> bool:
    """Whether the tail runs on a trial batch, and treats each input of it by itself."""
    rng = np.random.default_rng(0)
    values = {port.name: model.graph.values[port.name] for port in host.graph.input}
    first, second = (
        {name: rng.integers(0, 8, (_TRIAL_ROWS, *value.shape)).astype(value.dtype) for name, value in values.items()}
        for _ in range(2)
    )
    for name in values:
        second[name][1] = first[name][1]  # the same input, between two others
    try:
        session = onnx_sessions.session(host, threads=1, optimize=False)
        outputs, other_outputs = session.run(None, first), session.run(None, second)
    except Exception:  # ONNX Runtime's errors have no base class of their own
        return False
    return all(
        output.shape == (_TRIAL_ROWS, *shape) and output[1:2].tobytes() == other[1:2].tobytes()
        for output, other, shape in zip(outputs, other_outputs, model.output_shapes)
    )


def _for_each_input(model: Model, host: onnx.ModelProto, dtypes: Sequence[DTypeLike]) -> onnx.ModelProto:
    """The tail inside a Scan along the batch, so that it always sees a batch of one. `dtypes` are its outputs'."""
    inner = compose.add_prefix(host, "each/").graph

    def reshape(source: str, target: str, shape: Sequence[int]) -> onnx.NodeProto:
        inner.initializer.append(numpy_helper.from_array(np.array(shape, np.int64), f"{target}/shape"))
        return helper.make_node("Reshape", [source, f"{target}/shape"], [target], f"{target}/reshape")

    def one_row(name: str, dtype: DTypeLike, shape: Shape) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(f"{name}/row", helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)

    values = [model.graph.values[port.name] for port in host.graph.input]
    rows = [one_row(port.name, value.dtype, value.shape) for port, value in zip(inner.input, values)]
    results = list(map(one_row, [port.name for port in inner.output], dtypes, model.output_shapes))
    nodes = []
    for row, port in zip(rows, inner.input):
        later_sizes = [axis.dim_value for axis in port.type.tensor_type.shape.dim[1:]]
        nodes.append(reshape(row.name, port.name, [-1, *later_sizes]))
    nodes += inner.node
    for port, result, shape in zip(inner.output, results, model.output_shapes):
        nodes.append(reshape(port.name, result.name, shape))

    body = helper.make_graph(nodes, "one input", rows, results, inner.initializer)
    inputs = [declare(port.name, value.dtype, value.shape) for port, value in zip(host.graph.input, values)]
    outputs = [declare(f"result{index}", *form) for index, form in enumerate(zip(dtypes, model.output_shapes))]
    input_names = [port.name for port in inputs]
    output_names = [port.name for port in outputs]
    scan = helper.make_node("Scan", input_names, output_names, "scan", body=body, num_scan_inputs=len(inputs))
    graph = helper.make_graph([scan], "tail", inputs, outputs)
    return helper.make_model(graph, opset_imports=host.opset_import, ir_version=host.ir_version)


def _opset(file: onnx.ModelProto) -> int:
    return next(entry.version for entry in file.opset_import if entry.domain in _STANDARD_DOMAINS)


def _in_opset(file: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    if _opset(file) == opset:
        return file
    try:
        return version_converter.convert_version(file, opset)
    except (RuntimeError, version_converter.ConvertError) as error:
        raise UnsupportedError(f"its tail and its layers have no opset in common: {brief(error)}", _REMEDY) from error


def _append(file: onnx.ModelProto, host: onnx.ModelProto, state_names: Sequence[str]) -> None:
    """The file's outputs become the host's inputs, and the last ones get the states' names. No node reads them."""
    names = [*(port.name for port in host.graph.input), *state_names]
    renamed = {port.name: name for port, name in zip(file.graph.output, names, strict=True)}
    for node in file.graph.node:
        node.output[0] = renamed.get(node.output[0], node.output[0])
    file.graph.ClearField("output")
    file.graph.ClearField("value_info")
    file.graph.node.extend(host.graph.node)
    file.graph.initializer.extend(host.graph.initializer)
    file.opset_import.extend(entry for entry in host.opset_import if entry.domain not in _STANDARD_DOMAINS)
    file.ir_version = max(file.ir_version, host.ir_version)


def build(model: Model, tail: Tail) -> onnx.ModelProto:
    """The inputs of `tail.file` are named after the graph's tensors."""
    host = onnx.load_from_string(tail.file)
    ahead_of_tail = replace(model.graph, outputs=tuple(Output(port.name) for port in host.graph.input))
    if model.is_sequence:
        ahead_of_tail = states.with_states_as_ports(ahead_of_tail)
    file = writer.build(ahead_of_tail, model.target.name, "full", float_sums=True, float_kernels=False)
    onnx_metadata.set_label(file, "exactness", _exactness(host))
    opset = max(_opset(file), _opset(host))
    file, host = _in_opset(file, opset), _in_opset(host, opset)

    zeros = {name: np.zeros((1, *value.shape), value.dtype) for name, value in model.graph.values.items()}
    dtypes = [output.dtype for output in tail.finish(tuple(zeros[name] for name in model.graph.inputs), zeros)]
    if not _takes_batches(model, host):
        host = _for_each_input(model, host, dtypes)
        if not _takes_batches(model, host):
            raise UnsupportedError(f"its tail ({tail}) runs only on one size of batch.", _REMEDY)

    host = compose.add_prefix(host, _PREFIX)
    state_values = [ahead_of_tail.values[y.tensor] for y in ahead_of_tail.outputs[len(host.graph.input) :]]
    state_ports = [
        declare(f"output{index}", value.dtype, value.shape) for index, value in enumerate(state_values, len(dtypes))
    ]
    _append(file, host, [port.name for port in state_ports])
    for index, (port, dtype, shape) in enumerate(zip(host.graph.output, dtypes, model.output_shapes)):
        name = f"output{index}"
        file.graph.node.append(helper.make_node("Identity", [port.name], [name], f"/{name}"))
        file.graph.output.append(declare(name, dtype, shape))
    if state_ports:
        file.graph.output.extend(state_ports)
        onnx_metadata.note_states(file, states.initial_values(model.graph))
    return file
