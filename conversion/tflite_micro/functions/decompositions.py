"""torch calls that are short formulas of calls with reading rules. Their parameters have torch's names."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bittrue.conversion.from_torch.decomposing import Decomposition
from bittrue.conversion.from_torch.node_builder import Refusal
from bittrue.layers.arithmetic.parameters import per_axis


def _lp_pool(input: Tensor, norm_type: float, kernel_size: Any, stride: Any = None, ceil_mode: bool = False) -> Tensor:
    window = per_axis(kernel_size, input.ndim - 2)
    average = functional.avg_pool1d if len(window) == 1 else functional.avg_pool2d
    mean = average(input**norm_type, window, stride or window, ceil_mode=ceil_mode)
    return (mean.relu() * torch.Size(window).numel()) ** (1 / norm_type)


def _softmin(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: Any = None) -> Tensor:
    return functional.softmax(-input, dim, _stacklevel, dtype)


def _logsumexp(input: Tensor, dim: Any, keepdim: bool = False) -> Tensor:
    largest = input.amax(dim, keepdim=True)
    result = (input - largest).exp().sum(dim, keepdim=True).log() + largest
    return result if keepdim else result.squeeze(dim)


def _cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    x1, x2 = (functional.normalize(x, dim=dim, eps=eps) for x in (x1, x2))
    return (x1 * x2).sum(dim)


def _difference(input: Tensor, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    if prepend is not None or append is not None:
        raise Refusal("prepends or appends values. Concatenate those first.")
    for _ in range(n):
        length = input.shape[dim] - 1
        input = input.narrow(dim, 1, length) - input.narrow(dim, 0, length)
    return input


DECOMPOSITIONS: dict[str, Decomposition] = {
    "lp_pool1d": _lp_pool,
    "lp_pool2d": _lp_pool,
    "softmin": _softmin,
    "logsumexp": _logsumexp,
    "cosine_similarity": _cosine_similarity,
    "diff": _difference,
    "lerp": lambda input, end, weight: input * (1 - weight) + end * weight,
    "addcmul": lambda input, tensor1, tensor2, value=1: input + tensor1 * tensor2 * value,
    "addcdiv": lambda input, tensor1, tensor2, value=1: input + tensor1 / tensor2 * value,
    "hypot": lambda input, other: (input.square() + other.square()).sqrt(),
}
