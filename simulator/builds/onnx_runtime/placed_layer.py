"""One layer of a quantized ONNX file, with the kernels that run it on one family of CPU."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx

from bittrue.graph.graph import Layer
from bittrue.importer.onnx.quantized.call import Batch, Call, attributes_of
from bittrue.importer.onnx.quantized.qoperators import FLOAT_KINDS
from bittrue.importer.onnx.quantized.reading import QuantizedFile
from bittrue.simulator.engines.onnxruntime.optimized import Family, OptimizedGraph
from bittrue.targets.onnx_runtime.arithmetic import Quantization

_INTEGER_KERNELS = {*FLOAT_KINDS, "MatMulIntegerToFloat"}


class Departure(NamedTuple):
    cause: str
    needs_avx2: bool = False  # whether, of all x86 CPUs, only those without VNNI have it


@dataclass(frozen=True)
class PlacedLayer:
    layer: Layer
    read: QuantizedFile
    family: Family
    optimized: OptimizedGraph

    def nodes(self, *kinds: str) -> Iterator[tuple[int, onnx.NodeProto]]:
        """The layer's nodes in the file, with their indices. A kind such as Conv stands for QLinearConv too."""
        for index in self.read.layers[self.layer.name].nodes:
            node = self.read.file.graph.node[index]
            if not kinds or FLOAT_KINDS.get(node.op_type, node.op_type) in kinds:
                yield index, node

    def kernel(self, index: int) -> onnx.NodeProto | None:
        """The integer kernel that runs this node of the file. None if it is left in float."""
        kernels = (node for origin, node in self.optimized.nodes_by_origin if origin == index)
        return next((node for node in kernels if node.op_type in _INTEGER_KERNELS), None)

    def is_signed(self, kernel: onnx.NodeProto) -> bool:
        return self.optimized.dtype(kernel.input[0]) == "int8"

    def call(self, node: onnx.NodeProto) -> Call:
        """The node with what the importer knows of its operands, as for one input."""
        operands = tuple(self.read.tensors[name] if name else None for name in node.input)
        opset = next(entry.version for entry in self.read.file.opset_import if entry.domain in ("", "ai.onnx"))
        return Call(node.op_type, operands, attributes_of(node), opset, Batch(size=1, is_free=True))

    @property
    def result(self) -> Quantization | None:
        value = self.layer.value
        return None if value.scale is None else Quantization(np.float32(value.scale), value.zero_point)
