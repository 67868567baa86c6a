"""Any statically quantized file in one spelling: QDQ, with float inputs and outputs.

Each QOperator becomes the group that a QDQ file has for it. An input of quantized bytes gets a QuantizeLinear ahead of
it, and such an output a DequantizeLinear after it. Every tensor of the file keeps its name and its meaning.
"""

import copy
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper

from bittrue.files import onnx_tensors
from bittrue.files.values import Array
from bittrue.importer.onnx.quantized import qoperators, quantizing
from bittrue.importer.onnx.quantized.call import attributes_of
from bittrue.importer.onnx.quantized.file_constants import FileConstants, refusing_at
from bittrue.importer.onnx.quantized.tensors import NotExactError

# The operators whose result holds some of the bytes of their first operand, so that it has the same quantization
ON_BYTES = frozenset(
    {"Identity", "Dropout", "Cast", "Clip", "Relu", "MaxPool", "GlobalMaxPool", "ReduceMax", "Concat", "Pad", "Resize"}
    | {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "DepthToSpace", "SpaceToDepth"}
    | {"Slice", "Split", "Gather", "Tile", "Expand"}
)
_MICROSOFT = "com.microsoft"  # its two operators take a scale for each channel in any opset, and ONNX's only from 13
_BYTE_TYPES = (TensorProto.INT8, TensorProto.UINT8)
_OPSET_OF_ONE_SOFTMAX_AXIS = 13


class _Parameters(NamedTuple):
    """The names of an activation's scale and zero point, and the type of its bytes."""

    scale: str
    zero_point: str  # empty for zero
    dtype: str


class QdqForm(NamedTuple):
    file: onnx.ModelProto
    # For each input and output that the original has as quantized bytes, the tensor of bytes by the port's new name
    integer_ports: dict[str, str]


def _operand(node: onnx.NodeProto, index: int) -> str:
    return node.input[index] if index < len(node.input) else ""


def _claim(name: str, taken: set[str]) -> str:
    """The name, made unique among those that are taken."""
    while name in taken:
        name += "_"
    taken.add(name)
    return name


