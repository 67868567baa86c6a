"""The steps of a layer as modules of their own, for code that builds its own layers, as the vendor's NAS does.

bittrue's layers do not run these. They are views of the same rules, under the ai8x interface's names.
"""

from typing import Any

import torch
from torch import Tensor, nn

from bittrue.layers.arithmetic import quantizer
from bittrue.layers.arithmetic.training_mode import TOP
from bittrue.layers.elementary import (
    AvgPoolFloor,
    AvgPoolRound,
    Clamp,
    Empty,
    Floor,
    FloorQat,
    Quantize,
    Round,
    RoundQat,
)
from bittrue.layers.setting import for_new_layer


class _PassesGradient(torch.autograd.Function):
    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient, None, None


class QuantizationFunction(_PassesGradient):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bits: int = 8, extra_bit_shift: int = 0) -> Tensor:
        return Quantize(bits, extra_bit_shift).round(x)


class FloorFunction(_PassesGradient):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return Floor().round(x)


class AvgPoolFloorFunction(_PassesGradient):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return AvgPoolFloor().round(x)


class RoundFunction(_PassesGradient):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return Round().round(x)


class Scaler(nn.Module):
    """Multiplies, and in simulate mode floors."""

    def __init__(self) -> None:
        super().__init__()
        self.floor = Floor()

    def forward(self, x: Tensor, s: Tensor) -> Tensor:
        return self.floor(x * s) if self.floor.setting.simulate else x * s


class OutputShiftLimit(nn.Module):
    """The shift that stretches these parameters over -1..1."""

    weight_bits = 8  # a layer sets its own, as the limits of the shift depend on them

    def __init__(self, shift_quantile: float = 1.0) -> None:
        super().__init__()
        self.shift_quantile = shift_quantile

    def forward(self, x: Tensor, _: Any) -> Tensor:
        return -quantizer.weight_exponent(x, None, self.weight_bits, self.shift_quantile)


class OutputShiftPassthrough(nn.Module):
    def forward(self, _: Any, x: Tensor) -> Tensor:
        return x


class ID3(nn.Module):
    def forward(self, x: Tensor, _: Any) -> Tensor:
        return x


class One(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.ones(1, device=x.device)


class OutputScale(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return quantizer.power_of_two(x)


class WeightScale(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return quantizer.power_of_two(-x)


# The variants for export compute what their originals do, without an autograd function.


class FloorONNX(Floor):
    traceable = True


class FloorQatONNX(FloorQat):
    traceable = True


class RoundQatONNX(RoundQat):
    traceable = True


class QuantizeONNX(Quantize):
    traceable = True

    def __init__(self, num_bits: int = 8) -> None:
        super().__init__(num_bits)


class ScalerONNX(Scaler):
    def __init__(self) -> None:
        super().__init__()
        self.floor = FloorONNX()


class OutputShiftONNX(OutputShiftLimit):
    def __init__(self) -> None:
        super().__init__()


class OutputScaleONNX(OutputScale): ...


class WeightScaleONNX(WeightScale): ...


def _fraction(bits: int) -> Clamp:
    return Clamp(-1.0, 1 - 2.0 ** (1 - bits))


def quantize_clamp(
    wide: bool, quantize_activation: bool = False, clamp_activation: bool = False, weight_bits: int = 8
) -> tuple[nn.Module, nn.Module]:
    """The rounding and the saturation of a layer's output, in the current mode."""
    setting = for_new_layer()
    if setting.simulate:
        top = 2 ** (setting.chip.accumulator_bits - 1) if wide else 128
        return Quantize(9 - weight_bits if wide else 8), Clamp(-top, top - 1)
    rounding = Quantize(setting.chip.wide_resolution_bits if wide else 8)
    saturation = Clamp(-setting.chip.wide_limit, setting.chip.wide_limit) if wide else _fraction(8)
    return rounding if quantize_activation else Empty(), saturation if clamp_activation else Empty()


def quantize_clamp_pool(
    pooling: str | None, quantize_activation: bool = False, clamp_activation: bool = False
) -> tuple[nn.Module, nn.Module]:
    """The same after pooling, of which only an average needs them."""
    setting = for_new_layer()
    if pooling != "Avg":
        return Empty(), Empty()
    if setting.simulate:
        return AvgPoolRound() if setting.round_avg else AvgPoolFloor(), Clamp(-128, 127)
    rounding = RoundQat() if setting.round_avg else FloorQat()
    return rounding if quantize_activation else Empty(), Clamp(-1.0, TOP) if clamp_activation else Empty()


def quantize_clamp_parameters(weight_bits: int, bias_bits: int) -> tuple[nn.Module, nn.Module, nn.Module, nn.Module]:
    """The rounding of the weights and of the bias, and then the saturation of each."""
    if for_new_layer().simulate:
        return Quantize(weight_bits - 7), Quantize(2 * weight_bits - 15), Empty(), Empty()
    if not (weight_bits or bias_bits):
        return Empty(), Empty(), Empty(), Empty()
    return Quantize(weight_bits), Quantize(bias_bits), _fraction(weight_bits), _fraction(bias_bits)


OF_A_LAYER = (
    *("calc_out_shift", "calc_weight_scale", "calc_out_scale", "scale", "quantize", "clamp", "quantize_pool"),
    *("clamp_pool", "quantize_weight", "quantize_bias", "clamp_weight", "clamp_bias"),
)


def of_layer(layer: Any) -> dict[str, nn.Module]:
    """What the ai8x interface has as attributes of a layer, for its present flags."""
    rounds = bool(layer.quantize_activation)
    clamps = bool(layer.clamp_activation)
    bits = int(layer.weight_bits)
    limit = OutputShiftLimit(float(layer.shift_quantile))
    limit.weight_bits = layer.bits
    modules = (
        *((limit, WeightScale()) if layer.adjust_output_shift else (OutputShiftPassthrough(), One())),
        *(OutputScale(), Scaler()),
        *quantize_clamp(layer.wide, rounds, clamps, bits),
        *quantize_clamp_pool(layer.pooling, rounds, clamps),
        *quantize_clamp_parameters(bits, int(layer.bias_bits)),
    )
    return dict(zip(OF_A_LAYER, modules, strict=True))
