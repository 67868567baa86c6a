"""Reading an ONNX file within limits, and cutting a part out of one."""

import math
from collections.abc import Iterator
from typing import Any

import onnx
from onnx import external_data_helper
from onnx.utils import Extractor

from bittrue.files.errors import InputError, place
from bittrue.files.paths import MAX_FILE_BYTES, PathLike, existing, inside, reading
from bittrue.files.values import MAX_TENSOR_VALUES


def _tensors(message: Any) -> Iterator[onnx.TensorProto]:
    """Every tensor in a model, also in attributes, subgraphs and functions."""
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for descriptor, value in message.ListFields():
        if descriptor.message_type is not None:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from _tensors(part)


def read_onnx(path: PathLike) -> onnx.ModelProto:
    file = existing(path, "ONNX file")
    with reading(file, "an ONNX model"), place(file):
        model = onnx.load_from_string(file.read_bytes())
        if not model.graph.output or not model.opset_import:
            raise ValueError("it has no graph with outputs")
        room = MAX_FILE_BYTES
        for tensor in _tensors(model):
            if math.prod(tensor.dims) > MAX_TENSOR_VALUES:
                raise InputError(f"'{tensor.name}' is past the limit of {MAX_TENSOR_VALUES} values.")
            if external_data_helper.uses_external_data(tensor):
                entries = {entry.key: entry.value for entry in tensor.external_data}
                source = existing(
                    inside(file.parent, entries.get("location", ""), "its external data"), "external data"
                )
                room -= int(entries.get("length", source.stat().st_size))
                if room < 0:
                    raise InputError(f"its external data is past the limit of {MAX_FILE_BYTES // 2**20} MiB.")
                external_data_helper.load_external_data_for_tensor(tensor, str(file.parent))
                tensor.data_location = onnx.TensorProto.DEFAULT
                del tensor.external_data[:]
    return model


def cut(model: onnx.ModelProto, inputs: list[str], outputs: list[str]) -> onnx.ModelProto:
    """The nodes between these tensors, with those of `inputs` that they read."""
    part = Extractor(onnx.shape_inference.infer_shapes(model)).extract_model(inputs, outputs)
    part.graph.initializer.extend(  # the Extractor keeps only those that a node reads
        [x for x in model.graph.initializer if x.name in outputs and x not in part.graph.initializer]
    )
    read = {*outputs, *(name for node in part.graph.node for name in node.input)}
    for port in [port for port in part.graph.input if port.name not in read]:
        part.graph.input.remove(port)
    return part
