"""Turning a network description into a graph, layer by layer.

Each layer goes through the chip's own stages, and has only those that its keys ask for:

1. Its sources are read, and concatenated unless they are operands of an element-wise operation.
2. Each operand is cropped (`in_crop`) and reshaped (`in_dim`).
3. The element-wise operation and the pooling follow, in the order that `pool_first` gives.
4. Then come flattening, and the convolution or the linear layer.
5. The result may be written to the rolling buffer.

A *misfit* is a key that does not suit the weights or the data. It is noted and the work goes on where it can, so that
`diff` finds the cause of a shape that breaks later. `building.py` does that for shapes.
"""

import math

import numpy as np

from bittrue.files.values import Array, Shape
from bittrue.graph import ops
from bittrue.graph.graph import Output, input_name
from bittrue.importer.description import operations
from bittrue.importer.description.building import DescriptionBuilder
from bittrue.importer.description.misfits import Misfit, MisfitError, contradictions
from bittrue.importer.description.rolling_buffer import RollingBuffer
from bittrue.importer.description.weight_sources import Parameters, WeightSource, bits_of
from bittrue.layers.setting import Setting
from bittrue.targets.max7800x.described import StoredWeights
from bittrue.targets.max7800x.description import BUFFER, INPUT, Layer

_MOST_OPERANDS = 16  # of an element-wise operation


def _fits_bits(weight: Array, bits: int) -> bool:
    limit = 2 ** (bits - 1)
    return bool(-limit <= weight.min() and weight.max() < limit)


