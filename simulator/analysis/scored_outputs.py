"""In which numbers a model's outputs are scored, on which axis they have their classes, and at which threshold.

All three are facts about the model. They are read from its graph and its record of conversion, or found by giving
`decode` made-up outputs. Neither the data nor the labels have a part in it.

A file may lack the last steps of its model, which are left to the host. It is scored only if those steps are known not
to change the score.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from bittrue.files import InputError, listing
from bittrue.files.values import Array, Arrays
from bittrue.graph import ops
from bittrue.graph.coding import Coding
from bittrue.graph.conversion_record import KEEP_WINNER
from bittrue.graph.graph import Node
from bittrue.graph.model import Model
from bittrue.simulator.analysis.metrics import Scoring
from bittrue.simulator.analysis.scores import Metrics

# A file's operators and torch functions that change only how values are stored, and those that also move them
_CONVERT_VALUES = {"quantize", "dequantize", "quantizelinear", "dequantizelinear", "cast"}
_KEEP_VALUES = {*_CONVERT_VALUES, "reshape", "squeeze", "expand_dims", "transpose", "unsqueeze", "view", "flatten"}
# An export names its omitted calls, but not their arguments. These keep the winner of a vector of any size of numbers;
# a sigmoid, for one, makes equals of the chip's large integers.
_KEEP_WINNER_OF_A_VECTOR = {"softmax", "log_softmax", "logsoftmax", "argmax"}
_FAR_OUT = 1e20  # an output that saturates a sigmoid at any scale


@dataclass(frozen=True)
class ScoredOutputs:
    """How an engine's outputs become the scores that a metric takes."""

    decode: Callable[[Arrays], Arrays]  # from an engine's outputs to the numbers that are scored
    channel_axis: int | None  # in a batch. None leaves it to the labels' shape
    scoring: Scoring  # with the threshold of a final sigmoid filled in
    class_count: int | None = None  # set if the first output is the predicted class itself, as after an argmax

    def as_scores(self, decoded: Arrays) -> Arrays:
        """A predicted class becomes a one-hot score, with the classes on axis 1. Scores stay as they are."""
        if self.class_count is None:
            return decoded
        return [_one_hot(decoded[0], self.class_count)]

    def reported(self, metrics: Metrics) -> Metrics:
        """A model that returns only the predicted class has no second choice, and so no top-5."""
        if self.class_count is None:
            return metrics
        return {name: value for name, value in metrics.items() if name != "top5"}


def _one_hot(predicted: Array, class_count: int) -> Array:
    if predicted.max() >= class_count:
        raise InputError(
            f"the model predicts class {predicted.max()}, and its last layer has {class_count} scores. "
            "Use a metric of your own, which gets the output as it is."
        )
    positions = [size for size in predicted.shape[1:] if size != 1]
    is_predicted = predicted.reshape(len(predicted), *positions, 1) == np.arange(class_count)
    return np.moveaxis(is_predicted, -1, 1)


def plan(model: Model, scoring: Scoring, coding: Coding | None, is_encoded: bool) -> ScoredOutputs:
    """A converted model's outputs are decoded if the data is real, or if `decode` may change the predicted class.

    A single class score is always decoded, so that a threshold has one meaning.
    """
    is_binary = scoring.is_of_classes and (scoring.threshold is not None or _has_one_channel(model, scoring))
    _require_tail_not_needed(model, scoring, is_binary)
    decode_changes_winner = model.conversion is not None and not model.conversion.decode_keeps_winner
    classes_need_decode = scoring.is_of_classes and decode_changes_winner
    own_axis = _channel_axis_of_batch(model)

    if coding is not None and (not is_encoded or is_binary or classes_need_decode):
        _require_whole_decode(coding, scoring, is_binary)
        scored = ScoredOutputs(coding.decoded, _decoded_channel_axis(model, coding), scoring)
        class_count = _classes_ahead_of_decode(model, coding)
    elif classes_need_decode:
        raise InputError(
            "this converted model comes without its decode, which may change the predicted class, so the score "
            "could be wrong. Evaluate the model in the folder that bittrue convert wrote with bittrue evaluate, or "
            "in Python what bittrue.convert returns."
        )
    else:
        if is_binary:
            _require_threshold_without_decode(model, scoring)
        decode = _dequantizer(model) if is_binary and model.input_types else list
        scored = ScoredOutputs(decode, own_axis, scoring)
        class_count = _classes_ahead_of_tail(model)

    if not scoring.is_of_classes or scoring.threshold is not None:
        return scored
    if class_count is not None:
        if scoring.unfold != 1:
            raise InputError("the model's first output is the predicted class, which has no folds. Leave out unfold.")
        return replace(scored, channel_axis=1, class_count=class_count)
    if is_binary and _gives_probability(model, coding):
        return replace(scored, scoring=replace(scoring, threshold=0.5))
    return scored


