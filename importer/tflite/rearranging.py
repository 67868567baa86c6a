"""The operators that move values between axes, mirror them or repeat them. They copy the stored integers."""

import math

import numpy as np

from bittrue.files import InputError
from bittrue.files.tflite.model import Operator, Tensor
from bittrue.files.values import Shape
from bittrue.graph import ops
from bittrue.importer.tflite.layer_builder import LayerBuilder, constant_integers

_REFLECT = 0  # the number of the mode of MIRROR_PAD that does not repeat the edge


def _as_result(layer: LayerBuilder, x: str, shape: Shape) -> str:
    """The kernels take their sizes from the result that the file declares, so its axes of size 1 count too."""
    layer.require_result_shape(shape)
    return layer.reshape(x, shape)


def unpack(layer: LayerBuilder) -> str:
    (x,) = layer.operands(1)
    axis = range(len(x.shape))[layer.options.get("axis", 0)]
    if not x.shape[axis] == len(layer.operator.outputs) == layer.options.get("num"):
        raise InputError(f"it does not have one result for each of the {x.shape[axis]} positions of its axis.")
    return layer.take(layer.read(x), axis, range(layer.result_index, layer.result_index + 1))


def _blocks(layer: LayerBuilder) -> tuple[Tensor, Shape, Shape, ops.Widths]:
    """The operand, its shape as images, the block's sizes, and the paddings or crops. A sequence has one column."""
    x, block_operand, widths_operand = layer.operands(3)
    if len(x.shape) not in (3, 4):
        raise InputError(f"its input has shape {x.shape}, and tflite-micro takes three or four axes.")
    spatial_axes = len(x.shape) - 2
    block = (*constant_integers(block_operand, spatial_axes, "int32"), 1)[:2]
    top, bottom, left, right = (*constant_integers(widths_operand, 2 * spatial_axes, "int32"), 0, 0)[:4]
    if min(block) < 1 or min(top, bottom, left, right) < 0:
        raise InputError(f"its block is {block}, and its margins are {(top, bottom, left, right)}.")
    shape = x.shape if spatial_axes == 2 else (*x.shape[:2], 1, x.shape[2])
    return x, shape, block, ((top, bottom), (left, right))


def _with_rank_of(x: Tensor, shape: Shape) -> Shape:
    return shape if len(x.shape) == 4 else (*shape[:2], shape[3])


def pads_with_unset_value(operator: Operator) -> bool:
    """Whether it is a SPACE_TO_BATCH_ND that pads. The kernel takes the value from memory that it never set."""
    if operator.kind != "SPACE_TO_BATCH_ND":
        return False
    widths = operator.inputs[2]
    return widths is not None and bool(widths.values.any())


def space_to_batch(layer: LayerBuilder) -> str:
    """It pads with a stored 0, as in an arena that starts as zeros, and not with the zero point."""
    x, shape, (block_rows, block_columns), widths = _blocks(layer)
    y = layer.read(x, shape)
    if pads_with_unset_value(layer.operator):
        y = layer.add(ops.Pad(((0, 0), *widths, (0, 0))), y)
    count, rows, columns, channels = layer.value(y).shape
    if rows % block_rows or columns % block_columns:
        raise InputError(f"its block of {(block_rows, block_columns)} does not divide the size {(rows, columns)}.")
    rows //= block_rows
    columns //= block_columns
    y = layer.reshape(y, (count * rows, block_rows, columns, block_columns, channels))
    y = layer.add(ops.Transpose((1, 3, 0, 2, 4)), y)
    return _as_result(layer, y, _with_rank_of(x, (block_rows * block_columns * count, rows, columns, channels)))


def batch_to_space(layer: LayerBuilder) -> str:
    x, (count, rows, columns, channels), (block_rows, block_columns), crops = _blocks(layer)
    count //= block_rows * block_columns
    y = layer.read(x, (block_rows, block_columns, count * rows, columns, channels))
    y = layer.add(ops.Transpose((2, 0, 3, 1, 4)), y)
    y = layer.reshape(y, (count, rows * block_rows, columns * block_columns, channels))
    for axis, (before, after) in enumerate(crops, start=1):
        y = layer.take(y, axis, range(before, layer.value(y).shape[axis] - after))
    return _as_result(layer, y, _with_rank_of(x, layer.value(y).shape))


def _images_and_block_size(layer: LayerBuilder) -> tuple[Tensor, int]:
    (x,) = layer.operands(1)
    block = layer.options.get("blockSize", 0)
    if len(x.shape) != 4 or block < 1:
        raise InputError(f"it needs four axes and a positive block size, and has shape {x.shape} and size {block}.")
    return x, block


