"""Glue that the chip has no operation for, folded into weights or done by layers of its own."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch.nn import functional

from bittrue.conversion.float_graph.nodes import Glue, Input, Network, Node, Pool, Weighted, diagonal
from bittrue.conversion.float_graph.transposes import positions
from bittrue.files.values import Array, Shape
from bittrue.graph import ops
from bittrue.graph.graph import upstream
from bittrue.targets.max7800x.devices import Device

_LAYOUT = {ops.Take: "picking values", ops.Pad: "padding", ops.Transpose: "transposing", ops.Concat: "joining"}
_ZERO = -1  # as a position: padding
_SHIFTS = {1: ((3, 0), (3, 1), (3, 2), (2, 0), (2, 1), (9, 0)), 2: ((3, 0), (3, 1), (3, 2))}  # kernels and paddings
_MOST_SHIFTS = 6
_MOST_FEATURES = 2**14  # that the chip flattens
Shift = tuple[int, int, Shape]  # a kernel, its padding, and the tap on each axis that is 1


def _is_move(node: object) -> bool:
    return isinstance(node, Glue) and len(node.inputs) == 1


def _is_dense(layer: Weighted) -> bool:
    """Whether any of its channels can be any sum of its input's."""
    return (layer.kind != "Linear" or len(layer.shape) == 1) and layer.role != "copy" and not layer.depthwise


def encoded_glue(network: Network, x: Input) -> list[Glue]:
    """What the model does to an input before anything else, which `encode` takes over unless it only reshapes."""
    chain: list[Glue] = []
    while isinstance(reader := network.only_reader(chain[-1] if chain else x), Glue) and _is_move(reader):
        chain.append(reader)
    return chain if any(not isinstance(node.op, ops.Reshape) for node in chain) else []


def _gathered(weight: torch.Tensor, sources: Array, count: int) -> torch.Tensor:
    """Weights for the inputs that a layer's own are taken from."""
    kept = torch.from_numpy(sources != _ZERO)
    empty = weight.new_zeros(len(weight), count, *weight.shape[2:])
    return empty.index_add_(1, torch.from_numpy(sources)[kept], weight[:, kept])


def _shifted(found: Array, kernel: int, padding: int, tap: int) -> Array:
    return np.pad(found, padding, constant_values=_ZERO)[tap:][: max(len(found) + 2 * padding - kernel + 1, 0)]


def _taps(size: int, wanted: Array, step: int, layers: Sequence[tuple[int, int]]) -> list[int] | None:
    """Along one axis: a tap for each layer, such that every `step`th result begins with the wanted positions."""
    first = int(np.argmax(wanted != _ZERO))
    left, found, taps = int(wanted[first]) - first * step + sum(padding for _, padding in layers), np.arange(size), []
    for kernel, padding in layers:
        taps.append(min(max(left, 0), kernel - 1))
        left, found = left - taps[-1], _shifted(found, kernel, padding, taps[-1])
    return taps if np.array_equal(found[::step][: len(wanted)], wanted) else None


