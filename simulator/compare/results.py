"""The result of a comparison, as a value that the terminal, JSON, JUnit and HTML each render in their own way.

A `Comparison` has one `Check` for each engine or file, and a check has one `TensorResult` for each layer and output.
A *fault* is a difference that is no value, and *unchecked* is what should have been compared and could not be.
"""

import math
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from bittrue.files import InputError
from bittrue.files.values import Array, Shape
from bittrue.graph.model import Run

# "tail" is an output that depends on the last bits of the host's floats. Its differences are reported, but do not fail.
TensorKind = Literal["layer", "output", "tail"]
HISTOGRAM_REACH = 16  # larger differences share the outermost bins


def _json_number(value: float) -> float | int | str:
    """JSON has no NaN or infinity."""
    if not math.isfinite(value):
        return str(value)
    return int(value) if value == int(value) else value


@dataclass(frozen=True)
class Element:
    """One value that differs. The index starts with the number of the input."""

    index: tuple[int, ...]
    expected: float
    actual: float

    def to_json(self) -> dict[str, Any]:
        return {"index": list(self.index), "expected": _json_number(self.expected), "actual": _json_number(self.actual)}


@dataclass
class TensorResult:
    """How one layer or output compares, over all inputs."""

    name: str
    kind: TensorKind
    compared: int = 0
    differing: int = 0
    largest: float = 0.0  # of the differences
    element: Element | None = None  # the first that differs
    shapes: tuple[Shape, Shape] | None = None  # expected and actual, if they disagree
    histogram: Counter[int] = field(default_factory=Counter, repr=False)  # of actual - expected
    positions: NDArray[np.int64] | None = field(default=None, repr=False)  # how often each element differs

    def add(self, expected: Array, actual: Array, first_input: int = 0) -> None:
        """Compare one batch. `first_input` is the number of its first row among all inputs."""
        self.compared += expected.size
        if expected.shape != actual.shape:
            self.differing += expected.size
            self.shapes = (expected.shape[1:], actual.shape[1:])
            return
        expected, actual = np.atleast_1d(expected, actual)
        differs = expected != actual
        if not differs.any():
            return
        self.differing += int(differs.sum())
        self._add_differences(actual[differs].astype(np.float64) - expected[differs])
        self._add_positions(differs.sum(0))
        if self.element is None:
            position = np.unravel_index(differs.argmax(), differs.shape)
            row, *within_row = map(int, position)
            self.element = Element((first_input + row, *within_row), float(expected[position]), float(actual[position]))

    def _add_differences(self, differences: NDArray[np.float64]) -> None:
        differences = np.nan_to_num(differences, nan=np.inf, posinf=np.inf, neginf=-np.inf)
        magnitudes = np.abs(differences)
        self.largest = max(self.largest, float(magnitudes.max()))
        bins = np.sign(differences) * np.minimum(np.ceil(magnitudes), HISTOGRAM_REACH)
        for steps, count in zip(*np.unique(bins, return_counts=True)):
            self.histogram[int(steps)] += int(count)

    def _add_positions(self, counts: NDArray[np.int64]) -> None:
        if self.positions is not None and self.positions.shape == counts.shape:
            counts = counts + self.positions
        self.positions = counts

    def add_present(self, expected: Array, actual: Array, present: NDArray[np.bool_]) -> None:
        """Compare only the values that `present` marks. The rest of `actual` means nothing."""
        self.add(expected, np.where(present, actual, expected))
        self.compared -= int((~present).sum())

    def __str__(self) -> str:
        if self.shapes:
            expected_shape, actual_shape = self.shapes
            return f"{self.name} has shape {actual_shape}, where {expected_shape} is expected"
        if self.element is None:
            return f"{self.name}: all {self.compared:,} values are equal"
        return (
            f"{self.name}: {self.differing:,} of {self.compared:,} values differ, by up to {self.largest:.10g}; "
            f"at {list(self.element.index)}, expected {self.element.expected:.10g} and got {self.element.actual:.10g}"
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "kind": self.kind,
            "compared": self.compared,
            "differing": self.differing,
            "largest": _json_number(self.largest),
            "element": self.element.to_json() if self.element else None,
        }


