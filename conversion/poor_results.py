"""The warning that a conversion's outputs are mostly noise, with the likely cause. A hopeless model is refused."""

from itertools import pairwise

from bittrue.conversion.family import Job, TargetFamily
from bittrue.conversion.float_graph import statistics
from bittrue.conversion.result import POOR_DECIBELS, Conversion
from bittrue.files import UnsupportedError, warn

_SUDDEN_DROP = 15  # dB from one layer to the next
_WORTHWHILE_GAIN = 3  # dB
_NO_SIGNAL = 6  # dB, which is one bit


def check_outputs(result: Conversion, job: Job, family: TargetFamily) -> None:
    """Give one warning for all the outputs whose signal-to-noise ratio is poor, or refuse the model."""
    poor = {index: ratio for index, ratio in enumerate(result.snr) if ratio < POOR_DECIBELS}
    if not poor:
        return
    figures = ", and ".join(f"output {index} is only within {ratio:.0f} dB" for index, ratio in poor.items())
    if job.torch_model is not None:
        probe = statistics.probe(job.graph, job.samples)
        if cause := job.torch_model.cause_of_poor_outputs(job.graph, probe, list(poor)):
            warn(f"{figures} of the quantized model's: {cause}")
            return
    offer = _offer_of_more_bits(job, family, list(poor))
    table = _table_that_loses_the_signal(result, family)
    if table is None:
        cause = family.cause_of_poor_outputs(result, job, list(poor)) or _cause_in_the_layers(result, family)
        warn(f"{figures} of the float model's: {cause}{offer}")
        return
    message = (
        f"{figures} of the float model's: the function at {table} changes too much within one step of its operand, as "
        "a quotient does where its divisor comes near zero. Keep the operand away from there, as in "
        f"a / (b.abs() + 0.1), and train again; or cut the model ahead of it, and do the rest on the host.{offer}"
    )
    if min(poor.values()) < _NO_SIGNAL:
        raise UnsupportedError(message)
    warn(message)


def _sudden_drop(result: Conversion) -> str | None:
    """The first layer whose ratio is poor, and much lower than that of the layer before it."""
    for (_, before), (name, after) in pairwise(result.noise.items()):
        if after < POOR_DECIBELS and before - after >= _SUDDEN_DROP:
            return name
    return None


def _table_that_loses_the_signal(result: Conversion, family: TargetFamily) -> str | None:
    first_poor = next((name for name, ratio in result.noise.items() if ratio < POOR_DECIBELS), None)
    first_layer = next(iter(result.noise), None)
    if first_poor is None or first_poor not in (first_layer, _sudden_drop(result)):
        return None
    return first_poor if result.types.get(first_poor) == family.type_of_tables else None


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
    if name := _sudden_drop(result):
        return (
            f"the ratio falls to {result.noise[name]:.0f} dB at {name}, whose result is small beside the values that "
            "it is computed from. Look for outliers in the calibration, or train with batch normalization ahead of it."
        )
    return (
        "noise grows from layer to layer. Check the accuracy. Train the float model further, or fine-tune the result."
    )
