"""Checks on a model where it enters bittrue. A layer's `forward` can make none: constructors run it on noise."""

import torch
from torch import nn

from bittrue.files import InputError, UnsupportedError, listing
from bittrue.files.values import as_array
from bittrue.layers.arithmetic.quantizer import is_whole
from bittrue.layers.base import ChipLayer, chip_layers, is_narrow, label
from bittrue.layers.capture import movement
from bittrue.layers.capture.tracing import Step, Trace
from bittrue.layers.elementary import Abs, Empty
from bittrue.layers.weighted import FOLD_FIRST, QuantizationAwareModule, WeightedLayer
from bittrue.targets.max7800x import stored_weights
from bittrue.targets.max7800x.devices import WIDTHS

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
    stored_weights.check_final_scale(layer.exponent)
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
    weight, bias = layer.op.weight, layer.op.bias
    if not layer.holds_integers() or (bias is not None and not is_whole(bias)):
        raise InputError(
            "it is in simulate mode, but its weights or biases are not integers: they were never quantized. "
            "Load the quantized checkpoint (bittrue quantize makes it), or build the model with simulate=False."
        )
    stored_weights.check_weights(layer.setting.chip, as_array(weight), layer.bits)
    if isinstance(layer, QuantizationAwareModule):
        shift = None if layer.wide else float(layer.output_shift)
        stored_weights.check_bias_and_shift(None if bias is None else as_array(bias), layer.bits, shift)
    elif bias is not None:
        stored_weights.require_within(as_array(bias), 2**15, "stored biases")


def check_plain_layers(trace: Trace, strict: bool) -> None:
    """Refuse torch's own layers with weights; with `strict`, any in mid-network that computes something."""
    middle = set(trace.feeding_layers)

    def offends(step: Step) -> bool:
        if isinstance(step.module, _WEIGHTED):
            return True
        has_state = bool(step.module.state_dict())
        return (
            step in middle
            and (strict or has_state)
            and step.name not in ("pad", "relu")
            and movement.moves(step) is None
        )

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
