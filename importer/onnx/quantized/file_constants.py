"""The constants of a file, each computed only when something asks for it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import onnx

from bittrue.files import UnsupportedError, onnx_tensors, place
from bittrue.importer.onnx.quantized import constants, rules
from bittrue.importer.onnx.quantized.call import Batch, Call, attributes_of
from bittrue.importer.onnx.quantized.tensors import Constant, NotExactError

_SETTLED_OPSET = 22  # which every supported ONNX Runtime runs
_ANY_BATCH = Batch(size=1, is_free=True)
_ON_QUANTIZED = ("QuantizeLinear", "DequantizeLinear", "Identity")


def title(node: onnx.NodeProto) -> str:
    """How a conversion's messages refer to a node."""
    return f"{node.name or node.output[0]} ({node.op_type})"


@contextmanager
def refusing_at(node: onnx.NodeProto) -> Iterator[None]:
    """A conversion may round a float layer, but it cannot go on past quantization that it does not understand."""
    with place(title(node)):
        try:
            yield
        except NotExactError as error:
            raise UnsupportedError(
                f"{error}. Quantize statically, with 8 bits and one scale for each activation, or convert the float "
                "model."
            ) from error


def _in_float32(operand: Constant | None) -> Constant | None:
    if operand is None or operand.values.dtype.name not in ("float16", "bfloat16", "float64"):
        return operand
    return replace(operand, values=operand.values.astype(np.float32))


class FileConstants:
    def __init__(self, file: onnx.ModelProto) -> None:
        """The file's nodes must be in order."""
        opset = max(entry.version for entry in file.opset_import if entry.domain in ("", "ai.onnx"))
        self._opset = min(opset, _SETTLED_OPSET)
        self._initializers = {tensor.name: tensor for tensor in file.graph.initializer}
        self._producers: dict[str, onnx.NodeProto] = {}
        self.computed: dict[str, Constant] = {}  # the results of the nodes that were asked for
        for node in file.graph.node:
            if all(name in self for name in node.input if name):
                self._producers.update(dict.fromkeys(node.output, node))

    def __contains__(self, name: str) -> bool:
        return name in self._initializers or name in self._producers

    def __getitem__(self, name: str) -> Constant:
        if name in self._initializers:
            return Constant(onnx_tensors.to_array(self._initializers[name]))
        if name not in self.computed:
            self.compute(self._producers[name])
        return self.computed[name]

    def call(self, node: onnx.NodeProto) -> Call:
        """With floats as float32. The first operand is None if it is computed, and any other must be a constant."""
        for index, name in enumerate(node.input):
            if index and name and name not in self:
                raise NotExactError(f"its operand {index} is computed, and must be a constant")
        operands = tuple(_in_float32(self[name]) if name and name in self else None for name in node.input)
        return Call(node.op_type, operands, attributes_of(node), self._opset, _ANY_BATCH, len(node.output))

    def compute(self, node: onnx.NodeProto) -> None:
        with refusing_at(node):
            call = self.call(node)
            if node.op_type in (*constants.FOLDABLE, *_ON_QUANTIZED):
                results = rules.apply_rule(call)
            else:  # it need not be exact, as it must be for a simulation
                operands = [call.constant(index) for index in range(len(call.operands))]
                results = [Constant(values) for values in constants.run_node(call, operands)]
        for name, result in zip(node.output, results):
            assert isinstance(result, Constant)
            self.computed[name] = result
