"""A model against its description: what differs in their structure, and the first layer whose values differ."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from bittrue.files import InputError, listing, muted
from bittrue.files.values import Batch, Shape, split
from bittrue.graph import interpreter, ops
from bittrue.graph.graph import Graph, Node
from bittrue.graph.model import Model, Tail
from bittrue.graph.passes.glue_folding import with_glue_folded
from bittrue.importer.checkpoint.reader import Checkpoint
from bittrue.importer.description import loading
from bittrue.importer.description.checkpoint_weights import FromCheckpoint
from bittrue.importer.description.lowering import Lowering
from bittrue.importer.description.misfits import Misfit
from bittrue.importer.description.weight_sources import WeightSource
from bittrue.layers.setting import Setting
from bittrue.simulator.compare.results import TensorResult
from bittrue.simulator.diff.differences import Difference, Site
from bittrue.simulator.diff.identities import without_identities
from bittrue.simulator.diff.matching import Matching
from bittrue.targets.max7800x.described import Described
from bittrue.targets.max7800x.description import Description, Layer
from bittrue.targets.max7800x.devices import device_of
from bittrue.targets.max7800x.placement.cautions import not_checked, other_numbers
from bittrue.targets.max7800x.placement.check import every_fault, is_checked, unchecked_placement
from bittrue.targets.max7800x.placement.steps import Network

_WORKING_VALUES = 2**22
_UNTRAINED = "Without a checkpoint, only the structure is compared: not weights, bits, shifts, values or bias memory."


@dataclass(frozen=True)
class FirstDifference:
    layer: Layer
    model_layer: str
    shape: Shape
    model_shape: Shape
    values: TensorResult  # with the model's as those expected. None are compared if the two differ in size

    def __str__(self) -> str:
        where, found = (
            f"The first layer that differs is {self.layer.label} ({self.model_layer} in the model)",
            self.values,
        )
        if found.element is None:
            return f"{where}: its result has shape {self.shape}, and the model's {self.model_shape}."
        return (
            f"{where}: {found.differing:,} of {found.compared:,} values differ. For input {found.element.index[0]}, at "
            f"{found.element.index[1:]}, the description gives {found.element.actual:.0f} and the model "
            f"{found.element.expected:.0f}."
        )

    def to_json(self) -> dict[str, Any]:
        x = self.values.element
        found = (x.index[0], x.index[1:], int(x.actual), int(x.expected)) if x else (None,) * 4
        return {
            **{key: value for key, value in vars(self).items() if key != "values"},
            **{"layer": self.layer.label, "line": self.layer.line},
            **{"compared": self.values.compared, "differing": self.values.differing},
            **dict(zip(("input", "index", "value", "model_value"), found)),
        }


@dataclass(frozen=True)
class Diff:
    path: Path
    differences: tuple[Difference, ...]
    matched: dict[str, str]  # the model's layer for each of the description's
    inputs: int  # that both were run on
    first: FirstDifference | None
    notes: tuple[str, ...]
    builds: bool

    def __bool__(self) -> bool:
        return not self.differences and self.first is None

    def to_json(self) -> dict[str, Any]:
        return {
            "description": str(self.path),
            "equal": bool(self),
            "differences": [asdict(difference) for difference in self.differences],
            "matched": self.matched,
            "inputs": self.inputs,
            "first": self.first and self.first.to_json(),
            "notes": list(self.notes),
        }


def _best_matching(model: Graph, lowered: Lowering) -> Matching:
    """Layers in the wrong order look like wrong wiring. The account with fewer faults is the likelier."""
    by_weights = Matching(model, lowered, by_place=False)
    if not by_weights.differences:
        return by_weights
    return min(Matching(model, lowered, by_place=True), by_weights, key=lambda found: len(found.differences))


def _misfits(lowered: Lowering, matched: dict[str, str], miscount: Misfit | None) -> list[Difference]:
    misfits = lowered.misfits
    if miscount:  # every later layer has another's weights
        misfits = [miscount, *(x for x in misfits[:1] if x.layer.index < miscount.layer.index)]
    return [
        Difference("does not build", x.layer.label, matched.get(x.layer.label), x.line, x.cause, x.remedy)
        for x in misfits
    ]


def _first_difference(
    model: Graph, lowered: Lowering, pairs: Sequence[tuple[Node, Node]], batches: Iterable[Batch]
) -> tuple[int, FirstDifference | None]:
    tallies = [TensorResult(ours.name, "layer") for ours, _ in pairs]
    size = sum(math.prod(value.shape) for graph in (model, lowered.graph) for value in graph.values.values())
    count = 0
    for piece in (x for batch in batches for x in split(batch, max(1, _WORKING_VALUES // size))):
        described, modelled = interpreter.run(lowered.graph, piece), interpreter.run(model, piece)
        for tally, (ours, theirs) in zip(tallies, pairs):
            if (found := described[ours.name]).size == modelled[theirs.name].size:
                tally.add(modelled[theirs.name].reshape(found.shape), found, count)
        count += len(piece[0])
    for tally, (ours, theirs) in zip(tallies, pairs):
        if count and (tally.differing or not tally.compared):
            name = theirs.layer or theirs.name[1:]
            return count, FirstDifference(lowered.origins[ours.name], name, ours.value.shape, theirs.value.shape, tally)
    return count, None


def _notes(matching: Matching, tail: Tail | None) -> tuple[str, ...]:
    """What the model computes after the description's outputs is lost unless the firmware does it."""
    steps = [str(tail)] if tail else []
    if any(isinstance(op, ops.Clamp) for op in matching.left_to_host):
        steps.insert(0, "a ReLU or clamp")
    left = f"The model goes on with {listing(steps)}, which the description leaves to the host. That is not compared."
    return (left,) if steps else ()


