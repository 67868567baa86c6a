"""Whether an ONNX file ends in the same host tail as a model.

Values cannot settle that: the last bits of a float depend on the runtime, and no input may fall between two
thresholds. So the model is exported afresh, and the nodes of the two files are compared, from each output that the
host computes back to the chip's layers. Golden sets store these nodes, so their form is fixed for a format version.
"""

import hashlib
import itertools
from collections.abc import Container, Iterable, Iterator, Sequence
from enum import IntEnum
from typing import Any, TypedDict

import numpy as np
import onnx
from onnx import numpy_helper

from bittrue.exporter.modes import MODES, Options
from bittrue.files import UnsupportedError, onnx_metadata, reading
from bittrue.graph.model import Model
from bittrue.simulator.compare.results import Check
from bittrue.simulator.engines.onnxruntime.onnx_file import OnnxFile

_LAYER, _INPUT, _CONSTANT = "layer", "input", "constant"  # no ONNX operator has these names
_MOST_VALUES_SHOWN = 8
_MOST_TERMS_SHOWN = 24


class Term(TypedDict):
    """A node's result, or a layer, an input or a constant that a node reads."""

    operator: str
    details: str  # a node's attributes, a layer's name, an input's number or a constant's values
    operands: list[int]  # positions of earlier terms


class TailNodes(TypedDict):
    terms: list[Term]
    outputs: list[int | None]  # each output's term, or None if the output is left out


class _Likeness(IntEnum):
    OTHER_OPERATORS = 0
    OTHER_DETAILS = 1
    SAME = 2


def _constant_text(tensor: onnx.TensorProto) -> str:
    values = numpy_helper.to_array(tensor)
    if values.size == 1:
        return str(values.ravel()[0])
    if values.size <= _MOST_VALUES_SHOWN:
        return str(values.tolist())
    digest = hashlib.sha256(values.astype(np.dtype("<f8")).tobytes()).hexdigest()
    return f"{list(values.shape)}#{digest[:16]}"


def _attribute_text(attribute: onnx.AttributeProto, rank: int) -> str:
    value: Any = onnx.helper.get_attribute_value(attribute)
    if attribute.type == onnx.AttributeProto.TENSOR:
        return _constant_text(value)
    if attribute.type == onnx.AttributeProto.GRAPH:
        return f"#{hashlib.sha256(value.SerializeToString(deterministic=True)).hexdigest()[:16]}"
    if attribute.name in ("axis", "axes"):
        return str([axis + rank if axis < 0 else axis for axis in np.ravel(value).tolist()]).strip("[]")
    return str(value)


def _attributes_text(node: onnx.NodeProto, rank: int) -> str:
    """Without the attributes that have their default value, and with axes that count from the front."""
    texts = {attribute.name: _attribute_text(attribute, rank) for attribute in node.attribute}
    if onnx.defs.has(node.op_type):
        for name, declared in onnx.defs.get_schema(node.op_type).attributes.items():
            if declared.default_value.name and texts.get(name) == _attribute_text(declared.default_value, rank):
                del texts[name]
    return ", ".join(f"{name}={text}" for name, text in sorted(texts.items()))


def _ranks(model: onnx.ModelProto) -> dict[str, int]:
    graph = onnx.shape_inference.infer_shapes(model).graph
    return {x.name: len(x.type.tensor_type.shape.dim) for x in (*graph.input, *graph.value_info, *graph.output)}


def nodes_of(model: onnx.ModelProto, skipped: Container[int] = ()) -> TailNodes:
    """The nodes between the file's layers, if it names any, and its outputs, but for the `skipped` ones."""
    graph = model.graph
    leaves: dict[str, tuple[str, str]] = {"": (_CONSTANT, "none")}  # an optional input that is left out
    leaves |= {port.name: (_INPUT, str(index)) for index, port in enumerate(graph.input)}
    leaves |= {tensor.name: (_CONSTANT, _constant_text(tensor)) for tensor in graph.initializer}
    leaves |= {layer.tensor: (_LAYER, name) for name, layer in onnx_metadata.stored_layers(model).items()}
    ends = [None if index in skipped else port.name for index, port in enumerate(graph.output)]
    needed = {name for name in ends if name is not None}
    nodes = []
    for node in reversed(graph.node):
        if any(name in needed and name not in leaves for name in node.output):
            nodes.append(node)
            needed.update(node.input)

    terms: list[Term] = []
    positions: dict[str, int] = {}

    def add(tensor: str, operator: str, details: str, operands: list[int]) -> None:
        positions[tensor] = len(terms)
        terms.append({"operator": operator, "details": details, "operands": operands})

    for tensor, (kind, details) in leaves.items():
        if tensor in needed:
            add(tensor, kind, details, [])
    ranks = _ranks(model)
    for node in reversed(nodes):
        operands = [positions[name] for name in node.input]
        if node.op_type == "Identity":
            positions[node.output[0]] = operands[0]
        elif node.op_type == "Constant":
            add(node.output[0], _CONSTANT, _attribute_text(node.attribute[0], 0), [])
        else:
            details = _attributes_text(node, ranks.get(node.input[0], 0) if node.input else 0)
            for index, tensor in enumerate(node.output):
                if tensor:
                    add(tensor, f"{node.op_type}[{index}]" if index else node.op_type, details, operands)
    return {"terms": terms, "outputs": [None if name is None else positions[name] for name in ends]}


