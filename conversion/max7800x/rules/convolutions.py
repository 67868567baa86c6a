"""Convolutions in the geometries that the chip has: stride 1, the same padding on all sides, and 1x1 or 3x3 in 2D.

A smaller kernel is filled up with zeros. Where those zeros go shifts the result, which makes up for uneven padding.
The chip's result then holds all wanted values, and the others, such as those that a stride skips, are dropped.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from bittrue.conversion.float_graph.nodes import KIND_BY_SPATIAL_AXES, Glue, Node, Weighted
from bittrue.conversion.from_torch import arguments
from bittrue.conversion.from_torch.arguments import ConvArguments
from bittrue.conversion.from_torch.node_builder import NodeBuilder, Refusal
from bittrue.conversion.max7800x.rules import first_layer, long_padding, spatial
from bittrue.conversion.max7800x.rules.spatial import device_of
from bittrue.files import sizes_text
from bittrue.files.values import Shape


class _Alignment(NamedTuple):
    """How the chip's convolution lines up with the wanted one."""

    padding: int  # of the chip's layer
    leading_zeros: list[int]  # for each axis, the taps that are added ahead of the kernel
    kept: list[range]  # for each axis, where the wanted values lie in the chip's result


def convolution(builder: NodeBuilder) -> Node:
    conv = arguments.convolution(builder)
    graph = builder.graph
    is_depthwise = device_of(builder).depthwise and 1 < conv.groups == conv.operand.shape[0] == len(conv.weight)
    node_count = len(graph.nodes)
    rewrite_count = len(graph.rewrites)
    try:
        result = _convolve(builder, conv if is_depthwise else _ungrouped(builder, conv), builder.result_shape)
    except Refusal:
        if not builder.is_first_layer:
            raise
    else:
        needs_glue = isinstance(result, Glue)
        if not (builder.is_first_layer and needs_glue):
            return result
    # A first layer has a better way. Take back what the attempt has added.
    del graph.nodes[node_count:]
    del graph.rewrites[rewrite_count:]
    return first_layer.on_rearranged_input(builder, _ungrouped(builder, conv))


def _ungrouped(builder: NodeBuilder, conv: ConvArguments) -> ConvArguments:
    return replace(conv, weight=arguments.ungrouped(builder, conv.weight, conv.groups), groups=1)


def _convolve(builder: NodeBuilder, conv: ConvArguments, shape: Shape) -> Node:
    """Add the nodes for a convolution whose result has this shape. If it has groups, it must be depthwise."""
    device = device_of(builder)
    axes = len(conv.stride)
    if axes == 2:
        as_sequence = _as_conv1d(builder, conv, shape)
        if as_sequence is not None:
            return as_sequence
        span = _square_kernel_side(builder, conv)
        paddings = [padding for padding in device.conv2d_paddings if padding < span]  # the generator takes no more
        conv = arguments.with_earlier_padding(builder, conv)
    else:
        padded = arguments.with_earlier_padding(builder, conv)
        if long_padding.choose_conv2d_and_advise(builder, padded, shape):
            return _as_conv2d(builder, padded, shape)
        conv = _with_supported_1d_kernel(builder, padded)
        (span,) = conv.spans
        paddings = long_padding.conv1d_paddings(device, conv.operand.shape[0], span)

    operand = conv.operand
    wanted = [range(0, size * step, step) for size, step in zip(shape[1:], conv.stride)]  # of a result with stride 1
    if max(conv.stride) > 1 and span == 1 and not arguments.has_padding(conv.widths):
        builder.note(f"stride {sizes_text(conv.stride)} becomes subsampling, then a convolution")
        operand = spatial.subsample(builder, operand, wanted)
        wanted = [range(size) for size in shape[1:]]
    elif max(conv.stride) > 1:
        builder.note(f"stride {sizes_text(conv.stride)} becomes a convolution, then subsampling")

    alignment = _align(conv, operand.shape[1:], span, wanted, paddings)
    if alignment is None:  # the layer cannot pad that much, so the rest is added ahead of it
        own_padding = min(max(paddings), *(side for width in conv.widths for side in width))
        rest = tuple(
            (before - own_padding, after - own_padding + span - old_span)
            for (before, after), old_span in zip(conv.widths, conv.spans)
        )
        operand = spatial.pad(builder, operand, rest)
        alignment = _Alignment(own_padding, leading_zeros=[0] * axes, kept=wanted)

    weight = conv.weight
    if axes == 2:
        weight = arguments.in_larger_kernel(weight, conv.dilation, (span, span), alignment.leading_zeros)
    full_shape = (len(weight), *(size + 2 * alignment.padding - span + 1 for size in operand.shape[1:]))
    layer = builder.add(
        Weighted,
        [operand],
        full_shape,
        kind=KIND_BY_SPATIAL_AXES[axes],
        weight=weight,
        bias=conv.bias,
        padding=alignment.padding,
        dilation=1 if axes == 2 else conv.dilation[0],
        depthwise=conv.groups > 1,
    )
    return spatial.subsample(builder, layer, alignment.kept)


