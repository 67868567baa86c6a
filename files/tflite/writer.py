"""From the data model to the bytes of a TFLite file, through LiteRT's own schema."""

from collections.abc import Mapping, Sequence
from typing import Any

from bittrue.files.tflite import schema
from bittrue.files.tflite.model import IDENTIFIER, Network, Operator, Tensor
from bittrue.files.tflite.versions import version_of

SIGNATURE = "serving_default"
_ALIGNMENT = 16  # kernels read constants in place
_LAST_OLD_CODE = 127  # the older of an operator's two code fields is one byte
# The options that may be given by name, and the enumeration of each.
_ENUMERATIONS = {"padding": "Padding", "fusedActivationFunction": "ActivationFunctionType"}


def _table(name: str, /, **fields: Any) -> Any:
    table = getattr(schema.generated(), f"{name}T")()
    for key, value in fields.items():
        getattr(table, key)  # the generated classes would take a misspelt field, and leave it out
        setattr(table, key, value)
    return table


class AlignedBuffer:
    """Stands in for the generated class, which aligns its bytes only to 4."""

    def __init__(self, content: bytes) -> None:
        self._content = content

    def Pack(self, packer: Any) -> int:
        generated = schema.generated()
        packer.Prep(_ALIGNMENT, len(self._content))
        data = packer.CreateByteVector(self._content)
        generated.BufferStart(packer)
        generated.BufferAddData(packer, data)
        return generated.BufferEnd(packer)


class _Buffers:
    """Numbers the contents of the constants. Equal ones share a buffer, and number 0 stands for none."""

    def __init__(self) -> None:
        self.contents: dict[bytes, int] = {}

    def number(self, content: bytes) -> int:
        return self.contents.setdefault(content, len(self.contents) + 1)


def _tensor(tensor: Tensor, buffers: _Buffers) -> Any:
    table = _table("Tensor", name=tensor.name, hasRank=True, shape=list(tensor.shape))
    table.type = schema.member_number("TensorType", tensor.dtype.upper())
    table.isVariable = tensor.is_variable
    if tensor.batched:
        table.shape = [1, *tensor.shape]
        table.shapeSignature = [-1, *tensor.shape]
    if tensor.data is not None:
        table.buffer = buffers.number(tensor.data.tobytes())
    if len(tensor.scales):
        table.quantization = _table(
            "QuantizationParameters",
            scale=tensor.scales.tolist(),
            zeroPoint=tensor.zero_points.tolist(),
            quantizedDimension=tensor.quantized_axis,
        )
    return table


def _operator_code(kind: str, version: int) -> Any:
    code = schema.member_number("BuiltinOperator", kind)
    return _table("OperatorCode", builtinCode=code, deprecatedBuiltinCode=min(code, _LAST_OLD_CODE), version=version)


def _option(key: str, value: Any) -> Any:
    if isinstance(value, str) and key not in schema.NAMING_OPTIONS:
        return schema.member_number(_ENUMERATIONS[key], value)
    return list(value) if isinstance(value, tuple) else value


def _operator(operator: Operator, numbers: Mapping[Tensor, int], codes: dict[tuple[str, int], int]) -> Any:
    """`codes` numbers each kind and version of operator, and grows as new ones are met."""
    table = _table("Operator")
    table.opcodeIndex = codes.setdefault((operator.kind, version_of(operator)), len(codes))
    table.inputs = [-1 if tensor is None else numbers[tensor] for tensor in operator.inputs]
    table.outputs = [numbers[tensor] for tensor in operator.outputs]
    table.intermediates = [numbers[tensor] for tensor in operator.intermediates] or None
    options_table = schema.options_table(operator.kind)
    if options_table is None:
        return table
    options = _table(options_table, **{key: _option(key, value) for key, value in operator.options.items()})
    if operator.options or "fusedActivationFunction" in vars(options):  # other tools expect to find that one
        table.builtinOptionsType = schema.member_number("BuiltinOptions", options_table)
        table.builtinOptions = options
    return table


def _ports(side: str, tensors: Sequence[Tensor], numbers: Mapping[Tensor, int]) -> list[Any]:
    return [_table("TensorMap", name=f"{side}{i}", tensorIndex=numbers[tensor]) for i, tensor in enumerate(tensors)]


def _subgraph(name: str, network: Network, buffers: _Buffers, codes: dict[tuple[str, int], int]) -> Any:
    numbers = {tensor: number for number, tensor in enumerate(network.tensors)}
    return _table(
        "SubGraph",
        name=name,
        tensors=[_tensor(tensor, buffers) for tensor in network.tensors],
        operators=[_operator(operator, numbers, codes) for operator in network.operators],
        inputs=[numbers[tensor] for tensor in network.inputs],
        outputs=[numbers[tensor] for tensor in network.outputs],
    )


def write_network(network: Network) -> bytes:
    """Its signature calls the inputs and outputs `input0`, `output0` and so on."""
    schema.generated()  # which says how to get LiteRT if it is missing
    import flatbuffers  # it comes with LiteRT

    numbers = {tensor: number for number, tensor in enumerate(network.tensors)}
    buffers = _Buffers()
    codes: dict[tuple[str, int], int] = {}
    subgraphs = [_subgraph("main", network, buffers, codes)]
    for number, further in enumerate(network.further_subgraphs, 1):
        subgraphs.append(_subgraph(f"subgraph{number}", further, buffers, codes))
    signature = _table(
        "SignatureDef",
        signatureKey=SIGNATURE,
        inputs=_ports("input", network.inputs, numbers),
        outputs=_ports("output", network.outputs, numbers),
    )
    metadata = [
        _table("Metadata", name=name, buffer=buffers.number(entry.tobytes()))
        for name, entry in network.metadata.items()
    ]
    model = _table(
        "Model",
        version=3,
        description="bittrue",
        subgraphs=subgraphs,
        operatorCodes=[_operator_code(kind, version) for kind, version in codes],
        signatureDefs=[signature],
        metadata=metadata,
        buffers=[_table("Buffer"), *map(AlignedBuffer, buffers.contents)],
    )
    packer = flatbuffers.Builder(sum(map(len, buffers.contents)) + 2**16)
    packer.Finish(model.Pack(packer), file_identifier=IDENTIFIER)
    return bytes(packer.Output())
