"""ONNX's operators that only move values, as torch calls."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bittrue.conversion.from_onnx import sequences, windows
from bittrue.conversion.from_onnx.call import Call, picked
from bittrue.files import UnsupportedError
from bittrue.files.values import Array

_NO_RANGE = (
    "it assigns to more than a fixed range along one axis. Build the tensor with torch.cat, and export it again."
)


def _for_any_batch(call: Call, shape: list[int]) -> list[int]:
    """A shape that starts with the file's fixed batch size gets that of the operand."""
    return [call.x.shape[0], *shape[1:]] if shape[:1] == [call.fixed_batch] else shape


def _reshape(call: Call) -> Tensor:
    shape = call.numbers(1, default=[])
    if not call.get("allowzero"):  # a zero then keeps the operand's size
        shape = [size or call.x.shape[axis] for axis, size in enumerate(shape)]
    return call.x.reshape(_for_any_batch(call, shape))


def _flatten(call: Call) -> Tensor:
    rows = math.prod(call.x.shape[: call.get("axis", 1)])
    return call.x.reshape(rows, -1)


def _squeeze(call: Call) -> Tensor:
    """If it names no axes, the batch's is kept."""
    return call.x.squeeze(call.numbers(1, "axes") or tuple(range(1, call.x.ndim)))


def _unsqueeze(call: Call) -> Tensor:
    x = call.x
    axes = call.numbers(1, "axes")
    rank = x.ndim + len(axes)
    for axis in sorted(axis % rank for axis in axes):
        x = x.unsqueeze(axis)
    return x


def _transpose(call: Call) -> Tensor:
    reversed_axes = list(reversed(range(call.x.ndim)))
    return call.x.permute(call.get("perm", reversed_axes))


def _expand(call: Call) -> Tensor:
    return call.x.expand(np.broadcast_shapes(call.x.shape, _for_any_batch(call, call.numbers(1))))


def _slice(call: Call) -> Tensor:
    """A slice that keeps all of the file's fixed batch keeps all of any batch."""
    x = call.x
    starts = call.numbers(1)
    stops = call.numbers(2)
    axes = call.numbers(3, default=range(len(starts)))
    steps = call.numbers(4, default=[1] * len(starts))
    for axis, start, stop, step in zip(axes, starts, stops, steps):
        size = call.fixed_batch if call.fixed_batch and axis % x.ndim == 0 else x.shape[axis]
        kept = range(size)[start:stop:step]
        if kept != range(size):
            x = picked(x, axis, kept)
    return x


def _gather(call: Call) -> Tensor:
    if not isinstance(call.operands[0], Tensor):
        return sequences.look_up(call)
    x = call.x
    axis = call.get("axis", 0) % x.ndim
    indices = [index % x.shape[axis] for index in call.numbers(1)]
    return picked(x, axis, indices).reshape(*x.shape[:axis], *call.operands[1].shape, *x.shape[axis + 1 :])


def _gather_nd(call: Call) -> Tensor:
    coordinates = call.operands[1]
    if isinstance(coordinates, Tensor) or call.get("batch_dims"):
        raise UnsupportedError("it has computed indices, or batch axes. Pick the values on the host.")
    return call.x[torch.from_numpy(np.array(coordinates)).unbind(-1)]


def _with_part_replaced(x: Tensor, axis: int, start: int, new: Tensor) -> Tensor:
    before = range(start)
    after = range(start + new.shape[axis], x.shape[axis])
    kept_before, kept_after = ([picked(x, axis, side)] if side else [] for side in (before, after))
    return torch.cat([*kept_before, new, *kept_after], axis)


def _assigned_positions(call: Call) -> Array:
    positions = call.operands[1]
    if isinstance(positions, Tensor) or not positions.size or call.get("reduction", "none") != "none":
        raise UnsupportedError(_NO_RANGE)
    return np.asarray(positions)


def _scatter_nd(call: Call) -> Tensor:
    """Exporters write this for an assignment to a range along one axis, such as `y[:, 4:] = ...`."""
    x = call.x
    coordinates = _assigned_positions(call)
    indexed_sizes = x.shape[: coordinates.shape[-1]]
    rows = coordinates.reshape(-1, len(indexed_sizes))
    rows = np.where(rows < 0, rows + indexed_sizes, rows)
    first = rows[0]
    block_sizes = (rows[-1] - first + 1).tolist()
    if min(block_sizes) < 1 or not np.array_equal(rows - first, list(np.ndindex(*block_sizes))):
        raise UnsupportedError(_NO_RANGE)
    if coordinates.ndim > 2 and block_sizes[0] == call.fixed_batch:
        block_sizes[0] = x.shape[0]  # all of the file's fixed batch stands for all of any batch
    cut_axes = [axis for axis, size in enumerate(indexed_sizes) if block_sizes[axis] != size]
    if len(cut_axes) > 1:
        raise UnsupportedError(_NO_RANGE)
    new = call.tensor(2).reshape(*block_sizes, *x.shape[len(indexed_sizes) :])
    return _with_part_replaced(x, cut_axes[0], first[cut_axes[0]], new) if cut_axes else new


def _scatter_elements(call: Call) -> Tensor:
    """Exporters write this for an assignment to one index along an axis, such as `y[:, 4] = ...`."""
    x = call.x
    new = call.tensor(2)
    axis = call.get("axis", 0) % x.ndim
    indices = np.unique(_assigned_positions(call) % x.shape[axis])
    if len(indices) > 1 or list(new.shape) != [*x.shape[:axis], 1, *x.shape[axis + 1 :]]:
        raise UnsupportedError(_NO_RANGE)
    return _with_part_replaced(x, axis, indices[0], new)


def _split(call: Call) -> Sequence[Tensor]:
    axis = call.get("axis", 0)
    even_size = math.ceil(call.x.shape[axis] / call.results)
    return call.x.split(call.numbers(1, "split") or even_size, axis)


def _pad(call: Call) -> Tensor:
    x = call.x
    pads = call.numbers(1)
    axes = [axis % x.ndim for axis in call.numbers(3, default=range(x.ndim))]
    widths = dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :])))
    mode = call.get("mode", "constant")
    if mode == "constant":
        (value,) = call.numbers(2, default=[0])
        return windows.padded(x, tuple(widths.get(axis, (0, 0)) for axis in range(x.ndim)), mode, value)
    for axis, width in widths.items():
        if any(width):  # NumPy has the same names for the modes
            x = picked(x, axis, np.pad(np.arange(x.shape[axis]), width, mode))
    return x


def _depth_to_space(call: Call) -> Tensor:
    """torch orders the channels as the mode CRD does."""
    x = call.x
    side = call.get("blocksize")
    if call.get("mode", "DCR") == "DCR":
        x = picked(x, 1, np.arange(x.shape[1]).reshape(side * side, -1).T.ravel())
    return functional.pixel_shuffle(x, side)


def _space_to_depth(call: Call) -> Tensor:
    y = functional.pixel_unshuffle(call.x, call.get("blocksize"))
    if call.get("mode", "DCR") == "CRD":
        return y
    return picked(y, 1, np.arange(y.shape[1]).reshape(call.x.shape[1], -1).T.ravel())


OPERATORS: dict[str, Callable[[Call], Any]] = {
    "Concat": lambda call: torch.cat(call.tensors, call.get("axis")),
    "DepthToSpace": _depth_to_space,
    "Dropout": lambda call: call.x,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherND": _gather_nd,
    "Identity": lambda call: call.x,
    "Pad": _pad,
    "Reshape": _reshape,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": lambda call: call.x.repeat(call.numbers(1)),
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
