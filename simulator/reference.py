"""What a model is compared with."""

from collections.abc import Sequence

from bittrue.files import UnsupportedError
from bittrue.files.values import Array
from bittrue.graph import stream
from bittrue.graph.model import Model, Run, Runner
from bittrue.graph.passes.states import steps_to_fill


def with_reference(model: Model) -> Model:
    """The model, ready for `simulate`: with torch layers if it has simulate mode, and otherwise for the interpreter.

    A check carries a state along, unless the user has said otherwise.
    """
    model = model.with_sequence(model.is_sequence)
    if model.target.has_simulate_mode:
        from bittrue.layers.capture.captured import with_module  # this needs torch

        return with_module(model)
    if not model.has_graph:
        raise UnsupportedError(model.refusal)
    return model


class _Simulation(Runner):
    def __init__(self, model: Model) -> None:
        self.name = model.reference_name
        self._model = model

    def run(self, inputs: Sequence[Array], layers: bool = False) -> Run:
        return self._model.simulate(tuple(inputs), layers)


def open_reference(model: Model) -> Runner:
    """It carries the state of a sequence along. `model` has been through `with_reference`."""
    if not model.is_sequence:
        return _Simulation(model)
    return stream.Stream(model, _Simulation(with_reference(stream.single_step(model))))


def notes_on_state(model: Model, count: int) -> list[str]:
    """What a check on so many inputs leaves untested of the model's state."""
    if not (model.has_graph and (model.has_state or model.omits_state)):
        return []
    if not model.is_sequence:
        return [
            "Only the initial state is checked, as each input starts afresh. With --sequence (sequence=True), the "
            "state is carried along."
        ]
    steps = steps_to_fill(model.graph)
    if count > steps:
        return []
    checked = "Only the initial state is checked" if count == 1 else "The state may not have filled"
    return [f"{checked}: the sequence has {count:,} input(s), and filling the state takes up to {steps:,}."]
