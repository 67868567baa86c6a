"""Read a layer's shapes, types and cost from the graph. Nothing here depends on the target."""

import math
from collections.abc import Sequence

import numpy as np

from bittrue.files import sizes_text
from bittrue.files.values import HIGHEST, LOWEST
from bittrue.graph import ops
from bittrue.graph.definition import Parameter, Variable
from bittrue.graph.graph import Graph, Layer
from bittrue.simulator.inspection.result import NetworkInput, Row

_BIAS_BYTES = 4  # a bias is stored as int32, or as int64 for sums of 64 bits
# Their bodies hold constants that the file does not, and keep the file's in a table.
_WITH_CONSTANTS_OF_THEIR_OWN = ("ARG_MAX", "ARG_MIN", "GATHER", "GATHER_ND", "EMBEDDING_LOOKUP")


def network_inputs(graph: Graph) -> tuple[NetworkInput, ...]:
    values = graph.inputs.values()
    return tuple(NetworkInput(value.shape, value.dtype, value.scale, value.zero_point) for value in values)


def _convolution_kind(op: ops.Convolution) -> str:
    if op.groups > 1 and op.groups == len(op.weight):
        return "depthwise"
    if isinstance(op, ops.ConvTranspose):
        return "transposed"
    return "grouped" if op.groups > 1 else "conv"


def _step_text(op: ops.Op) -> str:
    if isinstance(op, ops.Pool):
        return f"{op.kind} pool {sizes_text(op.window)}"
    if isinstance(op, ops.Elementwise):
        return op.kind
    if not isinstance(op, ops.Weighted):
        return "passthrough"
    text = "linear"
    if isinstance(op, ops.Convolution):
        text = f"{_convolution_kind(op)} {sizes_text(op.kernel)}"
    if op.rescale is None:
        return f"{text} wide"
    if op.rescale.activation:
        return f"{text} {op.rescale.activation}"
    return text


def _operation_text(layer: Layer) -> str:
    """An operator of a file is told by its kind. A layer that only its body defines is told by its steps."""
    if layer.definition:
        return layer.kind.lower()
    steps = dict.fromkeys(_step_text(node.op) for node in layer.body)
    return ", ".join(steps)


def _multiply_accumulates(graph: Graph, layer: Layer) -> int:
    total = 0
    for node in layer.body:
        if layer.kind in ("SVDF", "BATCH_MATMUL") and isinstance(node.op, ops.Elementwise):  # products, to be summed
            total += math.prod(node.value.shape)
        if not isinstance(node.op, ops.Weighted):
            continue
        if layer.kind in ("CONV_2D", "DEPTHWISE_CONV_2D"):  # between several images, its body has rows that it drops
            total += node.op.weight.size * math.prod(layer.value.shape) // len(node.op.weight)
        elif layer.kind not in ("TRANSPOSE_CONV", "ConvTranspose") or layer.definition is None:
            total += node.op.multiplications(graph.operand(node))
        elif layer.inputs:  # its body spreads the input out with zeros, which a runtime does not multiply
            shape = graph.values[layer.inputs[0]].shape
            pixels = math.prod(shape[1:] if layer.definition.file_format == "onnx" else shape[:-1])
            total += node.op.weight.size * pixels
    return total


def _constant_bytes(op: ops.Op) -> int:
    if isinstance(op, ops.Constant):
        return op.values.size * (2 if op.values.dtype == np.int16 else 1)
    if not isinstance(op, ops.Weighted):
        return 0
    biases = 0 if op.bias is None else op.bias.size
    has_64_bit_sums = op.rescale is not None and op.rescale.multiplier.rounding == ops.Rounding.ONCE_IN_64_BITS
    return op.weight.size + (2 * _BIAS_BYTES if has_64_bit_sums else _BIAS_BYTES) * biases


def _weight_bytes(layer: Layer) -> int:
    if layer.kind in _WITH_CONSTANTS_OF_THEIR_OWN and layer.definition:
        operands = layer.definition.operands
        return sum(x.values.size for x in operands if isinstance(x, Parameter) and x.values.dtype == "int8")
    operands = layer.definition.operands if layer.definition else ()
    if any(isinstance(operand, Variable) for operand in operands):  # its body repeats weights, and holds the state
        return sum(operand.values.nbytes for operand in operands if isinstance(operand, Parameter))
    saved = sum(operand.values.size // 2 for operand in operands if isinstance(operand, Parameter) and operand.is_int4)
    return sum(_constant_bytes(node.op) for node in layer.body) - saved


def _accumulator_bound(op: ops.Weighted, result: ops.Value) -> int:
    """The layer's operand has the type of its result, if that is int16."""
    low, high = ops.INT16_RANGE if result.dtype == "int16" else (LOWEST, HIGHEST)
    largest_operand = max(high - op.input_zero, op.input_zero - low)
    return op.accumulator_bound(largest_operand)


def row_of(graph: Graph, layer: Layer, inputs: Sequence[str]) -> Row:
    """`inputs` are the tensors that the layer reads from memory."""
    distinct_inputs = tuple(dict.fromkeys(inputs))
    weighted = next((node.op for node in layer.body if isinstance(node.op, ops.Weighted)), None)
    return Row(
        name=layer.name,
        operation=_operation_text(layer),
        inputs=distinct_inputs,
        input_shapes=tuple(graph.values[tensor].shape for tensor in distinct_inputs),
        output_shape=layer.value.shape,
        type=layer.value.dtype,
        scale=layer.value.scale,
        zero_point=layer.value.zero_point,
        weight_bits=weighted.weight_bits if weighted else None,
        macs=_multiply_accumulates(graph, layer),
        weight_bytes=_weight_bytes(layer),
        accumulator_bound=_accumulator_bound(weighted, layer.value) if weighted else None,
    )


def peak_activation_bytes(graph: Graph, rows: Sequence[Row]) -> int:
    """The most bytes that are alive at once. A tensor lives from the layer that writes it to the last that reads it."""
    first_use = {row.name: position for position, row in enumerate(rows)}
    last_use = {}
    for position, row in enumerate(rows):
        for tensor in (row.name, *row.inputs):
            last_use[tensor] = position
    for output in graph.outputs:
        last_use[output.tensor] = len(rows)
    alive = np.zeros(len(rows) + 1, np.int64)  # during each layer, and after the last
    for tensor, last in last_use.items():
        value = graph.values[tensor]
        first = first_use.get(tensor, 0)  # the network's inputs are there from the start
        alive[first : last + 1] += math.prod(value.shape) * np.dtype(value.dtype).itemsize
    return int(alive.max())
