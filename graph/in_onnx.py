"""The graph that an exact ONNX file computes, kept in that file's metadata under a checksum of the file.

Weights are not stored twice. Where the file has an array's values in a form that is easy to undo (with the axes in
another order, 128 added, or times a power of two), the stored graph refers to that tensor.

Format 3 is the *packed* form of format 2, for files whose size matters. Its JSON is compressed, and it also refers to
the file's biases, factors and tables.
"""

import base64
import hashlib
import json
import math
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper

from bittrue.files import InputError, onnx_metadata
from bittrue.files.values import MAX_TENSOR_VALUES, Array, Shape
from bittrue.graph import format_1, serialize
from bittrue.graph.graph import Graph
from bittrue.graph.model import Tail

_PACKED_VERSION = 3
_READERS = {1: format_1.from_json, serialize.VERSION: serialize.from_json, _PACKED_VERSION: serialize.from_json}
_SMALLEST_REFERENCE = 8  # an array of fewer values takes less room than a reference to it
_SMALLEST_COMPRESSED = 1024  # bytes. A smaller array is compressed only with the rest
_TAIL_FIELDS = ("calls", "hosted", "inexact", "reads")


def checksum(file: onnx.ModelProto, text: str = "") -> str:
    """Of the text, and of all that decides what the file computes, however its tensors are stored."""
    graph = file.graph
    digest = hashlib.sha256(text.encode())
    for part in (*file.opset_import, *file.functions, *graph.input, *graph.output, *graph.sparse_initializer):
        digest.update(part.SerializeToString(deterministic=True))
    for node in graph.node:
        digest.update(repr((node.domain, node.op_type, [*node.input], [*node.output])).encode())
        digest.update(b"".join(attribute.SerializeToString(deterministic=True) for attribute in node.attribute))
    for tensor in sorted(graph.initializer, key=lambda tensor: tensor.name):
        digest.update(repr((tensor.name, tensor.data_type, [*tensor.dims])).encode())
        digest.update(numpy_helper.to_array(tensor).tobytes())
    return digest.hexdigest()


def _signed_values(tensor: onnx.TensorProto, order: Shape) -> NDArray[np.float64]:
    """The tensor's values, flattened with its axes in this order. Unsigned weights have 128 added, which is undone."""
    array = numpy_helper.to_array(tensor)
    offset = 128 if array.dtype == np.uint8 else 0
    return array.transpose(order).astype(np.float64).ravel() - offset


def _swapped_order(rank: int) -> Shape:
    return (1, 0, *range(2, rank))


def _likely_orders(rank: int) -> Iterator[Shape]:
    """The orders of an ONNX weight's axes in which a graph may hold it."""
    yield _swapped_order(rank)  # of a matrix product, or a transposed convolution
    if rank == 4:
        yield (0, 2, 3, 1)  # TFLite's convolution
        yield (1, 2, 3, 0)  # TFLite's depthwise convolution
    yield tuple(range(rank))


def _normalized_digest(values: NDArray[np.float64]) -> tuple[bytes, float]:
    """A digest that arrays share if they differ by a power of two, and the largest magnitude."""
    peak = float(np.abs(values).max(initial=0)) or 1.0
    normalized = values / peak + 0.0  # adding 0 turns -0.0 into 0.0
    return hashlib.sha256(normalized.tobytes()).digest(), peak


class _ArrayStore:
    """Stores an array as a reference to one of the file's tensors if it can, and otherwise compressed, as text."""

    def __init__(self, file: onnx.ModelProto) -> None:
        self._tensors: dict[bytes, tuple[onnx.TensorProto, Shape, float]] = {}
        for tensor in file.graph.initializer:
            if len(tensor.dims) > 1 and math.prod(tensor.dims):
                for order in _likely_orders(len(tensor.dims)):
                    digest, peak = _normalized_digest(_signed_values(tensor, order))
                    self._tensors[digest] = tensor, order, peak

    def __call__(self, array: Array) -> dict[str, Any]:
        layout = {"dtype": array.dtype.str, "shape": array.shape}
        digest, peak = _normalized_digest(array.astype(np.float64).ravel())
        if digest in self._tensors:
            tensor, order, tensor_peak = self._tensors[digest]
            factor = peak / tensor_peak
            if np.array_equal(_signed_values(tensor, order) * factor, array.ravel()):
                return {**layout, "tensor": tensor.name, "order": order, "factor": factor}
        return {**layout, "data": base64.b64encode(zlib.compress(array.tobytes())).decode()}


# What the packed form can read from a tensor, by the names that it stores.
_VIEWS: dict[str, Callable[[Array], Array]] = {
    "values": np.ravel,
    "transposed": lambda array: array.T.ravel(),
    "nibbles": lambda array: np.concatenate(np.divmod(array.ravel(), 16)),
    "fractions": lambda array: np.frexp(array.ravel())[0] * 2.0**31,  # of a multiplier in float32
    "shifts": lambda array: np.frexp(array.ravel())[1],
}


def _viewed(array: Array, view: str, offset: int) -> Array:
    values = _VIEWS[view](array)
    return values.astype(np.int32) + offset if offset else values


