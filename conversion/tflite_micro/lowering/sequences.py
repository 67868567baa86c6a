"""The lowering rules for the nodes of sequence models."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from bittrue.conversion.float_graph.nodes import Node
from bittrue.conversion.rounding.network import Parameters
from bittrue.conversion.tflite_micro import weights
from bittrue.conversion.tflite_micro.lowering.int8_builder import Int8Builder, merged_axes, quantization_of
from bittrue.conversion.tflite_micro.lowering.writer import Int8Writer, in_order, laid_out
from bittrue.conversion.tflite_micro.scales import Quantization
from bittrue.conversion.tflite_micro.sequences.attention import MatrixProduct
from bittrue.conversion.tflite_micro.sequences.constants import Offset
from bittrue.conversion.tflite_micro.sequences.embedding import Lookup
from bittrue.conversion.tflite_micro.sequences.formulas import (
    ONLY_REFERENCE_KERNELS,
    Arithmetic,
    Composite,
    Plan,
    Value,
    masked_name,
)
from bittrue.exporter.tflite import layout
from bittrue.exporter.tflite.layout import LaidOut
from bittrue.files import UnsupportedError, listing
from bittrue.files.tflite.model import Tensor
from bittrue.files.tflite.reader import MOST_ENTRIES
from bittrue.files.values import Shape
from bittrue.targets.tflite_micro.target import BUILDS

_WHOLE_WINDOWS = {"padding": "VALID", "strideH": 1, "strideW": 1, "dilationHFactor": 1, "dilationWFactor": 1}
_MOST_STACK_AXES = 2  # of BATCH_MATMUL, beside the batch's


def _constant(builder: Int8Builder, values: torch.Tensor) -> Tensor:
    quantization = Quantization.covering(float(values.min()), float(values.max()), builder.dtype)
    return builder.quantized_constant(values.numpy(), quantization)


def _note_builds(writer: Int8Writer, node: Node, kind: str) -> None:
    """For an operator that has no portable form, say which builds run it."""
    lacking = [build.name for build in BUILDS.values() if kind in build.missing_operators]
    if writer.graph.target.name in lacking:
        raise UnsupportedError(
            f"it needs {kind}, which the device {writer.graph.target.name} lacks. Build with a newer copy of "
            "tflite-micro, and convert with --device tflite-micro."
        )
    which_builds = f"every build but {listing(lacking)} has" if lacking else "every build has"
    writer.graph.note(node.origin, f"it takes {kind}, which {which_builds}. {ONLY_REFERENCE_KERNELS}")


def _with_three_axes(shape: Shape) -> Shape:
    """As an image, so that convolutions need no reshape. The last two axes stay as they are."""
    *outer, rows, columns = (1, 1, *shape)
    return (math.prod(outer), rows, columns)


class _InFile(Arithmetic):
    """Writes a formula's operators. Computed values have three axes."""

    def __init__(self, writer: Int8Writer, node: Composite, plan: Plan) -> None:
        self._writer = writer
        self._builder = writer.builder
        self._node = node
        self._quantizations = plan.quantizations
        self._parameters: dict[tuple[str, float], tuple[Tensor, Tensor]] = {}
        self._reshaped: dict[Tensor, Tensor] = {}

    @property
    def dtype(self) -> str:
        return self._builder.dtype

    @dtype.setter
    def dtype(self, dtype: str) -> None:
        self._builder.dtype = dtype

    def _op(self, kind: str, name: str, *inputs: Tensor, **rest: object) -> Tensor:
        return self._builder.op(kind, *inputs, quantization=self._quantizations[name], **rest)

    def _tensor(self, x: Value) -> Tensor:
        return _constant(self._builder, x) if isinstance(x, torch.Tensor) else x

    def binary(self, kind: str, name: str, left: Value, right: Value, limit: float = math.inf) -> Tensor:
        shape = tuple(np.broadcast_shapes(left.shape, right.shape))
        return self._op(kind, name, self._tensor(left), self._tensor(right), shape=shape)

    def function(self, kind: str, name: str, x: Tensor) -> Tensor:
        if kind == "RELU":
            return self._builder.relu(x, self._quantizations[name])
        if kind == "RSQRT":
            _note_builds(self._writer, self._node, kind)
        return self._op(kind, name, x)

    def linear(self, name: str, x: Value, weight: torch.Tensor, bias: torch.Tensor) -> Value:
        """A convolution, which needs no portable form."""
        if isinstance(x, torch.Tensor):
            return torch.nn.functional.linear(x, weight, bias)
        *pixels, features = x.shape
        kernel_shape = (1, 1, features)
        if pixels == [1, 1] and features % 2 == 0:
            # For a single pixel, CMSIS-NN's 1x1 kernel takes 1.7 times the instructions of its general one.
            kernel_shape = (2, 1, features // 2)
            if x not in self._reshaped:
                self._reshaped[x] = self._builder.reshape(x, kernel_shape)
            x = self._reshaped[x]
        key = (name, quantization_of(x).scale)
        if key not in self._parameters:
            parameters = Parameters(weight.reshape(-1, *kernel_shape), bias, weights.finest_scales(weight, bits=8))
            self._parameters[key] = self._writer.weight_and_bias(self._node, x, parameters)
        kernel, offsets = self._parameters[key]
        # The mean of rows that are centred already is next to nothing, and the kernel's multiplier has a limit.
        finest = Quantization(float(np.float32(quantization_of(x).scale * kernel.scales.max())), zero_point=0)
        quantization = max(self._quantizations[name], finest, key=lambda each: each.scale)
        shape = (*pixels, len(weight))
        return self._builder.op("CONV_2D", x, kernel, offsets, shape=shape, quantization=quantization, **_WHOLE_WINDOWS)

    def cast(self, name: str, x: Tensor) -> Tensor:
        return self._builder.requantize(x, self._quantizations[name])

    def softmax(self, name: str, x: Tensor, gain: float, hidden: torch.Tensor | None) -> Tensor:
        if hidden is None:
            return self._op("SOFTMAX", name, x, beta=gain)
        stacked = hidden.expand(self._node.shape) if math.prod(hidden.shape[:-2]) > 1 else hidden
        is_hidden = stacked.reshape(_with_three_axes(tuple(stacked.shape)))
        limits = np.iinfo(self.dtype)
        steps = quantization_of(x).scale + self._quantizations[masked_name(name)].scale
        saturating = _constant(self._builder, is_hidden * -steps * (limits.max - limits.min))
        probabilities = self._op("SOFTMAX", name, self._op("ADD", masked_name(name), x, saturating), beta=gain)
        # Scores below the calibration's range saturate too, and then a hidden one would get its share.
        is_seen = self._builder.quantized_constant((~is_hidden).numpy(), Quantization(1.0, 0))
        return self._builder.op("MUL", probabilities, is_seen)

    def part(self, x: Tensor, axis: int, span: range) -> Tensor:
        starts = [0] * len(x.shape)
        shape = list(x.shape)
        starts[axis] = span.start
        shape[axis] = len(span)
        return self._builder.crop(x, tuple(starts), tuple(shape))

    def join(self, rows: Sequence[Tensor]) -> Tensor:
        return self._builder.concatenate(list(rows), axis=1)


@contextmanager
def _with_type(builder: Int8Builder, dtype: str) -> Iterator[None]:
    own = builder.dtype
    builder.dtype = dtype
    yield
    builder.dtype = own


def _widened(builder: Int8Builder, x: Tensor) -> Tensor:
    """An int8 tensor in the builder's type."""
    if x.dtype == builder.dtype:
        return x
    return builder.requantize(x, Quantization.for_int16(quantization_of(x).scale / 128))


def composite(writer: Int8Writer, node: Composite, *operands: LaidOut) -> None:
    """It writes the layer's other results too."""
    builder = writer.builder
    plan = node.recipe.plan
    assert plan is not None
    with _with_type(builder, plan.dtype):
        tensors = [x.arranged(builder, layout.graph_order(x.value), _with_three_axes(x.value.shape)) for x in operands]
        results = plan.formula(_InFile(writer, node, plan), *(_widened(builder, tensor) for tensor in tensors))
    if len(builder.tensors) > MOST_ENTRIES:
        raise UnsupportedError(
            f"with its steps unrolled, the file has more than {MOST_ENTRIES:,} tensors. Shorten the sequence ahead of "
            "it, with pooling or a strided convolution, or convert one step that takes and returns its state."
        )
    for sibling in writer.graph.nodes:
        if not isinstance(sibling, Composite) or sibling.recipe is not node.recipe:
            continue
        result = results[sibling.result_index]
        quantization = writer.scales.choose(sibling)
        if result.dtype != builder.dtype:
            result = builder.requantize(result, quantization)
        writer.fused.add(sibling)
        writer.record_layer(sibling, node.recipe.kind, in_order(result, sibling, tuple(range(len(sibling.shape)))))


def _merged_stacks(shapes: Sequence[Shape]) -> list[Shape]:
    """The axes ahead of two operands' matrices, with neighbours merged wherever they broadcast in the same way."""
    stacks = merged_axes([shape[:-2] for shape in shapes])
    if len(stacks[0]) > _MOST_STACK_AXES:
        raise UnsupportedError("its operands broadcast along too many axes. Expand one of them first.")
    return stacks


def matrix_product(writer: Int8Writer, node: MatrixProduct, *computed: LaidOut) -> None:
    """Both operands get the terms of each sum on their last axis. The kernel would copy one that has them elsewhere."""
    builder = writer.builder
    _note_builds(writer, node, "BATCH_MATMUL")
    operands = node.operands(computed)
    rank = len(node.shape)
    own_order = tuple(range(rank))
    orders = (own_order, (*own_order[:-2], rank - 1, rank - 2))
    shapes = [x.value.shape if isinstance(x, LaidOut) else tuple(x.shape) for x in operands]
    stacks = _merged_stacks(shapes)
    tensors = []
    for operand, order, shape, stack in zip(operands, orders, shapes, stacks):
        in_file = (*stack, *layout.permuted(shape, order)[-2:])
        if isinstance(operand, LaidOut):
            tensors.append(operand.arranged(builder, order, in_file))
        else:
            tensors.append(_constant(builder, operand.permute(order).reshape(1, *in_file)))
    shape = (*np.broadcast_shapes(*stacks), *node.shape[-2:])
    quantization = writer.result_quantization(node, "BATCH_MATMUL", tensors)
    result = builder.op("BATCH_MATMUL", *tensors, shape=shape, quantization=quantization, adjY=True)
    writer.record_layer(node, "BATCH_MATMUL", in_order(result, node, own_order))


def offset(writer: Int8Writer, node: Offset, operand: LaidOut) -> None:
    """The constant is stored as the operand is."""
    builder = writer.builder
    stored = node.offset.flatten()[np.argsort(operand.positions.ravel())].reshape(1, *operand.tensor.shape)
    tensors = [operand.tensor, _constant(builder, stored)]
    writer.add_with_activation(node, "ADD", tensors, operand.tensor.shape, operand.positions)


def lookup(writer: Int8Writer, node: Lookup, indices: LaidOut) -> None:
    """GATHER_ND stops at an index out of range, so the indices are clamped first. Not all builds have GATHER."""
    builder = writer.builder
    count = math.prod(indices.value.shape)
    width = node.table.shape[1]
    clamped = indices.tensor
    for kind, limit in (("MAXIMUM", 0), ("MINIMUM", len(node.table) - 1)):
        clamped = builder.op(kind, builder.reshape(clamped, (count, 1)), builder.constant([limit], np.int32))
    with _with_type(builder, "int8"):
        rows = builder.op("GATHER_ND", _constant(builder, node.table), clamped, shape=(count, width))
    writer.graph.note(node.origin, "its indices are an int32 input, which the file clamps to the rows of the table")
    positions = (indices.positions[..., None] * width + np.arange(width)).astype(np.int32)
    writer.with_weights.append(node)
    writer.record_layer(node, "GATHER_ND", laid_out(_widened(builder, rows), node, positions))


RULES: dict[type[Node], Callable[..., None]] = {
    Composite: composite,
    MatrixProduct: matrix_product,
    Offset: offset,
    Lookup: lookup,
}
