"""Finds a quantized file's layers among the tensors of the graph that ONNX Runtime has made of it."""

import itertools
from collections.abc import Iterator

import numpy as np
import onnx

from bittrue.files.values import LOWEST, Array
from bittrue.importer.onnx.quantized.call import BYTES
from bittrue.importer.onnx.quantized.layers import FileLayer
from bittrue.importer.onnx.quantized.reading import QuantizedFile
from bittrue.simulator.engines.onnxruntime.optimized import OptimizedGraph

# What the optimizer may absorb into the node before it, or cancel against a later one.
_ABSORBED = frozenset(
    {"QuantizeLinear", "Relu", "Clip", "Cast", "Identity", "Dropout"}
    | {"Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze"}
)
_MOST_PERMUTED_AXES = 6


def _renamed_result(layer: FileLayer, file: onnx.ModelProto, optimized: OptimizedGraph) -> str | None:
    """The bytes from the last node that is left of the layer, if nothing that changes values came after that."""
    remaining = [
        (origin, node)
        for origin, node in optimized.nodes_by_origin
        if origin in layer.nodes and node.op_type != "DequantizeLinear"
    ]
    if not remaining or layer.dtype not in BYTES:
        return None
    origin, node = remaining[-1]
    later_kinds = {file.graph.node[index].op_type for index in layer.nodes if index > origin}
    if node.op_type == "QGemm":
        later_kinds.discard("Add")  # its bias
    is_result = len(node.output) == 1 and optimized.dtype(node.output[0]) in BYTES and later_kinds <= _ABSORBED
    return node.output[0] if is_result else None


def find_layers(read: QuantizedFile, optimized: OptimizedGraph) -> dict[str, str]:
    """By layer, the tensor that holds its result. A layer that the runtime merges into a later one has none."""
    computed = set(optimized.computed)
    tensors = {}
    for name, layer in read.layers.items():
        if layer.nodes:
            tensor = layer.tensor if layer.tensor in computed else _renamed_result(layer, read.file, optimized)
            if tensor is not None:
                tensors[name] = tensor
    return tensors


def _arrangements(values: Array, shape: tuple[int, ...]) -> Iterator[Array]:
    """Each order of the axes behind the first that gives this shape, the given order first."""
    if values.shape[:1] == shape[:1]:
        values = values.reshape(shape[0], *(size for size in values.shape[1:] if size > 1))
    long_sizes = (shape[0], *(size for size in shape[1:] if size > 1))
    if values.ndim > _MOST_PERMUTED_AXES or values.shape[:1] != shape[:1] or sorted(values.shape) != sorted(long_sizes):
        yield values.reshape(shape)
        return
    for order in itertools.permutations(range(1, values.ndim)):
        arranged = values.transpose(0, *order)
        if arranged.shape == long_sizes:
            yield arranged.reshape(shape)


def _as_int8(values: Array) -> Array:
    return (values.astype(np.int16) + LOWEST).astype(np.int8) if values.dtype == np.uint8 else values


def _nearest_arrangement(values: Array, exact: Array) -> int:
    """The runtime moves the channels to the end for some kernels, and does not say for which tensors.

    Where several orders of the axes have the right shape, this is the number of the one with the fewest differences.
    """
    counts = []
    for arranged in _arrangements(values, exact.shape):
        counts.append(np.count_nonzero(arranged != exact))
        if not counts[-1]:
            break
    return int(np.argmin(counts))


def as_layer(tensor: Array, exact: Array) -> Array:
    """The runtime's tensor in the type and layout of the layer, whose `exact` values these are."""
    values = _as_int8(tensor)
    return list(_arrangements(values, exact.shape))[_nearest_arrangement(values, exact)]


def as_tensor(exact: Array, tensor: Array) -> Array:
    """The reverse: a layer's values in the type and layout of the runtime's tensor."""
    numbered = np.arange(tensor.size).reshape(tensor.shape)
    positions = list(_arrangements(numbered, exact.shape))[_nearest_arrangement(_as_int8(tensor), exact)]
    stored = np.empty(tensor.size, tensor.dtype)
    stored[positions.ravel()] = exact.ravel().astype(np.int16) - LOWEST if tensor.dtype == np.uint8 else exact.ravel()
    return stored.reshape(tensor.shape)
