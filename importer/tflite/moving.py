"""The operators that only move values."""

import numpy as np

from bittrue.files import InputError
from bittrue.graph import int8_ops, ops
from bittrue.importer.tflite.building import Builder, value_of
from bittrue.importer.tflite.computing import new_size, numbers, operands
from bittrue.importer.tflite.flatbuffer import Operator
from bittrue.targets.tflite_micro.multipliers import nearest


def reshape(build: Builder, op: Operator) -> str:
    """The file has the result's shape, so whatever computes that need not run."""
    return build.read(operands(op, 1)[0], op.outputs[0].shape or (1,))


def transpose(build: Builder, op: Operator) -> str:
    x, listed = operands(op, 2)
    if sorted(order := numbers(listed, len(x.shape))) != list(range(len(x.shape))):
        raise InputError(f"its order of axes is {order}.")
    return build.step(ops.Transpose(tuple(order)), build.read(x))


def pad(build: Builder, op: Operator) -> str:
    (x, listed), filler = operands(op, 2), (*op.inputs, None)[2]
    if min(widths := numbers(listed, 2 * len(x.shape))) < 0:
        raise InputError(f"its padding is {widths}.")
    value = value_of(op.outputs[0]).zero_point if filler is None else int(filler.values.item())
    return build.step(int8_ops.Fill(tuple(zip(widths[::2], widths[1::2])), value), build.read(x))


def concatenation(build: Builder, op: Operator) -> str:
    parts, y = operands(op, max(len(op.inputs), 1)), op.outputs[0]
    axis = range(len(y.shape))[op.options.get("axis", 0)]
    if len({(x.scale, x.zero_point) for x in map(value_of, (*parts, y))}) > 1 or op.options.get(
        "fusedActivationFunction"
    ):
        raise InputError("it rescales its parts or has an activation, and tflite-micro does neither.")
    shape = ops.resized(y.shape, axis, 1)
    if any(
        (x.shape if op.kind == "PACK" else ops.resized(x.shape, axis, 1))
        != (shape[:axis] + shape[axis + (op.kind == "PACK") :])
        for x in parts
    ):
        raise InputError(f"its parts have shapes {[x.shape for x in parts]}.")
    return build.step(ops.Concat(axis), *(build.read(x, shape if op.kind == "PACK" else None) for x in parts))


def split(build: Builder, op: Operator, part: int) -> str:
    if op.kind == "SPLIT":
        listed, x = operands(op, 2)
    else:
        x, _, listed = operands(op, 3)
    axis = range(len(x.shape))[numbers(listed, 1)[0]]
    start = sum(y.shape[axis] for y in op.outputs[:part])
    return build.take(build.read(x), axis, range(start, start + op.outputs[part].shape[axis]))


def slicing(build: Builder, op: Operator) -> str:
    x, *listed = operands(op, 3 if op.kind == "SLICE" else 4)
    if any(op.options.get(key) for key in ("ellipsisMask", "newAxisMask", "offset")):
        raise InputError("it has an ellipsis, a new axis or an offset, and tflite-micro takes none of them.")
    y = build.read(x)
    for axis, (size, begin, end, *step) in enumerate(zip(x.shape, *(numbers(each, len(x.shape)) for each in listed))):
        open_start, open_end, is_index = (
            op.options.get(f"{key}Mask", 0) >> axis & 1 for key in ("begin", "end", "shrinkAxis")
        )
        if is_index and step[0] < 0:
            raise InputError(f"it takes one index of axis {axis} with a negative stride, which selects nothing.")
        picked = range(size)[slice(None if open_start else begin, None if open_end or is_index else end, *step)]
        y = build.take(
            y, axis, range(begin, size if end == -1 else begin + end) if not step else picked[: 1 if is_index else None]
        )
    return y


def nearest_neighbour(build: Builder, op: Operator) -> str:
    x, aligns = operands(op, 1)[0], op.options.get("alignCorners", False)
    y, offset = build.read(x), np.float32(0.5 * op.options.get("halfPixelCenters", False))
    for axis, old, new in zip((1, 2), x.shape[1:3], new_size(op)):
        build.keep(64 * new)
        fewer = int(aligns and new > 1)
        position = (np.arange(new, dtype=np.float32) + offset) * (np.float32(old - fewer) / np.float32(new - fewer))
        y = build.take(y, axis, np.minimum(nearest(position) if aligns else position.astype(np.int64), old - 1))
    return y
