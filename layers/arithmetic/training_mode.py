"""Float mode and quantization-aware training: the chip's values divided by 128, with gradients."""

from contextlib import nullcontext
from dataclasses import dataclass

from torch import Tensor, nn

from bittrue.graph import ops
from bittrue.layers.arithmetic import kernels, quantizer
from bittrue.layers.elementary import Abs, round_average
from bittrue.precision.straight_through import round_half_up, straight_through
from bittrue.targets.max7800x.devices import Device

TOP = 127 / 128  # the largest activation, as training sees it


@dataclass(frozen=True)
class Flags:
    """A layer's flag parameters as Python values, so that a training step need not wait for a GPU to read them."""

    weight_bits: int  # 0 in float mode
    bias_bits: int
    quantize: bool
    clamp: bool
    adjust: bool
    quantile: float


def pool(op: ops.Pool, x: Tensor, flags: Flags) -> Tensor:
    if op.kind == "max":
        return kernels.max_pool(op, x)

    x = kernels.mean_pool(op, x)
    if flags.quantize:
        x = straight_through(x, lambda mean: round_average(mean * 128, op.rounding) / 128)
    return x.clamp(-1.0, TOP) if flags.clamp else x


def fitted_parameters(op: kernels.Operation, shift: Tensor, flags: Flags) -> tuple[Tensor, Tensor | None, Tensor]:
    """The weight and the bias as this step uses them, and the shift that goes with them."""
    bits = flags.weight_bits or 8
    if flags.adjust:
        shift = -quantizer.weight_exponent(op.weight, op.bias, bits, flags.quantile)

    def fit(values: Tensor, width: int) -> Tensor:
        if flags.adjust:
            values = values * quantizer.power_of_two(-shift)
        steps = 2.0 ** (width - 1)
        return round_half_up(values, steps).clamp(-1.0, 1 - 1 / steps) if flags.weight_bits else values

    return fit(op.weight, bits), None if op.bias is None else fit(op.bias, flags.bias_bits or bits), shift


def outgrows_float32(op: kernels.Operation, weight: Tensor, flags: Flags) -> bool:
    # In units of the largest weight and activation, less room for the bias and for rounding's half
    room = (ops.FLOAT32_EXACT - 2**21 - 2**14) / 2 ** (6 + flags.weight_bits)
    rows = (weight.detach().transpose(0, 1) if isinstance(op, nn.ConvTranspose2d) else weight.detach()).flatten(1)
    return flags.quantize and rows.shape[1] > room and not weight.is_mps and float(rows.abs().sum(1).max()) > room


def sums(op: kernels.Operation, x: Tensor, weight: Tensor, bias: Tensor | None, exactly: bool) -> Tensor:
    """While it trains, a layer leaves autocast alone."""
    with kernels.plain_sums(x) if exactly else nullcontext():
        return kernels.apply_weights(op, x, weight, bias)


def wide_output(y: Tensor, chip: Device, flags: Flags) -> Tensor:
    if flags.quantize and flags.weight_bits:
        # Exact sums lie on this grid already; adding a half to a large one would round it in float32.
        steps = 2.0 ** (chip.wide_resolution_bits - 1)
        y = straight_through(y, lambda sums: round_half_up(sums if sums.is_mps else sums.double(), steps).to(y.dtype))
    return y.clamp(-chip.wide_limit, chip.wide_limit) if flags.clamp else y


def narrow_output(y: Tensor, activate: nn.Module, flags: Flags) -> Tensor:
    if not flags.quantize:
        y = activate(y)
    elif isinstance(activate, Abs):  # the chip rounds first
        rounded = round_half_up(y.detach(), 128).abs()
        y = straight_through(y.abs(), lambda _: rounded)
    else:
        y = round_half_up(activate(y), 128)
    return y.clamp(-1.0, TOP) if flags.clamp else y
