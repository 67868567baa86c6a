"""Rewriting a graph so that its convolutions have the channels that vector kernels compute fastest.

The outputs stay the same. Three things change, in each *dense* convolution (one group, and no multiplier):

- Output channels that later meet only zero weights are left out. After weight decay, that can be most of them.
- The numbers of channels are rounded up to the kernels' vector width, with *fillers*: channels whose weights are zero.
- On a CPU that adds the products of two adjacent channels in 16 bits, a first layer's input channels are reordered so
  that no such pair overflows. `pairs.py` calls these pairs *light*.

A changed tensor has a *channel map*, which gives the original channel that each of its channels holds. Convolutions,
pooling and concatenation take such a tensor as it is. For any other reader, the original channels are restored.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bittrue.exporter.onnx.integer.pairs import LIGHT, pairs_are_light
from bittrue.graph import ops
from bittrue.graph.builder import GraphBuilder
from bittrue.graph.graph import Graph, Node, Output

Weight = NDArray[np.int8]  # (outputs, inputs, *kernel)
ChannelMask = NDArray[np.bool_]

_FILLER = -1  # in a list of channels, it stands for a filler
_LEAST_CHANNEL_SIZE = 16  # to reorder channels of fewer values costs more than it gains
_MOST_GROWTH = 1.25  # of the number of input channels, for the sake of light pairs


@dataclass(frozen=True)
class Preferences:
    """What an engine's fast kernel needs."""

    input_multiple: int  # of the number of input channels
    output_multiple: int
    pair_channels: bool  # whether it needs light pairs where the input is signed


@dataclass(frozen=True)
class _Columns:
    """A convolution's weights, and the channel of its input that each column (index of axis 1) reads."""

    weight: Weight
    channels: list[int]


def _is_dense(op: ops.Op) -> bool:
    return isinstance(op, ops.Convolution) and op.groups == 1 and op.only_shifts


def _select(array: NDArray[Any], channels: list[int], axis: int) -> NDArray[Any]:
    """These channels along an axis, with zeros for each filler."""
    zeros = np.zeros(ops.resized(array.shape, axis, 1), array.dtype)
    return np.concatenate([array, zeros], axis).take(channels, axis)  # a filler, being -1, takes the zeros


def _fillers(count: int, multiple: int) -> list[int]:
    """As many as round `count` up to a multiple."""
    return [_FILLER] * (-count % multiple)


def _light_order(weight: Weight) -> list[int]:
    """An order of the input channels in which all pairs are light. A channel without a partner gets a filler."""
    columns = np.moveaxis(weight, 1, 0).reshape(weight.shape[1], -1).astype(np.int16)
    can_pair = np.array([(np.abs(columns + column) <= LIGHT).all(axis=1) for column in columns])
    unpaired = np.argsort(can_pair.sum(axis=1), kind="stable").tolist()  # those with the fewest partners first
    order = []
    while unpaired:
        channel = unpaired.pop(0)
        partner = next((other for other in unpaired if can_pair[channel, other]), _FILLER)
        if partner != _FILLER:
            unpaired.remove(partner)
        order += [channel, partner]
    return order


def _with_middle_split(weight: Weight) -> _Columns:
    """Three channels as two pairs that both read the middle one. The first takes as much of its weight as it can."""
    first, middle, last = np.moveaxis(weight, 1, 0).astype(np.int16)
    share = np.clip(middle, -LIGHT - first, LIGHT - first)
    split = np.stack([first, share, middle - share, last], axis=1)
    return _Columns(split.astype(np.int8), [0, 1, 1, 2])


def _with_light_pairs(weight: Weight, input_multiple: int) -> _Columns | None:
    """The same sums with the columns rearranged into light pairs. None if that takes too many fillers."""
    count = weight.shape[1]
    if count == 3:
        columns = _with_middle_split(weight)
        if pairs_are_light(columns.weight):
            return columns
    order = _light_order(weight)
    if len(order) > max(_MOST_GROWTH * count, 2 * input_multiple):
        return None
    return _Columns(_select(weight, order, axis=1), order)


def _padded_to_multiple(columns: _Columns, multiple: int) -> _Columns:
    count = len(columns.channels)
    fillers = _fillers(count, multiple)
    return _Columns(_select(columns.weight, [*range(count), *fillers], axis=1), columns.channels + fillers)


def _used_channels(graph: Graph, nodes: list[Node]) -> dict[str, ChannelMask]:
    """For each tensor, the channels that any output can depend on. They are found from the outputs backwards."""
    used = {name: np.zeros(value.shape[:1] or 1, bool) for name, value in graph.values.items()}
    for output in graph.outputs:
        used[output.tensor][:] = True
    for node in reversed(nodes):
        op = node.op
        used_results = used[node.name]
        if not used_results.any():  # no tensor may end up empty
            used_results[0] = True
        for operand in node.inputs:
            if isinstance(op, ops.Convolution) and _is_dense(op):
                other_axes = (0, *range(2, op.weight.ndim))
                used[operand] |= op.weight[used_results].any(axis=other_axes)
            elif isinstance(op, ops.Pool):
                used[operand] |= used_results
            else:
                used[operand][:] = True
    return used


