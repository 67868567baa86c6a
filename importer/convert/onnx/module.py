"""Running an ONNX graph with torch calls. What does not depend on the inputs is left to ONNX's own evaluator."""

import copy
import functools
import graphlib
import inspect
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import torch
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from torch import Tensor, nn

from bittrue.files import InputError, PathLike, UnsupportedError, place, reading, warn
from bittrue.files.onnx_reading import read_onnx
from bittrue.files.values import MAX_TENSOR_VALUES, check_size
from bittrue.graph.graph import Target
from bittrue.importer.convert.onnx import norms, operators, qdq
from bittrue.importer.convert.onnx.call import Call
from bittrue.importer.convert.reading import refusals
from bittrue.precision.noise import decibels, relative_noise

FIRST_OPSET = 11
_MOST_UNSATURATED = 3e-3  # relative noise
_QDQ = ("QuantizeLinear", "DequantizeLinear")
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_SUMS = (*_LAYERS, "Add", "Sub", "Mul", "Sum", "BatchNormalization")
_KEEPS_STEPS = ("Identity", "Transpose", "Reshape", "Squeeze", "Unsqueeze", "Flatten")
_GROWS = {"ConstantOfShape": 0, "Expand": 1, "Tile": 1}  # with the operand that says by how much


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    return value.decode() if isinstance(value, bytes) else value


def _title(node: onnx.NodeProto) -> str:
    return f"{node.name or node.output[0]} ({node.op_type})"


def _sort_nodes(graph: onnx.GraphProto) -> None:
    """ONNX asks for this order, but ONNX Runtime does not, and its float16 converter breaks it."""
    makers = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    needs = {index: [makers[x] for x in node.input if x in makers] for index, node in enumerate(graph.node)}
    if any(other > index for index, others in needs.items() for other in others):
        nodes = [copy.deepcopy(graph.node[index]) for index in graphlib.TopologicalSorter(needs).static_order()]
        del graph.node[:]
        graph.node.extend(nodes)


def _obstacle(node: onnx.NodeProto, varies: bool, target: Target) -> str | None:
    kind = node.op_type
    if re.search("^QLinear|^QGemm|Integer|DynamicQuantize", kind):
        return "computes on integers. Quantize statically in the QDQ format, or give the float model."
    if any(x.type == x.GRAPH for x in node.attribute):
        return "is control flow. Export the model by tracing it."
    if kind in _QDQ or (node.domain in ("", "ai.onnx") and (not varies or kind in (*operators.OPERATORS, "Shape"))):
        return None
    return refusals.advice_for(kind, target)


