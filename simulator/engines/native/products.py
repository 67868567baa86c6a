"""Convolutions and linear layers as steps of the one tiled kernel.

Every such layer is first restated as a plain convolution. Its weights are then packed in blocks of output channels
(`packing.py`), and its bias and rescale become the constants of `scaling.py`.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import fields, replace
from typing import Any

import numpy as np

from bittrue.files.values import Array
from bittrue.graph import ops
from bittrue.graph.graph import Node
from bittrue.graph.passes.rewrites import as_phases
from bittrue.simulator.engines.native import moving, packing, pair_sums, scaling
from bittrue.simulator.engines.native.paths import Path, kernels
from bittrue.simulator.engines.native.program import NoKernelError
from bittrue.simulator.engines.native.scaling import Scaling, Sums
from bittrue.simulator.engines.native.tensors import VECTOR, TensorProgram, clamp_fields
from bittrue.simulator.engines.native.views import View, allocated, rounded_up

_SCALING_TAPS = 8  # so many taps take as long as scaling a sum and storing it
# These three are times with AVX2, as shares of that of a plain tap of four bytes.
_WIDENED_TAP = 0.65  # of two 16-bit inputs
_TAP_IN_A_RUN = 0.65
_END_OF_A_RUN = 1.0
_BYTES_WIDENED_IN_A_TAP = 12
_PIXELS_WORTH_WIDENING = 4
_NO_SHIFT = ops.Rescale.from_shift(7)


def as_convolution(op: ops.Weighted, rank: int) -> ops.Conv:
    """A linear layer becomes a pointwise convolution over the other axes of its input."""
    if isinstance(op, ops.ConvTranspose):
        return as_phases(op, phases_first=False)
    if isinstance(op, ops.Conv):
        return op
    ones = (1,) * (rank - 1)
    shared = {field.name: getattr(op, field.name) for field in fields(ops.Weighted)}
    shared["weight"] = op.weight.reshape(op.weight.shape + ones)
    return ops.Conv(**shared, stride=ones, padding=(), dilation=ones)


def sums_of(op: ops.Conv, inputs: ops.Range, multiplied_zero: int) -> Sums:
    """`inputs` includes the zero point. For an input at its zero point, the kernel multiplies `multiplied_zero`."""
    low, high = (end - op.input_zero for end in inputs)
    positive, negative = op.signed_weight_sums()
    return Sums(
        start=op.offsets - (positive + negative) * multiplied_zero,
        low=op.offsets + positive * low + negative * high,
        high=op.offsets + positive * high + negative * low,
    )


def _scaling(op: ops.Conv, sums: Sums, result: ops.Value, y: View) -> Scaling:
    rescale = op.rescale
    if y.item_size > 1:
        return replace(scaling.unscaled(sums), stages=kernels.WIDE)
    if rescale is None or rescale.is_shift:  # a wide layer whose sums fit a byte is stored as one
        return scaling.by_shift(sums, rescale or _NO_SHIFT, y.offset)
    if rescale.input_zero or rescale.left_shift or rescale.absolute:
        raise NoKernelError
    zero = rescale.output_zero
    return scaling.by_multiplier(sums, rescale.multiplier, zero + y.offset, clamps_negatives=result.low >= zero)


def is_depthwise(op: ops.Conv) -> bool:
    return op.groups == len(op.weight) > 1 and op.weight.shape[1] == 1


def _pixels_that_fill(size: int, channels: int, width: int) -> int:
    """How many pixels have `size` channels between them, or 1 if a row of this width cannot be divided like that."""
    count, rest = divmod(size, channels)
    return 1 if rest or width % count else count


def _pixels_per_vector(op: ops.Conv, x: View, width: int, path: Path) -> int:
    """With few output channels, several neighbouring pixels can fill a vector between them, if that is faster."""
    outputs, inputs, *kernel = op.weight.shape
    if not kernel:
        return 1
    count = _pixels_that_fill(path.lanes, outputs, width)
    if is_depthwise(op):
        if path.widens:
            count = max(count, _pixels_that_fill(path.vector_bytes, outputs, width))
        pixels_are_adjacent = x.strides[-1] * op.stride[-1] == outputs
        return count if pixels_are_adjacent else 1
    if op.groups > 1 or op.dilation[-1] > 1:
        return 1

    def cost(pixels: int) -> int:
        columns = kernel[-1] + (pixels - 1) * op.stride[-1]
        taps = math.prod(kernel[:-1]) * rounded_up(inputs * columns, 4) // 4
        return taps + _SCALING_TAPS

    return count if cost(count) < count * cost(1) else 1


def _over_pixels(op: ops.Conv, count: int) -> ops.Conv:
    """The convolution whose output channels are those of `count` pixels in a row. Only its weights and strides hold."""
    stride = (*op.stride[:-1], op.stride[-1] * count)
    if is_depthwise(op):
        return replace(op, weight=np.concatenate([op.weight] * count), groups=op.groups * count, stride=stride)
    *outer_shape, columns = op.weight.shape
    weight = np.zeros((count, *outer_shape, columns + (count - 1) * op.stride[-1]), op.weight.dtype)
    for pixel in range(count):
        start = pixel * op.stride[-1]
        weight[pixel, ..., start : start + columns] = op.weight
    return replace(op, weight=weight.reshape(-1, *weight.shape[2:]), stride=stride)


def _block_table(program: TensorProgram, blocks: packing.Blocks, runs: pair_sums.Runs, scale: Scaling) -> Array:
    """A row for each block, with the fields of the struct Block in kernels/convolution.h."""

    def positions(rows: Array, dtype: Any, first_rows: Array) -> Array:
        """Store the rows among the constants, and return where each block's own begin."""
        row_bytes = math.prod(rows.shape[1:]) * np.dtype(dtype).itemsize
        return program.constant(rows, dtype) + first_rows * row_bytes

    lanes = program.path.lanes
    count = len(blocks.channels)
    vectors = blocks.channels.shape[1] // lanes
    real_channels = np.minimum(blocks.channels, scale.table.shape[1] - 1)  # spare lanes repeat the last channel
    scale_fields = scale.of_channels(real_channels).without_excess(runs.excess).table
    scales = scale_fields.reshape(-1, count, vectors, lanes).transpose(1, 2, 0, 3)
    first_tap = np.append(0, blocks.ends[:-1])
    first_run = np.append(0, runs.ends[:-1])
    columns = [
        blocks.channels[:, 0],
        np.full(count, vectors),
        blocks.ends - first_tap,
        runs.ends - first_run,
        positions(blocks.taps, np.uint32, first_tap),
        positions(blocks.weights, np.int8, first_tap),
        positions(scales, np.uint32, np.arange(count)),
        positions(runs.lengths, np.uint32, first_run),
        positions(runs.starts, np.int16, first_run),
    ]
    return np.array(columns).T


