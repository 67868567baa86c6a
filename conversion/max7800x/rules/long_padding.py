"""Choosing how to pad a Conv1d by more than the chip does, as dilated convolutions ask for.

Identity convolutions can add the zeros, two at a layer. Or the convolution becomes a 2D one on an image whose rows are
as long as the dilation, for which the sequence must first be filled up to whole rows.
"""

import math

from bittrue.conversion.from_torch.arguments import ConvArguments
from bittrue.conversion.from_torch.node_builder import NodeBuilder, function_name
from bittrue.conversion.max7800x.diagonal import can_pad_conv1d
from bittrue.conversion.max7800x.rules.spatial import device_of
from bittrue.files.values import Shape
from bittrue.targets.max7800x.devices import Device

_ADDED_BY_A_LAYER = 2
_CROPPED_BY_A_LAYER = 8
_FEW_LAYERS = 6
_CROPS = ("getitem", "narrow", "index_select")


def conv1d_paddings(device: Device, channels: int, span: int) -> list[int]:
    """The paddings that a Conv1d can have itself. The generator takes only those that are less than the kernel."""
    if not can_pad_conv1d(channels, device.padded_conv1d_channels) or span > max(device.conv1d_kernels):
        return [0]
    return [padding for padding in device.conv1d_paddings if padding < span]


def _is_cropped_to(builder: NodeBuilder, length: int) -> bool:
    """Whether the model crops the call's result to this length or less, perhaps after an activation, as a TCN does."""
    step = builder.step
    shape = step.outputs[0].shape
    while len(readers := builder.readers_of(step)) == 1:
        (step,) = readers
        new_shape = step.outputs[0].shape
        if function_name(step) in _CROPS:
            return new_shape[:-1] == shape[:-1] and new_shape[-1] <= length
        if new_shape != shape or len(step.inputs) > 1 or "conv" in step.name:
            break
    return False


def choose_conv2d_and_advise(builder: NodeBuilder, conv: ConvArguments, shape: Shape) -> bool:
    """Whether a Conv2d takes fewer layers than a Conv1d. Where either is costly, advise on a better length.

    `shape` is that of the result.
    """
    device = device_of(builder)
    channels, length = conv.operand.shape
    (dilation,) = conv.dilation
    (span,) = conv.spans
    (widths,) = conv.widths
    taps = conv.weight.shape[2]
    pads_whole_rows = all(width % dilation == 0 and width < span for width in widths)
    has_such_a_form = conv.stride == (1,) and 1 < taps <= device.folded_taps and pads_whole_rows and shape[1] >= length
    own_padding = max(conv1d_paddings(device, channels, span))
    if builder.is_first_layer or not has_such_a_form or max(widths) <= own_padding:  # encode pads a first layer's input
        return False

    missing = -length % dilation
    if missing:
        advice = f"its padding costs fewer layers on a length that is a multiple of its dilation, {dilation}"
        builder.graph.advise(builder.origin, advice)
    if not can_pad_conv1d(channels, device.padded_conv1d_channels):
        return not missing

    layers_as_conv1d = math.ceil(sum(max(width - own_padding, 0) for width in widths) / _ADDED_BY_A_LAYER)
    layers_as_conv2d = math.ceil(missing / _ADDED_BY_A_LAYER) + math.ceil(missing / _CROPPED_BY_A_LAYER)
    if shape[1] > length and not _is_cropped_to(builder, length):  # the chip cannot unfold the 2D form's longer result
        if layers_as_conv1d <= _FEW_LAYERS:
            return False
        builder.graph.advise(builder.origin, "its result must be cropped to the length of its input, or less")
    return layers_as_conv2d < layers_as_conv1d
