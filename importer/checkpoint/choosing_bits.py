"""What each layer loses with fewer weight bits, measured on data, and the policy that loses least."""

from collections.abc import Callable, Container, Sequence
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


def _weight_exponent(layer: QuantizationAwareModule, bits: int, quantile: float) -> float:
    """The power of two by which quantizing scales the layer's weights."""
    return float(weight_exponent(layer.op.weight, layer.op.bias, bits, quantile))


def _quantiles(layer: QuantizationAwareModule, bits: int) -> list[float]:
    """One for each shift, which is all that a quantile decides. The middle one keeps its shift as training goes on."""
    own_quantile = settings_of(layer)["shift_quantile"]
    by_shift: dict[float, list[float]] = {}
    for quantile in sorted({*_QUANTILES, own_quantile}, reverse=True):
        by_shift.setdefault(_weight_exponent(layer, bits, quantile), []).append(quantile)
    chosen = []
    for index, quantiles in enumerate(by_shift.values()):
        if own_quantile in quantiles:
            chosen.append(own_quantile)
        elif index < _MOST_SHIFTS:
            chosen.append(quantiles[len(quantiles) // 2])
    return chosen


def _layer_outputs(
    model: nn.Module, batches: Sequence[Inputs], names: Container[str], undo_weight_scale: bool
) -> list[Tensor]:
    """The values of each call of the named layers, over all inputs.

    The model's own outputs would not do: the host's tail, such as an argmax, can hide a small error.
    """
    parts_by_call: dict[str, list[Tensor]] = {}
    watched = {layer for name, layer in chip_layers(model).items() if name in names}

    def keep(call: str, layer: Any, compute: Compute, operands: tuple[Tensor, ...]) -> Tensor:
        output = compute(*operands)
        if layer in watched:
            exponent = 0.0
            is_wide = isinstance(layer, QuantizationAwareModule) and layer.wide and layer.op is not None
            if undo_weight_scale and is_wide:
                exponent = _weight_exponent(layer, layer.bits, float(layer.shift_quantile))
            parts_by_call.setdefault(call, []).append(output.flatten().float() * 2.0**-exponent)
        return output

    for batch in batches:
        with torch.no_grad(), intercepted(model, keep):
            model(*(tensor.clone() for tensor in batch))  # forward may write to its inputs
    return [torch.cat(parts) for parts in parts_by_call.values()]


def _relative_squared_error(actual: Tensor, expected: Tensor) -> float:
    signal_energy = float(expected.square().sum()) or 1.0
    return float((actual - expected).square().sum()) / signal_energy


def _set_weight_format(layer: QuantizationAwareModule, bits: int, quantile: float) -> None:
    layer.init_module(bits, bits, True, True, quantile)


def _measure_options(layer: QuantizationAwareModule, loss: Callable[[], float]) -> list[_Option]:
    """Try each width up to the layer's own, with each shift. The layer is left as it was."""
    own = settings_of(layer)
    widths = [bits for bits in WIDTHS if bits <= own["weight_bits"]]
    trials = [(bits, quantile) for bits in widths for quantile in _quantiles(layer, bits)]
    options = []
    for bits, quantile in trials:
        _set_weight_format(layer, bits, quantile)
        options.append(_Option(bits, weight_bytes(layer.op.weight.numel(), bits), loss(), quantile))
    _set_weight_format(layer, own["weight_bits"], own["shift_quantile"])
    return options


def best_policy(model: nn.Module, original: nn.Module | None, batches: Sequence[Inputs], budget: int) -> dict[str, Any]:
    """For a model in quantization-aware training, to come closest to its float `original`, or else to itself.

    One layer is changed at a time. Its loss is the squared error of each last layer, relative to that layer's signal.
    """
    batch_of_two = [tensor[[0, 0]] for tensor in batches[0]]
    wired = wiring.from_run(model, batch_of_two)
    called = {name: layer for name, layer in chip_layers(model).items() if layer in wired.feeds}
    feeding_others = {source for flow in wired.feeds.values() for source in flow.sources}
    last_layers = {name for name, layer in called.items() if layer in wired.outputs or layer not in feeding_others}
    weighted = {
        name: layer for name, layer in called.items() if isinstance(layer, WeightedLayer) and layer.op is not None
    }
    # The others run in software, always with 8 bits.
    adjustable = {name: layer for name, layer in weighted.items() if isinstance(layer, QuantizationAwareModule)}
    sizes = {name: layer.op.weight.numel() for name, layer in weighted.items()}
    fewest_bytes = sum(weight_bytes(size, min(WIDTHS) if name in adjustable else 8) for name, size in sizes.items())
    require_budget(budget, fewest_bytes)

    reference = model if original is None else original
    expected = _layer_outputs(reference, batches, last_layers, undo_weight_scale=False)

    def loss() -> float:
        # A wide layer's output grows with the scale of its weights. Only a model that had QAT has learned that.
        actual = _layer_outputs(model, batches, last_layers, undo_weight_scale=original is not None)
        return sum(map(_relative_squared_error, actual, expected))

    options = {}
    for name, size in sizes.items():
        options[name] = _measure_options(adjustable[name], loss) if name in adjustable else [_Option(8, size, 0.0, 1.0)]
    chosen = {name: option for name, option in within_budget(options, budget).items() if name in adjustable}
    warn_if_ruinous(chosen)
    overrides = {
        name: {"weight_bits": option.bits, "shift_quantile": option.quantile} for name, option in chosen.items()
    }
    return {"weight_bits": 8, "shift_quantile": 1.0, "overrides": overrides}