def _untrained(description: Description) -> Description:
    layers = (replace(layer, quantization=None, output_shift=None) for layer in description.layers)
    return replace(description, layers=tuple(layers))


def _stops_early(lowered: Lowering, matching: Matching) -> Difference | None:
    """If the description is the model's first layers, and nothing else is amiss."""
    unused, last = lowered.weights.left_over, lowered.description.layers[-1]
    if not unused or lowered.misfits or any(x.kind not in ("output", "missing layer") for x in matching.differences):
        return None
    message = f"the description stops early: the model goes on with {listing(unused)}, whose weights are unused."
    return Site(last, None).say("stops early", "", message, "Add those layers, or compute them on the host.")


def _placement(described: Described, matched: dict[str, str]) -> list[Difference]:
    return [
        Difference("placement", x.layer.label, matched.get(x.layer.label), x.line, x.cause, x.remedy)
        for x in (every_fault(described) if is_checked(described) else ())
    ]


def _blank(description: Description, untrained: Described, setting: Setting) -> Described:
    """With the channels that the model gives it, and no weights."""
    values = untrained.graph.values
    layers = tuple(replace(layer, out_channels=values[layer.label].shape[0]) for layer in description.layers)
    lowered = Lowering(WeightSource(replace(description, layers=layers)), untrained.input_shapes[0], setting)
    return untrained if lowered.misfits else loading.described(lowered, (), setting.round_avg)


def diff(
    model: Model,
    description: Description,
    checkpoint: Checkpoint,
    batches: Iterable[Batch] | None,
    no_bias: Sequence[int] = (),
) -> Diff:
    """A difference in structure counts even if no input shows it. Without `batches`, the weights are untrained."""
    if (count := len(model.input_shapes)) != 1:
        raise InputError(f"{description.path}: a description has one input, and the model has {count}.")
    graph, setting = with_glue_folded(model.graph), Setting(device_of(model), True, model.round_avg, False)
    weights = FromCheckpoint(_untrained(description) if batches is None else description, checkpoint, no_bias)
    lowered, first_layer = Lowering(weights, model.input_shapes[0], setting), description.layers[0]
    loaded = lowered
    if not lowered.misfits and first_layer.in_dim and not (any(first_layer.in_crop) or first_layer.eltwise):
        loaded = Lowering(weights, lowered.values[lowered.reads[0][0]].shape, setting)  # as the sample is then saved
    with muted():
        described = None if lowered.misfits or loaded.misfits else loading.described(loaded, no_bias, model.round_avg)
    lowered.graph = without_identities(lowered, graph)
    matching = _best_matching(graph, lowered)
    matched = {lowered.origins[ours.name].label: theirs.layer or theirs.name[1:] for ours, theirs in matching.pairs}
    early = _stops_early(lowered, matching)
    miscount = (
        None
        if early or (weights.left_over and not lowered.misfits and not matching.differences)
        else weights.miscount()
    )
    found = [early] if early else matching.differences[:1] if miscount else matching.differences
    found, notes = [*found, *_misfits(lowered, matched, miscount)], [*_notes(matching, model.tail)]
    builds = described is not None and not miscount
    if described and builds:
        if batches is None:  # with the description's own bits
            described = _blank(description, described, setting)
        found += _placement(described, matched)
        notes += other_numbers(Network(described, described.description))
        if is_checked(described):
            notes += not_checked(Network(described, described.description))
    if not description.is_placed:
        notes.append(unchecked_placement(description))
    if batches is None:
        notes.append(_UNTRAINED)
    count, first = _first_difference(graph, lowered, matching.pairs, batches) if builds and batches else (0, None)
    ordered = sorted(found, key=lambda difference: difference.line)
    return Diff(description.path, tuple(ordered), matched, count, first, tuple(notes), builds)
