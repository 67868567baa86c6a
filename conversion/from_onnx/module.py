"""Running an ONNX graph with torch calls. What does not depend on the inputs is left to ONNX's own evaluator.

The graph is always a float one. For a quantized file, the importer makes it, and tells the scales beside it.
"""

import functools
import inspect
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from torch import Tensor

from bittrue.conversion.from_onnx import norms, operators, saturation, sequences
from bittrue.conversion.from_onnx.call import Call
from bittrue.conversion.from_onnx.old_opsets import opset_of
from bittrue.conversion.from_onnx.source_file import SourceFile
from bittrue.conversion.from_torch import refusals
from bittrue.conversion.from_torch.annotations import NamedModule
from bittrue.files import InputError, UnsupportedError, place, reading
from bittrue.files.values import MAX_TENSOR_VALUES, check_size
from bittrue.importer.onnx.quantized.call import attributes_of
from bittrue.importer.onnx.quantized.file_constants import title
from bittrue.importer.onnx.quantized.float_network import QuantizedActivation, float_network
from bittrue.importer.onnx.quantized.refusals import is_quantized

Activations = Mapping[str, QuantizedActivation]

_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "LSTM", "GRU", "RNN")
_SUMS = (*_LAYERS, "Add", "Sub", "Mul", "Sum", "BatchNormalization")
_TAILS = (  # operators that may be left to the host
    *("ArgMax", "Softmax", "LogSoftmax", "Sigmoid", "Tanh", "Exp", "Log", "ReduceL2"),
    *("Elu", "Celu", "Selu", "Gelu", "Softsign", "Mish", "Softplus", "HardSwish", "LeakyRelu"),
)
_GROWS = {"ConstantOfShape": 0, "Expand": 1, "Tile": 1}  # with the operand that says by how much


def _obstacle(node: onnx.NodeProto, varies: bool, advice: refusals.Advice) -> str | None:
    kind = node.op_type
    if any(x.type == x.GRAPH for x in node.attribute):
        return "is control flow. Export the model by tracing it."
    is_known = kind in (*operators.OPERATORS, "Shape") or (advice.takes_sequences and kind in sequences.OPERATORS)
    if node.domain in ("", "ai.onnx") and (not varies or is_known):
        return None
    return advice.about(kind)


def _holds(dtype: np.dtype, x: Tensor) -> bool:
    """Whether an integer or boolean type has all these values."""
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return torch.equal(x, x.round().clamp(float(low), float(high)))


class Operator(NamedModule):
    """One node of the float network. As a module, it lends its name to the layer that it becomes."""

    def __init__(self, node: onnx.NodeProto, name: str, call: Call, activations: Activations) -> None:
        """`call` lacks only the operands. `activations` tells which of the node's results the file quantizes."""
        super().__init__(name)
        self.node = node
        self.onnx_node = name
        self.call = call
        self.activations = activations
        self.varies = False  # with the input
        self.maker: saturation.Maker = "input"  # of its first operand
        self.limits: dict[str, saturation.Limits] = {}  # of each quantized result whose scale is not kept
        self.saturation_threshold: float | None = None  # while it is set, `limits` are chosen from the values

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

    def _constant(self, operands: Sequence[Any]) -> Sequence[Any]:
        node, kind = self.node, self.node.op_type
        size = math.prod(operands[_GROWS[kind]].tolist()) if kind in _GROWS else 0
        if max(size, abs(operands[1] - operands[0]) if kind == "Range" else 0) > MAX_TENSOR_VALUES:
            raise InputError(f"its result is past the limit of {MAX_TENSOR_VALUES} values.")
        first, last = ([helper.make_empty_tensor_value_info(x) for x in xs if x] for xs in (node.input, node.output))
        graph = helper.make_graph([node], "constant", first, last)  # given a bare node, it would ignore the opset
        evaluator = ReferenceEvaluator(graph, opsets={"": self.call.opset})
        feed = {name: np.asarray(x) for name, x in zip(node.input, operands) if name}
        results: Any = evaluator.run(None, feed)
        return [np.asarray(result) for result in results]

    def forward(self, *operands: Any) -> Sequence[Any]:
        kind = self.node.op_type
        call = replace(self.call, operands=operands)
        if any(isinstance(x, norms.Norm) for x in operands):
            result = norms.as_part_of_normalize(kind, call)
            return self.forward(*map(norms.computed, operands)) if result is None else [result]
        if not any(isinstance(x, Tensor) for x in operands):
            return self._constant(operands)
        if kind == "Shape":
            return [np.array(operands[0].shape[call.get("start") : call.get("end")], np.int64)]
        computed = (operators.OPERATORS.get(kind) or sequences.OPERATORS[kind])(call)
        results = [computed] if isinstance(computed, Tensor | np.ndarray | norms.Norm) else computed
        return [self._saturated(name, x) for name, x in zip(self.node.output, results)]


