"""What the generator refuses, or builds into something else, wherever the layers are placed.

No mask or offset mends these faults, so each rule gives its own remedy. The rules for one layer come first, and then
those for the network as a whole.
"""

import itertools
from collections.abc import Iterator

from bittrue.files.values import Shape
from bittrue.graph import ops
from bittrue.graph.graph import input_name
from bittrue.targets.max7800x.description import BUFFER, INPUT, Layer
from bittrue.targets.max7800x.placement.fault import Fault
from bittrue.targets.max7800x.placement.masks import processor_count
from bittrue.targets.max7800x.placement.steps import Network, Step, as_image, pixel_count

_OWN_LAYER = "Give the element-wise step a layer of its own, with operation: none."
_MOST_SHIFT = 15
_MOST_FLATTENED_WORDS = 256
_MOST_ELTWISE_WORDS = 4  # of one pixel, over all operands and passes, on the MAX78000


def faults(network: Network) -> Iterator[Fault]:
    for step in network.steps:
        yield from _eltwise_faults(step, network)
        yield from _pooling_faults(step, network)
        yield from _weighted_faults(step)
        if step.layer.flatten:
            yield from _flatten_faults(step)
        else:
            yield from _size_faults(step, network)
        yield from _input_faults(step, network)
    yield from _layer_count_faults(network)
    yield from _single_bit_faults(network)
    yield from _buffer_order_faults(network)


def _is_deep_eltwise(step: Step, network: Network) -> bool:
    """Whether it has more operands and passes than the MAX78000 combines in one go."""
    if network.is_max78002 or step.operands == 1 or step.input_passes == 1:
        return False
    return step.operands * step.input_passes > _MOST_ELTWISE_WORDS


def _eltwise_faults(step: Step, network: Network) -> Iterator[Fault]:
    layer = step.layer
    if step.operands == 1:
        return
    if layer.operation == "conv1d":
        yield Fault(layer, "eltwise", "the generator refuses an element-wise step in a Conv1d.", _OWN_LAYER)
    if step.operands > 2 and not layer.pool_first:
        cause = f"pool_first: false takes two operands, and it has {step.operands}."
        yield Fault(layer, "pool_first", cause, "Pool in the next layer.")
    if network.is_max78002 and step.has_bias:
        cause = "on this chip, a convolution with a bias cannot have an element-wise step."
        yield Fault(layer, "eltwise", cause, _OWN_LAYER)
    if _is_deep_eltwise(step, network) and (step.pools or not step.is_passthrough):
        cause = (
            f"{step.operands} operands of {step.input_passes} passes cannot be fused with pooling or a convolution "
            "on this chip."
        )
        yield Fault(layer, "eltwise", cause, _OWN_LAYER)


def _pooling_faults(step: Step, network: Network) -> Iterator[Fault]:
    layer = step.layer
    pools_several_passes = step.is_passthrough and step.input_passes > 1 and step.pool.area > 1
    if pools_several_passes and not network.is_max78002 and step.pooled_size != (1, 1):
        key = "max_pool" if layer.max_pool else "avg_pool"
        cause = "on this chip, a passthrough layer pools more than 64 channels only to 1x1."
        yield Fault(layer, key, cause, "Pool in the next convolution, or in an identity layer.")
    if step.is_folded and (step.pools or layer.streaming):
        cause = "a Conv1d that is dilated past 9 taps cannot pool or stream."
        yield Fault(layer, "dilation", cause, "Do that in the layer before.")


def _weighted_faults(step: Step) -> Iterator[Fault]:
    layer = step.layer
    if isinstance(step.op, ops.Conv) and step.op.kernel == (1,) and step.op.dilation != (1,):
        yield Fault(layer, "dilation", "the generator refuses dilation for a kernel of 1.", "Remove it.")
    if step.stored is None:
        return
    if abs(step.stored.shift) > _MOST_SHIFT:
        cause = f"its total shift is {step.stored.shift}, and the generator takes ±{_MOST_SHIFT} even in a wide layer."
        yield Fault(layer, "output_shift", cause, "Set output_shift: 0, as a wide layer ignores it.")
    if step.stored.is_matrix and layer.operation != "linear" and not layer.flatten:
        cause = "its weights are those of a linear layer."
        yield Fault(layer, "operation", cause, "Set operation: linear, without kernel_size.")