def _traced_channel_axis(model: Model) -> int | None:
    """An ONNX file may end in any layout. This follows the last layer's channels through the moves behind it."""
    graph = model.graph
    tensor = graph.outputs[0].tensor
    shape = model.output_shapes[0]
    if len(shape) <= 1:
        return 0
    if graph.values[tensor].shape != shape:
        return None
    axes = list(range(len(shape)))  # for each axis of the tensor, the output's axis that it becomes
    while (node := graph.by_name.get(tensor)) is not None:
        if isinstance(node.op, ops.Weighted):
            return axes[-1 if isinstance(node.op, ops.Linear) else 0]
        if isinstance(node.op, ops.Transpose):
            axes = [axes[node.op.order.index(axis)] for axis in range(len(axes))]
        elif isinstance(node.op, ops.Reshape | ops.Constant) and graph.operand(node).shape != node.value.shape:
            return None
        tensor = node.inputs[0]
    return None


def _channel_axis(model: Model) -> int | None:
    """Of the first output, without the batch axis: 0 or -1. None if it is not known to be either."""
    if model.target.channel_axis is not None or not model.has_graph:
        return model.target.channel_axis
    axis = _traced_channel_axis(model)
    if axis == 0:
        return 0
    return -1 if axis == len(model.output_shapes[0]) - 1 else None


def _channel_axis_of_batch(model: Model) -> int | None:
    axis = _channel_axis(model)
    return 1 if axis == 0 else axis


def _has_one_channel(model: Model, scoring: Scoring) -> bool:
    shape = model.output_shapes[0] or (1,)
    channels = shape[_channel_axis(model) or 0]
    return channels // scoring.unfold**2 == 1


def _constant_outputs(model: Model, value: float) -> Arrays:
    """A made-up batch of one, for finding out what `decode` does."""
    return [np.full((1, *shape), value, np.float32) for shape in model.output_shapes]


def _require_tail_not_needed(model: Model, scoring: Scoring, is_binary: bool) -> None:
    """Refuse an export that stops before its model's tail, unless the tail is known to keep the winning class."""
    if model.file is None or not model.file.left_out:
        return
    omitted_calls = model.file.left_out.lower().split(", ")
    first_shape = model.output_shapes[0]
    is_one_vector = len(model.output_shapes) == 1 and math.prod(first_shape) in first_shape
    keeps_winner = is_one_vector and _KEEP_WINNER_OF_A_VECTOR.issuperset(omitted_calls)
    depends_on_values = is_binary or (scoring.is_built_in and not scoring.is_of_classes)
    if depends_on_values or not keeps_winner:
        raise InputError(
            f"{model.file.name}: leaves {model.file.left_out} to the host, and the score could be wrong without that. "
            "Evaluate the model that it was exported from, or an export of that in mode 'full'."
        )


def _require_threshold_without_decode(model: Model, scoring: Scoring) -> None:
    """A threshold is in the float model's numbers, which only `decode` gives if the host has calls to make.

    A chip conversion also has its output's scale only there. Without that, only the sign of a score is known.
    """
    if model.conversion is None:
        return
    if model.conversion.has_host_calls:
        raise InputError(
            "this converted model leaves its last calls to the host, and a threshold ahead of those would give a wrong "
            "score. In Python, evaluate what bittrue.convert returns. Or convert the model without that last step."
        )
    if not model.input_types and scoring.threshold != 0:
        raise InputError(
            "this converted model comes without its decode, so its output is not in the float model's numbers. Pass "
            "--threshold 0 if class 1 starts at a logit of 0, which is a probability of 0.5. For another threshold, "
            "evaluate the model in the folder that bittrue convert wrote, or in Python what bittrue.convert returns."
        )


