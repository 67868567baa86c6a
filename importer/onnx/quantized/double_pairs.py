"""Merges two pairs of QuantizeLinear and DequantizeLinear that follow each other, as ONNX Runtime's optimizer does.

That changes the numbers: the one pair that is left has the overlap of the two ranges, and so a scale of its own.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import onnx

from bittrue.importer.onnx.quantized.tensors import Constant
from bittrue.targets.onnx_runtime import arithmetic
from bittrue.targets.onnx_runtime.arithmetic import Quantization

QuantizationOf = Callable[[onnx.NodeProto], tuple[Quantization, str] | None]


class DoublePairs:
    def __init__(self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> None:
        self._outputs = set(outputs)
        self._readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in nodes:
            for name in node.input:
                self._readers[name].append(node)

    def _readers_of(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        """Past any node that the optimizer has removed by then. None are listed for an output of the file."""
        if node.output[0] in self._outputs:
            return []
        readers = self._readers[node.output[0]]
        if len(readers) == 1 and readers[0].op_type in ("Cast", "Identity", "Dropout"):
            return self._readers_of(readers[0])
        return readers

    def _only_reader(self, node: onnx.NodeProto, kind: str) -> onnx.NodeProto | None:
        readers = self._readers_of(node)
        return readers[0] if len(readers) == 1 and readers[0].op_type == kind else None

    def _next_pair(self, quantize: onnx.NodeProto) -> tuple[onnx.NodeProto, onnx.NodeProto] | None:
        """The DequantizeLinear that ends this pair, and the QuantizeLinear of a pair that follows at once."""
        dequantize = self._only_reader(quantize, "DequantizeLinear")
        following = dequantize and self._only_reader(dequantize, "QuantizeLinear")
        if dequantize is None or following is None:
            return None
        last = self._readers_of(following)
        return (dequantize, following) if last and all(x.op_type == "DequantizeLinear" for x in last) else None

    def merged(self, quantize: onnx.NodeProto, quantization_of: QuantizationOf) -> dict[str, tuple[Constant, Constant]]:
        """The new scale and zero point for each node of a run of pairs that starts here, by the node's result."""
        first = quantization_of(quantize)
        if first is None:
            return {}
        merged, dtype = first
        members = [quantize]
        while pair := self._next_pair(members[-1]):
            following = quantization_of(pair[1])
            if following is None or following[1] != dtype:
                break
            ends = [quantization_of(node) for node in self._readers_of(pair[1])]
            are_true_pairs = quantization_of(pair[0]) == quantization_of(members[-1]) and set(ends) == {following}
            if not are_true_pairs:
                break
            merged = arithmetic.overlap(merged, following[0])
            members += pair
        if len(members) == 1:
            return {}
        members += self._readers_of(members[-1])
        zero_point = merged.unsigned_zero if dtype == "uint8" else merged.zero_point
        parameters = (Constant(np.array(merged.scale)), Constant(np.array(zero_point).astype(dtype)))
        return {node.output[0]: parameters for node in members}
