"""`Int8Writer`, which each lowering rule gets: the file so far, and the steps that several rules have in common."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from bittrue.conversion.float_graph.graph import FloatGraph
from bittrue.conversion.float_graph.nodes import Activation, Node, QdqPair, Weighted
from bittrue.conversion.from_torch.arguments import has_padding
from bittrue.conversion.rounding.network import Parameters
from bittrue.conversion.tflite_micro import weights
from bittrue.conversion.tflite_micro.lowering.int8_builder import Int8Builder, quantization_of
from bittrue.conversion.tflite_micro.nodes import Clamp
from bittrue.conversion.tflite_micro.scales import ActivationScales, Quantization, clamp_limits
from bittrue.exporter.tflite import layout
from bittrue.exporter.tflite.layout import LaidOut, Positions
from bittrue.files.tflite.model import Tensor
from bittrue.files.values import Shape
from bittrue.graph import ops
from bittrue.graph.ops import Widths, same_padding

_BELOW_ANY_RANGE = -1e30


@dataclass(frozen=True)
class WrittenLayer:
    """An operator that computes, for the report on each layer's noise."""

    node: Node  # which names it
    kind: str
    last_node: Node  # whose result it has: the node itself, or the last clamp that was fused into it
    result: LaidOut


class FusedClamps(NamedTuple):
    last_node: Node
    low: float
    high: float


def in_order(tensor: Tensor, node: Node, order: Shape) -> LaidOut:
    """The node's result, if the tensor holds it with its axes in this order."""
    return LaidOut.in_order(tensor, ops.Value(node.shape), order)


def laid_out(tensor: Tensor, node: Node, arrangement: Shape | Positions) -> LaidOut:
    """The node's result. `arrangement` is the order of its axes in the tensor, or the position of each value."""
    if isinstance(arrangement, tuple):
        return in_order(tensor, node, arrangement)
    return LaidOut(tensor, ops.Value(node.shape), arrangement)


def height_and_width(per_axis: Sequence[Any], for_one_row: Any = 1) -> tuple[Any, Any]:
    """TFLite has no 1D kernels, so a sequence is an image of one row."""
    return (for_one_row, per_axis[0]) if len(per_axis) == 1 else (per_axis[0], per_axis[1])


def _finest_int16_scale(kind: str, operands: Sequence[Tensor]) -> float:
    """The scale at which the operator's multiplier is at most 1. A finer one gains nothing, and can overflow."""
    scales = [float(tensor.scales.max()) for tensor in operands if tensor.dtype in ("int8", "int16")]
    return max(scales) / 2**13 if kind in ("ADD", "SUB") else math.prod(scales)


