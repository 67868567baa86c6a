"""The files that a folder stands for where it is named as a model: one that `convert` or `describe` wrote."""

import re
from dataclasses import dataclass
from pathlib import Path

from bittrue.files import MAX_TEXT_BYTES, InputError, existing
from bittrue.files.paths import whole_copy

MODEL = "model.py"
TFLITE_MODEL = "model.tflite"
DESCRIPTION = "network.yaml"
CHECKPOINT = "quantized.pth.tar"
QAT_CHECKPOINT = "qat.pth.tar"  # with the float weights, to train on from

_DEVICE_LINE = re.compile(rb"^DEVICE = [\"'](\w+)[\"']", re.MULTILINE)
_MOST_INPUTS = 16


def sample_names(count: int = _MOST_INPUTS) -> list[str]:
    return [f"sample{index or ''}.npy" for index in range(count)]


@dataclass(frozen=True)
class ModelFolder:
    path: Path
    model: Path
    checkpoint: Path | None = None
    device: str | None = None  # the one that a model file was converted for. Its checkpoint may have lost that

    @property
    def samples(self) -> list[Path]:
        """A file with an encoded example for each input. The folder of a TFLite file has none."""
        if self.checkpoint is None:
            return []
        return [self.path / name for name in sample_names() if (self.path / name).is_file()]


def own_description(folder: ModelFolder | None) -> Path:
    """The description to compare a model with where none is named. `folder` is the one that the model was named by."""
    if folder is None:
        raise InputError("no description is named. Add --description network.yaml (description= in Python).")
    if folder.checkpoint is None or not (folder.path / DESCRIPTION).is_file():
        raise InputError(
            f"{folder.path}: has no {DESCRIPTION} to compare its model with. Only a model that fits a MAX7800x gets "
            "one. Name another with --description (description= in Python)."
        )
    return folder.path / DESCRIPTION


def own_files(folder: Path) -> list[Path]:
    """The files that make up the model in this folder, which no command that reads it may replace."""
    names = [MODEL, TFLITE_MODEL, DESCRIPTION, CHECKPOINT, QAT_CHECKPOINT, *sample_names()]
    return [folder / name for name in names if (folder / name).is_file()]


def _text_by_bittrue(path: Path) -> bytes | None:
    """None unless the file is there, and says at its start that bittrue wrote it."""
    if not path.is_file():
        return None
    text = existing(path, "model", MAX_TEXT_BYTES).read_bytes()
    return text if b"Written by bittrue" in text[:500] else None


def open_folder(folder: Path) -> ModelFolder:
    """A `model.py` is code, so one that `convert` did not write is run only if it is named itself."""
    if whole_copy(folder) != folder:
        raise InputError(f"{folder}: writing it was interrupted. Run the command that wrote it again.")
    code = _text_by_bittrue(folder / MODEL)
    has_description = _text_by_bittrue(folder / DESCRIPTION) is not None
    if (folder / TFLITE_MODEL).is_file():
        if code is not None or has_description:
            other = MODEL if code is not None else DESCRIPTION
            raise InputError(f"{folder}: holds two models, {TFLITE_MODEL} and {other}. Name the file that is meant.")
        return ModelFolder(folder, folder / TFLITE_MODEL)
    if code is not None:
        device_line = _DEVICE_LINE.search(code)
        device = None if device_line is None else device_line[1].decode()
        return ModelFolder(folder, folder / MODEL, folder / CHECKPOINT, device)
    if (folder / MODEL).is_file():
        raise InputError(
            f"{folder}: its {MODEL} does not start as bittrue convert writes one. Name that file as the model, with "
            "its checkpoint."
        )
    if has_description:
        return ModelFolder(folder, folder / DESCRIPTION, folder / CHECKPOINT)
    raise InputError(
        f"{folder}: is a folder, but not one that bittrue convert or bittrue describe wrote: it has no {MODEL}, "
        f"{TFLITE_MODEL} or {DESCRIPTION} of theirs. Name the model's file."
    )
