"""The warning that a conversion's outputs are mostly noise, with the likely cause."""

from itertools import pairwise

from bittrue.conversion.family import Job, TargetFamily
from bittrue.conversion.float_graph import statistics
from bittrue.conversion.result import POOR_DECIBELS, Conversion
from bittrue.files import warn

_SUDDEN_DROP = 15  # dB from one layer to the next
_WORTHWHILE_GAIN = 3  # dB


def warn_if_poor(result: Conversion, job: Job, family: TargetFamily) -> None:
    """Give one warning for all the outputs whose signal-to-noise ratio is poor."""
    poor = {index: ratio for index, ratio in enumerate(result.snr) if ratio < POOR_DECIBELS}
    if not poor:
        return
    figures = ", and ".join(f"output {index} is only within {ratio:.0f} dB" for index, ratio in poor.items())
    if job.torch_model is not None:
        probe = statistics.probe(job.graph, job.samples)
        if cause := job.torch_model.cause_of_poor_outputs(job.graph, probe, list(poor)):
            warn(f"{figures} of the quantized model's: {cause}")
            return
    cause = family.cause_of_poor_outputs(result, job, list(poor)) or _cause_in_the_layers(result, family)
    warn(f"{figures} of the float model's: {cause}{_offer_of_more_bits(job, family, list(poor))}")


def _offer_of_more_bits(job: Job, family: TargetFamily, poor_outputs: list[int]) -> str:
    """A sentence that suggests 16-bit activations, if a trial with them leaves none of these outputs poor."""
    ratios = family.snr_with_more_bits(job)
    if ratios is None:
        return ""
    lowest = min(ratios[index] for index in poor_outputs)
    if lowest < POOR_DECIBELS + _WORTHWHILE_GAIN:
        return ""
    return f" Or add --activation-bits 16 (activation_bits=16), which gives {lowest:.0f} dB."


def _cause_in_the_layers(result: Conversion, family: TargetFamily) -> str:
    """Find the layer at which the signal is lost."""
    layers = list(result.noise.items())
    if layers:
        first_name, first_ratio = layers[0]
        if first_ratio < POOR_DECIBELS:
            return (
                f"the first layer, {first_name}, is that poor already, so {family.activation_bits} bits do not resolve "
                "what matters in the input. If its values have a large offset or differ in range, normalize them on "
                "the host, and convert the model without that step."
            )
    for (_, before), (name, after) in pairwise(layers):
        if after < POOR_DECIBELS and before - after >= _SUDDEN_DROP:
            return (
                f"the ratio falls to {after:.0f} dB at {name}, whose result is small beside the values that it is "
                "computed from. Look for outliers in the calibration, or train with batch normalization ahead of it."
            )
    return (
        "noise grows from layer to layer. Check the accuracy. Train the float model further, or fine-tune the result."
    )
