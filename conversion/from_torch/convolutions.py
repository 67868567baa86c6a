"""Convolutions and linear maps, in the sizes that the chip has."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bittrue.conversion.float_graph import transposes
from bittrue.conversion.float_graph.nodes import KINDS, Glue, Node, Weighted
from bittrue.conversion.from_torch import first_layer
from bittrue.conversion.from_torch.node_builder import Builder, Refusal, Widths
from bittrue.files import sizes_text
from bittrue.files.values import Shape
from bittrue.graph import ops
from bittrue.layers.arithmetic.parameters import per_axis


def _parameters(build: Builder) -> tuple[Node, Tensor, Tensor | None]:
    x, weight = build.source, build.constant(1, "weight")
    assert weight is not None
    return x, weight, build.constant(2, "bias")


def linear(build: Builder) -> Node:
    x, weight, bias = _parameters(build)
    if weight.ndim != 2 or not x.shape:
        raise Refusal("is no linear map of each input's features. Use nn.Linear on a batch.")
    bias = None if bias is None else bias.expand(len(weight))
    return build.add(Weighted, [x], build.shape, kind="Linear", weight=weight, bias=bias, steps=build.steps)


def matmul(build: Builder) -> Node:
    if len(build.step.inputs) > 1:
        raise Refusal(
            "multiplies two tensors that depend on the input, and a layer's weights are fixed. Use nn.Linear."
        )
    x, weight = build.source, build.constant(1, "other")
    if weight is None or weight.ndim != 2 or not x.shape:
        raise Refusal("is no linear map of each input's features. Use nn.Linear on a batch.")
    return build.add(Weighted, [x], build.shape, kind="Linear", weight=weight.T.contiguous())


def _dense(build: Builder, weight: Tensor, groups: int) -> Tensor:
    if groups == 1:
        return weight
    build.note(f"its {groups} groups become one dense convolution, with zeros between them")
    dense = weight.new_zeros(groups, len(weight) // groups, groups, *weight.shape[1:])
    for group, block in enumerate(weight.chunk(groups)):
        dense[group, :, group] = block
    return dense.flatten(2, 3).flatten(0, 1)


def spans_of(weight: Tensor, dilation: Shape) -> Shape:
    return tuple((taps - 1) * gap + 1 for taps, gap in zip(weight.shape[2:], dilation))


def _kernel_side(build: Builder, weight: Tensor, dilation: Shape, least: int = 1) -> int:
    """The smallest of the chip's square kernels that holds this one."""
    span, kernel = max(spans_of(weight, dilation)), weight.shape[2:]
    side = min((side for side in build.device.conv2d_kernels if side >= max(span, least)), default=None)
    if side is None and max(kernel) <= max(build.device.conv2d_kernels):
        raise Refusal(
            f"has dilation {sizes_text(dilation)}, and the {build.device.name} has none in 2D. Pool first instead, "
            f"and train again.{build.device.beyond_generator('dilation')}"
        )
    if side is None:
        raise Refusal(
            f"has a {sizes_text(kernel)} kernel, and the {build.device.name} has 1x1 and 3x3. "
            f"Use 3x3 kernels and train again: a stack of {span // 2} sees as far. "
            "Only a first layer that alone reads the input may have any kernel."
        )
    if kernel != (side, side):
        build.note(f"its {sizes_text(kernel)} kernel is filled up to {side}x{side} with zeros")
    return side


def embedded(weight: Tensor, dilation: Shape, sides: Shape, leads: Sequence[int]) -> Tensor:
    """The kernel within zeros, so many taps from its start on each axis."""
    square = weight.new_zeros(*weight.shape[:2], *sides)
    square[:, :, *(slice(at, at + span, gap) for at, span, gap in zip(leads, spans_of(weight, dilation), dilation))] = (
        weight
    )
    return square


def unpadded(build: Builder, x: Node, widths: Widths) -> tuple[Node, Widths]:
    """Take over the zeros that a call just before has added."""
    late = transposes.permuted(x.inputs[0], order) if (order := transposes.order_of(x)) else None
    if order and isinstance(late, Glue) and isinstance(late.op, ops.Pad) and late.op.widths[0] == (0, 0):
        x = replace(late, inputs=[build.glue(ops.Transpose(order), *late.inputs)])
    if not (isinstance(x, Glue) and isinstance(x.op, ops.Pad) and x.op.widths[0] == (0, 0)):
        return x, widths
    return x.inputs[0], [(a + c, b + d) for (a, b), (c, d) in zip(widths, x.op.widths[1:])]


