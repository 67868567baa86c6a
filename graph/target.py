"""What a model is computed on."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Target:
    """One row of data. A family of targets in `targets/` adds fields: its limits, or how each operator rounds.

    Importers read the row, and put all that affects the arithmetic into the graph's operations. The graph has no
    target, so back ends cannot ask for one.
    """

    name: str
    # With simulate mode, a model has the interface of the ai8x layers: it takes bytes in any type, and returns floats
    # with their final scale. Those layers are then the reference of every comparison. Without it, inputs and outputs
    # keep their own types, and the interpreter is the reference.
    has_simulate_mode: bool
    # Where its tensors have their channels or classes, not counting the batch axis: 0 or -1. None if each file decides.
    channel_axis: int | None
    quantizes_ties_to_even: bool = False  # how it quantizes a real input. Otherwise ties go away from zero
    has_ports_of_float_model: bool = False  # whether its files keep the float model's inputs and outputs, in layout too
