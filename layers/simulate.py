"""Simulate mode: the chip's integers, held in float tensors."""

import functools

import torch
from torch import Tensor

from bittrue.graph import ops
from bittrue.layers import kernels
from bittrue.precision.straight_through import straight_through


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
        self._step = op.requantize
        self._key, self._sources = key, [source.detach().clone() for source in sources]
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
        return (
            key == self._key
            and len(sources) == len(self._sources)
            and all(new.device == old.device and torch.equal(new, old) for new, old in zip(sources, self._sources))
        )

    def __call__(self, op: kernels.Operation, x: Tensor) -> Tensor:
        with kernels.plain_sums(x):
            y = kernels.apply_weights(op, x.to(self._dtype), self._weight, self._bias)
        if not self._on_cpu:  # cuDNN may transform the sums; in float64 that errs by far less than one step
            y = straight_through(y, lambda sums: (sums / self._scale).round() * self._scale)
        if self._step is None:
            return (y.float() if self._fits else y).contiguous()
        if y.requires_grad:
            y = straight_through(y, torch.floor).clamp(*self._step.limits)
        else:
            y.floor_().clamp_(*self._step.limits)
        return (y.abs() if self._step.activation == "abs" else y).float().contiguous()


def combine(op: ops.Eltwise, operands: tuple[Tensor, ...]) -> Tensor:
    if op.kind in ("add", "sub"):
        return functools.reduce(torch.add if op.kind == "add" else torch.sub, operands).clamp(-128, 127)
    bytes_ = (operand.round().clamp(-128, 127).to(torch.int8) for operand in operands)
    return functools.reduce(torch.bitwise_xor if op.kind == "xor" else torch.bitwise_or, bytes_).to(operands[0].dtype)
