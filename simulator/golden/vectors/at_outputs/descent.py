"""Move inputs along the gradient until they meet their aims.

Each step is as long as it takes to remove the errors if the network were linear (Polyak's step), so the steps shrink
by themselves as an input gets close. The effort is counted in steps, never in seconds, so the result never varies.
"""

import math
from collections.abc import Sequence

import numpy as np

from bittrue.files.values import HIGHEST, LOWEST, Array, Batch
from bittrue.graph import interpreter
from bittrue.graph.model import Model
from bittrue.simulator import probes
from bittrue.simulator.golden.vectors.at_outputs.aims import Aim
from bittrue.simulator.golden.vectors.at_outputs.gradients import Floats, input_gradients

_LONGEST_STEP = 32  # the root mean square of the change in an input's values
_VALUES_AT_ONCE = 2**21  # in all tensors of the rows that move together


def _sums_of_squares(arrays: Sequence[Array]) -> Floats:
    """For each row."""
    return np.sum([np.square(array).reshape(len(array), -1).sum(1) for array in arrays], axis=0)


def _as_bytes(positions: Sequence[Floats]) -> Batch:
    return tuple(np.round(position).astype(np.int8) for position in positions)


def _moved(positions: Sequence[Floats], gradients: Sequence[Floats], losses: Floats) -> list[Floats]:
    """A value that is at a limit cannot move past it, so it counts for nothing in the length of the step."""
    free = []
    for position, gradient in zip(positions, gradients):
        is_blocked = np.where(gradient > 0, position >= HIGHEST, position <= LOWEST)
        free.append(np.where(is_blocked, 0.0, gradient))
    squares = np.maximum(_sums_of_squares(free), 1e-30)
    value_count = sum(position[0].size for position in positions)
    rates = np.minimum(losses / squares, _LONGEST_STEP * np.sqrt(value_count / squares))
    return [
        np.clip(position + rates.reshape(-1, *[1] * (position.ndim - 1)) * gradient, LOWEST, HIGHEST)
        for position, gradient in zip(positions, free)
    ]


def _descend_together(model: Model, starts: Batch, aims: Sequence[Aim], steps: int) -> Batch:
    best = tuple(values.copy() for values in starts)
    best_losses = np.full(len(starts[0]), np.inf)
    rows = np.arange(len(starts[0]))  # those that have still to meet their aims
    positions = [values.astype(np.float64) for values in starts]
    for step in range(steps + 1):
        current = _as_bytes(positions)
        tensors = interpreter.run(model.graph, probes.as_model_inputs(model, current))
        errors: dict[str, Floats] = {}
        for aim in aims:
            errors[aim.tensor] = errors.get(aim.tensor, 0.0) + aim.errors(tensors)
        losses = _sums_of_squares(list(errors.values()))
        is_better = losses < best_losses[rows]
        best_losses[rows[is_better]] = losses[is_better]
        for kept, values in zip(best, current):
            kept[rows[is_better]] = values[is_better]
        is_open = losses > 0
        if step == steps or not is_open.any():
            break
        moved = _moved(positions, input_gradients(model.graph, tensors, errors), losses)
        positions = [position[is_open] for position in moved]
        rows = rows[is_open]
    return best


def descend(model: Model, starts: Batch, aims: Sequence[Aim], steps: int) -> Batch:
    """For each start, the input on its way that came nearest to all aims. Both are int8, whatever the model takes."""
    if not aims:
        return starts
    values_per_input = sum(math.prod(value.shape) for value in model.graph.values.values())
    rows = max(1, _VALUES_AT_ONCE // values_per_input)
    pieces = [tuple(values[first : first + rows] for values in starts) for first in range(0, len(starts[0]), rows)]
    return probes.join(*(_descend_together(model, piece, aims, steps) for piece in pieces))
