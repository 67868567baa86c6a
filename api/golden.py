"""Golden vectors: record what a network computes, and fail when one bit of that changes."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from bittrue import _load
from bittrue.files import values
from bittrue.files.errors import InputError, place
from bittrue.files.paths import PathLike, reading
from bittrue.importer.model_file.model_loader import Source
from bittrue.layers.capture.captured import Captured, capture
from bittrue.layers.capture.deploy import setting_of
from bittrue.simulator.compare.results import Comparison
from bittrue.simulator.golden import checking, finding, header, limits, recording, store
from bittrue.simulator.golden.checking import GoldenReport
from bittrue.simulator.golden.vectors import choosing
from bittrue.targets.max7800x.devices import find_device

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


def _require_agreement(module: nn.Module, device: str | int | None, rounding: bool) -> None:
    setting = setting_of(module)
    remedy = "Leave it out, or call ai8x.set_device and ai8x.update_model first."
    if device is not None and find_device(device).name != setting.chip.name:
        raise InputError(f"device is {device!r}, and the module is built for the {setting.chip.name}. {remedy}")
    if rounding is not _UNSTATED and rounding != setting.round_avg:
        does = "rounds" if setting.round_avg else "truncates"
        raise InputError(f"avg_pool_rounding is {rounding}, and the module {does} its averages. {remedy}")


def _earlier_header(folder: Path) -> Path | None:
    """That of the set which is being replaced, which would otherwise keep the old vectors."""
    with suppress(InputError):
        path = header.recorded_with(folder, store.read_manifest(folder))
        return path if path and header.is_header(path) else None
    return None


def _record(
    captured: Captured,
    given: values.Batch,
    source: Source | None,
    folder: Path,
    vectors: int,
    c_header: PathLike | None,
) -> Recording:
    sources = None if source is None else recording.describe_source(source, folder)
    store.require_apart(folder, c_header, sources=store.source_files(folder, sources))
    path = _earlier_header(folder) if c_header is None else Path(c_header)
    recording.record(captured, choosing.choose(captured, given, vectors), sources, folder, path)
    golden = store.read(folder)
    return Recording(folder, *(golden.manifest[key] for key in ("mode", "vectors", "coverage")))


def record(
    model: nn.Module | PathLike,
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
) -> Recording:
    """Record a golden set from the inputs in `example` and from others that are chosen to find faults.

    `model` is a module, or a file with the arguments of `bittrue.load`. A set made from files names them, so that
    `check` can load them again; one made from a module needs that module passed to `check`. A module has its own
    `device` and `avg_pool_rounding`, which these must not contradict. `vectors` is at most 1,024.
    """
    limits.require_count(vectors)
    if avg_pool_rounding not in (False, True):
        raise InputError(f"avg_pool_rounding is {avg_pool_rounding!r}. Give True or False.")
    if not force:
        store.require_vacant(Path(folder))
    given, source = values.as_example(example), None
    if isinstance(model, nn.Module):
        if checkpoint is not None or args:
            raise InputError("checkpoint and args go with a model file. For a module, load the weights into it first.")
        _require_agreement(model, device, avg_pool_rounding)
        module = model
    else:
        source = _load.named(model, checkpoint, device, args, bool(avg_pool_rounding))
        module = _load.load_source(source, [values.shapes_of(given)]).module
    return _record(capture(module, values.shapes_of(given)), given, source, Path(folder), vectors, c_header)


def _current(golden: store.GoldenSet, model: nn.Module | None) -> tuple[Captured | None, Source | None]:
    source = None
    if model is None:
        with reading(golden.folder / finding.MANIFEST, "a golden set's manifest"):
            source = recording.source_of(golden)
        if source is None:
            return None, None
        with place(f"{golden.folder}, loading its sources"):
            model = _load.load_source(source, [golden.input_shapes]).module
    return capture(model, golden.input_shapes), source


def _check(folder: Path, model: nn.Module | None, against: PathLike | None, outputs: PathLike | None) -> Comparison:
    golden = store.read(folder)
    if against is None and outputs is None:
        result = checking.check_model(golden, *_current(golden, model))
    elif model is None:
        result = checking.check_files(golden, against, outputs)
    else:
        raise InputError("give a model, or files to check in its place, but not both.")
    checking.advise(golden, result)
    return result


def check(
    *folders: PathLike,
    model: nn.Module | None = None,
    against: PathLike | None = None,
    outputs: PathLike | None = None,
) -> GoldenReport:
    """Check the sets in and below these folders: against their sources, or `model`, a file, or a board's dump.

    The result is true only if nothing differs. A set that is missing or damaged raises an error.
    """
    return GoldenReport({folder: _check(folder, model, against, outputs) for folder in finding.find(folders)})


def _update(folder: Path, model: nn.Module | None) -> Comparison:
    golden = store.read(folder)
    captured, source = _current(golden, model)
    if captured is None:
        raise InputError(
            f"{folder}: names no sources. Update it from its test (pytest --golden-update), or pass the model."
        )
    change = checking.check_model(golden, captured, source)
    coverage = choosing.measure(captured.graph, golden.inputs) if captured.has_graph else None
    # Updated from a module, a set keeps its sources: without them, `check` would pass whatever became of them.
    sources = golden.manifest["sources"] if source is None else recording.describe_source(source, folder)
    vectors = choosing.Vectors(golden.inputs, golden.manifest["vectors"], coverage)
    path = header.recorded_with(folder, golden.manifest)
    store.require_apart(folder, path)
    recording.record(captured, vectors, sources, folder, path, path is not None and header.may_rewrite(path))
    return change


def update(*folders: PathLike, model: nn.Module | None = None) -> GoldenReport:
    """Record the same inputs again, and write their C header again.

    The result is the check against the old recording: it tells what changed.
    """
    return GoldenReport({folder: _update(folder, model) for folder in finding.find(folders)})
