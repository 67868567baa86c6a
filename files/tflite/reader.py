"""From the bytes of a TFLite file to the data model.

Nothing in the file is trusted: every list's length is checked against a limit before it is read. Constants are views
of the file's bytes, so reading copies nothing.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from bittrue.files.errors import InputError
from bittrue.files.tflite import schema
from bittrue.files.tflite.model import IDENTIFIER, Network, Operator, Tensor
from bittrue.files.values import MAX_TENSOR_VALUES, Array

MOST_ENTRIES = 20_000  # tensors, or operators
_MOST_AXES = 6
_MOST_OPERANDS = 256
_MOST_SCALES = 2**20
_LONGEST_NAME = 1000
_OMITTED_OPERAND = -1


def _numbers(table: Any, field: str, most: int) -> Array:
    """A field that is a list of numbers. The generated classes have methods such as ShapeLength and ShapeAsNumpy."""
    length = getattr(table, f"{field}Length")()
    if length > most:
        raise InputError(f"it has a list of {length:,} entries ({field}), past the limit of {most:,}.")
    return getattr(table, f"{field}AsNumpy")() if length else np.zeros(0, np.int64)


def _tables(table: Any, field: str) -> list[Any]:
    """A field that is a list of tables."""
    length = getattr(table, f"{field}Length")()
    if length > MOST_ENTRIES:
        raise InputError(f"it has {length:,} {field.lower()}, past the limit of {MOST_ENTRIES:,}.")
    return [getattr(table, field)(index) for index in range(length)]


def _text(raw: bytes | None) -> str:
    """A name, cut short and fit to be printed."""
    decoded = (raw or b"")[:_LONGEST_NAME].decode(errors="replace")
    return "".join(character if character.isprintable() else "?" for character in decoded)


def _variable_name(raw: bytes) -> str:
    """Fit to be printed, and still distinct from every other name. The runtimes end a name at its first zero byte."""
    if len(raw) > _LONGEST_NAME:
        raise InputError(f"a variable's name has {len(raw):,} bytes, past the limit of {_LONGEST_NAME:,}.")
    return raw.partition(b"\0")[0].decode("latin-1").encode("unicode_escape").decode()


def _buffer(model: Any, number: int, content: bytes) -> Array:
    buffer = model.Buffers(number)
    if buffer.Offset() > 1:  # the data lies after the flatbuffer
        return np.frombuffer(content, np.uint8, buffer.Size(), buffer.Offset())
    return _numbers(buffer, "Data", len(content)).view(np.uint8)


def _tensor(number: int, table: Any, model: Any, content: bytes) -> Tensor:
    name = _text(table.Name())
    shape = tuple(_numbers(table, "Shape", _MOST_AXES).tolist())
    if min(shape, default=0) < 0 or math.prod(shape) > MAX_TENSOR_VALUES:
        raise InputError(f"'{name}' has shape {shape}, which is not fixed or is past the limit of {MAX_TENSOR_VALUES}.")
    if not 0 <= table.Buffer() < model.BuffersLength():
        raise ValueError(f"'{name}' has no buffer")
    dtype = schema.member_names("TensorType").get(table.Type(), "unknown").lower()
    tensor = Tensor(name, shape, dtype, number=number)
    tensor.is_sparse = bool(table.Sparsity())
    tensor.is_variable = bool(table.IsVariable())
    data = _buffer(model, table.Buffer(), content)
    if len(data):
        tensor.data = data
    quantization = table.Quantization()
    if quantization:
        tensor.scales = _numbers(quantization, "Scale", _MOST_SCALES)
        tensor.zero_points = _numbers(quantization, "ZeroPoint", _MOST_SCALES)
        tensor.quantized_axis = quantization.QuantizedDimension()
    return tensor


def _kind(code: Any) -> str:
    number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
    kind = schema.member_names("BuiltinOperator").get(number, f"number {number}")
    return f"CUSTOM {_text(code.CustomCode())}" if kind == "CUSTOM" else kind


def _options(operator: Any, kind: str) -> dict[str, Any]:
    """Numbers, lists of numbers and a variable's names. Like the runtimes, this ignores another operator's table."""
    name = schema.options_table(kind)
    position = operator.BuiltinOptions()
    if (
        name is None
        or position is None
        or operator.BuiltinOptionsType() != schema.member_number("BuiltinOptions", name)
    ):
        return {}
    table = getattr(schema.generated(), name)()
    table.Init(position.Bytes, position.Pos)
    options = {}
    for key, default in vars(getattr(schema.generated(), f"{name}T")()).items():
        field = key[0].upper() + key[1:]
        if isinstance(default, int | float):
            options[key] = getattr(table, field)()
        elif key in schema.NAMING_OPTIONS and getattr(table, field)() is not None:
            options[key] = _variable_name(getattr(table, field)())
        elif hasattr(table, f"{field}AsNumpy") and getattr(table, f"{field}Length")():
            options[key] = tuple(_numbers(table, field, _MOST_OPERANDS).tolist())
    return options


def _listed_tensors(table: Any, field: str, tensors: dict[int, Tensor]) -> list[Tensor]:
    return [tensors[number] for number in _numbers(table, field, _MOST_OPERANDS).tolist()]


def _operator(table: Any, kinds: list[str], tensors: dict[int, Tensor]) -> Operator:
    kind = kinds[table.OpcodeIndex()]
    numbers = _numbers(table, "Inputs", _MOST_OPERANDS).tolist()
    inputs = tuple(None if number == _OMITTED_OPERAND else tensors[number] for number in numbers)
    outputs = tuple(_listed_tensors(table, "Outputs", tensors))
    listed = _numbers(table, "Intermediates", _MOST_OPERANDS).tolist()
    intermediates = tuple(tensors[number] for number in listed if number in tensors)
    return Operator(kind, inputs, outputs, _options(table, kind), intermediates)


def _subgraph(table: Any, model: Any, kinds: list[str], content: bytes) -> Network:
    # In a dict, unlike a list, a negative number finds no tensor.
    tensors = {number: _tensor(number, each, model, content) for number, each in enumerate(_tables(table, "Tensors"))}
    return Network(
        tensors=list(tensors.values()),
        inputs=_listed_tensors(table, "Inputs", tensors),
        outputs=_listed_tensors(table, "Outputs", tensors),
        operators=[_operator(each, kinds, tensors) for each in _tables(table, "Operators")],
        metadata={},
    )


def _further_subgraphs(tables: list[Any], model: Any, kinds: list[str], content: bytes) -> tuple[Network, ...]:
    entries = sum(table.TensorsLength() + table.OperatorsLength() for table in tables)
    if entries > MOST_ENTRIES:
        raise InputError(f"its further subgraphs have {entries:,} entries, past the limit of {MOST_ENTRIES:,}.")
    return tuple(_subgraph(table, model, kinds, content) for table in tables)


def read_network(content: bytes) -> Network:
    """A damaged file raises whatever the damage leads to, so call this under `reading`."""
    if content[4:8] != IDENTIFIER:
        raise ValueError(f"it lacks the mark {IDENTIFIER.decode()}")
    model = schema.generated().Model.GetRootAs(content)
    subgraphs = _tables(model, "Subgraphs")
    kinds = [_kind(code) for code in _tables(model, "OperatorCodes")]
    first = _subgraph(subgraphs[0], model, kinds, content)
    metadata = {
        _text(entry.Name()): _buffer(model, entry.Buffer(), content)
        for entry in _tables(model, "Metadata")
        if entry.Buffer() < model.BuffersLength()
    }
    return replace(first, metadata=metadata, further_subgraphs=_further_subgraphs(subgraphs[1:], model, kinds, content))
