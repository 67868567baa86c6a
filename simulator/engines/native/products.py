"""Convolutions and linear layers, of both targets, as steps of the one tiled kernel."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from bittrue.files.values import Array
from bittrue.graph import int8_ops, ops
from bittrue.graph.graph import Node
from bittrue.graph.passes.rewrites import as_phases
from bittrue.simulator.engines.native import moving, packing, scaling
from bittrue.simulator.engines.native.paths import kernels
from bittrue.simulator.engines.native.program import Lacking
from bittrue.simulator.engines.native.scaling import Scaling, Sums
from bittrue.simulator.engines.native.tensors import VECTOR, Tensors, clamp, is_byte
from bittrue.simulator.engines.native.views import View, allocated, grid

_SCALING_TAPS = 8  # that take as long as scaling a sum and storing it


def _as_convolution(op: ops.Weighted, rank: int) -> ops.Conv:
    if isinstance(op, ops.ConvTranspose):
        return as_phases(op, phases_first=False)
    if isinstance(op, ops.Conv):
        return op
    ones = (1,) * (rank - 1)
    fields: dict[str, Any] = vars(op) | {"weight": op.weight.reshape(op.weight.shape + ones)}
    return ops.Conv(**fields, stride=ones, padding=(), dilation=ones)


def _scaling(node: Node, op: ops.Conv, low: int, high: int, stored_zero: int, y: View) -> Scaling:
    """The inputs are low..high from their real zero, and the kernel multiplies `stored_zero` in its place."""
    rows = op.weight.reshape(len(op.weight), -1)
    total, positive = rows.sum(1, dtype=np.int64), np.maximum(rows, 0).sum(1, dtype=np.int64)
    swing = positive * (high - low)
    sums = Sums(op.offsets - total * stored_zero, op.offsets + total * high - swing, op.offsets + total * low + swing)
    if isinstance(node.op, int8_ops.ScaledSums):
        zero = node.value.zero_point
        return scaling.multiplied(sums, node.op.multiplier, zero + y.offset, is_rectified=node.value.low >= zero)
    if y.item_size > 1:
        return replace(scaling.unscaled(sums), stages=kernels.WIDE)
    return scaling.shifted(sums, op.requantize or ops.Requantize(7), y.offset)


def _is_depthwise(op: ops.Conv) -> bool:
    return op.groups == len(op.weight) > 1 and op.weight.shape[1] == 1


def _pixels_as_one(op: ops.Conv, x: View, width: int, lanes: int) -> int:
    """With few output channels, neighbouring pixels can fill a vector between them."""
    outputs, inputs, *kernel = op.weight.shape
    count = lanes // outputs
    if not kernel or count < 2 or lanes % outputs or width % count:
        return 1
    if _is_depthwise(op):
        return count if x.strides[-1] * op.stride[-1] == outputs else 1
    if op.groups > 1 or op.dilation[-1] > 1:
        return 1
    alone, together = (
        int(np.prod(kernel[:-1])) * -(-inputs * (kernel[-1] + (n - 1) * op.stride[-1]) // 4) for n in (1, count)
    )
    return count if together + _SCALING_TAPS < count * (alone + _SCALING_TAPS) else 1


def _widened(op: ops.Conv, count: int) -> ops.Conv:
    """The convolution whose channels are those of `count` pixels in a row."""
    stride = (*op.stride[:-1], op.stride[-1] * count)
    if _is_depthwise(op):
        return replace(op, weight=np.concatenate([op.weight] * count), groups=op.groups * count, stride=stride)
    *outer, taps = op.weight.shape
    weight = np.zeros((count, *outer, taps + (count - 1) * op.stride[-1]), np.int8)
    for pixel in range(count):
        weight[pixel, ..., pixel * op.stride[-1] :][..., :taps] = op.weight
    return replace(op, weight=weight.reshape(-1, *weight.shape[2:]), stride=stride)


def _table(build: Tensors, blocks: packing.Blocks, runs: packing.Runs, scale: Scaling) -> Array:
    """A row for each Block of kernels/convolution.h."""

    def places(rows: Array, dtype: Any, firsts: Array) -> Array:
        return build.constant(rows, dtype) + firsts * (math.prod(rows.shape[1:]) * np.dtype(dtype).itemsize)

    count, vectors = len(blocks.channels), blocks.channels.shape[1] // build.path.lanes
    fields = scale.of_channels(np.minimum(blocks.channels, scale.table.shape[1] - 1)).less(runs.excess).table
    scales = fields.reshape(-1, count, vectors, build.path.lanes).transpose(1, 2, 0, 3)
    first_tap, first_run = (np.append(0, ends[:-1]) for ends in (blocks.ends, runs.ends))
    columns = [
        *(blocks.channels[:, 0], np.full(count, vectors), blocks.ends - first_tap, runs.ends - first_run),
        places(blocks.taps, np.uint32, first_tap),
        places(blocks.weights, np.int8, first_tap),
        places(scales, np.uint32, np.arange(count)),
        places(runs.lengths, np.uint32, first_run),
        places(runs.starts, np.int16, first_run),
    ]
    return np.array(columns).T


def _convolve(
    build: Tensors, node: Node, op: ops.Conv, scale: Scaling, x: View, y: View, stored: tuple[int, int]
) -> None:
    path, window = build.path, grid(op.kernel, np.multiply(x.strides[1:], op.dilation))
    weight = op.weight.reshape(*op.weight.shape[:2], -1).transpose(0, 2, 1)
    if is_depthwise := _is_depthwise(op) and y.item_size == 1:
        blocks = packing.depthwise(weight[..., 0], window, path)
    else:
        blocks = packing.dense(weight, op.groups, window, path)
    low, high = (end - path.centre for end in stored)
    packed = (packing.in_pairs(x, low, high, path) if path.adds_pairs else (x, packing.no_runs(x)) for x in blocks)
    table = np.vstack([_table(build, *each, scale) for each in packed])
    build.add(
        "depthwise" if is_depthwise else "convolve",
        table[:, 1] @ (table[:, 2] + _SCALING_TAPS) / 2,
        source=replace(x, shape=y.shape[1:], strides=tuple(a * b for a, b in zip(x.strides[1:], op.stride))),
        target=y.sliced(0, 0, 1),
        table=build.constant(table, np.int64),
        count=len(table),
        stages=scale.stages,
        zero=scale.zero,
        **clamp(node.value, y),
    )


def lower(build: Tensors, node: Node, layer: ops.Weighted | int8_ops.ScaledSums) -> View:
    own = layer.sums if isinstance(layer, int8_ops.ScaledSums) else layer
    x, value, zero = build.bytes_of(node.inputs[0]), build.values[node.inputs[0]], getattr(node.op, "input_zero", 0)
    op, rank = _as_convolution(own, len(x.shape)), len(x.shape)
    axis = rank - 1 if isinstance(own, ops.Linear) else 0
    order = (axis, *(other for other in range(rank) if other != axis))
    x = moving.arranged(build, x, axis, moving.padding_of(node.op)).transposed(order)
    is_plain = isinstance(own, ops.Conv) and is_byte(node.value)
    count = _pixels_as_one(op, x, node.value.shape[-1], build.path.lanes) if is_plain else 1
    if is_byte(node.value):
        result = build.result(node, axis, VECTOR if count == 1 else 1)
    elif op.requantize is None:
        result = allocated(node.value.shape, axis, 0, VECTOR, item_size=4)
    else:
        raise Lacking
    y, low, high = result.transposed(order), min(value.low, zero), max(value.high, zero)
    stored = low + x.offset, high + x.offset
    scale = _scaling(node, op, low - zero, high - zero, zero + x.offset - build.path.centre, y)
    if isinstance(own, ops.ConvTranspose):
        for phase, (row, column) in enumerate(np.ndindex(2, 2)):
            part = y.sliced(1, row, y.shape[1] // 2, 2).sliced(2, column, y.shape[2] // 2, 2)
            channels = slice(phase, None, 4)
            phased = replace(op, weight=op.weight[channels])
            _convolve(build, node, phased, scale.of_channels(channels), x, part, stored)
        return result
    if count > 1:
        scale = scale.of_channels(np.tile(np.arange(len(op.weight)), count))
        op, y = _widened(op, count), y.sliced(rank - 1, 0, y.shape[-1] // count, count)
    _convolve(build, node, op, scale, x, y, stored)
    return result
