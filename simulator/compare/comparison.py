"""Files and engines against simulate mode, value by value. There is no tolerance."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from bittrue.exporter.onnx import integer, traced
from bittrue.exporter.tflite import writer as tflite
from bittrue.files.errors import InputError, UnsupportedError, listing
from bittrue.files.paths import PathLike
from bittrue.files.values import Batch
from bittrue.layers.capture import running
from bittrue.layers.capture.captured import Captured
from bittrue.layers.capture.running import Interface, Run
from bittrue.simulator.compare.results import Check, Comparison, Kind, TensorResult
from bittrue.simulator.engines.litert.tflite_file import TFLiteFile, is_tflite
from bittrue.simulator.engines.onnxruntime.onnx_file import OnnxFile
from bittrue.simulator.engines.registry import Engine

_WORKING_VALUES = 2**23  # in all layers together


@dataclass(frozen=True)
class Candidate:
    """Something that should compute what the model does."""

    name: str
    run: Callable[[Batch], Run]
    stops_before_tail: bool = False
    notes: tuple[str, ...] = ()
    hazards: tuple[str, ...] = ()  # notes that matter only if it differs


def onnx_candidate(file: OnnxFile) -> Candidate:
    notes = []
    if file.properties.get("exactness") == "inexact":
        notes.append("The file is labelled inexact: mode 'simplified' leaves out the rounding. Mode 'full' keeps it.")
    return Candidate(file.name, file, file.stops_before_tail, tuple(notes), file.hazards)


def tflite_candidate(file: TFLiteFile) -> Candidate:
    notes = []
    if file.scaled_ports:
        notes.append(f"The scale and zero point of {listing(file.scaled_ports)} are ignored: stored integers count.")
    return Candidate(file.name, file, file.stops_before_tail, tuple(notes))


def open_file(path: PathLike, interface: Interface) -> Candidate:
    if is_tflite(path):
        return tflite_candidate(TFLiteFile.open(path, interface))
    return onnx_candidate(OnnxFile.open(path, interface))


def every_exact_form(captured: Captured) -> tuple[list[Candidate], list[str]]:
    """Each engine and export mode that takes the model, and why any other does not."""

    def engine(name: str) -> Candidate:
        return Candidate(f"engine {name}", functools.partial(Engine(captured, name).run, layers=True))

    makers: dict[str, Callable[[], Candidate]] = {
        "engine numpy": lambda: engine("numpy"),
        "engine onnxruntime": lambda: engine("onnxruntime"),
        "mode full": lambda: onnx_candidate(OnnxFile(traced.build(captured, rounds=True), "mode full", captured)),
        "mode integer": lambda: onnx_candidate(OnnxFile(integer.build(captured.graph), "mode integer", captured)),
        "engine litert": lambda: engine("litert"),
        "mode tflite": lambda: tflite_candidate(TFLiteFile(tflite.build(captured.graph), "mode tflite", captured)),
    }
    candidates, refusals = [], []
    for name, make in makers.items():
        try:
            candidates.append(make())
        except UnsupportedError as error:
            refusals.append(f"Not compared: {name}: {error}")
    if not candidates:
        raise UnsupportedError("\n".join(refusals))
    return candidates, refusals


class Tally:
    """Adds up one candidate's agreement, batch by batch."""

    def __init__(self, name: str, notes: Sequence[str] = ()) -> None:
        self.check, self._count = Check(name, notes=list(notes)), 0
        self._tensors: dict[tuple[str, Kind], TensorResult] = {}

    def _add(self, name: str, kind: Kind, expected: NDArray[Any], actual: NDArray[Any]) -> None:
        if (name, kind) not in self._tensors:
            self._tensors[name, kind] = TensorResult(name, kind)
            self.check.tensors.append(self._tensors[name, kind])
        self._tensors[name, kind].add(expected, actual, self._count)

    def add(self, expected: Run, actual: Run, count: int, hosted: Sequence[bool] = ()) -> None:
        """`hosted` tells which outputs come from the host's float tail."""
        for name, values in expected.layers.items():
            if name in actual.layers:
                self._add(name, "layer", values, actual.layers[name])
        for index, (wanted, found) in enumerate(zip(expected.outputs, actual.outputs)):
            self._add(f"output{index}", "tail" if hosted and hosted[index] else "output", wanted, found)
        self._count += count


def require_same_outputs(name: str, expected: Run, actual: Run) -> None:
    wanted, found = ([y.shape for y in run.outputs] for run in (expected, actual))
    if wanted != found:
        raise InputError(f"{name}: gives outputs of shapes {found}, where {wanted} are expected. Is it of this model?")


def compare(captured: Captured, batches: Iterable[Batch], candidates: Sequence[Candidate]) -> Comparison:
    tallies = [Tally(candidate.name, candidate.notes) for candidate in candidates]
    hosted = captured.float_outputs
    rows, count = running.rows_within(captured, _WORKING_VALUES, every_layer=True), 0
    for batch in (piece for whole in batches for piece in running.split(whole, rows)):
        simulated = running.simulate(captured, batch, layers=True)
        for candidate, tally in zip(candidates, tallies):
            expected, actual = simulated, candidate.run(batch)
            stops = candidate.stops_before_tail and captured.has_tail
            if stops:
                expected = Run(running.before_tail(captured, batch, simulated), simulated.layers)
            require_same_outputs(candidate.name, expected, actual)
            tally.add(expected, actual, len(batch[0]), () if stops else hosted)
        count += len(batch[0])
    for candidate, tally in zip(candidates, tallies):
        tally.check.notes += candidate.hazards if tally.check.first else ()
    notes = [f"The host computes {captured.tail_names} in floating point; the comparison is exact up to there."]
    return Comparison([tally.check for tally in tallies], count, notes if any(hosted) else [])
