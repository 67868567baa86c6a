"""The first layer that differs, alone, as a test case for a bug report."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray

from bittrue.exporter.onnx import integer
from bittrue.files import onnx_cases, onnx_metadata
from bittrue.files.errors import InputError, UnsupportedError
from bittrue.files.values import Batch
from bittrue.graph.graph import Graph, Output
from bittrue.layers.capture import running
from bittrue.layers.capture.captured import Captured
from bittrue.layers.capture.running import Run
from bittrue.simulator.engines.onnxruntime.onnx_file import read_onnx

_GRAPH_NAME = "reduced layer"


def _cut(file: onnx.ModelProto, layer: str, batch: Batch, run: Run) -> dict[str, bytes]:
    """The file's own nodes for the layer, so that the case shows the file's fault, or the runtime's on it."""
    stored = onnx_metadata.stored_layers(file)
    known = {
        x.tensor: run.layers[name] * 2.0**x.exponent + x.offset for name, x in stored.items() if name in run.layers
    }
    known |= {port.name: x for port, x in zip(file.graph.input, batch)}
    needed = {stored[layer].tensor}
    nodes: list[onnx.NodeProto] = []
    for node in reversed(file.graph.node):
        if any(name in needed and (name == stored[layer].tensor or name not in known) for name in node.output):
            nodes.insert(0, node)
            needed.update(node.input)
    inferred = onnx.shape_inference.infer_shapes(file).graph
    types = {x.name: x.type.tensor_type.elem_type for x in (*inferred.value_info, *inferred.input, *inferred.output)}

    def ports(names: Sequence[str]) -> list[onnx.ValueInfoProto]:
        return [
            onnx.helper.make_tensor_value_info(x, types.get(x, onnx.TensorProto.FLOAT), known[x].shape) for x in names
        ]

    inputs, outputs = (
        [name for name in known if name in needed and name != stored[layer].tensor],
        [stored[layer].tensor],
    )
    constants = [tensor for tensor in file.graph.initializer if tensor.name in needed]
    graph = onnx.helper.make_graph(nodes, _GRAPH_NAME, ports(inputs), ports(outputs), constants)
    model = onnx.helper.make_model(graph, opset_imports=file.opset_import, ir_version=file.ir_version)
    return onnx_cases.as_files(model, *([known[name] for name in names] for names in (inputs, outputs)))


def _rebuild(graph: Graph, layer: str, batch: Batch, run: Run) -> dict[str, bytes]:
    nodes = tuple(node for node in graph.nodes if node.layer == layer)
    tensors: dict[str, NDArray[np.int64]] = running.with_glue(graph, batch, run)
    inputs = {name: graph.values[name] for name in nodes[0].inputs}
    if not all(value.is_byte for value in inputs.values()):
        raise UnsupportedError(f"{layer}: takes values wider than 8 bits, so it cannot be saved alone.")
    alone = replace(graph, inputs=inputs, nodes=nodes, outputs=(Output(layer),))
    model = integer.build(alone)
    model.graph.name = _GRAPH_NAME
    return onnx_cases.as_files(model, [tensors[name] for name in inputs], [tensors[layer]])


def require_harmless(folder: Path, against: Path | None) -> None:
    """An older case may be replaced, but not a golden set or a model that happens to be called model.onnx."""
    path = folder / onnx_cases.MODEL
    if path.exists() and (
        (against and against.resolve() == path.resolve()) or read_onnx(path).graph.name != _GRAPH_NAME
    ):
        raise InputError(f"{folder}: holds a {onnx_cases.MODEL} that --reduce would replace. Name another folder.")


def reduce(captured: Captured, layer: str, batch: Batch, file: onnx.ModelProto | None) -> dict[str, bytes]:
    """The files of the case, for a batch of one. Without an ONNX file to cut it from, the layer is exported afresh."""
    run = running.simulate(captured, batch, layers=True)
    return _rebuild(captured.graph, layer, batch, run) if file is None else _cut(file, layer, batch, run)
