"""Golden vectors: record what a network computes, and fail when one bit of that changes."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bittrue.files import InputError, PathLike, place, reading, values
from bittrue.files.outputs import Overwrite
from bittrue.graph.model import Model
from bittrue.importer.source import Source, kind_of, split_source
from bittrue.simulator.compare.results import Change, Comparison
from bittrue.simulator.golden import board, checking, finding, header_files, recording, store
from bittrue.simulator.golden.checking import GoldenReport
from bittrue.simulator.golden.model_check import check_model
from bittrue.simulator.golden.sources import as_format_2_meant_it, describe_source, is_unchanged, source_of
from bittrue.simulator.golden.vectors import choosing
from bittrue.simulator.loading.objects import AnyModel, as_model, example_for
from bittrue.simulator.loading.sources import open_source, require_weights
from bittrue.simulator.reference import with_reference
from bittrue.targets.finding import find_target

__all__ = ["check", "record", "update"]


@dataclass(frozen=True)
class Recording:
    folder: Path
    mode: str  # of model.onnx
    vectors: list[str]  # where each came from: "user", "extreme", "random" or "search"
    coverage: dict[str, Any] | None  # None for a model that only mode "full" can export

    def to_json(self) -> dict[str, Any]:
        return {"path": str(self.folder), "mode": self.mode, "vectors": self.vectors, "coverage": self.coverage}


class _Unstated(int):
    """False, but not by the caller's word, so a module that rounds its averages is not contradicted."""

    def __repr__(self) -> str:
        return "False"


_UNSTATED: Any = _Unstated()


def _require_agreement(model: Model, device: str | int | None, rounding: bool) -> None:
    remedy = "Leave it out, or call ai8x.set_device and ai8x.update_model first."
    if device is not None and find_target(device).name != model.target.name:
        raise InputError(f"device is {device!r}, and the module is built for the {model.target.name}. {remedy}")
    if rounding is not _UNSTATED and rounding != model.round_avg:
        does = "rounds" if model.round_avg else "truncates"
        raise InputError(f"avg_pool_rounding is {rounding}, and the module {does} its averages. {remedy}")


def _require_free(folder: Path, source: Source | None, c_header: PathLike | None, overwrite: Overwrite) -> Path | None:
    """Refuse, before any work, unless a new set and its C header may be written. Returns the header's path."""
    if not overwrite.force:
        store.require_vacant(folder)
    sources = [] if source is None else [split_source(source.model)[0]]
    if source is not None and source.checkpoint is not None:
        sources.append(Path(source.checkpoint))
    store.require_apart(folder, *sources)
    store.require_apart(folder, c_header, sources=sources)
    path = header_files.of_earlier_set(folder) if c_header is None else Path(c_header)
    header_files.require_replaceable(folder, path, overwrite.protecting(*sources))
    return path


def _record(
    model: Model, given: values.Batch, source: Source | None, folder: Path, vectors: int, c_header: Path | None
) -> Recording:
    captured = with_reference(model)
    sources = None if source is None else describe_source(source, folder)
    chosen = choosing.choose(captured, given, vectors)
    recording.record(captured, chosen, sources, folder, c_header, board.firmware_of(model))
    golden = store.read(folder)
    return Recording(folder, *(golden.manifest[key] for key in ("mode", "vectors", "coverage")))


def record(
    model: "AnyModel | PathLike",
    example: Any,
    folder: PathLike,
    *,
    checkpoint: PathLike | None = None,
    device: str | int | None = None,
    args: Mapping[str, Any] | None = None,
    avg_pool_rounding: bool = _UNSTATED,
    vectors: int = 16,
    force: bool = False,
    c_header: PathLike | None = None,
    no_bias: Sequence[int] = (),
) -> Recording:
    """Record a golden set from the inputs in `example` and from others that are chosen to find faults.

    `model` is a module, or a file with the arguments of `bittrue.load`. A set made from files names them, so that
    `check` can load them again; one made from a module needs that module passed to `check`. A module has its own
    `device` and `avg_pool_rounding`, which these must not contradict. `vectors` is at most 1,024. `force` replaces
    a set that is there, and a file in the place of the C header.
    """
    finding.require_count(vectors)
    if avg_pool_rounding not in (False, True):
        raise InputError(f"avg_pool_rounding is {avg_pool_rounding!r}. Give True or False.")
    if isinstance(model, str | os.PathLike):
        source = Source(model, checkpoint, device, args or {}, bool(avg_pool_rounding), no_bias=tuple(no_bias))
        header = _require_free(Path(folder), source, c_header, Overwrite(force))
        require_weights(source)
        has_shapes = example is None or kind_of(model) == "export"
        opened = open_source(source, [] if has_shapes else [values.shapes_of(values.as_example(example))])
        return _record(opened, _given(opened, example), source, Path(folder), vectors, header)
    if checkpoint is not None or args or no_bias:
        raise InputError("checkpoint and args go with a model file. For a module, load the weights into it first.")
    header = _require_free(Path(folder), None, c_header, Overwrite(force))
    opened = as_model(model, example)
    _require_agreement(opened, device, avg_pool_rounding)
    return _record(opened, _given(opened, example), None, Path(folder), vectors, header)


