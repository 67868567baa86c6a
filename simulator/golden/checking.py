"""Files, dumps and C headers against a recording, and the report on several sets. No torch."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bittrue.files import InputError, onnx_cases
from bittrue.files.paths import PathLike, whole_copy
from bittrue.files.values import Arrays
from bittrue.graph.model import Model, Run
from bittrue.simulator.compare import tails
from bittrue.simulator.compare.results import Check, Comparison, Tally, TensorResult, require_same_outputs
from bittrue.simulator.engines.file_runner import FileRunner
from bittrue.simulator.engines.onnxruntime.host_tail import tail_checksum
from bittrue.simulator.engines.onnxruntime.onnx_file import OnnxFile
from bittrue.simulator.engines.opening_files import open_file
from bittrue.simulator.golden import dumps, header_files
from bittrue.simulator.golden.sources import circumstances
from bittrue.simulator.golden.store import GoldenSet, update_advice
from bittrue.simulator.reference import with_reference

_STORED = f"stored {onnx_cases.MODEL}"
# Loads the model that a set was recorded from, if its files are still as they were.
RecordedModel = Callable[[], Model | None]


@dataclass
class GoldenReport:
    """True only if a set was checked against a model or a file, and nothing is wrong with any set."""

    sets: dict[Path, Comparison]

    @property
    def checked(self) -> list[Comparison]:
        """All results but those of sets that had no model to check, and are otherwise in order."""
        return [result for result in self.sets.values() if not result.is_only_skipped]

    @property
    def summary(self) -> str:
        text = f"{sum(map(bool, self.checked))} of {len(self.sets)} golden set(s) passed."
        if skipped := len(self.sets) - len(self.checked):
            text += f" {skipped} of them not checked against a model."
        return text

    def __bool__(self) -> bool:
        return bool(self.checked) and all(self.checked)

    def __str__(self) -> str:
        return "\n".join(f"{folder}:\n{result}" for folder, result in self.sets.items())

    def __repr__(self) -> str:
        return f"<GoldenReport: {self}>"

    def to_json(self) -> dict[str, Any]:
        return {"equal": bool(self), "sets": [{"path": str(folder), **x.to_json()} for folder, x in self.sets.items()]}


def tally(golden: GoldenSet, name: str, actual: Run, notes: tuple[str, ...] = ()) -> Check:
    counts = Tally(name, notes)
    hosted = [described["host"] for described in golden.manifest["outputs"]]
    counts.add(golden.expected, actual, len(golden.inputs[0]), hosted)
    return counts.check


def add_tail(check: Check, golden: GoldenSet, outputs: Arrays) -> Check:
    """Compare the host's integers and truth values, which a stored model of mode `integer` stops before."""
    for index, expected in golden.tail_results.items():
        check.tensors.append(TensorResult(f"the host's output{index}", "output"))
        check.tensors[-1].add(expected, np.atleast_1d(outputs[index] if index < len(outputs) else []), 0)
    return check


def advise(golden: GoldenSet, result: Comparison) -> None:
    """Add to a check's result what is amiss with the set itself, which an update puts right."""
    update = update_advice(golden)
    if [check.name for check in result.checks if not check] == [_STORED]:
        stored = next(check for check in result.checks if check.name == _STORED)
        stored.notes.append(f"{update} to export the stored model again.")
    if golden.manifest["version"] == 1:
        result.notes.append(
            "The set has format 1, which does not cover the arguments and results of the host's tail, the outputs' "
            f"names, or glue that no vector shows. {update} to cover them."
        )
    if golden.manifest["version"] == 2 and golden.keeps_types:
        result.notes.append(
            "The set has format 2, so it computes as the device tflite-micro-2026-10. Firmware so far computes as "
            "tflite-micro. To move the set there, record it again with `bittrue golden record --force`."
        )
    if (copy := whole_copy(golden.folder)) != golden.folder:
        result.notes.append(f"Writing the set was interrupted, so its copy in {copy} is checked. {update} to finish.")


