"""Models, files and dumps against a recording."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bittrue.exporter.onnx import integer, traced
from bittrue.files import onnx_cases
from bittrue.files.errors import InputError
from bittrue.files.paths import PathLike, whole_copy
from bittrue.importer.model_file.model_loader import Source
from bittrue.layers.capture import running
from bittrue.layers.capture.captured import Captured
from bittrue.layers.capture.running import Arrays, Run
from bittrue.simulator.compare import comparison
from bittrue.simulator.compare.comparison import Tally
from bittrue.simulator.compare.results import Change, Check, Comparison, TensorResult
from bittrue.simulator.engines.onnxruntime.onnx_file import OnnxFile
from bittrue.simulator.golden import dumps, header, recording
from bittrue.simulator.golden.fingerprint import parameters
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


def _tally(golden: GoldenSet, name: str, actual: Run, notes: tuple[str, ...] = ()) -> Check:
    tally = Tally(name, notes)
    # A float tail's last bits depend on the processor, so they are only reported. Classes and truth values are judged.
    hosted = [x["host"] and y.dtype.kind == "f" for x, y in zip(golden.manifest["outputs"], golden.expected.outputs)]
    tally.add(golden.expected, actual, len(golden.inputs[0]), hosted)
    return tally.check


def _add_tail(check: Check, golden: GoldenSet, outputs: Arrays) -> Check:
    """Compare the host's integers and truth values, which a stored model of mode `integer` stops before."""
    for index, expected in golden.tail_results.items():
        check.tensors.append(TensorResult(f"the host's output{index}", "output"))
        check.tensors[-1].add(expected, np.atleast_1d(outputs[index] if index < len(outputs) else []), 0)
    return check


def _changed_returns(recorded: list[dict[str, str]], current: list[dict[str, str]]) -> Iterator[Change]:
    before, now = ([f"result{x['name']}" for x in side] for side in (recorded, current))
    if before != now:
        text = f"the outputs' names changed from {', '.join(before)} to {', '.join(now)}"
        yield Change("parameter", "output_names", text)
    for index, (old, new) in enumerate(zip(recorded, current)):
        if old["value"] != new["value"]:
            yield Change("parameter", f"output{index}", f"output{index} changed from {old['value']} to {new['value']}")


def _changes(golden: GoldenSet, captured: Captured, results: Arrays, outputs: int) -> Iterator[Change]:
    """`results` are the model's outputs, and `outputs` the number that a file of the set's mode has."""
    recorded = golden.manifest
    if is_format_1 := recorded["version"] == 1:
        layers, returns = parameters.fingerprint_of_format_1(captured), []
    else:
        layers = parameters.fingerprint(captured)
        returns = list(_changed_returns(recorded["returns"], parameters.returns(captured, results)))
    for layer, parameter, text in parameters.changes(recorded["layers"], layers):
        yield Change("parameter", parameter, text, layer)
    if outputs != len(recorded["outputs"]):
        yield Change(
            "parameter", "outputs", f"the number of outputs changed from {len(recorded['outputs'])} to {outputs}"
        )
    # The calls' names depend on their spelling, so from format 2 on they only sum up a change that is known.
    if (is_format_1 or returns) and (tail := parameters.tail(captured)) != recorded["tail"]:
        before, now = (", ".join(calls) or "nothing" for calls in (recorded["tail"], tail))
        yield Change("parameter", "tail", f"the host's tail changed from {before} to {now}")
    yield from returns
    for name, value in recording.options_of(captured).items():
        if recorded["options"].get(name) != value:
            yield Change("option", name, f"option {name} changed from {recorded['options'].get(name)} to {value}")


def _circumstances(golden: GoldenSet, source: Source | None) -> Iterator[Change]:
    for name, version in recording.libraries().items():
        if (before := golden.manifest["libraries"].get(name)) != version:
            yield Change("library", name, f"{name} changed from {before} to {version}")
    if source is not None:
        sources = golden.manifest["sources"]
        for key, checksum in recording.describe_source(source, golden.folder)["checksums"].items():
            if sources["checksums"].get(key) != checksum:
                yield Change("file", key, f"the {key} file, {sources[key]}, has other bytes")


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


def check_model(golden: GoldenSet, captured: Captured | None, source: Source | None) -> Comparison:
    """Simulate mode, a fresh export and the stored file. Without a model, only the last."""
    checks, notes = [], []
    changes: list[Change] = []
    if captured is None:
        notes.append(
            "The set names no sources, so only its stored model is run. The test that recorded it checks the rest."
        )
    else:
        whole = run = running.simulate(captured, golden.inputs, layers=True)
        as_integer = golden.manifest["mode"] == "integer" and captured.has_graph
        if as_integer:
            run = Run(running.before_tail(captured, golden.inputs, run), run.layers)
        fresh = integer.build(captured.graph) if as_integer else traced.build(captured, rounds=True)
        checks.append(_add_tail(_tally(golden, "simulate mode", run), golden, whole.outputs))
        checks.append(_tally(golden, "fresh export", OnnxFile(fresh, "fresh export", captured)(golden.inputs)))
        changes += _changes(golden, captured, whole.outputs, len(run.outputs))
        if as_integer and sum(captured.lowered.hosted) > len(golden.tail_results) and not changes:
            gives = "gives" if golden.manifest["version"] == 1 else "gives in floating point"
            notes.append(
                f"The host's tail ({captured.tail_names}) makes the same calls; what it {gives} is not checked."
            )
    file = OnnxFile(golden.model, str(golden.folder / onnx_cases.MODEL), golden)
    stored = _tally(golden, _STORED, file(golden.inputs))
    if not stored and all(checks):
        stored.notes += file.hazards
    return Comparison([*checks, stored], len(golden.inputs[0]), notes, [*changes, *_circumstances(golden, source)])


def check_files(golden: GoldenSet, against: PathLike | None, outputs: PathLike | None) -> Comparison:
    """Another model file, a board's dump, or both. Neither needs the sources."""
    checks = []
    if against is not None:
        candidate = comparison.open_file(against, golden)
        run, notes = candidate.run(golden.inputs), candidate.notes
        if not golden.has_tail or candidate.stops_before_tail == golden.manifest["stops_before_tail"]:
            comparison.require_same_outputs(candidate.name, golden.expected, run)
            checks.append(_tally(golden, candidate.name, run, notes))
        elif run.layers or golden.tail_results:
            compared = "layers and the tail's integers" if golden.tail_results else "layers"
            notes = (*notes, f"Only one of the two includes the host's tail, so only {compared} are compared.")
            checks.append(_add_tail(_tally(golden, candidate.name, Run([], run.layers), notes), golden, run.outputs))
        else:
            raise InputError(
                f"{against}: ends elsewhere than the recording, and shows no layers. "
                f"Export it with --mode {golden.manifest['mode']}."
            )
    if outputs is not None:
        checks.append(_tally(golden, str(outputs), dumps.read_dump(outputs, golden)))
    return Comparison(checks, len(golden.inputs[0]), changes=list(_circumstances(golden, None)))
