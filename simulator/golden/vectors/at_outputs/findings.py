"""What each vector shows at the outputs: which devices it tells apart, and how many of its values are saturated."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bittrue.files.values import Arrays, Batch
from bittrue.graph.model import Model
from bittrue.simulator.builds.hazards import unchecked_in
from bittrue.simulator.builds.other_devices import OtherDevices, other_devices
from bittrue.simulator.engines.registry import open_engine
from bittrue.simulator.golden.vectors.at_outputs.aims import output_limits
from bittrue.targets.tflite_micro.target import BUILDS

Flags = NDArray[np.bool_]  # one for each vector

# The verdicts on another device, as the manifest has them.
TOLD_APART = "told apart"
NOT_TOLD_APART = "not told apart"
SAME = "same"
NOT_CHECKED = "not checked"  # the same in the simulation, but with operators that were not checked against that build
REFUSES = "refuses"


@dataclass(frozen=True)
class OutputFindings:
    exposed: dict[str, Flags]  # by each device that may differ: whether its outputs differ from the model's
    between_others: list[Flags]  # the same for each pair of those devices, so that a board's results name only one
    saturated: NDArray[np.int64]  # how many of each vector's values
    size: int  # the number of values that a vector has


def rows_that_differ(first: Arrays, second: Arrays) -> Flags:
    by_output = [(own != other).reshape(len(own), -1).any(1) for own, other in zip(first, second)]
    return np.any(by_output, axis=0)


class OutputExaminer:
    def __init__(self, model: Model) -> None:
        self.others = other_devices(model) or OtherDevices()
        self._has_unchecked_operators = bool(unchecked_in(model))
        self._is_sequence = model.is_sequence
        without_tail = Model.of(model.graph, model.target, sequence=model.is_sequence)
        self.own_engine = open_engine(without_tail, threads=1)
        self.engines = {name: open_engine(other, threads=1) for name, other in self.others.differing.items()}
        self._limits = [output_limits(model.graph, output.tensor) for output in model.graph.outputs]

    def examine(self, batch: Batch) -> OutputFindings:
        own = self.own_engine.restarted(self._is_sequence).run(batch).outputs
        by_device = {
            name: engine.restarted(self._is_sequence).run(batch).outputs for name, engine in self.engines.items()
        }
        at_limits = [np.isin(values, limits).reshape(len(values), -1) for values, limits in zip(own, self._limits)]
        is_saturated = np.hstack(at_limits)
        return OutputFindings(
            exposed={name: rows_that_differ(own, outputs) for name, outputs in by_device.items()},
            between_others=[rows_that_differ(*pair) for pair in itertools.combinations(by_device.values(), 2)],
            saturated=is_saturated.sum(1),
            size=is_saturated.shape[1],
        )

    def _on_device(self, name: str, chosen: OutputFindings, random: OutputFindings) -> dict[str, Any]:
        if name not in chosen.exposed:
            if_alike = NOT_CHECKED if self._has_unchecked_operators else SAME
            return {"verdict": if_alike if name in self.others.alike else REFUSES, "chosen": 0, "random": 0}
        count = int(chosen.exposed[name].sum())
        verdict = TOLD_APART if count else NOT_TOLD_APART
        return {"verdict": verdict, "chosen": count, "random": int(random.exposed[name].sum())}

    def summarize(self, chosen_inputs: Batch, random_inputs: Batch) -> dict[str, Any]:
        """The coverage of the chosen vectors at the outputs as JSON, beside that of as many random ones."""
        chosen = self.examine(chosen_inputs)
        random = self.examine(random_inputs)
        known = {*self.others.differing, *self.others.alike, *self.others.refusing}
        return {
            "values": chosen.size * len(chosen.saturated),
            "saturated": {"chosen": int(chosen.saturated.sum()), "random": int(random.saturated.sum())},
            "devices": {name: self._on_device(name, chosen, random) for name in BUILDS if name in known},
        }
