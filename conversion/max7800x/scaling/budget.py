"""Choosing each layer's weight bits, so that all weights fit a number of bytes and the outputs lose least."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from bittrue.conversion.calibration import Samples
from bittrue.conversion.float_graph.nodes import Weighted
from bittrue.conversion.max7800x.scaling import tuning, weights
from bittrue.conversion.max7800x.scaling.ranges import Scaler
from bittrue.importer import weight_budget
from bittrue.importer.weight_budget import Width, weight_bytes
from bittrue.targets.max7800x.devices import WIDTHS


def widths_within_budget(scaler: Scaler, probe: Samples, max_bytes: int) -> dict[Weighted, Width]:
    """A layer's loss is the outputs' noise when it alone has fewer bits than the scaler gives it.

    That is measured with the nearest integers, as a refit for each choice would take too long.
    """
    possible_bits = {
        layer: sorted({weights.bits_of(layer, bits) for bits in WIDTHS if bits <= most_bits})
        for layer, most_bits in scaler.bits.items()
    }
    fewest_bytes = sum(weight_bytes(layer.weight.numel(), bits[0]) for layer, bits in possible_bits.items())
    weight_budget.require_budget(max_bytes, fewest_bytes)

    rewrite_count = len(scaler.graph.rewrites)
    plan = tuning.best_plan(scaler, probe)
    del scaler.graph.rewrites[rewrite_count:]  # only the notes on the final plan are true

    choices = {}
    for layer, options in possible_bits.items():
        if layer.role == "trained":
            losses = {bits: tuning.noise_with_bits(scaler, plan, probe, layer, bits) for bits in options}
        else:  # a layer that conversion has added loses nothing with the fewest bits that it can have
            losses = {options[0]: 0}
        choices[layer] = [Width(bits, weight_bytes(layer.weight.numel(), bits), loss) for bits, loss in losses.items()]
    return weight_budget.within_budget(choices, max_bytes)


def warn_if_ruinous(chosen: Mapping[Weighted, Width], snr: Sequence[float]) -> None:
    """A refit may have mended a layer's loss, which is therefore taken to be at most the result's noise."""
    noise = 10 ** (-min(snr) / 10)
    weight_budget.warn_if_ruinous(
        {layer.origin: replace(width, loss=min(width.loss, noise)) for layer, width in chosen.items()}
    )
