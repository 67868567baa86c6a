"""Pooling and reductions as the chip has them: without padding, with one stride, and with a limited window."""

import math

from bittrue.conversion.float_graph.nodes import Node, is_nonnegative
from bittrue.conversion.from_torch import arguments
from bittrue.conversion.from_torch.arguments import PoolKind, has_padding
from bittrue.conversion.from_torch.node_builder import NodeBuilder, Refusal
from bittrue.conversion.max7800x.rules import spatial
from bittrue.conversion.max7800x.rules.spatial import device_of
from bittrue.files import sizes_text
from bittrue.files.values import Shape
from bittrue.graph import ops
from bittrue.graph.ops import Widths
from bittrue.layers.arithmetic.parameters import per_axis
from bittrue.targets.max7800x.devices import Device


def max_pool(builder: NodeBuilder) -> Node:
    device = device_of(builder)
    node, window, stride = arguments.pooling(builder)
    dilation = per_axis(builder.argument(4, "dilation", 1), len(window))
    spans = arguments.spans_of(window, dilation)
    is_dilated = spans != window
    if is_dilated and max(dilation) > device.pool_dilation:
        raise Refusal(
            f"has dilation {max(dilation)}, and the {device.name} has up to {device.pool_dilation}. Pool without it."
        )

    # torch pads with minus infinity. Any value that cannot win a window does as well.
    widths = arguments.pooling_widths(builder, node, spans, stride)
    if has_padding(widths) and is_nonnegative(node):
        builder.note("as no value is negative, it is padded with zeros")
        node = _pad_with_zeros(builder, node, widths, spans, stride)
    elif has_padding(widths):
        if is_dilated:
            raise Refusal("has both padding and dilation, on values that may be negative. Put a ReLU before it.")
        builder.note("it is padded by repeating the edges")
        positions = [
            [0] * before + list(range(size)) + [size - 1] * after
            for (before, after), size in zip(widths, node.shape[1:])
        ]
        node = spatial.take(builder, node, positions)

    if not is_dilated:
        return _pool(builder, node, "max", window, stride)
    if max(window) > max(device.pool_windows["Max"]):
        raise Refusal(f"has a dilated window of {window}, which is past the chip's. Use a smaller one.")
    return _pool_in_one_stage(builder, node, ops.Pool("max", window, stride, dilation))


def avg_pool(builder: NodeBuilder) -> Node:
    operand, window, stride = arguments.pooling(builder)
    widths = arguments.pooling_widths(builder, operand, window, stride)
    divisor = builder.argument(6, "divisor_override")
    ignores_padding = has_padding(widths) and not builder.argument(5, "count_include_pad", True)
    reaches_past_padding = any(after > before for before, after in widths)  # as with ceil_mode
    if not divisor and (ignores_padding or reaches_past_padding):
        raise Refusal(
            "averages fewer values at the edges, and the chip's windows are whole. Drop ceil_mode and padding."
        )
    padded = _pad_with_zeros(builder, operand, widths, window, stride)
    mean = _pool(builder, padded, "avg", window, stride)
    return builder.affine(mean, gain=math.prod(window) / divisor) if divisor else mean


def adaptive_pool(builder: NodeBuilder) -> Node:
    operand, window, stride = arguments.adaptive_pooling(builder)
    return _as_pooling(builder, operand, window, stride)


def reduction(builder: NodeBuilder) -> Node:
    if len(builder.step.inputs) > 1:
        raise Refusal("takes the larger of two tensors, and the chip only adds or subtracts them. Use a sum.")
    return arguments.read_reduction(builder, _reduce)


def _reduce(builder: NodeBuilder, operand: Node, axes: set[int]) -> Node:
    window = arguments.window_over(operand, axes)
    return _as_pooling(builder, operand, window, stride=window)


def _as_pooling(builder: NodeBuilder, operand: Node, window: Shape, stride: Shape) -> Node:
    builder.note(f"it becomes pooling with a window of {sizes_text(window)}")
    return _pool(builder, operand, arguments.pool_kind(builder), window, stride)


def _pad_with_zeros(builder: NodeBuilder, operand: Node, widths: Widths, spans: Shape, stride: Shape) -> Node:
    """The chip pads both sides alike. More zeros at the end do no harm, as long as they start no further window."""
    even_widths = tuple((before, max(before, after)) for before, after in widths)
    is_harmless = arguments.window_counts(operand.shape[1:], even_widths, spans, stride) == builder.result_shape[1:]
    return spatial.pad(builder, operand, even_widths if is_harmless else widths)


def _pool_in_one_stage(builder: NodeBuilder, operand: Node, op: ops.Pool) -> Node:
    """With a stride that the chip lacks, it pools with stride 1, and glue picks the wanted results."""
    axes = len(op.window)
    counts = op.infer(ops.Value(operand.shape)).shape[1:]
    # The chip has one stride for both axes. An axis with a single result takes any.
    strides = {step for step, count in zip(op.stride, counts) if count > 1} or {max(op.window)}
    if len(strides) == 1 and max(strides) in device_of(builder).pool_strides[op.kind.title()]:
        chip_stride = max(strides)
        kept = [range(count) for count in counts]
    elif _pools_groups_of_columns(device_of(builder), operand, op):
        return _pool_groups_of_columns(builder, operand, op)
    else:
        chip_stride = 1
        kept = [range(0, count * step, step) for count, step in zip(counts, op.stride)]
    pooled = spatial.pool(builder, operand, ops.Pool(op.kind, op.window, (chip_stride,) * axes, op.dilation))
    return spatial.take(builder, pooled, kept)