class OnnxModel(NamedModule):
    """Takes any batch size, also where the file has a fixed one, until `keep_fixed_batch` is called."""

    def __init__(self, source: SourceFile, advice: refusals.Advice) -> None:
        super().__init__(Path(source.path).name)
        self.source = source
        self.file_name = Path(source.path).name
        self.is_quantized = is_quantized(source.proto.graph.node)
        with reading(source.path, "an ONNX model"), place(source.path):
            self.network = float_network(source.proto)
            self._read(advice)
        self.forward = functools.partial(OnnxModel._run, self)
        names = (inspect.Parameter(f"x{at}", inspect.Parameter.POSITIONAL_ONLY) for at in range(len(self.ports)))
        self.forward.__signature__ = inspect.Signature(list(names))  # type: ignore[attr-defined]

    def _read(self, advice: refusals.Advice) -> None:
        graph = self.network.file.graph
        self.constants = {x.name: numpy_helper.to_array(x) for x in graph.initializer}
        self.constants |= {name: constant.values for name, constant in self.network.constants.items()}
        self.ports = [x for x in graph.input if x.name not in self.constants]
        self.results = [y.name for y in graph.output]
        self.declared = [tuple(max(size.dim_value, 0) for size in x.type.tensor_type.shape.dim) for x in self.ports]
        self.input_types = [helper.tensor_dtype_to_np_dtype(x.type.tensor_type.elem_type) for x in self.ports]
        self.fixed_batch = (self.declared[0] or (0,))[0] or None
        self.only_batch: int | None = None
        # A node is named as in the quantized file, since the float network has only an Identity for many of them.
        nodes = [
            pair for pair in zip(graph.node, self.network.rounded.graph.node) if pair[0].output[0] not in self.constants
        ]
        self.steps = [self._step(node, title(original)) for node, original in nodes]
        self._classify_steps()
        problems = self._problems(advice)
        if problems:
            raise UnsupportedError("cannot be converted:" + "".join(f"\n  {x}: {y}" for x, y in problems.items()))
        positions = {node.output[0]: position for position, node in enumerate(graph.node, 1)}
        for step, (_, original) in zip(self.steps, nodes):
            self._modules[self._free_name(original, positions[original.output[0]])] = step

    def keep_fixed_batch(self) -> None:
        """From here on, take only the file's own batch size. Its constants may hold that size on any axis."""
        self.only_batch = self.fixed_batch
        for step in self.steps:
            step.call = replace(step.call, fixed_batch=None)

    def _step(self, node: onnx.NodeProto, name: str) -> Operator:
        network = self.network
        weights = network.constants.get(node.input[1]) if len(node.input) > 1 else None
        weight_steps = weights.stored.scales if weights and weights.stored else None
        call = Call((), attributes_of(node), opset_of(network.file), len(node.output), self.fixed_batch, weight_steps)
        activations = {name: network.activations[name] for name in node.output if name in network.activations}
        return Operator(node, name, call, activations)

    def _classify_steps(self) -> None:
        """Tell each step whether it depends on the inputs, and what makes its first operand."""
        varying = {port.name for port in self.ports}
        after_layer: set[str] = set()
        makers: dict[str, saturation.Maker] = {}
        for step in self.steps:
            node = step.node
            step.varies = not varying.isdisjoint(node.input)
            step.maker = makers.get(node.input[0], "input") if node.input else "input"
            if step.varies and node.op_type != "Shape":
                varying.update(node.output)
            if node.op_type in _LAYERS or after_layer.intersection(node.input):
                after_layer.update(node.output)
            is_sum = node.op_type in _SUMS and node.output[0] in after_layer
            makers.update(dict.fromkeys(node.output, "layer" if is_sum else "other"))

    def _problems(self, advice: refusals.Advice) -> dict[str, str]:
        """The nodes that cannot be converted, each with the cause and a remedy."""
        integers = {port.name for port, dtype in zip(self.ports, self.input_types) if dtype.kind in "iu"}
        problems = {}
        for step in self.steps:
            kind = step.node.op_type
            takes_integers = not integers.isdisjoint(step.node.input[:1] if kind == "Gather" else step.node.input)
            if kind == "ArgMax" or (takes_integers and kind not in ("Cast", "Shape")):
                integers.update(step.node.output)
            cause = _obstacle(step.node, step.varies, advice)
            if kind == "Div" and takes_integers and step.varies:
                cause = "divides integers, which truncates. Cast them to float first, or divide on the host."
            if cause:
                problems[step.onnx_node] = cause
        return problems

    def _free_name(self, node: onnx.NodeProto, position: int) -> str:
        """The node's name for its submodule. It must not be another's, nor an attribute such as `forward`."""
        name = re.sub(r"\W+", "_", node.name.removesuffix(f"/{node.op_type}") or node.op_type).strip("_")
        if name not in self._modules and hasattr(self, name):
            name = f"layer_{name}"
        while not name or name in self._modules:
            name = f"{name}_{position}"
        return name

    def compute(self, inputs: Sequence[Tensor], go_on_from: Mapping[str, Tensor] | None = None) -> dict[str, Any]:
        """Every tensor of the file, by name. Nodes read the values in `go_on_from` in place of those computed here."""
        known: dict[str, Any] = {"": None, **self.constants, **{port.name: x for port, x in zip(self.ports, inputs)}}
        replaced = go_on_from or {}

        def operand(name: str) -> Any:
            if name in replaced and replaced[name].shape == known[name].shape:
                return replaced[name].to(known[name].dtype)
            return known[name]

        for step in self.steps:
            if missing := [name for name in step.node.input if name not in known]:
                raise UnsupportedError(
                    f"{step.onnx_node}: reads '{missing[0]}', which is no result that can be converted."
                )
            with place(step.onnx_node):
                known.update(zip(step.node.output, step(*map(operand, step.node.input))))
        if absent := [name for name in self.results if name not in known]:
            raise UnsupportedError(f"its output '{absent[0]}' is no result that can be converted. Do not export it.")
        return known | {name: norms.computed(known[name]) for name in self.results}

    def _run(self, *inputs: Tensor) -> tuple[Any, ...]:
        known = self.compute(inputs)
        return tuple(known[name] for name in self.results)

    def ahead_of_tail(self, result: str) -> list[str]:
        """The operands of each argmax, softmax and the like between the last layers and this output."""
        needed = {result}
        operands = []
        for step in reversed(self.steps):
            node = step.node
            if needed.isdisjoint(node.output) or not step.varies or node.op_type in (*_LAYERS, "Shape"):
                continue
            needed.update(node.input)
            if node.op_type in _TAILS and step.maker != "input":
                operands.append(node.input[0])
        return operands

    def checked_tensors(self) -> list[str]:
        """The tensors ahead of the outputs' tails, and then the outputs."""
        ahead = [name for result in self.results for name in self.ahead_of_tail(result)]
        return list(dict.fromkeys([*ahead, *self.results]))

    def layers_with_quantized_weights(self) -> set[str]:
        """The nodes that read a constant which the file has quantized, by their names in messages."""
        dequantized = {name for name, constant in self.network.constants.items() if constant.stored}
        layers = set()
        for step in self.steps:
            node = step.node
            if not step.varies and dequantized.intersection(node.input):
                dequantized.update(node.output)
            elif dequantized.intersection(node.input[1:2]):
                layers.add(step.onnx_node)
        return layers

    @contextmanager
    def without_saturation(self) -> Iterator[None]:
        """Within this, quantizing an activation does nothing."""
        saved = [step.limits for step in self.steps]
        for step in self.steps:
            step.limits = dict.fromkeys(step.activations, saturation.UNLIMITED)
        try:
            yield
        finally:
            for step, limits in zip(self.steps, saved):
                step.limits = limits

    def drop_scales(self, batch: Sequence[Tensor]) -> None:
        """From here on, a quantized file is its float model, with the saturation that the batch shows it to rely on."""

        def run(threshold: float | None) -> list[Tensor]:
            for step in self.steps:
                step.saturation_threshold = threshold
            known = self.compute(batch)
            checked = [known[name] for name in self.checked_tensors()]
            return [values for values in checked if isinstance(values, Tensor) and values.is_floating_point()]

        saturation.choose_limits(run)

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
        for port, dtype, x in zip(self.ports, self.input_types, batch):
            quantized = self.network.integer_ports.get(port.name)
            if quantized is not None and not quantized.is_identity and _holds(np.dtype(quantized.dtype), x):
                raise InputError(
                    f"'{quantized.tensor}' of {self.file_name} takes quantized {quantized.dtype}, and the calibration "
                    "holds only whole numbers of that range, which can be those integers or the real values that they "
                    f"stand for. Give the real values, {quantized.formula}."
                )
            if dtype.kind in "biu" and not _holds(dtype, x):
                raise InputError(
                    f"'{port.name}' of {self.file_name} takes {dtype}, which does not hold the calibration's values, "
                    f"from {x.min():g} to {x.max():g}. Give the integers that the file takes, without scaling them."
                )
        return batch
