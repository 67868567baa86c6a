"""A differentiable stand-in for a chip's graph, in torch. It only guides the search for vectors, and need not be exact.

Gradients pass straight through rounding, and a share of them, the *leak*, through saturation. A node's *level* is its
result just before it is floored and saturated, in steps of that result.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from bittrue.files.values import HIGHEST, LOWEST
from bittrue.graph import ops
from bittrue.graph.graph import Graph, Node
from bittrue.layers.arithmetic import kernels, simulate
from bittrue.layers.capture.graph_module import glue_call, torch_op
from bittrue.precision.straight_through import straight_through

UNSHIFTED = ops.Rescale.from_shift(7)  # it stands in where a node has no rescale: it scales by 1


class _FloorAndSaturate(torch.autograd.Function):
    """Without the leak past the limits, the search could never get a value out of a channel that is always zero."""

    @staticmethod
    def forward(ctx: Any, level: Tensor, low: int, high: int, leak: float) -> Tensor:
        floored = level.floor()
        saturated = floored.clamp(low, high)
        ctx.slope = floored.eq_(saturated).clamp_(min=leak)  # 1 within the limits, and `leak` outside
        return saturated

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient * ctx.slope, None, None, None


def _level_module(op: ops.Weighted) -> nn.Module:
    """A float layer that gives the operation's level. The shift and the half for rounding are in its parameters."""
    rescale = op.rescale or UNSHIFTED
    module = torch_op(op, op.offsets + rescale.half, 2.0**-rescale.dropped_bits)
    return module.requires_grad_(False)


def _requantized(op: ops.Weighted, level: Tensor, leak: float) -> Tensor:
    if op.rescale is None:
        return level
    saturated = _FloorAndSaturate.apply(level, *op.rescale.limits, leak)
    return saturated.abs() if op.rescale.activation == "abs" else saturated


def _elementwise(op: ops.Elementwise, operands: list[Tensor], leak: float) -> tuple[Tensor, Tensor]:
    """The level and the result. A bitwise operation has its true values, and the gradient of a sum."""
    level = functools.reduce(torch.sub if op.kind == "sub" else torch.add, operands)
    result = _FloorAndSaturate.apply(level, LOWEST, HIGHEST, leak)
    if op.kind in ("xor", "or"):
        true_values = simulate.combine(op, tuple(operand.detach() for operand in operands))
        result = result - result.detach() + true_values
    return level, result


class Surrogate:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._level_modules = {
            node.name: _level_module(node.op) for node in graph.nodes if isinstance(node.op, ops.Weighted)
        }

    def _compute(self, node: Node, operands: list[Tensor], leak: float) -> tuple[Tensor | None, Tensor]:
        """The node's level, which glue does not have, and its result."""
        op = node.op
        if isinstance(op, ops.Weighted):
            level = self._level_modules[node.name](*operands)
            return level, _requantized(op, level, leak)
        if isinstance(op, ops.Elementwise):
            return _elementwise(op, operands, leak)
        if isinstance(op, ops.Pool) and op.kind == "avg":
            level = kernels.mean_pool(op, *operands)
            return level, straight_through(level, functools.partial(kernels.round_mean, op))
        if isinstance(op, ops.Pool):
            level = kernels.max_pool(op, *operands)
            return level, level
        return None, glue_call(op, self._graph.operand(node).shape)(*operands)

    def levels(self, inputs: Sequence[Tensor], wanted: Sequence[str], leak: float) -> dict[str, Tensor]:
        """By name, the levels of the wanted nodes and of those before them."""
        tensors = dict(zip(self._graph.inputs, inputs))
        levels = {}
        for node in self._graph.needed_for(wanted):
            level, tensors[node.name] = self._compute(node, [tensors[name] for name in node.inputs], leak)
            if level is not None:
                levels[node.name] = level
        return levels
