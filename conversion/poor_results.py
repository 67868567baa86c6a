"""The warning that a conversion's outputs are mostly noise, with the likely cause. It serves both targets."""

from collections.abc import Sequence
from itertools import pairwise

from bittrue.conversion.float_graph import Network, Output
from bittrue.conversion.result import Conversion
from bittrue.conversion.standard.nodes import Operator
from bittrue.files import warn
from bittrue.layers.weighted import QuantizationAwareModule
from bittrue.targets.tflite_micro.target import MicroBuild

POOR_DECIBELS = 15
_SUDDEN_DROP = 15  # dB from one layer to the next


def _ends_in_softmax(output: Output) -> bool:
    return isinstance(output.node, Operator) and output.node.kind in ("SOFTMAX", "LOG_SOFTMAX")


def _fewest_weight_bits(result: Conversion, network: Network) -> int:
    if isinstance(network.target, MicroBuild):
        return 8
    layers = [layer for layer in result.model.children() if isinstance(layer, QuantizationAwareModule)]
    return min((layer.bits for layer in layers if layer.op is not None), default=8)


def _cause(result: Conversion, network: Network, poor_outputs: Sequence[Output]) -> str:
    poor_layers = [name for name, ratio in result.noise.items() if ratio < POOR_DECIBELS]
    if all(map(_ends_in_softmax, poor_outputs)) and len(poor_layers) <= len(poor_outputs):
        return "int8 fixes the steps of a softmax. Leave it out of the model, and apply it on the host."
    bits = _fewest_weight_bits(result, network)
    if bits < 8:
        return (
            f"{bits}-bit weights are too coarse without training. Allow more bits or a larger budget, or fine-tune "
            "the result, as docs/conversion.md shows."
        )
    if poor_layers and poor_layers[0] == next(iter(result.noise)):
        return (
            f"the first layer, {poor_layers[0]}, is that poor already, so 8 bits do not resolve what matters in the "
            "input. If its values have a large offset or differ in range, normalize them on the host, and convert "
            "the model without that step."
        )
    for (_, before), (name, after) in pairwise(result.noise.items()):
        if after < POOR_DECIBELS and before - after >= _SUDDEN_DROP:
            return (
                f"the ratio falls to {after:.0f} dB at {name}, whose result is small beside the values that it is "
                "computed from. Look for outliers in the calibration, or train with batch normalization ahead of it."
            )
    remedy = "convert a QAT model's QDQ file" if isinstance(network.target, MicroBuild) else "fine-tune the result"
    return f"noise grows from layer to layer. Check the accuracy. Train the float model further, or {remedy}."


def warn_if_poor(result: Conversion, network: Network) -> None:
    """Give one warning for all the outputs whose signal-to-noise ratio is poor."""
    poor = {index: ratio for index, ratio in enumerate(result.snr) if ratio < POOR_DECIBELS}
    if not poor:
        return
    figures = ", and ".join(f"output {index} is only within {ratio:.0f} dB" for index, ratio in poor.items())
    cause = _cause(result, network, [network.outputs[index] for index in poor])
    warn(f"{figures} of the float model's: {cause}")