class Int8Writer:
    """The activations have the type `builder.dtype`, which is int8 or int16."""

    def __init__(
        self,
        graph: FloatGraph,
        scales: ActivationScales,
        weight_format: weights.WeightFormat,
        parameters: Mapping[Weighted, Parameters],
    ) -> None:
        """`parameters` take the place of those layers' own."""
        self.graph = graph
        self.scales = scales
        self.builder = Int8Builder(scales.dtype)
        self.results: dict[Node, LaidOut] = {}
        self.fused: set[Node] = set()  # the clamps that an earlier node's operator has taken over
        self.layers: list[WrittenLayer] = []
        self.with_weights: list[Node] = []  # the nodes that were written with weights of any kind
        self.with_new_weight_scales: list[Node] = []  # the layers whose weights' scales are not from a QDQ file
        self.weight_format = weight_format
        self._parameters = parameters

    @contextmanager
    def in_int8(self) -> Iterator[None]:
        """Within this, scales are chosen and operators are written as for a file with int8 activations."""
        dtype = self.builder.dtype
        self.builder.dtype = self.scales.dtype = "int8"
        yield
        self.builder.dtype = self.scales.dtype = dtype

    def result_quantization(self, node: Node, kind: str, operands: Sequence[Tensor]) -> Quantization:
        """For an operator that adds or multiplies two operands, of which one may be weights."""
        chosen = self.scales.choose(node)
        if self.builder.dtype == "int8":
            return chosen
        finest = _finest_int16_scale(kind, operands)
        return chosen if chosen.scale >= finest else Quantization.for_int16(finest)

    def parameters_of(self, layer: Weighted) -> Parameters:
        return self._parameters.get(layer) or weights.float_parameters(layer, self.weight_format)

    def record_layer(self, node: Node, kind: str, result: LaidOut, last_node: Node | None = None) -> None:
        last_node = last_node or node
        self.results[last_node] = result
        self.layers.append(WrittenLayer(node, kind, last_node, result))

    def fuse_clamps(self, node: Node) -> FusedClamps:
        """Take over the clamps that follow the node, and any QDQ pair ahead of each. The limits include its own."""
        last_node = node
        low, high = clamp_limits(node)
        while following := self._next_clamp(last_node):
            for clamp in following:
                floor, ceiling = clamp_limits(clamp)
                low = min(max(low, floor), ceiling)
                high = min(max(high, floor), ceiling)
            self.fused.update(following)
            last_node = following[-1]
        return FusedClamps(last_node, low, high)

    def _next_clamp(self, node: Node) -> list[Node]:
        """The clamp that alone reads the node, after the QDQ pair between them if there is one. Or nothing."""
        between: list[Node] = []
        reader = self.graph.only_reader(node)
        if isinstance(reader, QdqPair):
            between.append(reader)
            reader = self.graph.only_reader(reader)
        if isinstance(reader, Node) and type(reader) in (Activation, Clamp):
            return [*between, reader]
        return []

    def add_with_activation(
        self,
        node: Node,
        kind: str,
        operands: Sequence[Tensor],
        shape: Shape,
        arrangement: Shape | Positions,
        **options: Any,
    ) -> None:
        """Write the node as an operator that has a fused activation. `shape` is that of its result in the file."""
        last_node, low, high = self.fuse_clamps(node)
        if (low, high) in ((0, 6), (-1, 1)):
            activation = "RELU6" if low == 0 else "RELU_N1_TO_1"
            remaining_limits = (-math.inf, math.inf)
        elif low == 0:
            activation = "RELU"
            remaining_limits = (-math.inf, high)
        else:
            activation = "NONE"
            remaining_limits = (low, high)

        if kind in ("MAX_POOL_2D", "AVERAGE_POOL_2D"):
            quantization = quantization_of(operands[0])
        else:
            quantization = self.result_quantization(last_node, kind, operands)
        result = self.builder.op(
            kind, *operands, shape=shape, quantization=quantization, fusedActivationFunction=activation, **options
        )
        result = self.builder.clamp_to_real(result, *remaining_limits)
        self.record_layer(node, kind, laid_out(result, node, arrangement), last_node)

    def weight_and_bias(
        self, node: Node, operand: Tensor, parameters: Parameters, channel_axis: int = 0
    ) -> tuple[Tensor, Tensor]:
        """The two as constants. The weight has its output channels first, and the file gets them at `channel_axis`."""
        weight = parameters.weight
        bias = parameters.bias
        assert bias is not None
        self.with_weights.append(node)
        input_scale = quantization_of(operand).scale
        given_scales = node.weight_scales if isinstance(node, Weighted) else None
        scales = weights.scales_with_room_for_bias(
            parameters.steps, weight, bias, input_scale, given_scales is not None
        )
        if self.weight_format.has_one_scale(node):
            scales = np.full_like(scales, scales.max())
        if isinstance(node, Weighted):
            keeps_scales = np.array_equal(scales, parameters.steps.numpy())
            if not (keeps_scales and self.weight_format.keeps_given_scales(node)):
                self.with_new_weight_scales.append(node)

        stored_weight = self.builder.per_channel_constant(
            weight.double().numpy(), scales, np.int8, "weight", channel_axis
        )
        if self.weight_format.bits_of(node) == 4:
            stored_weight.pack_as_int4()
        bias_scales = scales * np.float32(input_scale)
        bias_type = np.int64 if operand.dtype == "int16" else np.int32
        return (
            stored_weight,
            self.builder.per_channel_constant(bias.double().numpy(), bias_scales, bias_type, "bias"),
        )

    def padded_image(
        self, operand: LaidOut, spans: Shape, stride: Shape, widths: Widths, with_lowest: bool = False
    ) -> tuple[Tensor, str]:
        """The operand as an image, and the operator's option `padding`. Any but SAME takes an operator of its own.

        That pads with real zeros, or `with_lowest` with the lowest integer, which never wins a maximum.
        """
        image = layout.image_of(self.builder, operand)
        sizes = operand.value.shape[1:]
        needed = []
        for size, (before, after), span, step in zip(sizes, widths, spans, stride):
            past_last_window = (before + size + after - span) % step
            needed.append((before, max(after - past_last_window, 0)))
        widths = tuple(needed)
        if not has_padding(widths):
            return image, "VALID"
        if widths == same_padding(sizes, spans, stride):
            return image, "SAME"

        image_widths = (*height_and_width(widths, for_one_row=(0, 0)), (0, 0))
        if not with_lowest or image.zero_point == np.iinfo(image.dtype).min:
            return self.builder.pad(image, image_widths), "VALID"
        shape = ops.Pad(image_widths).infer(ops.Value(image.shape)).shape
        lowest = self.builder.quantized_constant(_BELOW_ANY_RANGE, quantization_of(image))
        paddings = self.builder.constant(((0, 0), *image_widths), np.int32)
        return self.builder.op("PADV2", image, paddings, lowest, shape=shape), "VALID"
