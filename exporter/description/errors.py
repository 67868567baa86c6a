"""The error for a model that the planner cannot fit on the chip."""

from bittrue.files import MismatchError


class NoFitError(MismatchError):
    """Its `subject` is the layer that stands in the way."""

    def __init__(self, layer: str, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy, layer)

    def __str__(self) -> str:
        return f"{self.subject}: {self.cause} {self.remedy} Nothing was written."
