"""ONNX's functions of one value, and its comparisons, as torch calls."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bittrue.conversion.from_onnx.call import Call

_SELU_ALPHA = 1.6732632423543772
_SELU_GAMMA = 1.0507009873554805

# These have the same name in torch, and no attributes.
_MATHEMATICS = (
    *("Abs", "Neg", "Sign", "Floor", "Ceil", "Round", "Exp", "Log", "Sqrt", "Reciprocal", "Erf", "Sigmoid"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
)
_ACTIVATIONS = ("HardSwish", "Mish", "Relu", "Softplus", "Softsign")

_OF_TWO_OPERANDS = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
    "Pow": operator.pow,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
}


def _of_first_operand(function: Callable[[Tensor], Tensor]) -> Callable[[Call], Tensor]:
    return lambda call: function(call.x)


def _of_two_operands(call: Call, function: Callable[[Any, Any], Tensor]) -> Tensor:
    return function(call.tensor_or_number(0), call.tensor_or_number(1))


def _hard_sigmoid(call: Call) -> Tensor:
    return (call.x * call.get("alpha", 0.2) + call.get("beta", 0.5)).clamp(0, 1)


def _selu(call: Call) -> Tensor:
    """torch's has fixed constants, which are ONNX's defaults."""
    if not call.attributes:
        return functional.selu(call.x)
    return functional.elu(call.x, call.get("alpha", _SELU_ALPHA)) * call.get("gamma", _SELU_GAMMA)


def _shrink(call: Call) -> Tensor:
    beyond_threshold = functional.hardshrink(call.x, call.get("lambd", 0.5))
    return beyond_threshold - beyond_threshold.sign() * call.get("bias", 0.0)


def _where(call: Call) -> Tensor:
    condition = call.x if call.x.dtype == torch.bool else call.x != 0
    return torch.where(condition, call.tensor_or_number(1), call.tensor_or_number(2))


OPERATORS: dict[str, Callable[[Call], Tensor]] = {
    **{name: _of_first_operand(getattr(torch, name.lower())) for name in _MATHEMATICS},
    **{name: _of_first_operand(getattr(functional, name.lower())) for name in _ACTIVATIONS},
    **{name: functools.partial(_of_two_operands, function=function) for name, function in _OF_TWO_OPERANDS.items()},
    "Celu": lambda call: functional.celu(call.x, call.get("alpha", 1.0)),
    "Elu": lambda call: functional.elu(call.x, call.get("alpha", 1.0)),
    "Gelu": lambda call: functional.gelu(call.x, approximate=call.get("approximate", "none")),
    "HardSigmoid": _hard_sigmoid,
    "LeakyRelu": lambda call: functional.leaky_relu(call.x, call.get("alpha", 0.01)),
    "Selu": _selu,
    "Shrink": _shrink,
    "ThresholdedRelu": lambda call: functional.threshold(call.x, call.get("alpha", 1.0), 0.0),
    "Where": _where,
}
