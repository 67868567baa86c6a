"""The bits and the scales of a layer's weights, and biases that make up for rounding those to the nearest integers."""

from dataclasses import dataclass

import torch
from torch import Tensor

from bittrue.conversion.calibration import Samples
from bittrue.conversion.float_graph.channels import channel_rows
from bittrue.conversion.float_graph.graph import FloatGraph
from bittrue.conversion.float_graph.nodes import Node, Weighted
from bittrue.conversion.rounding.network import Parameters
from bittrue.files.values import Array

_LARGEST_BIAS = 2**29  # which leaves an int32 accumulator room for the products
_LARGEST_GIVEN_BIAS = 2**31
_LEAST_SCALE = 1e-20


@dataclass(frozen=True)
class WeightFormat:
    """How the layers of a file store their weights."""

    bits: int = 8  # of those whose kernels take them
    is_portable: bool = True  # if so, a linear layer becomes a convolution where it has to

    def bits_of(self, node: Node) -> int:
        """TRANSPOSE_CONV has no kernel for 4 bits, and the layers that conversion adds need all 8."""
        is_trained = isinstance(node, Weighted) and node.role == "trained" and node.kind != "ConvTranspose2d"
        return self.bits if is_trained else 8

    def has_one_scale(self, node: Node) -> bool:
        """With 4 bits, FULLY_CONNECTED takes no scale for each channel."""
        is_linear = isinstance(node, Weighted) and node.kind == "Linear"
        return is_linear and self.bits_of(node) == 4 and not self.is_portable

    def keeps_given_scales(self, layer: Weighted) -> bool:
        """Whether the layer came quantized, and this format holds its integers."""
        given = layer.weight_scales
        if given is None or (self.has_one_scale(layer) and len(given.unique()) > 1):
            return False
        return bool(_fits(layer.weight, given, self.bits_of(layer)).all())

    def scales_of(self, layer: Weighted) -> Tensor:
        """For each output channel, the given scale if it holds the weights, or else the finest that does."""
        bits = self.bits_of(layer)
        scales = finest_scales(layer.weight, bits)
        if layer.weight_scales is not None:
            scales = torch.where(_fits(layer.weight, layer.weight_scales, bits), layer.weight_scales, scales)
        if self.has_one_scale(layer):
            scales = scales.max().expand_as(scales)
        return _positive(scales)


def _fits(weight: Tensor, scales: Tensor, bits: int) -> Tensor:
    """For each output channel, whether its weights round to integers of so many bits."""
    rows = channel_rows(weight, 0).double()
    limit = 2 ** (bits - 1)
    return (rows.amax(1) < (limit - 0.5) * scales) & (rows.amin(1) > (-limit - 0.5) * scales)


def _positive(scales: Tensor) -> Tensor:
    for_channels_of_zeros = scales.max() if scales.any() else 1.0
    return torch.where(scales > 0, scales, for_channels_of_zeros).clamp(min=_LEAST_SCALE).float()


def finest_scales(weight: Tensor, bits: int) -> Tensor:
    """For each output channel, the scale that makes its largest magnitude the highest integer."""
    return channel_rows(weight, 0).double().abs().amax(1) / (2 ** (bits - 1) - 1)


def scales_with_room_for_bias(
    scales: Tensor, weight: Tensor, bias: Tensor, input_scale: float, are_given: bool
) -> Array:
    """These scales, but a coarser one for a channel whose bias int32 would not hold.

    Scales that `are_given`, as by a QDQ file, are kept up to the very limit.
    """
    needed = bias.abs().double() / input_scale / _LARGEST_BIAS
    if are_given:
        needed = torch.where(bias.abs() < _LARGEST_GIVEN_BIAS * input_scale * scales, 0, needed)
    elif not weight.any():  # so any scale will do, and the bias gets the finest
        scales = torch.zeros_like(scales)
    return _positive(torch.maximum(scales.double(), needed)).numpy()


def bias_or_zeros(layer: Weighted) -> Tensor:
    """tflite-micro needs a bias in every depthwise layer, so all layers get one."""
    return torch.zeros(len(layer.weight)) if layer.bias is None else layer.bias


def float_parameters(layer: Weighted, weight_format: WeightFormat) -> Parameters:
    return Parameters(layer.weight, bias_or_zeros(layer), weight_format.scales_of(layer))


def rounded_weight(layer: Weighted, parameters: Parameters) -> Tensor:
    scales = layer.per_output(parameters.steps)
    return (parameters.weight / scales).round() * scales


def with_corrected_biases(graph: FloatGraph, probe: Samples, weight_format: WeightFormat) -> dict[Weighted, Parameters]:
    """For each layer that did not come quantized, a bias that cancels the mean error from rounding its weights."""
    corrected = {}
    for node, operands, _ in graph.walk(probe):
        if not isinstance(node, Weighted) or weight_format.keeps_given_scales(node):
            continue
        parameters = float_parameters(node, weight_format)
        weight_error = rounded_weight(node, parameters) - node.weight
        mean_input = operands[0].mean(0, keepdim=True)
        result_error = node.accumulate(mean_input, weight_error, bias=None)
        bias = bias_or_zeros(node) - channel_rows(result_error, node.batch_channel_axis).mean(1)
        corrected[node] = Parameters(node.weight, bias, parameters.steps)
    return corrected
