"""The planner's data model: the layers of the description that is being planned.

One layer of the chip does up to three things. It reads one or more stored tensors, it may pool them and combine them
element-wise, and it may apply weights. `LayerInput` holds the first two, and `PlannedLayer` adds the third. A layer
without weights is a *passthrough* layer.

Every layer stores exactly one tensor, so a `PlannedLayer` also stands for its result. The network's input is a
`PlannedLayer` too, which reads nothing. All shapes are (channels, rows, columns).
"""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from bittrue.exporter.description.chip import LANES
from bittrue.files.values import Shape
from bittrue.graph import ops

_MOST_1D_TAPS = 9
_IDENTITY_BITS = 2  # the fewest that hold a weight of 1
_IDENTITY_SHIFT = 7  # undoes the chip's division by 128


@dataclass(frozen=True)
class LayerInput:
    """What a layer does before its weights. Several sources are the operands of `eltwise`, or else are concatenated."""

    sources: tuple["PlannedLayer", ...]
    shape: Shape  # of one operand or of the concatenation, after cropping and reshaping, and before pooling
    eltwise: str | None = None
    crop: Shape = (0, 0)  # the rows that are dropped at the start and at the end
    is_reshaped: bool = False  # a crop counts as a reshape
    pool: ops.Pool | None = None  # always on two axes
    pool_first: bool = True  # whether each operand is pooled, and not the element-wise result

    @property
    def channels(self) -> int:
        return self.shape[0]

    @property
    def pooled_shape(self) -> Shape:
        return self.pool.infer(ops.Value(self.shape)).shape if self.pool else self.shape

    @property
    def operands(self) -> int:
        return len(self.sources) if self.eltwise else 1

    @property
    def is_plain(self) -> bool:
        """Whether it is one stored tensor, as it is."""
        return len(self.sources) == 1 and not self.pool and not self.is_reshaped

    @property
    def has_holes(self) -> bool:
        """Whether it concatenates parts that do not fill their instances, which leaves unused processors between."""
        is_concatenation = len(self.sources) > 1 and not self.eltwise
        return is_concatenation and self.sources[0].channels % LANES != 0


@dataclass(eq=False)  # two layers are the same only if they are one object
class PlannedLayer:
    name: str
    input: LayerInput
    shape: Shape  # of its result
    op: ops.Weighted | None = None  # None for a passthrough layer
    weights_key: Hashable = None  # equal for layers that can share their weights
    why_added: str = ""  # empty for a layer that the model has itself
    is_output: bool = False
    final_exponent: int = 0  # the host multiplies an output by 2 to this power

    @property
    def channels(self) -> int:
        return self.shape[0]

    @property
    def as_input(self) -> LayerInput:
        """The input of a layer that reads this one's result as it is."""
        return LayerInput((self,), self.shape)

    @property
    def is_network_input(self) -> bool:
        return not self.input.sources

    @property
    def is_wide(self) -> bool:
        """Whether it writes its 32-bit accumulators."""
        return self.op is not None and self.op.rescale is None

    @property
    def is_depthwise(self) -> bool:
        return is_depthwise(self.op)

    @property
    def flattens(self) -> bool:
        return isinstance(self.op, ops.Linear) and self.input.pooled_shape[1:] != (1, 1)

    @property
    def folded_row_length(self) -> int:
        return folded_row_length(self.op)

    @property
    def is_folded(self) -> bool:
        return self.folded_row_length > 0

    @property
    def writes_leading_junk(self) -> bool:
        """A folded kernel of 3 taps writes a row of junk before its output."""
        return self.is_folded and isinstance(self.op, ops.Conv) and self.op.kernel == (3,)

    def make_identity(self, reason: str, relu: bool = False) -> None:
        """Turn a passthrough layer into a 1x1 convolution that changes no value, and has fewer restrictions."""
        self.op = ops.Conv(
            weight=np.eye(self.channels, dtype=np.int8)[..., None, None],
            bias=None,
            weight_bits=_IDENTITY_BITS,
            rescale=ops.Rescale.from_shift(_IDENTITY_SHIFT, "relu" if relu else None),
            stride=(1, 1),
            padding=((0, 0), (0, 0)),
            dilation=(1, 1),
        )
        self.weights_key = ("identity", self.channels)
        self.why_added = f"an identity, as {reason}"


def is_conv1d(op: ops.Op | None) -> bool:
    return isinstance(op, ops.Conv) and len(op.kernel) == 1


def is_depthwise(op: ops.Op | None) -> bool:
    return isinstance(op, ops.Convolution) and op.groups > 1


def has_binary_weights(op: ops.Weighted) -> bool:
    """Whether one bit stands for -1 and +1. Otherwise it stands for -1 and 0."""
    return op.weight_bits == 1 and bool(op.weight.max() > 0)


def dilated_taps(conv1d: ops.Conv) -> int:
    """The length of its kernel, with zeros written out between the taps."""
    return (conv1d.kernel[0] - 1) * conv1d.dilation[0] + 1


def folded_row_length(op: ops.Op | None) -> int:
    """A Conv1d that is too long to be written out is *folded*: it runs as a 3x3 Conv2d, on rows of its dilation.

    Returns that dilation, or 0 for an operation that is not folded.
    """
    if isinstance(op, ops.Conv) and is_conv1d(op) and dilated_taps(op) > _MOST_1D_TAPS:
        return op.dilation[0]
    return 0
