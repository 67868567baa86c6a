"""The arguments of torch calls, in one form whichever way the call was written. The rules of all targets use these.

A kernel's "span" is the number of input values that it reaches across, with its dilation. "Widths" are the amounts of
padding before and after each spatial axis.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from torch import Tensor

from bittrue.conversion.float_graph import transposes
from bittrue.conversion.float_graph.nodes import Node, glue_op
from bittrue.conversion.from_torch.node_builder import NodeBuilder, Refusal
from bittrue.files.values import Shape
from bittrue.graph import ops
from bittrue.graph.ops import Widths
from bittrue.layers.arithmetic.parameters import per_axis

PoolKind = Literal["max", "avg"]


def has_padding(widths: Widths) -> bool:
    return any(before or after for before, after in widths)


def spans_of(kernel: Sequence[int], dilation: Sequence[int]) -> Shape:
    return tuple((taps - 1) * gap + 1 for taps, gap in zip(kernel, dilation))


def window_counts(sizes: Shape, widths: Widths, spans: Shape, stride: Shape) -> Shape:
    """How many windows fit along each padded axis."""
    axes = zip(sizes, widths, spans, stride)
    return tuple((before + size + after - span) // step + 1 for size, (before, after), span, step in axes)


def dim(builder: NodeBuilder, default: int | None = None) -> Any:
    """The second argument, `dim`, which torch also takes as `axis`."""
    return builder.argument(1, "dim", builder.step.kwargs.get("axis", default))


def axes_without_batch(builder: NodeBuilder, dims: Any) -> set[int]:
    """The operand's axes that a reduction names, counted from the first one after the batch's."""
    if type(dims) is int:
        dims = [dims]
    elif not isinstance(dims, tuple | list):
        dims = []
    axes = {each % (len(builder.operand.shape) + 1) - 1 for each in dims}
    if not axes or min(axes) < 0:
        raise Refusal("reduces across the inputs of a batch. Name the axes, without the first.")
    return axes


def _require_channel_axis(operand: Node, spatial_axes: int) -> None:
    if len(operand.shape) != spatial_axes + 1:
        raise Refusal("takes the batch axis for its channels. Give batches of inputs with a channel axis.")


# Element-wise calls


def limits_as_given(builder: NodeBuilder) -> tuple[Any, Any]:
    """A clamp's lower and upper limit. Each is a number, a tensor or None."""
    match builder.function:
        case "relu":
            return 0, None
        case "relu6":
            return 0, 6
        case "hardtanh":
            return builder.argument(1, "min_val", -1), builder.argument(2, "max_val", 1)
        case "clamp_min":
            return builder.argument(1, "min"), None
        case "clamp_max":
            return None, builder.argument(1, "max")
        case _:
            return builder.argument(1, "min"), builder.argument(2, "max")


def clamp_limits(builder: NodeBuilder) -> tuple[float, float] | None:
    """The lower and the upper limit, which are infinite where there is none. None if one of them is a tensor."""
    low, high = limits_as_given(builder)
    if not isinstance(low, int | float | None) or not isinstance(high, int | float | None):
        return None
    return (-math.inf if low is None else low), (math.inf if high is None else high)


def binary_operands(builder: NodeBuilder) -> tuple[Any, Any, Any]:
    """The left and right operands of arithmetic, and `alpha`, by which an addition multiplies the right one."""
    step = builder.step
    first = step.argument(0, "input")
    if builder.function in ("add", "sub") and len(step.args) == 3:  # torch's older form, add(input, alpha, other)
        return first, step.args[2], step.args[1]
    second = step.argument(1, "other")
    alpha = step.argument(2, "alpha", 1)
    if builder.function in ("rsub", "rdiv", "rtruediv"):
        return second, first, alpha
    return first, second, alpha


# Convolutions


@dataclass(frozen=True)
class ConvArguments:
    operand: Node
    weight: Tensor  # (output channels, input channels of a group, *kernel)
    bias: Tensor | None
    widths: Widths  # for a transposed convolution, what is cropped from its result; a negative amount adds zeros
    stride: Shape
    dilation: Shape
    groups: int = 1

    @property
    def spans(self) -> Shape:
        return spans_of(self.weight.shape[2:], self.dilation)


