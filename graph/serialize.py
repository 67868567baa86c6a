"""A graph as JSON values: the stored format 2, which exported ONNX files hold.

The names in `_FORMAT` are the format. They stay when a class or one of its attributes is renamed, and a field that has
its default value is left out, so a new field with a default changes nothing that was stored. `format_1.py` reads the
format before this one.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from bittrue.files.values import Array
from bittrue.graph import ops
from bittrue.graph.builder import GraphBuilder
from bittrue.graph.definition import Activation, Definition, Parameter, Variable
from bittrue.graph.graph import Graph, Output, State

VERSION = 2
Json = Any
StoreArray = Callable[[Array], dict[str, Json]]  # keeps an array somewhere, and says where
FetchArray = Callable[[dict[str, Json]], Array]

_LONGEST_LIST = 16  # a longer tuple of integers is stored as an array


def _fields(*same: str, **renamed: str) -> dict[str, str]:
    """For each stored field, the attribute that it holds."""
    return {name: name for name in same} | renamed


_WEIGHTED = _fields("weight", "bias", "weight_bits", "rescale", "input_zero", "weight_scales")
_FORMAT: dict[str, tuple[type, dict[str, str]]] = {
    "value": (ops.Value, _fields("shape", "low", "high", "scale", "zero_point", "dtype")),
    "multiplier": (ops.Multiplier, _fields("fractions", "shifts", "rounding", "offset")),
    "rescale": (ops.Rescale, _fields("multiplier", "input_zero", "left_shift", "output_zero", "clamp", "absolute")),
    "linear": (ops.Linear, _WEIGHTED),
    "conv": (ops.Conv, _WEIGHTED | _fields("groups", "stride", "padding", "dilation")),
    "conv_transpose": (ops.ConvTranspose, _WEIGHTED | _fields("groups", "padding")),
    "elementwise": (ops.Elementwise, _fields("kind", "input_zeros", "clamp", "broadcasts")),
    "clamp": (ops.Clamp, _fields("low", "high", "dtype")),
    "table": (ops.Table, _fields("values", "first")),
    "thresholds": (ops.Thresholds, _fields("thresholds")),
    "quantize": (ops.Quantize, _fields("scale", "zero_point", "dtype", "ties_to_even")),
    "dequantize": (ops.Dequantize, _fields("scales", "zero_point")),
    "constant": (ops.Constant, _fields("values", "is_initial")),
    "pool": (ops.Pool, _fields("kind", "window", "stride", "dilation", "padding", rounds_to_nearest="rounding")),
    "reduce_sum": (ops.Reduce, _fields("axes", "input_zero")),
    "bilinear": (ops.Bilinear, _fields("rows", "columns", "rounding")),
    "softmax": (ops.Softmax, _fields("exponents", "exponentials", "inverse", "bits")),
    "float_sum": (ops.FloatSum, _fields("factors", "offset")),
    "float_average": (
        ops.FloatAverage,
        _fields("window", "stride", "padding", "counts_padding")
        | _fields("input_scale", "input_zero", "output_scale", "output_zero"),
    ),
    "float_softmax": (ops.FloatSoftmax, _fields("exponentials", "factor", "output_zero")),
    "reshape": (ops.Reshape, _fields("shape")),
    "transpose": (ops.Transpose, _fields("order")),
    "take": (ops.Take, _fields("axis", "indices")),
    "concat": (ops.Concat, _fields("axis")),
    "pad": (ops.Pad, _fields("widths", "value")),
    "definition": (Definition, _fields("kind", "options", "operands", "results", "index", "file_format", "digest")),
    "parameter": (Parameter, _fields("values", "scales", "zero_points", "quantized_axis", "is_int4")),
    "variable": (Variable, _fields("state", "initial", "assigned")),
    "activation": (Activation, _fields("tensor", "shape", "is_bool")),
}
_STORED_NAMES = {kind: name for name, (kind, _) in _FORMAT.items()}


def encode(value: Any, store: StoreArray) -> Json:
    """An operation, a value or a definition, or anything that they hold."""
    if isinstance(value, np.ndarray):
        return {"type": "array", **store(value)}
    if isinstance(value, dict):
        return {"type": "mapping", "entries": {key: encode(entry, store) for key, entry in value.items()}}
    if isinstance(value, tuple):
        if len(value) > _LONGEST_LIST and all(type(element) is int for element in value):
            return {"type": "integers", **store(np.array(value, np.int64))}
        return [encode(element, store) for element in value]
    if not dataclasses.is_dataclass(value):
        return value
    name = _STORED_NAMES[type(value)]
    defaults = {field.name: field.default for field in dataclasses.fields(value)}
    encoded = {"type": name}
    for stored_name, attribute in _FORMAT[name][1].items():
        content = getattr(value, attribute)
        if isinstance(content, np.ndarray) or content != defaults[attribute]:
            encoded[stored_name] = encode(content, store)
    return encoded


def _decode(content: Json, fetch: FetchArray) -> Any:
    if isinstance(content, list):
        return tuple(_decode(element, fetch) for element in content)
    if not isinstance(content, dict):
        return content
    match content["type"]:
        case "array":
            return fetch(content)
        case "integers":
            return tuple(fetch(content).tolist())
        case "mapping":
            return {key: _decode(entry, fetch) for key, entry in content["entries"].items()}
    kind, attributes = _FORMAT[content["type"]]
    fields = {attributes[key]: _decode(entry, fetch) for key, entry in content.items() if key != "type"}
    if isinstance(fields.get("rounding"), str):
        fields["rounding"] = ops.Rounding(fields["rounding"])
    return kind(**fields)


def _numbered(objects: list[Any]) -> dict[Any, int]:
    """A number for each distinct object. A layer that is called twice then has its weights stored once."""
    return {each: number for number, each in enumerate(dict.fromkeys(objects))}


def to_json(graph: Graph, store: StoreArray) -> dict[str, Json]:
    operations = _numbered([node.op for node in graph.nodes])
    definitions = _numbered(list(graph.definitions.values()))
    nodes = []
    for node in graph.nodes:
        stored = {"name": node.name, "operation": operations[node.op], "inputs": list(node.inputs)}
        optional = {
            "layer": node.layer,
            "exponent": node.exponent,
            "scale": node.value.scale,
            "zero_point": node.value.zero_point,
        }
        nodes.append(stored | {key: entry for key, entry in optional.items() if entry})
    return {
        "version": VERSION,
        "inputs": [encode(value, store) for value in graph.inputs.values()],
        "operations": [encode(op, store) for op in operations],
        "nodes": nodes,
        "outputs": [{"tensor": output.tensor, "exponent": output.exponent} for output in graph.outputs],
        "states": [{"read": state.read, "written": state.written} for state in graph.states],
        "definitions": [encode(definition, store) for definition in definitions],
        "layers": {name: definitions[definition] for name, definition in graph.definitions.items()},
    }


def from_json(content: dict[str, Json], fetch: FetchArray) -> Graph:
    builder = GraphBuilder(_decode(content["inputs"], fetch))
    operations = _decode(content["operations"], fetch)
    for node in content["nodes"]:
        op = operations[node["operation"]]
        builder.add(op, node["inputs"], node["name"], node.get("layer"), node.get("exponent", 0))
        builder.set_quantization(node.get("scale"), node.get("zero_point", 0))
    definitions = _decode(content["definitions"], fetch)
    builder.definitions.update({name: definitions[number] for name, number in content["layers"].items()})
    outputs = [Output(output["tensor"], output["exponent"]) for output in content["outputs"]]
    states = [State(state["read"], state["written"]) for state in content["states"]]
    return builder.finish(outputs, states)


def _inline(array: Array) -> dict[str, Json]:
    return {"shape": array.shape, "values": array.astype("<f8").tobytes()}


def are_equal(first: ops.Op, second: ops.Op) -> bool:
    """Whether two operations are the same in every field. Those that hold arrays do not compare by value."""
    return bool(encode(first, _inline) == encode(second, _inline))


def differing_layers(first: Graph, second: Graph) -> list[str]:
    """The layers that both graphs have, and whose bodies have other operations in the second."""
    bodies = {layer.name: layer.body for layer in second.layers}
    differing = []
    for layer in first.layers:
        other = bodies.get(layer.name, layer.body)
        if len(other) != len(layer.body) or not all(are_equal(a.op, b.op) for a, b in zip(layer.body, other)):
            differing.append(layer.name)
    return differing
