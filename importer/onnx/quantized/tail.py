"""The host's tail: the float operators that follow the last quantized one, as an ONNX model of their own."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper

from bittrue.files import onnx_sessions
from bittrue.files.values import Array, Arrays, Batch, Shape
from bittrue.graph.graph import upstream


class Start(NamedTuple):
    """A tensor of the file that the tail reads."""

    layer: str
    dtype: str
    shape: Shape  # in the file, for one input


def nodes_behind(
    nodes: Sequence[onnx.NodeProto], outputs: Sequence[str], exact: Container[str]
) -> list[onnx.NodeProto]:
    """The nodes that lead to the outputs from the tensors that are known exactly."""
    producers = {name: index for index, node in enumerate(nodes) for name in node.output if name not in exact}
    wanted = [producers[name] for name in outputs if name in producers]

    def read_by(index: int) -> list[int]:
        return [producers[name] for name in nodes[index].input if name in producers]

    return [nodes[index] for index in upstream(range(len(nodes)), wanted, lambda index: index, read_by)]


def as_model(file: onnx.ModelProto, nodes: Sequence[onnx.NodeProto], starts: Mapping[str, Start]) -> onnx.ModelProto:
    """It has the file's outputs, and its inputs are named after the layers that it reads."""
    inputs = []
    renaming = []
    for tensor, start in starts.items():
        element_type = helper.np_dtype_to_tensor_dtype(np.dtype(start.dtype))
        inputs.append(helper.make_tensor_value_info(start.layer, element_type, [None, *start.shape[1:]]))
        renaming.append(helper.make_node("Identity", [start.layer], [tensor]))
    outputs = [helper.make_empty_tensor_value_info(port.name) for port in file.graph.output]
    needed = {name for node in nodes for name in node.input} | {port.name for port in outputs}
    constants = [tensor for tensor in file.graph.initializer if tensor.name in needed]
    graph = helper.make_graph([*renaming, *nodes], "tail", inputs, outputs, constants)
    return helper.make_model(graph, opset_imports=file.opset_import, ir_version=file.ir_version)


@dataclass
class TailRunner:
    """Runs the tail on ONNX Runtime, for each input by itself, as the rest of the file is read."""

    model: onnx.ModelProto
    starts: Sequence[Start]
    batch_size: int  # that the file has, which is filled with copies of the input

    def __post_init__(self) -> None:
        self._session = onnx_sessions.session(self.model, threads=1)

    def __reduce__(self) -> tuple[object, ...]:
        """A session cannot be copied, so a copy opens its own."""
        return TailRunner, (self.model, self.starts, self.batch_size)

    def _for_one_input(self, layers: Mapping[str, Array], row: int) -> Arrays:
        feed = {}
        for start in self.starts:
            values = layers[start.layer][row].astype(start.dtype).reshape(start.shape or (1,))
            feed[start.layer] = np.concatenate([values] * self.batch_size)
        results = []
        for output in self._session.run(None, feed):
            values = np.atleast_1d(output)
            first_input = values[: len(values) // self.batch_size]
            results.append(first_input[0] if len(first_input) == 1 else first_input)
        return results

    def __call__(self, batch: Batch, layers: Mapping[str, Array]) -> Arrays:
        rows = [self._for_one_input(layers, row) for row in range(len(batch[0]))]
        return [np.stack(outputs) for outputs in zip(*rows)]
