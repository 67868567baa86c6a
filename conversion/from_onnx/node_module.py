"""`NodeModule`, which runs one node of an ONNX graph. One of constants is left to ONNX's own evaluator."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.reference import ReferenceEvaluator
from torch import Tensor

from bittrue.conversion.from_onnx import norms, operators, saturation, sequences
from bittrue.conversion.from_onnx.call import Call
from bittrue.conversion.from_torch.annotations import NamedModule
from bittrue.conversion.from_torch.refusals import Advice
from bittrue.files import InputError
from bittrue.files.values import MAX_TENSOR_VALUES, Array
from bittrue.importer.onnx.quantized.float_network import QuantizedActivation

_GROWS = {"ConstantOfShape": 0, "Expand": 1, "Tile": 1}  # with the operand that says by how much


def _growth(kind: str, operands: Sequence[Any]) -> float:
    """How many values a node asks for, if its operands can ask for any number."""
    if kind == "Range":
        start, stop = operands[:2]
        return abs(stop - start)
    return math.prod(operands[_GROWS[kind]].tolist()) if kind in _GROWS else 0


def _evaluate_constant(node: onnx.NodeProto, operands: Sequence[Any], opset: int) -> list[Array]:
    if _growth(node.op_type, operands) > MAX_TENSOR_VALUES:
        raise InputError(f"its result is past the limit of {MAX_TENSOR_VALUES} values.")
    inputs = [helper.make_empty_tensor_value_info(name) for name in node.input if name]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    graph = helper.make_graph([node], "constant", inputs, outputs)  # given a bare node, it would ignore the opset
    feed = {name: np.asarray(value) for name, value in zip(node.input, operands) if name}
    results: Any = ReferenceEvaluator(graph, opsets={"": opset}).run(None, feed)
    return [np.asarray(result) for result in results]


class NodeModule(NamedModule):
    """As a module, it lends its name to the layer that the node becomes."""

    def __init__(
        self, node: onnx.NodeProto, display_name: str, call: Call, activations: Mapping[str, QuantizedActivation]
    ) -> None:
        """`call` lacks only the operands. `activations` tells which of the node's results the file quantizes."""
        super().__init__(display_name)
        self.node = node
        self.call = call
        self.activations = activations
        self.varies = False  # with the input
        self.maker: saturation.Maker = "input"  # of its first operand
        self.limits: dict[str, saturation.Limits] = {}  # of each quantized result whose scale is not kept
        self.saturation_threshold: float | None = None  # while it is set, `limits` are chosen from the values

    def obstacle(self, advice: Advice) -> str | None:
        """Why this kind of node cannot be converted, with a remedy. None if it can."""
        node = self.node
        kind = node.op_type
        if any(attribute.type == attribute.GRAPH for attribute in node.attribute):
            return "is control flow. Export the model by tracing it."
        is_known = kind in (*operators.OPERATORS, "Shape") or (advice.takes_sequences and kind in sequences.OPERATORS)
        if node.domain in ("", "ai.onnx") and (is_known or not self.varies):
            return None
        return advice.about(kind)

    def _saturated(self, name: str, x: Any) -> Any:
        """The result of this name, within the range to which the file quantizes it."""
        activation = self.activations.get(name)
        if activation is None or not isinstance(x, Tensor):
            return x
        if self.saturation_threshold is not None:
            self.limits[name] = saturation.limits_to_keep(x, activation, self.maker, self.saturation_threshold)
        elif name in self.limits:
            return saturation.clamped(x, self.limits[name])
        return saturation.quantized(x, activation)

    def forward(self, *operands: Any) -> Sequence[Any]:
        kind = self.node.op_type
        call = replace(self.call, operands=operands)
        if any(isinstance(x, norms.Norm) for x in operands):
            result = norms.as_part_of_normalize(kind, call)
            return self.forward(*map(norms.computed, operands)) if result is None else [result]
        if not any(isinstance(x, Tensor) for x in operands):
            return _evaluate_constant(self.node, operands, call.opset)
        if kind == "Shape":
            return [np.array(operands[0].shape[call.get("start") : call.get("end")], np.int64)]
        computed = (operators.OPERATORS.get(kind) or sequences.OPERATORS[kind])(call)
        results = [computed] if isinstance(computed, Tensor | np.ndarray | norms.Norm) else computed
        return [self._saturated(name, x) for name, x in zip(self.node.output, results)]
