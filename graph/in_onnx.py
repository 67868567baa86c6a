"""The graph that an exact ONNX file computes, kept in that file's metadata under a checksum of the file.

Weights are not stored twice: the graph refers to the file's own, where it has them in a form that is easy to undo.
"""

import base64
import hashlib
import json
import math
import zlib
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper

from bittrue.files import InputError, onnx_metadata
from bittrue.files.values import MAX_TENSOR_VALUES, Array
from bittrue.graph import serialize
from bittrue.graph.graph import Graph, Target
from bittrue.graph.model import Tail

_VERSION = 1
_TAIL_FIELDS = ("calls", "hosted", "inexact", "reads")


def checksum(file: onnx.ModelProto, text: str = "") -> str:
    """Of all that decides what the file computes, however its tensors are stored."""
    graph, digest = file.graph, hashlib.sha256(text.encode())
    for part in (*file.opset_import, *file.functions, *graph.input, *graph.output, *graph.sparse_initializer):
        digest.update(part.SerializeToString(deterministic=True))
    for node in graph.node:
        digest.update(repr((node.domain, node.op_type, [*node.input], [*node.output])).encode())
        digest.update(b"".join(x.SerializeToString(deterministic=True) for x in node.attribute))
    for tensor in sorted(graph.initializer, key=lambda x: x.name):
        digest.update(repr((tensor.name, tensor.data_type, [*tensor.dims])).encode())
        digest.update(numpy_helper.to_array(tensor).tobytes())
    return digest.hexdigest()


def _signed(tensor: onnx.TensorProto, swapped: bool) -> NDArray[np.float64]:
    array = numpy_helper.to_array(tensor)
    return (array.swapaxes(0, 1) if swapped else array).astype(np.float64).ravel() - 128 * (array.dtype == np.uint8)


def _pattern(values: Array) -> tuple[bytes, float]:
    """What arrays share that differ by a power of two, and the largest magnitude."""
    peak = float(np.abs(values).max()) or 1.0
    return hashlib.sha256((values / peak + 0.0).tobytes()).digest(), peak


def embed(file: onnx.ModelProto, graph: Graph, tail: Tail | None = None) -> None:
    held = {}
    for tensor in (x for x in file.graph.initializer if len(x.dims) > 1 and math.prod(x.dims)):
        for swapped in (True, False):
            pattern, peak = _pattern(_signed(tensor, swapped))
            held[pattern] = tensor, swapped, peak

    def store(array: Array) -> dict[str, Any]:
        layout = {"dtype": array.dtype.str, "shape": array.shape}
        pattern, peak = _pattern(array.astype(np.float64).ravel())
        if pattern in held:
            tensor, swapped, their_peak = held[pattern]
            if np.array_equal(_signed(tensor, swapped) * (peak / their_peak), array.ravel()):
                return {**layout, "tensor": tensor.name, "swapped": swapped, "factor": peak / their_peak}
        return {**layout, "data": base64.b64encode(zlib.compress(array.tobytes())).decode()}

    content = {"version": _VERSION, **serialize.to_json(graph, store)}
    content["tail"] = tail and {key: getattr(tail, key) for key in _TAIL_FIELDS}
    text = json.dumps(content, separators=(",", ":"))
    file.metadata_props.add(key="bittrue.graph", value=text)
    file.metadata_props.add(key="bittrue.checksum", value=checksum(file, _labels(file)))


def _labels(file: onnx.ModelProto) -> str:
    return json.dumps(sorted((key, x) for key, x in onnx_metadata.properties(file).items() if key != "checksum"))


def is_edited(file: onnx.ModelProto) -> bool:
    labels = onnx_metadata.properties(file)
    return bool(labels.keys() & {"graph", "checksum"}) and labels.get("checksum") != checksum(file, _labels(file))


def tail_reads(file: onnx.ModelProto) -> list[str]:
    return json.loads(onnx_metadata.properties(file)["graph"])["tail"]["reads"]


def extract(file: onnx.ModelProto, target: Target) -> tuple[Graph, dict[str, Any] | None]:
    """The graph and the tail's fields, of a file that has them and is not edited."""
    content, tensors = json.loads(onnx_metadata.properties(file)["graph"]), {x.name: x for x in file.graph.initializer}
    if content["version"] != _VERSION:
        raise InputError(f"its graph has format {content['version']}, from a later bittrue. Upgrade bittrue.")

    def fetch(entry: dict[str, Any]) -> Array:
        if "tensor" in entry:
            values = _signed(tensors[entry["tensor"]], entry["swapped"]) * entry["factor"]
        else:
            data = zlib.decompressobj().decompress(base64.b64decode(entry["data"]), MAX_TENSOR_VALUES)
            values = np.frombuffer(data, entry["dtype"])
        return np.array(values, entry["dtype"]).reshape(entry["shape"])

    return serialize.from_json(content, target, fetch), content["tail"]
