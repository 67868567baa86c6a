"""Record, check and update one golden set. `bittrue.golden`, the command line and the pytest plugin all call these.

Each operation first refuses what it may not overwrite, then loads the model, and only then does the slow work.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bittrue.exporter.firmware.names import require_name
from bittrue.files import InputError, PathLike, place, reading, values
from bittrue.files.outputs import Overwrite
from bittrue.graph.model import Model
from bittrue.graph.stream import require_one_input
from bittrue.importer import conversion_record
from bittrue.importer.source import Source, kind_of
from bittrue.simulator.compare.results import Change, Comparison
from bittrue.simulator.golden import board, checking, finding, header_files, recording, sources, store
from bittrue.simulator.golden.board_check import check_board
from bittrue.simulator.golden.description_check import add_description_check
from bittrue.simulator.golden.file_check import check_file
from bittrue.simulator.golden.fingerprint import coding
from bittrue.simulator.golden.locations import require_apart, source_files
from bittrue.simulator.golden.model_check import check_model
from bittrue.simulator.golden.report import Recording
from bittrue.simulator.golden.store import GoldenSet
from bittrue.simulator.golden.vectors import choosing, sequences
from bittrue.simulator.loading.file_or_object import loaded
from bittrue.simulator.loading.objects import AnyModel, as_model, example_for
from bittrue.simulator.loading.sources import open_source, open_with_example, require_weights
from bittrue.simulator.reference import with_reference
from bittrue.targets.finding import find_target
from bittrue.targets.max7800x.described import Described
from bittrue.targets.max7800x.placement.check import first_fault


@dataclass(frozen=True)
class Destination:
    """Where a new set and its C header go. `claim_destination` has found that both may be written."""

    folder: Path
    c_header: Path | None
    c_name: str | None = None  # what the header's symbols start with


@dataclass(frozen=True)
class ExternalResults:
    """What a set is checked against in place of a model: a model file, a board's outputs, or both."""

    against: PathLike | None = None
    outputs: PathLike | None = None
    partial: bool = False  # whether the board's outputs may lack values
    scaled: bool | None = None  # whether they include the final scale. None leaves that to the type of the numbers

    def __post_init__(self) -> None:
        if self.outputs is not None:
            return
        remedy = "Give those in --outputs, or leave it out."
        if self.partial:
            raise InputError(f"--partial (partial=True) is for a board's results. {remedy}")
        if self.scaled is not None:
            raise InputError(f"--scaled or --unscaled (scaled=) is for a board's results. {remedy}")

    def __bool__(self) -> bool:
        return self.against is not None or self.outputs is not None


def claim_destination(
    folder: Path, source: Source | None, c_header: PathLike | None, overwrite: Overwrite, name: str | None = None
) -> Destination:
    """Refuse unless a new set and its header may be written. With no header named, that of a replaced set is kept."""
    if not overwrite.force:
        store.require_vacant(folder)
    source_paths = [] if source is None else list(sources.files_of(source).values())
    require_apart(folder, *source_paths)
    require_apart(folder, c_header, sources=source_paths)
    header = header_files.of_earlier_set(folder) if c_header is None else Path(c_header)
    header_files.require_replaceable(folder, header, overwrite.protecting(*source_paths))
    if name is None:
        return Destination(folder, header, header_files.name_in_earlier_set(folder) if c_header is None else None)
    if header is None:
        raise InputError("--name (name=) is for the symbols of a C header. Add --c-header FILE, or leave it out.")
    return Destination(folder, header, require_name(name))


def _require_right_placement(model: Model, consequence: str) -> None:
    """A wrong placement has no firmware layout, so a C header would lose its arrays for the firmware."""
    fault = first_fault(model) if isinstance(model, Described) else None
    if fault:
        raise InputError(f"{fault} {consequence}")


def _provenance(model: Model, source: Source | None, folder: Path) -> recording.Provenance:
    found = coding.of_model(model, source)
    return recording.Provenance(
        sources=None if source is None else sources.describe_source(source, folder),
        coding=found.texts if found else None,
        firmware=board.firmware_of(model),
    )


