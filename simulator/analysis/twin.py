"""A float model of chip layers beside its quantized twin: the same layers, in other numbers."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from bittrue.files import InputError, listing
from bittrue.files.values import Arrays, Batch
from bittrue.layers import modes
from bittrue.layers.arithmetic import parameters
from bittrue.layers.base import ChipLayer, chip_layers, label
from bittrue.layers.capture import deploy, running
from bittrue.layers.capture.captured import Captured
from bittrue.layers.capture.tracing import Compute, Interceptor, intercepted
from bittrue.layers.weighted import QuantizationAwareModule, WeightedLayer
from bittrue.precision.noise import decibels, energy


@dataclass
class Call:
    """One call of a chip's layer. A unit is what the float model's values are multiplied by to give the chip's."""

    layer: ChipLayer
    input_unit: float
    unit: float
    weight_sqnr: float | None = None

    def alone(self, operands: tuple[Tensor, ...]) -> Tensor:
        """The chip's integers, for the float model's operands."""
        limit = getattr(self.layer, "input_magnitude", 128)
        return self.layer.integer(*((x * self.input_unit).round().clamp(-limit, limit - 1) for x in operands))


def _without_rounding(float_model: nn.Module) -> nn.Module:
    model = deploy.private_copy(float_model)
    if deploy.setting_of(model).simulate:
        raise InputError("the float model is in simulate mode. It comes first, and the chip's model second.")
    modes.fuse_bn_layers(model)
    for layer in chip_layers(model).values():
        layer.frozen = None
        if isinstance(layer, QuantizationAwareModule):
            shift = 0 if layer.adjust_output_shift else float(layer.output_shift)
            layer.assign(weight_bits=0, quantize_activation=0, adjust_output_shift=0, output_shift=shift)
    return model


def _weights(real: WeightedLayer, chip: WeightedLayer) -> tuple[float, float]:
    """How much larger the chip's effective weights are meant to be than the float model's, and their SQNR."""
    op = chip.weighted_op()
    found = parameters.torch_weight(op) * (2.0**-op.rescale.dropped_bits if op.rescale else 1.0)
    wanted, gain = real.op.weight.detach().double().numpy(), 1.0
    if op.rescale is None:  # nothing records the power of two that stretched a wide layer's weights
        fit = float((found * wanted).sum()) / (energy(wanted) or 1)
        gain = 2.0 ** round(math.log2(fit)) if fit > 0 else 1.0
    elif isinstance(real, QuantizationAwareModule) and isinstance(chip, QuantizationAwareModule):
        wanted = wanted * 2.0 ** float(real.output_shift - real.activation_threshold)
        gain = 2.0 ** float(real.activation_threshold - chip.activation_threshold)
    return gain, decibels(energy(found - wanted * gain), energy(wanted * gain))


def _calls(real_model: nn.Module, captured: Captured) -> dict[str, Call]:
    twins = {label(name): layer for name, layer in chip_layers(real_model).items()}
    calls: dict[str, Call] = {}
    for step in captured.trace.layer_steps:
        feeder = next((x for x in captured.trace.upstream(step.inputs, through_layers=False) if x.layer), None)
        unit = calls[feeder.name].unit if feeder else 128.0
        chip, real = step.target, twins.get(step.name.partition("#")[0])
        calls[step.name] = call = Call(chip, unit, unit)
        if isinstance(chip, WeightedLayer) and chip.op is not None:
            if not isinstance(real, WeightedLayer) or real.op is None or real.op.weight.shape != chip.op.weight.shape:
                raise InputError(f"{step.name}: the float model has no such layer. Both must be of one architecture.")
            gain, call.weight_sqnr = _weights(real, chip)
            call.unit *= gain
    return calls


class Twin:
    def __init__(self, float_model: nn.Module, chip: Captured) -> None:
        self.chip, self._real = chip, _without_rounding(float_model)
        self.calls = _calls(self._real, chip)
        self._last = {x.name for x in chip.trace.upstream(chip.trace.outputs, through_layers=False) if x.layer}

    def run(self, batch: Batch, interceptor: Interceptor) -> None:
        """Run the float model on the chip's input."""
        with torch.no_grad(), intercepted(self._real, interceptor):
            self._real(*(torch.from_numpy(x / np.float32(128)) for x in batch))

    def outputs(self, batch: Batch, quantized: str | None = None) -> Arrays:
        """The float model's outputs in the chip's numbers, so that the same labels serve both.

        The call that is named `quantized` is computed as on the chip.
        """
        last = {}

        def watch(name: str, layer: ChipLayer, compute: Compute, operands: tuple[Tensor, ...]) -> Tensor:
            if name not in self.calls:
                return compute(*operands)
            unit = self.calls[name].unit * 2.0**-layer.exponent
            y = (self.calls[name].alone(operands) / unit).float() if name == quantized else compute(*operands)
            if name in self._last:
                last[name] = (y * unit).numpy()
            return y

        self.run(batch, watch)
        require_met(sorted(self._last - last.keys()))
        return running.finish_on_host(self.chip.module, self.chip.trace, batch, last)


def require_met(unmet: list[str]) -> None:
    if unmet:
        raise InputError(f"{listing(unmet)}: the float model never calls it. Both must be of one architecture.")
