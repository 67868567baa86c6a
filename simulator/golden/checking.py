"""Files and dumps against a recording. No torch."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from bittrue.files import InputError, onnx_cases
from bittrue.files.paths import PathLike, whole_copy
from bittrue.files.values import Arrays
from bittrue.graph import in_onnx
from bittrue.graph.model import Run
from bittrue.simulator.compare.results import Change, Check, Comparison, Tally, TensorResult, require_same_outputs
from bittrue.simulator.engines.exported import open_file, tail_checksum
from bittrue.simulator.engines.onnxruntime.onnx_file import OnnxFile
from bittrue.simulator.golden import dumps, header
from bittrue.simulator.golden.sources import circumstances
from bittrue.simulator.golden.store import GoldenSet, update_advice

_STORED = f"stored {onnx_cases.MODEL}"


@dataclass
class GoldenReport:
    """True only if every set was checked, and nothing differs."""

    sets: dict[Path, Comparison]

    def __bool__(self) -> bool:
        return bool(self.sets) and all(self.sets.values())

    def __str__(self) -> str:
        return "\n".join(f"{folder}:\n{result}" for folder, result in self.sets.items())

    def __repr__(self) -> str:
        return f"<GoldenReport: {self}>"

    def to_json(self) -> dict[str, Any]:
        return {"equal": bool(self), "sets": [{"path": str(folder), **x.to_json()} for folder, x in self.sets.items()]}


def tally(golden: GoldenSet, name: str, actual: Run, notes: tuple[str, ...] = ()) -> Check:
    counts = Tally(name, notes)
    # A float tail's last bits depend on the processor, so they are only reported. Classes and truth values are judged.
    hosted = [x["host"] and y.dtype.kind == "f" for x, y in zip(golden.manifest["outputs"], golden.expected.outputs)]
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
        result.checks[-1].notes.append(f"{update} to export the stored model again.")
    if golden.manifest["version"] == 1:
        result.notes.append(
            "The set has format 1, which does not cover the arguments and results of the host's tail, the outputs' "
            f"names, or glue that no vector shows. {update} to cover them."
        )
    if (copy := whole_copy(golden.folder)) != golden.folder:
        result.notes.append(f"Writing the set was interrupted, so its copy in {copy} is checked. {update} to finish.")
    else:
        result.notes += [f"{path} holds other vectors. {update} to write it again." for path in header.outdated(golden)]


def check_stored(golden: GoldenSet, others: list[Check]) -> Check:
    file = OnnxFile(golden.model, str(golden.folder / onnx_cases.MODEL), golden.interface)
    stored = tally(golden, _STORED, file.run(golden.inputs, layers=True))
    if not stored and all(others):
        stored.notes += file.hazards
    return stored


def _tail_findings(golden: GoldenSet, file: OnnxFile) -> tuple[list[str], list[Change]]:
    """Notes and changes. No float of the tail is judged, so only its nodes can show that it is another."""
    ours, theirs = ([x.type.tensor_type.shape for x in model.graph.input] for model in (golden.model, file.model))
    if golden.tail_checksum and ours == theirs and (found := tail_checksum(file)):  # it covers the shapes too
        change = Change("parameter", "tail", f"the nodes of the host's tail changed in {file.name}")
        return [], [] if found.startswith(golden.tail_checksum) else [change]
    note = f"{file.name}: was edited after its export, and its float tail is not compared. Export it again to be sure."
    return [note] if in_onnx.is_edited(file.model) else [], []


def check_files(golden: GoldenSet, against: PathLike | None, outputs: PathLike | None) -> Comparison:
    """Another model file, a board's dump, or both. Neither needs the sources."""
    checks, remarks, changes, count = [], list[str](), list[Change](), len(golden.inputs[0])
    if against is not None:
        file = open_file(against, golden.interface)
        run, notes = file.run(golden.inputs, layers=True), file.notes
        if golden.has_tail and isinstance(file, OnnxFile) and not file.stops_before_tail:
            remarks, changes = _tail_findings(golden, file)
        if not golden.has_tail or file.stops_before_tail == golden.manifest["stops_before_tail"]:
            require_same_outputs(file.name, golden.expected, run)
            checks.append(tally(golden, file.name, run, notes))
        elif run.layers or golden.tail_results:
            compared = "layers and the tail's integers" if golden.tail_results else "layers"
            notes = (*notes, f"Only one of the two includes the host's tail, so only {compared} are compared.")
            checks.append(add_tail(tally(golden, file.name, Run([], run.layers), notes), golden, run.outputs))
        else:
            raise InputError(
                f"{against}: ends elsewhere than the recording, and shows no layers. "
                f"Export it with --mode {golden.manifest['mode']}."
            )
    if outputs is not None:
        dumped, notes = dumps.read_dump(outputs, golden)
        rows = slice(len(dumped.outputs[0]))
        part = Run([y[rows] for y in golden.expected.outputs], {k: y[rows] for k, y in golden.expected.layers.items()})
        inputs = tuple(x[rows] for x in golden.inputs)
        checks.append(tally(replace(golden, inputs=inputs, expected=part), str(outputs), dumped, notes))
        count = rows.stop if against is None else count
    return Comparison(checks, count, remarks, [*changes, *circumstances(golden, None)])
