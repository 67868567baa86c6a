"""Each layer's weight bits: from a policy, or measured to lose least within a budget."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from bittrue.conversion.float_graph import Weighted
from bittrue.conversion.scaling import tuning, weights
from bittrue.conversion.scaling.calibration import Samples
from bittrue.conversion.scaling.ranges import Scaler
from bittrue.files import InputError, PathLike, UnsupportedError, in_words
from bittrue.graph.target import Target
from bittrue.importer import weight_budget
from bittrue.importer.weight_budget import Width, weight_bytes
from bittrue.targets.max7800x.devices import WIDTHS, Device
from bittrue.targets.tflite_micro.target import MicroBuild


@dataclass(frozen=True)
class Widths:
    """What the user asks of the weights."""

    bits: int = 8
    budget: int | None = None
    policy: Mapping[str, Any] | PathLike | None = None

    def check(self, target: Target) -> None:
        if isinstance(target, MicroBuild) and (self.bits, self.budget, self.policy) != (8, None, None):
            raise InputError(f"the weights of {target.name} have 8 bits. Leave out their bits, budget and policy.")
        if isinstance(self.bits, bool) or self.bits not in WIDTHS:
            raise InputError(f"weight_bits is {self.bits!r}, and the chip has {in_words(WIDTHS)}. Choose one of these.")
        if self.policy is not None and (self.bits, self.budget) != (8, None):
            raise InputError("a policy says each layer's bits already. Leave out --weight-bits and --max-weight-bytes.")
        if self.budget is not None:
            weight_budget.require_budget(self.budget)
        if isinstance(target, Device) and not target.linear:
            raise UnsupportedError(
                f"the {target.name} lacks layers that conversion needs. Use the MAX78000 or the MAX78002."
            )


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
