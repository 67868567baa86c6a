"""The reading rules for pooling that TFLite's operators do not do in one step: uneven windows, and any axes."""

import torch

from bittrue.conversion.float_graph.nodes import Node, Weighted
from bittrue.conversion.from_torch import arguments
from bittrue.conversion.from_torch.node_builder import NodeBuilder
from bittrue.conversion.tflite_micro.nodes import Builtin
from bittrue.graph import ops


def maximum_over(builder: NodeBuilder, operand: Node, axes: set[int]) -> Node:
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(operand.shape))
    return builder.add(Builtin, [operand], shape, kind="REDUCE_MAX", options={"axes": tuple(sorted(axes))})


def minimum_over(builder: NodeBuilder, operand: Node, axes: set[int]) -> Node:
    return builder.affine(maximum_over(builder, builder.affine(operand, gain=-1.0), axes), gain=-1.0)


def maxima_of_windows(builder: NodeBuilder, operand: Node, axis: int, windows: list[range]) -> Node:
    """The windows are copied side by side. A shorter one repeats its first value, which changes no maximum."""
    length = max(map(len, windows))
    indices = [index for window in windows for index in (*[window[0]] * (length - len(window)), *window)]
    copied = builder.glue(ops.Take(axis, tuple(indices)), operand)
    spatial_axes = len(operand.shape) - 1
    sizes = ops.resized((1,) * spatial_axes, axis - 1, length)
    options = {"window": sizes, "stride": sizes, "widths": ((0, 0),) * spatial_axes}
    shape = ops.resized(operand.shape, axis, len(windows))
    return builder.add(Builtin, [copied], shape, kind="MAX_POOL_2D", options=options)


def _means_of_windows(builder: NodeBuilder, operand: Node, axis: int, windows: list[range]) -> Node:
    """A linear layer along the axis. All weights of a window are equal, so their scale holds them exactly."""
    weight = torch.zeros(len(windows), operand.shape[axis])
    for row, window in zip(weight, windows):
        row[window.start : window.stop] = 1 / len(window)
    last = len(operand.shape) - 1
    order = tuple({axis: last, last: axis}.get(each, each) for each in range(last + 1))
    swapped = builder.glue(ops.Transpose(order), operand)
    shape = (*swapped.shape[:-1], len(windows))
    means = builder.add(Weighted, [swapped], shape, kind="Linear", weight=weight, role="gain")
    return builder.glue(ops.Transpose(order), means)


def uneven_adaptive_pool(builder: NodeBuilder) -> Node:
    """The windows are rectangles, so the axes can be pooled one after the other."""
    pool = maxima_of_windows if arguments.pool_kind(builder) == "max" else _means_of_windows
    builder.note("its windows differ, so it pools one axis at a time")
    node = builder.operand
    for axis, (size, count) in enumerate(zip(node.shape, builder.result_shape)):
        if size != count:
            node = pool(builder, node, axis, arguments.adaptive_windows(size, count))
    return node
