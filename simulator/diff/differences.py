"""One finding of `diff`, and the place that it is about."""

from collections.abc import Sequence
from dataclasses import dataclass

from bittrue.targets.max7800x.description import Layer


@dataclass(frozen=True)
class Difference:
    kind: str
    layer: str  # of the description
    model_layer: str | None
    line: int
    message: str
    fix: str


@dataclass(frozen=True)
class Site:
    """A layer of the description that is being compared, with the model's layer that it stands for, if any."""

    layer: Layer
    model_layer: str | None = None

    def difference(self, kind: str, message: str, fix: str, *, keys: Sequence[str] = ()) -> Difference:
        """`keys` are those that may be to blame, the likeliest first. The first that the layer has gives the line."""
        return Difference(kind, self.layer.label, self.model_layer, self.layer.line_of(*keys), message, fix)

    def contrast(self, kind: str, described: str, modelled: str, fix: str, *, keys: Sequence[str] = ()) -> Difference:
        """A difference in which each side has something else."""
        return self.difference(kind, f"the description has {described}, and the model has {modelled}.", fix, keys=keys)
