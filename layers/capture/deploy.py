"""A model as the chip will have it: in simulate mode, with integer parameters that are known to be valid."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from bittrue.files import InputError, brief, listing, place, warn
from bittrue.layers import setting
from bittrue.layers.base import ChipLayer, chip_layers, label
from bittrue.layers.capture import checks
from bittrue.layers.capture.tracing import Compute, Trace, intercepted, leaves
from bittrue.layers.elementary import Rounding
from bittrue.layers.modes import unwrap
from bittrue.layers.weighted import QuantizationAwareModule, WeightedLayer
from bittrue.targets.max7800x import stored_weights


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
    try:
        return copy.deepcopy(model, dict(memo))
    except TypeError:  # an open file or a lock, say: the copy can share it
        for item in (x for module in model.modules() for x in leaves(vars(module)) if not isinstance(x, nn.Module)):
            try:
                copy.copy(item)
            except TypeError:
                memo[id(item)] = item
    try:
        return copy.deepcopy(model, memo)
    except TypeError as error:
        raise InputError(f"{type(model).__name__} cannot be copied: {brief(error)}. Remove that attribute.") from error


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
    training = {name: x for name, x in weighted.items() if not x.setting.simulate and not x.holds_integers()}
    _warn_of_changes(training)
    for layer in training.values():
        layer.quantize_parameters()
    for module in model.modules():
        if isinstance(module, ChipLayer | Rounding):
            module.setting = replace(module.setting, simulate=True)
    for name, layer in weighted.items():
        with place(name):
            checks.check_integers(layer)


def quantized_copy(model: nn.Module) -> nn.Module:
    """In simulate mode, with integers in every layer, whether it is called or not."""
    quantized = private_copy(model)
    to_simulate_mode(quantized, set(chip_layers(quantized).values()))
    return quantized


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


def _layer_integers(model: nn.Module, inputs: list[Tensor]) -> dict[str, Tensor]:
    results = {}

    def keep(name: str, layer: ChipLayer, compute: Compute, operands: tuple[Tensor, ...]) -> Tensor:
        y = compute(*operands)
        results[name] = y.double() * 2.0**-layer.exponent / (1 if layer.setting.simulate else layer.training_unit)
        return y

    with torch.no_grad(), intercepted(model, keep):
        model(*inputs)
    return results


@contextmanager
def same_as_trained(model: nn.Module, trace: Trace) -> Iterator[None]:
    """Warn if a model in quantization-aware training computes something else once it is in simulate mode."""
    layers = [step.layer for step in trace.layer_steps]
    weighted = [layer for layer in layers if isinstance(layer, WeightedLayer) and layer.op is not None]
    aware = [x for x in weighted if isinstance(x, QuantizationAwareModule) and x.is_quantization_aware and x.bn is None]
    if not weighted or aware != weighted or any(x.setting.simulate or x.holds_integers() for x in aware):
        yield
        return
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randint(-128, 128, ref.shape, generator=generator).float() for ref in trace.inputs]
    trained = _layer_integers(model, [x / 128 for x in inputs])
    yield
    for name, values in _layer_integers(model, inputs).items():
        if name in trained and not torch.equal(values, trained[name]):
            warn(
                f"{name}: the chip does not compute here what training does. Look for an element-wise layer that does "
                "not saturate (ai8x.update_model mends that), and for constants in forward that are meant for -1..1."
            )
            return


def drop_inner_scales(trace: Trace) -> None:
    scaled = {step.name: step.layer for step in trace.feeding_layers if step.layer and step.layer.exponent}
    for layer in scaled.values():
        layer.set_exponent(0.0)
    stored_weights.warn_of_inner_scales(scaled)