def _as_conv1d(builder: NodeBuilder, conv: ConvArguments, shape: Shape) -> Node | None:
    """A 2D kernel that is too long for the chip may be on an image of one row or column. A Conv1d has longer ones."""
    if max(conv.spans) <= max(device_of(builder).conv2d_kernels):
        return None
    channels, *sizes = conv.operand.shape
    for flat_axis, line in enumerate(("row", "column")):
        is_flat = sizes[flat_axis] == shape[1 + flat_axis] == conv.spans[flat_axis] == 1
        if not is_flat or any(conv.widths[flat_axis]):
            continue
        builder.note(f"on an image of one {line}, it becomes a 1D convolution")
        axis = 1 - flat_axis
        conv1d = replace(
            conv,
            operand=builder.reshape(conv.operand, (channels, sizes[axis])),
            weight=conv.weight.flatten(2),
            widths=(conv.widths[axis],),
            stride=(conv.stride[axis],),
            dilation=(conv.dilation[axis],),
        )
        return builder.reshape(_convolve(builder, conv1d, (shape[0], shape[1 + axis])), shape)
    return None


def _as_conv2d(builder: NodeBuilder, conv: ConvArguments, shape: Shape) -> Node:
    """A dilated Conv1d, as a Conv2d on an image whose rows are as long as the dilation.

    The taps then lie below each other, and the padding is whole rows, which a Conv2d has.
    """
    channels, length = conv.operand.shape
    (row_length,) = conv.dilation
    ((before, after),) = conv.widths
    missing = -length % row_length
    builder.note(f"it becomes a 2D convolution on rows of {row_length}, which has its padding")
    whole_rows = spatial.pad(builder, conv.operand, ((0, missing),))
    conv2d = replace(
        conv,
        operand=builder.reshape(whole_rows, (channels, (length + missing) // row_length, row_length)),
        weight=conv.weight.unsqueeze(3),
        widths=((before // row_length, after // row_length), (0, 0)),
        stride=(1, 1),
        dilation=(1, 1),
    )
    result_length = shape[1] + missing
    image = _convolve(builder, conv2d, (shape[0], result_length // row_length, row_length))
    return spatial.take(builder, builder.reshape(image, (shape[0], result_length)), [range(shape[1])])


def _square_kernel_side(builder: NodeBuilder, conv: ConvArguments, least: int = 1) -> int:
    """The side of the smallest of the chip's square kernels that holds this one."""
    device = device_of(builder)
    kernel = conv.weight.shape[2:]
    span = max(conv.spans)
    side = min((side for side in device.conv2d_kernels if side >= max(span, least)), default=None)
    if side is None and max(kernel) <= max(device.conv2d_kernels):
        raise Refusal(
            f"has dilation {sizes_text(conv.dilation)}, and the {device.name} has none in 2D. Pool first instead, "
            f"and train again.{device.beyond_generator('dilation')}"
        )
    if side is None:
        raise Refusal(
            f"has a {sizes_text(kernel)} kernel, and the {device.name} has 1x1 and 3x3. "
            f"Use 3x3 kernels and train again: a stack of {span // 2} sees as far. "
            "Only a first layer that alone reads the input may have any kernel."
        )
    if kernel != (side, side):
        builder.note(f"its {sizes_text(kernel)} kernel is filled up to {side}x{side} with zeros")
    return side


def _with_supported_1d_kernel(builder: NodeBuilder, conv: ConvArguments) -> ConvArguments:
    """The chip dilates only kernels of a few taps. In longer ones, the dilation is written out."""
    device = device_of(builder)
    (span,) = conv.spans
    taps = conv.weight.shape[2]
    dilation = conv.dilation[0] if taps > 1 else 1
    if taps not in device.conv1d_kernels or not device.dilates(taps, dilation, 0):
        raise Refusal(
            f"has a kernel of {taps} that spans {span}, and the {device.name} spans at most "
            f"{max(device.conv1d_kernels)}, or more with {device.folded_taps} taps. Stack shorter convolutions, and "
            "train again."
        )
    # The generator wants the padding to be less than the number of taps, however far apart they are.
    padding = min(max(conv.widths[0]), max(long_padding.conv1d_paddings(device, conv.operand.shape[0], span)))
    if dilation > 1 and (taps > device.folded_taps or taps <= padding):
        builder.note(f"its dilation is written out, as a kernel of {span} with zeros")
        return replace(conv, weight=arguments.in_larger_kernel(conv.weight, conv.dilation, (span,), [0]), dilation=(1,))
    return replace(conv, dilation=(dilation,))


def _align(
    conv: ConvArguments, sizes: Shape, span: int, wanted: Sequence[range], paddings: Sequence[int]
) -> _Alignment | None:
    """The first of the chip's paddings with which a kernel of this span gives all the wanted values, if one does."""
    for padding in paddings:
        alignment = _Alignment(padding, leading_zeros=[], kept=[])
        for size, (before, _), old_span, positions in zip(sizes, conv.widths, conv.spans, wanted):
            # Surplus padding shifts the result. Zeros ahead of the kernel shift it back, as far as there is room.
            surplus = padding - before
            leading_zeros = min(span - old_span, surplus)
            shift = surplus - leading_zeros
            kept = range(shift, shift + positions.stop, positions.step)
            result_size = size + 2 * padding - span + 1
            if surplus < 0 or kept[-1] >= result_size:
                break
            alignment.leading_zeros.append(leading_zeros)
            alignment.kept.append(kept)
        else:
            return alignment
    return None


def transposed_convolution(builder: NodeBuilder) -> Node:
    """The chip's has a 3x3 kernel and stride 2."""
    conv = arguments.transposed_convolution(builder)
    if set(conv.stride) == {1}:
        builder.note("with stride 1, it is a convolution with the kernel reversed")
        widths = tuple((span - 1 - before, span - 1 - after) for span, (before, after) in zip(conv.spans, conv.widths))
        reversed_weight = conv.weight.flip(list(range(2, conv.weight.ndim)))
        return _convolve(builder, replace(conv, weight=reversed_weight, widths=widths), builder.result_shape)
    if set(conv.stride) != {2}:
        raise Refusal(f"has stride {sizes_text(conv.stride)}, and the chip's has stride 2. Use one for each doubling.")

    wanted_sizes = builder.result_shape[1:]
    if len(conv.stride) == 1:
        builder.note("it becomes a transposed convolution in 2D, of which one row is kept")
        channels, length = conv.operand.shape
        conv = replace(
            conv,
            operand=builder.reshape(conv.operand, (channels, 1, length)),
            weight=conv.weight.unsqueeze(2),
            widths=((0, 0), *conv.widths),
            stride=(2, 2),
            dilation=(1, *conv.dilation),
        )
        wanted_sizes = (1, *wanted_sizes)

    side = _square_kernel_side(builder, conv, least=3)
    for padding in reversed(device_of(builder).conv2d_paddings):  # padding crops the result, so the most is the best
        full_sizes = [2 * (size - padding) + side - 1 for size in conv.operand.shape[1:]]
        # If the chip crops more than is wanted, zeros ahead of the kernel make up for it. If less, glue crops the rest.
        leading_zeros = [max(padding - cropped, 0) for cropped, _ in conv.widths]
        starts = [max(cropped - padding, 0) for cropped, _ in conv.widths]
        kept = [range(start, start + size) for start, size in zip(starts, wanted_sizes)]
        kernel_fits = all(zeros + span <= side for zeros, span in zip(leading_zeros, conv.spans))
        result_suffices = all(positions.stop <= size for positions, size in zip(kept, full_sizes))
        if kernel_fits and result_suffices:
            break
    else:
        raise Refusal("its output_padding reaches past what the chip computes. Use kernel 3, padding 1 and 1 of it.")

    weight = arguments.in_larger_kernel(conv.weight, conv.dilation, (side, side), leading_zeros)
    full_shape = (len(weight), *full_sizes)
    layer = builder.add(
        Weighted, [conv.operand], full_shape, kind="ConvTranspose2d", weight=weight, bias=conv.bias, padding=padding
    )
    return builder.reshape(spatial.take(builder, layer, kept), builder.result_shape)