class Operator(nn.Module):
    """One node. As a module, it lends its name to the layer that it becomes."""

    def __init__(self, node: onnx.NodeProto, opset: int, fixed_batch: int | None) -> None:
        super().__init__()
        self.node, self.onnx_node = node, _title(node)
        self.attributes = {x.name: _attribute(x) for x in node.attribute}
        self.call = Call((), self.attributes, opset, len(node.output), fixed_batch)
        self.varies = False  # with the input
        self.maker: qdq.Maker = "input"  # of its first operand
        self.limits: qdq.Limits | None = None  # of a DequantizeLinear whose scale is not kept
        self.finds_limits = False
        self.scale = 0.0  # of a DequantizeLinear, once it has run

    def dequantized(self, x: qdq.Stored) -> Tensor:
        self.scale = x.scale
        if self.finds_limits:
            self.limits = x.hidden_limits()
        if self.finds_limits or self.limits is None:
            return x.marked()
        return x.real if self.limits == qdq.UNLIMITED else x.real.clamp(*self.limits)

    def _constant(self, operands: Sequence[Any]) -> Sequence[Any]:
        node, kind = self.node, self.node.op_type
        if kind in _QDQ:
            return [qdq.on_constant(kind, operands, self.attributes)]
        size = math.prod(operands[_GROWS[kind]].tolist()) if kind in _GROWS else 0
        if max(size, abs(operands[1] - operands[0]) if kind == "Range" else 0) > MAX_TENSOR_VALUES:
            raise InputError(f"its result is past the limit of {MAX_TENSOR_VALUES} values.")
        first, last = ([helper.make_empty_tensor_value_info(x) for x in xs if x] for xs in (node.input, node.output))
        graph = helper.make_graph([node], "constant", first, last)  # given a bare node, it would ignore the opset
        evaluator = ReferenceEvaluator(graph, opsets={"": self.call.opset})
        feed = {name: np.asarray(x) for name, x in zip(node.input, operands) if name}

        def evaluated(changed: dict[str, Any]) -> Any:
            return evaluator.run(None, feed | changed)

        if kind in _KEEPS_STEPS:
            return [qdq.mapped(operands[0], lambda x: np.asarray(evaluated({node.input[0]: x})[0]))]
        return [*map(np.asarray, evaluated({}))]

    def _on_stored(self, x: qdq.Stored, operands: Sequence[Any]) -> Sequence[Any]:
        kind, call = self.node.op_type, replace(self.call, operands=[x.real, *operands[1:]])
        if kind == "DequantizeLinear":
            if operands[1].item() != x.scale or (call.numbers(2) or [0])[0] + x.offset != x.zero_point:
                raise UnsupportedError("its scale is not that of its QuantizeLinear. Export the model again.")
            return [self.dequantized(x)]
        if kind == "Clip":  # to fewer bits
            low, high = (call.numbers(at, default=[end])[0] + x.offset for at, end in ((1, -999), (2, 999)))
            return [replace(x, low=max(x.low, low), high=min(x.high, high))]
        if kind == "Cast":
            return [x]
        if kind not in operators.MOVES or kind in ("Concat", "Pad"):
            raise UnsupportedError("it computes on integers. Quantize in the QDQ format, or give the float model.")
        moved = operators.MOVES[kind](call)
        return [replace(x, real=y) for y in ([moved] if isinstance(moved, Tensor) else moved)]

    def forward(self, *operands: Any) -> Sequence[Any]:
        kind, first = self.node.op_type, next(iter(operands), None)
        if any(isinstance(x, norms.Norm) for x in operands):
            return [norms.on_norm(kind, replace(self.call, operands=operands))]
        if not any(isinstance(x, Tensor | qdq.Stored) for x in operands):
            return self._constant(operands)
        if kind == "Shape":
            shape = (first.real if isinstance(first, qdq.Stored) else first).shape  # type: ignore[union-attr]
            return [np.array(shape[self.call.get("start") : self.call.get("end")], np.int64)]
        if isinstance(first, qdq.Stored):
            return self._on_stored(first, operands)
        if kind == "QuantizeLinear":
            return [qdq.quantize_activation(operands, self.attributes, self.maker)]
        if kind == "DequantizeLinear":
            raise UnsupportedError("the model's input is quantized already. Export it with a float input.")
        results = operators.OPERATORS[kind](replace(self.call, operands=operands))
        return [results] if isinstance(results, Tensor | norms.Norm) else results