def record(model: Model, example: Any, source: Source | None, destination: Destination, count: int) -> Recording:
    """Record `count` vectors, among them those in `example`, which may be None. `source` is the model's, if any."""
    given = example_for(model, example)
    if example is None:
        given = tuple(zeros[:0] for zeros in given)
    require_one_input(model, len(given[0]))
    if destination.c_header or header_files.lying_in(destination.folder):
        _require_right_placement(model, "Until then, the C header cannot be written.")
    reference = with_reference(model)
    provenance = _provenance(model, source, destination.folder)
    choose = sequences.choose if reference.is_sequence else choosing.choose
    vectors = choose(reference, given, count)
    recording.record(reference, vectors, provenance, destination.folder, destination.c_header, destination.c_name)
    manifest = store.read(destination.folder).manifest
    return Recording(destination.folder, manifest["mode"], manifest["vectors"], manifest["coverage"])


def record_source(source: Source, example: Any, destination: Destination, count: int) -> Recording:
    """Load a model from its files, at the shapes of `example`, and record it."""
    require_weights(source)
    is_converted = conversion_record.read_record(source.model) is not None  # so the example may be real
    if kind_of(source.model) == "export" or is_converted:  # an export may leave sizes open
        return record(open_with_example(source, example), example, source, destination, count)
    shapes = [] if example is None else [values.shapes_of(values.as_example(example))]
    return record(open_source(source, shapes), example, source, destination, count)


def require_agreement(model: Model, device: str | int | None, avg_pool_rounding: bool | None) -> None:
    """A module has its own device and rounding. Refuse an option that states another; None states nothing."""
    remedy = "Leave it out, or call ai8x.set_device and ai8x.update_model first."
    if device is not None and find_target(device).name != model.target.name:
        raise InputError(f"device is {device!r}, and the module is built for the {model.target.name}. {remedy}")
    if avg_pool_rounding is not None and avg_pool_rounding != model.round_avg:
        does = "rounds" if model.round_avg else "truncates"
        raise InputError(f"avg_pool_rounding is {avg_pool_rounding}, and the module {does} its averages. {remedy}")


def find_sets(folders: Iterable[PathLike], reports: Iterable[Path | None]) -> list[Path]:
    """The sets in and below these folders. Refuses a report that would replace one of their files or sources."""
    sets = finding.find(folders)
    report_paths = list(reports)
    for folder in sets:
        require_apart(folder, *report_paths, sources=store.named_sources(folder))
    return sets


def _load(
    golden: GoldenSet, passed: "AnyModel | None", device: str | None = None
) -> tuple[Model | None, Source | None]:
    """The model that the caller passed, or else the one in the set's sources, with those sources.

    They are loaded for the set's own device, unless `device` names another.
    """
    if passed is not None:
        return as_model(loaded(passed, golden.inputs), golden.inputs).with_sequence(golden.is_sequence), None
    with reading(golden.folder / finding.MANIFEST, "a golden set's manifest"):
        source = sources.source_of(golden)
    if source is None:
        return None, None
    if device is not None:
        source = replace(source, device=device)
    with place(f"{golden.folder}, loading its sources"):
        return open_source(source, [golden.input_shapes], "named").with_sequence(golden.is_sequence), source


def _load_if_unchanged(golden: GoldenSet) -> Model | None:
    recorded = golden.manifest["sources"]
    if recorded is None or not all(sources.is_unchanged(golden, key) for key in recorded["checksums"]):
        return None
    model, _ = _load(golden, passed=None)
    return model


def _check_external(golden: GoldenSet, external: ExternalResults) -> Comparison:
    result = Comparison([], golden.count, changes=list(sources.changed_circumstances(golden, source=None)))
    load_recorded_model = functools.partial(_load_if_unchanged, golden)
    if external.against is not None:
        result.checks.append(check_file(golden, external.against, load_recorded_model))
    if external.outputs is not None:
        board_check, result_count = check_board(
            golden, external.outputs, external.partial, external.scaled, load_recorded_model
        )
        result.checks.append(board_check)
        if external.against is None:
            result.count = result_count
    return result


