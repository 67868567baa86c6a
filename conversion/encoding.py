"""Between a conversion's tensors and calls, which are torch's, and its encoding, which needs no torch."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bittrue.conversion.float_graph.channels import channel_rows
from bittrue.conversion.from_torch.host_tail import PartCall
from bittrue.files import UnsupportedError
from bittrue.files.values import Array, Shape
from bittrue.graph.encoding import HostCall, Move, Numbers, OutputDecoding, Pad, Pick, Reshape, Transpose
from bittrue.layers.capture.encoding_steps import step_of
from bittrue.layers.capture.graph_module import Call


def as_numbers(per_channel: Array) -> Numbers:
    """One number if all channels have the same."""
    numbers: list[float] = (np.atleast_1d(per_channel) + 0.0).tolist()  # adding zero makes a negative zero positive
    return numbers[0] if len(set(numbers)) == 1 else numbers


def one_or_per_channel(values: Tensor) -> Numbers:
    """`values` has a tensor's shape, and is the same throughout each channel."""
    return as_numbers(channel_rows(values, 0)[:, 0].numpy())


def host_steps(calls: Sequence[Call], shape: Shape) -> tuple[HostCall | Move, ...]:
    """A model's tail as data. `shape` is that of the tensor that it starts from."""
    steps = []
    for call in calls:
        step = step_of(call, shape)
        whole = tuple((0, size) for size in shape)
        if isinstance(call, PartCall) and isinstance(step, HostCall) and call.part != whole:
            step = replace(step, part=call.part)
        steps.append(step)
        shape = step.result_shape(shape)
    return tuple(steps)


def _in_torch(step: HostCall | Move, batch: Tensor) -> Tensor:
    match step:
        case Reshape():
            return batch.reshape(len(batch), *step.shape)
        case Transpose():
            return batch.permute(0, *(axis + 1 for axis in step.order))
        case Pick():
            return batch.index_select(step.axis + 1, torch.from_numpy(step.positions()).to(batch.device))
        case Pad():
            raise UnsupportedError("no conversion pads an output, so torch has no form of that.")
    options: dict[str, Any] = dict(step.options)
    if "axis" in options:
        options["dim"] = options.pop("axis") + 1
    function = f"{'F' if hasattr(functional, step.name) else 'torch'}.{step.name}"
    call = PartCall(function, kwargs=options, part=step.part) if step.part else Call(function, kwargs=options)
    return call(batch)


def decoded_tensor(decoding: OutputDecoding, output: Tensor) -> Tensor:
    """The values that `decoding` gives for an array, on the tensor's device, and with torch's gradients."""
    exact = torch.from_numpy(decoding(output).copy()).to(output.device)
    if not (output.requires_grad and exact.is_floating_point()):
        return exact
    approximate = output.float()
    if decoding.scale is not None:
        approximate = (approximate - decoding.zero_point) * decoding.scale
    for step in (*decoding.layout, *decoding.host):
        approximate = _in_torch(step, approximate)
    zeros_with_gradient = (approximate - approximate.detach()).nan_to_num(0.0)  # infinity less itself is NaN
    return exact + zeros_with_gradient