class OnnxModel(nn.Module):
    """Takes any batch size, also where the file has a fixed one."""

    def __init__(self, path: PathLike, target: Target) -> None:
        super().__init__()
        self.file_name, self.file = Path(path).name, read_onnx(path)
        with reading(path, "an ONNX model"), place(path):
            self.file = onnx.inliner.inline_local_functions(self.file) if self.file.functions else self.file
            _sort_nodes(self.file.graph)
            self._read(self.file, target)
        self.forward = functools.partial(OnnxModel._run, self)
        names = (inspect.Parameter(f"x{at}", inspect.Parameter.POSITIONAL_ONLY) for at in range(len(self.ports)))
        self.forward.__signature__ = inspect.Signature(list(names))  # type: ignore[attr-defined]

    def _read(self, file: onnx.ModelProto, target: Target) -> None:
        graph, opset = file.graph, max(x.version for x in file.opset_import if x.domain in ("", "ai.onnx"))
        if any(entry.key.startswith("bittrue.") for entry in file.metadata_props):
            raise InputError("is bittrue's export of an integer model. The other commands take it as it is.")
        if opset < FIRST_OPSET:
            raise UnsupportedError(f"has opset {opset}. Export it again with opset {FIRST_OPSET} or later.")
        self.constants = {x.name: numpy_helper.to_array(x) for x in graph.initializer}
        self.ports = [x for x in graph.input if x.name not in self.constants]
        self.results = [y.name for y in graph.output]
        self.declared = [tuple(max(size.dim_value, 0) for size in x.type.tensor_type.shape.dim) for x in self.ports]
        self.fixed_batch = (self.declared[0] or (0,))[0] or None
        self.is_quantized = any(node.op_type in _QDQ for node in graph.node)
        varying, after_layer, makers, problems = {x.name for x in self.ports}, set[str](), dict[str, qdq.Maker](), {}
        self.steps: list[Operator] = []
        for node in graph.node:
            if cause := _obstacle(node, varies := not varying.isdisjoint(node.input), target):
                problems[_title(node)] = cause
            varying.update(node.output if varies and node.op_type != "Shape" else ())
            after_layer.update(node.output if node.op_type in _LAYERS or after_layer.intersection(node.input) else ())
            is_sum = node.op_type in _SUMS and node.output[0] in after_layer
            makers.update(dict.fromkeys(node.output, "layer" if is_sum else "other"))
            self.steps.append(step := Operator(node, opset, self.fixed_batch))
            step.varies, step.maker = varies, makers.get(next(iter(node.input), ""), "input")
            name = re.sub(r"\W+", "_", node.name.removesuffix(f"/{node.op_type}") or node.op_type).strip("_")
            self._modules[f"{name}_{len(self.steps)}" if not name or name in self._modules else name] = step
        if problems:
            raise UnsupportedError("cannot be converted:" + "".join(f"\n  {x}: {y}" for x, y in problems.items()))

    def _run(self, *inputs: Tensor) -> tuple[Any, ...]:
        known: dict[str, Any] = {"": None, **self.constants, **{port.name: x for port, x in zip(self.ports, inputs)}}
        for step in self.steps:
            if missing := [name for name in step.node.input if name not in known]:
                raise UnsupportedError(
                    f"{step.onnx_node}: reads '{missing[0]}', which is no result that can be converted."
                )
            with place(step.onnx_node):
                known.update(zip(step.node.output, step(*(known[name] for name in step.node.input))))
        if stored := [name for name in self.results if isinstance(known[name], qdq.Stored)]:
            raise UnsupportedError(f"its output '{stored[0]}' is left quantized. Export it with a float output.")
        if any(isinstance(known[name], norms.Norm) for name in self.results):
            raise UnsupportedError(norms.ONLY_NORMALIZES)
        return tuple(known[name] for name in self.results)

    def step_of(self, result: str) -> float:
        """The distance between the values that the file rounds a result to, or 0."""
        return next((step.scale for step in self.steps if result in step.node.output), 0.0)

    def unrounded(self, batch: Sequence[Tensor]) -> tuple[onnx.ModelProto, tuple[Any, ...]]:
        """The file with its activations left in float, and what it is read to compute on the batch."""
        file, stored, limits = copy.deepcopy(self.file), set[str](), [step.limits for step in self.steps]
        del file.graph.value_info[:]
        for node, step in zip(file.graph.node, self.steps):
            step.limits = qdq.UNLIMITED
            if (node.op_type == "QuantizeLinear" and step.varies) or stored.intersection(node.input[:1]):
                stored.update(() if node.op_type in ("DequantizeLinear", "Shape") else node.output)
                if node.op_type in (*_QDQ, "Clip", "Cast"):
                    node.CopyFrom(helper.make_node("Identity", node.input[:1], node.output, node.name))
        found = self(*batch)
        for step, own in zip(self.steps, limits):
            step.limits = own
        return file, found

    def drop_scales(self, batch: Sequence[Tensor]) -> None:
        """From here on, a QDQ file is its float model, with the activations that the batch shows it to have had."""
        for step in self.steps:
            step.finds_limits = True
        saturated = self(*batch)
        for step in self.steps:
            step.finds_limits = False
        for name, before, after in zip(self.results, saturated, self(*batch)):
            if before.is_floating_point() and (noise := relative_noise(before, after)) > _MOST_UNSATURATED:
                warn(
                    f"{self.file_name}: relies on saturation that the chip cannot copy. Without it, '{name}' is only "
                    f"within {decibels(noise):.0f} dB. Check the result's accuracy, or convert the float model."
                )

    def example(self, batch: tuple[Tensor, ...] | None) -> tuple[Tensor, ...]:
        """The batch, if it has the file's shapes; or zeros of those."""
        if batch is None:
            if not all(shape and all(shape[1:]) for shape in self.declared):
                raise InputError(f"{self.file_name}: leaves its input's size open. Add --calibration X.npy to fix it.")
            for shape in self.declared:
                check_size(shape[1:])
            return tuple(torch.zeros(1, *shape[1:]) for shape in self.declared)
        for port, declared, x in zip(self.ports, self.declared, batch):
            found = tuple(x.shape[1:])
            if declared and (len(declared) != x.ndim or any(a not in (0, b) for a, b in zip(declared[1:], found))):
                raise InputError(
                    f"the calibration has inputs of shape {found}, and '{port.name}' of {self.file_name} takes "
                    f"{tuple(n or 'any' for n in declared[1:])}. Give them so, with the channels where it has them."
                )
        return batch
