"""A TFLite subgraph as plain data, while it is being written."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from bittrue.files.values import Array, Shape
from bittrue.graph.ops import FLOAT32_EXACT, Value, resized


@dataclass(eq=False)
class Tensor:
    """A quantized one stands for `scale * (stored - zero)`."""

    name: str
    shape: Shape  # without the batch axis, which constants lack
    dtype: np.dtype[Any]
    scale: float | None = None
    zero: int = 0
    data: Array | None = None
    channel_scales: list[float] | None = None  # in place of the one
    channel_axis: int = 0


@dataclass(frozen=True)
class Operator:
    kind: str  # the name of a builtin operator
    inputs: tuple[Tensor, ...]
    output: Tensor
    options: dict[str, Any] = field(default_factory=dict)


def held_as(value: Value) -> DTypeLike:
    """The type of a graph tensor in the file. int8 tensors have scale 1 and zero point 0."""
    return np.int8 if value.is_byte else np.float32 if value.magnitude <= FLOAT32_EXACT else np.int32


def _is_quantized(dtype: DTypeLike) -> bool:
    return np.dtype(dtype) in (np.int8, np.int16)


class Builder:
    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.operators: list[Operator] = []
        self.scope = ""  # what new tensors are named after
        self._uses: Counter[str] = Counter()

    def _unique(self, name: str) -> str:
        self._uses[name] += 1
        return name if self._uses[name] == 1 else f"{name}_{self._uses[name]}"

    def tensor(self, name: str, shape: Shape, dtype: DTypeLike, scale: float = 1.0, zero: int = 0) -> Tensor:
        quantization = (scale, zero) if _is_quantized(dtype) else (None, 0)
        self.tensors.append(Tensor(self._unique(name), tuple(shape), np.dtype(dtype), *quantization))
        return self.tensors[-1]

    def constant(
        self, values: ArrayLike, dtype: DTypeLike, role: str = "constant", scale: float | None = None
    ) -> Tensor:
        data = np.asarray(values).astype(dtype)
        scale = scale or (1.0 if _is_quantized(dtype) else None)
        self.tensors.append(Tensor(self._unique(f"{self.scope}.{role}"), data.shape, data.dtype, scale, data=data))
        return self.tensors[-1]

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
        """The result has the first input's shape and type, unless others are given."""
        shape, dtype = inputs[0].shape if shape is None else shape, inputs[0].dtype if dtype is None else dtype
        output = self.tensor(f"{self.scope}/{kind.lower()}", shape, dtype, scale, zero)
        self.operators.append(Operator(kind, inputs, output, options))
        return output

    def named(self, x: Tensor, name: str, since: int) -> Tensor:
        """`x` under this name. It is copied, unless it is among the tensors made from number `since` on."""
        y = x if x in self.tensors[since:] else self._reshape(x, x.shape)
        y.name = name
        return y

    def _reshape(self, x: Tensor, shape: Shape) -> Tensor:
        return self.op("RESHAPE", x, self.constant((-1, *shape), np.int32), shape=shape, newShape=[-1, *shape])

    def reshape(self, x: Tensor, shape: Shape) -> Tensor:
        return x if x.shape == shape else self._reshape(x, shape)

    def transpose(self, x: Tensor, shape: Shape, order: Shape) -> Tensor:
        """Of `x` in that shape."""
        axes = self.constant([0, *(axis + 1 for axis in order)], np.int32)
        return self.op("TRANSPOSE", self.reshape(x, shape), axes, shape=tuple(shape[axis] for axis in order))

    def convert(self, x: Tensor, dtype: DTypeLike) -> Tensor:
        """The same whole numbers in another type. int8 and int16 saturate."""
        if x.dtype == dtype:
            return x
        if _is_quantized(dtype):
            return self.op("QUANTIZE", x if _is_quantized(x.dtype) else self.convert(x, np.float32), dtype=dtype)
        if _is_quantized(x.dtype):
            return self.convert(self.op("DEQUANTIZE", x, dtype=np.float32), dtype)
        return self.op("CAST", x, dtype=dtype)

    def with_constant(self, kind: str, x: Tensor, values: ArrayLike) -> Tensor:
        return self.op(kind, x, self.constant(np.atleast_1d(values), x.dtype))

    def clip(self, x: Tensor, low: int, high: int) -> Tensor:
        return self.with_constant("MINIMUM", self.with_constant("MAXIMUM", x, low), high)

    def concatenate(self, parts: list[Tensor], axis: int) -> Tensor:
        shape = resized(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
        return self.op("CONCATENATION", *parts, shape=shape, axis=axis + 1) if len(parts) > 1 else parts[0]

    def pad(self, x: Tensor, widths: tuple[tuple[int, int], ...]) -> Tensor:
        shape = tuple(size + sum(width) for size, width in zip(x.shape, widths, strict=True))
        return x if shape == x.shape else self.op("PAD", x, self.constant(((0, 0), *widths), np.int32), shape=shape)

    def slice(self, x: Tensor, axis: int, span: range) -> Tensor:
        if len(span) == x.shape[axis]:
            return x
        axes = len(x.shape)
        begin = (0, *resized((0,) * axes, axis, span[0]))
        end = (0, *resized(x.shape, axis, span[-1] + 1))
        step = (1, *resized((1,) * axes, axis, span.step))
        bounds = (self.constant(bound, np.int32) for bound in (begin, end, step))
        # The masks take the whole batch, whatever its size.
        return self.op("STRIDED_SLICE", x, *bounds, shape=resized(x.shape, axis, len(span)), beginMask=1, endMask=1)

    def gather(self, x: Tensor, axis: int, indices: ArrayLike) -> Tensor:
        positions = self.constant(indices, np.int32)
        return self.op("GATHER", x, positions, shape=resized(x.shape, axis, positions.shape[0]), axis=axis + 1)
