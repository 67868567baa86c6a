"""The reading rules for pooling, reductions and resizing. What TFLite cannot do in one step is done axis by axis."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from bittrue.conversion.float_graph.nodes import Node, Weighted
from bittrue.conversion.from_torch import arguments, spellings
from bittrue.conversion.from_torch.arguments import PoolKind, has_padding
from bittrue.conversion.from_torch.node_builder import NodeBuilder, Refusal
from bittrue.conversion.tflite_micro import arithmetic_rules
from bittrue.conversion.tflite_micro.functions.rules import mean_of
from bittrue.conversion.tflite_micro.nodes import add_builtin
from bittrue.files.values import Shape
from bittrue.graph import ops
from bittrue.graph.ops import Widths, same_padding
from bittrue.layers.arithmetic.parameters import per_axis
from bittrue.layers.capture.tracing import Ref, map_leaves

_MOST_WEIGHTS = 2**22  # of a linear layer along an axis


# One axis at a time


def _maxima_of_windows(builder: NodeBuilder, windows_by_axis: Sequence[Sequence[Sequence[int]]]) -> Node:
    """Along each axis, the windows are copied side by side and pooled. A shorter one repeats its first value."""
    builder.note("TFLite's pooling has no such windows, so they are copied side by side, one axis at a time")
    node = builder.operand
    for spatial_axis, windows in enumerate(windows_by_axis):
        length = max(map(len, windows))
        indices = [index for window in windows for index in (*[window[0]] * (length - len(window)), *window)]
        if indices != list(range(node.shape[spatial_axis + 1])):
            node = builder.glue(ops.Take(spatial_axis + 1, tuple(indices)), node)
        if length > 1:
            sizes = ops.resized((1,) * len(windows_by_axis), spatial_axis, length)
            node = _pool(builder, node, "max", window=sizes, stride=sizes)
    return node


def _first_results(builder: NodeBuilder, batch: Tensor, kept_axis: int | None = None) -> Tensor:
    """The call's results for these inputs of one channel, at the first position of each spatial axis but this one."""
    step = builder.step
    args, kwargs = map_leaves(lambda leaf: batch if isinstance(leaf, Ref) else leaf, (step.args, step.kwargs))
    index = [slice(None) if axis == kept_axis else 0 for axis in range(batch.ndim - 1)]
    return step.target(*args, **kwargs)[:, *index]


def _matrix_along(builder: NodeBuilder, axis: int) -> Tensor:
    """What the call does along one spatial axis, found from its results for a line of ones at each position."""
    _, *sizes = builder.operand.shape
    size = builder.operand.shape[axis]
    if size * builder.result_shape[axis] > _MOST_WEIGHTS:
        raise Refusal(f"would take a layer of {size:,} by {builder.result_shape[axis]:,} weights. Use whole factors.")
    lines = torch.eye(size).reshape(size, *ops.resized((1,) * (len(sizes) + 1), axis, size))
    return _first_results(builder, lines.expand(size, 1, *sizes), kept_axis=axis).T


def _as_linear_layers(builder: NodeBuilder) -> Node:
    """For an average or an interpolation, whose weights are a product of one factor for each spatial axis."""
    node = builder.operand
    last = len(node.shape) - 1
    matrices = [_matrix_along(builder, axis) for axis in range(1, last + 1)]
    # Each matrix also holds the other axes' factors at their first position, which must count only once.
    first_factor = _first_results(builder, torch.ones(1, 1, *node.shape[1:]))
    matrices[1:] = [matrix / first_factor for matrix in matrices[1:]]
    weight_count = 0
    for axis, matrix in enumerate(matrices, 1):
        if torch.equal(matrix, torch.eye(len(matrix))):
            continue
        swap = ops.Transpose(tuple({axis: last, last: axis}.get(each, each) for each in range(last + 1)))
        rows = builder.glue(swap, node)
        shape = (*rows.shape[:-1], len(matrix))
        layer = builder.add(Weighted, [rows], shape, kind="Linear", weight=matrix.contiguous(), role="gain")
        node = builder.glue(swap, layer)
        weight_count += matrix.numel()
    builder.note(f"TFLite has no such operator, so it is a linear layer along each axis, of {weight_count:,} weights")
    return node


# Pooling


def _pool(
    builder: NodeBuilder, operand: Node, kind: PoolKind, window: Shape, stride: Shape, widths: Widths | None = None
) -> Node:
    channels = operand.shape[0]
    sizes = operand.shape[1:]
    widths = widths or ((0, 0),) * len(window)
    if kind == "avg" and window == sizes and not has_padding(widths):
        # Average pooling keeps its input's scale. MEAN gives the result a finer one of its own.
        axes = tuple(range(1, len(operand.shape)))
        return add_builtin(builder, "MEAN", operand, shape=(channels, *[1] * len(axes)), axes=axes)
    shape = (channels, *arguments.window_counts(sizes, widths, window, stride))
    name = "MAX_POOL_2D" if kind == "max" else "AVERAGE_POOL_2D"
    return add_builtin(builder, name, operand, shape=shape, window=window, stride=stride, widths=widths)


