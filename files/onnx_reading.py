"""Reading an ONNX file within limits, and cutting a part out of one.

Both work on the protobuf messages, and not with onnx-ir. That library leaves out parts of a file, such as sparse
initializers, which the limits must cover. Golden sets also hold checksums of the bytes that `cut` returns.
"""

import copy
import graphlib
import math
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import Message
from onnx import external_data_helper
from onnx.utils import Extractor

from bittrue.files.errors import InputError, place
from bittrue.files.paths import MAX_FILE_BYTES, PathLike, existing, inside, reading
from bittrue.files.values import MAX_TENSOR_VALUES


def _all_tensors(message: Message) -> Iterator[onnx.TensorProto]:
    """Every tensor at any depth: also those in attributes, subgraphs and functions."""
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, content in message.ListFields():
        if field.message_type is None:  # numbers or text
            continue
        children = [content] if isinstance(content, Message) else content
        for child in children:
            yield from _all_tensors(child)


def _external_data_size(tensor: onnx.TensorProto, folder: Path) -> int:
    """In bytes. A data file that is missing, or outside the model's folder, is refused."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    path = inside(folder, entries.get("location", ""), "its external data")
    data_file = existing(path, "external data")
    return int(entries.get("length", data_file.stat().st_size))


def _embed_external_data(tensor: onnx.TensorProto, folder: Path) -> None:
    external_data_helper.load_external_data_for_tensor(tensor, str(folder))
    tensor.data_location = onnx.TensorProto.DEFAULT
    del tensor.external_data[:]


def read_onnx(path: PathLike) -> onnx.ModelProto:
    """The model, with any external data loaded into it. Each size is checked before the data is read."""
    file = existing(path, "ONNX file")
    with reading(file, "an ONNX model"), place(file):
        model = onnx.load_from_string(file.read_bytes())
        if not model.graph.output or not model.opset_import:
            raise ValueError("it has no graph with outputs")
        external_bytes = 0
        for tensor in _all_tensors(model):
            if math.prod(tensor.dims) > MAX_TENSOR_VALUES:
                raise InputError(f"'{tensor.name}' is past the limit of {MAX_TENSOR_VALUES} values.")
            if external_data_helper.uses_external_data(tensor):
                external_bytes += _external_data_size(tensor, file.parent)
                if external_bytes > MAX_FILE_BYTES:
                    raise InputError(f"its external data is past the limit of {MAX_FILE_BYTES // 2**20} MiB.")
                _embed_external_data(tensor, file.parent)
    return model


def with_nodes_in_order(file: onnx.ModelProto) -> onnx.ModelProto:
    """ONNX asks for each node to follow its operands. ONNX Runtime does not, and its float16 converter breaks that."""
    nodes = file.graph.node
    producers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    needs = {index: [producers[name] for name in node.input if name in producers] for index, node in enumerate(nodes)}
    if all(producer < index for index, needed in needs.items() for producer in needed):
        return file
    ordered = copy.deepcopy(file)
    del ordered.graph.node[:]
    ordered.graph.node.extend(nodes[index] for index in graphlib.TopologicalSorter(needs).static_order())
    return ordered


def cut(model: onnx.ModelProto, inputs: list[str], outputs: list[str]) -> onnx.ModelProto:
    """The part of the model between these tensors. Only those of `inputs` that it reads become its inputs."""
    part = Extractor(onnx.shape_inference.infer_shapes(model)).extract_model(inputs, outputs)

    # The Extractor keeps an initializer only if a node reads it, but one can also be an output.
    for tensor in model.graph.initializer:
        if tensor.name in outputs and tensor not in part.graph.initializer:
            part.graph.initializer.append(tensor)

    needed = set(outputs)
    for node in part.graph.node:
        needed.update(node.input)
    for port in list(part.graph.input):
        if port.name not in needed:
            part.graph.input.remove(port)
    return part
