"""The chip's processors, and arithmetic on processor masks.

There are 64 *processors* in four *quadrants* of 16. Bit `p` of a *mask* stands for processor `p`. Four neighbours share
an *instance* of data memory, which holds 32-bit words. Each of the four owns one byte of every word, its *lane*.

A processor handles one channel at a time. A tensor of more than 64 channels is therefore handled in several *passes*.
"""

PROCESSORS = 64
QUADRANTS = 4
PROCESSORS_PER_QUADRANT = PROCESSORS // QUADRANTS
LANES = 4
INSTANCES = PROCESSORS // LANES


def divide_up(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def round_up(number: int, multiple: int) -> int:
    return divide_up(number, multiple) * multiple


def passes_for(channels: int) -> int:
    return divide_up(channels, PROCESSORS)


def processor_count(channels: int) -> int:
    """The processors that a tensor takes. Several passes share the channels evenly, in whole instances."""
    if channels <= PROCESSORS:
        return channels
    return round_up(divide_up(channels, passes_for(channels)), LANES)


def lowest_processors(count: int) -> int:
    """The mask of processors 0 to `count - 1`."""
    return (1 << count) - 1


def processors_in(mask: int) -> list[int]:
    return [processor for processor in range(PROCESSORS) if (mask >> processor) & 1]


def first_processor(mask: int) -> int:
    lowest_bit = mask & -mask
    return lowest_bit.bit_length() - 1


def first_lane(mask: int) -> int:
    """This is 0 unless the mask starts inside an instance."""
    return first_processor(mask) % LANES


def span(mask: int) -> int:
    """The number of processors from the mask's first to its last, with those in its holes."""
    return mask.bit_length() - first_processor(mask)


def has_holes(mask: int) -> bool:
    return mask.bit_count() != span(mask)


def by_quadrant(mask: int) -> list[int]:
    """The mask cut into four masks of 16 bits."""
    whole_quadrant = lowest_processors(PROCESSORS_PER_QUADRANT)
    return [(mask >> first) & whole_quadrant for first in range(0, PROCESSORS, PROCESSORS_PER_QUADRANT)]


def quadrants_in(mask: int) -> set[int]:
    return {quadrant for quadrant, part in enumerate(by_quadrant(mask)) if part}


def instances_in(mask: int) -> set[int]:
    return {processor // LANES for processor in processors_in(mask)}


def spanned_instances(mask: int) -> range:
    """The instances from the mask's first to its last. A write reaches them all, even those in the mask's holes."""
    last_processor = mask.bit_length() - 1
    return range(first_processor(mask) // LANES, last_processor // LANES + 1)


def one_per_instance(channels: int) -> int:
    """The lowest mask that gives each channel an instance of its own, as CHW data needs."""
    return sum(1 << (LANES * channel) for channel in range(channels))


def mask_text(mask: int) -> str:
    return f"0x{mask:016x}"
