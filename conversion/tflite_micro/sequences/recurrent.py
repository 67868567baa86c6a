"""LSTM, GRU and plain recurrent layers, and their cells. They are unrolled, and all steps share their weights.

UNIDIRECTIONAL_SEQUENCE_LSTM is not used: it would start each inference from the state that the last one has left.

What a layer makes of its input is computed for all steps at once, by ordinary linear layers: one for the *gates*, which
go through a sigmoid, and one for the *candidate*. The call `recurrence` does the rest.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple, NoReturn, get_args

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import wrap_torch_function

from bittrue.conversion.float_graph.graph import FloatGraph
from bittrue.conversion.float_graph.nodes import Glue, Node, glue_op
from bittrue.conversion.from_torch.common_rules import constant_operand
from bittrue.conversion.from_torch.decomposing import Decomposition
from bittrue.conversion.from_torch.node_builder import NodeBuilder, Refusal
from bittrue.conversion.tflite_micro.sequences.formulas import Arithmetic, Composite, Recipe, Value
from bittrue.graph import ops
from bittrue.layers.capture.tracing import Ref, tensors_in

Kind = Literal["LSTM", "GRU", "RNN_TANH", "RNN_RELU"]

# Past these, a sigmoid and a tanh are within half a step of their bounds.
_SIGMOID_LIMITS = {"int8": 6.3, "int16": 11.1}
_TANH_LIMITS = {"int8": 3.2, "int16": 5.9}
_CELL_STATE_LIMITS = (math.inf, 8.0, 4.0)  # those that are tried in int8. A tanh hides most of what saturates


class Parameters(NamedTuple):
    """Of a linear layer."""

    weight: Tensor
    bias: Tensor


@dataclass(frozen=True, eq=False)
class Cell:
    """What one step makes of the hidden state. The gates are input, forget and output, or reset and update."""

    kind: Kind
    gates: Parameters | None
    candidate: Parameters
    projection: Parameters | None = None  # of an LSTM's result, with proj_size
    is_reversed: bool = False


# The formulas. A state is a tuple: the hidden state, and after it an LSTM's cell state.


def _gates(arithmetic: Arithmetic, cell: Cell, from_input: Value, hidden: Value) -> list[Value]:
    assert cell.gates is not None
    from_hidden = arithmetic.linear("gates from hidden", hidden, *cell.gates)
    total = arithmetic.add("gate sums", from_input, from_hidden, _SIGMOID_LIMITS[arithmetic.dtype])
    gates = arithmetic.function("LOGISTIC", "gates", total)
    size = len(cell.candidate.weight)
    return [arithmetic.part(gates, -1, range(start, start + size)) for start in range(0, len(cell.gates.weight), size)]


def _candidate(arithmetic: Arithmetic, from_input: Value, from_hidden: Value) -> Value:
    total = arithmetic.add("candidate sum", from_input, from_hidden, _TANH_LIMITS[arithmetic.dtype])
    return arithmetic.function("TANH", "candidate", total)


def _lstm_step(
    arithmetic: Arithmetic, cell: Cell, inputs: Sequence[Value], state: Sequence[Value], limit: float
) -> Any:
    hidden, cell_state = state
    input_gate, forget_gate, output_gate = _gates(arithmetic, cell, inputs[0], hidden)
    candidate = _candidate(arithmetic, inputs[1], arithmetic.linear("candidate from hidden", hidden, *cell.candidate))
    kept = arithmetic.binary("MUL", "cell state", forget_gate, cell_state, limit)
    cell_state = arithmetic.add("cell state", kept, arithmetic.mul("added", input_gate, candidate), limit)
    squashed = arithmetic.function("TANH", "squashed", cell_state)
    if cell.projection is None:
        return arithmetic.mul("hidden", output_gate, squashed), cell_state
    return arithmetic.linear(
        "hidden", arithmetic.mul("unprojected", output_gate, squashed), *cell.projection
    ), cell_state


def _gru_step(arithmetic: Arithmetic, cell: Cell, inputs: Sequence[Value], state: Sequence[Value], limit: float) -> Any:
    """The update gate is one less torch's. Where it is shut, the state is then kept without any rounding."""
    (hidden,) = state
    reset_gate, update_gate = _gates(arithmetic, cell, inputs[0], hidden)
    from_hidden = arithmetic.mul(
        "reset", reset_gate, arithmetic.linear("candidate from hidden", hidden, *cell.candidate)
    )
    difference = arithmetic.binary("SUB", "difference", _candidate(arithmetic, inputs[1], from_hidden), hidden)
    return (arithmetic.add("hidden", arithmetic.mul("change", update_gate, difference), hidden),)