def layer_parameters(builder: NodeBuilder) -> tuple[Node, Tensor, Tensor | None]:
    """The operand, the weight and the bias."""
    operand = builder.operand
    weight = builder.parameter(1, "weight")
    assert weight is not None
    return operand, weight, builder.parameter(2, "bias")


def convolution(builder: NodeBuilder) -> ConvArguments:
    operand, weight, bias = layer_parameters(builder)
    axes = weight.ndim - 2
    _require_channel_axis(operand, axes)
    stride = per_axis(builder.argument(3, "stride", 1), axes)
    padding = builder.argument(4, "padding", 0)
    dilation = per_axis(builder.argument(5, "dilation", 1), axes)
    if padding == "same":
        widths = tuple(((span - 1) // 2, span // 2) for span in spans_of(weight.shape[2:], dilation))
        builder.note('padding "same" is written out')
    else:
        widths = tuple((side, side) for side in per_axis(0 if padding == "valid" else padding, axes))
    return ConvArguments(operand, weight, bias, widths, stride, dilation, groups=builder.argument(6, "groups", 1))


def transposed_convolution(builder: NodeBuilder) -> ConvArguments:
    """Its groups are merged into one."""
    operand, weight, bias = layer_parameters(builder)
    axes = weight.ndim - 2
    _require_channel_axis(operand, axes)
    stride = per_axis(builder.argument(3, "stride", 1), axes)
    padding = per_axis(builder.argument(4, "padding", 0), axes)
    output_padding = per_axis(builder.argument(5, "output_padding", 0), axes)
    groups = builder.argument(6, "groups", 1)
    dilation = per_axis(builder.argument(7, "dilation", 1), axes)
    outputs_first = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    cropped = tuple((side, side - extra) for side, extra in zip(padding, output_padding))
    return ConvArguments(operand, ungrouped(builder, outputs_first, groups), bias, cropped, stride, dilation)


def ungrouped(builder: NodeBuilder, weight: Tensor, groups: int) -> Tensor:
    """The weight of a convolution with one group that computes the same."""
    if groups == 1:
        return weight
    builder.note(f"its {groups} groups become one dense convolution, with zeros between them")
    blocks = weight.new_zeros(groups, len(weight) // groups, groups, *weight.shape[1:])
    for group, group_weight in enumerate(weight.chunk(groups)):
        blocks[group, :, group] = group_weight
    return blocks.flatten(2, 3).flatten(0, 1)


def in_larger_kernel(weight: Tensor, dilation: Shape, kernel: Shape, starts: Sequence[int]) -> Tensor:
    """The weight of an undilated kernel of this size, with the old taps from `starts` on and zeros elsewhere."""
    spans = spans_of(weight.shape[2:], dilation)
    old_taps = [slice(start, start + span, gap) for start, span, gap in zip(starts, spans, dilation)]
    larger = weight.new_zeros(*weight.shape[:2], *kernel)
    larger[:, :, *old_taps] = weight
    return larger


def _spatial_padding(node: Node | None) -> Widths | None:
    """The widths of a node that pads only spatial axes, and None for any other."""
    op = glue_op(node)
    return op.widths[1:] if isinstance(op, ops.Pad) and op.widths[0] == (0, 0) else None


def with_earlier_padding(builder: NodeBuilder, conv: ConvArguments) -> ConvArguments:
    """If the operand comes from a padding call, the same convolution with that padding as its own."""
    operand = conv.operand
    order = transposes.order_of(operand)
    if order:  # a channels-last model pads, and then transposes
        padding = transposes.for_transposed_operands(operand.inputs[0], order)
        if padding is not None and _spatial_padding(padding) is not None:
            operand = replace(padding, inputs=[builder.glue(ops.Transpose(order), *padding.inputs)])
    earlier = _spatial_padding(operand)
    if earlier is None:
        return conv
    widths = tuple((own[0] + more[0], own[1] + more[1]) for own, more in zip(conv.widths, earlier))
    return replace(conv, operand=operand.inputs[0], widths=widths)


# Pooling and reductions


def pool_kind(builder: NodeBuilder) -> PoolKind:
    return "max" if "max" in builder.function else "avg"


def _pooling_operand(builder: NodeBuilder) -> Node:
    _require_channel_axis(builder.operand, spatial_axes=1 if "1d" in builder.function else 2)
    return builder.operand


def pooling(builder: NodeBuilder) -> tuple[Node, Shape, Shape]:
    """The operand, the window and the stride."""
    operand = _pooling_operand(builder)
    axes = len(operand.shape) - 1
    window = builder.argument(1, "kernel_size")
    stride = builder.argument(2, "stride") or window
    return operand, per_axis(window, axes), per_axis(stride, axes)


def pooling_widths(builder: NodeBuilder, operand: Node, spans: Shape, stride: Shape) -> Widths:
    """The padding that the windows reach into, that of `ceil_mode` included."""
    paddings = per_axis(builder.argument(3, "padding", 0), len(spans))
    widths = []
    for before, size, count, span, step in zip(paddings, operand.shape[1:], builder.result_shape[1:], spans, stride):
        end_of_last_window = (count - 1) * step + span
        widths.append((before, max(end_of_last_window - before - size, 0)))
    return tuple(widths)


def adaptive_windows(size: int, count: int) -> list[range]:
    """The values that each of adaptive pooling's results is taken from, along one axis."""
    return [range(index * size // count, math.ceil((index + 1) * size / count)) for index in range(count)]


def _even_window(size: int, count: int) -> tuple[int, int] | None:
    """The length and the stride of adaptive pooling's windows along one axis, unless they differ."""
    windows = adaptive_windows(size, count)
    length = len(windows[0])
    step = windows[1].start if count > 1 else size
    is_even = step > 0 and windows == [range(index * step, index * step + length) for index in range(count)]
    return (length, step) if is_even else None


def has_even_windows(builder: NodeBuilder) -> bool:
    """Whether an ordinary pooling does the same as this adaptive one."""
    return all(map(_even_window, _pooling_operand(builder).shape[1:], builder.result_shape[1:]))


def adaptive_pooling(builder: NodeBuilder) -> tuple[Node, Shape, Shape]:
    """The operand, and the window and the stride of the ordinary pooling that does the same."""
    operand = _pooling_operand(builder)
    window = []
    stride = []
    for size, count in zip(operand.shape[1:], builder.result_shape[1:]):
        even_window = _even_window(size, count)
        if even_window is None:
            raise Refusal(f"pools {size} values to {count}, in windows that differ. Choose a size that divides {size}.")
        length, step = even_window
        window.append(length)
        stride.append(step)
    return operand, tuple(window), tuple(stride)


def window_over(operand: Node, axes: set[int]) -> Shape:
    """The pooling window that covers these axes whole."""
    if 0 in axes or len(operand.shape) > 3:
        raise Refusal("reduces across channels, and the chip pools each channel alone. Use a 1x1 convolution.")
    return tuple(size if axis in axes else 1 for axis, size in enumerate(operand.shape[1:], 1))


def read_reduction(builder: NodeBuilder, reduce: Callable[[NodeBuilder, Node, set[int]], Node]) -> Node:
    """Read `mean`, `sum`, `amax` or `max`. `reduce` adds the mean or the maximum over some axes, which it keeps."""
    operand = builder.operand
    axes = axes_without_batch(builder, dim(builder))
    order = transposes.order_of(operand)
    axes_ahead = {order[axis] for axis in axes} if order else axes
    if order and 0 not in axes_ahead:  # a channels-last model is reduced while its channels are still first
        result = builder.glue(ops.Transpose(order), reduce(builder, operand.inputs[0], axes_ahead))
    else:
        result = reduce(builder, operand, axes)
    if builder.function == "sum":
        result = builder.affine(result, gain=math.prod(operand.shape[axis] for axis in axes))
    return builder.reshape(result, builder.result_shape)
