"""The scale of each output channel's weights, and biases that make up for rounding those."""

import torch
from torch import Tensor

from bittrue.conversion.calibration import Samples
from bittrue.conversion.float_graph.channels import channel_rows
from bittrue.conversion.float_graph.graph import FloatGraph
from bittrue.conversion.float_graph.nodes import Weighted
from bittrue.files.values import HIGHEST, LOWEST, Array

_LARGEST_BIAS = 2**29  # which leaves an int32 accumulator room for the products
_LARGEST_GIVEN_BIAS = 2**31


def bias_or_zeros(layer: Weighted) -> Tensor:
    return torch.zeros(len(layer.weight)) if layer.bias is None else layer.bias


def weight_scales(weight: Tensor, bias: Tensor, input_scale: float, given: Tensor | None = None) -> Array:
    """The finest scale for each output channel at which int8 holds its weights, and int32 its bias.

    A scale that a QDQ file has `given` is kept, wherever it meets those two conditions.
    """
    rows = channel_rows(weight, 0).double()
    scales = torch.maximum(rows.abs().amax(1) / HIGHEST, bias.abs() / input_scale / _LARGEST_BIAS)
    if given is not None:
        weights_fit = (rows.amax(1) < (HIGHEST + 0.5) * given) & (rows.amin(1) > (LOWEST - 0.5) * given)
        bias_fits = bias.abs() < _LARGEST_GIVEN_BIAS * input_scale * given
        scales = torch.where(weights_fit & bias_fits, given.double(), scales)
    for_channels_of_zeros = scales.max() if scales.any() else 1.0
    return torch.where(scales > 0, scales, for_channels_of_zeros).clamp(min=1e-20).float().numpy()


def corrected_biases(graph: FloatGraph, probe: Samples) -> dict[Weighted, Tensor]:
    """For each layer whose weights no QDQ file has rounded, a bias that cancels the mean error from rounding them."""
    biases = {}
    for node, operands, _ in graph.walk(probe):
        if not isinstance(node, Weighted) or node.weight_scales is not None:
            continue
        bias = bias_or_zeros(node)
        scales = node.per_output(torch.from_numpy(weight_scales(node.weight, torch.zeros_like(bias), input_scale=1.0)))
        weight_error = (node.weight / scales).round() * scales - node.weight
        mean_input = operands[0].mean(0, keepdim=True)
        result_error = node.accumulate(mean_input, weight_error, bias=None)
        biases[node] = bias - channel_rows(result_error, node.batch_channel_axis).mean(1)
    return biases
