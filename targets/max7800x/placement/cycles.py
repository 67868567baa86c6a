"""The generator's estimate of a layer's clock cycles on the MAX78000, without loading and unloading."""

from bittrue.targets.max7800x.placement.layout import LANES, by_quadrant
from bittrue.targets.max7800x.placement.steps import Step
from bittrue.targets.max7800x.placement.weight_memory import Block, output_slots

START_UP = 1
CLOCK = 50_000_000  # Hz


def _convolution(step: Step, block: Block, pad: int, value: int, repeats: int) -> int:
    """`pad` and `value` are the cycles to read one pixel of padding and of data."""
    (rows, columns), (height, width), (above, beside) = step.pooled, step.kernel, step.padding
    slots = 1 if step.is_depthwise else output_slots(block.step)
    written = columns if step.layer.flatten else step.out_grid[1]

    def idle(read: int) -> int:
        return 2 * beside * (pad + 1) + repeats * columns * (read + 1)

    def busy(read: int) -> int:
        reading = repeats * ((width - 1 - beside) * (read + 1) + (written - beside) * read)
        return beside * (2 * pad + 1) + reading + step.passes * written * slots + (step.passes * slots == 1)

    filling = height - 1 - above
    total = above * (idle(pad) + busy(pad)) + filling * idle(value) + (rows - filling) * busy(value)
    if not step.layer.pool_first:
        edge = (rows + 2 * above - width + 1) * beside + (columns + 2 * beside - height + 1) * above - above * beside
        total += edge * block.start
    return total + (step.layer.flatten and step.passes * rows * columns > 16)


def cycles(step: Step, block: Block | None) -> int:
    """`block` holds its weights, if it has any."""
    passes = 2 * step.passes - 1 if block is None and step.pool.area > 1 else step.passes
    if step.layer.pool_first:
        pad, value, repeats = 2 * passes * step.operands, passes * step.operands * (step.pool.area + 1), 1
    else:
        pad, value, repeats = 2 * passes, passes * (step.operands * step.pool.area + 1), passes
    if block:
        total = _convolution(step, block, pad, value, repeats)
    else:
        words = -(-max(part.bit_count() for part in by_quadrant(step.mask)) // LANES)
        total = step.pooled[0] * step.pooled[1] * (value + passes * words)
    return -(-3 * total // 2) if step.layer.streaming else total
