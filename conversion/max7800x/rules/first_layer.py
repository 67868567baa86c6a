"""A first convolution of any kernel and stride, as one that the chip has, on an input that `encode` rearranges.

Each axis of the padded input is split into planes, which become further channels. The plane with offset `o` holds the
values at `o`, `o + stride`, `o + 2 * stride` and so on. A tap at distance `d` from the kernel's start then becomes tap
`d // stride % side` of a kernel with `side` taps and stride 1, on the plane whose offset is the rest of that distance.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from bittrue.conversion.float_graph.nodes import KIND_BY_SPATIAL_AXES, Node, Weighted
from bittrue.conversion.from_torch.arguments import ConvArguments, has_padding
from bittrue.conversion.from_torch.node_builder import NodeBuilder
from bittrue.conversion.max7800x.rules import spatial
from bittrue.files import sizes_text
from bittrue.files.values import Array, Shape
from bittrue.graph import ops


class _SplitAxis(NamedTuple):
    positions: Array  # (plane, index in the plane): where the value lies along the padded input's axis
    plane_of_tap: Array  # for each of the original taps
    new_tap: Array  # likewise


def _split_axes(conv: ConvArguments, result_sizes: Shape, side: int) -> list[_SplitAxis]:
    split_axes = []
    for taps, dilation, stride, result_size in zip(conv.weight.shape[2:], conv.dilation, conv.stride, result_sizes):
        distances = np.arange(taps) * dilation
        new_tap = distances // stride % side
        plane_offsets, plane_of_tap = np.unique(distances - stride * new_tap, return_inverse=True)
        plane_length = result_size + side - 1
        positions = np.add.outer(plane_offsets, stride * np.arange(plane_length))
        split_axes.append(_SplitAxis(positions, plane_of_tap, new_tap))
    return split_axes


def _rearranged_input(builder: NodeBuilder, conv: ConvArguments, split_axes: list[_SplitAxis]) -> Node:
    """Glue that gives the shape (channels times planes, *plane lengths)."""
    node = conv.operand
    channels, *sizes = node.shape
    plane_counts, lengths = zip(*(axis.positions.shape for axis in split_axes))
    widths = tuple(
        (before, max(int(axis.positions.max()) + 1 - before - size, 0))
        for (before, _), axis, size in zip(conv.widths, split_axes, sizes)
    )
    if has_padding(widths):
        node = builder.glue(ops.Pad(((0, 0), *widths)), node)
    node = spatial.take(builder, node, [axis.positions.ravel().tolist() for axis in split_axes])
    if len(split_axes) == 2 and plane_counts[1] > 1:  # the planes of the columns go ahead of the rows
        node = builder.reshape(node, (channels * plane_counts[0], lengths[0], plane_counts[1], lengths[1]))
        node = builder.glue(ops.Transpose((0, 2, 1, 3)), node)
    return builder.reshape(node, (channels * math.prod(plane_counts), *lengths))


def _rearranged_weight(weight: Tensor, split_axes: list[_SplitAxis], side: int) -> Tensor:
    plane_counts = [len(axis.positions) for axis in split_axes]
    rearranged = weight.new_zeros(*weight.shape[:2], *plane_counts, *[side] * len(split_axes))
    for old_taps in np.ndindex(*weight.shape[2:]):
        planes = [int(axis.plane_of_tap[tap]) for axis, tap in zip(split_axes, old_taps)]
        new_taps = [int(axis.new_tap[tap]) for axis, tap in zip(split_axes, old_taps)]
        source: tuple[Any, ...] = (..., *old_taps)
        destination: tuple[Any, ...] = (..., *planes, *new_taps)
        rearranged[destination] = weight[source]
    return rearranged.flatten(1, 1 + len(split_axes))


def on_rearranged_input(builder: NodeBuilder, conv: ConvArguments) -> Node:
    """Add the glue and the layer. Of the chip's kernels, the one for which the host loads the fewest values is used."""
    result_sizes = builder.result_shape[1:]
    axes = len(result_sizes)

    def values_to_load(side: int) -> int:
        return math.prod(axis.positions.size for axis in _split_axes(conv, result_sizes, side))

    side = min(spatial.device_of(builder).conv2d_kernels, key=values_to_load)
    split_axes = _split_axes(conv, result_sizes, side)
    operand = _rearranged_input(builder, conv, split_axes)
    weight = _rearranged_weight(conv.weight, split_axes, side)
    builder.note(
        f"its kernel becomes {sizes_text((side,) * axes)}, on an input of {sizes_text(operand.shape)}. "
        f"The host then loads {math.prod(operand.shape) / math.prod(conv.operand.shape):.2g} times as many values, "
        f"and the layer has {weight.numel() / conv.weight.numel():.2g} times as many weights"
    )
    kind = KIND_BY_SPATIAL_AXES[axes]
    return builder.add(Weighted, [operand], builder.result_shape, kind=kind, weight=weight, bias=conv.bias)
