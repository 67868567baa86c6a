"""Everything that differs among the versions of torch that bittrue runs on."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch

_IS_BEFORE_2_4 = torch.__version__ < "2.4"  # each comparison parses both versions, which is slow


def is_exporting() -> bool:
    """Whether `torch.export` is at work. Before 2.6, nothing tells."""
    return hasattr(torch.compiler, "is_exporting") and torch.compiler.is_exporting()


def is_autocast_enabled(device_type: str) -> bool:
    if not _IS_BEFORE_2_4:
        return torch.is_autocast_enabled(device_type)
    return torch.is_autocast_cpu_enabled() if device_type == "cpu" else torch.is_autocast_enabled()


def rms_norm(x: torch.Tensor, normalized_shape: Sequence[int], *, eps: float) -> torch.Tensor:
    """Without a weight. Before 2.4, torch has no such function."""
    if not _IS_BEFORE_2_4:
        return torch.nn.functional.rms_norm(x, list(normalized_shape), eps=eps)
    axes = tuple(range(-len(normalized_shape), 0))
    return x * torch.rsqrt(x.pow(2).mean(axes, keepdim=True) + eps)


def torchscript_options() -> dict[str, Any]:
    """What makes `torch.onnx.export` take its TorchScript exporter, which before 2.5 is its only one."""
    return {"dynamo": False} if "dynamo" in inspect.signature(torch.onnx.export).parameters else {}


def hides_lone_indices() -> bool:
    """Whether a function mode misses `x[i]` where `i` is no tuple. Only the kernels underneath show."""
    return _IS_BEFORE_2_4