def _check_loaded(golden: GoldenSet, model: Model, source: Source | None) -> Comparison:
    if model.file is None or model.has_graph:
        return check_model(golden, model, source)
    # The file no longer gives a graph, as after an edit. That fails, and its values show what else has changed.
    result = _check_external(golden, ExternalResults(against=model.file.name))
    result.changes.append(Change("parameter", "model", model.refusal.removesuffix(".")))
    return result


def _require_recorded_for(golden: GoldenSet, device: str | None) -> None:
    """Without its sources, a set has only the results of its own device."""
    recorded = golden.manifest["options"]["device"]
    if device is not None and find_target(device).name != recorded:
        raise InputError(
            f"{golden.folder}: was recorded for the device {recorded}, and not for {device}. Leave out --device, or "
            f"record the set again with --device {device}."
        )


def check(
    folder: Path,
    passed: "AnyModel | None" = None,
    external: ExternalResults | None = None,
    device: str | None = None,
) -> Comparison:
    """Check the set against its sources, or else against the `passed` model or the `external` results.

    With a `device` that is not the set's, the check never passes.
    """
    golden = store.read(folder)
    firmware = golden.manifest.get("firmware")
    if external:
        if passed is not None:
            raise InputError("give a model, or files to check in its place, but not both.")
        _require_recorded_for(golden, device)
        result = _check_external(golden, external)
    else:
        model, source = _load(golden, passed, device)
        if model is None:
            _require_recorded_for(golden, device)
            result = checking.check_without_model(golden)
        else:
            meant = model if device else sources.as_format_2_meant_it(golden, model)
            result = _check_loaded(golden, meant, source)
            if firmware and source:
                firmware = board.firmware_of(model)
            if source and device is None:
                add_description_check(result, golden, model, source)
                if any(change.fails for change in result.changes):
                    result.notes.append(f"{store.update_advice(golden)} if the change is intended.")
    checking.add_advice(result, golden)
    result.checks += checking.check_headers(golden, firmware)
    return result


def _updated_provenance(golden: GoldenSet, model: Model, source: Source | None) -> recording.Provenance:
    """Updated from a module, a set keeps what a module does not tell. Otherwise later checks would not cover that."""
    current = _provenance(model, source, golden.folder)
    if source is not None:
        return current
    return replace(
        current,
        sources=golden.manifest["sources"],
        coding=current.coding or golden.manifest.get("coding"),
        firmware=golden.manifest.get("firmware"),
    )


def update(
    folder: Path, passed: "AnyModel | None" = None, force: bool = False, device: str | None = None
) -> Comparison:
    """Record the set's inputs again, for another device if one is named.

    Returns the check against the old recording, which tells what changed.
    """
    golden = store.read(folder)
    header = header_files.recorded_with(folder, golden.manifest)
    require_apart(folder, header)
    write_header = header is not None and header_files.may_rewrite(header)
    overwrite = Overwrite(force).protecting(*source_files(folder, golden.manifest["sources"]))
    header_files.require_replaceable(folder, header if write_header else None, overwrite)
    model, source = _load(golden, passed, device)
    if model is None:
        raise InputError(
            f"{folder}: names no sources. Update it from its test (pytest --golden-update), or pass the model."
        )
    _require_right_placement(model, "Until then, the set is not updated.")
    if golden.is_sequence and not model.is_sequence:
        raise InputError(
            f"{folder}: is a sequence, and this model carries no state. Load it with sequence=True, or record the set "
            "again with `bittrue golden record --force`."
        )
    provenance = _updated_provenance(golden, model, source)
    if golden.manifest.get("firmware") and not provenance.firmware and not force:
        raise InputError(
            f"{folder}: its description no longer has a placement, so the set and its C header would lose the "
            "firmware's layout. Restore the processors, or use --force (force=True) to go on without."
        )
    reference = with_reference(model)
    result = _check_loaded(golden, model, source)
    coverage = choosing.measure(reference, golden.inputs) if reference.has_graph else None
    vectors = choosing.Vectors(golden.inputs, golden.manifest["vectors"], coverage)
    recording.record(reference, vectors, provenance, folder, header, golden.manifest.get("c_name"), write_header)
    return result
