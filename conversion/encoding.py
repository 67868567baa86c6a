"""Between torch's calls and the steps of an encoding, which need no torch."""

from collections.abc import Sequence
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
from bittrue.graph.encoding.host_calls import DEFINITIONS
from bittrue.layers.capture.graph_module import Call

# The other names under which torch takes an option
_OPTION_NAMES = {"dim": "axis", "keepdims": "keepdim"}


def as_numbers(per_channel: Array) -> Numbers:
    """One number if all channels have the same."""
    numbers: list[float] = (np.atleast_1d(per_channel) + 0.0).tolist()  # adding zero makes a negative zero positive
    return numbers[0] if len(set(numbers)) == 1 else numbers


def one_or_per_channel(values: Tensor) -> Numbers:
    """`values` has a tensor's shape, and is the same throughout each channel."""
    return as_numbers(channel_rows(values, 0)[:, 0].numpy())


def _axis_of(dim: Any, name: str, rank: int) -> int:
    """torch's `dim` for a batch of tensors of this rank, as an axis that leaves out the batch's."""
    if isinstance(dim, list | tuple) and len(dim) == 1:
        dim = dim[0]
    if dim is None and name != "argmax":
        dim = 0 if rank in (0, 2) else 1  # what torch chooses for a softmax
    if not isinstance(dim, int) or dim % (rank + 1) == 0:
        raise UnsupportedError(
            f"the model's last {name} works along the batch axis, or along several axes. Give it one other as its dim."
        )
    return dim % (rank + 1) - 1


def _host_call(call: Call, name: str, shape: Shape) -> HostCall:
    defaults = dict(DEFINITIONS[name].defaults)
    if name == "normalize":
        defaults["axis"] = 1  # as torch counts
    positional = dict(zip(defaults, call.args))  # any further argument is `inplace`
    named = {_OPTION_NAMES.get(key, key): value for key, value in call.kwargs.items()}
    options = defaults | positional | named
    if set(options) != set(defaults):
        unknown = next(key for key in options if key not in defaults)
        raise UnsupportedError(f"the model's last {name} has the option {unknown}, which decode lacks. Leave it out.")
    if "axis" in options:
        options["axis"] = _axis_of(options["axis"], name, len(shape))
    if isinstance(call, PartCall) and call.part != tuple((0, size) for size in shape):
        return HostCall(name, options, call.part)
    return HostCall(name, options)


def _host_step(call: Call, shape: Shape) -> HostCall | Move:
    name = call.function.partition(".")[2]
    match name:
        case "flatten":
            return Reshape((int(np.prod(shape)),))
        case "reshape":
            return Reshape(tuple(call.args[0][1:]))
        case "permute":
            return Transpose(tuple(axis - 1 for axis in call.args[0][1:]))
        case "getitem":
            _, *whole_axes, index = call.args[0]
            axis = len(whole_axes)
            return Pick.of_positions(axis, np.arange(shape[axis])[index].tolist())
    return _host_call(call, name, shape)


def host_steps(calls: Sequence[Call], shape: Shape) -> tuple[HostCall | Move, ...]:
    """A model's tail as data. `shape` is that of the tensor that it starts from."""
    steps = []
    for call in calls:
        steps.append(_host_step(call, shape))
        shape = steps[-1].result_shape(shape)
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
