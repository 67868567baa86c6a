"""What recording, checking and updating return."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bittrue.simulator.compare.results import Comparison


@dataclass(frozen=True)
class Recording:
    folder: Path
    mode: str  # of model.onnx
    vectors: list[str]  # where each came from: "user", "extreme", "random" or "search"
    coverage: dict[str, Any] | None  # None for a model that only mode "full" can export

    def to_json(self) -> dict[str, Any]:
        return {"path": str(self.folder), "mode": self.mode, "vectors": self.vectors, "coverage": self.coverage}


@dataclass
class GoldenReport:
    """True only if a set was checked against a model or a file, and nothing is wrong with any set."""

    sets: dict[Path, Comparison]

    @property
    def checked(self) -> list[Comparison]:
        """All results but those of sets that had no model to check, and are otherwise in order."""
        return [result for result in self.sets.values() if not result.is_only_skipped]

    @property
    def matches(self) -> list[str]:
        """The other devices that give a board's results in every set in which those differ."""
        by_set = [result.matches for result in self.sets.values() if result.first]
        return [device for device in by_set[0] if all(device in matches for matches in by_set)] if by_set else []

    @property
    def summary(self) -> str:
        passed = sum(map(bool, self.checked))
        skipped = len(self.sets) - len(self.checked)
        text = f"{passed} of {len(self.sets)} golden set(s) passed."
        if skipped:
            text += f" {skipped} of them not checked against a model."
        return text

    def __bool__(self) -> bool:
        return bool(self.checked) and all(self.checked)

    def __str__(self) -> str:
        return "\n".join(f"{folder}:\n{result}" for folder, result in self.sets.items())

    def __repr__(self) -> str:
        return f"<GoldenReport: {self}>"

    def to_json(self) -> dict[str, Any]:
        sets = [{"path": str(folder), **result.to_json()} for folder, result in self.sets.items()]
        return {"equal": bool(self), "matches": self.matches, "sets": sets}
