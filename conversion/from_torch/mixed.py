"""A model that mixes chip layers with plain ones, as the plain model that it computes."""

import functools

import torch
from torch import Tensor, nn

from bittrue.files import InputError, listing, place
from bittrue.layers.arithmetic import quantizer
from bittrue.layers.base import ChipLayer, chip_layers, label
from bittrue.layers.eltwise import Eltwise
from bittrue.layers.weighted import QuantizationAwareModule


def _gain(layer: QuantizationAwareModule) -> float:
    """What the sums are multiplied by. A wide layer keeps the power of two that stretches its weights."""
    if not layer.adjust_output_shift:
        return 1.0 if layer.wide else 2.0 ** float(layer.output_shift - layer.activation_threshold)
    stretch = quantizer.weight_exponent(layer.op.weight, layer.op.bias, layer.bits, float(layer.shift_quantile))
    return 2.0 ** float(stretch if layer.wide else -layer.activation_threshold)


class _Unrounded(nn.Module):
    """A chip layer in training, without its rounding."""

    def __init__(self, layer: ChipLayer) -> None:
        super().__init__()
        self.gain, self.final_gain, self.join = 1.0, 2.0**layer.exponent, torch.add
        if isinstance(layer, Eltwise) and layer.kind in ("add", "sub"):
            self.join, self.clamps = getattr(torch, layer.kind), layer.clamps
        elif isinstance(layer, QuantizationAwareModule):
            self.clamps = bool(layer.clamp_activation) and layer.op is not None and not layer.wide
            if layer.op is not None:
                self.gain = _gain(layer)
            for name in ("pool", "op", "bn", "activate"):
                if (child := getattr(layer, name)) is not None:
                    self.add_module(name, child)
        else:
            raise InputError(f"{type(layer).__name__} has no plain form. Replace it, or use only ai8x layers.")

    def forward(self, *operands: Tensor) -> Tensor:
        y = functools.reduce(self.join, operands)
        for name, child in self.named_children():
            y = child(y * self.gain if name == "activate" and self.gain != 1 else y)
        y = y.clamp(-1, 1) if self.clamps else y
        return y if self.final_gain == 1 else y * self.final_gain


def with_plain_layers(model: nn.Module) -> nn.Module:
    """In place."""
    layers = chip_layers(model)
    inside = {module for layer in layers.values() for module in layer.modules()}
    if layers and not any(module not in inside and [*module.parameters(False)] for module in model.modules()):
        raise InputError(f"{listing(map(label, layers))}: a chip layer already, so there is nothing to convert.")
    if any(layer.setting.simulate for layer in layers.values()):
        raise InputError("its chip layers are in simulate mode. Give the model as it was trained, with float weights.")
    plain = {}
    for name, layer in layers.items():
        with place(name):
            plain[layer] = _Unrounded(layer).eval()
    for parent in list(model.modules()):
        parent._modules.update({name: plain[x] for name, x in parent._modules.items() if isinstance(x, ChipLayer)})
    return model
