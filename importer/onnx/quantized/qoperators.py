"""The operators of a QOperator file, such as QLinearConv. Each is read as the group that a QDQ file has for it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from bittrue.importer.onnx.quantized import movement, quantizing
from bittrue.importer.onnx.quantized.call import Call
from bittrue.importer.onnx.quantized.tensors import Constant, Integers, StoredConstant, Tensor


class _Layout(NamedTuple):
    """Where an operator has its operands. A scale and a zero point follow each quantized one."""

    float_kind: str
    operands: tuple[int, ...]
    result_scale: int
    bias: int | None = None


_LAYOUTS = {
    "QLinearConv": _Layout("Conv", (0, 3), 6, bias=8),
    "QLinearMatMul": _Layout("MatMul", (0, 3), 6),
    "QGemm": _Layout("Gemm", (0, 3), 7, bias=6),
    "QLinearAdd": _Layout("Add", (0, 3), 6),
    "QLinearMul": _Layout("Mul", (0, 3), 6),
    "QLinearAveragePool": _Layout("AveragePool", (0,), 3),
    "QLinearGlobalAveragePool": _Layout("GlobalAveragePool", (0,), 3),
    "QLinearLeakyRelu": _Layout("LeakyRelu", (0,), 3),
    "QLinearSigmoid": _Layout("Sigmoid", (0,), 3),
    "QLinearSoftmax": _Layout("Softmax", (0,), 3),
    "QLinearConcat": _Layout("Concat", (), 0),  # its parts come after the result's scale and zero point
}
FLOAT_KINDS = {kind: layout.float_kind for kind, layout in _LAYOUTS.items()}


def _step(call: Call, kind: str, *operands: Tensor | None, **attributes: Any) -> Call:
    return replace(call, kind=kind, operands=operands, attributes=attributes)


def _dequantized(call: Call, index: int) -> Tensor:
    has_outputs_first = call.kind == "QLinearConv" or call.attributes.get("transB")
    operands = (call.optional(index + offset) for offset in range(3))
    return quantizing.dequantize_linear(_step(call, "DequantizeLinear", *operands, axis=0 if has_outputs_first else -1))


def _dequantized_bias(call: Call, index: int) -> Constant | None:
    """It is counted in steps of the accumulator."""
    integers = call.constant(index)
    input_scale, weight_scales = call.constant(1), call.constant(4)
    if integers is None or input_scale is None or weight_scales is None:
        return None
    integers, scales = np.broadcast_arrays(integers, input_scale * weight_scales)
    stored = StoredConstant(integers, scales, np.zeros_like(integers))
    return Constant(integers.astype(np.float32) * scales, stored)


def read(call: Call, read_float_operator: Callable[[Call], Tensor]) -> Tensor:
    layout = _LAYOUTS[call.kind]
    positions = layout.operands or range(2, len(call.operands), 3)
    operands: list[Tensor | None] = [_dequantized(call, index) for index in positions]
    if layout.bias is not None:
        operands.append(_dequantized_bias(call, layout.bias))

    rank = len(call.shape(positions[0]))
    has_channels_last = call.attributes.get("channels_last")
    if has_channels_last:
        operands[0] = movement.transpose(_step(call, "Transpose", operands[0], perm=[0, rank - 1, *range(1, rank - 1)]))
    opset = call.attributes.get("opset", call.opset)  # a softmax's axis depends on it
    result = read_float_operator(replace(call, kind=layout.float_kind, operands=tuple(operands), opset=opset))
    if has_channels_last:
        result = movement.transpose(_step(call, "Transpose", result, perm=[0, *range(2, rank), 1]))

    scale = call.optional(layout.result_scale)
    if scale is None:  # a QGemm with a float result
        return result
    computed = next(x for x in call.operands if isinstance(x, Integers))
    zero_point = call.optional(layout.result_scale + 1) or Constant(np.zeros((), computed.dtype))
    return quantizing.quantize_linear(_step(call, "QuantizeLinear", result, scale, zero_point))
