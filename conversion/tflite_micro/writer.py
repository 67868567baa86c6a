"""A float model as a standard int8 file. Channels go last, and values move only when an operator needs them to."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from bittrue.conversion.float_graph.nodes import (
    Activation,
    Affine,
    Glue,
    Input,
    Network,
    Node,
    Quantized,
    Sum,
    Weighted,
)
from bittrue.conversion.tflite_micro.int8_builder import Int8Builder, grid_of
from bittrue.conversion.tflite_micro.nodes import Clamp, Operator, Strided
from bittrue.conversion.tflite_micro.scales import Grid, Scales, limits_of, weight_steps
from bittrue.exporter.tflite import layout
from bittrue.exporter.tflite.layout import LaidOut, Positions, as_image, channels_last, graph_order, permuted
from bittrue.files import place
from bittrue.files.tflite.model import Tensor
from bittrue.files.values import LOWEST, Shape
from bittrue.graph import ops
from bittrue.graph.ops import Widths, same_padding

_FIXED = {"LOGISTIC": Grid(1 / 256, -128), "SOFTMAX": Grid(1 / 256, -128), "TANH": Grid(1 / 128, 0)}
_FIXED["LOG_SOFTMAX"] = Grid(1 / 16, 127)
_ON_IMAGES = ("MAX_POOL_2D", "AVERAGE_POOL_2D", "RESIZE_BILINEAR")
_FUSED: dict[tuple[float, float], str] = {(0, 6): "RELU6", (-1, 1): "RELU_N1_TO_1"}
Order = Shape


@dataclass(frozen=True)
class Layer:
    node: Node  # which names it
    kind: str
    end: Node  # whose result it has, with any activations
    result: LaidOut


def _as_pair(sizes: Sequence[Any], filler: Any = 1) -> tuple[Any, Any]:
    return (filler, *sizes)[-2:]


def _stored(tensor: Tensor, node: Node, order: Order) -> LaidOut:
    return LaidOut.in_order(tensor, ops.Value(node.shape), order)


class Writer:
    def __init__(self, network: Network, scales: Scales, biases: Mapping[Weighted, torch.Tensor]) -> None:
        self.network, self._scales, self._biases = network, scales, biases
        self.builder, self.layers = Int8Builder(), list[Layer]()
        self.rounded: list[Node] = []  # the layers whose weights get scales that no QDQ file gave them
        self._known: dict[Node, LaidOut] = {}
        self._fused: set[Node] = set()
        self.inputs = [self._input(index, x) for index, x in enumerate(network.inputs)]
        for node in (x for x in network.nodes if x not in self._known and x not in self._fused):
            self.builder.scope = node.name
            with place(node.origin):
                _RULES[type(node)](self, node, *(self._known[x] for x in node.inputs))
        self.outputs = [self._output(index, y.node) for index, y in enumerate(network.outputs)]

    def _wanted_sequence(self, node: Node) -> Positions | None:
        """The order of a tensor's values in which the first operator on images to read them needs no move."""
        values = np.arange(math.prod(node.shape), dtype=np.int32).reshape(node.shape)
        while isinstance(reader := next(iter(self.network.readers(node)), None), Node):
            op = getattr(reader, "op", None)
            if isinstance(reader, Strided) or getattr(reader, "kind", None) in _ON_IMAGES:
                return values.transpose(channels_last(ops.Value(values.shape))).ravel()
            if isinstance(op, ops.Transpose | ops.Reshape):
                values = values.transpose(op.order) if isinstance(op, ops.Transpose) else values.reshape(op.shape)
            elif isinstance(reader, Weighted) or reader.shape != node.shape:
                later = self._wanted_sequence(reader) if isinstance(op, ops.Pad | ops.Take | ops.Concat) else None
                return None if later is None else values.transpose(_order_with(reader.shape, later)).ravel()
            node = reader
        return None

    def _input(self, index: int, x: Input) -> tuple[Tensor, Order]:
        order = _order_with(x.shape, self._wanted_sequence(x))
        tensor = self.builder.tensor(f"input{index}", permuted(x.shape, order), np.int8, *self._scales.grid(x))
        self._known[x] = _stored(tensor, x, order)
        return tensor, order

    def _output(self, index: int, node: Node) -> tuple[Tensor, Order]:
        x, self.builder.scope = self._known[node], f"output{index}"
        order = layout.cheapest_order([x])
        tensor = x.arranged(self.builder, order, permuted(node.shape, order) or (1,))
        is_port = tensor.name.startswith(("input", "output")) and "/" not in tensor.name
        return self.builder.named(tensor, f"output{index}", len(self.builder.tensors) * is_port), order

    def _with_clamps(self, node: Node) -> tuple[Node, float, float]:
        """The last of the activations that the node's operator can apply, and their limits together."""
        end, (low, high) = node, limits_of(node) or (-math.inf, math.inf)
        while True:
            between = self.network.only_reader(end)
            reader = self.network.only_reader(between) if isinstance(between, Quantized) else between
            if type(reader) not in (Activation, Clamp) or not isinstance(reader, Node):
                return end, low, high
            for end in (between, reader) if isinstance(between, Quantized) else (reader,):
                self._fused.add(end)
                bottom, top = limits_of(end) or (low, high)
                low, high = min(max(low, bottom), top), min(max(high, bottom), top)

    def _keep(self, node: Node, end: Node, kind: str, y: LaidOut) -> None:
        self._known[end] = y
        self.layers.append(Layer(node, kind, end, y))

    def compute(
        self, node: Node, kind: str, operands: Sequence[Tensor], shape: Shape, where: Order | Positions, **options: Any
    ) -> None:
        """An operator with an activation of its own. `where` gives the result's order, or its positions."""
        end, low, high = self._with_clamps(node)
        activation = _FUSED.get((low, high), "RELU" if low == 0 else "NONE")
        grid = grid_of(operands[0]) if kind.endswith("POOL_2D") else self._scales.grid(end)
        y = self.builder.op(kind, *operands, shape=shape, grid=grid, fusedActivationFunction=activation, **options)
        left = {"NONE": (low, high), "RELU": (-math.inf, high)}.get(activation, (-math.inf, math.inf))
        y = self.builder.limited(y, *left)
        result = _stored(y, node, where) if isinstance(where, tuple) else LaidOut(y, ops.Value(node.shape), where)
        self._keep(node, end, kind, result)

    def parameters(
        self,
        node: Node,
        x: Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor,
        given: torch.Tensor | None = None,
        axis: int = 0,
    ) -> tuple[Tensor, Tensor]:
        """A layer's weight and bias as integers. tflite-micro wants a bias in every depthwise layer, so all get one."""
        scale = grid_of(x).scale
        steps = weight_steps(weight, bias, scale, given)
        keeps_steps = given is not None and np.array_equal(steps, given.numpy())
        if isinstance(node, Weighted) and not keeps_steps:
            self.rounded.append(node)
        return (
            self.builder.by_channel(weight.double().numpy(), steps, np.int8, "weight", axis),
            self.builder.by_channel(bias.double().numpy(), steps * np.float32(scale), np.int32, "bias"),
        )

    def _bias(self, node: Weighted) -> torch.Tensor:
        return self._biases.get(node, torch.zeros(len(node.weight)) if node.bias is None else node.bias)

    def _padded(
        self, x: LaidOut, spans: Shape, stride: Shape, widths: Widths, fill: int | None = None
    ) -> tuple[Tensor, str]:
        """The image and the kind of padding. PAD is needed for any that is neither SAME nor none."""
        image, sizes = layout.image_of(self.builder, x), x.value.shape[1:]
        unused = ((size + sum(pad) - span) % step for size, pad, span, step in zip(sizes, widths, spans, stride))
        widths = tuple((before, max(after - spare, 0)) for (before, after), spare in zip(widths, unused))
        if not any(map(any, widths)) or widths == same_padding(sizes, spans, stride):
            return image, "SAME" if any(map(any, widths)) else "VALID"
        every = (*_as_pair(widths, (0, 0)), (0, 0))
        if fill in (None, image.zero_point):
            return self.builder.pad(image, every), "VALID"
        shape, filler = ops.Pad(every).infer(ops.Value(image.shape)).shape, self.builder.stored(-1e30, grid_of(image))
        return self.builder.op(
            "PADV2", image, self.builder.constant(((0, 0), *every), np.int32), filler, shape=shape
        ), "VALID"

    def convolution(self, node: Strided, x: LaidOut) -> None:
        order, weight = channels_last(x.value), node.weight.unsqueeze(2) if node.weight.ndim == 3 else node.weight
        shape, strides = as_image(permuted(node.shape, order)), dict(zip(("strideH", "strideW"), _as_pair(node.stride)))
        weight = weight.permute(0, 2, 3, 1)
        if node.kind == "ConvTranspose2d":
            return self._transposed(node, x, weight, shape, strides)
        spans = tuple((taps - 1) * gap + 1 for taps, gap in zip(node.weight.shape[2:], node.gaps))
        image, padding = self._padded(x, spans, node.stride, node.widths)
        options = {
            "padding": padding,
            **strides,
            **dict(zip(("dilationHFactor", "dilationWFactor"), _as_pair(node.gaps))),
        }
        if is_depthwise := 1 < node.groups == image.shape[2]:
            options["depthMultiplier"] = len(weight) // node.groups
        parameters = self.parameters(node, image, weight, self._bias(node), node.steps, 3 * is_depthwise)
        self.compute(node, "DEPTHWISE_" * is_depthwise + "CONV_2D", (image, *parameters), shape, order, **options)

    def _transposed(
        self, node: Strided, x: LaidOut, weight: torch.Tensor, shape: Shape, strides: dict[str, int]
    ) -> None:
        """The operator crops the end by its size, and the start only as SAME does. A slice does any other."""
        image, starts = layout.image_of(self.builder, x), tuple(before for before, _ in _as_pair(node.widths, (0, 0)))
        same = tuple(before for before, _ in same_padding(shape[:2], weight.shape[1:3], _as_pair(node.stride)))
        starts = (0, 0) if (is_same := any(starts) and starts == same) else starts
        whole = (shape[0] + starts[0], shape[1] + starts[1], shape[2])
        weights, bias = self.parameters(node, image, weight, self._bias(node), node.steps)
        operands, order = (self.builder.constant((1, *whole), np.int32), weights, image, bias), channels_last(x.value)
        end, low, high = self._with_clamps(node)
        options = {"padding": "SAME" if is_same else "VALID", **strides}
        y = self.builder.op("TRANSPOSE_CONV", *operands, shape=whole, grid=self._scales.grid(end), **options)
        for axis, start in enumerate(starts):
            y = self.builder.slice(y, axis, range(start, whole[axis]))
        self._keep(node, end, "TRANSPOSE_CONV", _stored(self.builder.limited(y, low, high), node, order))

    def linear(self, node: Weighted, x: LaidOut) -> None:
        """On a vector, the weights take its values in whatever order they lie, and give theirs in any."""
        weight, bias, steps, where = node.weight, self._bias(node), node.steps, graph_order(x.value)
        if len(node.shape) > 1:
            rows = x.arranged(self.builder, where, x.value.shape)
        else:
            rows, weight = self.builder.reshape(x.tensor, x.value.shape), weight[:, np.argsort(x.positions)]
        if len(node.shape) == 1 and (sequence := self._wanted_sequence(node)) is not None:
            weight, bias, steps = weight[sequence], bias[sequence], None if steps is None else steps[sequence]
            where = np.argsort(sequence).astype(np.int32)  # type: ignore[assignment]
        operands = (rows, *self.parameters(node, rows, weight, bias, steps))
        self.compute(node, "FULLY_CONNECTED", operands, node.shape, where, keepNumDims=len(node.shape) > 1)

    def affine(self, node: Affine, x: LaidOut) -> None:
        """A depthwise layer keeps each factor to all its bits, and has an activation."""
        both = torch.stack([node.gain, node.offset]).reshape(2, -1)[:, np.argsort(x.positions.ravel())]
        by_pixel = both.reshape(2, -1, x.tensor.shape[-1] if x.tensor.shape else 1)
        gain, offset = by_pixel[:, 0] if bool((by_pixel == by_pixel[:, :1]).all()) else both
        fits = len(x.tensor.shape) == 3 and x.tensor.shape[2] == len(gain)
        image = self.builder.reshape(x.tensor, x.tensor.shape if fits else (1, both.shape[1] // len(gain), len(gain)))
        operands = (image, *self.parameters(node, image, gain.reshape(-1, 1, 1, 1), offset, axis=3))
        options = {"padding": "VALID", "strideH": 1, "strideW": 1, "depthMultiplier": 1}
        self.compute(node, "DEPTHWISE_CONV_2D", operands, image.shape, x.positions, **options)

    def _aligned(self, operands: Sequence[LaidOut], shape: Shape) -> tuple[list[Tensor], Shape, Order | Positions]:
        """Operands whose values meet, with the result's shape in the file and its order or positions."""
        first = operands[0]
        if all(np.array_equal(x.positions, first.positions) for x in operands):
            return (
                [self.builder.reshape(x.tensor, first.tensor.shape) for x in operands],
                first.tensor.shape,
                first.positions,
            )
        order = layout.cheapest_order([x for x in operands if x.value.shape == shape] or operands)
        return (
            [x.arranged(self.builder, order, permuted(x.value.shape, order)) for x in operands],
            permuted(shape, order),
            order,
        )

    def binary(self, node: Node, *operands: LaidOut) -> None:
        kind = node.kind if isinstance(node, Operator) else "SUB" if getattr(node, "subtracts", False) else "ADD"
        tensors, shape, where = self._aligned(operands, node.shape)
        if kind in ("ADD", "SUB", "MUL"):
            return self.compute(node, kind, tensors, shape, where)
        grid = self._scales.grid(node)
        y = self.builder.op(kind, *(self.builder.requantized(x, grid) for x in tensors), shape=shape)
        self._keep(
            node, node, kind, _stored(y, node, where) if isinstance(where, tuple) else replace(operands[0], tensor=y)
        )

    def _pool(self, node: Operator, x: LaidOut) -> None:
        window, stride, order = node.options["window"], node.options["stride"], channels_last(x.value)
        image, padding = self._padded(x, window, stride, node.options["widths"], LOWEST)
        options = dict(zip(("filterHeight", "filterWidth", "strideH", "strideW"), _as_pair(window) + _as_pair(stride)))
        self.compute(node, node.kind, [image], as_image(permuted(node.shape, order)), order, padding=padding, **options)

    def operator(self, node: Operator, x: LaidOut, *others: LaidOut) -> None:
        kind, options, builder = node.kind, node.options, self.builder
        if others:
            return self.binary(node, x, *others)
        if kind.endswith("POOL_2D"):
            return self._pool(node, x)
        grid = grid_of(x.tensor) if kind == "RESIZE_BILINEAR" else _FIXED.get(kind) or self._scales.grid(node)
        if kind in ("LOGISTIC", "TANH", "HARD_SWISH", "LEAKY_RELU"):
            return self._keep(node, node, kind, replace(x, tensor=builder.op(kind, x.tensor, grid=grid, **options)))
        order, operands, fields = layout.cheapest_order([x]), list[Tensor](), dict[str, Any]()
        if kind == "RESIZE_BILINEAR":
            order, operands = channels_last(x.value), [builder.constant(options["size"], np.int32)]
            fields = {"alignCorners": options["aligns"], "halfPixelCenters": not options["aligns"]}
        elif kind == "MEAN":
            operands = [builder.constant(sorted(order.index(axis) + 1 for axis in options["axes"]), np.int32)]
            fields = {"keepDims": True}
        elif kind == "PRELU":
            self.rounded.append(node)
            slopes = options["slopes"].numpy().transpose(order)
            operands = [builder.stored(slopes, Grid(float(np.float32(max(np.abs(slopes).max(), 1e-6) / 127)), 0))]
        else:
            order = (*(axis for axis in order if axis != options["axis"]), options["axis"])
            fields = {"beta": 1.0} if kind == "SOFTMAX" else {}
        source = x.arranged(builder, order, permuted(x.value.shape, order))
        y = builder.op(kind, source, *operands, shape=permuted(node.shape, order), grid=grid, **fields)
        self._keep(node, node, kind, _stored(y, node, order))

    def clamp(self, node: Node, x: LaidOut) -> None:
        end, low, high = self._with_clamps(node)
        kind, grid = "RELU" if low == 0 else "QUANTIZE", self._scales.grid(end)
        y = self.builder.limited(self.builder.op(kind, x.tensor, grid=grid), low or -math.inf, high)
        self._keep(node, end, kind, replace(x, tensor=y))

    def mark(self, node: Quantized, x: LaidOut) -> None:
        """The kernels fix the scale of some results, and rounding those again would only lose."""
        y = x.tensor
        if getattr(node.inputs[0], "kind", None) not in _FIXED:
            y = self.builder.limited(self.builder.requantized(y, Grid(node.scale, node.zero_point)), *node.limits)
        self._known[node] = x if y is x.tensor else replace(x, tensor=y)

    def glue(self, node: Glue, x: LaidOut, *others: LaidOut) -> None:
        op, value, builder = node.op, ops.Value(node.shape), self.builder
        if isinstance(op, ops.Reshape | ops.Transpose):
            positions = (
                x.positions.reshape(op.shape) if isinstance(op, ops.Reshape) else x.positions.transpose(op.order)
            )
            self._known[node] = LaidOut(x.tensor, value, positions)
            return
        order = layout.cheapest_order([x, *others])
        parts = [part.arranged(builder, order, permuted(part.value.shape, order)) for part in (x, *others)]
        if isinstance(op, ops.Pad):
            y = builder.pad(parts[0], tuple(op.widths[axis] for axis in order))
        elif isinstance(op, ops.Take):
            y = builder.gather(parts[0], order.index(op.axis), op.indices)
        else:
            assert isinstance(op, ops.Concat)
            grid = grid_of(parts[0]) if len({*map(grid_of, parts)}) == 1 else self._scales.grid(node)
            y = builder.concatenate([builder.requantized(part, grid) for part in parts], order.index(op.axis))
        self._known[node] = _stored(y, node, order)


def _order_with(shape: Shape, sequence: Positions | None) -> Order:
    """Channels last if the values are wanted in that sequence, and otherwise the axes as they are."""
    value = ops.Value(shape)
    moved = np.arange(math.prod(shape)).reshape(shape).transpose(channels_last(value)).ravel()
    return channels_last(value) if sequence is not None and np.array_equal(moved, sequence) else graph_order(value)


_RULES: dict[type[Node], Callable[..., None]] = {
    Strided: Writer.convolution,
    Weighted: Writer.linear,
    Affine: Writer.affine,
    Sum: Writer.binary,
    Operator: Writer.operator,
    Activation: Writer.clamp,
    Clamp: Writer.clamp,
    Quantized: Writer.mark,
    Glue: Writer.glue,
}
