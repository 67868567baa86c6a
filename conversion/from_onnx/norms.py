"""Vector norms. F.normalize is exported as several nodes, which are put together again here."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bittrue.conversion.from_onnx.call import NO_LIMIT, Call
from bittrue.files.values import Shape


@dataclass(frozen=True)
class Norm:
    """The length of a tensor along an axis. It is not computed yet, as it may be on its way to dividing that tensor."""

    x: Tensor
    axis: int
    exponent: int
    least: float = 0.0
    expanded_to: Shape | None = None


def norm(call: Call, exponent: int) -> Norm | Tensor:
    axes = call.numbers(1, "axes") or list(range(call.x.ndim))
    keeps_axes = bool(call.get("keepdims", 1))
    if len(axes) == 1 and keeps_axes:
        return Norm(call.x, axes[0], exponent)
    return torch.linalg.vector_norm(call.x, exponent, axes, keeps_axes)


def computed(value: Any) -> Any:
    """A `Norm` as a tensor, and anything else as it is."""
    if not isinstance(value, Norm):
        return value
    length = torch.linalg.vector_norm(value.x, value.exponent, value.axis, keepdim=True)
    length = length.clamp(min=value.least) if value.least else length
    return length if value.expanded_to is None else length.expand(value.expanded_to)


def as_part_of_normalize(kind: str, call: Call) -> Tensor | Norm | None:
    """The node's result if it is one of those of F.normalize, and otherwise None."""
    first, last = call.operands[0], call.operands[-1]
    if kind == "Div" and isinstance(last, Norm) and last.x is first:
        return functional.normalize(first, p=last.exponent, dim=last.axis, eps=last.least)
    if not isinstance(first, Norm):
        return None
    if kind == "Expand" and tuple(call.numbers(1)[1:]) == first.x.shape[1:]:
        return replace(first, expanded_to=tuple(first.x.shape))
    if kind == "Clip" and call.numbers(2, default=[math.inf])[0] > NO_LIMIT:
        return replace(first, least=max(first.least, *call.numbers(1, default=[0.0])))
    return None
