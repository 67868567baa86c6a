"""A model that has chip layers among its plain ones is converted as the plain model that it computes in training."""

import functools

import torch
from torch import Tensor, nn

from bittrue.files import InputError, listing, place
from bittrue.layers.arithmetic import quantizer
from bittrue.layers.base import ChipLayer, chip_layers, label
from bittrue.layers.eltwise import Eltwise
from bittrue.layers.weighted import QuantizationAwareModule


def _accumulator_gain(layer: QuantizationAwareModule) -> float:
    """What the layer multiplies its accumulators by. A wide layer keeps the power of two that stretches its weights."""
    if not layer.adjust_output_shift:
        return 1.0 if layer.wide else 2.0 ** float(layer.output_shift - layer.activation_threshold)
    if layer.wide:
        quantile = float(layer.shift_quantile)
        return 2.0 ** float(quantizer.weight_exponent(layer.op.weight, layer.op.bias, layer.bits, quantile))
    return 2.0 ** float(-layer.activation_threshold)


class _Unrounded(nn.Module):
    """What a chip layer computes in training, without its rounding."""

    def __init__(self, layer: ChipLayer) -> None:
        super().__init__()
        self.gain = 1.0
        self.final_gain = 2.0**layer.exponent
        self.subtracts = False
        if isinstance(layer, Eltwise) and layer.kind in ("add", "sub"):
            self.subtracts = layer.kind == "sub"
            self.clamps = layer.clamps
        elif isinstance(layer, QuantizationAwareModule):
            self.clamps = bool(layer.clamp_activation) and layer.op is not None and not layer.wide
            if layer.op is not None:
                self.gain = _accumulator_gain(layer)
            stages = {"pool": layer.pool, "op": layer.op, "bn": layer.bn, "activate": layer.activate}
            for name, stage in stages.items():
                if stage is not None:
                    self.add_module(name, stage)
        else:
            raise InputError(f"{type(layer).__name__} has no plain form. Replace it, or use only ai8x layers.")

    def forward(self, *operands: Tensor) -> Tensor:
        values = functools.reduce(torch.sub if self.subtracts else torch.add, operands)
        for name, stage in self.named_children():
            if name == "activate" and self.gain != 1:
                values = values * self.gain
            values = stage(values)
        if self.clamps:
            values = values.clamp(-1, 1)
        return values if self.final_gain == 1 else values * self.final_gain


def replace_chip_layers(model: nn.Module) -> None:
    """Put plain modules in the place of the model's chip layers. A model with no other weights is refused."""
    layers = chip_layers(model)
    parts_of_layers = {module for layer in layers.values() for module in layer.modules()}
    other_modules = [module for module in model.modules() if module not in parts_of_layers]
    has_plain_weights = any(list(module.parameters(recurse=False)) for module in other_modules)
    if layers and not has_plain_weights:
        raise InputError(f"{listing(map(label, layers))}: a chip layer already, so there is nothing to convert.")
    if any(layer.setting.simulate for layer in layers.values()):
        raise InputError("its chip layers are in simulate mode. Give the model as it was trained, with float weights.")

    replacements = {}
    for name, layer in layers.items():
        with place(name):
            replacements[layer] = _Unrounded(layer).eval()
    for parent in list(model.modules()):
        for name, child in parent._modules.items():
            if isinstance(child, ChipLayer):
                parent._modules[name] = replacements[child]