class _Speller:
    def __init__(self, file: onnx.ModelProto) -> None:
        self._original = file
        self._constants = FileConstants(file)
        self._opset = max(entry.version for entry in file.opset_import if entry.domain in ("", "ai.onnx"))
        self._file = copy.deepcopy(file)
        self._graph = self._file.graph
        del self._graph.node[:]
        self._parameters: dict[str, _Parameters] = {}  # of each computed tensor of bytes
        self._integer_ports: dict[str, str] = {}
        self._image_rank = 4
        self._tensor_names = {port.name for port in (*file.graph.input, *file.graph.initializer)}
        self._node_names = {node.name for node in file.graph.node if node.op_type not in qoperators.LAYOUTS}
        self._readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in file.graph.node:
            self._tensor_names.update(node.output)
            for name in node.input:
                self._readers[name].append(node)

    def _add_constant(self, values: Array, name: str) -> str:
        name = _claim(name, self._tensor_names)
        self._graph.initializer.append(onnx_tensors.from_array(values, name))
        return name

    def _add(self, kind: str, operands: list[str], name: str, result: str = "", **attributes: Any) -> str:
        """Add a node, and return its result. That gets a new name unless one is given."""
        result = result or _claim(f"{name}/{kind}", self._tensor_names)
        name = _claim(name, self._node_names)
        domain = _MICROSOFT if kind in ("QuantizeLinear", "DequantizeLinear") else None
        self._graph.node.append(helper.make_node(kind, operands, [result], name, domain=domain, **attributes))
        return result

    def _quantize(self, real: str, parameters: _Parameters, name: str, result: str) -> None:
        zero_point = parameters.zero_point or self._add_constant(np.zeros((), parameters.dtype), f"{name}/zero_point")
        self._add("QuantizeLinear", [real, parameters.scale, zero_point], name, result)
        self._parameters[result] = parameters

    def _dequantize(self, integers: str, name: str) -> str:
        scale, zero_point, _ = self._parameters[integers]
        return self._add("DequantizeLinear", [integers, scale, zero_point], name)

    def _parameters_of_reader(self, tensor: str) -> tuple[str, str] | None:
        """The scale and the zero point with which the tensor's bytes are first taken for real values, if they are."""
        for node in self._readers[tensor]:
            if node.op_type in ("DequantizeLinear", *qoperators.LAYOUTS):
                position = list(node.input).index(tensor)
                return node.input[position + 1], _operand(node, position + 2)
            if node.op_type in ON_BYTES and node.input[0] == tensor:
                found = self._parameters_of_reader(node.output[0])
                if found is not None:
                    return found
        return None

    def _make_real(self, port: onnx.ValueInfoProto, name: str) -> None:
        self._integer_ports[name] = port.name
        port.name = name
        port.type.tensor_type.elem_type = TensorProto.FLOAT

    def _spell_input(self, port: onnx.ValueInfoProto) -> None:
        """Bytes that are only cast to float, such as pixels, are no quantized input."""
        element_type = port.type.tensor_type.elem_type
        if element_type not in _BYTE_TYPES or port.name in self._constants:
            return
        names = self._parameters_of_reader(port.name)
        if names is None:
            return
        # They are copied, since the nodes that give them may come later in the file.
        scale, zero_point = (self._add_constant(self._constants[x].values, x) if x else "" for x in names)
        parameters = _Parameters(scale, zero_point, helper.tensor_dtype_to_np_dtype(element_type).name)
        real = _claim(f"{port.name}/real", self._tensor_names)
        self._quantize(real, parameters, port.name, result=port.name)
        self._make_real(port, real)

    def _dequantized_bias(self, node: onnx.NodeProto, index: int, name: str) -> str:
        if node.input[index] not in self._constants:
            raise NotExactError("its bias is computed, and must be a constant")
        stored = qoperators.dequantized_bias(*(self._constants[node.input[at]].values for at in (index, 1, 4)))
        return self._add_constant(stored.values, f"{name}/bias")

    def _float_attributes(self, node: onnx.NodeProto) -> dict[str, Any]:
        attributes = attributes_of(node)
        attributes.pop("channels_last", None)
        softmax_opset = attributes.pop("opset", self._opset)
        if (softmax_opset < _OPSET_OF_ONE_SOFTMAX_AXIS) != (self._opset < _OPSET_OF_ONE_SOFTMAX_AXIS):
            raise NotExactError(f"it is the softmax of opset {softmax_opset}, and the file has opset {self._opset}")
        if "alpha" in attributes and node.op_type == "QGemm":  # whose bias is part of the sum that alpha scales
            attributes["beta"] = attributes["alpha"]
        return attributes

    def _note_image_rank(self, node: onnx.NodeProto) -> None:
        """Global pooling does not tell the rank, so it takes that of the layer before it. Transpose checks it."""
        window = attributes_of(node).get("kernel_shape")
        if window is not None:
            self._image_rank = len(window) + 2
        elif node.op_type == "QLinearConv" and node.input[3] in self._constants:
            self._image_rank = self._constants[node.input[3]].values.ndim

    def _spell_qoperator(self, node: onnx.NodeProto) -> None:
        layout = qoperators.LAYOUTS[node.op_type]
        name = node.name or node.output[0]
        attributes = attributes_of(node)
        positions = layout.positions(len(node.input))
        axis = qoperators.weight_axis(node.op_type, attributes)
        operands: list[str] = []
        for index in positions:
            parts = [_operand(node, index + offset) for offset in range(3)]
            operands.append(self._add("DequantizeLinear", parts, f"{name}/operand{len(operands)}", axis=axis))
        if layout.bias is not None and _operand(node, layout.bias):
            operands.append(self._dequantized_bias(node, layout.bias, name))

        self._note_image_rank(node)
        to_first, to_last = qoperators.channel_orders(self._image_rank)
        if attributes.get("channels_last"):
            operands[0] = self._add("Transpose", operands[:1], f"{name}/channels_first", perm=to_first)
        scale = _operand(node, layout.result_scale)
        float_result = "" if scale else node.output[0]  # a QGemm may have one
        result = self._add(layout.float_kind, operands, name, float_result, **self._float_attributes(node))
        if attributes.get("channels_last"):
            result = self._add("Transpose", [result], f"{name}/channels_last", perm=to_last)
        if not scale:
            return
        computed = [self._parameters[node.input[index]] for index in positions if node.input[index] in self._parameters]
        if not computed:
            raise NotExactError("none of its operands is a quantized activation")
        parameters = _Parameters(scale, _operand(node, layout.result_scale + 1), computed[0].dtype)
        self._quantize(result, parameters, f"{name}/result", node.output[0])

    def _spell_node(self, node: onnx.NodeProto) -> None:
        first = _operand(node, 0)
        if node.op_type in qoperators.LAYOUTS:
            self._spell_qoperator(node)
            return
        if node.op_type == "ArgMax" and first in self._parameters:
            node = copy.deepcopy(node)
            node.input[0] = self._dequantize(first, f"{node.name or node.output[0]}/operand")
        elif node.op_type == "QuantizeLinear" and first not in self._constants:
            dtype = quantizing.quantized_type(self._constants.call(node))
            self._parameters[node.output[0]] = _Parameters(node.input[1], _operand(node, 2), dtype)
        elif node.op_type in ON_BYTES and first in self._parameters:
            self._parameters[node.output[0]] = self._parameters[first]
            if node.op_type == "Split":
                self._parameters.update(dict.fromkeys(node.output, self._parameters[first]))
        self._graph.node.append(node)

    def spell(self) -> QdqForm:
        for port in self._graph.input:
            self._spell_input(port)
        for node in self._original.graph.node:
            with refusing_at(node):
                self._spell_node(node)
        for port in self._graph.output:
            if port.name in self._parameters:
                self._make_real(port, self._dequantize(port.name, f"{port.name}/real"))
        has_domain = any(entry.domain == _MICROSOFT for entry in self._file.opset_import)
        if not has_domain:
            self._file.opset_import.append(helper.make_opsetid(_MICROSOFT, 1))
        return QdqForm(self._file, self._integer_ports)


def as_qdq(file: onnx.ModelProto) -> QdqForm:
    """The file's nodes must be in order, and its functions inlined."""
    return _Speller(file).spell()