class _Rewriter:
    def __init__(self, network: Network, device: Device, chain: Sequence[Node]) -> None:
        self.network, self.device, self.source, self.last = network, device, chain[0].inputs[0], chain[-1]
        self.origin = next(x.origin for x in chain if isinstance(x, Glue) and not isinstance(x.op, ops.Reshape))
        self.positions, self.reader = positions(chain), network.only_reader(chain[-1])
        self.is_alone = all(network.only_reader(x) for x in (self.source, *chain[:-1]))  # in reading its source

    def finish(self, nodes: Sequence[Node], text: str) -> bool:
        at = self.network.nodes.index(self.last)
        self.network.redirect(self.last, nodes[-1] if nodes else self.source)
        self.network.nodes[at:at] = nodes
        self.network.note(self.origin, text)
        return True

    def into_linear(self) -> bool:
        reader, size = self.reader, math.prod(self.source.shape)
        if not (isinstance(reader, Weighted) and reader.kind == "Linear" and reader.role == "trained"):
            return False
        if self.positions.ndim > 1 or size > max(self.positions.size, min(2 * self.positions.size, _MOST_FEATURES)):
            return False
        reader.weight = _gathered(reader.weight, self.positions, size)
        return self.finish([self._reshaped(self.source, (size,))], f"it is folded into {reader.origin}")

    def of_channels(self) -> bool:
        channels, *sizes = self.source.shape
        if list(self.positions.shape[1:]) != sizes or len(sizes) > 2:
            return False
        each = self.positions.reshape(len(self.positions), -1)
        picks, reader, whole = each[:, 0] // each.shape[1], self.reader, np.arange(math.prod(self.source.shape))
        if (each != np.pad(whole.reshape(channels, -1), ((0, 1), (0, 0)), constant_values=_ZERO)[picks]).any():
            return False
        if isinstance(reader, Weighted) and _is_dense(reader):
            reader.weight = _gathered(reader.weight, picks, channels)
            return self.finish([], f"it is folded into {reader.origin}")
        if isinstance(maker := self.source, Weighted) and _is_dense(maker) and self.is_alone:
            maker.weight = functional.pad(maker.weight, (0, 0) * (maker.weight.ndim - 1) + (0, 1))[picks]
            maker.bias, maker.shape = (
                None if maker.bias is None else functional.pad(maker.bias, (0, 1))[picks],
                self.last.shape,
            )
            return self.finish([], f"it is folded into {maker.origin}")
        layer = diagonal(self.last, self.last.name, self.origin, torch.ones(len(picks)))
        layer.inputs, layer.weight = [self.source], _gathered(layer.weight, picks, channels)
        return self.finish([layer], "its channels are arranged by a 1x1 convolution, which costs a layer")

    def of_phases(self) -> bool:
        """A pixel shuffle: each of a doubled image's four phases is a channel of the source."""
        channels, *sizes = self.source.shape
        if len(sizes) != 2 or list(self.positions.shape[1:]) != [2 * size for size in sizes]:
            return False
        weight, planes = torch.zeros(len(self.positions), channels, 3, 3), np.arange(math.prod(self.source.shape))
        for row, column in np.ndindex(2, 2):
            phase = self.positions[:, row::2, column::2]
            picks = phase[:, 0, 0] // math.prod(sizes)
            if not np.array_equal(phase, planes.reshape(self.source.shape)[picks]):
                return False
            weight[np.arange(len(picks)), picks, row + 1, column + 1] = 1
        layer = replace(self._copy(self.source, torch.ones(()), (), 1), shape=self.last.shape, weight=weight)
        layer.kind, layer.role = "ConvTranspose2d", "gain"
        return self.finish([layer], "it becomes a transposed convolution, which costs a layer")

    def _by_axis(self) -> list[Array] | None:
        """The row and the column that each new row and column come from, if every channel is treated alike."""
        channels, *sizes = self.source.shape
        if self.positions.shape[:1] != (channels,) or self.positions.ndim != len(sizes) + 1 or len(sizes) not in (1, 2):
            return None
        picks = []
        for axis, size in enumerate(sizes):
            along = np.where(self.positions[0] < 0, _ZERO, self.positions[0] // math.prod(sizes[axis + 1 :]) % size)
            picks.append(np.moveaxis(along, axis, 0).reshape(along.shape[axis], -1).max(1))
        whole = np.arange(math.prod(self.source.shape)).reshape(self.source.shape)
        rebuilt = np.pad(whole, [(0, 0), *[(0, 1)] * len(sizes)], constant_values=_ZERO)[:, *np.ix_(*picks)]
        return picks if np.array_equal(rebuilt, self.positions) else None

    def _copy(self, x: Node, taps: torch.Tensor, sizes: Sequence[int], padding: int) -> Weighted:
        """A layer that applies these taps to each channel alone."""
        layer = diagonal(x, f"{self.last.name}_copy", self.origin)
        return replace(layer, shape=(x.shape[0], *sizes), weight=layer.weight * taps, padding=padding)

    def _reshaped(self, x: Node, shape: Shape) -> Node:
        return Glue(name=self.last.name, origin=self.origin, inputs=[x], shape=shape, op=ops.Reshape(shape))

    def _pooled(self, x: Node, window: Shape, step: int) -> Node:
        op = ops.Pool("max", window, (step,) * len(window), (1,) * len(window))
        shape = op.infer(ops.Value(x.shape)).shape
        return Pool(name=f"{self.last.name}_subsample", origin=self.origin, inputs=[x], shape=shape, op=op)

    def _doubled(self, picks: Sequence[Array]) -> bool:
        """A sequence is doubled as an image of one column, whose equal columns are pooled to one again."""
        sizes, nodes, taps = self.source.shape[1:], [self.source], torch.tensor([0.0, 1.0, 1.0])
        factor = len(picks[0]) // sizes[0]
        repeats = all(np.array_equal(own, np.arange(size).repeat(factor)) for own, size in zip(picks, sizes))
        if factor not in (2, 4, 8, 16) or not repeats:
            return False
        nodes += [self._reshaped(self.source, (*self.source.shape, 1))] * (len(sizes) == 1)
        while nodes[-1].shape[1] < self.last.shape[1]:
            layer = self._copy(nodes[-1], taps.outer(taps), [2 * size for size in nodes[-1].shape[1:]], 1)
            nodes.append(replace(layer, kind="ConvTranspose2d"))
        if len(sizes) == 1:
            nodes.append(self._pooled(nodes[-1], (1, factor), 1))
            nodes.append(self._reshaped(nodes[-1], self.last.shape))
        return self.finish(nodes[1:], "each doubling is a transposed convolution, which costs a layer")

    def of_cells(self) -> bool:
        """Space to depth: each channel is one of the four phases of a channel of the source."""
        channels, *sizes = self.source.shape
        if len(sizes) != 2 or [2 * size for size in self.positions.shape[1:]] != sizes or self.positions.min() < 0:
            return False
        picks, rows, columns = np.unravel_index(first := self.positions[:, 0, 0], self.source.shape)
        phase = np.arange(math.prod(sizes)).reshape(sizes)[::2, ::2]
        if max(rows.max(), columns.max()) > 1 or not np.array_equal(self.positions, first[:, None, None] + phase):
            return False
        layer = replace(self._copy(self.source, torch.ones(()), (), 1), shape=(len(picks), *sizes), role="gain")
        layer.weight = torch.zeros(len(picks), channels, 3, 3)
        layer.weight[np.arange(len(picks)), picks, rows + 1, columns + 1] = 1
        return self.finish([layer, self._pooled(layer, (1, 1), 2)], "it becomes a convolution, which costs a layer")

    def _serves(self, sizes: Shape) -> bool:
        """Pooling does not mind further rows and columns, if they start no window."""
        if isinstance(self.reader, Pool) and all(a >= b for a, b in zip(sizes, self.last.shape[1:])):
            return self.reader.op.infer(ops.Value((self.source.shape[0], *sizes))).shape == self.reader.shape
        return sizes == self.last.shape[1:]

    def _shifts(self, picks: Sequence[Array], step: int) -> list[Shift] | None:
        channels, *sizes = self.source.shape
        pads = len(sizes) == 2 or channels <= (self.device.padded_conv1d_channels or channels)
        kinds = sorted((x for x in _SHIFTS[len(sizes)] if pads or not x[1]), key=lambda x: x[0] - 2 * x[1])
        for count in range(_MOST_SHIFTS + 1):
            for layers in itertools.combinations_with_replacement(kinds, count):
                growth = sum(2 * padding - kernel + 1 for kernel, padding in layers)
                if not self._serves(tuple(-(-(size + growth) // step) for size in sizes)):
                    continue
                taps = [_taps(size, wanted, step, layers) for size, wanted in zip(sizes, picks)]
                if all(x is not None for x in taps):
                    return [(*layer, own) for layer, own in zip(layers, zip(*taps))]
        return None

    def of_pixels(self) -> bool:
        if (picks := self._by_axis()) is None:
            return False
        steps = {int(step) for own in picks for step in np.diff(own[own != _ZERO])} or {1}
        step, nodes = max(steps), [self.source]
        if (
            len(steps) > 1
            or step not in self.device.pool_strides["Max"]
            or (shifts := self._shifts(picks, step)) is None
        ):
            return self._doubled(picks)
        for kernel, padding, tap in shifts:
            taps = torch.zeros([kernel] * len(picks))
            taps[tap] = 1
            layer = self._copy(nodes[-1], taps, [n + 2 * padding - kernel + 1 for n in nodes[-1].shape[1:]], padding)
            if self.device.depthwise and len(picks) == 2 and len(layer.weight) > 1:
                layer.weight, layer.depthwise = layer.weight.sum(1, True), True
            nodes.append(layer)
        if step > 1:
            nodes.append(self._pooled(nodes[-1], (1,) * len(picks), step))
        how = f"{len(shifts)} identity convolution(s) that shift, at a layer each" if shifts else "pooling"
        return self.finish(nodes[1:], f"its rows and columns are put in place by {how}")


_WAYS = (_Rewriter.into_linear, _Rewriter.of_channels, _Rewriter.of_pixels, _Rewriter.of_phases, _Rewriter.of_cells)


def _between_layers(network: Network) -> list[Glue]:
    layers = [node for node in network.nodes if not isinstance(node, Glue)]
    encoded = {node for x in network.inputs for node in encoded_glue(network, x)}
    inner = upstream(network.nodes, layers, lambda node: node, lambda node: node.inputs)
    return [node for node in inner if isinstance(node, Glue) and node not in encoded]


def _left_to_the_chip(network: Network) -> list[Glue]:
    """All but reshapes and the joining of channels."""
    return [node for node in _between_layers(network) if type(node.op) in _LAYOUT and node.op != ops.Concat(0)]


def _rewrite(network: Network, device: Device, node: Glue) -> bool:
    """With as much as possible of the glue around it."""
    before: list[Node] = []
    inner = _between_layers(network)
    while _is_move(source := (before or [node])[0].inputs[0]) and source in inner:
        before.insert(0, source)
    after: list[Node] = []
    while isinstance(reader := network.only_reader((after or [node])[-1]), Glue) and _is_move(reader):
        after.append(reader)
    for end, start in itertools.product(range(len(after), -1, -1), range(len(before) + 1)):
        rewriter = _Rewriter(network, device, [*before[start:], node, *after[:end]])
        if any(way(rewriter) for way in _WAYS):
            network.drop_unused()
            return True
    return False


def _with_equal_parts(network: Network, node: Glue) -> None:
    """The generator joins only parts of one width. Narrower ones get channels of zeros, which readers then skip."""
    widths, real = [x.shape[0] for x in node.inputs], list[int]()
    for index, (x, width) in enumerate(zip(node.inputs, widths)):
        real += range(index * max(widths), index * max(widths) + width)
        if width < max(widths):
            op = ops.Pad(((0, max(widths) - width), *[(0, 0)] * (len(x.shape) - 1)))
            node.inputs[index] = replace(node, inputs=[x], shape=(max(widths), *x.shape[1:]), op=op)
            network.nodes.insert(network.nodes.index(node), node.inputs[index])
    network.append_to(node, replace(node, inputs=[node], op=ops.Take(0, tuple(real))))
    node.shape = (max(widths) * len(widths), *node.shape[1:])
    network.note(node.origin, f"its parts are filled up to {max(widths)} channels each")


def _joins_flattened(node: Node) -> bool:
    """Whether its parts' first axis has rows and columns in it, and not only channels."""
    sources = (x.inputs[0] if isinstance(x, Glue) and isinstance(x.op, ops.Reshape) else x for x in node.inputs)
    return len(node.shape) == 1 and any(math.prod(x.shape[1:]) > 1 for x in sources)


def remove_glue(network: Network, device: Device) -> None:
    for joined in (x for x in _between_layers(network) if x.op == ops.Concat(0) and not _joins_flattened(x)):
        leaves = [y for x in joined.inputs for y in (x.inputs if getattr(x, "op", None) == joined.op else [x])]
        if len({x.shape for x in joined.inputs}) > 1 and len({x.shape for x in leaves}) == 1:  # as in a dense block
            joined.inputs = leaves
        elif len({x.shape for x in joined.inputs}) > 1:
            _with_equal_parts(network, joined)
    network.drop_unused()
    tried: set[Node] = set()
    while node := next((x for x in _left_to_the_chip(network) if x not in tried), None):
        if not (_is_move(node) and _rewrite(network, device, node)):
            tried.add(node)
    for node in _left_to_the_chip(network):
        network.note(node.origin, f"{_LAYOUT[type(node.op)]} is left to the memory layout or the firmware")
    for node in (node for x in network.inputs for node in encoded_glue(network, x)):
        network.note(node.origin, "moving its input's values is left to encode")
