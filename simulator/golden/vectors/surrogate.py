"""A graph in torch, with gradients that pass through rounding and leak through saturation. It only guides a search."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bittrue.files.values import HIGHEST, LOWEST
from bittrue.graph import ops
from bittrue.graph.graph import Graph
from bittrue.layers.arithmetic import kernels, simulate
from bittrue.layers.capture.graph_module import glue_call, torch_op
from bittrue.precision.straight_through import straight_through


class _Saturate(torch.autograd.Function):
    """Floors and clips. A little gradient gets past the limits, or a silent channel could never be woken."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, low: int, high: int, leak: float) -> Tensor:
        floored = x.floor()
        y = floored.clamp(low, high)
        ctx.slope = floored.eq_(y).clamp_(min=leak)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient * ctx.slope, None, None, None


class Surrogate:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._sums = {}
        for node in graph.nodes:
            if isinstance(op := node.op, ops.Weighted):
                step = op.rescale or ops.Rescale.from_shift(7)
                self._sums[node.name] = torch_op(op, op.offsets + step.half, 2.0**-step.dropped_bits).requires_grad_(
                    False
                )

    def levels(self, inputs: Sequence[Tensor], wanted: Sequence[str], leak: float) -> dict[str, Tensor]:
        """For the wanted nodes and those before them, what is about to be floored and saturated."""
        tensors, levels = dict(zip(self._graph.inputs, inputs)), {}
        for node in self._graph.needed_for(wanted):
            op, operands = node.op, [tensors[name] for name in node.inputs]
            if isinstance(op, ops.Weighted):
                y = levels[node.name] = self._sums[node.name](*operands)
                if op.rescale:
                    y = _Saturate.apply(y, *op.rescale.limits, leak)
                    y = y.abs() if op.rescale.activation == "abs" else y
            elif isinstance(op, ops.Elementwise):
                levels[node.name] = functools.reduce(torch.sub if op.kind == "sub" else torch.add, operands)
                y = _Saturate.apply(levels[node.name], LOWEST, HIGHEST, leak)
                if op.kind in ("xor", "or"):
                    y = y - y.detach() + simulate.combine(op, tuple(x.detach() for x in operands))
            elif isinstance(op, ops.Pool) and op.kind == "avg":
                levels[node.name] = kernels.mean_pool(op, *operands)
                y = straight_through(levels[node.name], functools.partial(kernels.round_mean, op))
            elif isinstance(op, ops.Pool):
                y = levels[node.name] = kernels.max_pool(op, *operands)
            else:
                y = glue_call(op, self._graph.operand(node).shape)(*operands)
            tensors[node.name] = y
        return levels
