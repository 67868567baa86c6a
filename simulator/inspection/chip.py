"""Inspect a network for a MAX7800x: its layers as the chip counts them, its limits, and its placement in memory.

The chip fuses pooling and element-wise steps into the layer that follows, so its rows are *stages*, of which each may
hold several of the graph's layers. A description that has a placement gets that checked. Any other network is placed
as `bittrue describe` would place it, to see whether that succeeds.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

from bittrue.exporter.description.errors import NoFitError
from bittrue.exporter.description.naming import safe_name
from bittrue.exporter.description.planner import unplannable
from bittrue.files import listing, warn
from bittrue.files.values import LOWEST
from bittrue.graph import ops
from bittrue.graph.graph import Graph, Layer
from bittrue.graph.model import Model
from bittrue.simulator.describe import trial_placement
from bittrue.simulator.inspection.layers import network_inputs, row_of
from bittrue.simulator.inspection.result import ChipFit, Inspection, Row
from bittrue.targets.max7800x import fit
from bittrue.targets.max7800x.described import Described
from bittrue.targets.max7800x.devices import Device, device_of
from bittrue.targets.max7800x.layer_limits import Breach
from bittrue.targets.max7800x.placement.cautions import known_answer_deviations, not_checked
from bittrue.targets.max7800x.placement.check import Placement, check, is_checked, unchecked_placement
from bittrue.targets.max7800x.placement.fault import Fault
from bittrue.targets.max7800x.stages import Stage, fewest_stages


@dataclass
class _Findings:
    """What the checks have found so far."""

    rows: list[Row]
    violations: list[fit.Violation]
    notes: list[str]
    placement: Placement | None = None


def _bound_for_any_weights(op: ops.Weighted) -> int:
    """The largest magnitude that the accumulator can reach, with any weights of this shape and width."""
    largest_input = -LOWEST
    products_per_output = op.weight[0].size
    largest_weight = 2 ** (op.weight_bits - 1)
    largest_bias = 0 if op.bias is None else ops.BIAS_UNIT
    return largest_input * (products_per_output * largest_weight + largest_bias)


def _fused_layers(stage: Stage) -> tuple[str, ...]:
    """The model's layers that come ahead of the stage's last one."""
    last = stage.nodes[-1].layer
    return tuple(dict.fromkeys(node.layer for node in stage.nodes if node.layer and node.layer != last))


def _row_of_stage(graph: Graph, stage: Stage, *, trained: bool, shares_weights: bool) -> Row:
    row = row_of(graph, Layer(stage.nodes, definition=None), stage.inputs(graph))
    row = replace(row, name=stage.name, weight_bytes=0)
    op = stage.weighted
    if op is None:
        return row
    if not shares_weights:
        row = replace(row, weight_bytes=math.ceil(fit.weight_bytes(op)))
    if not trained:
        return replace(row, accumulator_bound=_bound_for_any_weights(op))
    return replace(row, shift=op.rescale.total_shift if op.rescale else None)


def _rows(model: Model, stages: Sequence[Stage], trained: bool) -> list[Row]:
    rows = []
    seen_weights = set()
    for stage in stages:
        row = _row_of_stage(model.graph, stage, trained=trained, shares_weights=stage.weights in seen_weights)
        seen_weights.add(stage.weights)
        if not isinstance(model, Described):  # the steps of a description's layer are no layers of their own
            row = replace(row, includes=_fused_layers(stage))
        rows.append(row)
    return rows


def _as_violation(fault: Fault) -> fit.Violation:
    """A placement fault in the form of a broken limit. It shows the value that the description gives the faulty key."""
    _, value = fault.layer.written.get(fault.key, ("", ""))
    figure = value if isinstance(value, int) else str(value)
    breach = Breach(fault.key or "placement", figure, "", fault.remedy)
    return fit.Violation(fault.layer.label, breach, fault.line, fault.cause)


def _add_line_numbers(model: Described, findings: _Findings) -> None:
    """Give each violation the number of the line at which the description defines its layer."""
    lines = {layer.label: layer.line for layer in model.description.layers}
    findings.violations = [replace(violation, line=lines.get(violation.layer)) for violation in findings.violations]


def _check_own_placement(model: Described, findings: _Findings) -> None:
    placement = check(model, within_limits=not findings.violations)
    findings.placement = placement
    findings.violations += [_as_violation(fault) for fault in placement.faults]
    findings.notes += [*known_answer_deviations(placement.network), *placement.notes]
    findings.rows = [replace(row, cycles=cycles) for row, cycles in zip_longest(findings.rows, placement.cycles)]


def _try_to_place(model: Model, findings: _Findings) -> None:
    obstacle = unplannable(model)
    if obstacle:
        findings.notes.append(f"Not checked: the placement in memory, as {obstacle}.")
        return
    if findings.violations:
        return
    try:
        _, placement = trial_placement.placed(model)
    except NoFitError as error:
        breach = Breach("placement", "", "", error.remedy)
        findings.violations.append(fit.Violation(error.subject, breach, cause=error.cause))
        return
    steps = placement.network.steps
    findings.placement = placement
    # The earlier notes are dropped: they list what a description would need, and this placement provides it.
    findings.notes = [*placement.notes, f"Placed as bittrue describe would, in {len(steps)} layers."]
    cycles_by_label = {step.layer.label: cycles for step, cycles in zip(steps, placement.cycles)}
    findings.rows = [replace(row, cycles=cycles_by_label.get(safe_name(row.name))) for row in findings.rows]


def _is_placement_fully_checked(model: Model, placement: Placement | None) -> bool:
    """Whether there is a placement, and the check covered every feature that it uses."""
    if placement is None or any(not_checked(placement.network)):
        return False
    return not isinstance(model, Described) or model.description.is_placed


def _closing_notes(model: Model, *, trained: bool, is_placed: bool) -> list[str]:
    """What the figures leave out."""
    notes = []
    if isinstance(model, Described) and not model.description.is_placed:
        notes.append(unchecked_placement(model.description))
    if model.tail:
        notes.append(f"The host computes {model.tail}, which is not counted.")
    if not trained:
        note = "Without a checkpoint, shifts are not known, and accumulator bounds are for any weights."
        if isinstance(model, Described):
            note += " A description does not tell which layers have a bias, so none is counted."
        notes.append(note)
    if not (isinstance(model, Described) or is_placed):
        notes.append("The count of layers is the least that a description needs: passthrough layers may add to it.")
    return notes


def inspect_for_chip(model: Model, *, trained: bool, plan: bool) -> Inspection:
    """With `plan`, a network that has no placement is given one."""
    device = device_of(model)
    stages = model.stages if isinstance(model, Described) else fewest_stages(model.graph, device)
    limits_check = fit.check(model.graph, device, stages, is_checked(model))
    findings = _Findings(
        rows=_rows(model, stages, trained),
        violations=limits_check.violations,
        notes=list(dict.fromkeys(limits_check.notes)),
    )
    if isinstance(model, Described):
        _add_line_numbers(model, findings)
    if isinstance(model, Described) and is_checked(model):
        _check_own_placement(model, findings)
    elif plan:
        _try_to_place(model, findings)

    placement = findings.placement
    totals = {**limits_check.totals, "macs": sum(row.macs for row in findings.rows)}
    if placement and placement.total_cycles:
        totals["cycles"] = placement.total_cycles
    return Inspection(
        device=device.name,
        inputs=network_inputs(model.graph),
        layers=tuple(findings.rows),
        totals=totals,
        notes=(*findings.notes, *_closing_notes(model, trained=trained, is_placed=placement is not None)),
        chip=ChipFit(device, tuple(findings.violations), placement, _is_placement_fully_checked(model, placement)),
    )


def warn_unless_it_fits(model: Model) -> None:
    """Warn if the model is for a chip whose limits it breaks."""
    if not (model.has_graph and isinstance(model.target, Device)):
        return
    if is_checked(model):  # a description with a placement was warned of when it was loaded
        return
    chip = inspect_for_chip(model, trained=True, plan=False).chip
    if not (chip and chip.violations):
        return
    first, *others = chip.violations
    message = f"the {model.target.name} cannot run this network. {chip.message(first)}"
    if others:
        layers = listing(dict.fromkeys(violation.layer for violation in others))
        message += f" There is more in {layers}: bittrue inspect lists it."
    warn(message)
