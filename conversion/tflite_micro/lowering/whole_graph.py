"""Lowering a whole float graph: its inputs, each node by the rule for its class, and its outputs."""

from collections.abc import Callable
from typing import NamedTuple

from bittrue.conversion.float_graph.nodes import Activation, Affine, Glue, Input, Node, QdqPair, Sum, Weighted
from bittrue.conversion.tflite_micro.functions.nodes import Function
from bittrue.conversion.tflite_micro.lowering import lookahead, sequences, tables, unweighted, weighted
from bittrue.conversion.tflite_micro.lowering.writer import Int8Writer, in_order
from bittrue.conversion.tflite_micro.nodes import Builtin, Clamp, ConstantChannel, Convolution
from bittrue.exporter.tflite import layout
from bittrue.files import place
from bittrue.files.tflite.model import Tensor
from bittrue.files.values import Shape

# A rule takes the writer, the node, and a `LaidOut` for each operand. It puts the node's result into `writer.results`.
_RULES: dict[type[Node], Callable[..., None]] = {
    Convolution: weighted.convolution,
    Weighted: weighted.linear,
    Affine: weighted.affine,
    Sum: unweighted.sum_,
    Builtin: unweighted.builtin,
    Activation: unweighted.clamp,
    Clamp: unweighted.clamp,
    QdqPair: unweighted.qdq_pair,
    ConstantChannel: unweighted.constant_channel,
    Glue: unweighted.glue,
    Function: tables.function,
    **sequences.RULES,
}


class Port(NamedTuple):
    """An input or an output of the file."""

    tensor: Tensor
    order: Shape  # in which it has the axes of the float model's tensor


def lower(writer: Int8Writer) -> tuple[list[Port], list[Port]]:
    """Write all of the writer's graph. Returns the inputs and the outputs."""
    graph = writer.graph
    inputs = [_add_input(writer, node, f"input{index}") for index, node in enumerate(graph.inputs)]
    for node in graph.nodes:
        if isinstance(node, Input) or node in writer.fused:
            continue
        writer.builder.scope = node.name
        with place(node.origin):
            operands = [writer.results[source] for source in node.inputs]
            _RULES[type(node)](writer, node, *operands)
    outputs = [_add_output(writer, output.node, f"output{index}") for index, output in enumerate(graph.outputs)]
    return inputs, outputs


def _add_input(writer: Int8Writer, node: Input, name: str) -> Port:
    order = lookahead.wanted_order(writer.graph, node)
    shape = layout.permuted(node.shape, order)
    if node.index_counts is None:
        tensor = writer.builder.tensor(name, shape, writer.builder.dtype, *writer.scales.choose(node))
    else:
        tensor = writer.builder.tensor(name, shape, "int32")
    writer.results[node] = in_order(tensor, node, order)
    return Port(tensor, order)


def _add_output(writer: Int8Writer, node: Node, name: str) -> Port:
    builder = writer.builder
    builder.scope = name
    result = writer.results[node]
    order = layout.cheapest_order([result])
    tensor = result.arranged(builder, order, layout.permuted(node.shape, order) or (1,))
    # A tensor that is an input or an output already must keep its name, so it is copied. Any other is renamed.
    is_port = tensor.name.startswith(("input", "output")) and "/" not in tensor.name
    first_to_rename = len(builder.tensors) if is_port else 0
    return Port(builder.named(tensor, name, first_to_rename), order)
