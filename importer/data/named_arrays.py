"""Files that hold arrays by name: NumPy's `.npy` and `.npz`, and torch's `.pt`."""

import pickle
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bittrue.files import InputError, existing, listing, place, reading, suggest, values
from bittrue.files.arrays import called, require_numbers, stored_arrays
from bittrue.files.labels import Labels
from bittrue.files.stored import HeldArray, StoredArray
from bittrue.importer.data.location import Location

INPUT_NAMES = ("input", "x", "sample", "data", "images", "image")
LABEL_NAMES = ("label", "y", "target", "targets")

NamedArrays = Mapping[str, StoredArray]  # a file's only array has the name ''


def in_numpy_file(path: Path) -> NamedArrays:
    return stored_arrays(path)


def _load_with_torch(path: Path) -> Any:
    import torch

    from bittrue.importer.checkpoint import unpickle

    with reading(path, "a file of tensors"), place(path), warnings.catch_warnings():
        if not zipfile.is_zipfile(path):  # in this older format, weights_only did not stop code until torch 2.6
            return unpickle.read(path)
        warnings.simplefilter("ignore")  # torch's advice on pickle protocols and TorchScript does not apply
        try:
            return torch.load(str(path), map_location="cpu", weights_only=True, mmap=True)
        except pickle.UnpicklingError as error:
            raise InputError(
                "holds more than tensors, and loading it would run code. Save a tensor, or a dict of tensors, with "
                "torch.save. If you trust the file, load it in a function of your own, and name that as FILE.py:NAME."
            ) from error


def _is_list_of(content: Any, kinds: Any) -> bool:
    return isinstance(content, list | tuple) and bool(content) and all(isinstance(item, kinds) for item in content)


def in_torch_file(path: Path) -> NamedArrays:
    """A tensor, or the tensors and lists of labels in a dict or a tuple. Those of a tuple are named 0, 1, ..."""
    import torch

    def is_array(content: Any) -> bool:
        return isinstance(content, torch.Tensor) or _is_list_of(content, str) or _is_list_of(content, int | float)

    content = _load_with_torch(existing(path, "file of tensors", limit=None))
    entries: Mapping[Any, Any] = {}
    if is_array(content):
        entries = {"": content}
    elif isinstance(content, Mapping):
        entries = content
    elif isinstance(content, list | tuple):
        entries = dict(enumerate(content))

    arrays = {}
    for name, entry in entries.items():
        if is_array(entry):
            with place(path):
                array = np.array(entry) if _is_list_of(entry, str) else values.as_array(entry)
            arrays[str(name)] = HeldArray.of(path, str(name) or None, array)
    if not arrays:
        raise InputError(f"{path}: holds no tensor at its top level. Save a tensor, or a dict of tensors.")
    return arrays


def _is_labelled_pair(arrays: NamedArrays) -> bool:
    """Whether it is `(x, y)` with one label for each input. Other pairs can also be two inputs."""
    return list(arrays) == ["0", "1"] and len(arrays["0"].shape) > 1 and arrays["1"].shape == arrays["0"].shape[:1]


def _chosen(arrays: NamedArrays, location: Location, names: tuple[str, ...], place_in_pair: str) -> list[StoredArray]:
    if location.key is not None:
        if "" in arrays:
            raise InputError(f"{location.path}: holds one array, without a name. Leave out ':{location.key}'.")
        if location.key not in arrays:
            raise InputError(
                f"{location.path}: has no '{location.key}', but {listing(arrays)}. {suggest(location.key, arrays)}"
            )
        return [arrays[location.key]]
    if _is_labelled_pair(arrays):
        return [arrays[place_in_pair]]
    chosen = called(arrays, *names)
    if not chosen:
        raise InputError(
            f"{location.path}: holds {listing(arrays)}, and no name tells which to use. Name one, as in "
            f"{location.path}:{next(iter(arrays))}."
        )
    return chosen


def inputs_among(arrays: NamedArrays, location: Location) -> list[StoredArray]:
    chosen = _chosen(arrays, location, INPUT_NAMES, place_in_pair="0")
    for array in chosen:
        require_numbers(array)
    return chosen


def labels_among(arrays: NamedArrays, location: Location) -> Labels:
    chosen = _chosen(arrays, location, LABEL_NAMES, place_in_pair="1")
    for array in chosen:
        if array.dtype.kind == "O":
            raise InputError(
                f"{array}: holds Python objects, and loading those would run code. Save names as labels.astype(str), "
                "and numbers as labels.astype(int)."
            )
        if array.dtype.kind not in "US":
            require_numbers(array)
    return Labels(chosen)


def has_labels(arrays: NamedArrays, location: Location) -> bool:
    """Whether the inputs at `location` come with labels. Beside a key, others might belong to other inputs."""
    if location.key is not None or len(arrays) < 2:
        return False
    return _is_labelled_pair(arrays) or bool(called(arrays, *LABEL_NAMES))
