"""Tensors that model code fills piece by piece: `out = torch.zeros(...)`, then `out[:, :, i::2] = part`."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from bittrue.graph.ops import Int64Array
from bittrue.layers.capture.movement import indexes_every_input
from bittrue.layers.capture.tracing import Ref, Step

BLANKS = frozenset(["zeros_like", "new_zeros"])
_ZERO = -1


@dataclass(frozen=True)
class Buffer:
    parts: tuple[Ref, ...]
    # For each element of one input's tensor: its position among the parts, flattened and joined, or -1 for a zero.
    sources: Int64Array

    @classmethod
    def blank(cls, shape: tuple[int, ...]) -> "Buffer":
        return cls((), np.full(shape[1:], _ZERO))

    @classmethod
    def holding(cls, ref: Ref) -> "Buffer":
        return cls((ref,), np.arange(math.prod(ref.shape[1:])).reshape(ref.shape[1:]))

    def assigned(self, step: Step) -> "Buffer | None":
        """After a `__setitem__`. None unless each input's values go to the same places of its own tensor."""
        _, index, part = step.args
        shape = step.outputs[0].shape
        batch = shape[0]
        if not isinstance(part, Ref) or part.shape[:1] != (batch,) or not indexes_every_input(index, shape):
            return None
        part_size = math.prod(part.shape[1:])
        part_start = sum(math.prod(ref.shape[1:]) for ref in self.parts)

        # Make the same assignment with the part's positions in place of its values, to see where each one goes.
        written = torch.full(shape, _ZERO)
        written[index] = torch.arange(batch * part_size).reshape(part.shape)
        in_batch = written.numpy()
        input_starts = part_size * np.arange(batch).reshape(-1, *[1] * (in_batch.ndim - 1))
        in_own_input = np.where(in_batch == _ZERO, _ZERO, in_batch - input_starts)
        positions = in_own_input[0]
        if (in_own_input != positions).any() or in_own_input.max() >= part_size:
            return None
        return Buffer((*self.parts, part), np.where(positions == _ZERO, self.sources, positions + part_start))
