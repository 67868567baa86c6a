"""The result of a comparison, as a value that each report renders in its own way."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from bittrue.files import InputError
from bittrue.files.values import Array
from bittrue.graph.model import Run

Kind = Literal["layer", "output", "tail"]
HISTOGRAM_REACH = 16  # larger differences share the outermost bins


def _number(value: float) -> float | int | str:
    """JSON has no NaN or infinity."""
    return str(value) if not math.isfinite(value) else int(value) if value == int(value) else value


@dataclass(frozen=True)
class Element:
    """One value that differs. The index starts with the number of the input."""

    index: tuple[int, ...]
    expected: float
    actual: float


@dataclass
class TensorResult:
    """How one layer or output compares, over all inputs. The host's `tail` is reported, but not judged."""

    name: str
    kind: Kind
    compared: int = 0
    differing: int = 0
    largest: float = 0.0
    element: Element | None = None
    shapes: tuple[tuple[int, ...], tuple[int, ...]] | None = None  # expected and actual, if they disagree
    histogram: Counter[int] = field(default_factory=Counter, repr=False)  # of actual - expected
    positions: NDArray[np.int64] | None = field(default=None, repr=False)  # how often each element differs

    def add(self, expected: Array, actual: Array, first_input: int) -> None:
        self.compared += expected.size
        if expected.shape != actual.shape:
            self.differing, self.shapes = self.differing + expected.size, (expected.shape[1:], actual.shape[1:])
            return
        expected, actual = np.atleast_1d(expected, actual)
        differs = expected != actual
        if not differs.any():
            return
        self.differing += int(differs.sum())
        errors = np.nan_to_num(
            actual[differs].astype(np.float64) - expected[differs], nan=np.inf, posinf=np.inf, neginf=-np.inf
        )
        self.largest = max(self.largest, float(np.abs(errors).max()))
        steps = np.sign(errors) * np.minimum(np.ceil(np.abs(errors)), HISTOGRAM_REACH)
        self.histogram.update({int(step): int(count) for step, count in zip(*np.unique(steps, return_counts=True))})
        counts = differs.sum(0)
        self.positions = (
            counts + self.positions if self.positions is not None and self.positions.shape == counts.shape else counts
        )
        if self.element is None:
            row, *rest = at = np.unravel_index(differs.argmax(), differs.shape)
            self.element = Element((first_input + int(row), *map(int, rest)), float(expected[at]), float(actual[at]))

    def add_present(self, expected: Array, actual: Array, present: NDArray[np.bool_]) -> None:
        """Compare only the values that `present` marks. The rest of `actual` means nothing."""
        self.add(expected, np.where(present, actual, expected), 0)
        self.compared -= int((~present).sum())

    def __str__(self) -> str:
        if self.shapes:
            return f"{self.name} has shape {self.shapes[1]}, where {self.shapes[0]} is expected"
        if self.element is None:
            return f"{self.name}: all {self.compared:,} values are equal"
        return (
            f"{self.name}: {self.differing:,} of {self.compared:,} values differ, by up to {self.largest:.10g}; "
            f"at {list(self.element.index)}, expected {self.element.expected:.10g} and got {self.element.actual:.10g}"
        )

    def to_json(self) -> dict[str, Any]:
        element = self.element and {
            "index": list(self.element.index),
            "expected": _number(self.element.expected),
            "actual": _number(self.element.actual),
        }
        counts = {"compared": self.compared, "differing": self.differing, "largest": _number(self.largest)}
        return {"name": self.name, "kind": self.kind, **counts, "element": element}


