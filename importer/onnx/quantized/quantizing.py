"""The rules for QuantizeLinear and DequantizeLinear, on activations and on constants."""

from dataclasses import replace

import ml_dtypes
import numpy as np
from onnx import helper

from bittrue.files import InputError
from bittrue.files.values import HIGHEST, LOWEST, Array, Shape, without_batch_axis
from bittrue.graph import ops
from bittrue.importer.onnx.quantized.call import BYTES, Call, to_signed
from bittrue.importer.onnx.quantized.expressions import Expression
from bittrue.importer.onnx.quantized.tensors import (
    Constant,
    Integers,
    LookUp,
    NotExactError,
    Reals,
    StoredConstant,
    Tensor,
)
from bittrue.targets.onnx_runtime.arithmetic import Quantization

EVERY_BYTE = np.arange(LOWEST, HIGHEST + 1)
_APPROXIMATION_ERROR = 2.0**-21  # of the runtime's transcendental functions: relative, and absolute below 1


def _scales(call: Call) -> Array:
    scales = call.constant(1)
    assert scales is not None
    if scales.dtype != np.float32:
        raise NotExactError(f"its scale is {scales.dtype}, and the integer kernels take float32")
    if call.attributes.get("block_size"):
        raise NotExactError("it has a scale for each block of values, which no integer kernel takes")
    if not (np.isfinite(scales) & (scales > 0)).all():
        raise InputError("it has a scale that is no positive number. Quantize the model again.")
    return scales


def quantized_type(call: Call) -> str:
    """Of the result of a QuantizeLinear."""
    zero_point = call.constant(2)
    if zero_point is not None:
        return zero_point.dtype.name
    declared = call.attributes.get("output_dtype")
    return helper.tensor_dtype_to_np_dtype(declared).name if declared else "uint8"


def activation_quantization(call: Call, dtype: str) -> Quantization:
    scales = _scales(call)
    zero_point = call.constant(2)
    if dtype not in BYTES:
        raise NotExactError(f"its activations are {dtype}, and the integer kernels take 8 bits")
    if scales.size != 1:
        raise NotExactError("its activations have a scale for each channel, which no integer kernel takes")
    return Quantization(scales.flat[0], to_signed(0 if zero_point is None else int(zero_point.item()), dtype))


def _for_each_value(call: Call, shape: Shape) -> tuple[Array, Array]:
    """The scale and the zero point of each value of a constant."""

    def spread(parameters: Array) -> Array:
        if parameters.size == 1:
            return np.broadcast_to(parameters.reshape(()), shape)
        later_axes = len(shape) - 1 - call.axis(call.attributes.get("axis", 1))
        return np.broadcast_to(parameters.reshape(-1, *[1] * later_axes), shape)

    zero_points = call.constant(2)
    return spread(_scales(call)), spread(np.zeros(1, np.int32) if zero_points is None else zero_points.astype(np.int32))


def _require_integers(dtype: str) -> None:
    if "int" not in dtype:
        raise NotExactError(f"it quantizes to {dtype}, which no integer kernel takes")


def _quantize_constant(call: Call, x: Constant) -> Constant:
    dtype = quantized_type(call)
    _require_integers(dtype)
    scales, zero_points = _for_each_value(call, x.shape)
    limits = ml_dtypes.iinfo(dtype)
    integers = np.rint(x.values / scales).astype(np.float64) + zero_points
    return Constant(np.asarray(integers.clip(limits.min, limits.max)).astype(np.int64).astype(dtype))


def _dequantize_constant(call: Call, x: Constant) -> Constant:
    _require_integers(x.values.dtype.name)
    integers = x.values.astype(np.int8) if x.values.dtype.name in ("int4", "uint4") else x.values
    stored = StoredConstant(integers, *_for_each_value(call, x.shape))
    return Constant(np.asarray(stored.centred.astype(np.float32) * stored.scales), stored)


def real_values(quantization: Quantization) -> Array:
    """What each int8 stands for."""
    return (EVERY_BYTE - quantization.zero_point).astype(np.float32) * quantization.scale


@np.errstate(over="ignore")
def to_bytes(reals: Array | float, quantization: Quantization) -> Array:
    steps = np.rint(np.asarray(reals, np.float32) / quantization.scale)
    return np.clip(steps + quantization.zero_point, LOWEST, HIGHEST).astype(np.int8)


