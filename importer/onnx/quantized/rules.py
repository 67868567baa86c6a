"""The rule for each operator. A rule takes a `Call`, and says what is known of the node's results."""

from collections.abc import Callable
from dataclasses import replace

from bittrue.importer.onnx.quantized import constants, functions, movement, pooling, qoperators, quantizing, weighted
from bittrue.importer.onnx.quantized.call import Call
from bittrue.importer.onnx.quantized.tensors import Constant, NotExactError, Reals, Tensor

Rule = Callable[[Call], Tensor | list[Tensor]]


def _copy(call: Call) -> Tensor:
    x = call.operands[0]
    if x is None or call.result_count > 1 or call.constant(2):
        raise NotExactError("it drops values at random")
    return x


def _qoperator(call: Call) -> Tensor:
    return qoperators.read(call, lambda float_call: apply_rule(float_call)[0])


RULES: dict[str, Rule] = {
    "QuantizeLinear": quantizing.quantize_linear,
    "DequantizeLinear": quantizing.dequantize_linear,
    "Cast": quantizing.cast,
    **dict.fromkeys(qoperators.FLOAT_KINDS, _qoperator),
    "Conv": weighted.conv,
    "ConvTranspose": weighted.conv_transpose,
    "Gemm": weighted.gemm,
    "MatMul": weighted.matmul,
    "MaxPool": pooling.max_pool,
    "AveragePool": pooling.average_pool,
    **dict.fromkeys(("GlobalMaxPool", "ReduceMax"), pooling.maximum_over_axes),
    **dict.fromkeys(("GlobalAveragePool", "ReduceMean", "ReduceSum"), pooling.sum_over_axes),
    "Softmax": pooling.softmax,
    **dict.fromkeys(("Relu", "Clip"), functions.clamp),
    **dict.fromkeys(functions.UNARY_KINDS, functions.unary),
    **dict.fromkeys(functions.BINARY_KINDS, functions.binary),
    **dict.fromkeys(("Identity", "Dropout"), _copy),
    "Shape": constants.shape_of,
    "Reshape": movement.reshape,
    "Flatten": movement.flatten,
    "Squeeze": movement.squeeze,
    "Unsqueeze": movement.unsqueeze,
    "Transpose": movement.transpose,
    "DepthToSpace": movement.depth_to_space,
    "SpaceToDepth": movement.space_to_depth,
    "Pad": movement.pad,
    "Concat": movement.concat,
    **dict.fromkeys(("Slice", "Split", "Gather", "Resize", "Tile", "Expand"), movement.pick),
}
_FOR_CONSTANTS_TOO = ("QuantizeLinear", "DequantizeLinear", "Identity")
# The optimizer drops these, or moves a QuantizeLinear ahead of them, so that the operator before them gets its kernel.
_WITHIN_A_GROUP = (
    *("QuantizeLinear", "Cast", "Identity", "Dropout", "Relu", "Clip"),
    *("MaxPool", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice"),
)
NO_KERNEL = "the runtime has no integer kernel for it"


def _in_float(tensor: Tensor | None) -> Tensor | None:
    """An Add or a Mul whose group has ended without a QuantizeLinear is computed in float, which its table has."""
    return replace(tensor, kernel=None) if isinstance(tensor, Reals) and tensor.look_up is not None else tensor


def apply_rule(call: Call) -> list[Tensor]:
    if call.kind not in _WITHIN_A_GROUP:
        call = replace(call, operands=tuple(map(_in_float, call.operands)))
    is_constant = all(x is None or isinstance(x, Constant) for x in call.operands)
    if is_constant and call.kind not in _FOR_CONSTANTS_TOO:
        return constants.fold(call)
    if call.kind not in RULES:
        raise NotExactError(NO_KERNEL)
    found = RULES[call.kind](call)
    results = found if isinstance(found, list) else [found]
    was_hidden = any(isinstance(x, Reals) and x.is_hidden for x in call.operands)
    if call.kind != "DequantizeLinear" and (was_hidden or call.kind not in _WITHIN_A_GROUP):
        return [replace(x, is_hidden=True) if isinstance(x, Reals) and x.quantization else x for x in results]
    return results
