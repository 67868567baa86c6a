"""The layouts in which a layer can read a concatenation. The vendor's generator takes only parts of equal width.

The chip moves no data to concatenate: each part is written where the reader expects its channels. `chip.py` explains
passes, instances and lanes.
"""

from typing import NamedTuple

from bittrue.exporter.description.chip import LANES, PROCESSORS, passes_for, processor_count, round_up


class PartPlace(NamedTuple):
    """Where one part lies, counted from the start of the concatenation."""

    word: int = 0
    gap: int = 0  # its write_gap: the words that it leaves to the other parts after each of its own
    processor: int = 0


def part_places(count: int, part_channels: int, is_one_pixel: bool) -> list[PartPlace] | None:
    """The place of each of `count` equal parts, or None if the chip cannot read such a concatenation."""
    # One pass: the parts lie side by side, and no two share an instance.
    part_spacing = round_up(part_channels, LANES)
    if part_spacing * (count - 1) + part_channels <= PROCESSORS:
        return [PartPlace(processor=index * part_spacing) for index in range(count)]

    # Several passes, each made of whole parts.
    all_channels = count * part_channels
    pass_channels = processor_count(all_channels)
    if all_channels > PROCESSORS and part_channels % LANES == 0 and pass_channels % part_channels == 0:
        gap = passes_for(all_channels) - 1
        starts = [divmod(index * part_channels, pass_channels) for index in range(count)]
        return [PartPlace(word=pass_index, gap=gap, processor=first) for pass_index, first in starts]

    # Parts of several passes each. With one pixel, they can simply follow each other.
    if is_one_pixel and part_channels % pass_channels == 0 and processor_count(part_channels) == pass_channels:
        passes_per_part = part_channels // pass_channels
        return [PartPlace(word=index * passes_per_part) for index in range(count)]
    return None
