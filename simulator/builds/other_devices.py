"""A TFLite model on each of the other devices, sorted by whether they can give other outputs."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from bittrue.files import BittrueError
from bittrue.graph.graph import Graph
from bittrue.graph.model import Model
from bittrue.simulator.builds.equivalence import compute_alike
from bittrue.simulator.builds.rereading import graph_on, network_of
from bittrue.targets.tflite_micro.target import BUILDS, MicroBuild


@dataclass
class OtherDevices:
    """Each device but the model's own is in one of these, in the order of the table of builds."""

    differing: dict[str, Model] = field(default_factory=dict)  # the network as each computes it
    alike: list[str] = field(default_factory=list)  # proven to give the same outputs for every input
    refusing: list[str] = field(default_factory=list)  # they get a layer wrong in a way that cannot be simulated


def layers_computed_differently(graph: Graph, other: Graph) -> Iterator[str]:
    """Of the layers that the outputs depend on, those that are not proven equal in two readings of one network."""
    results = [output.tensor for output in graph.outputs] + [state.written for state in graph.states]
    needed = {node.layer for node in graph.needed_for(results)}
    for own, theirs in zip(graph.layers, other.layers, strict=True):
        if own.name in needed and not compute_alike(own, theirs):
            yield own.name


def give_same_outputs(graph: Graph, other: Graph) -> bool:
    """Whether that is proven for every input."""
    return next(layers_computed_differently(graph, other), None) is None


def other_devices(model: Model) -> OtherDevices | None:
    """None if they cannot be told, since the model has no TFLite operators."""
    if not isinstance(model.target, MicroBuild) or network_of(model) is None:
        return None
    others = OtherDevices()
    for name, build in BUILDS.items():
        if name == model.target.name:
            continue
        try:
            graph = graph_on(model, build)
        except BittrueError:
            others.refusing.append(name)
            continue
        if give_same_outputs(model.graph, graph):
            others.alike.append(name)
        else:
            others.differing[name] = Model.of(graph, build, sequence=model.is_sequence)
    return others
