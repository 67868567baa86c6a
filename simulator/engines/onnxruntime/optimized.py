"""The graph that ONNX Runtime really runs for a file, as its own optimizer writes it.

The optimizer renames tensors, but a node that it fuses or rewrites keeps the name of the node that it stems from. So
the file's nodes are first named after their indices.
"""

import copy
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import onnx
import onnxruntime
from onnx import helper

from bittrue.files import onnx_sessions, onnx_tensors
from bittrue.files.values import Array
from bittrue.importer.onnx.quantized.tail import nodes_behind

# Families of CPU differ in whether the optimizer fuses int8 activations as they are, or first tries to make them uint8.
Family = Literal["x86", "arm64"]

_INDEX_IN_NAME = re.compile(r"#(\d+)#")


def _optimize(file: onnx.ModelProto, family: Family | None) -> onnx.ModelProto:
    numbered = copy.deepcopy(file)
    for index, node in enumerate(numbered.graph.node):
        node.name = f"#{index}#"
    options = onnx_sessions.session_options(threads=1)
    if family is not None:
        # The last level only chooses layouts and blocks for the CPU at hand.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.add_session_config_entry("session.qdqisint8allowed", "1" if family == "arm64" else "0")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "optimized.onnx"
        options.optimized_model_filepath = str(path)
        onnxruntime.InferenceSession(numbered.SerializeToString(), options, providers=["CPUExecutionProvider"])
        return onnx.load(path)


class OptimizedGraph:
    def __init__(self, file: onnx.ModelProto, family: Family | None) -> None:
        """With a `family`, the result is the same on every machine. Without, it is just what runs on this one."""
        self._model = _optimize(file, family)
        graph = self._model.graph
        self._constants = {tensor.name: tensor for tensor in graph.initializer}
        self.kinds = [node.op_type for node in graph.node]
        self.computed = [name for node in graph.node for name in node.output if name]

        self._dtypes = {tensor.name: _dtype_name(tensor.data_type) for tensor in graph.initializer}
        everything = self.session(self.computed, threads=1)  # the saved graph does not have the types of new tensors
        for port in (*everything.get_inputs(), *everything.get_outputs()):
            self._dtypes[port.name] = port.type.removeprefix("tensor(").removesuffix(")")

        self.nodes_by_origin: list[tuple[int, onnx.NodeProto]] = []  # in order, with the index of the file's node
        for node in graph.node:
            origin = _INDEX_IN_NAME.search(node.name)
            if origin:
                self.nodes_by_origin.append((int(origin[1]), node))

    def dtype(self, tensor: str) -> str:
        """ONNX's name for the type, which for integers is NumPy's too."""
        return self._dtypes[tensor]

    def constant(self, tensor: str) -> Array | None:
        return onnx_tensors.to_array(self._constants[tensor]) if tensor in self._constants else None

    def cut(self, starts: Mapping[str, Array], end: str, result: Array) -> onnx.ModelProto:
        """The nodes that lead to the tensor `end` from any of the `starts`. The arrays give the ports' types."""
        nodes = nodes_behind(self._model.graph.node, [end], starts)
        read = {name for node in nodes for name in node.input}
        inputs = [_port(name, values) for name, values in starts.items() if name in read]
        constants = [tensor for name, tensor in self._constants.items() if name in read]
        graph = helper.make_graph(nodes, "part", inputs, [_port(end, result)], constants)
        domains = {"", *(node.domain for node in nodes)}
        opsets = [entry for entry in self._model.opset_import if entry.domain in domains]
        return helper.make_model(graph, opset_imports=opsets, ir_version=self._model.ir_version)

    def session(self, tensors: list[str], threads: int) -> Any:
        """It gives the outputs and these tensors. Nothing is optimized again, so showing them changes no node."""
        exposed = copy.deepcopy(self._model)
        outputs = {port.name for port in exposed.graph.output}
        for name in dict.fromkeys(tensors):
            if name not in outputs:
                exposed.graph.output.add(name=name)
        return onnx_sessions.session(exposed, threads, optimize=False)


def _port(name: str, values: Array) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(values.dtype), values.shape)


def _dtype_name(data_type: int) -> str:
    return str(onnx.TensorProto.DataType.Name(data_type)).lower()
