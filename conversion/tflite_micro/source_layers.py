"""Pairs the written file's layers with the quantized tensors of its ONNX source, for `compare --against`."""

from dataclasses import replace

from bittrue.conversion.float_graph.nodes import Node, QdqPair, glue_op
from bittrue.conversion.tflite_micro.lowering.writer import Int8Writer
from bittrue.conversion.tflite_micro.portable.rewriting import RewrittenNetwork
from bittrue.exporter.tflite import layout
from bittrue.files.tflite.metadata import SOURCE_ENTRY
from bittrue.files.tflite.model import Network, metadata_entry
from bittrue.files.tflite.source_record import PairedLayer, SourceRecord
from bittrue.graph import ops


def _paired_layers(writer: Int8Writer, written: RewrittenNetwork) -> list[PairedLayer]:
    """A tensor is left out if an operator has fused it away, or if no order of its axes describes how it is stored."""
    layers = []
    for node, result in writer.results.items():
        if not isinstance(node, QdqPair) or not written.has_layer_with(result.tensor):
            continue
        order = layout.cheapest_order([result])
        if result.is_in_order(order):
            order_in_source = tuple(node.order[axis] for axis in order)
            layers.append(PairedLayer(node.tensor, written.layer_with(result.tensor), order_in_source))
    return layers


def _tensor_behind(output: Node) -> str | None:
    while isinstance(glue_op(output), ops.Reshape | ops.Transpose):
        output = output.inputs[0]
    return output.tensor if isinstance(output, QdqPair) else None


def with_source_record(writer: Int8Writer, written: RewrittenNetwork, checksum: str) -> Network:
    """The written network, with the record in its metadata. `checksum` is that of the source."""
    outputs = [_tensor_behind(output.node) for output in writer.graph.outputs]
    record = SourceRecord(checksum, _paired_layers(writer, written), outputs)
    metadata = written.network.metadata | {SOURCE_ENTRY: metadata_entry(record.encode())}
    return replace(written.network, metadata=metadata)
