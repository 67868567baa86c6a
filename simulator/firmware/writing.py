"""Writes a model's C code to a folder."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bittrue.exporter.firmware import sources
from bittrue.exporter.firmware.c_text import as_plain_text
from bittrue.exporter.firmware.names import require_name
from bittrue.files import InputError, UnsupportedError, listing, warn
from bittrue.files.output_folders import FolderKind
from bittrue.files.outputs import Overwrite
from bittrue.graph.model import Model
from bittrue.importer.conversion_record import was_written_by_convert
from bittrue.importer.model_folder import DESCRIPTION, MODEL
from bittrue.importer.source import Source, kind_of, split_source
from bittrue.simulator.engines.litert.standard_file import StandardFile
from bittrue.simulator.firmware import for_file, vectors
from bittrue.simulator.firmware.job import Job
from bittrue.simulator.golden.store import GoldenSet
from bittrue.targets.tflite_micro.target import MicroBuild


@dataclass(frozen=True)
class FirmwareResult:
    folder: Path
    device: str
    name: str
    files: list[Path]
    caveats: list[str]  # where `net_decode` may differ from Python in a last bit, or stops early
    notes: list[str]

    @property
    def exact(self) -> bool:
        return not self.caveats

    def to_json(self) -> dict[str, Any]:
        files = [str(path) for path in self.files]
        return {**vars(self), "folder": str(self.folder), "files": files, "exact": self.exact}


@dataclass(frozen=True)
class Request:
    """What is to be written, apart from the model. `claim` has checked it."""

    folder: Path
    name: str
    golden: GoldenSet | None
    overwrite: Overwrite


def _folder_kind(name: str) -> FolderKind:
    """Each name has a record of its own, so that several models can share a folder."""
    names = "|".join(re.escape(name + ending) for ending in sources.FILE_ENDINGS)
    return FolderKind("firmware", names, member=name)


def claim(folder: Path, name: str, golden: Path | None, overwrite: Overwrite) -> Request:
    """Refuse what can be refused before the model is loaded."""
    require_name(name)
    always_written = [f"{name}.h", f"{name}.c"]
    _folder_kind(name).require_free(folder, always_written, replace(overwrite, force=True))
    return Request(folder, name, None if golden is None else vectors.read_set(golden), overwrite)


def _description_beside(source: Source | None) -> Path | None:
    """The network.yaml in the folder of a model file."""
    if source is None or kind_of(source.model) != "code":
        return None
    path = split_source(source.model)[0].with_name(DESCRIPTION)
    return path if path.is_file() else None


def with_description(source: Source, description: Path | None) -> tuple[Source, Path | None]:
    """A conversion for a chip has both a model file and a description. Whichever is named, both are used."""
    path, _ = split_source(source.model)
    if description is not None or kind_of(source.model) == "export" or not was_written_by_convert(path):
        return source, description
    if kind_of(source.model) == "code":
        return source, _description_beside(source)
    model_file = path.with_name(MODEL)
    if source.no_bias or not was_written_by_convert(model_file):
        return source, None
    return replace(source, model=model_file), path


def _job_for(model: Model, source: Source | None, description: Path | None) -> Job:
    file_name = "a model" if source is None else as_plain_text(split_source(source.model)[0].name)
    subject = f"{file_name}, for the device {model.target.name}"
    if model.target.has_simulate_mode:
        from bittrue.simulator.firmware import for_chip  # this needs torch

        checkpoint = None if source is None else source.checkpoint
        if description is not None:
            return for_chip.job_for(model, for_chip.DescriptionFile(description, checkpoint), subject)
        beside = _description_beside(source)
        if beside is None:
            return for_chip.job_for(model, None, subject)
        return for_chip.job_with_likely_description(model, for_chip.DescriptionFile(beside, checkpoint), subject)
    if description is not None:
        raise InputError("--description (description=) is for a MAX7800x model. Leave it out.")
    if not isinstance(model.target, MicroBuild):
        raise UnsupportedError(
            f"the model is for {model.target.name}, which no firmware here can run. Make a model for a board from it "
            "with bittrue convert --device tflite-micro, and name that."
        )
    if not isinstance(model.file, StandardFile):
        raise UnsupportedError(
            "tflite-micro runs a TFLite file, and this is an ONNX export of one. Name the TFLite file, or write it "
            "again with bittrue export --mode tflite."
        )
    return for_file.job_for(model, model.file.content, model.target, subject)


def write(model: Model, source: Source | None, description: Path | None, request: Request) -> FirmwareResult:
    """`source` is what the model was loaded from, or None for one that the caller passed."""
    job = _job_for(model, source, description)
    test_vectors = None if request.golden is None else vectors.vectors_of(request.golden, job)
    written = sources.write(job.program, job.runtime, test_vectors, request.name)
    contents = {name: text.encode() for name, text in written.files.items()}
    removed = _folder_kind(request.name).write(request.folder, contents, request.overwrite)
    notes = [*job.notes, *written.notes]
    if removed:
        notes.append(f"Removed {listing(removed)}, which an earlier run wrote and this one does not.")
    for caveat in written.caveats:
        warn(caveat)
    return FirmwareResult(
        folder=request.folder,
        device=model.target.name,
        name=request.name,
        files=[request.folder / name for name in contents],
        caveats=written.caveats,
        notes=notes,
    )
