"""Which build of tflite-micro a board's results point to.

The network is run again as each other device computes it. If none gives the results of a board that differs, a
library's defect may: its wrong values cannot be simulated, so it *fits* if its layer can reach the outputs that differ.
"""

from bittrue.files import listing
from bittrue.files.values import Batch
from bittrue.graph.model import Model
from bittrue.simulator.builds.hazard import Hazard
from bittrue.simulator.builds.hazards import hazards_of
from bittrue.simulator.builds.other_devices import OtherDevices, other_devices
from bittrue.simulator.compare.board.judging import Expected, compare_values
from bittrue.simulator.compare.board.results import BoardResults
from bittrue.simulator.compare.results import Check
from bittrue.simulator.engines.registry import open_engine
from bittrue.targets.tflite_micro.target import MicroBuild

_NO_DEFINITIONS = (
    "The other devices were not tried, as release 0.1.0 did not keep the operators' definitions in its files. "
    "Use the TFLite file as the model, or record the set again from it."
)
_NOTHING_KNOWN = (
    "Nothing known explains it: no other device gives these results, and no known defect fits. "
    "Check that the board has this very model, and that it ran these inputs in this order."
)


def _try_devices(others: OtherDevices, inputs: Batch, results: BoardResults, partial: bool) -> dict[str, Check]:
    """By the name of each device that may compute differently: how the board's results compare with its."""
    checks = {}
    for name, model in others.differing.items():
        run = open_engine(model).run(inputs, layers=bool(results.layers))
        checks[name] = compare_values(results, Expected(run.outputs, layers=run.layers), partial, scaled=False)
    return checks


def _fitting_defects(model: Model, check: Check) -> list[Hazard]:
    """Those that can reach a tensor that differs. None fits unless they reach all such tensors between them."""
    graph = model.graph
    tensor_of = {f"output{index}": output.tensor for index, output in enumerate(graph.outputs)}
    defects = [hazard for hazard in hazards_of(model) or () if not hazard.is_simulated]
    fitting = set()
    for result in check.tensors:
        if result.differing:
            sources = [tensor_of.get(result.name, result.name), *(state.written for state in graph.states)]
            upstream = {node.layer for node in graph.needed_for(sources)}
            reaching = {defect for defect in defects if defect.layer in upstream}
            if not reaching:
                return []
            fitting |= reaching
    return [defect for defect in defects if defect in fitting]


def _explain_mismatch(check: Check, model: Model, by_device: dict[str, Check]) -> None:
    check.matches = [name for name, other in by_device.items() if not other.differs]
    if check.matches:
        check.notes.append(
            f"These are exactly the results of {listing(check.matches)}. If the board is meant to run such a build, "
            f"use --device {check.matches[0]}, to compare or to record the golden set."
        )
        return
    defects = _fitting_defects(model, check)
    if defects:
        check.notes.append("No other device gives these results. A known defect fits, if the board has that library:")
        check.notes += [f"  {defect}" for defect in defects]
    else:
        check.notes.append(_NOTHING_KNOWN)
    nearest = min(by_device, key=lambda name: by_device[name].differing, default=None)
    if nearest is not None and 2 * by_device[nearest].differing < check.differing:
        check.notes.append(
            f"The nearest device is {nearest}, from which {by_device[nearest].differing:,} values differ."
        )


def name_builds(check: Check, model: Model, inputs: Batch, results: BoardResults, partial: bool) -> None:
    """Add the cause of a mismatch to the check of these results. If they are equal, add what they do not rule out."""
    if not isinstance(model.target, MicroBuild) or not check.compared:
        return
    others = other_devices(model)
    if others is None:
        if check.first:
            check.notes.append(_NO_DEFINITIONS)
        return
    by_device = _try_devices(others, inputs, results, partial)
    if check.first:
        _explain_mismatch(check, model, by_device)
        return
    not_ruled_out = [name for name, other in by_device.items() if not other.differs]
    if not_ruled_out:
        check.notes.append(
            f"These inputs do not tell {model.target.name} from {listing(not_ruled_out)}, "
            "which may compute other inputs differently."
        )
