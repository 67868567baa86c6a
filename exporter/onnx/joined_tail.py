"""Mode `full` for a model whose tail is an ONNX model of its own: the exact graph, followed by the tail's nodes."""

from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import compose, helper, version_converter

from bittrue.exporter.onnx.builder import declare
from bittrue.exporter.onnx.integer import writer
from bittrue.files import UnsupportedError, brief, onnx_metadata
from bittrue.graph.graph import Output
from bittrue.graph.model import Model, Tail

_TAIL_PREFIX = "/host/"
_REMEDY = "Use mode 'integer', which leaves the tail to the host."


def _opset(file: onnx.ModelProto) -> int:
    return next(entry.version for entry in file.opset_import if entry.domain in ("", "ai.onnx"))


def _in_opset(file: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    if _opset(file) == opset:
        return file
    try:
        return version_converter.convert_version(file, opset)
    except (RuntimeError, version_converter.ConvertError) as error:
        raise UnsupportedError(f"its tail and its layers have no opset in common: {brief(error)}", _REMEDY) from error


def _declare_outputs(file: onnx.ModelProto, model: Model, results: list[str]) -> None:
    """The tail's results become the file's outputs. Their types are those that the tail gives."""
    file.graph.ClearField("output")
    for index, (result, shape, dtype) in enumerate(zip(results, model.output_shapes, _output_types(model))):
        name = f"output{index}"
        file.graph.node.append(helper.make_node("Identity", [result], [name], f"{_TAIL_PREFIX}{name}/copy"))
        file.graph.output.append(declare(name, dtype, shape))


def _output_types(model: Model) -> list[np.dtype[Any]]:
    zeros = tuple(np.zeros((1, *value.shape), value.dtype) for value in model.graph.inputs.values())
    return [output.dtype for output in model.simulate(zeros).outputs]


def build(model: Model, tail: Tail) -> onnx.ModelProto:
    """The inputs of `tail.file` are named after the graph's tensors."""
    host = onnx.load_from_string(tail.file)
    handed_over = [port.name for port in host.graph.input]
    ahead_of_tail = replace(model.graph, outputs=tuple(map(Output, handed_over)))
    exactness: onnx_metadata.Exactness = "unproven" if model.doubt else "exact"
    file = writer.build(ahead_of_tail, model.target.name, "full", float_sums=True, float_kernels=False)
    onnx_metadata.set_label(file, "exactness", exactness)

    opset = max(_opset(file), _opset(host))
    file = _in_opset(file, opset)
    host = compose.add_prefix(_in_opset(host, opset), _TAIL_PREFIX, rename_functions=False)
    host_inputs = {port.name: host_port.name for port, host_port in zip(file.graph.output, host.graph.input)}
    for node in file.graph.node:  # no node reads an output
        node.output[0] = host_inputs.get(node.output[0], node.output[0])
    file.graph.ClearField("value_info")
    file.graph.node.extend(host.graph.node)
    file.graph.initializer.extend(host.graph.initializer)
    file.functions.extend(host.functions)
    used_domains = {node.domain for node in host.graph.node} - {"", "ai.onnx"}
    file.opset_import.extend(entry for entry in host.opset_import if entry.domain in used_domains)
    file.ir_version = max(file.ir_version, host.ir_version)
    _declare_outputs(file, model, [port.name for port in host.graph.output])
    return file
