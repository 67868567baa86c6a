"""A layer whose results can differ from the device's, somewhere that its file may run."""

from dataclasses import dataclass

from bittrue.files import listing

PRECISION_CAUSE = "builds form its multiplier in float32 or in float64, which moves a rare value by one step"


@dataclass(frozen=True)
class Hazard:
    layer: str
    where: tuple[str, ...]  # the names of devices, of kernel libraries and of families of CPU
    cause: str
    remedy: str
    is_simulated: bool  # whether `where` has devices that give these other results, and not a defect's arbitrary ones

    @property
    def is_of_precision(self) -> bool:
        return self.cause == PRECISION_CAUSE

    def __str__(self) -> str:
        return f"{self.layer} on {listing(self.where)}: {self.cause}. {self.remedy}"
