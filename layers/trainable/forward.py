"""One pass through a graph in torch: exact values, and beside them floats that carry straight-through gradients."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bittrue.graph import ops, slopes
from bittrue.graph.graph import Graph, Node
from bittrue.layers.arithmetic import kernels
from bittrue.layers.trainable import exact, in_floats, smooth

_GIVE_AN_INDEX = ("ARG_MAX", "ARG_MIN")

# By the name of a node and of a field of its operation, such as "weight": the field's values, with a gradient.
TrainedFields = Mapping[tuple[str, str], Tensor]


class Signal:
    """A tensor of the graph. `real` has its values in float32, if a gradient flows through them."""

    def __init__(self, exact: Tensor | None, real: Tensor | None = None) -> None:
        """`exact` may be left out for integers that `real` holds exactly."""
        self._exact = exact
        self.real = real

    @property
    def exact(self) -> Tensor:
        """In int64, or in float32 where the graph has floats."""
        if self._exact is None:
            assert self.real is not None
            self._exact = self.real.detach().long()
        return self._exact

    def as_float(self) -> Tensor:
        return self.exact.float() if self.real is None else self.real

    def moved(self, move: Callable[[Tensor], Tensor]) -> "Signal":
        return Signal(move(self.exact), None if self.real is None else move(self.real))


class _WithValue(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, level: Tensor, value: Tensor, slope: Tensor | None) -> Tensor:
        ctx.save_for_backward(slope)
        ctx.dtype = level.dtype
        return value.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (slope,) = ctx.saved_tensors
        return (gradient if slope is None else gradient * slope).to(ctx.dtype), None, None


def with_value(level: Tensor, value: Tensor, slope: Tensor | None = None) -> Tensor:
    """`value`, with the gradient of `level`, times any `slope`."""
    return _WithValue.apply(level, value, slope)


def _saturation_limits(op: ops.Op) -> ops.Range | None:
    if isinstance(op, ops.Quantize):
        limits = np.iinfo(op.dtype)
        return int(limits.min), int(limits.max)
    return slopes.clamp_of(op)


def _saturation_slope(op: ops.Op, level: Tensor, leak: float) -> Tensor | None:
    """The slope of what follows the level: 1 within the limits and `leak` outside, times that of an absolute value."""
    limits = _saturation_limits(op)
    rescale = op.rescale if isinstance(op, ops.Weighted) else op
    is_absolute = isinstance(rescale, ops.Rescale) and rescale.absolute
    if limits is None and not is_absolute:
        return None
    rounded = (level.detach() + 0.5).floor_()
    saturated = rounded.clone() if limits is None else rounded.clamp(*limits)
    slope = rounded.eq_(saturated).clamp_(min=leak) if leak else rounded == saturated
    return slope * saturated.sign() if is_absolute else slope


class ForwardPass:
    """Gradients pass straight through rounding. Of those that meet saturation, only the share `leak` passes."""

    def __init__(
        self, graph: Graph, inputs: Sequence[Signal], trained: TrainedFields | None = None, leak: float = 0.0
    ) -> None:
        self._graph = graph
        self._trained = trained or {}
        self._leak = leak
        self._first_input = inputs[0].exact
        self._device = self._first_input.device
        self.signals = dict(zip(graph.inputs, inputs, strict=True))  # by name, all that is computed so far

    def _field(self, node: Node, name: str, constant: Tensor) -> Tensor:
        """Constant integers of the node's operation, as floats, with a gradient if they are trained."""
        trained = self._trained.get((node.name, name))
        return constant if trained is None else with_value(trained, constant)

    def _weighted(self, node: Node, op: ops.Weighted, x: Signal) -> tuple[Tensor, Tensor | None]:
        weight = self._field(node, "weight", exact.float_weight(op, self._device))
        bias = self._field(node, "bias", exact.as_tensor(op.offsets, self._device).float())
        has_gradient = x.real is not None or weight.requires_grad or bias.requires_grad
        fits_float32 = exact.sums_are_exact_in_float32(op, self._graph.operand(node), self._device)
        if not (has_gradient or fits_float32):
            return exact.RULES[type(op)](op, x.exact), None
        sums = exact.sums_of_products(op, x.as_float(), weight)
        result = exact.from_sums(op, sums.detach()) if fits_float32 else exact.RULES[type(op)](op, x.exact)
        return result, smooth.from_sums(op, sums, bias) if has_gradient else None

    def _is_a_decision(self, node: Node) -> bool:
        """Whether it is part of a comparison or an argmax. Their results have no gradient."""
        definition = self._graph.definitions.get(node.layer or "")
        if definition is None:
            return False
        return definition.kind in _GIVE_AN_INDEX or any(result.is_bool for result in definition.results)

    def _level(self, node: Node, operands: list[Signal]) -> Tensor | None:
        """Of an operation without weights. None if no gradient flows through it."""
        op = node.op
        if (node.name, "values") in self._trained:
            values = self._trained[node.name, "values"]
            if isinstance(op, ops.Table):  # embeddings. Unlike indexing, this sums their gradients in a fixed order
                return torch.nn.functional.embedding(operands[0].exact - op.first, values[:, None])[..., 0]
            return values.expand(len(operands[0].exact), *values.shape)
        if isinstance(op, ops.Constant) or all(x.real is None for x in operands) or self._is_a_decision(node):
            return None
        pair = slopes.two_table_operands(self._graph, node)
        if pair is not None and isinstance(op, ops.Table):
            return smooth.table_of_two(op, operands[0].exact, *(self.signals[name].as_float() for name in pair))
        return smooth.RULES[type(op)](op, *(x.as_float() for x in operands))

    def _can_take_shortcut(self, node: Node, operands: list[Signal]) -> bool:
        is_trained = (node.name, "weight") in self._trained or (node.name, "bias") in self._trained
        has_gradient = any(x.real is not None for x in operands) and not self._is_a_decision(node)
        return has_gradient and not is_trained and in_floats.suits(self._graph, node, self._device)

    def _compute(self, node: Node) -> Tensor | None:
        op = node.op
        operands = [self.signals[name] for name in node.inputs]
        level: Tensor | None
        if self._can_take_shortcut(node, operands):
            level, result = in_floats.compute(op, [x.as_float() for x in operands], self._leak)
            self.signals[node.name] = Signal(None, result)
            return level
        if isinstance(op, ops.Weighted):
            result, level = self._weighted(node, op, operands[0])
        else:
            result = exact.RULES[type(op)](op, *(x.exact for x in operands))
            level = self._level(node, operands)
        real = level
        if level is not None and not isinstance(op, ops.MOVES):
            real = with_value(level, result.float(), _saturation_slope(op, level, self._leak))
        self.signals[node.name] = Signal(result, real)
        return level

    def compute(self, node: Node) -> Tensor:
        """Add the node's result to `signals`, and return its level. A node without a gradient returns its result."""
        with kernels.plain_sums(self._first_input):
            level = self._compute(node)
        return self.signals[node.name].exact if level is None else level

    def outputs(self) -> list[Signal]:
        """Compute the whole graph. Each other tensor is dropped after its last use, since int64 takes much memory."""
        kept = {output.tensor for output in self._graph.outputs}
        last_readers = {}
        for node in self._graph.nodes:
            for name in (*node.inputs, *(slopes.two_table_operands(self._graph, node) or ())):
                last_readers[name] = node.name
        dropped_after: dict[str, list[str]] = {}
        for name, reader in last_readers.items():
            if name not in kept:
                dropped_after.setdefault(reader, []).append(name)

        with kernels.plain_sums(self._first_input):
            for node in self._graph.nodes:
                self._compute(node)
                for name in dropped_after.get(node.name, ()):
                    del self.signals[name]
        return [self.signals[output.tensor] for output in self._graph.outputs]
