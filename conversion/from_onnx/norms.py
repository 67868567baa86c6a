"""F.normalize, which is exported as several nodes."""

import math
from dataclasses import dataclass, replace

from torch import Tensor
from torch.nn import functional

from bittrue.conversion.from_onnx.call import Call
from bittrue.files import UnsupportedError

ONLY_NORMALIZES = "a vector's length converts only as part of F.normalize. Take it on the host, after the model."


@dataclass(frozen=True)
class Norm:
    """The length of a tensor along an axis, on its way to dividing it."""

    x: Tensor
    axis: int
    least: float = 0.0


def norm(call: Call) -> Norm:
    if len(axes := call.numbers(1, "axes", [])) != 1 or not call.get("keepdims", 1):
        raise UnsupportedError(ONLY_NORMALIZES)
    return Norm(call.x, axes[0])


def on_norm(kind: str, call: Call) -> Tensor | Norm:
    first, last = call.operands[0], call.operands[-1]
    if kind == "Expand":
        return first
    if kind == "Clip" and isinstance(first, Norm) and call.numbers(2, default=[math.inf])[0] > 1e38:
        return replace(first, least=max(first.least, *call.numbers(1, default=[0.0])))
    if kind == "Div" and isinstance(last, Norm) and last.x is first:
        return functional.normalize(first, dim=last.axis, eps=last.least)
    raise UnsupportedError(ONLY_NORMALIZES)
