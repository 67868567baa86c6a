"""Where quantization loses a float model's signal, layer by layer."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from bittrue.files import InputError, listing, values
from bittrue.files.values import HIGHEST, LOWEST, Array, Arrays, split
from bittrue.layers import modes
from bittrue.layers.arithmetic import parameters
from bittrue.layers.base import ChipLayer, chip_layers, label
from bittrue.layers.capture import deploy
from bittrue.layers.capture.captured import Captured, capture
from bittrue.layers.capture.tracing import Compute, intercepted
from bittrue.layers.linear import FusedSoftwareLinearReLU
from bittrue.layers.weighted import QuantizationAwareModule, WeightedLayer
from bittrue.precision.noise import decibels, energy


@dataclass(frozen=True)
class LayerNoise:
    """The three ratios are of signal to quantization noise, in dB."""

    name: str
    weight_sqnr: float | None  # None without weights
    output_sqnr: float  # with all the noise of the layers before it
    isolated_sqnr: float  # when it is fed the float model's input
    saturated: float | None  # the share of its values at a limit; None for a wide layer
    unused_range: float | None  # the share of -128..127 beyond its largest magnitude


@dataclass(frozen=True)
class Sensitivity:
    layers: list[LayerNoise]  # the worst `isolated_sqnr` first
    count: int  # of inputs

    def rows(self) -> list[list[str]]:
        def cell(value: float | None, form: str) -> str:
            return "-" if value is None else format(value, form)

        return [
            [
                x.name,
                *(cell(v, ".1f") for v in (x.weight_sqnr, x.output_sqnr, x.isolated_sqnr)),
                *(cell(v, ".1%") for v in (x.saturated, x.unused_range)),
            ]
            for x in self.layers
        ]

    def __str__(self) -> str:
        rows = [list(HEADINGS), *self.rows()]
        widths = [max(map(len, column)) for column in zip(*rows)]
        return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)

    def to_json(self) -> dict[str, Any]:
        def finite(value: Any) -> Any:
            return str(value) if isinstance(value, float) and not math.isfinite(value) else value

        return {
            "count": self.count,
            "layers": [{key: finite(x) for key, x in vars(layer).items()} for layer in self.layers],
        }


HEADINGS = ("layer", "weights, dB", "output, dB", "alone, dB", "saturated", "unused range")


@dataclass
class _Call:
    """One call of a layer. A unit is what the float model's values are multiplied by to give the chip's."""

    layer: ChipLayer
    input_unit: float
    unit: float
    weight_sqnr: float | None = None
    energies: NDArray[np.float64] = field(default_factory=lambda: np.zeros(3))  # signal, noise, noise alone
    values: int = 0
    saturated: int = 0
    largest: float = 0

    def add(self, real: Tensor, operands: tuple[Tensor, ...], chip: Array) -> None:
        limit = getattr(self.layer, "input_magnitude", 128)
        alone = self.layer.integer(*((x * self.input_unit).round().clamp(-limit, limit - 1) for x in operands)).numpy()
        signal = real.double().numpy() * self.unit
        self.energies += [energy(signal), energy(chip - signal), energy(alone - signal)]
        self.values += chip.size
        self.saturated += int(((chip == HIGHEST) | (chip == LOWEST)).sum())
        self.largest = max(self.largest, float(chip.max()) + 1, -float(chip.min()))

    def result(self, name: str) -> LayerNoise:
        signal, noise, alone = self.energies.tolist()
        is_byte = not (getattr(self.layer, "wide", False) or isinstance(self.layer, FusedSoftwareLinearReLU))
        shares = (self.saturated / self.values, 1 - self.largest / 128) if is_byte else (None, None)
        return LayerNoise(name, self.weight_sqnr, decibels(noise, signal), decibels(alone, signal), *shares)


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
    found = parameters.torch_weight(op) * (2.0**-op.requantize.dropped_bits if op.requantize else 1.0)
    wanted, gain = real.op.weight.detach().double().numpy(), 1.0
    if op.requantize is None:  # nothing records the power of two that stretched a wide layer's weights
        fit = float((found * wanted).sum()) / (energy(wanted) or 1)
        gain = 2.0 ** round(math.log2(fit)) if fit > 0 else 1.0
    elif isinstance(real, QuantizationAwareModule) and isinstance(chip, QuantizationAwareModule):
        wanted = wanted * 2.0 ** float(real.output_shift - real.activation_threshold)
        gain = 2.0 ** float(real.activation_threshold - chip.activation_threshold)
    return gain, decibels(energy(found - wanted * gain), energy(wanted * gain))


def _calls(real_model: nn.Module, captured: Captured) -> dict[str, _Call]:
    twins = {label(name): layer for name, layer in chip_layers(real_model).items()}
    calls: dict[str, _Call] = {}
    for step in captured.trace.layer_steps:
        feeder = next((x for x in captured.trace.upstream(step.inputs, through_layers=False) if x.layer), None)
        unit = calls[feeder.name].unit if feeder else 128.0
        chip, real = step.target, twins.get(step.name.partition("#")[0])
        calls[step.name] = call = _Call(chip, unit, unit)
        if isinstance(chip, WeightedLayer) and chip.op is not None:
            if not isinstance(real, WeightedLayer) or real.op is None or real.op.weight.shape != chip.op.weight.shape:
                raise InputError(f"{step.name}: the float model has no such layer. Both must be of one architecture.")
            gain, call.weight_sqnr = _weights(real, chip)
            call.unit *= gain
    return calls


def sensitivity(float_model: nn.Module, chip_model: nn.Module, batches: Iterable[Arrays]) -> Sensitivity:
    real_model, count, in_training_range = _without_rounding(float_model), 0, None
    calls: dict[str, _Call] = {}
    for arrays in batches:
        if not count:
            captured = capture(chip_model, [x.shape[1:] for x in arrays])
            calls = _calls(real_model, captured)
        if in_training_range is None and any(x.any() for x in arrays):  # zeros do not tell
            in_training_range = all(x.dtype.kind == "f" and np.abs(x).max() <= 1 for x in arrays)
        arrays = values.as_shaped(tuple(arrays), captured.input_shapes)
        whole = tuple(values.to_chip(x, "unit" if in_training_range else None) for x in arrays)
        for batch in split(whole, captured.rows_within(2**23, every_layer=True)):
            _add_batch(real_model, calls, batch, captured.simulate(batch, layers=True).layers)
            count += len(batch[0])
    if not count:
        raise InputError("there are no inputs to measure on. Give at least one batch.")
    if unmet := [name for name, call in calls.items() if not call.values and call.weight_sqnr is not None]:
        raise InputError(f"{listing(unmet)}: the float model never calls it. Both must be of one architecture.")
    results = [call.result(name) for name, call in calls.items() if call.values]
    return Sensitivity(sorted(results, key=lambda layer: layer.isolated_sqnr), count)


def _add_batch(real_model: nn.Module, calls: dict[str, _Call], batch: values.Batch, chip: dict[str, Array]) -> None:
    def watch(name: str, layer: ChipLayer, compute: Compute, operands: tuple[Tensor, ...]) -> Tensor:
        y = compute(*operands)
        if name in calls:
            calls[name].add(y * 2.0**-layer.exponent, operands, chip[name])
        return y

    with torch.no_grad(), intercepted(real_model, watch):
        real_model(*(torch.from_numpy(x / np.float32(128)) for x in batch))
