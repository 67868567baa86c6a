"""The folder that a conversion is written to: the names of its files, and how an earlier one is recognized."""

import re
from pathlib import Path

from bittrue.files.output_folders import FolderKind
from bittrue.importer.model_file.functions import CONVERTED_HEADER
from bittrue.importer.model_folder import CHECKPOINT, DESCRIPTION, MODEL, QAT_CHECKPOINT, TFLITE_MODEL, sample_names
from bittrue.importer.weight_budget import POLICY_HEADER

__all__ = ["CHECKPOINT", "DESCRIPTION", "MODEL", "QAT_CHECKPOINT", "TFLITE_MODEL", "sample_names"]

POLICY = "policy.yaml"
GENERATOR_SAMPLE = "generator_sample.npy"  # where the generator wants the sample in another shape


def _contains(path: Path, mark: str) -> bool:
    return path.is_file() and mark.encode() in path.read_bytes()


def _find_unrecorded(folder: Path) -> dict[str, bool]:
    """The files of a conversion that has no record. Nothing shows whether its weights have been fine-tuned."""
    marks = {
        MODEL: CONVERTED_HEADER,
        DESCRIPTION: "Written by bittrue convert",
        TFLITE_MODEL: "bittrue.conversion",
    }
    names = [name for name, mark in marks.items() if _contains(folder / name, mark)]
    if MODEL in names:
        names += [CHECKPOINT, QAT_CHECKPOINT, GENERATOR_SAMPLE, *sample_names()]
        if _contains(folder / POLICY, POLICY_HEADER.strip()):
            names.append(POLICY)
    return {name: False for name in names if (folder / name).is_file()}


# One kind for both targets, so that a conversion for one removes the files of the other.
_FIXED_NAMES = (MODEL, CHECKPOINT, QAT_CHECKPOINT, DESCRIPTION, POLICY, GENERATOR_SAMPLE, TFLITE_MODEL)
FOLDER = FolderKind("convert", "|".join([*map(re.escape, _FIXED_NAMES), r"sample\d*\.npy"]), _find_unrecorded)


def files_in(folder: Path) -> list[Path]:
    """Those that have a name which a conversion writes."""
    return sorted(path for path in folder.glob("*") if re.fullmatch(FOLDER.names, path.name) and path.is_file())
