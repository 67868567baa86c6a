"""Running a model with state over a sequence of inputs, each of which finds the state that the one before it left."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace

from bittrue.files import InputError, values
from bittrue.files.values import Array, Arrays
from bittrue.graph.model import Model, Run, Runner, join
from bittrue.graph.passes import states


def single_step(model: Model) -> Model:
    """The model without state or tail that takes the states after its inputs, and returns them after its outputs."""
    return Model.of(states.with_states_as_ports(model.graph), model.target, round_avg=model.round_avg)


def require_one_input(model: Model, count: int) -> None:
    """Refuse several inputs, unless the user has said whether they are a sequence."""
    if model.sequence is None and count > 1:
        raise InputError(
            "the model keeps state from one input to the next, so several inputs can be read in two ways. "
            "Add --sequence (sequence=True in bittrue.load) if they are one stream, in which the state is carried "
            "along, or --reset (sequence=False) if each starts afresh."
        )


def run_step_by_step(
    step: Callable[[Sequence[Array], bool], Run], inputs: Sequence[Array], state: Arrays, layers: bool
) -> tuple[Run, Arrays]:
    """The run of these inputs in order, and the state that they leave. `step` has the states as its last ports."""
    runs = []
    for one_input in values.split(tuple(inputs), 1):
        run = step([*one_input, *state], layers)
        next_state = run.outputs[-len(state) :]
        runs.append(Run(run.outputs[: -len(state)], run.layers))
        state = [new.astype(old.dtype, copy=False).reshape(old.shape) for old, new in zip(state, next_state)]
    return join(runs), state


class Stream(Runner):
    """Takes its inputs as one sequence, over all calls. `step` runs the model's `single_step`."""

    def __init__(self, model: Model, step: Runner) -> None:
        self.name = step.name
        self._model = model
        self._step = step
        self._initial_state = states.initial_values(model.graph)
        self.state = self._initial_state  # it is replaced and never written to, so a copy of the stream is independent

    def restarted(self, sequence: bool) -> Runner:
        fresh = copy.copy(self)
        fresh.state = self._initial_state
        return fresh

    def run(self, inputs: Sequence[Array], layers: bool = False) -> Run:
        batch = values.typed(inputs, self._model.input_types)
        tail = self._model.tail
        needs_layers = layers or tail is not None
        at_once = self._step.run_in_order(batch, self.state, needs_layers)
        run, self.state = at_once or run_step_by_step(self._step.run, batch, self.state, needs_layers)
        if tail is None:
            return run
        outputs = tail.finish(batch, {name: run.layers[name] for name in tail.reads})
        return replace(run, outputs=outputs, layers=run.layers if layers else {})
