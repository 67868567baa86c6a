"""A model against its description: what differs in their structure, and where their values first part."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bittrue.files.errors import InputError, listing
from bittrue.files.values import Batch
from bittrue.graph import interpreter, ops
from bittrue.graph.graph import Graph, Node
from bittrue.graph.passes.glue_folding import with_glue_folded
from bittrue.importer.checkpoint.reader import Checkpoint
from bittrue.importer.description.lowering import Draft
from bittrue.importer.description.weight_sources import FromCheckpoint
from bittrue.layers import setting
from bittrue.layers.capture import running
from bittrue.simulator.diff.differences import Difference
from bittrue.simulator.diff.matching import Matching
from bittrue.targets.max7800x.description import Description

_WORKING_VALUES = 2**22
_PLACEMENT = "Placement in memory (processors, offsets, gaps, streaming) is taken to be right."


@dataclass
class Parting:
    """The first layer whose values differ."""

    layer: str
    model_layer: str
    line: int
    shape: tuple[int, ...]
    model_shape: tuple[int, ...]
    compared: int = 0  # stays 0 if the two differ in size
    differing: int = 0
    input: int | None = None  # the first that shows it, with the place and the two values there
    index: tuple[int, ...] | None = None
    value: int | None = None
    model_value: int | None = None

    def __str__(self) -> str:
        where = f"Values first part at layer {self.layer} ({self.model_layer} in the model)"
        if not self.compared:
            return f"{where}: its result has shape {self.shape}, and the model's {self.model_shape}."
        return (
            f"{where}: {self.differing:,} of {self.compared:,} differ. For input {self.input}, at {self.index}, "
            f"the description gives {self.value} and the model {self.model_value}."
        )


@dataclass(frozen=True)
class Diff:
    path: Path
    differences: tuple[Difference, ...]
    matched: dict[str, str]  # the model's layer for each of the description's
    inputs: int  # that both were run on
    parting: Parting | None
    notes: tuple[str, ...]

    def __bool__(self) -> bool:
        return not self.differences and self.parting is None

    def to_json(self) -> dict[str, Any]:
        return {
            "description": str(self.path),
            "equal": bool(self),
            "differences": [asdict(difference) for difference in self.differences],
            "matched": self.matched,
            "inputs": self.inputs,
            "first": asdict(self.parting) if self.parting else None,
            "notes": list(self.notes),
        }


def _best_matching(model: Graph, draft: Draft) -> Matching:
    """Layers in the wrong order look like wrong wiring. The account with fewer faults is the likelier."""
    by_weights = Matching(model, draft, by_place=False)
    if not by_weights.differences:
        return by_weights
    return min(Matching(model, draft, by_place=True), by_weights, key=lambda found: len(found.differences))


def _misfits(draft: Draft, matched: dict[str, str]) -> list[Difference]:
    miscount, misfits = draft.supply.miscount(), draft.misfits
    if miscount:  # every later layer has another's weights
        misfits = [miscount, *(x for x in misfits[:1] if x.layer.index < miscount.layer.index)]
    return [
        Difference("does not build", x.layer.label, matched.get(x.layer.label), x.line, x.cause, x.remedy)
        for x in misfits
    ]


def _tally(parting: Parting, start: int, ours: np.ndarray, theirs: np.ndarray) -> None:
    theirs = theirs.reshape(ours.shape)
    unequal = ours != theirs
    parting.compared += unequal.size
    parting.differing += int(unequal.sum())
    if parting.index is None and parting.differing:
        row, *index = at = tuple(map(int, np.unravel_index(unequal.argmax(), unequal.shape)))
        parting.input, parting.index = start + row, tuple(index)
        parting.value, parting.model_value = int(ours[at]), int(theirs[at])


def _first_parting(
    model: Graph, draft: Draft, pairs: Sequence[tuple[Node, Node]], batches: Iterable[Batch]
) -> tuple[int, Parting | None]:
    partings = []
    for ours, theirs in pairs:
        layer = draft.origins[ours.name]
        name = theirs.layer or theirs.name[1:]
        partings.append(Parting(layer.label, name, layer.line, ours.value.shape, theirs.value.shape))
    size = sum(math.prod(value.shape) for graph in (model, draft.graph) for value in graph.values.values())
    count = 0
    for piece in (x for batch in batches for x in running.split(batch, max(1, _WORKING_VALUES // size))):
        described, modelled = interpreter.run(draft.graph, piece), interpreter.run(model, piece)
        for parting, (ours, theirs) in zip(partings, pairs):
            if described[ours.name].size == modelled[theirs.name].size:
                _tally(parting, count, described[ours.name], modelled[theirs.name])
        count += len(piece[0])
    return count, next((x for x in partings if count and (x.differing or not x.compared)), None)


def _notes(matching: Matching, tail: str | None) -> tuple[str, ...]:
    """What the model computes after the description's outputs is lost unless the firmware does it."""
    steps = [tail] if tail else []
    if any(isinstance(op, ops.Clip) for op in matching.left_to_host):
        steps.insert(0, "a ReLU or clamp")
    left = f"The model goes on with {listing(steps)}, which the description leaves to the host. That is not compared."
    return (left, _PLACEMENT) if steps else (_PLACEMENT,)


def diff(
    model: Graph,
    description: Description,
    checkpoint: Checkpoint,
    round_avg: bool,
    batches: Iterable[Batch],
    tail: str | None = None,
) -> Diff:
    """A difference in structure counts even if no input of `batches` shows it. `tail` names the steps past `model`."""
    if len(model.inputs) != 1:
        raise InputError(f"{description.path}: a description has one input, and the model has {len(model.inputs)}.")
    (value,), model, supply = model.inputs.values(), with_glue_folded(model), FromCheckpoint(description, checkpoint)
    with setting.using(setting.Setting(model.device, True, round_avg, enforce_limits=False)):
        draft = Draft(description, supply, value.shape)
    matching = _best_matching(model, draft)
    matched = {draft.origins[ours.name].label: theirs.layer or theirs.name[1:] for ours, theirs in matching.pairs}
    found = matching.differences[:1] if supply.miscount() else matching.differences
    misfits = _misfits(draft, matched)
    builds = not draft.misfits and not supply.miscount()
    count, parting = _first_parting(model, draft, matching.pairs, batches) if builds else (0, None)
    ordered = sorted([*found, *misfits], key=lambda difference: difference.line)
    return Diff(description.path, tuple(ordered), matched, count, parting, _notes(matching, tail))
