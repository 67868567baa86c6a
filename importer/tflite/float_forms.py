"""TFLite's float operators as ONNX nodes: those that a host's tail can have. `convert` adds the others to them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bittrue.files.tflite.model import Operator, Tensor


class OnnxWriter:
    def __init__(self, names: dict[Tensor, str]) -> None:
        """`names` has the ONNX name of each of the file's tensors that is computed so far."""
        self.names = names
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def constant(self, values: Any, dtype: Any = np.float32) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(values, dtype), f"/constant{len(self.constants)}"))
        return self.constants[-1].name

    def node(self, kind: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(kind, inputs, [f"/node{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def name_of(self, tensor: Tensor) -> str:
        """A tensor that has no name yet is a constant."""
        return self.names.get(tensor) or self.constant(tensor.values, tensor.dtype)

    def operands(self, operator: Operator) -> list[str]:
        return [self.name_of(tensor) for tensor in operator.inputs if tensor is not None]

    def reshape(self, x: str, shape: Sequence[int]) -> str:
        return self.node("Reshape", x, self.constant(shape, np.int64))

    def clip(self, x: str, low: float | None, high: float | None) -> str:
        if low is None and high is None:
            return x
        return self.node("Clip", x, *("" if limit is None else self.constant(limit) for limit in (low, high)))


Form = Callable[[OnnxWriter, Operator], str]


def same_as(kind: str, **attributes: Any) -> Form:
    return lambda writer, operator: writer.node(kind, *writer.operands(operator), **attributes)


def _axes(operator: Operator) -> list[int]:
    rank = len(operator.operand(0).shape)
    return sorted({axis % rank for axis in operator.operand(1).values.ravel().tolist()})


def _reduction(kind: str) -> Form:
    return lambda writer, operator: writer.node(kind, writer.operands(operator)[0], axes=_axes(operator))


def _sum(writer: OnnxWriter, operator: Operator) -> str:
    return writer.node("ReduceSum", writer.operands(operator)[0], writer.constant(_axes(operator), np.int64))


def _position(kind: str) -> Form:
    return lambda writer, operator: writer.node(kind, writer.operands(operator)[0], axis=_axes(operator)[0])


def _softmax(writer: OnnxWriter, operator: Operator) -> str:
    (x,) = writer.operands(operator)
    beta = operator.options.get("beta", 0.0)
    return writer.node("Softmax", x if beta == 1 else writer.node("Mul", x, writer.constant(beta)), axis=-1)


def _fully_connected(writer: OnnxWriter, operator: Operator) -> str:
    x, weights, *bias = writer.operands(operator)
    return writer.node("Gemm", writer.reshape(x, (-1, operator.operand(1).shape[1])), weights, *bias, transB=1)


def _squared(writer: OnnxWriter, x: str) -> str:
    return writer.node("Mul", x, x)


def _l2_normalization(writer: OnnxWriter, operator: Operator) -> str:
    (x,) = writer.operands(operator)
    return writer.node("Div", x, writer.clip(writer.node("ReduceL2", x, axes=[-1]), 1e-6, None))


_OF_THE_SAME_NAME = ("Exp", "Log", "Sqrt", "Abs", "Neg", "Floor", "Ceil", "Round", "Sin", "Cos", "Tanh", "Relu", "Elu")
FORMS: dict[str, Form] = {
    **{kind.upper(): same_as(kind) for kind in (*_OF_THE_SAME_NAME, "Add", "Sub", "Mul", "Div")},
    "MAXIMUM": same_as("Max"),
    "MINIMUM": same_as("Min"),
    "LOGISTIC": same_as("Sigmoid"),
    "HARD_SWISH": same_as("HardSwish"),
    "LOG_SOFTMAX": same_as("LogSoftmax", axis=-1),
    "SOFTMAX": _softmax,
    "RELU6": lambda writer, op: writer.clip(writer.operands(op)[0], 0, 6),
    "LEAKY_RELU": lambda writer, op: writer.node("LeakyRelu", *writer.operands(op), alpha=op.options.get("alpha", 0.0)),
    "RSQRT": lambda writer, op: writer.node("Reciprocal", writer.node("Sqrt", *writer.operands(op))),
    "SQUARE": lambda writer, op: _squared(writer, *writer.operands(op)),
    "SQUARED_DIFFERENCE": lambda writer, op: _squared(writer, writer.node("Sub", *writer.operands(op))),
    "L2_NORMALIZATION": _l2_normalization,
    "FULLY_CONNECTED": _fully_connected,
    "MEAN": _reduction("ReduceMean"),
    "REDUCE_MAX": _reduction("ReduceMax"),
    "REDUCE_MIN": _reduction("ReduceMin"),
    "SUM": _sum,
    "ARG_MAX": _position("ArgMax"),
    "ARG_MIN": _position("ArgMin"),
}
