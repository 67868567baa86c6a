"""Edits that turn what torch's exporter wrote into the file that bittrue delivers. They are made with onnx-ir.

The exporter's graph returns each layer's result ahead of the model's outputs, since only outputs keep their names
through tracing and onnxsim. `prepare` readies that graph for onnxsim, and `name_layers` then takes those results off
the outputs and gives them, and their weights, the names of the layers.

Golden sets hold a checksum of the host's tail: the nodes after the layers, their tensors' names, and the declarations
of the inputs, the outputs and the opsets. A change here that alters any of those makes a new export fail an old set.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from bittrue.files.values import Shape

DeclaredShape = Sequence[int | str | None]  # a name or None stands for a size that is not fixed
_WEIGHTED_OPERATORS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


@contextmanager
def _editing(file: onnx.ModelProto) -> Iterator[ir.Model]:
    """Yields the file as a model of onnx-ir, and then writes the edited graph back. All else stays as it is."""
    model = ir.from_proto(file)
    yield model
    file.graph.CopyFrom(ir.to_proto(model.graph))


def _declare(port: ir.Value, shape: DeclaredShape) -> None:
    port.shape = ir.Shape(shape)
    port.metadata_props.clear()  # the dynamo exporter's notes on where it came from


def _declare_inputs(graph: ir.Graph, shapes: Sequence[Shape]) -> None:
    """Declare every input of the model, with a free batch axis. The exporter leaves out any that is not read."""
    traced_inputs = {port.name: port for port in graph.inputs}
    graph.inputs.clear()
    for index, shape in enumerate(shapes):
        name = f"input{index}"
        port = traced_inputs[name] if name in traced_inputs else ir.val(name, ir.DataType.FLOAT)
        _declare(port, ["batch", *shape])
        graph.inputs.append(port)


def _constants_to_initializers(graph: ir.Graph) -> None:
    """The tracer writes weights as Constant nodes, and tools look for them among the initializers.

    onnx-ir has a pass for this, but it would also rewrite the branches of an If in the host's tail.
    """
    lifted = []
    for node in list(graph):
        constant = node.outputs[0]
        if node.op_type == "Constant" and "value" in node.attributes and not constant.is_graph_output():
            initializer = ir.Value(name=constant.name, const_value=node.attributes["value"].as_tensor())
            constant.replace_all_uses_with(initializer)
            graph.remove(node, safe=True)
            lifted.append(initializer)
    # onnxsim merges equal initializers, so their order can decide which name stays.
    initializers = [*lifted, *graph.initializers.values()]
    graph.initializers.clear()
    for initializer in initializers:
        graph.register_initializer(initializer)


def prepare(file: onnx.ModelProto, input_shapes: Sequence[Shape], output_shapes: Mapping[str, DeclaredShape]) -> None:
    """Declare the inputs and the named outputs, and store the constants as initializers."""
    with _editing(file) as model:
        _declare_inputs(model.graph, input_shapes)
        outputs = {port.name: port for port in model.graph.outputs}
        for name, shape in output_shapes.items():
            _declare(outputs[name], shape)
        _constants_to_initializers(model.graph)


def _weighted_node(result: ir.Value, layer_results: Mapping[ir.Value, str]) -> ir.Node | None:
    """A layer's convolution or matrix product. It is found by walking back from the result, within the layer."""
    node = result.producer()
    while node is not None and node.op_type not in _WEIGHTED_OPERATORS:
        operand = node.inputs[0] if node.inputs else None
        if operand is None or operand in layer_results:
            return None
        node = operand.producer()
    return node


def _parameter_names(layer_results: Mapping[ir.Value, str]) -> dict[ir.Value, str]:
    """Such as `conv1.weight` and `conv1.bias`. A constant that layers share is named after the first of them."""
    names: dict[ir.Value, str] = {}
    for result, layer in layer_results.items():
        node = _weighted_node(result, layer_results)
        if node is None:
            continue
        for parameter, role in zip(node.inputs[1:], ("weight", "bias")):
            if parameter is not None and parameter.is_initializer():
                names.setdefault(parameter, f"{layer}.{role}")
    return names


def _rename(graph: ir.Graph, new_names: Mapping[ir.Value, str]) -> None:
    """Any other value that has one of the new names gives way, by taking the suffix `/inner`."""
    by_name = ir.convenience.create_value_mapping(graph)
    in_the_way = {by_name[name]: f"{name}/inner" for name in new_names.values() if name in by_name}
    names = {**in_the_way, **new_names}
    ir.convenience.rename_values(list(names), list(names.values()))


def name_layers(file: onnx.ModelProto, tensor_names: Sequence[str]) -> None:
    """The file's first outputs are the layers' results. Give them these names, and keep only the other outputs."""
    with _editing(file) as model:
        outputs = list(model.graph.outputs)
        layer_results = dict(zip(outputs, tensor_names))
        model.graph.outputs.clear()
        model.graph.outputs.extend(outputs[len(tensor_names) :])
        _rename(model.graph, _parameter_names(layer_results) | layer_results)
        ClearMetadataAndDocStringPass()(model)  # they hold paths of the exporting machine
    file.graph.ClearField("value_info")  # inferred shapes may hold only for the batch size that was traced
