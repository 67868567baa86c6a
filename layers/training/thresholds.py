"""One module's activation threshold, in the ai8x interface's steps: collect, drop outliers, and choose."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from bittrue.files import InputError, place
from bittrue.layers.training.histogram import Histogram

_COLLECTED = "_bittrue_histogram"


def histogram(inp: Tensor, bins: int) -> tuple[Tensor, Tensor]:
    """The counts and the edges of equal bins over the values' own range, on the CPU."""
    low, high = map(float, inp.detach().aminmax())
    return inp.histc(bins, low, high).cpu(), torch.linspace(low, high, bins + 1)


def collected(module: nn.Module) -> Histogram | None:
    return vars(module).get(_COLLECTED)


def _collect(module: nn.Module, _: object, output: Tensor) -> None:
    with place(vars(module).get("_bittrue_name", type(module).__name__)):
        vars(module)[_COLLECTED].add(output)


def register_hist_hooks(module: Any) -> None:
    """Start to collect a histogram of the module's outputs. Its size does not grow with the data."""
    release_hist_hooks(module)
    vars(module)[_COLLECTED] = Histogram()
    module.handle = module.register_forward_hook(_collect)


def release_hist_hooks(module: nn.Module) -> None:
    if handle := vars(module).pop("handle", None):
        handle.remove()


def forget(module: nn.Module) -> None:
    release_hist_hooks(module)
    for name in (_COLLECTED, "_bittrue_name", "hist"):
        vars(module).pop(name, None)


def _set_threshold(module: Any, value: float) -> None:
    """In place if there is one, so that optimizers and wrappers that hold it stay valid."""
    if not isinstance(getattr(module, "activation_threshold", None), Tensor):
        module.activation_threshold = nn.Parameter(torch.zeros(()), requires_grad=False)
    module.activation_threshold.data.fill_(value)


def init_threshold_module(module: Any, outlier_removal_z_score: float) -> None:
    """Set `hist` to the counts and levels without outliers, and the threshold to the power of two that holds them."""
    found = collected(module)
    if found is None or not found.counts.any():
        raise InputError(f"{type(module).__name__} has no histogram. Call register_hist_hooks, and run it, first.")
    start_from(module, found, outlier_removal_z_score)


def start_from(module: Any, found: Histogram, z_score: float) -> None:
    counts, levels = found.without_outliers(z_score)
    module.hist = torch.from_numpy(counts), torch.from_numpy(levels)
    _set_threshold(module, 2.0 ** math.ceil(math.log2(abs(levels).max() or 1)))


def calc_q_error(module: Any, threshold: Tensor | float, bits: int, eps: float = 1e-9) -> Tensor:
    """The mean squared error of rounding and saturating the module's `hist` to so many bits over ±threshold."""
    counts, levels = module.hist
    top = 2 ** (bits - 1)
    step = (float(threshold) + eps) / top
    errors: Tensor = (levels / step).round().clamp(-top, top - 1) * step - levels
    return (counts * errors.square()).sum() / counts.sum()


def calc_threshold(module: Any, iterations: int = 5, bits: int = 8) -> None:
    """Halve the threshold up to `iterations - 1` times, and store the exponent of the one with the least error."""
    candidates = [float(module.activation_threshold) / 2**halvings for halvings in range(iterations)]
    best = min(candidates, key=lambda threshold: float(calc_q_error(module, threshold, bits, eps=0.0)))
    _set_threshold(module, math.log2(best))