def _flatten_faults(step: Step) -> Iterator[Fault]:
    layer = step.layer
    passes = step.input_passes
    if step.input_pixels * passes > _MOST_FLATTENED_WORDS:
        cause = f"it flattens {step.input_pixels} pixels in {passes} passes, and {_MOST_FLATTENED_WORDS} in all can be."
        yield Fault(layer, "flatten", cause, "Pool first.")
    channels_of_full_passes = passes * processor_count(step.input_channels)
    if step.input_channels != channels_of_full_passes:
        cause = f"it flattens {step.input_channels} channels, which do not fill their {passes} passes."
        yield Fault(layer, "flatten", cause, f"Give the layer before {channels_of_full_passes} channels.")
    if layer.streaming:
        yield Fault(layer, "streaming", "a layer that flattens cannot stream.", "Remove streaming.")
    elif step.is_widened or layer.operation == "conv1d" or step.is_depthwise:
        cause = f"the generator cannot flatten in this {layer.operation} layer."
        yield Fault(layer, "flatten", cause, "Set operation: linear.")


def _size_faults(step: Step, network: Network) -> Iterator[Fault]:
    """The chip's row and column counters must not overflow."""
    rows, columns = (step.upsampling * size for size in step.input_size)
    if step.is_passthrough and _is_deep_eltwise(step, network):
        rows *= step.input_passes  # the generator runs the passes as further rows
    if not network.is_max78002:  # the MAX78000 counts the padding too
        row_padding, column_padding = step.padding
        rows += 2 * row_padding
        columns += 2 * column_padding
    count = max(rows, columns)
    limit = network.capacity.side + 1
    if count > limit:
        cause = f"the chip has to count {count:,} rows or columns in it, and can count {limit:,}."
        yield Fault(step.layer, "pad", cause, "Use a smaller input.")


def _sample_shape(network: Network) -> Shape:
    return as_image(network.model.graph.values[input_name(0)].shape)


def _input_faults(step: Step, network: Network) -> Iterator[Fault]:
    """The generator works out a layer's input in a way of its own, which must give what the layer reads."""
    layer = step.layer
    if step.index == 0:
        stacked_operands = (step.operands * step.input_channels, *step.input_shape[1:])
        if stacked_operands != _sample_shape(network):
            cause = (
                f"it reads the input as {step.operands} of {step.input_shape}, "
                f"and the generator loads a sample of {_sample_shape(network)}."
            )
            remedy = "Save the sample in that shape, and remove in_dim, in_crop and in_sequences here."
            yield Fault(layer, "in_dim", cause, remedy)
    if any(layer.in_crop) and not (layer.in_dim and layer.in_crop[1]):
        cause = "in_crop needs in_dim, and must drop a row at the end."
        yield Fault(layer, "in_crop", cause, "Add in_dim, and crop both ends.")
    if any(network.steps[index].layer.buffer_shift for index in step.source_layers):
        cause = "it reads a layer that only shifts the buffer."
        yield Fault(layer, "in_sequences", cause, "Name its source in in_sequences.")
    if BUFFER in layer.in_sequences:
        yield from _buffer_reader_faults(step, network)
        return
    source_shapes = [
        _sample_shape(network) if index == INPUT else network.steps[index].output_shape for index in layer.in_sequences
    ]
    yield from _unequal_source_faults(step, network, source_shapes)
    yield from _derived_shape_faults(step, source_shapes)


def _buffer_reader_faults(step: Step, network: Network) -> Iterator[Fault]:
    layer = step.layer
    steps = network.steps
    if len(layer.in_sequences) > 1 or not (layer.buffer_shift or layer.operation == "conv1d"):
        cause = "the generator reads the buffer rightly only in a Conv1d, alone."
        yield Fault(layer, "in_sequences", cause, "Use such a layer.")
    elif step is steps[-1] and len(steps) > 1 and steps[-2].output_pixels != step.input_pixels:
        cause = "the generator fails if the last layer reads the buffer."
        yield Fault(layer, "in_sequences", cause, "Add a passthrough layer.")


