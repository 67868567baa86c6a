"""The operators of a QOperator file, such as QLinearConv. Each is read as the group that a QDQ file has for it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from bittrue.files.values import Array
from bittrue.importer.onnx.quantized import movement, quantizing
from bittrue.importer.onnx.quantized.call import Call
from bittrue.importer.onnx.quantized.tensors import Constant, Integers, StoredConstant, Tensor


class Layout(NamedTuple):
    """Where an operator has its operands. A scale and a zero point follow each quantized one."""

    float_kind: str
    operands: tuple[int, ...]
    result_scale: int
    bias: int | None = None

    def positions(self, operand_count: int) -> Sequence[int]:
        """Of the quantized operands, in a node with so many in all."""
        return self.operands or range(2, operand_count, 3)


LAYOUTS = {
    "QLinearConv": Layout("Conv", (0, 3), 6, bias=8),
    "QLinearMatMul": Layout("MatMul", (0, 3), 6),
    "QGemm": Layout("Gemm", (0, 3), 7, bias=6),
    "QLinearAdd": Layout("Add", (0, 3), 6),
    "QLinearMul": Layout("Mul", (0, 3), 6),
    "QLinearAveragePool": Layout("AveragePool", (0,), 3),
    "QLinearGlobalAveragePool": Layout("GlobalAveragePool", (0,), 3),
    "QLinearLeakyRelu": Layout("LeakyRelu", (0,), 3),
    "QLinearSigmoid": Layout("Sigmoid", (0,), 3),
    "QLinearSoftmax": Layout("Softmax", (0,), 3),
    "QLinearConcat": Layout("Concat", (), 0),  # its parts come after the result's scale and zero point
}
FLOAT_KINDS = {kind: layout.float_kind for kind, layout in LAYOUTS.items()}


def weight_axis(kind: str, attributes: Mapping[str, Any]) -> int:
    """The axis along which the weights may have a scale for each channel."""
    has_outputs_first = kind == "QLinearConv" or attributes.get("transB")
    return 0 if has_outputs_first else -1


def channel_orders(rank: int) -> tuple[list[int], list[int]]:
    """For an operator with `channels_last`: the transposition that puts the channels first, and the one back."""
    return [0, rank - 1, *range(1, rank - 1)], [0, *range(2, rank), 1]


def dequantized_bias(integers: Array, input_scale: Array, weight_scales: Array) -> Constant:
    """It is counted in steps of the accumulator."""
    integers, scales = np.broadcast_arrays(integers, input_scale * weight_scales)
    stored = StoredConstant(integers, scales, np.zeros_like(integers))
    return Constant(integers.astype(np.float32) * scales, stored)


def _step(call: Call, kind: str, *operands: Tensor | None, **attributes: Any) -> Call:
    return replace(call, kind=kind, operands=operands, attributes=attributes)


def _dequantized(call: Call, index: int) -> Tensor:
    axis = weight_axis(call.kind, call.attributes)
    operands = (call.optional(index + offset) for offset in range(3))
    return quantizing.dequantize_linear(_step(call, "DequantizeLinear", *operands, axis=axis))


def _dequantized_bias(call: Call, index: int) -> Constant | None:
    integers = call.constant(index)
    input_scale, weight_scales = call.constant(1), call.constant(4)
    if integers is None or input_scale is None or weight_scales is None:
        return None
    return dequantized_bias(integers, input_scale, weight_scales)


def read(call: Call, read_float_operator: Callable[[Call], Tensor]) -> Tensor:
    layout = LAYOUTS[call.kind]
    positions = layout.positions(len(call.operands))
    operands: list[Tensor | None] = [_dequantized(call, index) for index in positions]
    if layout.bias is not None:
        operands.append(_dequantized_bias(call, layout.bias))

    to_first, to_last = channel_orders(len(call.shape(positions[0])))
    has_channels_last = call.attributes.get("channels_last")
    if has_channels_last:
        operands[0] = movement.transpose(_step(call, "Transpose", operands[0], perm=to_first))
    opset = call.attributes.get("opset", call.opset)  # a softmax's axis depends on it
    result = read_float_operator(replace(call, kind=layout.float_kind, operands=tuple(operands), opset=opset))
    if has_channels_last:
        result = movement.transpose(_step(call, "Transpose", result, perm=to_last))

    scale = call.optional(layout.result_scale)
    if scale is None:  # a QGemm with a float result
        return result
    computed = next(x for x in call.operands if isinstance(x, Integers))
    zero_point = call.optional(layout.result_scale + 1) or Constant(np.zeros((), computed.dtype))
    return quantizing.quantize_linear(_step(call, "QuantizeLinear", result, scale, zero_point))