class _Aligner(GraphBuilder):
    """Builds the new graph node by node. Each tensor keeps its name."""

    def __init__(self, graph: Graph, preferences: Preferences) -> None:
        super().__init__(list(graph.inputs.values()))
        self._original = graph
        self._preferences = preferences
        self._channel_maps: dict[str, list[int]] = {}  # of the tensors that have changed

    def _original_channel_count(self, tensor: str) -> int:
        return self._original.values[tensor].shape[0]

    def _channel_map(self, tensor: str) -> list[int]:
        if tensor in self._channel_maps:
            return self._channel_maps[tensor]
        return list(range(self._original_channel_count(tensor)))

    def restored(self, tensor: str) -> str:
        """The tensor with its original channels. None of them was left out, since this reader uses them all."""
        if tensor not in self._channel_maps:
            return tensor
        name = f"{tensor}/restored"
        if name not in self.values:
            fillers_first = np.argsort(self._channel_maps[tensor])
            positions = fillers_first[-self._original_channel_count(tensor) :]
            self.add(ops.Take(0, tuple(positions.tolist())), [tensor], name)
        return name

    def _columns_for_fast_kernel(self, columns: _Columns, operand: str) -> _Columns | None:
        """The columns with light pairs, if the kernel needs those. None if they cannot be had cheaply."""
        value = self.values[operand]
        needs_light_pairs = self._preferences.pair_channels and value.low < 0
        if not needs_light_pairs or pairs_are_light(columns.weight):
            return columns
        # Only in a graph's input is each channel one run of memory, which is cheap to move if it is long.
        if operand in self._original.inputs and math.prod(value.shape[1:]) >= _LEAST_CHANNEL_SIZE:
            return _with_light_pairs(columns.weight, self._preferences.input_multiple)
        return None

    def _add_convolution(self, node: Node, op: ops.Convolution, used: ChannelMask) -> None:
        (operand,) = node.inputs
        channel_map = self._channel_map(operand)
        unmoved = list(range(len(channel_map)))
        columns = _Columns(_select(op.weight, channel_map, axis=1), unmoved)
        outputs = np.flatnonzero(used).tolist()

        fast_columns = self._columns_for_fast_kernel(columns, operand)
        if fast_columns is not None:
            columns = fast_columns
            if op.rescale is not None:  # a wide layer does not run on the fast kernel
                columns = _padded_to_multiple(columns, self._preferences.input_multiple)
                if not isinstance(op, ops.ConvTranspose):
                    outputs += _fillers(len(outputs), self._preferences.output_multiple)

        if columns.channels != unmoved:
            # A filler's weights are zero, so it may read any channel.
            sources = tuple(0 if channel == _FILLER else channel for channel in columns.channels)
            operand = self.add(ops.Take(0, sources), [operand], f"{node.name}/arranged")
        weight = _select(columns.weight, outputs, axis=0)
        bias = _select(op.offsets, outputs, axis=0)
        self.add(replace(op, weight=weight, bias=bias), [operand], node.name)
        if outputs != list(range(len(used))):
            self._channel_maps[node.name] = outputs

    def _joined_channel_maps(self, operands: Sequence[str]) -> list[int]:
        """The channel map of these tensors' concatenation."""
        joined = []
        start = 0
        for operand in operands:
            joined += [_FILLER if channel == _FILLER else start + channel for channel in self._channel_map(operand)]
            start += self._original_channel_count(operand)
        return joined

    def add_aligned(self, node: Node, used: ChannelMask) -> None:
        """Add a node of the original graph. `used` marks the channels of its result that are needed."""
        op = node.op
        passes_channels_on = isinstance(op, ops.Pool) or op == ops.Concat(0)
        if isinstance(op, ops.Convolution) and _is_dense(op):
            self._add_convolution(node, op, used)
        elif passes_channels_on and any(operand in self._channel_maps for operand in node.inputs):
            self._channel_maps[node.name] = self._joined_channel_maps(node.inputs)
            self.add(op, node.inputs, node.name)
        else:
            self.add(op, [self.restored(operand) for operand in node.inputs], node.name)


def align(graph: Graph, preferences: Preferences) -> Graph:
    """A graph with the same outputs. It has no layers, since their results are no longer the original ones."""
    if not any(_is_dense(node.op) for node in graph.nodes):
        return graph
    nodes = graph.needed_for(output.tensor for output in graph.outputs)
    used = _used_channels(graph, nodes)
    aligner = _Aligner(graph, preferences)
    for node in nodes:
        aligner.add_aligned(node, used[node.name])
    outputs = [Output(aligner.restored(output.tensor), output.exponent) for output in graph.outputs]
    return aligner.finish(outputs)
