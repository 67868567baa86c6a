"""What the search wants of an input. An *aim* tells by how many steps the levels of one tensor should move.

The outputs are *responsive* if a change of one step ahead of them shows in them. A saturated value is not, and neither
is a softmax in which one class takes everything.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from bittrue.files.values import Array
from bittrue.graph import interpreter, ops
from bittrue.graph.graph import Graph, Node
from bittrue.graph.slopes import Floats, factors, softmax_steps_per_unit
from bittrue.graph.sums import accumulate

_MOST_RIVAL_CLASSES = 16  # with many more, each one's share would round to nothing
_MARGIN = 0.05  # of a responsive range, at each end
_PAST_THE_LIMIT = 2  # steps


class Aim(Protocol):
    @property
    def tensor(self) -> str: ...

    def errors(self, tensors: Mapping[str, Array]) -> Floats:
        """For a batch whose tensors these are, in the shape of the aim's tensor. Zeros mean that it is met."""


@dataclass(frozen=True)
class WithinRange:
    tensor: str
    low: float
    high: float

    def errors(self, tensors: Mapping[str, Array]) -> Floats:
        values = tensors[self.tensor].astype(np.float64)
        return _beyond(values, self.low, self.high)


def _beyond(values: Floats, low: Floats | float, high: Floats | float) -> Floats:
    """The way to the middle of a range for the values that are outside it. Aiming at its ends would never arrive."""
    quarter = np.subtract(high, low) / 4
    is_outside = (values < low) | (values > high)
    return np.where(is_outside, np.clip(values, low + quarter, high - quarter) - values, 0.0)


@dataclass(frozen=True)
class CloseClasses:
    """So many leading operands of a softmax are all within `reach` steps of their mean."""

    tensor: str
    reach: float
    count: int

    def errors(self, tensors: Mapping[str, Array]) -> Floats:
        values = tensors[self.tensor].astype(np.float64)
        ranks = np.argsort(np.argsort(-values, axis=-1, kind="stable"), axis=-1, kind="stable")
        is_leading = ranks < self.count
        mean = (values * is_leading).sum(-1, keepdims=True) / is_leading.sum(-1, keepdims=True)
        return _beyond(values, mean - self.reach, mean + self.reach) * is_leading


@dataclass(frozen=True)
class AtAccumulator:
    """Any one accumulator of a node with weights has one of these values, each of which is for one channel."""

    node: Node
    channels: Array
    accumulators: Array

    @property
    def tensor(self) -> str:
        return self.node.name

    def errors(self, tensors: Mapping[str, Array]) -> Floats:
        op = self.node.op
        assert isinstance(op, ops.Weighted)
        channel_axis = -1 if isinstance(op, ops.Linear) else 1
        sums = np.moveaxis(accumulate(op, tensors[self.node.inputs[0]]), channel_axis, 1)
        by_channel = sums.reshape(*sums.shape[:2], -1)
        steps = np.broadcast_to(factors(op.rescale), len(op.weight))[self.channels]
        distances = (self.accumulators[:, None] - by_channel[:, self.channels]) * steps[:, None]
        errors = np.zeros(by_channel.shape)
        for row, of_row in enumerate(distances):
            index, position = np.unravel_index(np.abs(of_row).argmin(), of_row.shape)
            errors[row, self.channels[index], position] = of_row[index, position]
        return np.moveaxis(errors.reshape(sums.shape), 1, channel_axis)


def past_limit(node: Node, is_upper: bool) -> AtAccumulator:
    """For a node with weights, whose rescale has a clamp."""
    op = node.op
    assert isinstance(op, ops.Weighted) and op.rescale is not None
    low, high = op.rescale.limits
    level = high + _PAST_THE_LIMIT if is_upper else low - _PAST_THE_LIMIT
    steps = np.broadcast_to(factors(op.rescale), len(op.weight))
    channels = np.flatnonzero(steps) if steps.any() else np.zeros(1, np.int64)
    return AtAccumulator(node, channels, (level - op.rescale.output_zero) / np.maximum(steps[channels], 2.0**-62))


def _clamped_range(graph: Graph, tensor: str) -> ops.Range:
    node = graph.by_name.get(tensor)
    op = node.op if node else None
    rescale = op.rescale if isinstance(op, ops.Weighted) else op
    if isinstance(rescale, ops.Rescale) and rescale.clamp is not None:
        return rescale.clamp
    return graph.values[tensor].range


def _is_function_of_a_byte(graph: Graph, node: Node) -> bool:
    is_function = isinstance(node.op, ops.Table) or (isinstance(node.op, ops.Dequantize) and node.op.scales.size == 1)
    return is_function and graph.operand(node).is_byte


def _sources(graph: Graph, tensor: str, tables: tuple[ops.Op, ...] = ()) -> Iterator[tuple[str, Array, Array]]:
    """The tensors whose values end in this one, moved and looked up in tables, but not otherwise computed on.

    Each comes with the values that it can have, and what each of those becomes.
    """
    node = graph.by_name.get(tensor)
    if node is not None and _is_function_of_a_byte(graph, node):
        yield from _sources(graph, node.inputs[0], (node.op, *tables))
    elif node is not None and isinstance(node.op, ops.MOVES):
        for operand in dict.fromkeys(node.inputs):
            yield from _sources(graph, operand, tables)
    elif graph.values[tensor].is_byte and not (node and isinstance(node.op, ops.Constant)):
        low, high = _clamped_range(graph, tensor)
        values = results = np.arange(low, high + 1)
        for table in tables:
            results = interpreter.evaluate(table, results)
        yield tensor, values, results


def output_limits(graph: Graph, tensor: str) -> tuple[float, float]:
    """The two values at which this output is saturated. An output that is made of no bytes has none."""
    results = [results for _, _, results in _sources(graph, tensor)]
    if not results:
        return -np.inf, np.inf
    return min(float(part.min()) for part in results), max(float(part.max()) for part in results)


def responsive_outputs(graph: Graph, rivals: int = _MOST_RIVAL_CLASSES) -> list[Aim]:
    """`rivals` is the number of classes that are to share a softmax."""
    aims: list[Aim] = []
    for output in graph.outputs:
        for tensor, values, results in _sources(graph, output.tensor):
            node = graph.by_name.get(tensor)
            unsaturated = values[(results > results.min()) & (results < results.max())]
            if node is not None and isinstance(node.op, ops.Softmax | ops.FloatSoftmax):
                reach = max(softmax_steps_per_unit(node.op), 1.0)
                aims.append(CloseClasses(node.inputs[0], reach, rivals))
            elif len(unsaturated):
                margin = _MARGIN * (unsaturated[-1] - unsaturated[0])
                aims.append(WithinRange(tensor, unsaturated[0] + margin, unsaturated[-1] - margin))
    return aims
