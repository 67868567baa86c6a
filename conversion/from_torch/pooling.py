"""Pooling in all its spellings, as windows that the chip has."""

import math
from collections.abc import Callable
from typing import Literal

from bittrue.conversion.float_graph import transposes
from bittrue.conversion.float_graph.nodes import Node, is_nonnegative
from bittrue.conversion.from_torch.node_builder import Builder, Refusal, Widths
from bittrue.files import sizes_text
from bittrue.files.values import Shape
from bittrue.graph import ops
from bittrue.layers.arithmetic.parameters import per_axis

Kind = Literal["max", "avg"]


def _one_stage(build: Builder, x: Node, op: ops.Pool) -> Node:
    """The chip has one stride for both axes, but an axis with a single result takes any."""
    counts, axes = op.infer(ops.Value(x.shape)).shape[1:], len(op.window)
    steps = {step for step, count in zip(op.stride, counts) if count > 1} or {max(op.window)}
    whole = ops.Pool(op.kind, op.window, (max(steps),) * axes, op.dilation)
    if len(steps) == 1 and max(steps) in build.device.pool_strides[op.kind.title()]:
        return build.take(build.pool(x, whole), [range(count) for count in counts])
    dense = build.pool(x, ops.Pool(op.kind, op.window, (1,) * axes, op.dilation))
    return build.take(dense, [range(0, count * step, step) for count, step in zip(counts, op.stride)])


