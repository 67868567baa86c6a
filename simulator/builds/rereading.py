"""A TFLite model as another build of tflite-micro computes it. The model's own operators are imported again."""

from dataclasses import replace

from bittrue.exporter.tflite import definitions
from bittrue.files.tflite.model import Network, Operator
from bittrue.graph.graph import Graph, Layer
from bittrue.graph.model import Model
from bittrue.importer.tflite.reading import to_graph
from bittrue.targets.tflite_micro.target import MicroBuild


def network_of(model: Model) -> Network | None:
    """The model's TFLite operators. None for a chip's model, and for an export of a release that did not keep them."""
    if not model.has_graph or not definitions.has_definitions(model.graph):
        return None
    return definitions.to_network(model.graph, model.target.name)


def graph_on(model: Model, build: MicroBuild) -> Graph:
    """For a model that has a `network_of`. If the build cannot compute it, this raises a `BittrueError`."""
    return to_graph(definitions.to_network(model.graph, build.name), build)


def layer_on(operator: Operator, build: MicroBuild) -> Layer:
    """One operator by itself. If the build cannot compute it, this raises a `BittrueError`."""
    operands = list(dict.fromkeys(tensor for tensor in operator.inputs if tensor is not None))
    inputs = [tensor for tensor in operands if tensor.data is None]
    if not inputs:  # a graph needs an input, even if the operator has only constants
        inputs = [replace(operator.outputs[0])]
    network = Network([*operands, *operator.outputs], inputs, list(operator.outputs), [operator], metadata={})
    return to_graph(network, build).layers[-1]
