"""The forms that go with `kernel_forms.py` for the operations that pick values: tables, and Take."""

from dataclasses import replace

import numpy as np

from bittrue.exporter.onnx.integer import kernel_forms, tables
from bittrue.exporter.onnx.integer.stored import IntegerBuilder, Stored
from bittrue.files.values import LOWEST
from bittrue.graph import ops
from bittrue.graph.ops import UNSIGNED_OFFSET, Value


def _times_factor(builder: IntegerBuilder, x: str, shape: tuple[int, ...], line: tables.Line) -> str:
    """As a depthwise convolution whose weights are all 1."""
    channels, *sizes = shape
    ones = builder.constant(np.ones((channels, 1, *[1] * len(sizes))), np.int8)
    zero_points = (line.input_zero, line.output_zero)
    inputs = kernel_forms.qlinear_conv_inputs(
        builder, x, zero_points, (ones, builder.constant(0, np.int8)), np.array([line.factor])
    )
    return builder.node("QLinearConv", *inputs, group=channels)


def _channels_last(builder: IntegerBuilder, x: str, rank: int) -> str:
    """As the runtime's kernels hold an image, so that it cancels this with their own transposition."""
    return builder.transpose(x, 0, *range(2, rank + 1), 1) if rank > 1 else x


def _channels_first(builder: IntegerBuilder, x: str, rank: int) -> str:
    return builder.transpose(x, 0, rank, *range(1, rank)) if rank > 1 else x


def take(builder: IntegerBuilder, op: ops.Take, result: Value, x: Stored) -> Stored | None:
    """With the channels last, Gather copies whole pixels."""
    rank = len(result.shape)
    if op.axis == 0 or op.as_slice is not None:
        return None
    y = builder.move(replace(op, axis=op.axis - 1), _channels_last(builder, x.name, rank), dtype=x.dtype)
    return Stored(_channels_first(builder, y, rank), result, x.dtype, x.offset)


def _looked_up(builder: IntegerBuilder, x: str, shape: tuple[int, ...], entries: np.ndarray) -> str:
    """GatherElements is several times as fast as Gather, but needs a flat index."""
    index = builder.cast(builder.reshape(_channels_last(builder, x, len(shape)), (-1,)), np.int32)
    y = builder.node("GatherElements", builder.constant(entries, np.uint8), index)
    return _channels_first(builder, builder.reshape(y, (-1, *shape[1:], *shape[:1])), len(shape))


def table(builder: IntegerBuilder, op: ops.Table, result: Value, x: Stored) -> Stored | None:
    """From a byte to a byte. Most tables only clamp, or change the scale."""
    if not (x.value.is_byte and result.is_byte and len(op.values) == 256 and op.first == np.iinfo(x.value.dtype).min):
        return None
    y = builder.convert(x, np.uint8, -op.first)
    offset = UNSIGNED_OFFSET if result.dtype == "int8" else 0
    entries = (op.values.astype(np.int16) + offset).astype(np.uint8)
    unclamped = np.arange(256, dtype=np.uint8)
    low, high = int(entries.min()), int(entries.max())
    if not np.array_equal(unclamped.clip(low, high), entries):
        line = tables.as_line(entries) if len(result.shape) > 1 else None
        if line is None:
            return Stored(_looked_up(builder, y, result.shape, entries), result, np.uint8, offset)
        y, unclamped = _times_factor(builder, y, result.shape, line), line.results()
    if not np.array_equal(unclamped, entries):
        y = builder.clip(y, low, high, np.uint8)
    return Stored(y, result, np.uint8, offset)


def _two_bytes(op: ops.Table, result: Value, x: Stored) -> tuple[Stored, Stored] | None:
    """The operands of an index that is `high * 256 + low`, in a table of bytes that has a row for each `high`."""
    if x.op != ops.Elementwise("add", broadcasts=True) or len(x.operands) != 2 or result.dtype != "int8":
        return None
    shifted, low = x.operands
    if shifted.op != ops.Rescale(left_shift=8) or op.first != LOWEST * 256 + LOWEST:
        return None
    (high,) = shifted.operands
    return (high, low) if high.value.dtype == low.value.dtype == "int8" else None


def table_of_sums(builder: IntegerBuilder, op: ops.Table, result: Value, x: Stored) -> Stored | None:
    """A table of two bytes that adds or subtracts their real values, and may clamp the result."""
    operands = _two_bytes(op, result, x)
    if operands is None or len(op.values) != 256 * 256:
        return None
    entries = (op.values.astype(np.int16) + UNSIGNED_OFFSET).astype(np.uint8).reshape(256, 256)
    form = tables.as_sum(entries, operands[0].value, operands[1].value, result)
    return (
        None
        if form is None
        else kernel_forms.clamped(builder, kernel_forms.summed(builder, form, *operands), result.range, result)
    )


def table_of_two(builder: IntegerBuilder, op: ops.Table, result: Value, x: Stored) -> Stored | None:
    operands = _two_bytes(op, result, x)
    if operands is None:
        return None
    high, low = (builder.convert(operand, np.int32, UNSIGNED_OFFSET) for operand in operands)
    index = builder.node("Add", builder.node("Mul", high, builder.constant(256, np.int32)), low)
    entries = op.values.astype(np.int16) + UNSIGNED_OFFSET
    return Stored.unsigned(_looked_up(builder, index, result.shape, entries), result)