def _unequal_source_faults(step: Step, network: Network, source_shapes: list[Shape]) -> Iterator[Fault]:
    """The generator wants one channel count in all sources, even for a concatenation."""
    sources = step.layer.in_sequences
    # The generator uses the input's index, -1, as an index into its list of layers. So it finds the last layer.
    last = network.steps[-1]
    counted_for_input = 0 if last.is_passthrough else last.output_channels
    counts = [counted_for_input if index == INPUT else network.steps[index].output_channels for index in sources]
    if len(set(counts)) == 1:
        return
    cause = f"the generator refuses in_sequences whose channels differ, and counts {counts} here."
    are_really_equal = len({shape[0] for shape in source_shapes}) == 1
    if INPUT in sources and are_really_equal:
        yield Fault(step.layer, "in_sequences", cause, "Copy the input in a passthrough layer.")
    else:
        yield Fault(step.layer, "in_sequences", cause, "Give all one width.")


def _derived_shape_faults(step: Step, source_shapes: list[Shape]) -> Iterator[Fault]:
    """The pixels and channels that the generator derives from `in_sequences` must be those that the layer has."""
    layer = step.layer
    names_its_sources = "in_sequences" in layer.written
    source_pixels = sum(pixel_count(shape) for shape in source_shapes)
    cropped_pixels = sum(layer.in_crop) * step.input_shape[2]
    if names_its_sources and layer.in_dim and step.index > 0 and step.input_pixels + cropped_pixels != source_pixels:
        cause = f"the generator wants in_dim to have the {source_pixels:,} pixels of all in_sequences together."
        yield Fault(layer, "in_dim", cause, "Remove it, or reshape in a layer of its own.")

    channels = step.input_channels * step.input_pixels if layer.flatten else step.input_channels
    if layer.in_channels:
        counted = layer.in_channels
    elif not names_its_sources:
        counted = channels
    elif layer.eltwise:
        counted = source_shapes[0][0]
    else:
        counted = sum(shape[0] for shape in source_shapes)
    if counted != channels:
        cause = f"the generator counts {counted} input channels, and it has {channels}."
        yield Fault(layer, "in_channels", cause, f"Set in_channels: {channels}.")


def _layer_count_faults(network: Network) -> Iterator[Fault]:
    steps = network.steps
    limit = network.capacity.layers
    hidden = 0
    if network.is_max78002:
        hidden = sum(1 for before, after in itertools.pairwise(steps) if before.operands > 1 and after.layer.avg_pool)
    if len(steps) + hidden <= limit:
        return
    counted = f"{len(steps)} layers"
    if hidden:
        counted += f" and {hidden} hidden one(s), for average pooling after an element-wise step"
    cause = f"the description has {counted}, and the chip runs {limit}."
    yield Fault(steps[limit - hidden].layer, "", cause, "Remove layers, or fuse pooling into convolutions.")


def _single_bit_faults(network: Network) -> Iterator[Fault]:
    """One bit stands for -1 and 0, or for -1 and +1 (binary weights). One switch decides that for the whole chip."""
    binary_layers: list[Layer] = []
    other_layers: list[Layer] = []
    for step in network.steps:
        if step.stored and step.stored.bits == 1:
            (binary_layers if step.stored.binary else other_layers).append(step.layer)
    if binary_layers and other_layers:
        cause = (
            f"it has 1-bit weights, and layer {binary_layers[-1].label} binary ones. The chip has one kind at a time."
        )
        yield Fault(other_layers[-1], "quantization", cause, "Set quantization: 2 in one of the two kinds.")


def _buffer_order_faults(network: Network) -> Iterator[Fault]:
    """Between a shift of the rolling buffer and the insertion of its new frame, no layer may read it."""
    pending_shift: Layer | None = None
    for layer in network.description.layers:
        if layer.buffer_insert > 1:
            yield Fault(layer, "buffer_insert", "the generator fails on more than one new frame.", "Insert one.")
        if pending_shift and BUFFER in layer.in_sequences:
            cause = f"it reads the buffer after layer {pending_shift.label} shifts it, and before a new frame is in."
            yield Fault(layer, "in_sequences", cause, "Put the layer with buffer_insert first.")
        if layer.buffer_shift:
            pending_shift = layer
        elif layer.buffer_insert:
            pending_shift = None