def _plain_step(
    arithmetic: Arithmetic, cell: Cell, inputs: Sequence[Value], state: Sequence[Value], limit: float
) -> Any:
    from_hidden = arithmetic.linear("candidate from hidden", state[0], *cell.candidate)
    if cell.kind == "RNN_TANH":
        return (_candidate(arithmetic, inputs[0], from_hidden),)
    return (arithmetic.function("RELU", "hidden", arithmetic.add("candidate sum", inputs[0], from_hidden)),)


_STEPS = {"LSTM": _lstm_step, "GRU": _gru_step, "RNN_TANH": _plain_step, "RNN_RELU": _plain_step}


@dataclass(frozen=True)
class _Unrolled:
    """The formula of a layer. Its operands are what the layer makes of its input, and then any computed first state.

    Its results are the hidden states at `times`, one in each row, and then the last cell state if that is needed.
    """

    cell: Cell
    length: int
    constant_state: tuple[Tensor | None, ...]  # None for a part that is an operand
    times: tuple[int, ...]
    gives_cell_state: bool
    cell_state_limit: float = math.inf

    def __call__(self, arithmetic: Arithmetic, *operands: Value) -> list[Value]:
        count = 1 if self.cell.gates is None else 2
        computed_state = iter(operands[count:])
        state = [next(computed_state) if part is None else part for part in self.constant_state]
        every_time = range(self.length)[:: -1 if self.cell.is_reversed else 1]
        hidden_states = {}
        wanted = set(self.times)
        for time in every_time:
            inputs = [arithmetic.part(operand, -2, range(time, time + 1)) for operand in operands[:count]]
            state = _STEPS[self.cell.kind](arithmetic, self.cell, inputs, state, self.cell_state_limit)
            if time in wanted:
                hidden_states[time] = state[0]
            if len(hidden_states) == len(wanted) and not self.gives_cell_state:
                break
        outputs = arithmetic.join([hidden_states[time] for time in self.times])
        return [outputs, state[1]] if self.gives_cell_state else [outputs]

    def recipe(self) -> Recipe:
        limits = _CELL_STATE_LIMITS if self.cell.kind == "LSTM" and self.length > 1 else (math.inf,)
        return Recipe(self.cell.kind, [replace(self, cell_state_limit=limit) for limit in limits], self)


# Reading


@wrap_torch_function(lambda cell, inputs, state: inputs)
def recurrence(cell: Cell, inputs: Sequence[Tensor], state: Sequence[Tensor]) -> list[Tensor]:
    """A call that a trace shows as one step, in which only shapes matter. All tensors are (batch, time, features).

    It gives the hidden state at each time, and an LSTM's last cell state.
    """
    batch, length, _ = inputs[0].shape
    outputs = inputs[0].new_zeros(batch, length, state[0].shape[-1])
    return [outputs, *(inputs[0].new_zeros(part.shape) for part in state[1:])]


def read_recurrence(builder: NodeBuilder) -> list[Node]:
    cell, _, state = builder.step.args
    operands = [builder.nodes[tensor] for tensor in builder.step.inputs]
    length = operands[0].shape[0]
    if not all(torch.isfinite(tensor).all() for tensor in tensors_in([cell.gates, cell.candidate, cell.projection])):
        raise Refusal("its weights hold NaN or infinity. Training diverged: go back to an earlier checkpoint.")
    constant_state = tuple(None if isinstance(part, Ref) else constant_operand(builder, part) for part in state)
    recipe = _Unrolled(cell, length, constant_state, tuple(range(length)), gives_cell_state=len(state) > 1).recipe()
    return [
        builder.add(Composite, operands, result.shape[1:], suffix, recipe=recipe, result_index=index)
        for index, (result, suffix) in enumerate(zip(builder.step.outputs, ("", ".cell_state")))
    ]


def _split_gates(kind: Kind, weight: Tensor, bias: Tensor | None) -> tuple[Parameters | None, Parameters]:
    """torch's parameters, as those of the gates and of the candidate."""
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    both = torch.cat([weight, bias[:, None]], 1).detach().float()
    if kind == "LSTM":
        input_gate, forget_gate, candidate, output_gate = both.chunk(4)
        gates = torch.cat([input_gate, forget_gate, output_gate])
    elif kind == "GRU":
        reset_gate, update_gate, candidate = both.chunk(3)
        gates = torch.cat([reset_gate, -update_gate])
    else:
        return None, Parameters(both[:, :-1], both[:, -1])
    return Parameters(gates[:, :-1], gates[:, -1]), Parameters(candidate[:, :-1], candidate[:, -1])


