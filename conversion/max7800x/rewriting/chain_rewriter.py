"""Replacing a chain of glue by changed weights, or by layers that only copy.

What the chain does is known only by its effect: for each value of its result, the position in the source that it comes
from. Each `_as_...` method looks for one pattern in those positions, and rewrites the graph if it finds it. So it
does not matter with which calls the model has spelled a pixel shuffle, say.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bittrue.conversion.float_graph.graph import FloatGraph
from bittrue.conversion.float_graph.nodes import Glue, Node, Pooling, Weighted, glue_op
from bittrue.conversion.float_graph.transposes import PADDING, source_positions
from bittrue.conversion.max7800x.diagonal import can_pad_conv1d, diagonal_layer
from bittrue.conversion.max7800x.rewriting.shifts import find_shifts
from bittrue.files.values import Array, Shape
from bittrue.graph import ops
from bittrue.targets.max7800x.devices import Device

_MOST_FLATTENED = 2**14  # values that the chip can flatten for a linear layer


def mixes_channels_freely(layer: Weighted) -> bool:
    """Whether its weights can make any output channel from any of the input channels."""
    has_channels_first = layer.kind != "Linear" or len(layer.shape) == 1
    return has_channels_first and layer.role != "copy" and not layer.depthwise


def _weight_for_source(weight: Tensor, sources: Array, source_count: int) -> Tensor:
    """The weight for reading the source itself, where input channel `i` used to be its channel `sources[i]`."""
    is_real = torch.from_numpy(sources != PADDING)
    zeros = weight.new_zeros(len(weight), source_count, *weight.shape[2:])
    return zeros.index_add_(1, torch.from_numpy(sources)[is_real], weight[:, is_real])


class ChainRewriter:
    def __init__(self, graph: FloatGraph, device: Device, chain: Sequence[Node]) -> None:
        """Each node of the chain has one operand, which is the node before it."""
        self.graph = graph
        self.device = device
        self.source = chain[0].inputs[0]
        self.last = chain[-1]
        self.reader = graph.only_reader(self.last)
        self.origin = next(node.origin for node in chain if not isinstance(glue_op(node), ops.Reshape))
        self.is_only_use_of_source = all(graph.only_reader(node) for node in (self.source, *chain[:-1]))
        self.positions = source_positions(chain)
        # What `positions` would be for a chain that does nothing. `PADDING` is -1, which indexes a last entry.
        self.unmoved = np.arange(math.prod(self.source.shape)).reshape(self.source.shape)

    def rewrite(self) -> bool:
        """Try the cheapest ways first. Returns whether one has worked."""
        return (
            self._as_linear_weights()
            or self._as_channel_selection()
            or self._as_shifts()
            or self._as_shifts_and_reshape()
            or self._as_one_step_of_a_sequence()
            or self._as_column_subsampling()
            or self._as_upsampling()
            or self._as_pixel_shuffle()
            or self._as_space_to_depth()
        )

    def _replace_chain(self, nodes: Sequence[Node], note: str) -> None:
        """Put these nodes in the chain's place. With none, its readers read the source."""
        index = self.graph.nodes.index(self.last)
        self.graph.redirect(self.last, nodes[-1] if nodes else self.source)
        self.graph.nodes[index:index] = nodes
        self.graph.note(self.origin, note)

    def _copy_layer(self, operand: Node, kernel: Tensor, sizes: Sequence[int], padding: int) -> Weighted:
        """A layer that applies this kernel to each channel alone, and whose result has these sizes."""
        layer = diagonal_layer(operand, f"{self.last.name}_copy", self.origin)
        return replace(layer, shape=(operand.shape[0], *sizes), weight=layer.weight * kernel, padding=padding)

    def _selecting_layer(self, weight: Tensor, shape: Shape, is_transposed: bool) -> Weighted:
        """A 3x3 layer on the source that mixes channels, and so needs a scale of its own."""
        return Weighted(
            name=f"{self.last.name}_copy",
            origin=self.origin,
            inputs=[self.source],
            shape=shape,
            kind="ConvTranspose2d" if is_transposed else "Conv2d",
            weight=weight,
            padding=1,
            role="gain",
        )

    def _reshape(self, operand: Node, shape: Shape) -> Node:
        return Glue(name=self.last.name, origin=self.origin, inputs=[operand], shape=shape, op=ops.Reshape(shape))

    def _max_pool(self, operand: Node, window: Shape, stride: int) -> Node:
        op = ops.Pool("max", window, (stride,) * len(window), (1,) * len(window))
        shape = op.infer(ops.Value(operand.shape)).shape
        return Pooling(name=f"{self.last.name}_subsample", origin=self.origin, inputs=[operand], shape=shape, op=op)

    def _as_linear_weights(self) -> bool:
        """A linear layer can take its features in any order, and ignore some, if it does not grow too much by that."""
        reader = self.reader
        if not (isinstance(reader, Weighted) and reader.kind == "Linear" and reader.role == "trained"):
            return False
        old_features = self.positions.size
        new_features = self.unmoved.size
        grows_too_much = new_features > old_features and new_features > min(2 * old_features, _MOST_FLATTENED)
        if self.positions.ndim > 1 or grows_too_much:
            return False
        reader.weight = _weight_for_source(reader.weight, self.positions, new_features)
        self._replace_chain([self._reshape(self.source, (new_features,))], f"it is folded into {reader.origin}")
        return True

    def _source_channels(self) -> Array | None:
        """The source's channel for each of the result's, or `PADDING`, if the chain moves only whole channels."""
        channels, *sizes = self.source.shape
        if list(self.positions.shape[1:]) != sizes or len(sizes) > 2:
            return None
        by_channel = self.positions.reshape(len(self.positions), -1)
        picks = by_channel[:, 0] // by_channel.shape[1]
        with_padding_channel = np.pad(self.unmoved.reshape(channels, -1), ((0, 1), (0, 0)), constant_values=PADDING)
        return picks if np.array_equal(by_channel, with_padding_channel[picks]) else None

    def _as_channel_selection(self) -> bool:
        picks = self._source_channels()
        if picks is None:
            return False
        reader = self.reader
        source = self.source
        if isinstance(reader, Weighted) and mixes_channels_freely(reader):
            reader.weight = _weight_for_source(reader.weight, picks, source.shape[0])
            self._replace_chain([], f"it is folded into {reader.origin}")
        elif isinstance(source, Weighted) and mixes_channels_freely(source) and self.is_only_use_of_source:
            add_zero_channel = (0, 0) * (source.weight.ndim - 1) + (0, 1)
            source.weight = functional.pad(source.weight, add_zero_channel)[picks]
            if source.bias is not None:
                source.bias = functional.pad(source.bias, (0, 1))[picks]
            source.shape = self.last.shape
            self._replace_chain([], f"it is folded into {source.origin}")
        else:
            layer = diagonal_layer(self.last, self.last.name, self.origin, gain=torch.ones(len(picks)))
            layer.inputs = [source]
            layer.weight = _weight_for_source(layer.weight, picks, source.shape[0])
            self._replace_chain([layer], "its channels are arranged by a 1x1 convolution, which costs a layer")
        return True

    def _source_rows_and_columns(self, positions: Array) -> list[Array] | None:
        """For each spatial axis, the source's index for each new one, if the positions pick along each axis alone."""
        channels, *sizes = self.source.shape
        if len(sizes) not in (1, 2) or positions.ndim != len(sizes) + 1 or len(positions) != channels:
            return None
        first_channel = positions[0]
        picks = []
        for axis, size in enumerate(sizes):
            indices = np.where(first_channel == PADDING, PADDING, first_channel // math.prod(sizes[axis + 1 :]) % size)
            picks.append(np.moveaxis(indices, axis, 0).reshape(indices.shape[axis], -1).max(1))
        with_padding = np.pad(self.unmoved, [(0, 0), *[(0, 1)] * len(sizes)], constant_values=PADDING)
        return picks if np.array_equal(with_padding[:, *np.ix_(*picks)], positions) else None

    def _reader_accepts(self, sizes: Shape) -> bool:
        """Pooling does not mind further rows and columns, if they start no window."""
        wanted_sizes = self.last.shape[1:]
        if isinstance(self.reader, Pooling) and all(size >= wanted for size, wanted in zip(sizes, wanted_sizes)):
            return self.reader.op.infer(ops.Value((self.source.shape[0], *sizes))).shape == self.reader.shape
        return sizes == wanted_sizes

    def _shifting_nodes(self, positions: Array, accepts: Callable[[Shape], bool]) -> list[Node] | None:
        """The source, and then the layers that crop, pad and subsample it to these positions, if there are any."""
        picks = self._source_rows_and_columns(positions)
        if picks is None:
            return None
        steps = {int(step) for indices in picks for step in np.diff(indices[indices != PADDING])} or {1}
        step = max(steps)
        if len(steps) > 1 or step not in self.device.pool_strides["Max"]:
            return None
        axes = len(picks)
        channels = self.source.shape[0]
        may_pad = axes == 2 or can_pad_conv1d(channels, self.device.padded_conv1d_channels)
        shifts = find_shifts(self.source.shape[1:], picks, step, may_pad, accepts)
        if shifts is None:
            return None

        nodes = [self.source]
        for geometry, tap in shifts:
            kernel = torch.zeros([geometry.kernel] * axes)
            kernel[tap] = 1
            sizes = [size + geometry.growth for size in nodes[-1].shape[1:]]
            layer = self._copy_layer(nodes[-1], kernel, sizes, geometry.padding)
            if self.device.depthwise and axes == 2 and channels > 1:
                layer.weight = layer.weight.sum(1, keepdim=True)
                layer.depthwise = True
            nodes.append(layer)
        if step > 1:
            nodes.append(self._max_pool(nodes[-1], window=(1,) * axes, stride=step))
        return nodes

    def _replace_by_shifts(self, nodes: Sequence[Node]) -> None:
        """The first of the nodes is the source."""
        shift_count = sum(isinstance(node, Weighted) for node in nodes[1:])
        means = f"{shift_count} identity convolution(s) that shift, at a layer each" if shift_count else "pooling"
        self._replace_chain(nodes[1:], f"its rows and columns are put in place by {means}")

    def _as_shifts(self) -> bool:
        """Cropping, padding and subsampling."""
        nodes = self._shifting_nodes(self.positions, self._reader_accepts)
        if nodes is None:
            return False
        self._replace_by_shifts(nodes)
        return True

    def _as_shifts_and_reshape(self) -> bool:
        """A sequence that was convolved as an image, and is cropped. Its rows show as runs of positions."""
        if len(self.source.shape) != 3 or self.positions.ndim != 2 or self.positions.min() == PADDING:
            return False
        channels, length = self.positions.shape
        source_row_length = self.source.shape[2]
        source_rows = self.positions[0] // source_row_length
        row_length = int(np.count_nonzero(source_rows == source_rows[0]))
        sizes = (math.ceil(length / row_length), row_length)
        rows, columns = np.indices(sizes)
        rectangle = self.positions[:, :1, None] + rows * source_row_length + columns
        if not np.array_equal(rectangle.reshape(channels, -1)[:, :length], self.positions):
            return False
        nodes = self._shifting_nodes(rectangle, accepts=lambda found: found == sizes)
        if nodes is None or nodes == [self.source]:
            return False

        nodes.append(self._reshape(nodes[-1], (channels, math.prod(sizes))))
        if length < math.prod(sizes):  # the rest of the last row is cropped by a later rewrite
            crop = ops.Take(1, tuple(range(length)))
            nodes.append(
                Glue(name=self.last.name, origin=self.origin, inputs=[nodes[-1]], shape=self.last.shape, op=crop)
            )
        self._replace_by_shifts(nodes)
        return True

    def _as_one_step_of_a_sequence(self) -> bool:
        """Such as the last, which a TCN classifies. Each round shifts it to a multiple of a stride, and subsamples."""
        if len(self.source.shape) != 2:
            return False
        channels, length = self.source.shape
        index = int(self.positions.flat[0])
        if not 0 <= index < length or not np.array_equal(self.positions.ravel(), self.unmoved[:, index]):
            return False
        nodes = [self.source]

        def shift(distance: int, taps: int) -> None:
            kernel = torch.zeros(taps)
            kernel[distance] = 1
            nodes.append(self._copy_layer(nodes[-1], kernel, [nodes[-1].shape[1] - taps + 1], padding=0))

        stride = max(self.device.conv1d_kernels)
        while nodes[-1].shape[1] > stride:
            index, distance = divmod(index, stride)
            if distance:
                shift(distance, taps=distance + 1)
            nodes.append(self._max_pool(nodes[-1], window=(1,), stride=stride))
        shift(index, taps=nodes[-1].shape[1])
        if self.last.shape != (channels, 1):
            nodes.append(self._reshape(nodes[-1], self.last.shape))
        self._replace_by_shifts(nodes)
        return True

    def _as_column_subsampling(self) -> bool:
        """Every few columns of all rows. The chip has one stride for both axes, so the image is read as a sequence."""
        if len(self.source.shape) != 3 or self.positions.ndim != 3 or self.device.capacity is None:
            return False
        channels, rows, columns = self.source.shape
        step, remainder = divmod(columns, self.positions.shape[2])
        fits_in_a_sequence = rows * columns <= self.device.capacity.side
        if remainder or step not in self.device.pool_strides["Max"] or not fits_in_a_sequence:
            return False
        if not np.array_equal(self.positions, self.unmoved[:, :, ::step]):
            return False
        sequence = self._reshape(self.source, (channels, rows * columns))
        subsampled = self._max_pool(sequence, window=(1,), stride=step)
        nodes = [sequence, subsampled, self._reshape(subsampled, self.last.shape)]
        self._replace_chain(nodes, "its columns are picked by pooling the image as one sequence, which costs a layer")
        return True

    def _as_upsampling(self) -> bool:
        """Repeating each pixel a power of two times."""
        picks = self._source_rows_and_columns(self.positions)
        if picks is None:
            return False
        sizes = self.source.shape[1:]
        factor = len(picks[0]) // sizes[0]
        repeats = all(np.array_equal(indices, np.arange(size).repeat(factor)) for indices, size in zip(picks, sizes))
        if factor not in (2, 4, 8, 16) or not repeats:
            return False

        # A sequence is upsampled as an image of one column, whose equal columns are then pooled to one again.
        is_sequence = len(sizes) == 1
        nodes = [self.source]
        if is_sequence:
            nodes.append(self._reshape(self.source, (*self.source.shape, 1)))
        taps = torch.tensor([0.0, 1.0, 1.0])
        while nodes[-1].shape[1] < self.last.shape[1]:
            doubled_sizes = [2 * size for size in nodes[-1].shape[1:]]
            layer = self._copy_layer(nodes[-1], taps.outer(taps), doubled_sizes, padding=1)
            nodes.append(replace(layer, kind="ConvTranspose2d"))
        if is_sequence:
            nodes.append(self._max_pool(nodes[-1], window=(1, factor), stride=1))
            nodes.append(self._reshape(nodes[-1], self.last.shape))
        self._replace_chain(nodes[1:], "each doubling is a transposed convolution, which costs a layer")
        return True

    def _as_pixel_shuffle(self) -> bool:
        """The image is doubled, and each of the four pixels of every 2x2 cell comes from one channel of the source."""
        channels, *sizes = self.source.shape
        if len(sizes) != 2 or list(self.positions.shape[1:]) != [2 * size for size in sizes]:
            return False
        weight = torch.zeros(len(self.positions), channels, 3, 3)
        for row, column in np.ndindex(2, 2):
            plane = self.positions[:, row::2, column::2]
            picks = plane[:, 0, 0] // math.prod(sizes)
            if not np.array_equal(plane, self.unmoved[picks]):
                return False
            weight[np.arange(len(picks)), picks, row + 1, column + 1] = 1
        layer = self._selecting_layer(weight, self.last.shape, is_transposed=True)
        self._replace_chain([layer], "it becomes a transposed convolution, which costs a layer")
        return True

    def _as_space_to_depth(self) -> bool:
        """The image is halved, and each channel has one of the four pixels of every 2x2 cell of a source's channel."""
        channels, *sizes = self.source.shape
        is_halved = len(sizes) == 2 and [2 * size for size in self.positions.shape[1:]] == sizes
        if not is_halved or self.positions.min() == PADDING:
            return False
        first_pixels = self.positions[:, 0, 0]
        picks, rows, columns = np.unravel_index(first_pixels, self.source.shape)
        cell_corners = self.unmoved[0, ::2, ::2]
        starts_in_first_cell = max(rows.max(), columns.max()) <= 1
        if not starts_in_first_cell or not np.array_equal(self.positions, first_pixels[:, None, None] + cell_corners):
            return False
        weight = torch.zeros(len(picks), channels, 3, 3)
        weight[np.arange(len(picks)), picks, rows + 1, columns + 1] = 1
        layer = self._selecting_layer(weight, (len(picks), *sizes), is_transposed=False)
        subsampled = self._max_pool(layer, window=(1, 1), stride=2)
        self._replace_chain([layer, subsampled], "it becomes a convolution, which costs a layer")
        return True
