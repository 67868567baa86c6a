"""Gradient search for inputs that reach the goals which no other input has.

The search runs in rounds. In each, a small batch of inputs climbs the objectives of its goals, by signed gradient steps
with momentum, and any input that reaches a goal on the way is kept. The effort is counted in steps, never in seconds,
and the search runs on one thread, so that it always finds the same inputs.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bittrue.files.values import HIGHEST, LOWEST, Batch
from bittrue.graph.graph import Graph
from bittrue.layers.capture.running import torch_threads
from bittrue.simulator.golden.vectors.faults import LOWER, TIE, UPPER
from bittrue.simulator.golden.vectors.findings import Findings
from bittrue.simulator.golden.vectors.goals import CHANNELS, Goal, extremes, levels_for, open_goals

_ROWS = 8  # of the batch that climbs
_STEPS = 40  # in a round
_FEWEST_ROUNDS = 2
_MOST_ROUNDS = 12
_BUDGET = 1.2e11  # in multiply-accumulates of the forward passes
_VALUE_COST = 100  # of handling one activation, in the same unit
_LEAKS = (0.1, 0.02, 0.3)  # the rounds take turns with these
_MOMENTUM = 0.7
_FIRST_STRIDE = 48  # by how much each value moves in a step. It falls over the round
_LAST_STRIDE = 4
# Silent channels matter less than a limit does, and a tie is met by chance on the way, so they get fewer attempts.
_ATTEMPT_COST = {CHANNELS: 4, TIE: 2}


@dataclass
class _Pursuit:
    """A row of the batch, and a goal whose objective it climbs."""

    row: int
    goal: Goal
    channel: int | None = None  # the one to push, or None for whichever is nearest


def _copy_of_row(inputs: list[Tensor], row: int) -> list[Tensor]:
    return [batch[row].detach().clone() for batch in inputs]


def _gradients(pursuits: list[_Pursuit], levels: dict[str, Tensor], inputs: list[Tensor]) -> tuple[Tensor, ...]:
    """Of the sum of all objectives, for each of the model's inputs."""
    if not pursuits:
        return tuple(map(torch.zeros_like, inputs))
    rows = {name: levels[name].unbind() for name in dict.fromkeys(pursuit.goal.node.name for pursuit in pursuits)}
    objectives = [
        pursuit.goal.objective(rows[pursuit.goal.node.name][pursuit.row], pursuit.channel) for pursuit in pursuits
    ]
    return torch.autograd.grad(torch.stack(objectives).sum(), inputs, allow_unused=True, materialize_grads=True)


