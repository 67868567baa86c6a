"""A call of a torch function as a step of an encoding, which needs no torch."""

from typing import Any

import numpy as np

from bittrue.files import UnsupportedError
from bittrue.files.values import Shape
from bittrue.graph.encoding import HostCall, Move, Pad, Pick, Reshape, Transpose
from bittrue.graph.encoding.host_calls import DEFINITIONS
from bittrue.layers.capture.graph_module import Call

# The other names under which torch takes an option
_OPTION_NAMES = {"dim": "axis", "keepdims": "keepdim"}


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
    return HostCall(name, options)


def step_of(call: Call, shape: Shape) -> HostCall | Move:
    """`shape` is that of the call's operand, without the batch axis."""
    name = call.name
    match name:
        case "flatten":
            return Reshape((int(np.prod(shape)),))
        case "reshape":
            return Reshape(tuple(call.args[0][1:]))
        case "permute":
            return Transpose(tuple(axis - 1 for axis in call.args[0][1:]))
        case "pad":
            (amounts,) = call.args  # from the last axis backwards
            widths = list(zip(amounts[::2], amounts[1::2], strict=True))
            widths += [(0, 0)] * (len(shape) - len(widths))
            return Pad(tuple(reversed(widths)))
        case "getitem":
            _, *whole_axes, index = call.args[0]
            axis = len(whole_axes)
            return Pick.of_positions(axis, np.arange(shape[axis])[index].tolist())
    return _host_call(call, name, shape)
