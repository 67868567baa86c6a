"""Walks a quantized ONNX file's nodes in order, and makes a model of them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import inliner

from bittrue.files import InputError, PathLike, onnx_tensors, place, reading
from bittrue.files.onnx_reading import with_nodes_in_order
from bittrue.files.values import LOWEST, Array, Shape, without_batch_axis
from bittrue.graph import in_onnx, ops
from bittrue.graph.graph import Output, input_name
from bittrue.graph.model import Model, Tail
from bittrue.importer.onnx.input_ports import Port
from bittrue.importer.onnx.quantized import ports, qoperators, quantizing, refusals, rules, tail
from bittrue.importer.onnx.quantized.call import Batch, Call, attributes_of
from bittrue.importer.onnx.quantized.double_pairs import DoublePairs
from bittrue.importer.onnx.quantized.expressions import Expression
from bittrue.importer.onnx.quantized.layers import FileLayer, LayerWriter
from bittrue.importer.onnx.quantized.tensors import Constant, Inexact, Integers, LookUp, NotExactError, Reals, Tensor
from bittrue.targets.onnx_runtime.arithmetic import Quantization
from bittrue.targets.onnx_runtime.target import ONNX_RUNTIME

_MOST_NODES = 100_000
_MOST_DERIVED_BYTES = 2**30  # of the constants and tables that the nodes give
_STANDARD_DOMAINS = ("", "ai.onnx")
_IN_MICROSOFT_DOMAIN = ("QuantizeLinear", "DequantizeLinear", "Gelu", *qoperators.FLOAT_KINDS)
_QUANTIZING = ("QuantizeLinear", *qoperators.FLOAT_KINDS)
_KEEP_THE_NUMBERS = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
_TO_SIGNED = ops.Table(np.arange(LOWEST, -LOWEST).astype(np.int8), first=0)
_TO_UNSIGNED = ops.Table(np.arange(256).astype(np.uint8), first=LOWEST)


@dataclass(frozen=True)
class QuantizedFile:
    model: Model
    file: onnx.ModelProto  # with any functions inlined, and its nodes in order. The layers' indices count its nodes
    layers: dict[str, FileLayer]
    tensors: dict[str, Tensor]  # what is known of each of the file's tensors

    @property
    def batch_size(self) -> int:
        """1 if it is free."""
        return ports.batch_of(ports.declared_inputs(self.file.graph)).size


class _Reader:
    def __init__(self, file: onnx.ModelProto, candidates: Sequence[tuple[Shape, ...]]) -> None:
        self._file = file
        self._nodes = list(file.graph.node)
        self._outputs = [port.name for port in file.graph.output]
        self._read_names = {*self._outputs, *(name for node in self._nodes for name in node.input if name)}
        self._opset = next(entry.version for entry in file.opset_import if entry.domain in _STANDARD_DOMAINS)
        self._double_pairs = DoublePairs(self._nodes, self._outputs)
        self._merged_parameters: dict[str, tuple[Constant, Constant]] = {}
        self._float_layers: list[str] = []
        self._derived_bytes = 0
        self.tensors: dict[str, Tensor] = {x.name: Constant(onnx_tensors.to_array(x)) for x in file.graph.initializer}

        inputs = ports.declared_inputs(file.graph)
        shapes = ports.input_shapes(inputs, candidates)
        self._batch: Batch = ports.batch_of(inputs)
        values = [self._with_quantization(port, ports.value_of(port, shape)) for port, shape in zip(inputs, shapes)]
        self.writer = LayerWriter(values, self._nodes, self.tensors)
        for index, (port, value) in enumerate(zip(inputs, values)):
            self._add_input(port, Expression(value, input_name(index)))

    def _with_quantization(self, port: Port, value: ops.Value) -> ops.Value:
        """An input of bytes stands for what its first reader takes it for, if that says."""
        for node in self._nodes:
            if node.op_type in ("DequantizeLinear", *qoperators.FLOAT_KINDS) and port.name in node.input:
                position = list(node.input).index(port.name)
                scale, zero_point = map(self._early_constant, [*node.input, ""][position + 1 : position + 3])
                return replace(value, scale=scale, zero_point=int(zero_point or 0))
        return value

    def _early_constant(self, name: str) -> float | None:
        """A single number that is stored in the file, as an initializer or as a node."""
        tensor = self.tensors.get(name)
        arrays = [tensor.values] if isinstance(tensor, Constant) else []
        for node in self._nodes:
            if node.op_type == "Constant" and node.output[0] == name and node.attribute[0].name == "value":
                arrays.append(onnx_tensors.to_array(node.attribute[0].t))
        return next((float(array.item()) for array in arrays if array.size == 1), None)

    def _add_input(self, port: Port, x: Expression) -> None:
        shape = (1, *x.value.shape)
        self.writer.boundaries.add(port.name)
        if port.dtype.name == "float32":
            self.tensors[port.name] = quantizing.float_input(shape, x)
            return
        if port.dtype.name == "uint8":
            x = self.writer.add_cast(port.name, x.then(_TO_SIGNED), None)
        self.tensors[port.name] = Integers(shape, x, port.dtype.name)

    def _make_layer(self, name: str) -> None:
        """Every computed tensor of integers is a layer's result. One that is only a copy needs no layer of its own."""
        tensor = self.tensors[name]
        if not isinstance(tensor, Integers):
            return
        result = tensor.expression.reshaped(without_batch_axis(tensor.shape))
        if result.op is not None or self._changes_scale(result, tensor.quantization):
            result = self.writer.add(name, result, tensor.dtype, tensor.quantization, tensor.doubt)
        self.tensors[name] = replace(tensor, expression=result, doubt="")
        self.writer.boundaries.add(name)

    @staticmethod
    def _changes_scale(result: Expression, quantization: Quantization | None) -> bool:
        known = (result.value.scale, result.value.zero_point)
        return quantization is not None and known != (float(quantization.scale), quantization.zero_point)

    def _call(self, node: onnx.NodeProto) -> Call:
        for name in node.input:
            if name and name not in self.tensors:
                raise InputError(f"nothing before it computes its operand '{name}'.")
        operands = tuple(self.tensors[name] if name else None for name in node.input)
        if node.output[0] in self._merged_parameters:
            operands = (operands[0], *self._merged_parameters[node.output[0]])
        return Call(node.op_type, operands, attributes_of(node), self._opset, self._batch, len(self._results_of(node)))

    def _results_of(self, node: onnx.NodeProto) -> list[str]:
        """Exporters often name a Dropout's mask or a MaxPool's positions, though nothing reads them."""
        if node.op_type in ("Dropout", "MaxPool") and self._read_names.isdisjoint(node.output[1:]):
            return node.output[:1]
        return [name for name in node.output if name]

    def _quantization_of(self, quantize: onnx.NodeProto) -> tuple[Quantization, str] | None:
        """Of a QuantizeLinear or DequantizeLinear that may not have been reached yet."""
        parameters = [self.tensors.get(name) for name in quantize.input[1:]]
        if len(parameters) != 2 or not all(isinstance(tensor, Constant) for tensor in parameters):
            return None
        call = Call(quantize.op_type, (None, *parameters), attributes_of(quantize), self._opset, self._batch)
        dtype = quantizing.quantized_type(call)
        try:
            return quantizing.activation_quantization(call, dtype), dtype
        except NotExactError:  # such as weights with a scale for each channel, whose pairs are never merged
            return None

    def _exact_results(self, node: onnx.NodeProto) -> list[Tensor]:
        is_known = node.domain == "com.microsoft" and node.op_type in _IN_MICROSOFT_DOMAIN
        if node.domain not in _STANDARD_DOMAINS and not is_known:
            raise NotExactError(f"bittrue does not know this operator of the domain {node.domain}")
        starts_pair = node.op_type == "QuantizeLinear" and node.output[0] not in self._merged_parameters
        if starts_pair and isinstance(self.tensors.get(node.input[0]), Reals | Constant):
            self._merged_parameters |= self._double_pairs.merged(node, self._quantization_of)
        return rules.apply_rule(self._call(node))

    def _count_derived(self, results: Sequence[Tensor]) -> None:
        """A small file can describe any amount of data."""
        for tensor in results:
            holder = tensor.look_up if isinstance(tensor, Reals) else tensor
            if isinstance(holder, Constant | LookUp):
                self._derived_bytes += holder.values.nbytes
        if self._derived_bytes > _MOST_DERIVED_BYTES:
            raise InputError(f"its constants and tables are past the limit of {_MOST_DERIVED_BYTES >> 20:,} MiB.")

    def _read_node(self, index: int, node: onnx.NodeProto) -> None:
        description = refusals.describe(index, node)
        operands = [self.tensors.get(name) for name in node.input]
        causes = [cause for operand in operands if isinstance(operand, Inexact) for cause in operand.causes]
        results: list[Tensor] = []
        if not any(isinstance(operand, Inexact) for operand in operands):
            try:
                with place(description):
                    results = self._exact_results(node)
            except NotExactError as error:
                causes.append(f"{description}: {error}")
        elif node.op_type not in rules.RULES:
            causes.append(f"{description}: {rules.NO_KERNEL}")
        self._count_derived(results)
        if not results and node.op_type in _QUANTIZING:
            self._float_layers += causes
            causes = []
        for position, name in enumerate(self._results_of(node)):
            self.tensors[name] = results[position] if results else Inexact(tuple(dict.fromkeys(causes)))
            self._make_layer(name)

    def _read_nodes(self) -> None:
        """The constants come first, so that a rule can look ahead at the scales of later nodes."""
        needed = {id(node) for node in tail.nodes_behind(self._nodes, self._outputs, exact=())}
        constant_names = set(self.tensors) - self.writer.boundaries
        later = []
        for index, node in sorted(enumerate(self._nodes), key=lambda entry: entry[1].op_type != "Constant"):
            if id(node) not in needed:
                continue
            if all(name in constant_names for name in node.input if name):
                constant_names.update(node.output)
                self._read_node(index, node)
            else:
                later.append((index, node))
        for index, node in later:
            self._read_node(index, node)
        if self._float_layers:
            raise refusals.float_layers(self._float_layers)
        if not any(isinstance(tensor, Integers) for tensor in self.tensors.values()):
            raise refusals.no_quantized_activations()

    def _output_layer(self, name: str) -> tail.Start:
        """A layer that has an exactly known tensor in the file's own type."""
        tensor = self.tensors[name]
        if isinstance(tensor, Integers):
            result = tensor.expression
            if tensor.dtype == "uint8":
                known = tensor.quantization
                unsigned = known and known._replace(zero_point=int(known.unsigned_zero))
                result = self.writer.add_cast(name, result.then(_TO_UNSIGNED), unsigned)
            elif result.name not in self.writer.layers:  # an input
                result = self.writer.add_cast(name, result, tensor.quantization)
            return tail.Start(result.name, tensor.dtype, tensor.shape)
        assert isinstance(tensor, Reals) and tensor.exact_floats is not None
        result = tensor.exact_floats.reshaped(without_batch_axis(tensor.shape))
        return tail.Start(self.writer.add(name, result, "float32", None, tensor.doubt).name, "float32", tensor.shape)

    def _is_exact(self, name: str) -> bool:
        tensor = self.tensors.get(name)
        return isinstance(tensor, Integers) or (isinstance(tensor, Reals) and tensor.exact_floats is not None)

    def _sums_within_a_float_gemm(self) -> set[str]:
        """The runtime makes one Gemm of a MatMul and its bias, if the product is a matrix or has a fixed shape.

        With a float bias and no QuantizeLinear after it, that Gemm is float, and so the MatMul is part of the tail.
        """
        reads = Counter([*self._outputs, *(name for node in self._nodes for name in node.input)])
        sums = set()
        for node in self._nodes:
            if node.op_type != "Add" or not any(isinstance(self.tensors.get(name), Constant) for name in node.input):
                continue
            for name in node.input:
                product = self.tensors.get(name)
                if not isinstance(product, Reals) or product.with_bias is None or reads[name] > 1:
                    continue
                if len(product.shape) == 2 or not self._batch.is_free:
                    sums.add(name)
        return sums

    def _tail(self, nodes: list[onnx.NodeProto], starts: dict[str, tail.Start], weights: dict[str, Array]) -> Tail:
        model = tail.as_model(self._file, nodes, starts, weights)
        runner = tail.TailRunner(model, list(starts.values()), self._batch.size)
        if runner.mixes_inputs(self._batch.is_free):
            raise refusals.tail_along_the_batch()
        hosted = [not self._is_exact(name) for name in self._outputs]
        computing = [node for node in nodes if not isinstance(self.tensors.get(node.output[0]), Constant)]
        return Tail(
            calls=[node.op_type for node in computing if node.op_type not in _KEEP_THE_NUMBERS],
            hosted=hosted,
            inexact=hosted,
            reads=[start.layer for start in starts.values()],
            finish=runner,
            file=model.SerializeToString(deterministic=True),
            checksum=in_onnx.checksum(model),
        )

    def read(self) -> Model:
        self._read_nodes()
        exact = set(filter(self._is_exact, self.tensors)) - self._sums_within_a_float_gemm()
        weights = {name: x.values for name, x in self.tensors.items() if isinstance(x, Constant) and x.stored}
        tail_nodes = tail.nodes_behind(self._nodes, self._outputs, exact | weights.keys())
        wanted = [*self._outputs, *(name for node in tail_nodes for name in node.input)]
        starts = {name: self._output_layer(name) for name in dict.fromkeys(wanted) if name in exact}
        if exact.issuperset(self._outputs):
            graph = self.writer.builder.finish(Output(starts[name].layer) for name in self._outputs)
            return Model.of(graph, ONNX_RUNTIME)

        graph = self.writer.builder.finish(Output(start.layer) for start in starts.values())
        host = self._tail(tail_nodes, starts, weights)
        zeros = {start.layer: np.zeros((1, *start.shape)) for start in starts.values()}
        output_shapes = tuple(output.shape[1:] for output in host.finish((np.zeros(1),), zeros))
        return Model.of(graph, ONNX_RUNTIME, tail=host, output_shapes=output_shapes)


def read_quantized(
    file: onnx.ModelProto, path: PathLike, candidates: Sequence[tuple[Shape, ...]] = ()
) -> QuantizedFile:
    """`path` only names the file in errors. `candidates` are shapes for inputs whose sizes the file leaves open."""
    with reading(path, "a quantized ONNX model"), place(path):
        if file.functions:
            file = inliner.inline_local_functions(file)
        if len(file.graph.node) > _MOST_NODES:
            raise InputError(f"it is past the limit of {_MOST_NODES:,} nodes.")
        refusals.require_static_quantization(file.graph.node)
        file = with_nodes_in_order(file)
        reader = _Reader(file, candidates)
        return QuantizedFile(reader.read(), file, reader.writer.layers, reader.tensors)
