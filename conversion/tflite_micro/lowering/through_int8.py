"""In a file with int16 activations, an operator that has no int16 kernel is computed in int8, between QUANTIZEs."""

from collections.abc import Callable
from dataclasses import replace

from bittrue.conversion.float_graph.nodes import Node
from bittrue.conversion.tflite_micro.lowering.int8_builder import quantization_of
from bittrue.conversion.tflite_micro.lowering.writer import Int8Writer
from bittrue.conversion.tflite_micro.scales import Quantization
from bittrue.exporter.tflite.layout import LaidOut

_FINER = 2**7  # int8 has up to 255 steps from its zero point, and int16 holds this multiple of them


def through_int8(rule: Callable[..., None], writer: Int8Writer, node: Node, *operands: LaidOut) -> None:
    """Apply a lowering rule as in an int8 file. The rule must record a layer."""
    builder = writer.builder
    with writer.in_int8():
        narrow_operands = []
        for source, operand in zip(node.inputs, operands):
            narrow = builder.requantize(operand.tensor, writer.scales.choose_for_operand(source))
            narrow_operands.append(replace(operand, tensor=narrow))
        rule(writer, node, *narrow_operands)
    layer = writer.layers[-1]
    scale = quantization_of(layer.result.tensor).scale
    wide = builder.requantize(layer.result.tensor, Quantization.for_int16(scale / _FINER))
    writer.results[layer.last_node] = replace(layer.result, tensor=wide)
    writer.graph.note(node.origin, f"it is computed in int8, since {layer.kind} has no kernel for int16")
