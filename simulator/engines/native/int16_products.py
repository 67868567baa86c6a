"""Convolutions and linear layers as steps of kernels/convolution_int16.h.

That kernel takes the layers that have an input or a result of more than a byte.
"""

from collections.abc import Iterator

import numpy as np

from bittrue.files.values import Array
from bittrue.graph import ops
from bittrue.graph.graph import Node
from bittrue.graph.ops.value import INT16_RANGE, INT32_RANGE, is_within
from bittrue.simulator.engines.native import integers, moving, packing, products
from bittrue.simulator.engines.native.program import NoKernelError
from bittrue.simulator.engines.native.scaling import Sums
from bittrue.simulator.engines.native.tensors import TensorProgram, clamp_fields
from bittrue.simulator.engines.native.views import View

_LARGEST_EXACT_SUM = 2**36  # its product with a fraction of 15 bits fits a double, with a bit to spare for the nudge
_SCALING_TAPS = 12  # so many taps take as long as scaling a sum and storing it


def _real_scales(rescale: ops.Rescale, sums: Sums) -> Array:
    """For a sum of 64 bits: a row of factors and one of addends, as the struct RealScale has them.

    A product is a multiple of `2**(shift - 15)`. With half of that added it is never a tie, and the nearest integer is
    the one that rounding half up gives.
    """
    multiplier = rescale.multiplier
    bounds = int(sums.low.min()), int(sums.high.max())
    low, high = rescale.unclamped_bounds(bounds)
    can_wrap = low <= INT32_RANGE[0] + 2**16 or high >= INT32_RANGE[1] - 2**16
    if can_wrap or max(-bounds[0], bounds[1], np.abs(sums.start).max()) >= _LARGEST_EXACT_SUM:
        raise NoKernelError
    shifts = np.array(multiplier.shifts)
    factors = np.ldexp(np.array(multiplier.fractions, np.float64), shifts - 31)
    return np.array(np.broadcast_arrays(factors, sums.start * factors + np.ldexp(0.5, shifts - 15)))


def _scales(op: ops.Conv, sums: Sums, y: View) -> tuple[Array, dict[str, int]]:
    """A row for each field of the kernel's struct and a column for each channel, and the step's own fields."""
    rescale = op.rescale or ops.Rescale()
    if rescale.input_zero or rescale.left_shift or rescale.absolute:
        raise NoKernelError
    if rescale.multiplier.rounding != ops.Rounding.ONCE_IN_64_BITS:
        scale = integers.scaling_of(rescale, sums, y)
        return scale.table.astype(np.uint32), {"stages": scale.stages, "zero": scale.zero}
    largest_weight = max(-int(op.weight.min()), int(op.weight.max()), 1)
    run_length = INT32_RANGE[1] // (2 * largest_weight * 2**15)
    if not run_length:
        raise NoKernelError
    return _real_scales(rescale, sums), {"run_length": run_length, "zero": rescale.output_zero + y.offset}


def _block_table(program: TensorProgram, blocks: packing.Blocks, scales: Array) -> Array:
    """A row for each block, with the fields of the struct Block. This kernel reads none of those for runs."""
    count, width = blocks.channels.shape
    vectors = width // program.path.lanes
    by_lane = scales.take(blocks.channels, axis=1, mode="clip")  # spare lanes repeat the last channel
    by_block = by_lane.reshape(-1, count, vectors, program.path.lanes).transpose(1, 2, 0, 3)
    first_tap = np.append(0, blocks.ends[:-1])
    taps = program.constant(blocks.taps, np.uint32) + 4 * first_tap
    weights = program.constant(blocks.weights, np.int8) + 4 * width * first_tap
    own_scales = program.constant(by_block, scales.dtype) + by_block[0].nbytes * np.arange(count)
    columns = (blocks.channels[:, 0], vectors, blocks.ends - first_tap, 0, taps, weights, own_scales, 0, 0)
    return np.array(np.broadcast_arrays(*columns)).T


def _packed(program: TensorProgram, op: ops.Conv, x: View) -> Iterator[packing.Blocks]:
    window = x.window_taps(op.kernel, op.dilation)
    weight = op.weight.reshape(*op.weight.shape[:2], -1).transpose(0, 2, 1)
    if products.is_depthwise(op):
        return packing.depthwise_widened(weight[..., 0], window, program.path)
    return packing.widened(weight, op.groups, window, program.path)


def lower(program: TensorProgram, node: Node, layer: ops.Conv | ops.Linear) -> View:
    operand = program.values[node.inputs[0]]
    inputs = min(operand.low, layer.input_zero), max(operand.high, layer.input_zero)  # the padding holds the zero point
    if not is_within(inputs, INT16_RANGE) or not is_within(
        (int(layer.weight.min()), int(layer.weight.max())), INT16_RANGE
    ):
        raise NoKernelError
    rank = len(operand.shape)
    op = products.as_convolution(layer, rank)
    channel_axis = rank - 1 if isinstance(layer, ops.Linear) else 0
    channels_first = (channel_axis, *(axis for axis in range(rank) if axis != channel_axis))
    result = program.integer_result(node, channel_axis)
    scales, fields = _scales(op, products.sums_of(op, inputs, op.input_zero), result)

    x = integers.in_size(program, node.inputs[0], 2, channel_axis)
    x = moving.arranged(program, x, channel_axis, moving.padding_of(layer)).transposed(channels_first)
    y = result.transposed(channels_first)
    table = np.vstack([_block_table(program, blocks, scales) for blocks in _packed(program, op, x)])
    vectors, taps = table[:, 1], table[:, 2]
    program.add(
        "depthwise_int16" if products.is_depthwise(op) else "convolve_int16",
        vectors @ (taps + _SCALING_TAPS) / 2,
        source=x.window_starts(y.shape[1:], op.stride),
        target=y.sliced(0, 0, 1),
        target_size=y.item_size,
        table=program.constant(table, np.int64),
        count=len(table),
        length=len(op.weight),
        **fields,
        **clamp_fields(node.value, y),
    )
    return result
