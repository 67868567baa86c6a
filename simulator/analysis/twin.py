"""A quantized model's *float twin*: the same chip layers with their trained weights, run without any rounding.

The twin computes in training mode's numbers, where the chip's 128 is 1.0. Quantization may also have rescaled a layer
by a power of two. So each call of a layer has a *unit*: the factor from the twin's values to the chip's integers. With
the units, the two models can be compared layer by layer, and one layer of the twin can be swapped for the chip's.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from bittrue.files import InputError, listing
from bittrue.files.values import Array, Arrays, Batch
from bittrue.layers import modes
from bittrue.layers.arithmetic import parameters
from bittrue.layers.base import ChipLayer, chip_layers, label
from bittrue.layers.capture import deploy, running
from bittrue.layers.capture.captured import Captured
from bittrue.layers.capture.tracing import Compute, Interceptor, intercepted
from bittrue.layers.weighted import QuantizationAwareModule, WeightedLayer
from bittrue.precision.noise import decibels, energy

_INPUT_UNIT = 128.0


@dataclass(frozen=True)
class LayerCall:
    """One call of a layer of the quantized model."""

    layer: ChipLayer
    input_unit: float
    output_unit: float
    weight_sqnr: float | None = None  # in dB. None without weights

    def on_chip(self, float_operands: tuple[Tensor, ...]) -> Tensor:
        """The integers that the chip's layer computes from the twin's operands."""
        limit = self.layer.input_magnitude if isinstance(self.layer, WeightedLayer) else 128
        operands = [(operand * self.input_unit).round().clamp(-limit, limit - 1) for operand in float_operands]
        return self.layer.integer(*operands)


def _without_rounding(float_model: nn.Module) -> nn.Module:
    """A copy with batch normalization folded, and with the rounding of quantization-aware training turned off."""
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


def _compare_weights(float_layer: WeightedLayer, chip_layer: WeightedLayer) -> tuple[float, float]:
    """The gain by which quantization meant to scale the weights, and their signal-to-noise ratio in dB."""
    op = chip_layer.weighted_op()
    chip_weight = parameters.torch_weight(op) * (2.0**-op.rescale.dropped_bits if op.rescale else 1.0)
    float_weight = float_layer.op.weight.detach().double().numpy()
    gain = 1.0
    if op.rescale is None:
        # Nothing records the power of two that stretched a wide layer's weights, so it is fitted by least squares.
        fitted_gain = float((chip_weight * float_weight).sum()) / (energy(float_weight) or 1)
        if fitted_gain > 0:
            gain = 2.0 ** round(math.log2(fitted_gain))
    elif isinstance(float_layer, QuantizationAwareModule) and isinstance(chip_layer, QuantizationAwareModule):
        float_weight = float_weight * 2.0 ** float(float_layer.output_shift - float_layer.activation_threshold)
        gain = 2.0 ** float(float_layer.activation_threshold - chip_layer.activation_threshold)
    signal = float_weight * gain
    return gain, decibels(energy(chip_weight - signal), energy(signal))


def _layer_calls(float_model: nn.Module, chip_model: Captured) -> dict[str, LayerCall]:
    """By name, in the order of the calls. A call's input has the unit of the layer that feeds it."""
    float_layers = {label(name): layer for name, layer in chip_layers(float_model).items()}
    calls: dict[str, LayerCall] = {}
    for step in chip_model.trace.layer_steps:
        earlier_steps = chip_model.trace.upstream(step.inputs, through_layers=False)
        feeder = next((earlier for earlier in earlier_steps if earlier.layer), None)
        input_unit = calls[feeder.name].output_unit if feeder else _INPUT_UNIT
        chip_layer = step.target
        if not isinstance(chip_layer, WeightedLayer) or chip_layer.op is None:
            calls[step.name] = LayerCall(chip_layer, input_unit, input_unit)
            continue
        layer_name, _, _ = step.name.partition("#")  # a layer's later calls are name#2, name#3, ...
        float_layer = float_layers.get(layer_name)
        if (
            not isinstance(float_layer, WeightedLayer)
            or float_layer.op is None
            or float_layer.op.weight.shape != chip_layer.op.weight.shape
        ):
            raise InputError(f"{step.name}: the float model has no such layer. Both must be of one architecture.")
        gain, weight_sqnr = _compare_weights(float_layer, chip_layer)
        calls[step.name] = LayerCall(chip_layer, input_unit, input_unit * gain, weight_sqnr)
    return calls


class FloatTwin:
    def __init__(self, float_model: nn.Module, chip_model: Captured) -> None:
        self.chip_model = chip_model
        self._float_model = _without_rounding(float_model)
        self.calls = _layer_calls(self._float_model, chip_model)
        final_steps = chip_model.trace.upstream(chip_model.trace.outputs, through_layers=False)
        self._final_layers = {step.name for step in final_steps if step.layer}

    def run(self, batch: Batch, interceptor: Interceptor) -> None:
        """Run the twin on the chip's input. The interceptor sees each call of a layer, and gives its result."""
        inputs = [torch.from_numpy(array / np.float32(_INPUT_UNIT)) for array in batch]
        with torch.no_grad(), intercepted(self._float_model, interceptor):
            self._float_model(*inputs)

    def outputs(self, batch: Batch, quantized_call: str | None = None) -> Arrays:
        """The twin's outputs in the chip's numbers, so that the same labels serve both.

        The call that is named `quantized_call` is computed as on the chip.
        """
        final_outputs: dict[str, Array] = {}

        def intercept(name: str, layer: ChipLayer, compute: Compute, operands: tuple[Tensor, ...]) -> Tensor:
            if name not in self.calls:
                return compute(*operands)
            call = self.calls[name]
            unit = call.output_unit * 2.0**-layer.exponent  # the twin's layer also applies its final scale
            output = (call.on_chip(operands) / unit).float() if name == quantized_call else compute(*operands)
            if name in self._final_layers:
                final_outputs[name] = (output * unit).numpy()
            return output

        self.run(batch, intercept)
        require_all_called(uncalled=sorted(self._final_layers - final_outputs.keys()))
        return running.finish_on_host(self.chip_model.module, self.chip_model.trace, batch, final_outputs)


def require_all_called(uncalled: list[str]) -> None:
    """`uncalled` names the quantized model's layers that a run of the twin did not reach."""
    if uncalled:
        raise InputError(f"{listing(uncalled)}: the float model never calls it. Both must be of one architecture.")