def _windows(build: Builder, x: Node, kind: Kind, window: Shape, stride: Shape) -> Node:
    most, ones = max(build.device.pool_windows[kind.title()]), (1,) * len(window)
    if window == stride == ones:
        return x
    if max(window) <= most:
        return _one_stage(build, x, ops.Pool(kind, window, stride, ones))
    build.note(f"a window past {most} is pooled in stages, which costs a layer")
    # A window of whole blocks is a window over the blocks' results. One that is alone on its axis has no stride.
    alone = [size - span < step for size, span, step in zip(x.shape[1:], window, stride)]
    stride = tuple(span if single else step for span, step, single in zip(window, stride, alone))
    done = [single and span <= most for span, single in zip(window, alone)]
    grains = [math.gcd(span, step) for span, step in zip(window, stride)]

    def divisor(grain: int) -> int:
        return max(size for size in range(1, most + 1) if grain % size == 0)

    common = divisor(math.gcd(*(grain for grain, finished in zip(grains, done) if not finished)))
    if common == 1 and kind == "max":  # windows may overlap, as a maximum does not count its values
        first = tuple(
            span % most + 1 if single and span > most else min(span, most) for span, single in zip(window, alone)
        )
        first = first if first != ones else tuple(min(span, most) for span in window)
        rest = tuple(span - part + 1 for span, part in zip(window, first))
        return _windows(build, _windows(build, x, kind, first, ones), kind, rest, stride)
    if common == 1 and window == x.shape[1:]:
        return _padded_mean(build, x, most)
    block = tuple(
        span if finished else common if common > 1 else divisor(grain)
        for span, grain, finished in zip(window, grains, done)
    )
    if any(part == 1 and span > most for part, span in zip(block, window)):
        raise Refusal(f"averages windows of {window}, which do not split into parts of up to {most}. Change the size.")
    rest, steps = (tuple(size // part for size, part in zip(sizes, block)) for sizes in (window, stride))
    return _windows(build, _windows(build, x, kind, block, block), kind, rest, steps)


def _padded_mean(build: Builder, x: Node, most: int) -> Node:
    """The mean of everything, where the sizes do not split: zeros are added, and made up for by a factor."""
    sizes = x.shape[1:]
    blocks = [size for size in range(2, most + 1) if size * most >= max(sizes)] or [most]
    block = min(blocks, key=lambda block: sum(-size % block for size in sizes if size > most))
    extra = [-size % block if size > most else 0 for size in sizes]
    x = build.pad(x, [(more // 2, more - more // 2) for more in extra])
    mean = _windows(build, x, "avg", x.shape[1:], x.shape[1:])
    return build.affine(mean, math.prod(x.shape[1:]) / math.prod(sizes))


def _spatial(build: Builder, axes: int) -> Node:
    if len(build.source.shape) != axes + 1:
        raise Refusal("takes the batch axis for its channels. Give batches of inputs with a channel axis.")
    return build.source


def widths_of(build: Builder, x: Node, spans: Shape, stride: Shape) -> Widths:
    """The padding that the windows reach into, that of `ceil_mode` included."""
    before = per_axis(build.step.argument(3, "padding", 0), len(spans))
    reach = [(count - 1) * step + span for count, step, span in zip(build.shape[1:], stride, spans)]
    return [(side, max(end - side - size, 0)) for side, end, size in zip(before, reach, x.shape[1:])]


def window_of(build: Builder) -> tuple[Node, Shape, Shape]:
    axes, window = 1 if "1d" in build.function else 2, build.step.argument(1, "kernel_size")
    return _spatial(build, axes), per_axis(window, axes), per_axis(build.step.argument(2, "stride") or window, axes)


def _pad_evenly(build: Builder, x: Node, widths: Widths, spans: Shape, stride: Shape) -> Node:
    """The chip pads both sides alike, which is as good if it starts no further window."""
    even = [(before, max(before, after)) for before, after in widths]
    counts = [(size + sum(pad) - span) // step + 1 for size, pad, span, step in zip(x.shape[1:], even, spans, stride)]
    return build.pad(x, even if tuple(counts) == build.shape[1:] else widths)


def max_pool(build: Builder) -> Node:
    x, window, stride = window_of(build)
    dilation = per_axis(build.step.argument(4, "dilation", 1), len(window))
    spans = tuple((size - 1) * gap + 1 for size, gap in zip(window, dilation))
    if spans != window and max(dilation) > build.device.pool_dilation:
        most = build.device.pool_dilation
        raise Refusal(f"has dilation {max(dilation)}, and the {build.device.name} has up to {most}. Pool without it.")
    widths = widths_of(build, x, spans, stride)
    if any(map(any, widths)) and is_nonnegative(x):
        build.note("as no value is negative, it is padded with zeros")
        x = _pad_evenly(build, x, widths, spans, stride)
    elif any(map(any, widths)):
        if spans != window:
            raise Refusal("has both padding and dilation, on values that may be negative. Put a ReLU before it.")
        build.note("it is padded by repeating the edges")
        reach = [range(-before, size + after) for (before, after), size in zip(widths, x.shape[1:])]
        x = build.take(x, [[min(max(at, 0), size - 1) for at in each] for each, size in zip(reach, x.shape[1:])])
    if spans == window:
        return _windows(build, x, "max", window, stride)
    if max(window) > max(build.device.pool_windows["Max"]):
        raise Refusal(f"has a dilated window of {window}, which is past the chip's. Use a smaller one.")
    return _one_stage(build, x, ops.Pool("max", window, stride, dilation))


def avg_pool(build: Builder) -> Node:
    (x, window, stride), argument = window_of(build), build.step.argument
    widths, divisor = widths_of(build, x, window, stride), argument(6, "divisor_override")
    uncounted = any(map(any, widths)) and not argument(5, "count_include_pad", True)
    if not divisor and (uncounted or any(after > before for before, after in widths)):
        raise Refusal(
            "averages fewer values at the edges, and the chip's windows are whole. Drop ceil_mode and padding."
        )
    y = _windows(build, _pad_evenly(build, x, widths, window, stride), "avg", window, stride)
    return build.affine(y, math.prod(window) / divisor) if divisor else y


def equal_windows(build: Builder) -> tuple[Node, Shape, Shape]:
    """The operand of adaptive pooling, its window and its stride."""
    x = _spatial(build, 1 if "1d" in build.function else 2)
    window, stride = [], []
    for size, count in zip(x.shape[1:], build.shape[1:]):
        spans = [(at * size // count, -(-(at + 1) * size // count)) for at in range(count)]
        step = spans[1][0] if count > 1 else size
        if not step or spans != [(at * step, at * step + spans[0][1]) for at in range(count)]:
            raise Refusal(f"pools {size} values to {count}, in windows that differ. Choose a size that divides {size}.")
        window.append(spans[0][1])
        stride.append(step)
    return x, tuple(window), tuple(stride)


def _as_pooling(build: Builder, x: Node, window: Shape, stride: Shape) -> Node:
    build.note(f"it becomes pooling with a window of {sizes_text(window)}")
    return _windows(build, x, "max" if "max" in build.function else "avg", window, stride)


def adaptive(build: Builder) -> Node:
    return _as_pooling(build, *equal_windows(build))


def window_over(x: Node, axes: set[int]) -> Shape:
    if 0 in axes or len(x.shape) > 3:
        raise Refusal("reduces across channels, and the chip pools each channel alone. Use a 1x1 convolution.")
    return tuple(size if axis in axes else 1 for axis, size in enumerate(x.shape[1:], 1))


def _reduced(build: Builder, x: Node, axes: set[int]) -> Node:
    return _as_pooling(build, x, window := window_over(x, axes), window)


def reduction(build: Builder, reduce: Callable[[Builder, Node, set[int]], Node] = _reduced) -> Node:
    """`mean`, `sum`, `amax` or `max` along some axes."""
    if len(build.step.inputs) > 1:
        raise Refusal("takes the larger of two tensors, and the chip only adds or subtracts them. Use a sum.")
    x, dims = build.source, build.step.argument(1, "dim", build.step.kwargs.get("axis"))
    dims = [dims] if isinstance(dims, int) else dims if isinstance(dims, tuple | list) else []
    axes = {dim % (len(x.shape) + 1) - 1 for dim in dims}
    if not axes or min(axes) < 0:
        raise Refusal("reduces across the inputs of a batch. Name the axes, without the first.")
    count = math.prod(x.shape[axis] for axis in axes)
    if (order := transposes.order_of(x)) and 0 not in (early := {order[axis] for axis in axes}):
        y = build.glue(ops.Transpose(order), reduce(build, x.inputs[0], early))
    else:
        y = reduce(build, x, axes)
    return build.reshape(build.affine(y, count) if build.function == "sum" else y, build.shape)
