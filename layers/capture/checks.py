"""Checks on a model where it enters bittrue. A layer's `forward` can make none: constructors run it on noise."""

import torch
from torch import Tensor, nn

from bittrue.files.errors import InputError, UnsupportedError, listing
from bittrue.layers.arithmetic.quantizer import is_whole
from bittrue.layers.base import ChipLayer, chip_layers, is_narrow, label
from bittrue.layers.capture import movement
from bittrue.layers.capture.tracing import Step, Trace
from bittrue.layers.constraints import WIDTHS
from bittrue.layers.elementary import Abs, Empty
from bittrue.layers.weighted import FOLD_FIRST, QuantizationAwareModule, WeightedLayer

_WEIGHTED = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.Linear, nn.RNNBase)


def check_types(model: nn.Module) -> None:
    for name, layer in chip_layers(model).items() if isinstance(model, nn.Module) else ():
        if isinstance(layer, WeightedLayer) and layer.op is not None and is_narrow(layer.op.weight):
            raise InputError(
                f"{label(name)}: its parameters are {layer.op.weight.dtype}, which may have rounded them. "
                "Call model.float(), and then load the checkpoint again."
            )


def check_parameters(layer: ChipLayer) -> None:
    """What must hold before quantizing as well as after."""
    for name, values in layer.named_parameters():
        if not torch.isfinite(values).all():
            raise InputError(f"{name} holds NaN or infinity. Training diverged: go back to an earlier checkpoint.")
    if layer.exponent % 1 or abs(layer.exponent) > 64:
        raise InputError(
            f"final_scale is {layer.exponent:g}, and it must be a whole exponent within ±64. Calibrate again."
        )
    if isinstance(layer, WeightedLayer) and type(layer.activate) not in (nn.ReLU, Abs, Empty, nn.Identity):
        raise InputError(f"its activation is {type(layer.activate).__name__}, and the chip has only ReLU and Abs.")
    if isinstance(layer, QuantizationAwareModule) and layer.op is not None:
        if layer.bits not in WIDTHS:
            raise InputError(f"weight_bits is {layer.bits}, and the chip has weights of 1, 2, 4 or 8 bits.")
        if not 0 <= float(layer.shift_quantile) <= 1:
            raise InputError(f"shift_quantile is {float(layer.shift_quantile):g}, and it must be within 0..1.")
        if layer.bn is not None:
            raise InputError(f"its batch normalization was never folded, and the chip has none. {FOLD_FIRST}")


def check_integers(layer: WeightedLayer) -> None:
    """The parameters must be ones that the chip can hold."""
    weight, bias, top = layer.op.weight.detach(), layer.op.bias, 2 ** (layer.bits - 1)
    if not layer.holds_integers() or (bias is not None and not is_whole(bias)):
        raise InputError(
            "it is in simulate mode, but its weights or biases are not integers: they were never quantized. "
            "Load the quantized checkpoint (bittrue quantize makes it), or build the model with simulate=False."
        )
    binary = layer.bits == 1 and bool((weight.abs() == 1).all())
    if not (binary and layer.setting.chip.binary_weights):
        hint = "Binary weights need the MAX78002." if binary else "Check weight_bits, or quantize again."
        _require_within(weight, -top, top - 1, f"{layer.bits}-bit weights", hint)
    if not isinstance(layer, QuantizationAwareModule):
        if bias is not None:
            _require_within(bias.detach(), -(2**15), 2**15 - 1, "stored biases", "Quantize again.")
        return
    if bias is not None:
        _require_within(bias.detach(), -128 * top, 128 * top - 1, "stored biases", "Quantize again.")
    total = float(layer.output_shift) + 8 - layer.bits
    if not layer.wide and (total % 1 or abs(total) > 15):
        raise InputError(
            f"its total shift, output_shift + 8 - weight_bits, is {total:g}, and the chip shifts by whole steps "
            "within -15..15. Quantize the trained checkpoint again, or correct output_shift."
        )


def _require_within(values: Tensor, low: int, high: int, what: str, remedy: str) -> None:
    if values.min() < low or values.max() > high:
        span = f"{float(values.min()):g}..{float(values.max()):g}"
        raise InputError(f"its {what} span {span}, which is out of the range {low}..{high}. {remedy}")


def check_plain_layers(trace: Trace, strict: bool) -> None:
    """Refuse torch's own layers with weights; with `strict`, any in mid-network that computes something."""
    middle = set(trace.feeding_layers)

    def offends(step: Step) -> bool:
        if isinstance(step.module, _WEIGHTED):
            return True
        has_state = bool(step.module.state_dict())
        return step in middle and (strict or has_state) and step.name != "pad" and movement.moves(step) is None

    offenders = dict.fromkeys(str(step) for step in trace.steps if step.in_plain_layer and offends(step))
    if offenders:
        raise UnsupportedError(
            f"{listing(offenders)}: a plain torch layer among chip layers, which the chip does not run. "
            "Use the ai8x layer that includes it (ai8x.Conv2d, ai8x.FusedConv2dReLU, ai8x.Linear, ...), "
            "or convert the float model with bittrue.convert."
        )


def check_registered(trace: Trace) -> None:
    if trace.strays:
        raise InputError(
            f"{listing(dict.fromkeys(trace.strays))}: a chip layer that is no submodule of the model, so it is neither "
            "saved, quantized nor put in simulate mode. Create it in __init__, as an attribute or in an nn.ModuleList."
        )


def check_dropout(trace: Trace) -> None:
    for step in trace.steps:
        if step.name in movement.DROPOUTS and step.argument(2, "training", True) and step.argument(1, "p", 0.5):
            raise UnsupportedError(f"{step} drops values at random, even in evaluation. Pass training=self.training.")
