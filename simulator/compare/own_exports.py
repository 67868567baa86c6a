"""What one of bittrue's own ONNX exports tells of itself, and no input at hand may show.

Such a file holds its graph. It is not the model if it is for another build of tflite-micro, or if the model's code
clamps an output at other limits.
"""

import onnx

from bittrue.files import listing, onnx_metadata
from bittrue.graph import in_onnx, ops
from bittrue.graph.graph import Graph
from bittrue.graph.model import Model
from bittrue.graph.ops.value import clamp_range
from bittrue.simulator.builds.equivalence import compute_alike
from bittrue.simulator.compare.results import Check
from bittrue.simulator.engines.file_runner import FileRunner
from bittrue.simulator.engines.onnxruntime.onnx_file import OnnxFile


def embedded_graph(exported: onnx.ModelProto) -> Graph | None:
    """None for a file that has none, or that was edited after its export."""
    if "graph" not in onnx_metadata.properties(exported) or in_onnx.is_edited(exported):
        return None
    graph, _ = in_onnx.extract(exported)
    return graph


def _limits(graph: Graph, tensor: str) -> set[tuple[str, ops.Range]]:
    """Each layer or input whose values the glue brings to this tensor, with the range that its clamps leave them."""
    node = graph.by_name.get(tensor)
    if node is None or node.layer is not None:
        return {(tensor, graph.values[tensor].range)}
    limits = {limit for operand in node.inputs for limit in _limits(graph, operand)}
    if isinstance(node.op, ops.Clamp):
        return {(source, clamp_range(values, (node.op.low, node.op.high))) for source, values in limits}
    return limits if isinstance(node.op, ops.MOVES) else {(source, node.value.range) for source, _ in limits}


def _layer_ranges(graph: Graph) -> dict[str, ops.Range]:
    return {layer.name: layer.value.range for layer in graph.layers}


def check_output_limits(check: Check, graph: Graph | None, file: FileRunner) -> None:
    """Only between graphs with the same layers. In another, a layer may do what the glue does in this one."""
    in_file = embedded_graph(file.model) if isinstance(file, OnnxFile) else None
    if graph is None or in_file is None or _layer_ranges(graph) != _layer_ranges(in_file):
        return
    for index, (own, other) in enumerate(zip(graph.outputs, in_file.outputs)):
        expected = _limits(graph, own.tensor)
        actual = _limits(in_file, other.tensor)
        for source, (low, high) in sorted(actual - expected):
            wanted = [values for name, values in sorted(expected) if name == source]
            if wanted:
                check.faults.append(
                    f"Its output{index} limits {source} to {low}..{high}, where {wanted[0][0]}..{wanted[0][1]} is "
                    "expected."
                )


def check_device(check: Check, model: Model, file: FileRunner) -> None:
    """For a standard int8 model. A file for another device passes only if its layers are proven to be the same."""
    if not isinstance(file, OnnxFile) or file.properties.get("device", model.target.name) == model.target.name:
        return
    exported_for = f"It was exported for the device {file.properties['device']}, and not for {model.target.name}"
    remedy = f"Export it again with --device {model.target.name}."
    graph = embedded_graph(file.model)
    if graph is None:
        check.unchecked.append(f"{exported_for}. {remedy}")
        return
    in_file = {layer.name: layer for layer in graph.layers}
    differing = [
        layer.name
        for layer in model.graph.layers
        if layer.name not in in_file or not compute_alike(layer, in_file[layer.name])
    ]
    if differing:
        check.faults.append(f"{exported_for}, which computes {listing(differing)} differently. {remedy}")


def check_state_ports(check: Check, is_sequence: bool, file: FileRunner) -> None:
    """A file without state cannot compute a sequence, even if it is equal on the inputs at hand."""
    if is_sequence and not file.has_state:
        check.faults.append("It carries no state from one input to the next. Export it with --sequence.")
