"""The rules for operators that only move values. They commute with quantizing, so they act on the bytes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from bittrue.files import InputError
from bittrue.files.values import Array, Shape
from bittrue.graph import ops
from bittrue.importer.onnx.quantized import constants, quantizing
from bittrue.importer.onnx.quantized.call import Call, to_signed
from bittrue.importer.onnx.quantized.expressions import Expression, constant
from bittrue.importer.onnx.quantized.tensors import Constant, Integers, NotExactError, Reals, Tensor
from bittrue.targets.onnx_runtime.arithmetic import Quantization

Move = Callable[[Expression], Expression]  # it takes its operand in any shape

_MOST_NUMBERED = 2**24  # positions that float32 tells apart


def batch_axes(shape: Shape, used_axes: Sequence[int]) -> int:
    """1 if the first axis can be left out of the graph's shape, and otherwise 0."""
    return int(len(shape) > 1 and shape[0] == 1 and 0 not in used_axes)


def _moved(x: Tensor | None, shape: Shape, move: Move) -> Tensor:
    if isinstance(x, Integers):
        return replace(x, shape=shape, expression=move(x.expression))
    if not isinstance(x, Reals):
        raise NotExactError("it picks from a constant by computed positions")
    if x.quantization is not None and x.look_up is not None:
        return quantizing.plain(shape, move(x.look_up.index), x.quantization)
    kernel = x.kernel
    return Reals(
        shape,
        look_up=x.look_up and replace(x.look_up, index=move(x.look_up.index)),
        kernel=kernel and (lambda result: move(kernel(result))),
        doubt=x.doubt,
    )


def selected(call: Call, shape: Shape, maximum: Move) -> Tensor:
    """The result of taking maxima, which commutes only with a function that never falls."""
    x = call.operands[0]
    if isinstance(x, Reals) and x.look_up is not None and x.kernel is None:
        if x.look_up.index.value.is_byte and (np.diff(x.look_up.values) >= 0).all():
            return _moved(x, shape, maximum)
        return Reals(shape, kernel=lambda result: maximum(quantizing.bytes_of(x, result)), doubt=x.doubt)
    if isinstance(x, Reals):
        x = replace(x, look_up=None)
    return _moved(x, shape, maximum)


def _in_file(call: Call, shape: Shape) -> Shape:
    """The shape for the file's whole batch."""
    return (shape[0] * call.batch.size, *shape[1:]) if shape else shape