class _Search:
    def __init__(self, graph: Graph, seeds: Batch, known: Findings) -> None:
        self.goals = open_goals(graph, known)
        self.found: list[list[Tensor]] = []  # for each vector, a tensor for each of the model's inputs
        self._graph = graph
        self._seeds = [torch.from_numpy(batch.astype(np.float32)) for batch in seeds]
        self._random = np.random.default_rng(0)

    def _begin_attempt(self, row: int) -> tuple[_Pursuit, list[Tensor]]:
        """Give the row the goal that has had the least effort, and an input to start from.

        A goal's attempts take turns: from the nearest input so far, from a seed, and from a seed in a random channel.
        """
        goal = min(self.goals, key=lambda goal: (goal.attempts + 0.5) * _ATTEMPT_COST.get(goal.kind, 1))
        turn = goal.attempts % 3
        goal.attempts += 1
        seed = int(self._random.integers(len(self._seeds[0])))
        start = [batch[seed] for batch in self._seeds]
        if turn == 0 and goal.nearest_input:
            start = goal.nearest_input
        channel = int(self._random.integers(2**16)) if turn == 2 else None
        return _Pursuit(row, goal, channel), start

    def _keep_reached(self, inputs: list[Tensor], levels: dict[str, Tensor]) -> list[_Pursuit]:
        """Keep the rows that reach a goal, and close those goals. Returns each goal with the first row to reach it."""
        reached = []
        ends = {name: extremes(levels[name].detach()) for name in {goal.node.name for goal in self.goals}}
        for goal in list(self.goals):
            level = levels[goal.node.name].detach() if goal.kind == TIE else ends[goal.node.name]
            rows = goal.is_reached(level).nonzero().flatten().tolist()
            if rows:
                reached.append(_Pursuit(rows[0], goal))
                if goal.silent is not None:
                    goal.silent = goal.silent & (goal.channel_margins(level)[rows[0]] < 0)
                if goal.silent is None or not goal.silent.any():
                    self.goals.remove(goal)
            elif goal.kind not in (TIE, CHANNELS):
                margin, row = goal.margins(level).flatten(1).amax(1).max(0)
                if margin > goal.best_margin:
                    goal.best_margin = float(margin)
                    goal.nearest_input = _copy_of_row(inputs, int(row))
        for kept_row in sorted({pursuit.row for pursuit in reached}):
            self.found.append(_copy_of_row(inputs, kept_row))
        return reached

    def _replace_closed_goals(self, pursuits: list[_Pursuit]) -> None:
        for pursuit in pursuits:
            if pursuit.goal not in self.goals:
                pursuit.goal = self.goals[int(self._random.integers(len(self.goals)))]
                pursuit.channel = None

    def _move(self, position: Tensor, velocity: Tensor, gradient: Tensor, stride: float, tie_rows: list[int]) -> None:
        """One step for one of the model's inputs, in place. No gradient leads to a tie, so its rows walk at random."""
        norms = gradient.abs().flatten(1).sum(1).clamp(min=1e-20)
        velocity.mul_(_MOMENTUM).add_(gradient / norms.reshape(-1, *[1] * (position.ndim - 1)))
        velocity[tie_rows] = torch.from_numpy(self._random.standard_normal(position[tie_rows].shape, np.float32))
        position.add_(stride * velocity.sign()).clamp_(LOWEST, HIGHEST)

    def run_round(self, leak: float) -> None:
        attempts = [self._begin_attempt(row) for row in range(_ROWS)]
        pursuits = [pursuit for pursuit, _ in attempts]
        positions = [torch.stack(rows) for rows in zip(*(start for _, start in attempts))]
        velocities = [torch.zeros_like(position) for position in positions]
        held: list[_Pursuit] = []  # a row holds on to the limits that it has reached, so that few vectors cover much
        for step in range(_STEPS):
            inputs = [position.round().requires_grad_() for position in positions]
            watched = [*self.goals, *(pursuit.goal for pursuit in held)]
            levels = levels_for(watched, self._graph, inputs, leak)
            held += [reached for reached in self._keep_reached(inputs, levels) if reached.goal.kind in (UPPER, LOWER)]
            if not self.goals:
                return
            self._replace_closed_goals(pursuits)
            stride = _LAST_STRIDE + (_FIRST_STRIDE - _LAST_STRIDE) * (1 - step / _STEPS) ** 2
            tie_rows = [pursuit.row for pursuit in pursuits if pursuit.goal.kind == TIE]
            climbing = [pursuit for pursuit in (*pursuits, *held) if pursuit.row not in tie_rows]
            gradients = _gradients(climbing, levels, inputs)
            for position, velocity, gradient in zip(positions, velocities, gradients):
                self._move(position, velocity, gradient, stride, tie_rows)


def _round_count(graph: Graph) -> int:
    values = sum(math.prod(value.shape) for value in graph.values.values())
    cost_of_round = (graph.multiplications + _VALUE_COST * values) * _ROWS * _STEPS
    return int(np.clip(_BUDGET / cost_of_round, _FEWEST_ROUNDS, _MOST_ROUNDS))


def search(graph: Graph, seeds: Batch, known: Findings) -> Batch:
    """Inputs that reach corners which the seeds, whose findings are `known`, do not."""
    with torch_threads(1), torch.inference_mode(False), torch.enable_grad():
        state = _Search(graph, seeds, known)
        for index in range(_round_count(graph)):
            if not state.goals:
                break
            state.run_round(leak=_LEAKS[index % len(_LEAKS)])
    batches = []
    for index, seed_batch in enumerate(seeds):
        rows = [vector[index].numpy() for vector in state.found]
        batches.append(np.array(rows, np.int8).reshape(-1, *seed_batch.shape[1:]))
    return tuple(batches)
