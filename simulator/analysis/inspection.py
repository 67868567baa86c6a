"""A network's layers and their cost, set against its device."""

import math
from dataclasses import asdict, dataclass, replace
from itertools import zip_longest
from typing import Any

from bittrue.exporter.description.errors import NoFitError
from bittrue.exporter.description.naming import safe_name
from bittrue.exporter.description.planner import unplannable
from bittrue.files import listing, sizes_text, warn
from bittrue.files.values import LOWEST, Shape
from bittrue.graph import ops
from bittrue.graph.graph import Graph
from bittrue.graph.model import Model
from bittrue.simulator.describe import trial_placement
from bittrue.targets.max7800x import fit, stages
from bittrue.targets.max7800x.described import Described
from bittrue.targets.max7800x.devices import Device, device_of
from bittrue.targets.max7800x.layer_limits import Breach
from bittrue.targets.max7800x.placement.cautions import not_checked, other_numbers
from bittrue.targets.max7800x.placement.check import Placement, check, is_checked, unchecked_placement
from bittrue.targets.max7800x.placement.fault import Fault
from bittrue.targets.max7800x.stages import Stage


@dataclass(frozen=True)
class Row:
    """One layer of the chip's. What it lacks, or what only training will tell, is None."""

    name: str
    includes: tuple[str, ...]  # the model's pooling and element-wise layers that are fused into it
    operation: str
    input_shapes: tuple[Shape, ...]
    output_shape: Shape
    weight_bits: int | None = None
    shift: int | None = None  # the total: output_shift + 8 - weight_bits
    macs: int = 0
    weight_bytes: int = 0  # 0 where an earlier layer has the same weights
    accumulator_bound: int | None = None
    cycles: int | None = None


@dataclass(frozen=True)
class Inspection:
    device: Device
    rows: tuple[Row, ...]
    totals: dict[str, int]
    violations: tuple[fit.Violation, ...]
    notes: tuple[str, ...]
    placement: Placement | None = None
    placement_checked: bool = False  # in full; for a description, its own placement and not one that was planned

    @property
    def verdict(self) -> str:
        name = self.device.name
        if self.violations:
            return f"Does not fit the {name}: {len(self.violations)} limit(s) broken."
        if self.placement_checked:
            return f"Within the limits of the {name}, and every value is where it is read."
        if not self.device.capacity:
            return f"Within the limits of the {name} that are known."
        return f"Within the limits of the {name}. The placement is not checked, or only in part: see the notes."

    def limit(self, total: str) -> int | None:
        return getattr(self.device.capacity, total, None)

    def words(self, violation: fit.Violation) -> str:
        breach = violation.breach
        if violation.cause:
            where = f"{self.placement.network.description.path}:{violation.line}: layer " if self.placement else ""
            return f"{where}{violation.layer}: {violation.cause} {breach.remedy}"
        figure, limit = (f"{x:,}" if isinstance(x, int) else x for x in (breach.figure, breach.limit))
        return f"{violation.layer}: {breach.what}: {figure}, and the {self.device.name} allows {limit}. {breach.remedy}"

    def to_json(self) -> dict[str, Any]:
        return {
            "device": self.device.name,
            "fits": not self.violations,
            "placement_checked": self.placement_checked,
            "layers": [asdict(row) for row in self.rows],
            "totals": {**self.totals, "cycles": self.totals.get("cycles")},
            "limits": {total: self.limit(total) for total in self.totals if total != "cycles"},
            "violations": [
                {"layer": x.layer, "line": x.line, **asdict(x.breach), "message": self.words(x)}
                for x in self.violations
            ],
            "options": self.placement.options if self.placement else [],
            "notes": list(self.notes),
        }


def _operation_text(op: ops.Op) -> str:
    if isinstance(op, ops.Pool):
        return f"{op.kind} pool {sizes_text(op.window)}"
    if isinstance(op, ops.Elementwise):
        return op.kind
    if not isinstance(op, ops.Weighted):
        return "passthrough"
    text = "linear"
    if isinstance(op, ops.Convolution):
        kind = "transposed" if isinstance(op, ops.ConvTranspose) else "grouped" if op.groups > 1 else "conv"
        text = f"{'depthwise' if len(op.weight) == op.groups > 1 else kind} {sizes_text(op.kernel)}"
    return f"{text} {(op.rescale.activation or '') if op.rescale else 'wide'}".strip()


def _any_weights_bound(op: ops.Weighted) -> int:
    return -LOWEST * (op.weight[0].size * 2 ** (op.weight_bits - 1) + (0 if op.bias is None else ops.BIAS_UNIT))


