"""The host's tail: the float operators that follow the last quantized one, as an ONNX model of their own."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper

from bittrue.files import onnx_sessions, onnx_tensors
from bittrue.files.values import Array, Arrays, Batch, Shape
from bittrue.graph.graph import upstream

_TRIAL_ROWS = 3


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


def _free_input_names(graph: onnx.GraphProto) -> None:
    """Rename any other tensor that has an input's name. The first nodes, one for each input, are its only readers."""
    ports = [*graph.initializer, *graph.output]
    taken = {name for node in graph.node for name in node.output} | {port.name for port in ports}
    for name in [port.name for port in graph.input if port.name in taken]:
        new_name = name
        while new_name in taken:
            new_name += "/in_file"
        for index, node in enumerate(graph.node):
            for names in (node.output,) if index < len(graph.input) else (node.input, node.output):
                names[:] = [new_name if old == name else old for old in names]
        for port in ports:
            if port.name == name:
                port.name = new_name


def as_model(
    file: onnx.ModelProto, nodes: Sequence[onnx.NodeProto], starts: Mapping[str, Start], weights: Mapping[str, Array]
) -> onnx.ModelProto:
    """It has the file's outputs, and its inputs are named after the layers that it reads.

    `weights` are the file's dequantized constants, which it holds as floats. The runtime would fuse a DequantizeLinear
    of weights and the float Gemm after it into a kernel that rounds its input to 8 bits, which the file does not do.
    """
    inputs = []
    renaming = []
    for tensor, start in starts.items():
        element_type = helper.np_dtype_to_tensor_dtype(np.dtype(start.dtype))
        inputs.append(helper.make_tensor_value_info(start.layer, element_type, [None, *start.shape[1:]]))
        renaming.append(helper.make_node("Identity", [start.layer], [tensor]))
    outputs = [helper.make_empty_tensor_value_info(port.name) for port in file.graph.output]
    needed = {name for node in nodes for name in node.input} | {port.name for port in outputs}
    constants = [tensor for tensor in file.graph.initializer if tensor.name in needed]
    constants += [onnx_tensors.from_array(values, name) for name, values in weights.items() if name in needed]
    graph = helper.make_graph([*renaming, *nodes], "tail", inputs, outputs, constants)
    _free_input_names(graph)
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

    def _beside_others(self, rows: int, seed: int) -> Arrays:
        """The outputs for a trial batch. Its first input is always the same, and the seed chooses the others."""
        generators = [np.random.default_rng([seed * row, row]) for row in range(rows)]
        feed = {}
        for start in self.starts:
            parts = [generator.integers(1, 8, start.shape or (1,)) for generator in generators]
            feed[start.layer] = np.concatenate(parts).astype(start.dtype)
        return [np.atleast_1d(output) for output in self._session.run(None, feed)]

    def mixes_inputs(self, is_batch_free: bool) -> bool:
        """Whether a trial shows that the first part of an output is not the first input's own result."""
        rows = _TRIAL_ROWS if is_batch_free else self.batch_size
        if rows == 1:
            return False
        try:
            pairs = list(zip(self._beside_others(rows, seed=1), self._beside_others(rows, seed=2)))
            if is_batch_free:  # an output that does not grow with the batch is meant for one input
                alone = self._beside_others(1, seed=0)
                pairs = [pair for pair, one in zip(pairs, alone) if pair[0].shape == (rows * len(one), *one.shape[1:])]
        except Exception:  # it takes one input only. ONNX Runtime's errors have no base class of their own
            return False
        return any(
            len(first) % rows or first[: len(first) // rows].tobytes() != second[: len(second) // rows].tobytes()
            for first, second in pairs
        )

    def __call__(self, batch: Batch, layers: Mapping[str, Array]) -> Arrays:
        rows = [self._for_one_input(layers, row) for row in range(len(batch[0]))]
        return [np.stack(outputs) for outputs in zip(*rows)]
