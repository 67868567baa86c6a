"""Gradient search for inputs that reach what no other has.

Its effort is counted in steps, never in seconds, and it runs on one thread, so that it always finds the same inputs.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bittrue.files.values import HIGHEST, LOWEST, Batch
from bittrue.graph import ops
from bittrue.graph.graph import Graph, Node
from bittrue.layers.capture.running import torch_threads
from bittrue.simulator.golden.vectors import faults
from bittrue.simulator.golden.vectors.faults import LOWER, NEGATIVE, TIE, UPPER
from bittrue.simulator.golden.vectors.findings import Findings
from bittrue.simulator.golden.vectors.surrogate import Surrogate

CHANNELS = "channels"
_ROWS, _STEPS, _MOST_ROUNDS = 8, 40, 12
_BUDGET = 1.2e11  # in multiply-accumulates of the forward passes
_VALUE_COST = 100  # of handling one activation, in the same unit


@dataclass(eq=False)
class _Goal:
    node: Node
    kind: str
    silent: Tensor | None = None  # the channels that are still to be woken
    attempts: int = 0
    best: float = -math.inf
    start: list[Tensor] | None = None  # the input that came nearest

    @property
    def step(self) -> ops.Rescale:
        return faults.rescale_of(self.node.op) or ops.Rescale.from_shift(7)

    def margins(self, level: Tensor) -> Tensor:
        """For each value, by how many steps it is past the corner; negative while it falls short."""
        bottom, top = self.step.limits
        if self.kind in (LOWER, NEGATIVE):
            return (bottom if self.kind == LOWER else 0) - level - 1e-3
        is_signed = self.step.activation == "relu" or (self.kind == UPPER and not self.step.activation)
        height = level if is_signed else level.abs()
        return height - (top + 1 if self.kind == UPPER else 1)

    def reached(self, level: Tensor) -> Tensor:
        """For each row. A tie counts if the two ways to round it give different results."""
        if self.kind == TIE:
            bottom, top = self.step.limits
            return ((level % 2 == 1) & (level > bottom) & (level <= top)).flatten(1).any(1)
        peaks = _channel_peaks(self.margins(level)) >= 0
        return (peaks if self.silent is None else peaks & self.silent).any(1)

    def objective(self, level: Tensor, channel: int | None) -> Tensor:
        """Of one row. It stops rising a little past the corner, so that other goals get their turn."""
        peaks = _channel_peaks(self.margins(level[None]))[0]
        if self.silent is not None:
            return peaks[self.silent].clamp(max=2).sum()
        return (peaks.max() if channel is None else peaks[channel % len(peaks)]).clamp(max=8)


def _channel_peaks(values: Tensor) -> Tensor:
    return values.reshape(*values.shape[:2], -1).max(2).values


def _open_goals(graph: Graph, known: Findings) -> list[_Goal]:
    goals = []
    for node in graph.nodes:
        if node.layer is None:
            continue
        goals += [
            _Goal(node, x) for x in faults.possible_corners(graph, node) if not known.corners[node.layer, x].any()
        ]
        if isinstance(node.op, ops.Weighted) and not (awake := known.channels[node.name].any(0)).all():
            has_weights = node.op.weight.reshape(len(node.op.weight), -1).any(1)
            if has_weights.shape == awake.shape and (has_weights & ~awake).any():
                goals.append(_Goal(node, CHANNELS, torch.from_numpy(has_weights & ~awake)))
    return goals


class _Search:
    def __init__(self, graph: Graph, seeds: Batch, known: Findings) -> None:
        self.goals, self.surrogate = _open_goals(graph, known), Surrogate(graph)
        self.seeds = [torch.from_numpy(x.astype(np.float32)) for x in seeds]
        self.random = np.random.default_rng(0)
        self.found: list[list[Tensor]] = []

    def _assignments(self) -> Iterator[tuple[_Goal, list[Tensor], int | None]]:
        """For each row: a goal, where to start, and any one channel to press on. Attempts take turns at each way."""
        for _ in range(_ROWS):
            # Waking channels matters less than a limit does, and a tie is met by chance on the way.
            goal = min(self.goals, key=lambda x: (x.attempts + 0.5) * {CHANNELS: 4, TIE: 2}.get(x.kind, 1))
            seed = int(self.random.integers(len(self.seeds[0])))
            resume = goal.start is not None and goal.attempts % 3 == 0
            start = goal.start if goal.start and resume else [x[seed] for x in self.seeds]
            yield goal, start, int(self.random.integers(2**16)) if goal.attempts % 3 == 2 else None
            goal.attempts += 1

    def _collect(self, inputs: list[Tensor], levels: dict[str, Tensor]) -> list[tuple[_Goal, int]]:
        """Keep the rows that reach a goal, and close it."""
        met = []
        for goal in list(self.goals):
            level = levels[goal.node.name].detach()
            if rows := goal.reached(level).nonzero().flatten().tolist():
                met.append((goal, rows[0]))
                if goal.silent is not None:
                    goal.silent = goal.silent & (_channel_peaks(goal.margins(level))[rows[0]] < 0)
                if goal.silent is None or not goal.silent.any():
                    self.goals.remove(goal)
            elif goal.kind != TIE and goal.silent is None:
                nearest, row = goal.margins(level).flatten(1).amax(1).max(0)
                if nearest > goal.best:
                    goal.best, goal.start = float(nearest), [x[row].detach().clone() for x in inputs]
        self.found += [[x[row].detach().clone() for x in inputs] for row in sorted({row for _, row in met})]
        return met

    def round(self, leak: float) -> None:
        aims, starts, channels = map(list, zip(*self._assignments()))
        positions = [torch.stack(parts) for parts in zip(*starts)]
        velocities = [torch.zeros_like(x) for x in positions]
        held: list[tuple[_Goal, int]] = []  # a row keeps what it has reached, so that few vectors cover much
        for step in range(_STEPS):
            inputs = [x.round().requires_grad_() for x in positions]
            levels = self.surrogate.levels(inputs, [x.node.name for x in (*self.goals, *(x for x, _ in held))], leak)
            held += [(goal, row) for goal, row in self._collect(inputs, levels) if goal.kind in (UPPER, LOWER)]
            if not self.goals:
                return
            for row, aim in enumerate(aims):
                if aim not in self.goals:
                    aims[row], channels[row] = self.goals[int(self.random.integers(len(self.goals)))], None
            rows = {name: level.unbind() for name, level in levels.items()}
            pursued = [*((x, row, channels[row]) for row, x in enumerate(aims)), *((x, row, None) for x, row in held)]
            terms = [goal.objective(rows[goal.node.name][row], channel) for goal, row, channel in pursued]
            gradients = torch.autograd.grad(torch.stack(terms).sum(), inputs, allow_unused=True, materialize_grads=True)
            stride = 4 + 44 * (1 - step / _STEPS) ** 2
            wandering = [row for row, aim in enumerate(aims) if aim.kind == TIE]
            for x, velocity, gradient in zip(positions, velocities, gradients):
                size = gradient.abs().flatten(1).sum(1).clamp(min=1e-20).reshape(-1, *[1] * (x.ndim - 1))
                velocity.mul_(0.7).add_(gradient / size)
                velocity[wandering] = torch.from_numpy(self.random.standard_normal(x[wandering].shape, np.float32))
                x.add_(stride * velocity.sign()).clamp_(LOWEST, HIGHEST)


def search(graph: Graph, seeds: Batch, known: Findings) -> Batch:
    """Inputs that reach corners which the seeds, whose findings are `known`, do not."""
    cost = graph.multiplications + _VALUE_COST * sum(math.prod(value.shape) for value in graph.values.values())
    rounds = int(np.clip(_BUDGET / (cost * _ROWS * _STEPS), 2, _MOST_ROUNDS))
    with torch_threads(1), torch.inference_mode(False), torch.enable_grad():
        state = _Search(graph, seeds, known)
        for index in range(rounds):
            if state.goals:
                state.round(leak=(0.1, 0.02, 0.3)[index % 3])
    stacks = [[parts[index].numpy() for parts in state.found] for index in range(len(seeds))]
    return tuple(np.array(stack, np.int8).reshape(-1, *x.shape[1:]) for stack, x in zip(stacks, seeds))
