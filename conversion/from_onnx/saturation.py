"""What a conversion makes of an activation that the model quantizes. Nothing is rounded here: it is only clipped."""

import math
from collections.abc import Callable
from typing import Literal

from torch import Tensor
from torch.overrides import wrap_torch_function

from bittrue.importer.onnx.quantized.float_network import QuantizedActivation
from bittrue.precision.noise import relative_noise

Limits = tuple[float, float]
UNLIMITED: Limits = (-math.inf, math.inf)
Maker = Literal["input", "layer", "other"]  # a layer takes in the arithmetic that follows it
_HARMLESS = 1e-3  # relative noise from saturation, such as outliers cause
_MOST_UNSATURATED = 3e-3  # relative noise at the outputs, from the saturation that is left out
# Saturation is kept where it changes its tensor by more than this relative noise. Each is tried in turn, as keeping it
# can cost a layer: the first keeps only activations, and the last keeps all that has any effect.
_THRESHOLDS = (math.inf, 1e-2, 1e-3, 0.0)


@wrap_torch_function(lambda x, *_: (x,))
def quantized(x: Tensor, activation: QuantizedActivation) -> Tensor:
    """A call that a trace shows as one step."""
    return x.clamp(*activation.limits)


def choose_limits(run: Callable[[float | None], list[Tensor]]) -> None:
    """Have a model keep as little saturation as its outputs allow. `run` runs it, and returns those outputs.

    Given a threshold, it saturates everywhere and chooses its `limits_to_keep`. Given None, it applies only those.
    """
    for threshold in _THRESHOLDS:
        saturated = run(threshold)
        kept = run(None)
        if max(map(relative_noise, saturated, kept), default=0.0) <= _MOST_UNSATURATED:
            return


def limits_to_keep(x: Tensor, activation: QuantizedActivation, maker: Maker, most_noise: float) -> Limits:
    """The file's limits, if saturation changes these values by more than `most_noise`. Otherwise an activation's."""
    hidden = _hidden_limits(x, activation, maker)
    noise = relative_noise(x.clamp(*activation.limits), x.clamp(*hidden))
    return activation.limits if noise > most_noise else hidden


def _hidden_limits(x: Tensor, activation: QuantizedActivation, maker: Maker) -> Limits:
    """Quantizers leave out an activation wherever saturation does its work. These values show whether one did."""
    if maker == "input":
        return UNLIMITED
    low, high = activation.limits
    below = relative_noise(x, x.clamp(min=low))
    above = relative_noise(x, x.clamp(max=high))
    is_free = maker == "layer"  # so it is kept even if these values do not need it
    if low == 0 and (below or is_free):
        if is_free and abs(high - 6) < activation.scale / 2:
            return 0, 6
        return 0, high if above > _HARMLESS else math.inf
    if abs(low + high) < 1.5 * activation.scale and below + above > _HARMLESS:
        return (low - high) / 2, (high - low) / 2
    return UNLIMITED


def clamped(x: Tensor, limits: Limits) -> Tensor:
    """Clamp with calls that a MAX7800x has. Its layers saturate at 0..c or -c..c, so other limits are shifted."""
    low, high = limits
    if limits == UNLIMITED:
        return x
    if low in (0, -high):
        return x.clamp(low, high)
    return (x - low).clamp(0, high - low) + low
