"""The host's tail of an ONNX file, as plain data that does not depend on the names of its tensors.

The tail is a list of *terms*. Each is the result of a node, or a leaf that nodes read: a layer, an input or a constant.
Golden sets store these terms, so their form is fixed for a format version.
"""

import hashlib
import itertools
from collections.abc import Container
from typing import Any, TypedDict

import numpy as np
import onnx
from onnx import numpy_helper

from bittrue.files import onnx_metadata

LAYER = "layer"  # no ONNX operator has one of these three names
_INPUT = "input"
_CONSTANT = "constant"
_MOST_VALUES_SHOWN = 8
_MOST_TERMS_SHOWN = 24


class Term(TypedDict):
    operator: str
    details: str  # a node's attributes, a layer's name, an input's number or a constant's values
    operands: list[int]  # positions of earlier terms


class TailNodes(TypedDict):
    terms: list[Term]
    outputs: list[int | None]  # each output's term, or None if the output is left out


def _constant_text(tensor: onnx.TensorProto) -> str:
    values = numpy_helper.to_array(tensor)
    if values.size == 1:
        return str(values.ravel()[0])
    if values.size <= _MOST_VALUES_SHOWN:
        return str(values.tolist())
    digest = hashlib.sha256(values.astype(np.dtype("<f8")).tobytes()).hexdigest()
    return f"{list(values.shape)}#{digest[:16]}"


def _attribute_text(attribute: onnx.AttributeProto, rank: int) -> str:
    """`rank` is that of the node's first operand, so that axes can be counted from the front."""
    value: Any = onnx.helper.get_attribute_value(attribute)
    if attribute.type == onnx.AttributeProto.TENSOR:
        return _constant_text(value)
    if attribute.type == onnx.AttributeProto.GRAPH:
        digest = hashlib.sha256(value.SerializeToString(deterministic=True)).hexdigest()
        return f"#{digest[:16]}"
    if attribute.name in ("axis", "axes"):
        axes = [axis + rank if axis < 0 else axis for axis in np.ravel(value).tolist()]
        return ", ".join(map(str, axes))
    return str(value)


def _attributes_text(node: onnx.NodeProto, rank: int) -> str:
    """Without the attributes that have their default value."""
    texts = {attribute.name: _attribute_text(attribute, rank) for attribute in node.attribute}
    if onnx.defs.has(node.op_type):
        for name, declared in onnx.defs.get_schema(node.op_type).attributes.items():
            has_default = bool(declared.default_value.name)
            if has_default and texts.get(name) == _attribute_text(declared.default_value, rank):
                del texts[name]
    return ", ".join(f"{name}={text}" for name, text in sorted(texts.items()))


def _ranks(model: onnx.ModelProto) -> dict[str, int]:
    graph = onnx.shape_inference.infer_shapes(model).graph
    tensors = (*graph.input, *graph.value_info, *graph.output)
    return {tensor.name: len(tensor.type.tensor_type.shape.dim) for tensor in tensors}


def _leaf(kind: str, details: str) -> Term:
    return Term(operator=kind, details=details, operands=[])


def _leaves(model: onnx.ModelProto) -> dict[str, Term]:
    """By name, the tensors at which a tail can start."""
    leaves = {"": _leaf(_CONSTANT, "none")}  # ONNX's name for an optional input that is left out
    for index, port in enumerate(model.graph.input):
        leaves[port.name] = _leaf(_INPUT, str(index))
    for tensor in model.graph.initializer:
        leaves[tensor.name] = _leaf(_CONSTANT, _constant_text(tensor))
    for name, layer in onnx_metadata.stored_layers(model).items():
        leaves[layer.tensor] = _leaf(LAYER, name)
    return leaves


def _nodes_between(graph: onnx.GraphProto, leaves: Container[str], outputs: list[str]) -> list[onnx.NodeProto]:
    """The nodes that compute these outputs from the leaves, in order."""
    needed = set(outputs)
    nodes = []
    for node in reversed(graph.node):
        if any(name in needed and name not in leaves for name in node.output):
            nodes.append(node)
            needed.update(node.input)
    return nodes[::-1]


def nodes_of(model: onnx.ModelProto, skipped: Container[int] = ()) -> TailNodes:
    """The nodes between the file's layers, if it names any, and its outputs, but for the `skipped` ones."""
    leaves = _leaves(model)
    _, own_outputs = onnx_metadata.own_ports(model)
    ports = list(enumerate(own_outputs))
    outputs = [port.name for index, port in ports if index not in skipped]
    nodes = _nodes_between(model.graph, leaves, outputs)
    terms: list[Term] = []
    positions: dict[str, int] = {}  # of each tensor's term

    def add(tensor: str, term: Term) -> None:
        positions[tensor] = len(terms)
        terms.append(term)

    read = set(outputs).union(*(node.input for node in nodes))
    for tensor, leaf in leaves.items():
        if tensor in read:
            add(tensor, leaf)
    ranks = _ranks(model)
    for node in nodes:
        operands = [positions[name] for name in node.input]
        if node.op_type == "Identity":
            positions[node.output[0]] = operands[0]
        elif node.op_type == "Constant":
            add(node.output[0], _leaf(_CONSTANT, _attribute_text(node.attribute[0], rank=0)))
        else:
            rank = ranks.get(node.input[0], 0) if node.input else 0
            details = _attributes_text(node, rank)
            for index, tensor in enumerate(node.output):
                operator = f"{node.op_type}[{index}]" if index else node.op_type
                if tensor:
                    add(tensor, Term(operator=operator, details=details, operands=operands))
    output_terms = [None if index in skipped else positions[port.name] for index, port in ports]
    return TailNodes(terms=terms, outputs=output_terms)


def layers_read(tail: TailNodes) -> set[str]:
    return {term["details"] for term in tail["terms"] if term["operator"] == LAYER}


def as_text(tail: TailNodes) -> str:
    """Such as `Greater(Softmax(<fc>), 0.5)`. A long one is cut short."""
    terms_shown = itertools.count()

    def expression(position: int) -> str:
        term = tail["terms"][position]
        if next(terms_shown) >= _MOST_TERMS_SHOWN:
            return "..."
        if term["operator"] == _CONSTANT:
            return term["details"]
        if term["operator"] == LAYER:
            return f"<{term['details']}>"
        arguments = [expression(operand) for operand in term["operands"]]
        if term["details"]:
            arguments.append(term["details"])
        return f"{term['operator']}({', '.join(arguments)})"

    return " and ".join(expression(position) for position in tail["outputs"] if position is not None)