def _one_direction(
    kind: Kind, x: Tensor, state: Sequence[Tensor], weights: Sequence[Any], is_reversed: bool = False
) -> tuple[Tensor, list[Tensor]]:
    """The outputs and the last state. `weights` are W_ih, W_hh, b_ih, b_hh and W_hr, or None for those it lacks."""
    input_weight, hidden_weight, input_bias, hidden_bias, projection_weight = weights
    projection = None
    if projection_weight is not None:
        projection = Parameters(projection_weight.detach().float(), torch.zeros(len(projection_weight)))
    cell = Cell(kind, *_split_gates(kind, hidden_weight, hidden_bias), projection, is_reversed)
    inputs = [functional.linear(x, *part) for part in _split_gates(kind, input_weight, input_bias) if part is not None]
    outputs, *cell_state = recurrence(cell, inputs, [part[:, None] for part in state])
    return outputs, [outputs[:, 0 if is_reversed else -1], *(part[:, 0] for part in cell_state)]


def _refuse_packing(*_: Any) -> NoReturn:
    raise Refusal(
        "works on sequences of several lengths, and a converted model has one. Use the padded batch as it is."
    )


def _layers(kind: Kind, x: Tensor, first_state: Any, parameters: Any, has_biases: Any, *options: Any) -> Any:
    """`torch.lstm` and its kin."""
    if not isinstance(has_biases, bool):
        _refuse_packing()
    layer_count, dropout, is_training, is_bidirectional, is_batch_first = options
    if dropout and is_training and layer_count > 1:
        raise Refusal("drops values in evaluation mode too. Pass train=False.")
    directions = 2 if is_bidirectional else 1
    per_direction = len(parameters) // (layer_count * directions)
    x = x if is_batch_first else x.transpose(0, 1)
    last_states = []
    for layer in range(layer_count):
        outputs = []
        for direction in range(directions):
            index = layer * directions + direction
            weights: list[Any] = list(parameters[index * per_direction : (index + 1) * per_direction])
            if not has_biases:
                weights[2:2] = [None, None]
            state = [part[index] for part in tensors_in(first_state)]
            output, last_state = _one_direction(kind, x, state, [*weights, None][:5], is_reversed=direction == 1)
            outputs.append(output)
            last_states.append(last_state)
        x = torch.cat(outputs, 2) if is_bidirectional else outputs[0]
    stacked = [torch.stack(parts) for parts in zip(*last_states)]
    return x if is_batch_first else x.transpose(0, 1), *stacked


def _one_step(kind: Kind, x: Tensor, state: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None) -> Any:
    """`torch.lstm_cell` and its kin."""
    _, last_state = _one_direction(kind, x[:, None], tensors_in(state), [w_ih, w_hh, b_ih, b_hh, None])
    return tuple(last_state) if kind == "LSTM" else last_state[0]


DECOMPOSITIONS: dict[str, Decomposition] = {
    **{kind.lower(): partial(_layers, kind) for kind in get_args(Kind)},
    **{f"{kind.lower()}_cell": partial(_one_step, kind) for kind in get_args(Kind)},
    "_pack_padded_sequence": _refuse_packing,
}


# Rewriting


def _unrolled(node: object) -> _Unrolled | None:
    """The formula of a node that has a recurrent layer's hidden states."""
    formula = node.recipe.int16_formula if isinstance(node, Composite) and not node.result_index else None
    return formula if isinstance(formula, _Unrolled) else None


def keep_only_used_states(graph: FloatGraph) -> None:
    """A layer of which only some hidden states are picked, such as the last, does not join the others."""
    for node in [node for node in graph.nodes if _unrolled(node)]:
        assert isinstance(node, Composite)
        formula = _unrolled(node)
        assert formula is not None
        siblings = [other for other in graph.nodes if isinstance(other, Composite) and other.recipe is node.recipe]
        formula = replace(formula, gives_cell_state=len(siblings) > 1)
        readers = graph.readers(node)
        picks = [(reader, op) for reader in readers if isinstance(op := glue_op(reader), ops.Take) and op.axis == 0]
        if len(picks) == len(readers):
            times = tuple(sorted({time for _, op in picks for time in op.indices}))
            formula = replace(formula, times=times)
            node.shape = (len(times), node.shape[1])
            for reader, op in picks:
                assert isinstance(reader, Glue)
                reader.op = ops.Take(0, tuple(map(times.index, op.indices)))
        recipe = formula.recipe()
        for sibling in siblings:
            sibling.recipe = recipe
