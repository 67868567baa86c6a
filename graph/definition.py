"""A layer as its file defines it: the operator's kind, options and operands.

The layer's body says how one target computes this, and may be written differently in a later release. The definition is
the user's own, so it is what fingerprints hash and what is written out when the model is exported in its own format.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from bittrue.files.values import Array, Shape

Option = bool | int | float | str | tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Parameter:
    """A constant operand, such as weights or a list of axes, in the file's own type and layout."""

    values: Array
    scales: Array  # none, one, or one for each index of `quantized_axis`
    zero_points: Array
    quantized_axis: int = 0
    is_int4: bool = False  # whether the file has the values two to a byte. Here they are int8


@dataclass(frozen=True)
class Activation:
    """An operand or a result that is computed: its name in the graph, and the shape that the file declares for it."""

    tensor: str
    shape: Shape
    is_bool: bool = False  # in the file. The graph holds it as int8


@dataclass(frozen=True, eq=False)
class Variable:
    """An operand that lasts from one inference to the next. Operands that name the same `state` are one variable."""

    state: str  # the node that computes its initial value
    initial: Parameter
    assigned: Activation | None = None  # what an inference leaves in it, unless the operator itself writes it


Operand = Activation | Parameter | Variable | None  # None for one that is left out


@dataclass(frozen=True, eq=False)
class Definition:
    """An operator with several results becomes a layer for each of them, and those share one definition."""

    kind: str  # such as CONV_2D
    options: Mapping[str, Option]
    operands: tuple[Operand, ...] = ()
    results: tuple[Activation, ...] = ()
    index: int = 0  # the operator's place in its file
    file_format: Literal["tflite", "onnx"] = "tflite"  # the format that defines the kind and the options
    digest: str = ""  # a hash of an ONNX layer's attributes and constants, which are not kept themselves

    @property
    def is_complete(self) -> bool:
        """False for a graph that was stored in format 1, which kept neither operands nor results."""
        return bool(self.results)
