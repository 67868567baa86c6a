"""The steps that every check of a set shares: comparing a run with the recording, and examining the set itself."""

from collections.abc import Mapping, Sequence

import numpy as np

from bittrue.files import onnx_cases
from bittrue.files.paths import whole_copy
from bittrue.files.values import Array, Arrays
from bittrue.graph.model import Model, Run
from bittrue.simulator.compare.own_exports import embedded_graph
from bittrue.simulator.compare.results import Check, Comparison, Tally, TensorResult
from bittrue.simulator.engines.onnxruntime.onnx_file import OnnxFile
from bittrue.simulator.golden import header_files
from bittrue.simulator.golden.board import FirmwareLayout
from bittrue.simulator.golden.sources import changed_circumstances
from bittrue.simulator.golden.store import GoldenSet, update_advice
from bittrue.simulator.reference import notes_on_state
from bittrue.targets.finding import find_target

_STORED_MODEL_CHECK = f"stored {onnx_cases.MODEL}"
_INITIAL_STATE_ONLY = (
    "Only the initial state is checked, as each vector starts afresh. To cover the state, record the set again with "
    "`bittrue golden record --sequence --force` (sequence=True)."
)


def compare_run(golden: GoldenSet, name: str, actual: Run, notes: Sequence[str] = ()) -> Check:
    """Compare a run on the set's inputs with the recording, in the layers and outputs that it has."""
    tally = Tally(name, notes)
    tally.add(golden.expected, actual, golden.count, inexact_outputs=golden.hosted_outputs)
    return tally.check


def compare_tail_results(recorded: Mapping[int, Array], outputs: Arrays) -> list[TensorResult]:
    """Compare the host's integers and truth values, which a stored model of mode `integer` stops before."""
    tensors = []
    for index, expected in recorded.items():
        actual = outputs[index] if index < len(outputs) else np.zeros(0)
        tensor = TensorResult(f"the host's output{index}", "output")
        tensor.add(expected, np.atleast_1d(actual))
        tensors.append(tensor)
    return tensors


def check_stored_model(golden: GoldenSet, other_checks: Sequence[Check] = ()) -> Check:
    """If it alone fails, the known hazards of that file on this CPU are noted."""
    file = OnnxFile(golden.model, str(golden.folder / onnx_cases.MODEL), golden.interface)
    check = compare_run(golden, _STORED_MODEL_CHECK, file.restarted(golden.is_sequence).run(golden.inputs, layers=True))
    if not check and all(other_checks):
        check.notes += file.hazards
    return check


def check_without_model(golden: GoldenSet) -> Comparison:
    """For a set that names no sources. Its stored model can still fail."""
    skipped = (
        "Not checked against a model: the set names no sources, so only its stored file was run. "
        "Run the test that recorded it, or pass the model to `bittrue.golden.check`."
    )
    changes = list(changed_circumstances(golden, source=None))
    return Comparison([check_stored_model(golden)], golden.count, changes=changes, skipped=skipped)


def check_headers(golden: GoldenSet, firmware: FirmwareLayout | None) -> list[Check]:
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


def _note_state(result: Comparison, golden: GoldenSet) -> None:
    """A stored model of format 2 or earlier does not tell of a state. The firmware's layout may, or else the model."""
    graph = embedded_graph(golden.model)
    if graph is not None and golden.is_sequence:
        stored = Model.of(graph, find_target(golden.manifest["options"]["device"]), sequence=True)
        result.notes += notes_on_state(stored, result.count)
    elif (graph is not None and graph.states) or "buffer" in (golden.manifest.get("firmware") or {}):
        note_initial_state_only(result)


def note_initial_state_only(result: Comparison) -> None:
    if _INITIAL_STATE_ONLY not in result.notes:
        result.notes.append(_INITIAL_STATE_ONLY)


def add_advice(result: Comparison, golden: GoldenSet) -> None:
    """Note what is amiss with the set itself, and how to put it right."""
    update = update_advice(golden)
    failed = [check for check in result.checks if not check]
    if [check.name for check in failed] == [_STORED_MODEL_CHECK]:
        failed[0].notes.append(f"{update} to export the stored model again.")
    if golden.version == 1:
        result.notes.append(
            "The set has format 1, which does not cover the arguments and results of the host's tail, the outputs' "
            f"names, or glue that no vector shows. {update} to cover them."
        )
    if golden.version == 2 and not golden.has_simulate_mode:
        result.notes.append(
            "The set has format 2, so it computes as the device tflite-micro-2026-10. Firmware so far computes as "
            "tflite-micro. To move the set there, record it again with `bittrue golden record --force`."
        )
    _note_state(result, golden)
    header = header_files.recorded_with(golden.folder, golden.manifest)
    if header is not None and not header_files.is_header(header):
        result.notes.append(f"Not checked: the set's C header, {header}, which is missing or holds no golden vectors.")
    copy = whole_copy(golden.folder)
    if copy != golden.folder:
        result.notes.append(f"Writing the set was interrupted, so its copy in {copy} is checked. {update} to finish.")
