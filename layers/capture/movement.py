"""Torch calls that only move values about, as graph operations.

Each is run on a tensor of positions, and the pattern that comes out is recognized. So the many spellings of a
reshape, a transposition or a slice need no code of their own.
"""

import itertools
import math
from typing import Any

import numpy as np
import torch

from bittrue.files import InputError
from bittrue.files.values import MAX_TENSOR_VALUES, Shape
from bittrue.graph import ops
from bittrue.graph.ops import Int64Array
from bittrue.graph.passes.rewrites import strided_runs
from bittrue.layers.capture.tracing import Ref, Step, leaves, map_leaves, tensors_in

RESHAPES = frozenset(["view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"])
MOVES = RESHAPES | {
    *("squeeze_", "unsqueeze_", "permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis", "mT"),
    *("__getitem__", "narrow", "select", "index_select"),
    *("split", "split_with_sizes", "chunk", "unbind", "tensor_split"),
    *("flip", "roll", "repeat", "tile", "expand", "expand_as", "repeat_interleave", "unfold"),
    *("pixel_shuffle", "pixel_unshuffle", "channel_shuffle"),
}
COPIES = frozenset(["contiguous", "clone", "detach", "data", "cpu", "to", "type", "type_as", "float", "double"])
DROPOUTS = frozenset(["dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"])


_PLAIN = {  # both exact and plainly shaped
    *("cat", "concat", "concatenate", "stack", "pad", "setitem", "zeros_like", "new_zeros", "max_pool1d", "max_pool2d"),
    *("add", "sub", "neg", "abs", "relu", "clamp", "clip", "max", "min", "amax", "argmax", "argmin"),
    *("gt", "ge", "lt", "le", "eq"),
}
_EXACT = _PLAIN | {"T", "t", "long", "int", "amin", "maximum", "minimum", "ne", "where", "zero", "fill", "copy"}
# Their results' shapes follow from their operands'. The list only saves time: torch can tell that of any call.
_PLAINLY_SHAPED = _PLAIN | {
    *("mul", "div", "truediv", "rsub", "floor", "round", "exp", "log", "mean", "sum", "topk"),
    *("sigmoid", "tanh", "softmax", "log_softmax", "hardtanh", "relu6", "interpolate", "normalize"),
    *("linear", "batch_norm", "conv1d", "conv2d", "conv_transpose2d"),
    *("matmul", "masked_fill", "gelu"),
    *("recurrence", "unit_rows", "look_up"),  # the calls into which a conversion takes sequence layers apart
    *(f"{kind}_pool{axes}d" for kind in ("avg", "adaptive_avg") for axes in (1, 2)),
}
_SORTING = {"topk", "sort", "argsort", "kthvalue", "median", "nanmedian", "mode"}
_AXIS_ARGUMENT = {"split": "dim", "split_with_sizes": "dim", "tensor_split": "dim", "roll": "dims"}  # the third


def has_fixed_shape(step: Step) -> bool:
    """Whether the shapes of the step's results are known to be the same for any values of its operands."""
    if step.layer or step.target is None:
        return True
    listed = step.name in MOVES | COPIES | DROPOUTS or step.name.strip("_") in _PLAINLY_SHAPED
    if listed and all(ref.dtype.is_floating_point and ref.shape for ref in step.inputs):  # so none is a mask or a size
        return True

    def without_values(leaf: Any) -> Any:
        is_tensor = isinstance(leaf, Ref | torch.Tensor)
        return torch.empty(leaf.shape, dtype=leaf.dtype, device="meta") if is_tensor else leaf

    try:
        step.target(*map_leaves(without_values, step.args), **map_leaves(without_values, step.kwargs))
    except Exception:
        return step.name in COPIES | {"__setitem__"}
    return True


def positions_with_ties(step: Step) -> Ref | None:
    """The positions that a sorting call returns. torch and ONNX put equal values in different orders."""
    if step.layer or step.name not in _SORTING:
        return None
    return step.outputs[-1] if step.outputs[-1].dtype == torch.int64 else None


def indexes_every_input(index: Any, shape: Shape) -> bool:
    """`x[:16]` keeps a batch of two whole, and not one of any size."""
    first, *rest = index or (None,) if isinstance(index, tuple) else (index,)
    if first is Ellipsis:
        return sum(part is not None for part in rest) < len(shape)
    return isinstance(first, slice) and not first.start and first.stop in (None, shape[0]) and first.step in (None, 1)


def _spares_batch_axis(step: Step) -> bool:
    """For the calls that can leave a small batch as it is, and not a large one."""
    shape = step.inputs[0].shape
    if step.name == "__getitem__":
        return indexes_every_input(step.args[1], shape)
    axes = step.argument(2, _AXIS_ARGUMENT[step.name]) if step.name in _AXIS_ARGUMENT else 1
    return all(axis not in (None, 0, -len(shape)) for axis in leaves(axes))


def is_copy(step: Step) -> bool:
    """Whether the result holds the same numbers as the first argument."""
    if not isinstance(step.argument(0, "input"), Ref):
        return False
    if step.name in DROPOUTS:
        return not step.argument(2, "training", step.kwargs.get("train", True)) or not step.argument(1, "p", 0.5)
    return step.name in COPIES and step.outputs[0].dtype in (step.inputs[0].dtype, torch.float64)


