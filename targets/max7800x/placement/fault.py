"""What a rule of the placement check reports."""

from dataclasses import dataclass

from bittrue.targets.max7800x.description import Layer


@dataclass(frozen=True)
class Fault:
    layer: Layer
    key: str  # the description's key that is likeliest to blame, or "" for the layer as a whole
    cause: str
    remedy: str = ""  # if the rule knows none, `remedies` searches for one
    others: tuple[int, ...] = ()  # the indices of other layers that are involved
    word: int | None = None  # where it is in data memory, for the memory map
    after_last_layer: bool = False  # whether it shows only in what memory holds when the inference has ended

    @property
    def line(self) -> int:
        return self.layer.line_of(self.key)
