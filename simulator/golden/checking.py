"""Models, files and dumps against a recording."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bittrue.exporter import integer, traced
from bittrue.graph.errors import InputError
from bittrue.importer.files import PathLike
from bittrue.importer.loader import Source
from bittrue.layers.capture import Captured
from bittrue.simulator import comparison, module_runner, test_data
from bittrue.simulator.comparison import Tally
from bittrue.simulator.golden import dumps, fingerprint, recording
from bittrue.simulator.golden.store import GoldenSet
from bittrue.simulator.module_runner import Run
from bittrue.simulator.onnx_file import OnnxFile
from bittrue.simulator.results import Change, Check, Comparison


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


def _changes(golden: GoldenSet, captured: Captured, outputs: int) -> Iterator[Change]:
    recorded = golden.manifest
    for layer, parameter, text in fingerprint.changes(recorded["layers"], fingerprint.fingerprint(captured)):
        yield Change("parameter", parameter, text, layer)
    if outputs != len(recorded["outputs"]):
        yield Change(
            "parameter", "outputs", f"the number of outputs changed from {len(recorded['outputs'])} to {outputs}"
        )
    if (tail := fingerprint.tail(captured)) != recorded["tail"]:
        before, now = (", ".join(calls) or "nothing" for calls in (recorded["tail"], tail))
        yield Change("parameter", "tail", f"the host's tail changed from {before} to {now}")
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


def check_model(golden: GoldenSet, captured: Captured | None, source: Source | None) -> Comparison:
    """Simulate mode, a fresh export and the stored file. Without a model, only the last."""
    checks, notes = [], []
    changes: list[Change] = []
    if captured is None:
        notes.append(
            "The set names no sources, so only its stored model is run. The test that recorded it checks the rest."
        )
    else:
        run = module_runner.simulate(captured, golden.inputs, layers=True)
        as_integer = golden.manifest["mode"] == "integer" and captured.has_graph
        if as_integer:
            run = Run(module_runner.before_tail(captured, golden.inputs, run), run.layers)
        fresh = integer.build(captured.graph) if as_integer else traced.build(captured, rounds=True)
        checks.append(_tally(golden, "simulate mode", run))
        checks.append(_tally(golden, "fresh export", OnnxFile(fresh, "fresh export", captured)(golden.inputs)))
        changes += _changes(golden, captured, len(run.outputs))
        if as_integer and captured.has_tail and golden.manifest["tail"] == fingerprint.tail(captured):
            notes.append(f"The host's tail ({captured.tail_names}) makes the same calls; what it gives is not checked.")
    stored = OnnxFile(golden.model, str(golden.folder / test_data.MODEL), golden)
    checks.append(_tally(golden, f"stored {test_data.MODEL}", stored(golden.inputs)))
    return Comparison(checks, len(golden.inputs[0]), notes, [*changes, *_circumstances(golden, source)])


def check_files(golden: GoldenSet, against: PathLike | None, outputs: PathLike | None) -> Comparison:
    """Another model file, a board's dump, or both. Neither needs the sources."""
    checks = []
    if against is not None:
        candidate = comparison.open_file(against, golden)
        run, notes = candidate.run(golden.inputs), candidate.notes
        if golden.has_tail and candidate.stops_before_tail != golden.manifest["stops_before_tail"]:
            if not run.layers:
                raise InputError(
                    f"{against}: ends elsewhere than the recording, and shows no layers. Export it as an integer file."
                )
            run, notes = (
                Run([], run.layers),
                (*notes, "Only one of the two includes the host's tail, so only layers are compared."),
            )
        else:
            comparison.require_same_outputs(candidate.name, golden.expected, run)
        checks.append(_tally(golden, candidate.name, run, notes))
    if outputs is not None:
        checks.append(_tally(golden, str(outputs), dumps.read_dump(outputs, golden)))
    return Comparison(checks, len(golden.inputs[0]), changes=list(_circumstances(golden, None)))
