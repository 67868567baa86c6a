"""The operators that only move values. They copy the stored integers, whatever scale the result declares."""

import numpy as np

from bittrue.files import InputError
from bittrue.files.tflite.model import Tensor
from bittrue.graph import ops
from bittrue.importer.tflite import images
from bittrue.importer.tflite.layer_builder import LayerBuilder, constant_integers, value_of
from bittrue.targets.tflite_micro.arithmetic import round_half_away


def _positive_axis(axis: int, rank: int) -> int:
    """An axis that the tensor lacks raises an IndexError, and so reports the file as damaged."""
    return range(rank)[axis]


def reshape(layer: LayerBuilder) -> str:
    """The file declares the result's shape, so the operand that gives it need not be read."""
    (x,) = layer.operands(1)
    return layer.read(x, layer.result.shape or (1,))


def transpose(layer: LayerBuilder) -> str:
    x, order_operand = layer.operands(2)
    order = constant_integers(order_operand, len(x.shape))
    if sorted(order) != list(range(len(x.shape))):
        raise InputError(f"its order of axes is {order}.")
    return layer.add(ops.Transpose(tuple(order)), layer.read(x))


def pad(layer: LayerBuilder) -> str:
    x, widths_operand = layer.operands(2)
    widths = constant_integers(widths_operand, 2 * len(x.shape))
    if min(widths) < 0:
        raise InputError(f"its padding is {widths}.")
    filler = layer.optional_operand(2)
    zero = 0 if x.dtype == "int16" else value_of(layer.result).zero_point  # that kernel ignores the zero point
    value = zero if filler is None else int(filler.values.item())
    return layer.add(ops.Pad(tuple(zip(widths[::2], widths[1::2])), value), layer.read(x))


def _parts_and_axis(layer: LayerBuilder) -> tuple[list[Tensor], int]:
    parts = layer.operands(max(len(layer.operator.inputs), 1))
    axis = _positive_axis(layer.options.get("axis", 0), len(layer.result.shape))
    quantizations = {(value.scale, value.zero_point) for value in map(value_of, (*parts, layer.result))}
    if len(quantizations) > 1 or layer.options.get("fusedActivationFunction"):
        raise InputError("it rescales its parts or has an activation, and tflite-micro does neither.")
    return parts, axis


def concatenation(layer: LayerBuilder) -> str:
    parts, axis = _parts_and_axis(layer)
    other_sizes = ops.resized(layer.result.shape, axis, 1)
    if any(ops.resized(part.shape, axis, 1) != other_sizes for part in parts):
        raise InputError(f"its parts have shapes {[part.shape for part in parts]}.")
    return layer.add(ops.Concat(axis), *(layer.read(part) for part in parts))


def pack(layer: LayerBuilder) -> str:
    """Each part gets a new axis of size 1, along which they are joined."""
    parts, axis = _parts_and_axis(layer)
    shape = layer.result.shape
    if any(part.shape != shape[:axis] + shape[axis + 1 :] for part in parts):
        raise InputError(f"its parts have shapes {[part.shape for part in parts]}.")
    return layer.add(ops.Concat(axis), *(layer.read(part, ops.resized(shape, axis, 1)) for part in parts))


def _part_of_split(layer: LayerBuilder, x: Tensor, axis_operand: Tensor) -> str:
    """The results' shapes tell where this one starts."""
    axis = _positive_axis(constant_integers(axis_operand, 1)[0], len(x.shape))
    start = sum(earlier.shape[axis] for earlier in layer.operator.outputs[: layer.result_index])
    return layer.take(layer.read(x), axis, range(start, start + layer.result.shape[axis]))


def split(layer: LayerBuilder) -> str:
    axis_operand, x = layer.operands(2)
    return _part_of_split(layer, x, axis_operand)


def split_v(layer: LayerBuilder) -> str:
    x, _, axis_operand = layer.operands(3)
    return _part_of_split(layer, x, axis_operand)


def plain_slice(layer: LayerBuilder) -> str:
    x, *bounds = layer.operands(3)
    starts, counts = (constant_integers(tensor, len(x.shape)) for tensor in bounds)
    y = layer.read(x)
    for axis, (size, start, count) in enumerate(zip(x.shape, starts, counts)):
        y = layer.take(y, axis, range(start, size if count == -1 else start + count))
    return y


def strided_slice(layer: LayerBuilder) -> str:
    x, *bounds = layer.operands(4)
    if any(layer.options.get(key) for key in ("ellipsisMask", "newAxisMask", "offset")):
        raise InputError("it has an ellipsis, a new axis or an offset, and tflite-micro takes none of them.")

    def is_set(mask: str, axis: int) -> bool:
        return bool(layer.options.get(mask, 0) >> axis & 1)

    starts, ends, steps = (constant_integers(tensor, len(x.shape)) for tensor in bounds)
    y = layer.read(x)
    for axis, size in enumerate(x.shape):
        is_index = is_set("shrinkAxisMask", axis)
        if is_index and steps[axis] < 0:
            raise InputError(f"it takes one index of axis {axis} with a negative stride, which selects nothing.")
        start = None if is_set("beginMask", axis) else starts[axis]
        end = None if is_set("endMask", axis) or is_index else ends[axis]
        picked = range(size)[start : end : steps[axis]]
        y = layer.take(y, axis, picked[:1] if is_index else picked)
    return y


def resize_nearest_neighbor(layer: LayerBuilder) -> str:
    """The kernel works out each source position in float32."""
    (x,) = layer.operands(1)
    aligns_corners = layer.options.get("alignCorners", False)
    offset = np.float32(0.5 if layer.options.get("halfPixelCenters") else 0)
    y = layer.read(x)
    for axis, old_size, new_size in zip((1, 2), x.shape[1:3], images.resized_sizes(layer)):
        layer.reserve_indices(new_size)
        if aligns_corners and new_size > 1:
            step = np.float32(old_size - 1) / np.float32(new_size - 1)
        else:
            step = np.float32(old_size) / np.float32(new_size)
        positions = (np.arange(new_size, dtype=np.float32) + offset) * step
        sources = round_half_away(positions) if aligns_corners else positions.astype(np.int64)
        y = layer.take(y, axis, np.minimum(sources, old_size - 1))
    return y
