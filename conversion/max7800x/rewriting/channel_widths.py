"""Giving concatenations and flattened images the numbers of channels that the chip can read.

Channels of zeros are added, and wide parts of a concatenation are cut into pieces. Both are put into the graph as glue,
which `glue_removal` then folds into the weights of the layers on either side.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from torch.nn import functional

from bittrue.conversion.float_graph.graph import FloatGraph, FloatOutput
from bittrue.conversion.float_graph.nodes import Glue, Node, Pooling, Weighted, glue_op
from bittrue.conversion.max7800x.rewriting.chain_rewriter import ChainRewriter, mixes_channels_freely
from bittrue.exporter.description.chip import MOST_CHANNELS, PROCESSORS, passes_for, processor_count
from bittrue.exporter.description.concatenation import part_places
from bittrue.graph import ops
from bittrue.targets.max7800x.devices import Device

_MOST_SPARE_PIECES = 3  # more pieces than the parts need can be what fills the last pass
_LAYERS_WORTH_DOUBLING = 2  # doubling the channels doubles the reader's weights, and counts as so many added layers


@dataclass(frozen=True)
class _Cut:
    """A way to make equal pieces of a concatenation's parts."""

    width: int
    piece_counts: tuple[int, ...]  # for each part

    @property
    def channels(self) -> int:
        return self.width * sum(self.piece_counts)


def fit_concatenation(graph: FloatGraph, node: Glue) -> None:
    """Make the parts of a concatenation of channels equal, in a width and a number that the chip has a layout for."""
    if _joins_flattened_images(node) and not _join_before_flattening(graph, node):
        return
    _absorb_inner_concatenations(node)
    cuts = _possible_cuts(node)
    if not cuts:
        return
    cut = min(cuts, key=lambda cut: _cost(graph, node, cut))
    if all(part.shape[0] == cut.width for part in node.inputs) and cut.channels == node.shape[0]:
        return

    is_splittable = [_is_made_only_for_it(graph, part) for part in node.inputs]
    pieces: list[Node] = []
    real_channels: list[int] = []
    for part, piece_count, splits_layer in zip(node.inputs, cut.piece_counts, is_splittable):
        for index, channels in enumerate(np.array_split(np.arange(part.shape[0]), piece_count)):
            source = _copy_of_layer(graph, part) if splits_layer and index > 0 else part
            start = len(pieces) * cut.width
            real_channels += range(start, start + len(channels))
            pieces.append(_piece(graph, node, source, tuple(channels.tolist()), cut.width))
    if len(pieces) > len(node.inputs):
        graph.note(node.origin, f"its parts are cut into {len(pieces)} of {cut.width} channels, which costs layers")
    else:
        graph.note(node.origin, f"its parts are filled up to {cut.width} channels each")
    node.inputs = pieces
    _widen(graph, node, cut.channels, tuple(real_channels))


def _unflattened(part: Node) -> Node:
    return part.inputs[0] if isinstance(glue_op(part), ops.Reshape) else part


def _joins_flattened_images(node: Node) -> bool:
    """Whether the parts' only axis has rows and columns in it, and not just channels."""
    return len(node.shape) == 1 and any(math.prod(_unflattened(part).shape[1:]) > 1 for part in node.inputs)


def _join_before_flattening(graph: FloatGraph, node: Glue) -> bool:
    """Flattened images of one size are the flattened concatenation of their channels. Returns whether they are such."""
    images = [_unflattened(part) for part in node.inputs]
    if len({image.shape[1:] for image in images}) > 1:
        return False
    graph.insert_after(node, replace(node, inputs=[node], op=ops.Reshape(node.shape)))
    node.inputs = images
    node.shape = (sum(image.shape[0] for image in images), *images[0].shape[1:])
    graph.drop_unused()
    return True


def _absorb_inner_concatenations(node: Glue) -> None:
    """A dense block concatenates to an earlier concatenation. If all the innermost parts are equal, join those."""
    inner_parts: list[Node] = []
    for part in node.inputs:
        inner_parts += part.inputs if glue_op(part) == node.op else [part]
    if len({part.shape for part in inner_parts}) == 1:
        node.inputs = inner_parts


def _possible_cuts(node: Glue) -> list[_Cut]:
    widths = [part.shape[0] for part in node.inputs]
    widest = max(widths)
    is_one_pixel = math.prod(node.shape[1:]) == 1
    cuts = []
    for width in sorted({widest, *range(1, PROCESSORS + 1)}):
        for spare_pieces in range(min(_MOST_SPARE_PIECES, widest - math.ceil(widest / width)) + 1):
            counts = [math.ceil(channels / width) for channels in widths]
            counts[widths.index(widest)] += spare_pieces
            cut = _Cut(width, tuple(counts))
            if cut.channels <= MOST_CHANNELS and part_places(sum(counts), width, is_one_pixel) is not None:
                cuts.append(cut)
    return cuts


def _is_made_only_for_it(graph: FloatGraph, part: Node) -> bool:
    """Whether the part is a layer that only the concatenation reads, and whose weights can give it any channels."""
    return isinstance(part, Weighted) and mixes_channels_freely(part) and graph.only_reader(part) is not None


