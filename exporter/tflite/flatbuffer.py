"""From the builder's plain data to the bytes of a file, through LiteRT's own schema."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bittrue.exporter.tflite.builder import Builder, Operator, Tensor
from bittrue.exporter.tflite.versions import version_of
from bittrue.importer.tflite.flatbuffer import IDENTIFIER, litert

SIGNATURE = "serving_default"
_ALIGNMENT = 16  # kernels read constants in place

# The options table of each operator that has one.
_OPTIONS = {
    "ADD": "AddOptions",
    "AVERAGE_POOL_2D": "Pool2DOptions",
    "CONCATENATION": "ConcatenationOptions",
    "CONV_2D": "Conv2DOptions",
    "DEPTH_TO_SPACE": "DepthToSpaceOptions",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2DOptions",
    "FULLY_CONNECTED": "FullyConnectedOptions",
    "GATHER": "GatherOptions",
    "LEAKY_RELU": "LeakyReluOptions",
    "MAX_POOL_2D": "Pool2DOptions",
    "MEAN": "ReducerOptions",
    "MUL": "MulOptions",
    "RESHAPE": "ReshapeOptions",
    "RESIZE_BILINEAR": "ResizeBilinearOptions",
    "RESIZE_NEAREST_NEIGHBOR": "ResizeNearestNeighborOptions",
    "SOFTMAX": "SoftmaxOptions",
    "STRIDED_SLICE": "StridedSliceOptions",
    "SUB": "SubOptions",
    "TRANSPOSE_CONV": "TransposeConvOptions",
}
# Options that the builder gives by name, and the enumeration of each.
_ENUMERATIONS = {"padding": "Padding", "fusedActivationFunction": "ActivationFunctionType"}


def _table(name: str, /, **fields: Any) -> Any:
    table = getattr(litert("schema_py_generated"), f"{name}T")()
    for key, value in fields.items():
        getattr(table, key)  # the generated classes would take a misspelt field, and leave it out
        setattr(table, key, value)
    return table


def _member(enumeration: str, name: str) -> int:
    return getattr(getattr(litert("schema_py_generated"), enumeration), name)


class _AlignedBuffer:
    """In place of the generated class, which aligns its bytes to 4."""

    def __init__(self, content: bytes) -> None:
        self._content = content

    def Pack(self, packer: Any) -> int:
        schema = litert("schema_py_generated")
        packer.Prep(_ALIGNMENT, len(self._content))
        data = packer.CreateByteVector(self._content)
        schema.BufferStart(packer)
        schema.BufferAddData(packer, data)
        return schema.BufferEnd(packer)


def _tensor(x: Tensor, buffer: int, batched: bool) -> Any:
    table = _table("Tensor", name=x.name, type=_member("TensorType", x.dtype.name.upper()), buffer=buffer, hasRank=True)
    table.shape, table.shapeSignature = ([1, *x.shape], [-1, *x.shape]) if batched else (list(x.shape), None)
    if x.scale is not None:
        scales = x.channel_scales or [x.scale]
        fields = {"scale": scales, "zeroPoint": [x.zero] * len(scales), "quantizedDimension": x.channel_axis}
        table.quantization = _table("QuantizationParameters", **fields)
    return table


def _code(kind: str, version: int) -> Any:
    code = _member("BuiltinOperator", kind)
    return _table("OperatorCode", builtinCode=code, deprecatedBuiltinCode=min(code, 127), version=version)


def _operator(op: Operator, numbers: Mapping[Tensor, int], codes: dict[tuple[str, int], int]) -> Any:
    code = codes.setdefault((op.kind, version_of(op)), len(codes))
    table = _table("Operator", opcodeIndex=code, inputs=[numbers[x] for x in op.inputs], outputs=[numbers[op.output]])
    if options := _OPTIONS.get(op.kind):
        fields = {key: _member(_ENUMERATIONS[key], x) if key in _ENUMERATIONS else x for key, x in op.options.items()}
        table.builtinOptionsType, table.builtinOptions = _member("BuiltinOptions", options), _table(options, **fields)
    return table


def serialize(
    builder: Builder, inputs: Sequence[Tensor], outputs: Sequence[Tensor], metadata: Mapping[str, bytes]
) -> bytes:
    litert("schema_py_generated")
    import flatbuffers  # it comes with LiteRT

    numbers = {x: number for number, x in enumerate(builder.tensors)}
    buffers: dict[bytes, int] = {}  # equal constants share one
    codes: dict[tuple[str, int], int] = {}

    def buffer(content: bytes) -> int:
        return buffers.setdefault(content, len(buffers) + 1)  # number 0 stands for none

    def ports(tensors: Sequence[Tensor]) -> list[Any]:
        return [_table("TensorMap", name=x.name, tensorIndex=numbers[x]) for x in tensors]

    batched = set(inputs)
    for op in builder.operators:
        if not batched.isdisjoint(op.inputs):
            batched.add(op.output)
    stored = {x: buffer(_little_endian(x.data)) for x in builder.tensors if x.data is not None}
    subgraph = _table(
        "SubGraph",
        name="main",
        tensors=[_tensor(x, stored.get(x, 0), x in batched) for x in builder.tensors],
        operators=[_operator(op, numbers, codes) for op in builder.operators],
        inputs=[numbers[x] for x in inputs],
        outputs=[numbers[x] for x in outputs],
    )
    model = _table(
        "Model",
        version=3,
        description="bittrue",
        subgraphs=[subgraph],
        operatorCodes=[_code(*key) for key in codes],
        signatureDefs=[_table("SignatureDef", signatureKey=SIGNATURE, inputs=ports(inputs), outputs=ports(outputs))],
        metadata=[_table("Metadata", name=name, buffer=buffer(content)) for name, content in metadata.items()],
    )
    model.buffers = [_table("Buffer"), *map(_AlignedBuffer, buffers)]
    packer = flatbuffers.Builder(sum(map(len, buffers)) + 2**16)
    packer.Finish(model.Pack(packer), file_identifier=IDENTIFIER)
    return bytes(packer.Output())


def _little_endian(data: np.ndarray) -> bytes:
    return data.astype(data.dtype.newbyteorder("<")).tobytes()