def _packed(
    op: ops.Conv, kernel: str, x: View, stored: ops.Range, path: Path
) -> Iterator[tuple[packing.Blocks, pair_sums.Runs]]:
    """The weights as this kernel reads them. `stored` is the range of the input's bytes."""
    window = x.window_taps(op.kernel, op.dilation)
    weight = op.weight.reshape(*op.weight.shape[:2], -1).transpose(0, 2, 1)
    if kernel == "convolve_widened":
        all_blocks = packing.widened(weight, op.groups, window, path)
    elif kernel == "depthwise_in_pairs":
        all_blocks = packing.depthwise_in_pairs(weight[..., 0], window, path)
    elif kernel == "depthwise":
        weight, window = packing.in_bytes(weight, window)
        all_blocks = packing.depthwise(weight[..., 0], window, path)
    else:
        weight, window = packing.in_bytes(weight, window)
        all_blocks = packing.dense(weight, op.groups, window, path)
    multiplies_bytes = kernel in ("convolve", "depthwise")
    for blocks in all_blocks:
        if path.adds_pairs and multiplies_bytes:
            yield pair_sums.made_safe(blocks, stored[0] - path.centre, stored[1] - path.centre, path)
        else:
            yield blocks, pair_sums.no_runs(blocks)


def _kernel_for(op: ops.Conv, y: View, path: Path) -> str:
    if not is_depthwise(op) or y.item_size > 1:
        return "convolve"
    fills_a_vector = len(op.weight) >= path.vector_bytes
    return "depthwise_in_pairs" if path.widens and fills_a_vector else "depthwise"


def _time_on_bytes(blocks: packing.Blocks, runs: pair_sums.Runs) -> float:
    """The mean time that these blocks take for one vector of sums, in taps."""
    tap_counts = np.diff(blocks.ends, prepend=0)
    run_counts = np.diff(runs.ends, prepend=0)
    time_in_runs = _TAP_IN_A_RUN * tap_counts + _END_OF_A_RUN * run_counts
    return float(np.where(run_counts, time_in_runs, tap_counts).mean())