@dataclass
class Check:
    """One file or engine against what is expected of it."""

    name: str
    tensors: list[TensorResult] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # what is wrong besides values, such as a board's failed self-test
    unchecked: list[str] = field(default_factory=list)  # what should have been compared and was not, with the remedy

    @property
    def compared(self) -> int:
        # A tail is all there is to see of some files. If it is equal to the last bit, that counts.
        return sum(x.compared for x in self.tensors if x.kind != "tail" or not x.differing)

    @property
    def differing(self) -> int:
        return sum(x.differing for x in self.tensors if x.kind != "tail")

    @property
    def first(self) -> TensorResult | None:
        """The first layer that differs, or else the first output."""
        return next((x for x in self.tensors if x.differing and x.kind != "tail"), None)

    @property
    def differs(self) -> bool:
        return self.first is not None or bool(self.faults)

    @property
    def differing_floats(self) -> list[TensorResult]:
        """The float results of the host's tail that differ. Their last bits depend on the runtime."""
        return [x for x in self.tensors if x.kind == "tail" and x.differing]

    def __bool__(self) -> bool:
        return self.compared > 0 and not self.differs and not self.unchecked

    def __str__(self) -> str:
        sentences = [*self.faults, *self.unchecked]
        if self.first is not None:
            sentences.insert(0, f"differs first at {self.first}.")
        elif not sentences:
            sentences.append(f"all {self.compared:,} values are equal." if self else "nothing was compared.")
        if self.first is None:
            sentences += [f"In the host's float tail, {x}." for x in self.differing_floats]
        return f"{self.name}: {' '.join(sentences)}"

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "equal": bool(self),
            "compared": self.compared,
            "differing": self.differing,
            "first": self.first and self.first.to_json(),
            "tensors": [tensor.to_json() for tensor in self.tensors],
            "notes": self.notes,
            "faults": self.faults,
            "unchecked": self.unchecked,
        }


@dataclass(frozen=True)
class Change:
    """Something that is not as it was when a golden set was recorded."""

    kind: Literal["parameter", "option", "library", "file"]
    name: str
    text: str
    layer: str | None = None

    @property
    def fails(self) -> bool:
        """The others may explain a difference, but are none themselves."""
        return self.kind in ("parameter", "option")


@dataclass
class Comparison:
    """True only if values were compared, all are equal, and nothing was left unchecked."""

    checks: list[Check]
    count: int  # of inputs
    notes: list[str] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    error: str | None = None  # why nothing could be checked
    skipped: str | None = None  # why a golden set was not checked against a model. Its stored file was still run

    @property
    def first(self) -> TensorResult | None:
        return next((check.first for check in self.checks if check.first), None)

    @property
    def differs(self) -> bool:
        return any(check.differs for check in self.checks) or any(change.fails for change in self.changes)

    @property
    def is_only_skipped(self) -> bool:
        """Whether there was no model to check, and nothing else is wrong."""
        return self.skipped is not None and all(self.checks) and not self.differs

    def __bool__(self) -> bool:
        return bool(self.checks) and all(self.checks) and not self.differs and self.skipped is None

    def __str__(self) -> str:
        if self.error:
            return self.error
        lines = [line for check in self.checks for line in (str(check), *check.notes)]
        lines += [f"Since the recording, {change.text}." for change in self.changes]
        lines += self.notes
        if self.skipped:
            lines.append(self.skipped)
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<Comparison: {self}>"  # this is what a failed `assert` shows

    def to_json(self) -> dict[str, Any]:
        return {
            "equal": bool(self),
            "count": self.count,
            "first": self.first and self.first.to_json(),
            "checks": [check.to_json() for check in self.checks],
            "changes": [{**vars(change), "fails": change.fails} for change in self.changes],
            "notes": self.notes,
            "error": self.error,
            "skipped": self.skipped,
        }


class Tally:
    """Adds up one candidate's agreement, batch by batch."""

    def __init__(self, name: str, notes: Sequence[str] = ()) -> None:
        self.check, self._count = Check(name, notes=list(notes)), 0
        self._tensors: dict[tuple[str, Kind], TensorResult] = {}

    def _add(self, name: str, kind: Kind, expected: Array, actual: Array) -> None:
        self._tensors.setdefault((name, kind), TensorResult(name, kind)).add(expected, actual, self._count)

    def add(self, expected: Run, actual: Run, count: int, hosted: Sequence[bool] = ()) -> None:
        """`hosted` tells which outputs come from the host's float tail. Its integers and truth values are judged."""
        for name, values in expected.layers.items():
            if name in actual.layers:
                self._add(name, "layer", values, actual.layers[name])
        for index, (wanted, found) in enumerate(zip(expected.outputs, actual.outputs)):
            is_float_tail = bool(hosted) and hosted[index] and wanted.dtype.kind == "f"
            self._add(f"output{index}", "tail" if is_float_tail else "output", wanted, found)
        self.check.tensors, self._count = list(self._tensors.values()), self._count + count


def require_same_outputs(name: str, expected: Run, actual: Run) -> None:
    wanted, found = ([y.shape for y in run.outputs] for run in (expected, actual))
    if wanted != found:
        raise InputError(f"{name}: gives outputs of shapes {found}, where {wanted} are expected. Is it of this model?")
