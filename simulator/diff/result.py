"""What `diff` returns, and its JSON form."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from bittrue.files.values import Shape
from bittrue.simulator.compare.results import TensorResult
from bittrue.simulator.diff.differences import Difference
from bittrue.targets.max7800x.description import Layer


@dataclass(frozen=True)
class FirstDifference:
    """The first of the description's layers whose values are not the model's."""

    layer: Layer
    model_layer: str
    shape: Shape
    model_shape: Shape
    values: TensorResult  # with the model's as those expected. None are compared if the two differ in size

    def __str__(self) -> str:
        where = f"The first layer that differs is {self.layer.label} ({self.model_layer} in the model)"
        element = self.values.element
        if element is None:
            return f"{where}: its result has shape {self.shape}, and the model's {self.model_shape}."
        return (
            f"{where}: {self.values.differing:,} of {self.values.compared:,} values differ. "
            f"For input {element.index[0]}, at {element.index[1:]}, the description gives {element.actual:.0f} and "
            f"the model {element.expected:.0f}."
        )

    def to_json(self) -> dict[str, Any]:
        element = self.values.element
        return {
            "layer": self.layer.label,
            "model_layer": self.model_layer,
            "shape": self.shape,
            "model_shape": self.model_shape,
            "line": self.layer.line,
            "compared": self.values.compared,
            "differing": self.values.differing,
            "input": element.index[0] if element else None,
            "index": element.index[1:] if element else None,
            "value": int(element.actual) if element else None,
            "model_value": int(element.expected) if element else None,
        }


@dataclass(frozen=True, kw_only=True)
class Diff:
    """It is true if the description is the model: no difference in structure, and none in any value."""

    path: Path  # of the description
    differences: tuple[Difference, ...]  # in the order of their lines
    matched: dict[str, str]  # the model's layer for each of the description's
    inputs: int  # how many both were run on
    first: FirstDifference | None
    notes: tuple[str, ...]
    builds: bool  # whether the description's shapes and weights fit together, so that it can be run

    def __bool__(self) -> bool:
        return not self.differences and self.first is None

    def to_json(self) -> dict[str, Any]:
        return {
            "description": str(self.path),
            "equal": bool(self),
            "differences": [asdict(difference) for difference in self.differences],
            "matched": self.matched,
            "inputs": self.inputs,
            "first": self.first.to_json() if self.first else None,
            "notes": list(self.notes),
        }