def _widening_pays(op: ops.Conv, x: View, y: View, blocks: packing.Blocks, runs: pair_sums.Runs, path: Path) -> bool:
    """Whether inputs of 16 bits are quicker than bytes, to judge by a layer's first blocks as they are for bytes.

    A tap then has two products and not four, but takes about two thirds as long, and is never split.
    """
    pixels = math.prod(y.shape[1:])
    is_bound_by_loads = pixels < _PIXELS_WORTH_WIDENING  # and widened weights take twice the memory
    if not path.widens or op.groups > 1 or is_bound_by_loads:
        return False
    saving = _time_on_bytes(blocks, runs) - _WIDENED_TAP * op.weight[0].size / 2
    vectors = pixels * rounded_up(len(op.weight), path.lanes) // path.lanes
    return saving * vectors > x.buffer.size / _BYTES_WIDENED_IN_A_TAP


def _add_step(
    program: TensorProgram, result: ops.Value, op: ops.Conv, scale: Scaling, x: View, y: View, stored: ops.Range
) -> None:
    """`x` and `y` have their channels first, and `stored` is the range of the input's bytes."""
    path = program.path
    kernel = _kernel_for(op, y, path)
    later_blocks = _packed(op, kernel, x, stored, path)
    first_blocks = next(later_blocks)
    all_blocks: Iterable[tuple[packing.Blocks, pair_sums.Runs]] = itertools.chain([first_blocks], later_blocks)
    if _widening_pays(op, x, y, *first_blocks, path):
        kernel = "convolve_widened"
        x = moving.widened(program, x)
        all_blocks = _packed(op, kernel, x, stored, path)
    tables = [_block_table(program, blocks, runs, scale) for blocks, runs in all_blocks]
    table = np.vstack(tables)
    vectors, taps = table[:, 1], table[:, 2]
    program.add(
        kernel,
        vectors @ (taps + _SCALING_TAPS) / 2,
        source=x.window_starts(y.shape[1:], op.stride),
        target=y.sliced(0, 0, 1),
        table=program.constant(table, np.int64),
        count=len(table),
        stages=scale.stages,
        zero=scale.zero,
        **clamp_fields(result, y),
    )


def lower(program: TensorProgram, node: Node, layer: ops.Weighted) -> View:
    operand, result = program.values[node.inputs[0]], node.value
    if layer.rescale is not None and not result.is_byte:
        raise NoKernelError
    x = program.bytes_of(node.inputs[0])
    rank = len(x.shape)
    op = as_convolution(layer, rank)
    channel_axis = rank - 1 if isinstance(layer, ops.Linear) else 0
    channels_first = (channel_axis, *(axis for axis in range(rank) if axis != channel_axis))
    x = moving.arranged(program, x, channel_axis, moving.padding_of(layer)).transposed(channels_first)

    pixels = 1
    if isinstance(layer, ops.Conv) and result.is_byte:
        pixels = _pixels_per_vector(op, x, result.shape[-1], program.path)
    if result.is_byte:
        whole_result = program.result(node, channel_axis, program.path.lanes if pixels == 1 else 1)
    else:
        whole_result = allocated(result.shape, channel_axis, 0, VECTOR, item_size=4)
    y = whole_result.transposed(channels_first)

    inputs = min(operand.low, op.input_zero), max(operand.high, op.input_zero)  # the padding holds the zero point
    stored = inputs[0] + x.offset, inputs[1] + x.offset
    scale = _scaling(op, sums_of(op, inputs, op.input_zero + x.offset - program.path.centre), result, y)

    if isinstance(layer, ops.ConvTranspose):  # each phase writes every second row and column
        for phase, (row, column) in enumerate(np.ndindex(2, 2)):
            part = y.sliced(1, row, y.shape[1] // 2, 2).sliced(2, column, y.shape[2] // 2, 2)
            channels = slice(phase, None, 4)
            phase_op = replace(op, weight=op.weight[channels])
            _add_step(program, result, phase_op, scale.of_channels(channels), x, part, stored)
        return whole_result
    if pixels > 1:
        scale = scale.of_channels(np.tile(np.arange(len(op.weight)), pixels))
        op = _over_pixels(op, pixels)
        y = y.sliced(rank - 1, 0, y.shape[-1] // pixels, pixels)
    _add_step(program, result, op, scale, x, y, stored)
    return whole_result
