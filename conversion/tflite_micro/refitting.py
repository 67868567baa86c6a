"""A lowered float graph as a network whose weights `rounding/` can refit. Its values are the float model's own."""

import hashlib
from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor

from bittrue.conversion.float_graph.nodes import Node, Weighted
from bittrue.conversion.rounding.network import Grid, Parameters, QuantizedNetwork
from bittrue.conversion.tflite_micro import weights
from bittrue.conversion.tflite_micro.lowering.int8_builder import quantization_of
from bittrue.conversion.tflite_micro.lowering.writer import Int8Writer

# Steps to try for 4-bit weights, relative to the one at which the largest is 7. With a finer one it may saturate.
_STEP_FACTORS = (0.9, 1.0, 0.8, 0.7, 0.95, 0.85, 0.75, 0.6)
_MOST_TRIED_WEIGHTS = 2**21  # in a layer, with all its steps together


def _calls_by_weights(layers: list[Weighted]) -> list[list[Weighted]]:
    """Layers with equal weights share them in the file."""
    calls: dict[object, list[Weighted]] = {}
    for layer in layers:
        digest = hashlib.sha256(layer.weight.numpy().tobytes()).digest()
        calls.setdefault((layer.kind, layer.group_count, layer.weight.shape, digest), []).append(layer)
    return list(calls.values())


class Int8Network(QuantizedNetwork):
    gains_only_on_weights = True

    def __init__(self, writer: Int8Writer, came_quantized: Collection[Weighted]) -> None:
        """The writer has lowered its graph, so it knows the scale of each result.

        Layers that `came_quantized` are refitted only if they have to be rounded again, to fewer bits.
        """
        self._writer = writer
        self.graph = writer.graph
        layers = [node for node in self.graph.nodes if isinstance(node, Weighted)]
        self.parameters = {layer: writer.parameters_of(layer) for layer in layers}
        weight_format = writer.weight_format
        left_alone = {
            layer
            for layer in came_quantized
            if weight_format.bits_of(layer) == 8 or weight_format.keeps_given_scales(layer)
        }
        refittable = [layer for layer in layers if layer.role == "trained" and layer not in left_alone]
        self.refittable = _calls_by_weights(refittable)

    def float_parameters(self, layer: Weighted) -> Parameters:
        return weights.float_parameters(layer, self._writer.weight_format)

    def unit(self, node: Node) -> Tensor:
        return torch.ones(())

    def grid(self, layer: Weighted) -> Grid:
        steps = self.parameters[layer].steps
        weight_format = self._writer.weight_format
        if weight_format.bits_of(layer) == 8:
            return Grid(steps[None], -127, 127, holds_bias=False)  # TFLite's specification leaves out -128
        factors = _STEP_FACTORS[: max(_MOST_TRIED_WEIGHTS // layer.weight.numel(), 1)]
        return Grid(
            torch.tensor(factors).outer(steps), -8, 7, holds_bias=False, has_one_step=weight_format.has_one_scale(layer)
        )

    def rounded(self, layer: Weighted, parameters: Parameters) -> tuple[Tensor, Tensor | None]:
        return weights.rounded_weight(layer, parameters), parameters.bias

    def activate(self, layer: Weighted, accumulators: Tensor) -> Tensor:
        return self._as_stored(layer, layer.activate(accumulators))

    def compute(self, node: Node, operands: list[Tensor]) -> Tensor:
        # A rounded operand can lie outside a function's domain, as 0 does for sin(x) / x. Its table has no NaN.
        return self._as_stored(node, node.compute(*operands).nan_to_num())

    def _as_stored(self, node: Node, values: Tensor) -> Tensor:
        """Rounded and saturated as in the file, unless the node is fused into a later one."""
        result = self._writer.results.get(node)
        if result is None or result.tensor.scale is None:
            return values
        scale, zero_point = quantization_of(result.tensor)
        limits = np.iinfo(result.tensor.dtype)
        return (values / scale).round_().clamp_(limits.min - zero_point, limits.max - zero_point).mul_(scale)
