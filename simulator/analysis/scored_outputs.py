"""In which numbers a model's outputs are scored, on which axis they have their classes, and at which threshold.

All three are facts about the model. They are read from its graph, or found by giving `decode` made-up outputs. Neither
the data nor the labels have a part in it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from bittrue.files import InputError, listing
from bittrue.files.values import Arrays
from bittrue.graph.coding import Coding
from bittrue.graph.graph import Node
from bittrue.graph.model import Model
from bittrue.simulator.analysis.metrics import Scoring

# TFLite operators and torch functions that leave a probability what it is
_KEEP_ORDER_OF_AXES = {"quantize", "dequantize"}
_KEEP_VALUES = {*_KEEP_ORDER_OF_AXES, "reshape", "squeeze", "expand_dims", "transpose", "unsqueeze", "view", "flatten"}
# Calls on the host after which the class with the largest score is still the predicted one
_KEEP_WINNER = {"softmax", "log_softmax", "sigmoid", "logsigmoid", "tanh", "softplus", "softsign", "exp", "log"}
_KEEP_WINNER |= {"elu", "selu", "celu", "normalize", "argmax"}
_FAR_OUT = 1e20  # an output that saturates a sigmoid at any scale


@dataclass(frozen=True)
class ScoredOutputs:
    convert: Callable[[Arrays], Arrays]  # from an engine's outputs to those that are scored
    channel_axis: int | None  # None leaves it to the labels' shape
    scoring: Scoring  # with the threshold of a final sigmoid filled in


def plan(model: Model, scoring: Scoring, coding: Coding | None, is_encoded: bool) -> ScoredOutputs:
    """Outputs are decoded if the data is real. A single class score always is, so a threshold has one meaning."""
    own_axis = _channel_axis_of_batch(model)
    is_binary = scoring.is_of_classes and (scoring.threshold is not None or _has_one_channel(model, scoring))
    if coding is not None and (is_binary or not is_encoded):
        _require_whole_model(coding, scoring, is_binary)
        scored = ScoredOutputs(coding.decoded, _decoded_channel_axis(model, coding), scoring)
    elif is_binary and model.input_types:
        scored = ScoredOutputs(_dequantizer(model), own_axis, scoring)
    else:
        scored = ScoredOutputs(list, own_axis, scoring)
    if is_binary and scoring.threshold is None and _gives_probability(model, coding):
        return replace(scored, scoring=replace(scoring, threshold=0.5))
    return scored


def _channel_axis_of_batch(model: Model) -> int:
    return -1 if model.target.channel_axis < 0 else model.target.channel_axis + 1


def _has_one_channel(model: Model, scoring: Scoring) -> bool:
    shape = model.output_shapes[0] or (1,)
    channels = shape[model.target.channel_axis]
    return channels // scoring.unfold**2 == 1


def _require_whole_model(coding: Coding, scoring: Scoring, is_binary: bool) -> None:
    """A converted TFLite file stops ahead of the host's calls, which is harmless only if they keep the score."""
    scored_outputs = coding.left_out[:1] if scoring.is_built_in else coding.left_out
    calls = [call for calls in scored_outputs for call in calls]
    if calls and (is_binary or not scoring.is_of_classes or not _KEEP_WINNER.issuperset(calls)):
        raise InputError(
            f"the file leaves {listing(dict.fromkeys(calls))} to the host, and the score would be wrong without that. "
            "In Python, evaluate what bittrue.convert returns. Or convert the model without that last step, and give "
            "labels to suit."
        )


def _dequantizer(model: Model) -> Callable[[Arrays], Arrays]:
    output = model.graph.values[model.graph.outputs[0].tensor]
    scale = output.scale
    if scale is None or output.dtype == "float32":
        return list
    return lambda outputs: [(outputs[0].astype(np.float64) - output.zero_point) * scale]


def _operator(model: Model, node: Node) -> str:
    """The kind of the file's operator that the node is part of, in lower case. A chip layer or glue has none."""
    definition = model.graph.definitions.get(node.layer or "")
    return definition.kind.lower() if definition else ""


def _last_node(model: Model, skipped: set[str]) -> Node | None:
    """The node that computes the first output, leaving aside TFLite operators of the `skipped` kinds."""
    graph = model.graph
    node = graph.by_name.get(graph.outputs[0].tensor)
    while node is not None and _operator(model, node) in skipped:
        node = graph.by_name.get(node.inputs[0])
    return node


def _gives_probability(model: Model, coding: Coding | None) -> bool:
    if model.has_graph:
        node = _last_node(model, _KEEP_VALUES)
        if node is not None and _operator(model, node) == "logistic":
            return True
    if coding is not None:
        return _decodes_to_probability(model, coding)
    if model.tail is None or not model.hosted[0] or sum(model.hosted) > 1:
        return False
    calls = [call for call in model.tail.calls if call not in _KEEP_VALUES]
    return calls[-1:] == ["sigmoid"]


def _decodes_to_probability(model: Model, coding: Coding) -> bool:
    """A sigmoid takes the lowest output to 0, zero to 0.5 and the highest to 1."""
    for output, probability in ((-_FAR_OUT, 0), (0, 0.5), (_FAR_OUT, 1)):
        decoded = coding.decoded([np.full((1, *shape), output, np.float32) for shape in model.output_shapes])
        if (decoded[0] != probability).any():
            return False
    return True


def _decoded_channel_axis(model: Model, coding: Coding) -> int | None:
    """Where `decode` puts the last layer's channels: the float model may have them first or last."""
    node = _last_node(model, _KEEP_ORDER_OF_AXES) if model.has_graph else None
    if node is None or node.layer is None or model.tail is not None:
        return None
    if _operator(model, node) in _KEEP_VALUES:
        return None  # the values were moved after the last layer
    outputs: Arrays = [np.ones((1, *shape), np.float32) for shape in model.output_shapes]
    np.moveaxis(outputs[0], _channel_axis_of_batch(model), 0)[0] = 100  # marks the first channel
    marked = coding.decoded(outputs)[0]
    varying = [axis for axis in range(1, marked.ndim) if (marked != marked.take([0], axis)).any()]
    if varying == [1]:
        return 1
    return -1 if varying == [marked.ndim - 1] else None
