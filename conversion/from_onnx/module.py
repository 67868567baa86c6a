"""`OnnxModel`, which runs an ONNX graph with torch calls.

The graph is always a float one. For a quantized file, the importer makes it, and tells the scales beside it.
"""

import functools
import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
from torch import Tensor

from bittrue.conversion.from_onnx import norms, ports, saturation
from bittrue.conversion.from_onnx.call import Call
from bittrue.conversion.from_onnx.node_module import NodeModule
from bittrue.conversion.from_onnx.old_opsets import opset_of
from bittrue.conversion.from_onnx.source_file import SourceFile
from bittrue.conversion.from_torch import refusals
from bittrue.conversion.from_torch.annotations import NamedModule
from bittrue.files import UnsupportedError, onnx_tensors, place, reading
from bittrue.importer.onnx.input_ports import input_ports
from bittrue.importer.onnx.quantized.call import attributes_of
from bittrue.importer.onnx.quantized.file_constants import title
from bittrue.importer.onnx.quantized.float_network import float_network
from bittrue.importer.onnx.quantized.refusals import is_quantized

_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "LSTM", "GRU", "RNN")
_SUMS = (*_LAYERS, "Add", "Sub", "Mul", "Sum", "BatchNormalization")
_TAILS = (  # operators that may be left to the host
    *("ArgMax", "Softmax", "LogSoftmax", "Sigmoid", "Tanh", "Exp", "Log", "ReduceL2"),
    *("Elu", "Celu", "Selu", "Gelu", "Softsign", "Mish", "Softplus", "HardSwish", "LeakyRelu"),
)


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
        # The calibration is matched with the parameters of `forward`, so it has one for each input.
        self.forward = functools.partial(OnnxModel._run, self)
        names = (inspect.Parameter(f"x{at}", inspect.Parameter.POSITIONAL_ONLY) for at in range(len(self.ports)))
        self.forward.__signature__ = inspect.Signature(list(names))  # type: ignore[attr-defined]

    def _read(self, advice: refusals.Advice) -> None:
        graph = self.network.file.graph
        self.constants = {x.name: onnx_tensors.to_array(x) for x in graph.initializer}
        self.constants |= {name: constant.values for name, constant in self.network.constants.items()}
        self.ports = input_ports(graph)
        self.results = [y.name for y in graph.output]
        self.fixed_batch = ports.fixed_batch_of(graph)
        self.only_batch: int | None = None  # set by `keep_fixed_batch`

        # A node is named as in the quantized file, since the float network has only an Identity for many of them.
        pairs = zip(graph.node, self.network.rounded.graph.node)
        nodes = [(node, original) for node, original in pairs if node.output[0] not in self.constants]
        self.steps = [self._step(node, title(original)) for node, original in nodes]
        self._classify_steps()
        problems = self._problems(advice)
        if problems:
            lines = "".join(f"\n  {name}: {cause}" for name, cause in problems.items())
            raise UnsupportedError(f"cannot be converted:{lines}")

        positions = {node.output[0]: position for position, node in enumerate(graph.node, 1)}
        for step, (_, original) in zip(self.steps, nodes):
            self._modules[self._free_name(original, positions[original.output[0]])] = step

    def keep_fixed_batch(self) -> None:
        """From here on, take only the file's own batch size. Its constants may hold that size on any axis."""
        self.only_batch = self.fixed_batch
        for step in self.steps:
            step.call = replace(step.call, fixed_batch=None)

    def _step(self, node: onnx.NodeProto, name: str) -> NodeModule:
        network = self.network
        weights = network.constants.get(node.input[1]) if len(node.input) > 1 else None
        weight_steps = weights.stored.scales if weights and weights.stored else None
        call = Call((), attributes_of(node), opset_of(network.file), len(node.output), self.fixed_batch, weight_steps)
        activations = {name: network.activations[name] for name in node.output if name in network.activations}
        return NodeModule(node, name, call, activations)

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
        integers = {port.name for port in self.ports if port.takes_integers}
        problems = {}
        for step in self.steps:
            kind = step.node.op_type
            takes_integers = not integers.isdisjoint(step.node.input[:1] if kind == "Gather" else step.node.input)
            if kind == "ArgMax" or (takes_integers and kind not in ("Cast", "Shape")):
                integers.update(step.node.output)
            cause = step.obstacle(advice)
            if kind == "Div" and takes_integers and step.varies:
                cause = "divides integers, which truncates. Cast them to float first, or divide on the host."
            if cause:
                problems[step.display_name] = cause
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
            missing = [name for name in step.node.input if name not in known]
            if missing:
                raise UnsupportedError(
                    f"{step.display_name}: reads '{missing[0]}', which is no result that can be converted."
                )
            with place(step.display_name):
                known.update(zip(step.node.output, step(*map(operand, step.node.input))))
        absent = [name for name in self.results if name not in known]
        if absent:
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
                layers.add(step.display_name)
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
        """The batch, if it suits the file's inputs; or zeros of their shapes."""
        if batch is None:
            return ports.zeros_for(self.ports, self.file_name)
        ports.require_suitable(self.ports, batch, self.file_name, self.network.integer_ports)
        return batch