def _placed(
    sizes: Shape, widths: Widths, slack: Shape, reach: int, wanted: Sequence[range], paddings: Sequence[int]
) -> tuple[int, list[int], list[range]] | None:
    """The chip's padding, the zero taps to lead each axis with, and where the wanted results then lie."""
    for padding in paddings:
        leads = [min(spare, padding - before) for spare, (before, _) in zip(slack, widths)]
        starts = [padding - before - lead for lead, (before, _) in zip(leads, widths)]
        kept = [range(start, start + each.stop, each.step) for start, each in zip(starts, wanted)]
        if min(leads) >= 0 and all(each[-1] < size + 2 * padding - reach for each, size in zip(kept, sizes)):
            return padding, leads, kept
    return None


def _convolve(
    build: Builder, x: Node, weight: Tensor, widths: Widths, stride: Shape, dilation: Shape, shape: Shape, **fields: Any
) -> Node:
    axes, device, spans = len(stride), build.device, spans_of(weight, dilation)
    for flat, long in ((0, 1), (1, 0)) if axes == 2 and max(spans) > max(device.conv2d_kernels) else ():
        if x.shape[1 + flat] == shape[1 + flat] == spans[flat] == 1 and not any(widths[flat]):
            build.note(f"on an image of one {('row', 'column')[flat]}, it becomes a 1D convolution")
            x, geometry = build.reshape(x, (x.shape[0], x.shape[1 + long])), ((stride[long],), (dilation[long],))
            y = _convolve(build, x, weight.flatten(2), [widths[long]], *geometry, (shape[0], shape[1 + long]), **fields)
            return build.reshape(y, shape)
    paddings, longest = device.conv2d_paddings if axes == 2 else device.conv1d_paddings, max(device.conv1d_kernels)
    if axes == 2:
        span, gap = _kernel_side(build, weight, dilation), 1
    else:
        (span,), taps = spans, weight.shape[2]
        gap = dilation[0] if taps > 1 else 1
        if taps not in device.conv1d_kernels or not device.dilates(taps, gap, 0):
            raise Refusal(
                f"has a kernel of {taps} that spans {span}, and the {device.name} spans at most {longest}, "
                f"or more with {device.folded_taps} taps. Stack shorter convolutions, and train again."
            )
        if taps > device.folded_taps and gap > 1:
            build.note(f"its dilation is written out, as a kernel of {span} with zeros")
            weight, gap = embedded(weight, dilation, (span,), [0]), 1
        if span > longest or x.shape[0] > (device.padded_conv1d_channels or x.shape[0]):
            paddings = (0,)
    x, widths = unpadded(build, x, widths)
    wanted = [range(0, size * step, step) for size, step in zip(shape[1:], stride)]
    if max(stride) > 1 and span == 1 and not any(map(any, widths)):
        build.note(f"stride {sizes_text(stride)} becomes subsampling, then a convolution")
        x, wanted = build.subsample(x, wanted), [range(size) for size in shape[1:]]
    elif max(stride) > 1:
        build.note(f"stride {sizes_text(stride)} becomes a convolution, then subsampling")

    slack = tuple(span - own for own in spans)
    placed = _placed(x.shape[1:], widths, slack, span - 1, wanted, paddings)
    if placed is None:  # more padding than the layer has
        own = min(max(paddings), *(side for width in widths for side in width))
        x = build.pad(x, [(before - own, after + spare - own) for (before, after), spare in zip(widths, slack)])
        placed = own, [0] * axes, wanted
    padding, leads, kept = placed
    full = (len(weight), *(size + 2 * padding - span + 1 for size in x.shape[1:]))
    weight = embedded(weight, dilation, (span, span), leads) if axes == 2 else weight
    y = build.add(Weighted, [x], full, kind=KINDS[axes], weight=weight, padding=padding, dilation=gap, **fields)
    return build.subsample(y, kept)


def _require_batch(x: Node, axes: int) -> None:
    if len(x.shape) != axes + 1:
        raise Refusal("takes the batch axis for its channels. Give batches of inputs with a channel axis.")


