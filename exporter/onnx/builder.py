"""A small builder for ONNX graphs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

from bittrue.files.onnx_metadata import OPSET
from bittrue.files.values import Shape
from bittrue.graph.graph import upstream


def declare(name: str, dtype: DTypeLike, shape: Shape) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), ["batch", *shape])


class Builder:
    def __init__(self) -> None:
        self.scope = ""  # the start of new tensors' names
        self._nodes: list[onnx.NodeProto] = []
        self._named: list[str] = []
        self._initializers: dict[str, onnx.TensorProto] = {}
        self._shared: dict[tuple[str, Shape, bytes], str] = {}

    def constant(self, values: Any, dtype: DTypeLike, role: str | None = None) -> str:
        """A constant with a role, such as a weight, is named after its layer. The others are shared."""
        array = np.asarray(values, dtype)
        if role:
            name = f"{self.scope}.{role}"
            name += f"{len(self._initializers)}" if name in self._initializers else ""
        else:
            name = self._shared.setdefault((array.dtype.str, array.shape, array.tobytes()), f"/c{len(self._shared)}")
        self._initializers[name] = numpy_helper.from_array(array, name)
        return name

    def node(self, op_type: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        output = output or f"/{self.scope.lstrip('/')}/{len(self._nodes)}"
        # Older ONNX Runtimes name a fused node after one of its parts, and then refuse two of the same name.
        self._nodes.append(helper.make_node(op_type, inputs, [output], f"/n{len(self._nodes)}", **attributes))
        return output

    def named(self, tensor: str, name: str, is_own: bool) -> str:
        """Give a result its lasting name. One that the last node made for this purpose alone is renamed."""
        self._named.append(name)
        if is_own and self._nodes and self._nodes[-1].output[0] == tensor:
            self._nodes[-1].output[0] = name
            return name
        return self.node("Identity", tensor, output=name)

    def __len__(self) -> int:
        return len(self._nodes)

    def cast(self, x: str, dtype: DTypeLike) -> str:
        return self.node("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def clip(self, x: str, low: int, high: int, dtype: DTypeLike) -> str:
        return self.node("Clip", x, self.constant(low, dtype), self.constant(high, dtype))

    def reshape(self, x: str, shape: Sequence[int]) -> str:
        return self.node("Reshape", x, self.constant(shape, np.int64))

    def transpose(self, x: str, *order: int) -> str:
        return self.node("Transpose", x, perm=order)

    def finish(self, inputs: list[onnx.ValueInfoProto], outputs: list[onnx.ValueInfoProto]) -> onnx.ModelProto:
        """Without the nodes that no named tensor depends on."""
        nodes = upstream(self._nodes, self._named, lambda node: node.output[0], lambda node: node.input)
        needed = {name for node in nodes for name in node.input}
        constants = [tensor for name, tensor in self._initializers.items() if name in needed]
        graph = helper.make_graph(nodes, "network", inputs, outputs, constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)])
