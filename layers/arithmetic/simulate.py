"""Simulate mode: the chip's integers, held in float tensors."""

import functools
import math

import torch
from torch import Tensor

from bittrue.files.values import HIGHEST, LOWEST
from bittrue.graph import ops
from bittrue.layers.arithmetic import kernels
from bittrue.precision.straight_through import straight_through

_PIECE_VALUES = 2**20
_FEWEST_ROWS = 2


def pool(op: ops.Pool, x: Tensor) -> Tensor:
    if op.kind == "avg":
        return straight_through(kernels.mean_pool(op, x), functools.partial(kernels.round_mean, op))
    # One pass an axis is several times faster than torch's max pooling, which also finds indices.
    for axis in range(-len(op.window), 0):
        x = functools.reduce(torch.maximum, kernels.taps(op, x, axis))
    return x if op.area > 1 else x.clone(memory_format=torch.contiguous_format)


class PreparedWeights:
    """A layer's parameters with the scaling and the rounding offset folded in.

    Both are powers of two, so the sums are as exact as those of the integers themselves. That is certain in float32
    while the accumulator's bound is within 2**24, and otherwise they are taken in float64.
    """

    def __init__(
        self, op: ops.Weighted, weight: Tensor, sources: list[Tensor], key: object, input_magnitude: int
    ) -> None:
        self._step = op.rescale
        self._outputs = len(op.weight)
        self._key = key
        self._sources = [source.detach().clone() for source in sources]
        self._fits = op.fits_float32(input_magnitude)
        self._on_cpu = weight.device.type == "cpu"
        self._dtype = torch.float32 if self._fits and self._on_cpu else torch.float64
        if not self._on_cpu:
            kernels.require_float64(weight)
        self._scale = 2.0**-self._step.dropped_bits if self._step else 1.0
        offsets = torch.from_numpy(op.offsets + (self._step.half if self._step else 0))
        self._weight = weight.to(self._dtype) * self._scale
        self._bias = offsets.to(self._weight) * self._scale

    def still_holds(self, sources: list[Tensor], key: object) -> bool:
        """Compares values, since a write through `.data` or NumPy leaves no other trace."""
        pairs = zip(sources, self._sources)
        alike = key == self._key and len(sources) == len(self._sources)
        return alike and all(new.device == old.device and torch.equal(new, old) for new, old in pairs)

    def _sums(self, op: kernels.Operation, x: Tensor) -> Tensor:
        y = kernels.apply_weights(op, x.to(self._dtype), self._weight, self._bias)
        if self._on_cpu:
            return y
        # cuDNN may transform the sums; in float64 that errs by far less than one step.
        return straight_through(y, lambda sums: (sums / self._scale).round() * self._scale)

    def _finish(self, y: Tensor, into: Tensor | None = None) -> Tensor:
        step = self._step
        if step is None:
            return (y.float() if self._fits else y).contiguous() if into is None else into.copy_(y)
        if y.requires_grad:
            y = straight_through(y, torch.floor).clamp(*step.limits).float()
            return (y.abs() if step.activation == "abs" else y).contiguous()
        y = y.floor_().float()
        y = torch.clamp(y, *step.limits, out=y if into is None else into)
        return (y.abs_() if step.activation == "abs" else y).contiguous()

    def __call__(self, op: kernels.Operation, x: Tensor, pooling: ops.Pool | None) -> Tensor:
        """A large batch goes a piece at a time: fresh pages for its intermediates cost more than the arithmetic."""

        def sums(piece: Tensor) -> Tensor:
            return self._sums(op, pool(pooling, piece) if pooling else piece)

        growth = max(1, self._outputs // x.shape[1]) if x.ndim == self._weight.ndim > 2 else 0
        rows = max(_FEWEST_ROWS, _PIECE_VALUES // max(1, growth * math.prod(x.shape[1:])))
        with kernels.plain_sums(x):
            if not growth or len(x) <= rows or x.requires_grad or not self._on_cpu:
                return self._finish(sums(x))
            first = self._finish(sums(x[:rows]))
            y = first.new_empty(len(x), *first.shape[1:])
            y[:rows] = first
            for piece, into in zip(x[rows:].split(rows), y[rows:].split(rows)):
                self._finish(sums(piece), into)
            return y


def combine(op: ops.Elementwise, operands: tuple[Tensor, ...]) -> Tensor:
    if op.kind in ("add", "sub"):
        return functools.reduce(torch.add if op.kind == "add" else torch.sub, operands).clamp(LOWEST, HIGHEST)
    bytes_ = (operand.round().clamp(LOWEST, HIGHEST).to(torch.int8) for operand in operands)
    return functools.reduce(torch.bitwise_xor if op.kind == "xor" else torch.bitwise_or, bytes_).to(operands[0].dtype)
