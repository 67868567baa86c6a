"""A layer's torch modules and stored parameters, read as graph operations."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bittrue.files.values import HIGHEST, LOWEST, Shape
from bittrue.graph import ops
from bittrue.graph.ops import swap_channels
from bittrue.layers.arithmetic.kernels import Operation


def per_axis(size: Any, axes: int) -> Shape:
    sizes = tuple(map(int, size)) if isinstance(size, tuple | list) else (int(size),)
    return sizes * axes if len(sizes) == 1 else sizes


def pool_op(pool: Any, rounding: bool) -> ops.Pool:
    axes = 1 if isinstance(pool, nn.MaxPool1d | nn.AvgPool1d) else 2
    is_max = isinstance(pool, nn.MaxPool1d | nn.MaxPool2d)
    sizes = (pool.kernel_size, pool.stride, getattr(pool, "dilation", 1))
    window, stride, dilation = (per_axis(size, axes) for size in sizes)
    return ops.Pool("max" if is_max else "avg", window, stride, dilation, rounding and not is_max)


def whole(values: Tensor) -> ops.Int64Array:
    """Never fails: model constructors run their layers before any weights are loaded."""
    return torch.floor(values.detach().cpu().double().nan_to_num(0, 0, 0) + 0.5).numpy().astype(np.int64)


def torch_weight(op: ops.Weighted) -> np.ndarray:
    return swap_channels(op.weight, op.groups) if isinstance(op, ops.ConvTranspose) else op.weight


def weighted_op(
    module: Operation, weight: Tensor, bias: ops.Int64Array | None, bits: int, step: ops.Rescale | None
) -> ops.Weighted:
    integers = whole(weight).clip(LOWEST, HIGHEST).astype(np.int8)
    common: dict[str, Any] = {"bias": bias, "weight_bits": bits, "rescale": step}
    if isinstance(module, nn.Linear):
        return ops.Linear(weight=integers, **common)
    padding = per_axis(module.padding, weight.ndim - 2)
    if isinstance(module, nn.ConvTranspose2d):
        swapped = swap_channels(integers, module.groups)
        return ops.ConvTranspose(weight=swapped, groups=module.groups, padding=padding, **common)
    common |= {"stride": module.stride, "padding": tuple(zip(padding, padding)), "dilation": module.dilation}
    return ops.Conv(weight=integers, groups=module.groups, **common)
