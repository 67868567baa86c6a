"""Each operation that the kernels have, as their steps. A rule raises Lacking for a case that they have not."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from bittrue.graph import int8_ops, ops
from bittrue.graph.graph import Node
from bittrue.simulator.engines.native import moving, products, scaling
from bittrue.simulator.engines.native.paths import kernels
from bittrue.simulator.engines.native.program import Lacking
from bittrue.simulator.engines.native.scaling import Scaling, Sums
from bittrue.simulator.engines.native.tensors import VECTOR, Tensors, clamp, is_byte
from bittrue.simulator.engines.native.views import View, allocated, grid, rounded_up

_LARGEST_DIVISOR = 2**16  # that kernels/pooling.h divides by exactly
_HEADROOM = 20  # bits that tflite-micro gives the operands of a sum


def _firsts(x: View, axis: int) -> View:
    """The first byte of each run along an axis."""
    return x.sliced(axis, 0, 1)


def _reshape(build: Tensors, node: Node, op: ops.Op) -> View:
    x = build.view(node.inputs[0])
    found = x.reshaped(node.value.shape) or moving.dense(build, x).reshaped(node.value.shape)
    assert found
    return found


def _take(build: Tensors, node: Node, op: ops.Take) -> View:
    x = build.view(node.inputs[0])
    if span := op.as_slice:
        return x.sliced(op.axis, span.start, len(op.indices), span.step)
    axis = build.bytes_of(node.inputs[0]).inner_axis
    y = build.result(node, axis, 1, x.offset)
    is_run = axis != op.axis and x.is_dense_along(axis)
    source, target = (_firsts(view, axis) if is_run else view for view in (x, y))
    places = source.positions().reshape(source.shape).take(op.indices, op.axis)
    sources = build.items(x.buffer, places.ravel())
    build.add("copy", 4, source=x.buffer, source_items=sources, target=target, length=y.shape[axis] if is_run else 1)
    return y


def _concat(build: Tensors, node: Node, op: ops.Concat) -> View:
    parts = [*map(build.bytes_of, node.inputs)]
    y, start = build.result(node, max(parts, key=lambda x: x.shape[op.axis]).inner_axis, 1), 0
    for x in parts:
        moving.copy(build, x, y.sliced(op.axis, start, x.shape[op.axis]))
        start += x.shape[op.axis]
    return y


def _pad(build: Tensors, node: Node, op: ops.Op) -> View:
    x = build.bytes_of(node.inputs[0])
    return moving.arranged(build, x, x.inner_axis, moving.padding_of(op))


def _constant(build: Tensors, node: Node, op: int8_ops.Constant) -> View:
    y = allocated(op.values.shape, op.values.ndim - 1, moving.offset_for(node.value.low))
    table = build.constant(op.values.astype(np.int64) + y.offset, np.uint8)
    build.add("constant", op.values.size / 32, target=replace(y, shape=()), table=table, length=op.values.size)
    return y


def _quantize(build: Tensors, node: Node, op: int8_ops.Quantize) -> View:
    scale = build.constant(op.result.scale, np.float32)
    return build.load(node.inputs[0], node.value, "quantize", op.result.zero_point, table=scale)


def _by_runs(build: Tensors, node: Node, axis: int | None = None) -> tuple[View, View, dict[str, Any]]:
    """The operand, the result, and the fields of a step that takes one to the other along an axis."""
    x = build.bytes_of(node.inputs[0])
    axis = x.inner_axis if axis is None else axis
    x, y = moving.arranged(build, x, axis), build.result(node, axis, 1)
    return x, y, {"source": _firsts(x, axis), "target": _firsts(y, axis), "length": x.shape[axis]}


def _table(build: Tensors, node: Node, op: int8_ops.Table) -> View:
    if not is_byte(node.value):
        raise Lacking
    x, y, fields = _by_runs(build, node)
    table = op.values.astype(np.int64).take(np.arange(256) - x.offset - op.first, mode="clip") + y.offset
    build.add("look_up", fields["length"], table=build.constant(table, np.uint8), **fields)
    return y


def _softmax(build: Tensors, node: Node, op: int8_ops.Softmax) -> View:
    if op.inverse is not None or node.value.low >= 0:
        raise Lacking
    _, y, fields = _by_runs(build, node, len(node.value.shape) - 1)
    table = build.constant(np.pad(op.exponentials, (0, 256 - len(op.exponentials))), np.int32)
    build.add("softmax", 50 + 6 * fields["length"], table=table, **fields, **clamp(node.value, y))
    return y


def _pool(build: Tensors, node: Node, op: ops.Pool | int8_ops.PaddedPool) -> View:
    pool, sizes = op if isinstance(op, ops.Pool) else op.pool, build.values[node.inputs[0]].shape[1:]
    x = moving.arranged(build, build.bytes_of(node.inputs[0]), 0, moving.padding_of(op), node.value.low)
    y, length = build.result(node, 0, offset=x.offset), rounded_up(x.shape[0], VECTOR)
    fields = {
        "source": replace(x, shape=y.shape[1:], strides=tuple(a * b for a, b in zip(x.strides[1:], pool.stride))),
        "target": _firsts(y, 0),
        "taps": build.constant(grid(pool.window, np.multiply(x.strides[1:], pool.dilation)), np.uint32),
        **{"count": pool.area, "length": length, **clamp(node.value, y)},
    }
    if pool.kind == "max":
        build.add("maximum", (pool.area + 2) * -(-length // 64), **fields)
        return y
    if pool.area > _LARGEST_DIVISOR:
        raise Lacking
    divisors = np.full(y.shape[1:], pool.area)
    if isinstance(op, int8_ops.PaddedPool):  # only what is no padding counts
        starts = (np.arange(n) * step - before for n, step, (before, _) in zip(y.shape[1:], pool.stride, op.padding))
        counts = ((at + window).clip(0, n) - at.clip(0, n) for at, window, n in zip(starts, pool.window, sizes))
        divisors = functools.reduce(np.multiply.outer, counts)
    rounds = pool.rounding or isinstance(op, int8_ops.PaddedPool)
    table = build.constant(np.stack([divisors, divisors // 2 * rounds], -1), np.int32)
    scales = _scales(build, scaling.unscaled(Sums(-pool.area * x.offset, 0, 0)))
    build.add("average", (pool.area + 16) * length / VECTOR, table=table, scales=scales, zero=y.offset, **fields)
    return y


def _scales(build: Tensors, *scalings: Scaling) -> int:
    return build.constant([x.spread(build.path.lanes) for x in scalings], np.uint32)


def _mean(build: Tensors, node: Node, op: int8_ops.Mean) -> View:
    x = build.bytes_of(node.inputs[0])
    kept = [axis for axis in range(len(x.shape)) if axis not in op.axes]
    if kept:  # otherwise, one lane does it all
        x = moving.arranged(build, x, axis := x.inner_axis if x.inner_axis in kept else kept[-1])
    y = build.result(node, axis := axis if kept else 0)
    taps = grid(*zip(*((x.shape[axis], x.strides[axis]) for axis in op.axes)))
    sums = Sums(-len(taps) * (x.offset + op.input_zero), -255 * len(taps), 255 * len(taps))
    scale, length = scaling.multiplied(sums, op.multiplier, node.value.zero_point + y.offset), y.shape[axis]
    build.add(
        "average",
        (len(taps) + 8) * -(-length // VECTOR),
        source=_firsts(replace(x, shape=y.shape), axis),
        target=_firsts(y, axis),
        taps=build.constant(taps, np.uint32),
        **{"count": len(taps), "length": length, "stages": scale.stages, "zero": scale.zero, **clamp(node.value, y)},
        scales=_scales(build, scale),
    )
    return y


def _scaled_operands(op: int8_ops.Binary, a: View, b: View, zero: int) -> list[Scaling]:
    """In the order that kernels/elementwise.h takes them."""
    operands = [Sums(-x.offset - own_zero, -255, 255) for x, own_zero in zip((a, b), op.zeros)]
    *own, last = op.multipliers
    if op.kind in ("add", "sub"):
        if any(x.shift > 0 for x in own):
            raise Lacking
        raised = [scaling.multiplied(x, m, 0, headroom=_HEADROOM) for x, m in zip(operands, own)]
        return [*raised, scaling.multiplied(Sums(0, -(2**29), 2**29), last, zero, fold=False)]
    results = [scaling.multiplied(Sums(0, -(255**2), 255**2), x, zero, fold=False) for x in (last, *own)]
    return [*map(scaling.unscaled, operands), *results]


def _binary(build: Tensors, node: Node, op: ops.Eltwise | ops.Clip | int8_ops.Binary) -> View:
    if len(node.inputs) > 2 or not is_byte(node.value):
        raise Lacking
    operands = [*map(build.bytes_of, node.inputs)]
    axis = max(operands, key=lambda x: math.prod(x.shape)).inner_axis
    for index, x in enumerate(operands):  # only the axis that is taken in vectors is broadcast by a copy
        x = moving.arranged(build, x.broadcast(ops.resized(x.shape, axis, node.value.shape[axis])), axis)
        operands[index] = x.broadcast(node.value.shape)
    a, b, y = operands[0], operands[-1], build.result(node, axis)
    kind: str = "max" if isinstance(op, ops.Clip) else op.kind  # of its one operand with itself, and clamped
    zero, cycles = y.offset, 4
    if isinstance(op, int8_ops.Binary) and op.multipliers:
        zero, cycles = zero + node.value.zero_point, 18
        kind, scalings = f"scaled_{kind}" if kind in ("add", "sub") else kind, _scaled_operands(op, a, b, zero)
    else:
        scalings = [scaling.unscaled(Sums(-x.offset, 0, 0)) for x in (a, b, y)]
    ends = {"source": _firsts(a, axis), "other": _firsts(b, axis), "target": _firsts(y, axis)}
    fields = {"operation": getattr(kernels, kind.upper()), "zero": zero, "length": y.shape[axis], **ends}
    build.add(
        "binary",
        cycles * -(-y.shape[axis] // VECTOR),
        scales=_scales(build, *scalings),
        **fields,
        **clamp(node.value, y),
    )
    return y


RULES: dict[type[ops.Op], Callable[[Tensors, Node, Any], View]] = {
    **dict.fromkeys((ops.Conv, ops.ConvTranspose, ops.Linear, int8_ops.ScaledSums), products.lower),
    **dict.fromkeys((ops.Pool, int8_ops.PaddedPool), _pool),
    **dict.fromkeys((ops.Eltwise, ops.Clip, int8_ops.Binary), _binary),
    **dict.fromkeys((ops.Reshape, int8_ops.Retype), _reshape),
    **dict.fromkeys((ops.Pad, int8_ops.Fill), _pad),
    ops.Transpose: lambda build, node, op: build.view(node.inputs[0]).transposed(op.order),
    ops.Take: _take,
    ops.Concat: _concat,
    int8_ops.Constant: _constant,
    int8_ops.Quantize: _quantize,
    int8_ops.Table: _table,
    int8_ops.Mean: _mean,
    int8_ops.Softmax: _softmax,
}
