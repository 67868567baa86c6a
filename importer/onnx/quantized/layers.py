"""Adds layers to the graph. A layer is all the nodes between one tensor of integers and the next."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx

from bittrue.graph import ops
from bittrue.graph.builder import GraphBuilder
from bittrue.graph.definition import Activation, Definition
from bittrue.graph.graph import input_name
from bittrue.importer.onnx.quantized.expressions import Expression
from bittrue.importer.onnx.quantized.qoperators import FLOAT_KINDS
from bittrue.importer.onnx.quantized.tensors import Constant, Tensor
from bittrue.targets.onnx_runtime.arithmetic import Quantization

# A layer is named after its first node of the lowest rank. Any operator that is not listed has rank 0.
_RANKS = {
    **dict.fromkeys(("Relu", "Clip", "MaxPool", "Concat", "Resize"), 1),
    **dict.fromkeys(("Pad", "Slice", "Split", "Gather", "Transpose", "DepthToSpace", "SpaceToDepth", "Tile"), 2),
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Expand"), 3),
    "QuantizeLinear": 4,
    "DequantizeLinear": 5,
    **dict.fromkeys(("Cast", "Identity", "Dropout"), 6),
}


@dataclass(frozen=True)
class FileLayer:
    """Where the file has a layer of the graph."""

    tensor: str  # that holds its result
    dtype: str  # of that tensor. Where that is uint8 and the layer is int8, the layer's values are 128 less
    nodes: tuple[int, ...]  # the indices of the nodes that compute it, from the layers before it
    doubt: str = ""  # why the runtime may compute it differently on any CPU, if there is a reason


class LayerWriter:
    def __init__(self, inputs: Sequence[ops.Value], nodes: Sequence[onnx.NodeProto], tensors: Mapping[str, Tensor]):
        """`tensors` is what the reader knows of the file's tensors, and grows as it reads."""
        self.builder = GraphBuilder(inputs)
        self.layers: dict[str, FileLayer] = {}
        self.boundaries: set[str] = set()  # the file's tensors at which a layer can start
        self._nodes = nodes
        self._tensors = tensors
        self._producers = {name: index for index, node in enumerate(nodes) for name in node.output}

    def _nodes_for(self, tensor: str) -> list[int]:
        found: set[int] = set()
        pending = [tensor]
        while pending:
            index = self._producers.get(pending.pop())
            if index is None or index in found:
                continue
            found.add(index)
            operands = [name for name in self._nodes[index].input if name and name not in self.boundaries]
            pending += [name for name in operands if not isinstance(self._tensors[name], Constant)]
        return sorted(found)

    def _digest(self, indices: Sequence[int], tensor: str) -> str:
        """Part of the golden format. It covers what the nodes say, and not what they or their tensors are called."""
        digest = hashlib.sha256()
        results = [name for index in indices for name in self._nodes[index].output]
        digest.update(str(results.index(tensor)).encode())
        for index in indices:
            node = self._nodes[index]
            digest.update(node.op_type.encode())
            for attribute in sorted(node.attribute, key=lambda attribute: attribute.name):
                digest.update(repr((attribute.name, onnx.helper.get_attribute_value(attribute))).encode())
            for name in node.input:
                operand = self._tensors.get(name)
                if not isinstance(operand, Constant):
                    digest.update(str(results.index(name) if name in results else "layer").encode())
                    continue
                arrays = [operand.values] if operand.stored is None else [operand.values, operand.stored.integers]
                for array in arrays:
                    digest.update(repr((array.dtype.name, array.shape)).encode())
                    digest.update(np.asarray(array, "<f8").tobytes())
        return digest.hexdigest()

    def _unique(self, name: str) -> str:
        candidates = (name if number == 0 else f"{name}_{number}" for number in range(len(self.layers) + 1))
        return next(candidate for candidate in candidates if candidate not in self.layers)

    def _add_body(self, name: str, result: Expression) -> list[str]:
        """Returns the tensors of the graph that the body reads, in order and with any repeats."""
        added: dict[Expression, str] = {}
        reads = []

        def add(expression: Expression) -> str:
            if expression.op is None:
                reads.append(expression.name)
                return expression.name
            if expression not in added:
                operands = [add(operand) for operand in expression.operands] or [input_name(0)]
                node_name = name if expression is result else f"{name}/{len(added)}"
                added[expression] = self.builder.add(expression.op, operands, node_name, name)
            return added[expression]

        add(result)
        return reads

    def _add(
        self, name: str, result: Expression, quantization: Quantization | None, definition: Definition, place: FileLayer
    ) -> Expression:
        name = self._unique(name)
        if result.op is None:
            result = result.then(ops.Reshape(result.value.shape))
        reads = self._add_body(name, result)
        if quantization is not None:
            self.builder.set_quantization(float(quantization.scale), quantization.zero_point)
        values = self.builder.values
        operands = tuple(Activation(read, values[read].shape) for read in reads)
        results = (Activation(name, values[name].shape),)
        self.builder.definitions[name] = replace(definition, operands=operands, results=results, file_format="onnx")
        self.layers[name] = place
        return Expression(values[name], name)

    def add(
        self, tensor: str, result: Expression, dtype: str, quantization: Quantization | None, doubt: str = ""
    ) -> Expression:
        """Add the layer that computes this tensor of the file, and return its result as an operand for later ones."""
        indices = self._nodes_for(tensor)
        if not indices:  # an input that is an output too
            return self.add_cast(tensor, result, quantization)
        index = min(indices, key=lambda index: _RANKS.get(self._nodes[index].op_type, 0))
        kind = FLOAT_KINDS.get(self._nodes[index].op_type, self._nodes[index].op_type)
        definition = Definition(kind, {}, index=index, digest=self._digest(indices, tensor))
        place = FileLayer(tensor, dtype, tuple(indices), doubt)
        return self._add(f"{index}_{kind.lower()}", result, quantization, definition, place)

    def add_cast(self, tensor: str, result: Expression, quantization: Quantization | None) -> Expression:
        """Add a layer that the file lacks: from an input of uint8 to the graph's int8, or back for an output."""
        place = FileLayer(tensor, "uint8" if isinstance(result.op, ops.Table) else result.value.dtype, nodes=())
        return self._add(f"to_{result.value.dtype}", result, quantization, Definition("Cast", {}), place)