def _with_shape(call: Call, shape_in_file: Shape) -> Tensor:
    if math.prod(shape_in_file) != math.prod(_in_file(call, call.shape())):
        raise InputError(f"it takes {_in_file(call, call.shape())} for {shape_in_file}, which has another size.")
    if call.batch.size > 1 and (not shape_in_file or shape_in_file[0] % call.batch.size):
        raise NotExactError("it moves the batch away from the first axis. Export the model with a batch of 1")
    shape = (shape_in_file[0] // call.batch.size, *shape_in_file[1:]) if shape_in_file else ()
    return _moved(call.operands[0], shape, lambda x: x)


def reshape(call: Call) -> Tensor:
    old = _in_file(call, call.shape())
    sizes = [old[axis] if size == 0 else size for axis, size in enumerate(call.integers(1, "shape") or [])]
    known = math.prod(size for size in sizes if size > 0)
    return _with_shape(call, tuple(size if size > 0 else math.prod(old) // known for size in sizes))


def flatten(call: Call) -> Tensor:
    old = _in_file(call, call.shape())
    axis = call.attributes.get("axis", 1)
    return _with_shape(call, (math.prod(old[:axis]), math.prod(old[axis:])))


def squeeze(call: Call) -> Tensor:
    old = _in_file(call, call.shape())
    listed = call.integers(1, "axes")
    first_unlisted = int(call.batch.is_free)
    axes = [call.axis(x) for x in listed] if listed else [x for x in range(first_unlisted, len(old)) if old[x] == 1]
    return _with_shape(call, tuple(size for axis, size in enumerate(old) if axis not in axes))


def unsqueeze(call: Call) -> Tensor:
    sizes = list(_in_file(call, call.shape()))
    listed = call.integers(1, "axes") or []
    new_axes = range(len(sizes) + len(listed))
    for axis in sorted(new_axes[axis] for axis in listed):
        sizes.insert(axis, 1)
    return _with_shape(call, tuple(sizes))


def _transposing(shape: Shape, order: Sequence[int]) -> Move:
    long_axes = [axis for axis in order if shape[axis] > 1]
    if long_axes == sorted(long_axes):
        return lambda x: x
    skipped = int(shape[0] == 1)
    op = ops.Transpose(tuple(axis - skipped for axis in order if axis >= skipped))
    return lambda x: x.reshaped(shape[skipped:]).then(op)


def transpose(call: Call) -> Tensor:
    shape = call.shape()
    order = call.attributes.get("perm", list(reversed(range(len(shape)))))
    if sorted(order) != list(range(len(shape))):
        raise InputError(f"{order} is no order of {len(shape)} axes.")
    if call.batch.size > 1 and order[0] != 0:
        raise NotExactError("it moves the batch away from the first axis. Export the model with a batch of 1")
    return _moved(call.operands[0], tuple(shape[axis] for axis in order), _transposing(shape, order))


def depth_to_space(call: Call) -> Tensor:
    images, channels, height, width = call.shape()
    block = call.attributes["blocksize"]
    depth = channels // block**2
    if call.attributes.get("mode", "DCR") == "DCR":
        move = _transposing((images, block, block, depth, height, width), (0, 3, 4, 1, 5, 2))
    else:
        move = _transposing((images, depth, block, block, height, width), (0, 1, 4, 2, 5, 3))
    return _moved(call.operands[0], (images, depth, height * block, width * block), move)


def space_to_depth(call: Call) -> Tensor:
    images, channels, height, width = call.shape()
    block = call.attributes["blocksize"]
    rows, columns = height // block, width // block
    move = _transposing((images, channels, rows, block, columns, block), (0, 3, 5, 1, 2, 4))
    return _moved(call.operands[0], (images, channels * block**2, rows, columns), move)


def _as_picks(positions: Array, shape: Shape) -> list[Array]:
    """For each axis, the indices that are picked along it. `positions` says where in `shape` each value came from."""
    picks = []
    for indices in np.unravel_index(positions.ravel(), shape):
        _, firsts = np.unique(indices, return_index=True)
        picks.append(indices[np.sort(firsts)] if positions.ndim != len(shape) else indices.reshape(positions.shape))
    if positions.ndim == len(shape):
        picks = [np.moveaxis(x, axis, 0).reshape(x.shape[axis], -1)[:, 0] for axis, x in enumerate(picks)]
    if not np.array_equal(np.ravel_multi_index(np.ix_(*picks), shape).ravel(), positions.ravel()):
        raise NotExactError("it does not pick its values axis by axis")
    return picks


def _picked(call: Call, positions: Array) -> Tensor:
    shape = call.shape()
    if not positions.size:
        raise NotExactError("its result is empty")
    picks = _as_picks(positions, _in_file(call, shape))
    if call.batch.size > 1:
        if not np.array_equal(picks[0], np.arange(shape[0] * call.batch.size)) or len(positions) != len(picks[0]):
            raise NotExactError("it works along the batch axis, so one input's result depends on the others")
        picks[0] = picks[0][: shape[0]]
        positions = positions[: shape[0]]
    changed = [axis for axis, size in enumerate(shape) if not np.array_equal(picks[axis], np.arange(size))]
    skipped = batch_axes(shape, changed)

    def take(x: Expression) -> Expression:
        x = x.reshaped(shape[skipped:])
        for axis in changed:
            x = x.then(ops.Take(axis - skipped, tuple(picks[axis].tolist())))
        return x

    return _moved(call.operands[0], positions.shape, take)


def pick(call: Call) -> list[Tensor]:
    """Slices, repeats and the like. The runtime runs the operator on a tensor of positions, to show what it picks."""
    if call.kind == "Resize" and call.attributes.get("mode", "nearest") != "nearest":
        raise NotExactError("it interpolates in floating point. Resize in mode 'nearest'")
    if call.attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise NotExactError("it crops and extrapolates. Slice it, and then resize")
    shape = _in_file(call, call.shape())
    if math.prod(shape) > _MOST_NUMBERED:
        raise InputError(f"its operand is past the limit of {_MOST_NUMBERED:,} values for this operator.")
    positions = np.arange(math.prod(shape), dtype=np.float32).reshape(shape)
    parameters = [call.constant(index) for index in range(1, len(call.operands))]
    if call.kind == "Pad":  # its third operand is unused in these modes, and has the type of the real tensor
        parameters[1:2] = [None] * len(parameters[1:2])
    return [_picked(call, result.astype(np.int64)) for result in constants.run_node(call, [positions, *parameters])]


def _constant_padding(call: Call) -> tuple[list[tuple[int, int]], float]:
    """The widths for each axis, and the value."""
    pads = call.integers(1, "pads") or []
    widths = [(0, 0)] * len(call.shape())
    for axis, before, after in zip(call.integers(3, "axes") or range(len(widths)), pads, pads[len(pads) // 2 :]):
        widths[axis] = (before, after)
    value = call.constant(2)
    return widths, call.attributes.get("value", 0.0) if value is None else value.item()


def pad(call: Call) -> Tensor:
    if call.attributes.get("mode", "constant") != "constant":
        return pick(call)[0]
    x = call.operands[0]
    old_shape = call.shape()
    widths, value = _constant_padding(call)
    padded_axes = [axis for axis, width in enumerate(widths) if any(width)]
    call.require_within_one_input(padded_axes)
    shape = tuple(before + size + after for size, (before, after) in zip(old_shape, widths))
    skipped = batch_axes(old_shape, padded_axes)

    def padded(operand: Expression, stored_value: int) -> Expression:
        added = tuple((max(before, 0), max(after, 0)) for before, after in widths[skipped:])
        operand = operand.reshaped(old_shape[skipped:])
        operand = operand.then(ops.Pad(added, stored_value)) if any(map(any, added)) else operand
        for axis in padded_axes:
            if min(widths[axis]) < 0:  # which crops
                start = max(-widths[axis][0], 0)
                operand = operand.then(ops.Take(axis - skipped, tuple(range(start, start + shape[axis]))))
        return operand

    if isinstance(x, Integers):
        return _moved(x, shape, lambda operand: padded(operand, to_signed(int(value), x.dtype)))
    if isinstance(x, Reals) and x.quantization is not None and value == 0:
        zero_point = x.quantization.zero_point
        return _moved(x, shape, lambda operand: padded(operand, zero_point))

    def kernel(result: Quantization) -> Expression:
        return padded(quantizing.bytes_of(x, result), int(quantizing.to_bytes(value, result)))

    return Reals(shape, kernel=kernel, doubt=x.doubt if isinstance(x, Reals) else "")


def concat(call: Call) -> Tensor:
    axis = call.axis(call.attributes["axis"])
    call.require_within_one_input([axis])
    parts = call.operands
    shapes = [call.shape(index) for index in range(len(parts))]
    if len({ops.resized(part_shape, axis, 0) for part_shape in shapes}) > 1:
        raise InputError(f"its parts have the shapes {shapes}, which do not fit together.")
    shape = ops.resized(shapes[0], axis, sum(part_shape[axis] for part_shape in shapes))
    skipped = batch_axes(shape, [axis])

    def joined(expressions: Sequence[Expression]) -> Expression:
        first, *others = (x.reshaped(part_shape[skipped:]) for x, part_shape in zip(expressions, shapes))
        return first.then(ops.Concat(axis - skipped), *others) if others else first

    integers = [part for part in parts if isinstance(part, Integers)]
    if len(integers) == len(parts):
        return replace(integers[0], shape=shape, expression=joined([part.expression for part in integers]))
    plain_parts = [operand for operand in map(call.plain, range(len(parts))) if operand is not None]
    if len(plain_parts) == len(parts) and len({part.quantization for part in plain_parts}) == 1:
        return quantizing.plain(shape, joined([x.expression for x in plain_parts]), plain_parts[0].quantization)

    def part_bytes(part: Tensor | None, result: Quantization) -> Expression:
        if isinstance(part, Constant):
            return constant(quantizing.to_bytes(part.values, result))
        return quantizing.bytes_of(part, result)

    doubt = next((part.doubt for part in parts if isinstance(part, Reals) and part.doubt), "")
    return Reals(shape, kernel=lambda result: joined([part_bytes(part, result) for part in parts]), doubt=doubt)