@dataclass
class Check:
    """One file or engine against what is expected of it."""

    name: str
    tensors: list[TensorResult] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # what is wrong besides values, such as a board's failed self-test
    unchecked: list[str] = field(default_factory=list)  # what should have been compared and was not, with the remedy
    matches: list[str] = field(default_factory=list)  # if a board's results differ: the other devices that give them

    @property
    def _judged(self) -> list[TensorResult]:
        return [tensor for tensor in self.tensors if tensor.kind != "tail"]

    @property
    def compared(self) -> int:
        # Some files show nothing but their tail, so that counts too if it is equal to the last bit.
        return sum(tensor.compared for tensor in self.tensors if tensor.kind != "tail" or not tensor.differing)

    @property
    def differing(self) -> int:
        return sum(tensor.differing for tensor in self._judged)

    @property
    def first(self) -> TensorResult | None:
        """The first layer that differs, or else the first output."""
        return next((tensor for tensor in self._judged if tensor.differing), None)

    @property
    def differs(self) -> bool:
        return self.first is not None or bool(self.faults)

    @property
    def differing_floats(self) -> list[TensorResult]:
        """The float results of the host's tail that differ. Their last bits depend on the runtime."""
        return [tensor for tensor in self.tensors if tensor.kind == "tail" and tensor.differing]

    def __bool__(self) -> bool:
        return self.compared > 0 and not self.differs and not self.unchecked

    def __str__(self) -> str:
        sentences = [*self.faults, *self.unchecked]
        if self.first is not None:
            sentences.insert(0, f"differs first at {self.first}.")
        else:
            if not sentences:
                sentences.append(f"all {self.compared:,} values are equal." if self else "nothing was compared.")
            sentences += [f"In the host's float tail, {tensor}." for tensor in self.differing_floats]
        return f"{self.name}: {' '.join(sentences)}"

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "equal": bool(self),
            "compared": self.compared,
            "differing": self.differing,
            "first": self.first.to_json() if self.first else None,
            "tensors": [tensor.to_json() for tensor in self.tensors],
            "notes": self.notes,
            "faults": self.faults,
            "unchecked": self.unchecked,
            "matches": self.matches,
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
        """A changed library or source file may explain a difference, but is no difference itself."""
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
    def matches(self) -> list[str]:
        """If a board's results differ, the other devices that give exactly those."""
        return [device for check in self.checks for device in check.matches]

    @property
    def is_only_skipped(self) -> bool:
        """Whether there was no model to check, and nothing else is wrong."""
        return self.skipped is not None and all(self.checks) and not self.differs

    def __bool__(self) -> bool:
        return bool(self.checks) and all(self.checks) and not self.differs and self.skipped is None

    def __str__(self) -> str:
        if self.error:
            return self.error
        lines = []
        for check in self.checks:
            lines += [str(check), *check.notes]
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
            "first": self.first.to_json() if self.first else None,
            "matches": self.matches,
            "checks": [check.to_json() for check in self.checks],
            "changes": [{**asdict(change), "fails": change.fails} for change in self.changes],
            "notes": self.notes,
            "error": self.error,
            "skipped": self.skipped,
        }


class Tally:
    """Builds the check of one engine or file, batch by batch."""

    def __init__(self, name: str, notes: Sequence[str] = ()) -> None:
        self.check = Check(name, notes=list(notes))
        self._inputs_so_far = 0
        self._tensors: dict[tuple[str, TensorKind], TensorResult] = {}

    def _add_tensor(self, name: str, kind: TensorKind, expected: Array, actual: Array) -> None:
        if (name, kind) not in self._tensors:
            self._tensors[name, kind] = TensorResult(name, kind)
            self.check.tensors.append(self._tensors[name, kind])
        self._tensors[name, kind].add(expected, actual, self._inputs_so_far)

    def add(self, expected: Run, actual: Run, count: int, inexact_outputs: Container[int] = ()) -> None:
        """Compare a batch of `count` inputs, in all outputs and in the layers that both runs have.

        `inexact_outputs` are those that the host computes with floats. They are still judged if they are integers or
        truth values.
        """
        for name, values in expected.layers.items():
            if name in actual.layers:
                self._add_tensor(name, "layer", values, actual.layers[name])
        for index, (expected_output, actual_output) in enumerate(zip(expected.outputs, actual.outputs)):
            is_float_tail = index in inexact_outputs and expected_output.dtype.kind == "f"
            self._add_tensor(f"output{index}", "tail" if is_float_tail else "output", expected_output, actual_output)
        self._inputs_so_far += count


def require_same_outputs(name: str, expected: Run, actual: Run) -> None:
    """Refuse a file whose outputs differ from the model's in number or shape."""
    expected_shapes = [output.shape for output in expected.outputs]
    actual_shapes = [output.shape for output in actual.outputs]
    if actual_shapes != expected_shapes:
        raise InputError(
            f"{name}: gives outputs of shapes {actual_shapes}, where {expected_shapes} are expected. "
            "Is it of this model?"
        )
