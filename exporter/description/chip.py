"""The chip's geometry, as far as the planner needs it.

There are 64 *processors* in four *quadrants* of 16. Bit `p` of a *mask* stands for processor `p`. A processor handles
one channel at a time, so a tensor of more than 64 channels takes several *passes*.

Four neighbouring processors share an *instance* of data memory, and each owns one byte of its 32-bit words: its *lane*.
A tensor takes one word for each pixel and pass, in every instance that it uses. The planner starts every mask at the
first lane of an instance.
"""

import math

from bittrue.files.values import Shape

PROCESSORS = 64
QUADRANTS = 4
PROCESSORS_PER_QUADRANT = PROCESSORS // QUADRANTS
LANES = 4
INSTANCES = PROCESSORS // LANES
WORD_BYTES = 4
MOST_CHANNELS = 1024  # of one tensor


def round_up(number: int, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple


def passes_for(channels: int) -> int:
    return math.ceil(channels / PROCESSORS)


def processor_count(channels: int) -> int:
    """The processors that a tensor takes. Several passes share the channels evenly, in whole instances."""
    if channels <= PROCESSORS:
        return channels
    return round_up(math.ceil(channels / passes_for(channels)), LANES)


def quadrants_in(mask: int) -> set[int]:
    whole_quadrant = 2**PROCESSORS_PER_QUADRANT - 1
    return {
        quadrant for quadrant in range(QUADRANTS) if (mask >> (PROCESSORS_PER_QUADRANT * quadrant)) & whole_quadrant
    }


def as_image(shape: Shape) -> Shape:
    """Channels, rows and columns. A 1D tensor has one column. A shape of more axes is left as it is."""
    return (*shape, 1, 1)[:3] if len(shape) <= 3 else shape