def _pools_groups_of_columns(device: Device, operand: Node, op: ops.Pool) -> bool:
    """Whether the windows cover each row without overlap, and an image with a row for each is within the limits."""
    if len(op.window) != 2 or op.dilation != (1, 1) or device.capacity is None:
        return False
    _, rows, columns = operand.shape
    width = op.window[1]
    is_separable = op.kind == "max" or op.window[0] == 1  # an average in two stages would round twice
    covers_rows = op.stride == (1, width) and columns % width == 0
    return is_separable and covers_rows and rows * columns // width <= device.capacity.side


def _pool_groups_of_columns(builder: NodeBuilder, operand: Node, op: ops.Pool) -> Node:
    """Pool with a stride along the columns alone. Each group of columns is read as a row, which needs no stride."""
    builder.note("its stride differs between the axes, so each window is read as a row, which costs a layer")
    height, width = op.window
    ones = (1, 1)
    if height > 1:
        operand = spatial.pool(builder, operand, ops.Pool(op.kind, (height, 1), ones, ones), suffix="_rows")
    channels, rows, columns = operand.shape
    windows = builder.reshape(operand, (channels, rows * columns // width, width))
    pooled = spatial.pool(builder, windows, ops.Pool(op.kind, (1, width), ones, ones))
    return builder.reshape(pooled, (channels, rows, columns // width))


def _largest_divisor(number: int, limit: int) -> int:
    return max(size for size in range(1, limit + 1) if number % size == 0)


def _pool(builder: NodeBuilder, operand: Node, kind: PoolKind, window: Shape, stride: Shape) -> Node:
    """Pool with a window of any size. A large one is split: first blocks are pooled, and then the blocks' results."""
    limit = max(device_of(builder).pool_windows[kind.title()])
    ones = (1,) * len(window)
    if window == stride == ones:
        return operand
    if max(window) <= limit:
        return _pool_in_one_stage(builder, operand, ops.Pool(kind, window, stride, ones))
    builder.note(f"a window past {limit} is pooled in stages, which costs a layer")

    # On an axis with only one window, the stride has no effect, so it may as well be the window.
    has_one_window = [size - span < step for size, span, step in zip(operand.shape[1:], window, stride)]
    stride = tuple(span if single else step for span, step, single in zip(window, stride, has_one_window))
    needs_one_stage = [single and span <= limit for span, single in zip(window, has_one_window)]
    # A block must divide both the window and the stride. One size for all axes spares glue.
    largest_blocks = [math.gcd(span, step) for span, step in zip(window, stride)]
    to_split = [block for block, is_done in zip(largest_blocks, needs_one_stage) if not is_done]
    common_block = _largest_divisor(math.gcd(*to_split), limit)
    if common_block == 1 and kind == "max":
        return _max_of_overlapping_windows(builder, operand, window, stride, has_one_window, limit)
    if common_block == 1 and window == operand.shape[1:]:
        return _mean_with_added_zeros(builder, operand, limit)

    blocks = []
    for span, largest_block, is_done in zip(window, largest_blocks, needs_one_stage):
        if is_done:
            blocks.append(span)
        elif common_block > 1:
            blocks.append(common_block)
        else:
            blocks.append(_largest_divisor(largest_block, limit))
    if any(block == 1 and span > limit for block, span in zip(blocks, window)):
        raise Refusal(f"averages windows of {window}, which do not split into parts of up to {limit}. Change the size.")
    pooled_blocks = _pool(builder, operand, kind, window=tuple(blocks), stride=tuple(blocks))
    window_in_blocks = tuple(span // block for span, block in zip(window, blocks))
    stride_in_blocks = tuple(step // block for step, block in zip(stride, blocks))
    return _pool(builder, pooled_blocks, kind, window_in_blocks, stride_in_blocks)


def _max_of_overlapping_windows(
    builder: NodeBuilder, operand: Node, window: Shape, stride: Shape, has_one_window: list[bool], limit: int
) -> Node:
    """A maximum may see a value twice, so a first stage with stride 1 can shorten the window to one that splits."""
    ones = (1,) * len(window)
    first_window = tuple(
        span % limit + 1 if single and span > limit else min(span, limit)  # the first leaves a multiple of the limit
        for span, single in zip(window, has_one_window)
    )
    if first_window == ones:
        first_window = tuple(min(span, limit) for span in window)
    first_stage = _pool(builder, operand, "max", first_window, stride=ones)
    remaining_window = tuple(span - covered + 1 for span, covered in zip(window, first_window))
    return _pool(builder, first_stage, "max", remaining_window, stride)


def _mean_with_added_zeros(builder: NodeBuilder, operand: Node, limit: int) -> Node:
    """The mean of all pixels, where the sizes do not split into blocks. Zeros are added, and a factor undoes them."""
    sizes = operand.shape[1:]

    def zeros_to_add(block: int) -> list[int]:
        return [-size % block if size > limit else 0 for size in sizes]

    blocks_for_two_stages = [block for block in range(2, limit + 1) if block * limit >= max(sizes)]
    best_block = min(blocks_for_two_stages or [limit], key=lambda block: sum(zeros_to_add(block)))
    widths = tuple((zeros // 2, zeros - zeros // 2) for zeros in zeros_to_add(best_block))
    padded = spatial.pad(builder, operand, widths)
    mean = _pool(builder, padded, "avg", window=padded.shape[1:], stride=padded.shape[1:])
    return builder.affine(mean, gain=math.prod(padded.shape[1:]) / math.prod(sizes))
