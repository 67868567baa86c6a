"""The layers of a description that is being planned."""

import math
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from bittrue.files import MismatchError
from bittrue.files.values import Shape
from bittrue.graph import ops


class NoFitError(MismatchError):
    """The subject is the layer that stands in the way."""

    def __init__(self, layer: str, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy, layer)

    def __str__(self) -> str:
        return f"{self.subject}: {self.cause} {self.remedy} Nothing was written."


def image(shape: Shape) -> Shape:
    return (*shape, 1, 1)[:3] if len(shape) <= 3 else shape


def passes(channels: int) -> int:
    return math.ceil(channels / 64)


def width(channels: int) -> int:
    """The processors that so many channels take."""
    return channels if channels <= 64 else 4 * math.ceil(channels / passes(channels) / 4)


@dataclass(frozen=True)
class Reading:
    """What a layer does ahead of its weights. Several sources are operands, or else are concatenated."""

    sources: tuple["Entry", ...]
    shape: Shape  # of an operand, after cropping and reshaping
    eltwise: str | None = None
    crop: Shape = (0, 0)
    is_reshaped: bool = False
    pool: ops.Pool | None = None  # on two axes
    pool_first: bool = True

    @property
    def result(self) -> Shape:
        return self.pool.infer(ops.Value(self.shape)).shape if self.pool else self.shape

    @property
    def operands(self) -> int:
        return len(self.sources) if self.eltwise else 1

    @property
    def is_plain(self) -> bool:
        return len(self.sources) == 1 and not (self.pool or self.is_reshaped)

    @property
    def has_holes(self) -> bool:
        return len(self.sources) > self.operands and bool(self.sources[0].shape[0] % 4)


@dataclass(eq=False)
class Entry:
    """A layer, or the network's input, which has no sources."""

    name: str
    reading: Reading
    shape: Shape
    op: ops.Weighted | None = None
    weights: Hashable = None  # the same for layers with equal weights
    reason: str = ""  # why it was added to the model's
    is_output: bool = False
    exponent: int = 0

    @property
    def whole(self) -> Reading:
        return Reading((self,), self.shape)

    @property
    def is_input(self) -> bool:
        return not self.reading.sources

    @property
    def is_wide(self) -> bool:
        return self.op is not None and self.op.rescale is None

    @property
    def is_depthwise(self) -> bool:
        return getattr(self.op, "groups", 1) > 1

    @property
    def flattens(self) -> bool:
        return isinstance(self.op, ops.Linear) and self.reading.result[1:] != (1, 1)

    @property
    def fold(self) -> int:
        return fold_of(self.op)

    def make_identity(self, reason: str, activation: bool = False) -> None:
        """Weights of 2 bits take the least room that holds a 1."""
        channels = self.shape[0]
        self.op = ops.Conv(
            weight=np.eye(channels, dtype=np.int8)[..., None, None],
            bias=None,
            weight_bits=2,
            rescale=ops.Rescale.from_shift(7, "relu" if activation else None),
            stride=(1, 1),
            padding=((0, 0), (0, 0)),
            dilation=(1, 1),
        )
        self.weights, self.reason = ("identity", channels), f"an identity, as {reason}"


def is_1d(op: ops.Op | None) -> bool:
    return isinstance(op, ops.Conv) and len(op.kernel) == 1


def fold_of(op: ops.Op | None) -> int:
    """The dilation of a Conv1d that is too long to be written out, and runs as a Conv2d on rows of that length."""
    return op.dilation[0] if isinstance(op, ops.Conv) and is_1d(op) and (op.kernel[0] - 1) * op.dilation[0] > 8 else 0
