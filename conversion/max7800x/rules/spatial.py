"""Padding, picking and pooling along the spatial axes, in the way that is cheapest on the chip."""

from collections.abc import Sequence

from bittrue.conversion.float_graph.nodes import Node, Pooling
from bittrue.conversion.from_torch.node_builder import NodeBuilder
from bittrue.conversion.max7800x.diagonal import can_pad_conv1d, diagonal_layer
from bittrue.graph import ops
from bittrue.graph.ops import Widths
from bittrue.targets.max7800x.devices import Device


def device_of(builder: NodeBuilder) -> Device:
    device = builder.graph.target
    assert isinstance(device, Device)
    return device


def pad(builder: NodeBuilder, node: Node, widths: Widths) -> Node:
    """Add zeros: by identity convolutions if all sides get the same few, and otherwise as glue."""
    device = device_of(builder)
    amounts = {side for width in widths for side in width}
    if amounts == {0}:
        return node
    chip_pads = len(widths) != 1 or can_pad_conv1d(node.shape[0], device.padded_conv1d_channels)
    if len(amounts) > 1 or max(amounts) not in device.conv2d_paddings or not chip_pads:
        return builder.glue(ops.Pad(((0, 0), *widths)), node)
    builder.note("its padding is added by an identity convolution, which costs a layer for each row")
    for _ in range(max(amounts)):
        node = diagonal_layer(node, f"{builder.name}_pad", builder.origin, padding=1)
        builder.graph.nodes.append(node)
    return node


def take(builder: NodeBuilder, node: Node, positions: Sequence[Sequence[int]]) -> Node:
    """Keep these positions of each spatial axis."""
    for axis, kept in enumerate(positions, 1):
        if list(kept) != list(range(node.shape[axis])):
            node = builder.glue(ops.Take(axis, tuple(kept)), node)
    return node


def pool(builder: NodeBuilder, node: Node, op: ops.Pool, suffix: str = "") -> Node:
    shape = op.infer(ops.Value(node.shape)).shape
    return builder.add(Pooling, [node], shape, suffix, op=op)


def subsample(builder: NodeBuilder, node: Node, positions: Sequence[range]) -> Node:
    """Like `take`, but by pooling with a window of 1 if every axis starts at 0 and has the same step."""
    # The step does not matter on an axis that keeps only one position.
    steps = {kept.step for kept in positions if len(kept) > 1} or {max(kept.step for kept in positions)}
    step = max(steps)
    is_pooling_stride = step > 1 and step in device_of(builder).pool_strides["Max"]
    if len(steps) > 1 or not is_pooling_stride or any(kept.start for kept in positions):
        return take(builder, node, positions)
    ones = (1,) * len(positions)
    pooled = pool(builder, node, ops.Pool("max", ones, (step,) * len(positions), ones), suffix="_subsample")
    return take(builder, pooled, [range(len(kept)) for kept in positions])
