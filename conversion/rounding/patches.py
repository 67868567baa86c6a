"""A layer of any geometry as a matrix product, on a sample of its results that is of bounded size.

A *site* is one position of the result for one input. Its *patch* holds the operand's values that the kernel covers
there, in the order of the weights: by input channel, and within that by tap.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from bittrue.conversion.float_graph.nodes import Weighted

_MOST_PATCH_VALUES = 2**23
_SITES_PER_WEIGHT = 16  # of an output channel
_AMPLE_SITES = 2048
_MOST_SITES = 8192
_FEWEST_SITES = 64


class Examples(NamedTuple):
    patches: Tensor  # (site, input channel and tap)
    wanted: Tensor  # (site, output channel): the accumulators that the layer should give


class Groups(NamedTuple):
    """A layer's weights as matrices of one size, each of which reads its own part of the patches."""

    channels: Tensor  # (group, row): the output channel
    weight_columns: Tensor  # (group, column): the index among an output channel's weights
    patch_columns: Tensor  # (group, column): the index in a patch


def groups_of(layer: Weighted) -> Groups:
    """It leaves out the channels and the taps that have only zeros, such as those that conversion has added."""
    outputs, inputs_per_group, *kernel = layer.weight.shape
    taps = math.prod(kernel)
    is_nonzero = (layer.weight != 0).reshape(outputs, inputs_per_group, taps)
    group_count = layer.group_count
    if group_count > 1:
        channels = torch.arange(outputs).reshape(group_count, -1)
        inputs = torch.arange(inputs_per_group).expand(group_count, -1)
        first_inputs = inputs_per_group * torch.arange(group_count)[:, None]
    else:
        channels, inputs = _connected_channels(is_nonzero.any(2))
        first_inputs = torch.zeros(len(channels), 1, dtype=torch.long)
    used_taps = is_nonzero.flatten(0, 1).any(0).nonzero()[:, 0]
    weight_columns = (taps * inputs[:, :, None] + used_taps).flatten(1)
    return Groups(channels, weight_columns, patch_columns=weight_columns + taps * first_inputs)


def _connected_channels(is_connected: Tensor) -> tuple[Tensor, Tensor]:
    """The output and the input channels of each group, where groups were written out with zeros. Or else of one."""
    outputs = is_connected.any(1).nonzero()[:, 0]
    inputs = is_connected.any(0).nonzero()[:, 0]
    is_connected = is_connected[outputs]
    first_inputs = is_connected.byte().argmax(1)
    _, group_of_output, sizes = first_inputs.unique(return_inverse=True, return_counts=True)
    if (sizes == sizes[0]).all():
        rows = group_of_output.argsort(stable=True).reshape(len(sizes), -1)
        reads = is_connected[rows].any(1)  # (group, input channel)
        are_separate = int(reads.sum()) == len(inputs)
        are_alike = bool((reads.sum(1) == reads[0].sum()).all())
        if are_separate and are_alike:
            return outputs[rows], reads.nonzero()[:, 1].reshape(len(sizes), -1)
    return outputs[None], inputs[None]


def enough_sites(layer: Weighted) -> int:
    """As many as a fit gains from, and as memory allows."""
    useful = max(_SITES_PER_WEIGHT * layer.weight[0].numel(), _AMPLE_SITES)
    values_per_site = max(layer.weight[0].numel() * layer.group_count, len(layer.weight))
    affordable = max(_MOST_PATCH_VALUES // values_per_site, _FEWEST_SITES)
    return min(useful, affordable, _MOST_SITES)


def _covered_positions(layer: Weighted, positions: Tensor) -> Tensor:
    """(site, tap): the flat position in the operand that each tap reads. Padding is the position after the last."""
    sizes = layer.inputs[0].shape[1:]
    covered = torch.zeros(len(positions), 1, dtype=torch.long)
    is_inside = torch.ones(len(positions), 1, dtype=torch.bool)
    for axis, size in enumerate(sizes):
        stride, dilation, padding = layer.geometry(axis)
        in_result = positions[:, None] // math.prod(layer.shape[axis + 2 :]) % layer.shape[axis + 1]
        distances = dilation * torch.arange(layer.weight.shape[axis + 2])
        if layer.kind == "ConvTranspose2d":
            spread = in_result + padding - distances
            in_operand = torch.where(spread % stride == 0, spread // stride, -1)
        else:
            in_operand = in_result * stride + distances - padding
        covered = (covered[:, :, None] * size + in_operand[:, None]).flatten(1)
        is_inside = (is_inside[:, :, None] & ((in_operand >= 0) & (in_operand < size))[:, None]).flatten(1)
    return torch.where(is_inside, covered, math.prod(sizes))


def examples(layer: Weighted, operand: Tensor, wanted: Tensor, most_sites: int) -> Examples:
    """A seeded random choice of the sites of a batch, or all of them if they are few."""
    site_count = wanted.numel() // len(layer.weight)
    if site_count > most_sites:
        generator = torch.Generator().manual_seed(0)
        sites = torch.randperm(site_count, generator=generator)[:most_sites].sort().values
    else:
        sites = torch.arange(site_count)
    if layer.kind == "Linear":
        return Examples(operand.flatten(0, -2)[sites], wanted.flatten(0, -2)[sites])

    position_count = math.prod(layer.shape[1:])
    inputs = sites // position_count
    positions = sites % position_count
    with_padding_position = functional.pad(operand.flatten(2), (0, 1))
    by_tap = with_padding_position[inputs[:, None], :, _covered_positions(layer, positions)]  # (site, tap, channel)
    return Examples(by_tap.transpose(1, 2).flatten(1), wanted.flatten(2)[inputs, :, positions])


def joined(parts: Sequence[Examples]) -> Examples:
    return Examples(torch.cat([part.patches for part in parts]), torch.cat([part.wanted for part in parts]))


def accumulators(layer: Weighted, patches: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """(site, output channel): what the layer would give with these parameters."""
    by_group = patches.unflatten(1, (layer.group_count, -1)).transpose(0, 1)
    matrices = weight.flatten(1).unflatten(0, (layer.group_count, -1))
    products = (by_group @ matrices.mT).transpose(0, 1).flatten(1)
    return products if bias is None else products + bias