def plain(shape: Shape, expression: Expression, quantization: Quantization) -> Reals:
    dequantize = ops.Dequantize(np.array([quantization.scale]), quantization.zero_point)
    exact_floats = expression.reshaped(without_batch_axis(shape)).then(dequantize)
    return Reals(shape, quantization, LookUp(expression, LOWEST, real_values(quantization)), exact_floats=exact_floats)


def dequantize_linear(call: Call) -> Tensor:
    x = call.operands[0]
    if isinstance(x, Constant):
        return _dequantize_constant(call, x)
    if not isinstance(x, Integers):
        raise InputError("its operand is no tensor of integers.")
    return plain(x.shape, x.expression, activation_quantization(call, x.dtype))


def _from_look_up(look_up: LookUp, quantization: Quantization) -> Expression:
    """A table, or something plainer that gives the same."""
    values = np.where(np.isnan(look_up.values), -np.inf, look_up.values)  # the runtime gives NaN the lowest byte
    table = to_bytes(values, quantization)
    low, high = int(table.min()), int(table.max())
    if look_up.first == LOWEST and np.array_equal(table, EVERY_BYTE.clip(low, high)):
        return clamped(look_up.index, low, high)
    return look_up.index.then(ops.Table(table, look_up.first))


def clamped(x: Expression, low: int, high: int) -> Expression:
    if low <= x.value.low and x.value.high <= high:
        return x
    if isinstance(x.op, ops.Weighted) and x.op.rescale is not None and x.op.rescale.clamp == ops.INT8_RANGE:
        return x.operands[0].then(replace(x.op, rescale=replace(x.op.rescale, clamp=(low, high))))
    return x.then(ops.Clamp(low, high))


def bytes_of(x: Tensor | None, quantization: Quantization) -> Expression:
    """The tensor after a QuantizeLinear, in the shape that the graph gives it."""
    if isinstance(x, Reals) and x.kernel is not None:
        return x.kernel(quantization).reshaped(without_batch_axis(x.shape))
    if isinstance(x, Reals) and x.look_up is not None:
        return _from_look_up(x.look_up, quantization).reshaped(without_batch_axis(x.shape))
    raise NotExactError("its operand is no float tensor that is known exactly")


def doubt_about(x: Reals, quantization: Quantization) -> str:
    """Why the runtime might quantize the tensor to other bytes than `bytes_of` gives. Empty if it cannot."""
    if x.kernel is not None or x.look_up is None or not x.look_up.is_approximate:
        return x.doubt
    values = x.look_up.values
    values = values[np.isfinite(values) & (values != 0.5)]  # every sigmoid gives exactly that at zero
    error = _APPROXIMATION_ERROR * np.maximum(np.abs(values), 1)
    if np.array_equal(to_bytes(values - error, quantization), to_bytes(values + error, quantization)):
        return x.doubt
    return (
        "the runtime approximates its function, and one of the values lies so near a tie that it may round differently"
    )


def quantize_linear(call: Call) -> Tensor:
    x = call.operands[0]
    if isinstance(x, Constant):
        return _quantize_constant(call, x)
    dtype = quantized_type(call)
    quantization = activation_quantization(call, dtype)
    doubt = doubt_about(x, quantization) if isinstance(x, Reals) else ""
    return Integers(call.shape(), bytes_of(x, quantization), dtype, quantization, doubt)


def float_input(shape: Shape, x: Expression) -> Reals:
    def quantize(quantization: Quantization) -> Expression:
        return x.then(ops.Quantize(float(quantization.scale), quantization.zero_point, ties_to_even=True))

    return Reals(shape, kernel=quantize, exact_floats=x)


def cast(call: Call) -> Tensor:
    """torch casts each tensor to the type that it has already. Bytes that become floats have the scale 1."""
    x = call.operands[0]
    wanted = helper.tensor_dtype_to_np_dtype(call.attributes["to"]).name
    if isinstance(x, Integers) and wanted == "float32":
        return plain(x.shape, x.expression, Quantization(np.float32(1), to_signed(0, x.dtype)))
    if x is None or wanted != (x.dtype if isinstance(x, Integers) else "float32"):
        raise NotExactError(f"it casts to {wanted}")
    return x
