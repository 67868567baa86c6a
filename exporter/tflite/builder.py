"""Writing a TFLite subgraph operator by operator.

Every tensor that depends on the inputs is `batched`, so the shapes here leave out the batch axis, and an axis is
counted from the first one after it.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from bittrue.files.tflite.model import Network, Operator, Tensor, metadata_entry
from bittrue.files.values import Shape
from bittrue.graph.ops import FLOAT32_EXACT, Value, Widths, resized

_QUANTIZED = ("int8", "int16")


def held_as(value: Value) -> str:
    """The type in which the file holds a tensor of plain integers. An int8 one has scale 1 and zero point 0."""
    if value.is_byte:
        return "int8"
    return "float32" if value.magnitude <= FLOAT32_EXACT else "int32"


class TFLiteBuilder:
    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.operators: list[Operator] = []
        self.scope = ""  # what new tensors are named after
        self._name_counts: Counter[str] = Counter()

    def _unique(self, name: str) -> str:
        self._name_counts[name] += 1
        count = self._name_counts[name]
        return name if count == 1 else f"{name}_{count}"

    def tensor(self, name: str, shape: Shape, dtype: DTypeLike, scale: float = 1.0, zero: int = 0) -> Tensor:
        """An input, or the result of an operator. Only a quantized type takes the scale and the zero point."""
        tensor = Tensor(self._unique(name), tuple(shape), np.dtype(dtype).name, batched=True)
        if tensor.dtype in _QUANTIZED:
            tensor.set_quantization(scale, zero)
        self.tensors.append(tensor)
        return tensor

    def constant(
        self, values: ArrayLike, dtype: DTypeLike, role: str = "constant", scale: float | None = None
    ) -> Tensor:
        tensor = Tensor.constant(self._unique(f"{self.scope}.{role}"), np.asarray(values).astype(dtype))
        if scale or tensor.dtype in _QUANTIZED:
            tensor.set_quantization(scale or 1.0)
        self.tensors.append(tensor)
        return tensor

    def op(
        self,
        kind: str,
        *inputs: Tensor,
        shape: Shape | None = None,
        dtype: DTypeLike | None = None,
        scale: float = 1.0,
        zero: int = 0,
        **options: Any,
    ) -> Tensor:
        """Add an operator. Its result has the first input's shape and type, unless others are given."""
        shape = inputs[0].shape if shape is None else shape
        dtype = inputs[0].dtype if dtype is None else dtype
        output = self.tensor(f"{self.scope}/{kind.lower()}", shape, dtype, scale, zero)
        output.batched = any(tensor.batched for tensor in inputs)
        self.operators.append(Operator(kind, inputs, (output,), options))
        return output

    def named(self, x: Tensor, name: str, first_own_tensor: int) -> Tensor:
        """`x` under this name. It is renamed if its number is at least `first_own_tensor`, and otherwise copied."""
        y = x if x in self.tensors[first_own_tensor:] else self._reshape(x, x.shape)
        y.name = name
        return y

    def _reshape(self, x: Tensor, shape: Shape) -> Tensor:
        return self.op("RESHAPE", x, self.constant((-1, *shape), np.int32), shape=shape, newShape=(-1, *shape))

    def reshape(self, x: Tensor, shape: Shape) -> Tensor:
        return x if x.shape == shape else self._reshape(x, shape)

    def transpose(self, x: Tensor, shape: Shape, order: Shape) -> Tensor:
        """`x`, reshaped to `shape` and then transposed."""
        axes = self.constant([0, *(axis + 1 for axis in order)], np.int32)
        return self.op("TRANSPOSE", self.reshape(x, shape), axes, shape=tuple(shape[axis] for axis in order))

    def convert(self, x: Tensor, dtype: DTypeLike) -> Tensor:
        """The same whole numbers in another type. int8 and int16 saturate."""
        wanted = np.dtype(dtype).name
        if x.dtype == wanted:
            return x
        if wanted in _QUANTIZED:
            source = x if x.dtype in _QUANTIZED else self.convert(x, np.float32)
            return self.op("QUANTIZE", source, dtype=wanted)
        if x.dtype in _QUANTIZED:
            return self.convert(self.op("DEQUANTIZE", x, dtype=np.float32), wanted)
        return self.op("CAST", x, dtype=wanted)

    def with_constant(self, kind: str, x: Tensor, values: ArrayLike) -> Tensor:
        """A binary operator whose second operand is a constant."""
        return self.op(kind, x, self.constant(np.atleast_1d(values), x.dtype))

    def clip(self, x: Tensor, low: int, high: int) -> Tensor:
        return self.with_constant("MINIMUM", self.with_constant("MAXIMUM", x, low), high)

    def concatenate(self, parts: list[Tensor], axis: int) -> Tensor:
        if len(parts) == 1:
            return parts[0]
        shape = resized(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
        return self.op("CONCATENATION", *parts, shape=shape, axis=axis + 1)

    def pad(self, x: Tensor, widths: Widths) -> Tensor:
        shape = tuple(size + sum(width) for size, width in zip(x.shape, widths, strict=True))
        if shape == x.shape:
            return x
        return self.op("PAD", x, self.constant(((0, 0), *widths), np.int32), shape=shape)

    def slice(self, x: Tensor, axis: int, span: range) -> Tensor:
        if len(span) == x.shape[axis]:
            return x
        rank = len(x.shape)
        begin = (0, *resized((0,) * rank, axis, span[0]))
        end = (0, *resized(x.shape, axis, span[-1] + 1))
        step = (1, *resized((1,) * rank, axis, span.step))
        bounds = [self.constant(bound, np.int32) for bound in (begin, end, step)]
        # The masks take the whole batch, whatever its size.
        return self.op("STRIDED_SLICE", x, *bounds, shape=resized(x.shape, axis, len(span)), beginMask=1, endMask=1)

    def gather(self, x: Tensor, axis: int, indices: ArrayLike) -> Tensor:
        positions = self.constant(indices, np.int32)
        return self.op("GATHER", x, positions, shape=resized(x.shape, axis, positions.shape[0]), axis=axis + 1)

    def finish(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], metadata: Mapping[str, bytes]) -> Network:
        entries = {name: metadata_entry(content) for name, content in metadata.items()}
        return Network(self.tensors, list(inputs), list(outputs), self.operators, entries)
