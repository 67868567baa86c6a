"""Each layer's weight bits: from a policy, or measured to lose least within a budget."""

from bittrue.conversion.calibration import Samples
from bittrue.conversion.float_graph.nodes import Weighted
from bittrue.conversion.max7800x.scaling import tuning, weights
from bittrue.conversion.max7800x.scaling.ranges import Scaler
from bittrue.importer import weight_budget
from bittrue.importer.weight_budget import Width, weight_bytes
from bittrue.targets.max7800x.devices import WIDTHS


def within_budget(scaler: Scaler, probe: Samples, budget: int) -> dict[Weighted, int]:
    """A layer's loss is the noise that the outputs gain when it alone has fewer bits than the scaler gives it."""
    given = scaler.bits

    def options(node: Weighted) -> list[int]:
        return sorted({weights.bits_of(node, bits) for bits in WIDTHS if bits <= given[node]})

    least = sum(weight_bytes(node.weight.numel(), options(node)[0]) for node in given)
    weight_budget.require_budget(budget, least)
    notes = len(scaler.network.rewrites)
    plan, choices = tuning.best_plan(scaler, probe), {}
    del scaler.network.rewrites[notes:]  # those of the final plan count
    for node in given:
        tried = options(node) if node.role == "trained" else options(node)[:1]  # which lose nothing
        losses = (tuning.noise_with(scaler, plan, probe, node, bits) if node.role == "trained" else 0 for bits in tried)
        choices[node] = [Width(bits, weight_bytes(node.weight.numel(), bits), x) for bits, x in zip(tried, losses)]
    chosen = weight_budget.within_budget(choices, budget)
    weight_budget.warn_if_ruinous({node.origin: width for node, width in chosen.items()})
    return {node: width.bits for node, width in chosen.items()}
