"""The same network with the channels that vector kernels like best.

Channels that meet only zero weights are left out, which in a network trained with weight decay can be most of them.
Then each count is rounded up, with channels that meet only zero weights.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from bittrue.graph import ops
from bittrue.graph.network import Graph, Node, Output

_FILLER = -1


@dataclass(frozen=True)
class Preferences:
    input_multiple: int
    output_multiple: int
    largest_weight: int | None  # that the fast kernel takes with signed inputs, if it has such a limit


def _is_dense(op: ops.Op) -> bool:
    return isinstance(op, ops.Convolution) and op.groups == 1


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


class _Aligner:
    def __init__(self, graph: Graph, preferences: Preferences) -> None:
        self.preferences, self.original = preferences, graph.values
        self.values = dict(graph.inputs)
        self.nodes: list[Node] = []
        self.changed: dict[str, list[int]] = {}  # for each channel of a tensor, the original one that it holds

    def add(self, name: str, op: ops.Op, *inputs: str) -> str:
        if name not in self.values:
            self.values[name] = op.infer(*(self.values[tensor] for tensor in inputs))
            self.nodes.append(Node(name, op, inputs, self.values[name]))
        return name

    def holds(self, tensor: str) -> list[int]:
        return self.changed.get(tensor) or list(range(self.original[tensor].shape[0]))

    def restored(self, tensor: str) -> str:
        """For a reader that uses every channel."""
        if tensor not in self.changed:
            return tensor
        positions = np.argsort(self.changed[tensor])[-self.original[tensor].shape[0] :]
        return self.add(f"{tensor}/restored", ops.Take(0, tuple(positions.tolist())), tensor)

    def convolution(self, node: Node, op: ops.Convolution, used: NDArray[np.bool_]) -> None:
        (x,), wanted = node.inputs, self.preferences
        outputs, picks = np.flatnonzero(used).tolist(), list(range(len(self.holds(x))))
        padded = np.pad(op.weight, ((0, 1), (0, 1), *[(0, 0)] * len(op.kernel)))  # a filler reads zeros
        weight = padded[:, self.holds(x)]
        limit = wanted.largest_weight if self.values[x].low < 0 else None
        fits = not limit or np.abs(weight.astype(int)).max() <= limit
        if not fits and len(picks) <= wanted.input_multiple:  # as in a first layer: each twice, at half its weight
            picks, weight, fits = picks * 2, np.concatenate([weight >> 1, weight - (weight >> 1)], 1), True
        if fits and op.requantize is not None:  # so it is for the fast kernel
            spare = -len(picks) % wanted.input_multiple
            picks, weight = picks + [0] * spare, np.pad(weight, ((0, 0), (0, spare), *[(0, 0)] * len(op.kernel)))
            outputs += [_FILLER] * (0 if isinstance(op, ops.ConvTranspose) else -len(outputs) % wanted.output_multiple)
        if len(picks) > len(self.holds(x)):
            x = self.add(f"{node.name}/widened", ops.Take(0, tuple(picks)), x)
        self.add(node.name, replace(op, weight=weight[outputs], bias=np.append(op.offsets, 0)[outputs]), x)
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
            self.add(node.name, op, *node.inputs)
        else:
            self.add(node.name, op, *map(self.restored, node.inputs))


def align(graph: Graph, preferences: Preferences) -> Graph:
    """The outputs stay as they are, and the layers lose their names."""
    nodes = graph.needed_for(output.tensor for output in graph.outputs)
    aligner, used = _Aligner(graph, preferences), _used_channels(graph, nodes)
    for node in nodes:
        aligner.node(node, used[node.name])
    outputs = tuple(Output(aligner.restored(output.tensor), output.exponent) for output in graph.outputs)
    return replace(graph, nodes=tuple(aligner.nodes), outputs=outputs)