def is_exact(step: Step) -> bool:
    """Whether every runtime must give the same numbers for it."""
    nearest = step.name == "interpolate" and only_moves(step)
    return nearest or step.name in MOVES | COPIES | DROPOUTS or step.name.strip("_") in _EXACT or step.target is None


def only_moves(step: Step) -> bool:
    if not isinstance(step.argument(0, "input"), Ref) or (len(step.inputs) > 1 and not step.name.endswith("_as")):
        return False
    if step.name == "interpolate":
        return step.argument(3, "mode", "nearest") in ("nearest", "nearest-exact")
    if step.name == "pad":
        return step.argument(2, "mode", "constant") != "constant"
    keeps_type = all(ref.dtype == step.inputs[0].dtype for ref in step.outputs)
    return step.name in MOVES and "out" not in step.kwargs and keeps_type


def moves(step: Step) -> list[list[ops.Op]] | None:
    """For each of the step's results, the operations that make it from its first argument.

    None if the step computes anything, or moves values from one input of the batch to another.
    """
    if is_copy(step):
        return [[]]
    if not (only_moves(step) and step.inputs[0].shape and _spares_batch_axis(step)):
        return None
    batch, *shape = step.inputs[0].shape
    size = math.prod(shape)
    target = step.outputs[0].shape
    if step.name in RESHAPES:
        return None if target[:1] != (batch,) else [[] if list(target[1:]) == shape else [ops.Reshape(target[1:])]]
    if max(size, math.prod(target[1:])) > MAX_TENSOR_VALUES:
        raise InputError(f"{step} moves more than the limit of {MAX_TENSOR_VALUES} values. Use a smaller input.")

    def positions(leaf: Any) -> Any:
        is_ref = isinstance(leaf, Ref)
        return torch.arange(math.prod(leaf.shape), dtype=torch.float64).reshape(leaf.shape) if is_ref else leaf

    chains = []
    for result in tensors_in(step.target(*map_leaves(positions, step.args), **map_leaves(positions, step.kwargs))):
        if result.shape[:1] != (batch,) or not result.numel():
            return None
        sources = result.numpy().astype(np.int64) - (np.arange(batch) * size).reshape(-1, *[1] * (result.ndim - 1))
        if (sources != sources[0]).any() or sources.min() < 0 or sources.max() >= size:
            return None
        chains.append(recognize(np.asarray(sources[0]), tuple(shape)))
    return chains


def recognize(sources: Int64Array, shape: Shape) -> list[ops.Op]:
    """Operations that put element `sources[i]` of a tensor of this shape at each position `i`."""
    flat = sources.ravel()
    target = sources.shape
    if np.array_equal(flat, np.arange(math.prod(shape))):
        return [] if target == shape else [ops.Reshape(target)]
    chain = _as_takes(sources, shape) or _as_transpose(flat, shape, target)
    chain = chain or [ops.Reshape((math.prod(shape),)), ops.Take(0, tuple(flat.tolist()))]
    value = ops.Value(shape)
    for op in chain:
        value = op.infer(value)
    return chain if value.shape == target else [*chain, ops.Reshape(target)]


def _as_takes(sources: Int64Array, shape: Shape) -> list[ops.Op]:
    coordinates = np.unravel_index(sources, shape)
    candidates = [[np.array(list(dict.fromkeys(along.ravel().tolist()))) for along in coordinates]]
    if sources.ndim == len(shape):  # repeats are kept
        candidates.append(
            [np.moveaxis(along, axis, 0).reshape(along.shape[axis], -1)[:, 0] for axis, along in enumerate(coordinates)]
        )
    for picks in candidates:
        if math.prod(map(len, picks)) == sources.size and np.array_equal(
            np.ravel_multi_index(np.ix_(*picks), shape).ravel(), sources.ravel()
        ):
            changed = [axis for axis, pick in enumerate(picks) if not np.array_equal(pick, np.arange(shape[axis]))]
            return [ops.Take(axis, tuple(picks[axis].tolist())) for axis in changed]
    return []


def _as_transpose(flat: Int64Array, shape: Shape, target: Shape) -> list[ops.Op]:
    if len(flat) != math.prod(shape):
        return []
    positions = np.arange(len(flat))
    if len(shape) <= 5:
        for order in itertools.permutations(range(len(shape))):
            moved = positions.reshape(shape).transpose(order)
            if moved.shape == target and np.array_equal(moved.ravel(), flat):
                return [ops.Transpose(order)]
    runs = strided_runs(flat) or []  # a shuffle splits axes first
    stored = sorted(runs, key=lambda run: -run[1])
    split = tuple(length for length, _ in stored)
    order = tuple(stored.index(run) for run in runs)
    if math.prod(split) != len(flat) or len(set(order)) != len(order):
        return []
    fits = np.array_equal(positions.reshape(split).transpose(order).ravel(), flat)
    return [ops.Reshape(split), ops.Transpose(order)] if fits else []
