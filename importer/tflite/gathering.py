"""The operators that pick values by index.

A constant index that is out of range is refused. At a computed one tflite-micro stops, or reads past its tensor, and
bittrue takes the nearest index that is in range.
"""

import math

import numpy as np

from bittrue.files import InputError
from bittrue.files.tflite.model import Tensor
from bittrue.files.values import HIGHEST, LOWEST, Array, Shape
from bittrue.graph import ops
from bittrue.graph.ops.value import INT32_RANGE
from bittrue.importer.tflite.layer_builder import LayerBuilder, constant_integers

_SUM = ops.Elementwise("add", broadcasts=True)
_PRODUCT = ops.Elementwise("mul", broadcasts=True)


def _require_int32(indices: Tensor) -> None:
    if indices.dtype != "int32":
        raise InputError(f"its indices are {indices.dtype}, and tflite-micro takes only int32.")


def _constant_indices(layer: LayerBuilder, indices: Tensor, sizes: int | Shape) -> Array:
    layer.reserve_indices(math.prod(indices.shape))
    values = indices.values.astype(np.int64)
    if ((values < 0) | (values >= sizes)).any():
        raise InputError(f"it has an index that is negative, or not below {sizes}.")
    return values


def _take_constant(layer: LayerBuilder, x: Tensor, shape: Shape, indices: Tensor) -> str:
    """With the batches joined to the indexed axis, one list of indices serves them all."""
    batches, outer, size, inner = shape
    positions = _constant_indices(layer, indices, size).reshape(batches, -1) + size * np.arange(batches)[:, None]
    swap = ops.Transpose((1, 0, 2, 3))
    joined = layer.reshape(layer.add(swap, layer.read(x, shape)), (outer, batches * size, inner))
    picked = layer.take(joined, 1, positions.ravel())
    return layer.add(swap, layer.reshape(picked, (outer, batches, positions.shape[1], inner)))


def _look_up(layer: LayerBuilder, table: Tensor, shape: Shape, index: str) -> str:
    """From a constant, such as embeddings: each result's position in it is worked out."""
    batches, outer, size, inner = shape
    if batches == outer == inner == 1:  # a function of the index alone
        return layer.add(ops.Table(table.values.ravel(), 0), index)
    run_starts = np.arange(batches * outer).reshape(batches, outer, 1, 1) * size * inner
    offset = layer.add(_PRODUCT, index, layer.constant(np.full((1, 1, 1, 1), inner, np.int32)))
    position = layer.add(_SUM, offset, layer.constant((run_starts + np.arange(inner)).astype(np.int32)))
    return layer.add(ops.Table(table.values.ravel(), 0), position)


def _select(layer: LayerBuilder, x: Tensor, shape: Shape, index: str) -> str:
    """From a computed tensor: the sum of its products with a one-hot vector."""
    batches, outer, size, inner = shape
    index = layer.reshape(index, (*layer.value(index).shape, 1))
    negated_positions = layer.constant(-np.arange(size, dtype=np.int32).reshape(1, 1, 1, size, 1))
    is_zero = ops.Table((np.arange(1 - size, size) == 0).astype(np.int8), 1 - size)
    one_hot = layer.add(is_zero, layer.add(_SUM, index, negated_positions))
    products = layer.add(_PRODUCT, one_hot, layer.read(x, (batches, outer, 1, size, inner)))
    return layer.add(ops.Clamp(LOWEST, HIGHEST), layer.add(ops.Reduce((3,)), products))


def _gather(layer: LayerBuilder, x: Tensor, indices: Tensor, axis: int, batch_axes: int) -> str:
    _require_int32(indices)
    batches = math.prod(x.shape[:batch_axes])
    size = x.shape[axis]
    shape = (batches, math.prod(x.shape[batch_axes:axis]), size, math.prod(x.shape[axis + 1 :]))
    if indices.data is not None:
        y = _take_constant(layer, x, shape, indices)
    else:
        index = layer.read(indices, (batches, 1, math.prod(indices.shape[batch_axes:]), 1))
        index = layer.add(ops.Clamp(0, size - 1), index)
        y = _select(layer, x, shape, index) if x.data is None else _look_up(layer, x, shape, index)
    return layer.reshape(y, (*x.shape[:axis], *indices.shape[batch_axes:], *x.shape[axis + 1 :]) or (1,))


def limit_indices(is_lower_limit: bool, layer: LayerBuilder) -> str:
    """A MAXIMUM or a MINIMUM of int32, with which a file keeps its indices in range."""
    indices, limit = layer.operands(2)
    (value,) = constant_integers(limit, 1)
    lowest, highest = INT32_RANGE
    clamp = ops.Clamp(value, highest, "int32") if is_lower_limit else ops.Clamp(lowest, value, "int32")
    return layer.add(clamp, layer.read(indices))


def gather(layer: LayerBuilder) -> str:
    x, indices = layer.operands(2)
    axis = range(len(x.shape))[layer.options.get("axis", 0)]
    batch_axes = layer.options.get("batchDims", 0)
    if batch_axes < 0:
        batch_axes += len(indices.shape)
    if not 0 <= batch_axes <= axis or x.shape[:batch_axes] != indices.shape[:batch_axes]:
        raise InputError(f"its {batch_axes} batch axes do not suit the shapes {x.shape} and {indices.shape}.")
    return _gather(layer, x, indices, axis, batch_axes)


def embedding_lookup(layer: LayerBuilder) -> str:
    indices, table = layer.operands(2)
    if len(indices.shape) != 1 or len(table.shape) < 2:
        raise InputError(f"it needs a list of indices and a matrix, and has shapes {indices.shape} and {table.shape}.")
    return _gather(layer, table, indices, axis=0, batch_axes=0)


def gather_nd(layer: LayerBuilder) -> str:
    x, indices = layer.operands(2)
    _require_int32(indices)
    if not indices.shape or not 0 < indices.shape[-1] <= len(x.shape):
        raise InputError(f"its indices have shape {indices.shape}, which does not suit an input of shape {x.shape}.")
    depth = indices.shape[-1]
    if depth == 1 and indices.data is None:
        rows = _gather(layer, x, indices, axis=0, batch_axes=0)
        return layer.reshape(rows, (*indices.shape[:-1], *x.shape[1:]) or (1,))
    indexed_sizes, other_sizes = x.shape[:depth], x.shape[depth:]
    coordinates = _constant_indices(layer, indices, indexed_sizes).reshape(-1, depth)
    rows = layer.read(x, (math.prod(indexed_sizes), math.prod(other_sizes)))
    row_indices = np.asarray(np.ravel_multi_index(tuple(coordinates.T), indexed_sizes))
    picked = layer.take(rows, 0, row_indices)
    return layer.reshape(picked, (*indices.shape[:-1], *other_sizes) or (1,))