def exported_forms(captured: Model, skipped: Container[int] = ()) -> Iterator[TailNodes]:
    """The model's tail as mode `full` writes it, with onnxsim and without. None at all if torch cannot export it."""
    for simplify in (True, False):
        try:
            content = MODES["full"].build(captured, Options(simplify=simplify))
        except UnsupportedError:
            return
        yield nodes_of(onnx.load_from_string(content), skipped)


def _likeness(ours: TailNodes, theirs: TailNodes, names_layers: bool) -> _Likeness:
    """Walk both from the outputs. Unless `theirs` names its layers, anything there may be one of our layers."""
    pairs = list(itertools.zip_longest(ours["outputs"], theirs["outputs"]))
    seen = set()
    likeness = _Likeness.SAME
    while pairs:
        pair = pairs.pop()
        if pair in seen or pair == (None, None):
            continue
        seen.add(pair)
        if pair[0] is None or pair[1] is None:
            return _Likeness.OTHER_OPERATORS
        our_term, their_term = ours["terms"][pair[0]], theirs["terms"][pair[1]]
        if our_term["operator"] == _LAYER and not names_layers:
            continue
        if our_term["operator"] != their_term["operator"]:
            return _Likeness.OTHER_OPERATORS
        if our_term["details"] != their_term["details"]:
            likeness = _Likeness.OTHER_DETAILS
        pairs += itertools.zip_longest(our_term["operands"], their_term["operands"])
    return likeness


def _text(tail: TailNodes) -> str:
    """Such as `Greater(Softmax(<fc>), 0.5)`. A long one is cut short."""
    shown = itertools.count()

    def expression(position: int) -> str:
        term = tail["terms"][position]
        if next(shown) >= _MOST_TERMS_SHOWN:
            return "..."
        if term["operator"] == _CONSTANT:
            return term["details"]
        if term["operator"] == _LAYER:
            return f"<{term['details']}>"
        arguments = [expression(operand) for operand in term["operands"]]
        if term["details"]:
            arguments.append(term["details"])
        return f"{term['operator']}({', '.join(arguments)})"

    return " and ".join(expression(position) for position in tail["outputs"] if position is not None)


def _layers_read(tail: TailNodes) -> set[str]:
    return {term["details"] for term in tail["terms"] if term["operator"] == _LAYER}


def require_equal_floats(check: Check, remedy: str) -> None:
    """Where nothing shows that the tail is the same, its floats must be equal to the last bit."""
    if check.differing_floats:
        check.unchecked.append(
            f"The host's float results differ, and nothing shows whether rounding or another tail is why. {remedy}"
        )


def _change(ours: TailNodes, theirs: TailNodes) -> str:
    return f"host's tail changed from {_text(ours)} to {_text(theirs)}"


def change_between(recorded: Sequence[TailNodes], current: Sequence[TailNodes]) -> str | None:
    """How two of bittrue's own exports differ, each in all of its forms. None if they have a form in common."""
    if any(_likeness(ours, theirs, names_layers=True) == _Likeness.SAME for ours in recorded for theirs in current):
        return None
    return f"the {_change(recorded[0], current[0])}"


def judge(check: Check, forms: Iterable[TailNodes], file: OnnxFile) -> bool:
    """Whether the file's nodes settle if it has the tail that `forms` spell. If it has another, `check` gets a fault.

    They do not in another tool's file, which names no layers and may write the same tail with other operators. Only
    the same operators with other attributes or constants are a fault there.
    """
    fault = None
    for form in forms:
        names_layers = bool(file.layers) and _layers_read(form) <= file.layers.keys()
        skipped = [index for index, position in enumerate(form["outputs"]) if position is None]
        with reading(file.name, "an ONNX model"):
            theirs = nodes_of(file.model, skipped)
        likeness = _likeness(form, theirs, names_layers)
        if likeness == _Likeness.SAME:
            return names_layers
        if fault is None and (names_layers or likeness == _Likeness.OTHER_DETAILS):
            fault = f"The {_change(form, theirs)} in this file."
    if fault:
        check.faults.append(fault)
    return fault is not None
