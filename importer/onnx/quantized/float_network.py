"""A quantized file as a float network, with the quantization of each activation and weight told beside it.

This is what a conversion needs. Unlike a simulation, it takes files that leave some layers in float.
"""

import copy
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import helper

from bittrue.files import UnsupportedError, onnx_tensors
from bittrue.files.values import HIGHEST, LOWEST
from bittrue.importer.onnx.quantized import constants, functions, qdq_form, quantizing, refusals
from bittrue.importer.onnx.quantized.call import attributes_of, to_signed
from bittrue.importer.onnx.quantized.file_constants import FileConstants, refusing_at
from bittrue.importer.onnx.quantized.tensors import Constant
from bittrue.targets.onnx_runtime.arithmetic import Quantization

_COPIES = ("Identity", "Cast")
_ON_INTEGERS = "it computes on integers. Quantize in the QDQ format, or give the float model."


@dataclass(frozen=True)
class QuantizedActivation:
    """How the file rounds a tensor. The zero point and the limits are those of int8, also if the file has uint8."""

    tensor: str  # that holds its bytes in the file
    dtype: str  # of that tensor
    scale: float
    zero_point: int
    low: int = LOWEST
    high: int = HIGHEST

    @property
    def quantization(self) -> Quantization:
        return Quantization(np.float32(self.scale), self.zero_point)

    @property
    def limits(self) -> tuple[float, float]:
        """The real values at which it saturates."""
        return (self.low - self.zero_point) * self.scale, (self.high - self.zero_point) * self.scale

    @property
    def is_identity(self) -> bool:
        """Whether each of the file's own integers stands for itself."""
        return self.scale == 1 and self.zero_point == to_signed(0, self.dtype)

    @property
    def formula(self) -> str:
        """For the real value of one of the file's own integers."""
        own_zero = self.zero_point - to_signed(0, self.dtype)
        return f"(q {'+' if own_zero < 0 else '-'} {abs(own_zero)}) * {np.float32(self.scale)!s}"


@dataclass(frozen=True)
class FloatNetwork:
    """Its two files have the same nodes in the same order, and the same tensors. Their inputs and outputs are real."""

    rounded: onnx.ModelProto  # the file as QDQ. It computes the same on every CPU, but for the last bits of floats
    file: onnx.ModelProto  # the same, with an Identity wherever that rounds or saturates an activation
    activations: dict[str, QuantizedActivation]  # by the tensor of `file` that is to be rounded
    steps: dict[str, float]  # for each dequantized activation, the distance between its values
    constants: dict[str, Constant]  # the results of the nodes that quantize and dequantize weights, and of some others
    integer_ports: dict[str, QuantizedActivation]  # the inputs and outputs that the original has as bytes


