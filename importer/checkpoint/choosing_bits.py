"""What each layer loses with fewer weight bits, measured on data, and the policy that loses least."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bittrue.importer.checkpoint.calibrating import Inputs
from bittrue.importer.weight_budget import Width, require_budget, warn_if_ruinous, weight_bytes, within_budget
from bittrue.layers.arithmetic.quantizer import weight_exponent
from bittrue.layers.base import chip_layers
from bittrue.layers.capture.tracing import Compute, intercepted
from bittrue.layers.training import wiring
from bittrue.layers.weighted import QuantizationAwareModule, WeightedLayer
from bittrue.targets.max7800x.devices import WIDTHS

_QUANTILES = (1.0, 0.9999, 0.9995, 0.999, 0.998, 0.995, 0.99, 0.98, 0.97, 0.95, 0.9, 0.85, 0.8, 0.7, 0.6, 0.5)
_MOST_SHIFTS = 4


@dataclass(frozen=True)
class _Option(Width):
    quantile: float


def settings_of(layer: QuantizationAwareModule) -> dict[str, Any]:
    """As a policy has them. The quantile gets the fewest digits that give its float32 again."""
    return {"weight_bits": layer.bits, "shift_quantile": float(str(np.float32(float(layer.shift_quantile))))}


def _stretch(layer: QuantizationAwareModule, bits: int, quantile: float) -> float:
    return float(weight_exponent(layer.op.weight, layer.op.bias, bits, quantile))


def _quantiles(layer: QuantizationAwareModule, bits: int) -> list[float]:
    """One for each shift, which is all that a quantile decides. The middle one keeps its shift as training goes on."""
    own = settings_of(layer)["shift_quantile"]
    by_shift: dict[float, list[float]] = {}
    for quantile in sorted({*_QUANTILES, own}, reverse=True):
        by_shift.setdefault(_stretch(layer, bits, quantile), []).append(quantile)
    groups = [x for index, x in enumerate(by_shift.values()) if index < _MOST_SHIFTS or own in x]
    return [own if own in x else x[len(x) // 2] for x in groups]


def _results(model: nn.Module, batches: Sequence[Inputs], names: Container[str], unstretch: bool) -> list[Tensor]:
    """Each call of the named layers, over all inputs. What the host makes of them need not show a small error."""
    found: dict[str, list[Tensor]] = {}
    watched = {layer for name, layer in chip_layers(model).items() if name in names}

    def keep(call: str, layer: Any, compute: Compute, operands: tuple[Tensor, ...]) -> Tensor:
        y = compute(*operands)
        if layer in watched:
            stretched = unstretch and getattr(layer, "wide", False) and layer.op is not None
            exponent = _stretch(layer, layer.bits, float(layer.shift_quantile)) if stretched else 0
            found.setdefault(call, []).append(y.flatten().float() * 2.0**-exponent)
        return y

    for batch in batches:
        with torch.no_grad(), intercepted(model, keep):
            model(*(x.clone() for x in batch))  # forward may write to its inputs
    return [torch.cat(parts) for parts in found.values()]


def best_policy(model: nn.Module, original: nn.Module | None, batches: Sequence[Inputs], budget: int) -> dict[str, Any]:
    """For a model in quantization-aware training, to come closest to its float `original`, or else to itself.

    One layer is changed at a time. Its loss is the squared error of each last layer, relative to that layer's signal.
    """
    wired = wiring.from_run(model, [x[[0, 0]] for x in batches[0]])
    called = {name: layer for name, layer in chip_layers(model).items() if layer in wired.feeds}
    feeding = {source for flow in wired.feeds.values() for source in flow.sources}
    last = {name for name, layer in called.items() if layer in wired.outputs or layer not in feeding}
    weighted = {name: x for name, x in called.items() if isinstance(x, WeightedLayer) and x.op is not None}
    free = {name: x for name, x in weighted.items() if isinstance(x, QuantizationAwareModule)}
    sizes = {name: layer.op.weight.numel() for name, layer in weighted.items()}
    require_budget(budget, sum(weight_bytes(size, min(WIDTHS) if name in free else 8) for name, size in sizes.items()))
    wanted = _results(model if original is None else original, batches, last, False)

    def loss() -> float:
        # A wide layer's output grows with the stretch of its weights. Only a model that had QAT has learned that.
        found = _results(model, batches, last, unstretch=original is not None)
        return sum(float((a - b).square().sum()) / (float(b.square().sum()) or 1.0) for a, b in zip(found, wanted))

    def options(layer: QuantizationAwareModule, size: int) -> Iterator[_Option]:
        own = settings_of(layer)
        tried = [(bits, x) for bits in WIDTHS if bits <= own["weight_bits"] for x in _quantiles(layer, bits)]
        for bits, quantile in tried:
            layer.init_module(bits, bits, True, True, quantile)
            yield _Option(bits, weight_bytes(size, bits), loss(), quantile)
        layer.init_module(own["weight_bits"], own["weight_bits"], True, True, own["shift_quantile"])

    choices = {name: [_Option(8, size, 0.0, 1.0)] for name, size in sizes.items()}  # a layer in software has no choice
    choices |= {name: list(options(layer, sizes[name])) for name, layer in free.items()}
    chosen = {name: x for name, x in within_budget(choices, budget).items() if name in free}
    warn_if_ruinous(chosen)
    overrides = {name: {"weight_bits": x.bits, "shift_quantile": x.quantile} for name, x in chosen.items()}
    return {"weight_bits": 8, "shift_quantile": 1.0, "overrides": overrides}
