"""`FILE.py:NAME`: a dataset, a loader, or a function that gives batches. The file is run as code.

It is read once, into temporary files. So a loader that shuffles keeps its inputs and labels together, a generator is
not used up, and a random transform gives every engine the same data.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset

from bittrue.files import InputError, existing, listing, place, suggest, values
from bittrue.files.labels import Labels
from bittrue.files.stored import Spool, StoredArray
from bittrue.files.values import Array
from bittrue.importer.data.location import Location
from bittrue.importer.data.named_arrays import INPUT_NAMES, LABEL_NAMES
from bittrue.importer.model_file import factories

_FORMS = "Give inputs, (inputs, labels), or for a model with several inputs ((x0, x1), labels) or ((x0, x1),)."


def _is_array(part: Any) -> bool:
    return hasattr(part, "__array__")


def _is_indexed(source: Any) -> bool:
    """Whether it is a dataset in torch's sense, even if it is no subclass of that."""
    is_plain = isinstance(source, list | tuple | str | Mapping) or _is_array(source)
    return not is_plain and hasattr(source, "__getitem__") and hasattr(source, "__len__")


def _items(source: Any) -> tuple[Iterable[Any], bool]:
    """What the object yields, and whether those are single samples. Only a dataset's are."""
    if isinstance(source, IterableDataset):
        return source, True
    if _is_indexed(source):
        return (source[index] for index in range(len(source))), True
    if _is_array(source) or isinstance(source, Mapping) or (isinstance(source, tuple) and len(source) <= 2):
        return [source], False
    if isinstance(source, Dataset | str) or not isinstance(source, Iterable):
        raise InputError(
            f"gives a {type(source).__name__}. Name a dataset, a loader, or a function that gives batches."
        )
    return source, False


def _split(item: Any) -> tuple[Any, Any]:
    """The inputs, and the labels or None."""
    if isinstance(item, Mapping):
        inputs = [item[name] for name in (*INPUT_NAMES, "inputs") if name in item]
        labels = [item[name] for name in (*LABEL_NAMES, "labels") if name in item]
        if len(inputs) != 1 or len(labels) > 1:
            raise InputError(f"is a dict of {listing(item)}, and no name tells which to use. {_FORMS}")
        return inputs[0], labels[0] if labels else None
    if not isinstance(item, tuple | list):
        return item, None
    if len(item) not in (1, 2):
        raise InputError(f"has {len(item)} parts. {_FORMS}")
    return item[0], item[1] if len(item) == 2 else None


def _is_single_label(label: Any) -> bool:
    """A batch has a label for each input, so an item with a single one is a sample."""
    return isinstance(label, str | int | float) or (_is_array(label) and np.ndim(label) == 0)


def _parts(given: Any) -> list[Any]:
    """A tuple of arrays stands for several inputs or labels. A loader makes a list of it."""
    has_parts = isinstance(given, tuple | list) and given and all(map(_is_array, given))
    are_scalars = has_parts and all(np.ndim(part) == 0 for part in given)
    return list(given) if has_parts and not are_scalars else [given]


def _as_labels(part: Any) -> Array:
    first = part[0] if isinstance(part, tuple | list | np.ndarray) and np.ndim(part) and len(part) else part
    return np.array(part, str) if isinstance(first, str) else values.as_array(part)


class _Columns:
    """A spool for each part of the inputs, or of the labels."""

    def __init__(self) -> None:
        self.spools: list[Spool] = []

    def append(self, batches: list[Array]) -> None:
        self.spools = self.spools or [Spool() for _ in batches]
        if len(batches) != len(self.spools):
            raise InputError(f"has {len(batches)} part(s), and the first had {len(self.spools)}. Give them all alike.")
        for spool, batch in zip(self.spools, batches):
            if batch.ndim == 0:
                raise InputError("is no batch, as it lacks a first axis. Give batches, or a dataset of single samples.")
            if len(batch):
                spool.append(batch)

    def arrays(self, location: Location) -> list[StoredArray]:
        return [spool.as_array(location.path, location.key) for spool in self.spools]


class ReadDataset:
    """The inputs and labels that a dataset gave. Unusable labels are an error only for a command that needs them."""

    def __init__(self, location: Location) -> None:
        self._location = location
        self._inputs = _Columns()
        self._labels = _Columns()
        self._label_error: InputError | None = None

    def add(self, item: Any, is_sample: bool, title: str) -> None:
        with place(title):
            given_inputs, given_labels = _split(item)
            is_sample = is_sample or _is_single_label(given_labels)
            inputs = [_as_labels(part) for part in _parts(given_inputs)]  # a dataset may give nothing but labels
            inputs = [array[None] for array in inputs] if is_sample else inputs
            self._inputs.append(inputs)
        if given_labels is None or self._label_error is not None:
            return
        try:
            labels = [_as_labels(part) for part in _parts(given_labels)]
            labels = [array[None] for array in labels] if is_sample else labels
            self._labels.append(labels)
            if any(len(array) != len(inputs[0]) for array in labels):
                raise InputError(f"there are {len(inputs[0])} inputs and {len(labels[0])} labels. Give one for each.")
        except (InputError, ValueError) as error:
            self._label_error = InputError(f"{self._location}: the labels of {title}: {error}")

    @property
    def has_labels(self) -> bool:
        return bool(self._labels.spools or self._label_error)

    def inputs(self) -> list[StoredArray]:
        if not any(spool.count for spool in self._inputs.spools):
            raise InputError(f"{self._location}: gives no data. Check what it reads.")
        return self._inputs.arrays(self._location)

    def labels(self) -> Labels:
        """Its labels, or else all that it gave."""
        if self._label_error is not None:
            raise self._label_error
        inputs = self.inputs()
        return Labels(self._labels.arrays(self._location) if self.has_labels else inputs)


def _titled(items: Iterable[Any], is_sample: bool) -> Iterator[tuple[str, Any]]:
    kind = "sample" if is_sample else "batch"
    return ((f"{kind} {index}", item) for index, item in enumerate(items))


def read(location: Location, provided: Mapping[str, Any]) -> ReadDataset:
    """`provided` has the modules that the file may import by the vendor's names."""
    path = existing(location.path, "dataset's file")
    name = location.key
    if name is None:
        raise InputError(f"{path}: does not say which data of the file is meant. Write it as {path}:NAME.")
    dataset = ReadDataset(location)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # every run, and every process of one, gets the same order
        with factories.imported(path, provided) as module:
            if not hasattr(module, name):
                raise InputError(f"{path}: has no '{name}'. {suggest(name, (x for x in vars(module) if x[0] != '_'))}")
            with factories.blamed(path, name):
                source = getattr(module, name)
                is_factory = isinstance(source, type) or (callable(source) and not _is_indexed(source))
                with place(name):
                    items, is_sample = _items(source() if is_factory else source)
                    for title, item in _titled(items, is_sample):
                        dataset.add(item, is_sample, title)
    return dataset
