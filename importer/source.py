"""How a model is named, on the command line and in a golden set."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bittrue.files import InputError, PathLike, c_arrays, existing
from bittrue.importer.model_folder import ModelFolder, open_folder, own_files
from bittrue.layers.setting import Setting
from bittrue.targets.max7800x.devices import DEVICES, MAX78000, find_device

_KINDS = {".py": "code", ".yaml": "description", ".yml": "description", ".onnx": "export", ".tflite": "export"}
_KINDS |= dict.fromkeys(c_arrays.SUFFIXES, "export")


@dataclass(frozen=True)
class Source:
    model: PathLike
    checkpoint: PathLike | None
    device: str | int | None = None
    args: Mapping[str, Any] = field(default_factory=dict)
    round_avg: bool = False
    simulate: bool = True  # or else the model is loaded as it was trained
    enforce_limits: bool = True
    no_bias: tuple[int, ...] = ()  # the layers of a description whose biases the generator is told to drop
    checks_placement: bool = True  # and warns if a description's is wrong
    sequence: bool | None = None  # whether a state is carried from each input to the next. None says nothing
    folder: ModelFolder | None = None  # set if a folder was named as the model

    def __post_init__(self) -> None:
        """A folder stands for the model in it, and for its checkpoint and device unless others are given."""
        folder = folder_named_by(self.model)
        if folder is None:
            return
        object.__setattr__(self, "folder", folder)
        object.__setattr__(self, "model", folder.model)
        if self.checkpoint is None:
            object.__setattr__(self, "checkpoint", folder.checkpoint)
        if self.device is None:
            object.__setattr__(self, "device", folder.device)

    def setting(self, noted: object) -> Setting:
        """For the device that is asked for, or else the one that is noted in the checkpoint, or the MAX78000."""
        default = next((x for x in DEVICES if isinstance(noted, str) and noted == x.name), MAX78000)
        chip = default if self.device is None else find_device(self.device)
        return Setting(chip, self.simulate, self.round_avg, self.enforce_limits)


def folder_named_by(model: PathLike) -> ModelFolder | None:
    """None unless the model is named by a folder. One that is called like a model file must hold a model."""
    path = Path(model)
    is_folder = bool(str(model)) and path.is_dir()
    if not is_folder or (path.suffix.lower() in _KINDS and not own_files(path)):
        return None
    return open_folder(path)


def split_source(source: PathLike) -> tuple[Path, str | None]:
    """`model.py:name` as the file and the name of its factory. A C source has the name of its array there."""
    file, _, name = str(source).rpartition(":")
    is_drive = Path(source).drive == f"{file}:"  # as in D:converted
    if file and not is_drive and name.isidentifier() and not Path(source).exists():
        return Path(file), name
    return Path(source), None


def kind_of(model: PathLike) -> str:
    path = split_source(model)[0]
    if path.suffix.lower() not in _KINDS:
        raise InputError(
            f"{path}: is not a model file. Name the .py file that defines the model, its .yaml, a .tflite file or its "
            "C array, a quantized or exported .onnx file, or a folder that bittrue convert wrote."
        )
    return _KINDS[path.suffix.lower()]


def names_tflite(model: PathLike) -> bool:
    """Whether it names a TFLite file, or a C source that is to hold one."""
    return split_source(model)[0].suffix.lower() in (".tflite", *c_arrays.SUFFIXES)


def tflite_content(model: PathLike) -> bytes:
    path, array_name = split_source(model)
    if path.suffix.lower() in c_arrays.SUFFIXES:
        return c_arrays.read_model(path, array_name)
    return existing(path, "TFLite file").read_bytes()
