"""Writing an ONNX graph node by node. Tensors are passed around by name."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

from bittrue.files.onnx_metadata import OPSET
from bittrue.files.values import Shape
from bittrue.graph import ops
from bittrue.graph.graph import upstream


def declare(name: str, dtype: DTypeLike, shape: Shape) -> onnx.ValueInfoProto:
    """An input or output, with a free batch axis in front of `shape`."""
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), ["batch", *shape])


def conv_attributes(op: ops.Conv) -> dict[str, Any]:
    before, after = zip(*op.padding)
    window = {"kernel_shape": op.kernel, "pads": (*before, *after), "strides": op.stride, "dilations": op.dilation}
    return {**window, "group": op.groups}


def pool_attributes(op: ops.Pool) -> dict[str, Any]:
    """Without the dilation, which AveragePool lacks in this opset."""
    before, after = zip(*op.widths)
    return {"kernel_shape": op.window, "strides": op.stride, "pads": (*before, *after)}


class OnnxBuilder:
    def __init__(self) -> None:
        self.scope = ""  # what new tensors are named after
        self._nodes: list[onnx.NodeProto] = []
        self._kept: list[str] = []  # the tensors that must be in the file
        self._initializers: dict[str, onnx.TensorProto] = {}
        self._shared_constants: dict[tuple[str, Shape, bytes], str] = {}

    @property
    def node_count(self) -> int:
        return len(self._nodes)

    def constant(self, values: Any, dtype: DTypeLike, role: str | None = None) -> str:
        """A constant with a role, such as "weight", is named after its layer. Equal ones without a role are shared."""
        array = np.asarray(values, dtype)
        if role is None:
            content = (array.dtype.str, array.shape, array.tobytes())
            name = self._shared_constants.setdefault(content, f"/c{len(self._shared_constants)}")
        else:
            name = f"{self.scope}.{role}"
            if name in self._initializers:
                name += str(len(self._initializers))
        self._initializers[name] = numpy_helper.from_array(array, name)
        return name

    def node(self, op_type: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        output = output or f"/{self.scope.lstrip('/')}/{len(self._nodes)}"
        # Older ONNX Runtimes name a fused node after one of its parts, and then refuse two of the same name.
        self._nodes.append(helper.make_node(op_type, inputs, [output], f"/n{len(self._nodes)}", **attributes))
        return output

    def keep_as(self, tensor: str, name: str, first_own_node: int) -> str:
        """Keep a tensor in the file under this name.

        It is renamed if the last node made it and that node's number is at least `first_own_node`, since nothing
        reads it yet. Otherwise it is copied.
        """
        self._kept.append(name)
        if len(self._nodes) > first_own_node and self._nodes[-1].output[0] == tensor:
            self._nodes[-1].output[0] = name
            return name
        return self.node("Identity", tensor, output=name)

    def cast(self, x: str, dtype: DTypeLike) -> str:
        return self.node("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def clip(self, x: str, low: float, high: float, dtype: DTypeLike) -> str:
        return self.node("Clip", x, self.constant(low, dtype), self.constant(high, dtype))

    def reshape(self, x: str, shape: Sequence[int]) -> str:
        return self.node("Reshape", x, self.constant(shape, np.int64))

    def transpose(self, x: str, *order: int) -> str:
        return self.node("Transpose", x, perm=order)

    def move(self, op: ops.Op, *inputs: str, dtype: DTypeLike, offset: int = 0) -> str:
        """One of `ops.MOVES`, on tensors of this type that hold their values plus `offset`."""
        x = inputs[0]
        match op:
            case ops.Reshape():
                return self.reshape(x, (-1, *op.shape))
            case ops.Transpose():
                return self.transpose(x, 0, *(axis + 1 for axis in op.order))
            case ops.Take():
                return self._take(op, x)
            case ops.Concat():
                return self.node("Concat", *inputs, axis=op.axis + 1)
        assert isinstance(op, ops.Pad)
        before, after = zip((0, 0), *op.widths)
        widths = self.constant([*before, *after], np.int64)
        return self.node("Pad", x, widths, self.constant(op.value + offset, dtype))

    def _take(self, op: ops.Take, x: str) -> str:
        span = op.as_slice
        if span is None:
            return self.node("Gather", x, self.constant(op.indices, np.int32), axis=op.axis + 1)
        bounds = (span.start, span.stop, op.axis + 1, span.step)
        return self.node("Slice", x, *(self.constant([bound], np.int64) for bound in bounds))

    def constant_for_batch(self, op: ops.Constant, x: str) -> str:
        """The constant, once for each input of the batch that `x` is."""
        batch_size = self.node("Shape", x, end=1)
        shape = self.node("Concat", batch_size, self.constant([1] * op.values.ndim, np.int64), axis=0)
        return self.node("Expand", self.constant(op.values, op.values.dtype, "constant"), shape)

    def finish(self, inputs: list[onnx.ValueInfoProto], outputs: list[onnx.ValueInfoProto]) -> onnx.ModelProto:
        """The model, without the nodes and constants that no kept tensor depends on."""
        nodes = upstream(self._nodes, self._kept, lambda node: node.output[0], lambda node: node.input)
        needed = {name for node in nodes for name in node.input}
        constants = [tensor for name, tensor in self._initializers.items() if name in needed]
        graph = helper.make_graph(nodes, "network", inputs, outputs, constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)])
