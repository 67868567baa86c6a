"""The ONNX nodes for a float UNIDIRECTIONAL_SEQUENCE_LSTM.

TensorFlow's converter makes a Keras LSTM clip its cell state, which ONNX's LSTM cannot do. Such a layer is therefore
written out step by step.
"""

from typing import NamedTuple

import numpy as np

from bittrue.files import UnsupportedError
from bittrue.files.tflite.model import Operator
from bittrue.files.values import Array
from bittrue.importer.tflite.float_forms import OnnxWriter

KIND = "UNIDIRECTIONAL_SEQUENCE_LSTM"
_TANH = 4  # the number of that fused activation
# The places of the first gate's parameters among the operands. Those of the other three gates follow.
_INPUT_WEIGHTS, _HIDDEN_WEIGHTS, _BIASES = 1, 5, 12
_PLAIN_OPERANDS = {*range(9), *range(12, 16), 18, 19}


class _Parameters(NamedTuple):
    """Each has the gates in ONNX's order: input, output, forget and cell. TFLite's is input, forget, cell, output."""

    input_weights: Array
    hidden_weights: Array
    biases: Array


def _step_count(operator: Operator) -> int:
    return operator.outputs[0].shape[0 if operator.options.get("timeMajor") else 1]


def may_clip_cell_state(operator: Operator) -> bool:
    """The state grows by less than 1 in each step."""
    return operator.kind == KIND and 0 < operator.options.get("cellClip", 0) < _step_count(operator)


def form(writer: OnnxWriter, operator: Operator) -> str:
    present = {index for index, tensor in enumerate(operator.inputs) if tensor is not None}
    if present != _PLAIN_OPERANDS or operator.options["fusedActivationFunction"] != _TANH:
        raise UnsupportedError(
            "it is no plain LSTM with tanh. Train one without peepholes, projection or normalization."
        )

    def stacked(first: int) -> Array:
        return np.concatenate([operator.operand(first + gate).values for gate in (0, 3, 1, 2)])

    parameters = _Parameters(stacked(_INPUT_WEIGHTS), stacked(_HIDDEN_WEIGHTS), stacked(_BIASES))
    x = writer.name_of(operator.operand(0))
    if may_clip_cell_state(operator):
        return _step_by_step(writer, operator, x, parameters)
    return _as_one_node(writer, operator, x, parameters)


def _as_one_node(writer: OnnxWriter, operator: Operator, x: str, parameters: _Parameters) -> str:
    both_biases = np.concatenate([parameters.biases, np.zeros_like(parameters.biases)])
    constants = [writer.constant(part[None]) for part in (*parameters[:2], both_biases)]
    swaps_axes = not operator.options.get("timeMajor")
    x = writer.node("Transpose", x, perm=[1, 0, 2]) if swaps_axes else x
    by_direction = writer.node("LSTM", x, *constants, hidden_size=operator.outputs[0].shape[-1])
    steps = writer.node("Squeeze", by_direction, writer.constant([1], np.int64))
    return writer.node("Transpose", steps, perm=[1, 0, 2]) if swaps_axes else steps


def _step_by_step(writer: OnnxWriter, operator: Operator, x: str, parameters: _Parameters) -> str:
    time_axis = 0 if operator.options.get("timeMajor") else 1
    limit = operator.options["cellClip"]
    size = operator.outputs[0].shape[-1]
    input_weights = writer.constant(parameters.input_weights.T)
    hidden_weights = writer.constant(parameters.hidden_weights.T)
    from_input = writer.node("Add", writer.node("MatMul", x, input_weights), writer.constant(parameters.biases))

    def gate(function: str, sums: str, place: int) -> str:
        columns = writer.constant(np.arange(place * size, (place + 1) * size), np.int64)
        return writer.node(function, writer.node("Gather", sums, columns, axis=1))

    hidden = cell_state = None  # both start from zeros
    steps = []
    for time in range(_step_count(operator)):
        sums = writer.node("Gather", from_input, writer.constant(time, np.int64), axis=time_axis)
        if hidden is not None:
            sums = writer.node("Add", sums, writer.node("MatMul", hidden, hidden_weights))
        unclipped = writer.node("Mul", gate("Sigmoid", sums, 0), gate("Tanh", sums, 3))
        if cell_state is not None:
            unclipped = writer.node("Add", unclipped, writer.node("Mul", gate("Sigmoid", sums, 2), cell_state))
        cell_state = writer.clip(unclipped, -limit, limit)
        hidden = writer.node("Mul", gate("Sigmoid", sums, 1), writer.node("Tanh", cell_state))
        steps.append(writer.node("Unsqueeze", hidden, writer.constant([time_axis], np.int64)))
    return writer.node("Concat", *steps, axis=time_axis)
