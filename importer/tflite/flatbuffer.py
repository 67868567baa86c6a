"""A TFLite file's tensors and operators as plain data. Nothing in the file is trusted."""

import importlib
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from bittrue.files import InputError, UnsupportedError, brief
from bittrue.files.values import MAX_TENSOR_VALUES, Array, Shape

IDENTIFIER = b"TFL3"  # bytes 4 to 8 of every file
_MOST_ENTRIES = 20_000  # tensors, or operators
_MOST_AXES, _MOST_OPERANDS = 6, 256


def litert(module: str) -> Any:
    """A module of the optional extra."""
    try:
        return importlib.import_module(f"ai_edge_litert.{module}")
    except ImportError as error:
        raise UnsupportedError(
            f"TFLite needs LiteRT, which is missing ({brief(error)}). Get it with: pip install ai-edge-litert"
        ) from error


@dataclass(frozen=True, eq=False)
class Tensor:
    number: int
    name: str
    dtype: str
    shape: Shape
    scales: Array
    zeros: Array
    data: Array | None  # the bytes of a constant
    is_unusual: bool  # sparse, or kept between inferences

    @property
    def values(self) -> Array:
        if self.data is None:
            raise InputError(f"its operand '{self.name}' is computed, and must be a constant.")
        return self.data.view(np.dtype(self.dtype).newbyteorder("<")).reshape(self.shape)


@dataclass(frozen=True)
class Operator:
    index: int
    kind: str
    inputs: tuple[Tensor | None, ...]  # None for one that is left out
    outputs: tuple[Tensor, ...]
    options: dict[str, Any]

    @property
    def layers(self) -> list[str]:
        """What bittrue calls each of its results."""
        return [
            f"{self.index}_{self.kind.lower()}" + f"_{k}" * (len(self.outputs) > 1) for k in range(len(self.outputs))
        ]

    def __str__(self) -> str:
        return f"operator {self.index} ({self.kind}, which gives '{self.outputs[0].name}')"


@dataclass(frozen=True)
class Network:
    inputs: list[Tensor]
    outputs: list[Tensor]
    operators: list[Operator]
    metadata: dict[str, Array]  # each entry's bytes


def _vector(table: Any, field: str, most: int) -> Array:
    if (length := getattr(table, f"{field}Length")()) > most:
        raise InputError(f"it has a list of {length:,} entries ({field}), past the limit of {most:,}.")
    return getattr(table, f"{field}AsNumpy")() if length else np.zeros(0, np.int64)


def _tables(table: Any, field: str) -> list[Any]:
    if (length := getattr(table, f"{field}Length")()) > _MOST_ENTRIES:
        raise InputError(f"it has {length:,} {field.lower()}, past the limit of {_MOST_ENTRIES:,}.")
    return [getattr(table, field)(index) for index in range(length)]


def _text(raw: bytes | None) -> str:
    return "".join(x if x.isprintable() else "?" for x in (raw or b"")[:80].decode(errors="replace"))


def _names(enumeration: type) -> dict[int, str]:
    return {number: name for name, number in vars(enumeration).items() if isinstance(number, int)}


def _tensor(number: int, table: Any, model: Any, content: bytes, types: dict[int, str]) -> Tensor:
    shape, name = tuple(_vector(table, "Shape", _MOST_AXES).tolist()), _text(table.Name())
    if min(shape, default=0) < 0 or math.prod(shape) > MAX_TENSOR_VALUES:
        raise InputError(f"'{name}' has shape {shape}, which is not fixed or is past the limit of {MAX_TENSOR_VALUES}.")
    if not 0 <= table.Buffer() < model.BuffersLength():
        raise ValueError(f"'{name}' has no buffer")
    buffer, quantization = model.Buffers(table.Buffer()), table.Quantization()
    data = _vector(buffer, "Data", len(content))
    if buffer.Offset() > 1:  # after the flatbuffer
        data = np.frombuffer(content, np.uint8, buffer.Size(), buffer.Offset())
    scales, zeros = (_vector(quantization, x, 2**20) if quantization else np.zeros(0) for x in ("Scale", "ZeroPoint"))
    is_unusual = bool(table.IsVariable() or table.Sparsity())
    return Tensor(
        number,
        name,
        types.get(table.Type(), "unknown").lower(),
        shape,
        scales,
        zeros,
        data if len(data) else None,
        is_unusual,
    )


def _options(table: Any, schema: Any, kinds: dict[int, str]) -> dict[str, Any]:
    """The numbers among them."""
    if (place := table.BuiltinOptions()) is None or (kind := kinds.get(table.BuiltinOptionsType(), "NONE")) == "NONE":
        return {}
    options = getattr(schema, kind)()
    options.Init(place.Bytes, place.Pos)
    defaults = vars(getattr(schema, f"{kind}T")())
    return {
        key: getattr(options, key[0].upper() + key[1:])() for key, x in defaults.items() if isinstance(x, int | float)
    }


def _entry(model: Any, buffer: int, most: int) -> Array:
    return _vector(model.Buffers(buffer), "Data", most) if buffer < model.BuffersLength() else np.zeros(0, np.uint8)


def read_network(content: bytes) -> Network:
    """Its first subgraph. Damage raises whatever it leads to."""
    if content[4:8] != IDENTIFIER:
        raise ValueError(f"it lacks the mark {IDENTIFIER.decode()}")
    schema = litert("schema_py_generated")
    model, (types, kinds, option_kinds) = (
        schema.Model.GetRootAs(content),
        map(_names, (schema.TensorType, schema.BuiltinOperator, schema.BuiltinOptions)),
    )
    graph, codes = _tables(model, "Subgraphs")[0], _tables(model, "OperatorCodes")
    tensors = dict(
        enumerate(_tensor(number, x, model, content, types) for number, x in enumerate(_tables(graph, "Tensors")))
    )

    def listed(table: Any, field: str) -> list[Tensor]:
        return [tensors[number] for number in _vector(table, field, _MOST_OPERANDS).tolist()]

    operators = []
    for index, table in enumerate(_tables(graph, "Operators")):
        code = codes[table.OpcodeIndex()]
        number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
        kind = kinds.get(number, f"number {number}") + f" {_text(code.CustomCode())}" * (kinds.get(number) == "CUSTOM")
        inputs = tuple(None if x == -1 else tensors[x] for x in _vector(table, "Inputs", _MOST_OPERANDS).tolist())
        outputs = tuple(listed(table, "Outputs")) or (Tensor(-1, "", "", (), np.zeros(0), np.zeros(0), None, False),)
        operators.append(Operator(index, kind, inputs, outputs, _options(table, schema, option_kinds)))
    return Network(
        listed(graph, "Inputs"),
        listed(graph, "Outputs"),
        operators,
        {_text(x.Name()): _entry(model, x.Buffer(), len(content)) for x in _tables(model, "Metadata")},
    )
