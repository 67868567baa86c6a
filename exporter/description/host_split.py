"""Where the chip's part of a model begins and ends.

*Glue* is what a model does between its layers: reshaping, slicing, concatenating and the like. Glue after the last
layers is left to the *host*, the microcontroller that runs the firmware. A reshape before the first layer costs
nothing, because the host can load the input in that shape.
"""

import math
from dataclasses import dataclass

from bittrue.exporter.description.chip import MOST_CHANNELS, as_image
from bittrue.files.values import HIGHEST, Shape
from bittrue.graph import ops
from bittrue.graph.graph import Graph, Node, input_name

GLUE_IN_WORDS: dict[type[ops.Op], str] = {
    ops.Transpose: "a transposition",
    ops.Take: "a reversal, upsampling, or a slice other than of rows that leaves out the last",
    ops.Concat: "a concatenation along rows or columns",
    ops.Pad: "padding outside a convolution",
    ops.Clamp: "a clamp",
}


@dataclass(frozen=True)
class HostSplit:
    chip_outputs: list[str]  # the last tensors that the chip can compute
    host_steps: list[str]  # in words, the glue from those to the model's outputs


def is_relu(graph: Graph, node: Node) -> bool:
    operand = graph.operand(node)
    if not isinstance(node.op, ops.Clamp) or not operand.is_byte:
        return False
    return node.op.low == 0 and node.op.high >= min(operand.high, HIGHEST)


def split_outputs(graph: Graph) -> HostSplit:
    """Walk back from each of the model's outputs, up to the first node that the chip can compute."""
    needed = {output.tensor for output in graph.outputs}
    chip_outputs = []
    host_steps = []
    for node in reversed(graph.nodes):
        if node.name not in needed:
            continue
        if _can_be_chip_output(graph, node):
            chip_outputs.append(node.name)
            continue
        needed.update(node.inputs)
        if isinstance(node.op, ops.Concat):
            host_steps.append("joining them")
        elif type(node.op) in GLUE_IN_WORDS:
            host_steps.append(GLUE_IN_WORDS[type(node.op)])
    return HostSplit(chip_outputs[::-1], list(dict.fromkeys(reversed(host_steps))))


def _can_be_chip_output(graph: Graph, node: Node) -> bool:
    if node.layer and isinstance(node.op, ops.Reshape):
        # This is a layer that only copies. It is needed only if there is nothing else for the chip to do.
        return all(isinstance(earlier.op, ops.Reshape) for earlier in graph.needed_for([node.name]))
    if node.layer or isinstance(node.op, ops.Pool):
        return True
    return is_relu(graph, node) and not _follows_host_glue(graph, node)


def _follows_host_glue(graph: Graph, node: Node) -> bool:
    """Whether glue that only the host can do lies between the last layer and this node."""
    between_layers = {glue.name for glue in graph.mid_network_glue}
    for earlier in graph.needed_for(node.inputs):
        is_trailing_glue = earlier.layer is None and earlier.name not in between_layers
        if is_trailing_glue and not isinstance(earlier.op, ops.Reshape | ops.Pool):
            return True
    return False


def loaded_shape(graph: Graph) -> Shape:
    """The shape in which the host loads the input: that after the model's leading reshapes, if the chip takes it."""
    tensor = input_name(0)
    original = graph.values[tensor].shape
    readers = graph.readers(tensor)
    while len(readers) == 1 and isinstance(readers[0].op, ops.Reshape):
        tensor = readers[0].name
        readers = graph.readers(tensor)
    reshaped = graph.values[tensor].shape
    if any(isinstance(reader.op, ops.Linear) for reader in readers):
        # Each value becomes a channel. With too many values for that, the linear layer has to flatten.
        values = math.prod(reshaped)
        reshaped = (values,) if values <= MOST_CHANNELS else original
    return as_image(reshaped if len(reshaped) <= 3 else original)
