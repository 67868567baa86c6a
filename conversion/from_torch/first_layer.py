"""A first convolution of any kernel and stride, as one that the chip has on an input that `encode` lays out.

Along an axis, plane `o` holds the padded input's values `o`, `o + stride`, and so on. A kernel of `side` taps then
finds the original's tap `t` at its own tap `t // stride % side`, in the plane `t` less `stride` times that.
"""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from bittrue.conversion.float_graph.nodes import KINDS, Node, Weighted
from bittrue.conversion.from_torch.node_builder import Builder, Widths
from bittrue.files import sizes_text
from bittrue.files.values import Array, Shape
from bittrue.graph import ops


def _planes(taps: int, gap: int, step: int, side: int) -> tuple[Array, Array, Array]:
    """The planes, and for each of the original's taps its plane among those and its new tap."""
    at = np.arange(taps) * gap
    new = at // step % side
    planes, which = np.unique(at - step * new, return_inverse=True)
    return planes, which, new


def laid_out(
    build: Builder, x: Node, weight: Tensor, bias: Tensor | None, widths: Widths, stride: Shape, dilation: Shape
) -> Node:
    sizes, axes, before = build.shape[1:], len(stride), math.prod(x.shape)

    def layout(side: int) -> Sequence[tuple[Array, Array, Array]]:
        return [_planes(*axis, side) for axis in zip(weight.shape[2:], dilation, stride)]

    def values(side: int) -> int:
        return math.prod(len(planes) * (size + side - 1) for (planes, _, _), size in zip(layout(side), sizes))

    side = min(build.device.conv2d_kernels, key=values)
    axis_layouts = layout(side)
    counts, lengths = [len(planes) for planes, _, _ in axis_layouts], [size + side - 1 for size in sizes]
    picks = [
        np.add.outer(planes, step * np.arange(n)) for (planes, _, _), step, n in zip(axis_layouts, stride, lengths)
    ]
    room = [
        (lead, max(int(own.max()) + 1 - lead - size, 0)) for (lead, _), own, size in zip(widths, picks, x.shape[1:])
    ]
    x = build.glue(ops.Pad(((0, 0), *room)), x) if any(map(any, room)) else x
    x = build.take(x, [own.ravel().tolist() for own in picks])
    if axes == 2 and counts[1] > 1:
        x = build.reshape(x, (x.shape[0] * counts[0], lengths[0], counts[1], lengths[1]))
        x = build.glue(ops.Transpose((0, 2, 1, 3)), x)
    x = build.reshape(x, (weight.shape[1] * math.prod(counts), *lengths))

    spread = weight.new_zeros(*weight.shape[:2], *counts, *[side] * axes)
    for index, tap in enumerate(np.ndindex(*weight.shape[2:])):
        planes, taps = zip(*((int(which[at]), int(new[at])) for (_, which, new), at in zip(axis_layouts, tap)))
        spread.flatten(2)[:, :, int(np.ravel_multi_index(planes + taps, spread.shape[2:]))] = weight.flatten(2)[
            :, :, index
        ]
    build.note(
        f"encode lays out its input as {sizes_text(x.shape)}, for a kernel of {sizes_text((side,) * axes)}. "
        f"The host then loads {math.prod(x.shape) / before:.2g} times the values, and the layer has "
        f"{spread.numel() / weight.numel():.2g} times the weights"
    )
    return build.add(Weighted, [x], build.shape, kind=KINDS[axes], weight=spread.flatten(1, 1 + axes), bias=bias)