def _max_pool(builder: NodeBuilder) -> Node:
    operand, window, stride = arguments.pooling(builder)
    dilation = per_axis(builder.argument(4, "dilation", 1), len(window))
    spans = arguments.spans_of(window, dilation)
    widths = arguments.pooling_widths(builder, operand, spans, stride)
    if spans == window:
        return _pool(builder, operand, "max", window, stride, widths)
    windows_by_axis = []
    for axis, (size, count) in enumerate(zip(operand.shape[1:], builder.result_shape[1:])):
        starts = [index * stride[axis] - widths[axis][0] for index in range(count)]
        taps = [range(start, start + spans[axis], dilation[axis]) for start in starts]
        windows = [[tap for tap in each if 0 <= tap < size] for each in taps]
        if not all(windows):
            raise Refusal("has a window that lies wholly in the padding. Pad less.")
        windows_by_axis.append(windows)
    return _maxima_of_windows(builder, windows_by_axis)


def _avg_pool(builder: NodeBuilder) -> Node:
    operand, window, stride = arguments.pooling(builder)
    widths = arguments.pooling_widths(builder, operand, window, stride)
    divisor = builder.argument(6, "divisor_override")
    if divisor or builder.argument(5, "count_include_pad", True):
        # TFLite does not count its own padding, so zeros that count are added ahead of it. What only ceil_mode
        # reaches into does not count in torch either, unless the divisor is fixed.
        counted = tuple((before, after if divisor else min(before, after)) for before, after in widths)
        if has_padding(counted):
            operand = builder.glue(ops.Pad(((0, 0), *counted)), operand)
        widths = tuple((0, after - added) for (_, after), (_, added) in zip(widths, counted))
    if has_padding(widths) and widths != same_padding(operand.shape[1:], window, stride):
        return _as_linear_layers(builder)
    mean = _pool(builder, operand, "avg", window, stride, widths)
    return builder.affine(mean, gain=math.prod(window) / divisor) if divisor else mean


def _adaptive_pool(builder: NodeBuilder) -> Node:
    kind = arguments.pool_kind(builder)
    if arguments.has_even_windows(builder):
        operand, window, stride = arguments.adaptive_pooling(builder)
        return _pool(builder, operand, kind, window, stride)
    if kind == "avg":
        return _as_linear_layers(builder)
    windows_by_axis = map(arguments.adaptive_windows, builder.operand.shape[1:], builder.result_shape[1:])
    return _maxima_of_windows(builder, list(windows_by_axis))


# Reductions


def _maximum_over(builder: NodeBuilder, operand: Node, axes: set[int]) -> Node:
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(operand.shape))
    return add_builtin(builder, "REDUCE_MAX", operand, shape=shape, axes=tuple(sorted(axes)))


def _reduce(builder: NodeBuilder, operand: Node, axes: set[int]) -> Node:
    if "max" in builder.function:
        return _maximum_over(builder, operand, axes)
    if "min" in builder.function:
        return builder.affine(_maximum_over(builder, builder.affine(operand, gain=-1.0), axes), gain=-1.0)
    return mean_of(builder, operand, axes)


def _reduction(builder: NodeBuilder) -> Node:
    takes_two_tensors = isinstance(builder.argument(1, "other"), Ref | Tensor)  # as torch.max can
    return arithmetic_rules.extremum(builder) if takes_two_tensors else arguments.read_reduction(builder, _reduce)


# Resizing


def _resize_bilinear(builder: NodeBuilder, align_corners: bool = False, half_pixel_centres: bool = False) -> Node:
    """A sequence is an image of one row."""
    channels, *sizes = builder.operand.shape
    one_row = (1,) if len(sizes) == 1 else ()
    image = builder.reshape(builder.operand, (channels, *one_row, *sizes))
    size = (*one_row, *builder.result_shape[1:])
    coordinates = {"align_corners": align_corners, "half_pixel_centres": half_pixel_centres}
    resized = add_builtin(builder, "RESIZE_BILINEAR", image, shape=(channels, *size), size=size, **coordinates)
    return builder.reshape(resized, builder.result_shape)


def _interpolate(builder: NodeBuilder) -> Node:
    """The mode "nearest" only copies values, and is read as glue."""
    factors = torch.as_tensor(builder.argument(2, "scale_factor") or 1.0).double()
    sizes = factors * torch.tensor(builder.operand.shape[1:])
    is_bilinear = builder.argument(3, "mode") in ("linear", "bilinear") and not builder.argument(6, "antialias")
    if not is_bilinear or (sizes != sizes.round()).any():
        return _as_linear_layers(builder)
    align_corners = bool(builder.argument(4, "align_corners"))
    return _resize_bilinear(builder, align_corners, half_pixel_centres=not align_corners)


RULES = spellings.by_name(
    {
        spellings.MAX_POOLING: _max_pool,
        spellings.AVERAGE_POOLING: _avg_pool,
        spellings.ADAPTIVE_POOLING: _adaptive_pool,
        (*spellings.REDUCTION, "amin", "min"): _reduction,
        ("interpolate",): _interpolate,
        ("interpolate_from_corner",): _resize_bilinear,
    }
)
