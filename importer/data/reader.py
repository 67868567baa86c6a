"""The one reader of `--inputs`, `--sample`, `--calibration` and `--labels`, with its table of formats."""

import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from types import ModuleType

import numpy as np

from bittrue.files import InputError, PathLike, existing, listing, muted, place, reading
from bittrue.files.arrays import require_numbers
from bittrue.files.labels import Classes, Labels
from bittrue.files.stored import Spool, StoredArray
from bittrue.importer.data import csv_files, folders, named_arrays, recordings
from bittrue.importer.data.location import Location
from bittrue.importer.data.named_arrays import NamedArrays
from bittrue.importer.data.pairing import LabelRequest, require_one_order

# Gives the modules that a user's Python file may import by the vendor's names. Calling it imports torch.
Provided = Callable[[], Mapping[str, ModuleType]]


@dataclass(frozen=True)
class Data:
    """What a path holds."""

    location: Location
    inputs: Sequence[StoredArray]  # one for each of a model's inputs
    labels: Callable[[], Labels] | None = None  # gives those that come with the inputs, or says why it cannot
    files: Sequence[PurePosixPath] = ()  # within a folder, if each holds one input


class Format:
    """A row of `FORMATS`."""

    takes_key = True

    def __init__(self, name: str, suffixes: Sequence[str]) -> None:
        self.name = name
        self.suffixes = suffixes

    def read(self, location: Location, provided: Provided) -> Data:
        raise NotImplementedError

    def read_labels(self, location: Location, provided: Provided, request: LabelRequest) -> Labels:
        raise NotImplementedError

    def read_folder(self, folder: folders.DataFolder, provided: Provided) -> tuple[StoredArray, list[int]]:
        """The inputs of all the files, and how many each has. An array is one input, and a table has one to a row."""
        spool = Spool()
        counts = []
        form = None
        for file in folder.files:
            array, *others = self.read(Location(file), provided).inputs
            if others:
                raise InputError(f"{file}: holds several inputs of a model. Give each input a folder of its own.")
            form = form or array.form
            counts.append(array.shape[0] if array.is_batch else 1)
            for piece in array.bounded_pieces() if array.is_batch else [array.whole()[None]]:
                with place(file):
                    spool.append(piece)
        return spool.as_array(folder.path, None, form=form), counts


class _NamedArrayFormat(Format):
    def __init__(self, name: str, suffixes: Sequence[str], arrays_in: Callable[[Path], NamedArrays]) -> None:
        super().__init__(name, suffixes)
        self._arrays_in = arrays_in

    def read(self, location: Location, provided: Provided) -> Data:
        arrays = self._arrays_in(location.path)
        labels = partial(named_arrays.labels_among, arrays, location)
        has_labels = named_arrays.has_labels(arrays, location)
        return Data(location, named_arrays.inputs_among(arrays, location), labels if has_labels else None)

    def read_labels(self, location: Location, provided: Provided, request: LabelRequest) -> Labels:
        require_one_order(request.files, location.path)
        return named_arrays.labels_among(self._arrays_in(location.path), location)


class _CsvFormat(Format):
    def read(self, location: Location, provided: Provided) -> Data:
        return Data(location, [csv_files.read_inputs(location)])

    def read_labels(self, location: Location, provided: Provided, request: LabelRequest) -> Labels:
        return csv_files.read_labels(location, request)


class _RecordingFormat(Format):
    takes_key = False

    def __init__(self, name: str, suffixes: Sequence[str], join: Callable[[Path, Sequence[Path]], StoredArray]) -> None:
        super().__init__(name, suffixes)
        self._join = join

    def read(self, location: Location, provided: Provided) -> Data:
        return Data(location, [self._join(location.path, [location.path])])

    def read_labels(self, location: Location, provided: Provided, request: LabelRequest) -> Labels:
        raise InputError(
            f"{location}: {self.name} are not read as labels. Save the labels as an array, or give them with their "
            "inputs from a dataset of your own, named as FILE.py:NAME."
        )

    def read_folder(self, folder: folders.DataFolder, provided: Provided) -> tuple[StoredArray, list[int]]:
        return self._join(folder.path, folder.files), [1] * len(folder.files)


class _DatasetFormat(Format):
    def read(self, location: Location, provided: Provided) -> Data:
        from bittrue.importer.data import datasets  # which needs torch

        dataset = datasets.read(location, provided())
        inputs = dataset.inputs()
        for array in inputs:
            require_numbers(array)
        return Data(location, inputs, dataset.labels if dataset.has_labels else None)

    def read_labels(self, location: Location, provided: Provided, request: LabelRequest) -> Labels:
        from bittrue.importer.data import datasets

        require_one_order(request.files, location.path)
        return datasets.read(location, provided()).labels()


