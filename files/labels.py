"""Labels as numbers or as names, and the classes that the names stand for."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bittrue.files.errors import InputError, listing, suggest, warn
from bittrue.files.stored import StoredArray
from bittrue.files.values import Array

_MOST_NAMES = 8192


def is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


@dataclass(frozen=True)
class Classes:
    """The names of a model's classes, in the order of its scores."""

    names: tuple[str, ...]
    origin: str  # the file, folder or option that gave them
    remedy: str  # if the model has another number of classes
    doubt: str | None = None  # why these may not be the classes at all. It is an error unless the user lists them.

    def check_unconfirmed(self) -> None:
        """For classes that the user has not listed."""
        if self.doubt is not None:
            raise InputError(f"{self.origin}: {self.doubt}")
        if all(name.isdecimal() for name in self.names) and list(self.names) != sorted(self.names, key=int):
            warn(
                f"{self.origin}: its classes are sorted as text: {listing(self.names, 12)}. If the model has them in "
                "the order of their numbers, list them so with --classes."
            )

    def require_count(self, count: int) -> None:
        """One missing class would shift the numbers of all that follow it."""
        are_their_own_numbers = self.names == tuple(str(index) for index in range(len(self.names)))
        if len(self.names) == count or (are_their_own_numbers and len(self.names) < count):
            return
        raise InputError(
            f"{self.origin}: gives {len(self.names)} classes ({listing(self.names, 12)}), and the model has {count}. "
            f"{self.remedy}"
        )


def _texts(piece: Array) -> Array:
    return np.char.decode(piece, errors="replace") if piece.dtype.kind == "S" else piece


def _pieces(array: StoredArray, rows: int) -> Iterator[Array]:
    if not array.shape:  # the label of a single input
        return iter([array.whole()[None]])
    return array.pieces(rows)


def _classes_in(array: StoredArray) -> Classes:
    """The names that occur, in sorted order, as a folder's subfolders are."""
    found: set[str] = set()
    for piece in _pieces(array, _MOST_NAMES):
        found.update(_texts(piece).ravel().tolist())
        if len(found) > _MOST_NAMES:
            raise InputError(f"{array}: holds more than {_MOST_NAMES} different names. Are these the labels?")
    names = sorted(found)
    remedy = "List all the classes in the model's order, as in --classes cat,dog."
    numbers = [name for name in names if is_number(name)]
    if numbers:
        others = [repr(name) for name in names if not is_number(name)]
        beside = f", beside {listing(others, 3)}" if others else ""
        raise InputError(
            f"{array}: holds text that reads as numbers, such as '{numbers[0]}'{beside}. If the labels are the "
            f"classes' numbers, store only numbers. If they are names: {remedy}"
        )
    return Classes(tuple(names), str(array), f"If a class has no label here: {remedy}")


@dataclass(frozen=True)
class Labels:
    arrays: Sequence[StoredArray]  # several only for a metric of the user's own
    classes: Classes | None = None  # set if the labels are names

    @property
    def are_names(self) -> bool:
        return self.arrays[0].dtype.kind in "US"

    def with_classes(self, stated: Classes | None) -> "Labels":
        """Names stand for the `stated` classes, or else for those of their folder, or else for those that occur."""
        if stated is not None and not self.are_names:
            raise InputError(f"{self.arrays[0]}: holds numbers, and --classes is for names. Leave that option out.")
        if not self.are_names:
            return self
        if stated is None and self.classes is not None:
            self.classes.check_unconfirmed()
        return replace(self, classes=stated or self.classes or _classes_in(self.arrays[0]))

    def require_count(self, count: int) -> None:
        for array in self.arrays:
            label_count = array.shape[0] if array.shape else 1
            if label_count != count:
                raise InputError(
                    f"{array}: has shape {array.shape}, and there are {count} inputs. Give a label for each."
                )

    def _numbered(self, array: StoredArray, rows: int) -> Iterator[Array]:
        if array.dtype.kind not in "US":
            yield from _pieces(array, rows)
            return
        classes = self.classes if array is self.arrays[0] and self.classes else _classes_in(array)
        numbers = {name: number for number, name in enumerate(classes.names)}
        for piece in _pieces(array, rows):
            names = _texts(piece).ravel().tolist()
            for name in names:
                if name not in numbers:
                    raise InputError(
                        f"{array}: has the label '{name}', which {classes.origin} lacks. {suggest(name, classes.names)}"
                    )
            yield np.array([numbers[name] for name in names], np.int64).reshape(piece.shape)

    def batches(self, rows: int) -> Iterator[Array | tuple[Array, ...]]:
        """`rows` labels at a time, as numbers. They are a tuple if there are several arrays."""
        batches = [self._numbered(array, rows) for array in self.arrays]
        return zip(*batches) if len(batches) > 1 else batches[0]
