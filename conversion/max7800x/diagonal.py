"""Layers that treat each channel alone. The chip has activations, padding and factors only in layers with weights."""

import torch
from torch import Tensor
from torch.nn import functional

from bittrue.conversion.float_graph.nodes import KIND_BY_SPATIAL_AXES, LayerKind, Node, Weighted


def diagonal_layer(
    source: Node, name: str, origin: str, gain: Tensor | None = None, padding: int = 0, kind: LayerKind | None = None
) -> Weighted:
    """A layer that copies `source` and pads it with zeros. With a `gain` per channel, it has a scale of its own."""
    channels, *sizes = source.shape
    spatial_axes = 0 if kind == "Linear" else len(sizes)
    matrix = torch.diag(torch.ones(channels) if gain is None else gain)
    weight = matrix.reshape(*matrix.shape, *[1] * spatial_axes)
    # The vendor's generator takes only padding that is less than the kernel, so a layer that pads gets a kernel of 3.
    border = min(padding, 1)
    return Weighted(
        name=name,
        origin=origin,
        inputs=[source],
        shape=(channels, *(size + 2 * padding for size in sizes)),
        kind=KIND_BY_SPATIAL_AXES[spatial_axes],
        weight=functional.pad(weight, [border] * 2 * spatial_axes),
        padding=padding + border,
        role="copy" if gain is None else "gain",
    )


def can_pad_conv1d(channels: int, most_channels: int | None) -> bool:
    """Some chips pad a Conv1d only up to a number of channels."""
    return not most_channels or channels <= most_channels