def arguments(build: Builder) -> tuple[Node, Tensor, Tensor | None, Widths, Shape, Shape, int]:
    """The operand, the weight and bias, the padding, stride and dilation, and the groups."""
    (x, weight, bias), argument = _parameters(build), build.step.argument
    axes, groups, padding = weight.ndim - 2, argument(6, "groups", 1), argument(4, "padding", 0)
    _require_batch(x, axes)
    stride, dilation = per_axis(argument(3, "stride", 1), axes), per_axis(argument(5, "dilation", 1), axes)
    if padding == "same":
        widths = [((span - 1) // 2, span // 2) for span in spans_of(weight, dilation)]
        build.note('padding "same" is written out')
    else:
        widths = [(side, side) for side in per_axis(0 if padding == "valid" else padding, axes)]
    return x, weight, bias, widths, stride, dilation, groups


def convolution(build: Builder) -> Node:
    x, weight, bias, widths, stride, dilation, groups = arguments(build)
    network, depthwise = build.network, build.device.depthwise and 1 < groups == x.shape[0] == len(weight)
    nodes, notes = len(network.nodes), len(network.rewrites)
    try:
        own = weight if depthwise else _dense(build, weight, groups)
        y = _convolve(build, x, own, widths, stride, dilation, build.shape, bias=bias, depthwise=depthwise)
        if not (build.is_first and isinstance(y, Glue)):
            return y
    except Refusal:
        if not build.is_first:
            raise
    del network.nodes[nodes:], network.rewrites[notes:]
    return first_layer.laid_out(build, x, _dense(build, weight, groups), bias, widths, stride, dilation)


def transposed_arguments(build: Builder) -> tuple[Node, Tensor, Tensor | None, Shape, Shape, Shape, Shape]:
    """The operand, the dense weight with its outputs first, the bias, stride, padding, output padding and dilation."""
    (x, weight, bias), argument = _parameters(build), build.step.argument
    axes, groups = weight.ndim - 2, argument(6, "groups", 1)
    _require_batch(x, axes)
    names = {3: ("stride", 1), 4: ("padding", 0), 5: ("output_padding", 0), 7: ("dilation", 1)}
    stride, padding, extra, dilation = (per_axis(argument(at, *name), axes) for at, name in names.items())
    weight = _dense(build, weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1), groups)
    return x, weight, bias, stride, padding, extra, dilation


def transposed(build: Builder) -> Node:
    x, weight, bias, stride, padding, extra, dilation = transposed_arguments(build)
    axes = len(stride)
    if set(stride) == {1}:
        build.note("with stride 1, it is a convolution with the kernel reversed")
        sides = [span - 1 - side for span, side in zip(spans_of(weight, dilation), padding)]
        widths = [(side, side + more) for side, more in zip(sides, extra)]
        return _convolve(
            build, x, weight.flip(list(range(2, axes + 2))), widths, stride, dilation, build.shape, bias=bias
        )
    if set(stride) != {2}:
        raise Refusal(f"has stride {sizes_text(stride)}, and the chip's has stride 2. Use one for each doubling.")
    sizes = build.shape[1:]
    if axes == 1:
        build.note("it becomes a transposed convolution in 2D, of which one row is kept")
        x, weight = build.reshape(x, (x.shape[0], 1, x.shape[1])), weight.unsqueeze(2)
        padding, dilation, sizes = (0, *padding), (1, *dilation), (1, *sizes)
    side = _kernel_side(build, weight, dilation, least=3)
    slack = [side - span for span in spans_of(weight, dilation)]
    for own in reversed(build.device.conv2d_paddings):  # its padding crops the result, so the most is the best
        full = [2 * (size - own) + side - 1 for size in x.shape[1:]]
        leads = [max(own - crop, 0) for crop in padding]
        kept = [range(max(crop - own, 0), max(crop - own, 0) + size) for crop, size in zip(padding, sizes)]
        if all(lead <= spare and each.stop <= size for lead, spare, each, size in zip(leads, slack, kept, full)):
            break
    else:
        raise Refusal("its output_padding reaches past what the chip computes. Use kernel 3, padding 1 and 1 of it.")
    weight = embedded(weight, dilation, (side, side), leads)
    y = build.add(Weighted, [x], (len(weight), *full), kind="ConvTranspose2d", weight=weight, bias=bias, padding=own)
    return build.reshape(build.take(y, kept), build.shape)


def batch_norm(build: Builder) -> Node:
    x, argument = build.source, build.step.argument
    if build.step.target is torch.batch_norm:
        raise Refusal("is torch's internal form. Use nn.BatchNorm2d or F.batch_norm.")
    mean, variance = build.constant(1, "running_mean"), build.constant(2, "running_var")
    if argument(5, "training", False) or mean is None or variance is None:
        raise Refusal("normalizes by each batch's own statistics. Train it with track_running_stats=True.")
    weight, bias = build.constant(3, "weight"), build.constant(4, "bias")
    gain = torch.rsqrt(variance + argument(7, "eps", 1e-5)) * (1.0 if weight is None else weight)
    offset = (0.0 if bias is None else bias) - mean * gain
    shape = (-1, *[1] * (len(x.shape) - 1))
    return build.affine(x, gain.reshape(shape), offset.reshape(shape), normalizes=True)
