"""What a device allows of a single operation. The numbers are in the device's table, in `devices`.

There is a function for each kind of operation, and each yields a `Breach` for every limit that is broken.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from bittrue.files import in_words, sizes_text
from bittrue.files.values import Shape
from bittrue.graph import ops
from bittrue.targets.max7800x.devices import DEVICES, Device

_POOL_TO_DOWNSAMPLE = "Downsample by pooling ahead of the convolution, such as with pool_size=1, pool_stride=2."


@dataclass(frozen=True)
class Breach:
    """A limit that is broken. It reads as "{what}: {figure}, and the limit is {limit}. {remedy}"."""

    what: str
    figure: int | str
    limit: int | str
    remedy: str


def at_most(what: str, figure: int, limit: int, remedy: str) -> Iterator[Breach]:
    if figure > limit:
        yield Breach(what, figure, limit, remedy)


def _among(what: str, sizes: Shape, allowed: Sequence[int], remedy: str, square: bool = True) -> Iterator[Breach]:
    """The size on each axis must be an allowed one. With `square`, they must also be equal."""
    are_equal = len(set(sizes)) == 1
    figure = sizes[0] if are_equal else sizes_text(sizes)
    if any(size not in allowed for size in sizes):
        limit = in_words(allowed) if len(allowed) > 1 else allowed[0]
        yield Breach(what, figure, limit, remedy)
    elif square and not are_equal:
        yield Breach(what, figure, "the same on both axes", "Use one size for both.")


def breaches(op: ops.Op, device: Device, operand: Shape, flattens: bool) -> Iterator[Breach]:
    """A linear layer that `flattens` may have more inputs than one that does not."""
    if isinstance(op, ops.Pool):
        yield from _pool(op, device)
    elif isinstance(op, ops.Linear):
        yield from _linear(op, device, operand, flattens)
    elif isinstance(op, ops.ConvTranspose):
        yield from _transposed(op, device)
    elif isinstance(op, ops.Conv):
        yield from _conv1d(op, device) if len(op.kernel) == 1 else _conv2d(op, device)
        yield from _padding_within_kernel(op, device)
    if isinstance(op, ops.Convolution):
        yield from _groups(op, device)
    if isinstance(op, ops.Weighted):
        yield from _bias(op, device)


def _pool(op: ops.Pool, device: Device) -> Iterator[Breach]:
    kind = op.kind.title()
    windows = device.pool_windows[kind]
    remedy = "Pool in two steps."
    yield from _among("pooling window", op.window, windows, remedy, square=False)
    yield from _among("pooling stride", op.stride, device.pool_strides[kind], remedy)
    yield from at_most("pooling dilation", max(op.dilation), device.pool_dilation, "Pool with less dilation.")
    if 1 < max(op.dilation) <= device.pool_dilation:
        span = max((size - 1) * dilation + 1 for size, dilation in zip(op.window, op.dilation))
        yield from at_most("span of a dilated pooling window", span, max(windows), remedy)


def _linear(op: ops.Linear, device: Device, operand: Shape, flattens: bool) -> Iterator[Breach]:
    if not device.linear:
        yield Breach("operation", "linear", "convolutions", "Use SoftwareLinear, which the processor computes.")
    vectors = math.prod(operand[:-1])
    yield from at_most("vectors in its input", vectors, 1, "Flatten first, or use a 1x1 convolution.")
    if device.capacity is None:
        return
    limit = device.capacity.linear_features
    output_features, input_features = op.weight.shape
    yield from at_most("output features", output_features, limit, "Split the layer, or narrow it.")
    if not flattens:
        yield from at_most("input features", input_features, limit, "Narrow the layer before it.")


def _transposed(op: ops.ConvTranspose, device: Device) -> Iterator[Breach]:
    if not device.transposed:
        yield Breach("operation", "transposed convolution", "plain convolutions", "Upsample on the host.")
    yield from _among("kernel size", op.kernel, (3,), "Use a 3x3 kernel.")
    yield from _among("padding", op.padding, device.conv2d_paddings, "Pad less.")


def _padding_by_axis(op: ops.Conv) -> Shape:
    return tuple(max(before, after) for before, after in op.padding)


def _conv2d(op: ops.Conv, device: Device) -> Iterator[Breach]:
    yield from _among("kernel size", op.kernel, device.conv2d_kernels, "Use 3x3 layers: two in a row see 5x5.")
    yield from _among("padding", _padding_by_axis(op), device.conv2d_paddings, "Pad less.")
    yield from _among("stride", op.stride, (1,), _POOL_TO_DOWNSAMPLE)
    remedy = "Pool or stack layers to see further." + device.beyond_generator("dilation")
    yield from at_most("dilation", max(op.dilation), 1, remedy)


def _conv1d(op: ops.Conv, device: Device) -> Iterator[Breach]:
    (padding,) = _padding_by_axis(op)
    yield from _among("kernel size", op.kernel, device.conv1d_kernels, "Stack layers with shorter kernels.")
    yield from _among("padding", (padding,), device.conv1d_paddings, "Pad less.")
    yield from _among("stride", op.stride, sorted({1, device.conv1d_stride}), _POOL_TO_DOWNSAMPLE)
    yield from _conv1d_dilation(op.kernel[0], op.dilation[0], padding, device)
    if padding and device.padded_conv1d_channels:
        channels = op.weight.shape[1] * op.groups
        remedy = "Use padding 0, or fewer channels."
        yield from at_most("input channels with padding", channels, device.padded_conv1d_channels, remedy)


def _conv1d_dilation(taps: int, dilation: int, padding: int, device: Device) -> Iterator[Breach]:
    if dilation > 1 and not device.dilates(taps, dilation, padding):
        what = f"dilation of a kernel of {taps}"
        if taps <= device.folded_taps:  # only its padding keeps it from being folded
            what += " with padding"
        # The most dilation at which the kernel can still be written out with zeros.
        limit = max((max(device.conv1d_kernels) - 1) // (taps - 1), 1)
        remedy = f"Use a kernel of {device.folded_taps} at most without padding, or less dilation."
        yield Breach(what, dilation, limit, remedy)
    overall_limit = device.capacity.conv1d_dilation if device.capacity else 1
    yield from at_most("dilation", dilation, overall_limit, "Dilate less.")


def _padding_within_kernel(op: ops.Conv, device: Device) -> Iterator[Breach]:
    """The generator wants padding that is smaller than the kernel. Padding that no kernel allows is reported above."""
    padding = max(_padding_by_axis(op))
    kernel = min(op.kernel)
    if device.capacity and kernel <= padding <= max(device.conv2d_paddings):
        remedy = "Pad less (a description's pad is 1 by default), or use a longer kernel with zeros at its ends."
        yield Breach(f"padding of a kernel of {kernel}", padding, kernel - 1, remedy)


def _groups(op: ops.Convolution, device: Device) -> Iterator[Breach]:
    if op.groups == 1:
        return
    is_depthwise = op.weight.shape[:2] == (op.groups, 1)
    if not is_depthwise:
        limit = "1, or one for each input and output channel" if device.depthwise else 1
        yield Breach("groups", op.groups, limit, "Use a full convolution, or a layer for each group.")
    elif not device.depthwise:
        able_devices = " or ".join(other.name for other in DEVICES if other.depthwise)
        yield Breach("depthwise groups", op.groups, 1, f"Use a full convolution, or the {able_devices}.")


def _bias(op: ops.Weighted, device: Device) -> Iterator[Breach]:
    capacity = device.capacity
    if op.bias is None or capacity is None:
        return
    if capacity.biased_channels < capacity.channels:  # otherwise the limit on channels covers this one
        remedy = "Drop the bias, or narrow the layer."
        yield from at_most("output channels with a bias", len(op.bias), capacity.biased_channels, remedy)
