"""Raising a file of an old opset with ONNX's version converter, and mending what that gets wrong or cannot do."""

import copy

import numpy as np
import onnx
import onnx.version_converter
from onnx import helper, numpy_helper

from bittrue.files import UnsupportedError, brief
from bittrue.importer.onnx.quantized.call import attributes_of

FIRST_OPSET_READ = 11
_FIRST_OPSET_RUN = 7  # by ONNX Runtime, against which the raised file is checked
_IR_VERSION = 6  # that goes with the first opset read


def opset_of(file: onnx.ModelProto) -> int:
    return max(entry.version for entry in file.opset_import if entry.domain in ("", "ai.onnx"))


def _drop_constant_inputs(file: onnx.ModelProto) -> None:
    """Before IR version 4, each initializer had to be listed as an input too."""
    constants = {tensor.name for tensor in file.graph.initializer}
    inputs = [port for port in file.graph.input if port.name not in constants]
    del file.graph.input[:]
    file.graph.input.extend(inputs)
    file.ir_version = max(file.ir_version, _IR_VERSION)


def _as_arithmetic(graph: onnx.GraphProto, node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """ImageScaler and Affine were experimental, and no opset has them. Core ML's converters began files with them."""
    attributes = attributes_of(node)
    if node.op_type == "Affine":
        gain, offset = attributes.get("alpha", 1.0), attributes.get("beta", 0.0)
    else:
        gain, offset = attributes.get("scale", 1.0), np.reshape(attributes.get("bias", [0.0]), (-1, 1, 1))
    gain_name, offset_name, scaled = (f"{node.output[0]}/{role}" for role in ("gain", "offset", "scaled"))
    graph.initializer.append(numpy_helper.from_array(np.array(gain, np.float32), gain_name))
    graph.initializer.append(numpy_helper.from_array(np.array(offset, np.float32), offset_name))
    return [
        helper.make_node("Mul", [node.input[0], gain_name], [scaled], node.name),
        helper.make_node("Add", [scaled, offset_name], node.output),
    ]


def _replace_experimental_nodes(graph: onnx.GraphProto) -> None:
    nodes: list[onnx.NodeProto] = []
    for node in graph.node:
        nodes += _as_arithmetic(graph, node) if node.op_type in ("ImageScaler", "Affine") else [node]
    del graph.node[:]
    graph.node.extend(nodes)


def _keep_old_coordinates(graph: onnx.GraphProto) -> None:
    """Upsample and the first Resize count from the corner. Not every release of the converter writes that down."""
    for node in graph.node:
        if node.op_type != "Resize":
            continue
        mode = attributes_of(node).get("mode", "nearest").replace("bilinear", "linear")
        attributes = {"mode": mode, "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        del node.attribute[:]
        node.attribute.extend(helper.make_attribute(name, value) for name, value in attributes.items())


def raised(file: onnx.ModelProto) -> onnx.ModelProto:
    """A copy that computes the same in the first opset that is read."""
    opset = opset_of(file)
    if opset < _FIRST_OPSET_RUN:
        raise UnsupportedError(
            f"has opset {opset}, which ONNX Runtime does not run, so no conversion of it could be checked. Export it "
            f"again, or raise it to opset {_FIRST_OPSET_RUN} with onnx.version_converter and check the result yourself."
        )
    file = copy.deepcopy(file)
    _drop_constant_inputs(file)
    _replace_experimental_nodes(file.graph)
    del file.graph.value_info[:]  # old exporters often declared wrong shapes, on which the converter stops
    try:
        file = onnx.version_converter.convert_version(file, FIRST_OPSET_READ)
    except Exception as error:
        raise UnsupportedError(
            f"has opset {opset}, which ONNX's version converter fails to raise: {brief(error)}\n"
            f"Export it again with opset {FIRST_OPSET_READ} or later."
        ) from error
    _keep_old_coordinates(file.graph)
    return file
