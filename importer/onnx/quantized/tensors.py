"""What the importer knows of each tensor of the file.

Shapes are the file's own, for a batch of one input. An expression may hold the same values in any other shape.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bittrue.files.values import Array, Shape
from bittrue.importer.onnx.quantized.expressions import Expression
from bittrue.targets.onnx_runtime.arithmetic import Quantization


@dataclass(frozen=True, eq=False)
class StoredConstant:
    """How a constant was stored before it was dequantized. The three arrays have the constant's shape."""

    integers: Array
    scales: Array
    zero_points: Array

    @property
    def centred(self) -> Array:
        return self.integers.astype(np.int64) - self.zero_points


@dataclass(frozen=True, eq=False)
class Constant:
    values: Array
    stored: StoredConstant | None = None

    @property
    def shape(self) -> Shape:
        return self.values.shape


@dataclass(frozen=True, eq=False)
class Integers:
    """A computed tensor of bytes. The expression is always int8: for uint8 it has 128 taken off."""

    shape: Shape
    expression: Expression
    dtype: str  # in the file
    quantization: Quantization | None = None  # that it was quantized with. An input of the file has none
    doubt: str = ""  # as for `Reals`


@dataclass(frozen=True, eq=False)
class LookUp:
    """Real values that are a function of one small integer: `values[index - first]`."""

    index: Expression
    first: int
    values: Array  # float32
    is_approximate: bool = False  # whether the runtime's own values can differ in their last bits, as a sigmoid's do


@dataclass(frozen=True, eq=False)
class Reals:
    """A computed tensor of floats, with each of the ways in which it is known exactly. It may have none.

    A tensor that comes straight from DequantizeLinear is *plain*. It has a `quantization`, and the index of its
    `look_up` is then its bytes. Only plain tensors are operands of integer kernels.
    """

    shape: Shape
    quantization: Quantization | None = None
    look_up: LookUp | None = None
    kernel: Callable[[Quantization], Expression] | None = None  # gives its bytes, for a QuantizeLinear that follows
    exact_floats: Expression | None = None  # for when none follows
    is_hidden: bool = False  # whether it is plain, but behind a move that hides its DequantizeLinear from the runtime
    with_bias: Callable[[Constant], "Reals"] | None = None  # of a MatMul: the same with this constant added
    doubt: str = ""  # why the runtime may not compute it so, even on the reference CPU


@dataclass(frozen=True, eq=False)
class Inexact:
    """A tensor that the runtime computes in floating point. It can only be part of the host's tail."""

    causes: tuple[str, ...]  # each names a node at which the exact arithmetic ended, and says why


Tensor = Constant | Integers | Reals | Inexact


class NotExactError(Exception):
    """Raised by a rule whose node has no exact result. That is a fault only if a quantized layer reads the result."""