_NUMPY = _NamedArrayFormat("NumPy arrays", (".npy", ".npz"), named_arrays.in_numpy_file)
_TENSORS = _NamedArrayFormat("torch tensors", (".pt", ".pth"), named_arrays.in_torch_file)
_TABLES = _CsvFormat("tables", (".csv", ".tsv", ".txt"))
_IMAGES = _RecordingFormat("images", recordings.IMAGE_SUFFIXES, recordings.images)
_SOUNDS = _RecordingFormat("sounds", (".wav",), recordings.sounds)
FORMATS = (_NUMPY, _TENSORS, _TABLES, _IMAGES, _SOUNDS, _DatasetFormat("datasets, as FILE.py:NAME", (".py",)))

# What a folder's data may be. Beside files of an earlier group, the others are notes, lists of labels or results.
_IN_FOLDERS = ((_IMAGES, _SOUNDS), (_NUMPY, _TENSORS), (_TABLES,))
_NOTES = ".txt"


def _formats_in_words() -> str:
    rows = "; ".join(f"{row.name} ({', '.join(row.suffixes)})" for row in FORMATS)
    return f"These are read: {rows}; and a folder of such files."


def _is_numpy_content(path: Path) -> bool:
    """A NumPy file is read under any name."""
    with reading(path, "a file of data"):
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                return any(name.endswith(".npy") for name in archive.namelist())
        with path.open("rb") as stream:
            return stream.read(np.lib.format.MAGIC_LEN).startswith(np.lib.format.MAGIC_PREFIX)


def _format_of(location: Location) -> Format:
    suffix = location.path.suffix.lower()
    found = next((row for row in FORMATS if suffix in row.suffixes), None)
    if found is None and _is_numpy_content(existing(location.path, "data file", limit=None)):
        return _NUMPY
    if found is None:
        kind = f"files of the type {suffix}" if suffix else "files without a suffix"
        raise InputError(f"{location.path}: {kind} are not read. {_formats_in_words()}")
    if location.key is not None and not found.takes_key:
        raise InputError(f"{location.path}: has no parts to choose from. Leave out ':{location.key}'.")
    return found


def _open_folder(path: Path) -> tuple[Format, folders.DataFolder]:
    files = list(folders.files_in(path))
    present = {file.suffix.lower() for file in files}
    for group in _IN_FOLDERS:
        found = [row for row in group if (present - {_NOTES}).intersection(row.suffixes)]
        if len(found) > 1:
            raise InputError(f"{path}: holds both {found[0].name} and {found[1].name}. Give each a folder of its own.")
        if found:
            return found[0], folders.with_files_of(path, files, set(found[0].suffixes) - {_NOTES})
    holds = f"only files of the types {listing(sorted(present))}" if files else "no files"
    raise InputError(f"{path}: is a folder that holds {holds}. {_formats_in_words()}")


def read_data(named: PathLike, provided: Provided) -> Data:
    """The inputs in a file, a folder or a dataset, and any labels that come with them."""
    location = Location.of(named)
    if location.key is not None or not location.path.is_dir():
        return _format_of(location).read(location, provided)
    file_format, folder = _open_folder(location.path)
    inputs, counts = file_format.read_folder(folder, provided)
    files = [PurePosixPath(*file.relative_to(folder.path).parts) for file in folder.files]
    return Data(location, [inputs], partial(folder.labels, counts), files if max(counts) == 1 else ())


def _find_labels(named: PathLike | None, inputs: Sequence[Data], request: LabelRequest, provided: Provided) -> Labels:
    location = None if named is None else Location.of(named)
    for data in inputs:  # a dataset is not read twice, since it may give another order
        if data.labels is not None and (location is None or location.is_same(data.location)):
            return data.labels()
    if location is None:
        raise InputError(
            "the inputs come without labels. Add --labels, or give a folder with a subfolder for each class."
        )
    if location.key is not None or not location.path.is_dir():
        return _format_of(location).read_labels(location, provided, request)
    labels = read_data(location.path, provided).labels
    assert labels is not None
    return labels()


def read_labels(
    named: PathLike | None, inputs: Sequence[Data], count: int, provided: Provided, classes: Classes | None = None
) -> Labels:
    """The labels of `count` inputs: those at a path, or else those that came with the inputs."""
    request = LabelRequest(count, inputs[0].files if inputs else (), are_names=classes is not None)
    return _find_labels(named, inputs, request, provided).with_classes(classes)


def files_at(named: PathLike) -> list[Path]:
    """The files that reading this path opens, so that no output replaces one of them."""
    location = Location.of(named)
    if not location.path.is_dir():
        return [location.path]
    with muted():
        _, folder = _open_folder(location.path)
    return [location.path, *folder.files]
