"""Convolution and pooling as torch calls, chosen so that integers stay exact."""

import functools
import itertools
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional

from bittrue.files import UnsupportedError
from bittrue.graph import ops
from bittrue.precision.torch_versions import is_autocast_enabled

Operation = nn.Conv1d | nn.Conv2d | nn.ConvTranspose2d | nn.Linear
_NNPACK_FLAG = threading.RLock()  # it is process-wide, so one thread must not restore it under another


def apply_weights(op: Operation, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """What `op` computes, with other parameters."""
    if isinstance(op, nn.Linear):
        return functional.linear(x, weight, bias)
    if isinstance(op, nn.ConvTranspose2d):
        padding = [int(size) for size in op.padding]
        return functional.conv_transpose2d(x, weight, bias, op.stride, padding, op.output_padding, op.groups)
    convolve = functional.conv1d if isinstance(op, nn.Conv1d) else functional.conv2d
    return convolve(x, weight, bias, op.stride, op.padding, op.dilation, op.groups)


@contextmanager
def plain_sums(x: Tensor) -> Iterator[None]:
    """Keep torch from NNPACK, whose Winograd transform is inexact, and from autocast."""
    with ExitStack() as stack:
        if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
            stack.enter_context(_NNPACK_FLAG)
            stack.enter_context(torch.backends.nnpack.flags(enabled=False))
        if is_autocast_enabled(x.device.type):
            stack.enter_context(torch.autocast(x.device.type, enabled=False))
        yield


def require_float64(x: Tensor) -> None:
    if x.device.type not in ("cpu", "cuda"):
        raise UnsupportedError(
            f"simulate mode cannot be exact on a '{x.device.type}' device. Move the model to the CPU."
        )


def taps(op: ops.Pool, x: Tensor, axis: int) -> list[Tensor]:
    """For each position of the window along one axis (counted from the last), the values that it meets."""
    size = op.window[axis]
    stride = op.stride[axis]
    gap = op.dilation[axis]
    spans = (slice(at * gap, (at + 1 - size) * gap or None, stride) for at in range(size))
    return [x[..., span, *itertools.repeat(slice(None), -axis - 1)] for span in spans]


def max_pool(op: ops.Pool, x: Tensor) -> Tensor:
    pool = functional.max_pool1d if len(op.window) == 1 else functional.max_pool2d
    return pool(x, op.window, op.stride, 0, op.dilation)


def mean_pool(op: ops.Pool, x: Tensor) -> Tensor:
    """The real average."""
    if max(op.dilation) == 1:
        return (functional.avg_pool1d if len(op.window) == 1 else functional.avg_pool2d)(x, op.window, op.stride)
    for axis in range(-len(op.window), 0):
        x = functools.reduce(torch.add, taps(op, x, axis))
    return x / op.area


def round_mean(op: ops.Pool, mean: Tensor) -> Tensor:
    """The chip's average of integers, from a real one.

    The true mean and every rounding boundary are multiples of 1 / (2 * area). Half of that step is added, so that
    it does not matter whether the runtime divided or multiplied by an inexact reciprocal.
    """
    return torch.sign(mean) * torch.floor(mean.abs() + ((0.5 if op.rounding else 0.0) + 0.25 / op.area))