def _require_whole_decode(coding: Coding, scoring: Scoring, is_binary: bool) -> None:
    """A converted TFLite file stops ahead of the host's calls, which is harmless only if they keep the score."""
    calls_by_output = coding.left_out[:1] if scoring.is_built_in else coding.left_out
    omitted_calls = [call for calls in calls_by_output for call in calls]
    if not omitted_calls:
        return
    if is_binary or not scoring.is_of_classes or not KEEP_WINNER.issuperset(omitted_calls):
        raise InputError(
            f"the file leaves {listing(dict.fromkeys(omitted_calls))} to the host, and the score would be wrong "
            "without that. In Python, evaluate what bittrue.convert returns. Or convert the model without that last "
            "step, and give labels to suit."
        )


def _classes_ahead_of_decode(model: Model, coding: Coding) -> int | None:
    """The number of classes, if `decode` ends in an argmax. Nothing else makes it return integers."""
    decoded = coding.decoded(_constant_outputs(model, 1))[0]
    if decoded.dtype.kind != "i":
        return None
    return math.prod(model.output_shapes[0]) // decoded.size


def _tail_calls(model: Model) -> list[str]:
    """In torch's spelling, for the few that matter here. An ONNX file's tail often ends in a cast."""
    calls = model.tail.calls if model.tail else ()
    return [call.lower() for call in calls if call != "Cast"]


def _classes_ahead_of_tail(model: Model) -> int | None:
    """The number of classes, if the model's own code ends in an argmax or an argmin."""
    tail = model.tail
    if tail is None or len(model.output_shapes) > 1 or _tail_calls(model)[-1:] not in (["argmax"], ["argmin"]):
        return None
    score_count = sum(math.prod(model.layer_shapes[layer]) for layer in tail.reads)
    return score_count // math.prod(model.output_shapes[0])


def _dequantizer(model: Model) -> Callable[[Arrays], Arrays]:
    """Gives a standard int8 model's first output as real numbers."""
    output = model.graph.values[model.graph.outputs[0].tensor]
    scale = output.scale
    if scale is None or output.dtype == "float32" or model.hosted[0]:
        return list
    return lambda outputs: [(outputs[0].astype(np.float64) - output.zero_point) * scale]


def _operator(model: Model, node: Node) -> str:
    """The kind of the file's operator that the node is part of, in lower case. A chip layer or glue has none."""
    definition = model.graph.definitions.get(node.layer or "")
    return definition.kind.lower() if definition else ""


def _last_node(model: Model, skipped: set[str]) -> Node | None:
    """The node that computes the first output, leaving aside TFLite operators of the `skipped` kinds."""
    if not model.has_graph:
        return None
    graph = model.graph
    node = graph.by_name.get(graph.outputs[0].tensor)
    while node is not None and _operator(model, node) in skipped:
        node = graph.by_name.get(node.inputs[0])
    return node


def _gives_probability(model: Model, coding: Coding | None) -> bool:
    """Whether the first output comes from a sigmoid: in the graph, in `decode`, or in the host's tail."""
    node = _last_node(model, skipped=_KEEP_VALUES)
    if node is not None and _operator(model, node) in ("logistic", "sigmoid") and not model.hosted[0]:
        return True
    if coding is not None:
        return _decodes_to_probability(model, coding)
    if model.tail is None or not model.hosted[0] or sum(model.hosted) > 1:
        return False
    calls = [call for call in _tail_calls(model) if call not in _KEEP_VALUES]
    return calls[-1:] == ["sigmoid"]


def _decodes_to_probability(model: Model, coding: Coding) -> bool:
    """A sigmoid takes the lowest output to 0, zero to 0.5 and the highest to 1."""
    for output, probability in ((-_FAR_OUT, 0), (0, 0.5), (_FAR_OUT, 1)):
        decoded = coding.decoded(_constant_outputs(model, output))
        if (decoded[0] != probability).any():
            return False
    return True


def _decoded_channel_axis(model: Model, coding: Coding) -> int | None:
    """Where `decode` puts the last layer's channels: the float model may have them first or last."""
    node = _last_node(model, skipped=_CONVERT_VALUES)
    if node is None or node.layer is None or model.tail is not None:
        return None
    if _operator(model, node) in _KEEP_VALUES:
        return None  # the values were moved after the last layer
    outputs = _constant_outputs(model, 1)
    np.moveaxis(outputs[0], _channel_axis_of_batch(model) or 1, 0)[0] = 100  # marks the first channel
    marked = coding.decoded(outputs)[0]
    varying_axes = [axis for axis in range(1, marked.ndim) if (marked != marked.take([0], axis)).any()]
    if varying_axes == [1]:
        return 1
    if varying_axes == [marked.ndim - 1]:
        return -1
    return None
