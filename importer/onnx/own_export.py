"""Read the labels and the graph that bittrue stores in the metadata of its own ONNX exports.

The ONNX nodes are not translated back. An exact export embeds the graph that it computes, under a checksum of the file.
"""

from dataclasses import dataclass
from typing import Any

import onnx

from bittrue.files import onnx_metadata
from bittrue.files.values import Shape
from bittrue.graph import in_onnx
from bittrue.graph.graph import Graph
from bittrue.targets.tflite_micro.target import renamed_since_d5b9320


@dataclass(frozen=True)
class EmbeddedGraph:
    graph: Graph
    output_shapes: tuple[Shape, ...]  # of the whole file, which differ from the graph's if the host has a tail
    tail_fields: dict[str, Any] | None  # those fields of `Tail` that the file stores, if the host has a tail


def read_labels(exported: onnx.ModelProto) -> dict[str, str]:
    """What the file says of itself, with its device under today's name. Empty for a file from elsewhere."""
    labels = onnx_metadata.properties(exported)
    if "device" in labels and "version" not in labels:
        labels["device"] = renamed_since_d5b9320(labels["device"])
    return labels


def _declared_shape(port: onnx.ValueInfoProto) -> Shape:
    """Without the batch axis."""
    return tuple(size.dim_value for size in port.type.tensor_type.shape.dim[1:])


def read_embedded_graph(exported: onnx.ModelProto) -> EmbeddedGraph:
    """For a file that has a graph among its labels, and that has not been edited."""
    graph, tail_fields = in_onnx.extract(exported)
    if tail_fields:
        _, outputs = onnx_metadata.own_ports(exported)
        output_shapes = tuple(_declared_shape(port) for port in outputs)
    else:
        output_shapes = tuple(graph.values[output.tensor].shape for output in graph.outputs)
    return EmbeddedGraph(graph, output_shapes, tail_fields)