def check_headers(golden: GoldenSet, firmware: dict[str, Any] | None) -> list[Check]:
    """A failed check for each of the set's C headers that is stale. `firmware` tells where inputs are loaded now."""
    if whole_copy(golden.folder) != golden.folder:  # the interrupted write has still to replace them
        return []
    checks = []
    for path, cause in header_files.stale(golden, firmware).items():
        fault = f"{cause} {update_advice(golden)} to write it again."
        if not header_files.is_as_written(path, golden.folder):
            fault += " That needs --force (force=True), as it may have been edited."
        checks.append(Check(str(path), faults=[fault]))
    return checks


def check_without_model(golden: GoldenSet) -> Comparison:
    """For a set that names no sources. Its stored model can still fail."""
    skipped = (
        "Not checked against a model: the set names no sources, so only its stored file was run. "
        "Run the test that recorded it, or pass the model to `bittrue.golden.check`."
    )
    changes = list(circumstances(golden, None))
    return Comparison([check_stored(golden, [])], len(golden.inputs[0]), changes=changes, skipped=skipped)


def check_stored(golden: GoldenSet, others: list[Check]) -> Check:
    file = OnnxFile(golden.model, str(golden.folder / onnx_cases.MODEL), golden.interface)
    stored = tally(golden, _STORED, file.run(golden.inputs, layers=True))
    if not stored and all(others):
        stored.notes += file.hazards
    return stored


def _recorded_tail(golden: GoldenSet, recorded_model: RecordedModel) -> Iterable[tails.TailNodes]:
    """The forms of the recorded tail. A set before format 3 has them only in its stored model or in its sources."""
    if golden.manifest["version"] >= 3:
        return golden.manifest.get("tail_nodes") or []
    if model := recorded_model():
        return tails.exported_forms(with_reference(model))
    return [] if golden.manifest["stops_before_tail"] else [tails.nodes_of(golden.model)]


def _judge_tail(check: Check, golden: GoldenSet, file: FileRunner, outputs: int, recorded_model: RecordedModel) -> None:
    """For a file that includes a tail, and has so many outputs. Values alone cannot show that it is the set's."""
    forms: list[tails.TailNodes] = []
    if isinstance(file, OnnxFile):
        if golden.tail_checksum and tail_checksum(file).startswith(golden.tail_checksum):
            return
        forms = list(_recorded_tail(golden, recorded_model))
        if tails.judge(check, forms, file):
            return
    remedy = f"Check a file that bittrue exported with --mode {golden.manifest['mode']}."
    if not golden.manifest["stops_before_tail"]:
        tails.require_equal_floats(check, remedy)
    elif golden.manifest["version"] < 3 and not forms:
        check.unchecked.append(f"The set does not hold its tail's nodes. {update_advice(golden)} to add them.")
    elif outputs != len(golden.tail_results):
        check.unchecked.append(f"Not all of its outputs can be compared with the set, which stops earlier. {remedy}")


def _check_file(golden: GoldenSet, path: PathLike, recorded_model: RecordedModel) -> Check:
    file = open_file(path, golden.interface)
    run = file.run(golden.inputs, layers=True)
    if not golden.has_tail or file.stops_before_tail == golden.manifest["stops_before_tail"]:
        require_same_outputs(file.name, golden.expected, run)
        check = tally(golden, file.name, run, file.notes)
    elif run.layers or golden.tail_results:
        check = add_tail(tally(golden, file.name, Run([], run.layers), file.notes), golden, run.outputs)
    else:
        raise InputError(
            f"{path}: ends elsewhere than the recording, and shows no layers. "
            f"Export it with --mode {golden.manifest['mode']}."
        )
    if golden.has_tail and not file.stops_before_tail:
        _judge_tail(check, golden, file, len(run.outputs), recorded_model)
    return check


def check_files(
    golden: GoldenSet,
    against: PathLike | None,
    outputs: PathLike | None,
    partial: bool = False,
    recorded_model: RecordedModel = lambda: None,
) -> Comparison:
    """Another model file, a board's dump, or both."""
    checks = []
    count = len(golden.inputs[0])
    if against is not None:
        checks.append(_check_file(golden, against, recorded_model))
    if outputs is not None:
        check, dumped = dumps.check_dump(outputs, golden, partial)
        checks.append(check)
        if against is None:
            count = dumped
    return Comparison(checks, count, changes=list(circumstances(golden, None)))
