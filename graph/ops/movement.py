"""The operations that only move values. Their results keep the operand's type, scale and zero point."""

from dataclasses import dataclass, replace

from bittrue.files.values import Shape
from bittrue.graph.ops.value import Op, Value
from bittrue.graph.ops.windows import Widths, padded_sizes


def resized(shape: Shape, axis: int, size: int) -> Shape:
    """The shape with another size on one axis."""
    return (*shape[:axis], size, *shape[axis + 1 :])


@dataclass(frozen=True)
class Reshape(Op):
    shape: Shape

    def infer(self, *inputs: Value) -> Value:
        return inputs[0].reshaped(self.shape)


@dataclass(frozen=True)
class Transpose(Op):
    order: Shape

    def infer(self, *inputs: Value) -> Value:
        (x,) = inputs
        return x.reshaped(tuple(x.shape[axis] for axis in self.order))


@dataclass(frozen=True)
class Take(Op):
    """Picks positions along one axis: a slice, a reversal, or the repeats of nearest upsampling."""

    axis: int
    indices: Shape

    @property
    def as_slice(self) -> slice | None:
        """The slice that picks the same, if the indices rise in even steps."""
        first, last = self.indices[0], self.indices[-1]
        step = self.indices[1] - first if len(self.indices) > 1 else 1
        is_even = step > 0 and self.indices == tuple(range(first, last + 1, step))
        return slice(first, last + 1, step) if is_even else None

    def infer(self, *inputs: Value) -> Value:
        (x,) = inputs
        return x.reshaped(resized(x.shape, self.axis, len(self.indices)))


@dataclass(frozen=True)
class Concat(Op):
    axis: int

    def infer(self, *inputs: Value) -> Value:
        first = inputs[0]
        shape = resized(first.shape, self.axis, sum(x.shape[self.axis] for x in inputs))
        low = min(x.low for x in inputs)
        high = max(x.high for x in inputs)
        if any(x.dtype != first.dtype for x in inputs):  # such as an activation beside a wide output
            return Value(shape, low, high)
        return replace(first, shape=shape, low=low, high=high)


@dataclass(frozen=True)
class Pad(Op):
    """Adds a constant before and after each axis. It is a stored integer, whatever the tensor's zero point is."""

    widths: Widths
    value: int = 0

    def infer(self, *inputs: Value) -> Value:
        (x,) = inputs
        shape = padded_sizes(x.shape, self.widths)
        return replace(x, shape=shape, low=min(x.low, self.value), high=max(x.high, self.value))


MOVES = (Reshape, Transpose, Take, Concat, Pad)
