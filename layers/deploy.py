"""A model as the chip will have it: in simulate mode, with integer parameters that are known to be valid."""

import copy
from dataclasses import replace
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from bittrue.graph.errors import InputError, listing, place, warn
from bittrue.layers import checks, setting
from bittrue.layers.base import ChipLayer, chip_layers, label
from bittrue.layers.modes import unwrap
from bittrue.layers.small import Rounding
from bittrue.layers.tracing import Trace, leaves
from bittrue.layers.weighted import QuantizationAwareModule, WeightedLayer


def copy_of(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise InputError(
            f"the model is a {type(model).__name__}, not a torch module. bittrue.load reads one from files."
        )
    model = unwrap(model)
    memo: dict[int, Any] = {}
    for module in model.modules():  # deepcopy refuses these two, and models do hold on to them
        for item in leaves(vars(module)):
            if isinstance(item, ModuleType):
                memo[id(item)] = item
            elif isinstance(item, Tensor) and not item.is_leaf:
                memo[id(item)] = item.detach().clone()
    return copy.deepcopy(model, memo)


def private_copy(model: nn.Module) -> nn.Module:
    return copy_of(model).cpu().float().eval()


def setting_of(model: nn.Module) -> setting.Setting:
    layers = chip_layers(model)
    if not layers:
        raise InputError(
            f"{type(model).__name__} has none of bittrue's chip layers. Build it from bittrue.ai8x (after "
            "ai8x.install(), `import ai8x` finds that), or convert a plain model with bittrue.convert."
        )
    by_chip = {layer.setting.chip.name: name for name, layer in layers.items()}
    if len(by_chip) > 1:
        found = listing(f"{name} for the {chip}" for chip, name in by_chip.items())
        raise InputError(f"the model mixes devices: {found}. Call ai8x.set_device, then ai8x.update_model(model).")
    return next(iter(layers.values())).setting


def _enter(model: nn.Module, *_: object) -> None:
    setting.push(next(module.setting for module in model.modules() if isinstance(module, ChipLayer)))


def _leave(*_: object) -> None:
    setting.pop()


def keep_setting(model: nn.Module) -> None:
    """Make `ai8x.dev` the model's own while it runs, for model code that reads it in `forward`."""
    if _enter not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_enter, prepend=True)
        model.register_forward_hook(_leave, always_call=True)


def weighted_layers(model: nn.Module) -> dict[str, WeightedLayer]:
    layers = chip_layers(model).items()
    return {label(name): layer for name, layer in layers if isinstance(layer, WeightedLayer) and layer.op is not None}


def to_simulate_mode(model: nn.Module, called: set[ChipLayer]) -> None:
    """Quantize whatever is still in training, and check the result. Layers that are never called may hold anything."""
    for name, layer in chip_layers(model).items():
        layer.frozen = None
        layer.refresh()
        if layer in called:
            with place(label(name)):
                checks.check_parameters(layer)
    weighted = {name: layer for name, layer in weighted_layers(model).items() if layer in called}
    training = {
        name: layer for name, layer in weighted.items() if not layer.setting.simulate and not layer.holds_integers()
    }
    _warn_of_changes(training)
    for layer in training.values():
        layer.quantize_parameters()
    for module in model.modules():
        if isinstance(module, ChipLayer | Rounding):
            module.setting = replace(module.setting, simulate=True)
    for name, layer in weighted.items():
        with place(name):
            checks.check_integers(layer)


def _warn_of_changes(training: dict[str, WeightedLayer]) -> None:
    aware = {
        name: x for name, x in training.items() if isinstance(x, QuantizationAwareModule) and x.is_quantization_aware
    }
    if plain := [name for name in training if name not in aware]:
        warn(
            f"{listing(plain)}: never trained with quantization, so the weights are quantized as they are, and the "
            "chip will not compute what the float model does. Use bittrue.prepare_qat and train on."
        )
    if odd := [name for name, x in aware.items() if x.op.bias is not None and int(x.bias_bits) not in (0, x.bits)]:
        warn(f"{listing(odd)}: trained with bias_bits other than weight_bits, which the quantizer uses for both.")


def drop_inner_scales(trace: Trace) -> None:
    """Only firmware can apply a final scale, so the chip ignores one in mid-network."""
    scaled = {step.name: step.layer for step in trace.feeding_layers if step.layer and step.layer.exponent}
    for layer in scaled.values():
        layer.set_exponent(0.0)
    if scaled:
        warn(
            f"{listing(scaled)}: the final scale of a layer in mid-network is ignored, as the chip cannot apply it. "
            "Calibrate with bittrue.prepare_qat and train again to have training match."
        )
