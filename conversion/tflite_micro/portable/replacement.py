"""Builds the operators that take the place of one. Shapes leave out the batch axis, as in `TFLiteBuilder`."""

from dataclasses import replace
from typing import Any

import numpy as np

from bittrue.conversion.tflite_micro.lowering.int8_builder import Int8Builder, quantization_of
from bittrue.files.tflite.model import Operator, Tensor
from bittrue.files.values import Array, Shape


class Replacement(Int8Builder):
    def __init__(self, replaced: Operator) -> None:
        (self.result,) = replaced.outputs
        super().__init__(self.result.dtype)
        self.replaced = replaced
        self.scope = f"{self.result.name}.portable"

    @property
    def operands(self) -> list[Tensor]:
        return [tensor for tensor in self.replaced.inputs if tensor is not None]

    @property
    def kind(self) -> str:
        return self.replaced.kind

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.replaced.options)

    def compute(self, kind: str, *inputs: Tensor, shape: Shape, **options: Any) -> Tensor:
        """Add an operator whose result has the scale and the zero point of the replaced operator's."""
        return self.op(kind, *inputs, shape=shape, quantization=quantization_of(self.result), **options)

    def with_values(self, constant: Tensor, values: Array, channels: slice = slice(None)) -> Tensor:
        """Another constant with the same scales, or with those of these channels."""
        tensor = self.unpacked(constant, values, channels)
        if constant.dtype == "int4":
            tensor.pack_as_int4()
        return tensor

    def unpacked(self, constant: Tensor, values: Array, channels: slice = slice(None)) -> Tensor:
        """Like `with_values`, but int4 becomes int8."""
        tensor = self.constant(values, constant.values.dtype, role=constant.name.rpartition(".")[2])
        scales = constant.scales[channels] if len(constant.scales) > 1 else constant.scales
        tensor.set_quantization(scales, constant.zero_point, constant.quantized_axis)
        return tensor

    def reshape_with_batch(self, x: Tensor, shape: Shape) -> Tensor:
        """The file gets just these axes, so it has one fewer than usual. The batch is a part of the first."""
        in_file = (-1, *shape[1:])
        y = self.op("RESHAPE", x, self.constant(in_file, np.int32), shape=shape, newShape=in_file)
        y.batched = False
        return y

    def ending_in(self, y: Tensor) -> list[Operator]:
        """The operators so far. `y` is the result of the last one, and becomes that of the replaced operator."""
        if y.shape != self.result.shape or not y.batched:
            self._reshape(y, self.result.shape)
        *earlier, last = self.operators
        return [*earlier, replace(last, outputs=(self.result,))]