def _row(graph: Graph, stage: Stage, trained: bool, shared: bool, described: bool) -> Row:
    last = stage.nodes[-1]
    includes = () if described else tuple({x.layer: 0 for x in stage.nodes if x.layer and x.layer != last.layer})
    operation = ", ".join(dict.fromkeys(_operation_text(node.op) for node in stage.nodes))
    shapes = tuple(graph.values[x].shape for x in stage.inputs(graph))
    if (op := stage.weighted) is None:
        return Row(stage.name, includes, operation, shapes, last.value.shape)
    shift = op.rescale.total_shift if trained and op.rescale else None
    cost = op.multiplications(graph.operand(last)), 0 if shared else math.ceil(fit.weight_bytes(op))
    bound = op.accumulator_bound() if trained else _any_weights_bound(op)
    return Row(stage.name, includes, operation, shapes, last.value.shape, op.weight_bits, shift, *cost, bound)


def _violation(fault: Fault) -> fit.Violation:
    written = fault.layer.written.get(fault.key, ("", ""))[1]
    breach = Breach(fault.key or "placement", written if isinstance(written, int) else str(written), "", fault.remedy)
    return fit.Violation(fault.layer.label, breach, fault.line, fault.cause)


def _planned(model: Model, result: fit.Fit) -> Placement | None:
    """What stands in the way is added to the result."""
    try:
        return trial_placement.placed(model)[1]
    except NoFitError as error:
        result.violations.append(
            fit.Violation(error.subject, Breach("placement", "", "", error.remedy), cause=error.cause)
        )
        return None


def inspect_model(model: Model, trained: bool, plan: bool = True) -> Inspection:
    """Without `trained`, the values of the weights mean nothing, and no figure rests on them.

    With `plan`, a model that has no placement is given one, to see whether it fits.
    """
    graph, described = model.graph, isinstance(model, Described)
    layers = model.stages if isinstance(model, Described) else stages.fewest_stages(graph, device_of(model))
    firsts = {stage.weights: stage for stage in reversed(layers)}
    rows = tuple(_row(graph, stage, trained, firsts[stage.weights] is not stage, described) for stage in layers)
    result, placement = fit.check(graph, device_of(model), layers, is_checked(model)), None
    notes, totals = list(dict.fromkeys(result.notes)), {**result.totals, "macs": sum(row.macs for row in rows)}
    if isinstance(model, Described):
        lines = {layer.label: layer.line for layer in model.description.layers}
        result.violations = [replace(x, line=lines.get(x.layer)) for x in result.violations]
    if isinstance(model, Described) and is_checked(model):
        placement = check(model, within_limits=not result.violations)
        result.violations += map(_violation, placement.faults)
        notes += [*other_numbers(placement.network), *placement.notes]
        rows = tuple(replace(row, cycles=count) for row, count in zip_longest(rows, placement.cycles))
    elif plan and (reason := unplannable(model)):
        notes.append(f"Not checked: the placement in memory, as {reason}.")
    elif plan and not result.violations and (placement := _planned(model, result)):
        notes = [*placement.notes, f"Placed as bittrue describe would, in {len(placement.network.steps)} layers."]
        cycles = {step.layer.label: count for step, count in zip(placement.network.steps, placement.cycles)}
        rows = tuple(replace(row, cycles=cycles.get(safe_name(row.name))) for row in rows)
    placement_checked = placement is not None and not any(not_checked(placement.network))
    if isinstance(model, Described) and not model.description.is_placed:
        placement_checked = False
        notes.append(unchecked_placement(model.description))
    if placement and placement.total_cycles:
        totals["cycles"] = placement.total_cycles
    if model.tail:
        notes.append(f"The host computes {model.tail}, which is not counted.")
    if not trained:
        biases = " A description does not tell which layers have a bias, so none is counted." if described else ""
        notes.append(f"Without a checkpoint, shifts are not known, and accumulator bounds are for any weights.{biases}")
    if not (described or placement):
        notes.append("The count of layers is the least that a description needs: passthrough layers may add to it.")
    violations = tuple(result.violations)
    return Inspection(device_of(model), rows, totals, violations, tuple(notes), placement, placement_checked)


def warn_unless_it_fits(model: Model) -> None:
    """A description's placement has been warned of when it was loaded."""
    if (
        model.has_graph
        and isinstance(model.target, Device)
        and not is_checked(model)
        and (found := inspect_model(model, True, plan=False)).violations
    ):
        more = listing(dict.fromkeys(x.layer for x in found.violations[1:]))
        warn(
            f"the {model.target.name} cannot run this network. {found.words(found.violations[0])}"
            + (f" There is more in {more}: bittrue inspect lists it." if more else "")
        )
