"""The same network with the channels that vector kernels like best.

Channels that meet only zero weights are left out, which in a network trained with weight decay can be most of them.
Then each count is rounded up, with channels that meet only zero weights.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from bittrue.exporter.onnx.integer.pairs import LIGHT, pairs_are_light
from bittrue.graph import ops
from bittrue.graph.builder import GraphBuilder
from bittrue.graph.graph import Graph, Node, Output

_FILLER = -1
_LONG_RUN = 16


@dataclass(frozen=True)
class Preferences:
    input_multiple: int
    output_multiple: int
    pair_channels: bool  # with signed inputs, the fast kernel needs `pairs_are_light` to hold


def _is_dense(op: ops.Op) -> bool:
    return isinstance(op, ops.Convolution) and op.groups == 1 and op.only_shifts


def _with_filler(weight: NDArray[np.int8]) -> NDArray[np.int8]:
    """With a last row and column of zeros, for `_FILLER` to index."""
    filled = np.zeros((len(weight) + 1, weight.shape[1] + 1, *weight.shape[2:]), np.int8)
    filled[:-1, :-1] = weight
    return filled


def _light_order(weight: NDArray[np.int8]) -> list[int]:
    """An order of the input channels in which `pairs_are_light`. A channel that fits no other gets a filler."""
    columns = np.moveaxis(weight, 1, 0).reshape(weight.shape[1], -1).astype(np.int16)
    fit = np.array([(np.abs(columns + column) <= LIGHT).all(1) for column in columns])
    waiting, order = np.argsort(fit.sum(1), kind="stable").tolist(), []  # the hardest to place first
    while waiting:
        channel = waiting.pop(0)
        order += [channel, next((other for other in waiting if fit[channel, other]), _FILLER)]
        waiting = [other for other in waiting if other != order[-1]]
    return order


def _with_middle_shared(weight: NDArray[np.int8]) -> NDArray[np.int8]:
    """Weights for three channels read as 0, 1, 1, 2: the first pair takes as much of the middle one as it can."""
    first, middle, last = np.moveaxis(weight, 1, 0).astype(np.int16)
    part = np.clip(middle, -LIGHT - first, LIGHT - first)
    return np.stack([first, part, middle - part, last], 1).astype(np.int8)


def _used_channels(graph: Graph, nodes: list[Node]) -> dict[str, NDArray[np.bool_]]:
    """For each tensor, the channels that any output can depend on."""
    used = {name: np.zeros(value.shape[:1] or 1, bool) for name, value in graph.values.items()}
    for output in graph.outputs:
        used[output.tensor][:] = True
    for node in reversed(nodes):
        used[node.name][0] |= not used[node.name].any()  # no tensor may end up empty
        for tensor in node.inputs:
            if isinstance(node.op, ops.Convolution) and _is_dense(node.op):
                used[tensor] |= node.op.weight[used[node.name]].any((0, *range(2, node.op.weight.ndim)))
            else:
                used[tensor] |= used[node.name] if isinstance(node.op, ops.Pool) else True
    return used


class _Aligner(GraphBuilder):
    def __init__(self, graph: Graph, preferences: Preferences) -> None:
        super().__init__(list(graph.inputs.values()))
        self.preferences, self.original, self.inputs = preferences, graph.values, graph.inputs
        self.changed: dict[str, list[int]] = {}  # for each channel of a tensor, the original one that it holds

    def holds(self, tensor: str) -> list[int]:
        return self.changed.get(tensor) or list(range(self.original[tensor].shape[0]))

    def restored(self, tensor: str) -> str:
        """For a reader that uses every channel."""
        if tensor not in self.changed:
            return tensor
        positions = np.argsort(self.changed[tensor])[-self.original[tensor].shape[0] :]
        name = f"{tensor}/restored"
        return name if name in self.values else self.add(ops.Take(0, tuple(positions.tolist())), [tensor], name)

    def convolution(self, node: Node, op: ops.Convolution, used: NDArray[np.bool_]) -> None:
        (x,), wanted = node.inputs, self.preferences
        outputs, channels = np.flatnonzero(used).tolist(), list(range(len(self.holds(x))))
        weight, picks = _with_filler(op.weight).take(self.holds(x), 1), channels  # the channel that each column reads
        fits = not (wanted.pair_channels and self.values[x].low < 0) or pairs_are_light(weight)
        # Only in an input is each channel one run of memory, and cheap to move if that run is long.
        if not fits and x in self.inputs and math.prod(self.values[x].shape[1:]) >= _LONG_RUN:
            if len(channels) == 3 and pairs_are_light(shared := _with_middle_shared(weight)):
                fits, weight, picks = True, shared, [0, 1, 1, 2]
            elif len(order := _light_order(weight)) <= max(1.25 * len(channels), 2 * wanted.input_multiple):
                fits, weight, picks = True, _with_filler(weight)[:, order], order
        if fits and op.rescale is not None:  # so it is for the fast kernel
            fillers = [_FILLER] * (-len(picks) % wanted.input_multiple)
            weight, picks = _with_filler(weight).take([*range(len(picks)), *fillers], 1), picks + fillers
            outputs += [_FILLER] * (0 if isinstance(op, ops.ConvTranspose) else -len(outputs) % wanted.output_multiple)
        if picks != channels:
            x = self.add(ops.Take(0, tuple(max(pick, 0) for pick in picks)), [x], f"{node.name}/arranged")
        self.add(replace(op, weight=weight[outputs], bias=np.append(op.offsets, 0)[outputs]), [x], node.name)
        if outputs != list(range(len(used))):
            self.changed[node.name] = outputs

    def node(self, node: Node, used: NDArray[np.bool_]) -> None:
        op = node.op
        if isinstance(op, ops.Convolution) and _is_dense(op):
            self.convolution(node, op, used)
        elif (isinstance(op, ops.Pool) or op == ops.Concat(0)) and any(x in self.changed for x in node.inputs):
            starts = np.cumsum([0, *(self.original[x].shape[0] for x in node.inputs)]).tolist()
            self.changed[node.name] = [
                held if held == _FILLER else start + held
                for start, x in zip(starts, node.inputs)
                for held in self.holds(x)
            ]
            self.add(op, node.inputs, node.name)
        else:
            self.add(op, list(map(self.restored, node.inputs)), node.name)


def align(graph: Graph, preferences: Preferences) -> Graph:
    """The outputs stay as they are, and the layers lose their names."""
    if not any(_is_dense(node.op) for node in graph.nodes):
        return graph
    nodes = graph.needed_for(output.tensor for output in graph.outputs)
    aligner, used = _Aligner(graph, preferences), _used_channels(graph, nodes)
    for node in nodes:
        aligner.node(node, used[node.name])
    return aligner.finish([Output(aligner.restored(output.tensor), output.exponent) for output in graph.outputs])