class _Separator:
    """Takes the quantization of activations out of a QDQ file, node by node."""

    def __init__(self, file: onnx.ModelProto) -> None:
        self.file = copy.deepcopy(file)
        self.constants = FileConstants(file)
        self.activations: dict[str, QuantizedActivation] = {}
        self.steps: dict[str, float] = {}
        self.bytes: dict[str, QuantizedActivation] = {}  # for each computed tensor of integers
        self._use_counts = Counter(name for node in file.graph.node for name in node.input)
        self._rounded_at: dict[str, str] = {}  # for a tensor of bytes, the rounding that nothing but it depends on

    def _round_here(self, tensor: str, activation: QuantizedActivation) -> None:
        self.bytes[tensor] = self.activations[tensor] = replace(activation, tensor=tensor)
        self._rounded_at[tensor] = tensor

    def _quantize(self, node: onnx.NodeProto) -> None:
        call = self.constants.call(node)
        dtype = quantizing.quantized_type(call)
        scale, zero_point = quantizing.activation_quantization(call, dtype)
        self._round_here(node.output[0], QuantizedActivation(node.output[0], dtype, float(scale), zero_point))

    def _dequantize(self, node: onnx.NodeProto) -> None:
        operand = self.bytes.get(node.input[0])
        if operand is None:
            raise UnsupportedError("its operand is no quantized activation of 8 bits. Give the float model.")
        if quantizing.activation_quantization(self.constants.call(node), operand.dtype) != operand.quantization:
            raise UnsupportedError("its scale is not that of its QuantizeLinear. Export the model again.")
        self.steps[node.output[0]] = operand.scale

    def _copy_or_clip(self, node: onnx.NodeProto) -> None:
        """A Clip to fewer bits narrows the rounding ahead of it, unless something else reads that."""
        operand, result = node.input[0], node.output[0]
        activation = replace(self.bytes[operand], tensor=result)
        if node.op_type == "Cast":
            wanted = helper.tensor_dtype_to_np_dtype(attributes_of(node)["to"])
            if wanted.kind not in "iu" or not np.can_cast(activation.dtype, wanted):
                raise UnsupportedError(_ON_INTEGERS)
        elif node.op_type not in _COPIES:
            limits = functions.byte_limits(self.constants.call(node), activation.dtype)
            low, high = np.clip([activation.low, activation.high], *limits).tolist()
            activation = replace(activation, low=low, high=high)
        self.bytes[result] = activation

        earlier = self._rounded_at.get(operand) if self._use_counts[operand] == 1 else None
        if earlier is not None:
            self._rounded_at[result] = earlier
        if node.op_type in _COPIES:
            return
        if earlier is None:
            self._round_here(result, activation)
        else:
            self.activations[earlier] = activation

    def _pad_with_real_value(self, node: onnx.NodeProto, activation: QuantizedActivation) -> QuantizedActivation:
        """Returns the activation with limits that hold the filler."""
        if attributes_of(node).get("mode", "constant") != "constant":
            return activation
        operands = [*node.input, ""]
        given = self.constants[operands[2]].values.item() if operands[2] else 0
        filler = to_signed(int(given), activation.dtype)
        operands[2] = f"{node.output[0]}/real filler"
        real = quantizing.real_values(activation.quantization)[filler - LOWEST]
        self.file.graph.initializer.append(onnx_tensors.from_array(np.array(real), operands[2]))
        node.input[:] = operands[: max(len(node.input), 3)]
        return replace(activation, low=min(activation.low, filler), high=max(activation.high, filler))

    def _move(self, node: onnx.NodeProto) -> None:
        """Its result counts as rounded again, as it is in a file that has a pair after each operator."""
        activation = self.bytes[node.input[0]]
        if node.op_type == "Pad":
            activation = self._pad_with_real_value(node, activation)
        for name in node.input if node.op_type == "Concat" else ():
            part = self.bytes.get(name)
            if part is None or part.quantization != activation.quantization:
                raise UnsupportedError(_ON_INTEGERS)
            activation = replace(activation, low=min(activation.low, part.low), high=max(activation.high, part.high))
        for name in node.output if node.op_type == "Split" else node.output[:1]:
            self._round_here(name, activation)

    def _read_constant(self, node: onnx.NodeProto) -> None:
        """Weights that are moved after dequantizing keep their scales."""
        operand = self.constants.computed.get(node.input[0]) if node.input else None
        moves_weights = node.op_type in (*constants.MOVES, "Identity") and operand is not None and operand.stored
        if node.op_type in ("QuantizeLinear", "DequantizeLinear") or moves_weights:
            self.constants.compute(node)

    def read(self, node: onnx.NodeProto) -> None:
        kind = node.op_type
        if node.output[0] in self.constants:
            self._read_constant(node)
            return
        with refusing_at(node):
            if kind == "QuantizeLinear":
                self._quantize(node)
            elif kind == "DequantizeLinear":
                self._dequantize(node)
            elif kind == "Shape" or self.bytes.keys().isdisjoint(node.input):
                return
            elif kind not in qdq_form.ON_BYTES or node.input[0] not in self.bytes:
                raise UnsupportedError(_ON_INTEGERS)
            elif kind in (*_COPIES, "Clip", "Relu"):
                self._copy_or_clip(node)
            else:
                self._move(node)
                return
        node.CopyFrom(helper.make_node("Identity", node.input[:1], node.output, node.name))


def float_network(file: onnx.ModelProto) -> FloatNetwork:
    """The file's nodes must be in order, and its functions inlined. A float file is its own float network."""
    refusals.refuse_dynamic_quantization(file.graph.node)
    if not refusals.is_quantized(file.graph.node):
        return FloatNetwork(file, file, activations={}, steps={}, constants={}, integer_ports={})
    rounded, integer_ports = qdq_form.as_qdq(file)
    separator = _Separator(rounded)
    for node in separator.file.graph.node:
        separator.read(node)
    ports = {name: separator.bytes[tensor] for name, tensor in integer_ports.items()}
    computed = separator.constants.computed
    return FloatNetwork(rounded, separator.file, separator.activations, separator.steps, computed, ports)
