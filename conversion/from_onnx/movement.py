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
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": lambda call: call.x.repeat(call.numbers(1)),
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
