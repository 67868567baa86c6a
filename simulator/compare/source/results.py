"""The result of a comparison with a source. Two runtimes round differently, so only the outputs are judged."""

from dataclasses import dataclass, field
from typing import Any

from bittrue.simulator.compare.results import Check, TensorResult


@dataclass
class Distance(TensorResult):
    """It has the name of the converted file's layer or output. Its differences are in steps of the source's tensor."""

    source_name: str = ""
    is_requantized: bool = False  # whether the two have other steps, so that one was rounded to those of the other

    @property
    def share(self) -> float:
        """Of the values that differ."""
        return self.differing / self.compared if self.compared else 0.0

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"source": self.source_name, "share": self.share, "requantized": self.is_requantized}


@dataclass
class SourceCheck(Check):
    unpaired: list[str] = field(default_factory=list)  # the source's layers that were not compared

    @property
    def distances(self) -> list[Distance]:
        return [tensor for tensor in self.tensors if isinstance(tensor, Distance)]

    @property
    def _judged(self) -> list[TensorResult]:
        return [tensor for tensor in self.tensors if tensor.kind == "output"]

    @property
    def compared(self) -> int:
        return sum(tensor.compared for tensor in self._judged)

    @property
    def first(self) -> TensorResult | None:
        """If an output differs, the first layer that does."""
        return next(tensor for tensor in self.tensors if tensor.differing) if self.differing else None

    def __str__(self) -> str:
        sentences = [*self.faults, *self.unchecked]
        if self.differing:
            largest = max(tensor.largest for tensor in self._judged)
            counts = f"{self.differing:,} of {self.compared:,} output values differ"
            sentences.insert(0, f"{counts}, by up to {largest:.10g} step(s).")
        elif self.compared and not self.faults:
            sentences.insert(0, f"all {self.compared:,} output values are equal.")
        return f"{self.name}: {' '.join(sentences) or 'nothing was compared.'}"

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"unpaired": self.unpaired}
