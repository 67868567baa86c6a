"""What the rule for an operator works with: one node, with its attributes and what is known of its operands."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx

from bittrue.files.values import LOWEST, Array, Shape, without_batch_axis
from bittrue.importer.onnx.quantized.expressions import Expression, constant
from bittrue.importer.onnx.quantized.tensors import Constant, Integers, NotExactError, Reals, Tensor
from bittrue.targets.onnx_runtime.arithmetic import Quantization

BYTES = ("int8", "uint8")


class Operand(NamedTuple):
    """An operand of an integer kernel."""

    shape: Shape
    expression: Expression  # without the batch axis
    quantization: Quantization


@dataclass(frozen=True)
class Batch:
    """The file is read for one input. A file with a fixed batch has so many times the size on each first axis."""

    size: int  # 1 if it is free
    is_free: bool


@dataclass(frozen=True)
class Call:
    kind: str
    operands: tuple[Tensor | None, ...]  # None for one that is left out
    attributes: dict[str, Any]
    opset: int
    batch: Batch
    result_count: int = 1

    def optional(self, index: int) -> Tensor | None:
        return self.operands[index] if index < len(self.operands) else None

    def shape(self, index: int = 0) -> Shape:
        tensor = self.operands[index]
        assert isinstance(tensor, Constant | Integers | Reals)
        return tensor.shape

    def constant(self, index: int) -> Array | None:
        """None if the operand is left out."""
        tensor = self.optional(index)
        if tensor is None:
            return None
        if not isinstance(tensor, Constant):
            raise NotExactError(f"its operand {index} is computed, and must be a constant")
        return tensor.values

    def integers(self, index: int, attribute: str) -> list[int] | None:
        """A list that is an operand in later opsets, and an attribute in earlier ones."""
        values = self.constant(index)
        return self.attributes.get(attribute) if values is None else values.ravel().tolist()

    def axis(self, axis: int) -> int:
        """An axis of the first operand, counted from the front."""
        return range(len(self.shape()))[axis]

    def require_within_one_input(self, axes: list[int]) -> None:
        """Refuse an operator that combines or reorders the inputs of a batch."""
        is_batch_axis = self.batch.size > 1 or (self.batch.is_free and self.shape()[:1] == (1,))
        if is_batch_axis and 0 in axes:
            raise NotExactError("it works along the batch axis, so one input's result depends on the others")

    def plain(self, index: int = 0) -> Operand | None:
        """The operand, if it is bytes with one scale: a dequantized activation or constant."""
        tensor = self.operands[index]
        if isinstance(tensor, Reals) and tensor.quantization is not None and tensor.look_up is not None:
            expression = tensor.look_up.index.reshaped(without_batch_axis(tensor.shape))
            return Operand(tensor.shape, expression, tensor.quantization)
        if isinstance(tensor, Constant):
            return _constant_operand(tensor)
        return None

    def require_plain(self, index: int = 0) -> Operand:
        operand = self.plain(index)
        if operand is None:
            raise NotExactError("its input is not quantized")
        return operand


def to_signed(integers: Any, dtype: str) -> Any:
    """Stored bytes, or a zero point, as the graph holds them."""
    return integers + LOWEST if dtype == "uint8" else integers


def _constant_operand(tensor: Constant) -> Operand | None:
    stored = tensor.stored
    if stored is None or stored.integers.dtype.name not in BYTES:
        return None
    if np.ptp(stored.scales) or np.ptp(stored.zero_points):
        return None
    dtype = stored.integers.dtype.name
    signed = to_signed(stored.integers.astype(np.int64), dtype).astype(np.int8)
    quantization = Quantization(stored.scales.flat[0], to_signed(int(stored.zero_points.flat[0]), dtype))
    return Operand(tensor.shape, constant(signed.reshape(without_batch_axis(tensor.shape))), quantization)


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    attributes = {}
    for attribute in node.attribute:
        content = onnx.helper.get_attribute_value(attribute)
        attributes[attribute.name] = content.decode() if isinstance(content, bytes) else content
    return attributes