class Lowering(DescriptionBuilder):
    """Builds the graph of `weights.description` for an input of this shape, as soon as it is made.

    Then it holds the `graph`, the `misfits`, and what placement and `diff` need to know about each layer.
    """

    def __init__(self, weights: WeightSource, shape: Shape, setting: Setting) -> None:
        super().__init__(shape, limit_sizes=setting.enforce_limits)
        self.description = weights.description
        self.weights = weights
        self.shape = shape
        self.device = setting.chip
        self._setting = setting

        self.reads: dict[int, list[str]] = {}  # each layer's operands after stage 2, by the layer's index
        self.stored: dict[int, StoredWeights] = {}  # by the layer's index
        self.origins: dict[str, Layer] = {}  # the layer that each node was made for
        self.final_scales: dict[str, float] = {}  # as the checkpoint has them, by the layer's label
        self._taken_parameters: dict[int, Parameters] = {}  # by the index of the layer that owns them

        buffer = self.description.buffer
        self._buffer = RollingBuffer(self, buffer.channels, buffer.frames) if buffer else None
        self.buffer_states = self._buffer.versions if self._buffer else []  # the buffer before and after each write

        self.is_complete = self._build_layers()
        built_outputs = [layer for layer in self.description.layers if layer.output and layer.label in self.values]
        states = [self._buffer.state] if self._buffer else []
        self.graph = self.finish([Output(layer.label) for layer in built_outputs], states)

    def _build_layers(self) -> bool:
        """Returns False if a misfit left nothing to go on with."""
        for layer in self.description.layers:
            self.current_layer = layer
            first_node = len(self.nodes)
            try:
                self._build(layer)
            except MisfitError as error:
                # It replaces that layer's other misfits: weights of the wrong kind explain an input that did not suit.
                self.misfits = [misfit for misfit in self.misfits if misfit.layer is not error.misfit.layer]
                self.misfits.append(error.misfit)
                return False
            finally:
                self.origins |= {node.name: layer for node in self.nodes[first_node:]}
        return True

    def _build(self, layer: Layer) -> None:
        self.misfits += contradictions(layer)
        operands = [self._cropped_and_reshaped(layer, operand) for operand in self._operands(layer)]
        self.reads[layer.index] = operands

        still_pools = operations.pools(layer)
        tensor = operands[0]
        if layer.eltwise and len(operands) > 1:
            if still_pools and layer.pool_first:
                operands = [self._pooled(layer, operand, f"pool{index}") for index, operand in enumerate(operands)]
                still_pools = False
            is_last_stage = not still_pools and not layer.has_weights
            op = ops.Elementwise.saturating(layer.eltwise)
            tensor = self.add_stage({"op": op}, operands, stage=None if is_last_stage else layer.eltwise)

        if layer.has_weights:
            self._finish_with_weights(layer, tensor, still_pools)
        else:
            self._finish_without_weights(layer, tensor, still_pools)

        if layer.buffer_shift or layer.buffer_insert:
            assert self._buffer is not None  # or the description would have been refused
            self._buffer.write(layer)

    # Stages 1 and 2.

    def _source(self, layer: Layer, index: int) -> str:
        if index == INPUT:
            return input_name(0)
        if index == BUFFER:
            assert self._buffer is not None
            return self._buffer.read(layer)
        return self.description.layers[index].label

    def _note_wide_sources(self, layer: Layer) -> None:
        source_layers = [self.description.layers[index] for index in layer.in_sequences if index >= 0]
        for source in source_layers:
            if source.has_weights and source.output_width == 32:
                cause = f"its output is 32 bits wide, and layer {layer.label} reads it. Layers read only 8."
                self.misfits.append(Misfit(source, source.line_of("output_width"), cause, "Set output_width: 8."))

    def _operands(self, layer: Layer) -> list[str]:
        """One tensor, or several for an element-wise operation."""
        sources = [self._source(layer, index) for index in layer.in_sequences]
        self._note_wide_sources(layer)
        spatial_axes = max(len(self.shape_of(source)) for source in sources) - 1
        sources = [self.with_spatial_axes(source, spatial_axes) for source in sources]
        if layer.eltwise:
            return self._elementwise_operands(layer, sources)
        return [self._concatenated(layer, sources)]

    def _concatenated(self, layer: Layer, sources: list[str]) -> str:
        """Sources are joined by channel. With `in_dim`, those that differ only in size are joined end to end."""
        if len(sources) == 1:
            return sources[0]
        shapes = [self.shape_of(source) for source in sources]
        sizes_differ = len({shape[1:] for shape in shapes}) > 1
        channels_differ = len({shape[0] for shape in shapes}) > 1
        if sizes_differ and layer.in_dim and not channels_differ:
            sequence_shapes = [(shape[0], math.prod(shape[1:])) for shape in shapes]
            sequences = [self.reshaped(source, shape) for source, shape in zip(sources, sequence_shapes)]
            return self.add(ops.Concat(1), sequences)
        if sizes_differ:
            cause = f"it concatenates shapes {shapes}, which differ in more than channels."
            self.note_wrong_shape("in_sequences", cause)
        return self.add(ops.Concat(0), sources)

    def _elementwise_operands(self, layer: Layer, sources: list[str]) -> list[str]:
        channels = self.shape_of(sources[0])[0]
        if layer.in_sequences == (INPUT,) and channels % layer.operands == 0:  # the input has them stacked by channel
            channels_each = channels // layer.operands
            starts = range(0, channels, channels_each)
            return [self.sliced(sources[0], axis=0, indices=range(start, start + channels_each)) for start in starts]
        count = len(sources)
        if count != layer.operands:
            cause = f"its {layer.eltwise} has {layer.operands} operands, and it reads {count} layer(s)."
            remedy = f"Set operands: {count}." if 1 < count <= _MOST_OPERANDS else "List them in in_sequences."
            self.note_misfit("operands" if "operands" in layer.lines else "in_sequences", cause, remedy)
        return sources

    def _cropped(self, layer: Layer, tensor: str) -> str:
        shape = self.shape_of(tensor)
        rows = shape[1] if len(shape) > 1 else 1
        top, bottom = layer.in_crop
        if top + bottom >= rows:
            self.note_wrong_shape("in_crop", f"in_crop drops {top + bottom} rows of {rows}.", "Drop fewer.")
            return tensor
        if top or bottom:
            return self.sliced(tensor, axis=1, indices=range(top, rows - bottom))
        return tensor

    def _reshaped_to_in_dim(self, layer: Layer, tensor: str) -> str:
        if not layer.in_dim:
            return tensor
        shape = self.shape_of(tensor)
        channels, left_over = divmod(math.prod(shape), math.prod(layer.in_dim))
        if left_over:
            self.note_wrong_shape("in_dim", f"in_dim is {list(layer.in_dim)}, and its input has shape {shape}.")
            return tensor
        return self.reshaped(tensor, (channels, *layer.in_dim))

    def _cropped_and_reshaped(self, layer: Layer, operand: str) -> str:
        tensor = self._reshaped_to_in_dim(layer, self._cropped(layer, operand))
        if layer.flatten:  # its channels are checked after the pooling
            return tensor
        shape = self.shape_of(tensor)
        channels = shape[0]
        if layer.in_channels not in (None, channels):
            cause = f"in_channels is {layer.in_channels}, and its input has shape {shape}."
            remedy = f"Set in_channels: {channels}, or reshape the input with in_dim."
            self.note_wrong_shape("in_channels", cause, remedy)
        spatial_axes = operations.AXES.get(layer.operation)
        return self.with_spatial_axes(tensor, spatial_axes) if spatial_axes else tensor

    # Stages 3 and 4.

    def _pooled(self, layer: Layer, tensor: str, stage: str | None = None) -> str:
        """Pooling that is not fused into a convolution. A vector is pooled as an image of one pixel."""
        spatial_axes = 1 if len(self.shape_of(tensor)) == 2 else 2
        op = operations.pooling(layer, spatial_axes, self._setting.round_avg)
        return self.add_stage({"pool": op}, [self.with_spatial_axes(tensor, spatial_axes)], stage)

    def _finish_without_weights(self, layer: Layer, tensor: str, still_pools: bool) -> None:
        if still_pools:
            self._pooled(layer, tensor)
        elif tensor != layer.label:  # no stage has made the result yet, so it is a copy
            self.add_stage({}, [tensor])
        channels = self.shape_of(layer.label)[0]
        if layer.out_channels not in (None, channels):
            self.note_wrong_shape("out_channels", f"out_channels is {layer.out_channels}, and it puts out {channels}.")

    def _flattened_input(self, layer: Layer, tensor: str) -> str:
        """`in_channels` may count the channels before flattening, or the features after it."""
        shape = self.shape_of(tensor)
        if layer.in_channels not in (None, shape[0], math.prod(shape)):
            cause = f"in_channels is {layer.in_channels}, and it flattens a shape of {shape}."
            self.note_wrong_shape("in_channels", cause)
        return self.flattened(tensor)

    def _finish_with_weights(self, layer: Layer, tensor: str, still_pools: bool) -> None:
        spatial_axes = operations.AXES[layer.operation]
        if layer.flatten or layer.operation == "linear":
            if still_pools:  # a reshape comes between, so the pooling is a stage of its own
                tensor = self._pooled(layer, tensor, "pooled")
                still_pools = False
            if layer.flatten:
                tensor = self._flattened_input(layer, tensor)
            tensor = self.with_spatial_axes(tensor, spatial_axes)

        parameters = self._parameters(layer, input_channels=self.shape_of(tensor)[0])
        op = operations.weighted(layer, parameters, self.device, self.misfits)
        has_groups = spatial_axes > 0 and layer.groups > 1
        if has_groups and not self.device.depthwise and self._setting.enforce_limits:
            remedy = "Depthwise layers need the MAX78002: --device MAX78002."
            self.note_misfit("groups", f"groups is {layer.groups}, and the {self.device.name} has none.", remedy)

        steps: dict[str, ops.Op] = {}
        if still_pools:
            steps["pool"] = operations.pooling(layer, spatial_axes, self._setting.round_avg)
        steps["op"] = op
        self.add_stage(steps, [tensor])

    # Weights.

    def _parameters(self, layer: Layer, input_channels: int) -> Parameters:
        """The layer's own, or with `weight_source`, those of the earlier layer that owns them."""
        owner = self.description.sharing(layer)[-1]
        if owner.index not in self._taken_parameters:
            taken = self.weights.take(owner, input_channels, operations.kernel_of(owner))
            self._taken_parameters[owner.index] = self.weights.as_generated(owner, taken, self.device)
        parameters = self._taken_parameters[owner.index]

        stored = self._as_stored(layer, parameters, is_owner=owner is layer)
        if owner is not layer:
            self._check_shared_weights(layer, owner, parameters, stored)
        self.stored[layer.index] = stored
        self.keys[layer.label] = parameters.key
        self.final_scales[layer.label] = parameters.final_scale
        return parameters

    def _as_stored(self, layer: Layer, parameters: Parameters, is_owner: bool) -> StoredWeights:
        """A layer that shares weights has the width that its own keys give, but always the owner's total shift."""
        bits = parameters.bits if is_owner else (bits_of(layer) or 8)
        may_be_binary = bits == 1 and self.device.binary_weights and layer.quantization != 1
        is_binary = may_be_binary and bool((np.abs(parameters.weight) == 1).all())
        total_shift = int(parameters.output_shift) + 8 - parameters.bits
        return StoredWeights(bits, is_binary, total_shift, parameters.weight.ndim)

    def _check_shared_weights(self, layer: Layer, owner: Layer, parameters: Parameters, stored: StoredWeights) -> None:
        effective_output_shift = stored.shift - 8 + stored.bits
        if layer.output_shift not in (None, effective_output_shift):
            self.weights.cautions[layer.index] = (
                f"{self.description.path}:{layer.line_of('output_shift')}: layer {layer.label}: the generator ignores "
                f"output_shift beside weight_source, and takes the shift of layer {owner.label}."
            )
        is_narrowed = stored.bits < parameters.bits and not stored.binary
        if is_narrowed and not _fits_bits(parameters.weight, stored.bits):
            cause = f"the weights of layer {owner.label} do not fit {stored.bits} bits."
            self.note_misfit("quantization", cause, "Remove it.")
