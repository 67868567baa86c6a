"""The bodies of the layers that take several operations.

The TFLite importer and the reader of stored graphs of format 1 both build them here, so the two always agree. The
native engine recognizes these shapes and runs each as one kernel.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from bittrue.files.values import Shape
from bittrue.graph import ops
from bittrue.graph.ops.elementwise import ElementwiseKind

SUM_HEADROOM_BITS = 20  # the operands of a sum are shifted left by so many, so that rescaling them loses little
INT16_SUM_HEADROOM_BITS = 15


class Body(Protocol):
    """A layer that is being built."""

    def add(self, op: ops.Op, *inputs: str) -> str: ...


def scaled_sum(
    body: Body,
    kind: ElementwiseKind,
    operands: Sequence[str],
    zeros: Sequence[int],
    multipliers: Sequence[ops.Multiplier],
    output: ops.Rescale,
    headroom: int = SUM_HEADROOM_BITS,
) -> str:
    """Bring each operand to a common scale, add or subtract them, and rescale the result."""
    terms = []
    for operand, zero, multiplier in zip(operands, zeros, multipliers, strict=True):
        terms.append(body.add(ops.Rescale(multiplier, input_zero=zero, left_shift=headroom), operand))
    total = body.add(ops.Elementwise(kind, broadcasts=True), *terms)
    return body.add(output, total)


def scaled_product(body: Body, operands: Sequence[str], zeros: Sequence[int], output: ops.Rescale) -> str:
    product = body.add(ops.Elementwise("mul", tuple(zeros), broadcasts=True), *operands)
    return body.add(output, product)


def prelu(
    body: Body,
    operands: Sequence[str],
    zeros: Sequence[int],
    positive: ops.Multiplier,
    negative: ops.Rescale,
    limits: ops.Range = ops.INT8_RANGE,
) -> str:
    """The sum of the rescaled positive part of x and of its negative part times the slopes. One of the two is zero.

    `negative` also has the result's zero point and clamp. `limits` are those of the type of x.
    """
    x, slopes = operands
    positive_part = body.add(ops.Clamp(zeros[0], limits[1]), x)
    negative_part = body.add(ops.Clamp(limits[0], zeros[0]), x)
    above = body.add(ops.Rescale(positive, input_zero=zeros[0]), positive_part)
    below = scaled_product(body, (negative_part, slopes), zeros, replace(negative, clamp=None))
    return body.add(ops.Elementwise("add", clamp=negative.clamp, broadcasts=True), above, below)


def extremum(body: Body, kind: ElementwiseKind, operands: Sequence[str]) -> str:
    """The maximum or minimum of the stored integers, whatever their scales are."""
    return body.add(ops.Elementwise(kind, broadcasts=True), *operands)


def mean(body: Body, x: str, axes: Shape, input_zero: int, output: ops.Rescale) -> str:
    """The multiplier of `output` includes the division by the number of values."""
    total = body.add(ops.Reduce(axes, input_zero), x)
    return body.add(output, total)


def pooling(body: Body, x: str, pool: ops.Pool, clamp: ops.Range, limits: ops.Range = ops.INT8_RANGE) -> str:
    if not any(before or after for before, after in pool.padding):
        pool = replace(pool, padding=())
    pooled = body.add(pool, x)
    return pooled if clamp == limits else body.add(ops.Clamp(*clamp), pooled)