def _likely_views(tensor: Array, size: int) -> tuple[str, ...]:
    """Those that can give so many values."""
    if tensor.size == size:
        return ("values", "fractions", "shifts") if tensor.dtype.kind == "f" else ("values", "transposed")
    return ("nibbles",) if tensor.size * 2 == size and tensor.dtype == np.uint8 else ()


class _PackedArrayStore:
    """Stores an array as a view of one of the file's tensors, plus a whole number, if it can."""

    def __init__(self, file: onnx.ModelProto) -> None:
        self._tensors = {tensor.name: numpy_helper.to_array(tensor) for tensor in file.graph.initializer}

    def _reference(self, values: Array) -> dict[str, Any] | None:
        for name, tensor in self._tensors.items():
            has_offset = tensor.itemsize == 1 and values.itemsize <= 2
            for view in _likely_views(tensor, values.size):
                offset = int(values[0]) - int(_VIEWS[view](tensor)[0]) if has_offset else 0
                if np.array_equal(_viewed(tensor, view, offset), values):
                    return {"tensor": name, "view": view, "offset": offset}
        return None

    def __call__(self, array: Array) -> dict[str, Any]:
        reference = self._reference(array.ravel()) if array.size >= _SMALLEST_REFERENCE else None
        layout = {"dtype": array.dtype.str, "shape": array.shape}
        if reference:
            return layout | reference
        if array.nbytes >= _SMALLEST_COMPRESSED:
            return layout | {"data": base64.b64encode(zlib.compress(array.tobytes(), level=9)).decode()}
        return layout | {"bytes": base64.b64encode(array.tobytes()).decode()}


def _fetch_array(tensors: dict[str, onnx.TensorProto], entry: dict[str, Any]) -> Array:
    if "view" in entry:
        values = _viewed(numpy_helper.to_array(tensors[entry["tensor"]]), entry["view"], entry["offset"])
    elif "bytes" in entry:
        values = np.frombuffer(base64.b64decode(entry["bytes"]), entry["dtype"])
    elif "tensor" in entry:
        tensor = tensors[entry["tensor"]]
        if "order" in entry:
            order = tuple(entry["order"])
        else:  # format 1 has only these two
            order = _swapped_order(len(tensor.dims)) if entry["swapped"] else tuple(range(len(tensor.dims)))
        values = _signed_values(tensor, order) * entry["factor"]
    else:
        data = zlib.decompressobj().decompress(base64.b64decode(entry["data"]), MAX_TENSOR_VALUES)
        values = np.frombuffer(data, entry["dtype"])
    return np.array(values, entry["dtype"]).reshape(entry["shape"])


def _labels_as_text(file: onnx.ModelProto) -> str:
    labels = onnx_metadata.properties(file)
    return json.dumps(sorted((key, text) for key, text in labels.items() if key != "checksum"))


def _as_text(content: dict[str, Any]) -> str:
    return json.dumps(content, separators=(",", ":"))


def _pack(content: dict[str, Any]) -> dict[str, Any]:
    compressed = zlib.compress(_as_text(content).encode(), level=9)
    return {"version": _PACKED_VERSION, "packed": base64.b85encode(compressed).decode()}


def _unpack(content: dict[str, Any]) -> dict[str, Any]:
    return json.loads(zlib.decompressobj().decompress(base64.b85decode(content["packed"]), MAX_TENSOR_VALUES))


def embed(file: onnx.ModelProto, graph: Graph, tail: Tail | None = None, packed: bool = False) -> None:
    """Add the graph and the checksum to the file's metadata. This must be the last change to the file."""
    if packed:
        content = _pack(serialize.to_json(graph, _PackedArrayStore(file)))
    else:
        content = serialize.to_json(graph, _ArrayStore(file))
    content["tail"] = tail and {key: getattr(tail, key) for key in _TAIL_FIELDS}
    file.metadata_props.add(key="bittrue.graph", value=_as_text(content))
    file.metadata_props.add(key="bittrue.checksum", value=checksum(file, _labels_as_text(file)))


def is_edited(file: onnx.ModelProto) -> bool:
    """Whether the file had a graph embedded, and has been changed since."""
    labels = onnx_metadata.properties(file)
    if "graph" not in labels and "checksum" not in labels:
        return False
    return labels.get("checksum") != checksum(file, _labels_as_text(file))


def tail_reads(file: onnx.ModelProto) -> list[str]:
    """The layers from which the file's tail starts."""
    return json.loads(onnx_metadata.properties(file)["graph"])["tail"]["reads"]


def extract(file: onnx.ModelProto) -> tuple[Graph, dict[str, Any] | None]:
    """The graph and the fields of the tail, from a file that has them and is not edited."""
    content = json.loads(onnx_metadata.properties(file)["graph"])
    if content["version"] not in _READERS:
        raise InputError(f"its graph has format {content['version']}, from a later bittrue. Upgrade bittrue.")
    tensors = {tensor.name: tensor for tensor in file.graph.initializer}
    stored_graph = _unpack(content) if content["version"] == _PACKED_VERSION else content
    graph = _READERS[content["version"]](stored_graph, lambda entry: _fetch_array(tensors, entry))
    return graph, content["tail"]