def space_to_depth(layer: LayerBuilder) -> str:
    x, block = _images_and_block_size(layer)
    count, rows, columns, channels = x.shape
    y = layer.read(x, (count * (rows // block), block, columns // block, block * channels))
    y = layer.add(ops.Transpose((0, 2, 1, 3)), y)
    return _as_result(layer, y, (count, rows // block, columns // block, block * block * channels))


def depth_to_space(layer: LayerBuilder) -> str:
    x, block = _images_and_block_size(layer)
    count, rows, columns, depth = x.shape
    channels = depth // block**2
    y = layer.read(x, (count * rows, columns, block, block * channels))
    y = layer.add(ops.Transpose((0, 2, 1, 3)), y)
    return _as_result(layer, y, (count, rows * block, columns * block, channels))


def mirror_pad(layer: LayerBuilder) -> str:
    x, widths_operand = layer.operands(2)
    widths = constant_integers(widths_operand, 2 * len(x.shape))
    skips_edge = layer.options.get("mode") == _REFLECT
    y = layer.read(x)
    for axis, (size, before, after) in enumerate(zip(x.shape, widths[::2], widths[1::2])):
        if not 0 <= min(before, after) <= max(before, after) <= size - skips_edge:
            raise InputError(f"its padding of {(before, after)} is more than an axis of {size} can mirror.")
        layer.reserve_indices(size)
        y = layer.take(y, axis, np.pad(np.arange(size), (before, after), "reflect" if skips_edge else "symmetric"))
    return _as_result(layer, y, layer.value(y).shape)


def reverse(layer: LayerBuilder) -> str:
    x, axes_operand = layer.operands(2)
    if len(axes_operand.shape) != 1 or not 0 < axes_operand.shape[0] <= len(x.shape):
        raise InputError(f"its list of axes has shape {axes_operand.shape}.")
    listed = constant_integers(axes_operand, axes_operand.shape[0], "int32")
    axes = sorted(range(len(x.shape))[axis] for axis in listed)
    if axes != list(range(axes[0], axes[0] + len(axes))):
        raise InputError(f"its axes are {listed}, and tflite-micro reverses only neighbouring ones.")
    y = layer.read(x)
    for axis in axes:
        y = layer.take(y, axis, range(x.shape[axis])[::-1])
    return y


def _repeated_to_result(layer: LayerBuilder, x: Tensor, shape_operand: Tensor) -> str:
    shape = tuple(constant_integers(shape_operand, len(layer.result.shape)))
    layer.require_result_shape(shape)
    shape = shape or (1,)
    sizes = (1,) * (len(shape) - len(x.shape)) + x.shape
    if len(sizes) > len(shape) or any(size not in (1, wanted) for size, wanted in zip(sizes, shape)):
        raise InputError(f"its input has shape {x.shape}, which does not broadcast to {shape}.")
    y = layer.read(x, sizes)
    for axis, (size, wanted) in enumerate(zip(sizes, shape)):
        if size != wanted:
            y = layer.take(y, axis, np.broadcast_to(0, wanted))
    return y


def broadcast_to(layer: LayerBuilder) -> str:
    x, shape_operand = layer.operands(2)
    return _repeated_to_result(layer, x, shape_operand)


def fill(layer: LayerBuilder) -> str:
    shape_operand, value = layer.operands(2)
    if value.shape:
        raise InputError(f"its value has shape {value.shape}, and must be a scalar.")
    return _repeated_to_result(layer, value, shape_operand)


def dynamic_update_slice(layer: LayerBuilder) -> str:
    """A gather from the operand's values followed by the update's. An update that would stick out is moved inside."""
    x, update, starts_operand = layer.operands(3)
    starts = constant_integers(starts_operand, len(x.shape))
    if len(update.shape) != len(x.shape) or any(part > whole for part, whole in zip(update.shape, x.shape)):
        raise InputError(f"its update has shape {update.shape}, which does not fit in {x.shape}.")
    size = math.prod(x.shape)
    update_size = math.prod(update.shape)
    layer.reserve_indices(size)
    region = []
    for start, part, whole in zip(starts, update.shape, x.shape):
        first = min(max(start, 0), whole - part)
        region.append(slice(first, first + part))
    sources = np.arange(size).reshape(x.shape)
    sources[tuple(region)] = size + np.arange(update_size).reshape(update.shape)
    both = layer.add(ops.Concat(0), layer.read(x, (size,)), layer.read(update, (update_size,)))
    return _as_result(layer, layer.take(both, 0, sources.ravel()), x.shape)
