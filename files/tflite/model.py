"""A TFLite file's tensors and operators as plain data, for reading and for writing."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bittrue.files.errors import InputError
from bittrue.files.values import Array, Shape

IDENTIFIER = b"TFL3"  # bytes 4 to 8 of every file


def _nothing() -> Array:
    return np.zeros(0)


def _unpacked_int4(data: Array, shape: Shape) -> Array:
    """As int8. A byte holds two values, the first in its low half."""
    size = math.prod(shape)
    halves = np.stack([data << 4, data], axis=-1).view(np.int8) >> 4
    return halves.ravel()[:size].reshape(shape)


@dataclass(eq=False)
class Tensor:
    """A quantized one stands for `scale * (q - zero_point)`."""

    name: str
    shape: Shape
    dtype: str  # in lower case, as NumPy calls the types that it has
    scales: Array = field(default_factory=_nothing)  # none, one, or one for each index of `quantized_axis`
    zero_points: Array = field(default_factory=_nothing)
    quantized_axis: int = 0
    data: Array | None = None  # the bytes of a constant, little-endian
    batched: bool = False  # whether it is written with a further first axis, of any size, in front of `shape`
    is_sparse: bool = False
    is_variable: bool = False  # whether it keeps its values from one inference to the next
    number: int = -1  # its place in the file that it was read from

    @property
    def scale(self) -> float | None:
        return float(self.scales[0]) if len(self.scales) else None

    @property
    def zero_point(self) -> int:
        return int(self.zero_points[0]) if len(self.zero_points) else 0

    @property
    def values(self) -> Array:
        if self.data is None:
            raise InputError(f"its operand '{self.name}' is computed, and must be a constant.")
        if self.dtype == "int4":
            return _unpacked_int4(self.data, self.shape)
        return self.data.view(np.dtype(self.dtype).newbyteorder("<")).reshape(self.shape)

    def set_quantization(self, scales: Any, zero_point: int = 0, axis: int = 0) -> None:
        """`scales` is one number, or one for each index of the axis."""
        self.scales = np.atleast_1d(np.asarray(scales, np.float64))
        self.zero_points = np.full(len(self.scales), zero_point)
        self.quantized_axis = axis

    def pack_as_int4(self) -> None:
        """Store an int8 constant, whose values lie within -8..7, two to a byte."""
        self.data = self.int4_constant(self.name, self.values).data
        self.dtype = "int4"

    @classmethod
    def constant(cls, name: str, values: Array) -> "Tensor":
        data = values.astype(values.dtype.newbyteorder("<"), order="C").reshape(-1).view(np.uint8)
        return cls(name, values.shape, values.dtype.name, data=data)

    @classmethod
    def int4_constant(cls, name: str, values: Array) -> "Tensor":
        halves = np.pad(values.ravel(), (0, values.size % 2)).astype(np.uint8) & 15
        return cls(name, values.shape, "int4", data=halves[::2] | halves[1::2] << 4)


@dataclass(frozen=True, eq=False)
class Operator:
    kind: str  # the name of a builtin operator, such as CONV_2D
    inputs: tuple[Tensor | None, ...]  # None for one that is left out
    outputs: tuple[Tensor, ...]
    # By the schema's names, such as strideH. For writing, padding and activation may be given by name, such as "SAME".
    options: dict[str, Any] = field(default_factory=dict)
    intermediates: tuple[Tensor, ...] = ()  # an LSTM's, which hold only scales. tflite-micro does not read them

    def operand(self, index: int) -> Tensor:
        """An input that the operator cannot do without."""
        tensor = self.inputs[index]
        assert tensor is not None, "the importer refuses an operator that lacks this operand"
        return tensor

    def option_pair(self, pattern: str) -> tuple[int, int]:
        """An option for the rows and one for the columns, such as strideH and strideW for "stride{}"."""
        return self.options.get(pattern.format("H"), 1), self.options.get(pattern.format("W"), 1)


@dataclass(frozen=True)
class Network:
    """A file's first subgraph, with the file's metadata and the subgraphs that it can call."""

    tensors: list[Tensor]
    inputs: list[Tensor]
    outputs: list[Tensor]
    operators: list[Operator]
    metadata: dict[str, Array]  # the bytes of each entry
    further_subgraphs: tuple["Network", ...] = ()  # from number 1 on. They have no metadata


def metadata_entry(content: bytes) -> Array:
    return np.frombuffer(content, np.uint8)