def _cost(graph: FloatGraph, node: Glue, cut: _Cut) -> float:
    """The layers that the cut adds, with a share for the channels of zeros."""
    added_layers = 0
    for part, piece_count in zip(node.inputs, cut.piece_counts):
        stays_as_it_is = piece_count == 1 and part.shape[0] == cut.width
        if _is_made_only_for_it(graph, part):
            added_layers += piece_count - 1
        elif not stays_as_it_is:  # a 1x1 convolution picks each piece
            added_layers += piece_count
    return added_layers + _LAYERS_WORTH_DOUBLING * (cut.channels / node.shape[0] - 1)


def _copy_of_layer(graph: FloatGraph, layer: Node) -> Node:
    copy = replace(layer, inputs=list(layer.inputs))
    graph.nodes.insert(graph.nodes.index(layer) + 1, copy)
    return copy


def _glue_ahead_of(graph: FloatGraph, reader: Node, named_after: Node, op: ops.Op, source: Node) -> Glue:
    shape = op.infer(ops.Value(source.shape)).shape
    glue = Glue(name=named_after.name, origin=named_after.origin, inputs=[source], shape=shape, op=op)
    graph.nodes.insert(graph.nodes.index(reader), glue)
    return glue


def _added_channels(source: Node, width: int) -> ops.Pad:
    channels, *sizes = source.shape
    return ops.Pad(((0, width - channels), *[(0, 0)] * len(sizes)))


def _piece(graph: FloatGraph, node: Glue, source: Node, channels: tuple[int, ...], width: int) -> Node:
    """These channels of the source, followed by zeros up to the width."""
    piece = source
    if len(channels) < source.shape[0]:
        piece = _glue_ahead_of(graph, node, node, ops.Take(0, channels), piece)
    if len(channels) < width:
        piece = _glue_ahead_of(graph, node, node, _added_channels(piece, width), piece)
    return piece


def _can_skip_channels(graph: FloatGraph, reader: Node | FloatOutput) -> bool:
    """Whether weights can ignore added channels: the reader's own, or those of all the layers after its pooling."""
    if isinstance(reader, Pooling):
        return all(_can_skip_channels(graph, later) for later in graph.readers(reader))
    if isinstance(reader, Glue) and isinstance(reader.op, ops.Reshape) and len(reader.shape) == 1:
        later = graph.only_reader(reader)
        return isinstance(later, Weighted) and mixes_channels_freely(later)
    return isinstance(reader, Weighted) and mixes_channels_freely(reader)


def _widen(graph: FloatGraph, node: Node, channels: int, real_channels: tuple[int, ...]) -> None:
    """The node's result now has more channels. Give its readers only the real ones, as late as that is free."""
    readers = graph.readers(node)
    old_shape = node.shape
    node.shape = (channels, *old_shape[1:])
    selection = ops.Take(0, real_channels)
    if real_channels == tuple(range(channels)):
        return
    if not all(_can_skip_channels(graph, reader) for reader in readers):
        graph.insert_after(node, Glue(name=node.name, origin=node.origin, inputs=[node], shape=old_shape, op=selection))
        return
    for reader in readers:
        assert isinstance(reader, Node)
        if isinstance(reader, Pooling):
            _widen(graph, reader, channels, real_channels)
        else:
            reader.inputs = [_glue_ahead_of(graph, reader, node, selection, node)]


def fill_flattened_passes(graph: FloatGraph, device: Device) -> None:
    """A linear layer flattens an image of more than 64 channels only if they fill their passes. Add what is missing."""
    for layer in list(graph.nodes):
        if not (isinstance(layer, Weighted) and layer.kind == "Linear" and len(layer.shape) == 1):
            continue
        flattened = layer.inputs[0]
        image = _unflattened(flattened)
        channels, *sizes = image.shape
        full_channels = passes_for(channels) * processor_count(channels)
        if math.prod(sizes) == 1 or channels == full_channels or len(sizes) > 2 or layer.role == "copy":
            continue

        # The zeros are added ahead of any pooling, so that a layer's weights can make them.
        chain = [flattened]
        source = image
        if graph.only_reader(flattened) is None:
            chain = [_copy_of_layer(graph, flattened)]
            layer.inputs = [chain[0]]
        while isinstance(source, Pooling) and graph.only_reader(source):
            source.shape = (full_channels, *source.shape[1:])
            chain.append(source)
            source = source.inputs[0]
        padded = _glue_ahead_of(graph, chain[-1], layer, _added_channels(source, full_channels), source)
        chain[-1].inputs = [padded]

        features = full_channels * math.prod(sizes)
        assert isinstance(chain[0], Glue)
        chain[0].shape = (features,)
        chain[0].op = ops.Reshape((features,))
        layer.weight = functional.pad(layer.weight, (0, features - layer.weight.shape[1]))
        graph.note(layer.origin, f"the image that it flattens is filled up to {full_channels} channels")
        ChainRewriter(graph, device, [padded]).rewrite()
        graph.drop_unused()
