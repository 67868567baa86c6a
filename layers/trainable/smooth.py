"""The real function that each operation stands for, in float32. Only its gradient is used.

An operation's *level* is its result ahead of rounding and saturation, in steps of that result.
"""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from bittrue.files.values import Array
from bittrue.graph import ops, slopes
from bittrue.layers.arithmetic import kernels
from bittrue.layers.trainable import exact
from bittrue.layers.trainable.exact import as_tensor

_BYTE_TABLE_REACH = 2  # a table's slope is taken over so many entries to each side
_WIDE_TABLE_REACH = 32  # one of 16 bits has finer steps, and needs more of them to smooth its rounding
_LOG_SOFTMAX_STEPS = 16  # in one unit of its result


def from_sums(op: ops.Weighted, sums: Tensor, bias: Tensor) -> Tensor:
    """The level of a convolution or a linear layer. `bias` is in the accumulator's units."""
    factors = exact.kept(op, "factors", sums.device, lambda: op.by_channel(slopes.factors(op.rescale)))
    output_zero = op.rescale.output_zero if op.rescale else 0
    return torch.addcmul(bias.reshape(-1, *factors.shape[1:]) * factors + output_zero, sums, factors)


def _rescale(op: ops.Rescale, x: Tensor) -> Tensor:
    return (x - op.input_zero) * float(slopes.factors(op)[0]) + op.output_zero


def _elementwise(op: ops.Elementwise, *operands: Tensor) -> Tensor:
    """A bitwise operation has the gradient of a sum."""
    return functools.reduce(torch.add, operands) if op.kind in ("xor", "or") else exact.combine(op, *operands)


def _slopes_on_plateaus(values: Array) -> Array:
    """For each entry, the slope that rounding hides where a table has the same value many times in a row.

    A table that flattens toward an end, as a sigmoid's does, goes on to flatten exponentially. Without that, a wrong
    answer that is given with confidence could never be corrected. One that ends in a kink, as a ReLU's does, is flat.
    """
    starts = np.flatnonzero(np.diff(values, prepend=np.nan))
    lengths = np.diff(starts, append=len(values))
    if len(starts) < 3:
        return np.zeros(len(values))
    by_plateau = np.gradient(values[starts]) / lengths
    result = np.repeat(by_plateau, lengths)
    for view, end, neighbour in ((result, 0, 1), (result[::-1], -1, -2)):
        distances = np.arange(lengths[end], 0, -1)
        edge_slope = by_plateau[neighbour] / 2 if lengths[neighbour] > 1 else 0.0
        view[: lengths[end]] = edge_slope * np.exp(-distances / lengths[neighbour])
    return result


def _slopes_by_byte(table: Array) -> Array:
    """Along the last axis. A long one may have a block of 256 for each channel, so no slope spans two blocks."""
    length = table.shape[-1]
    blocks = table.reshape(-1, 256 if length % 256 == 0 else length)
    return slopes.table_slopes(blocks, _BYTE_TABLE_REACH).reshape(table.shape)


def _table_slopes(op: ops.Table) -> Array:
    is_long = len(op.values) > 256
    if is_long and op.values.itemsize == 1:
        return _slopes_by_byte(op.values)
    nearby = slopes.table_slopes(op.values, _WIDE_TABLE_REACH if is_long else _BYTE_TABLE_REACH)
    return np.where(nearby == 0, _slopes_on_plateaus(op.values.astype(np.float64)), nearby)


def _table(op: ops.Table, x: Tensor) -> Tensor:
    """The tangent at each value, without its offset."""
    table = exact.kept(op, "slopes", x.device, lambda: np.nan_to_num(_table_slopes(op), posinf=0, neginf=0))
    return x * table[x.detach().long() - op.first]


def table_of_two(op: ops.Table, index: Tensor, major: Tensor, minor: Tensor) -> Tensor:
    """The tangent plane of a table whose `index` is `major * 256 + minor`."""
    table = op.values.reshape(-1, 256)
    by_major = _slopes_by_byte(table.T).T
    by_minor = _slopes_by_byte(table)
    major_slopes, minor_slopes = (as_tensor(x.ravel(), index.device)[index - op.first] for x in (by_major, by_minor))
    return major * major_slopes + minor * minor_slopes


def _thresholds(op: ops.Thresholds, x: Tensor) -> Tensor:
    """Evenly spaced thresholds are a division. Others choose a case, such as an exponent, which is constant nearby."""
    inner = op.thresholds[(op.thresholds > op.thresholds[0]) & (op.thresholds < op.thresholds[-1])]
    gaps = np.diff(inner)
    is_even = gaps.any() and gaps.max() <= 2 * gaps.min() + 2
    return x * (1 / float(gaps.mean()) if is_even else 0.0)


def _average(op: ops.Pool, x: Tensor, counts: Array) -> Tensor:
    with_padding = kernels.mean_pool(op, exact.pad(x, op.widths))
    return with_padding * as_tensor(op.area / counts, x.device) if op.padding else with_padding


def _pool(op: ops.Pool, x: Tensor) -> Tensor:
    if op.kind == "max":
        return kernels.max_pool(op, exact.pad(x, op.widths, -torch.inf))
    return _average(op, x, op.counts(ops.Value(tuple(x.shape[1:])))) if op.padding else kernels.mean_pool(op, x)


def _float_average(op: ops.FloatAverage, x: Tensor) -> Tensor:
    average = _average(op.geometry, x - op.input_zero, op.counts(ops.Value(tuple(x.shape[1:]))))
    return average * (op.input_scale / op.output_scale) + op.output_zero


def _bilinear(op: ops.Bilinear, x: Tensor) -> Tensor:
    for axis, (first, second, weight) in ((1, op.rows), (2, op.columns)):
        share = as_tensor(weight / 1024, x.device).reshape(-1, *[1] * (3 - axis))
        neighbours = [x.index_select(axis, as_tensor(indices, x.device)) for indices in (first, second)]
        x = torch.lerp(neighbours[0], neighbours[1], share)
    return x


def _softmax(op: ops.Softmax, x: Tensor) -> Tensor:
    real = x / slopes.softmax_steps_per_unit(op)
    return real.softmax(-1) * 2**op.bits if op.inverse is None else real.log_softmax(-1) * _LOG_SOFTMAX_STEPS


def _float_sum(op: ops.FloatSum, first: Tensor, second: Tensor) -> Tensor:
    offset = op.offset + (sum(op.factors) - 1) * ops.UNSIGNED_OFFSET
    return first * op.factors[0] + second * op.factors[1] + offset


# Convolutions and linear layers share their sums with the exact pass, so `forward.py` calls `from_sums` for those.
RULES: dict[type[ops.Op], Callable[..., Tensor]] = {
    ops.Rescale: _rescale,
    ops.Elementwise: _elementwise,
    ops.Clamp: lambda op, x: x,
    ops.Table: _table,
    ops.Thresholds: _thresholds,
    ops.Quantize: lambda op, x: x / op.scale + op.zero_point,
    ops.Pool: _pool,
    ops.Bilinear: _bilinear,
    ops.Softmax: _softmax,
    ops.FloatSum: _float_sum,
    ops.FloatAverage: _float_average,
    ops.FloatSoftmax: lambda op, x: (x / slopes.softmax_steps_per_unit(op)).softmax(-1) * op.factor,
    **{kind: exact.RULES[kind] for kind in (ops.Reduce, ops.Dequantize, *ops.MOVES)},  # these round nothing
}