def _given(model: Model, example: Any) -> values.Batch:
    return tuple(x[: 0 if example is None else None] for x in example_for(model, example))


def _current(golden: store.GoldenSet, model: "AnyModel | None") -> tuple[Model | None, Source | None]:
    if model is not None:
        return as_model(model, golden.inputs), None
    with reading(golden.folder / finding.MANIFEST, "a golden set's manifest"):
        source = source_of(golden)
    with place(f"{golden.folder}, loading its sources"):
        return open_source(source, [golden.input_shapes], "named") if source else None, source


def _recorded_model(golden: store.GoldenSet) -> Model | None:
    sources = golden.manifest["sources"]
    if sources is None or not all(is_unchanged(golden, key) for key in sources["checksums"]):
        return None
    return _current(golden, None)[0]


def _check_current(golden: store.GoldenSet, model: Model | None, source: Source | None) -> Comparison:
    if model is None:
        return checking.check_without_model(golden)
    if model.file is not None and not model.has_graph:
        result = checking.check_files(golden, model.file.name, None)
        result.changes.append(Change("parameter", "model", model.refusal.removesuffix(".")))
        return result
    return check_model(golden, model, source)


def _check(
    folder: Path, model: "AnyModel | None", against: PathLike | None, outputs: PathLike | None, partial: bool = False
) -> Comparison:
    golden = store.read(folder)
    firmware = golden.manifest.get("firmware")
    if against is None and outputs is None:
        current, source = _current(golden, model)
        if current is not None:
            current = as_format_2_meant_it(golden, current)
            if firmware and source:
                firmware = board.firmware_of(current)
        result = _check_current(golden, current, source)
    elif model is None:
        result = checking.check_files(golden, against, outputs, partial, lambda: _recorded_model(golden))
    else:
        raise InputError("give a model, or files to check in its place, but not both.")
    checking.advise(golden, result)
    result.checks += checking.check_headers(golden, firmware)
    return result


def _require_outputs_if_partial(outputs: PathLike | None, partial: bool) -> None:
    if partial and outputs is None:
        raise InputError("--partial (partial=True) is for a board's results. Give those in --outputs, or leave it out.")


def check(
    *folders: PathLike,
    model: "AnyModel | None" = None,
    against: PathLike | None = None,
    outputs: PathLike | None = None,
    partial: bool = False,
) -> GoldenReport:
    """Check the sets in and below these folders: against their sources, or `model`, a file, or a board's dump.

    The result is true only if nothing differs, and at least one set was checked against one of those. `partial`
    accepts a board's results for only some values. A set that is missing or damaged raises an error.
    """
    _require_outputs_if_partial(outputs, partial)
    return GoldenReport({folder: _check(folder, model, against, outputs, partial) for folder in finding.find(folders)})


def _update(folder: Path, model: "AnyModel | None", force: bool = False) -> Comparison:
    golden = store.read(folder)
    header = header_files.recorded_with(folder, golden.manifest)
    store.require_apart(folder, header)
    writes_header = header is not None and header_files.may_rewrite(header)
    overwrite = Overwrite(force).protecting(*store.source_files(folder, golden.manifest["sources"]))
    header_files.require_replaceable(folder, header if writes_header else None, overwrite)
    current, source = _current(golden, model)
    if current is None:
        raise InputError(
            f"{folder}: names no sources. Update it from its test (pytest --golden-update), or pass the model."
        )
    change = _check_current(golden, captured := with_reference(current), source)
    coverage = choosing.measure(captured, golden.inputs) if captured.has_graph else None
    # Updated from a module, a set keeps its sources: without them, `check` would pass whatever became of them.
    sources = golden.manifest["sources"] if source is None else describe_source(source, folder)
    vectors = choosing.Vectors(golden.inputs, golden.manifest["vectors"], coverage)
    firmware = golden.manifest.get("firmware") if source is None else board.firmware_of(current)
    recording.record(captured, vectors, sources, folder, header, firmware, writes_header)
    return change


def update(*folders: PathLike, model: "AnyModel | None" = None, force: bool = False) -> GoldenReport:
    """Record the same inputs again, and write their C header again. One that was edited is replaced only with `force`.

    The result is the check against the old recording: it tells what changed.
    """
    return GoldenReport({folder: _update(folder, model, force) for folder in finding.find(folders)})
