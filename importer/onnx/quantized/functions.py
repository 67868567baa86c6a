"""The rules for operators that treat each position by itself.

Between a DequantizeLinear and a QuantizeLinear, any chain of them is a function of one byte, or of two. So it is
evaluated for every byte, and becomes a table. A lone Add or Mul has an integer kernel, which rounds differently.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from bittrue.files.values import HIGHEST, LOWEST, Array, Shape
from bittrue.graph import ops
from bittrue.importer.onnx.quantized import quantizing
from bittrue.importer.onnx.quantized.call import Call, Operand, to_signed
from bittrue.importer.onnx.quantized.expressions import Expression, constant, in_rank_of
from bittrue.importer.onnx.quantized.tensors import Constant, Integers, LookUp, NotExactError, Reals, Tensor
from bittrue.targets.onnx_runtime import arithmetic
from bittrue.targets.onnx_runtime.arithmetic import Quantization

Attributes = dict[str, Any]
Function = Callable[[Array, Attributes], Array]

_LARGEST_TABLE = 2**20
_UNROUNDED = "it computes on floats that were not quantized first, such as the input or a layer's sums"


def _hard_sigmoid(x: Array, alpha: float, beta: float) -> Array:
    return np.clip(x * np.float32(alpha) + np.float32(beta), 0, 1)


def _erf(x: Array) -> Array:
    return np.vectorize(math.erf)(x)


def _gelu(x: Array, attributes: Attributes) -> Array:
    if attributes.get("approximate") == "tanh":
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + _erf(x / math.sqrt(2)))


def _elu(x: Array, alpha: float) -> Array:
    return np.where(x < 0, alpha * np.expm1(x), x)


# These are computed in float32, step by step as the runtime does.
_EXACT: dict[str, Function] = {
    "Abs": lambda x, _: np.abs(x),
    "Neg": lambda x, _: -x,
    "Sign": lambda x, _: np.sign(x),
    "Floor": lambda x, _: np.floor(x),
    "Ceil": lambda x, _: np.ceil(x),
    "Round": lambda x, _: np.rint(x),
    "LeakyRelu": lambda x, a: np.where(x < 0, x * np.float32(a.get("alpha", 0.01)), x),
    "ThresholdedRelu": lambda x, a: np.where(x > np.float32(a.get("alpha", 1.0)), x, 0),
    "HardSigmoid": lambda x, a: _hard_sigmoid(x, a.get("alpha", 0.2), a.get("beta", 0.5)),
    "HardSwish": lambda x, _: x * _hard_sigmoid(x, 1 / 6, 0.5),
}
# These are computed in float64 and then rounded. The runtime has approximations of its own.
_APPROXIMATED: dict[str, Function] = {
    "Sigmoid": lambda x, _: 1 / (1 + np.exp(-x)),
    "Tanh": lambda x, _: np.tanh(x),
    "Exp": lambda x, _: np.exp(x),
    "Log": lambda x, _: np.log(x),
    "Sqrt": lambda x, _: np.sqrt(x),
    "Reciprocal": lambda x, _: 1 / x,
    "Sin": lambda x, _: np.sin(x),
    "Cos": lambda x, _: np.cos(x),
    "Erf": lambda x, _: _erf(x),
    "Gelu": _gelu,
    "Softplus": lambda x, _: np.logaddexp(x, 0),
    "Softsign": lambda x, _: x / (1 + np.abs(x)),
    "Mish": lambda x, _: x * np.tanh(np.logaddexp(x, 0)),
    "Elu": lambda x, a: _elu(x, a.get("alpha", 1.0)),
    "Selu": lambda x, a: a.get("gamma", 1.0507010221481323) * _elu(x, a.get("alpha", 1.6732631921768188)),
    "Celu": lambda x, a: a.get("alpha", 1.0) * _elu(x / a.get("alpha", 1.0), 1.0),
}
_OF_TWO: dict[str, Callable[[Array, Array], Array]] = {
    "Add": np.add,
    "Sum": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Max": np.maximum,
    "Min": np.minimum,
    "PRelu": lambda x, slope: np.where(x < 0, x * slope, x),
    "Pow": lambda x, exponent: np.power(x, exponent, dtype=np.float64),
}
UNARY_KINDS = (*_EXACT, *_APPROXIMATED)
BINARY_KINDS = tuple(_OF_TWO)


@np.errstate(all="ignore")
def unary(call: Call) -> Tensor:
    x = call.operands[0]
    if not isinstance(x, Reals) or x.look_up is None:
        raise NotExactError(_UNROUNDED)
    look_up = x.look_up
    if call.kind in _EXACT:
        values = _EXACT[call.kind](look_up.values, call.attributes)
    else:
        values = _APPROXIMATED[call.kind](look_up.values.astype(np.float64), call.attributes)
        look_up = replace(look_up, is_approximate=True)
    return Reals(x.shape, look_up=replace(look_up, values=values.astype(np.float32)))


def _clamp_limits(call: Call) -> tuple[float, float]:
    if call.kind == "Relu":
        return 0.0, math.inf
    low, high = call.constant(1), call.constant(2)
    return (
        call.attributes.get("min", -math.inf) if low is None else low.item(),
        call.attributes.get("max", math.inf) if high is None else high.item(),
    )


def byte_limits(call: Call, dtype: str) -> tuple[int, int]:
    """Of a Relu or a Clip on bytes of this type, as the graph holds them."""
    low, high = np.clip(to_signed(np.array(_clamp_limits(call)), dtype), LOWEST, HIGHEST)
    return int(min(low, high)), int(high)


def clamp(call: Call) -> Tensor:
    """Relu and Clip. The runtime drops one that saturation makes needless, so the kernel ahead of it still runs."""
    x = call.operands[0]
    low, high = _clamp_limits(call)
    low = min(low, high)
    if isinstance(x, Integers):
        return replace(x, expression=quantizing.clamped(x.expression, *byte_limits(call, x.dtype)))
    if not isinstance(x, Reals):
        raise NotExactError("its limits are computed")
    look_up = x.look_up and replace(x.look_up, values=x.look_up.values.clip(np.float32(low), np.float32(high)))
    as_table = Reals(x.shape, look_up=look_up)
    kernel = x.kernel
    if kernel is None:
        return as_table

    def clamped_kernel(result: Quantization) -> Expression:
        limits = (int(quantizing.to_bytes(low, result)), int(quantizing.to_bytes(high, result)))
        if look_up is not None and limits != ops.INT8_RANGE:  # the runtime then computes all of it in float
            return quantizing.bytes_of(as_table, result)
        return quantizing.clamped(kernel(result), *limits)

    return replace(as_table, kernel=clamped_kernel, doubt=x.doubt)


def _look_up_of(tensor: Tensor | None) -> LookUp | None:
    """A constant is a function of the number that each of its distinct values gets."""
    if isinstance(tensor, Reals):
        return tensor.look_up
    if not isinstance(tensor, Constant):
        return None
    distinct, numbers = np.unique(tensor.values.astype(np.float32), return_inverse=True)
    index = (numbers.ravel() + LOWEST).astype(np.int8 if len(distinct) <= 256 else np.int32)
    return LookUp(constant(index), LOWEST, distinct)


def _joined_index(major: LookUp, minor: LookUp) -> tuple[Expression, int]:
    """`major * 256 + minor`, and the least value that it can have."""
    shifted = major.index.then(ops.Rescale(left_shift=8))
    return shifted.then(ops.Elementwise("add", broadcasts=True), minor.index), major.first * 256 + LOWEST


@np.errstate(all="ignore")
def _look_up_of_two(call: Call, shape: Shape) -> LookUp | None:
    first, second = map(_look_up_of, call.operands)
    if first is None or second is None:
        return None
    function = _OF_TWO[call.kind]
    is_approximate = first.is_approximate or second.is_approximate or call.kind == "Pow"
    has_one_index = first.index is second.index and call.shape(0) == call.shape(1)
    if has_one_index or len(first.values) == 1 or len(second.values) == 1:
        position, source = (1, second) if len(first.values) == 1 else (0, first)
        if math.prod(call.shape(position)) == math.prod(shape):
            values = function(first.values, second.values).astype(np.float32)
            return LookUp(source.index, source.first, values, is_approximate)

    first = replace(first, index=in_rank_of(shape, first.index, call.shape(0)))
    second = replace(second, index=in_rank_of(shape, second.index, call.shape(1)))
    second_is_minor = second.index.value.is_byte and (len(second.values) == 256 or len(first.values) != 256)
    major, minor = (first, second) if second_is_minor else (second, first)
    if not minor.index.value.is_byte or len(major.values) * 256 > _LARGEST_TABLE:
        return None
    rows = major.values[:, None]
    columns = np.resize(minor.values, 256)[None, :]
    values = function(rows, columns) if second_is_minor else function(columns, rows)
    return LookUp(*_joined_index(major, minor), values.astype(np.float32).ravel(), is_approximate)


def _is_constant_in_innermost_run(operand: Operand, shape: Shape) -> bool:
    """Whether it is broadcast along the last axis on which the result has several values."""
    sizes = (1,) * (len(shape) - len(operand.shape)) + operand.shape
    long_axes = [axis for axis, size in enumerate(shape) if size > 1]
    return bool(long_axes) and sizes[long_axes[-1]] == 1


def _add_kernel(first: Operand, second: Operand, shape: Shape) -> Callable[[Quantization], Expression]:
    if _is_constant_in_innermost_run(first, shape):
        first, second = second, first
    operands = [in_rank_of(shape, x.expression, x.shape) for x in (first, second)]
    return lambda result: operands[0].then(arithmetic.add(first.quantization, second.quantization, result), operands[1])


def _mul_kernel(first: Operand, second: Operand, shape: Shape) -> Callable[[Quantization], Expression]:
    operands = [in_rank_of(shape, x.expression, x.shape) for x in (first, second)]
    zeros = (first.quantization.zero_point, second.quantization.zero_point)
    product = operands[0].then(ops.Elementwise("mul", zeros, broadcasts=True), operands[1])
    return lambda result: product.then(arithmetic.after_product(first.quantization, second.quantization, result))


_KERNELS = {"Add": _add_kernel, "Mul": _mul_kernel}


def _as_bias(call: Call) -> Tensor | None:
    """The Add of a constant after a MatMul, which the runtime fuses into a Gemm."""
    for product, bias in (call.operands, call.operands[::-1]):
        if isinstance(product, Reals) and product.with_bias is not None and isinstance(bias, Constant):
            return product.with_bias(bias)
    return None


def binary(call: Call) -> Tensor:
    if len(call.operands) != 2 or any(isinstance(x, Integers) for x in call.operands):
        raise NotExactError("it has more than two operands, or computes on integers that can wrap around")
    shape = np.broadcast_shapes(call.shape(0), call.shape(1))
    if call.batch.size > 1 and any(isinstance(x, Reals) and x.shape[:1] != shape[:1] for x in call.operands):
        raise NotExactError("it broadcasts along the batch axis. Export the model with a batch of 1")
    with_bias = _as_bias(call) if call.kind == "Add" else None
    if with_bias is not None:
        return with_bias
    first, second = call.plain(0), call.plain(1)
    kernel = _KERNELS[call.kind](first, second, shape) if first and second and call.kind in _KERNELS else None
    look_up = _look_up_of_two(call, shape)
    if kernel is None and look_up is None:
        raise NotExactError(_UNROUNDED)
    return Reals(shape, look_up=look_up, kernel=kernel)
